/* One inference: parses a request's body, runs its job and writes the response's body. Large bodies
 * are converted on the thread pool, and all else happens on the event loop. */
#ifndef SERVER_INFERENCE_INFERENCE_H
#define SERVER_INFERENCE_INFERENCE_H

#include "server/inference/infer_response.h"
#include "server/state/async_work.h"

/* Limits how many of the pool's threads the inferences of one server occupy. */
struct conversion_queue {
    struct link waiting, running;
};

struct inference {
    /* Set by the caller, who zeroes the rest. */
    struct conversion_queue *queue;
    struct client *client;
    const char *model_name;
    struct message_buffer *body; /* freed as soon as the job has completed */
    size_t json_size;
    struct infer_request request;
    void (*on_completion)(struct inference *inference);

    /* The result: `error`, or `response`, which the caller frees. */
    struct error error;
    struct message_buffer *response;
    size_t response_json_size; /* see infer_response_write */

    struct server_job *job;
    struct link in_queue;
    struct async_work work;
    void (*convert)(struct inference *inference), (*on_converted)(struct inference *inference);
};

/* Starts `inference`, whose `on_completion` is called exactly once, possibly before this returns.
 * Ending its client cancels it. */
void inference_start(struct inference *inference);

#endif
