/* Element addressing, loads, stores, epilogues and compensated sums for all kernels. Integers are
 * summed as uint32_t, which wraps. */
#ifndef ENGINE_GPU_KERNELS_LOAD_STORE_CUH
#define ENGINE_GPU_KERNELS_LOAD_STORE_CUH

#include "engine/gpu/kernels/arguments.h"
#include "engine/gpu/kernels/platform.cuh"

DEVICE int64_t get_block_index(const operands &o)
{
    return o.first_block + blockIdx.x;
}

DEVICE int get_minimum(int a, int b)
{
    return a < b ? a : b;
}

/* Returns `index % size`, and replaces `index` by `index / size`. */
DEVICE int64_t divmod_in_place(int64_t &index, int64_t size)
{
    int64_t quotient = (index | size) >> 32 ? index / size : (uint32_t)index / (uint32_t)size;
    int64_t remainder = index - quotient * size;
    index = quotient;
    return remainder;
}

/* A point in an iteration space: each operand's offset in elements, and A's spatial coordinates. */
struct loop_position {
    int64_t offset[SLOT_COUNT];
    int32_t coordinate[SPATIAL_RANK];
};

DEVICE loop_position get_origin(const bounds &b)
{
    return {{}, {b.origin[0], b.origin[1], b.origin[2]}};
}

DEVICE loop_position advance_position(loop_position p, const loop &l, int64_t iteration_count)
{
    UNROLL
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        p.offset[slot] += iteration_count * l.stride[slot];
    UNROLL
    for (int axis = 0; axis < SPATIAL_RANK; axis++)
        p.coordinate[axis] += (int32_t)iteration_count * l.step[axis];
    return p;
}

/* Returns `p` advanced to iteration `index` of the loops of `nest` from `first_loop` outward. */
DEVICE loop_position locate_iteration(loop_position p, const loop_nest &nest, int64_t index,
                                      int first_loop = 0)
{
    for (int i = first_loop; i < nest.rank; i++)
        p = advance_position(p, nest.loop[i],
                             i + 1 < nest.rank ? divmod_in_place(index, nest.loop[i].size) : index);
    return p;
}

DEVICE bool is_inside(const bounds &b, int32_t d, int32_t h, int32_t w)
{
    return (uint32_t)d < (uint32_t)b.size[0] && (uint32_t)h < (uint32_t)b.size[1] &&
           (uint32_t)w < (uint32_t)b.size[2];
}

DEVICE bool is_inside(const bounds &b, const loop_position &p)
{
    return is_inside(b, p.coordinate[0], p.coordinate[1], p.coordinate[2]);
}

DEVICE float widen(float value)
{
    return value;
}

DEVICE float widen(bf16 value)
{
    return __uint_as_float((uint32_t)value.bits << 16);
}

DEVICE uint32_t widen(int8_t value)
{
    return (uint32_t)value;
}

template <class Element> using widened = decltype(widen(Element()));

