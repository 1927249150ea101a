/* The `window_gradient` solver: backward filter for groups with few input channels, vectorized
 * across output channels.
 *
 * A region of x is staged with its padding, and stays planar or channels-last. A window then
 * consists of lines of adjacent floats, which are split into segments. The pixels are split into
 * partitions: one stage accumulates each partition, and a second one reduces the partitions. */
#include <math.h>

#include "engine/cpu/backward_filter/few_channels_microkernel.h"
#include "engine/cpu/depthwise/channel_blocking.h"
#include "engine/cpu/device.h"
#include "engine/cpu/simd/compensated_sum.h"
#include "engine/cpu/simd/load_store.h"

constexpr int MAX_GROUP_CHANNELS = 8;
constexpr int MAX_STAGED_CHANNELS = 32;
constexpr int MAX_SEGMENTS = 256;
/* Accumulators stay in registers for one region, and a partition adds up at most
 * MAX_PARTITION_REGIONS regions. */
constexpr int MAX_REGION_PIXELS = CPU_MAX_RUN_TERMS;
constexpr int MIN_REGION_PIXELS = 32;
constexpr int MAX_PARTITION_REGIONS = CPU_MAX_RUN_COUNT;
constexpr int MAX_STAGED_BYTES = 256 << 10;

struct few_channels_gradient {
    struct channel_blocking filters; /* one group's output channels, each treated as a group */
    struct tile_grid grid;
    int64_t group_count, partition_count;
    int64_t groups_per_staging; /* staged together, to use complete cache lines of a pixel */
    bool y_in_place;
    /* Layout of the staged x. One of `plane_count` and `pixel_size` is the channel count, and the
     * other is 1. Steps are in floats. */
    int64_t plane_count, pixel_size, plane_step, slice_step, row_step;
    int64_t segments_per_line, segment_count, segment_length;
    int32_t offsets[MAX_SEGMENTS];
};

/* The channel and tap of one float of a segment. A line's last segment may overlap its
 * predecessor. */
struct window_position {
    int64_t channel, tap[SPATIAL_RANK];
};

static struct window_position get_window_position(const struct problem *p,
                                                  const struct few_channels_gradient *state,
                                                  int64_t segment, int64_t i)
{
    const int64_t line = segment / state->segments_per_line, rows = get_filter_size(p, 1),
                  slices = get_filter_size(p, 0);
    i += min64(segment % state->segments_per_line * state->segment_length,
               get_filter_size(p, 2) * state->pixel_size - state->segment_length);
    return (struct window_position){line / rows / slices + i % state->pixel_size,
                                    {line / rows % slices, line % rows, i / state->pixel_size}};
}

/* Copies `run_count` runs of `length` elements. Each is followed by zeros up to a full vector,
 * which overwrite only padding or data that is copied later. */
KERNEL void copy_runs(enum dtype dtype, const void *x, int64_t offset, int64_t step,
                      int64_t run_count, int64_t length, float *destination)
{
    if (length == LANES) {
        for (int64_t run = 0; run < run_count; run++, offset += step, destination += LANES)
            vf_store(destination, lanes_load(dtype, x, offset, 1, LANES));
        return;
    }
    for (int64_t run = 0; run < run_count; run++, offset += step, destination += length)
        for (int64_t i = 0; i < length; i += LANES)
            vf_store(destination + i, lanes_load(dtype, x, offset + i, 1, length - i));
}

static void stage_x(const struct bound_stage *stage, const struct region *y, const struct region *x,
                    int64_t group, float *staged)
{
    const struct problem *p = &stage->plan->problem;
    const struct few_channels_gradient *state = stage->plan->state;
    const struct view *view = problem_get_x(p);
    const struct axis *axis = view->axis;
    const bool is_contiguous = axis_has_stride(&axis[AXIS_W], state->pixel_size);
    const int64_t run_count = is_contiguous ? 1 : x->size[2],
                  run_length = state->pixel_size * (is_contiguous ? x->size[2] : 1),
                  first =
                      get_region_offset(view, x, group * state->plane_count * state->pixel_size);
    if (!x->size[0] || !x->size[1] || !x->size[2])
        return;
    staged += (x->first[0] - get_window_origin(p, 0, y->first[0])) * state->slice_step +
              (x->first[1] - get_window_origin(p, 1, y->first[1])) * state->row_step +
              (x->first[2] - get_window_origin(p, 2, y->first[2])) * state->pixel_size;
    const int64_t plane_count =
        state->plane_count * min64(state->groups_per_staging, state->group_count - group);
    for (int64_t d = 0; d < x->size[0]; d++) {
        for (int64_t h = 0; h < x->size[1]; h++) {
            int64_t offset = first + d * axis[AXIS_D].stride + h * axis[AXIS_H].stride;
            float *destination = staged + d * state->slice_step + h * state->row_step;
            for (int64_t i = 0; i < plane_count; i++,
                         offset += state->pixel_size * axis[AXIS_C].stride,
                         destination += state->plane_step) {
                if (view->dtype == DTYPE_F32)
                    copy_runs(DTYPE_F32, stage->buffer[SLOT_A], offset, axis[AXIS_W].stride,
                              run_count, run_length, destination);
                else
                    copy_runs(view->dtype, stage->buffer[SLOT_A], offset, axis[AXIS_W].stride,
                              run_count, run_length, destination);
            }
        }
    }
}

