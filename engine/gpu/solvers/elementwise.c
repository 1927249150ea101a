/* Plans the kernel that evaluates an expression. */
#include "engine/gpu/solvers/launch.h"
#include "engine/gpu/solvers/loop_nest.h"
#include "engine/gpu/solvers/solver_table.h"

constexpr int CYCLES_PER_INSTRUCTION = 10;
constexpr int CYCLES_PER_LOOP = 40;

void gpu_build_elementwise(struct plan *plan, const struct expression *expression)
{
    struct launch *launch = plan->state;
    struct map_arguments *arguments = &launch->arguments.map;
    struct loop_nest *nest = &arguments->outputs;
    loop_nest_from_views(nest, plan->problem.view);

    /* The vector kernel accesses every type of up to 4 bytes as it does float32. */
    struct problem as_floats = plan->problem;
    bool is_wide = false;
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        arguments->element_size[slot] = (uint8_t)dtype_get_size(as_floats.view[slot].dtype);
        is_wide |= arguments->element_size[slot] == 8;
        if (problem_has_operand(&as_floats, slot))
            as_floats.view[slot].dtype = DTYPE_F32;
    }
    for (int i = 0; i < expression->instruction_count; i++)
        is_wide |= dtype_get_size(expression->instructions[i].result_dtype) == 8;
    const bool is_vectorized = !is_wide && loop_nest_vectorize(nest, &as_floats);

    launch_prepare(launch, &plan->problem, is_vectorized ? KERNEL_map_vector : KERNEL_map_scalar,
                   ceil_div(nest->iteration_count, BLOCK_THREADS));
    arguments->expression = *expression;
    arguments->saved_results = expression_find_saved_results(expression);
    launch_add_stage(plan, CYCLES_PER_LOOP * nest->rank +
                               CYCLES_PER_INSTRUCTION *
                                   (double)max64(expression->instruction_count, 1) *
                                   (is_vectorized ? VECTOR_WIDTH : 1));
}
