/* Defers local requests that would fail only because the daemon is starting or restarting, so that
 * their clients see a delay instead of an error. */
#ifndef SERVER_RPC_DEFERRED_REQUESTS_H
#define SERVER_RPC_DEFERRED_REQUESTS_H

#include "server/state/request_context.h"

/* Sends `context->error`, or stores `frame` to be handled again. */
void defer_or_reject_request(struct request_context *context, const struct frame *frame);

/* Handles the deferred requests again, after `loading` or `restarting` has changed. */
void retry_deferred_requests(struct server *server);

#endif
