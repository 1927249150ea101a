/* Lowers resize to tables of source positions and weights, so that kernels need not implement the
 * modes. Nearest and linear interpolation of images is one resampling layer. Any other case is a
 * gather and a weighted sum for each axis. */
#include <math.h>

#include "engine/graph/lowering/axis_layers.h"

static constexpr int64_t MAX_RESIZED_AXIS_SIZE = INT64_C(1) << 24;

/* An axis's scale. Where both terms are integers, one division gives a source coordinate, so a
 * coordinate that is an integer or halfway between two is exact. */
struct ratio {
    double numerator, denominator;
};

/* Returns the first convergent of the positive `scale` that rounds to the same float32, such as 3/5
 * for 0.6F. */
static struct ratio recover_ratio(double scale)
{
    struct ratio previous = {1, 0}, ratio = {floor(scale), 1};
    for (double remainder = scale; (float)(ratio.numerator / ratio.denominator) != (float)scale;) {
        remainder = 1 / (remainder - floor(remainder));
        struct ratio next = {floor(remainder) * ratio.numerator + previous.numerator,
                             floor(remainder) * ratio.denominator + previous.denominator};
        previous = ratio;
        ratio = next;
    }
    return ratio;
}

/* Extends enum coordinates with the modes that only the operator has. */
enum { COORDINATES_SYMMETRIC = COORDINATES_COUNT, COORDINATES_CROP, COORDINATES_TF_NEAREST };

struct resized_axis {
    int64_t from, to;
    struct ratio scale;
    double crop_begin, crop_end; /* as fractions of the axis */
};

struct resize {
    enum interpolation interpolation;
    int coordinates;
    bool is_cubic, antialiases, excludes_outside;
    double cubic_coefficient, extrapolation_value;
    struct resized_axis axes[MAX_RANK];
};

static bool is_nearest(const struct resize *resize)
{
    return resize->interpolation != INTERPOLATION_LINEAR;
}

static double compute_source_coordinate(const struct resize *resize, int axis_index, int64_t index)
{
    const struct resized_axis *axis = &resize->axes[axis_index];
    const double position = (double)index, from = (double)axis->from, to = (double)axis->to;
    const double center = (position + 0.5) * axis->scale.denominator / axis->scale.numerator;
    switch (resize->coordinates) {
    case COORDINATES_ALIGN_CORNERS:
        return to > 1 ? position * (from - 1) / (to - 1) : 0;
    case COORDINATES_PYTORCH_HALF_PIXEL:
        return to > 1 ? center - 0.5 : 0;
    case COORDINATES_ASYMMETRIC:
        return position * axis->scale.denominator / axis->scale.numerator;
    case COORDINATES_SYMMETRIC:
        return (from - to * axis->scale.denominator / axis->scale.numerator) / 2 + center - 0.5;
    case COORDINATES_CROP:
        return axis->crop_begin * (from - 1) + (to > 1 ? position : 1) *
                                                   (axis->crop_end - axis->crop_begin) *
                                                   (from - 1) / (to > 1 ? to - 1 : 2);
    case COORDINATES_TF_NEAREST:
        return center;
    default:
        return center - 0.5;
    }
}

static bool is_unchanged(const struct resize *resize, int axis_index)
{
    const struct resized_axis *axis = &resize->axes[axis_index];
    return axis->from == axis->to && axis->scale.numerator == axis->scale.denominator &&
           axis->crop_begin == 0 && axis->crop_end == 1;
}

static struct resample_entry make_resample_entry(const struct resize *resize, int axis,
                                                 int64_t index)
{
    double coordinate = fmin(fmax(compute_source_coordinate(resize, axis, index), 0),
                             (double)(resize->axes[axis].from - 1));
    if (is_unchanged(resize, axis))
        return (struct resample_entry){(int32_t)index, 0};
    switch (resize->interpolation) {
    case INTERPOLATION_LINEAR:
        return (struct resample_entry){(int32_t)coordinate,
                                       (float)(coordinate - floor(coordinate))};
    case INTERPOLATION_ROUND_PREFER_FLOOR:
        return (struct resample_entry){(int32_t)ceil(coordinate - 0.5), 0};
    case INTERPOLATION_ROUND_PREFER_CEIL:
        return (struct resample_entry){(int32_t)floor(coordinate + 0.5), 0};
    case INTERPOLATION_FLOOR:
        return (struct resample_entry){(int32_t)coordinate, 0};
    default:
        return (struct resample_entry){(int32_t)ceil(coordinate), 0};
    }
}

