#include "engine/gpu/execution/job_state.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "engine/gpu/device_internal.h"
#include "engine/gpu/execution/context.h"
#include "engine/planner.h"

struct job_state *job_state_create(struct job *job)
{
    struct job_state *state =
        calloc(1, sizeof *state + (size_t)job->plan->operand_count * sizeof *state->operands);
    if (state)
        state->job = state->work = job;
    job->error.code = CONVD_OK;
    return state;
}

/* Returns the axis of OUT whose items can be computed separately, or -1. */
static int find_batch_axis(const struct problem *p)
{
    const struct view *out = &p->view[SLOT_OUT];
    int candidate_axis_count = p->op == OP_COPY || p->op == OP_MATMUL
                                   ? out->rank - (p->op == OP_MATMUL)
                                   : p->op == OP_FORWARD || p->op == OP_BACKWARD_DATA;
    for (int axis = 0; axis < candidate_axis_count; axis++)
        if (out->axis[axis].size > 1)
            return out->axis[axis].blocked || p->view[SLOT_A].axis[axis].blocked ? -1 : axis;
    return -1;
}

static bool is_partitioned(const struct job_state *state, int slot)
{
    const struct problem *p = &state->job->plan->problem;
    if (!state->partition_item_count || !problem_has_operand(p, slot))
        return false;
    return slot != SLOT_B || (p->op == OP_MATMUL && find_batch_axis(p) < p->view[SLOT_B].rank - 2);
}

/* Returns the offset in bytes of the current partition within an operand. */
static int64_t get_partition_offset(const struct job_state *state, int slot)
{
    const struct problem *p = &state->job->plan->problem;
    return is_partitioned(state, slot) ? state->first_item * dtype_get_size(p->view[slot].dtype) *
                                             p->view[slot].axis[find_batch_axis(p)].stride
                                       : 0;
}

/* A batch of jobs is not partitioned: its members run separately instead. */
static int64_t count_remaining_items(const struct job_state *state)
{
    const struct problem *p = &state->job->plan->problem;
    int axis = state->job->batch.member_count ? -1 : find_batch_axis(p);
    return axis < 0 ? 1 : p->view[SLOT_OUT].axis[axis].size - state->first_item;
}

static bool plan_partition(struct job_state *state)
{
    struct job *job = state->job;
    struct problem partition = job->plan->problem;
    int axis = find_batch_axis(&partition);
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        struct axis *items = &partition.view[slot].axis[axis];
        if (is_partitioned(state, slot))
            *items = make_axis(min64(state->partition_item_count, count_remaining_items(state)),
                               items->stride);
        if (job->operand[slot].tensor && get_partition_offset(state, slot) % VECTOR_ALIGNMENT)
            partition.unaligned_slots |= 1U << slot;
    }
    /* A packing key does not say which partition of B it was made from. */
    partition.constant_b = partition.constant_b && !is_partitioned(state, SLOT_B);

    /* A forced plan may not support a partition. */
    struct plan_options unforced = job->plan->options;
    memset(unforced.forced, 0, sizeof unforced.forced);
    struct plan *plan;
    struct device *device = job->plan->device;
    if (planner_get_plan(device, &partition, &job->plan->options, &plan, &job->error) &&
        planner_get_plan(device, &partition, &unforced, &plan, &job->error))
        return false;
    state->partition = (struct job){.plan = plan, .operand[SLOT_B] = job->operand[SLOT_B]};
    state->work = &state->partition;
    job->error.code = CONVD_OK;
    return true;
}

static bool bind_operand(struct job_state *state, int index, void **address)
{
    struct job *work = state->work;
    struct device *device = work->plan->device;
    struct job_operand source = job_get_operands(state->job)[index];
    struct span span = view_get_span(&work->plan->operand_views[index]);
    if (!work->plan->operand_views[index].dtype || span.end == span.begin)
        return true;
    int64_t offset = get_partition_offset(state, index);
    struct device_operand *operand = &state->operands[index];
    struct device_buffer *source_buffer = source.tensor ? source.tensor->buffer : nullptr;
    bool is_local = source_buffer && source_buffer->device == device;
    if (state->context) {
        *address = context_get_operand(state->context, index);
    } else if (is_local || (source_buffer && (operand->buffer = tensor_cache_lookup(
                                                  source.tensor, device, nullptr, 0)))) {
        *address = (char *)(is_local ? source_buffer : operand->buffer)->data + offset;
        return true;
    } else {
        /* The first element is aligned, even if strides are negative. */
        int64_t lead_bytes = round_up(-span.begin, VECTOR_ALIGNMENT);
        if (device_buffer_create(device, lead_bytes + span.end, nullptr, &operand->buffer,
                                 &work->error))
            return false;
        *address = (char *)operand->buffer->data + lead_bytes;
        if (source_buffer && !lead_bytes && operand->buffer->bytes == source_buffer->bytes)
            operand->caching_tensor = source.tensor;
    }
    operand->transfer = (struct transfer){
        .remote_device =
            source_buffer && !source_buffer->device->host_memory ? source_buffer->device : nullptr,
        .remote = (char *)(source_buffer ? source_buffer->data : source.host) + offset + span.begin,
        .local = (char *)*address + span.begin,
        .bytes = span.end - span.begin};
    return true;
}

