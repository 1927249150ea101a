#include "client/lib/jobs/job_execution.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/jobs/pending_writes.h"
#include "client/lib/memory/chunked_transfer.h"

constexpr int REMOTE_ALIGNMENT = 64;
/* Maximum size of the operands in a request, and of the output in a reply. */
constexpr int64_t MAX_INLINE_BYTES = (int64_t)CONVD__CONSTANT__CHUNK_BYTES;
constexpr int64_t MIN_BACKOFF_NS = MILLISECOND_NS / 4;
constexpr int64_t MAX_BACKOFF_NS = 20 * MILLISECOND_NS;
/* Returned in place of an error code if the daemon lost access to an arena during staging. */
constexpr int RETRY_STAGING = -1;

static void set_operand_address(Convd__Operand *operand, struct remote_address address,
                                int64_t first)
{
    operand->arena = address.arena;
    operand->offset = address.offset + (uint64_t)first;
}

/* Sets the arena and offset of `operand` if the daemon can access `array` in place. */
static int try_in_place(struct rpc_call *call, const struct tensor_desc *array, const char *first,
                        struct arena_use *use, Convd__Operand *operand)
{
    if (call->client->endpoint.remote || (uintptr_t)first % (size_t)dtype_get_size(array->dtype))
        return CONVD_OK;
    struct extent extent = get_extent(array, first);
    struct remote_address address;
    int code = allocator_locate(call, first, extent.begin, extent.end, use, &address);
    set_operand_address(operand, address, 0);
    return code;
}

/* Chooses the compact layout of an array that must be copied, and waits for pending writes to
 * it. */
static int choose_compact_layout(struct rpc_call *call, struct execution_operand *state,
                                 const struct tensor_desc *array, const char *first,
                                 Convd__Operand *operand)
{
    compute_compact_layout(array, &state->layout);
    operand->strides = state->layout.array.strides;
    operand->offset = (uint64_t)state->layout.first_offset;
    return pending_writes_wait(call, get_extent(array, first), true);
}

static int allocate_staging_buffer(struct rpc_call *call, struct execution_operand *state,
                                   Convd__Operand *operand)
{
    const struct compact_layout *layout = &state->layout;
    int code = allocator_allocate(call, (size_t)layout->bytes, &state->staged);
    if (code || call->client->endpoint.remote)
        return code;
    struct arena_use *use = &state->arena_use;
    use->access = ACCESS_INTERNAL;
    code = try_in_place(call, &layout->array, state->staged + layout->first_offset, use, operand);
    return code || operand->arena ? code : RETRY_STAGING;
}

/* Stages an input if necessary. A remote one is left in `operand->data` for
 * upload_large_operands. */
static int prepare_input(struct rpc_call *call, struct execution_operand *state,
                         const struct tensor_desc *array, const char *first,
                         Convd__Operand *operand)
{
    if (!tensor_desc_count_elements(array)) {
        operand->n_strides = 0;
        return CONVD_OK;
    }
    int code = try_in_place(call, array, first, &state->arena_use, operand);
    if (code || operand->arena)
        return code ? code : pending_writes_wait(call, get_extent(array, first), false);
    if ((code = choose_compact_layout(call, state, array, first, operand)))
        return code;

    const struct compact_layout *layout = &state->layout;
    bool remote = call->client->endpoint.remote;
    const char *compact_data = first - layout->first_offset;
    if (!remote || !layout->is_compact) {
        if ((code = allocate_staging_buffer(call, state, operand)))
            return code;
        if (layout->is_compact)
            memcpy(state->staged, compact_data, (size_t)layout->bytes);
        else
            copy_strided_array(state->staged, &layout->array, first, array);
        compact_data = state->staged;
    }
    if (remote)
        operand->data = (ProtobufCBinaryData){(size_t)layout->bytes, (uint8_t *)compact_data};
    return CONVD_OK;
}

/* Returns whether `output` fits in the reply, of which `*inline_bytes` are used, and if so adds its
 * size. */
