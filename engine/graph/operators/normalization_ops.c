/* Lowers the normalizations of the operator table. Each computes in float32, or in float64 if that
 * is its input's type and it needs no row kernel. */
#include "engine/graph/operators/normalization.h"

/* Returns input 0, which must have a batch axis and a channel axis. */
static struct value get_activation_input(struct lowering *lowering)
{
    struct value x = get_float_input(lowering, 0);
    if (x.array.rank <= AXIS_C)
        FAIL_LOWERING(lowering, "x has shape %s, but needs a batch axis and a channel axis",
                      tensor_desc_format_shape(&x.array).text);
    return x;
}

static float get_epsilon(struct lowering *lowering)
{
    return get_float_attribute(lowering, "epsilon", DEFAULT_EPSILON);
}

/* Returns `numerator / sqrt(variance + epsilon)`. */
static struct value divide_by_deviation(struct lowering *lowering, struct value numerator,
                                        struct value variance, float epsilon)
{
    struct value sum = emit_with_scalar(lowering, AUX_OP_ADD, variance, epsilon);
    return emit_binary(lowering, AUX_OP_DIVIDE, numerator, emit_unary(lowering, AUX_OP_SQRT, sum));
}

/* Returns `(x - mean) * scale + bias`, without a `mean` if that is absent. */
static struct value emit_affine(struct lowering *lowering, struct value x, struct value mean,
                                struct value scale, struct value bias)
{
    if (mean.array.dtype)
        x = emit_binary(lowering, AUX_OP_SUBTRACT, x, mean);
    return emit_binary(lowering, AUX_OP_ADD, emit_binary(lowering, AUX_OP_MULTIPLY, x, scale),
                       bias);
}

/* Returns the mean of `(x - center)^2` over the non-empty axes in `axis_mask`, or that of `x` if
 * `center` is absent. */
static struct value emit_moment(struct lowering *lowering, struct value x, struct value center,
                                unsigned axis_mask)
{
    struct axis_op op = {.term = center.array.dtype ? TERM_SQUARE : TERM_IDENTITY, .size = 1};
    for (int i = 0; i < x.array.rank; i++)
        op.size *= axis_mask >> i & 1 ? x.array.shape[i] : 1;
    return emit_axis_reduction(lowering, op, x, center, axis_mask, x.array.dtype);
}

struct value expand_groups(struct lowering *lowering, struct value parameter, int64_t group_count,
                           int64_t channel_count)
{
    parameter =
        emit_reshape(lowering, emit_cast(lowering, parameter, DTYPE_F32), SHAPE(group_count, 1));
    return emit_reshape(
        lowering,
        broadcast_to(lowering, parameter, &SHAPE(group_count, channel_count / group_count)),
        SHAPE(channel_count));
}

/* Channels-last data is summed along its pixels, with vectors across the channels of all groups. */
struct value emit_group_norm(struct lowering *lowering, struct value x, int64_t group_count,
                             float epsilon, struct value scale, struct value bias)
{
    const struct value absent = {}, wide = convert_to_float32(lowering, x);
    const int rank = x.array.rank;
    const int64_t batch_size = x.array.shape[AXIS_N], channel_count = x.array.shape[AXIS_C];
    const struct tensor_desc statistics_shape =
        SHAPE(batch_size, group_count, channel_count / group_count, 1);
    const unsigned channel_mask = 1U << 2, pixel_mask = 1U << 3;
    struct value groups = emit_reshape(
        lowering, wide,
        replace_axis(statistics_shape, DTYPE_F32, 3,
                     tensor_desc_count_elements(&x.array) / batch_size / channel_count));
    scale = append_axes(scale, rank - 1);
    bias = append_axes(bias, rank - 1);
    if (groups.array.strides[3] == 1) {
        groups = emit_normalization(lowering, AUX_OP_LAYER_NORM, groups, channel_mask | pixel_mask,
                                    epsilon, absent, absent);
        return emit_cast(
            lowering,
            emit_affine(lowering, emit_reshape(lowering, groups, x.array), absent, scale, bias),
            x.array.dtype);
    }
    /* The mean and then the variance, each with a copy for every channel. */
    struct value statistics[2], center = {};
    for (int i = 0; i < 2; i++) {
        center = emit_moment(lowering, emit_moment(lowering, groups, center, pixel_mask), absent,
                             channel_mask);
        center = ensure_dense(lowering, broadcast_to(lowering, center, &statistics_shape));
        statistics[i] =
            append_axes(emit_reshape(lowering, center, SHAPE(batch_size, channel_count)), rank);
    }
    scale = divide_by_deviation(lowering, scale, statistics[1], epsilon);
    return emit_cast(lowering, emit_affine(lowering, wide, statistics[0], scale, bias),
                     x.array.dtype);
}

