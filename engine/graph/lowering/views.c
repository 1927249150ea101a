/* Lowers the nodes that only read or change the shape, strides or offset of their input. */
#include "engine/graph/lowering/emit.h"

struct value lower_shape(struct lowering *lowering)
{
    const struct tensor_desc input = get_input(lowering, 0).array;
    void *sizes;
    struct value shape = emit_constant(lowering, DTYPE_I64, SHAPE(input.rank), &sizes);
    for (int i = 0; i < input.rank; i++)
        ((int64_t *)sizes)[i] = input.shape[i];
    return shape;
}

static int64_t clamp_int64(int64_t value, int64_t low, int64_t high)
{
    return min64(max64(value, low), high);
}

static struct value slice_with_step(struct value x, int axis, int64_t start, int64_t end,
                                    int64_t step)
{
    int64_t size = x.array.shape[axis], is_reversed = step < 0;
    start = clamp_int64(start < 0 ? start + size : start, 0, size - is_reversed);
    end = clamp_int64(end < 0 ? end + size : end, -is_reversed, size - is_reversed);
    int64_t count = is_reversed ? ceil_div(max64(start - end, 0), -step)
                                : ceil_div(max64(end - start, 0), step);
    struct value slice = slice_value(x, axis, start, count);
    slice.array.strides[axis] *= count > 1 ? step : 1;
    return slice;
}

struct value lower_slice(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0);
    struct integer_list starts = read_integers(lowering, 1, "starts"),
                        ends = read_integers(lowering, 2, "ends");
    struct integer_list axes = read_axes_or_default(lowering, 3, x.array.rank, starts.count),
                        steps = read_integers(lowering, 4, "steps");
    if (starts.count != axes.count || ends.count != axes.count ||
        (steps.count && steps.count != axes.count))
        FAIL_LOWERING(lowering,
                      "starts, ends, axes and steps have %d, %d, %d and %d values, but the "
                      "counts must be equal; steps may be omitted",
                      starts.count, ends.count, axes.count, steps.count);
    for (int i = 0; i < axes.count; i++) {
        if (steps.count && !steps.values[i])
            FAIL_LOWERING(lowering, "steps[%d] is 0, but must be nonzero", i);
        x = slice_with_step(x, (int)axes.values[i], starts.values[i], ends.values[i],
                            steps.count ? steps.values[i] : 1);
    }
    return x;
}

struct value lower_split(struct lowering *lowering)
{
    const struct node_settings *settings = &lowering->node->settings;
    struct value x = get_input(lowering, 0);
    int axis = normalize_axis(lowering, settings->axis, x.array.rank);
    struct integer_list sizes = read_integers(lowering, 1, "sizes");
    int part_count = sizes.count ? sizes.count : settings->parts;
    if (settings->part < 0 || settings->part >= part_count)
        FAIL_LOWERING(lowering,
                      "part is %d, but must be at least 0 and less than the number of parts, %d",
                      settings->part, part_count);
    int64_t size = x.array.shape[axis], count = ceil_div(size, part_count), total = 0;
    int64_t first = min64(settings->part * count, size);
    count = min64(count, size - first);
    for (int i = 0; i < sizes.count; total += sizes.values[i++]) {
        if (sizes.values[i] < 0)
            FAIL_LOWERING(lowering, "sizes[%d] is %" PRId64 ", but must be at least 0", i,
                          sizes.values[i]);
        if (i == settings->part) {
            first = total;
            count = sizes.values[i];
        }
    }
    if (sizes.count && total != size)
        FAIL_LOWERING(lowering, "sizes add up to %" PRId64 ", but axis %d has size %" PRId64, total,
                      axis, size);
    return slice_value(x, axis, first, count);
}

struct value lower_transpose(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0);
    int rank = x.array.rank, order[MAX_RANK] = {};
    struct integer_list axes = read_axes(lowering, 1, rank);
    if (axes.count && axes.count != rank)
        FAIL_LOWERING(lowering, "the permutation has %d axes, but x has %d", axes.count, rank);
    for (int i = 0; i < rank; i++)
        order[i] = axes.count ? (int)axes.values[i] : rank - 1 - i;
    return permute_value(x, order);
}

struct tensor_desc read_shape(struct lowering *lowering, int index, const char *name)
{
    struct integer_list sizes = read_integers(lowering, index, name);
    if (sizes.count > MAX_RANK)
        FAIL_LOWERING(lowering, "%s has %d axes; the limit is %d", name, sizes.count, MAX_RANK);
    struct tensor_desc shape = {.rank = sizes.count};
    for (int i = 0; i < sizes.count; i++)
        shape.shape[i] = sizes.values[i];
    return shape;
}

struct value lower_expand(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0);
    struct tensor_desc shape = read_shape(lowering, 1, "shape");
    shape = broadcast_shapes(lowering, &shape, &x.array);
    return broadcast_to(lowering, x, &shape);
}

struct value lower_reshape(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0);
    struct tensor_desc shape = read_shape(lowering, 1, "shape");
    int inferred_axis = -1;
    for (int i = 0; i < shape.rank; i++) {
        if (!shape.shape[i] && !lowering->node->settings.allow_zero && i < x.array.rank) {
            shape.shape[i] = x.array.shape[i];
        } else if (shape.shape[i] == -1 && inferred_axis < 0) {
            shape.shape[i] = 1;
            inferred_axis = i;
        }
    }
    shape = make_dense(lowering, shape);
    if (inferred_axis >= 0 && !tensor_desc_count_elements(&shape))
        FAIL_LOWERING(lowering,
                      "shape[%d] is -1, but cannot be inferred, because another size is 0",
                      inferred_axis);
    if (inferred_axis >= 0)
        shape.shape[inferred_axis] =
            tensor_desc_count_elements(&x.array) / tensor_desc_count_elements(&shape);
    return emit_reshape(lowering, x, shape);
}

struct value lower_flatten(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0);
    int axis = lowering->node->settings.axis;
    if (axis != x.array.rank)
        axis = normalize_axis(lowering, axis, x.array.rank);
    struct tensor_desc shape = SHAPE(1, 1);
    for (int i = 0; i < x.array.rank; i++)
        shape.shape[i >= axis] *= x.array.shape[i];
    return emit_reshape(lowering, x, shape);
}

struct value lower_squeeze(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0);
    unsigned mask = get_axis_mask(read_axes(lowering, 1, x.array.rank));
    struct tensor_desc shape = {};
    for (int i = 0; i < x.array.rank; i++) {
        int64_t size = x.array.shape[i];
        if (mask >> i & 1 && size != 1)
            FAIL_LOWERING(lowering, "axis %d has size %" PRId64 ", but must have size 1", i, size);
        if (mask ? !(mask >> i & 1) : size != 1)
            shape.shape[shape.rank++] = size;
    }
    return emit_reshape(lowering, x, shape);
}

struct value lower_unsqueeze(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0);
    struct integer_list axes = read_integers(lowering, 1, "axes");
    struct tensor_desc shape = {.rank = x.array.rank + axes.count};
    if (shape.rank > MAX_RANK)
        FAIL_LOWERING(lowering, "the result has %d axes; the limit is %d", shape.rank, MAX_RANK);
    unsigned mask = get_axis_mask(normalize_axes(lowering, axes, shape.rank));
    for (int i = 0, next = 0; i < shape.rank; i++)
        shape.shape[i] = mask >> i & 1 ? 1 : x.array.shape[next++];
    return emit_reshape(lowering, x, shape);
}
