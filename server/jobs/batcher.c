#include "server/jobs/batcher.h"

#include <stdlib.h>
#include <string.h>

#include "engine/cpu/graph/batch_interleave.h"
#include "engine/graph/batch_plan.h"
#include "engine/graph/index_checks.h"
#include "server/state/async_work.h"

/* A shorter run would not be preempted anyway, and shorter stages cannot keep every core busy. */
static constexpr double MIN_SERIALIZED_RUN_NS = 2e6;
static constexpr double MIN_SERIALIZED_STAGE_NS = 20e3;
/* A job may wait for two batches, and then complete with a third. */
static constexpr int64_t NEAR_DEADLINE_NS = 4 * (int64_t)MAX_BATCH_DURATION_NS;
/* On a GPU, one batch's copies overlap the other's kernels. The CPU runs one batch at a time. */
static constexpr int MAX_RUNNING_BATCHES = 2;

static_assert(MAX_INTERLEAVED_JOBS <= MAX_BATCH_SIZE, "a running batch holds either kind");

struct running_batch {
    struct link jobs; /* empty while the batch is unused */
    struct job *members[MAX_BATCH_SIZE];
    int member_count;
    struct job engine_job;  /* has a plan while it runs in place of the members */
    atomic_bool has_failed; /* so that the members now run separately */
    int64_t charged_bytes;
};

struct batch_queue {
    struct link in_tenant, waiting;
    struct running_batch batches[MAX_RUNNING_BATCHES];
    int max_batch_size;
};

struct batch_compilation {
    struct async_work work;
    struct client *client; /* keeps the account of a graph's plan alive */
    struct plan *plan;
    int size_index;
};

static struct server_job *get_first_job(const struct link *list)
{
    return CONTAINER_OF(list->next, struct server_job, in_batcher);
}

/* Returns NULL if no batch is running. */
static const struct server_job *find_running_job(const struct batch_queue *queue)
{
    for (int i = 0; i < MAX_RUNNING_BATCHES; i++)
        if (!list_is_empty(&queue->batches[i].jobs))
            return get_first_job(&queue->batches[i].jobs);
    return nullptr;
}

static struct batch_queue *find_or_create_queue(const struct server_job *job, int max_batch_size)
{
    struct link *queues = &job->client->tenant->batch_queues;
    LIST_EACH (link, queues) {
        struct batch_queue *queue = CONTAINER_OF(link, struct batch_queue, in_tenant);
        const struct server_job *other = find_running_job(queue);
        if (queue->max_batch_size == max_batch_size && other->priority == job->priority &&
            jobs_are_batchable(&other->engine_job, &job->engine_job))
            return queue;
    }
    struct batch_queue *queue = calloc(1, sizeof *queue);
    if (!queue)
        return nullptr;
    queue->max_batch_size = max_batch_size;
    list_init(&queue->waiting);
    for (int i = 0; i < MAX_RUNNING_BATCHES; i++)
        list_init(&queue->batches[i].jobs);
    list_append(queues, &queue->in_tenant);
    return queue;
}

/* Runs on any thread. The batch may be freed as soon as its last member is done. */
static void on_batch_done(struct job *engine_job)
{
    struct running_batch *batch = CONTAINER_OF(engine_job, struct running_batch, engine_job);
    /* Each member may fit where the batch does not, and gets its own error if not. */
    bool runs_separately = engine_job->error.code == CONVD_OUT_OF_MEMORY ||
                           engine_job->error.code == CONVD_DEVICE_FAILED;
    batch->has_failed = runs_separately;
    for (int i = 0, count = batch->member_count; i < count; i++) {
        struct job *member = batch->members[i];
        member->used_ns = engine_job->used_ns / count;
        if (runs_separately) {
            job_submit(member);
            continue;
        }
        member->error = engine_job->error;
        job_report_index_fault(member);
        member->queue_ns = engine_job->submitted_ns - member->submitted_ns + engine_job->queue_ns;
        member->kernel_ns = engine_job->kernel_ns;
        member->copy_ns = engine_job->copy_ns;
        member->on_finish(member);
    }
}

static bool is_merged(const struct running_batch *batch)
{
    return batch && batch->engine_job.plan && !batch->has_failed;
}

static void release_batch_job(struct running_batch *batch, struct tenant *tenant)
{
    quota_refund_device_memory(&tenant->account, batch->charged_bytes);
    plan_release(batch->engine_job.plan);
    batch->charged_bytes = 0;
    batch->has_failed = false;
    memset(&batch->engine_job, 0, sizeof batch->engine_job);
}

static void compile_batch_plan(struct async_work *work)
{
    struct batch_compilation *compilation = CONTAINER_OF(work, struct batch_compilation, work);
    plan_compile_batch(compilation->plan, compilation->size_index);
}

static void free_compilation(struct async_work *work)
{
    struct batch_compilation *compilation = CONTAINER_OF(work, struct batch_compilation, work);
    plan_release(compilation->plan);
    client_release(compilation->client);
    free(compilation);
}

/* Starts to compile the GPU plan for a batch of `job_count` jobs, once. No job waits for it. */
static void request_batch_plan(const struct server_job *job, int job_count)
{
    struct plan *plan = job->engine_job.plan;
    int size_index = batch_size_find_index(job_count);
    if (plan->requested_batch_sizes >> size_index & 1)
        return;
    struct batch_compilation *compilation = malloc(sizeof *compilation);
    if (!compilation)
        return;
    plan->requested_batch_sizes |= 1U << size_index;
    *compilation = (struct batch_compilation){
        .client = client_retain(job->client), .plan = plan_retain(plan), .size_index = size_index};
    async_work_start(&compilation->work, job->client->server, compile_batch_plan, free_compilation);
}

