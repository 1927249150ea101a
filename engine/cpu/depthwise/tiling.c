#include "engine/cpu/depthwise/tiling.h"

#include "engine/cpu/device.h"
#include "engine/cpu/simd/prefetch.h"

constexpr int MAX_REGION_WIDTH = 224;
/* Prefetching helps only operands larger than this, which come from main memory. */
constexpr int64_t MAX_CACHED_BYTES = 16 << 20;
constexpr int MIN_EXTRA_TASK_NS = 75000;
/* A work tile's staged operands should stay in the L2 cache. */
constexpr int64_t MAX_STAGED_VECTORS = 192 * 1024 / VECTOR_BYTES;
/* This many staged vectors fit in the L1 cache together with their source operands. */
constexpr double MAX_L1_STAGED_VECTORS = 16.0 * 1024 / VECTOR_BYTES;
constexpr int NS_PER_WORK_TILE = 60;
constexpr int FALSE_SHARING_BASE_NS = 2000;
constexpr double FALSE_SHARING_NS_PER_PIXEL = 1.5;

/* Returns the first block of `chunk`. A partial last block is in the chunk of the block that it
 * overlaps. */
static int64_t get_chunk_start(const struct depthwise_tiling *tiling, int64_t chunk)
{
    if (chunk == tiling->chunk_count)
        return tiling->blocks.count;
    return get_task_begin(chunk, tiling->chunk_count,
                          ceil_div(count_full_blocks(&tiling->blocks), tiling->chunk_alignment)) *
           tiling->chunk_alignment;
}

static struct work_tile get_work_tile(const struct problem *p,
                                      const struct depthwise_tiling *tiling, int64_t index)
{
    const int64_t chunk = index / tiling->regions_per_run % tiling->chunk_count;
    struct work_tile work_tile;
    work_tile.y = get_tile_region(p, &tiling->grid,
                                  index / tiling->regions_per_run / tiling->chunk_count *
                                          tiling->regions_per_run +
                                      index % tiling->regions_per_run);
    work_tile.x = tiling->is_backward_data ? get_scatter_source_region(p, &work_tile.y)
                                           : get_input_region(p, &work_tile.y);
    work_tile.first_block = get_chunk_start(tiling, chunk);
    work_tile.block_count = get_chunk_start(tiling, chunk + 1) - work_tile.first_block;
    return work_tile;
}

static struct operand_window get_in_place_window(const struct bound_stage *stage, enum slot slot,
                                                 const struct channel_mapping *mapping,
                                                 const struct region *region, int64_t block)
{
    const struct depthwise_tiling *tiling = stage->plan->state;
    const struct view *view = &tiling_get_problem(stage->plan)->view[slot];
    const struct axis *axis = view->axis;
    const int64_t offset = get_region_offset(
        view, region, block_get_first_group(&tiling->blocks, block) * mapping->channels_per_group);
    const int64_t size = dtype_get_size(view->dtype);
    return (struct operand_window){.data = (char *)stage->buffer[slot] + offset * size,
                                   .column = axis[AXIS_W].stride * size,
                                   .row = axis[AXIS_H].stride * size,
                                   .slice = axis[AXIS_D].stride * size,
                                   .plane = LANES * size,
                                   .block = tiling->blocks.groups_per_block *
                                            mapping->channels_per_group * size};
}

static struct operand_window allocate_staged_window(char **scratch,
                                                    const struct channel_mapping *mapping,
                                                    const struct region *region,
                                                    int64_t block_count)
{
    struct operand_window window = {
        .data = *scratch, .column = VECTOR_BYTES, .row = region->size[2] * VECTOR_BYTES};
    window.slice = region->size[1] * window.row;
    /* Use an odd number of vectors, so that the planes map to different cache sets. */
    window.plane = region->size[0] * window.slice | VECTOR_BYTES;
    window.block = mapping->plane_count * window.plane;
    *scratch += block_count * window.block;
    return window;
}

