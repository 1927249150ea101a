#include "client/lib/models/model_fork.h"

#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "client/lib/models/model.h"

/* Sends `request` on a new connection, and returns whether the daemon accepted it. */
static bool exchange_once(struct convd_client *client, struct connection *connection,
                          const Convd__Request *request)
{
    struct call_timeout timeout = timeout_start(client, CLEANUP_TIMEOUT_NS, false);
    struct frame frame;
    connection->request_id = 1;
    if (connection_encode(connection, FRAME_IPC, request) ||
        connection_open(connection, &timeout, timeout.deadline_ns) ||
        connection_send(connection, &timeout, -1, NO_TIMEOUT) ||
        connection_receive(connection, &timeout, NO_TIMEOUT, &frame))
        return false;
    struct decode_arena reply_arena;
    const Convd__Reply *reply = decode_arena_unpack(&reply_arena, &convd__reply__descriptor,
                                                    frame.message, frame.message_size);
    bool accepted = reply && !reply->error;
    decode_arena_free(&reply_arena);
    return accepted;
}

/* Opens a connection that retains `handles` and stores it in `holder`, if possible. Releases the
 * lock meanwhile. */
static void retain_graphs(struct convd_client *client, struct graph_holder *holder,
                          uint64_t *handles, size_t handle_count)
{
    ProtobufCBinaryData key = {sizeof holder->connection_key, holder->connection_key};
    Convd__RetainGraphs retain = CONVD__RETAIN_GRAPHS__INIT;
    retain.holder = (ProtobufCBinaryData){sizeof holder->parent_key, holder->parent_key};
    retain.n_graphs = handle_count;
    retain.graphs = handles;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.version = CONVD__CONSTANT__PROTOCOL_VERSION;
    request.token = client->token;
    request.tenant = client->tenant;
    request.client = key;
    request.call_case = CONVD__REQUEST__CALL_RETAIN_GRAPHS;
    request.retain_graphs = &retain;

    struct connection *connection = connection_create(0);
    if (!connection)
        return;
    struct saved_error saved;
    save_last_error(&saved);
    state_unlock();
    bool retained =
        getentropy(key.data, key.len) == 0 && exchange_once(client, connection, &request);
    state_lock();
    set_last_error(CONVD_OK, "%s", saved.message);
    if (retained) {
        graph_holder_set_socket(holder, connection->fd);
        connection->fd = -1;
    }
    connection_destroy(connection);
}

void models_before_fork(struct convd_client *client)
{
    size_t count = 0;
    const struct convd_model *model;
    LIST_FOREACH (model, &client->models, link)
        count += model->handle.session == client->session;
    struct graph_holder *holder = count ? malloc(sizeof *holder) : nullptr;
    if (!holder)
        return;
    *holder = (struct graph_holder){.fd = -1, .reference_count = 1};
    memcpy(holder->parent_key, client->key, sizeof holder->parent_key);

    uint64_t *handles =
        client->endpoint.remote || client->unresponsive ? nullptr : calloc(count, sizeof *handles);
    if (handles) {
        count = 0;
        LIST_FOREACH (model, &client->models, link)
            if (model->handle.session == client->session)
                handles[count++] = model->handle.id;
        retain_graphs(client, holder, handles, count);
        free(handles);
    }
    client->holder_for_child = holder;
    if (client->closed)
        graph_holder_release(&client->holder_for_child);
}

void models_after_fork(struct convd_client *client, bool in_child)
{
    struct convd_model *model;
    LIST_FOREACH (model, &client->models, link) {
        if (in_child && client->holder_for_child && model->handle.session == client->session) {
            model->holder = client->holder_for_child;
            model->holder->reference_count++;
        }
    }
    graph_holder_release(&client->holder_for_child);
}

void models_release_holders(struct convd_client *client)
{
    struct convd_model *model;
    LIST_FOREACH (model, &client->models, link)
        graph_holder_release(&model->holder);
    graph_holder_release(&client->holder_for_child);
}