/* Merges the members into one engine job. Their workspaces are charged already, so only the excess
 * is charged here. Returns false if they must run separately. */
static bool merge_members(struct running_batch *batch)
{
    const struct server_job *job = get_first_job(&batch->jobs);
    const struct job *first = &job->engine_job;
    struct tenant *tenant = job->client->tenant;
    int count = batch->member_count;
    bool is_cpu = first->plan->device->host_memory;
    if (!is_cpu)
        request_batch_plan(job, count);
    if (!(is_cpu ? interleave_jobs : jobs_form_batch)(batch->members, count, &batch->engine_job))
        return false;
    int64_t extra_bytes = max64(
        plan_get_job_bytes(batch->engine_job.plan) - count * plan_get_job_bytes(first->plan), 0);
    if (!quota_charge_device_memory(&tenant->account, extra_bytes)) {
        release_batch_job(batch, tenant);
        return false;
    }
    batch->charged_bytes = extra_bytes;
    batch->engine_job.schedule_key = first->schedule_key;
    batch->engine_job.over_fair_share = first->over_fair_share;
    batch->engine_job.high_priority = first->high_priority;
    batch->engine_job.on_finish = on_batch_done;
    batch->engine_job.label = first->label;
    for (int i = 0; i < count; i++)
        batch->engine_job.is_timed |= batch->members[i]->is_timed;
    struct job_counters *counters = server_job_get_counters(job);
    counters->batch_count++;
    counters->batched_job_count += count;
    if (job->model)
        job->model->counters.batch_counts[count]++;
    return true;
}

/* Fills the unused `batch` with the first waiting jobs of `queue`, and submits it. */
static void start_batch(struct batch_queue *queue, struct running_batch *batch)
{
    batch->member_count = 0;
    while (batch->member_count < queue->max_batch_size && !list_is_empty(&queue->waiting)) {
        struct server_job *job = get_first_job(&queue->waiting);
        list_remove(&job->in_batcher);
        list_append(&batch->jobs, &job->in_batcher);
        job->batch = batch;
        batch->members[batch->member_count++] = &job->engine_job;
    }
    if (batch->member_count > 1 && merge_members(batch)) {
        job_submit(&batch->engine_job);
        return;
    }
    for (int i = 0; i < batch->member_count; i++)
        job_submit(batch->members[i]);
}

/* Returns the maximum batch size for jobs like `job`, or 0 if they need no queue. */
static int get_max_batch_size(const struct server_job *job)
{
    const struct plan *plan = job->engine_job.plan;
    bool is_cpu = plan->device->host_memory;
    /* Internal jobs are measurements and weight packing. */
    if (job->is_internal)
        return 0;
    if (!job->deadline_ns || job->deadline_ns - clock_get_ns() >= NEAR_DEADLINE_NS) {
        int size = (is_cpu ? get_interleave_capacity : job_get_max_batch_size)(&job->engine_job);
        if (size > 1)
            return size;
    }
    return is_cpu && plan->problem.op == OP_GRAPH &&
           plan_get_cost_ns(plan) >= MIN_SERIALIZED_RUN_NS &&
           plan_get_cost_ns(plan) >= MIN_SERIALIZED_STAGE_NS * (double)plan->stage_count[PHASE_RUN];
}

void batcher_submit(struct server_job *job)
{
    int max_batch_size = get_max_batch_size(job);
    struct batch_queue *queue =
        max_batch_size ? find_or_create_queue(job, max_batch_size) : nullptr;
    if (!queue) {
        job_submit(&job->engine_job);
        return;
    }
    job->batch_queue = queue;
    job->engine_job.submitted_ns = clock_get_ns();
    list_append(&queue->waiting, &job->in_batcher);
    int batch_count = job->engine_job.plan->device->host_memory ? 1 : MAX_RUNNING_BATCHES;
    for (int i = 0; i < batch_count && !job->batch; i++)
        if (list_is_empty(&queue->batches[i].jobs))
            start_batch(queue, &queue->batches[i]);
}

static bool are_all_cancelled(const struct running_batch *batch)
{
    LIST_EACH (link, &batch->jobs)
        if (!CONTAINER_OF(link, struct server_job, in_batcher)->engine_job.cancelled)
            return false;
    return true;
}

void batcher_cancel(struct server_job *job)
{
    if (!job->batch_queue || job->batch) {
        job_cancel(&job->engine_job);
        if (is_merged(job->batch) && are_all_cancelled(job->batch))
            job_cancel(&job->batch->engine_job);
        return;
    }
    list_remove(&job->in_batcher);
    job->batch_queue = nullptr;
    error_set(&job->engine_job.error, CONVD_CANCELLED, "the job was cancelled");
    job->engine_job.on_finish(&job->engine_job);
}

struct job *batcher_get_device_job(struct server_job *job)
{
    struct running_batch *batch = job->batch;
    return is_merged(batch) && get_first_job(&batch->jobs) == job ? &batch->engine_job
                                                                  : &job->engine_job;
}

int64_t batcher_get_used_ns(const struct server_job *job)
{
    const struct running_batch *batch = job->batch;
    return is_merged(batch) ? batch->engine_job.used_ns / batch->member_count
                            : job->engine_job.used_ns;
}

void batcher_remove_job(struct server_job *job)
{
    struct batch_queue *queue = job->batch_queue;
    struct running_batch *batch = job->batch;
    if (!queue)
        return;
    job->batch_queue = nullptr;
    job->batch = nullptr;
    list_remove(&job->in_batcher);
    if (!list_is_empty(&batch->jobs))
        return;
    release_batch_job(batch, job->client->tenant);
    if (!list_is_empty(&queue->waiting)) {
        start_batch(queue, batch);
    } else if (!find_running_job(queue)) {
        list_remove(&queue->in_tenant);
        free(queue);
    }
}