/* Also lowers InstanceNormalization. Before opset 21, a group's channels share their parameters. */
struct value lower_group_normalization(struct lowering *lowering)
{
    const struct value x = get_activation_input(lowering);
    const int opset = lowering->node->settings.opset;
    const int64_t channel_count = x.array.shape[AXIS_C];
    const int64_t group_count = node_is_operator(lowering->node, OPERATOR_InstanceNormalization)
                                    ? channel_count
                                    : get_integer_attribute(lowering, "num_groups", 0);
    if (!tensor_desc_count_elements(&x.array))
        return slice_value(x, AXIS_C, 0, channel_count);
    if (group_count < 1 || channel_count % group_count)
        FAIL_LOWERING(lowering,
                      "num_groups is %" PRId64 ", but must divide the %" PRId64 " channels",
                      group_count, channel_count);
    const int64_t parameter_count = opset && opset < 21 ? group_count : channel_count;
    const struct value scale =
        expand_groups(lowering, get_float_input(lowering, 1), parameter_count, channel_count);
    return emit_group_norm(
        lowering, x, group_count, get_epsilon(lowering), scale,
        expand_groups(lowering, get_float_input(lowering, 2), parameter_count, channel_count));
}

struct value lower_batch_normalization(struct lowering *lowering)
{
    const struct value x = get_float_input(lowering, 0), wide = widen_half(lowering, x);
    if (get_integer_attribute(lowering, "training_mode", 0))
        FAIL_UNSUPPORTED(lowering, "training_mode is set, but only inference is supported");
    enum { SCALE = 1, BIAS, MEAN, VARIANCE };
    struct value inputs[VARIANCE + 1];
    for (int i = SCALE; i <= VARIANCE; i++) {
        inputs[i] = append_axes(emit_cast(lowering, get_float_input(lowering, i), wide.array.dtype),
                                x.array.rank - 1);
        broadcast_to(lowering, inputs[i], &x.array);
    }
    struct value scale =
        divide_by_deviation(lowering, inputs[SCALE], inputs[VARIANCE], get_epsilon(lowering));
    return emit_cast(lowering, emit_affine(lowering, wide, inputs[MEAN], scale, inputs[BIAS]),
                     x.array.dtype);
}

struct value lower_layer_normalization(struct lowering *lowering)
{
    const struct value x = get_float_input(lowering, 0), scale = get_float_input(lowering, 1);
    int axis = normalize_axis(lowering, get_integer_attribute(lowering, "axis", -1), x.array.rank);
    if (is_output_used(lowering, 1) || is_output_used(lowering, 2)) {
        if (get_integer_attribute(lowering, "stash_type", 1) != 1)
            FAIL_UNSUPPORTED(lowering, "stash_type must be float32 if the statistics are read");
        struct value wide = convert_to_float32(lowering, x);
        struct value mean = emit_reduce(lowering, AUX_OP_MEAN, wide, ~0U << axis, true);
        struct value variance = emit_moment(lowering, wide, mean, ~0U << axis);
        set_extra_output(lowering, 1, mean);
        set_extra_output(lowering, 2,
                         divide_by_deviation(lowering, emit_scalar(lowering, DTYPE_F32, 1),
                                             variance, get_epsilon(lowering)));
    }
    return emit_layer_norm(lowering, x, axis, get_epsilon(lowering), scale,
                           get_float_input(lowering, 2));
}

struct value lower_rms_normalization(struct lowering *lowering)
{
    const struct value x = convert_to_float32(lowering, get_float_input(lowering, 0));
    const struct value scale = get_float_input(lowering, 1);
    int axis = normalize_axis(lowering, get_integer_attribute(lowering, "axis", -1), x.array.rank);
    return emit_cast(lowering,
                     emit_normalization(lowering, AUX_OP_RMS_NORM, x, ~0U << axis,
                                        get_epsilon(lowering), scale, (struct value){}),
                     scale.array.dtype);
}

