#include "server/jobs/graph_compilation.h"

#include "engine/gpu/gpu.h"
#include "server/jobs/device_selection.h"
#include "server/jobs/server_job.h"
#include "server/jobs/submission.h"

static constexpr int64_t MEMORY_POLL_INTERVAL_NS = MILLISECOND_NS;

static struct graph_compilation *find_first_compilation(const struct server *server,
                                                        const struct graph *graph)
{
    LIST_EACH (link, &server->graph_compilations) {
        struct graph_compilation *compilation =
            CONTAINER_OF(link, struct graph_compilation, in_server);
        if (compilation->job->graph == graph)
            return compilation;
    }
    return nullptr;
}

/* Advances through the devices until one needs a new plan, which is stored in `pending_plan`. */
static void find_pending_plan(struct async_work *work)
{
    struct graph_compilation *compilation = CONTAINER_OF(work, struct graph_compilation, work);
    struct decoded_job *job = compilation->job;
    struct error error;
    /* An earlier compilation may have inferred the outputs' shapes since the job was decoded. */
    if (graph_check_job(job->graph, &job->graph_operands, &(bool){}, &error)) {
        compilation->error = error;
        return;
    }
    for (; compilation->device_index < work->server->device_count; compilation->device_index++) {
        struct device *device = work->server->devices[compilation->device_index];
        if ((job->device && job->device != device) ||
            (compilation->candidate_plans[compilation->device_index] =
                 graph_cache_lookup(job->graph, device, &job->graph_operands, &job->options)))
            continue;
        if (!graph_compile(job->graph, device, &job->graph_operands, &job->options,
                           &compilation->pending_plan, &error) &&
            (!compilation->pending_plan.plan->uses_contexts ||
             !gpu_reserve_context(compilation->pending_plan.plan, &error)))
            return;
        pending_graph_plan_free(&compilation->pending_plan);
        compilation->error = error;
    }
}

static void after_search(struct async_work *work);

static void start_search(struct graph_compilation *compilation)
{
    compilation->is_active = true;
    async_work_start(&compilation->work, compilation->client->server, find_pending_plan,
                     after_search);
}

/* Starts `compilation`, which may be NULL, unless it has started or must wait. */
static void start_if_ready(struct graph_compilation *compilation)
{
    if (compilation && compilation->is_admitted && !compilation->is_active &&
        !compilation->lacks_memory &&
        find_first_compilation(compilation->client->server, compilation->job->graph) == compilation)
        start_search(compilation);
}

static bool holds_graph_on_gpu(const struct server_job *job)
{
    return (job->state == JOB_QUEUED || job->state == JOB_RUNNING) &&
           job->engine_job.plan->uses_contexts;
}

/* Counts the compilations and jobs that hold graphs' memory, and end without waiting for others. */
static int64_t count_memory_holders(const struct server *server)
{
    int64_t count = 0;
    LIST_EACH (link, &server->graph_compilations)
        count += CONTAINER_OF(link, struct graph_compilation, in_server)->is_active;
    LIST_EACH (tenant, &server->tenants)
        LIST_EACH (job, &CONTAINER_OF(tenant, struct tenant, link)->unfinished_jobs)
            count += holds_graph_on_gpu(CONTAINER_OF(job, struct server_job, in_tenant));
    return count;
}

static void set_starved(struct graph_compilation *compilation)
{
    struct server *server = compilation->client->server;
    server->starved_compilation = compilation;
    timer_schedule(&server->timers, &compilation->retry_timer,
                   clock_get_ns() + MEMORY_POLL_INTERVAL_NS);
}

/* An attempt uploads weights, so the next one waits until half of the holders are gone. */
static void retry_if_memory_was_released(struct timer *timer)
{
    struct graph_compilation *compilation =
        CONTAINER_OF(timer, struct graph_compilation, retry_timer);
    int64_t holder_count = count_memory_holders(compilation->client->server);
    if (holder_count > compilation->holder_count / 2) {
        set_starved(compilation);
        return;
    }
    compilation->is_last_attempt = holder_count == 0;
    compilation->device_index = 0;
    start_search(compilation);
}

static bool should_wait_for_memory(const struct graph_compilation *compilation)
{
    const struct server *server = compilation->client->server;
    bool may_use_gpu = false;
    for (int i = 0; i < server->device_count; i++) {
        if (compilation->candidate_plans[i])
            return false;
        may_use_gpu |= !server->devices[i]->host_memory;
    }
    return may_use_gpu && compilation->error.code == CONVD_OUT_OF_MEMORY &&
           !compilation->is_last_attempt;
}

/* Admits the compilations that waited for the starved one. The oldest that lacks memory is next. */
static void admit_waiting_compilations(struct server *server)
{
    server->starved_compilation = nullptr;
    LIST_EACH (link, &server->graph_compilations) {
        struct graph_compilation *compilation =
            CONTAINER_OF(link, struct graph_compilation, in_server);
        compilation->is_admitted = true;
        if (compilation->lacks_memory && !server->starved_compilation)
            set_starved(compilation);
        start_if_ready(compilation);
    }
}

static void finish_compilation(struct graph_compilation *compilation)
{
    struct server *server = compilation->client->server;
    compilation->is_active = false;
    if ((compilation->lacks_memory = should_wait_for_memory(compilation))) {
        compilation->holder_count = count_memory_holders(server);
        if (!server->starved_compilation || server->starved_compilation == compilation)
            set_starved(compilation);
        return;
    }
    list_remove(&compilation->in_server);
    if (server->starved_compilation == compilation)
        admit_waiting_compilations(server);
    else
        start_if_ready(find_first_compilation(server, compilation->job->graph));
    compilation->on_done(
        compilation, select_fastest_plan(server, compilation->job, compilation->candidate_plans));
}

static void finish_pending_plan(struct graph_compilation *compilation, bool is_packed)
{
    struct error error;
    if (is_packed && graph_cache_plan(compilation->job->graph, &compilation->pending_plan, &error))
        compilation->error = error;
    else if (is_packed)
        compilation->candidate_plans[compilation->device_index] =
            plan_retain(compilation->pending_plan.plan);
    pending_graph_plan_free(&compilation->pending_plan);
    if (++compilation->device_index < compilation->client->server->device_count)
        start_search(compilation);
    else
        finish_compilation(compilation);
}

static void on_packed(struct server_job *job)
{
    struct graph_compilation *compilation = job->owner;
    if (job->status.code)
        compilation->error = job->status;
    finish_pending_plan(compilation, !job->status.code);
}

static void after_search(struct async_work *work)
{
    struct graph_compilation *compilation = CONTAINER_OF(work, struct graph_compilation, work);
    const struct pending_graph_plan *pending_plan = &compilation->pending_plan;
    if (!pending_plan->plan)
        finish_compilation(compilation);
    else if (!pending_plan->setup_result_count)
        finish_pending_plan(compilation, true);
    else if (submit_setup_job(compilation->client, pending_plan->setup, on_packed, compilation,
                              &compilation->error))
        finish_pending_plan(compilation, false);
}

void graph_compilation_start(struct graph_compilation *compilation)
{
    struct server *server = compilation->client->server;
    list_append(&server->graph_compilations, &compilation->in_server);
    timer_init(&compilation->retry_timer, retry_if_memory_was_released);
    compilation->is_admitted = !server->starved_compilation;
    start_if_ready(compilation);
}
