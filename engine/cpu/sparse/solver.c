/* Plans a sparse convolution, and runs its child plan for inputs that are too dense. */
#include "engine/cpu/sparse/solver.h"

#include <math.h>
#include <stdio.h>

#include "engine/cpu/gemm/gemm.h"
#include "engine/plan_search.h"

constexpr int MAX_MASKS_PER_TASK = 8192;
/* Costs in vector operations, in addition to one for each vector of the panel. */
constexpr double OPERATIONS_PER_VALUE = LANES == 4 ? 6.0 : 0.7;
constexpr double OPERATIONS_PER_MASK = 30.0;
constexpr double NS_PER_MASK = 96.0 / LANES;
/* The child must be slower at this fraction of nonzero values, or computing the masks rarely pays
 * off. */
constexpr double MIN_BREAK_EVEN_DENSITY = 0.28;
constexpr double MEMORY_BYTES_PER_NS = 17.0; /* for one core */

static const char *check_support(const struct device *, const struct problem *p)
{
    const char *reason = gemm_check_convolution(p);
    if (reason)
        return reason;
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        if (problem_has_operand(p, slot) && p->view[slot].dtype != DTYPE_F32)
            return "an operand is not float32";
    const struct axis *filter = problem_get_w(p)->axis;
    if (!p->constant_b || filter[FILTER_G].size > 1)
        return "the filter is not resident, or has groups";
    if (filter[FILTER_O].size <= (SPARSE_MIN_VECTORS - 1) * LANES)
        return "there are too few output channels";
    int64_t channel_count = filter[FILTER_I].size;
    return problem_get_reduction_size(p) / channel_count * ceil_div(channel_count, SPARSE_DEPTH) >
                   SPARSE_MAX_BLOCKS
               ? "the reduction is too long"
               : nullptr;
}

static void run_child_stage(const struct bound_stage *stage, int64_t stage_index, int64_t task,
                            void *scratch)
{
    const struct sparse *state = stage->plan->state;
    struct bound_stage child_stage;
    plan_bind_stage(state->child, stage_index, stage->buffer, &child_stage);
    child_stage.run(&child_stage, task, scratch);
}

static void prepare_child(const struct bound_stage *stage, int64_t task, void *scratch)
{
    run_child_stage(stage, stage->stage, task, scratch);
}

static void run_child(const struct bound_stage *stage, int64_t task, void *scratch)
{
    enum { PRECEDING_STAGE_COUNT = 2 };
    const struct sparse *state = stage->plan->state;
    if (sparse_needs_child(stage))
        run_child_stage(
            stage, state->child->stage_count[PHASE_PREPARE] + stage->stage - PRECEDING_STAGE_COUNT,
            task, scratch);
}

static void add_child_stages(struct plan *plan, enum phase phase, task_function *run)
{
    const struct plan *child = ((struct sparse *)plan->state)->child;
    int64_t first = phase == PHASE_RUN ? child->stage_count[PHASE_PREPARE] : 0;
    for (int64_t i = first; i < first + child->stage_count[phase]; i++)
        plan_add_stage(plan, phase, run, plan_get_task_count(child, i));
    plan->cost_ns[phase] += child->cost_ns[phase];
    plan->max_task_ns = fmax(plan->max_task_ns, child->max_task_ns);
    plan->fallback_ns += phase == PHASE_RUN ? child->fallback_ns : 0;
}

static void describe_convolution(const struct device *device, const struct problem *p,
                                 struct sparse *state)
{
    const struct axis *filter = problem_get_w(p)->axis;
    int64_t channel_count = filter[FILTER_I].size,
            vector_count = ceil_div(filter[FILTER_O].size, LANES);
    state->image_count = problem_get_x(p)->axis[AXIS_N].size;
    state->pixel_count = view_count_elements(problem_get_x(p)) / channel_count / state->image_count;
    state->block_count = ceil_div(channel_count, SPARSE_DEPTH);
    state->row_count = view_count_elements(problem_get_y(p)) / filter[FILTER_O].size;
    state->tap_count = problem_get_reduction_size(p) / channel_count;
    /* Two FMA units need at least eight accumulators to stay busy. */
    state->panel_count = max64(vector_count / 8, ceil_div(vector_count, SPARSE_MAX_VECTORS));
    state->vector_count = ceil_div(vector_count, state->panel_count);
    state->panel_count = ceil_div(vector_count, state->vector_count);
    int64_t max_row_count =
        min64(MAX_MASKS_PER_TASK / (state->tap_count * state->block_count), SPARSE_MAX_ROWS);
    int64_t part_multiple = device->worker_count / gcd64(device->worker_count, state->panel_count);
    state->row_parts =
        min64(round_up(ceil_div(state->row_count, max_row_count), part_multiple), state->row_count);
}