/* Copies operand `slot` into the staged `window`, or for SLOT_OUT copies `window` to the output. */
static void copy_window(const struct bound_stage *stage, enum slot slot,
                        const struct work_tile *work_tile, const struct operand_window *window)
{
    const struct channel_blocking *blocks =
        &((const struct depthwise_tiling *)stage->plan->state)->blocks;
    const struct channel_mapping *mapping = slot == SLOT_A ? &blocks->x : &blocks->y;
    const struct region *region = slot == SLOT_A ? &work_tile->x : &work_tile->y;
    const struct view *view = &tiling_get_problem(stage->plan)->view[slot];
    const int64_t row = window->row / VECTOR_BYTES, slice = window->slice / VECTOR_BYTES;
    const int64_t plane_count = work_tile->block_count * mapping->plane_count;
    for (int64_t i = 0; i < plane_count; i++) {
        struct lane_offsets lanes = get_channel_lane_offsets(
            view, blocks, mapping, work_tile->first_block + i / mapping->plane_count,
            i % mapping->plane_count);
        vf *staged = (vf *)(window->data + i * window->plane);
        if (lanes.contiguous) {
            lanes.extra_vector_count = plane_count - 1;
            lanes.pitch = window->plane / VECTOR_BYTES;
        }
        if (slot == SLOT_OUT)
            block_scatter(staged, row, slice, stage->buffer[slot], view, &lanes, region);
        else
            block_gather(staged, row, slice, stage->buffer[slot], view, &lanes, region);
        i += lanes.extra_vector_count;
    }
}

static struct operand_window prepare_window(const struct bound_stage *stage, enum slot slot,
                                            const struct work_tile *work_tile, char **scratch)
{
    const struct depthwise_tiling *tiling = stage->plan->state;
    const struct channel_mapping *mapping = slot == SLOT_A ? &tiling->blocks.x : &tiling->blocks.y;
    const struct region *region = slot == SLOT_A ? &work_tile->x : &work_tile->y;
    if (!problem_has_operand(tiling_get_problem(stage->plan), slot))
        return (struct operand_window){};
    if (slot == SLOT_A ? tiling->x_in_place : tiling->y_in_place)
        return get_in_place_window(stage, slot, mapping, region, work_tile->first_block);
    const struct operand_window window =
        allocate_staged_window(scratch, mapping, region, work_tile->block_count);
    if (slot != SLOT_OUT)
        copy_window(stage, slot, work_tile, &window);
    return window;
}

static void load_bias(const struct bound_stage *stage, const struct work_tile *work_tile,
                      int64_t plane, vf *bias)
{
    const struct channel_blocking *blocks =
        &((const struct depthwise_tiling *)stage->plan->state)->blocks;
    const struct view *view = &tiling_get_problem(stage->plan)->view[SLOT_BIAS];
    const struct region pixel = {.size = {1, 1, 1}};
    for (int64_t b = 0; b < work_tile->block_count; b++) {
        if (blocks->y.lane_step == 1) {
            const int64_t channels =
                min64(blocks->group_count, blocks->groups_per_block) * blocks->rotation_count;
            bias[b] = depthwise_load_channels(
                get_accumulator_dtype(view->dtype), stage->buffer[SLOT_BIAS], view->dtype, 0,
                &view->axis[AXIS_C],
                block_get_first_group(blocks, work_tile->first_block + b) *
                        blocks->y.channels_per_group +
                    plane * LANES,
                channels, 0);
            continue;
        }
        const struct lane_offsets lanes =
            get_channel_lane_offsets(view, blocks, &blocks->y, work_tile->first_block + b, plane);
        block_gather(&bias[b], 1, 1, stage->buffer[SLOT_BIAS], view, &lanes, &pixel);
    }
}

