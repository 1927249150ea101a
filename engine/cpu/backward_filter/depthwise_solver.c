/* The `depthwise_gradient` solver: backward filter for depthwise and narrow groups, vectorized
 * across channels. The pixels are split into partitions. One stage accumulates each partition, and
 * a second one reduces the partitions.
 *
 * Channels-last operands are read in place if they are f32 or the 3x3 microkernel supports them;
 * others are staged. */
#include <math.h>

#include "engine/cpu/backward_filter/depthwise_3x3_microkernel.h"
#include "engine/cpu/backward_filter/depthwise_microkernel.h"
#include "engine/cpu/depthwise/channel_blocking.h"
#include "engine/cpu/device.h"
#include "engine/cpu/simd/compensated_sum.h"

constexpr int MAX_REGION_HEIGHT = 16;
/* Accumulators stay in registers for at most MAX_RUN_PIXELS pixels, and a partition adds up about
 * MAX_PARTITION_RUNS such runs. */
constexpr int MAX_RUN_PIXELS = CPU_MAX_RUN_TERMS;
constexpr int MAX_PARTITION_RUNS = CPU_MAX_RUN_COUNT;
constexpr int MIN_PARTITION_PIXELS = 1024;
constexpr int MIN_CHUNK_CHANNELS = 128;
constexpr int MIN_REGION_PIXELS = 56;
constexpr int MAX_STAGED_BYTES = 256 << 10;

struct depthwise_gradient {
    struct channel_blocking blocks;
    struct tile_grid grid;
    const struct gradient_kernel_shape *shape;       /* nullptr selects the 3x3 microkernel */
    int64_t tap_step, streams_per_row, stream_count; /* a stream is some taps of one filter row */
    int64_t partition_count, chunk_count;
    int64_t tap_count, block_vectors; /* `block_vectors` is the size of one block's partial sums */
    /* Steps between planes, slices, rows and columns, in floats. */
    struct operand_steps {
        int64_t plane, axis[SPATIAL_RANK];
        bool in_place;
    } x, y;
};

/* One region of y within a partition, for a range of blocks. */
struct work_tile {
    struct region x, y;
    int64_t first_block, end_block;
    vf *partial_sums;
    struct row_run *runs, *runs_end; /* stored at the start of the scratch memory */
};

static bool has_channels_last(const struct problem *p)
{
    return axis_has_stride(&problem_get_x(p)->axis[AXIS_C], 1);
}

static bool prefetches_regions(const struct problem *p, const struct depthwise_gradient *state)
{
    return state->chunk_count == 1 && state->shape->window_size > 1 && has_channels_last(p);
}

static int64_t count_run_list_vectors(const struct depthwise_gradient *state)
{
    return ceil_div(ceil_div(state->stream_count, state->shape->stream_count) *
                        state->grid.tile_height * (int64_t)sizeof(struct row_run),
                    sizeof(vf));
}

/* Returns the outputs along `axis` for which `tap` is inside x, and the tap's position in x's
 * region at the first output. */
static struct tap_range find_valid_outputs(const struct problem *p,
                                           const struct work_tile *work_tile, int axis, int64_t tap,
                                           int64_t outputs)
{
    const int64_t position = get_window_origin(p, axis, work_tile->y.first[axis]) +
                             tap * p->dilation[axis] - work_tile->x.first[axis];
    return get_in_bounds_outputs(p, axis, position, work_tile->x.size[axis], outputs);
}

