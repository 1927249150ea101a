/* The context of one request, deferred replies, and the reply cache that suppresses duplicate
 * requests. */
#ifndef SERVER_STATE_REQUEST_CONTEXT_H
#define SERVER_STATE_REQUEST_CONTEXT_H

#include "server/state/connection.h"

struct reply_cache_entry;

/* The destination of a reply. */
struct reply_destination {
    struct connection *connection; /* NULL once it has closed */
    struct route route;
    struct reply_cache_entry *cache_entry; /* caches the reply for a resend, or is NULL */
    uint64_t instance;                     /* the daemon's instance ID to put in the reply, or 0 */
};

/* Valid, like `request`, only until the handler returns. */
struct request_context {
    struct server *server;
    struct tenant *tenant;
    struct client *client;
    const Convd__Request *request;
    struct reply_destination destination;
    struct error error;
    bool answered;
};

/* A handler returns the code that it stored in `context->error`, or CONVD_OK. In that case an empty
 * reply is sent, unless it has called request_send_reply or request_defer_reply. */
typedef enum convd_error request_handler(struct request_context *context);

/* A reply that is sent after its handler has returned. Its owner zeroes it, and does not move it
 * while it is pending. */
struct deferred_reply {
    struct reply_destination destination;
    struct client *client; /* NULL unless pending */
    struct link in_client, in_connection;
    /* Optional. Called when the reply can no longer be delivered, and is no longer pending. */
    void (*on_abandoned)(struct deferred_reply *deferred);
    bool has_no_timeout; /* may wait indefinitely, so it alone does not extend a lease */
};

/* Sends `reply`. Returns false if there is no memory for it, and an error was sent instead. */
bool request_send_reply(struct request_context *context, Convd__Reply *reply);
/* Makes `deferred` the pending reply of the request. `on_abandoned` may be NULL. */
void request_defer_reply(struct request_context *context, struct deferred_reply *deferred,
                         void (*on_abandoned)(struct deferred_reply *deferred));

static inline bool deferred_reply_is_pending(const struct deferred_reply *deferred)
{
    return deferred->client != nullptr;
}

/* Sends `reply` like request_send_reply. Returns false if `deferred` is not pending. */
bool deferred_reply_send(struct deferred_reply *deferred, Convd__Reply *reply);
/* Sends `error` as the reply. Does nothing if `deferred` is not pending. */
void deferred_reply_send_error(struct deferred_reply *deferred, const struct error *error);

/* For dispatch, connections and clients. */

/* Sends `context->error` as the reply, and counts it. */
void request_send_error(const struct request_context *context);

/* Records the request in the reply cache entry of its `lane`. Answers a duplicate, and sets
 * `context->answered`, unless it `is_idempotent` and can run again. */
enum convd_error request_check_duplicate(struct request_context *context, bool is_idempotent);

/* Detaches the pending replies of `connection`, and abandons those that a resend cannot claim. */
void deferred_replies_disconnect(struct connection *connection);

/* Fails the pending requests of `client`, which has ended, and frees its reply cache. */
void requests_end_for_client(struct client *client);

#endif
