/* Writes the body of the response to an `infer` request. It runs on any thread. */
#ifndef SERVER_INFERENCE_INFER_RESPONSE_H
#define SERVER_INFERENCE_INFER_RESPONSE_H

#include "server/inference/infer_request.h"
#include "server/jobs/server_job.h"

struct infer_response {
    const struct infer_request *request;
    const char *model_name;
    const struct server_job_output *outputs; /* one for each of the graph's */
};

struct response_size {
    int64_t max_bytes;          /* an upper bound on the body's size */
    int64_t json_element_count; /* in all its `data` arrays */
};

struct response_size infer_response_measure(const struct infer_response *response);

/* Writes the body to `buffer`, which has the measured capacity, and sets its `end`. Returns the
 * size of the JSON if any output is binary, and otherwise 0. */
size_t infer_response_write(const struct infer_response *response, struct message_buffer *buffer);

#endif
