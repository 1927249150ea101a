/* The part of the Winograd guard that examines each job's inputs and products. */
#include "engine/cpu/winograd/guard.h"

#include <math.h>

#include "engine/cpu/ops/epilogue.h"

/* The largest ratio of the root of a tile's energy to the estimate of S. An output's error is about
 * 2^-23 of that root, so this leaves several standard deviations below 1e-5 S. */
constexpr float MAX_NOISE_RATIO = 12.0F;
/* A window's magnitude is at most its L1 norm less this many times its L2 norm. */
constexpr float L2_DISCOUNT = 2.5F;
/* Products that cancel over the channels hide the size of their terms. So the largest window of a
 * tile is limited too: its L1 norm relative to the smallest, and its L2 norm to the magnitude. */
constexpr float MAX_L1_RATIO = 8.0F;
constexpr float MAX_L2_RATIO = 1.5F;
/* Outside this range, squares may underflow or overflow. */
constexpr float MIN_SQUARED_VALUE = 1e-16F;
constexpr float MAX_SQUARED_VALUE = 1e18F;

/* The norms are indexed by [group][image][pixel]. */
static pixel_norms *get_norms(const struct bound_stage *stage, int64_t group, int64_t image)
{
    const struct winograd *state = stage->plan->state;
    const struct axis *x = problem_get_x(&stage->plan->problem)->axis;
    return (pixel_norms *)((char *)stage->buffer[BUFFER_WORKSPACE] + state->norms_offset) +
           (group * x[AXIS_N].size + image) * x[AXIS_D].size * x[AXIS_H].size * x[AXIS_W].size;
}

/* Returns the sums of the lanes of LANES vectors, which it overwrites. */
KERNEL vf sum_lanes(vf *vectors)
{
    vf_transpose(vectors);
    UNROLLED_FOR (int count = LANES / 2; count; count /= 2)
        UNROLLED_FOR (int i = 0; i < count; i++)
            vectors[i] += vectors[i + count];
    return vectors[0];
}

/* Computes the norms of `count` pixels, at most LANES, that are `step` floats apart. */
static void measure_pixels(const float *x, int64_t step, int64_t count, const float *profile,
                           int64_t channel_count, pixel_norms *norms)
{
    enum { PIXELS_AT_ONCE = 4 };
    vf sums[LANES], squares[LANES];
    for (int64_t first = 0; first < LANES; first += PIXELS_AT_ONCE) {
        vf sum[PIXELS_AT_ONCE] = {}, square[PIXELS_AT_ONCE] = {};
        const float *pixels[PIXELS_AT_ONCE];
        UNROLLED_FOR (int i = 0; i < PIXELS_AT_ONCE; i++)
            pixels[i] = x + min64(first + i, count - 1) * step;
        for (int64_t channel = 0; channel < channel_count; channel += LANES) {
            const vf weight = vf_load(profile + channel);
            UNROLLED_FOR (int i = 0; i < PIXELS_AT_ONCE; i++) {
                const vf term =
                    vf_load_up_to(pixels[i] + channel, channel_count - channel) * weight;
                sum[i] += vf_abs(term);
                square[i] = vf_fma(term, term, square[i]);
            }
        }
        UNROLLED_FOR (int i = 0; i < PIXELS_AT_ONCE; i++) {
            sums[first + i] = sum[i];
            squares[first + i] = square[i];
        }
    }
    const vf l1 = sum_lanes(sums), sum_of_squares = sum_lanes(squares),
             l2 = vf_sqrt(sum_of_squares);
    for (int64_t i = 0; i < count; i++)
        norms[i] = (pixel_norms){l1[i], l2[i], sum_of_squares[i]};
}

