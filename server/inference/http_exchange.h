/* One HTTP request and its response: authentication, limits and routing, without the socket. */
#ifndef SERVER_INFERENCE_HTTP_EXCHANGE_H
#define SERVER_INFERENCE_HTTP_EXCHANGE_H

#include "server/inference/http_route.h"
#include "server/inference/inference.h"

#define JSON_SIZE_HEADER "Inference-Header-Content-Length"

/* The request line, and the value of each header that matters, or NULL. */
struct http_head {
    const char *method, *path;
    const char *authorization, *origin, *content_length, *content_encoding, *transfer_encoding;
    const char *json_size; /* JSON_SIZE_HEADER */
};

/* What the exchanges of one connection share. */
struct http_session {
    struct server *server;
    struct conversion_queue *queue;
    struct client *client; /* of the tenant that authenticated last, or NULL */
    /* Called when an exchange gets its response after http_exchange_run has returned. */
    void (*on_response)(struct http_session *session);
};

struct http_exchange {
    struct http_session *session; /* NULL once released */
    struct server *server;
    struct tenant *tenant;
    struct http_route route;
    struct graph *graph;
    bool has_body, has_json_size;
    int64_t max_body_bytes; /* its Content-Length, or else the limit */
    bool is_running, is_asynchronous;
    struct inference inference;

    /* The response, once `status` is not 0. */
    unsigned status;
    struct message_buffer *response; /* NULL for an empty body */
    size_t response_json_size;       /* 0 unless it has binary outputs */
};

/* Authenticates a request, finds its model and charges its body. The exchange has a response
 * already if any of that fails. Returns NULL if memory runs out. */
struct http_exchange *http_exchange_create(struct http_session *session,
                                           const struct http_head *head);

/* Adds `size` bytes to the request's body. Discards them if the exchange has a response. Returns
 * false if these bytes exceed a limit, which gives it one. */
bool http_exchange_append_body(struct http_exchange *exchange, const void *bytes, size_t size);

/* Serves the complete request, which has no response yet. */
void http_exchange_run(struct http_exchange *exchange);

/* Frees `exchange`, which may be NULL, at once or when its inference has ended. */
void http_exchange_release(struct http_exchange *exchange);

/* Ends the client of `session`, which cancels its job. */
void http_session_end(struct http_session *session);

/* Returns the token in the value of an Authorization header, or "" for another scheme. */
const char *http_get_bearer_token(const char *authorization);

/* Fails while `server` is loading its models or stopping. */
enum convd_error http_check_accepting(const struct server *server, struct error *error);

#endif
