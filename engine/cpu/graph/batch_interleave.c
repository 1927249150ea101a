#include "engine/cpu/graph/batch_interleave.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/cpu/device.h"
#include "engine/graph/compile.h"
#include "engine/plan_search.h"
#include "engine/planner.h"
#include "engine/solvers/solvers.h"

/* Up to MAX_STACKED_ROWS rows, the stacking solvers sum a row in the same order for any row count.
 */
enum { AXIS_ROWS = 1, MAX_JOB_ROWS = 4, MAX_STACKED_ROWS = 16 };
static const char *const stacking_solvers[] = {"gemm", "unpacked"};
/* Longer reductions may use split-K, whose slice count depends on the row count. */
constexpr int MAX_REDUCTION_SIZE = 8192;
/* Smaller weights stay in the caches, and unbatched jobs then run faster concurrently. */
constexpr int64_t MIN_LARGE_WEIGHT_BYTES = INT64_C(8) << 20;
/* Interleaved jobs evict each other's data, so a layer's weights must be this many times larger. */
constexpr int MIN_WEIGHT_RATIO = 4;
/* Shorter graphs would lose more time between batches than they gain within one. */
constexpr double MIN_GRAPH_NS = 300e3;
/* Limits the time to build a batch's plan, which happens on the event loop's thread. */
constexpr int MAX_STAGES = 1024;

/* One stage of the unbatched plan, run for a range of the jobs. */
struct interleaved_stage {
    int64_t stage;
    int first_job, job_count;
    /* If set, all jobs run one task, which reads one part of the weights, before any runs the next.
     * Otherwise each thread stays with one job, whose previous output is in its cache. */
    bool by_task;
};

struct interleaved_batch {
    struct plan *unbatched;
    struct device_buffer *packed_b; /* B's packed weights, unless the job is a graph */
    bool is_graph;
    int operand_count;
    void **addresses;                 /* of each job's operands and its index fault */
    struct interleaved_stage *stages; /* one for each stage of the plan */
};

/* Sets BUFFER_COUNT `buffers` to the operands of job number `job`. */
static void bind_operands(const struct interleaved_batch *batch, int64_t job, void **buffers)
{
    void **addresses = batch->addresses + job * (batch->operand_count + 1);
    if (batch->is_graph)
        buffers[BUFFER_GRAPH_OPERANDS] = (void *)addresses;
    else
        memcpy(buffers, addresses, SLOT_COUNT * sizeof *addresses);
}

static void run_interleaved_task(const struct bound_stage *stage, int64_t task, void *scratch)
{
    const struct interleaved_batch *batch = stage->plan->state;
    const struct interleaved_stage *entry = &batch->stages[stage->stage];
    int64_t tasks_per_job = stage->task_count / entry->job_count;
    int64_t job =
        entry->first_job + (entry->by_task ? task % entry->job_count : task / tasks_per_job);
    void *buffers[BUFFER_COUNT] = {[BUFFER_PACKED] =
                                       batch->packed_b ? batch->packed_b->data : nullptr};
    bind_operands(batch, job, buffers);
    if (batch->unbatched->workspace_bytes)
        buffers[BUFFER_WORKSPACE] =
            (char *)stage->buffer[BUFFER_WORKSPACE] + job * batch->unbatched->workspace_bytes;
    struct bound_stage job_stage;
    plan_bind_stage(batch->unbatched, entry->stage, buffers, &job_stage);
    job_stage.run(&job_stage, entry->by_task ? task / entry->job_count : task % tasks_per_job,
                  scratch);
}

static void destroy(struct plan *plan)
{
    struct interleaved_batch *batch = plan->state;
    plan_release(batch->unbatched);
    device_buffer_release(batch->packed_b);
    free(batch->stages);
    free(batch->addresses);
}

static const struct solver solver_interleaved = {
    .name = "merged", .destroy = destroy, .state_size = sizeof(struct interleaved_batch)};

