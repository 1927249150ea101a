/* Lowers the conversions between floating-point and quantized values. */
#include "engine/graph/lowering/axis_layers.h"

/* Returns input `index`, a scale or zero point, in a form that broadcasts over `x`. It has one
 * element, one for each index of the node's axis, or one for each block of that axis. */
static struct value get_parameter(struct lowering *lowering, int index, const struct tensor_desc *x)
{
    struct value parameter = get_input(lowering, index);
    if (!parameter.array.dtype)
        return parameter;
    if (tensor_desc_count_elements(&parameter.array) == 1)
        return emit_reshape(lowering, parameter, (struct tensor_desc){});
    const int axis = normalize_axis(lowering, get_integer_attribute(lowering, "axis", 1), x->rank);
    const int64_t block_size = get_integer_attribute(lowering, "block_size", 0);
    if (block_size > 0 && block_size <= MAX_ELEMENTS && parameter.array.rank == x->rank &&
        parameter.array.shape[axis] == ceil_div(x->shape[axis], block_size)) {
        struct value blocks = emit_with_scalar(
            lowering, AUX_OP_DIVIDE, emit_iota(lowering, x->shape[axis]), (double)block_size);
        /* A check of these indices would keep constant weights from being computed once. */
        blocks = move_axis(append_axes(blocks, x->rank), 0, axis);
        return broadcast_to(lowering, emit_gather_along_axis(lowering, parameter, blocks, axis), x);
    }
    if (block_size || parameter.array.rank != 1 || parameter.array.shape[0] != x->shape[axis])
        FAIL_LOWERING(lowering,
                      "input %d has shape %s, which does not fit x, of shape %s, with axis %d and "
                      "block_size %" PRId64,
                      index, tensor_desc_format_shape(&parameter.array).text,
                      tensor_desc_format_shape(x).text, axis, block_size);
    for (int i = axis + 1; i < x->rank; i++)
        parameter = insert_axis(lowering, parameter, 1);
    return parameter;
}

struct value emit_saturating_cast(struct lowering *lowering, struct value x, enum dtype dtype,
                                  struct value zero_point)
{
    x = emit_unary(lowering, AUX_OP_ROUND, x);
    if (!is_known_to_equal(lowering, &zero_point, 0))
        x = emit_binary(lowering, AUX_OP_ADD, x, emit_cast(lowering, zero_point, DTYPE_F32));
    const float count = dtype == DTYPE_I16 ? 0x1p16F : 0x1p8F,
                low = dtype == DTYPE_U8 ? 0 : -count / 2;
    if (dtype_get_size(dtype) <= 2)
        x = emit_activation(lowering, (struct activation){ACTIVATION_CLAMP, low, low + count - 1},
                            x);
    return emit_cast(lowering, x, dtype);
}

struct value lower_quantize(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0), scale = get_parameter(lowering, 1, &x.array),
                 zero_point = get_parameter(lowering, 2, &x.array);
    const enum dtype dtype = zero_point.array.dtype
                                 ? zero_point.array.dtype
                                 : get_type_attribute(lowering, "output_dtype", DTYPE_U8);
    if (dtype != DTYPE_I8 && dtype != DTYPE_U8 && dtype != DTYPE_I16)
        FAIL_UNSUPPORTED(lowering, "the result is %s, but must be int8, uint8 or int16",
                         dtype_get_name(dtype));
    const enum dtype division_dtype = get_type_attribute(
        lowering, "precision", dtype_is_half(scale.array.dtype) ? scale.array.dtype : DTYPE_F32);
    x = emit_binary(lowering, AUX_OP_DIVIDE, emit_cast(lowering, x, division_dtype),
                    emit_cast(lowering, scale, division_dtype));
    return emit_saturating_cast(lowering, emit_cast(lowering, x, DTYPE_F32), dtype, zero_point);
}

struct value lower_dequantize(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0), scale = get_parameter(lowering, 1, &x.array),
                 zero_point = get_parameter(lowering, 2, &x.array);
    if (!dtype_is_integer(x.array.dtype) || dtype_is_integer(scale.array.dtype))
        FAIL_UNSUPPORTED(
            lowering,
            "x is %s and its scale %s, but they must be an integer and a floating-point type",
            dtype_get_name(x.array.dtype), dtype_get_name(scale.array.dtype));
    x = emit_cast(lowering, x, DTYPE_F32);
    if (!is_known_to_equal(lowering, &zero_point, 0))
        x = emit_binary(lowering, AUX_OP_SUBTRACT, x, emit_cast(lowering, zero_point, DTYPE_F32));
    x = emit_binary(lowering, AUX_OP_MULTIPLY, x, emit_cast(lowering, scale, DTYPE_F32));
    return emit_cast(lowering, x, get_type_attribute(lowering, "output_dtype", scale.array.dtype));
}

struct value lower_dynamic_quantize(struct lowering *lowering)
{
    const struct value x = convert_to_float32(lowering, get_float_input(lowering, 0));
    struct value low = emit_with_scalar(lowering, AUX_OP_MINIMUM,
                                        emit_reduce(lowering, AUX_OP_MINIMUM, x, ~0U, false), 0);
    struct value high = emit_with_scalar(lowering, AUX_OP_MAXIMUM,
                                         emit_reduce(lowering, AUX_OP_MAXIMUM, x, ~0U, false), 0);
    struct value range = emit_binary(lowering, AUX_OP_SUBTRACT, high, low);
    struct value scale = emit_where(lowering, emit_with_scalar(lowering, AUX_OP_EQUAL, range, 0),
                                    emit_scalar(lowering, DTYPE_F32, 1),
                                    emit_with_scalar(lowering, AUX_OP_DIVIDE, range, UINT8_MAX));
    struct value zero_point = emit_saturating_cast(
        lowering,
        emit_binary(lowering, AUX_OP_DIVIDE, emit_unary(lowering, AUX_OP_NEGATE, low), scale),
        DTYPE_U8, (struct value){});
    set_extra_output(lowering, 1, scale);
    set_extra_output(lowering, 2, zero_point);
    return emit_saturating_cast(lowering, emit_binary(lowering, AUX_OP_DIVIDE, x, scale), DTYPE_U8,
                                zero_point);
}