static bool reserve_inline_output(const struct rpc_call *call,
                                  const struct execution_output *output, int64_t *inline_bytes)
{
    int64_t bytes =
        tensor_desc_count_elements(&output->array) * dtype_get_size(output->array.dtype);
    if (bytes && !(call->client->endpoint.remote && *inline_bytes + bytes <= MAX_INLINE_BYTES))
        return false;
    *inline_bytes += bytes;
    return true;
}

/* Describes `output` in `out`, which is left empty if the reply is to hold it. `inline_bytes` is
 * NULL if the daemon must validate the output's shape. */
static int prepare_output(struct rpc_call *call, struct execution_operand *state,
                          struct execution_output *output, int64_t *inline_bytes,
                          Convd__Operand *out)
{
    struct tensor_desc *array = &output->array;
    if (!array->dtype) {
        output->output_mode = OUTPUT_DYNAMIC;
        return CONVD_OK;
    }
    int64_t bytes = tensor_desc_count_elements(array) * dtype_get_size(array->dtype);
    bool remote = call->client->endpoint.remote;
    int code = CONVD_OK;
    if (output->owns_destination && (code = allocator_allocate(call, bytes, &output->destination)))
        return code;
    struct extent extent = get_extent(array, output->destination);
    convd__operand__init(out);
    if (inline_bytes && reserve_inline_output(call, output, inline_bytes)) {
        output->output_mode = OUTPUT_INLINE;
        return pending_writes_wait(call, extent, true);
    }

    out->dtype = (Convd__Dtype)array->dtype;
    out->n_shape = out->n_strides = (size_t)array->rank;
    out->shape = array->shape;
    out->strides = array->strides;
    output->output_mode = bytes ? OUTPUT_IN_PLACE : OUTPUT_INLINE;
    if (!bytes)
        return CONVD_OK;
    state->arena_use.access = output->owns_destination ? ACCESS_INTERNAL : ACCESS_WRITE;
    if ((code = try_in_place(call, array, output->destination, &state->arena_use, out)) ||
        out->arena)
        return code ? code : pending_writes_wait(call, extent, false);

    output->output_mode = remote ? OUTPUT_CHUNKED : OUTPUT_STAGED;
    code = choose_compact_layout(call, state, array, output->destination, out);
    if (code || (remote && state->layout.is_compact))
        return code;
    return allocate_staging_buffer(call, state, out);
}

/* Returns whether operand `index` goes to the remote arena, and else adds it to `inline_bytes`. */
static bool needs_remote_arena(const struct job_execution *execution, int index,
                               int64_t *inline_bytes)
{
    int64_t bytes = execution->operands[index].layout.bytes;
    bool is_large =
        index >= execution->input_count ? bytes > 0 : *inline_bytes + bytes > MAX_INLINE_BYTES;
    *inline_bytes += is_large ? 0 : bytes;
    return is_large;
}

/* Assigns the operands that are too large for a message to one remote arena, and uploads the
 * inputs. */
static int upload_large_operands(struct rpc_call *call, struct job_execution *execution,
                                 struct checked_job *checked)
{
    int64_t inline_bytes = 0, arena_bytes = 0;
    for (int i = 0; i < execution->operand_count; i++)
        if (needs_remote_arena(execution, i, &inline_bytes))
            arena_bytes += round_up(execution->operands[i].layout.bytes, REMOTE_ALIGNMENT);
    int code = arena_bytes ? transfer_acquire_arena(call, arena_bytes, &execution->remote_arena)
                           : CONVD_OK;
    struct remote_address address = {.arena = execution->remote_arena.handle};
    inline_bytes = 0;
    for (int i = 0; !code && i < execution->operand_count; i++) {
        if (!needs_remote_arena(execution, i, &inline_bytes))
            continue;
        Convd__Operand *operand = &checked->operands[i].message;
        const struct compact_layout *layout = &execution->operands[i].layout;
        set_operand_address(operand, address, layout->first_offset);
        if (i >= execution->input_count)
            execution->outputs[i - execution->input_count].remote_address = address;
        else
            code = transfer_write(call, address, (const char *)operand->data.data,
                                  (int64_t)operand->data.len);
        operand->data = (ProtobufCBinaryData){};
        address.offset += (uint64_t)round_up(layout->bytes, REMOTE_ALIGNMENT);
    }
    /* An abandoned chunk may still arrive. */
    execution->may_write = code != CONVD_OK;
    return code;
}

