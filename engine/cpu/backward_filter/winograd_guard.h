/* Decides whether the Winograd pass keeps the error bound of backward filter.
 *
 * A weight's bound is proportional to S, its sum of |x||dy| over the pixels. Divide each channel by
 * its scale and clip at 1, which gives a for x and b for dy. Then ab >= 1 - (1 - a) - (1 - b).
 * Define a channel's deficit as its sum of 1 - a or 1 - b. Then S is at least the product of the
 * scales times (the reduction size minus both deficits). That holds for any alignment of the
 * channels, and needs one pass over each operand. The estimate is too small for sparse or uneven
 * channels, which use the direct pass. */
#ifndef ENGINE_CPU_BACKWARD_FILTER_WINOGRAD_GUARD_H
#define ENGINE_CPU_BACKWARD_FILTER_WINOGRAD_GUARD_H

#include "engine/cpu/device.h"
#include "engine/cpu/simd/simd.h"

#define gradient_guard_add_stages ISA_NAME(gradient_guard_add_stages)
#define gradient_guard_accepts_normal_data ISA_NAME(gradient_guard_accepts_normal_data)
#define gradient_guard_get_max_sum_of_squares ISA_NAME(gradient_guard_get_max_sum_of_squares)
#define gradient_guard_reject ISA_NAME(gradient_guard_reject)

/* Must be the first member of the plan's state. */
struct gradient_guard {
    /* For x and dy, indexed by slot. Each phase of the stride is measured separately, because a tap
     * reads only one, and is split into partitions. Offsets are in bytes in the workspace. */
    struct guarded_operand {
        int64_t phase_count, partition_count, vector_count;
        int64_t scales_offset, deficits_offset;
    } operand[2];
    int64_t summary_offset;
    double min_reduction_size, max_reduction_size; /* over all taps, excluding padding */
};

/* Returns the inverse scale of each channel of operand `slot`. A full vector may be read from any
 * channel. */
static inline float *gradient_guard_get_inverse_scales(const struct bound_stage *stage,
                                                       enum slot slot)
{
    const struct gradient_guard *guard = stage->plan->state;
    return (float *)((char *)stage->buffer[BUFFER_WORKSPACE] + guard->operand[slot].scales_offset);
}

/* Adds the stages that measure x and dy. Returns false if the stride has too many phases. */
bool gradient_guard_add_stages(struct plan *plan);

/* Returns whether the reduction is long enough for normally distributed operands to be accepted. */
bool gradient_guard_accepts_normal_data(const struct gradient_guard *guard);

/* Returns the largest sum of squares of one weight's transformed sums, relative to the scales, that
 * keeps the bound. Returns 0 if the job needs the direct pass. */
float gradient_guard_get_max_sum_of_squares(const struct bound_stage *stage);

/* Records that a weight exceeded the maximum sum of squares, so that the job needs the direct
 * pass. */
void gradient_guard_reject(const struct bound_stage *stage);

#endif
