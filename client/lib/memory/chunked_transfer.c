#include "client/lib/memory/chunked_transfer.h"

#include <string.h>

#include "engine/shape/view.h"

constexpr int64_t CHUNK_BYTES = (int64_t)CONVD__CONSTANT__CHUNK_BYTES;
/* A connection carries one chunk at a time, so several are needed to keep the link and relay
 * busy. */
constexpr int MAX_TRANSFER_CONNECTIONS = 4;

int transfer_acquire_arena(struct rpc_call *call, int64_t bytes, struct remote_arena *arena)
{
    struct convd_client *client = call->client;
    uint64_t session = call->timeout.session;
    state_lock();
    if (session == client->session) {
        if (client->cached_arena.bytes >= bytes)
            *arena = client->cached_arena;
        else
            client_queue_release(client, session, client->cached_arena.handle);
        client->cached_arena = (struct remote_arena){};
    }
    state_unlock();
    if (arena->handle)
        return CONVD_OK;

    Convd__CreateArena create = CONVD__CREATE_ARENA__INIT;
    create.bytes = (uint64_t)bytes;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = CONVD__REQUEST__CALL_CREATE_ARENA;
    request.create_arena = &create;
    int code = rpc_exchange(call, &request, -1);
    if (code)
        return code;
    *arena = (struct remote_arena){call->reply->arena, bytes};
    return arena->handle ? CONVD_OK : rpc_set_reply_error(call, "arena");
}

void transfer_release_arena(struct convd_client *client, uint64_t session,
                            struct remote_arena arena, bool reusable)
{
    if (reusable && session == client->session && arena.bytes > client->cached_arena.bytes) {
        struct remote_arena smaller = client->cached_arena;
        client->cached_arena = arena;
        client->cached_arena_idle_since_ns = clock_get_ns();
        arena = smaller;
    }
    client_queue_release(client, session, arena.handle);
}

struct transfer {
    bool is_write;
    struct remote_address address;
    char *data;
    int64_t bytes;
};

static size_t get_chunk_size(const struct transfer *transfer, int64_t chunk)
{
    return (size_t)min64(CHUNK_BYTES, transfer->bytes - chunk * CHUNK_BYTES);
}

static void send_chunk(struct rpc_call *call, const struct transfer *transfer, int64_t chunk)
{
    Convd__Write write = CONVD__WRITE__INIT;
    Convd__Read read = CONVD__READ__INIT;
    write.arena = read.arena = transfer->address.arena;
    write.tensor = read.tensor = transfer->address.tensor;
    write.offset = read.offset = transfer->address.offset + (uint64_t)(chunk * CHUNK_BYTES);
    write.data.data = (uint8_t *)transfer->data + chunk * CHUNK_BYTES;
    write.data.len = read.bytes = get_chunk_size(transfer, chunk);
    Convd__Request request = CONVD__REQUEST__INIT;
    if (transfer->is_write) {
        request.call_case = CONVD__REQUEST__CALL_WRITE;
        request.write = &write;
    } else {
        request.call_case = CONVD__REQUEST__CALL_READ;
        request.read = &read;
    }
    rpc_send(call, &request, -1);
}

static int receive_chunk(struct rpc_call *call, const struct transfer *transfer, int64_t chunk)
{
    int code = rpc_receive(call);
    if (code || transfer->is_write)
        return code;
    ProtobufCBinaryData data = call->reply->data;
    if (data.len != get_chunk_size(transfer, chunk))
        return rpc_set_reply_error(call, "data");
    memcpy(transfer->data + chunk * CHUNK_BYTES, data.data, data.len);
    return CONVD_OK;
}

static int transfer_chunks(struct rpc_call *call, const struct transfer *transfer)
{
    int64_t chunk_count = ceil_div(transfer->bytes, CHUNK_BYTES);
    struct rpc_call extra_calls[MAX_TRANSFER_CONNECTIONS - 1],
        *calls[MAX_TRANSFER_CONNECTIONS] = {call};
    int call_count = 1;
    while (call->client->endpoint.remote &&
           call_count < min64(chunk_count, MAX_TRANSFER_CONNECTIONS) &&
           !rpc_begin(&extra_calls[call_count - 1], &call->timeout, ACQUIRE_NONBLOCKING)) {
        calls[call_count] = &extra_calls[call_count - 1];
        call_count++;
    }

    int code = CONVD_OK;
    int64_t sent_count = 0;
    for (int64_t chunk = 0; !code && chunk < chunk_count; chunk++) {
        for (; sent_count < min64(chunk + call_count, chunk_count); sent_count++)
            send_chunk(calls[sent_count % call_count], transfer, sent_count);
        code = receive_chunk(calls[chunk % call_count], transfer, chunk);
        /* A fast transfer never waits, and only waits check the timeout. */
        if (!code && chunk % 64 == 63)
            code = timeout_check(&call->timeout);
    }

    state_lock();
    for (int i = 0; code && i < call_count; i++)
        connection_close(calls[i]->connection);
    state_unlock();
    for (int i = 1; i < call_count; i++)
        rpc_end(calls[i]);
    return code;
}

int transfer_write(struct rpc_call *call, struct remote_address address, const char *data,
                   int64_t bytes)
{
    return transfer_chunks(call, &(struct transfer){true, address, (char *)data, bytes});
}

int transfer_read(struct rpc_call *call, struct remote_address address, char *data, int64_t bytes)
{
    return transfer_chunks(call, &(struct transfer){false, address, data, bytes});
}
