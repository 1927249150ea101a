/* Lowers concat and pad to copies between slices. */
#include "engine/graph/lowering/emit.h"

/* Bounds the time to resolve an alias, which visits every enclosing concatenation. */
static constexpr int MAX_CONCAT_DEPTH = 64;

static int get_concat_axis(const struct node *node, int rank)
{
    return node->settings.axis < 0 ? node->settings.axis + rank : node->settings.axis;
}

static int get_concat_depth(const struct concat_alias *concat_aliases, int node_index)
{
    int depth = 0;
    for (; concat_aliases[node_index].concat; node_index = concat_aliases[node_index].concat)
        depth++;
    return depth;
}

/* A node is aliased into the last concatenation that reads it. In a DenseNet, the earlier
 * concatenations then become views. */
bool choose_concat_aliases(const struct lowering *lowering, struct concat_alias *concat_aliases)
{
    bool has_alias = false;
    for (int node_index = lowering->graph->node_count - 1; node_index >= 0; node_index--) {
        const struct node *node = &lowering->graph->nodes[node_index];
        const struct value *concat_output = &lowering->values[node_index];
        concat_aliases[node_index].array = concat_output->array;
        if (node->kind != NODE_CONCAT || concat_output->producer_node != node_index ||
            get_concat_depth(concat_aliases, node_index) == MAX_CONCAT_DEPTH)
            continue;
        int axis = get_concat_axis(node, concat_output->array.rank);
        int64_t first = 0;
        for (int i = 0; i < node->input_count; i++) {
            const struct value *part = &lowering->values[node->inputs[i]];
            int innermost = find_innermost_axis(&part->array);
            if (part->producer_node != NO_NODE && !concat_aliases[part->producer_node].concat &&
                innermost >= 0 && innermost == find_innermost_axis(&concat_output->array) &&
                part->array.dtype == concat_output->array.dtype && !is_constant(lowering, part)) {
                has_alias = true;
                concat_aliases[part->producer_node] =
                    (struct concat_alias){.concat = node_index, .axis = axis, .first = first};
            }
            first += part->array.shape[axis];
        }
    }
    return has_alias;
}

static bool is_stored_at(const struct value *value, const struct value *destination)
{
    return value->buffer == destination->buffer && value->offset == destination->offset &&
           tensor_desc_equal(&value->array, &destination->array);
}

/* Returns whether `parts` are already stored as the slices of `concat_output`. */
static bool is_already_concatenated(const struct value *parts, int count, int axis,
                                    struct value concat_output)
{
    int64_t first = 0;
    for (int i = 0; i < count; first += parts[i++].array.shape[axis]) {
        struct value destination =
            slice_value(concat_output, axis, first, parts[i].array.shape[axis]);
        if (!is_stored_at(&parts[i], &destination) || !tensor_desc_count_elements(&parts[i].array))
            return false;
    }
    return true;
}

static struct value concatenate(struct lowering *lowering, const struct value *parts, int count,
                                int axis, value_allocator *allocate)
{
    const struct value *largest = &parts[0];
    struct tensor_desc shape = largest->array;
    int64_t total = 0;
    for (int i = 0; i < count; i++) {
        const struct value *part = &parts[i];
        shape.shape[axis] = part->array.shape[axis];
        if (!tensor_desc_shapes_equal(&shape, &part->array) || part->array.dtype != shape.dtype)
            FAIL_LOWERING(lowering,
                          "input %d has shape %s, but must match input 0, of shape %s, on "
                          "every axis except %d, and in type",
                          i, tensor_desc_format_shape(&part->array).text,
                          tensor_desc_format_shape(&parts[0].array).text, axis);
        total += part->array.shape[axis];
        largest = part->array.shape[axis] > largest->array.shape[axis] ? part : largest;
    }
    shape.shape[axis] = total;
    shape = make_dense_like(lowering, shape, &largest->array);
    struct value result = slice_value(parts[0], axis, 0, total);
    if (is_already_concatenated(parts, count, axis, result))
        return result;

    result = allocate(lowering, shape);
    int64_t first = 0;
    for (int i = 0; i < count; first += parts[i++].array.shape[axis]) {
        struct value destination = slice_value(result, axis, first, parts[i].array.shape[axis]);
        if (!is_stored_at(&parts[i], &destination))
            emit_copy(lowering, parts[i], destination);
    }
    return result;
}

struct value emit_concat(struct lowering *lowering, const struct value *parts, int count, int axis)
{
    return concatenate(lowering, parts, count, axis, add_temporary);
}

struct value lower_concat(struct lowering *lowering)
{
    int count = lowering->node->input_count;
    struct value *parts = lowering_allocate(lowering, count, sizeof *parts);
    enum dtype dtype = get_common_type(lowering, 0, count);
    for (int i = 0; i < count; i++)
        parts[i] = get_input_as(lowering, i, dtype);
    int axis = normalize_axis(lowering, lowering->node->settings.axis, parts[0].array.rank);
    return concatenate(lowering, parts, count, axis, add_node_output);
}

/* Pads `axis` of `region` with `count` elements, before or `after` the `size` elements that start
 * at index `first`. Padding that is longer than one repetition is copied from earlier padding, in
 * pieces that double. */
