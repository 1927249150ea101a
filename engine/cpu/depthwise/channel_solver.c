/* The `depthwise` solver: direct forward convolution of depthwise and narrow groups, vectorized
 * across channels. For int8 it supports only channel-wise convolutions that need no staging. It
 * also computes backward data of stride 2, writing all phases in one pass. */
#include "engine/cpu/depthwise/tiling.h"
#include "engine/cpu/device.h"

constexpr int MAX_LINE_GROUPS = 256;

struct depthwise {
    struct depthwise_tiling tiling;
    bool uses_register_filter, interleaves_blocks;
};

static void pack_integers(const struct bound_stage *stage, int64_t block, vf *destination)
{
    const struct depthwise_tiling *tiling = stage->plan->state;
    const struct view *filter = problem_get_w(tiling_get_problem(stage->plan));
    const struct axis *w = filter->axis;
    for (int64_t kd = 0; kd < w[FILTER_D].size; kd++)
        for (int64_t kh = 0; kh < w[FILTER_H].size; kh++)
            for (int64_t kw = 0; kw < w[FILTER_W].size; kw++)
                *destination++ = depthwise_load_channels(
                    tiling->kernel_dtype, stage->buffer[SLOT_B], filter->dtype,
                    kd * w[FILTER_D].stride + kh * w[FILTER_H].stride + kw * w[FILTER_W].stride,
                    &w[FILTER_G], block_get_first_group(&tiling->blocks, block),
                    tiling->blocks.groups_per_block, 0);
}

/* Packs 3D filter `index` of `block` into `destination`. */
static void pack_taps(const struct bound_stage *stage, int64_t block, int64_t index,
                      vf *destination)
{
    const struct problem *p = tiling_get_problem(stage->plan);
    const struct view *w = problem_get_w(p);
    if (dtype_is_integer(w->dtype)) {
        pack_integers(stage, block, destination);
        return;
    }
    const struct region full_filter = get_filter_region(p);
    const struct lane_offsets lanes = get_filter_lane_offsets(
        w, &((const struct depthwise_tiling *)stage->plan->state)->blocks, block, index);
    block_gather(destination, full_filter.size[2], full_filter.size[1] * full_filter.size[2],
                 stage->buffer[SLOT_B], w, &lanes, &full_filter);
}

static void pack_filter(const struct bound_stage *stage, int64_t task, void *)
{
    const struct channel_blocking *blocks =
        &((const struct depthwise_tiling *)stage->plan->state)->blocks;
    const int64_t per_block = count_filters_per_block(blocks), count = blocks->count * per_block;
    const int64_t end = get_task_begin(task + 1, stage->task_count, count);
    for (int64_t i = get_task_begin(task, stage->task_count, count); i < end; i++)
        pack_taps(stage, i / per_block, i % per_block,
                  (vf *)stage->buffer[BUFFER_PACKED] +
                      i * count_filter_taps(tiling_get_problem(stage->plan)));
}

static struct tap_range find_valid_taps(const struct depthwise_tiling *tiling, int axis,
                                        int64_t output, const struct region *x)
{
    return tiling->is_backward_data ? get_scatter_source_range(&tiling->problem, axis, output, 1, x)
                                    : get_in_bounds_taps(&tiling->problem, axis, output, x);
}

/* Returns the difference between the tap indices of consecutive positions of x along `axis`. */
static int64_t get_tap_step(const struct depthwise_tiling *tiling, int axis)
{
    return tiling->is_backward_data ? -tiling->problem.stride[axis] : 1;
}

static void list_rows(const struct depthwise_tiling *tiling, const struct work_tile *work_tile,
                      const struct operand_window *x, struct output_row *rows)
{
    const struct axis *w = problem_get_w(&tiling->problem)->axis;
    for (int64_t r = 0; r < work_tile->y.size[1]; r++) {
        const struct tap_range taps =
            find_valid_taps(tiling, 1, work_tile->y.first[1] + r, &work_tile->x);
        rows[r] = (struct output_row){.x = taps.input_index * x->row,
                                      .w = taps.first * w[FILTER_W].size * VECTOR_BYTES,
                                      .line_count = taps.count,
                                      .word_count = LANES};
    }
}

