/* Lowers the gathers and scatters of the operator table, and OneHot. */
#include "engine/graph/lowering/axis_layers.h"

/* Bounds the number of a scatter's passes. */
constexpr int64_t MAX_SCATTER_INDICES = INT64_C(1) << 26;

/* Checks that `indices` has the rank of `x`, and is no larger except on `axis`. */
static void check_element_indices(struct lowering *lowering, const struct tensor_desc *x,
                                  const struct tensor_desc *indices, int axis)
{
    bool is_valid = indices->rank == x->rank;
    for (int i = 0; is_valid && i < x->rank; i++)
        is_valid = i == axis || indices->shape[i] <= x->shape[i];
    if (!is_valid)
        FAIL_LOWERING(lowering,
                      "indices has shape %s, but must have the rank of data, %s, and be no larger "
                      "except on axis %d",
                      tensor_desc_format_shape(indices).text, tensor_desc_format_shape(x).text,
                      axis);
}

static void check_updates(struct lowering *lowering, const struct tensor_desc *updates,
                          const struct tensor_desc *expected)
{
    if (!tensor_desc_shapes_equal(updates, expected))
        FAIL_LOWERING(lowering, "updates has shape %s, but must have shape %s",
                      tensor_desc_format_shape(updates).text,
                      tensor_desc_format_shape(expected).text);
}

struct value lower_gather_elements(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0), indices = get_index_input(lowering, 1);
    int axis = normalize_axis(lowering, get_integer_attribute(lowering, "axis", 0), x.array.rank);
    check_element_indices(lowering, &x.array, &indices.array, axis);
    for (int i = 0; i < x.array.rank; i++)
        x = i == axis ? x : slice_value(x, i, 0, indices.array.shape[i]);
    return emit_gather_along_axis(
        lowering, x, emit_checked_indices(lowering, indices, x.array.shape[axis], (struct value){}),
        axis);
}

static struct value emit_scatter_layer(struct lowering *lowering, enum combiner combiner,
                                       struct value x, struct value indices, struct value updates,
                                       int axis)
{
    const struct axis_op op = {.kernel = AXIS_SCATTER,
                               .combiner = combiner,
                               .uses_integers = dtype_is_integer(x.array.dtype)};
    if (indices.array.shape[axis] > MAX_SCATTER_INDICES)
        FAIL_UNSUPPORTED(lowering,
                         "there are %" PRId64 " indices for one axis; the limit is %" PRId64,
                         indices.array.shape[axis], MAX_SCATTER_INDICES);
    return emit_axis_op(lowering, op, axis,
                        (struct axis_inputs){.a = x, .b = indices, .bias = updates}, x.array);
}

/* Divides the sums by the counts, in float64. */
static struct value emit_scatter_mean(struct lowering *lowering, struct value x,
                                      struct value indices, struct value updates, int axis)
{
    const enum dtype dtype = x.array.dtype;
    if (dtype == DTYPE_I64 || dtype == DTYPE_BOOL)
        FAIL_UNSUPPORTED(lowering, "the reduction mean does not support %s", dtype_get_name(dtype));
    struct value one = emit_scalar(lowering, DTYPE_F64, 1);
    struct value sums = emit_scatter_layer(
        lowering, COMBINER_SUM, emit_cast(lowering, x, DTYPE_F64), indices, updates, axis);
    struct value counts =
        emit_scatter_layer(lowering, COMBINER_SUM, broadcast_to(lowering, one, &x.array), indices,
                           broadcast_to(lowering, one, &updates.array), axis);
    struct value means = emit_binary(lowering, AUX_OP_DIVIDE, sums, counts);
    return emit_cast(lowering,
                     dtype_is_integer(dtype) ? emit_unary(lowering, AUX_OP_FLOOR, means) : means,
                     dtype);
}

/* Scatters along `axis` with the current node's reduction. The checked `indices` broadcast to
 * `updates`, which may be smaller than `x` on the other axes. */
