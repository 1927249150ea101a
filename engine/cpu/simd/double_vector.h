/* Vectors of doubles with the byte size of a vf, built on the compiler's vector operators. */
#ifndef ENGINE_CPU_SIMD_DOUBLE_VECTOR_H
#define ENGINE_CPU_SIMD_DOUBLE_VECTOR_H

#include "engine/cpu/simd/simd.h"

#define DOUBLE_LANES (LANES / 2)

typedef double vd __attribute__((vector_size(sizeof(vf))));
typedef float half_vf __attribute__((vector_size(sizeof(vf) / 2)));

/* Expands to X(lane, argument) for each lane of a vd, separated by commas. */
#if LANES == 4
#define FOR_EACH_DOUBLE_LANE(X, a) X(0, a), X(1, a)
#elif LANES == 8
#define FOR_EACH_DOUBLE_LANE(X, a) X(0, a), X(1, a), X(2, a), X(3, a)
#else
#define FOR_EACH_DOUBLE_LANE(X, a)                                                                 \
    X(0, a), X(1, a), X(2, a), X(3, a), X(4, a), X(5, a), X(6, a), X(7, a)
#endif
#define OFFSET_LANE(lane, offset) ((lane) + (offset))
#define WIDEN_LANE(lane, floats) (double)(floats)[lane]

KERNEL vd vd_splat(double value)
{
    return value - (vd){};
}

/* Converts the LANES floats of `value` to two vectors. */
KERNEL void vd_widen(vf value, vd *halves)
{
    const half_vf low = __builtin_shufflevector(value, value, FOR_EACH_DOUBLE_LANE(OFFSET_LANE, 0)),
                  high = __builtin_shufflevector(value, value,
                                                 FOR_EACH_DOUBLE_LANE(OFFSET_LANE, DOUBLE_LANES));
    halves[0] = (vd){FOR_EACH_DOUBLE_LANE(WIDEN_LANE, low)};
    halves[1] = (vd){FOR_EACH_DOUBLE_LANE(WIDEN_LANE, high)};
}

/* Rounds the lanes of `low` and `high` to one vector of floats. */
KERNEL vf vd_narrow(vd low, vd high)
{
    return __builtin_shufflevector(
        __builtin_convertvector(low, half_vf), __builtin_convertvector(high, half_vf),
        FOR_EACH_DOUBLE_LANE(OFFSET_LANE, 0), FOR_EACH_DOUBLE_LANE(OFFSET_LANE, DOUBLE_LANES));
}

/* Swaps the off-diagonal blocks of each square of 2 * `size` rows and lanes. */
#define UPPER_LANE(lane, size) ((lane) & (size) ? DOUBLE_LANES + (lane) - (size) : (lane))
#define LOWER_LANE(lane, size) ((lane) & (size) ? DOUBLE_LANES + (lane) : (lane) + (size))
#define SWAP_BLOCKS(rows, size)                                                                    \
    UNROLLED_FOR (int i = 0; i < DOUBLE_LANES; i++) {                                              \
        if (i & (size))                                                                            \
            continue;                                                                              \
        const vd upper = (rows)[i], lower = (rows)[i + (size)];                                    \
        (rows)[i] = __builtin_shufflevector(upper, lower, FOR_EACH_DOUBLE_LANE(UPPER_LANE, size)); \
        (rows)[i + (size)] =                                                                       \
            __builtin_shufflevector(upper, lower, FOR_EACH_DOUBLE_LANE(LOWER_LANE, size));         \
    }

/* Transposes DOUBLE_LANES vectors in place. */
KERNEL void vd_transpose(vd *rows)
{
    SWAP_BLOCKS(rows, 1)
#if LANES >= 8
    SWAP_BLOCKS(rows, 2)
#endif
#if LANES >= 16
    SWAP_BLOCKS(rows, 4)
#endif
}

#endif