static void release_operands(struct job_state *state)
{
    for (int index = 0; index < state->job->plan->operand_count; index++) {
        device_buffer_release(state->operands[index].buffer);
        state->operands[index] = (struct device_operand){.buffer = nullptr};
    }
    context_release(state->context);
    state->context = nullptr;
}

static void release_partition(struct job_state *state)
{
    struct plan *plan = state->partition.plan;
    if (!plan)
        return;
    /* job_finish subtracts the cost from the backlog, and caches the packed B on success. */
    plan->device->backlog_ns += (int64_t)plan_get_cost_ns(plan);
    state->partition.error.code = state->job->error.code;
    job_finish(&state->partition);
    plan_release(plan);
    state->partition.plan = nullptr;
    state->work = state->job;
}

static bool acquire_memory(struct job_state *state)
{
    struct job *work = state->work;
    struct plan *plan = work->plan;
    if (plan->uses_contexts && !(state->context = context_acquire(plan)))
        return !error_set(&work->error, CONVD_OUT_OF_MEMORY,
                          "%s is out of memory for a graph's operands and its workspace of %" PRId64
                          " bytes",
                          plan->device->name, plan->workspace_bytes);
    void **addresses = job_acquire_operand_addresses(work);
    for (int i = 0; addresses && i < plan->operand_count; i++)
        if (!bind_operand(state, i, &addresses[i]))
            return false;
    return addresses && (state->context || job_acquire_buffers(work));
}

static enum admission try_admission(struct gpu *gpu, struct job_state *state)
{
    pthread_mutex_lock(&gpu->admission_lock);
    queue_record_allocation_attempt(&gpu->queue, state);
    state->holds_memory = acquire_memory(state);
    if (state->holds_memory) {
        queue_update_memory_holders(&gpu->queue, true);
        queue_end_memory_wait(&gpu->queue, state);
    } else {
        release_operands(state);
    }
    enum admission result = state->holds_memory                           ? ADMISSION_GRANTED
                            : queue_begin_memory_wait(&gpu->queue, state) ? ADMISSION_DEFERRED
                                                                          : ADMISSION_REJECTED;
    pthread_mutex_unlock(&gpu->admission_lock);
    return result;
}

enum admission job_state_admit(struct job_state *state)
{
    struct job *job = state->job;
    for (;;) {
        if (state->partition_item_count && !plan_partition(state))
            return ADMISSION_REJECTED;
        enum admission result = try_admission(get_gpu(job->plan->device), state);
        if (result == ADMISSION_GRANTED) {
            state->is_uploaded = false;
            state->position = (struct plan_position){.stage = state->work->first_stage};
            return result;
        }
        struct error allocation_error = state->work->error;
        release_partition(state);
        job->error.code = CONVD_OK;
        if (result == ADMISSION_DEFERRED)
            return result;
        if (job_state_is_stopped(state))
            return ADMISSION_REJECTED;
        int64_t item_count = count_remaining_items(state);
        if (state->partition_item_count)
            item_count = min64(item_count, state->partition_item_count);
        if (item_count == 1) {
            job->error = allocation_error;
            return ADMISSION_REJECTED;
        }
        state->partition_item_count = ceil_div(item_count, 2);
    }
}

bool job_state_is_stopped(struct job_state *state)
{
    struct job *job = state->job;
    struct device *device = job->plan->device;
    if (job->error.code)
        return true;
    if (get_gpu(device)->lost)
        return error_set(&job->error, CONVD_DEVICE_LOST, "%s was lost", device->name);
    return job->cancelled && error_set(&job->error, CONVD_CANCELLED, "the job was cancelled");
}

bool job_state_advance_partition(struct job_state *state)
{
    if (!state->partition_item_count || count_remaining_items(state) <= state->partition_item_count)
        return false;
    release_operands(state);
    release_partition(state);
    state->holds_memory = false;
    state->first_item += state->partition_item_count;
    queue_update_memory_holders(&get_gpu(state->job->plan->device)->queue, false);
    return true;
}

void job_state_finish(struct job_state *state)
{
    struct job *job = state->job;
    struct gpu *gpu = get_gpu(job->plan->device);
    bool held_memory = state->holds_memory;
    if (!held_memory)
        queue_end_memory_wait(&gpu->queue, state);
    release_operands(state);
    release_partition(state);
    free(state);
    /* Waiting jobs are woken once job_finish has released the workspace. The device outlives that:
     * closing it joins its workers, and may not overlap another call. */
    job_finish(job);
    if (held_memory)
        queue_update_memory_holders(&gpu->queue, false);
}
