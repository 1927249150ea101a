/* Times a graph's layers within a real run, so that each finds the caches as the previous layer
 * left them. */
#include "engine/graph/compile.h"
#include "engine/job.h"
#include "engine/plan_search.h"

struct layer_profiler {
    double *min_times_ns;
    int layer;
    int64_t last_ns;
};

static int64_t read_clock(const struct bound_stage *bound, void *context)
{
    const struct aux_op_backend *aux_op = bound->plan->device->aux_op;
    if (aux_op->wait)
        aux_op->wait(context);
    return clock_get_ns();
}

static void start_profile(const struct bound_stage *bound, int64_t, void *context)
{
    struct layer_profiler *profiler = bound->plan->state;
    profiler->layer = 0;
    profiler->last_ns = read_clock(bound, context);
}

static void record_layer_time(const struct bound_stage *bound, int64_t, void *context)
{
    struct layer_profiler *profiler = bound->plan->state;
    int64_t now_ns = read_clock(bound, context);
    double *min_ns = &profiler->min_times_ns[profiler->layer++],
           elapsed_ns = (double)(now_ns - profiler->last_ns);
    if (*min_ns == 0 || elapsed_ns < *min_ns)
        *min_ns = elapsed_ns;
    profiler->last_ns = now_ns;
}

static const struct solver solver_profiler = {.name = "stopwatch",
                                              .state_size = sizeof(struct layer_profiler)};

struct plan *graph_plan_create_profiled(struct plan *plan, double *min_times_ns)
{
    struct plan *profiled = plan_create(plan->device, &solver_profiler, 0, &plan->problem);
    struct view *views =
        profiled ? plan_create_operand_views(profiled, plan->input_count, plan->operand_count)
                 : nullptr;
    if (!views) {
        plan_release(profiled);
        return nullptr;
    }
    for (int i = 0; i < plan->operand_count; i++)
        views[i] = plan->operand_views[i];
    ((struct layer_profiler *)profiled->state)->min_times_ns = min_times_ns;
    profiled->cost_ns[PHASE_RUN] = plan->cost_ns[PHASE_RUN];
    struct binding bindings[SLOT_COUNT];
    bindings_inherit(bindings);
    plan_add_stage(profiled, PHASE_RUN, start_profile, 1);
    int count;
    for (const struct compiled_layer *layer = graph_plan_get_layers(plan, &count); count--;
         layer++) {
        plan_add_stage_range(profiled, ((struct compiled_graph *)plan->state)->steps,
                             layer->first_stage, layer->end_stage - layer->first_stage, bindings,
                             nullptr);
        plan_add_stage(profiled, PHASE_RUN, record_layer_time, 1);
    }
    if (!profiled->out_of_memory)
        return profiled;
    plan_release(profiled);
    return nullptr;
}
