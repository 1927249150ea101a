/* Splits the reduction at each position of a tile into segments, and skips the parts that are zero.
 */
#ifndef ENGINE_CPU_WINOGRAD_REDUCTION_SEGMENTS_H
#define ENGINE_CPU_WINOGRAD_REDUCTION_SEGMENTS_H

#include "engine/cpu/winograd/solver.h"

/* A range of one position's reduction. `depth` is 0 if the entire reduction is zero. */
struct reduction_segment {
    int position;
    int64_t k, depth;
    bool is_first;
};

static inline bool is_part_zero(const struct winograd *state, int position, int64_t part)
{
    const struct winograd_axis *height_axis = &state->axis[1], *width_axis = &state->axis[2];
    return (position % width_axis->point_count == POINTS - 1 &&
            part % width_axis->part_count >= width_axis->full_part_count) ||
           (position / width_axis->point_count == POINTS - 1 &&
            part / width_axis->part_count % height_axis->part_count >=
                height_axis->full_part_count);
}

/* Returns the first segment of `position` from `k` on, or else the first one of the next position.
 */
KERNEL struct reduction_segment find_segment(const struct winograd *state, int position, int64_t k,
                                             bool is_first)
{
    const int64_t max_depth = CPU_MAX_RUN_TERMS;
    for (;; position++, k = 0, is_first = true) {
        int64_t end = state->depth;
        if (winograd_skips_zeros(state) && k < end &&
            (position % POINTS == POINTS - 1 || position >= POINTS * (POINTS - 1))) {
            int64_t part = k / state->channel_count;
            for (; part < state->part_count && is_part_zero(state, position, part); part++)
                k = (part + 1) * state->channel_count;
            while (part < state->part_count && !is_part_zero(state, position, part))
                part++;
            end = part * state->channel_count;
        }
        int64_t remaining_depth = end - k;
        if (remaining_depth || is_first)
            return (struct reduction_segment){position, k,
                                              remaining_depth <= max_depth ? remaining_depth
                                              : remaining_depth < 2 * max_depth
                                                  ? remaining_depth / 2
                                                  : max_depth,
                                              is_first};
    }
}

KERNEL struct reduction_segment get_first_segment(const struct winograd *state)
{
    return find_segment(state, 0, 0, true);
}

KERNEL struct reduction_segment get_next_segment(const struct winograd *state,
                                                 struct reduction_segment current)
{
    return find_segment(state, current.position, current.k + current.depth, false);
}

#endif