/* Returns the address of output channel vector `block` in `region` of dy: in the operand, or at
 * `staged` after staging it. */
static const float *prepare_dy(const struct bound_stage *stage, const struct region *region,
                               int64_t group, int64_t block, vf *staged)
{
    const struct few_channels_gradient *state = stage->plan->state;
    const struct view *y = problem_get_y(&stage->plan->problem);
    const char *base = (const char *)stage->buffer[SLOT_B] + group * state->filters.group_count *
                                                                 y->axis[AXIS_C].stride *
                                                                 dtype_get_size(y->dtype);
    if (state->y_in_place)
        return (const float *)base +
               get_region_offset(y, region, block_get_first_group(&state->filters, block));
    const struct lane_offsets lanes =
        get_channel_lane_offsets(y, &state->filters, &state->filters.y, block, 0);
    block_gather(staged, region->size[2], region->size[1] * region->size[2], base, y, &lanes,
                 region);
    return (const float *)staged;
}

static int64_t count_passes(const struct few_channels_gradient *state, int64_t vector_count)
{
    return ceil_div(state->segment_count,
                    MAX_ACCUMULATORS / (vector_count * state->segment_length));
}

/* Returns a prefetcher for all channels of `region`, to run while the previous region is
 * accumulated. */
static struct prefetcher create_prefetcher(const struct bound_stage *stage, enum slot slot,
                                           const struct region *region, int64_t prefetch_count)
{
    const struct view *view = &stage->plan->problem.view[slot];
    const uintptr_t base = (uintptr_t)stage->buffer[slot],
                    begin = base + get_region_offset(view, region, 0) * dtype_get_size(view->dtype);
    const int64_t elements = (region->size[1] - 1) * view->axis[AXIS_H].stride +
                             region->size[2] * view->axis[AXIS_W].stride;
    return axis_has_stride(&view->axis[AXIS_C], 1)
               ? make_prefetcher(begin, begin + elements * dtype_get_size(view->dtype),
                                 prefetch_count)
               : (struct prefetcher){base, 0};
}

static void accumulate_region(const struct bound_stage *stage, int64_t index, vf *partial_sums,
                              vf *scratch)
{
    const struct problem *p = &stage->plan->problem;
    const struct few_channels_gradient *state = stage->plan->state;
    const struct axis *y_axis = problem_get_y(p)->axis;
    const struct region y = get_tile_region(p, &state->grid, index), x = get_input_region(p, &y),
                        next_y = get_tile_region(p, &state->grid,
                                                 min64(index + 1, state->grid.count - 1)),
                        next_x = get_input_region(p, &next_y);
    const int64_t pixel_count = y.size[1] * y.size[2],
                  steps = pixel_count * state->group_count *
                          ceil_div(state->filters.count, MAX_FILTER_VECTORS) *
                          count_passes(state, min64(state->filters.count, MAX_FILTER_VECTORS));
    float *staged = (float *)(scratch + (int64_t)MAX_FILTER_VECTORS * MAX_REGION_PIXELS);
    struct few_channels_args args = {
        .row_count = y.size[1],
        .column_count = y.size[2],
        .partial_sums_step = state->segment_count * state->segment_length,
        .x_row = state->row_step * p->stride[1],
        .x_column = state->pixel_size * p->stride[2],
        .y_row = state->y_in_place ? y_axis[AXIS_H].stride : y.size[2] * LANES,
        .y_column = state->y_in_place ? y_axis[AXIS_W].stride : LANES,
        .prefetchers = {create_prefetcher(stage, SLOT_A, &next_x, steps),
                        create_prefetcher(stage, SLOT_B, &next_y, steps)}};
    bool has_padding = false;
    for (int axis = 0; axis < SPATIAL_RANK; axis++)
        has_padding |= x.size[axis] < get_receptive_field(p, axis, y.size[axis]);
    if (has_padding)
        memset(staged, 0,
               (size_t)(state->groups_per_staging * state->plane_count * state->plane_step) *
                   sizeof(float));

    for (int64_t group = 0; group < state->group_count; group++) {
        if (group % state->groups_per_staging == 0)
            stage_x(stage, &y, &x, group, staged);
        args.x =
            staged + group % state->groups_per_staging * state->plane_count * state->plane_step;
        for (int64_t block = 0, vector_count; block < state->filters.count; block += vector_count) {
            vector_count = min64(state->filters.count - block, MAX_FILTER_VECTORS);
            args.y = prepare_dy(stage, &y, group, block, scratch);
            if (vector_count > 1)
                args.y_vector =
                    prepare_dy(stage, &y, group, block + 1, scratch + pixel_count) - args.y;
            for (int64_t remaining = count_passes(state, vector_count), segment = 0, count;
                 remaining; remaining--, segment += count) {
                count = ceil_div(state->segment_count - segment, remaining);
                args.offsets = state->offsets + segment;
                args.partial_sums = partial_sums + segment * state->segment_length;
                few_channels_get_microkernel(state->segment_length, count, vector_count)(&args);
            }
            partial_sums += vector_count * args.partial_sums_step;
        }
    }
}

