#include "server/rpc/dispatch.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/decode_arena.h"
#include "server/rpc/deferred_requests.h"
#include "server/rpc/graph_create.h"
#include "server/rpc/graph_describe.h"
#include "server/rpc/job_handlers.h"
#include "server/rpc/job_results.h"
#include "server/rpc/name_handlers.h"
#include "server/rpc/status_handlers.h"
#include "server/rpc/trace_handler.h"
#include "server/rpc/transfer_handlers.h"
#include "server/rpc/tuning_handlers.h"
#include "server/state/handle_table.h"

struct call_entry {
    request_handler *handler;
    bool is_idempotent; /* has no side effects, so its reply is not cached for a resend */
    bool may_defer;
};

static enum convd_error handle_empty_request(struct request_context *)
{
    return CONVD_OK;
}

static enum convd_error handle_goodbye(struct request_context *context)
{
    context->destination.cache_entry = nullptr;
    client_end(context->client);
    return CONVD_OK;
}

static const struct call_entry calls[] = {
    [CONVD__REQUEST__CALL__NOT_SET] = {.handler = handle_empty_request},
    [CONVD__REQUEST__CALL_HELLO] = {.handler = handle_hello, .is_idempotent = true},
    [CONVD__REQUEST__CALL_RUN] = {.handler = handle_run},
    [CONVD__REQUEST__CALL_SUBMIT] = {.handler = handle_submit},
    [CONVD__REQUEST__CALL_WAIT] = {.handler = handle_wait, .may_defer = true},
    [CONVD__REQUEST__CALL_CANCEL] = {.handler = handle_cancel, .may_defer = true},
    [CONVD__REQUEST__CALL_CREATE_ARENA] = {.handler = handle_create_arena},
    [CONVD__REQUEST__CALL_CREATE_TENSOR] = {.handler = handle_create_tensor},
    [CONVD__REQUEST__CALL_WRITE] = {.handler = handle_write},
    [CONVD__REQUEST__CALL_READ] = {.handler = handle_read, .is_idempotent = true},
    [CONVD__REQUEST__CALL_PUBLISH] = {.handler = handle_publish, .may_defer = true},
    [CONVD__REQUEST__CALL_OPEN] = {.handler = handle_open},
    [CONVD__REQUEST__CALL_UNPUBLISH] = {.handler = handle_unpublish},
    [CONVD__REQUEST__CALL_STATUS] = {.handler = handle_status, .is_idempotent = true},
    [CONVD__REQUEST__CALL_LIST] = {.handler = handle_list, .is_idempotent = true},
    [CONVD__REQUEST__CALL_TRACE] = {.handler = handle_trace},
    [CONVD__REQUEST__CALL_EXPLAIN] = {.handler = handle_explain, .may_defer = true},
    [CONVD__REQUEST__CALL_BENCH] = {.handler = handle_bench, .may_defer = true},
    [CONVD__REQUEST__CALL_TUNE] = {.handler = handle_tune, .may_defer = true},
    [CONVD__REQUEST__CALL_GOODBYE] = {.handler = handle_goodbye},
    [CONVD__REQUEST__CALL_CREATE_GRAPH] = {.handler = handle_create_graph, .may_defer = true},
    [CONVD__REQUEST__CALL_RETAIN_GRAPHS] = {.handler = handle_retain_graphs},
    [CONVD__REQUEST__CALL_DESCRIBE_GRAPH] = {.handler = handle_describe_graph, .may_defer = true},
};

static enum convd_error find_named_tenant(struct request_context *context)
{
    const char *name = context->request->tenant;
    if (*context->request->token || !connection_is_administrator(context->destination.connection))
        return SET_ERROR(
            &context->error, CONVD_PERMISSION_DENIED,
            "only an administrator (root or the daemon's own user, locally and without a "
            "token) can act as another tenant");
    context->tenant = tenant_resolve_name(context->server, name);
    if (!context->tenant)
        return SET_ERROR(&context->error, CONVD_NOT_FOUND,
                         "the tenant to act as is neither in the daemon's configuration nor uid:N");
    return CONVD_OK;
}

static enum convd_error find_tenant(struct request_context *context)
{
    const struct connection *connection = context->destination.connection;
    const char *token = context->request->token;
    if (*context->request->tenant)
        return find_named_tenant(context);
    if (!*token && connection->remote)
        return SET_ERROR(&context->error, CONVD_UNAUTHENTICATED,
                         "the network needs a token; set CONVD_TOKEN to a tenant's");
    context->tenant = *token ? tenant_find_by_token(context->server, token) : connection->tenant;
    if (!context->tenant)
        return SET_ERROR(&context->error, CONVD_UNAUTHENTICATED,
                         "the token is not in the daemon's configuration");
    return CONVD_OK;
}

static enum convd_error find_client(struct request_context *context)
{
    const Convd__Request *request = context->request;
    struct client_key key = {.remote = context->destination.connection->remote};
    if (request->instance && request->instance != context->server->instance)
        return SET_ERROR(&context->error, CONVD_CLIENT_LOST,
                         "the daemon has restarted, and this client's handles and jobs are lost");
    if (request->client.len == 0)
        return client_create(context->tenant, nullptr, key.remote, &context->client,
                             &context->error);
    if (request->client.len != sizeof key.bytes)
        return SET_ERROR(&context->error, CONVD_INVALID_ARGUMENT,
                         "a client key must have %zu bytes, but has %zu", sizeof key.bytes,
                         request->client.len);

