#include "server/jobs/submission.h"

#include <string.h>

#include "server/jobs/dependencies.h"
#include "server/jobs/scheduler.h"
#include "server/jobs/segmented_run.h"
#include "server/state/handle_table.h"

enum convd_error check_job_limit(const struct client *client, struct error *error)
{
    const struct tenant *tenant = client->tenant;
    if (client->has_ended)
        return SET_ERROR(error, CONVD_CLIENT_LOST, "the client has disconnected");
    if (client->server->stopping)
        return SET_ERROR(error, CONVD_UNAVAILABLE, "the daemon is stopping");
    if (!client_may_add_job(client))
        return tenant_set_limit_error(tenant, CONVD_QUEUE_FULL, "jobs", tenant->limits.jobs, error);
    return CONVD_OK;
}

static enum convd_error create_result_tensors(struct server_job *job, struct error *error)
{
    for (int i = job->input_count; i < job->operand_count; i++) {
        struct server_job_output *output = &job->outputs[i - job->input_count];
        struct handle *handle;
        if (handle_add_tensor(job->client, job->engine_job.plan->device, &output->array, &handle,
                              error))
            return error->code;
        output->handle = handle->id;
        job_get_operands(&job->engine_job)[job->engine_job.plan->input_count + i - job->input_count]
            .tensor = job->operand_refs[i].tensor = tensor_retain(handle->tensor);
        dependencies_add_result_tensor(job, i);
    }
    return CONVD_OK;
}

void bind_job_to_device(struct server_job *job, enum flow_kind flow_kind)
{
    struct scheduler *scheduler = job->client->server->schedulers;
    while (scheduler->device != job->engine_job.plan->device)
        scheduler++;
    double cost_ns = plan_get_cost_ns(job->engine_job.plan);
    job->cost_ns = cost_ns < 1000.0 * SECOND_NS ? (int64_t)cost_ns : 1000 * SECOND_NS;
    job->flow = scheduler_find_or_create_flow(scheduler, job->client, job->priority, flow_kind);
    if (!job->flow)
        (void)SET_NO_MEMORY_ERROR(&job->status);
    else if (job->resident && !has_later_segment(job))
        create_result_tensors(job, &job->status);
}

static enum convd_error submit_to_flow(struct client *client, const struct job *engine_job,
                                       enum flow_kind flow_kind, server_job_callback *on_completion,
                                       void *owner, struct server_job **submitted,
                                       struct error *error)
{
    struct server_job *job;
    if (server_job_create(client, engine_job->plan->input_count, engine_job->plan->operand_count,
                          engine_job->graph_operands != nullptr, &job, error))
        return error->code;
    job->priority = flow_kind == FLOW_SETUP ? flows_get_max_active_priority(&client->flows) : 0;
    if (engine_job->label.name)
        job->engine_job.label.name = engine_job->label.name;
    job->engine_job.plan = plan_retain(engine_job->plan);
    memcpy(job_get_operands(&job->engine_job), job_get_operands(engine_job),
           (size_t)job->operand_count * sizeof *engine_job->operand);
    job->is_internal = true;
    job->on_completion = on_completion;
    job->owner = owner;
    bind_job_to_device(job, flow_kind);
    if (job->status.code) {
        *error = job->status;
        server_job_free(job);
        return error->code;
    }
    server_job_admit(job);
    scheduler_add(job);
    *submitted = job;
    return CONVD_OK;
}

enum convd_error submit_internal_job(struct client *client, const struct job *engine_job,
                                     server_job_callback *on_completion, void *owner,
                                     struct server_job **submitted, struct error *error)
{
    return check_job_limit(client, error) ? error->code
                                          : submit_to_flow(client, engine_job, FLOW_JOBS,
                                                           on_completion, owner, submitted, error);
}

enum convd_error submit_setup_job(struct client *client, struct plan *plan,
                                  server_job_callback *on_completion, void *owner,
                                  struct error *error)
{
    struct server_job *job;
    if (client->has_ended)
        return check_job_limit(client, error);
    return submit_to_flow(client, &(struct job){.plan = plan, .label.name = plan->solver->name},
                          FLOW_SETUP, on_completion, owner, &job, error);
}