/* Describes stream `index` in `*stream`. Returns a mask of the rows in which it is inside x. */
static unsigned find_stream(const struct problem *p, const struct depthwise_gradient *state,
                            const struct work_tile *work_tile, int64_t index,
                            struct tap_stream *stream)
{
    const int64_t line = index / state->streams_per_row, n = index % state->streams_per_row,
                  window = state->shape->window_size,
                  tap = n / state->tap_step * state->tap_step * window + n % state->tap_step;
    const struct tap_range slice =
                               find_valid_outputs(p, work_tile, 0, line / get_filter_size(p, 1), 1),
                           rows = find_valid_outputs(p, work_tile, 1, line % get_filter_size(p, 1),
                                                     work_tile->y.size[1]),
                           columns = find_valid_outputs(p, work_tile, 2, tap,
                                                        work_tile->y.size[2] + window - 1);
    if (!slice.count || !rows.count || !columns.count)
        return 0;
    *stream = (struct tap_stream){
        slice.input_index * state->x.axis[0] + rows.input_index * state->x.axis[1] +
            columns.input_index * state->x.axis[2],
        (int32_t)columns.first, (int32_t)columns.count,
        (int32_t)(line * get_filter_size(p, 2) + tap),
        (int32_t)min64(ceil_div(get_filter_size(p, 2) - tap, state->tap_step), window)};
    return ((1U << rows.count) - 1) << rows.first;
}

/* Appends a run that starts at `row`. A stream that is entirely in the padding reads
 * another stream's pixels and stores no taps. */
static void add_run(const struct problem *p, const struct depthwise_gradient *state,
                    struct work_tile *work_tile, const struct tap_stream *streams,
                    unsigned valid_mask, int64_t row)
{
    struct row_run *run = work_tile->runs_end++;
    *run = (struct row_run){.row = row,
                            .row_count = 1,
                            .inner_begin = state->shape->window_size - 1,
                            .inner_end = work_tile->y.size[2]};
    for (int s = 0; s < state->shape->stream_count; s++) {
        struct tap_stream *stream = &run->streams[s];
        *stream = streams[valid_mask >> s & 1 ? s : __builtin_ctz(valid_mask)];
        stream->tap_count *= (int32_t)(valid_mask >> s & 1);
        stream->offset += row * p->stride[1] * state->x.axis[1];
        run->inner_begin = max64(run->inner_begin, stream->first);
        run->inner_end = min64(run->inner_end, stream->first + stream->length);
        run->end = max64(run->end, stream->first + stream->length);
    }
}

static void list_runs(const struct problem *p, const struct depthwise_gradient *state,
                      struct work_tile *work_tile)
{
    work_tile->runs_end = work_tile->runs;
    for (int64_t first = 0; first < state->stream_count; first += state->shape->stream_count) {
        struct tap_stream streams[MAX_STREAMS];
        unsigned rows[MAX_STREAMS] = {}, previous_mask = 0;
        for (int s = 0; s < min64(state->shape->stream_count, state->stream_count - first); s++)
            rows[s] = find_stream(p, state, work_tile, first + s, &streams[s]);
        for (int64_t row = 0; row < work_tile->y.size[1]; row++) {
            unsigned valid_mask = 0;
            for (int s = 0; s < MAX_STREAMS; s++)
                valid_mask |= (rows[s] >> row & 1) << s;
            if (valid_mask && valid_mask == previous_mask &&
                (work_tile->runs_end[-1].row_count + 1) * work_tile->y.size[2] <= MAX_RUN_PIXELS)
                work_tile->runs_end[-1].row_count++;
            else if (valid_mask)
                add_run(p, state, work_tile, streams, valid_mask, row);
            previous_mask = valid_mask;
        }
    }
}