    memcpy(key.bytes, request->client.data, sizeof key.bytes);
    context->client = client_find(context->tenant, &key);
    if (context->client)
        return CONVD_OK;
    if (request->instance)
        return SET_ERROR(
            &context->error, CONVD_CLIENT_LOST,
            "this client's lease or last connection ended, and its handles were released");
    return client_create(context->tenant, key.bytes, key.remote, &context->client, &context->error);
}

static enum convd_error identify_client(struct request_context *context)
{
    struct connection *connection = context->destination.connection;
    const Convd__Request *request = context->request;
    if (connection->is_sealed)
        return SET_ERROR(&context->error, CONVD_PERMISSION_DENIED,
                         "a connection accepts no request after retain_graphs");
    if (connection->client) {
        context->tenant = connection->tenant;
        context->client = connection->client;
        if (context->client->has_ended)
            return SET_ERROR(&context->error, CONVD_CLIENT_LOST,
                             "this client has ended with a goodbye request");
        return CONVD_OK;
    }

    if (find_tenant(context))
        return context->error.code;
    if (!connection->remote && !connection_is_within_limit(connection, context->tenant))
        return tenant_set_limit_error(context->tenant, CONVD_QUOTA_EXCEEDED, "connections",
                                      context->tenant->limits.connections, &context->error);
    if (find_client(context))
        return context->error.code;
    if (!connection->remote)
        connection_bind_client(connection, context->client, *request->token || *request->tenant);
    return CONVD_OK;
}

static enum convd_error call_handler(struct request_context *context)
{
    const Convd__Request *request = context->request;
    size_t index = request->call_case;
    if (index >= sizeof calls / sizeof *calls || !calls[index].handler ||
        request->base.n_unknown_fields > 0)
        return SET_ERROR(&context->error, CONVD_UNSUPPORTED,
                         "this daemon, version " CONVD_VERSION ", does not know that call");

    const struct call_entry *call = &calls[index];
    if (request_check_duplicate(context, call->is_idempotent))
        return context->error.code;
    if (context->answered)
        return CONVD_OK;
    for (size_t i = 0; i < request->n_release; i++)
        handle_release(context->client, request->release[i]);

    /* Rejects a new local client, because the restart would discard its state. */
    if (index == CONVD__REQUEST__CALL_HELLO && context->server->socket_activated &&
        context->server->stopping && !context->client->key.remote)
        return SET_ERROR(&context->error, CONVD_UNAVAILABLE, "the daemon is stopping");

    /* The relay does not report how many connections it has, so pending replies are limited
     * instead. */
    const struct tenant *tenant = context->tenant;
    if (call->may_defer &&
        tenant->deferred_reply_count >= tenant->limits.connections + tenant->limits.jobs)
        return tenant_set_limit_error(tenant, CONVD_QUOTA_EXCEEDED, "connections",
                                      tenant->limits.connections, &context->error);
    return call->handler(context);
}

static void serve_request(struct request_context *context, const struct frame *frame)
{
    const Convd__Request *request = context->request;
    if (request->client.len > 0 || request->call_case == CONVD__REQUEST__CALL_HELLO)
        context->destination.instance = context->server->instance;

    struct client *client = client_retain(context->client);
    client_renew_lease(client);
    if (call_handler(context)) {
        defer_or_reject_request(context, frame);
    } else if (!context->answered) {
        Convd__Reply reply = CONVD__REPLY__INIT;
        request_send_reply(context, &reply);
    }
    if (client_is_transient(client) && list_is_empty(&client->deferred_replies))
        client_end(client);
    client_release(client);
}

static enum convd_error decode_request(struct request_context *context,
                                       struct decode_arena *scratch, const struct frame *frame)
{
    context->request = decode_arena_unpack(scratch, &convd__request__descriptor, frame->message,
                                           frame->message_size);
    if (scratch->out_of_memory)
        return SET_NO_MEMORY_ERROR(&context->error);
    if (!context->request)
        return SET_ERROR(&context->error, CONVD_PROTOCOL,
                         "the message is not a convd.Request, or has too many fields");
    if (context->request->version != CONVD__CONSTANT__PROTOCOL_VERSION)
        return SET_ERROR(&context->error, CONVD_PROTOCOL,
                         "the request has protocol version %u, but this daemon supports version %d",
                         context->request->version, CONVD__CONSTANT__PROTOCOL_VERSION);
    return CONVD_OK;
}

/* Returns true if `route` is that of the pending request. A local connection has one request at a
 * time, so a different request abandons the pending one. */
static bool repeats_pending_request(struct connection *connection, const struct route *route)
{
    if (connection->remote || list_is_empty(&connection->deferred_replies))
        return false;
    const struct deferred_reply *deferred =
        CONTAINER_OF(connection->deferred_replies.next, struct deferred_reply, in_connection);
    if (route_equal(&deferred->destination.route, route))
        return true;
    deferred_replies_disconnect(connection);
    return false;
}

void dispatch_request(struct connection *connection, const struct frame *frame)
{
    if (repeats_pending_request(connection, &frame->route))
        return;
    connection_drop_deferred_request(connection);
    server_record_activity(connection->server);

    struct decode_arena scratch;
    struct request_context context = {
        .server = connection->server,
        .destination = {.connection = connection, .route = frame->route}};
    if (decode_request(&context, &scratch, frame) || identify_client(&context))
        request_send_error(&context);
    else
        serve_request(&context, frame);
    decode_arena_free(&scratch);
}