static struct value emit_scatter(struct lowering *lowering, struct value x, struct value indices,
                                 struct value updates, int axis)
{
    static const char *const names[] = {[COMBINER_SUM] = "add",
                                        [COMBINER_PRODUCT] = "mul",
                                        [COMBINER_MINIMUM] = "min",
                                        [COMBINER_MAXIMUM] = "max"};
    if (!tensor_desc_count_elements(&updates.array))
        return slice_value(x, axis, 0, x.array.shape[axis]);
    for (int i = 0; i < x.array.rank; i++) {
        const int64_t size = updates.array.shape[i];
        if (i == axis || size == x.array.shape[i])
            continue;
        const struct value parts[] = {
            emit_scatter(lowering, slice_value(x, i, 0, size), indices, updates, axis),
            slice_value(x, i, size, x.array.shape[i] - size)};
        return emit_concat(lowering, parts, 2, i);
    }
    if (attribute_equals(lowering, "reduction", "mean"))
        return emit_scatter_mean(lowering, x, indices, updates, axis);
    enum combiner combiner = COMBINER_REPLACE;
    for (enum combiner i = COMBINER_SUM; i <= COMBINER_MAXIMUM; i++)
        combiner = attribute_equals(lowering, "reduction", names[i]) ? i : combiner;
    return emit_scatter_layer(lowering, combiner, x, indices, updates, axis);
}

struct value lower_scatter_elements(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0), indices = get_index_input(lowering, 1);
    struct value updates = get_input_as(lowering, 2, x.array.dtype);
    int axis = normalize_axis(lowering, get_integer_attribute(lowering, "axis", 0), x.array.rank);
    check_element_indices(lowering, &x.array, &indices.array, axis);
    check_updates(lowering, &updates.array, &indices.array);
    indices = emit_checked_indices(lowering, indices, x.array.shape[axis], (struct value){});
    return emit_scatter(lowering, x, indices, updates, axis);
}

/* The operands of GatherND or ScatterND, as those of an operator along one axis. */
struct tuple_indexing {
    struct value data;         /* with the indexed axes merged */
    struct value indices;      /* checked, and broadcastable to `data` on the other axes */
    struct tensor_desc slices; /* the shape of GatherND's result, and of ScatterND's updates */
};

static void append_size(struct lowering *lowering, struct tensor_desc *shape, int64_t size)
{
    if (shape->rank == MAX_RANK)
        FAIL_LOWERING(lowering, "the result has more axes than the limit of %d", MAX_RANK);
    shape->shape[shape->rank++] = size;
}

static struct tuple_indexing flatten_index_tuples(struct lowering *lowering, int64_t batch_rank)
{
    const struct value x = get_input(lowering, 0), tuples = get_index_input(lowering, 1);
    const int last = tuples.array.rank - 1;
    bool is_valid = batch_rank >= 0 && batch_rank <= last &&
                    batch_rank + tuples.array.shape[last] <= x.array.rank;
    for (int i = 0; is_valid && i < batch_rank; i++)
        is_valid = tuples.array.shape[i] == x.array.shape[i];
    if (!is_valid)
        FAIL_LOWERING(lowering,
                      "indices has shape %s, but must share %" PRId64
                      " batch axes with data, %s, and end in at most the number of its other axes",
                      tensor_desc_format_shape(&tuples.array).text, batch_rank,
                      tensor_desc_format_shape(&x.array).text);
    const int axis = (int)batch_rank, end = axis + (int)tuples.array.shape[last];
    struct tuple_indexing result = {.slices = tuples.array};
    struct tensor_desc merged = x.array, flat = tuples.array;
    struct value linear = {};
    int64_t size = 1, count = 1;
    for (int i = axis; i < end; size *= x.array.shape[i++]) {
        struct value component = slice_value(tuples, last, i - axis, 1);
        /* Without its last axis, the component has longer lines. */
        component.array.rank = last;
        linear = emit_checked_indices(lowering, component, x.array.shape[i], linear);
    }
    result.slices.rank = last;
    if (axis == end)
        linear = broadcast_to(lowering, emit_scalar(lowering, DTYPE_I64, 0), &result.slices);
    for (int i = axis; i < last; i++)
        count *= tuples.array.shape[i];
    merged.rank = flat.rank = axis;
    append_size(lowering, &merged, size);
    append_size(lowering, &flat, count);
    for (int i = end; i < x.array.rank; i++) {
        append_size(lowering, &merged, x.array.shape[i]);
        append_size(lowering, &result.slices, x.array.shape[i]);
    }
    result.data = emit_reshape(lowering, x, merged);
    result.indices = append_axes(emit_reshape(lowering, linear, flat), merged.rank);
    return result;
}

