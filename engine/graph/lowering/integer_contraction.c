/* Lowers convolutions and matmuls of 8-bit operands with zero points to the int8 kernels, which
 * take neither uint8 nor zero points. With all values shifted to int8, and p and q the zero points,
 *
 *     sum (a - p)(b - q) = sum a b - p sum (b - q) - q sum a
 *
 * The second term is a bias. The third is absent for symmetric weights. */
#include "engine/graph/lowering/emit.h"

/* A sum of this many products of differences, each up to 255 * 255, fits in int32. */
static constexpr int64_t MAX_EXACT_TERMS = INT32_MAX / (255 * 255);

struct quantized {
    struct value values, zero_point, scale; /* the last two may be absent */
};

static bool is_8_bit(enum dtype dtype)
{
    return dtype == DTYPE_I8 || dtype == DTYPE_U8;
}

/* Returns the number of products in each output, for the second operand `b`. */
static int64_t count_terms(const struct tensor_desc *b, bool is_matmul)
{
    return !b->rank    ? 1
           : is_matmul ? b->shape[b->rank > 1 ? b->rank - 2 : 0]
                       : tensor_desc_count_elements(b) / max64(b->shape[0], 1);
}

/* Shifts `operand` to int8 values. Its zero point becomes int32, or absent if it is known to be 0.
 */
static void shift_to_int8(struct lowering *lowering, struct quantized *operand)
{
    struct value *zero_point = &operand->zero_point;
    const enum dtype dtype = operand->values.array.dtype;
    if (!is_8_bit(dtype) || (zero_point->array.dtype && zero_point->array.dtype != dtype))
        FAIL_LOWERING(lowering,
                      "an operand is %s and its zero point %s, but both must be int8 or uint8",
                      dtype_get_name(dtype), dtype_get_name(zero_point->array.dtype));
    const int shift = dtype == DTYPE_U8 ? 128 : 0;
    if (shift)
        operand->values =
            emit_cast(lowering,
                      emit_with_scalar(lowering, AUX_OP_SUBTRACT,
                                       emit_cast(lowering, operand->values, DTYPE_F32), shift),
                      DTYPE_I8);
    if (!zero_point->array.dtype)
        *zero_point = emit_scalar(lowering, dtype, 0);
    *zero_point = is_known_to_equal(lowering, zero_point, shift)
                      ? (struct value){}
                      : emit_with_scalar(lowering, AUX_OP_SUBTRACT,
                                         emit_cast(lowering, *zero_point, DTYPE_I32), shift);
}

/* Returns `parameter`, which has one element or one for each output channel, in a form that
 * broadcasts over the result of a convolution with `spatial_rank` axes. */
static struct value reshape_per_channel(struct lowering *lowering, struct value parameter,
                                        int spatial_rank)
{
    int64_t count = tensor_desc_count_elements(&parameter.array);
    return emit_reshape(
        lowering, parameter,
        (struct tensor_desc){.rank = count == 1 ? 0 : 1 + spatial_rank, .shape = {count, 1, 1, 1}});
}

/* Pads the input of the convolution `layer` with `zero_point`, in place of the zeros that the
 * kernels would add. */
static void pad_with_zero_point(struct lowering *lowering, struct layer *layer,
                                struct value zero_point)
{
    struct problem p;
    if (!build_layer_problem(lowering, layer, &p, nullptr))
        abort_lowering(lowering);
    const int rank = layer->operand[SLOT_A].array.rank;
    int64_t before[MAX_RANK] = {}, after[MAX_RANK] = {};
    for (int axis = AXIS_D, i = ACTIVATION_RANK - rank; axis < rank; axis++, i++) {
        before[axis] = p.pad[i];
        after[axis] = max64((problem_get_y(&p)->axis[AXIS_D + i].size - 1) * p.stride[i] +
                                (problem_get_w(&p)->axis[FILTER_D + i].size - 1) * p.dilation[i] +
                                1 - p.pad[i] - problem_get_x(&p)->axis[AXIS_D + i].size,
                            0);
    }
    struct node_settings *unpadded = lowering_allocate(lowering, 1, sizeof *unpadded);
    *unpadded = (struct node_settings){.stride = layer->convolution->stride,
                                       .dilation = layer->convolution->dilation,
                                       .groups = layer->convolution->groups};
    layer->convolution = unpadded;
    layer->operand[SLOT_A] = emit_pad(lowering, layer->operand[SLOT_A], before, after,
                                      emit_cast(lowering, zero_point, DTYPE_I8));
}

