/* float32 accuracy on tensor cores. With x = x_high + x_low and x_high rounded to TF32,
 *
 *     x w = x_high w_high + (x w_low + x_low w), up to 2^-22.
 *
 * The first term is a TF32 product. The corrections are 2^-11 of it, so bfloat16 is precise enough
 * for them, and together they are one bfloat16 product of twice the depth. Both types have
 * float32's exponent, so nothing is scaled and no value affects another. */
#ifndef ENGINE_GPU_KERNELS_TENSOR_CORE_SPLIT_CUH
#define ENGINE_GPU_KERNELS_TENSOR_CORE_SPLIT_CUH

#include "engine/gpu/kernels/load_store.cuh"

/* Smaller magnitudes round to TF32 and to bfloat16 without overflow. */
#define MIN_EXTREME_MAGNITUDE 0x1.fep127f
#define TF32_MASK 0xffffe000u
#define TF32_HALF_ULP 0x1000u

struct split_value {
    uint32_t high;
    float low, whole; /* the factors of the corrections, to be rounded to bfloat16 */
};

/* Requires a magnitude below MIN_EXTREME_MAGNITUDE. */
DEVICE split_value split_in_range(float x)
{
    const uint32_t high = (__float_as_uint(x) + TF32_HALF_ULP) & TF32_MASK;
    return {high, x - __uint_as_float(high), x};
}

/* Truncates where rounding would overflow. NaN and infinity get no corrections, so they reach the
 * sum through the TF32 product alone. */
DEVICE split_value split_any(float x)
{
    if (fabsf(x) < MIN_EXTREME_MAGNITUDE)
        return split_in_range(x);
    const uint32_t bits = __float_as_uint(x), high = bits & TF32_MASK;
    if (fabsf(x) < INFINITY)
        return {high, x - __uint_as_float(high), __uint_as_float(bits & 0xffff0000u)};
    return {x != x ? 0x7fc00000u : high, 0, 0};
}

#endif