/* Adds one region of one or two blocks to all their partial sums. */
static void accumulate_block(const struct depthwise_gradient *state,
                             const struct work_tile *work_tile,
                             enum gradient_kernel_variant variant, const float *x, const float *y,
                             struct depthwise_gradient_args *args)
{
    const struct channel_blocking *blocks = &state->blocks;
    const int64_t rotation_vectors = blocks->x.plane_count * state->tap_count;
    vf *const partial_sums = args->partial_sums;
    args->second_offset = variant == VARIANT_TWO_BLOCKS ? state->block_vectors : rotation_vectors;
    for (int64_t y_plane = 0; y_plane < blocks->y.plane_count; y_plane++) {
        args->y = y + y_plane * state->y.plane;
        for (int64_t rotation = 0; rotation < blocks->rotation_count;
             rotation += get_variant_width(variant)) {
            args->rotation_indices[0] = get_rotation_indices(blocks, rotation + 1);
            args->rotation_indices[1] = get_rotation_indices(blocks, rotation + 2);
            for (int64_t x_plane = 0; x_plane < blocks->x.plane_count; x_plane++) {
                args->x = x + x_plane * state->x.plane;
                args->partial_sums =
                    partial_sums +
                    (y_plane * blocks->rotation_count + rotation) * rotation_vectors +
                    x_plane * state->tap_count;
                for (const struct row_run *run = work_tile->runs; run < work_tile->runs_end; run++)
                    state->shape->run[variant](args, run);
            }
        }
    }
}

static enum gradient_kernel_variant choose_variant(const struct depthwise_gradient *state,
                                                   int64_t block, int64_t end_block)
{
    const bool has_double_variants = state->shape->run[VARIANT_TWO_BLOCKS];
    if (state->blocks.rotation_count > 1)
        return has_double_variants ? VARIANT_TWO_ROTATIONS : VARIANT_ROTATION;
    return has_double_variants && state->x.in_place && state->y.in_place &&
                   block + 1 < min64(end_block, count_full_blocks(&state->blocks))
               ? VARIANT_TWO_BLOCKS
               : VARIANT_BLOCK;
}

/* Returns the address of `block` of `region`: in the operand, or at `staged` after staging it. */
static const float *prepare_block(const struct bound_stage *stage, enum slot slot,
                                  const struct region *region, int64_t block, float *staged)
{
    const struct depthwise_gradient *state = stage->plan->state;
    const struct view *view = &stage->plan->problem.view[slot];
    const struct channel_mapping *mapping = slot == SLOT_A ? &state->blocks.x : &state->blocks.y;
    const struct operand_steps *steps = slot == SLOT_A ? &state->x : &state->y;
    if (steps->in_place)
        return (const float *)stage->buffer[slot] +
               get_region_offset(view, region,
                                 block_get_first_group(&state->blocks, block) *
                                     mapping->channels_per_group);
    for (int64_t plane = 0; plane < mapping->plane_count; plane++) {
        const struct lane_offsets lanes =
            get_channel_lane_offsets(view, &state->blocks, mapping, block, plane);
        block_gather((vf *)(staged + plane * steps->plane), steps->axis[1] / LANES,
                     steps->axis[0] / LANES, stage->buffer[slot], view, &lanes, region);
    }
    return staged;
}

/* Returns whether the same taps of work tiles `a` and `b` are in the padding. */
static bool have_same_borders(const struct problem *p, const struct work_tile *a,
                              const struct work_tile *b)
{
    for (int axis = 0; axis < SPATIAL_RANK; axis++)
        if (a->y.size[axis] != b->y.size[axis] || a->x.size[axis] != b->x.size[axis] ||
            get_window_origin(p, axis, a->y.first[axis]) - a->x.first[axis] !=
                get_window_origin(p, axis, b->y.first[axis]) - b->x.first[axis])
            return false;
    return true;
}

/* Returns a prefetcher for `region`, from the first row that the previous region did not include. A
 * block reads one cache line per pixel, which gets a third of the memory bandwidth, so the next
 * region is prefetched sequentially. */
static struct prefetcher create_prefetcher(const struct bound_stage *stage, enum slot slot,
                                           struct region region, int64_t new_rows,
                                           int64_t prefetch_count)
{
    const struct view *view = &stage->plan->problem.view[slot];
    struct region last = region;
    for (int axis = 0; axis < SPATIAL_RANK; axis++)
        last.first[axis] += region.size[axis] - 1;
    region.first[0] = last.first[0];
    region.first[1] += region.first[1] ? max64(region.size[1] - new_rows, 0) : 0;
    const uintptr_t base = (uintptr_t)stage->buffer[slot];
    return make_prefetcher(base + get_region_offset(view, &region, 0) * dtype_get_size(view->dtype),
                           base + get_region_offset(view, &last, view->axis[AXIS_C].size) *
                                      dtype_get_size(view->dtype),
                           prefetch_count);
}

