/* Lowers elementwise functions, each to a layer with one instruction. passes/fuse_layers.c merges
 * those layers. */
#include <math.h>
#include <string.h>

#include "engine/graph/lowering/emit.h"

static const char *const activation_names[ACTIVATION_COUNT] = {
    "identity", "relu", "clamp", "leaky_relu", "sigmoid", "silu", "hard_swish", "gelu"};

static const enum aux_op_function functions[NODE_KIND_COUNT] = {
    [NODE_ADD] = AUX_OP_ADD,           [NODE_SUBTRACT] = AUX_OP_SUBTRACT,
    [NODE_MULTIPLY] = AUX_OP_MULTIPLY, [NODE_DIVIDE] = AUX_OP_DIVIDE,
    [NODE_MINIMUM] = AUX_OP_MINIMUM,   [NODE_MAXIMUM] = AUX_OP_MAXIMUM,
    [NODE_PRELU] = AUX_OP_PRELU,       [NODE_TANH] = AUX_OP_TANH,
    [NODE_ERF] = AUX_OP_ERF,           [NODE_SQRT] = AUX_OP_SQRT,
    [NODE_EXP] = AUX_OP_EXP,           [NODE_FLOOR] = AUX_OP_FLOOR,
    [NODE_CEIL] = AUX_OP_CEIL,         [NODE_EQUAL] = AUX_OP_EQUAL};

int bind_elementwise_input(struct layer *layer, const struct value *value)
{
    for (int slot = SLOT_A; slot < SLOT_OUT; slot++) {
        struct value *input = &layer->operand[slot];
        if (!input->array.dtype)
            *input = *value;
        if (input->buffer == value->buffer && input->offset == value->offset &&
            tensor_desc_equal(&input->array, &value->array))
            return slot;
    }
    return -1;
}

/* Returns whether all elements of `value` are one known element, and stores that in `bits`. */
static bool read_immediate(const struct lowering *lowering, const struct value *value,
                           uint64_t *bits)
{
    bool is_uniform = is_known(lowering, value) && tensor_desc_count_elements(&value->array);
    for (int i = 0; i < value->array.rank; i++)
        is_uniform &= value->array.shape[i] == 1 || !value->array.strides[i];
    const int64_t size = dtype_get_size(value->array.dtype);
    if (is_uniform)
        memcpy(bits, (const char *)lowering->buffers[value->buffer].host + value->offset * size,
               (size_t)size);
    return is_uniform;
}

/* Returns the index of the input whose axis order the output takes: the largest, and among equals
 * the first that is in the workspace. */
static int select_reference_input(const struct lowering *lowering, const struct value *inputs,
                                  int count)
{
    int reference = 0;
    for (int i = 1; i < count; i++) {
        const int64_t difference = tensor_desc_count_elements(&inputs[i].array) -
                                   tensor_desc_count_elements(&inputs[reference].array);
        const bool is_replaceable =
            lowering->buffers[inputs[reference].buffer].storage != STORAGE_WORKSPACE &&
            !is_known(lowering, &inputs[i]);
        if (difference > 0 || (!difference && is_replaceable))
            reference = i;
    }
    return reference;
}

/* Returns whether a mask is computed: a condition, or the arithmetic that converts one to addends.
 */
static bool may_compute_mask(const struct lowering *lowering, const struct instruction *instruction)
{
    const enum node_kind kind = lowering->node->kind;
    return instruction->result_dtype == DTYPE_BOOL || kind == NODE_CAST || kind == NODE_WHERE ||
           (kind >= NODE_ADD && kind <= NODE_DIVIDE);
}

/* Broadcasts `inputs` to `shape`, and returns the shape to compute. That has size 1 on the axes
 * along which a mask only repeats, so that an expanded padding mask takes memory linear in its
 * length. Exporters also combine it with `positions >= 0`, or with a constant of that. */
static struct tensor_desc broadcast_inputs(struct lowering *lowering,
                                           const struct instruction *instruction,
                                           struct value *inputs, struct tensor_desc shape)
{
    const int count = instruction->operand_count;
    const bool is_mask =
        may_compute_mask(lowering, instruction) && tensor_desc_count_elements(&shape);
    if (is_mask && instruction->function == AUX_OP_GREATER_EQUAL &&
        is_known_in_range(lowering, &inputs[1], 0, 0) &&
        is_known_in_range(lowering, &inputs[0], 0, INFINITY))
        inputs[0] = inputs[1];
    for (int i = 0; i < count; i++) {
        if (is_mask && inputs[i].array.dtype == DTYPE_BOOL &&
            is_known_in_range(lowering, &inputs[i], 1, 1))
            memset(inputs[i].array.strides, 0, sizeof inputs[i].array.strides);
        inputs[i] = broadcast_to(lowering, inputs[i], &shape);
    }
    for (int axis = 0; is_mask && axis < shape.rank; axis++) {
        bool is_repeated = true;
        for (int i = 0; i < count; i++)
            is_repeated &= !inputs[i].array.strides[axis];
        for (int i = 0; is_repeated && i < count; i++)
            shape.shape[axis] = inputs[i].array.shape[axis] = 1;
    }
    return shape;
}