struct value lower_lp_normalization(struct lowering *lowering)
{
    const struct value x = get_float_input(lowering, 0), wide = widen_half(lowering, x);
    int axis = normalize_axis(lowering, get_integer_attribute(lowering, "axis", -1), x.array.rank);
    const int64_t p = get_integer_attribute(lowering, "p", 2);
    if (p != 1 && p != 2)
        FAIL_LOWERING(lowering, "p is %" PRId64 ", but must be 1 or 2", p);
    const struct axis_op op = {.term = p == 1 ? TERM_ABSOLUTE : TERM_SQUARE,
                               .finish = p == 1 ? FINISH_NONE : FINISH_SQRT};
    struct value norm = emit_reduction(lowering, op, wide, 1U << axis, true);
    norm = emit_where(lowering, emit_with_scalar(lowering, AUX_OP_EQUAL, norm, 0),
                      emit_scalar(lowering, wide.array.dtype, 1), norm);
    return emit_cast(lowering, emit_binary(lowering, AUX_OP_DIVIDE, wide, norm), x.array.dtype);
}

struct value lower_mean_variance_normalization(struct lowering *lowering)
{
    static const int64_t default_axes[] = {0, 2, 3};
    const struct value x = get_float_input(lowering, 0), wide = widen_half(lowering, x);
    unsigned mask = get_axis_mask(normalize_axes(lowering,
                                                 node_find_attribute(lowering->node, "axes")
                                                     ? get_list_attribute(lowering, "axes")
                                                     : (struct integer_list){3, default_axes},
                                                 x.array.rank));
    mask = mask ? mask : ~0U;
    struct value mean = emit_reduce(lowering, AUX_OP_MEAN, wide, mask, true);
    struct value deviation =
        emit_with_scalar(lowering, AUX_OP_ADD,
                         emit_unary(lowering, AUX_OP_SQRT, emit_moment(lowering, wide, mean, mask)),
                         get_float_attribute(lowering, "epsilon", 1e-9F));
    struct value centered = emit_binary(lowering, AUX_OP_SUBTRACT, wide, mean);
    return emit_cast(lowering, emit_binary(lowering, AUX_OP_DIVIDE, centered, deviation),
                     x.array.dtype);
}

/* Sums an extra axis of a view, which slides along the zero-padded channels. */
struct value lower_lrn(struct lowering *lowering)
{
    const struct value x = get_activation_input(lowering), wide = widen_half(lowering, x);
    const int rank = x.array.rank;
    const int64_t size = get_integer_attribute(lowering, "size", 0),
                  channel_count = x.array.shape[AXIS_C];
    if (size < 1)
        FAIL_LOWERING(lowering, "size is %" PRId64 ", but must be at least 1", size);
    const int64_t before = min64((size - 1) / 2, channel_count),
                  after = min64(size / 2, channel_count);
    const struct tensor_desc before_shape = replace_axis(x.array, DTYPE_NONE, AXIS_C, before),
                             after_shape = replace_axis(x.array, DTYPE_NONE, AXIS_C, after);
    const struct value zero = emit_scalar(lowering, wide.array.dtype, 0);
    struct value padded =
        add_temporary(lowering, make_dense_like(lowering,
                                                replace_axis(x.array, wide.array.dtype, AXIS_C,
                                                             before + channel_count + after),
                                                &x.array));
    emit_copy(lowering, broadcast_to(lowering, zero, &before_shape),
              slice_value(padded, AXIS_C, 0, before));
    emit_copy(lowering, emit_binary(lowering, AUX_OP_MULTIPLY, wide, wide),
              slice_value(padded, AXIS_C, before, channel_count));
    emit_copy(lowering, broadcast_to(lowering, zero, &after_shape),
              slice_value(padded, AXIS_C, before + channel_count, after));
    struct value windows =
        insert_axis(lowering, slice_value(padded, AXIS_C, 0, channel_count), rank);
    windows.array.shape[rank] = before + 1 + after;
    windows.array.strides[rank] = padded.array.strides[AXIS_C];
    struct value sums = emit_reduce(lowering, AUX_OP_ADD, windows, 1U << rank, false);
    sums = emit_with_scalar(lowering, AUX_OP_MULTIPLY, sums,
                            get_float_attribute(lowering, "alpha", 1e-4F) / (double)size);
    sums = emit_with_scalar(lowering, AUX_OP_ADD, sums, get_float_attribute(lowering, "bias", 1));
    sums = emit_with_scalar(lowering, AUX_OP_POWER, sums,
                            get_float_attribute(lowering, "beta", 0.75F));
    return emit_cast(lowering, emit_binary(lowering, AUX_OP_DIVIDE, wide, sums), x.array.dtype);
}
