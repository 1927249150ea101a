#include "engine/graph/batch_plan.h"

#include <stdlib.h>
#include <string.h>

#include "engine/graph/compile.h"
#include "engine/plan_search.h"
#include "engine/planner.h"

/* Maximum time of a batch relative to its jobs run separately. It is below 1 because separate jobs
 * overlap on a GPU's streams. */
static constexpr double MAX_TIME_RATIO = 0.8;

/* Padding wastes at most a third of a batch. */
static const int batch_sizes[BATCH_SIZE_COUNT] = {2, 3, 4, 6, 8, 12, MAX_BATCH_SIZE};

static bool is_shared(const struct problem *p, int slot)
{
    return p->op != OP_GRAPH && (slot == SLOT_B || slot == SLOT_BIAS);
}

int job_get_max_batch_size(const struct job *job)
{
    const struct problem *p = &job->plan->problem;
    bool is_batchable = !p->swaps_operands && !problem_is_empty(p) &&
                        (p->op == OP_GRAPH || p->op == OP_FORWARD || p->op == OP_BACKWARD_DATA ||
                         p->op == OP_MATMUL);
    const struct job_operand *operands = job_get_operands(job);
    for (int i = 0; is_batchable && i < job->plan->operand_count; i++) {
        const struct view *view = &job->plan->operand_views[i];
        if (!view->dtype)
            continue;
        struct span span = view_get_span(view);
        is_batchable = is_shared(p, i) ? operands[i].tensor != nullptr
                                       : !operands[i].tensor && !span.begin && span.end > 0 &&
                                             span.end == view_count_bytes(view);
    }
    int size = 1;
    for (int i = 0; is_batchable && i < BATCH_SIZE_COUNT; i++)
        if (batch_sizes[i] * plan_get_cost_ns(job->plan) <= MAX_BATCH_DURATION_NS)
            size = batch_sizes[i];
    return size;
}

int batch_size_find_index(int job_count)
{
    int index = 0;
    while (batch_sizes[index] < job_count)
        index++;
    return index;
}

/* Multiplies the size of axis `index` by `count` in every operand except those in `shared_slots`,
 * which the jobs must share. `job_strides` has the bytes from one job's operand to the next job's.
 * Returns false if the strides do not allow it. */
static bool extend_batch_axis(struct problem *p, int index, unsigned shared_slots,
                              const int64_t *job_strides, int count)
{
    struct problem extended = *p;
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        if (!problem_has_operand(p, slot) || (shared_slots >> slot & 1 && !job_strides[slot]))
            continue;
        struct axis *axis = &extended.view[slot].axis[index];
        int64_t step = job_strides[slot] / dtype_get_size(p->view[slot].dtype);
        if (shared_slots >> slot & 1 || axis->blocked ||
            (axis->size > 1 && axis->size * axis->stride != step))
            return false;
        *axis = make_axis(axis->size * count, axis->size > 1 ? axis->stride : step);
    }
    *p = extended;
    return true;
}

static bool batch_problem(struct problem *p, enum aux_op_kind aux_op, const int64_t *job_strides,
                          int count)
{
    const unsigned b = 1U << SLOT_B, bias = 1U << SLOT_BIAS;
    int rank = p->view[SLOT_OUT].rank;
    if (p->op == OP_COPY ||
        (p->op == OP_AUX &&
         (aux_op == AUX_OP_ELEMENTWISE || aux_op == AUX_OP_AXIS || aux_op == AUX_OP_ATTENTION))) {
        for (int slot = 0; rank < MAX_RANK && slot < SLOT_COUNT; slot++)
            if (problem_has_operand(p, slot))
                view_insert_unit_axis(&p->view[slot], 0);
        return extend_batch_axis(p, 0, 0, job_strides, count);
    }
    if (p->op == OP_AUX)
        return aux_op <= AUX_OP_ROW_REDUCTION &&
               extend_batch_axis(p, 0, b | bias, job_strides, count);
    if (job_strides[SLOT_BIAS] || problem_is_empty(p))
        return false;
    if (p->op == OP_MATMUL)
        return extend_batch_axis(p, rank - 2, b, job_strides, count) ||
               extend_batch_axis(p, 0, 0, job_strides, count);
    return extend_batch_axis(p, AXIS_N, b, job_strides, count);
}

static struct plan *plan_single_layer_batch(const struct plan *unbatched, int size)
{
    struct problem p = unbatched->problem;
    int64_t job_strides[SLOT_COUNT] = {};
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        if (problem_has_operand(&p, slot) && !is_shared(&p, slot))
            job_strides[slot] = view_count_bytes(&p.view[slot]);
    struct plan *plan = nullptr;
    if (batch_problem(&p, AUX_OP_ELEMENTWISE, job_strides, size))
        planner_get_plan(unbatched->device, &p, &unbatched->options, &plan, &(struct error){});
    return plan;
}

