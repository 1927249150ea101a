#include "server/rpc/name_handlers.h"

#include <stdlib.h>
#include <string.h>

#include "common/utf8.h"
#include "server/jobs/dependencies.h"
#include "server/jobs/model_warm_up.h"
#include "server/rpc/graph_create.h"
#include "server/rpc/job_decode.h"
#include "server/state/async_work.h"
#include "server/state/handle_table.h"
#include "server/state/model_registry.h"
#include "server/state/name_registry.h"
#include "server/state/transient_names.h"
#include "server/util/buffer_chunks.h"

/* A `publish` request, which may have to compare tensors or compile a graph off the event loop. */
struct publish_request {
    struct name_entry requested;
    uint64_t handle;
    bool exclusive, transient;
    struct client *client;
    struct deferred_reply deferred_reply;
    struct async_work work;
    struct named_value existing_value; /* the name's value when the comparison started */
    bool is_equal, comparison_failed;
    struct model_warm_up warm_up;
};

static bool is_same_object(struct named_value a, struct named_value b)
{
    return a.tensor == b.tensor && a.graph == b.graph;
}

static bool arrays_equal(const struct tensor_desc *a, const struct tensor_desc *b)
{
    size_t size = a->rank * sizeof *a->shape;
    return a->dtype == b->dtype && a->rank == b->rank && a->any_layout == b->any_layout &&
           memcmp(a->shape, b->shape, size) == 0 && memcmp(a->strides, b->strides, size) == 0;
}

static void compare_tensors(struct publish_request *request, const struct tensor *tensor,
                            const struct tensor *existing)
{
    request->is_equal = arrays_equal(&tensor->array, &existing->array);
    int64_t size = tensor_desc_get_span(&tensor->array).end;
    char *staging = malloc(2 * BUFFER_CHUNK_BYTES);
    for (int64_t offset = 0; request->is_equal && offset < size; offset += BUFFER_CHUNK_BYTES) {
        int64_t bytes = min64(size - offset, BUFFER_CHUNK_BYTES);
        const void *requested_data = read_buffer_chunk(tensor->buffer, offset, bytes, staging);
        const void *existing_data = read_buffer_chunk(
            existing->buffer, offset, bytes, staging ? staging + BUFFER_CHUNK_BYTES : nullptr);
        request->comparison_failed = !requested_data || !existing_data;
        request->is_equal =
            requested_data && existing_data && memcmp(requested_data, existing_data, bytes) == 0;
    }
    free(staging);
}

static void compare_values(struct async_work *work)
{
    struct publish_request *request = CONTAINER_OF(work, struct publish_request, work);
    struct named_value requested = request->requested.value, existing = request->existing_value;
    request->is_equal = requested.graph && existing.graph &&
                        strcmp(requested.graph->version, existing.graph->version) == 0;
    if (requested.tensor && existing.tensor)
        compare_tensors(request, requested.tensor, existing.tensor);
}

struct named_value_message {
    Convd__Reply reply;
    Convd__Operand tensor;
    struct graph_message graph;
};

static Convd__Reply *encode_named_value(struct named_value_message *encoded,
                                        struct named_value value, uint64_t handle)
{
    encoded->reply = (Convd__Reply)CONVD__REPLY__INIT;
    if (value.graph) {
        encoded->reply.graph = encode_graph(&encoded->graph, value.graph, handle);
    } else {
        encode_array(&encoded->tensor, &value.tensor->array);
        encoded->tensor.tensor = handle;
        encoded->reply.tensor = &encoded->tensor;
    }
    return &encoded->reply;
}

/* Makes the name that the request has just set transient, if it asks for that. */
static enum convd_error apply_transient_flag(const struct publish_request *request,
                                             struct error *error)
{
    struct tenant *tenant = request->client->tenant;
    struct name_entry *name = tree_map_find(&tenant->names, request->requested.text);
    if (!request->transient)
        return CONVD_OK;
    struct graph *graph;
    if (handle_find_graph(request->client, request->handle, "publish", &graph, error) ||
        transient_name_add(tenant, name, error)) {
        names_remove(tenant, name);
        return error->code;
    }
    handle_replace(request->client, request->handle, nullptr, name->value.graph);
    return CONVD_OK;
}

