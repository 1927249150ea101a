#include "server/jobs/model_warm_up.h"

#include <string.h>

#include "engine/graph/compile.h"

static void add_job(const struct cache_entry *entry, void *context)
{
    struct model_warm_up *warm_up = context;
    const struct plan *plan = entry->value;
    const struct operand_list *operands = &((const struct compiled_graph *)plan->state)->operands;
    struct error error;
    if (warm_up->job_count == MAX_WARM_UP_PLANS ||
        graph_check_operand_counts(warm_up->graph, operands->input_count, operands->output_count,
                                   &error))
        return;
    struct decoded_job *job = &warm_up->jobs[warm_up->job_count];
    *job = (struct decoded_job){
        .graph = warm_up->graph, .options = plan->options, .device = plan->device};
    if (decoded_job_allocate_operands(job, operands->input_count, operands->output_count, &error)) {
        decoded_job_free(job);
        return;
    }
    memcpy(job->graph_operands.arrays, operands->arrays,
           (size_t)operands->input_count * sizeof *operands->arrays);
    warm_up->job_count++;
}

static void after_compilation(struct graph_compilation *compilation, struct plan *plan);

static void compile_next_job(struct model_warm_up *warm_up)
{
    if (warm_up->job_count == 0) {
        warm_up->on_done(warm_up);
        return;
    }
    warm_up->compilation = (struct graph_compilation){.client = warm_up->client,
                                                      .job = &warm_up->jobs[--warm_up->job_count],
                                                      .on_done = after_compilation};
    graph_compilation_start(&warm_up->compilation);
}

static void after_compilation(struct graph_compilation *compilation, struct plan *plan)
{
    plan_release(plan);
    decoded_job_free(compilation->job);
    compile_next_job(CONTAINER_OF(compilation, struct model_warm_up, compilation));
}

void model_warm_up_start(struct model_warm_up *warm_up, const struct graph *previous)
{
    if (!warm_up->graph->segment_count)
        cache_visit(&previous->plans, add_job, warm_up);
    compile_next_job(warm_up);
}