/* Resizes the float32 `x`, of which axis 0 and `channel_axis` are unchanged, in one layer. */
static struct value resample_image(struct lowering *lowering, const struct resize *resize,
                                   struct value x, int channel_axis)
{
    struct layer layer = make_aux_op_layer(AUX_OP_RESAMPLE, AUX_OP_IDENTITY);
    layer.operand[SLOT_A] = ensure_channels_last(lowering, move_axis(x, channel_axis, AXIS_C));
    struct tensor_desc shape = layer.operand[SLOT_A].array;
    const int first_axis = channel_axis == AXIS_C ? AXIS_D : AXIS_C;
    int64_t next = ACTIVATION_RANK - shape.rank, count = next;
    for (int i = AXIS_D; i < shape.rank; i++)
        count += shape.shape[i] = resize->axes[first_axis + i - AXIS_D].to;
    void *entries;
    layer.operand[SLOT_B] = emit_constant(lowering, DTYPE_F32, SHAPE(count * 2), &entries);
    for (int i = AXIS_D; i < shape.rank; i++)
        for (int64_t index = 0; index < shape.shape[i]; index++)
            ((struct resample_entry *)entries)[next++] =
                make_resample_entry(resize, first_axis + i - AXIS_D, index);
    shape = make_channels_last(lowering, shape);
    layer.operand[SLOT_OUT] =
        (channel_axis == AXIS_C ? add_node_output : add_temporary)(lowering, shape);
    struct value result = add_layer(lowering, &layer);
    return channel_axis == AXIS_C ? result : move_axis(result, AXIS_C, channel_axis);
}

/* Returns the weight of an input at `distance` from the source coordinate. */
static double evaluate_filter(const struct resize *resize, double distance)
{
    const double a = resize->cubic_coefficient, d = fabs(distance);
    return !resize->is_cubic ? fmax(1 - d, 0)
           : d <= 1          ? ((a + 2) * d - (a + 3)) * d * d + 1
           : d < 2           ? (((d - 5) * d + 8) * d - 4) * a
                             : 0;
}

/* Fills the `tap_count` source indices and weights of output `index`. The filter is stretched by
 * 1 / `filter_scale`. */
static void fill_taps(const struct resize *resize, int axis, int64_t index, double filter_scale,
                      int64_t tap_count, int64_t *indices, float *weights)
{
    const double last = (double)(resize->axes[axis].from - 1);
    const double coordinate =
        fmin(fmax(compute_source_coordinate(resize, axis, index), -1), last + 1);
    const double first = floor(coordinate) + 1 - (double)tap_count / 2;
    double total = 0;
    for (int64_t tap = 0; tap < tap_count; tap++) {
        double source = first + (double)tap, clamped = fmin(fmax(source, 0), last);
        weights[tap] = resize->excludes_outside && source != clamped
                           ? 0
                           : (float)evaluate_filter(resize, (source - coordinate) * filter_scale);
        indices[tap] = (int64_t)(weights[tap] ? clamped : fmin(fmax(round(coordinate), 0), last));
        total += weights[tap];
    }
    for (int64_t tap = 0; total && tap < tap_count; tap++)
        weights[tap] = (float)(weights[tap] / total);
}