void work_tile_init_args(const struct bound_stage *stage, const struct work_tile *work_tile,
                         int64_t plane, vf *bias, struct depthwise_args *args)
{
    const struct problem *p = tiling_get_problem(stage->plan);
    const struct operand_window *out = &work_tile->out, *residual = &work_tile->residual;
    args->bias = problem_has_operand(p, SLOT_BIAS) ? bias : nullptr;
    if (args->bias)
        load_bias(stage, work_tile, plane, bias);
    args->activation = &p->activation;
    args->block_count = work_tile->block_count;
    args->x = work_tile->in.data;
    args->x_column = work_tile->in.column;
    args->x_line = work_tile->in.row * p->dilation[1];
    args->x_block = work_tile->in.block;
    args->y = out->data + plane * out->plane;
    args->y_step = (struct output_steps){out->column, out->row, out->block};
    args->residual = residual->data ? residual->data + plane * residual->plane : nullptr;
    args->residual_step = (struct output_steps){residual->column, residual->row, residual->block};
}

static void run_work_tile(const struct bound_stage *stage, struct work_tile *work_tile,
                          char *scratch, work_tile_function *compute)
{
    work_tile->in = prepare_window(stage, SLOT_A, work_tile, &scratch);
    work_tile->residual = prepare_window(stage, SLOT_RESIDUAL, work_tile, &scratch);
    work_tile->out = prepare_window(stage, SLOT_OUT, work_tile, &scratch);
    work_tile->free_scratch = scratch;
    compute(stage, work_tile);
    if (!((const struct depthwise_tiling *)stage->plan->state)->y_in_place)
        copy_window(stage, SLOT_OUT, work_tile, &work_tile->out);
}

void tiling_run_task(const struct bound_stage *stage, int64_t task, char *scratch,
                     work_tile_function *compute)
{
    const struct depthwise_tiling *tiling = stage->plan->state;
    const int64_t full_block_count = count_full_blocks(&tiling->blocks);
    const int64_t unit_count = tiling->grid.count * tiling->chunk_count / tiling->task_alignment;
    const int64_t begin =
        get_task_begin(task, stage->task_count, unit_count) * tiling->task_alignment;
    const int64_t end =
        get_task_begin(task + 1, stage->task_count, unit_count) * tiling->task_alignment;
    const bool splits_rows = tiling->regions_per_run == 1 && tiling->grid.row_tile_count > 1 &&
                             tiling->y_in_place && !tiling->uses_prefetch;
    for (int64_t i = begin; i < end; i++) {
        struct work_tile work_tile = get_work_tile(tiling_get_problem(stage->plan), tiling, i);
        work_tile.has_neighbor_above =
            splits_rows && work_tile.y.first[1] > 0 && i < begin + tiling->task_alignment;
        work_tile.has_neighbor_below =
            splits_rows && task < stage->task_count - 1 && i >= end - tiling->task_alignment;
        const bool has_partial_block =
            work_tile.first_block + work_tile.block_count > full_block_count;
        work_tile.block_count -= has_partial_block;
        run_work_tile(stage, &work_tile, scratch, compute);
        if (has_partial_block) {
            work_tile.first_block += work_tile.block_count;
            work_tile.block_count = 1;
            run_work_tile(stage, &work_tile, scratch, compute);
        }
    }
}

