/* Lowers GridSample to a weighted sum of gathered pixels, and AffineGrid to a matmul. */
#include "engine/graph/lowering/emit.h"

enum { MAX_TAPS = 4 };
/* Pixel positions are computed in float32. */
static constexpr int64_t MAX_SAMPLED_AXIS_SIZE = INT64_C(1) << 22;

/* The pixels on one axis that each output reads. */
struct axis_taps {
    int count;
    struct value index[MAX_TAPS];                       /* int64, and valid for any grid */
    struct value weight[MAX_TAPS], is_inside[MAX_TAPS]; /* absent if always 1 */
};

static struct value multiply_add(struct lowering *lowering, struct value x, double factor,
                                 double addend)
{
    return emit_with_scalar(lowering, AUX_OP_ADD,
                            emit_with_scalar(lowering, AUX_OP_MULTIPLY, x, factor), addend);
}

/* Returns `function` of `a` and `b`, or the one of them that is present. */
static struct value combine(struct lowering *lowering, enum aux_op_function function,
                            struct value a, struct value b)
{
    return !a.array.dtype ? b : !b.array.dtype ? a : emit_binary(lowering, function, a, b);
}

static struct value clamp(struct lowering *lowering, struct value x, int64_t high)
{
    return emit_with_scalar(lowering, AUX_OP_MINIMUM,
                            emit_with_scalar(lowering, AUX_OP_MAXIMUM, x, 0), (double)high);
}

/* Reflects the whole-number `position` into an axis of `size`, about the centers of its end pixels
 * if `aligns_corners`, and otherwise about their edges. */
static struct value reflect(struct lowering *lowering, struct value position, int64_t size,
                            bool aligns_corners)
{
    const double period = (double)max64(2 * (size - aligns_corners), 1);
    struct value periods = emit_unary(lowering, AUX_OP_FLOOR,
                                      emit_with_scalar(lowering, AUX_OP_DIVIDE, position, period));
    position = emit_binary(lowering, AUX_OP_SUBTRACT, position,
                           emit_with_scalar(lowering, AUX_OP_MULTIPLY, periods, period));
    return emit_binary(lowering, AUX_OP_MINIMUM, position,
                       multiply_add(lowering, position, -1, period - !aligns_corners));
}

/* Returns the cubic convolution kernel, with a = -0.75, at a `distance` from 0 to 1 if `is_near`,
 * and otherwise from 1 to 2. */
static struct value emit_cubic_weight(struct lowering *lowering, struct value distance,
                                      bool is_near)
{
    static const double coefficients[2][4] = {{-0.75, 3.75, -6, 3}, {1.25, -2.25, 0, 1}};
    struct value sum =
        multiply_add(lowering, distance, coefficients[is_near][0], coefficients[is_near][1]);
    for (int i = 2; i < 4; i++)
        sum = emit_with_scalar(lowering, AUX_OP_ADD,
                               emit_binary(lowering, AUX_OP_MULTIPLY, sum, distance),
                               coefficients[is_near][i]);
    return sum;
}

static struct axis_taps find_taps(struct lowering *lowering, struct value coordinate, int64_t size)
{
    static const int tap_counts[] = {2, 2, 1, 4, 4}; /* by mode */
    const bool aligns_corners = get_integer_attribute(lowering, "align_corners", 0);
    struct axis_taps taps = {.count = tap_counts[get_choice_attribute(lowering, "mode")]};
    if (size < 1 || size > MAX_SAMPLED_AXIS_SIZE)
        FAIL_LOWERING(lowering, "a spatial axis has size %" PRId64 ", but must be from 1 to 2^22",
                      size);
    coordinate = multiply_add(lowering, emit_with_scalar(lowering, AUX_OP_ADD, coordinate, 1),
                              (double)(size - aligns_corners) / 2, aligns_corners ? 0 : -0.5);
    struct value base =
        emit_unary(lowering, taps.count == 1 ? AUX_OP_ROUND : AUX_OP_FLOOR, coordinate);
    struct value fraction = emit_binary(lowering, AUX_OP_SUBTRACT, coordinate, base);
    for (int i = 0; i < taps.count; i++) {
        const int offset = i - (taps.count - 1) / 2;
        struct value position = emit_with_scalar(lowering, AUX_OP_ADD, base, offset);
        if (attribute_equals(lowering, "padding_mode", "reflection"))
            position = reflect(lowering, position, size, aligns_corners);
        struct value clamped = clamp(lowering, position, size - 1);
        if (!get_choice_attribute(lowering, "padding_mode"))
            taps.is_inside[i] = emit_binary(lowering, AUX_OP_EQUAL, position, clamped);
        taps.index[i] = clamp(lowering, emit_cast(lowering, clamped, DTYPE_I64), size - 1);
        struct value distance = offset > 0 ? multiply_add(lowering, fraction, -1, offset)
                                           : multiply_add(lowering, fraction, 1, -offset);
        if (taps.count > 1)
            taps.weight[i] =
                taps.count == 2 ? multiply_add(lowering, distance, -1, 1)
                                : emit_cubic_weight(lowering, distance, offset == 0 || offset == 1);
    }
    return taps;
}