static int64_t list_line_groups(const struct depthwise_tiling *tiling,
                                const struct work_tile *work_tile, const struct operand_window *x,
                                struct filter_line_group *line_groups)
{
    const struct problem *p = &tiling->problem;
    const struct channel_blocking *blocks = &tiling->blocks;
    const struct axis *w = problem_get_w(p)->axis;
    const struct tap_range taps = find_valid_taps(tiling, 0, work_tile->y.first[0], &work_tile->x);
    const int64_t line_group_bytes = w[FILTER_H].size * w[FILTER_W].size * VECTOR_BYTES;
    int64_t count = 0, filter = 0;
    for (int64_t rotation = 0; rotation < blocks->rotation_count; rotation++)
        for (int64_t plane = 0; plane < blocks->x.plane_count; plane++, filter++)
            for (int64_t k = 0; k < taps.count; k++)
                line_groups[count++] = (struct filter_line_group){
                    .x = plane * x->plane + (taps.input_index + k * p->dilation[0]) * x->slice,
                    .w = (filter * w[FILTER_D].size + taps.first + k * get_tap_step(tiling, 0)) *
                         line_group_bytes,
                    .taps = (int32_t)w[FILTER_W].size,
                    .rotates = rotation > 0 && plane == 0 && k == 0};
    return count;
}

static bool needs_compensated_sum(const struct problem *p, const struct depthwise_tiling *tiling)
{
    return !dtype_is_integer(tiling->kernel_dtype) && !tiling->is_backward_data &&
           count_filter_taps(p) * tiling->blocks.x.channels_per_group > MAX_UNCOMPENSATED_TAPS;
}

static int64_t get_block_filter_bytes(const struct problem *p,
                                      const struct channel_blocking *blocks)
{
    return count_filters_per_block(blocks) * count_filter_taps(p) * VECTOR_BYTES;
}

/* Computes `work_tile` with the general microkernel. `w` is the packed filter of its first
 * block. */
static void run_general_kernel(const struct bound_stage *stage, const struct work_tile *work_tile,
                               const char *w)
{
    const struct problem *p = tiling_get_problem(stage->plan);
    const struct depthwise_tiling *tiling = stage->plan->state;
    const struct operand_window *x = &work_tile->in;
    struct output_row rows[MAX_REGION_HEIGHT];
    struct filter_line_group line_groups[MAX_LINE_GROUPS];
    vf bias[MAX_CHUNK_BLOCKS];
    list_rows(tiling, work_tile, x, rows);
    struct depthwise_args args = {
        .w = w,
        .rows = rows,
        .line_groups = line_groups,
        .row_count = work_tile->y.size[1],
        .forward_row_count = !work_tile->has_neighbor_below  ? work_tile->y.size[1]
                             : work_tile->has_neighbor_above ? work_tile->y.size[1] / 2
                                                             : 0,
        .line_group_count = list_line_groups(tiling, work_tile, x, line_groups),
        .taps = get_filter_size(p, 2),
        .uses_compensated_sum = needs_compensated_sum(p, tiling),
        .rotation_indices = get_rotation_indices(&tiling->blocks, 1),
        .prefetch_line_count =
            tiling->uses_prefetch ? min64(p->stride[1], get_filter_size(p, 1)) : 0,
        .x_prefetch_offset = max64(get_receptive_field(p, 1, 1), p->stride[1]) * x->row +
                             get_filter_size(p, 2) / 2 * x->column,
        .w_line = get_tap_step(tiling, 1) * get_filter_size(p, 2) * VECTOR_BYTES,
        .w_block = get_block_filter_bytes(p, &tiling->blocks),
    };
    for (int64_t plane = 0; plane < tiling->blocks.y.plane_count; plane++) {
        work_tile_init_args(stage, work_tile, plane, bias, &args);
        if (tiling->is_backward_data)
            depthwise_scatter_region(depthwise_get_kernels(tiling->kernel_dtype)->run, &args, p,
                                     &work_tile->x, &work_tile->y);
        else
            depthwise_convolve_region(depthwise_get_kernels(tiling->kernel_dtype)->run, &args, p, 2,
                                      &work_tile->x, &work_tile->y);
        args.w += args.w_block / tiling->blocks.y.plane_count;
    }
}

static struct output_steps transpose_steps(struct output_steps steps, int64_t spacing)
{
    return (struct output_steps){steps.row, steps.column * spacing, steps.block};
}

