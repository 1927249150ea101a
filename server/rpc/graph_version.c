/* The digest covers the protocol's encoding of the graph, and not the daemon's structures, so that
 * it is the same in later releases. A constant counts by its type, shape, strides and bytes,
 * whether it came inline or as a tensor. */
#include "server/rpc/graph_version.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "server/rpc/graph_create.h"
#include "server/state/async_work.h"
#include "server/state/handle_table.h"
#include "server/state/model_registry.h"
#include "server/util/buffer_chunks.h"

struct version_request {
    struct client *client;
    struct graph *graph;
    struct deferred_reply deferred_reply;
    struct link in_tenant;
    struct async_work work;

    XXH3_state_t *hash;
    int node_index; /* with `offset`, the next byte of the constants to hash */
    int64_t offset;
    bool read_failed;
};

struct hashing_buffer {
    ProtobufCBuffer base;
    XXH3_state_t *hash;
};

static void append_to_hash(ProtobufCBuffer *buffer, size_t size, const uint8_t *data)
{
    XXH3_128bits_update(((struct hashing_buffer *)buffer)->hash, data, size);
}

static void hash_message(XXH3_state_t *hash, const ProtobufCMessage *message)
{
    uint64_t size = protobuf_c_message_get_packed_size(message);
    XXH3_128bits_update(hash, &size, sizeof size);
    struct hashing_buffer buffer = {.base.append = append_to_hash, .hash = hash};
    protobuf_c_message_pack_to_buffer(message, &buffer.base);
}

static void hash_node(XXH3_state_t *hash, Convd__Node message, const struct node *node)
{
    struct tensor_desc array = {.dtype = node->settings.dtype, .rank = node->settings.rank};
    Convd__Operand constant = CONVD__OPERAND__INIT;
    message.constant = node->kind == NODE_CONSTANT ? &constant : nullptr;
    if (node->tensor) {
        array = node->tensor->array;
    } else if (message.constant) {
        memcpy(array.shape, node->settings.shape, sizeof array.shape);
        tensor_desc_make_dense(&array, "a constant", &(struct error){});
    }
    constant.dtype =
        array.dtype == DTYPE_F32 ? CONVD__DTYPE__DTYPE_NONE : (Convd__Dtype)array.dtype;
    constant.n_shape = constant.n_strides = (size_t)array.rank;
    constant.shape = array.shape;
    constant.strides = array.strides;
    hash_message(hash, &message.base);
}

/* Hashes all but the constants' bytes. */
static void hash_structure(XXH3_state_t *hash, Convd__Graph message, const struct graph *graph)
{
    uint64_t node_count = message.n_nodes;
    XXH3_128bits_update(hash, &node_count, sizeof node_count);
    for (int i = 0; i < graph->node_count; i++)
        hash_node(hash, *message.nodes[i], &graph->nodes[i]);
    message.n_nodes = 0;
    hash_message(hash, &message.base);
}

/* Hashes up to BUFFER_CHUNK_BYTES of the constants, off the loop. */
static void hash_constants(struct async_work *work)
{
    struct version_request *request = CONTAINER_OF(work, struct version_request, work);
    void *buffer = malloc(BUFFER_CHUNK_BYTES);
    for (int64_t remaining_bytes = BUFFER_CHUNK_BYTES;
         remaining_bytes && request->node_index < request->graph->node_count;) {
        const struct node *node = &request->graph->nodes[request->node_index];
        int64_t size = node->tensor ? tensor_desc_get_span(&node->tensor->array).end
                       : node->kind == NODE_CONSTANT ? node->data_bytes
                                                     : 0;
        int64_t bytes = min64(size - request->offset, remaining_bytes);
        if (bytes) {
            const void *data = node->tensor ? read_buffer_chunk(node->tensor->buffer,
                                                                request->offset, bytes, buffer)
                                            : (const char *)node->data + request->offset;
            if ((request->read_failed = !data))
                break;
            XXH3_128bits_update(request->hash, data, (size_t)bytes);
        }
        remaining_bytes -= bytes;
        request->offset += bytes;
        if (request->offset == size) {
            request->node_index++;
            request->offset = 0;
        }
    }
    free(buffer);
}

static void reply_with_graph(struct version_request *request)
{
    struct error error;
    struct handle *handle = nullptr;
    if (request->read_failed)
        error_set(&error, CONVD_DEVICE_FAILED, "failed to read the constant of node %d",
                  request->node_index);
    if (request->read_failed || handle_add(request->client, &handle, &error)) {
        deferred_reply_send_error(&request->deferred_reply, &error);
        return;
    }
    XXH128_hash_t digest = XXH3_128bits_digest(request->hash);
    snprintf(request->graph->version, sizeof request->graph->version, "%016" PRIx64 "%016" PRIx64,
             digest.high64, digest.low64);
    uint64_t id = handle->id;
    if (model_create(request->client->tenant, request->graph, &error)) {
        handle_release(request->client, id);
        deferred_reply_send_error(&request->deferred_reply, &error);
        return;
    }
    handle->graph = model_retain_graph(request->graph, HOLDER_HANDLE);

    struct graph_message message;
    Convd__Reply reply = CONVD__REPLY__INIT;
    reply.graph = encode_graph(&message, request->graph, id);
    if (!deferred_reply_send(&request->deferred_reply, &reply))
        handle_release(request->client, id);
}

static void finish_chunk(struct async_work *work);

/* A tenant's requests share one pool thread, round-robin, so that they delay no other tenant's. */
static void start_next_chunk(struct tenant *tenant)
{
    struct link *first = tenant->version_requests.next;
    if (!list_is_empty(&tenant->version_requests))
        async_work_start(&CONTAINER_OF(first, struct version_request, in_tenant)->work,
                         tenant->server, hash_constants, finish_chunk);
}

static void finish_chunk(struct async_work *work)
{
    struct version_request *request = CONTAINER_OF(work, struct version_request, work);
    struct client *client = request->client;
    struct tenant *tenant = client->tenant;
    bool is_finished = !deferred_reply_is_pending(&request->deferred_reply) ||
                       request->read_failed || request->node_index == request->graph->node_count;
    list_remove(&request->in_tenant);
    if (!is_finished)
        list_append(&tenant->version_requests, &request->in_tenant);
    start_next_chunk(tenant);
    if (!is_finished)
        return;
    if (deferred_reply_is_pending(&request->deferred_reply))
        reply_with_graph(request);
    XXH3_freeState(request->hash);
    graph_release(request->graph);
    tenant_deallocate(tenant, request, sizeof *request);
    client_release(client);
}

enum convd_error graph_version_start(struct request_context *context, struct graph *graph)
{
    struct tenant *tenant = context->tenant;
    struct version_request *request =
        tenant_allocate(tenant, "a graph", sizeof *request, sizeof *request, &context->error);
    if (!request)
        return context->error.code;
    XXH3_state_t *hash = XXH3_createState();
    if (!hash) {
        tenant_deallocate(tenant, request, sizeof *request);
        return SET_NO_MEMORY_ERROR(&context->error);
    }
    *request = (struct version_request){
        .client = client_retain(context->client), .graph = graph_retain(graph), .hash = hash};
    XXH3_128bits_reset(hash);
    hash_structure(hash, *context->request->create_graph, graph);
    request_defer_reply(context, &request->deferred_reply, nullptr);
    list_append(&tenant->version_requests, &request->in_tenant);
    if (tenant->version_requests.next == &request->in_tenant)
        start_next_chunk(tenant);
    return CONVD_OK;
}
