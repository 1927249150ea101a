/* Packs the im2col matrix of an NCHW image into panels: a row for each channel and tap, in the
 * filter's order, and a column for each output pixel. */
#include "engine/cpu/gemm/pack_b.h"

#include <math.h>

/* Up to LANES consecutive output pixels of one image row. */
struct pixels {
    const float *image;
    int64_t input_position[SPATIAL_RANK]; /* of the first pixel's first tap */
    int64_t count, begin, end, row_floats;
    float *destination; /* in row `begin` */
};

/* The positions within a line of x of a pixel vector's inputs, for one tap along the width. */
struct gather {
    int64_t first, available_count;
    vi indices, valid_mask;
};

KERNEL vf load_line_vector(const float *line, const struct gather *gather, int64_t vector)
{
    int64_t remaining_count = gather->available_count - vector * LANES;
    return remaining_count > 0 ? vf_load_up_to(line + vector * LANES, remaining_count)
                               : vf_splat(0);
}

/* Loads the inputs of a pixel vector. `stride` is 0 if it is not a compile-time constant;
 * `runtime_stride` then applies. */
KERNEL vf gather_inputs(const float *line, const struct gather *gather, int64_t stride,
                        int64_t runtime_stride)
{
    vf value =
        stride == 1
            ? vf_permute(load_line_vector(line, gather, 0), gather->indices & (LANES - 1))
            : vf_permute_two(load_line_vector(line, gather, 0), load_line_vector(line, gather, 1),
                             gather->indices & (2 * LANES - 1));
    for (int64_t v = 2; v < (stride ? stride : runtime_stride); v += 2)
        value = vf_select(gather->indices >= (int32_t)(v * LANES),
                          vf_permute_two(load_line_vector(line, gather, v),
                                         load_line_vector(line, gather, v + 1),
                                         gather->indices & (2 * LANES - 1)),
                          value);
    return (vf)((vi)value & gather->valid_mask);
}

KERNEL void pack_tap(const struct problem *p, const struct pixels *pixels, int64_t tap,
                     const int64_t *line_offsets, int64_t stride)
{
    const int64_t tap_count = p->view[SLOT_B].axis[FILTER_W].size, count = pixels->count,
                  start = pixels->input_position[2] + tap * p->dilation[2],
                  runtime_stride = p->stride[2];
    struct gather gather = {.first = max64(start, 0)};
    gather.available_count = p->view[SLOT_A].axis[AXIS_W].size - gather.first;
    gather.indices = vi_lane_indices() * (int32_t)runtime_stride + (int32_t)(start - gather.first);
    gather.valid_mask = (gather.indices >= 0) & (vi_lane_indices() < (int32_t)count);
    if (gather.available_count <= 0)
        gather.first = 0;

    /* The first line may have begun in the block before. */
    int64_t k = pixels->begin - pixels->begin % tap_count + tap;
    if (k < pixels->begin) {
        k += tap_count;
        line_offsets++;
    }
    const float *image = pixels->image + gather.first;
    const int64_t step = tap_count * pixels->row_floats;
    float *destination = pixels->destination + (k - pixels->begin) * pixels->row_floats;
    for (int64_t end = pixels->end; k < end; k += tap_count, line_offsets++, destination += step)
        vf_store_up_to(destination,
                       *line_offsets == INT64_MIN
                           ? vf_splat(0)
                           : gather_inputs(image + *line_offsets, &gather, stride, runtime_stride),
                       count);
}

