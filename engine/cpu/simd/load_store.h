/* Moves elements of any type and stride between memory and vector lanes. Floating-point types
 * convert to float32. Integers convert to int32, and are held as the bits of a vf. */
#ifndef ENGINE_CPU_SIMD_LOAD_STORE_H
#define ENGINE_CPU_SIMD_LOAD_STORE_H

#include "engine/cpu/simd/simd.h"
#include "engine/scalar_convert.h"

#define lanes_gather ISA_NAME(lanes_gather)
#define lanes_scatter ISA_NAME(lanes_scatter)
#define lanes_load_transposed ISA_NAME(lanes_load_transposed)

typedef uint16_t narrow_halves __attribute__((vector_size(LANES * 2), aligned(2), may_alias));
typedef int16_t narrow_shorts __attribute__((vector_size(LANES * 2), aligned(2), may_alias));
typedef int8_t narrow_bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

KERNEL vf lanes_load_full(enum dtype dtype, const void *source)
{
    switch (dtype) {
    case DTYPE_F16:
        return vf_load_f16(source);
    case DTYPE_BF16:
        return vf_load_bf16(source);
    case DTYPE_I8:
        return (vf) __builtin_convertvector(
            __builtin_convertvector(*(const narrow_bytes *)source, narrow_shorts), vi);
    case DTYPE_I16:
        return (vf) __builtin_convertvector(*(const narrow_shorts *)source, vi);
    default:
        return vf_load(source);
    }
}

KERNEL void lanes_store_full(enum dtype dtype, void *destination, vf value)
{
    vu bits = (vu)value;
    switch (dtype) {
    case DTYPE_F16:
        vf_store_f16(destination, value);
        break;
    case DTYPE_BF16:
        bits = (vu)vf_select((vi)((bits & INT32_MAX) > 0x7f800000), (vf)(bits | 0x400000),
                             (vf)(bits + 0x7fff + (bits >> 16 & 1)));
        *(narrow_halves *)destination = __builtin_convertvector(bits >> 16, narrow_halves);
        break;
    case DTYPE_I8:
        *(narrow_bytes *)destination =
            __builtin_convertvector(__builtin_convertvector(bits, narrow_halves), narrow_bytes);
        break;
    case DTYPE_I16:
        *(narrow_halves *)destination = __builtin_convertvector(bits, narrow_halves);
        break;
    default:
        vf_store(destination, value);
    }
}

/* Returns `value` converted to `dtype`, packed at the start of a vector. */
KERNEL vf lanes_narrow(enum dtype dtype, vf value)
{
    vf staged = {};
    lanes_store_full(dtype, &staged, value);
    return staged;
}

vf lanes_gather(enum dtype dtype, const void *source, int64_t stride, int count);
void lanes_scatter(enum dtype dtype, void *destination, int64_t stride, int count, vf value);

/* Loads `count` elements that are `stride` apart, starting at element `index` of `base`. `count`
 * may exceed LANES; lanes from `count` on are zero. */
KERNEL vf lanes_load(enum dtype dtype, const void *base, int64_t index, int64_t stride,
                     int64_t count)
{
    const void *source = (const char *)base + index * dtype_get_size(dtype);
    if (stride == 1 && count >= LANES)
        return lanes_load_full(dtype, source);
    if (stride == 1 && dtype_get_size(dtype) == 4)
        return vf_load_first(source, (int)count);
#ifdef HAS_BYTE_MASKS
    if (stride == 1) {
        vf staged = vf_load_bytes(source, count * dtype_get_size(dtype));
        return lanes_load_full(dtype, &staged);
    }
#endif
    return lanes_gather(dtype, source, stride, count < LANES ? (int)count : LANES);
}

KERNEL void lanes_store(enum dtype dtype, void *base, int64_t index, int64_t stride, int64_t count,
                        vf value)
{
    void *destination = (char *)base + index * dtype_get_size(dtype);
    if (stride == 1 && count >= LANES)
        lanes_store_full(dtype, destination, value);
    else if (stride == 1 && dtype_get_size(dtype) == 4)
        vf_store_first(destination, value, (int)count);
#ifdef HAS_BYTE_MASKS
    else if (stride == 1)
        vf_store_bytes(destination, lanes_narrow(dtype, value), count * dtype_get_size(dtype));
#endif
    else
        lanes_scatter(dtype, destination, stride, count < LANES ? (int)count : LANES, value);
}

/* Loads `line_count` lines of `length` elements, both at most LANES, and stores element i of every
 * line in columns[i]. Line j is contiguous and starts at element j * line_stride. */
void lanes_load_transposed(enum dtype dtype, const void *source, int64_t line_stride,
                           int line_count, int length, vf *columns);

#endif
