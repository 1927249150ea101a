#include "server/jobs/job_planning.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "server/jobs/device_selection.h"
#include "server/jobs/graph_compilation.h"
#include "server/jobs/segmented_run.h"
#include "server/jobs/submission.h"
#include "server/state/arena.h"
#include "server/state/handle_table.h"

struct async_planning {
    struct async_work work;
    struct graph_compilation compilation;
    struct server_job *job;
    struct decoded_job decoded;
    struct plan *plan;
    struct error error;
};

/* Allocates output `index` of `job` as a new arena, because its client could not know its size. */
static enum convd_error allocate_output_arena(struct server_job *job, int index, int64_t bytes,
                                              struct job_operand *operand, struct error *error)
{
    struct tenant *tenant = job->client->tenant;
    struct handle *handle;
    if (tenant->arena_count >= tenant->limits.arenas)
        return tenant_set_limit_error(tenant, CONVD_QUOTA_EXCEEDED, "arenas", tenant->limits.arenas,
                                      error);
    if (handle_add(job->client, &handle, error))
        return error->code;
    job->outputs[index].handle = handle->id;
    if (arena_create(tenant, bytes, -1, &handle->arena, error))
        return error->code;
    job->operand_refs[job->input_count + index] =
        (struct operand_ref){.arena = arena_retain(handle->arena), .span = {0, bytes}};
    operand->host = handle->arena->data;
    return CONVD_OK;
}

static enum convd_error allocate_output(struct server_job *job, int index,
                                        struct job_operand *operand, struct error *error)
{
    struct server_job_output *output = &job->outputs[index];
    int64_t bytes =
        tensor_desc_count_elements(&output->array) * dtype_get_size(output->array.dtype);
    if (job->has_reply_limit && job->output_bytes + bytes > CONVD__CONSTANT__MAX_INLINE_BYTES)
        return job->segmented_run
                   ? allocate_output_arena(job, index, bytes, operand, error)
                   : SET_INVALID_ERROR(
                         error,
                         "the output has %" PRId64 " bytes, but a reply holds at most %d; "
                         "put out in an arena, or request a resident result",
                         job->output_bytes + bytes, CONVD__CONSTANT__MAX_INLINE_BYTES);
    if (server_job_allocate_buffer(job, "the output", bytes, &output->data, &job->output_bytes,
                                   error))
        return error->code;
    output->data_bytes = bytes;
    operand->host = output->data;
    return CONVD_OK;
}

enum convd_error allocate_job_outputs(struct server_job *job, const struct decoded_job *decoded,
                                      struct error *error)
{
    if (has_later_segment(job))
        return segmented_run_allocate_values(job, &decoded->graph_operands, error);
    const int first_output = decoded_job_get_operands(decoded).input_count;
    for (int i = 0; i < server_job_get_output_count(job); i++) {
        struct server_job_output *output = &job->outputs[i];
        if (output->is_supplied)
            continue;
        output->array =
            decoded->graph ? decoded->graph_operands.arrays[first_output + i] : decoded->result;
        if (!job->resident &&
            allocate_output(job, i, &job_get_operands(&job->engine_job)[first_output + i], error))
            return error->code;
    }
    return CONVD_OK;
}

/* Continues a job after planning. If it has failed, its completion reports the error. */
static void on_planned(struct server_job *job)
{
    if (!job->status.code)
        bind_job_to_device(job, FLOW_JOBS);
    if (!job->status.code)
        server_job_accept(job);
    server_job_advance(job);
}

static void search_for_plan(struct async_work *work)
{
    struct async_planning *planning = CONTAINER_OF(work, struct async_planning, work);
    select_job_plan(work->server, &planning->decoded, true, &planning->plan, &planning->error);
}

static void finish_async_planning(struct async_planning *planning)
{
    struct server_job *job = planning->job;
    job->engine_job.plan = planning->plan;
    if (!planning->plan)
        job->status = planning->error;
    graph_release(planning->decoded.graph);
    decoded_job_free(&planning->decoded);
    free(planning);
    on_planned(job);
}