static void accumulate_work_tile(const struct bound_stage *stage, const struct work_tile *work_tile,
                                 const struct region *next)
{
    const struct problem *p = &stage->plan->problem;
    const struct depthwise_gradient *state = stage->plan->state;
    struct depthwise_gradient_args args = {.column_count = work_tile->y.size[2],
                                           .tap_step = state->tap_step,
                                           .x_row = state->x.axis[1] * p->stride[1],
                                           .x_column = state->x.axis[2] * p->stride[2],
                                           .y_row = state->y.axis[1],
                                           .y_column = state->y.axis[2],
                                           .x_prefetcher = {(uintptr_t)work_tile, 0},
                                           .y_prefetcher = {(uintptr_t)work_tile, 0}};
    if (next && prefetches_regions(p, state)) {
        const int64_t columns = max64(work_tile->y.size[2] - state->shape->window_size, 1),
                      steps = work_tile->y.size[1] * columns * state->blocks.count *
                              ceil_div(count_filters_per_block(&state->blocks), 2) *
                              ceil_div(state->stream_count, state->shape->stream_count);
        args.y_prefetcher = create_prefetcher(stage, SLOT_B, *next, next->size[1], steps);
        args.x_prefetcher = create_prefetcher(stage, SLOT_A, get_input_region(p, next),
                                              next->size[1] * p->stride[1], steps);
    }
    float *x = (float *)work_tile->runs + count_run_list_vectors(state) * LANES;
    float *y = x + (state->x.in_place ? 0 : state->blocks.x.plane_count * state->x.plane);
    for (int64_t block = work_tile->first_block; block < work_tile->end_block;) {
        const enum gradient_kernel_variant variant =
            choose_variant(state, block, work_tile->end_block);
        args.partial_sums = work_tile->partial_sums + block * state->block_vectors;
        const float *x_block = prepare_block(stage, SLOT_A, &work_tile->x, block, x),
                    *y_block = prepare_block(stage, SLOT_B, &work_tile->y, block, y);
        if (state->chunk_count > 1 && state->x.in_place && state->y.in_place) {
            /* Other tasks own the rest of each pixel, so prefetch only the next blocks. */
            const uintptr_t distance = 2 * (uintptr_t)CACHE_LINE_BYTES;
            args.x_prefetcher = (struct prefetcher){(uintptr_t)x_block + distance,
                                                    state->x.axis[2] * sizeof(float)};
            args.y_prefetcher = (struct prefetcher){(uintptr_t)y_block + distance,
                                                    state->y.axis[2] * sizeof(float)};
        }
        accumulate_block(state, work_tile, variant, x_block, y_block, &args);
        block += variant == VARIANT_TWO_BLOCKS ? 2 : 1;
    }
}

static void run_general_kernel(const struct bound_stage *stage, struct work_tile work_tile,
                               int64_t region_index, int64_t end_region)
{
    const struct problem *p = &stage->plan->problem;
    const struct depthwise_gradient *state = stage->plan->state;
    for (struct region next = get_tile_region(p, &state->grid, region_index);
         region_index < end_region;) {
        const struct work_tile previous = work_tile;
        work_tile.y = next;
        work_tile.x = get_input_region(p, &work_tile.y);
        if (!have_same_borders(p, &work_tile, &previous))
            list_runs(p, state, &work_tile);
        next = get_tile_region(p, &state->grid, ++region_index);
        accumulate_work_tile(stage, &work_tile, region_index < state->grid.count ? &next : nullptr);
    }
}