static struct value resize_axis(struct lowering *lowering, const struct resize *resize,
                                struct value x, int axis)
{
    const struct resized_axis *sizes = &resize->axes[axis];
    void *index_data, *weight_data;
    if (is_nearest(resize)) {
        struct value indices = emit_constant(lowering, DTYPE_I64, SHAPE(sizes->to), &index_data);
        for (int64_t i = 0; i < sizes->to; i++)
            ((int64_t *)index_data)[i] = make_resample_entry(resize, axis, i).low;
        return emit_gather(lowering, x, indices, axis);
    }
    double filter_scale =
        resize->antialiases ? fmin(sizes->scale.numerator / sizes->scale.denominator, 1) : 1;
    int64_t tap_count = 2 * (int64_t)ceil((resize->is_cubic ? 2 : 1) / filter_scale);
    struct value indices =
        emit_constant(lowering, DTYPE_I64, SHAPE(sizes->to, tap_count), &index_data);
    struct value weights = emit_constant(lowering, DTYPE_F32, indices.array, &weight_data);
    for (int64_t i = 0; i < sizes->to; i++)
        fill_taps(resize, axis, i, filter_scale, tap_count, (int64_t *)index_data + i * tap_count,
                  (float *)weight_data + i * tap_count);
    struct value terms = emit_gather(lowering, x, indices, axis);
    terms = emit_binary(lowering, AUX_OP_MULTIPLY, terms,
                        append_axes(weights, terms.array.rank - axis));
    return emit_reduce(lowering, AUX_OP_ADD, terms, 1U << (axis + 1), false);
}

/* Replaces the outputs whose source coordinate on `axis` is outside the input. */
static struct value extrapolate(struct lowering *lowering, const struct resize *resize,
                                struct value x, int axis)
{
    void *data;
    struct value is_inside =
        emit_constant(lowering, DTYPE_BOOL, SHAPE(resize->axes[axis].to), &data);
    for (int64_t i = 0; i < resize->axes[axis].to; i++) {
        float coordinate = (float)compute_source_coordinate(resize, axis, i);
        ((bool *)data)[i] = coordinate >= 0 && coordinate <= (float)(resize->axes[axis].from - 1);
    }
    is_inside = append_axes(is_inside, x.array.rank - axis);
    return emit_where(lowering, is_inside, x,
                      emit_scalar(lowering, x.array.dtype, resize->extrapolation_value));
}

/* Returns the axis that resample_image can take as the channels, or 0 if it does not apply. */
static int find_channel_axis(const struct resize *resize, const struct tensor_desc *x)
{
    if (x->dtype != DTYPE_F32 || x->rank < 3 || x->rank > ACTIVATION_RANK || resize->is_cubic ||
        resize->antialiases || resize->coordinates == COORDINATES_CROP || !is_unchanged(resize, 0))
        return 0;
    return is_unchanged(resize, AXIS_C)        ? AXIS_C
           : is_unchanged(resize, x->rank - 1) ? x->rank - 1
                                               : 0;
}

static struct value emit_resize(struct lowering *lowering, const struct resize *resize,
                                struct value x)
{
    const enum dtype dtype = x.array.dtype;
    const int rank = x.array.rank;
    if (!is_nearest(resize) || dtype_is_half(dtype))
        x = convert_to_float32(lowering, x);
    const int channel_axis = find_channel_axis(resize, &x.array);
    if (channel_axis)
        x = resample_image(lowering, resize, x, channel_axis);
    for (int axis = 0; !channel_axis && axis < rank; axis++)
        if (!is_unchanged(resize, axis))
            x = resize_axis(lowering, resize, x, axis);
    for (int axis = 0; resize->coordinates == COORDINATES_CROP && axis < rank; axis++)
        if (!is_unchanged(resize, axis))
            x = extrapolate(lowering, resize, x, axis);
    return dtype_is_integer(dtype) && x.array.dtype != dtype
               ? emit_saturating_cast(lowering, x, dtype, (struct value){})
               : emit_cast(lowering, x, dtype);
}

/* Returns the one scale that fits the requested `sizes`, under keep_aspect_ratio_policy. */
static struct ratio find_common_scale(const struct tensor_desc *x, struct integer_list axes,
                                      struct integer_list sizes, bool is_minimum)
{
    struct ratio scale = {};
    for (int i = 0; i < axes.count; i++) {
        struct ratio other = {(double)sizes.values[i], (double)x->shape[axes.values[i]]};
        if (!i || (other.numerator * scale.denominator < scale.numerator * other.denominator) ==
                      is_minimum)
            scale = other;
    }
    return scale;
}

/* Sets the sizes and scales of all axes of `x`. One of `scales` and `sizes` has a value for each of
 * `axes`. */