static void after_plan_search(struct async_work *work)
{
    finish_async_planning(CONTAINER_OF(work, struct async_planning, work));
}

static void after_graph_compilation(struct graph_compilation *compilation, struct plan *plan)
{
    struct async_planning *planning = CONTAINER_OF(compilation, struct async_planning, compilation);
    planning->plan = plan;
    planning->error = compilation->error;
    struct server_job *job = planning->job;
    if (plan && !job->status.code && planning->decoded.needs_shape_inference)
        allocate_job_outputs(job, &planning->decoded, &job->status);
    finish_async_planning(planning);
}

void plan_job(struct server_job *job, struct decoded_job *decoded)
{
    struct server *server = job->client->server;
    if (!job->model && (job->model = model_add_job(decoded->graph)))
        job->engine_job.label.name = job->model->label;
    if (decoded->graph && decoded->graph->segment_count) {
        segmented_run_start(job, decoded);
        return;
    }
    if (!decoded->needs_shape_inference &&
        (select_job_plan(server, decoded, false, &job->engine_job.plan, &job->status) ||
         job->engine_job.plan)) {
        on_planned(job);
        return;
    }
    struct async_planning *planning = malloc(sizeof *planning);
    if (!planning) {
        (void)SET_NO_MEMORY_ERROR(&job->status);
        on_planned(job);
        return;
    }
    *planning = (struct async_planning){.job = job, .decoded = decoded_job_move(decoded)};
    if (!decoded->graph) {
        async_work_start(&planning->work, server, search_for_plan, after_plan_search);
        return;
    }
    graph_retain(decoded->graph);
    planning->compilation = (struct graph_compilation){
        .client = job->client, .job = &planning->decoded, .on_done = after_graph_compilation};
    graph_compilation_start(&planning->compilation);
}

static enum convd_error decode_run_request(const struct graph_run_request *request,
                                           struct decoded_job *decoded, struct error *error)
{
    const struct graph *graph = request->graph;
    if (decoded_job_allocate_operands(decoded, graph->input_count, graph->output_count, error))
        return error->code;
    for (int i = 0; i < graph->input_count; i++)
        decoded->graph_operands.arrays[i] = request->input_arrays[i];
    return decoded_job_check_operands(decoded, error);
}

static enum convd_error admit_graph_run(struct client *client,
                                        const struct graph_run_request *request,
                                        struct decoded_job *decoded, struct server_job **submitted,
                                        struct error *error)
{
    const struct operand_list *operands = &decoded->graph_operands;
    struct server_job *job;
    if (check_job_limit(client, error) || decode_run_request(request, decoded, error) ||
        server_job_create(client, operands->input_count, operand_list_count(operands), true, &job,
                          error))
        return error->code;
    if (!decoded->needs_shape_inference && allocate_job_outputs(job, decoded, error)) {
        server_job_free(job);
        return error->code;
    }
    for (int i = 0; i < operands->input_count; i++)
        job->engine_job.graph_operands[i].host = request->input_data[i];
    job->engine_job.label.name = "GRAPH";
    job->priority = request->priority;
    job->deadline_ns = request->deadline_ns;
    job->is_blocking = true;
    job->on_completion = request->on_completion;
    job->owner = request->owner;
    *submitted = job;
    server_job_admit(job);
    plan_job(job, decoded);
    return CONVD_OK;
}

enum convd_error submit_graph_run(struct client *client, const struct graph_run_request *request,
                                  struct server_job **submitted, struct error *error)
{
    struct decoded_job decoded = {.graph = request->graph, .options = request->options};
    server_record_activity(client->server);
    enum convd_error code = admit_graph_run(client, request, &decoded, submitted, error);
    decoded_job_free(&decoded);
    return code;
}
