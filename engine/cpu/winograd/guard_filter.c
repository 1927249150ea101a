/* The part of the Winograd guard that examines the filter when it is packed. */
#include <math.h>

#include "engine/cpu/ops/epilogue.h"
#include "engine/cpu/winograd/guard.h"
#include "engine/scalar_convert.h"

/* A channel whose typical weight is below this fraction of the largest gets a profile of 0. */
constexpr float MIN_PROFILE = 0x1p-12F;

/* These are relative to the mean of a filter's weights, each divided by the profile. A filter is
 * rejected if it has too many small weights, or one channel with only tiny ones: the inputs that
 * they meet would count toward the estimate of S, but not toward S. */
constexpr float SMALL_WEIGHT = 0.03F;
constexpr float MAX_SMALL_FRACTION = 0.125F;
/* By the number of taps, up to 5, because the mean of a few may be small by chance. */
static const float min_channel_weights[] = {[2] = 0.001F, 0.008F, 0.025F, 0.04F};
/* A larger weight counts as this much toward the scale, because it may meet a zero. */
constexpr float MAX_COUNTED_WEIGHT = 3.0F;
/* A tap with a smaller mean lowers the scale, because a window may have inputs under it alone. */
constexpr float MIN_TAP_WEIGHT = 0.6F;

/* Terms of one sign round less randomly. Weights of one sign lower the scale by this fraction. */
constexpr float SAME_SIGN_DISCOUNT = 0.5F;
/* Equal terms round in one direction, which makes errors several times larger. */
constexpr float MAX_REPEATED_FRACTION = 0.625F;
constexpr float MAX_EXACT_INTEGER = 255.0F;

/* Sets the profile to each channel's geometric mean over the filters, which no single filter can
 * dominate. The bits of a float stand for its logarithm. */
static void compute_profile(const struct bound_stage *stage, int64_t group, vf *untransformed)
{
    const struct winograd *state = stage->plan->state;
    const int64_t filter_count = winograd_count_profiled_filters(state),
                  tap_count = state->fallback_gemm.depth / state->channel_count;
    float *profile = winograd_get_profile(stage, group);
    memset(profile, 0, (size_t)round_up(state->channel_count, LANES) * sizeof *profile);
    for (int64_t column = 0; column < filter_count; column += PANEL_COLUMNS) {
        const int64_t column_count = min64(filter_count - column, PANEL_COLUMNS),
                      row_vectors = ceil_div(column_count, LANES);
        winograd_load_panel(stage, group, column, column_count, untransformed);
        for (int64_t channel = 0; channel < state->channel_count; channel++) {
            vf logarithms = {};
            for (int64_t v = 0; v < row_vectors; v++) {
                vf sum = {};
                for (int64_t tap = 0; tap < tap_count; tap++)
                    sum += vf_abs(
                        untransformed[(tap * state->channel_count + channel) * row_vectors + v]);
                logarithms += __builtin_convertvector((vi)sum, vf);
            }
            for (int lane = 0; lane < LANES; lane++)
                profile[channel] += logarithms[lane];
        }
    }
    float largest = 0;
    for (int64_t channel = 0; channel < state->channel_count; channel++)
        largest = profile[channel] > largest ? profile[channel] : largest;
    for (int64_t channel = 0; channel < state->channel_count; channel++) {
        const float bits =
            (float)float_bits(1) + (profile[channel] - largest) / (float)filter_count;
        profile[channel] =
            bits >= (float)float_bits(MIN_PROFILE) ? float_from_bits((uint32_t)bits) : 0;
    }
}

void winograd_compute_profiles(const struct bound_stage *stage, int64_t task, void *scratch)
{
    const struct winograd *state = stage->plan->state;
    const int64_t end = get_task_begin(task + 1, stage->task_count, state->group_count);
    for (int64_t group = get_task_begin(task, stage->task_count, state->group_count); group < end;
         group++)
        compute_profile(stage, group, scratch);
}

/* One vector of filters. Weight [tap][channel] is at `(tap * channel_count + channel) * step`. */
struct filter_vector {
    const vf *weights;
    int64_t step, tap_count, channel_count;
    const float *profile;
    float *inverse_profile; /* 0 where the profile is */
    int64_t profiled_count; /* channels whose profile is not 0 */
};

/* Returns each filter's mean weight, relative to the profile. Sets the lanes of `rejected` for
 * filters that are not finite, have a weak channel or repeat their weights, and for those of small
 * integers, whose results must be exact. Sets the lanes of `is_zero` for filters of zeros. */
