#include "client/lib/jobs/direct_transfer.h"

#include "client/lib/jobs/pending_writes.h"
#include "client/lib/memory/chunked_transfer.h"

static bool is_contiguous(const struct tensor_desc *array)
{
    int64_t stride = 1;
    for (int axis = array->rank - 1; axis >= 0; stride *= array->shape[axis--])
        if (array->shape[axis] > 1 && array->strides[axis] != stride)
            return false;
    return !array->any_layout;
}

static bool is_identity_copy(const struct checked_job *checked)
{
    const struct convd_job *job = checked->job;
    return job->op == CONVD_COPY && !job->model && !job->out_layout && !job->device &&
           !job->solver && !job->report && !job->priority && job->deadline == 0 &&
           checked->result.dtype == checked->spec.operand[SLOT_A].dtype &&
           is_contiguous(&checked->spec.operand[SLOT_A]) && is_contiguous(&checked->result);
}

static int wait_for_writes(struct rpc_call *call, const char *data, int64_t bytes)
{
    return pending_writes_wait(call, (struct extent){data, data + bytes}, true);
}

int direct_transfer_upload(struct rpc_call *call, const struct convd_array *source, int64_t bytes,
                           bool on_host, struct convd_array *tensor)
{
    Convd__Operand descriptor = CONVD__OPERAND__INIT;
    descriptor.on_host = on_host;
    descriptor.dtype = (Convd__Dtype)source->dtype;
    descriptor.n_shape = (size_t)source->rank;
    descriptor.shape = (int64_t *)source->shape;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = CONVD__REQUEST__CALL_CREATE_TENSOR;
    request.create_tensor = &descriptor;
    int code;
    if ((code = wait_for_writes(call, source->data, bytes)) ||
        (code = rpc_exchange(call, &request, -1)) ||
        (code = decode_resident_tensor(call, call->reply->tensor, tensor)))
        return code;
    code = transfer_write(call, (struct remote_address){.tensor = tensor->handle.id}, source->data,
                          bytes);
    if (code) {
        state_lock();
        client_queue_release(call->client, tensor->handle.session, tensor->handle.id);
        state_unlock();
    }
    return code;
}

static int download_tensor(struct rpc_call *call, const struct checked_job *checked, int64_t bytes,
                           struct convd_array *array)
{
    const struct convd_job *job = checked->job;
    char *allocated = nullptr;
    int code = job_check_handle(call, "x", job->a.handle);
    if (!code)
        code = job->out.dtype ? wait_for_writes(call, job->out.data, bytes)
                              : allocator_allocate(call, (size_t)bytes, &allocated);
    *array = make_public_array(&checked->result, allocated ? allocated : job->out.data);
    if (!code)
        code = transfer_read(call, (struct remote_address){.tensor = job->a.handle.id}, array->data,
                             bytes);
    if (code)
        convd_free(allocated);
    /* Fall back to a copy job, whose error message explains why the tensor is missing. */
    return code == CONVD_NOT_FOUND ? CONVD_UNSUPPORTED : code;
}

int direct_transfer_run(struct rpc_call *call, const struct checked_job *checked,
                        struct convd_result *result)
{
    if (!is_identity_copy(checked))
        return CONVD_UNSUPPORTED;
    const struct convd_job *job = checked->job;
    int64_t bytes =
        tensor_desc_count_elements(&checked->result) * dtype_get_size(checked->result.dtype);
    bool from_tensor = job->a.handle.session;
    if (from_tensor == job->resident || bytes <= CONVD__CONSTANT__CHUNK_BYTES)
        return CONVD_UNSUPPORTED;
    result->report = (struct convd_report){};
    return from_tensor ? download_tensor(call, checked, bytes, &result->array)
                       : direct_transfer_upload(call, &job->a, bytes, false, &result->array);
}