void winograd_measure_pixels(const struct bound_stage *stage, int64_t task, void *)
{
    const struct winograd *state = stage->plan->state;
    const struct axis *x = problem_get_x(&stage->plan->problem)->axis;
    const int64_t mark_count =
                      gemm_get_row_mask_index(&state->fallback_gemm, state->group_count, 0),
                  first_mark = get_task_begin(task, stage->task_count, mark_count);
    memset((char *)stage->buffer[BUFFER_WORKSPACE] + state->row_mask_offset + first_mark, 0,
           (size_t)(get_task_begin(task + 1, stage->task_count, mark_count) - first_mark));

    const int64_t width = x[AXIS_W].size,
                  pixel_count =
                      view_count_elements(problem_get_x(&stage->plan->problem)) / x[AXIS_C].size,
                  end = get_task_begin(task + 1, stage->task_count, pixel_count);
    pixel_norms *norms = get_norms(stage, 0, 0);
    for (int64_t pixel = get_task_begin(task, stage->task_count, pixel_count); pixel < end;) {
        const int64_t row = pixel / width, plane = row / x[AXIS_H].size,
                      row_end = min64((row + 1) * width, end);
        const float *inputs =
            (const float *)stage->buffer[SLOT_A] + plane / x[AXIS_D].size * x[AXIS_N].stride +
            plane % x[AXIS_D].size * x[AXIS_D].stride + row % x[AXIS_H].size * x[AXIS_H].stride;
        for (int64_t count; pixel < row_end; pixel += count) {
            count = min64(row_end - pixel, LANES);
            for (int64_t group = 0; group < state->group_count; group++)
                measure_pixels(inputs + (pixel - row * width) * x[AXIS_W].stride +
                                   group * state->channel_count,
                               x[AXIS_W].stride, count, winograd_get_profile(stage, group),
                               state->channel_count, norms + group * pixel_count + pixel);
        }
    }
}

/* Returns how many of a tile's outputs on spatial axis `i` exist. */
KERNEL int count_outputs(const struct plan *plan, const struct winograd_tile *tile, int i)
{
    const struct winograd_axis *axis = &((const struct winograd *)plan->state)->axis[i];
    const int64_t remaining_count =
        problem_get_y(&plan->problem)->axis[AXIS_D + i].size - tile->first[i];
    return (int)min64(ceil_div_nonnegative(remaining_count, axis->spacing), axis->output_count);
}

/* The taps of one output that are not padding along one axis, in pixels of an image. */
struct window_axis {
    int64_t first, count, step;
};

KERNEL pixel_norms sum_plane(const pixel_norms *first, struct window_axis rows,
                             struct window_axis columns)
{
    pixel_norms total = {};
    for (int64_t row = 0; row < rows.count; row++, first += rows.step) {
        pixel_norms sum = first[0];
        for (int64_t column = 1; column < columns.count; column++)
            sum += first[column * columns.step];
        total += sum;
    }
    return total;
}

KERNEL pixel_norms sum_window(const pixel_norms *image, struct window_axis planes,
                              struct window_axis rows, struct window_axis columns)
{
    const pixel_norms *first = image + planes.first + rows.first + columns.first;
    /* A loop-free path for the most common window. */
    if (planes.count == 1 && rows.count == 3 && columns.count == 3) {
        pixel_norms sums[3];
        UNROLLED_FOR (int row = 0; row < 3; row++, first += rows.step)
            sums[row] = first[0] + first[columns.step] + first[2 * columns.step];
        return sums[0] + sums[1] + sums[2];
    }
    pixel_norms total = {};
    for (int64_t plane = 0; plane < planes.count && columns.count; plane++, first += planes.step)
        total += sum_plane(first, rows, columns);
    return total;
}

KERNEL float select_min(float a, float b)
{
    return a < b ? a : b;
}