struct depthwise_tiling tiling_create(const struct plan *plan, enum dtype native_dtype)
{
    struct depthwise_tiling tiling = {.problem = plan->problem,
                                      .is_backward_data = plan->problem.op == OP_BACKWARD_DATA,
                                      .kernel_dtype = native_dtype,
                                      .x_in_place = true,
                                      .y_in_place = true};
    if (tiling.is_backward_data)
        problem_convert_to_forward(&tiling.problem);
    const struct problem *p = &tiling.problem;
    tiling.blocks = channel_blocking_create(problem_get_w(p));
    if (dtype_is_integer(native_dtype)) {
        tiling.blocks.groups_per_block = VECTOR_BYTES / dtype_get_size(native_dtype);
        tiling.blocks.count = ceil_div(tiling.blocks.group_count, tiling.blocks.groups_per_block);
    } else if (native_dtype == DTYPE_F32 ||
               !blocks_are_all_in_place(p, &tiling.blocks, native_dtype)) {
        tiling.kernel_dtype = DTYPE_F32;
        tiling.x_in_place = block_is_in_place(problem_get_x(p), &tiling.blocks.x, DTYPE_F32);
        tiling.y_in_place = block_is_in_place(problem_get_y(p), &tiling.blocks.y, DTYPE_F32) &&
                            block_is_in_place(&p->view[SLOT_RESIDUAL], &tiling.blocks.y, DTYPE_F32);
    }
    const int64_t bytes = view_count_bytes(problem_get_x(p)) + view_count_bytes(problem_get_y(p));
    tiling.exceeds_l2 =
        bytes > cpu_get_properties(plan->device)->l2_bytes * plan->device->worker_count;
    tiling.uses_prefetch =
        bytes > MAX_CACHED_BYTES && tiling.x_in_place && tiling.y_in_place && p->dilation[1] == 1;
    return tiling;
}

/* Returns the number of input vectors that one block of a work tile reads. */
static double count_input_vectors(const struct problem *p, const struct depthwise_tiling *tiling)
{
    const int64_t outputs[SPATIAL_RANK] = {1, tiling->grid.tile_height, tiling->grid.tile_width};
    double vectors = (double)tiling->blocks.x.plane_count;
    for (int a = 0; a < SPATIAL_RANK; a++)
        vectors *=
            (double)min64(tiling->is_backward_data
                              ? ceil_div(outputs[a] + get_filter_size(p, a) - 1, p->stride[a])
                              : get_receptive_field(p, a, outputs[a]),
                          problem_get_x(p)->axis[AXIS_D + a].size);
    return vectors;
}

static double count_staged_vectors(const struct problem *p, const struct depthwise_tiling *tiling)
{
    const int64_t y = tiling->grid.tile_height * tiling->grid.tile_width *
                      tiling->blocks.y.plane_count * (1 + problem_has_operand(p, SLOT_RESIDUAL));
    const int64_t padding_vectors = tiling->blocks.x.plane_count + 2 * tiling->blocks.y.plane_count;
    return (double)tiling->max_chunk_blocks *
           ((tiling->x_in_place ? 0 : count_input_vectors(p, tiling)) +
            (double)(tiling->y_in_place ? padding_vectors : y + padding_vectors));
}

static bool is_planar(const struct view *view)
{
    return !axis_has_stride(&view->axis[AXIS_C], 1);
}

static void set_chunk_count(struct depthwise_tiling *tiling, int64_t chunk_count)
{
    const int64_t unit_count =
        ceil_div(count_full_blocks(&tiling->blocks), tiling->chunk_alignment);
    tiling->chunk_count = min64(chunk_count, unit_count);
    tiling->max_chunk_blocks = ceil_div(unit_count, tiling->chunk_count) * tiling->chunk_alignment;
}

/* Returns the single-core arithmetic time of the largest work tile, in nanoseconds. */
static double estimate_work_tile_ns(const struct problem *p, const struct depthwise_tiling *tiling,
                                    const struct tiling_preferences *preferences)
{
    return preferences->max_slowdown * preferences->arithmetic_ns /
           count_output_vectors(p, &tiling->blocks) *
           (double)(tiling->grid.tile_height * tiling->grid.tile_width *
                    min64(tiling->max_chunk_blocks, tiling->blocks.count) *
                    tiling->blocks.y.plane_count);
}

/* Shrinks the work tiles until each is within the target task time and its staged data fits the
 * cache. */