/* Initializes the operand and output lists of a zeroed `execution`. */
static int init_operand_lists(struct job_execution *execution, const struct checked_job *checked)
{
    size_t count = (size_t)checked->operand_count,
           output_count = (size_t)job_get_output_count(checked);
    execution->operands = execution->inline_operands;
    execution->outputs = &execution->inline_output;
    if (count > SLOT_COUNT || output_count > 1) {
        execution->operands = calloc(1, count * sizeof *execution->operands +
                                            output_count * sizeof *execution->outputs);
        if (!execution->operands)
            return set_no_memory_error();
        execution->outputs = (struct execution_output *)(execution->operands + count);
    }
    execution->input_count = checked->input_count;
    execution->operand_count = checked->operand_count;
    for (size_t i = 0; i < output_count; i++) {
        const struct convd_array *source = checked->operands[checked->input_count + i].source;
        execution->outputs[i] =
            (struct execution_output){.array = checked->results[i],
                                      .destination = source->dtype ? source->data : nullptr,
                                      .owns_destination = !source->dtype};
    }
    return CONVD_OK;
}

static int prepare_operands(struct rpc_call *call, struct checked_job *checked,
                            enum access_mode input_access, struct job_message *message,
                            struct job_execution *execution)
{
    const struct convd_job *job = checked->job;
    int code = checked->bind_model ? checked->bind_model(call, checked) : CONVD_OK;
    *execution = (struct job_execution){.client = call->client,
                                        .session = call->timeout.session,
                                        .id = ++call->client->last_job_id};
    if (code || (code = init_operand_lists(execution, checked)) ||
        (code = job_encode(call, checked, message)))
        return code;
    message->job.id = execution->id;
    int64_t inline_output_bytes = 0;
    for (int i = 0; !code && i < execution->operand_count; i++) {
        struct checked_operand *operand = &checked->operands[i];
        struct execution_operand *state = &execution->operands[i];
        state->arena_use.access = input_access;
        if (i >= execution->input_count && !job->resident)
            code = prepare_output(call, state, &execution->outputs[i - execution->input_count],
                                  checked->has_dynamic_shapes ? nullptr : &inline_output_bytes,
                                  &operand->message);
        else if (operand->source->dtype && !operand->source->handle.session)
            code = prepare_input(call, state, operand->array, operand->source->data,
                                 &operand->message);
    }
    if (!job->model && !job->resident)
        message->job.out = execution->outputs->output_mode == OUTPUT_INLINE
                               ? nullptr
                               : &checked->operands[SLOT_OUT].message;
    if (!code && call->client->endpoint.remote)
        code = upload_large_operands(call, execution, checked);
    for (int i = 0; !code && i < execution->operand_count; i++) {
        const struct arena *arena = execution->operands[i].arena_use.arena;
        if (arena && arena->daemon_view)
            code = RETRY_STAGING;
    }
    return code;
}

int execution_prepare(struct rpc_call *call, struct checked_job *checked,
                      enum access_mode input_access, struct job_message *message,
                      struct job_execution *execution)
{
    for (;;) {
        int code = prepare_operands(call, checked, input_access, message, execution);
        if (code != RETRY_STAGING || (code = timeout_check(&call->timeout)))
            return code;
        execution_end(execution);
    }
}

/* Cancels a job that got no reply. Uses the job's connection, so that the cancellation cannot
 * overtake the job. Preserves the error message. */
static void cancel_unanswered_job(struct rpc_call *call, struct job_execution *execution, int code)
{
    struct saved_error saved;
    save_last_error(&saved);
    Convd__Cancel cancel = CONVD__CANCEL__INIT;
    cancel.job = execution->id;
    cancel.discard = true;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = CONVD__REQUEST__CALL_CANCEL;
    request.cancel = &cancel;
    call->timeout = timeout_start(call->client, CLEANUP_TIMEOUT_NS, false);
    call->timeout.session = execution->session;
    call->reconnects = false;
    int cancel_code = rpc_exchange(call, &request, -1);
    execution->may_write = cancel_code != CONVD_OK && cancel_code != CONVD_NOT_FOUND;
    set_last_error(code, "%s", saved.message);
}