float winograd_estimate_tile(const struct bound_stage *stage, const struct winograd_tile *tile,
                             int64_t group)
{
    const struct problem *p = &stage->plan->problem;
    const struct winograd *state = stage->plan->state;
    const struct axis *axis = &problem_get_x(p)->axis[AXIS_D];
    const struct region x = {.size = {axis[0].size, axis[1].size, axis[2].size}};
    struct window_axis windows[SPATIAL_RANK][MAX_TILE_OUTPUTS];
    int counts[SPATIAL_RANK];
    int64_t stride = 1;
    UNROLLED_FOR (int i = SPATIAL_RANK - 1; i >= 0; stride *= x.size[i--]) {
        counts[i] = i ? count_outputs(stage->plan, tile, i) : 1;
        for (int j = 0; j < counts[i]; j++) {
            const struct tap_range taps =
                get_in_bounds_taps(p, i, tile->first[i] + j * state->axis[i].spacing, &x);
            windows[i][j] = (struct window_axis){taps.input_index * stride, taps.count,
                                                 p->dilation[i] * stride};
        }
    }

    const pixel_norms *image = get_norms(stage, group, tile->image);
    float magnitude = INFINITY, min_l1 = INFINITY, max_l1 = 0, max_l2 = 0, total = 0;
    for (int i = 0; i < counts[1]; i++) {
        for (int j = 0; j < counts[2]; j++) {
            const pixel_norms window =
                sum_window(image, windows[0][0], windows[1][i], windows[2][j]);
            const float l1 = window[PIXEL_L1], l2 = sqrtf(window[PIXEL_SQUARES]);
            magnitude =
                select_min(magnitude, select_min(l1 - window[PIXEL_L2], l1 - L2_DISCOUNT * l2));
            min_l1 = select_min(min_l1, l1);
            max_l1 = l1 > max_l1 ? l1 : max_l1;
            max_l2 = l2 > max_l2 ? l2 : max_l2;
            total += l1;
        }
    }
    if (total == 0)
        return 0;
    const bool is_uniform = max_l1 <= MAX_L1_RATIO * min_l1 && max_l2 <= MAX_L2_RATIO * magnitude;
    return is_uniform && magnitude >= MIN_SQUARED_VALUE && total <= MAX_SQUARED_VALUE
               ? magnitude
               : WINOGRAD_REJECTED;
}

bool winograd_is_within_bound(const struct winograd *state, float magnitude, const float *scales,
                              const vf *sums_of_squares, struct winograd_values products,
                              int64_t count)
{
    if (magnitude < 0 || scales[0] < 0)
        return false;
    vi rejected = {};
    for (int64_t i = 0; i < count; i += LANES, sums_of_squares++) {
        const vi exists = vi_lane_indices() < (int32_t)(count - i);
        const vf scale = vf_load(scales + i), limit = scale * (MAX_NOISE_RATIO * magnitude);
        if (magnitude > 0) {
            const vi is_in_range = (limit >= MIN_SQUARED_VALUE) & (limit <= MAX_SQUARED_VALUE);
            rejected |=
                exists & ~((*sums_of_squares <= limit * limit) & (is_in_range | (scale == 0)));
            continue;
        }
        for (int position = 0; position < state->position_count; position++)
            rejected |= exists & (vf_load(products.data + position * products.stride + i) != 0);
    }
    return !vi_any(rejected);
}

void winograd_mark_tile(const struct bound_stage *stage, const struct winograd_tile *tile,
                        int64_t group, int64_t column)
{
    const struct winograd *state = stage->plan->state;
    const struct axis *y = &problem_get_y(&stage->plan->problem)->axis[AXIS_D];
    char *row_mask =
        (char *)stage->buffer[BUFFER_WORKSPACE] + state->row_mask_offset +
        gemm_get_row_mask_index(&state->fallback_gemm, group, column) +
        ((tile->image * y[0].size + tile->first[0]) * y[1].size + tile->first[1]) * y[2].size +
        tile->first[2];
    const int row_count = count_outputs(stage->plan, tile, 1),
              column_count = count_outputs(stage->plan, tile, 2);
    for (int i = 0; i < row_count; i++)
        for (int j = 0; j < column_count; j++)
            row_mask[i * state->axis[1].spacing * y[2].size + j * state->axis[2].spacing] = 1;
}
