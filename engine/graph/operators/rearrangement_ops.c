/* Lowers the operators that repeat or reorder elements. */
#include "engine/graph/lowering/emit.h"

/* Returns `count` copies of `x`, concatenated along `axis`. */
static struct value repeat_along_axis(struct lowering *lowering, struct value x, int axis,
                                      int64_t count)
{
    struct tensor_desc shape = x.array;
    if (shape.shape[axis] == 1) {
        shape.shape[axis] = count;
        return broadcast_to(lowering, x, &shape);
    }
    /* The copies need one more axis, so at the limit the others are merged. */
    if (shape.rank == MAX_RANK) {
        struct tensor_desc merged = SHAPE(1, 1);
        for (int i = 0; i < shape.rank; i++)
            merged.shape[i >= axis] *= shape.shape[i];
        x = emit_reshape(lowering, x, merged);
    }
    const int copy_axis = shape.rank == MAX_RANK ? 1 : axis;
    struct value copies = insert_axis(lowering, x, copy_axis);
    struct tensor_desc repeated = copies.array;
    repeated.shape[copy_axis] = count;
    copies = broadcast_to(lowering, copies, &repeated);
    shape.shape[axis] *= count;
    return emit_reshape(lowering, copies, shape);
}

struct value lower_tile(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0);
    struct integer_list repeats = read_integers(lowering, 1, "repeats");
    if (repeats.count != x.array.rank)
        FAIL_LOWERING(lowering, "repeats has %d values, but x has %d axes", repeats.count,
                      x.array.rank);
    for (int axis = x.array.rank - 1; axis >= 0; axis--)
        if (repeats.values[axis] != 1)
            x = repeat_along_axis(lowering, x, axis, repeats.values[axis]);
    return x;
}

struct value lower_center_crop_pad(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0);
    struct integer_list sizes = read_integers(lowering, 1, "shape"),
                        axes = read_axes_or_default(lowering, 2, x.array.rank, x.array.rank);
    if (sizes.count != axes.count)
        FAIL_LOWERING(lowering, "shape has %d values, but there are %d axes", sizes.count,
                      axes.count);
    int64_t before[MAX_RANK] = {}, after[MAX_RANK] = {};
    for (int i = 0; i < axes.count; i++) {
        int64_t growth = sizes.values[i] - x.array.shape[axes.values[i]];
        before[axes.values[i]] = growth / 2;
        after[axes.values[i]] = growth - growth / 2;
    }
    return emit_pad(lowering, x, before, after, emit_scalar(lowering, x.array.dtype, 0));
}

struct value lower_reverse_sequence(struct lowering *lowering)
{
    const struct value x = get_input(lowering, 0), lengths = get_input_as(lowering, 1, DTYPE_I64);
    const int64_t time_axis = get_integer_attribute(lowering, "time_axis", 0),
                  batch_axis = get_integer_attribute(lowering, "batch_axis", 1);
    if (x.array.rank < 2 || (uint64_t)time_axis > 1 || batch_axis != 1 - time_axis)
        FAIL_LOWERING(lowering,
                      "time_axis and batch_axis must be the first two axes of x, in any order");
    struct value sequences = move_axis(x, (int)batch_axis, 0);
    const int64_t batch_size = sequences.array.shape[0], step_count = sequences.array.shape[1];
    struct value ends = emit_reshape(lowering, lengths, SHAPE(batch_size, 1)),
                 steps = emit_iota(lowering, step_count);
    struct value mirrored = emit_with_scalar(
        lowering, AUX_OP_SUBTRACT, emit_binary(lowering, AUX_OP_SUBTRACT, ends, steps), 1);
    steps = emit_where(lowering, emit_binary(lowering, AUX_OP_LESS, steps, ends), mirrored, steps);
    /* With the steps outermost, a length beyond the sequence gives an index that is out of range.
     */
    struct value rows = emit_binary(
        lowering, AUX_OP_ADD,
        emit_with_scalar(lowering, AUX_OP_MULTIPLY,
                         emit_with_scalar(lowering, AUX_OP_MINIMUM, steps, (double)step_count),
                         (double)batch_size),
        insert_axis(lowering, emit_iota(lowering, batch_size), 1));
    sequences = move_axis(sequences, 1, 0);
    struct tensor_desc flat = {.rank = x.array.rank - 1, .shape = {step_count * batch_size}};
    for (int i = 1; i < flat.rank; i++)
        flat.shape[i] = x.array.shape[i + 1];
    return move_axis(emit_gather(lowering, emit_reshape(lowering, sequences, flat), rows, 0), 0,
                     (int)batch_axis);
}
