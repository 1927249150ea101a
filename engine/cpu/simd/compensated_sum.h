/* Compensated summation: tracks the rounding error of each addition, so that the total error does
 * not grow with the number of partial sums. */
#ifndef ENGINE_CPU_SIMD_COMPENSATED_SUM_H
#define ENGINE_CPU_SIMD_COMPENSATED_SUM_H

#include "engine/cpu/simd/simd.h"

/* Returns the sum of `count` vectors that are `step` vectors apart. */
KERNEL vf vf_sum_compensated(const vf *parts, int64_t step, int64_t count)
{
    vf sum = parts[0], compensation = {};
    for (int64_t i = 1; i < count; i++) {
        const vf part = parts[i * step], next = sum + part, rounded_part = next - sum;
        compensation += (sum - (next - rounded_part)) + (part - rounded_part);
        sum = next;
    }
    /* The compensation of an infinite sum is NaN. */
    return vf_select(compensation * 0 == 0, sum + compensation, sum);
}

/* Adds `*recent` to `*total`, and leaves the rounding error of that addition in `*recent`. */
KERNEL void vf_add_compensated(vf *total, vf *recent)
{
    const vf sum = *total + *recent, compensation = *recent - (sum - *total);
    *total = sum;
    *recent = vf_select(compensation * 0 == 0, compensation, vf_splat(0));
}

#endif
