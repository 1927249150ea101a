/* The vector operations of simd.h in portable C, with four lanes. */
#include <math.h>

#include "engine/scalar_convert.h"

#define LANES 4
#define VECTOR_REGISTERS 16
#define ISA_NAME(name) name##_generic

typedef float vf __attribute__((vector_size(16)));
typedef int32_t vi __attribute__((vector_size(16)));

KERNEL vf vf_fma(vf a, vf b, vf c)
{
    return a * b + c;
}

KERNEL vf vf_sqrt(vf value)
{
    return (vf){sqrtf(value[0]), sqrtf(value[1]), sqrtf(value[2]), sqrtf(value[3])};
}

KERNEL vf vf_min(vf a, vf b)
{
    typedef int mask __attribute__((vector_size(sizeof(vf))));
    mask take_a = a < b;
    return (vf)((take_a & (mask)a) | (~take_a & (mask)b));
}

KERNEL vf vf_max(vf a, vf b)
{
    return -vf_min(-a, -b);
}

KERNEL unsigned vf_nonzero_bits(vf value)
{
    vi bits = (value != 0) & (vi){1, 2, 4, 8};
    return (unsigned)(bits[0] | bits[1] | bits[2] | bits[3]);
}

/* vf_load_first and vf_store_first also move 16-bit integers, which are only 2-byte aligned. */
typedef float unaligned_float __attribute__((aligned(1), may_alias));

KERNEL vf vf_load_first(const unaligned_float *source, int count)
{
    return (vf){count > 0 ? source[0] : 0, count > 1 ? source[1] : 0, count > 2 ? source[2] : 0,
                count > 3 ? source[3] : 0};
}

KERNEL void vf_store_first(unaligned_float *destination, vf value, int count)
{
    UNROLLED_FOR (int i = 0; i < LANES; i++)
        if (i < count)
            destination[i] = value[i];
}

static inline vf vf_load_f16(const uint16_t *source)
{
    return (vf){f16_to_float(source[0]), f16_to_float(source[1]), f16_to_float(source[2]),
                f16_to_float(source[3])};
}

static inline void vf_store_f16(uint16_t *destination, vf value)
{
    for (int i = 0; i < LANES; i++)
        destination[i] = float_to_f16(value[i]);
}

KERNEL vf vf_load_bf16(const uint16_t *source)
{
    return (
        vf)((vi){(int16_t)source[0], (int16_t)source[1], (int16_t)source[2], (int16_t)source[3]} *
            0x10000);
}

KERNEL void vf_transpose(vf *rows)
{
    const vf a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    UNROLLED_FOR (int i = 0; i < LANES; i++)
        rows[i] = (vf){a[i], b[i], c[i], d[i]};
}

#define IN_REGISTER(value) (void)(value)

KERNEL vf vf_permute(vf value, vi lanes)
{
    return (vf){value[lanes[0]], value[lanes[1]], value[lanes[2]], value[lanes[3]]};
}

KERNEL vf vf_permute_two(vf low, vf high, vi lanes)
{
    const float both[] = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
    return (vf){both[lanes[0]], both[lanes[1]], both[lanes[2]], both[lanes[3]]};
}

KERNEL vf vf_widen_to_i16(const int8_t *source)
{
    typedef int8_t bytes __attribute__((vector_size(8), aligned(1)));
    typedef int16_t shorts __attribute__((vector_size(16)));
    return (vf) __builtin_convertvector(*(const bytes *)source, shorts);
}

KERNEL vf vf_widen_to_i32(const int8_t *source)
{
    return (vf)(vi){source[0], source[1], source[2], source[3]};
}

KERNEL vf vf_dot_i16_pairs(vf a, vf b)
{
    typedef int32_t signed_lanes __attribute__((vector_size(16)));
    typedef uint32_t bits __attribute__((vector_size(16)));
    signed_lanes low =
        ((signed_lanes)((bits)a << 16) >> 16) * ((signed_lanes)((bits)b << 16) >> 16);
    return (vf)(low + ((signed_lanes)a >> 16) * ((signed_lanes)b >> 16));
}