int execution_send(struct rpc_call *call, struct job_execution *execution, Convd__Request *request)
{
    int code = rpc_exchange(call, request, -1);
    for (int64_t backoff_ns = MIN_BACKOFF_NS; code == CONVD_QUEUE_FULL;
         backoff_ns = min64(backoff_ns * 2, MAX_BACKOFF_NS)) {
        struct saved_error saved;
        save_last_error(&saved);
        code = timeout_sleep(&call->timeout, backoff_ns);
        if (code)
            return code == CONVD_TIMEOUT ? set_last_error(CONVD_QUEUE_FULL, "%s", saved.message)
                                         : code;
        code = rpc_exchange(call, request, -1);
    }
    if (!code)
        call->retryable = false;
    if (code && !call->reply && call->send_count) {
        execution->may_write = true;
        if (code == CONVD_TIMEOUT || code == CONVD_CANCELLED)
            cancel_unanswered_job(call, execution, code);
    }
    return code;
}

static int receive_inline_output(const struct rpc_call *call, const struct execution_output *output,
                                 const Convd__Operand *out)
{
    struct tensor_desc dense = output->array;
    size_t bytes = (size_t)(tensor_desc_count_elements(&dense) * dtype_get_size(dense.dtype));
    struct error error;
    if (!bytes)
        return CONVD_OK;
    if (!out || out->data.len != bytes || tensor_desc_make_dense(&dense, "the result", &error))
        return rpc_set_reply_error(call, "the output");
    copy_strided_array(output->destination, &output->array, (const char *)out->data.data, &dense);
    return CONVD_OK;
}

/* Returns where the daemon wrote the local output at `address`. That is another address if a failed
 * job has detached the arena meanwhile. */
static char *find_written_output(const struct execution_operand *state, char *address)
{
    const struct arena *arena = state->arena_use.arena;
    char *view = arena ? arena->daemon_view : nullptr;
    return view ? view + (address - arena->data) : address;
}

static void receive_in_place_output(const struct execution_operand *state,
                                    const struct execution_output *output)
{
    const char *written = find_written_output(state, output->destination);
    if (written != output->destination)
        copy_strided_array(output->destination, &output->array, written, &output->array);
}

static int receive_compact_output(struct rpc_call *call, const struct execution_operand *state,
                                  const struct execution_output *output)
{
    const struct compact_layout *layout = &state->layout;
    char *staged = find_written_output(state, state->staged);
    int code = CONVD_OK;
    if (output->output_mode == OUTPUT_CHUNKED)
        code = transfer_read(call, output->remote_address,
                             staged ? staged : output->destination - layout->first_offset,
                             layout->bytes);
    if (!code && staged)
        copy_strided_array(output->destination, &output->array, staged + layout->first_offset,
                           &layout->array);
    return code;
}

/* Copies what `out` has of a dynamic output, because allocating its destination may free the reply.
 */
static int decode_dynamic_output(const struct rpc_call *call, struct execution_output *output,
                                 const Convd__Operand *out)
{
    if (!out)
        return rpc_set_reply_error(call, "the output");
    output->remote_address.arena = out->arena;
    if (!decode_dense_array(out->dtype, out->shape, out->n_shape, &output->array) ||
        (!out->arena && (int64_t)out->data.len != tensor_desc_get_span(&output->array).end))
        return rpc_set_reply_error(call, "the output");
    if (out->arena || !out->data.len)
        return CONVD_OK;
    if (!(output->reply_data = malloc(out->data.len)))
        return set_no_memory_error();
    memcpy(output->reply_data, out->data.data, out->data.len);
    return CONVD_OK;
}

