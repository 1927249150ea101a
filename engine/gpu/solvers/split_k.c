#include "engine/gpu/solvers/split_k.h"

#include "engine/gpu/device_internal.h"
#include "engine/gpu/solvers/loop_nest.h"

/* One thread adds all the partial sums of an output, which limits their number. */
constexpr int MAX_SPLIT_COUNT = 64;
constexpr int CYCLES_PER_SPLIT = 100;

struct split_k split_k_select(const struct device *device, int64_t block_count, int64_t term_count,
                              int64_t min_terms_per_split)
{
    int64_t split_count = min64(min64(gpu_get_saturating_block_count(device) / block_count,
                                      term_count / min_terms_per_split),
                                MAX_SPLIT_COUNT);
    int64_t terms_per_split = round_up(ceil_div(term_count, max64(split_count, 1)), TILE_TERMS);
    return (struct split_k){.split_count = ceil_div(term_count, terms_per_split),
                            .terms_per_split = terms_per_split};
}

static void run_reduction(const struct bound_stage *stage, int64_t, void *worker)
{
    const struct launch *reduction = &((struct split_k_launches *)stage->plan->state)->reduction;
    launch_enqueue(worker, reduction, stage->buffer, 0, reduction->block_count);
}

void split_k_add_stages(struct plan *plan, double cycles_per_thread, struct split_k *split_k,
                        struct loop *const *outputs, int loop_count)
{
    launch_add_stage(plan, cycles_per_thread);
    if (split_k->split_count == 1)
        return;

    struct split_k_launches *state = plan->state;
    struct loop_nest *nest = &state->reduction.arguments.copy.outputs;
    *nest = EMPTY_LOOP_NEST;
    for (int i = 0; i < loop_count; i++) {
        struct loop loop = *outputs[i];
        loop.stride[SLOT_A] = outputs[i]->stride[SLOT_OUT] = nest->iteration_count;
        loop_nest_append(nest, loop);
    }
    split_k->stride = nest->iteration_count;
    state->reduction.arguments.copy.split_k = *split_k;

    enum dtype accumulator_dtype =
        dtype_is_integer(plan->problem.view[SLOT_OUT].dtype) ? DTYPE_I32 : DTYPE_F32;
    int64_t bytes = split_k->split_count * split_k->stride * dtype_get_size(accumulator_dtype);
    struct binding workspace = {BUFFER_WORKSPACE, plan_reserve_workspace(plan, bytes), 0};
    struct operands *partial_sums = &state->partial_sums.arguments.operands;
    partial_sums->dtype[SLOT_BIAS] = partial_sums->dtype[SLOT_RESIDUAL] = DTYPE_NONE;
    partial_sums->dtype[SLOT_OUT] = accumulator_dtype;
    partial_sums->activation.kind = ACTIVATION_NONE;
    state->partial_sums.bindings[SLOT_OUT] = workspace;

    launch_prepare(&state->reduction, &plan->problem, KERNEL_copy,
                   ceil_div(nest->iteration_count, BLOCK_THREADS));
    state->reduction.arguments.operands.dtype[SLOT_A] = accumulator_dtype;
    state->reduction.bindings[SLOT_A] = workspace;
    plan_add_stage(plan, PHASE_RUN, run_reduction, 1);
    const struct gpu_properties *properties = &get_gpu(plan->device)->properties;
    plan->cost_ns[PHASE_RUN] += properties->launch_ns + (double)split_k->split_count *
                                                            CYCLES_PER_SPLIT * properties->cycle_ns;
}