static int64_t count_partition_vectors(const struct few_channels_gradient *state)
{
    return state->group_count * state->filters.count * state->segment_count * state->segment_length;
}

static void accumulate_partitions(const struct bound_stage *stage, int64_t task, void *scratch)
{
    const struct few_channels_gradient *state = stage->plan->state;
    for (int64_t partition = get_task_begin(task, stage->task_count, state->partition_count);
         partition < get_task_begin(task + 1, stage->task_count, state->partition_count);
         partition++) {
        vf *partial_sums =
            (vf *)stage->buffer[BUFFER_WORKSPACE] + partition * count_partition_vectors(state);
        memset(partial_sums, 0, (size_t)count_partition_vectors(state) * sizeof(vf));
        for (int64_t region_index =
                 get_task_begin(partition, state->partition_count, state->grid.count);
             region_index <
             get_task_begin(partition + 1, state->partition_count, state->grid.count);
             region_index++)
            accumulate_region(stage, region_index, partial_sums, scratch);
    }
}

/* Reduces the partitions into dw. Tasks get complete lines, because the segments of one line may
 * overlap. */
static void reduce_partitions(const struct bound_stage *stage, int64_t task, void *)
{
    const struct problem *p = &stage->plan->problem;
    const struct few_channels_gradient *state = stage->plan->state;
    const struct view *w = problem_get_w(p);
    const int64_t line_count = state->segment_count / state->segments_per_line,
                  block_vectors = state->segment_count * state->segment_length,
                  end = get_task_begin(task + 1, stage->task_count, line_count) *
                        state->segments_per_line * state->segment_length;
    for (int64_t i = get_task_begin(task, stage->task_count, line_count) *
                     state->segments_per_line * state->segment_length;
         i < end; i++) {
        const struct window_position position =
            get_window_position(p, state, i / state->segment_length, i % state->segment_length);
        int64_t offset = position.channel * w->axis[FILTER_I].stride;
        for (int axis = 0; axis < SPATIAL_RANK; axis++)
            offset += position.tap[axis] * w->axis[FILTER_D + axis].stride;
        const vf *partial_sums = (const vf *)stage->buffer[BUFFER_WORKSPACE] + i;
        for (int64_t group = 0; group < state->group_count;
             group++, offset += w->axis[FILTER_G].stride)
            for (int64_t block = 0; block < state->filters.count;
                 block++, partial_sums += block_vectors)
                lanes_store(w->dtype, stage->buffer[SLOT_OUT],
                            offset + block_get_first_group(&state->filters, block) *
                                         w->axis[FILTER_O].stride,
                            w->axis[FILTER_O].stride, state->filters.group_count,
                            vf_sum_compensated(partial_sums, count_partition_vectors(state),
                                               state->partition_count));
    }
}

/* Returns the cost of one pixel for `vector_count` vectors of dy, in vector multiply-adds. */
static double estimate_pixel_cost(const struct few_channels_gradient *state, int64_t vector_count)
{
    if (!vector_count)
        return 0;
    const double pass_count = (double)count_passes(state, vector_count),
                 accumulator_count =
                     (double)(state->segment_count * state->segment_length * vector_count);
    return fmax(accumulator_count + pass_count * (vector_count == 1 ? 2 : 0.5), 9 * pass_count);
}

