/* The `copy` and `transpose` solvers: copies between any layouts and types, with the epilogue.
 * `transpose` applies where source and destination are contiguous along different axes. */
#include <stdlib.h>

#include "engine/gpu/solvers/launch.h"
#include "engine/gpu/solvers/loop_nest.h"
#include "engine/gpu/solvers/solver_table.h"

constexpr int CYCLES_PER_ELEMENT = 30;
constexpr int CYCLES_PER_LOOP = 25;
/* The cost of a load for which each thread of a wave reads a different cache line. */
constexpr int CYCLES_PER_SCATTERED_LOAD = 160;

static const char *check_support(const struct device *, const struct problem *p)
{
    struct loop_nest nest;
    if (p->op != OP_COPY)
        return "the job is not a copy";
    return loop_nest_from_views(&nest, p->view) ? nullptr : "an axis ends within a block";
}

static int find_innermost_input_loop(const struct loop_nest *nest)
{
    int innermost = 0;
    for (int i = 1; i < nest->rank; i++) {
        int64_t stride = llabs(nest->loop[i].stride[SLOT_A]);
        if (stride && stride < llabs(nest->loop[innermost].stride[SLOT_A]))
            innermost = i;
    }
    return innermost;
}

/* Returns the epilogue of the float32 copy `p`, applied to A. */
static struct expression make_epilogue_expression(const struct problem *p)
{
    struct expression expression = {};
    uint8_t value = SLOT_A;
    for (int slot = SLOT_BIAS; slot <= SLOT_RESIDUAL; slot++) {
        if (!problem_has_operand(p, slot))
            continue;
        expression.instructions[expression.instruction_count] =
            (struct instruction){AUX_OP_ADD, DTYPE_F32, DTYPE_F32, .operand_count = 2,
                                 .operand = {value, (uint8_t)slot}};
        value = (uint8_t)(FIRST_RESULT + expression.instruction_count++);
    }
    if (p->activation.kind)
        expression.instructions[expression.instruction_count++] =
            (struct instruction){AUX_OP_ACTIVATION,
                                 DTYPE_F32,
                                 DTYPE_F32,
                                 .activation = (uint8_t)p->activation.kind,
                                 .operand_count = 1,
                                 .operand = {value},
                                 .parameter = {p->activation.alpha, p->activation.beta}};
    return expression;
}

static bool build_copy(struct search *, struct plan *plan)
{
    struct launch *launch = plan->state;
    struct loop_nest *nest = &launch->arguments.copy.outputs;
    loop_nest_from_views(nest, plan->problem.view);
    struct loop_nest vector_nest = *nest;
    if (loop_nest_vectorize(&vector_nest, &plan->problem)) {
        const struct expression epilogue = make_epilogue_expression(&plan->problem);
        gpu_build_elementwise(plan, &epilogue);
        return true;
    }
    launch_prepare(launch, &plan->problem, KERNEL_copy,
                   ceil_div(nest->iteration_count, BLOCK_THREADS));
    launch_add_stage(plan, CYCLES_PER_ELEMENT + CYCLES_PER_LOOP * nest->rank +
                               (find_innermost_input_loop(nest) ? CYCLES_PER_SCATTERED_LOAD : 0));
    return true;
}

static bool build_transpose(struct search *, struct plan *plan)
{
    struct launch *launch = plan->state;
    struct loop_nest *nest = &launch->arguments.copy.outputs;
    loop_nest_from_views(nest, plan->problem.view);
    int innermost = find_innermost_input_loop(nest);
    if (!innermost)
        return false;
    struct loop write_loop = nest->loop[0], read_loop = nest->loop[innermost];
    nest->loop[innermost] = nest->loop[1];
    nest->loop[1] = read_loop;
    launch_prepare(launch, &plan->problem, KERNEL_transpose,
                   nest->iteration_count / write_loop.size / read_loop.size *
                       ceil_div(write_loop.size, TRANSPOSE_TILE) *
                       ceil_div(read_loop.size, TRANSPOSE_TILE));
    const int elements_per_thread = TRANSPOSE_TILE * TRANSPOSE_TILE / BLOCK_THREADS;
    launch_add_stage(plan,
                     elements_per_thread * 2 * CYCLES_PER_ELEMENT + CYCLES_PER_LOOP * nest->rank);
    return true;
}

const struct solver gpu_solver_copy = {.name = "copy",
                                       .check_support = check_support,
                                       .build = build_copy,
                                       .state_size = sizeof(struct launch)};

const struct solver gpu_solver_transpose = {.name = "transpose",
                                            .check_support = check_support,
                                            .build = build_transpose,
                                            .state_size = sizeof(struct launch)};
