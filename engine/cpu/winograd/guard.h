/* The accuracy guard: finds the tiles whose Winograd results may exceed the error bound, and marks
 * them for direct convolution.
 *
 * A tile's rounding errors are proportional to its products. An output's bound is proportional to
 * S, its own sum of |x||w|. Computing S would cost as much as direct convolution, so it is
 * estimated from below, as the scale of the filter times the magnitude of the output's window. Both
 * are relative to a profile, which holds each input channel's typical weight.
 *
 * The estimate holds if S has many comparable terms. So a filter is rejected if it departs far from
 * the profile, and a window's magnitude is reduced by what its few largest terms add. */
#ifndef ENGINE_CPU_WINOGRAD_GUARD_H
#define ENGINE_CPU_WINOGRAD_GUARD_H

#include "engine/cpu/winograd/solver.h"

#define winograd_compute_profiles ISA_NAME(winograd_compute_profiles)
#define winograd_check_filters ISA_NAME(winograd_check_filters)
#define winograd_measure_pixels ISA_NAME(winograd_measure_pixels)
#define winograd_estimate_tile ISA_NAME(winograd_estimate_tile)
#define winograd_is_within_bound ISA_NAME(winograd_is_within_bound)
#define winograd_mark_tile ISA_NAME(winograd_mark_tile)

/* In place of a filter's scale or a tile's magnitude: the results are not accepted. */
constexpr float WINOGRAD_REJECTED = -1.0F;

/* Sums over the channels of one pixel of x, each weighted by the profile. */
enum { PIXEL_L1, PIXEL_L2, PIXEL_SQUARES };
typedef float pixel_norms __attribute__((vector_size(4 * sizeof(float))));

static inline float *winograd_get_profile(const struct bound_stage *stage, int64_t group)
{
    const struct winograd *state = stage->plan->state;
    return (float *)((char *)stage->buffer[BUFFER_PACKED] + state->profiles_offset) +
           group * round_up(state->channel_count, LANES);
}

/* Returns the scales of the filters from `column` on. The first of a panel is
 * WINOGRAD_REJECTED if any of its filters is. */
static inline float *winograd_get_scales(const struct bound_stage *stage, int64_t group,
                                         int64_t column)
{
    const struct winograd *state = stage->plan->state;
    return (float *)((char *)stage->buffer[BUFFER_PACKED] + state->scales_offset) +
           group * round_up(state->filter_count, LANES) + column;
}

/* Returns how many of a group's filters its profile is computed from. */
static inline int64_t winograd_count_profiled_filters(const struct winograd *state)
{
    enum { MAX_FILTERS = 64, MAX_WEIGHTS = 1 << 19 };
    return min64(state->filter_count,
                 max64(min64(MAX_WEIGHTS / state->fallback_gemm.depth, MAX_FILTERS), LANES));
}

/* Computes each group's profile; the first stage of the prepare phase. */
task_function winograd_compute_profiles;

/* Sets the scales of one panel's filters. `untransformed` has their weights as
 * [tap][channel][filter], and is followed by scratch memory for one float per channel. */
void winograd_check_filters(const struct bound_stage *stage, int64_t group, int64_t column,
                            vf *untransformed);

/* Computes each pixel's norms and clears the row mask; the first stage of the run phase. */
task_function winograd_measure_pixels;

/* Returns the smallest magnitude among the windows of `tile`: 0 if all its inputs with a weight in
 * the profile are zero, or WINOGRAD_REJECTED. */
float winograd_estimate_tile(const struct bound_stage *stage, const struct winograd_tile *tile,
                             int64_t group);

/* Returns whether the results of `count` filters are accepted for a tile of the given `magnitude`.
 * `sums_of_squares` is from winograd_transform_products on `products`. */
bool winograd_is_within_bound(const struct winograd *state, float magnitude, const float *scales,
                              const vf *sums_of_squares, struct winograd_values products,
                              int64_t count);

/* Marks the outputs of `tile` in the panel that starts at `column`. */
void winograd_mark_tile(const struct bound_stage *stage, const struct winograd_tile *tile,
                        int64_t group, int64_t column);

#endif