/* Applies the request. `name` is NULL, or has the requested value or the one that was compared with
 * it. */
static enum convd_error apply_publish(struct publish_request *request, struct name_entry *name,
                                      struct error *error)
{
    const struct name_entry *requested = &request->requested;
    if (!name)
        return names_add(request->client->tenant, requested, error)
                   ? error->code
                   : apply_transient_flag(request, error);
    if (request->comparison_failed)
        return SET_ERROR(error, CONVD_DEVICE_FAILED, "cannot read \"%s\" to compare it",
                         name->text);

    if (is_same_object(name->value, requested->value) || request->is_equal) {
        handle_replace(request->client, request->handle, name->value.tensor, name->value.graph);
        if (!request->transient)
            transient_name_forget(request->client->tenant, name);
    } else if (request->exclusive) {
        return SET_ERROR(error, CONVD_ALREADY_EXISTS, "a different %s is named \"%s\"",
                         name->value.graph ? "graph" : "tensor", name->text);
    } else {
        transient_name_forget(request->client->tenant, name);
        name->shared = requested->shared;
        names_set_value(name, requested->value);
        return apply_transient_flag(request, error);
    }
    name->shared = requested->shared;
    return CONVD_OK;
}

static void try_to_publish(struct async_work *work);

static void after_warm_up(struct model_warm_up *warm_up)
{
    try_to_publish(&CONTAINER_OF(warm_up, struct publish_request, warm_up)->work);
}

/* Returns whether the request is about to replace one graph by another, for the first time. */
static bool needs_warm_up(const struct publish_request *request, const struct name_entry *name)
{
    const struct graph *graph = request->requested.value.graph;
    return !request->warm_up.graph && !request->exclusive && graph && name->value.graph &&
           strcmp(graph->version, name->value.graph->version) != 0;
}

/* Runs again after each comparison, because another request may have changed the name meanwhile. */
static void try_to_publish(struct async_work *work)
{
    struct publish_request *request = CONTAINER_OF(work, struct publish_request, work);
    struct client *client = request->client;
    struct name_entry *name = tree_map_find(&client->tenant->names, request->requested.text);
    bool is_pending = deferred_reply_is_pending(&request->deferred_reply);
    if (is_pending && name && !is_same_object(name->value, request->requested.value) &&
        !is_same_object(name->value, request->existing_value)) {
        named_value_release(request->existing_value);
        request->existing_value = named_value_retain(name->value);
        async_work_start(work, client->server, compare_values, try_to_publish);
        return;
    }
    if (is_pending && name && needs_warm_up(request, name)) {
        request->warm_up.client = client;
        request->warm_up.graph = request->requested.value.graph;
        request->warm_up.on_done = after_warm_up;
        model_warm_up_start(&request->warm_up, name->value.graph);
        return;
    }

    struct error error;
    if (is_pending && apply_publish(request, name, &error))
        deferred_reply_send_error(&request->deferred_reply, &error);
    struct named_value_message encoded;
    deferred_reply_send(&request->deferred_reply,
                        encode_named_value(&encoded, request->requested.value, request->handle));

    named_value_release(request->existing_value);
    tensor_release(request->requested.value.tensor);
    model_release_graph(request->requested.value.graph, HOLDER_HANDLE);
    free(request);
    client_release(client);
}

static enum convd_error check_name(const char *text, struct error *error)
{
    if (*text && strlen(text) <= CONVD__CONSTANT__MAX_NAME_BYTES && utf8_is_printable(text))
        return CONVD_OK;
    return SET_ERROR(error, CONVD_INVALID_ARGUMENT,
                     "a name must be 1 to %d bytes of UTF-8 without control characters",
                     CONVD__CONSTANT__MAX_NAME_BYTES);
}