/* Computes `work_tile` with the register-filter microkernel. Its tiles are vertical and move along
 * the image's rows, in memory order, so the kernel's rows are the image's columns. With dilation,
 * each pass takes the columns of one phase, which share their inputs. If another thread writes the
 * rows below, it moves right to left with the mirrored filter. */
static void run_register_filter_kernel(const struct bound_stage *stage,
                                       const struct work_tile *work_tile, const char *w)
{
    const struct problem *p = tiling_get_problem(stage->plan);
    const struct depthwise_tiling *tiling = stage->plan->state;
    const bool is_reversed = work_tile->has_neighbor_below;
    const int64_t spacing = p->dilation[2], step = is_reversed ? -spacing : spacing;
    vf bias[MAX_CHUNK_BLOCKS];
    struct depthwise_args args;
    args.taps = get_filter_size(p, 2);
    args.w = is_reversed ? w + (args.taps - 1) * VECTOR_BYTES : w;
    args.w_line = is_reversed ? -VECTOR_BYTES : VECTOR_BYTES;
    args.w_block = get_block_filter_bytes(p, &tiling->blocks);
    args.accumulators = (vf *)work_tile->free_scratch;
    args.interleaves_blocks = ((const struct depthwise *)tiling)->interleaves_blocks;
    for (int64_t phase = 0; phase < spacing; phase++) {
        const int64_t column = is_reversed ? work_tile->y.size[2] - 1 - phase : phase;
        const int64_t line = get_window_origin(p, 2, work_tile->y.first[2] + column) -
                             work_tile->x.first[2] +
                             (is_reversed ? get_receptive_field(p, 2, 1) - 1 : 0);
        const int64_t edge_distance = is_reversed ? work_tile->x.size[2] - 1 - line : line;
        work_tile_init_args(stage, work_tile, 0, bias, &args);
        args.row_count = ceil_div_nonnegative(work_tile->y.size[2] - phase, spacing);
        args.first_line = ceil_div_nonnegative(-edge_distance, spacing);
        args.end_line = ceil_div_nonnegative(work_tile->x.size[2] - edge_distance, spacing);
        args.x += line * work_tile->in.column;
        args.x_line = step * work_tile->in.column;
        args.x_column = work_tile->in.row;
        args.y += column * args.y_step.column;
        if (args.residual)
            args.residual += column * args.residual_step.column;
        args.y_step = transpose_steps(args.y_step, step);
        args.residual_step = transpose_steps(args.residual_step, step);
        depthwise_convolve_region(depthwise_get_kernels(tiling->kernel_dtype)->run_register_filter,
                                  &args, p, 1, &work_tile->x, &work_tile->y);
    }
}

static void compute_work_tile(const struct bound_stage *stage, const struct work_tile *work_tile)
{
    const struct problem *p = tiling_get_problem(stage->plan);
    const struct depthwise *state = stage->plan->state;
    const char *w = (const char *)stage->buffer[BUFFER_PACKED] +
                    work_tile->first_block * get_block_filter_bytes(p, &state->tiling.blocks);
    if (state->uses_register_filter &&
        work_tile->y.size[2] >= MIN_REGISTER_FILTER_ROWS * p->dilation[2])
        run_register_filter_kernel(stage, work_tile, w);
    else
        run_general_kernel(stage, work_tile, w);
}

static void convolve(const struct bound_stage *stage, int64_t task, void *scratch)
{
    tiling_run_task(stage, task, scratch, compute_work_tile);
}

static bool supports_register_filter(const struct problem *p, const struct depthwise_tiling *tiling)
{
    const int64_t taps = get_filter_size(p, 2), stride = p->stride[2];
    return !tiling->is_backward_data && count_filters_per_block(&tiling->blocks) == 1 &&
           get_filter_size(p, 0) == 1 && get_filter_size(p, 1) == taps && p->stride[1] == stride &&
           (stride == 1 || p->dilation[1] * p->dilation[2] == 1) && is_padding_shallow(p) &&
           depthwise_get_kernels(tiling->kernel_dtype)->has_register_filter(taps, stride);
}

/* Returns whether reading x dominates the time. Reading is fastest a few rows at a time. */
static bool is_read_bound(const struct problem *p, const struct depthwise_tiling *tiling)
{
    return tiling->exceeds_l2 && !tiling->uses_prefetch && tiling->x_in_place && p->stride[1] > 1;
}