static void fill_border(struct lowering *lowering, enum pad_mode mode, struct value region,
                        int axis, int64_t first, int64_t size, int64_t count, bool after,
                        struct value constant)
{
    if (count > 0 && mode != PAD_CONSTANT && !size)
        FAIL_LOWERING(lowering,
                      "padding is %" PRId64
                      " on axis %d, but the pad mode allows at most 0 for size 0",
                      count, axis);
    mode = mode != PAD_CONSTANT && size == 1 ? PAD_EDGE : mode;
    while (count > 0) {
        int64_t last = first + size - 1;
        int64_t length = mode == PAD_CONSTANT || mode == PAD_EDGE
                             ? count
                             : min64(count, size - (mode == PAD_REFLECT));
        struct value border = slice_value(region, axis, after ? last + 1 : first - length, length),
                     source;
        if (mode == PAD_CONSTANT) {
            source = broadcast_to(lowering, constant, &border.array);
        } else if (mode == PAD_WRAP) {
            source = slice_value(region, axis, after ? first : last + 1 - length, length);
        } else if (mode == PAD_EDGE) {
            source = slice_value(region, axis, after ? last : first, length);
            source.array.strides[axis] = 0;
        } else {
            source = slice_value(region, axis, after ? last - 1 : first + length, length);
            source.array.strides[axis] *= -1;
        }
        emit_copy(lowering, source, border);
        first -= after ? 0 : length;
        size += length;
        count -= length;
    }
}

static struct value get_pad_value(struct lowering *lowering, enum dtype dtype)
{
    struct value input = get_input(lowering, 2);
    if (!input.array.dtype || !tensor_desc_count_elements(&input.array))
        return emit_scalar(lowering, dtype, 0);
    if (tensor_desc_count_elements(&input.array) > 1)
        FAIL_LOWERING(lowering, "the pad value has shape %s, but must have one element",
                      tensor_desc_format_shape(&input.array).text);
    return emit_reshape(lowering, cast_input(lowering, 2, dtype), (struct tensor_desc){});
}

static struct value pad(struct lowering *lowering, enum pad_mode mode, struct value x,
                        const int64_t *before, const int64_t *after, struct value constant,
                        value_allocator *allocate)
{
    struct tensor_desc shape = x.array;
    bool is_all_padding = false;
    for (int axis = 0; axis < shape.rank; axis++) {
        int64_t cropped_size = shape.shape[axis] + min64(before[axis], 0) + min64(after[axis], 0);
        int64_t padded_size = shape.shape[axis] + before[axis] + after[axis];
        /* A constant can be cropped from the padding on the other side. */
        is_all_padding |= cropped_size < 0;
        if (padded_size < 0 || (cropped_size < 0 && mode != PAD_CONSTANT))
            FAIL_LOWERING(lowering,
                          "pads %" PRId64 " and %" PRId64 " crop more than the %" PRId64
                          " elements of axis %d",
                          before[axis], after[axis], shape.shape[axis], axis);
        if (!is_all_padding)
            x = slice_value(x, axis, -min64(before[axis], 0), cropped_size);
        shape.shape[axis] = padded_size;
    }
    if (is_all_padding) {
        shape = make_dense(lowering, shape);
        return broadcast_to(lowering, constant, &shape);
    }
    if (tensor_desc_shapes_equal(&shape, &x.array))
        return x;

    struct value result = allocate(lowering, make_dense_like(lowering, shape, &x.array)),
                 region = result;
    for (int axis = 0; axis < shape.rank; axis++)
        region = slice_value(region, axis, max64(before[axis], 0), x.array.shape[axis]);
    emit_copy(lowering, x, region);
    /* Each axis also pads the borders of the previous axes, which fills the corners. */
    for (int axis = 0; axis < shape.rank; axis++) {
        int64_t first = max64(before[axis], 0), size = x.array.shape[axis];
        region = slice_value(region, axis, size ? -first : 0, shape.shape[axis]);
        fill_border(lowering, mode, region, axis, first, size, first, false, constant);
        fill_border(lowering, mode, region, axis, first, size, after[axis], true, constant);
    }
    return result;
}

struct value emit_pad(struct lowering *lowering, struct value x, const int64_t *before,
                      const int64_t *after, struct value constant)
{
    return pad(lowering, PAD_CONSTANT, x, before, after, constant, add_temporary);
}

struct value lower_pad(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0);
    if (lowering->graph->uses[lowering->node->inputs[0]].is_numbers &&
        get_input(lowering, 2).array.dtype == DTYPE_F32)
        x = emit_cast(lowering, x, DTYPE_F32);
    struct integer_list pads = read_integers(lowering, 1, "pads");
    struct integer_list axes = read_axes_or_default(lowering, 3, x.array.rank, x.array.rank);
    if (pads.count != 2 * axes.count)
        FAIL_LOWERING(lowering, "pads has %d values, but needs %d: two for each of %d axes",
                      pads.count, 2 * axes.count, axes.count);
    int64_t before[MAX_RANK] = {}, after[MAX_RANK] = {};
    for (int i = 0; i < axes.count; i++) {
        before[axes.values[i]] = pads.values[i];
        after[axes.values[i]] = pads.values[axes.count + i];
    }
    return pad(lowering, lowering->node->settings.pad_mode, x, before, after,
               get_pad_value(lowering, x.array.dtype), add_node_output);
}