static void run_3x3_kernel(const struct bound_stage *stage, struct work_tile work_tile,
                           int64_t region_index, int64_t end_region)
{
    const struct problem *p = &stage->plan->problem;
    const struct depthwise_gradient *state = stage->plan->state;
    const struct depthwise_3x3_args args = {
        stage->buffer[SLOT_A],
        stage->buffer[SLOT_B],
        work_tile.first_block,
        work_tile.end_block,
        (vf *)work_tile.runs,
        work_tile.partial_sums + work_tile.first_block * state->block_vectors};
    for (; region_index < end_region; region_index++) {
        work_tile.y = get_tile_region(p, &state->grid, region_index);
        depthwise_3x3_accumulate(p, &args, &work_tile.y);
    }
}

/* Returns the first block of chunk `chunk`. A partial last block is in the chunk of the block that
 * it overlaps. */
static int64_t get_chunk_start(const struct channel_blocking *blocks, int64_t chunk,
                               int64_t chunk_count)
{
    return chunk == chunk_count ? blocks->count
                                : get_task_begin(chunk, chunk_count, count_full_blocks(blocks));
}

static void write_blocks(const struct bound_stage *stage, int64_t first, int64_t end, vf *total)
{
    const struct problem *p = &stage->plan->problem;
    const struct depthwise_gradient *state = stage->plan->state;
    const struct region full_filter = get_filter_region(p);
    for (int64_t block = first; block < end; block++) {
        const vf *partial_sums =
            (vf *)stage->buffer[BUFFER_WORKSPACE] + block * state->block_vectors;
        for (int64_t filter = 0; filter < count_filters_per_block(&state->blocks);
             filter++, partial_sums += state->tap_count) {
            for (int64_t k = 0; k < state->tap_count && state->partition_count > 1; k++)
                total[k] =
                    vf_sum_compensated(partial_sums + k, state->blocks.count * state->block_vectors,
                                       state->partition_count);
            const struct lane_offsets lanes =
                get_filter_lane_offsets(problem_get_w(p), &state->blocks, block, filter);
            block_scatter(state->partition_count > 1 ? total : partial_sums, full_filter.size[2],
                          full_filter.size[1] * full_filter.size[2], stage->buffer[SLOT_OUT],
                          problem_get_w(p), &lanes, &full_filter);
        }
    }
}

static void accumulate_partitions(const struct bound_stage *stage, int64_t task, void *scratch)
{
    const struct depthwise_gradient *state = stage->plan->state;
    const int64_t count = state->partition_count * state->chunk_count,
                  end = get_task_begin(task + 1, stage->task_count, count);
    for (int64_t i = get_task_begin(task, stage->task_count, count); i < end; i++) {
        const int64_t partition = i / state->chunk_count, chunk = i % state->chunk_count;
        struct work_tile work_tile = {
            .first_block = get_chunk_start(&state->blocks, chunk, state->chunk_count),
            .end_block = get_chunk_start(&state->blocks, chunk + 1, state->chunk_count),
            .partial_sums = (vf *)stage->buffer[BUFFER_WORKSPACE] +
                            partition * state->blocks.count * state->block_vectors,
            .runs = scratch};
        memset(work_tile.partial_sums + work_tile.first_block * state->block_vectors, 0,
               (size_t)((work_tile.end_block - work_tile.first_block) * state->block_vectors) *
                   sizeof(vf));
        (state->shape ? run_general_kernel : run_3x3_kernel)(
            stage, work_tile, get_task_begin(partition, state->partition_count, state->grid.count),
            get_task_begin(partition + 1, state->partition_count, state->grid.count));
        if (state->partition_count == 1)
            write_blocks(stage, work_tile.first_block, work_tile.end_block, scratch);
    }
}

