/* Partitions a convolution's output y into tiles, and computes the region of x that each tile
 * reads. */
#ifndef ENGINE_CPU_CONV_TILING_H
#define ENGINE_CPU_CONV_TILING_H

#include "engine/shape/problem.h"

/* A rectangular region of one image. */
struct region {
    int64_t image, first[SPATIAL_RANK], size[SPATIAL_RANK];
};

/* A partition of y into `count` tiles. Each tile is in one depth plane, has at most `tile_height`
 * rows and `tile_width` columns, and starts at a multiple of `row_alignment` rows. */
struct tile_grid {
    int64_t tile_height, tile_width, row_tile_count, column_tile_count, count, row_alignment;
};

/* The range of taps along one axis that are not padding, and the index that the first one reads
 * within a region of x. */
struct tap_range {
    int64_t first, count, input_index;
};

/* Returns ceil(n / divisor), or 0 for a negative `n`. Skips the slow division in the common case
 * that `divisor` is 1. */
static inline int64_t ceil_div_nonnegative(int64_t n, int64_t divisor)
{
    return n <= 0 ? 0 : divisor == 1 ? n : ceil_div(n, divisor);
}

static inline int64_t get_filter_size(const struct problem *p, int axis)
{
    return problem_get_w(p)->axis[FILTER_D + axis].size;
}

static inline int64_t count_filter_taps(const struct problem *p)
{
    return get_filter_size(p, 0) * get_filter_size(p, 1) * get_filter_size(p, 2);
}

static inline struct region get_filter_region(const struct problem *p)
{
    return (struct region){
        .size = {get_filter_size(p, 0), get_filter_size(p, 1), get_filter_size(p, 2)}};
}

/* Returns the index in x that the first tap of `output` reads; it is negative in the padding. */
static inline int64_t get_window_origin(const struct problem *p, int axis, int64_t output)
{
    return output * p->stride[axis] - p->pad[axis];
}

/* Returns the extent of x, padding included, that `output_count` consecutive outputs read. */
static inline int64_t get_receptive_field(const struct problem *p, int axis, int64_t output_count)
{
    return (output_count - 1) * p->stride[axis] +
           (get_filter_size(p, axis) - 1) * p->dilation[axis] + 1;
}

static inline struct tile_grid partition_output(const struct problem *p, int64_t row_tile_count,
                                                int64_t max_width, int64_t unit)
{
    const struct axis *y = problem_get_y(p)->axis;
    const int64_t row_count = y[AXIS_H].size,
                  column_tile_count = ceil_div(y[AXIS_W].size, max_width);
    return (struct tile_grid){
        .tile_height = min64(round_up(ceil_div(row_count, row_tile_count), unit), row_count),
        .tile_width = min64(y[AXIS_W].size, max_width),
        .row_tile_count = row_tile_count,
        .column_tile_count = column_tile_count,
        .count = y[AXIS_N].size * y[AXIS_D].size * row_tile_count * column_tile_count,
        .row_alignment = unit};
}

static inline struct tile_grid make_aligned_tile_grid(const struct problem *p, int64_t max_height,
                                                      int64_t max_width, int64_t unit)
{
    return partition_output(
        p, ceil_div(problem_get_y(p)->axis[AXIS_H].size, round_up(max_height, unit)), max_width,
        unit);
}

static inline struct tile_grid make_tile_grid(const struct problem *p, int64_t max_height,
                                              int64_t max_width)
{
    return make_aligned_tile_grid(p, max_height, max_width, 1);
}

/* Refines a grid of few tiles, if that gives each of `task_count` tasks the same number of tiles.
 */
static inline struct tile_grid balance_tile_grid(const struct problem *p, struct tile_grid grid,
                                                 int64_t task_count)
{
    const struct axis *y = problem_get_y(p)->axis;
    if (grid.count >= 8 * task_count)
        return grid;
    const int64_t row_tile_count = round_up(
        grid.row_tile_count, task_count / gcd64(grid.count / grid.row_tile_count, task_count));
    if (row_tile_count <= ceil_div(y[AXIS_H].size, grid.row_alignment))
        return partition_output(p, row_tile_count, grid.tile_width, grid.row_alignment);
    const int64_t column_tile_count =
        round_up(grid.column_tile_count,
                 task_count / gcd64(grid.count / grid.column_tile_count, task_count));
    const int64_t width = round_up(ceil_div(y[AXIS_W].size, column_tile_count), 2);
    return width >= 16 ? partition_output(p, grid.row_tile_count, min64(width, grid.tile_width),
                                          grid.row_alignment)
                       : grid;
}

/* Returns the first item of part `index`, when `item_count` items are split into `part_count`
 * parts. The larger parts are spread evenly, so that equally long runs of parts have nearly equal
 * sizes. */
static inline int64_t get_part_begin(int64_t item_count, int64_t part_count, int64_t index)
{
    return (int64_t)((__int128)index * item_count / part_count);
}

/* Returns the region of y that tile `index` covers. */
static inline struct region get_tile_region(const struct problem *p, const struct tile_grid *grid,
                                            int64_t index)
{
    const struct axis *y = problem_get_y(p)->axis;
    const int64_t plane = index / grid->column_tile_count / grid->row_tile_count,
                  row_tile = index / grid->column_tile_count % grid->row_tile_count;
    const int64_t column = index % grid->column_tile_count * grid->tile_width;
    const int64_t unit_count = ceil_div_nonnegative(y[AXIS_H].size, grid->row_alignment);
    const int64_t row = get_part_begin(unit_count, grid->row_tile_count, row_tile) *
                        grid->row_alignment,
                  end = min64(get_part_begin(unit_count, grid->row_tile_count, row_tile + 1) *
                                  grid->row_alignment,
                              y[AXIS_H].size);
    return (struct region){
        .image = plane / y[AXIS_D].size,
        .first = {plane % y[AXIS_D].size, row, column},
        .size = {1, end - row, min64(grid->tile_width, y[AXIS_W].size - column)}};
}