static double estimate_group_cost(const struct few_channels_gradient *state)
{
    const int64_t pairs = state->filters.count / MAX_FILTER_VECTORS;
    return (double)pairs * estimate_pixel_cost(state, MAX_FILTER_VECTORS) +
           estimate_pixel_cost(state, state->filters.count % MAX_FILTER_VECTORS);
}

/* Chooses the cheapest segment length, and among equals the longest, which needs the fewest
 * pointers. Returns false if no kernel fits. */
static bool choose_segments(const struct problem *p, struct few_channels_gradient *state)
{
    const int64_t line = get_filter_size(p, 2) * state->pixel_size;
    struct few_channels_gradient candidate = *state;
    for (candidate.segment_length = 1; candidate.segment_length <= min64(line, MAX_SEGMENT_LENGTH);
         candidate.segment_length++) {
        candidate.segments_per_line = ceil_div(line, candidate.segment_length);
        candidate.segment_count = state->plane_count * get_filter_size(p, 0) *
                                  get_filter_size(p, 1) * candidate.segments_per_line;
        if (few_channels_get_microkernel(candidate.segment_length, 1, MAX_FILTER_VECTORS) &&
            candidate.segment_count <= MAX_SEGMENTS &&
            (!state->segment_length ||
             estimate_group_cost(&candidate) <= estimate_group_cost(state)))
            *state = candidate;
    }
    return state->segment_length;
}

/* Chooses regions such that two fit the cache with all their channels. Returns false if the staged
 * x exceeds MAX_STAGED_BYTES. */
static bool choose_regions(const struct plan *plan, struct few_channels_gradient *state)
{
    const struct problem *p = &plan->problem;
    const struct view *x = problem_get_x(p), *y = problem_get_y(p);
    const double cached_pixels = 0.3 * (double)cpu_get_properties(plan->device)->l2_bytes /
                                 (double)(view_count_bytes(x) + view_count_bytes(y)) *
                                 (double)view_count_elements(y) / (double)y->axis[AXIS_C].size;
    const int64_t pixel_count =
                      axis_has_stride(&x->axis[AXIS_C], 1)
                          ? (int64_t)fmin(fmax(cached_pixels, MIN_REGION_PIXELS), MAX_REGION_PIXELS)
                          : MAX_REGION_PIXELS,
                  width = y->axis[AXIS_W].size,
                  region_width = ceil_div(width, ceil_div(width, pixel_count));
    state->grid = make_tile_grid(p, pixel_count / region_width, region_width);
    const double floats = (double)(state->plane_count * state->pixel_size) *
                          (double)get_receptive_field(p, 0, 1) *
                          (double)get_receptive_field(p, 1, state->grid.tile_height) *
                          (double)get_receptive_field(p, 2, state->grid.tile_width);
    if (floats * sizeof(float) > MAX_STAGED_BYTES)
        return false;
    state->row_step = get_receptive_field(p, 2, state->grid.tile_width) * state->pixel_size;
    state->slice_step = get_receptive_field(p, 1, state->grid.tile_height) * state->row_step;
    state->plane_step = get_receptive_field(p, 0, 1) * state->slice_step + LANES;
    state->groups_per_staging =
        axis_has_stride(&x->axis[AXIS_C], 1)
            ? min64(MAX_STAGED_CHANNELS / state->pixel_size, state->group_count)
            : 1;
    state->groups_per_staging =
        min64(state->groups_per_staging, MAX_STAGED_BYTES / (int64_t)(floats * sizeof(float)));
    for (int64_t segment = 0; segment < state->segment_count; segment++) {
        const struct window_position position = get_window_position(p, state, segment, 0);
        state->offsets[segment] =
            (int32_t)(position.channel * (state->plane_count > 1 ? state->plane_step : 1) +
                      position.tap[0] * p->dilation[0] * state->slice_step +
                      position.tap[1] * p->dilation[1] * state->row_step +
                      position.tap[2] * state->pixel_size);
    }
    return true;
}

/* Returns the equivalent number of bytes to read `view`. Reading part of each pixel costs up to
 * four extra cache lines. */
static double estimate_read_bytes(const struct view *view)
{
    const int64_t size = dtype_get_size(view->dtype), used = view->axis[AXIS_C].size * size,
                  skipped = axis_has_stride(&view->axis[AXIS_C], 1)
                                ? view->axis[AXIS_W].stride * size - used
                                : 0;
    return (double)view_count_bytes(view) *
           (1 + (double)min64(max64(skipped, 0), 4 * (int64_t)CACHE_LINE_BYTES) / (double)used);
}

