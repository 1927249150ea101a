/* Merges the expressions of two elementwise layers. */
#include "engine/graph/lowering/emit.h"
#include "engine/graph/passes/fuse_layers.h"

/* Appends the instructions of `source`, whose input in slot i is `inputs[i]`, to `expression`.
 * Returns the operand that has its value, or -1 if it does not fit. */
static int append_expression(struct expression *expression, const struct expression *source,
                             const int *inputs)
{
    const int first = expression->instruction_count;
    if (first + source->instruction_count > MAX_INSTRUCTIONS)
        return -1;
    for (int i = 0; i < source->instruction_count; i++) {
        struct instruction *instruction = &expression->instructions[first + i];
        *instruction = source->instructions[i];
        for (int j = 0; j < instruction->operand_count; j++) {
            const int operand = instruction->operand[j];
            if (operand != OPERAND_IMMEDIATE)
                instruction->operand[j] =
                    (uint8_t)(operand < FIRST_RESULT ? inputs[operand] : operand + first);
        }
    }
    expression->instruction_count += source->instruction_count;
    return source->instruction_count ? FIRST_RESULT + expression->instruction_count - 1
                                     : inputs[SLOT_A];
}

/* Returns whether a small change of an operand can change the result of `instruction` by much. */
static bool is_discontinuous(const struct instruction *instruction)
{
    const int function = instruction->function;
    return dtype_is_integer(instruction->result_dtype) || function == AUX_OP_FLOOR ||
           function == AUX_OP_CEIL || function == AUX_OP_ROUND || function == AUX_OP_SIGN ||
           function == AUX_OP_REMAINDER || function == AUX_OP_MODULO;
}

/* A fused intermediate of a half type keeps the precision of float32. That must not be observable
 * in a comparison or the like. Returns whether the value of `producer` needs rounding for that. */
static bool needs_rounding(const struct layer *producer, const struct expression *consumer)
{
    const struct expression *expression = &producer->aux_op.expression;
    if (!dtype_is_half(producer->operand[SLOT_OUT].array.dtype) || !expression->instruction_count ||
        expression->instructions[expression->instruction_count - 1].function == AUX_OP_CAST)
        return false;
    for (int i = 0; i < consumer->instruction_count; i++)
        if (is_discontinuous(&consumer->instructions[i]))
            return true;
    return false;
}

bool merge_expressions(const struct layer *producer, const struct layer *consumer, int slot,
                       struct layer *merged)
{
    *merged = make_identity_layer((struct value){}, consumer->operand[SLOT_OUT]);
    merged->node = consumer->node;
    struct expression *expression = &merged->aux_op.expression;
    int inputs[SLOT_OUT] = {};
    for (int i = SLOT_A; i < SLOT_OUT && producer->operand[i].array.dtype; i++) {
        struct value input;
        if (!translate_view(&producer->operand[SLOT_OUT], &producer->operand[i],
                            &consumer->operand[slot], &input))
            return false;
        inputs[i] = bind_elementwise_input(merged, &input);
    }
    int result = append_expression(expression, &producer->aux_op.expression, inputs);
    if (needs_rounding(producer, &consumer->aux_op.expression)) {
        const uint8_t dtype = (uint8_t)producer->operand[SLOT_OUT].array.dtype;
        const struct expression rounding = {
            1,
            {{.function = AUX_OP_CAST, .dtype = dtype, .result_dtype = dtype, .operand_count = 1}}};
        inputs[SLOT_A] = result;
        result = append_expression(expression, &rounding, inputs);
    }
    for (int i = SLOT_A; i < SLOT_OUT && consumer->operand[i].array.dtype; i++) {
        inputs[i] = i == slot ? result : bind_elementwise_input(merged, &consumer->operand[i]);
        if (inputs[i] < 0)
            return false;
    }
    return append_expression(expression, &consumer->aux_op.expression, inputs) >= 0;
}