/* Returns the region of x that the region `y` reads, without padding. It may be empty. */
static inline struct region get_input_region(const struct problem *p, const struct region *y)
{
    struct region x = {.image = y->image};
    for (int a = 0; a < SPATIAL_RANK; a++) {
        const int64_t size = problem_get_x(p)->axis[AXIS_D + a].size;
        const int64_t origin = get_window_origin(p, a, y->first[a]);
        x.first[a] = min64(max64(origin, 0), size);
        x.size[a] =
            max64(min64(origin + get_receptive_field(p, a, y->size[a]), size) - x.first[a], 0);
    }
    return x;
}

/* Returns, for backward data without dilation, the indices along `axis` within the region `a` that
 * scatter into `output_count` outputs from `output` on: their number in `count`, and the first in
 * `input_index`. `first` is the tap that connects that index to `output`. */
static inline struct tap_range get_scatter_source_range(const struct problem *p, int axis,
                                                        int64_t output, int64_t output_count,
                                                        const struct region *a)
{
    const int64_t stride = p->stride[axis],
                  position = output + p->pad[axis] - a->first[axis] * stride;
    const int64_t first = ceil_div_nonnegative(position - get_filter_size(p, axis) + 1, stride);
    const int64_t end = min64(ceil_div_nonnegative(position + output_count, stride), a->size[axis]);
    return first < end ? (struct tap_range){position - first * stride, end - first, first}
                       : (struct tap_range){};
}

/* Returns the region of A that scatters into the region `out` of the output. It may be empty. */
static inline struct region get_scatter_source_region(const struct problem *p,
                                                      const struct region *out)
{
    struct region a = {.image = out->image};
    for (int i = 0; i < SPATIAL_RANK; i++) {
        a.size[i] = p->view[SLOT_A].axis[AXIS_D + i].size;
        const struct tap_range sources =
            get_scatter_source_range(p, i, out->first[i], out->size[i], &a);
        a.first[i] = sources.input_index;
        a.size[i] = sources.count;
    }
    return a;
}

/* Returns the element offset at which `box` starts in `channel` of an activation. */
static inline int64_t get_region_offset(const struct view *view, const struct region *box,
                                        int64_t channel)
{
    int64_t offset =
        box->image * view->axis[AXIS_N].stride + axis_get_offset(&view->axis[AXIS_C], channel);
    for (int a = 0; a < SPATIAL_RANK; a++)
        offset += box->first[a] * view->axis[AXIS_D + a].stride;
    return offset;
}

/* Returns the taps of `output` along `axis` that read within the region `x`. */
static inline struct tap_range get_in_bounds_taps(const struct problem *p, int axis, int64_t output,
                                                  const struct region *x)
{
    const int64_t origin = get_window_origin(p, axis, output) - x->first[axis];
    const int64_t dilation = p->dilation[axis], first = ceil_div_nonnegative(-origin, dilation);
    const int64_t end =
        min64(ceil_div_nonnegative(x->size[axis] - origin, dilation), get_filter_size(p, axis));
    if (first >= end)
        return (struct tap_range){};
    return (struct tap_range){first, end - first, origin + first * dilation};
}

/* Returns whether no output's receptive field is entirely before x or entirely after it. */
static inline bool is_padding_shallow(const struct problem *p)
{
    for (int a = 0; a < SPATIAL_RANK; a++)
        if (p->pad[a] >= get_receptive_field(p, a, 1) ||
            get_window_origin(p, a, problem_get_y(p)->axis[AXIS_D + a].size - 1) >=
                problem_get_x(p)->axis[AXIS_D + a].size)
            return false;
    return true;
}

/* Returns the range of the `output_count` outputs for which one tap reads within [0, size).
 * `input_index` is the index that the tap reads for the first output. */
static inline struct tap_range get_in_bounds_outputs(const struct problem *p, int axis,
                                                     int64_t input_index, int64_t size,
                                                     int64_t output_count)
{
    const int64_t first = min64(ceil_div_nonnegative(-input_index, p->stride[axis]), output_count),
                  end = min64(ceil_div_nonnegative(size - input_index, p->stride[axis]),
                              output_count);
    return (struct tap_range){first, max64(end - first, 0), input_index};
}

/* Estimates the fraction of the taps along `axis` that are not padding. */
static inline double estimate_non_padding_fraction(const struct problem *p, int axis)
{
    const struct axis *x = &problem_get_x(p)->axis[AXIS_D];
    const struct region all_of_x = {.size = {x[0].size, x[1].size, x[2].size}};
    const int64_t output_count = problem_get_y(p)->axis[AXIS_D + axis].size,
                  sample_count = min64(output_count, 64);
    int64_t in_bounds_count = 0;
    for (int64_t i = 0; i < sample_count; i++)
        in_bounds_count +=
            get_in_bounds_taps(p, axis, (2 * i + 1) * output_count / (2 * sample_count), &all_of_x)
                .count;
    return (double)in_bounds_count / (double)(sample_count * get_filter_size(p, axis));
}

#endif