static double estimate_work_ns(const struct plan *plan, const struct few_channels_gradient *state)
{
    const struct problem *p = &plan->problem;
    const struct view *x = problem_get_x(p), *y = problem_get_y(p);
    const double multiply_add_ns = LANES / cpu_get_properties(plan->device)->multiply_adds_per_ns,
                 pixel_count = (double)view_count_elements(y) / (double)y->axis[AXIS_C].size,
                 rows = (double)(state->plane_count * state->plane_step) / (double)state->row_step;
    const int64_t row_vectors =
        axis_has_stride(&x->axis[AXIS_W], state->pixel_size)
            ? ceil_div(state->row_step, LANES)
            : state->row_step / state->pixel_size * ceil_div(state->pixel_size, LANES);
    const double pixel_ns = estimate_group_cost(state) * multiply_add_ns +
                            (state->y_in_place ? 0
                                               : (double)state->filters.count *
                                                     block_estimate_copy_ns(y, &state->filters.y)),
                 region_ns = 30 + rows * (2 + 0.4 * (double)row_vectors) +
                             estimate_group_cost(state) * multiply_add_ns *
                                 (2 + 0.3 * (double)state->grid.tile_height);
    return (double)state->group_count *
               (pixel_count * pixel_ns + (double)state->grid.count * region_ns) +
           60 * (double)state->grid.count +
           0.1 * cpu_estimate_stream_ns(estimate_read_bytes(x) + estimate_read_bytes(y));
}

static bool build(struct search *, struct plan *plan)
{
    const struct problem *p = &plan->problem;
    const struct axis *w = problem_get_w(p)->axis;
    struct few_channels_gradient *state = plan->state;
    state->group_count = w[FILTER_G].size;
    state->filters = channel_blocking_create(&(struct view){
        .axis = {
            [FILTER_G] = w[FILTER_O], [FILTER_O] = make_axis(1, 0), [FILTER_I] = make_axis(1, 0)}});
    state->y_in_place = block_is_in_place(problem_get_y(p), &state->filters.y, DTYPE_F32) &&
                        w[FILTER_O].size >= LANES &&
                        get_aliasing_stride(problem_get_y(p)) < MIN_ALIASING_STRIDE_BYTES;
    state->pixel_size = axis_has_stride(&problem_get_x(p)->axis[AXIS_C], 1) ? w[FILTER_I].size : 1;
    state->plane_count = w[FILTER_I].size / state->pixel_size;
    if (!choose_segments(p, state) || !choose_regions(plan, state))
        return false;

    const double work = estimate_work_ns(plan, state);
    const int64_t thread_count = plan->device->worker_count;
    /* Each partition has its own copy of the result. */
    const int64_t max_partition_count =
        view_count_elements(problem_get_y(p)) / (8 * view_count_elements(problem_get_w(p)));
    const int64_t task_count =
        min64(cpu_count_tasks(plan->device, work, state->grid.count),
              max64(max64(max_partition_count, thread_count), cpu_count_target_tasks(work)));
    state->partition_count =
        min64(round_up(ceil_div(state->grid.count, MAX_PARTITION_REGIONS), task_count),
              state->grid.count);
    const double vector_count =
                     (double)state->partition_count * (double)count_partition_vectors(state),
                 reduction_ns =
                     1.5 * vector_count + 0.5 * (double)view_count_elements(problem_get_w(p));
    if (vector_count > (double)MAX_ELEMENTS)
        return false;
    plan_reserve_workspace(plan, (int64_t)vector_count * (int64_t)sizeof(vf));
    cpu_add_stage(plan, PHASE_RUN, accumulate_partitions, task_count, work);
    cpu_add_stage(plan, PHASE_RUN, reduce_partitions,
                  cpu_count_tasks(plan->device, reduction_ns,
                                  state->segment_count / state->segments_per_line),
                  reduction_ns);
    return true;
}

static const char *check_support(const struct device *, const struct problem *p)
{
    if (p->op != OP_BACKWARD_FILTER)
        return "the operation is not a backward-filter convolution";
    if (problem_get_w(p)->axis[FILTER_I].size > MAX_GROUP_CHANNELS)
        return "a group has more than 8 input channels";
    if (view_is_blocked(problem_get_x(p)) || view_is_blocked(problem_get_y(p)) ||
        view_is_blocked(problem_get_w(p)))
        return "x, dy or dw has a blocked channel layout";
    return p->dilation[2] > 1 && get_filter_size(p, 2) > 1
               ? "the filter's width axis has a dilation above 1"
               : nullptr;
}

const struct solver ISA_NAME(solver_window_gradient) = {
    .name = "window_gradient",
    .check_support = check_support,
    .build = build,
    .state_size = sizeof(struct few_channels_gradient)};
