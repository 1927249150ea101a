/* Selects the solver "sparse" for convolutions that follow a ReLU. A solver cannot know that its
 * input will have many zeros, but the graph can. */
#include <stdio.h>
#include <stdlib.h>

#include "engine/cpu/graph/passes.h"
#include "engine/planner.h"

/* Scanning for zeros is wasted on dense inputs, so it may add only this fraction to the cost. */
constexpr double MAX_OVERHEAD_FRACTION = 0.125;

static bool is_rectifier(enum activation_kind kind, float alpha)
{
    return kind == ACTIVATION_RELU || (kind == ACTIVATION_CLAMP && alpha == 0);
}

static bool produces_zeros(const struct layer *layer, const bool *has_zeros)
{
    if (!layer_is_elementwise(layer))
        return is_rectifier(layer->activation.kind, layer->activation.alpha);
    const struct expression *expression = &layer->aux_op.expression;
    bool operand_has_zeros[OPERAND_IMMEDIATE + 1] = {}, result = false;
    for (int slot = SLOT_A; slot < SLOT_OUT && layer->operand[slot].array.dtype; slot++)
        operand_has_zeros[slot] = has_zeros[layer->operand[slot].buffer];
    for (int i = 0; i < expression->instruction_count; i++) {
        const struct instruction *instruction = &expression->instructions[i];
        result = operand_has_zeros[FIRST_RESULT + i] =
            instruction->function == AUX_OP_MULTIPLY
                ? operand_has_zeros[instruction->operand[0]] ||
                      operand_has_zeros[instruction->operand[1]]
                : is_rectifier(instruction->activation, instruction->parameter[0]);
    }
    return result;
}

/* Wraps `*plan` in the solver "sparse" if that applies and is cheap enough. Returns false if memory
 * ran out. */
static bool try_sparse_plan(struct graph_compiler *assembly, struct plan **plan)
{
    struct plan_options options = assembly->plan->options;
    if (snprintf(options.forced, PLAN_NAME_SIZE, "sparse(%s)", (*plan)->name) >= PLAN_NAME_SIZE)
        return true;
    struct plan *sparse;
    struct error error;
    enum convd_error kind =
        planner_get_plan((*plan)->device, &(*plan)->problem, &options, &sparse, &error);
    if (sparse &&
        plan_get_cost_ns(sparse) <= (1 + MAX_OVERHEAD_FRACTION) * plan_get_cost_ns(*plan)) {
        plan_release(*plan);
        *plan = plan_retain(sparse);
    }
    plan_release(sparse);
    return kind != CONVD_OUT_OF_MEMORY;
}

bool select_sparse_plans(struct graph_compiler *assembly)
{
    const struct lowering *lowering = &assembly->lowering;
    bool *has_zeros = calloc((size_t)lowering->buffer_count, sizeof *has_zeros),
         ok = has_zeros != nullptr;
    for (int i = 0; ok && i < lowering->layer_count; i++) {
        const struct layer *layer = &lowering->layers[i];
        if (layer->operation == OPERATION_CONV && has_zeros[layer->operand[SLOT_A].buffer])
            ok = try_sparse_plan(assembly, &assembly->layers[i].plan);
        has_zeros[layer->operand[SLOT_OUT].buffer] = produces_zeros(layer, has_zeros);
    }
    free(has_zeros);
    return ok || fail_out_of_memory(lowering->error);
}
