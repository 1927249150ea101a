#include "server/state/handle_table.h"

#include <inttypes.h>
#include <stdlib.h>

#include "server/state/arena.h"
#include "server/state/model_registry.h"
#include "server/state/tensor_upload.h"
#include "server/state/transient_names.h"

/* Starts at a random number, so that another client's handle, or one from before a restart, is not
 * valid. */
static uint64_t generate_handle_id(struct client *client)
{
    if (client->last_handle == 0) {
        uv_random(nullptr, nullptr, &client->last_handle, sizeof client->last_handle, 0, nullptr);
        client->last_handle >>= 2;
    }
    return ++client->last_handle;
}

enum convd_error handle_add(struct client *client, struct handle **added, struct error *error)
{
    return handle_add_with_id(client, generate_handle_id(client), added, error);
}

enum convd_error handle_add_with_id(struct client *client, uint64_t id, struct handle **added,
                                    struct error *error)
{
    if (client_is_transient(client))
        return SET_ERROR(error, CONVD_INVALID_ARGUMENT,
                         "on the network, only a request with a client key can get a handle");
    struct handle *handle =
        tenant_allocate(client->tenant, "a handle", sizeof *handle, BOOKKEEPING_BYTES, error);
    if (!handle)
        return error->code;
    *handle = (struct handle){.id = id};
    if (!tree_map_insert(&client->handles, handle)) {
        tenant_deallocate(client->tenant, handle, BOOKKEEPING_BYTES);
        return SET_NO_MEMORY_ERROR(error);
    }
    *added = handle;
    return CONVD_OK;
}

enum convd_error handle_add_tensor(struct client *client, struct device *device,
                                   const struct tensor_desc *array, struct handle **added,
                                   struct error *error)
{
    struct handle *handle;
    struct tensor *tensor;
    if (handle_add(client, &handle, error))
        return error->code;
    if (tenant_create_tensor(client->tenant, device, array, &tensor, error)) {
        handle_release(client, handle->id);
        return error->code;
    }
    handle->tensor = tensor;
    *added = handle;
    return CONVD_OK;
}

enum convd_error handle_find_arena(const struct client *client, uint64_t id, const char *name,
                                   struct arena **arena, struct error *error)
{
    const struct handle *handle = tree_map_find(&client->handles, &id);
    if (!handle || !handle->arena)
        return SET_ERROR(error, CONVD_NOT_FOUND,
                         "%s names an arena that this client does not have (handle %" PRIu64 ")",
                         name, id);
    *arena = handle->arena;
    return CONVD_OK;
}

enum convd_error handle_find_tensor(const struct client *client, uint64_t id, const char *name,
                                    struct tensor **tensor, struct error *error)
{
    const struct handle *handle = tree_map_find(&client->handles, &id);
    if (!handle || !handle->tensor || handle->upload)
        return SET_ERROR(error, CONVD_NOT_FOUND,
                         "%s names a tensor that this client does not have: it was freed, it is "
                         "another client's, or the job that produces it failed (handle %" PRIu64
                         ")",
                         name, id);
    *tensor = handle->tensor;
    return CONVD_OK;
}

enum convd_error handle_find_graph(const struct client *client, uint64_t id, const char *name,
                                   struct graph **graph, struct error *error)
{
    const struct handle *handle = tree_map_find(&client->handles, &id);
    if (!handle || !handle->graph)
        return SET_ERROR(error, CONVD_NOT_FOUND,
                         "%s names a graph that this client does not have (handle %" PRIu64 ")",
                         name, id);
    *graph = handle->graph;
    return CONVD_OK;
}

void handle_replace(struct client *client, uint64_t id, struct tensor *tensor, struct graph *graph)
{
    struct handle *handle = tree_map_find(&client->handles, &id);
    if (!handle || handle->upload)
        return;
    bool holds_transient_name = transient_name_retain(client->tenant, graph);
    if (handle->holds_transient_name)
        transient_name_release(client->tenant, handle->graph);
    handle->holds_transient_name = holds_transient_name;
    struct handle old = *handle;
    handle->tensor = tensor ? tensor_retain(tensor) : nullptr;
    handle->graph = model_retain_graph(graph, HOLDER_HANDLE);
    tensor_release(old.tensor);
    model_release_graph(old.graph, HOLDER_HANDLE);
}

void handle_release(struct client *client, uint64_t id)
{
    struct handle *handle = tree_map_find(&client->handles, &id);
    if (!handle)
        return;
    tree_map_remove(&client->handles, &id);
    if (handle->holds_transient_name)
        transient_name_release(client->tenant, handle->graph);
    arena_release(handle->arena);
    tensor_upload_free(handle->upload);
    tensor_release(handle->tensor);
    model_release_graph(handle->graph, HOLDER_HANDLE);
    tenant_deallocate(client->tenant, handle, BOOKKEEPING_BYTES);
}

void handles_release_all(struct client *client)
{
    for (const struct handle *handle; (handle = tree_map_get_any(&client->handles));)
        handle_release(client, handle->id);
}