static vf compute_means(const struct filter_vector *f, vi *rejected, vi *is_zero)
{
    const float rounder = 0x1p23F;
    vf total = {}, min_sum = vf_splat(INFINITY), largest = {};
    vi is_integer = ~(vi){}, repeat_count = {};
    for (int64_t channel = 0; channel < f->channel_count; channel++) {
        const int64_t previous = channel ? -f->step : f->step;
        const vf *weight = f->weights + channel * f->step;
        vf sum = {};
        for (int64_t tap = 0; tap < f->tap_count; tap++, weight += f->channel_count * f->step) {
            const vf size = vf_abs(*weight);
            sum += size;
            is_integer &= (size + rounder - rounder == size) & (size <= MAX_EXACT_INTEGER);
            repeat_count -= *weight == weight[previous];
        }
        largest = vf_max(largest, sum);
        sum *= f->inverse_profile[channel];
        total += sum;
        if (f->profile[channel] > 0)
            min_sum = vf_min(min_sum, sum);
    }
    *is_zero = (largest == 0) & (total == 0);
    *rejected = is_integer | ~(total < INFINITY) |
                (min_sum <=
                 total * (min_channel_weights[min64(f->tap_count, 5)] / (float)f->profiled_count)) |
                (repeat_count >
                 (int32_t)(MAX_REPEATED_FRACTION * (float)(f->tap_count * f->channel_count)));
    return total / (float)(f->tap_count * f->profiled_count);
}

static vf compute_scales(const struct filter_vector *f)
{
    vi rejected, is_zero, small_count = {};
    const vf mean = compute_means(f, &rejected, &is_zero);
    const vf small = mean * SMALL_WEIGHT, limit = mean * MAX_COUNTED_WEIGHT;
    vf total = {}, min_sum = vf_splat(INFINITY), net_total = {};
    const vf *weight = f->weights;
    for (int64_t tap = 0; tap < f->tap_count; tap++) {
        vf sum = {}, net_sum = {};
        for (int64_t channel = 0; channel < f->channel_count; channel++, weight += f->step) {
            const vf signed_relative = *weight * f->inverse_profile[channel],
                     relative = vf_abs(signed_relative);
            net_sum += signed_relative;
            sum += vf_min(relative, limit);
            small_count -= relative < small;
        }
        total += sum;
        net_total += vf_abs(net_sum);
        min_sum = vf_min(min_sum, sum);
    }
    small_count -= (int32_t)(f->tap_count * (f->channel_count - f->profiled_count));
    rejected |=
        small_count > (int32_t)(MAX_SMALL_FRACTION * (float)(f->tap_count * f->profiled_count));
    const vf same_sign = net_total / (mean * (float)(f->tap_count * f->profiled_count));
    const vf scale = vf_min(total / (float)f->tap_count, min_sum / MIN_TAP_WEIGHT) /
                     (float)f->profiled_count * (1 - SAME_SIGN_DISCOUNT * same_sign * same_sign);
    return vf_select(is_zero, vf_splat(0),
                     vf_select(rejected | ~(scale > 0), vf_splat(WINOGRAD_REJECTED), scale));
}

void winograd_check_filters(const struct bound_stage *stage, int64_t group, int64_t column,
                            vf *untransformed)
{
    const struct winograd *state = stage->plan->state;
    struct filter_vector filters = {
        .step = ceil_div(min64(state->filter_count - column, PANEL_COLUMNS), LANES),
        .tap_count = state->fallback_gemm.depth / state->channel_count,
        .channel_count = state->channel_count,
        .profile = winograd_get_profile(stage, group)};
    filters.inverse_profile = (float *)(untransformed + state->fallback_gemm.depth * filters.step);
    for (int64_t channel = 0; channel < state->channel_count; channel++) {
        const float weight = filters.profile[channel];
        filters.inverse_profile[channel] = weight > 0 ? 1 / weight : 0;
        filters.profiled_count += weight > 0;
    }
    float *scales = winograd_get_scales(stage, group, column);
    bool is_rejected = false;
    for (int64_t v = 0; v < filters.step; v++) {
        filters.weights = untransformed + v;
        const vf scale = compute_scales(&filters);
        vf_store(scales + v * LANES, scale);
        is_rejected |= vi_any(scale < 0);
    }
    if (is_rejected)
        scales[0] = WINOGRAD_REJECTED;
}