DEVICE bf16 round_to_bf16(float value)
{
    uint32_t bits = __float_as_uint(value);
    return {
        (uint16_t)(value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

DEVICE void narrow(float value, float &element)
{
    element = value;
}

DEVICE void narrow(float value, f16 &element)
{
    element = round_to_f16(value);
}

DEVICE void narrow(float value, bf16 &element)
{
    element = round_to_bf16(value);
}

template <class Value> DEVICE Value load_element(const operands &o, int slot, int64_t offset);

template <> DEVICE float load_element<float>(const operands &o, int slot, int64_t offset)
{
    if (o.dtype[slot] == DTYPE_F32)
        return ((const float *)o.data[slot])[offset];
    uint16_t bits = ((const uint16_t *)o.data[slot])[offset];
    return o.dtype[slot] == DTYPE_F16 ? widen(f16{bits}) : widen(bf16{bits});
}

template <> DEVICE uint32_t load_element<uint32_t>(const operands &o, int slot, int64_t offset)
{
    if (o.dtype[slot] == DTYPE_I32)
        return ((const uint32_t *)o.data[slot])[offset];
    if (o.dtype[slot] == DTYPE_I16)
        return (uint32_t)((const int16_t *)o.data[slot])[offset];
    return widen(((const int8_t *)o.data[slot])[offset]);
}

/* Propagates a NaN in `value`. */
DEVICE float clamp(float value, float low, float high)
{
    return value < low ? low : value > high ? high : value;
}

DEVICE float evaluate_activation(float x, int kind, float alpha, float beta)
{
    switch (kind) {
    case ACTIVATION_CLAMP:
        return clamp(x, alpha, beta);
    case ACTIVATION_LEAKY_RELU:
        return x < 0 ? alpha * x : x;
    case ACTIVATION_SIGMOID:
        return 1 / (1 + expf(-x));
    case ACTIVATION_SILU:
        return x / (1 + expf(-x));
    case ACTIVATION_HARD_SWISH:
        return x * (clamp(x + 3, 0, 6) / 6);
    default:
        return 0.5f * x * erfcf(-0.70710678f * x);
    }
}

DEVICE_OUT_OF_LINE float call_activation(float x, int kind, float alpha, float beta)
{
    return evaluate_activation(x, kind, alpha, beta);
}

DEVICE float apply_activation(const activation &a, float value)
{
    if (a.kind == ACTIVATION_RELU)
        return value < 0 ? 0 : value;
    return a.kind == ACTIVATION_NONE ? value : call_activation(value, a.kind, a.alpha, a.beta);
}

DEVICE void store_element(const operands &o, int64_t offset, float value)
{
    value = apply_activation(o.activation, value);
    if (o.dtype[SLOT_OUT] == DTYPE_F32)
        ((float *)o.data[SLOT_OUT])[offset] = value;
    else
        ((uint16_t *)o.data[SLOT_OUT])[offset] =
            o.dtype[SLOT_OUT] == DTYPE_F16 ? round_to_f16(value).bits : round_to_bf16(value).bits;
}

DEVICE_OUT_OF_LINE int32_t clamp_integer(int32_t value, int32_t max_value, float alpha, float beta)
{
    double low = fmin(fmax((double)alpha, -1.0 - max_value), (double)max_value);
    double high = fmin(fmax((double)beta, -1.0 - max_value), (double)max_value);
    return (int32_t)fmin(fmax((double)value, low), high);
}

DEVICE void store_element(const operands &o, int64_t offset, uint32_t sum)
{
    int unused_bits = o.dtype[SLOT_OUT] == DTYPE_I32 ? 0 : o.dtype[SLOT_OUT] == DTYPE_I16 ? 16 : 24;
    int32_t value = (int32_t)(sum << unused_bits) >> unused_bits;
    if (o.activation.kind == ACTIVATION_RELU)
        value = value < 0 ? 0 : value;
    else if (o.activation.kind == ACTIVATION_CLAMP)
        value =
            clamp_integer(value, INT32_MAX >> unused_bits, o.activation.alpha, o.activation.beta);
    if (unused_bits == 0)
        ((int32_t *)o.data[SLOT_OUT])[offset] = value;
    else if (unused_bits == 16)
        ((int16_t *)o.data[SLOT_OUT])[offset] = (int16_t)value;
    else
        ((int8_t *)o.data[SLOT_OUT])[offset] = (int8_t)value;
}

/* Adds the bias and the residual to `sum`, applies the activation, and stores the output at `p`. */
template <class Value>
DEVICE void store_with_epilogue(const operands &o, const loop_position &p, Value sum)
{
    if (o.dtype[SLOT_BIAS] != DTYPE_NONE)
        sum += load_element<Value>(o, SLOT_BIAS, p.offset[SLOT_BIAS]);
    if (o.dtype[SLOT_RESIDUAL] != DTYPE_NONE)
        sum += load_element<Value>(o, SLOT_RESIDUAL, p.offset[SLOT_RESIDUAL]);
    store_element(o, p.offset[SLOT_OUT], sum);
}

template <int WIDTH> using floats = vector_of<float, WIDTH>;

/* Loads adjacent floats, or repeats one if `is_broadcast`. */
template <int WIDTH>
DEVICE floats<WIDTH> load_floats(const operands &o, int slot, int64_t offset,
                                 bool is_broadcast = false)
{
    const float *address = (const float *)o.data[slot] + offset;
    if (!is_broadcast)
        return *(const floats<WIDTH> *)address;
    floats<WIDTH> repeated;
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        repeated.element[i] = *address;
    return repeated;
}

template <int WIDTH>
DEVICE void store_floats(const operands &o, int64_t offset, floats<WIDTH> values)
{
    *(floats<WIDTH> *)((float *)o.data[SLOT_OUT] + offset) = values;
}

/* Applies the epilogue to float32 outputs that are adjacent along `inner`, and stores them. */
template <int WIDTH>
DEVICE void store_floats_with_epilogue(const operands &o, const loop_position &p, const loop &inner,
                                       floats<WIDTH> sums)
{
    UNROLL
    for (int slot = SLOT_BIAS; slot <= SLOT_RESIDUAL; slot++) {
        if (o.dtype[slot] == DTYPE_NONE)
            continue;
        const floats<WIDTH> addends =
            load_floats<WIDTH>(o, slot, p.offset[slot], !inner.stride[slot]);
        UNROLL
        for (int i = 0; i < WIDTH; i++)
            sums.element[i] += addends.element[i];
    }
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        sums.element[i] = apply_activation(o.activation, sums.element[i]);
    store_floats(o, p.offset[SLOT_OUT], sums);
}

/* A plain float32 sum of n terms of one sign can be off by n / 2 roundings. So terms accumulate in
 * `partial`, and at least every MAX_PARTIAL_SUM_TERMS terms flush_partial_sum adds it to `total`
 * and keeps the rounding error in `partial`. That bounds the error for any length. */
template <class Value> struct compensated_sum {
    Value total, partial;

    DEVICE Value value() const
    {
        return total + partial;
    }
};

DEVICE void flush_partial_sum(compensated_sum<float> &sum)
{
    float total = sum.total + sum.partial;
    float rounding_error = sum.partial - (total - sum.total);
    sum = {total, fabsf(rounding_error) < INFINITY ? rounding_error : 0};
}

DEVICE void flush_partial_sum(compensated_sum<uint32_t> &)
{
}

#endif