struct value lower_gather_nd(struct lowering *lowering)
{
    const int64_t batch_rank = get_integer_attribute(lowering, "batch_dims", 0);
    const struct tuple_indexing tuples = flatten_index_tuples(lowering, batch_rank);
    return emit_reshape(
        lowering, emit_gather_along_axis(lowering, tuples.data, tuples.indices, (int)batch_rank),
        tuples.slices);
}

struct value lower_scatter_nd(struct lowering *lowering)
{
    const struct tuple_indexing tuples = flatten_index_tuples(lowering, 0);
    const struct tensor_desc *data = &tuples.data.array;
    struct value updates = get_input_as(lowering, 2, data->dtype);
    check_updates(lowering, &updates.array, &tuples.slices);
    updates = emit_reshape(lowering, updates,
                           replace_axis(*data, data->dtype, 0, tuples.indices.array.shape[0]));
    return emit_reshape(lowering, emit_scatter(lowering, tuples.data, tuples.indices, updates, 0),
                        get_input(lowering, 0).array);
}

struct value lower_tensor_scatter(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0), updates = get_input_as(lowering, 1, x.array.dtype);
    const int rank = x.array.rank,
              axis = normalize_axis(lowering, get_integer_attribute(lowering, "axis", -2), rank);
    if (!axis)
        FAIL_LOWERING(lowering, "axis is the batch axis, but must be a later one");
    const int64_t size = x.array.shape[axis], count = min64(updates.array.shape[axis], size);
    const struct tensor_desc expected = replace_axis(x.array, x.array.dtype, axis, count);
    check_updates(lowering, &updates.array, &expected);
    struct value indices = move_axis(append_axes(emit_iota(lowering, count), rank), 0, axis);
    if (has_input(lowering, 2)) {
        struct value starts =
            emit_reshape(lowering, get_input_as(lowering, 2, DTYPE_I64), SHAPE(x.array.shape[0]));
        indices = emit_binary(lowering, AUX_OP_ADD, indices, append_axes(starts, rank));
    }
    if (size && attribute_equals(lowering, "mode", "circular"))
        indices = emit_with_scalar(lowering, AUX_OP_MODULO, indices, (double)size);
    return emit_scatter(lowering, x,
                        emit_checked_indices(lowering, indices, size, (struct value){}), updates,
                        axis);
}

struct value lower_one_hot(struct lowering *lowering)
{
    struct value indices = emit_cast(lowering, get_input(lowering, 0), DTYPE_I64);
    struct value values = emit_reshape(lowering, get_input(lowering, 2), SHAPE(2));
    const struct number_list depth = read_numbers(lowering, 1, "depth");
    if (depth.count != 1 || !(depth.values[0] >= 0 && depth.values[0] <= (double)MAX_ELEMENTS))
        FAIL_LOWERING(lowering, "depth must be one number from 0 to 2^40");
    const int64_t size = (int64_t)depth.values[0];
    const int rank = indices.array.rank + 1,
              axis = normalize_axis(lowering, get_integer_attribute(lowering, "axis", -1), rank);
    indices = emit_where(lowering, emit_with_scalar(lowering, AUX_OP_LESS, indices, 0),
                         emit_with_scalar(lowering, AUX_OP_ADD, indices, (double)size), indices);
    indices = insert_axis(lowering, indices, axis);
    struct value classes = move_axis(append_axes(emit_iota(lowering, size), rank), 0, axis);
    return emit_where(lowering, emit_binary(lowering, AUX_OP_EQUAL, indices, classes),
                      slice_value(values, 0, 1, 1), slice_value(values, 0, 0, 1));
}