static bool can_stack_rows(const struct compiled_layer *layer)
{
    const struct problem *p = &layer->plan->problem;
    const struct view *out = &p->view[SLOT_OUT];
    return p->op == OP_MATMUL && !layer->plan->variant && out->rank == 3 &&
           out->axis[0].size == 1 && out->axis[AXIS_ROWS].size <= MAX_JOB_ROWS &&
           problem_get_reduction_size(p) <= MAX_REDUCTION_SIZE &&
           !problem_has_operand(p, SLOT_RESIDUAL) &&
           layer->bindings[SLOT_BIAS].buffer == BUFFER_FIXED &&
           (!strcmp(layer->plan->name, stacking_solvers[0]) ||
            !strcmp(layer->plan->name, stacking_solvers[1]));
}

static int64_t get_weight_bytes(const struct plan *plan)
{
    return !plan->problem.constant_b
               ? 0
               : max64(plan->packed_bytes, view_count_bytes(&plan->problem.view[SLOT_B]));
}

/* Returns whether loading the weights of `plan` costs more than loading a job's own data. */
static bool is_weight_bound(const struct plan *plan)
{
    const struct view *views = plan->problem.view;
    return get_weight_bytes(plan) >= cpu_get_properties(plan->device)->l2_bytes / 2 &&
           get_weight_bytes(plan) >= MIN_WEIGHT_RATIO * (view_count_bytes(&views[SLOT_A]) +
                                                         view_count_bytes(&views[SLOT_OUT]));
}

static bool has_large_weights(const struct plan *plan)
{
    return is_weight_bound(plan) && get_weight_bytes(plan) >= MIN_LARGE_WEIGHT_BYTES;
}

static bool benefits_from_batching(const struct job *job)
{
    const struct plan *plan = job->plan;
    if (plan->problem.op != OP_GRAPH)
        return has_large_weights(plan) && job->operand[SLOT_B].tensor &&
               !job->operand[SLOT_BIAS].host && !plan->problem.swaps_operands;
    bool benefits = plan_get_cost_ns(plan) >= MIN_GRAPH_NS;
    int count;
    for (const struct compiled_layer *layer = graph_plan_get_layers(plan, &count);
         !benefits && count--; layer++)
        benefits = has_large_weights(layer->plan);
    return benefits;
}

int get_interleave_capacity(const struct job *job)
{
    const struct plan *plan = job->plan;
    bool benefits = plan->device->host_memory && plan->stage_count[PHASE_RUN] <= MAX_STAGES &&
                    benefits_from_batching(job);
    const struct job_operand *operands = job_get_operands(job);
    for (int i = 0; benefits && i < plan->operand_count; i++)
        benefits = !operands[i].tensor || operands[i].tensor->buffer->device->host_memory;
    if (!benefits)
        return 1;
    int worker_count = plan->device->worker_count;
    int max_count =
        (int)fmax(fmin(MAX_BATCH_DURATION_NS / plan_get_cost_ns(plan), MAX_INTERLEAVED_JOBS), 1);
    return max_count > worker_count ? max_count - max_count % worker_count : max_count;
}

struct batch_builder {
    struct search search;
    struct plan *plan;
    int count;
};

/* Adds `entry`, and a copy of it for each later stage before `end`. Returns false if memory ran
 * out. */
static bool add_interleaved_stages(struct batch_builder *builder, struct interleaved_stage entry,
                                   int64_t end)
{
    struct plan *plan = builder->plan;
    struct interleaved_batch *batch = plan->state;
    int64_t stage_count = plan->stage_count[PHASE_RUN] + end - entry.stage;
    struct interleaved_stage *stages =
        reallocarray(batch->stages, (size_t)stage_count + 1, sizeof *stages);
    if (!stages)
        return false;
    batch->stages = stages;
    for (; entry.stage < end; entry.stage++) {
        stages[plan->stage_count[PHASE_RUN]] = entry;
        plan_add_stage(plan, PHASE_RUN, run_interleaved_task,
                       plan_get_task_count(batch->unbatched, entry.stage) * entry.job_count);
    }
    return true;
}

static struct binding resolve_binding(const struct interleaved_batch *batch, int job,
                                      struct binding binding)
{
    void *buffers[BUFFER_COUNT] = {};
    bind_operands(batch, job, buffers);
    if (binding.buffer == BUFFER_WORKSPACE)
        binding.offset += job * batch->unbatched->workspace_bytes;
    else if (binding.buffer != BUFFER_FIXED)
        return make_fixed_binding((char *)buffers_get_address(buffers, binding.buffer) +
                                  binding.offset);
    return binding;
}

