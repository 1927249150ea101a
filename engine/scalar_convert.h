/* Scalar loads, stores and conversions for every element type. Indices count elements. */
#ifndef ENGINE_SCALAR_CONVERT_H
#define ENGINE_SCALAR_CONVERT_H

#include <string.h>

#include "engine/shape/tensor_desc.h"

static inline uint32_t float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float f16_to_float(uint16_t half)
{
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude_bits = (uint32_t)(half & 0x7fff)
                                                                      << 13;
    /* The multiplication rebiases the exponent for float, and normalizes a subnormal. */
    uint32_t magnitude = magnitude_bits >= 0x0f800000
                             ? magnitude_bits | 0x7f800000
                             : float_bits(float_from_bits(magnitude_bits) * 0x1p112F);
    return float_from_bits(sign | magnitude);
}

static inline uint16_t float_to_f16(float value)
{
    uint32_t sign = float_bits(value) >> 16 & 0x8000,
             magnitude_bits = float_bits(value) & 0x7fffffff;
    if (magnitude_bits >= float_bits(65536.0F))
        return (uint16_t)(sign | (magnitude_bits > 0x7f800000 ? 0x7e00 : 0x7c00));
    /* At 0.5, float's unit in the last place is float16's smallest subnormal, so the addition
     * rounds. */
    if (magnitude_bits < float_bits(0x1p-14F))
        return (uint16_t)(sign |
                          (float_bits(float_from_bits(magnitude_bits) + 0.5F) - float_bits(0.5F)));
    return (uint16_t)(sign |
                      (magnitude_bits - (112U << 23) + 0xfff + (magnitude_bits >> 13 & 1)) >> 13);
}

static inline uint16_t float_to_bf16(float value)
{
    uint32_t bits = float_bits(value);
    return (uint16_t)(value != value ? bits >> 16 | 0x40
                                     : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float element_load_float(enum dtype dtype, const void *base, int64_t index)
{
    if (dtype == DTYPE_F32)
        return ((const float *)base)[index];
    uint16_t half = ((const uint16_t *)base)[index];
    return dtype == DTYPE_F16 ? f16_to_float(half) : float_from_bits((uint32_t)half << 16);
}

static inline void element_store_float(enum dtype dtype, void *base, int64_t index, float value)
{
    if (dtype == DTYPE_F32)
        ((float *)base)[index] = value;
    else
        ((uint16_t *)base)[index] = dtype == DTYPE_F16 ? float_to_f16(value) : float_to_bf16(value);
}

static inline int32_t element_load_integer(enum dtype dtype, const void *base, int64_t index)
{
    return dtype == DTYPE_I8    ? ((const int8_t *)base)[index]
           : dtype == DTYPE_I16 ? ((const int16_t *)base)[index]
                                : ((const int32_t *)base)[index];
}

/* Stores the low bits of `value`. */
static inline void element_store_integer(enum dtype dtype, void *base, int64_t index, int32_t value)
{
    if (dtype == DTYPE_I8)
        ((int8_t *)base)[index] = (int8_t)value;
    else if (dtype == DTYPE_I16)
        ((int16_t *)base)[index] = (int16_t)value;
    else
        ((int32_t *)base)[index] = value;
}

#endif