/* Chooses the microkernel variant, and whether x is staged. The wide register-filter kernel stays
 * in one block, so it suffers most from cache set aliasing. The general kernel reads each input
 * several times, so it gains from staging. */
static void choose_kernel(const struct problem *p, struct depthwise *state)
{
    struct depthwise_tiling *tiling = &state->tiling;
    const int64_t x_aliasing_stride =
        tiling->x_in_place ? get_aliasing_stride(problem_get_x(p)) : 0;
    const int64_t aliasing_stride =
        max64(x_aliasing_stride * p->stride[2],
              tiling->y_in_place ? get_aliasing_stride(problem_get_y(p)) : 0);
    state->interleaves_blocks =
        aliasing_stride >= MIN_ALIASING_STRIDE_BYTES && !tiling->uses_prefetch;
    state->uses_register_filter =
        supports_register_filter(p, tiling) &&
        (state->interleaves_blocks ||
         (HAS_WIDE_REGISTER_FILTER && aliasing_stride < MIN_ALIASING_STRIDE_BYTES / 2 &&
          !is_read_bound(p, tiling)));
    const int64_t read_count =
        get_filter_size(p, 0) * get_filter_size(p, 1) * tiling->blocks.y.channels_per_group;
    if (!state->uses_register_filter && tiling->kernel_dtype == DTYPE_F32 && read_count > 3 &&
        x_aliasing_stride * read_count >= 5 * MIN_ALIASING_STRIDE_BYTES)
        tiling->x_in_place = tiling->uses_prefetch = false;
}

/* Returns the type that the microkernels should write. Half-precision types are converted in
 * specialized tiles where those exist, and otherwise once, during staging. */
static enum dtype get_native_dtype(const struct problem *p)
{
    const enum dtype dtype = problem_get_y(p)->dtype;
    return dtype_is_integer(dtype) ||
                   (p->op == OP_FORWARD && problem_get_w(p)->axis[FILTER_O].size == 1 &&
                    depthwise_get_kernels(dtype)->has_specialized_tiles(get_filter_size(p, 2),
                                                                        p->stride[2]))
               ? dtype
               : DTYPE_F32;
}

static double estimate_arithmetic_ns(const struct plan *plan, const struct depthwise *state)
{
    const struct problem *p = tiling_get_problem(plan);
    const struct depthwise_tiling *tiling = &state->tiling;
    /* The accumulators rotate once per line group. */
    const double rotation_cost = tiling->blocks.rotation_count > 1 ? 0.7 : 0;
    const double taps =
        tiling->is_backward_data
            ? ((double)count_filter_taps(p) + rotation_cost) /
                  ((double)p->stride[0] * (double)p->stride[1] * 2)
            : ((double)count_filter_taps(p) + rotation_cost) * estimate_non_padding_fraction(p, 0) *
                  estimate_non_padding_fraction(p, 1) * estimate_non_padding_fraction(p, 2);
    double efficiency = state->interleaves_blocks ? 0.45 : 0.85;
    if (!state->uses_register_filter)
        efficiency =
            0.85 * depthwise_estimate_efficiency(tiling->kernel_dtype, get_filter_size(p, 2),
                                                 p->stride[2], needs_compensated_sum(p, tiling));
    return count_output_vectors(p, &tiling->blocks) *
           (double)(tiling->blocks.rotation_count * tiling->blocks.x.plane_count) * taps * LANES /
           (cpu_get_properties(plan->device)->multiply_adds_per_ns * efficiency);
}

