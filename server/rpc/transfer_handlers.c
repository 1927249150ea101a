#include "server/rpc/transfer_handlers.h"

#include <inttypes.h>
#include <string.h>

#include "server/jobs/dependencies.h"
#include "server/rpc/job_decode.h"
#include "server/state/arena.h"
#include "server/state/handle_table.h"
#include "server/state/tensor_upload.h"

enum convd_error handle_create_arena(struct request_context *context)
{
    const Convd__CreateArena *message = context->request->create_arena;
    const struct connection *connection = context->destination.connection;
    struct tenant *tenant = context->tenant;
    struct error *error = &context->error;
    if (message->bytes == 0)
        return SET_ERROR(error, CONVD_INVALID_ARGUMENT, "an arena needs at least one byte");
    if (message->bytes > (uint64_t)tenant->limits.memory)
        return tenant_set_memory_error(tenant, "the arena", message->bytes, error);
    if (tenant->arena_count >= tenant->limits.arenas)
        return tenant_set_limit_error(tenant, CONVD_QUOTA_EXCEEDED, "arenas", tenant->limits.arenas,
                                      error);

    int64_t bytes = (int64_t)message->bytes;
    int descriptor =
        message->shared && !connection->remote ? connection->framed_socket.received_fd : -1;
    struct handle *handle;
    if ((message->shared && arena_check_memfd(descriptor, bytes, error)) ||
        handle_add(context->client, &handle, error))
        return error->code;
    if (arena_create(tenant, bytes, descriptor, &handle->arena, error)) {
        handle_release(context->client, handle->id);
        return error->code;
    }
    Convd__Reply reply = CONVD__REPLY__INIT;
    reply.arena = handle->id;
    request_send_reply(context, &reply);
    return CONVD_OK;
}

enum convd_error handle_create_tensor(struct request_context *context)
{
    const Convd__Operand *message = context->request->create_tensor;
    const struct server *server = context->server;
    struct error *error = &context->error;
    if (!message->on_host && (server->device_count > 1 || !server->devices[0]->host_memory))
        return SET_ERROR(error, CONVD_UNSUPPORTED,
                         "create_tensor needs `on_host`, or a daemon whose only device is the CPU; "
                         "copy from an arena instead");
    if (has_unknown_fields(message))
        return set_unknown_field_error(error, "tensor");
    if (message->data.len > 0 || message->arena || message->tensor || message->offset ||
        message->any_layout)
        return SET_INVALID_ERROR(
            error, "create_tensor takes a dtype and a shape; the values follow in `write`");
    struct tensor_desc array = {.dtype = (enum dtype)message->dtype};
    array.rank = decode_list(array.shape, MAX_RANK, message->shape, message->n_shape);
    if (tensor_desc_make_dense(&array, "the tensor", error))
        return error->code;
    if (message->n_strides > 0 || tensor_desc_count_elements(&array) == 0)
        return SET_ERROR(error, CONVD_INVALID_ARGUMENT,
                         "create_tensor needs at least one element, and no strides");

    struct handle *handle;
    if (handle_add_tensor(context->client, server->host_device, &array, &handle, error))
        return error->code;
    if (tensor_upload_create(handle->tensor->buffer, &handle->upload, error)) {
        handle_release(context->client, handle->id);
        return error->code;
    }
    Convd__Operand tensor;
    encode_array(&tensor, &array);
    tensor.tensor = handle->id;
    Convd__Reply reply = CONVD__REPLY__INIT;
    reply.tensor = &tensor;
    request_send_reply(context, &reply);
    return CONVD_OK;
}

/* Returns `data` + `offset`, or NULL with an error unless the chunk is within `size` bytes. */
static uint8_t *locate_chunk(struct request_context *context, const char *kind, uint8_t *data,
                             uint64_t size, uint64_t offset, uint64_t bytes)
{
    if (offset <= size && bytes <= size - offset && bytes <= CONVD__CONSTANT__MAX_INLINE_BYTES)
        return data + offset;
    error_set(&context->error, CONVD_INVALID_ARGUMENT,
              "a chunk of %" PRIu64 " bytes at offset %" PRIu64 " must be within its %s of %" PRIu64
              " bytes and have at most %d bytes",
              bytes, offset, kind, size, CONVD__CONSTANT__MAX_INLINE_BYTES);
    return nullptr;
}

static uint8_t *locate_in_arena(struct request_context *context, uint64_t id, uint64_t offset,
                                uint64_t bytes)
{
    struct arena *arena;
    if (handle_find_arena(context->client, id, "the chunk", &arena, &context->error))
        return nullptr;
    return locate_chunk(context, "arena", arena->data, arena->bytes, offset, bytes);
}

static uint8_t *locate_in_tensor(struct request_context *context, const Convd__Read *chunk)
{
    struct tensor *tensor;
    if (handle_find_tensor(context->client, chunk->tensor, "the chunk", &tensor, &context->error))
        return nullptr;
    const struct device_buffer *buffer = tensor->buffer;
    if (buffer->device->host_memory && !tensor->array.any_layout &&
        !dependencies_has_writer(context->client, tensor))
        return locate_chunk(context, "tensor", buffer->data, buffer->bytes, chunk->offset,
                            chunk->bytes);
    error_set(&context->error, CONVD_UNSUPPORTED,
              "cannot read a tensor that is on a GPU, has the layout \"any\" or is still being "
              "written; copy it to an arena");
    return nullptr;
}

static enum convd_error write_to_tensor(struct request_context *context, const Convd__Write *chunk)
{
    struct handle *handle = tree_map_find(&context->client->handles, &chunk->tensor);
    if (!handle || !handle->upload)
        return SET_ERROR(&context->error, CONVD_NOT_FOUND,
                         "cannot write to handle %" PRIu64
                         ": it is not an unfinished tensor of this client",
                         chunk->tensor);
    if (tensor_upload_write(handle->upload, chunk->offset, chunk->data.data, chunk->data.len,
                            &context->error))
        return context->error.code;
    if (tensor_upload_is_complete(handle->upload)) {
        tensor_upload_free(handle->upload);
        handle->upload = nullptr;
    }
    return CONVD_OK;
}

enum convd_error handle_write(struct request_context *context)
{
    const Convd__Write *chunk = context->request->write;
    if (chunk->tensor)
        return write_to_tensor(context, chunk);
    uint8_t *destination = locate_in_arena(context, chunk->arena, chunk->offset, chunk->data.len);
    if (!destination)
        return context->error.code;
    if (chunk->data.len > 0)
        memcpy(destination, chunk->data.data, chunk->data.len);
    return CONVD_OK;
}

enum convd_error handle_read(struct request_context *context)
{
    const Convd__Read *chunk = context->request->read;
    Convd__Reply reply = CONVD__REPLY__INIT;
    reply.data.data = chunk->tensor
                          ? locate_in_tensor(context, chunk)
                          : locate_in_arena(context, chunk->arena, chunk->offset, chunk->bytes);
    reply.data.len = chunk->bytes;
    if (!reply.data.data)
        return context->error.code;
    request_send_reply(context, &reply);
    return CONVD_OK;
}