static void fit_cache(const struct problem *p, struct depthwise_tiling *tiling,
                      const struct tiling_preferences *preferences)
{
    int64_t height = preferences->max_height, width = MAX_REGION_WIDTH;
    int64_t chunk_blocks = preferences->max_chunk_blocks;
    /* Process planar data one block at a time, unless the planes are too small to amortize a work
     * tile's overhead. */
    if (is_planar(problem_get_x(p))) {
        tiling->grid = make_tile_grid(p, height, width);
        tiling->max_chunk_blocks = 1;
        chunk_blocks =
            min64(chunk_blocks, (int64_t)(MAX_L1_STAGED_VECTORS / count_staged_vectors(p, tiling)));
    }
    chunk_blocks = max64(chunk_blocks / tiling->chunk_alignment, 1) * tiling->chunk_alignment;
    for (;;) {
        tiling->grid = make_tile_grid(p, height, width);
        set_chunk_count(tiling, ceil_div(count_full_blocks(&tiling->blocks), chunk_blocks));
        if (count_staged_vectors(p, tiling) <= MAX_STAGED_VECTORS &&
            estimate_work_tile_ns(p, tiling, preferences) <= CPU_TARGET_TASK_NS)
            return;
        if (height > 14 || (height > 1 && chunk_blocks == tiling->chunk_alignment))
            height = ceil_div(height, 2);
        else if (chunk_blocks > tiling->chunk_alignment)
            chunk_blocks = round_up(chunk_blocks / 2, tiling->chunk_alignment);
        else if (tiling->grid.tile_width > 16)
            width = ceil_div(tiling->grid.tile_width, 2);
        else
            return;
    }
}

static double estimate_work_ns(const struct problem *p, const struct depthwise_tiling *tiling,
                               const struct tiling_preferences *preferences)
{
    const struct view *x = problem_get_x(p), *y = problem_get_y(p);
    const double outputs = count_output_vectors(p, &tiling->blocks);
    /* Memory traffic largely overlaps the arithmetic. */
    double ns = hypot(preferences->arithmetic_ns,
                      cpu_estimate_stream_ns((double)(view_count_bytes(x) + view_count_bytes(y) +
                                                      preferences->filter_bytes)) /
                          3);
    ns += NS_PER_WORK_TILE * (double)(tiling->grid.count * tiling->chunk_count);
    if (!tiling->x_in_place)
        ns += (double)(tiling->grid.count * tiling->blocks.count) * count_input_vectors(p, tiling) *
              block_estimate_copy_ns(x, &tiling->blocks.x);
    if (!tiling->y_in_place)
        ns += outputs * block_estimate_copy_ns(y, &tiling->blocks.y);
    return ns;
}

/* Returns the ratio of the largest to the mean partition, for `count` items split among
 * `task_count` tasks. */
static double get_imbalance(int64_t count, int64_t task_count)
{
    return (double)round_up(count, task_count) / (double)count;
}

/* Returns `tiling` with all channels of a pixel in one task, so that every task reads the whole
 * filter. */
static struct depthwise_tiling partition_by_rows(const struct problem *p,
                                                 struct depthwise_tiling tiling,
                                                 const struct tiling_preferences *preferences,
                                                 int64_t thread_count)
{
    const int64_t row_count = problem_get_y(p)->axis[AXIS_H].size;
    tiling.grid = balance_tile_grid(p, tiling.grid, tiling.task_count);
    tiling.regions_per_run = 1;
    tiling.task_alignment = tiling.chunk_count;
    tiling.task_count = min64(tiling.task_count, tiling.grid.count);
    tiling.work_ns =
        estimate_work_ns(p, &tiling, preferences) *
            get_imbalance(tiling.grid.count / tiling.grid.row_tile_count * row_count,
                          min64(tiling.task_count, thread_count)) +
        cpu_estimate_stream_ns((double)(preferences->filter_bytes * (tiling.task_count - 1))) / 4;
    return tiling;
}

/* Returns `tiling` with the channels split among tasks. In channels-last layout this costs false
 * sharing between threads that write the same pixels. */