static struct tiling_preferences get_tiling_preferences(const struct plan *plan,
                                                        const struct depthwise *state)
{
    const struct problem *p = tiling_get_problem(plan);
    const struct depthwise_tiling *tiling = &state->tiling;
    struct tiling_preferences preferences = {
        .max_height = MAX_REGION_HEIGHT,
        .max_chunk_blocks = MAX_CHUNK_BLOCKS,
        .filter_bytes = tiling->blocks.count * get_block_filter_bytes(p, &tiling->blocks),
        .arithmetic_ns = estimate_arithmetic_ns(plan, state) + cpu_estimate_epilogue_ns(plan)};
    preferences.max_slowdown =
        depthwise_estimate_narrow_slowdown(problem_get_y(p)->axis[AXIS_W].size, p->dilation[2]);
    /* A narrow chunk keeps the weights and rows of one call in the L1 cache, but main memory needs
     * long sequential runs. */
    if (state->uses_register_filter)
        preferences.max_height = 28;
    else if (is_read_bound(p, tiling) ||
             (tiling->exceeds_l2 && tiling->x_in_place && count_filter_taps(p) <= 9))
        preferences.max_height = 8;
    /* A scatter is bound by writes, which are fastest on all channels of a pixel. */
    if (tiling->is_backward_data)
        return preferences;
    if (!state->uses_register_filter && !is_read_bound(p, tiling) && !tiling->uses_prefetch &&
        count_filter_taps(p) > 4)
        preferences.max_chunk_blocks /= 4;
    preferences.max_chunk_blocks =
        max64(preferences.max_chunk_blocks / count_filters_per_block(&tiling->blocks), 2);
    return preferences;
}

static bool build(struct search *, struct plan *plan)
{
    struct depthwise *state = plan->state;
    struct depthwise_tiling *tiling = &state->tiling;
    *tiling = tiling_create(plan, get_native_dtype(&plan->problem));
    const struct problem *p = &tiling->problem;
    choose_kernel(p, state);
    const struct tiling_preferences preferences = get_tiling_preferences(plan, state);
    if (!tiling_partition(plan, tiling, &preferences))
        return false;

    const int64_t filter_count = tiling->blocks.count * count_filters_per_block(&tiling->blocks);
    const double pack_ns = (double)filter_count * (30 + (double)count_filter_taps(p));
    plan_reserve_packed(plan, filter_count * count_filter_taps(p) * VECTOR_BYTES);
    plan_extend_packing_key(plan, get_accumulator_dtype(tiling->kernel_dtype));
    plan_extend_packing_key(plan, tiling->is_backward_data);
    cpu_add_stage(plan, PHASE_PREPARE, pack_filter,
                  cpu_count_tasks(plan->device, pack_ns, filter_count), pack_ns);
    cpu_add_stage(plan, PHASE_RUN, convolve, tiling->task_count, tiling->work_ns);
    return true;
}

static bool supports_scatter(const struct problem *p)
{
    return p->op == OP_BACKWARD_DATA && !dtype_is_integer(problem_get_w(p)->dtype) &&
           p->stride[2] == 2 && p->dilation[0] == 1 && p->dilation[1] == 1 && p->dilation[2] == 1 &&
           problem_get_reduction_size(p) / get_filter_size(p, 2) *
                   ceil_div(get_filter_size(p, 2), 2) <=
               MAX_UNCOMPENSATED_TAPS &&
           depthwise_get_kernels(DTYPE_F32)->has_specialized_tiles(get_filter_size(p, 2),
                                                                   SCATTER_FROM_LAST_TAP);
}

static const char *check_support(const struct device *, const struct problem *p)
{
    const struct axis *w = problem_get_w(p)->axis;
    if (p->op != OP_FORWARD && !supports_scatter(p))
        return "the operation is neither a forward convolution nor undilated floating-point "
               "backward data of stride 2, filter width 2 to 5 and reduction size up to 160";
    const enum dtype dtype = problem_get_y(p)->dtype;
    const struct channel_blocking blocks = channel_blocking_create(problem_get_w(p));
    if (dtype_is_integer(dtype) && (count_filters_per_block(&blocks) > 1 ||
                                    blocks.group_count * dtype_get_size(dtype) < VECTOR_BYTES ||
                                    !blocks_are_all_in_place(p, &blocks, dtype)))
        return "int8 operands must be channel-wise and channels-last, with at least one vector of "
               "channels";
    if (w[FILTER_W].size > MAX_UNCOMPENSATED_TAPS ||
        w[p->op == OP_FORWARD ? FILTER_I : FILTER_O].size * w[FILTER_D].size * w[FILTER_H].size >
            MAX_LINE_GROUPS)
        return "the filter has more than 256 rows (channels x depth x height) or 160 columns";
    return channel_blocking_check_support(problem_get_w(p));
}

const struct solver ISA_NAME(solver_depthwise) = {.name = "depthwise",
                                                  .check_support = check_support,
                                                  .build = build,
                                                  .state_size = sizeof(struct depthwise)};
