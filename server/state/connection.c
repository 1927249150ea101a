#include "server/state/connection.h"

#include <errno.h>
#include <stdlib.h>

#include "server/state/read_throttle.h"
#include "server/state/request_context.h"
#include "server/transport/relay.h"
#include "server/util/async_close.h"

/* The time that a peer has to send its greeting and, if it exceeds the connection limit, to receive
 * that error. */
static constexpr int64_t HANDSHAKE_TIMEOUT_NS = 5 * SECOND_NS;
static constexpr int MAX_CONNECTIONS_OVER_LIMIT = 64;
static constexpr int MAX_RELAY_FRAMES_PER_ITERATION = 16;

static struct connection *get_connection(struct framed_socket *framed_socket)
{
    return CONTAINER_OF(framed_socket, struct connection, framed_socket);
}

static bool may_read(struct framed_socket *framed_socket)
{
    return get_connection(framed_socket)->remote ||
           throttle_try_read(get_connection(framed_socket));
}

static void on_frame(struct framed_socket *framed_socket, const struct frame *frame)
{
    struct connection *connection = get_connection(framed_socket);
    if (connection->on_heartbeat && is_relay_heartbeat(frame)) {
        framed_socket_send(framed_socket, &frame->route, "", 0);
        connection->on_heartbeat(connection->owner);
    } else {
        connection->server->on_frame(connection, frame);
    }
}

static void on_frame_skipped(struct framed_socket *framed_socket, const struct route *route,
                             int reason)
{
    struct connection *connection = get_connection(framed_socket);
    struct error error;
    if (reason == EMSGSIZE)
        error_set(
            &error, CONVD_PROTOCOL,
            "the message is too large: expected at most %d bytes; put larger tensors in an arena",
            CONVD__CONSTANT__MAX_MESSAGE_BYTES);
    else if (reason == EDQUOT)
        tenant_set_memory_error(connection->tenant, "a message", CONVD__CONSTANT__MAX_MESSAGE_BYTES,
                                &error);
    else
        (void)SET_NO_MEMORY_ERROR(&error);
    request_send_error(
        &(struct request_context){.server = connection->server,
                                  .tenant = connection->tenant,
                                  .destination = {.connection = connection, .route = *route},
                                  .error = error});
}

static void on_socket_error(struct framed_socket *framed_socket)
{
    connection_close(get_connection(framed_socket));
}

static void on_closed(struct framed_socket *framed_socket)
{
    free(get_connection(framed_socket));
}

static void on_handshake_timeout(struct timer *timer)
{
    struct connection *connection = CONTAINER_OF(timer, struct connection, handshake_timer);
    if (!connection->framed_socket.handshake_done || connection->over_limit)
        connection_close(connection);
}

struct connection *connection_open(struct server *server, int socket, uid_t user)
{
    static const struct framed_socket_callbacks callbacks = {.may_read = may_read,
                                                             .on_frame = on_frame,
                                                             .on_frame_skipped = on_frame_skipped,
                                                             .on_error = on_socket_error,
                                                             .on_closed = on_closed};
    bool remote = user == NO_USER;
    struct tenant *tenant = remote ? nullptr : tenant_find_or_create_for_user(server, user);
    bool is_admitted =
        remote || (tenant && tenant->connection_count <
                                 tenant->limits.connections + MAX_CONNECTIONS_OVER_LIMIT);
    struct connection *connection = is_admitted ? malloc(sizeof *connection) : nullptr;
    if (connection)
        *connection =
            (struct connection){.framed_socket = {.callbacks = &callbacks,
                                                  .role = FRAME_REP,
                                                  .max_frames_per_iteration =
                                                      remote ? MAX_RELAY_FRAMES_PER_ITERATION : 1,
                                                  .account = tenant ? &tenant->account : nullptr},
                                .server = server,
                                .remote = remote,
                                .user = user,
                                .tenant = tenant};
    if (!connection || !framed_socket_open(&connection->framed_socket, server->loop, socket)) {
        close_socket_async(socket);
        free(connection);
        return nullptr;
    }

    list_init(&connection->deferred_replies);
    list_init(&connection->throttle_link);
    list_append(&server->connections, &connection->link);
    timer_init(&connection->handshake_timer, on_handshake_timeout);
    if (tenant) {
        connection->over_limit = ++tenant->connection_count > tenant->limits.connections;
        timer_schedule(&server->timers, &connection->handshake_timer,
                       clock_get_ns() + HANDSHAKE_TIMEOUT_NS);
    }
    return connection;
}

void connection_drop_deferred_request(struct connection *connection)
{
    message_buffer_free(connection->deferred_request);
    connection->deferred_request = nullptr;
}

void connection_close(struct connection *connection)
{
    framed_socket_close(&connection->framed_socket);
    list_remove(&connection->link);
    list_remove(&connection->throttle_link);
    timer_cancel(&connection->handshake_timer);
    deferred_replies_disconnect(connection);
    connection_drop_deferred_request(connection);
    if (connection->tenant)
        connection->tenant->connection_count--;

    struct client *client = connection->client;
    if (client && --client->connection_count == 0)
        client_end(client);
    if (client)
        client_release(client);
    server_record_activity(connection->server);
    if (connection->on_close)
        connection->on_close(connection->owner);
}

bool connection_is_within_limit(const struct connection *connection, const struct tenant *tenant)
{
    if (tenant != connection->tenant)
        return tenant->connection_count < tenant->limits.connections;
    return !connection->over_limit || tenant->connection_count <= tenant->limits.connections;
}

void connection_bind_client(struct connection *connection, struct client *client, bool by_token)
{
    connection->tenant->connection_count--;
    connection->tenant = client->tenant;
    connection->tenant->connection_count++;
    connection->framed_socket.account = &client->tenant->account;
    connection->client = client_retain(client);
    client->connection_count++;
    connection->by_token = by_token;
    connection->token_generation = client->tenant->token_generation;
    timer_cancel(&connection->handshake_timer);
}

bool connection_is_administrator(const struct connection *connection)
{
    return !connection->remote && !connection->by_token &&
           (connection->user == 0 || connection->user == geteuid());
}

static bool is_revoked(const struct connection *connection)
{
    const struct tenant *tenant = connection->tenant;
    if (connection->by_token)
        return connection->token_generation != tenant->token_generation;
    return tenant->is_configured && tenant->user != connection->user;
}

void connections_close_revoked(struct server *server)
{
    LIST_EACH (link, &server->connections) {
        struct connection *connection = CONTAINER_OF(link, struct connection, link);
        if (!connection->remote && is_revoked(connection))
            connection_close(connection);
    }
}