/* Returns the fraction of nonzero values in x at which this solver takes as long as the child. */
static double estimate_break_even_density(const struct plan *plan, const struct sparse *state)
{
    const struct device *device = plan->device;
    int64_t round_count = ceil_div(state->row_parts * state->panel_count, device->worker_count);
    double row_count = (double)ceil_div(state->row_count, state->row_parts),
           vector_count = (double)state->vector_count;
    double mask_count = (double)(round_count * state->tap_count * state->block_count) * row_count;
    /* In a whole network, weights come from memory. */
    double child_ns =
        fmax(state->child->cost_ns[PHASE_RUN],
             (double)state->child->packed_bytes / MEMORY_BYTES_PER_NS / device->worker_count);
    double operations_per_mask =
        child_ns * cpu_get_properties(device)->multiply_adds_per_ns / LANES / mask_count;
    /* Each block must be loaded into L1. */
    double fixed_operations = OPERATIONS_PER_MASK + 4 * SPARSE_DEPTH * vector_count / row_count;
    double depth =
        (double)problem_get_w(&plan->problem)->axis[FILTER_I].size / (double)state->block_count;
    return (operations_per_mask - fixed_operations) /
           (fmax(vector_count, 8) + OPERATIONS_PER_VALUE) / depth;
}

static void add_selection_stages(struct plan *plan, struct sparse *state)
{
    int64_t mask_count = state->image_count * state->pixel_count * state->block_count;
    int64_t bytes = state->panel_count * state->tap_count * state->block_count *
                    sparse_get_block_length(state) * (int64_t)sizeof(float);
    state->filter_offset = plan_reserve_packed(plan, bytes);
    state->nonfinite_flags_offset = plan_reserve_packed(plan, state->panel_count);
    cpu_add_stage(plan, PHASE_PREPARE, sparse_pack_filter, state->panel_count, (double)bytes / 4);

    double work_ns = NS_PER_MASK * (double)mask_count;
    int64_t mask_task_count =
        cpu_count_tasks(plan->device, work_ns, state->image_count * state->pixel_count);
    state->image_parts =
        min64(mask_task_count / gcd64(mask_task_count, state->image_count),
              min64(state->pixel_count, ceil_div(4 * mask_task_count, state->image_count)));
    int64_t part_count = state->image_count * state->image_parts;
    state->masks_offset = plan_reserve_workspace(plan, mask_count * (int64_t)sizeof(uint64_t));
    state->totals_offset = plan_reserve_workspace(plan, part_count * (int64_t)sizeof(int64_t));
    cpu_add_stage(plan, PHASE_RUN, sparse_compute_masks, min64(mask_task_count, part_count),
                  work_ns);

    state->selection_task_count =
        cpu_count_tasks(plan->device, (double)part_count, state->image_count);
    state->dense_images_offset = plan_reserve_workspace(plan, state->image_count);
    state->dense_tasks_offset = plan_reserve_workspace(plan, state->selection_task_count);
    cpu_add_stage(plan, PHASE_RUN, sparse_select_images, state->selection_task_count,
                  (double)part_count);
}

static bool build(struct search *search, struct plan *plan)
{
    struct sparse *state = plan->state;
    const struct plan *child = state->child = search_find_cheapest_plan(search, &plan->problem);
    if (!child)
        return false;
    describe_convolution(plan->device, &plan->problem, state);
    double density = estimate_break_even_density(plan, state);
    if (density < MIN_BREAK_EVEN_DENSITY)
        return false;
    state->max_nonzero_count =
        density * (double)(view_count_elements(problem_get_x(&plan->problem)) / state->image_count);

    /* The child's memory comes first, so that it can take the plan's buffers as they are. */
    plan_reserve_workspace(plan, child->workspace_bytes);
    plan_reserve_packed(plan, child->packed_bytes);
    for (size_t i = 0; i < child->packing_key_size; i++)
        plan_extend_packing_key(plan, child->packing_key[i]);
    add_child_stages(plan, PHASE_PREPARE, prepare_child);
    add_selection_stages(plan, state);
    add_child_stages(plan, PHASE_RUN, run_child);
    /* The stage costs at most the child's time, which is already counted. One task may still find
     * no zeros. */
    cpu_add_stage(plan, PHASE_RUN, sparse_multiply, state->row_parts * state->panel_count, 0);
    plan->max_task_ns =
        fmax(plan->max_task_ns,
             (double)(ceil_div(state->row_count, state->row_parts) * state->tap_count *
                      state->block_count * sparse_get_block_length(state)) /
                 cpu_get_properties(plan->device)->multiply_adds_per_ns);
    return snprintf(plan->name, PLAN_NAME_SIZE, "%s(%s)", plan->solver->name, child->name) <
           PLAN_NAME_SIZE;
}

static void destroy(struct plan *plan)
{
    plan_release(((struct sparse *)plan->state)->child);
}

const struct solver ISA_NAME(solver_sparse) = {.name = "sparse",
                                               .check_support = check_support,
                                               .build = build,
                                               .destroy = destroy,
                                               .state_size = sizeof(struct sparse),
                                               .has_only_device_children = true};
