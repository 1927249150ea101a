#include "server/jobs/server_job.h"

#include <stdlib.h>
#include <string.h>

#include "server/jobs/batcher.h"
#include "server/jobs/dependencies.h"
#include "server/jobs/scheduler.h"
#include "server/jobs/segmented_run.h"
#include "server/jobs/trace.h"
#include "server/state/arena.h"
#include "server/state/async_work.h"
#include "server/state/handle_table.h"

/* Cost thresholds for running a job inline, on the event loop thread. A trivial job costs less than
 * a thread handoff. A tiny job would wait longer for a worker than it delays other work, unless
 * other clients are waiting for the loop. A short job delays nothing if it is the only job. */
static constexpr int64_t TRIVIAL_JOB_NS = 5000;
static constexpr int64_t TINY_JOB_NS = 20000;
static constexpr int64_t SHORT_JOB_NS = MILLISECOND_NS;
/* Cost estimates omit page faults, so a job that spans more memory never runs inline. */
static constexpr int64_t MAX_INLINE_JOB_BYTES = INT64_C(8) << 20;
/* A job that arrives this soon after another client's was probably waiting for the event loop. */
static constexpr int64_t CONTENTION_NS = 100000;

/* A disconnection can abort a client's whole queue, which is then freed over several iterations. */
static constexpr int MAX_ABORTED_JOBS_PER_ITERATION = 64;

#define DEADLINE_MESSAGE "the job did not complete by its deadline"

static void post_completion(struct job *engine_job)
{
    struct server_job *job = CONTAINER_OF(engine_job, struct server_job, engine_job);
    struct server *server = job->client->server;
    struct server_job *first = server->completed_jobs;
    do
        job->next_completed = first;
    while (!atomic_compare_exchange_weak(&server->completed_jobs, &first, job));
    if (!first)
        uv_async_send(&server->completion_signal);
}

static void finish_unstarted_later(struct server_job *job)
{
    struct server *server = job->client->server;
    job->state = JOB_ABORTING;
    list_append(&server->aborted_jobs, &job->in_queue);
    uv_async_send(&server->completion_signal);
}

void server_job_abort(struct server_job *job, enum convd_error code, const char *message)
{
    if (job->status.code || job->state == JOB_COMPLETED)
        return;
    error_set(&job->status, code, "%s", message);
    if (job->state == JOB_RUNNING)
        batcher_cancel(job);
    if (job->state == JOB_QUEUED)
        scheduler_remove(job);
    if (job->state == JOB_QUEUED || job->state == JOB_BLOCKED)
        finish_unstarted_later(job);
}

void server_jobs_abort_all(struct client *client, enum convd_error code, const char *message)
{
    /* Iterates backwards, so that aborting one job does not start a later one. */
    for (struct link *link = client->unfinished_jobs.previous; link != &client->unfinished_jobs;
         link = link->previous)
        server_job_abort(CONTAINER_OF(link, struct server_job, in_client), code, message);
}

static void on_deadline(struct timer *timer)
{
    server_job_abort(CONTAINER_OF(timer, struct server_job, deadline), CONVD_DEADLINE_EXCEEDED,
                     DEADLINE_MESSAGE);
}

enum convd_error server_job_create(struct client *client, int input_count, int operand_count,
                                   bool is_graph, struct server_job **created, struct error *error)
{
    size_t count = (size_t)operand_count, output_count = count - (size_t)input_count;
    size_t bytes = sizeof(struct server_job) +
                   count * (sizeof(struct operand_ref) + sizeof(struct memory_access)) +
                   output_count * (sizeof(struct server_job_output) + sizeof(Convd__Operand *)) +
                   (is_graph ? count * sizeof(struct job_operand) : 0);
    struct server_job *job = tenant_allocate(client->tenant, "a job", bytes, (int64_t)bytes, error);
    if (!job)
        return error->code;
    memset(job, 0, bytes);
    job->client = client_retain(client);
    job->allocation_bytes = (int64_t)bytes;
    job->input_count = input_count;
    job->operand_count = operand_count;
    job->operand_refs = (struct operand_ref *)(job + 1);
    job->accesses = (struct memory_access *)(job->operand_refs + count);
    job->outputs = (struct server_job_output *)(job->accesses + count);
    job->output_messages = (Convd__Operand **)(job->outputs + output_count);
    if (is_graph)
        job->engine_job.graph_operands =
            (struct job_operand *)(job->output_messages + output_count);
    job->engine_job.on_finish = post_completion;
    job->engine_job.label = (struct job_label){.number = ++client->server->last_job_number,
                                               .name = "measurement",
                                               .owner = client->tenant};
    job->arrival_ns = client->server->last_activity_ns;
    list_init(&job->in_client);
    list_init(&job->in_queue);
    list_init(&job->dependents);
    list_init(&job->in_dependents);
    timer_init(&job->deadline, on_deadline);
    *created = job;
    return CONVD_OK;
}