/* Adds a layer that applies `instruction` to its `operand_count` `inputs`. `label` may be NULL. */
static struct value emit_instruction(struct lowering *lowering, struct instruction instruction,
                                     struct value *inputs, const char *label)
{
    const int count = instruction.operand_count,
              reference = select_reference_input(lowering, inputs, count);
    instruction.dtype = (uint8_t)inputs[count - 1].array.dtype;
    if (count > 1 && inputs[count - 2].array.dtype != instruction.dtype)
        FAIL_LOWERING(lowering, "the operands are %s and %s, but their types must be equal",
                      dtype_get_name(inputs[count - 2].array.dtype),
                      dtype_get_name(instruction.dtype));
    if (!instruction.result_dtype)
        instruction.result_dtype =
            IS_COMPARISON(instruction.function) ? DTYPE_BOOL : instruction.dtype;
    struct tensor_desc shape = {.dtype = instruction.result_dtype};
    for (int i = 0; i < count; i++)
        shape = broadcast_shapes(lowering, &shape, &inputs[i].array);
    const struct tensor_desc computed_shape =
        broadcast_inputs(lowering, &instruction, inputs, shape);

    struct layer layer = make_identity_layer(
        inputs[reference], add_temporary(lowering, make_dense_like(lowering, computed_shape,
                                                                   &inputs[reference].array)));
    bool has_immediate = false;
    for (int i = 0; i < count; i++) {
        const bool is_immediate = !has_immediate && i != reference &&
                                  inputs[i].array.dtype == instruction.dtype &&
                                  read_immediate(lowering, &inputs[i], &instruction.immediate);
        has_immediate |= is_immediate;
        instruction.operand[i] =
            (uint8_t)(is_immediate ? OPERAND_IMMEDIATE
                                   : bind_elementwise_input(&layer, &inputs[i]));
    }
    layer.aux_op.expression.instructions[layer.aux_op.expression.instruction_count++] = instruction;
    if (label)
        extend_label(&layer, label);
    const struct value result = add_layer(lowering, &layer);
    return tensor_desc_shapes_equal(&computed_shape, &shape)
               ? result
               : broadcast_to(lowering, result, &shape);
}

struct layer make_identity_layer(struct value from, struct value to)
{
    struct layer layer = make_aux_op_layer(AUX_OP_ELEMENTWISE, AUX_OP_IDENTITY);
    layer.operand[SLOT_A] = from;
    layer.operand[SLOT_OUT] = to;
    return layer;
}

struct value emit_unary(struct lowering *lowering, enum aux_op_function function, struct value x)
{
    if (function == AUX_OP_IS_NAN)
        return emit_binary(lowering, AUX_OP_NOT_EQUAL, x, x);
    return emit_instruction(lowering,
                            (struct instruction){.function = (uint8_t)function, .operand_count = 1},
                            &x, nullptr);
}

struct value emit_binary(struct lowering *lowering, enum aux_op_function function, struct value a,
                         struct value b)
{
    return emit_instruction(lowering,
                            (struct instruction){.function = (uint8_t)function, .operand_count = 2},
                            (struct value[]){a, b}, nullptr);
}

struct value emit_with_scalar(struct lowering *lowering, enum aux_op_function function,
                              struct value x, double number)
{
    return emit_binary(lowering, function, x, emit_scalar(lowering, x.array.dtype, number));
}

/* Converts `bound` to the integer type of `x`, with saturation. */
static struct value emit_bound(struct lowering *lowering, enum aux_op_function function,
                               struct value x, double bound)
{
    return emit_binary(lowering, function, x,
                       emit_cast(lowering, emit_scalar(lowering, DTYPE_F64, bound), x.array.dtype));
}

struct value emit_activation(struct lowering *lowering, struct activation activation,
                             struct value x)
{
    const enum activation_kind kind = activation.kind;
    if (!kind)
        return x;
    if (!dtype_is_integer(x.array.dtype))
        return emit_instruction(
            lowering,
            (struct instruction){.function = AUX_OP_ACTIVATION,
                                 .activation = (uint8_t)kind,
                                 .operand_count = 1,
                                 .parameter = {activation.alpha, activation.beta}},
            &x, activation_names[kind]);
    if (kind == ACTIVATION_RELU)
        return emit_bound(lowering, AUX_OP_MAXIMUM, x, 0);
    if (kind != ACTIVATION_CLAMP)
        FAIL_LOWERING(lowering, "x is %s, but %s needs a floating-point type",
                      dtype_get_name(x.array.dtype), activation_names[kind]);
    return emit_bound(lowering, AUX_OP_MINIMUM,
                      emit_bound(lowering, AUX_OP_MAXIMUM, x, ceilf(activation.alpha)),
                      floorf(activation.beta));
}