static struct depthwise_tiling partition_by_channels(const struct problem *p,
                                                     struct depthwise_tiling tiling,
                                                     const struct tiling_preferences *preferences,
                                                     int64_t thread_count)
{
    const struct view *y = problem_get_y(p);
    const int64_t image_count = y->axis[AXIS_N].size,
                  partition_count = tiling.task_count / gcd64(tiling.task_count, image_count);
    set_chunk_count(&tiling, round_up(tiling.chunk_count, partition_count));
    if (get_imbalance(tiling.grid.count * tiling.chunk_count, tiling.task_count) > 1.1)
        tiling.grid = balance_tile_grid(
            p, tiling.grid, tiling.task_count / gcd64(tiling.task_count, tiling.chunk_count));
    tiling.regions_per_run = tiling.grid.count / image_count;
    tiling.task_alignment = 1;
    tiling.task_count = min64(tiling.task_count, tiling.grid.count * tiling.chunk_count);
    const int64_t item_count = tiling.chunk_count % partition_count
                                   ? tiling.grid.count * tiling.chunk_count
                                   : image_count * tiling.blocks.count;
    tiling.work_ns = estimate_work_ns(p, &tiling, preferences) *
                     get_imbalance(item_count, min64(tiling.task_count, thread_count));
    if (!is_planar(y) && partition_count > 1)
        tiling.work_ns +=
            (double)partition_count *
            (FALSE_SHARING_BASE_NS +
             FALSE_SHARING_NS_PER_PIXEL * (double)(view_count_elements(y) / y->axis[AXIS_C].size));
    return tiling;
}

static double estimate_elapsed_ns(const struct depthwise_tiling *tiling, double max_work_ns,
                                  int64_t thread_count)
{
    const double task_ns = tiling->work_ns / (double)tiling->task_count;
    return task_ns * (double)ceil_div(tiling->task_count, thread_count) *
           cpu_get_length_penalty(fmax(task_ns, max_work_ns / (double)tiling->task_count));
}

bool tiling_partition(const struct plan *plan, struct depthwise_tiling *tiling,
                      const struct tiling_preferences *preferences)
{
    const struct problem *p = &tiling->problem;
    const struct view *y = problem_get_y(p);
    const int64_t thread_count = plan->device->worker_count;
    const int64_t block_bytes = tiling->blocks.groups_per_block *
                                tiling->blocks.y.channels_per_group * dtype_get_size(y->dtype);
    tiling->chunk_alignment = is_planar(y) ? 1 : ceil_div(CACHE_LINE_BYTES, block_bytes);
    fit_cache(p, tiling, preferences);
    if (count_staged_vectors(p, tiling) * sizeof(vf) > CPU_SCRATCH_BYTES - RESERVED_SCRATCH_BYTES)
        return false;

    /* More tasks than threads reduce the tile height, which only a long job can amortize. */
    const double ns = estimate_work_ns(p, tiling, preferences);
    tiling->task_count =
        cpu_count_tasks(plan->device, ns, max64(thread_count, (int64_t)(ns / MIN_EXTRA_TASK_NS)));
    const double max_ns = preferences->max_slowdown * preferences->arithmetic_ns +
                          cpu_estimate_cold_stream_ns((double)preferences->filter_bytes);
    if (cpu_count_target_tasks(max_ns) > tiling->task_count)
        tiling->task_count = round_up(cpu_count_target_tasks(max_ns), thread_count);
    const struct depthwise_tiling by_rows =
        partition_by_rows(p, *tiling, preferences, thread_count);
    const struct depthwise_tiling by_channels =
        partition_by_channels(p, *tiling, preferences, thread_count);
    *tiling = is_planar(y) || estimate_elapsed_ns(&by_channels, max_ns, thread_count) <
                                  estimate_elapsed_ns(&by_rows, max_ns, thread_count)
                  ? by_channels
                  : by_rows;
    return true;
}