enum convd_error server_job_allocate_buffer(struct server_job *job, const char *purpose,
                                            int64_t bytes, uint8_t **memory, int64_t *charged_bytes,
                                            struct error *error)
{
    if (bytes == 0)
        return CONVD_OK;
    if (!(*memory = tenant_allocate(job->client->tenant, purpose, (size_t)bytes, bytes, error)))
        return error->code;
    *charged_bytes += bytes;
    return CONVD_OK;
}

static void release_workspace_quota(struct server_job *job)
{
    quota_refund_device_memory(&job->client->tenant->account, job->workspace_bytes);
    job->workspace_bytes = 0;
}

static void release_operands(struct server_job *job)
{
    for (int i = 0; i < job->operand_count; i++) {
        tensor_release(job->operand_refs[i].tensor);
        arena_release(job->operand_refs[i].arena);
        job->operand_refs[i] = (struct operand_ref){.tensor = nullptr};
    }
    free(job->inline_operands);
    job->inline_operands = nullptr;
    quota_refund(&job->client->tenant->account, job->operand_bytes);
    job->operand_bytes = 0;
}

void server_job_free(struct server_job *job)
{
    struct client *client = job->client;
    if (job->id)
        tree_map_remove(&client->jobs, job);
    list_remove(&job->in_client);
    release_operands(job);
    plan_release(job->engine_job.plan);
    model_remove_job(job->model);
    for (int i = 0; i < server_job_get_output_count(job); i++)
        free(job->outputs[i].data);
    tenant_deallocate(client->tenant, job, job->allocation_bytes + job->output_bytes);
    client_release(client);
}

void server_job_release_outputs(struct server_job *job)
{
    for (int i = 0; i < server_job_get_output_count(job); i++)
        handle_release(job->client, job->outputs[i].handle);
}

void server_job_admit(struct server_job *job)
{
    struct client *client = job->client;
    dependencies_add_job(job);
    list_append(&client->tenant->unfinished_jobs, &job->in_tenant);
    client_adjust_job_count(client, 1);
    client->server->unfinished_job_count++;
    if (job->deadline_ns)
        timer_schedule(&client->server->timers, &job->deadline, job->deadline_ns);
}

void server_job_accept(struct server_job *job)
{
    if (job->on_accepted)
        job->on_accepted(job);
    job->on_accepted = nullptr;
}

void server_job_unblock(struct server_job *job)
{
    if (job->segmented_run)
        segmented_run_unblock(job);
    else
        scheduler_add(job);
}

struct job_counters *server_job_get_counters(const struct server_job *job)
{
    int device = job->flow ? job->flow->scheduler->index : NO_DEVICE;
    return &job->client->tenant->counters.by_device[device];
}

int64_t server_job_get_wait_ns(const struct server_job *job)
{
    return job->started_ns - job->arrival_ns + job->engine_job.queue_ns;
}

int64_t server_job_charge_device_time(struct server_job *job)
{
    int64_t used_ns = batcher_get_used_ns(job) / job->engine_job.plan->device->worker_count;
    int64_t delta_ns = used_ns - job->charged_ns;
    job->charged_ns = used_ns;
    server_job_get_counters(job)->device_ns += delta_ns;
    if (job->model)
        job->model->counters.device_ns += delta_ns;
    return delta_ns;
}

/* Sets the status of a job that reached its device. */
static void set_final_status(struct server_job *job)
{
    const struct error *error = &job->engine_job.error;
    if (error->code == CONVD_OK && !has_later_segment(job))
        job->status.code = CONVD_OK;
    else if (error->code && (error->code != CONVD_CANCELLED || !job->status.code))
        job->status = *error;
    if (!job->status.code && job->deadline_ns && clock_get_ns() > job->deadline_ns)
        error_set(&job->status, CONVD_DEADLINE_EXCEEDED, DEADLINE_MESSAGE);
}

static void record_completion(const struct server_job *job)
{
    int64_t now_ns = clock_get_ns();
    struct job_counters *counters = server_job_get_counters(job);
    counters->completed_counts[job->status.code]++;
    if (!job->status.code) {
        histogram_record(&counters->duration, now_ns - job->arrival_ns);
        histogram_record(&counters->wait, server_job_get_wait_ns(job));
    }
    if (job->model)
        model_record_run(job->model, &job->status, now_ns - job->arrival_ns);
    trace_record_job(job, now_ns);
}

static void finish_job(struct server_job *job)
{
    struct client *client = job->client;
    struct server *server = client->server;
    if (job->segmented_run && segmented_run_continue(job))
        return;
    job->state = JOB_COMPLETED;
    timer_cancel(&job->deadline);
    list_remove(&job->in_tenant);
    client_adjust_job_count(client, -1);
    server->unfinished_job_count--;
    record_completion(job);
    if (job->status.code)
        server_job_release_outputs(job);
    if (job->status.code == CONVD_DEVICE_LOST)
        server_record_device_lost(server, job->status.message);
    dependencies_remove_job(job);
    release_operands(job);
    bool is_internal = job->is_internal;
    job->on_completion(job);
    if (is_internal)
        server_job_free(job);
}