struct value emit_where(struct lowering *lowering, struct value condition, struct value a,
                        struct value b)
{
    return emit_instruction(
        lowering, (struct instruction){.function = AUX_OP_WHERE, .operand_count = 3},
        (struct value[]){emit_cast(lowering, condition, DTYPE_BOOL), a, b}, nullptr);
}

struct value emit_cast(struct lowering *lowering, struct value x, enum dtype dtype)
{
    if (x.array.dtype == dtype)
        return x;
    return emit_instruction(lowering,
                            (struct instruction){.function = AUX_OP_CAST,
                                                 .result_dtype = (uint8_t)dtype,
                                                 .operand_count = 1},
                            &x, "cast");
}

struct value convert_to_float32(struct lowering *lowering, struct value x)
{
    if (x.array.dtype == DTYPE_F64)
        FAIL_UNSUPPORTED(lowering, "x is float64, which only elementwise operators take");
    return emit_cast(lowering, x, DTYPE_F32);
}

struct value widen_half(struct lowering *lowering, struct value x)
{
    return dtype_is_half(x.array.dtype) ? emit_cast(lowering, x, DTYPE_F32) : x;
}

struct value emit_iota(struct lowering *lowering, int64_t count)
{
    void *data;
    struct value iota = emit_constant(lowering, DTYPE_I64, SHAPE(count), &data);
    for (int64_t i = 0; i < count; i++)
        ((int64_t *)data)[i] = i;
    return iota;
}

struct value move_to_node_output(struct lowering *lowering, struct value result)
{
    const int last = lowering->layer_count - 1;
    if (last < 0 || lowering->layers[last].node != lowering->node_index ||
        result.buffer != lowering->buffer_count - 1 ||
        lowering->buffers[result.buffer].last_writer != last ||
        !tensor_desc_shapes_equal(&lowering->layers[last].operand[SLOT_OUT].array, &result.array))
        return result;
    struct layer layer = lowering->layers[--lowering->layer_count];
    lowering->buffer_count--;
    layer.operand[SLOT_OUT] = add_node_output(lowering, result.array);
    return add_layer(lowering, &layer);
}

static struct value emit_hard_sigmoid(struct lowering *lowering, struct value x)
{
    const struct node_settings *settings = &lowering->node->settings;
    struct value y =
        emit_with_scalar(lowering, AUX_OP_MULTIPLY, widen_half(lowering, x), settings->alpha);
    y = emit_with_scalar(lowering, AUX_OP_ADD, y, settings->beta);
    y = emit_instruction(lowering,
                         (struct instruction){.function = AUX_OP_ACTIVATION,
                                              .activation = ACTIVATION_CLAMP,
                                              .operand_count = 1,
                                              .parameter = {0, 1}},
                         &y, nullptr);
    return emit_cast(lowering, y, x.array.dtype);
}

struct value lower_elementwise(struct lowering *lowering)
{
    const enum node_kind kind = lowering->node->kind;
    struct value result;
    if (kind == NODE_HARD_SIGMOID) {
        result = emit_hard_sigmoid(lowering, get_float_input(lowering, 0));
    } else if (!has_input(lowering, 1)) {
        result = emit_unary(lowering, functions[kind],
                            kind == NODE_FLOOR || kind == NODE_CEIL ? get_input(lowering, 0)
                                                                    : get_float_input(lowering, 0));
    } else {
        const enum dtype dtype = get_common_type(lowering, 0, 2);
        const struct value a = get_input_as(lowering, 0, dtype);
        result = emit_binary(lowering, functions[kind], a, get_input_as(lowering, 1, dtype));
    }
    return move_to_node_output(lowering, result);
}

struct value lower_activation(struct lowering *lowering)
{
    const struct value x = lowering->graph->uses[lowering->node->inputs[0]].is_numbers
                               ? get_float_input(lowering, 0)
                               : get_input(lowering, 0);
    return move_to_node_output(lowering,
                               emit_activation(lowering, lowering->node->settings.activation, x));
}

struct value lower_cast(struct lowering *lowering)
{
    return move_to_node_output(lowering, cast_input(lowering, 0, lowering->node->settings.dtype));
}

struct value lower_where(struct lowering *lowering)
{
    const enum dtype dtype = get_common_type(lowering, 1, 3);
    const struct value condition = get_input_as(lowering, 0, DTYPE_BOOL),
                       a = get_input_as(lowering, 1, dtype);
    return move_to_node_output(
        lowering, emit_where(lowering, condition, a, get_input_as(lowering, 2, dtype)));
}
