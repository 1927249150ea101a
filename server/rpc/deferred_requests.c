#include "server/rpc/deferred_requests.h"

#include <string.h>

#include "server/rpc/dispatch.h"

static bool defer_request(struct connection *connection, const struct frame *frame)
{
    connection->deferred_request =
        message_buffer_create(connection->framed_socket.account, frame->message_size);
    if (!connection->deferred_request)
        return false;
    memcpy(connection->deferred_request->bytes, frame->message, frame->message_size);
    connection->deferred_route = frame->route;
    return true;
}

void defer_or_reject_request(struct request_context *context, const struct frame *frame)
{
    const struct server *server = context->server;
    struct connection *connection = context->destination.connection;
    enum convd_error code = context->error.code;
    /* The reply cache would treat the second attempt as a duplicate. */
    bool can_defer = !connection->remote && !context->destination.cache_entry;
    bool is_still_loading = server->loading && code == CONVD_NOT_FOUND &&
                            context->request->call_case == CONVD__REQUEST__CALL_OPEN;
    bool is_restart_pending =
        server->stopping && server->socket_activated && code == CONVD_UNAVAILABLE;

    bool should_defer = can_defer && (is_still_loading || is_restart_pending);
    if (should_defer && server->restarting)
        error_set(&context->error, CONVD_CLIENT_LOST,
                  "the daemon is restarting, and did not run this request; connect again");
    else if (should_defer && defer_request(connection, frame))
        return;
    request_send_error(context);
}

void retry_deferred_requests(struct server *server)
{
    LIST_EACH (link, &server->connections) {
        struct connection *connection = CONTAINER_OF(link, struct connection, link);
        struct message_buffer *request = connection->deferred_request;
        if (!request)
            continue;
        connection->deferred_request = nullptr;
        dispatch_request(connection, &(struct frame){.route = connection->deferred_route,
                                                     .message = request->bytes,
                                                     .message_size = request->capacity});
        message_buffer_free(request);
    }
}