static int receive_dynamic_output(struct rpc_call *call, struct execution_output *output)
{
    int64_t bytes = tensor_desc_get_span(&output->array).end;
    int code = allocator_allocate(call, (size_t)bytes, &output->destination);
    if (!code && output->reply_data)
        memcpy(output->destination, output->reply_data, (size_t)bytes);
    return code || !output->remote_address.arena
               ? code
               : transfer_read(call, output->remote_address, output->destination, bytes);
}

static void read_report(const Convd__Report *source, struct convd_report *report)
{
    if (!source) {
        report->plan[0] = report->device[0] = '\0';
        report->queue_ns = report->copy_ns = report->kernel_ns = 0;
        return;
    }
    (void)snprintf(report->plan, sizeof report->plan, "%s", source->plan);
    (void)snprintf(report->device, sizeof report->device, "%s", source->device);
    report->queue_ns = source->queue_ns;
    report->copy_ns = source->copy_ns;
    report->kernel_ns = source->kernel_ns;
}

int execution_receive_output(struct rpc_call *call, struct job_execution *execution,
                             const Convd__Result *job_result, struct convd_result *results)
{
    int output_count = execution->operand_count - execution->input_count, code = CONVD_OK;
    const struct execution_operand *states = execution->operands + execution->input_count;
    for (int i = 0; !code && i < output_count; i++) {
        struct execution_output *output = &execution->outputs[i];
        const Convd__Operand *out =
            (size_t)i < job_result->n_outputs ? job_result->outputs[i] : job_result->out;
        read_report(job_result->report, &results[i].report);
        if (output->output_mode == OUTPUT_RESIDENT)
            code = decode_resident_tensor(call, out, &results[i].array);
        else if (output->output_mode == OUTPUT_INLINE)
            code = receive_inline_output(call, output, out);
        else if (output->output_mode == OUTPUT_DYNAMIC)
            code = decode_dynamic_output(call, output, out);
        else if (output->output_mode == OUTPUT_IN_PLACE)
            receive_in_place_output(&states[i], output);
    }
    /* Reading chunks frees the reply that holds `job_result`, so it comes last. */
    for (int i = 0; !code && i < output_count; i++) {
        struct execution_output *output = &execution->outputs[i];
        if (output->output_mode == OUTPUT_STAGED || output->output_mode == OUTPUT_CHUNKED)
            code = receive_compact_output(call, &states[i], output);
        else if (output->output_mode == OUTPUT_DYNAMIC)
            code = receive_dynamic_output(call, output);
    }
    for (int i = 0; !code && i < output_count; i++) {
        struct execution_output *output = &execution->outputs[i];
        if (output->output_mode != OUTPUT_RESIDENT)
            results[i].array = make_public_array(&output->array, output->destination);
        output->destination = nullptr;
    }
    return code;
}

void execution_quarantine_outputs(struct job_execution *execution)
{
    for (int i = execution->input_count; i < execution->operand_count; i++)
        allocator_quarantine(&execution->operands[i].arena_use);
}

void execution_end(struct job_execution *execution)
{
    state_lock();
    if (execution->may_write)
        execution_quarantine_outputs(execution);
    int operand_count = execution->operand_count;
    execution->operand_count = 0;
    for (int i = 0; i < operand_count; i++)
        allocator_end_use(&execution->operands[i].arena_use);
    if (execution->remote_arena.handle)
        transfer_release_arena(execution->client, execution->session, execution->remote_arena,
                               !execution->may_write);
    int output_count = operand_count - execution->input_count;
    for (int i = 0; i < output_count; i++)
        if (execution->outputs[i].output_mode == OUTPUT_DYNAMIC)
            client_queue_release(execution->client, execution->session,
                                 execution->outputs[i].remote_address.arena);
    state_unlock();
    for (int i = 0; i < output_count; i++) {
        free(execution->outputs[i].reply_data);
        if (execution->outputs[i].owns_destination)
            convd_free(execution->outputs[i].destination);
    }
    for (int i = operand_count - 1; i >= 0; i--)
        convd_free(execution->operands[i].staged);
    if (execution->operands != execution->inline_operands)
        free(execution->operands);
}