/* Adds copies of each job's rows of A into `stack`, or of its rows of OUT out of `stack`. */
static bool copy_rows(struct batch_builder *builder, const struct compiled_layer *layer,
                      enum slot slot, int first_job, int job_count, struct binding stack)
{
    const struct view *job_view = &layer->plan->problem.view[slot];
    const struct view dense = view_make_dense(job_view, job_view->dtype, -1);
    bool ok = true;
    for (int job = first_job; ok && job < first_job + job_count;
         job++, stack.offset += view_count_bytes(job_view)) {
        struct binding job_binding =
            resolve_binding(builder->plan->state, job, layer->bindings[slot]);
        ok = slot == SLOT_A ? plan_add_copy(&builder->search, builder->plan, PHASE_RUN, job_view,
                                            job_binding, &dense, stack)
                            : plan_add_copy(&builder->search, builder->plan, PHASE_RUN, &dense,
                                            stack, job_view, job_binding);
    }
    return ok;
}

/* Returns a plan for the matmul of `unbatched` on the stacked rows of `job_count` jobs, with the
 * same packed weights, or NULL if there is none. */
static struct plan *plan_stacked_rows(struct batch_builder *builder, const struct plan *unbatched,
                                      int job_count)
{
    struct problem stacked = unbatched->problem;
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        struct view *view = &stacked.view[slot];
        if (slot == SLOT_B || !view->dtype)
            continue;
        view->axis[AXIS_ROWS].size *= job_count;
        if (slot != SLOT_BIAS)
            *view = view_make_dense(view, view->dtype, -1);
    }
    struct search forced = builder->search;
    forced.forced = unbatched->name;
    struct plan *plan = search_find_cheapest_plan(&forced, &stacked);
    if (plan && plan->variant == unbatched->variant && plans_share_packing(plan, unbatched))
        return plan;
    plan_release(plan);
    return nullptr;
}

static bool add_stacked_rows(struct batch_builder *builder, const struct compiled_layer *layer,
                             int first_job, int job_count, struct plan *stacked)
{
    struct binding bindings[SLOT_COUNT];
    memcpy(bindings, layer->bindings, sizeof bindings);
    for (int slot = SLOT_A; slot <= SLOT_OUT; slot += SLOT_OUT) {
        int64_t bytes = view_count_bytes(&stacked->problem.view[slot]);
        bindings[slot] =
            (struct binding){BUFFER_WORKSPACE, plan_reserve_workspace(builder->plan, bytes), 0};
    }
    if (!copy_rows(builder, layer, SLOT_A, first_job, job_count, bindings[SLOT_A]))
        return false;
    add_layer_stages(builder->plan, stacked, bindings, layer->packed);
    return copy_rows(builder, layer, SLOT_OUT, first_job, job_count, bindings[SLOT_OUT]);
}

static bool add_weight_bound_layer(struct batch_builder *builder,
                                   const struct compiled_layer *layer)
{
    int64_t row_count = layer->plan->problem.view[SLOT_OUT].axis[AXIS_ROWS].size;
    bool can_stack = can_stack_rows(layer), ok = true;
    int group_size = can_stack ? (int)(MAX_STACKED_ROWS / row_count) : builder->count;
    for (int first_job = 0; ok && first_job < builder->count; first_job += group_size) {
        int job_count = (int)min64(group_size, builder->count - first_job);
        struct plan *stacked =
            can_stack ? plan_stacked_rows(builder, layer->plan, job_count) : nullptr;
        ok = stacked ? add_stacked_rows(builder, layer, first_job, job_count, stacked)
                     : add_interleaved_stages(builder,
                                              (struct interleaved_stage){
                                                  layer->first_stage, first_job, job_count, true},
                                              layer->end_stage);
        plan_release(stacked);
    }
    return ok;
}

/* Adds the stages from `stage` to `end` for one job per thread at a time, so that few jobs' data
 * compete for the shared cache. */
