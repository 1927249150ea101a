/* The portable vector types and operations: vf, vi and vu hold LANES floats, int32 and uint32.
 * Kernel sources are compiled once for each instruction set, whose header (ISA_HEADER) supplies:
 *
 *   LANES, VECTOR_REGISTERS, ISA_NAME(name)
 *   vf_fma(a, b, c)                       a * b + c
 *   vf_min(a, b), vf_max(a, b)            NaN if b is NaN
 *   vf_sqrt(value)
 *   vf_nonzero_bits(value)                bit i is set unless lane i equals zero
 *   vf_load_first, vf_store_first         access 0 to LANES elements; the rest load as zero
 *   vf_load_f16, vf_store_f16, vf_load_bf16
 *   vf_dot_i16_pairs(a, b)                in each lane, the int32 dot product of two int16 pairs
 *   vf_transpose(rows)                    transposes LANES vectors in place
 *   vf_permute(value, lanes)              lane i of the result is lane lanes[i] of `value`
 *   vf_permute_two(low, high, lanes)      permutes the concatenation of `low` and `high`
 *   vf_widen_to_i16, vf_widen_to_i32      load int8 elements as the bits of integer lanes
 *   IN_REGISTER(value)                    keeps the compiler from reloading `value` for each use
 *
 * Headers rename each external function with ISA_NAME, so that every set has its own symbol.
 * Arithmetic, comparisons and shifts use the compiler's vector operators. */
#ifndef ENGINE_CPU_SIMD_SIMD_H
#define ENGINE_CPU_SIMD_SIMD_H

#include <stdint.h>
#include <string.h>

#ifdef CONVD_SANITIZED
/* With a sanitizer check at every access, unrolled kernels take a minute per file to compile. */
#define KERNEL static inline
#define UNROLLED_FOR for
#else
#define KERNEL [[gnu::always_inline]] static inline
#ifdef __clang__
#define UNROLLED_FOR _Pragma("unroll") for
#else
#define UNROLLED_FOR _Pragma("GCC unroll 64") for
#endif
#endif

/* Hides the derivation of `pointer` from the optimizer, which would otherwise keep every multiple
 * of a stride in a register, and spill. */
#define OPAQUE(pointer) __asm__("" : "+r"(pointer))

#include ISA_HEADER

typedef uint32_t vu __attribute__((vector_size(LANES * 4)));

KERNEL vf vf_splat(float value)
{
    return value - (vf){};
}

KERNEL vf vf_load(const float *source)
{
    vf value;
    memcpy(&value, source, sizeof value);
    return value;
}

KERNEL void vf_store(float *destination, vf value)
{
    memcpy(destination, &value, sizeof value);
}

/* Loads min(`count`, LANES) floats; the remaining lanes are zero. */
KERNEL vf vf_load_up_to(const float *source, int64_t count)
{
    return count >= LANES ? vf_load(source) : vf_load_first(source, (int)count);
}

KERNEL void vf_store_up_to(float *destination, vf value, int64_t count)
{
    if (count >= LANES)
        vf_store(destination, value);
    else
        vf_store_first(destination, value, (int)count);
}

KERNEL vi vi_lane_indices(void)
{
    static const int32_t indices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    vi value;
    memcpy(&value, indices, sizeof value);
    return value;
}

KERNEL bool vi_any(vi mask)
{
    const vi zeros = {};
    return memcmp(&mask, &zeros, sizeof mask) != 0;
}

KERNEL vf vf_select(vi mask, vf if_set, vf if_clear)
{
    return (vf)((mask & (vi)if_set) | (~mask & (vi)if_clear));
}

#endif