enum convd_error handle_publish(struct request_context *context)
{
    const Convd__Publish *publish = context->request->publish;
    struct error *error = &context->error;
    struct named_value value = {};
    if (check_name(publish->name, error) ||
        (handle_find_graph(context->client, publish->tensor, "publish", &value.graph, error) &&
         handle_find_tensor(context->client, publish->tensor, "publish", &value.tensor, error)))
        return error->code;
    if (publish->transient && (value.tensor || publish->shared))
        return SET_ERROR(error, CONVD_INVALID_ARGUMENT,
                         "only the name of a graph can be transient, and it cannot be shared");
    if (value.tensor && dependencies_has_writer(context->client, value.tensor))
        return SET_ERROR(error, CONVD_INVALID_ARGUMENT,
                         "the tensor is still being written; wait for the job that produces it "
                         "before publishing it");
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): one of the two was found
    if ((value.graph ? value.graph->account : value.tensor->buffer->account) !=
        &context->tenant->account)
        return SET_ERROR(error, CONVD_PERMISSION_DENIED,
                         "the %s is another tenant's; publish a copy of it",
                         value.graph ? "graph" : "tensor");

    struct publish_request *request = malloc(sizeof *request);
    if (!request)
        return SET_NO_MEMORY_ERROR(error);
    *request = (struct publish_request){
        .requested = {.value = {value.tensor ? tensor_retain(value.tensor) : nullptr,
                                model_retain_graph(value.graph, HOLDER_HANDLE)},
                      .shared = publish->shared},
        .handle = publish->tensor,
        .exclusive = publish->exclusive,
        .transient = publish->transient,
        .client = client_retain(context->client)};
    memcpy(request->requested.text, publish->name, strlen(publish->name) + 1);
    request_defer_reply(context, &request->deferred_reply, nullptr);
    try_to_publish(&request->work);
    return CONVD_OK;
}

/* Returns the name that `message` specifies, or NULL with an error. Another tenant's private name
 * is reported as missing unless `is_privileged` is set. */
static struct name_entry *find_name(struct request_context *context, const Convd__Name *message,
                                    bool is_privileged, struct tenant **owner)
{
    if (check_name(message->name, &context->error))
        return nullptr;
    *owner =
        *message->tenant ? tenant_find_by_name(context->server, message->tenant) : context->tenant;
    struct name_entry *name = *owner ? tree_map_find(&(*owner)->names, message->name) : nullptr;
    if (name && (*owner == context->tenant || name->shared || is_privileged))
        return name;
    bool is_own_tenant = *owner == context->tenant;
    error_set(&context->error, CONVD_NOT_FOUND, "tenant %.40s %s no tensor or graph named \"%s\"",
              is_own_tenant ? context->tenant->name : message->tenant,
              is_own_tenant ? "has" : "shares", message->name);
    return nullptr;
}

enum convd_error handle_open(struct request_context *context)
{
    const Convd__Name *requested = context->request->open;
    struct named_value value = {};
    for (size_t i = 0; !value.graph && i < requested->n_holders; i++)
        value.graph = find_graph_of_holder(context, requested->holders[i], requested->graph);
    if (!value.graph) {
        if (requested->n_holders && !*requested->name)
            return SET_ERROR(&context->error, CONVD_NOT_FOUND,
                             "cannot open the graph: no holder has that graph handle");
        struct tenant *owner;
        const struct name_entry *name = find_name(context, requested, false, &owner);
        if (!name)
            return context->error.code;
        value = name->value;
    }
    struct handle *handle;
    if (handle_add(context->client, &handle, &context->error))
        return context->error.code;
    handle_replace(context->client, handle->id, value.tensor, value.graph);
    struct named_value_message encoded;
    request_send_reply(context, encode_named_value(&encoded, value, handle->id));
    return CONVD_OK;
}

enum convd_error handle_unpublish(struct request_context *context)
{
    bool is_administrator = connection_is_administrator(context->destination.connection);
    struct tenant *owner;
    struct name_entry *name =
        find_name(context, context->request->unpublish, is_administrator, &owner);
    if (!name)
        return context->error.code;
    if (owner != context->tenant && !is_administrator)
        return SET_ERROR(&context->error, CONVD_PERMISSION_DENIED,
                         "only an administrator can delete another tenant's name");
    transient_name_forget(owner, name);
    names_remove(owner, name);
    return CONVD_OK;
}