static bool add_concurrent_stages(struct batch_builder *builder, int64_t stage, int64_t end)
{
    int worker_count = builder->plan->device->worker_count;
    bool ok = true;
    for (int first_job = 0; ok && first_job < builder->count; first_job += worker_count)
        ok = add_interleaved_stages(
            builder,
            (struct interleaved_stage){stage, first_job,
                                       (int)min64(worker_count, builder->count - first_job), false},
            end);
    return ok;
}

static bool add_layers(struct batch_builder *builder, const struct compiled_layer *layers,
                       int count)
{
    int64_t next_stage = count ? layers->first_stage : 0,
            end = count ? layers[count - 1].end_stage : 0;
    bool ok = true;
    for (const struct compiled_layer *layer = layers; ok && count--; layer++) {
        if (!is_weight_bound(layer->plan))
            continue;
        ok = add_concurrent_stages(builder, next_stage, layer->first_stage) &&
             add_weight_bound_layer(builder, layer);
        next_stage = layer->end_stage;
    }
    return ok && add_concurrent_stages(builder, next_stage, end);
}

/* Adds a job that is not a graph as a single layer. If its plan packs B, an earlier job must have
 * cached the packed weights; otherwise this returns false. */
static bool add_single_layer(struct batch_builder *builder, struct tensor *b)
{
    struct interleaved_batch *batch = builder->plan->state;
    struct plan *unbatched = batch->unbatched;
    if (unbatched->packed_bytes &&
        !(batch->packed_b = tensor_cache_lookup(b, unbatched->device, unbatched->packing_key,
                                                unbatched->packing_key_size)))
        return false;
    struct compiled_layer layer = {.plan = unbatched,
                                   .first_stage = unbatched->stage_count[PHASE_PREPARE],
                                   .end_stage = unbatched->stage_count[PHASE_PREPARE] +
                                                unbatched->stage_count[PHASE_RUN],
                                   .packed = batch->packed_b ? batch->packed_b->data : nullptr};
    bindings_inherit(layer.bindings);
    for (int slot = SLOT_B; slot <= SLOT_BIAS; slot++)
        layer.bindings[slot] = make_fixed_binding(batch->addresses[slot]);
    return add_layers(builder, &layer, 1);
}

bool interleave_jobs(struct job *const *jobs, int count, struct job *job)
{
    static const struct plan_options no_options;
    struct plan *unbatched = jobs[0]->plan;
    struct batch_builder builder = {.search = planner_begin_search(unbatched->device, &no_options),
                                    .plan = plan_create(unbatched->device, &solver_interleaved, 0,
                                                        &(struct problem){.op = OP_GRAPH}),
                                    .count = count};
    if (!builder.plan)
        return false;
    const struct compiled_graph *graph =
        unbatched->problem.op == OP_GRAPH ? unbatched->state : nullptr;
    struct interleaved_batch *batch = builder.plan->state;
    batch->unbatched = plan_retain(graph ? graph->steps : unbatched);
    batch->is_graph = graph != nullptr;
    batch->operand_count = unbatched->operand_count;
    void **address = batch->addresses =
        calloc((size_t)count * ((size_t)unbatched->operand_count + 1), sizeof *address);
    if (!address) {
        plan_release(builder.plan);
        return false;
    }
    for (int i = 0; i < count; i++) {
        const struct job_operand *operands = job_get_operands(jobs[i]);
        for (int k = 0; k < unbatched->operand_count; k++)
            *address++ = operands[k].tensor ? operands[k].tensor->buffer->data : operands[k].host;
        *address++ = &jobs[i]->index_fault;
    }
    plan_reserve_workspace(builder.plan, count * batch->unbatched->workspace_bytes);
    bool ok = graph ? add_layers(&builder, graph->layers, graph->layer_count)
                    : add_single_layer(&builder, jobs[0]->operand[SLOT_B].tensor);
    if (!ok || builder.plan->out_of_memory) {
        plan_release(builder.plan);
        return false;
    }
    builder.plan->cost_ns[PHASE_RUN] = count * plan_get_cost_ns(unbatched);
    job->plan = builder.plan;
    return true;
}
