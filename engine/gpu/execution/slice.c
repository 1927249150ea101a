#include "engine/gpu/execution/slice.h"

#include "engine/gpu/device_internal.h"
#include "engine/gpu/execution/context.h"
#include "engine/graph/index_checks.h"

/* Writes the transfers of one operand, and returns their count: one for each member of a batch,
 * unless the members share the operand. */
static int list_transfers(const struct job_state *state, int index, struct transfer *transfers)
{
    const struct job *job = state->job;
    const struct transfer *combined = &state->operands[index].transfer;
    transfers[0] = *combined;
    if (!combined->remote || !job->batch.member_count || job_get_operands(job)[index].tensor)
        return combined->remote != nullptr;
    int64_t bytes = combined->bytes / job->batch.size;
    for (int i = 0; i < job->batch.member_count; i++)
        transfers[i] =
            (struct transfer){.remote = job_get_operands(job->batch.members[i])[index].host,
                              .local = combined->local + i * bytes,
                              .bytes = bytes};
    return job->batch.member_count;
}

static bool upload_operands(struct worker *worker, const struct job_state *state)
{
    for (int index = 0; index < state->job->plan->input_count; index++) {
        const struct device_operand *operand = &state->operands[index];
        struct transfer transfers[MAX_BATCH_SIZE];
        int count = list_transfers(state, index, transfers);
        for (int i = 0; i < count; i++)
            if (!transfer_upload(worker, &transfers[i]))
                return false;
        if (operand->caching_tensor) {
            if (!worker_poll_stream(worker))
                return false;
            tensor_cache_insert(operand->caching_tensor, operand->buffer, nullptr, 0);
        }
    }
    return true;
}

/* Downloads the outputs, and waits for the kernels. */
static bool download_outputs(struct worker *worker, const struct job_state *state)
{
    const struct job_batch *batch = &state->job->batch;
    const struct job *first = batch->member_count ? batch->members[0] : state->work;
    for (int i = first->plan->input_count; i < first->plan->operand_count; i++) {
        struct transfer transfers[MAX_BATCH_SIZE];
        if (!transfer_download(worker, transfers, list_transfers(state, i, transfers),
                               &first->plan->operand_views[i]))
            return false;
    }
    return true;
}

static bool enqueue_kernels(struct worker *worker, struct job_state *state)
{
    const struct job *work = state->work;
    bool is_timed = state->job->is_timed;
    return (!is_timed || worker_record_event(worker, EVENT_KERNELS_STARTED)) &&
           (state->context
                ? context_enqueue_segment(worker, state->context, &state->position)
                : worker_enqueue_tasks(worker, work->plan, work->buffer, &state->position)) &&
           (!is_timed || worker_record_event(worker, EVENT_KERNELS_ENDED));
}

static bool measure_kernels(struct worker *worker, int64_t *kernel_ns)
{
    struct gpu *gpu = worker->gpu;
    return worker_check_status(worker,
                               gpu->runtime->event_get_elapsed_ns(
                                   gpu->driver_context, worker->events[EVENT_KERNELS_STARTED],
                                   worker->events[EVENT_KERNELS_ENDED], kernel_ns),
                               "timing a job");
}

static bool has_transfers(const struct job_state *state, int first_index, int end_index)
{
    bool is_found = false;
    for (int index = first_index; index < end_index; index++)
        is_found |= state->operands[index].transfer.remote != nullptr;
    return is_found;
}

void slice_run(struct worker *worker, struct job_state *state)
{
    struct gpu *gpu = worker->gpu;
    struct job *job = state->job;
    struct stream_stats *meter = &gpu->meters[worker - gpu->workers];
    int64_t start_ns = clock_get_ns(), kernel_ns = 0;
    stream_stats_begin_work(meter, start_ns);
    worker_begin(worker);

    bool is_first = !state->is_uploaded;
    state->is_uploaded = true;
    const bool checks_indices =
        plan_checks_indices((job->batch.member_count ? job->batch.members[0] : job)->plan);
    bool ok =
        (!is_first || upload_operands(worker, state)) &&
        (!is_first || !checks_indices || context_clear_index_faults(worker, state->context)) &&
        enqueue_kernels(worker, state);
    stream_stats_set_expected_step(meter, worker->enqueued_ns);
    bool is_last = !plan_has_tasks_at(state->work->plan, state->position);
    ok = ok && (is_last ? download_outputs(worker, state) : worker_poll_stream(worker)) &&
         (!is_last || !checks_indices ||
          context_download_index_faults(worker, state->context, job)) &&
         (!job->is_timed || measure_kernels(worker, &kernel_ns)) &&
         (!is_last || !state->context || context_complete_run(worker, state->context, job));
    if (!ok) {
        worker_synchronize(worker);
        job->error = worker->error;
    }
    job_report_index_fault(job);

    int64_t end_ns = clock_get_ns(), elapsed_ns = end_ns - start_ns;
    stream_stats_record_step(meter, &job->label, start_ns, end_ns);
    stream_stats_end_work(meter);
    if (!job->is_timed)
        kernel_ns = elapsed_ns;
    const struct plan *plan = job->plan;
    bool has_copies = has_transfers(state, is_first ? 0 : plan->input_count,
                                    is_last ? plan->operand_count : plan->input_count);
    int64_t copy_ns = has_copies ? max64(elapsed_ns - kernel_ns, 0) : 0;
    job->kernel_ns += kernel_ns;
    job->copy_ns += copy_ns;
    job->used_ns += kernel_ns + copy_ns;
}