/* Stores the offset of each line of x that the panel's rows read, or INT64_MIN for padding. */
static void list_line_offsets(const struct problem *p, const struct pixels *pixels,
                              int64_t *line_offsets)
{
    const struct axis *x = p->view[SLOT_A].axis, *w = p->view[SLOT_B].axis;
    int64_t first = pixels->begin / w[FILTER_W].size,
            count = ceil_div(pixels->end, w[FILTER_W].size) - first;
    int64_t row = first % w[FILTER_H].size, plane = first / w[FILTER_H].size % w[FILTER_D].size,
            channel = first / w[FILTER_H].size / w[FILTER_D].size;
    for (int64_t i = 0; i < count; i++) {
        int64_t d = pixels->input_position[0] + plane * p->dilation[0],
                h = pixels->input_position[1] + row * p->dilation[1];
        bool is_in_bounds =
            (uint64_t)d < (uint64_t)x[AXIS_D].size && (uint64_t)h < (uint64_t)x[AXIS_H].size;
        line_offsets[i] =
            is_in_bounds ? channel * x[AXIS_C].stride + d * x[AXIS_D].stride + h * x[AXIS_H].stride
                         : INT64_MIN;
        if (++row < w[FILTER_H].size)
            continue;
        row = 0;
        if (++plane == w[FILTER_D].size) {
            plane = 0;
            channel++;
        }
    }
}

static void pack_pixel_vector(const struct problem *p, const struct pixels *pixels,
                              const int64_t *line_offsets)
{
    const int64_t tap_count = p->view[SLOT_B].axis[FILTER_W].size;
    int64_t tap = pixels->begin % tap_count;
    for (int64_t remaining_count = min64(pixels->end - pixels->begin, tap_count);
         remaining_count > 0; remaining_count--, tap = tap + 1 < tap_count ? tap + 1 : 0) {
        if (p->stride[2] == 1)
            pack_tap(p, pixels, tap, line_offsets, 1);
        else if (p->stride[2] == 2)
            pack_tap(p, pixels, tap, line_offsets, 2);
        else
            pack_tap(p, pixels, tap, line_offsets, 0);
    }
}

void im2col_pack_panel(const struct problem *p, const float *image, int64_t first_column,
                       int64_t column_count, int64_t begin, int64_t end, float *panel)
{
    const struct axis *y = p->view[SLOT_OUT].axis;
    int64_t line_offsets[IM2COL_MAX_ROWS + 1];
    struct pixels pixels = {
        .image = image, .begin = begin, .end = end, .row_floats = round_up(column_count, LANES)};
    for (int64_t k = 0; k < end - begin && column_count % LANES; k++)
        vf_store(panel + (k + 1) * pixels.row_floats - LANES, vf_splat(0));
    int64_t line = first_column / y[AXIS_W].size, pixel = first_column % y[AXIS_W].size;
    for (int64_t column = 0; column < column_count; line++, pixel = 0) {
        pixels.input_position[0] = line / y[AXIS_H].size * p->stride[0] - p->pad[0];
        pixels.input_position[1] = line % y[AXIS_H].size * p->stride[1] - p->pad[1];
        list_line_offsets(p, &pixels, line_offsets);
        for (; column < column_count && pixel < y[AXIS_W].size;
             column += pixels.count, pixel += pixels.count) {
            pixels.count = min64(min64(column_count - column, y[AXIS_W].size - pixel), LANES);
            pixels.input_position[2] = pixel * p->stride[2] - p->pad[2];
            pixels.destination = panel + column;
            pack_pixel_vector(p, &pixels, line_offsets);
        }
    }
}

double estimate_im2col_ns(const struct problem *p)
{
    int64_t width = p->view[SLOT_OUT].axis[AXIS_W].size;
    double vectors_per_row =
        (double)ceil_div(width, LANES) + (width % LANES ? (double)width / PANEL_COLUMNS : 0);
    /* Many channels need more streams than the hardware prefetcher tracks. */
    double stall_factor = p->view[SLOT_A].axis[AXIS_C].size > 8 ? 1.9 : 1;
    /* Each tap along the width is set up once for all the lines of a block. */
    double line_count = fmin((double)problem_get_reduction_size(p), IM2COL_MAX_ROWS) /
                        (double)p->view[SLOT_B].axis[FILTER_W].size;
    return (stall_factor * (2 + 0.7 * (double)p->stride[2]) + 8 / fmax(line_count, 1)) *
           vectors_per_row / (double)width;
}