/* Returns the sum of the elements of A that each output of `layer` reads. */
static struct value sum_first_operand(struct lowering *lowering, struct layer layer)
{
    struct tensor_desc shape = layer.operand[SLOT_B].array;
    if (layer.operation == OPERATION_MATMUL && shape.rank > 1)
        shape = SHAPE(shape.shape[shape.rank - 2], 1);
    else if (layer.operation == OPERATION_CONV && layer.convolution->groups <= 1)
        shape.shape[0] = 1;
    layer.operand[SLOT_B] =
        ensure_dense(lowering, broadcast_to(lowering, emit_scalar(lowering, DTYPE_I8, 1), &shape));
    return add_contraction(lowering, &layer, add_temporary);
}

/* Returns the sum of b - q for each output channel of `layer`. */
static struct value sum_second_operand(struct lowering *lowering, const struct layer *layer,
                                       struct quantized b)
{
    const struct tensor_desc *array = &b.values.array;
    const bool is_matmul = layer->operation == OPERATION_MATMUL;
    const unsigned axis_mask = !is_matmul ? ~1U : array->rank > 1 ? 1U << (array->rank - 2) : 1;
    struct value sums =
        emit_reduce(lowering, AUX_OP_ADD, emit_cast(lowering, b.values, DTYPE_I32), axis_mask,
                    is_matmul && array->rank > 2 && layer->operand[SLOT_A].array.rank > 1);
    if (!is_matmul)
        sums = reshape_per_channel(lowering, sums, array->rank - AXIS_D);
    return b.zero_point.array.dtype
               ? emit_binary(lowering, AUX_OP_SUBTRACT, sums,
                             emit_with_scalar(lowering, AUX_OP_MULTIPLY, b.zero_point,
                                              (double)count_terms(array, is_matmul)))
               : sums;
}

/* Returns the int32 result of the current convolution or matmul on `a` and `b`. */
static struct value contract(struct lowering *lowering, struct quantized a, struct quantized b)
{
    const bool is_matmul = lowering->node->kind == NODE_MATMUL;
    shift_to_int8(lowering, &a);
    shift_to_int8(lowering, &b);
    struct layer layer = {.operation = is_matmul ? OPERATION_MATMUL : OPERATION_CONV,
                          .convolution = &lowering->node->settings,
                          .operand = {a.values, b.values}};
    if (a.zero_point.array.dtype &&
        (!is_matmul || tensor_desc_count_elements(&a.zero_point.array) == 1))
        a.zero_point = emit_reshape(lowering, a.zero_point, (struct tensor_desc){});
    else if (a.zero_point.array.rank == 1)
        a.zero_point = insert_axis(lowering, a.zero_point, 1);
    if (!is_matmul && a.zero_point.array.dtype)
        pad_with_zero_point(lowering, &layer, a.zero_point);

    struct layer product = layer;
    struct value sum = add_contraction(lowering, &product, add_temporary);
    const struct tensor_desc shape = sum.array;
    if (b.zero_point.array.dtype && (!is_matmul || b.zero_point.array.rank <= 1))
        b.zero_point =
            reshape_per_channel(lowering, b.zero_point, is_matmul ? 0 : shape.rank - AXIS_D);
    if (a.zero_point.array.dtype) {
        struct value bias =
            emit_binary(lowering, AUX_OP_MULTIPLY, sum_second_operand(lowering, &layer, b),
                        emit_unary(lowering, AUX_OP_NEGATE, a.zero_point));
        sum = emit_binary(lowering, AUX_OP_ADD, sum, bias);
    }
    if (b.zero_point.array.dtype)
        sum = emit_binary(lowering, AUX_OP_SUBTRACT, sum,
                          emit_binary(lowering, AUX_OP_MULTIPLY, sum_first_operand(lowering, layer),
                                      b.zero_point));
    if (!tensor_desc_shapes_equal(&sum.array, &shape))
        FAIL_LOWERING(lowering, "the zero points do not fit the result, of shape %s",
                      tensor_desc_format_shape(&shape).text);
    return sum;
}