static void reduce_partitions(const struct bound_stage *stage, int64_t task, void *scratch)
{
    const struct channel_blocking *blocks =
        &((const struct depthwise_gradient *)stage->plan->state)->blocks;
    write_blocks(stage, get_chunk_start(blocks, task, stage->task_count),
                 get_chunk_start(blocks, task + 1, stage->task_count), scratch);
}

static int64_t count_pixels(const struct problem *p)
{
    return view_count_elements(problem_get_y(p)) / problem_get_y(p)->axis[AXIS_C].size;
}

/* Returns the number of vectors staged for one block of a region. */
static double count_staged_vectors(const struct operand_steps *steps,
                                   const struct channel_mapping *mapping)
{
    return steps->in_place ? 0 : (double)mapping->plane_count * (double)steps->plane / LANES;
}

/* Returns the cost of one pixel of one 3D filter, in vector multiply-adds. */
static double estimate_pixel_cost(const struct problem *p, const struct depthwise_gradient *state)
{
    if (!state->shape)
        return (double)state->tap_count + 1;
    const int streams = state->shape->stream_count, window = state->shape->window_size;
    const double columns = (double)min64(problem_get_y(p)->axis[AXIS_W].size, MAX_RUN_PIXELS),
                 edges = (double)min64(get_filter_size(p, 2) / p->stride[2] + 1, (int64_t)columns);
    const double pass_cost = window == 1 ? 1.5 * streams : (double)max64(streams * window, 8) + 1.5;
    return (double)ceil_div(state->stream_count, streams) * pass_cost * (1 + edges / columns);
}

/* Chooses the cheapest kernel shape. A window above 1 needs taps that are as far apart in x as
 * consecutive outputs. */
static void choose_shape(const struct problem *p, struct depthwise_gradient *state)
{
    struct depthwise_gradient candidate = *state;
    for (candidate.shape = gradient_kernel_shapes; candidate.shape->window_size;
         candidate.shape++) {
        if (candidate.shape->window_size > 1 && p->stride[2] % p->dilation[2])
            continue;
        candidate.tap_step = candidate.shape->window_size > 1 ? p->stride[2] / p->dilation[2] : 1;
        const int64_t taps = get_filter_size(p, 2),
                      tap_span = candidate.tap_step * candidate.shape->window_size;
        candidate.streams_per_row =
            taps / tap_span * candidate.tap_step + min64(taps % tap_span, candidate.tap_step);
        candidate.stream_count =
            get_filter_size(p, 0) * get_filter_size(p, 1) * candidate.streams_per_row;
        if (!state->shape || estimate_pixel_cost(p, &candidate) < estimate_pixel_cost(p, state))
            *state = candidate;
    }
}

static double estimate_work_ns(const struct plan *plan, const struct depthwise_gradient *state)
{
    const struct problem *p = &plan->problem;
    const struct view *x = problem_get_x(p), *y = problem_get_y(p);
    const double filters = (double)count_filters_per_block(&state->blocks);
    const double region_ns = 15 + 2 * filters * (double)count_filter_taps(p) +
                             count_staged_vectors(&state->x, &state->blocks.x) *
                                 block_estimate_copy_ns(x, &state->blocks.x) +
                             count_staged_vectors(&state->y, &state->blocks.y) *
                                 block_estimate_copy_ns(y, &state->blocks.y);
    const double block_ns = (double)state->grid.count * region_ns +
                            (double)count_pixels(p) * filters * estimate_pixel_cost(p, state) *
                                LANES / cpu_get_properties(plan->device)->multiply_adds_per_ns;
    return (double)state->blocks.count * block_ns +
           cpu_estimate_stream_ns((double)view_count_bytes(x) + (double)view_count_bytes(y)) / 5;
}

/* Returns the steps of `view`, in place or staged for regions of at most `max_size`. An operand
 * with several uses is always staged, because widely spaced pixels map to few cache sets. */
