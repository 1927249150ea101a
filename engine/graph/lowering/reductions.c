/* Lowers reductions, layer norm and softmax. The row kernels and pools take float32 views of their
 * input as a matrix whose rows span the reduced axes. Other reductions are axis operators. */
#include <math.h>

#include "engine/graph/lowering/axis_layers.h"

/* An axis operator is faster than a row kernel on shorter rows. */
constexpr int MIN_ROW_LENGTH = 16;

struct reduction_axes {
    int order[MAX_RANK]; /* the retained axes, followed by the reduced axes */
    int retained_axis_count;
    int64_t row_count, row_length;
};

/* Partitions the axes of `x`. `reduced_mask` has a bit for each reduced axis. */
static struct reduction_axes partition_axes(const struct tensor_desc *x, unsigned reduced_mask)
{
    struct reduction_axes axes = {.row_count = 1, .row_length = 1};
    int next = 0;
    for (unsigned is_reduced = 0; is_reduced < 2; is_reduced++) {
        axes.retained_axis_count = next;
        for (int i = 0; i < x->rank; i++) {
            if ((reduced_mask >> i & 1) != is_reduced)
                continue;
            axes.order[next++] = i;
            *(is_reduced ? &axes.row_length : &axes.row_count) *= x->shape[i];
        }
    }
    return axes;
}

/* Returns `value` as a float32 matrix with contiguous rows, and copies it if necessary. */
static struct value reshape_to_rows(struct lowering *lowering, struct value value,
                                    int64_t row_count, int64_t row_length)
{
    struct value matrix =
        emit_reshape(lowering, convert_to_float32(lowering, value), SHAPE(row_count, row_length));
    return row_length <= 1 || matrix.array.strides[1] == 1 ? matrix
                                                           : ensure_dense(lowering, matrix);
}

/* Adds `layer`, a row reduction whose output has the shape of its float32 input `x`. */
static struct value add_rowwise_layer(struct lowering *lowering, struct layer *layer,
                                      struct value x, const struct reduction_axes *axes)
{
    x = permute_value(x, axes->order);
    int inverse_order[MAX_RANK] = {};
    for (int i = 0; i < x.array.rank; i++)
        inverse_order[axes->order[i]] = i;
    layer->operand[SLOT_A] = reshape_to_rows(lowering, x, axes->row_count, axes->row_length);
    layer->operand[SLOT_OUT] =
        add_temporary(lowering, make_dense(lowering, layer->operand[SLOT_A].array));
    return permute_value(emit_reshape(lowering, add_layer(lowering, layer), x.array),
                         inverse_order);
}

struct value emit_softmax(struct lowering *lowering, struct value x, int axis)
{
    return emit_normalization(lowering, AUX_OP_SOFTMAX, x, 1U << axis, 0, (struct value){},
                              (struct value){});
}

struct value lower_softmax(struct lowering *lowering)
{
    struct value x = get_float_input(lowering, 0);
    return emit_softmax(lowering, x,
                        normalize_axis(lowering, lowering->node->settings.axis, x.array.rank));
}

struct value emit_normalization(struct lowering *lowering, enum aux_op_function function,
                                struct value x, unsigned axis_mask, float epsilon,
                                struct value scale, struct value bias)
{
    struct layer layer = make_aux_op_layer(AUX_OP_ROW_REDUCTION, function);
    layer.aux_op.alpha = epsilon;
    if (function == AUX_OP_LAYER_NORM || function == AUX_OP_RMS_NORM)
        extend_label(&layer, function == AUX_OP_LAYER_NORM ? "layer_norm" : "rms_norm");
    struct reduction_axes axes = partition_axes(&x.array, axis_mask);
    const struct value affine[] = {[SLOT_B] = scale, [SLOT_BIAS] = bias};
    struct value rows[SLOT_BIAS + 1] = {};
    bool is_uniform = axes.row_count > 0; /* among the rows, of which the first is read */
    for (int slot = SLOT_B; slot <= SLOT_BIAS; slot++) {
        if (!affine[slot].array.dtype)
            continue;
        rows[slot] = permute_value(broadcast_to(lowering, affine[slot], &x.array), axes.order);
        for (int i = 0; i < axes.retained_axis_count; i++) {
            is_uniform &= !rows[slot].array.strides[i];
            rows[slot].array.shape[i] = 1;
        }
    }
    for (int slot = SLOT_B; slot <= SLOT_BIAS && is_uniform; slot++)
        if (affine[slot].array.dtype)
            layer.operand[slot] = reshape_to_rows(lowering, rows[slot], 1, axes.row_length);
    struct value result =
        add_rowwise_layer(lowering, &layer, convert_to_float32(lowering, x), &axes);
    for (int slot = SLOT_B; slot <= SLOT_BIAS && !is_uniform; slot++)
        if (affine[slot].array.dtype)
            result = emit_binary(lowering, slot == SLOT_B ? AUX_OP_MULTIPLY : AUX_OP_ADD, result,
                                 convert_to_float32(lowering, affine[slot]));
    return emit_cast(lowering, result, x.array.dtype);
}

struct value emit_layer_norm(struct lowering *lowering, struct value x, int axis, float epsilon,
                             struct value scale, struct value bias)
{
    return emit_normalization(lowering, AUX_OP_LAYER_NORM, x, ~0U << axis, epsilon, scale, bias);
}

struct value lower_layer_norm(struct lowering *lowering)
{
    const struct node_settings *settings = &lowering->node->settings;
    struct value x = get_float_input(lowering, 0), scale = get_float_input(lowering, 1);
    return emit_layer_norm(lowering, x, normalize_axis(lowering, settings->axis, x.array.rank),
                           settings->alpha, scale, get_float_input(lowering, 2));
}