static void set_axes(struct lowering *lowering, struct resize *resize, const struct tensor_desc *x,
                     struct integer_list axes, struct number_list scales, struct integer_list sizes)
{
    if (scales.count + sizes.count != axes.count || (scales.count && sizes.count))
        FAIL_LOWERING(lowering,
                      "there are %d scales and %d sizes, but %d of exactly one kind are required",
                      scales.count, sizes.count, axes.count);
    for (int axis = 0; axis < x->rank; axis++)
        resize->axes[axis] = (struct resized_axis){x->shape[axis], x->shape[axis], {1, 1}, 0, 1};
    const bool is_minimum = attribute_equals(lowering, "keep_aspect_ratio_policy", "not_larger");
    const bool keeps_ratio =
        sizes.count &&
        (is_minimum || attribute_equals(lowering, "keep_aspect_ratio_policy", "not_smaller"));
    for (int i = 0; i < axes.count; i++) {
        struct resized_axis *axis = &resize->axes[axes.values[i]];
        const double from = (double)axis->from;
        struct ratio scale = keeps_ratio   ? find_common_scale(x, axes, sizes, is_minimum)
                             : sizes.count ? (struct ratio){(double)sizes.values[i], from}
                                           : (struct ratio){(float)scales.values[i], 1};
        if (scale.numerator == scale.denominator)
            continue;
        double to = sizes.count ? round(from * scale.numerator / scale.denominator)
                                : floorf((float)from * (float)scale.numerator);
        if (!(from >= 1 && to >= 1 && fmax(from, to) <= (double)MAX_RESIZED_AXIS_SIZE))
            FAIL_LOWERING(lowering,
                          "axis %" PRId64
                          " would change size from %g to %g, but both must be from 1 to 2^24",
                          axes.values[i], from, to);
        axis->to = (int64_t)to;
        axis->scale = scales.count ? recover_ratio(scale.numerator) : scale;
    }
}

struct value lower_resize(struct lowering *lowering)
{
    const struct node_settings *settings = &lowering->node->settings;
    struct resize resize = {.interpolation = settings->interpolation,
                            .coordinates = (int)settings->coordinates};
    struct value x = get_float_input(lowering, 0);
    struct number_list scales = read_numbers(lowering, 1, "scales");
    struct integer_list sizes = read_integers(lowering, 2, "sizes");
    set_axes(lowering, &resize, &x.array,
             read_axes_or_default(lowering, 3, x.array.rank, x.array.rank), scales, sizes);
    return emit_resize(lowering, &resize, x);
}

static void read_modes(struct lowering *lowering, struct resize *resize)
{
    resize->is_cubic = attribute_equals(lowering, "mode", "cubic");
    resize->interpolation =
        resize->is_cubic || attribute_equals(lowering, "mode", "linear")
            ? INTERPOLATION_LINEAR
            : INTERPOLATION_ROUND_PREFER_FLOOR + get_choice_attribute(lowering, "nearest_mode");
    resize->coordinates = get_choice_attribute(lowering, "coordinate_transformation_mode");
    resize->antialiases = get_integer_attribute(lowering, "antialias", 0);
    resize->excludes_outside = get_integer_attribute(lowering, "exclude_outside", 0);
    resize->cubic_coefficient = get_float_attribute(lowering, "cubic_coeff_a", -0.75F);
    resize->extrapolation_value = get_float_attribute(lowering, "extrapolation_value", 0);
}

struct value lower_onnx_resize(struct lowering *lowering)
{
    struct resize resize = {};
    read_modes(lowering, &resize);
    struct value x = get_input(lowering, 0);
    struct integer_list axes = read_axes_or_default(lowering, 4, x.array.rank, x.array.rank);
    struct number_list scales = read_numbers(lowering, 2, "scales");
    set_axes(lowering, &resize, &x.array, axes, scales, read_integers(lowering, 3, "sizes"));
    if (resize.coordinates == COORDINATES_CROP) {
        struct number_list roi = read_numbers(lowering, 1, "roi");
        if (roi.count != 2 * axes.count)
            FAIL_LOWERING(lowering, "roi has %d values, but needs %d", roi.count, 2 * axes.count);
        for (int i = 0; i < axes.count; i++) {
            resize.axes[axes.values[i]].crop_begin = roi.values[i];
            resize.axes[axes.values[i]].crop_end = roi.values[axes.count + i];
        }
    }
    return emit_resize(lowering, &resize, x);
}
