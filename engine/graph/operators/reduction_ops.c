/* Lowers the reductions, scans and global pools of the operator table, and the relatives of
 * softmax. */
#include "engine/graph/lowering/axis_layers.h"

static const struct axis_op reductions[OPERATOR_COUNT] = {
    [OPERATOR_ReduceL1] = {.term = TERM_ABSOLUTE},
    [OPERATOR_ReduceL2] = {.term = TERM_SQUARE, .finish = FINISH_SQRT},
    [OPERATOR_ReduceLogSum] = {.finish = FINISH_LOG},
    [OPERATOR_ReduceLogSumExp] = {.combiner = COMBINER_LOG_SUM_EXP},
    [OPERATOR_ReduceMax] = {.combiner = COMBINER_MAXIMUM},
    [OPERATOR_ReduceMin] = {.combiner = COMBINER_MINIMUM},
    [OPERATOR_ReduceProd] = {.combiner = COMBINER_PRODUCT},
    [OPERATOR_ReduceSum] = {.combiner = COMBINER_SUM},
    [OPERATOR_ReduceSumSquare] = {.term = TERM_SQUARE},
    [OPERATOR_CumProd] = {.combiner = COMBINER_PRODUCT},
    [OPERATOR_CumSum] = {.combiner = COMBINER_SUM},
    [OPERATOR_LogCumSumExp] = {.combiner = COMBINER_LOG_SUM_EXP},
};

struct value lower_reduce(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0);
    unsigned mask = get_axis_mask(read_axes(lowering, 1, x.array.rank));
    if (!mask && !get_integer_attribute(lowering, "noop_with_empty_axes", 0))
        mask = ~0U;
    return emit_reduction(lowering, reductions[lowering->node->operator_id], x, mask,
                          get_integer_attribute(lowering, "keepdims", 1));
}

struct value lower_global_max_pool(struct lowering *lowering)
{
    return emit_reduce(lowering, AUX_OP_MAXIMUM, get_input(lowering, 0), ~0U << AXIS_D, true);
}

struct value lower_global_lp_pool(struct lowering *lowering)
{
    struct value x = get_float_input(lowering, 0);
    const int64_t p = get_integer_attribute(lowering, "p", 2);
    if (p < 1)
        FAIL_LOWERING(lowering, "p is %" PRId64 ", but must be at least 1", p);
    if (p <= 2)
        return emit_reduction(lowering, reductions[p == 1 ? OPERATOR_ReduceL1 : OPERATOR_ReduceL2],
                              x, ~0U << AXIS_D, true);
    struct value magnitudes = emit_unary(lowering, AUX_OP_ABS, emit_cast(lowering, x, DTYPE_F64));
    struct value sums = emit_reduce(lowering, AUX_OP_ADD,
                                    emit_with_scalar(lowering, AUX_OP_POWER, magnitudes, (double)p),
                                    ~0U << AXIS_D, true);
    return emit_cast(lowering, emit_with_scalar(lowering, AUX_OP_POWER, sums, 1 / (double)p),
                     x.array.dtype);
}

static struct value reverse_axis(struct value value, int axis)
{
    const int64_t size = value.array.shape[axis];
    value = slice_value(value, axis, size - 1, size);
    value.array.strides[axis] *= -1;
    return value;
}

struct value lower_scan(struct lowering *lowering)
{
    struct axis_op op = reductions[lowering->node->operator_id];
    struct value x = (op.combiner == COMBINER_LOG_SUM_EXP ? get_float_input(lowering, 0)
                                                          : get_input(lowering, 0));
    const int axis = normalize_axis(
        lowering, read_integer(lowering, 1, "axis", get_integer_attribute(lowering, "axis", 0)),
        x.array.rank);
    op.uses_integers = dtype_is_integer(x.array.dtype);
    op.is_exclusive = get_integer_attribute(lowering, "exclusive", 0);
    if (!get_integer_attribute(lowering, "reverse", 0))
        return emit_scan(lowering, op, x, axis, x.array.dtype);
    return reverse_axis(emit_scan(lowering, op, reverse_axis(x, axis), axis, x.array.dtype), axis);
}

static struct value emit_hardmax(struct lowering *lowering, struct value x, int axis)
{
    const int64_t size = x.array.shape[axis];
    if (!size)
        return slice_value(x, axis, 0, 0);
    struct value best = emit_sorted_indices(lowering, (struct axis_op){}, x, axis, 1);
    struct value indices = move_axis(append_axes(emit_iota(lowering, size), x.array.rank), 0, axis);
    return emit_cast(lowering, emit_binary(lowering, AUX_OP_EQUAL, best, indices), x.array.dtype);
}

/* Before opset 13, these operators work on all axes from `axis` on. */
struct value lower_softmax_variant(struct lowering *lowering)
{
    const struct value x = get_float_input(lowering, 0);
    const int opset = lowering->node->settings.opset;
    const bool flattens = opset && opset < 13;
    const int axis = normalize_axis(
        lowering, get_integer_attribute(lowering, "axis", flattens ? 1 : -1), x.array.rank);
    struct tensor_desc shape = x.array;
    for (; flattens && shape.rank > axis + 1; shape.rank--)
        shape.shape[axis] *= shape.shape[shape.rank - 1];
    struct value rows = emit_reshape(lowering, x, shape);
    return emit_reshape(lowering,
                        node_is_operator(lowering->node, OPERATOR_Hardmax)
                            ? emit_hardmax(lowering, rows, axis)
                            : emit_normalization(lowering, AUX_OP_LOG_SOFTMAX, rows, 1U << axis, 0,
                                                 (struct value){}, (struct value){}),
                        x.array);
}