struct value lower_grid_sample(struct lowering *lowering)
{
    const struct value x = get_float_input(lowering, 0),
                       grid = convert_to_float32(lowering, get_float_input(lowering, 1));
    const int rank = x.array.rank, axis_count = rank - AXIS_D;
    if (axis_count < 1 || axis_count > SPATIAL_RANK || grid.array.rank != rank ||
        grid.array.shape[0] != x.array.shape[0] || grid.array.shape[rank - 1] != axis_count)
        FAIL_LOWERING(lowering,
                      "x has shape %s and grid %s, but they need the same batch size, 1 to 3 "
                      "spatial axes, and a coordinate for each",
                      tensor_desc_format_shape(&x.array).text,
                      tensor_desc_format_shape(&grid.array).text);
    struct axis_taps taps[SPATIAL_RANK];
    int64_t pixel_count = x.array.shape[0];
    int term_count = 1;
    /* Like the grid's coordinates, it has a last axis of size 1. */
    struct value image_index = emit_iota(lowering, x.array.shape[0]);
    for (int i = 1; i < rank; i++)
        image_index = insert_axis(lowering, image_index, i);
    for (int i = 0; i < axis_count; i++) {
        taps[i] = find_taps(lowering, slice_value(grid, rank - 1, axis_count - 1 - i, 1),
                            x.array.shape[AXIS_D + i]);
        pixel_count *= x.array.shape[AXIS_D + i];
        term_count *= taps[i].count;
    }
    struct value pixels =
        emit_reshape(lowering, move_axis(convert_to_float32(lowering, x), AXIS_C, rank - 1),
                     SHAPE(pixel_count, x.array.shape[AXIS_C]));
    struct tensor_desc index_shape = grid.array;
    index_shape.rank--;
    struct value sum = {};
    for (int term = 0; term < term_count; term++) {
        struct value index = image_index, weight = {}, is_inside = {};
        for (int i = 0, rest = term; i < axis_count; rest /= taps[i++].count) {
            const int tap = rest % taps[i].count;
            index = emit_with_scalar(lowering, AUX_OP_MULTIPLY, index,
                                     (double)x.array.shape[AXIS_D + i]);
            index = emit_binary(lowering, AUX_OP_ADD, index, taps[i].index[tap]);
            weight = combine(lowering, AUX_OP_MULTIPLY, weight, taps[i].weight[tap]);
            is_inside = combine(lowering, AUX_OP_AND, is_inside, taps[i].is_inside[tap]);
        }
        struct value sample =
            emit_gather(lowering, pixels, emit_reshape(lowering, index, index_shape), 0);
        if (is_inside.array.dtype)
            sample = emit_where(lowering, is_inside, sample, emit_scalar(lowering, DTYPE_F32, 0));
        sum =
            combine(lowering, AUX_OP_ADD, sum, combine(lowering, AUX_OP_MULTIPLY, sample, weight));
    }
    return move_axis(emit_cast(lowering, sum, x.array.dtype), rank - 1, AXIS_C);
}

struct value lower_affine_grid(struct lowering *lowering)
{
    const struct value theta = get_float_input(lowering, 0);
    const struct tensor_desc size = make_dense(lowering, read_shape(lowering, 1, "size"));
    const int axis_count = size.rank - AXIS_D;
    if (axis_count < 2 || axis_count > SPATIAL_RANK ||
        !tensor_desc_shapes_equal(&theta.array, &SHAPE(size.shape[0], axis_count, axis_count + 1)))
        FAIL_LOWERING(lowering,
                      "theta has shape %s and size is %s, but they must be [N, 2, 3] and [N, C, H, "
                      "W], or [N, 3, 4] and [N, C, D, H, W]",
                      tensor_desc_format_shape(&theta.array).text,
                      tensor_desc_format_shape(&size).text);
    const bool aligns_corners = get_integer_attribute(lowering, "align_corners", 0);
    struct tensor_desc shape = {.rank = size.rank, .shape = {1}};
    int64_t pixel_count = 1;
    for (int i = 0; i < axis_count; i++)
        pixel_count *= shape.shape[1 + i] = size.shape[AXIS_D + i];
    shape.shape[size.rank - 1] = 1;
    struct value coordinates[SPATIAL_RANK + 1];
    coordinates[axis_count] = broadcast_to(lowering, emit_scalar(lowering, DTYPE_F32, 1), &shape);
    for (int i = 0; i < axis_count; i++) {
        const int64_t count = shape.shape[axis_count - i];
        const double step = 2.0 / (double)max64(count - aligns_corners, 1);
        struct value line =
            multiply_add(lowering, emit_cast(lowering, emit_iota(lowering, count), DTYPE_F32), step,
                         aligns_corners ? -1 : step / 2 - 1);
        for (int k = 0; k <= i; k++)
            line = insert_axis(lowering, line, 1);
        coordinates[i] = broadcast_to(lowering, line, &shape);
    }
    struct value points =
        emit_reshape(lowering, emit_concat(lowering, coordinates, axis_count + 1, size.rank - 1),
                     SHAPE(pixel_count, axis_count + 1));
    shape.shape[0] = size.shape[0];
    shape.shape[size.rank - 1] = axis_count;
    struct value grid =
        emit_matmul(lowering, points, move_axis(convert_to_float32(lowering, theta), 2, 1));
    return emit_cast(lowering, emit_reshape(lowering, grid, shape), theta.array.dtype);
}