/* Returns the reduction `op` from a row kernel, or from a pool whose channels are the innermost
 * axis if that is the last to be retained. Returns an absent value if neither applies. */
static struct value try_float32_kernels(struct lowering *lowering, const struct axis_op *op,
                                        struct value x, const struct reduction_axes *axes)
{
    const enum aux_op_function function = op->size                           ? AUX_OP_MEAN
                                          : op->combiner == COMBINER_MAXIMUM ? AUX_OP_MAXIMUM
                                                                             : AUX_OP_ADD;
    x = permute_value(x, axes->order);
    const int innermost = find_innermost_axis(&x.array);
    if ((x.array.dtype != DTYPE_F32 && !dtype_is_half(x.array.dtype)) || op->term || op->finish ||
        (function == AUX_OP_ADD && op->combiner != COMBINER_SUM) || innermost < 0)
        return (struct value){};
    struct layer layer = make_aux_op_layer(AUX_OP_ROW_REDUCTION, function);
    struct tensor_desc out = SHAPE(axes->row_count, 1);
    if (innermost >= axes->retained_axis_count && axes->row_length >= MIN_ROW_LENGTH) {
        layer.operand[SLOT_A] = reshape_to_rows(lowering, x, axes->row_count, axes->row_length);
    } else if (innermost == axes->retained_axis_count - 1 && function != AUX_OP_ADD) {
        layer.aux_op.kind = AUX_OP_POOL;
        for (int i = 0; i < SPATIAL_RANK; i++)
            layer.stride[i] = layer.dilation[i] = layer.aux_op.window[i] = 1;
        layer.aux_op.window[SPATIAL_RANK - 1] = axes->row_length;
        int64_t channel_count = x.array.shape[innermost];
        out = SHAPE(axes->row_count / channel_count, channel_count, 1);
        layer.operand[SLOT_A] = ensure_channels_last(
            lowering, emit_reshape(lowering, convert_to_float32(lowering, x),
                                   SHAPE(out.shape[0], channel_count, axes->row_length)));
    } else {
        return (struct value){};
    }
    layer.operand[SLOT_OUT] = add_temporary(lowering, make_dense(lowering, out));
    return emit_cast(lowering, add_layer(lowering, &layer), x.array.dtype);
}

/* Returns the result of `op` for an empty set of elements of `dtype`. */
static double get_empty_result(const struct axis_op *op, enum dtype dtype)
{
    const bool is_unsigned = dtype == DTYPE_U8 || dtype == DTYPE_BOOL;
    const double bound = !dtype_is_integer(dtype) ? INFINITY
                         : dtype == DTYPE_BOOL
                             ? 2
                             : ldexp(1, 8 * (int)dtype_get_size(dtype) - !is_unsigned);
    if (op->combiner == COMBINER_MINIMUM)
        return bound - 1;
    if (op->combiner >= COMBINER_MAXIMUM || op->finish == FINISH_LOG)
        return is_unsigned ? 0 : -bound;
    return op->combiner == COMBINER_PRODUCT;
}

struct value emit_reduction(struct lowering *lowering, struct axis_op op, struct value x,
                            unsigned axis_mask, bool keep_axes)
{
    const enum dtype dtype = x.array.dtype;
    const struct reduction_axes axes = partition_axes(&x.array, axis_mask);
    struct tensor_desc shape = {};
    for (int i = 0; i < x.array.rank; i++)
        if (!(axis_mask >> i & 1) || keep_axes)
            shape.shape[shape.rank++] = axis_mask >> i & 1 ? 1 : x.array.shape[i];
    if (!axes.row_length && op.size)
        FAIL_LOWERING(lowering,
                      "x has shape %s, but each reduced axis must have at least 1 element",
                      tensor_desc_format_shape(&x.array).text);
    if (!axes.row_length || !axes.row_count)
        return broadcast_to(lowering, emit_scalar(lowering, dtype, get_empty_result(&op, dtype)),
                            &shape);
    op.size *= axes.row_length;
    op.uses_integers = dtype_is_integer(dtype) && !op.finish && op.combiner != COMBINER_LOG_SUM_EXP;
    struct value result = try_float32_kernels(lowering, &op, x, &axes);
    if (!result.array.dtype)
        result = emit_axis_reduction(lowering, op, x, (struct value){}, axis_mask, dtype);
    return emit_reshape(lowering, result, shape);
}

struct value emit_reduce(struct lowering *lowering, enum aux_op_function function, struct value x,
                         unsigned axis_mask, bool keep_axes)
{
    const struct axis_op op = {.combiner = function == AUX_OP_MULTIPLY  ? COMBINER_PRODUCT
                                           : function == AUX_OP_MINIMUM ? COMBINER_MINIMUM
                                           : function == AUX_OP_MAXIMUM ? COMBINER_MAXIMUM
                                                                        : COMBINER_SUM,
                               .size = function == AUX_OP_MEAN};
    return emit_reduction(lowering, op, x, axis_mask, keep_axes);
}

struct value lower_mean(struct lowering *lowering)
{
    const struct node_settings *settings = &lowering->node->settings;
    struct value x = get_input(lowering, 0);
    if (lowering->graph->uses[lowering->node->inputs[0]].is_numbers)
        x = get_float_input(lowering, 0);
    unsigned mask = get_axis_mask(read_axes(lowering, 1, x.array.rank));
    if (!mask && settings->allow_zero)
        return x;
    return emit_reduce(lowering, AUX_OP_MEAN, x,
                       mask                ? mask
                       : settings->spatial ? ~0U << AXIS_D
                                           : ~0U,
                       settings->keep_axes);
}