/* Sets `operand` and returns true if input `index` is dequantized from 8 bits, with one scale or
 * with one for each index of `channel_axis`, unless that is -1. */
static bool match_dequantization(const struct lowering *lowering, int index, int channel_axis,
                                 struct quantized *operand)
{
    const struct node *nodes = lowering->graph->nodes,
                      *node = &nodes[lowering->node->inputs[index]];
    /* Gemm transposes its weights. */
    const struct tensor_desc array = get_input(lowering, index).array;
    const bool is_transposed = node->kind == NODE_TRANSPOSE && node_get_input(node, 1) == NO_NODE &&
                               !node->attribute_count && array.rank == 2;
    if (is_transposed)
        node = &nodes[node->inputs[0]];
    if (!node_is_operator(node, OPERATOR_DequantizeLinear))
        return false;
    *operand = (struct quantized){.values = lowering->values[node->inputs[0]],
                                  .scale = lowering->values[node->inputs[1]]};
    if (node_get_input(node, 2) != NO_NODE)
        operand->zero_point = lowering->values[node->inputs[2]];
    const struct attribute *axis_attribute = node_find_attribute(node, "axis");
    int64_t axis =
        axis_attribute && axis_attribute->integer_count ? axis_attribute->integers[0] : 1;
    axis += axis < 0 ? array.rank : 0;
    if (is_transposed) {
        operand->values = move_axis(operand->values, 1, 0);
        axis = !axis;
    }
    const bool is_per_tensor = tensor_desc_count_elements(&operand->scale.array) == 1 &&
                               tensor_desc_count_elements(&operand->zero_point.array) == 1;
    const enum dtype dtype = operand->values.array.dtype;
    return is_8_bit(dtype) &&
           (!operand->zero_point.array.dtype || operand->zero_point.array.dtype == dtype) &&
           (is_per_tensor || (axis == channel_axis && axis >= 0 && operand->scale.array.rank == 1 &&
                              operand->zero_point.array.rank <= 1));
}

bool lower_integer_contraction(struct lowering *lowering, struct value *result)
{
    const bool is_matmul = lowering->node->kind == NODE_MATMUL;
    const int first_zero_point = is_matmul ? 2 : 3;
    struct quantized a = {.values = get_input(lowering, 0),
                          .zero_point = get_input(lowering, first_zero_point)};
    struct quantized b = {.values = get_input(lowering, 1),
                          .zero_point = get_input(lowering, first_zero_point + 1)};
    const enum dtype dtype = a.values.array.dtype;
    const int rank = b.values.array.rank, spatial_rank = is_matmul ? 0 : rank - AXIS_D;
    if (is_8_bit(dtype) || a.zero_point.array.dtype || b.zero_point.array.dtype) {
        *result = contract(lowering, a, b);
    } else if (dtype == b.values.array.dtype && match_dequantization(lowering, 0, -1, &a) &&
               match_dequantization(lowering, 1,
                                    !is_matmul ? 0
                                    : rank > 1 ? rank - 1
                                               : -1,
                                    &b) &&
               count_terms(&b.values.array, is_matmul) <= MAX_EXACT_TERMS) {
        struct value sum = emit_cast(lowering, contract(lowering, a, b), DTYPE_F32);
        struct value scale = emit_binary(
            lowering, AUX_OP_MULTIPLY,
            reshape_per_channel(lowering, emit_cast(lowering, b.scale, DTYPE_F32), spatial_rank),
            reshape_per_channel(lowering, emit_cast(lowering, a.scale, DTYPE_F32), 0));
        *result = emit_cast(lowering, emit_binary(lowering, AUX_OP_MULTIPLY, sum, scale), dtype);
    } else {
        return false;
    }
    if (!is_matmul && has_input(lowering, 2)) {
        struct value bias = get_input_as(lowering, 2, result->array.dtype);
        if (!tensor_desc_shapes_equal(&bias.array, &SHAPE(result->array.shape[AXIS_C])))
            FAIL_LOWERING(lowering, "bias has shape %s, but needs [%" PRId64 "]",
                          tensor_desc_format_shape(&bias.array).text, result->array.shape[AXIS_C]);
        *result = emit_binary(lowering, AUX_OP_ADD, *result,
                              reshape_per_channel(lowering, bias, spatial_rank));
    }
    return true;
}