static bool reserve_workspace(struct server_job *job)
{
    int64_t bytes = plan_get_job_bytes(job->engine_job.plan);
    struct tenant *tenant = job->client->tenant;
    if (bytes > 0 && !quota_charge_device_memory(&tenant->account, bytes)) {
        tenant_set_memory_error(tenant, "the job's workspace", bytes, &job->status);
        return false;
    }
    job->workspace_bytes = bytes;
    job->started_ns = clock_get_ns();
    return true;
}

static bool reads_other_device(const struct server_job *job)
{
    for (int i = 0; i < job->input_count; i++) {
        const struct tensor *tensor = job->operand_refs[i].tensor;
        if (tensor && tensor->buffer->device != job->engine_job.plan->device)
            return true;
    }
    return false;
}

/* Allocated separately, because the job may complete and be freed before the work item has. */
struct async_submission {
    struct async_work work;
    struct job *engine_job;
};

static void submit_job(struct async_work *work)
{
    job_submit(CONTAINER_OF(work, struct async_submission, work)->engine_job);
}

static void free_submission(struct async_work *work)
{
    free(CONTAINER_OF(work, struct async_submission, work));
}

/* The CPU copies a GPU's tensors on the thread that submits the job. */
static void submit_off_loop(struct server_job *job)
{
    struct async_submission *submission = malloc(sizeof *submission);
    if (!submission) {
        error_set(&job->engine_job.error, CONVD_OUT_OF_MEMORY,
                  "out of memory while starting the job");
        post_completion(&job->engine_job);
        return;
    }
    submission->engine_job = &job->engine_job;
    async_work_start(&submission->work, job->client->server, submit_job, free_submission);
}

void server_job_start(struct server_job *job)
{
    job->state = JOB_RUNNING;
    job->engine_job.is_timed =
        job->needs_report || job->is_internal || !list_is_empty(&job->client->server->traces);
    if (!reserve_workspace(job))
        post_completion(&job->engine_job);
    else if (job->engine_job.plan->device->host_memory && reads_other_device(job))
        submit_off_loop(job);
    else
        batcher_submit(job);
}

static void finish_aborted_jobs(struct server *server)
{
    for (int i = 0; i < MAX_ABORTED_JOBS_PER_ITERATION && !list_is_empty(&server->aborted_jobs);
         i++)
        finish_job(
            CONTAINER_OF(list_pop_front(&server->aborted_jobs), struct server_job, in_queue));
    if (!list_is_empty(&server->aborted_jobs))
        uv_async_send(&server->completion_signal);
}

void server_jobs_finish_completed(struct server *server)
{
    struct server_job *oldest = nullptr;
    for (struct server_job *job = atomic_exchange(&server->completed_jobs, nullptr), *next; job;
         job = next) {
        next = job->next_completed;
        job->next_completed = oldest;
        oldest = job;
    }
    for (struct server_job *job = oldest, *next; job; job = next) {
        next = job->next_completed;
        batcher_remove_job(job);
        if (job->started_ns)
            set_final_status(job);
        release_workspace_quota(job);
        scheduler_remove(job);
        finish_job(job);
    }
    finish_aborted_jobs(server);
    server_record_activity(server);
}

/* Returns the size of the memory in which the job may be the first to touch a page. */
static int64_t get_faultable_bytes(const struct server_job *job)
{
    int64_t bytes =
        plan_get_job_bytes(job->engine_job.plan) + job->operand_bytes + job->output_bytes;
    for (int i = 0; i < job->operand_count; i++) {
        const struct operand_ref *ref = &job->operand_refs[i];
        bytes += ref->span.end - ref->span.begin;
        if (i >= job->input_count && ref->tensor)
            bytes += ref->tensor->buffer->bytes;
    }
    return bytes;
}

static bool should_run_inline(const struct server_job *job)
{
    const struct server *server = job->client->server;
    const struct plan *plan = job->engine_job.plan;
    if (!plan->device->host_memory || plan->cost_ns[PHASE_PREPARE] > (double)SHORT_JOB_NS)
        return false;
    if (reads_other_device(job) || get_faultable_bytes(job) > MAX_INLINE_JOB_BYTES)
        return false;
    bool is_contended = server->last_served != job->client &&
                        job->arrival_ns - server->last_served_ns < CONTENTION_NS;
    if (is_contended)
        return job->cost_ns < TRIVIAL_JOB_NS;
    return job->cost_ns < TINY_JOB_NS ||
           (job->is_blocking && job->cost_ns < SHORT_JOB_NS && server->unfinished_job_count == 1);
}

static void run_inline(struct server_job *job)
{
    if (reserve_workspace(job)) {
        job_run(&job->engine_job);
        server_job_charge_device_time(job);
        set_final_status(job);
        release_workspace_quota(job);
    }
    if (job->cost_ns >= TINY_JOB_NS)
        job->client->server->last_served_ns = clock_get_ns();
    finish_job(job);
}

void server_job_advance(struct server_job *job)
{
    struct server *server = job->client->server;
    bool is_inline = !job->status.code && should_run_inline(job);
    server->last_served = job->client;
    server->last_served_ns = job->arrival_ns;
    if (job->status.code)
        finish_job(job);
    else if (dependencies_is_blocked(job))
        job->state = JOB_BLOCKED;
    else if (is_inline)
        run_inline(job);
    else
        scheduler_add(job);
}
