#include "client/lib/jobs/tensor.h"

#include "client/lib/jobs/blocking_run.h"

static bool is_small_tensor(const struct convd_array *tensor)
{
    double bytes = (double)convd_dtype_size(tensor->dtype);
    for (int axis = 0; axis < tensor->rank && axis < CONVD_MAX_RANK; axis++)
        bytes *= (double)tensor->shape[axis];
    return bytes <= CONVD__CONSTANT__CHUNK_BYTES;
}

int convd_release(convd_client *client, const struct convd_array *tensor)
{
    uint64_t session = tensor->handle.session;
    if (!client || !session || session >> 32 != client->session >> 32)
        return set_last_error(CONVD_INVALID_ARGUMENT,
                              "convd_release: the array is not a resident tensor of this client");
    state_lock();
    client_queue_release(client, session, tensor->handle.id);
    state_unlock();
    /* On the network, a small tensor does not justify a round trip. The next request, or the
     * background thread, releases it. */
    if (!client->endpoint.remote || !is_small_tensor(tensor))
        rpc_send_best_effort(client, session, nullptr);
    return CONVD_OK;
}

struct name_request {
    const char *tenant, *name;
    unsigned flags;
    struct convd_array *tensor;
};

int publish_handle(struct rpc_call *call, uint64_t handle, const char *name, unsigned flags)
{
    Convd__Publish publish = CONVD__PUBLISH__INIT;
    publish.tensor = handle;
    publish.name = (char *)name;
    publish.shared = (flags & CONVD_SHARED) != 0;
    publish.exclusive = (flags & CONVD_EXCLUSIVE) != 0;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = CONVD__REQUEST__CALL_PUBLISH;
    request.publish = &publish;
    return rpc_exchange(call, &request, -1);
}

static int attempt_publish(struct rpc_call *call, void *context)
{
    const struct name_request *name_request = context;
    struct convd_handle handle = name_request->tensor->handle;
    int code = job_check_handle(call, "the upload", handle);
    if (code || (code = publish_handle(call, handle.id, name_request->name, name_request->flags)))
        return code;
    return decode_resident_tensor(call, call->reply->tensor, name_request->tensor);
}

static int run_copy_job(convd_client *client, const struct convd_job *job,
                        struct convd_result *result)
{
    struct checked_job checked;
    int code = job_check(job, nullptr, &checked);
    if (!code && !(code = job_check_memory(&checked)))
        code = job_run_blocking(client, &checked, result);
    checked_job_free(&checked);
    return code;
}

int convd_upload(convd_client *client, const struct convd_array *array, const char *name,
                 unsigned flags, struct convd_array *tensor)
{
    if (flags && !name)
        return set_last_error(CONVD_INVALID_ARGUMENT,
                              "convd_upload: a tensor must have a name to be %s",
                              flags & CONVD_SHARED ? "shared" : "exclusive");
    struct convd_job job = {.op = CONVD_COPY,
                            .a = *array,
                            .out_layout = array->any_layout ? CONVD_LAYOUT_ANY : 0,
                            .resident = true};
    struct convd_result result;
    int code = run_copy_job(client, &job, &result);
    if (!code && name) {
        code = rpc_perform(client, attempt_publish,
                           &(struct name_request){nullptr, name, flags, &result.array});
        if (code)
            convd_release(client, &result.array);
    }
    *tensor = code ? (struct convd_array){} : result.array;
    return code;
}

int convd_download(convd_client *client, const struct convd_array *tensor, enum convd_layout layout,
                   struct convd_array *array)
{
    if (layout && !tensor->any_layout)
        return set_last_error(
            CONVD_INVALID_ARGUMENT,
            "only a tensor of layout \"any\" can be read in a chosen layout; convert "
            "another with a copy job that names both layout and out_layout");
    struct convd_job job = {.op = CONVD_COPY, .a = *tensor, .out_layout = layout};
    struct convd_result result;
    int code = run_copy_job(client, &job, &result);
    *array = code ? (struct convd_array){} : result.array;
    return code;
}

/* Opens the name if the request has a `tensor` to fill, and otherwise deletes it. */
static int attempt_open_or_delete(struct rpc_call *call, void *context)
{
    const struct name_request *name_request = context;
    Convd__Name name = CONVD__NAME__INIT;
    name.name = (char *)(name_request->name ? name_request->name : "");
    name.tenant = (char *)(name_request->tenant ? name_request->tenant : "");
    Convd__Request request = CONVD__REQUEST__INIT;
    if (name_request->tensor) {
        request.call_case = CONVD__REQUEST__CALL_OPEN;
        request.open = &name;
    } else {
        request.call_case = CONVD__REQUEST__CALL_UNPUBLISH;
        request.unpublish = &name;
    }
    int code = rpc_exchange(call, &request, -1);
    if (code || !name_request->tensor)
        return code;
    if (call->reply->graph) {
        state_lock();
        client_queue_release(call->client, call->timeout.session, call->reply->graph->graph);
        state_unlock();
        return set_last_error(CONVD_INVALID_ARGUMENT, "\"%s\" names a model, not a tensor",
                              name.name);
    }
    return decode_resident_tensor(call, call->reply->tensor, name_request->tensor);
}

int convd_open(convd_client *client, const char *tenant, const char *name,
               struct convd_array *tensor)
{
    *tensor = (struct convd_array){};
    return rpc_perform(client, attempt_open_or_delete,
                       &(struct name_request){tenant, name, 0, tensor});
}

int convd_delete(convd_client *client, const char *tenant, const char *name)
{
    return rpc_perform(client, attempt_open_or_delete,
                       &(struct name_request){.tenant = tenant, .name = name});
}
