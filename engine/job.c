#include "engine/job.h"

#include <inttypes.h>
#include <stdlib.h>

bool jobs_are_batchable(const struct job *a, const struct job *b)
{
    return a->plan == b->plan && (a->plan->problem.op == OP_GRAPH ||
                                  (a->operand[SLOT_B].tensor == b->operand[SLOT_B].tensor &&
                                   a->operand[SLOT_BIAS].tensor == b->operand[SLOT_BIAS].tensor));
}

/* Called when a job starts and again when it finishes, which restores the caller's order. */
static void swap_operands_if_needed(struct job *job)
{
    if (!job->plan->problem.swaps_operands)
        return;
    struct job_operand a = job->operand[SLOT_A];
    job->operand[SLOT_A] = job->operand[SLOT_B];
    job->operand[SLOT_B] = a;
}

static struct device *prepare_submission(struct job *job)
{
    struct device *device = job->plan->device;
    job->submitted_ns = clock_get_ns();
    job->index_fault = 0;
    device->backlog_ns += (int64_t)plan_get_cost_ns(job->plan);
    swap_operands_if_needed(job);
    return device;
}

void job_submit(struct job *job)
{
    struct device *device = prepare_submission(job);
    device->ops->submit(device, job);
}

struct waiter {
    pthread_mutex_t lock;
    pthread_cond_t condition;
    bool finished;
};

static void wake_waiter(struct job *job)
{
    struct waiter *waiter = job->waiter;
    pthread_mutex_lock(&waiter->lock);
    waiter->finished = true;
    pthread_cond_signal(&waiter->condition);
    pthread_mutex_unlock(&waiter->lock);
}

static void submit_and_wait(struct device *device, struct job *job)
{
    struct waiter waiter = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, false};
    job->waiter = &waiter;
    job->on_finish = wake_waiter;
    device->ops->submit(device, job);
    pthread_mutex_lock(&waiter.lock);
    while (!waiter.finished)
        pthread_cond_wait(&waiter.condition, &waiter.lock);
    pthread_mutex_unlock(&waiter.lock);
    job->waiter = nullptr;
}

enum convd_error job_run(struct job *job)
{
    void (*on_finish)(struct job *) = job->on_finish;
    struct device *device = prepare_submission(job);
    job->on_finish = nullptr;
    (device->ops->run ? device->ops->run : submit_and_wait)(device, job);
    job->on_finish = on_finish;
    return job->error.code;
}

void job_set_schedule_key(struct job *job, int64_t schedule_key)
{
    struct device *device = job->plan->device;
    if (atomic_exchange(&job->schedule_key, schedule_key) != schedule_key)
        device->ops->reorder(device);
}

void job_cancel(struct job *job)
{
    struct device *device = job->plan->device;
    job->cancelled = true;
    device->ops->reorder(device);
}

static struct tensor *get_cache_tensor(const struct job *job)
{
    return job->plan->problem.constant_b ? job->operand[SLOT_B].tensor : nullptr;
}

static void release_buffers(struct job *job)
{
    struct device *device = job->plan->device;
    if (job->buffer[BUFFER_WORKSPACE])
        device->ops->release(device, job->buffer[BUFFER_WORKSPACE], job->plan->workspace_bytes);
    device_buffer_release(job->packed);
    job->packed = nullptr;
    job->buffer[BUFFER_WORKSPACE] = job->buffer[BUFFER_PACKED] = nullptr;
}

void **job_acquire_operand_addresses(struct job *job)
{
    if (!job->graph_operands)
        return job->buffer;
    void **table = &job->buffer[BUFFER_GRAPH_OPERANDS];
    if (!*table && !(*table = calloc((size_t)job->plan->operand_count + 1, sizeof(void *))))
        error_set(&job->error, CONVD_OUT_OF_MEMORY, "out of memory for a list of %d operands",
                  job->plan->operand_count);
    else if (job->plan->device->host_memory)
        ((void **)*table)[job->plan->operand_count] = &job->index_fault;
    return (void **)*table;
}

bool job_acquire_buffers(struct job *job)
{
    const struct plan *plan = job->plan;
    struct device *device = plan->device;
    struct tensor *cache_tensor = get_cache_tensor(job);
    job->error.code = CONVD_OK;
    job->first_stage = 0;
    if (plan->packed_bytes) {
        if (cache_tensor && (job->packed = tensor_cache_lookup(
                                 cache_tensor, device, plan->packing_key, plan->packing_key_size)))
            job->first_stage = plan->stage_count[PHASE_PREPARE];
        else if (device_buffer_create(device, plan->packed_bytes, nullptr, &job->packed,
                                      &job->error))
            return false;
        job->buffer[BUFFER_PACKED] = job->packed->data;
    }
    if (!plan->workspace_bytes ||
        (job->buffer[BUFFER_WORKSPACE] = device_allocate(device, plan->workspace_bytes)))
        return true;
    release_buffers(job);
    error_set(&job->error, CONVD_OUT_OF_MEMORY,
              "out of memory on %s: failed to allocate a workspace of %" PRId64 " bytes",
              device->name, plan->workspace_bytes);
    return false;
}

void job_finish(struct job *job)
{
    const struct plan *plan = job->plan;
    struct tensor *cache_tensor = get_cache_tensor(job);
    if (cache_tensor && job->packed && !job->first_stage && !job->error.code)
        tensor_cache_insert(cache_tensor, job->packed, plan->packing_key, plan->packing_key_size);
    release_buffers(job);
    free(job->buffer[BUFFER_GRAPH_OPERANDS]);
    job->buffer[BUFFER_GRAPH_OPERANDS] = nullptr;
    struct job_operand *operands = job_get_operands(job);
    for (int i = 0; i < plan->input_count; i++) {
        if (!operands[i].copy)
            continue;
        device_buffer_release(operands[i].copy);
        operands[i].copy = nullptr;
    }
    swap_operands_if_needed(job);
    plan->device->backlog_ns -= (int64_t)plan_get_cost_ns(plan);
    if (job->on_finish)
        job->on_finish(job);
}
