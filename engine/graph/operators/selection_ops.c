/* Lowers the operators that select elements by their values: ArgMax, ArgMin, TopK, and the padded
 * forms of NonZero and NonMaxSuppression. */
#include "engine/graph/lowering/axis_layers.h"

/* Bounds the number of passes of a suppression. */
constexpr int64_t MAX_BOX_COUNT = INT64_C(1) << 20;

struct value lower_arg_extremum(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0);
    int axis = normalize_axis(lowering, get_integer_attribute(lowering, "axis", 0), x.array.rank);
    if (!x.array.shape[axis])
        FAIL_LOWERING(lowering, "data has shape %s, but axis %d must have at least 1 element",
                      tensor_desc_format_shape(&x.array).text, axis);
    const struct axis_op op = {.is_ascending = node_is_operator(lowering->node, OPERATOR_ArgMin),
                               .puts_nan_first = true,
                               .prefers_last =
                                   get_integer_attribute(lowering, "select_last_index", 0)};
    struct value indices = emit_sorted_indices(lowering, op, x, axis, 1);
    if (!get_integer_attribute(lowering, "keepdims", 1)) {
        indices = move_axis(indices, axis, x.array.rank - 1);
        indices.array.rank--;
    }
    return indices;
}

struct value lower_top_k(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0);
    int axis = normalize_axis(lowering, get_integer_attribute(lowering, "axis", -1), x.array.rank);
    const int64_t count = read_integer(lowering, 1, "K", get_integer_attribute(lowering, "k", -1));
    if (count < 0 || count > x.array.shape[axis])
        FAIL_LOWERING(lowering, "K is %" PRId64 ", but must be from 0 to %" PRId64, count,
                      x.array.shape[axis]);
    const struct axis_op op = {.is_ascending = !get_integer_attribute(lowering, "largest", 1)};
    struct value indices = emit_sorted_indices(lowering, op, x, axis, count);
    set_extra_output(lowering, 1, indices);
    return emit_gather_along_axis(lowering, x, indices, axis);
}

/* Returns a row for each axis of `x`, with the coordinates of its first `capacity` nonzero elements
 * and then zeros. With `is_last_flat`, the last row has their positions in C order instead. Sets
 * the current node's second output to the count of all. */
static struct value emit_nonzero_coordinates(struct lowering *lowering, struct value x,
                                             int64_t capacity, bool is_last_flat)
{
    const int rank = x.array.rank;
    const int64_t count = tensor_desc_count_elements(&x.array);
    void *data;
    if (!capacity) {
        set_extra_output(lowering, 1, emit_constant(lowering, DTYPE_I64, SHAPE(1), &data));
        return emit_constant(lowering, DTYPE_I64, SHAPE(rank, 0), &data);
    }
    struct value mask = emit_reshape(lowering, emit_cast(lowering, x, DTYPE_BOOL), SHAPE(count));
    struct value counts =
        emit_scan(lowering, (struct axis_op){.combiner = COMBINER_SUM, .uses_integers = true}, mask,
                  0, DTYPE_I64);
    set_extra_output(lowering, 1, slice_value(counts, 0, count - 1, 1));
    const struct axis_inputs inputs = {
        .a = insert_axis(lowering, counts, 0),
        .b = emit_constant(lowering, DTYPE_I64, SHAPE(rank, 2), &data)};
    int64_t (*divisors)[2] = data, stride = 1;
    for (int i = rank - 1; i >= 0; stride *= x.array.shape[i--]) {
        divisors[i][0] = stride;
        divisors[i][1] = is_last_flat && i == rank - 1 ? count : x.array.shape[i];
    }
    return emit_axis_op(lowering, (struct axis_op){.kernel = AXIS_SEARCH}, 1, inputs,
                        replace_axis(inputs.b.array, DTYPE_I64, 1, capacity));
}

struct value lower_non_zero(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0);
    return emit_nonzero_coordinates(lowering, x, tensor_desc_count_elements(&x.array), false);
}

/* Returns the optional input `index` with shape [1, 1, 1], or an absent value. */
static struct value get_threshold(struct lowering *lowering, int index)
{
    struct value threshold = get_float_input(lowering, index);
    if (!threshold.array.dtype || !tensor_desc_count_elements(&threshold.array))
        return (struct value){};
    return emit_reshape(lowering, convert_to_float32(lowering, threshold), SHAPE(1, 1, 1));
}

struct value lower_non_max_suppression(struct lowering *lowering)
{
    struct value boxes = convert_to_float32(lowering, get_float_input(lowering, 0));
    struct value scores = convert_to_float32(lowering, get_float_input(lowering, 1));
    const int64_t batch_size = scores.array.shape[0], box_count = scores.array.shape[2];
    if (scores.array.rank != 3 ||
        !tensor_desc_shapes_equal(&boxes.array, &SHAPE(batch_size, box_count, 4)))
        FAIL_LOWERING(lowering,
                      "boxes and scores have shapes %s and %s, but must have [batches, boxes, 4] "
                      "and [batches, classes, boxes]",
                      tensor_desc_format_shape(&boxes.array).text,
                      tensor_desc_format_shape(&scores.array).text);
    if (box_count > MAX_BOX_COUNT)
        FAIL_UNSUPPORTED(lowering, "there are %" PRId64 " boxes; the limit is %" PRId64, box_count,
                         MAX_BOX_COUNT);
    const struct integer_list limit = read_integers(lowering, 2, "max_output_boxes_per_class");
    const struct axis_op op = {
        .kernel = AXIS_SUPPRESS,
        .size = min64(limit.count ? max64(limit.values[0], 0) : 0, box_count),
        .has_box_centers = get_integer_attribute(lowering, "center_point_box", 0)};

    struct value order = emit_sorted_indices(lowering, (struct axis_op){}, scores, 2, box_count);
    struct value iou_threshold = get_threshold(lowering, 3), min_score = get_threshold(lowering, 4);
    const struct axis_inputs inputs = {
        .a = emit_reshape(lowering, boxes, SHAPE(batch_size, 1, 4 * box_count)),
        .b = order,
        .bias = min_score.array.dtype
                    ? emit_binary(lowering, AUX_OP_GREATER,
                                  emit_gather_along_axis(lowering, scores, order, 2), min_score)
                    : broadcast_to(lowering, emit_scalar(lowering, DTYPE_BOOL, 1), &scores.array),
        .residual = iou_threshold.array.dtype
                        ? iou_threshold
                        : append_axes(emit_scalar(lowering, DTYPE_F32, 0), 3)};
    struct value flags = emit_axis_op(lowering, op, 2, inputs,
                                      replace_axis(scores.array, DTYPE_I32, 2, box_count + 1));
    struct value rows =
        emit_nonzero_coordinates(lowering, slice_value(flags, 2, 0, box_count),
                                 batch_size * scores.array.shape[1] * op.size, true);
    rows = move_axis(rows, 0, 1);
    order = emit_reshape(lowering, order, SHAPE(tensor_desc_count_elements(&order.array), 1));
    const struct value columns[] = {
        slice_value(rows, 1, 0, 2),
        emit_gather_along_axis(lowering, order, slice_value(rows, 1, 2, 1), 0)};
    return emit_concat(lowering, columns, 2, 1);
}