static struct operand_steps get_operand_steps(const struct view *view,
                                              const struct channel_mapping *mapping,
                                              int64_t use_count, const int64_t *max_size)
{
    const struct axis *axis = &view->axis[AXIS_D];
    if (block_is_in_place(view, mapping, DTYPE_F32) && use_count == 1)
        return (struct operand_steps){
            LANES, {axis[0].stride, axis[1].stride, axis[2].stride}, true};
    const int64_t row = min64(max_size[2], axis[2].size) * LANES,
                  slice = min64(max_size[1], axis[1].size) * row;
    return (struct operand_steps){
        min64(max_size[0], axis[0].size) * slice, {slice, row, LANES}, false};
}

/* Shrinks the regions until they fit the cache. Returns false if their staged data does not fit the
 * scratch memory. */
static bool choose_regions(const struct plan *plan, struct depthwise_gradient *state)
{
    const struct problem *p = &plan->problem;
    const struct view *x = problem_get_x(p), *y = problem_get_y(p);
    /* With prefetching, all channels of the next region must fit. Otherwise one cache line per
     * pixel must stay for the next block, and the power of two in the pixel stride limits the
     * usable cache sets. */
    const int64_t step = x->axis[AXIS_W].stride * dtype_get_size(x->dtype);
    const double pixel_bytes =
        prefetches_regions(p, state)
            ? (double)(view_count_bytes(x) + view_count_bytes(y)) / (double)count_pixels(p)
            : (double)(step & -step) * (double)p->stride[1] * (double)p->stride[2];
    const double max_pixel_count =
        0.4 * (double)cpu_get_properties(plan->device)->l2_bytes / fmax(pixel_bytes, 1);
    state->grid = make_tile_grid(p, MAX_REGION_HEIGHT, MAX_RUN_PIXELS);
    for (;;) {
        const int64_t height = state->grid.tile_height, width = state->grid.tile_width;
        state->x = get_operand_steps(x, &state->blocks.x, state->blocks.y.channels_per_group,
                                     (int64_t[]){get_receptive_field(p, 0, 1),
                                                 get_receptive_field(p, 1, height),
                                                 get_receptive_field(p, 2, width)});
        state->y = get_operand_steps(y, &state->blocks.y, 1, (int64_t[]){1, height, width});
        const double vectors = count_staged_vectors(&state->x, &state->blocks.x) +
                               count_staged_vectors(&state->y, &state->blocks.y);
        const bool is_short =
            estimate_work_ns(plan, state) <=
            CPU_TARGET_TASK_NS * (double)(state->grid.count * state->blocks.count);
        if (((double)(height * width) <= max_pixel_count &&
             vectors * sizeof(vf) <= MAX_STAGED_BYTES && is_short) ||
            height * width <= MIN_REGION_PIXELS)
            return (vectors + (double)count_run_list_vectors(state)) * sizeof(vf) <=
                   CPU_SCRATCH_BYTES;
        const bool reduces_height = height > (state->x.in_place ? 1 : 4);
        state->grid = reduces_height ? make_tile_grid(p, height - 1, width)
                                     : make_tile_grid(p, height, ceil_div(width, 2));
    }
}

/* Returns the number of chunks of blocks. Chunks need no reduction, unlike partitions. But reading
 * all channels of a pixel is fastest, so a long job has one chunk. */
static int64_t count_chunks(const struct plan *plan, const struct depthwise_gradient *state)
{
    const struct problem *p = &plan->problem;
    const int64_t thread_count = plan->device->worker_count,
                  block_count = count_full_blocks(&state->blocks);
    if (!has_channels_last(p))
        return min64(block_count, 4 * thread_count);
    const int64_t chunk_count =
        min64(problem_get_x(p)->axis[AXIS_C].size / MIN_CHUNK_CHANNELS, thread_count);
    return count_pixels(p) < thread_count * MIN_PARTITION_PIXELS
               ? max64(min64(chunk_count, block_count), 1)
               : 1;
}

/* Returns the maximum number of runs that one region adds to a partial sum. A new run starts
 * wherever a filter row enters or leaves the padding. */