/* Returns a plan for `problem` that uses the layer's packed weights, or NULL. */
static struct plan *replan_layer(const struct compiled_layer *layer, const struct problem *problem)
{
    const struct plan *original = layer->plan;
    if (problem->op == OP_AUX)
        return create_aux_op_plan(original->device, problem, &layer->aux_op);
    struct plan_options options = original->options;
    for (int attempt = 0; attempt < 2; attempt++) {
        struct plan *plan = nullptr;
        planner_get_plan(original->device, problem, &options, &plan, &(struct error){});
        if (plan &&
            (!problem->constant_b || !plan->packed_bytes || plans_share_packing(plan, original)))
            return plan;
        plan_release(plan);
        memcpy(options.forced, original->name, PLAN_NAME_SIZE);
    }
    return nullptr;
}

/* Each buffer is followed by the other jobs' copies of it. A layer that cannot be batched runs once
 * for each job. */
static bool add_batched_layer(struct plan *steps, struct compiled_layer *layer, int size)
{
    int64_t job_strides[SLOT_COUNT];
    struct problem batched = layer->plan->problem, repeated = batched;
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        job_strides[slot] = layer->buffer_extents[slot].end - layer->buffer_extents[slot].begin;
        layer->bindings[slot].offset += (size - 1) * layer->buffer_extents[slot].begin;
        repeated.unaligned_slots |= (job_strides[slot] % VECTOR_ALIGNMENT != 0) << slot;
    }
    struct plan *plan = batch_problem(&batched, layer->aux_op.kind, job_strides, size)
                            ? replan_layer(layer, &batched)
                            : nullptr;
    int run_count = plan ? 1 : size;
    if (!plan && !(plan = replan_layer(layer, &repeated)))
        return false;
    layer->cost_ns = run_count * plan_get_cost_ns(plan);
    for (int run = 0; run < run_count; run++) {
        add_layer_stages(steps, plan, layer->bindings,
                         plan->packed_bytes ? layer->packed : nullptr);
        for (int slot = 0; slot < SLOT_COUNT; slot++)
            layer->bindings[slot].offset += job_strides[slot];
    }
    plan_release(plan);
    return true;
}

static struct plan *plan_graph_batch(const struct plan *unbatched, int size)
{
    static const struct solver solver = {.name = "batch"};
    const struct compiled_graph *graph = unbatched->state;
    struct problem graph_problem = {.op = OP_GRAPH};
    struct plan *plan = plan_create(unbatched->device, &solver, 0, &graph_problem);
    struct plan *steps = plan_create(unbatched->device, &solver, 0, &graph_problem);
    struct compiled_layer *layers = calloc((size_t)graph->layer_count + 1, sizeof *layers);
    struct view *views =
        plan ? plan_create_operand_views(plan, unbatched->input_count, unbatched->operand_count)
             : nullptr;
    bool ok = views && steps && layers;
    for (int i = 0; ok && i < unbatched->operand_count; i++)
        views[i] =
            (struct view){unbatched->operand_views[i].dtype,
                          1,
                          {make_axis(size * view_count_elements(&unbatched->operand_views[i]), 1)}};
    if (ok) {
        plan->options = unbatched->options;
        plan_reserve_workspace(steps, size * graph->temporary_bytes);
    }
    for (int i = 0; ok && i < graph->layer_count; i++) {
        layers[i] = graph->layers[i];
        ok = add_batched_layer(steps, &layers[i], size);
    }
    ok = ok && plan_add_layer_sequence(plan, steps, layers, graph->layer_count);
    free(layers);
    plan_release(steps);
    if (ok)
        return plan;
    plan_release(plan);
    return nullptr;
}

/* Charges the host memory of a batch plan to the graph's plan. */
static bool charge_batch_plan(struct plan *unbatched)
{
    if (unbatched->problem.op != OP_GRAPH)
        return true;
    struct compiled_graph *graph = unbatched->state;
    int64_t bytes = graph->layer_count * (int64_t)HOST_BYTES_PER_LAYER;
    if (!quota_charge(graph->account, bytes))
        return false;
    graph->charged_bytes += bytes;
    return true;
}

void plan_compile_batch(struct plan *plan, int size_index)
{
    int size = batch_sizes[size_index];
    struct plan *batched =
        (plan->problem.op == OP_GRAPH ? plan_graph_batch : plan_single_layer_batch)(plan, size);
    if (batched && plan_get_cost_ns(batched) < MAX_TIME_RATIO * size * plan_get_cost_ns(plan) &&
        charge_batch_plan(plan))
        plan->batch_plans[size_index] = batched;
    else
        plan_release(batched);
}

bool jobs_form_batch(struct job *const *members, int member_count, struct job *job)
{
    int size_index = batch_size_find_index(member_count);
    struct plan *plan = members[0]->plan->batch_plans[size_index];
    if (!plan)
        return false;
    job->plan = plan_retain(plan);
    job->batch = (struct job_batch){members, member_count, batch_sizes[size_index]};
    memcpy(job->operand, members[0]->operand, sizeof job->operand);
    job->graph_operands = members[0]->graph_operands;
    return true;
}