static int64_t count_region_runs(const struct problem *p, const struct depthwise_gradient *state)
{
    if (!state->shape)
        return 1;
    return min64(ceil_div(state->grid.tile_height, MAX_RUN_PIXELS / state->grid.tile_width) +
                     2 * min64(get_filter_size(p, 1), state->shape->stream_count),
                 state->grid.tile_height);
}

static bool build(struct search *, struct plan *plan)
{
    const struct problem *p = &plan->problem;
    struct depthwise_gradient *state = plan->state;
    state->blocks = channel_blocking_create(problem_get_w(p));
    state->tap_count = count_filter_taps(p);
    state->block_vectors = count_filters_per_block(&state->blocks) * state->tap_count;
    state->chunk_count = count_chunks(plan, state);
    if (depthwise_3x3_is_supported(p, &state->blocks) &&
        state->blocks.count * state->block_vectors * (int64_t)sizeof(vf) <= CPU_SCRATCH_BYTES) {
        state->grid = depthwise_3x3_create_grid(p, MAX_RUN_PIXELS);
    } else {
        choose_shape(p, state);
        if (!choose_regions(plan, state))
            return false;
    }

    const double ns = estimate_work_ns(plan, state);
    const int64_t thread_count = plan->device->worker_count,
                  multiple = thread_count / gcd64(thread_count, state->chunk_count),
                  target_partition_count =
                      ceil_div(cpu_count_tasks(plan->device, ns, INT64_MAX), state->chunk_count),
                  regions_per_partition = MAX_PARTITION_RUNS / count_region_runs(p, state);
    state->partition_count =
        max64(min64(target_partition_count, count_pixels(p) / MIN_PARTITION_PIXELS),
              ceil_div(state->grid.count, regions_per_partition));
    state->partition_count =
        min64(target_partition_count > 1 ? round_up(state->partition_count, multiple)
                                         : state->partition_count,
              state->grid.count);
    /* Split long units by blocks first, and then by regions. */
    const int64_t min_unit_count = cpu_count_target_tasks(ns);
    state->chunk_count =
        min64(max64(state->chunk_count, ceil_div(min_unit_count, state->partition_count)),
              count_full_blocks(&state->blocks));
    state->partition_count =
        min64(max64(state->partition_count, ceil_div(min_unit_count, state->chunk_count)),
              state->grid.count);
    const double vectors =
        (double)state->partition_count * (double)state->blocks.count * (double)state->block_vectors;
    if (vectors > (double)MAX_ELEMENTS)
        return false;
    plan_reserve_workspace(plan, (int64_t)vectors * (int64_t)sizeof(vf));

    const double reduction_ns =
        1.5 * vectors + 3.0 * (double)(state->blocks.count * state->block_vectors);
    cpu_add_stage(plan, PHASE_RUN, accumulate_partitions,
                  cpu_count_tasks(plan->device, ns, state->partition_count * state->chunk_count),
                  state->partition_count > 1 ? ns : ns + reduction_ns);
    if (state->partition_count > 1)
        cpu_add_stage(
            plan, PHASE_RUN, reduce_partitions,
            cpu_count_tasks(plan->device, reduction_ns, count_full_blocks(&state->blocks)),
            reduction_ns);
    return true;
}

static const char *check_support(const struct device *, const struct problem *p)
{
    if (p->op != OP_BACKWARD_FILTER)
        return "the operation is not a backward-filter convolution";
    if (count_filter_taps(p) * (int64_t)sizeof(vf) > CPU_SCRATCH_BYTES)
        return "one vector per filter tap exceeds the scratch memory";
    return channel_blocking_check_support(problem_get_w(p));
}

const struct solver ISA_NAME(solver_depthwise_gradient) = {
    .name = "depthwise_gradient",
    .check_support = check_support,
    .build = build,
    .state_size = sizeof(struct depthwise_gradient)};
