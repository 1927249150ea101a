/* The `rowwise` solver: forward convolution vectorized along image rows, which it treats as flat
 * arrays. A pixel is one element (NCHW), four (NCHW4) or all channels (NHWC), so a tap along the
 * row is an offset and its weights are a repeating pattern. Planar images may have a few channels
 * per group; other layouts must be channel-wise. It supports int8 and the floating-point types.
 *
 * A region of x is staged as f32 or int8 between zero margins, with one row per phase of the
 * stride. Tiles are vertical. A signal of one row is folded, so that its consecutive vectors act as
 * rows. */
#include "engine/cpu/depthwise/microkernel.h"
#include "engine/cpu/depthwise/row_staging.h"
#include "engine/cpu/device.h"

constexpr int MAX_GROUP_CHANNELS = 16;
constexpr int MAX_REDUCTION_SIZE = 16384;
constexpr int MAX_REGION_HEIGHT = 56;
/* The staged region should stay in the L1 cache. */
constexpr int64_t MAX_STAGED_BYTES = 24 * 1024;

struct rowwise {
    enum dtype accumulator_dtype, staged_dtype;
    int64_t x_element_bytes;               /* as staged */
    int64_t x_vector_bytes;                /* of the staged inputs of one vector of accumulators */
    int64_t accumulator_bytes, lane_count; /* bytes per accumulator, and accumulators per vector */
    int64_t pixel_size;                    /* in elements */
    int64_t group_pack_count; /* a group pack is the groups that are interleaved in one row */
    int64_t input_count, output_count; /* channels per group */
    int64_t pattern_count;             /* period of a row's channels, in vectors */
    /* Filter lines per filter row: one per tap, unless the signal is folded. */
    int64_t line_count;
    bool is_folded, y_in_place;
    /* A work tile is one region of the grid and one chunk of the group packs. The chunks of an
     * image are far apart in memory, so they are divided among threads first. */
    struct tile_grid grid;
    int64_t chunk_count;
    int64_t x_pitch, x_slice, x_plane, y_pitch; /* staged, in bytes */
    int64_t end[SLOT_COUNT];                    /* of each operand's span, in bytes */
    /* Byte offsets in the scratch memory. */
    int64_t rows_offset, line_groups_offset, bias_offset, x_offset, y_offset, residual_offset,
        scratch_bytes;
};

/* Repeats one value per channel of a pixel over `pattern_count` vectors, stored `step` vectors
 * apart. */
static void repeat_channels(const struct rowwise *state, vf *destination, int64_t step,
                            const void *base, enum dtype dtype, int64_t offset,
                            const struct axis *channels, int64_t first)
{
    for (int64_t pattern = 0; pattern < state->pattern_count; pattern++)
        destination[pattern * step] = depthwise_load_channels(
            state->accumulator_dtype, base, dtype, offset, channels, first, state->pixel_size,
            pattern ? pattern * state->lane_count % state->pixel_size : 0);
}

/* Packs the filter as [group pack][pattern][output][input][slice][line][tap]. */
static void pack_filter(const struct bound_stage *stage, int64_t task, void *)
{
    const struct problem *p = &stage->plan->problem;
    const struct rowwise *state = stage->plan->state;
    const struct view *w = problem_get_w(p);
    const int64_t filter_count = state->output_count * state->input_count,
                  pattern_step = filter_count * count_filter_taps(p);
    const int64_t end = get_task_begin(task + 1, stage->task_count, state->group_pack_count);
    for (int64_t group_pack = get_task_begin(task, stage->task_count, state->group_pack_count);
         group_pack < end; group_pack++) {
        vf *destination =
            (vf *)stage->buffer[BUFFER_PACKED] + group_pack * state->pattern_count * pattern_step;
        for (int64_t line_group = 0; line_group < filter_count * get_filter_size(p, 0);
             line_group++) {
            const int64_t filter = line_group / get_filter_size(p, 0);
            const int64_t offset =
                axis_get_offset(&w->axis[FILTER_O], filter / state->input_count) +
                axis_get_offset(&w->axis[FILTER_I], filter % state->input_count) +
                line_group % get_filter_size(p, 0) * w->axis[FILTER_D].stride;
            for (int64_t line = 0; line < state->line_count; line++)
                for (int64_t kw = line; kw < get_filter_size(p, 2); kw += state->line_count)
                    for (int64_t kh = 0; kh < get_filter_size(p, 1); kh++)
                        repeat_channels(
                            state, destination++, pattern_step, stage->buffer[SLOT_B], w->dtype,
                            offset + kh * w->axis[FILTER_H].stride + kw * w->axis[FILTER_W].stride,
                            &w->axis[FILTER_G], group_pack * state->pixel_size);
        }
    }
}

/* A task's setup for one region, which all group packs use. */
struct region_context {
    struct region x, y;
    struct depthwise_args args;
    struct output_row *rows;
    char *scratch;
};

static int64_t list_line_groups(const struct problem *p, const struct rowwise *state,
                                const struct region_context *context,
                                struct filter_line_group *line_groups)
{
    const struct tap_range slices = get_in_bounds_taps(p, 0, context->y.first[0], &context->x);
    const int64_t origin = get_window_origin(p, 2, context->y.first[2]) - context->x.first[2];
    const int64_t stride = p->stride[2],
                  slice_tap_count = get_filter_size(p, 1) * get_filter_size(p, 2);
    int64_t count = 0;
    if (context->x.size[1] == 0 || context->x.size[2] == 0)
        return 0;
    for (int64_t line_group = 0; line_group < state->input_count * slices.count; line_group++) {
        const int64_t input = line_group / slices.count, k = line_group % slices.count;
        int64_t tap = (input * get_filter_size(p, 0) + slices.first + k) * slice_tap_count;
        for (int64_t line = 0; line < state->line_count; line++) {
            const int64_t position = origin + line * p->dilation[2];
            const int64_t phase = (position % stride + stride) % stride;
            const int64_t x =
                input * state->x_plane +
                (slices.input_index + k * p->dilation[0]) * state->x_slice +
                phase * state->x_pitch +
                (position - phase) / stride * state->pixel_size * state->x_element_bytes;
            const int64_t taps =
                get_filter_size(p, 1) * ceil_div(get_filter_size(p, 2) - line, state->line_count);
            for (int64_t done = 0; done < taps; done += MAX_UNCOMPENSATED_TAPS)
                line_groups[count++] = (struct filter_line_group){
                    .x = x + done * state->x_vector_bytes,
                    .w = (tap + done) * VECTOR_BYTES,
                    .taps = (int32_t)min64(taps - done, MAX_UNCOMPENSATED_TAPS)};
            tap += taps;
        }
    }
    return count;
}

static struct output_steps get_output_steps(const struct problem *p, const struct rowwise *state,
                                            enum slot slot)
{
    const struct axis *axis = p->view[slot].axis;
    struct output_steps steps = {state->y_pitch, VECTOR_BYTES,
                                 state->grid.tile_height * state->y_pitch};
    if (state->y_in_place) {
        steps.column = axis[AXIS_H].stride * state->accumulator_bytes;
        steps.block = axis[AXIS_C].stride * state->accumulator_bytes;
    }
    if (state->is_folded)
        steps.column = VECTOR_BYTES;
    return steps;
}

static void prepare_region(const struct problem *p, const struct rowwise *state,
                           struct region_context *context, int64_t index)
{
    const int64_t previous_width = context->x.size[2];
    context->y = get_tile_region(p, &state->grid, index);
    context->x = get_input_region(p, &context->y);
    /* Staging does not write the margins, so they need zeroing only when the width changes. */
    if (context->x.size[2] != previous_width)
        memset(context->scratch + state->x_offset - state->x_pitch, 0,
               (size_t)(state->y_offset - state->x_offset + state->x_pitch));

    const int64_t bytes = context->y.size[2] * state->pixel_size * state->accumulator_bytes;
    const int64_t vector_count = state->is_folded ? 1 : ceil_div(bytes, VECTOR_BYTES);
    const int64_t w_block = state->input_count * count_filter_taps(p) * VECTOR_BYTES;
    for (int64_t i = 0, pattern = 0; i < vector_count; i++) {
        context->rows[i] = (struct output_row){
            .x = i * state->x_vector_bytes,
            .w = pattern * state->output_count * w_block,
            .line_count = 1,
            .bias = (int32_t)(pattern * state->output_count),
            .word_count = (int32_t)ceil_div(min64(bytes - i * VECTOR_BYTES, VECTOR_BYTES), 4)};
        pattern = pattern + 1 == state->pattern_count ? 0 : pattern + 1;
    }
    struct filter_line_group *line_groups =
        (struct filter_line_group *)(context->scratch + state->line_groups_offset);
    context->args = (struct depthwise_args){
        .bias = problem_has_operand(p, SLOT_BIAS)
                    ? (const vf *)(context->scratch + state->bias_offset)
                    : nullptr,
        .activation = &p->activation,
        .rows = context->rows,
        .line_groups = line_groups,
        .row_count = vector_count,
        .forward_row_count = vector_count,
        .line_group_count = list_line_groups(p, state, context, line_groups),
        .block_count = state->output_count,
        .taps = state->is_folded ? ANY : get_filter_size(p, 1),
        .stride = 1,
        .uses_compensated_sum = state->accumulator_dtype == DTYPE_F32 &&
                                state->input_count * count_filter_taps(p) > MAX_UNCOMPENSATED_TAPS,
        .x_column = state->is_folded ? state->x_vector_bytes : state->x_pitch * p->stride[2],
        .w_block = w_block,
        .y_step = get_output_steps(p, state, SLOT_OUT),
        .residual_step = get_output_steps(p, state, SLOT_RESIDUAL),
    };
}

/* Stages one group pack of operand `slot`, or for SLOT_OUT copies it from `staged` to the
 * output. */
static void copy_group_pack(const struct bound_stage *stage, const struct region_context *context,
                            enum slot slot, int64_t group_pack, char *staged)
{
    const struct problem *p = &stage->plan->problem;
    const struct rowwise *state = stage->plan->state;
    const struct view *view = &p->view[slot];
    const bool is_input = slot == SLOT_A;
    const struct region *region = is_input ? &context->x : &context->y;
    const int64_t plane_count = is_input ? state->input_count : state->output_count;
    const struct flat_rows rows = {.stored_dtype = view->dtype,
                                   .staged_dtype =
                                       is_input ? state->staged_dtype : state->accumulator_dtype,
                                   .end = state->end[slot],
                                   .row_count = region->size[1],
                                   .row_step = view->axis[AXIS_H].stride,
                                   .pixel_count = region->size[2],
                                   .pixel_size = state->pixel_size,
                                   .phase_count = is_input ? p->stride[2] : 1,
                                   .pitch = is_input ? state->x_pitch : state->y_pitch};
    for (int64_t plane = 0; plane < plane_count; plane++) {
        const int64_t offset =
            get_region_offset(view, region, (group_pack * plane_count + plane) * state->pixel_size);
        if (slot == SLOT_OUT)
            flat_rows_store(staged, stage->buffer[slot], offset, &rows);
        for (int64_t d = 0; slot != SLOT_OUT && d < region->size[0]; d++)
            flat_rows_load(staged + d * state->x_slice, stage->buffer[slot],
                           offset + d * view->axis[AXIS_D].stride, &rows);
        staged += is_input ? state->x_plane : state->grid.tile_height * state->y_pitch;
    }
}

static void convolve_folded(const struct rowwise *state, struct region_context *context)
{
    struct depthwise_args *args = &context->args;
    args->end_column = MAX_ELEMENTS;
    for (int64_t remaining = context->y.size[2] * state->pixel_size * state->accumulator_bytes;
         remaining > 0;) {
        context->rows[0].word_count = (int32_t)ceil_div(min64(remaining, VECTOR_BYTES), 4);
        const int64_t done = depthwise_get_kernels(state->accumulator_dtype)
                                 ->run(args, max64(remaining / VECTOR_BYTES, 1)) *
                             VECTOR_BYTES;
        args->x += done / VECTOR_BYTES * state->x_vector_bytes;
        args->y += done;
        if (args->residual)
            args->residual += done;
        remaining -= done;
    }
}

static void convolve_group_pack(const struct bound_stage *stage, struct region_context *context,
                                int64_t group_pack)
{
    const struct problem *p = &stage->plan->problem;
    const struct rowwise *state = stage->plan->state;
    const int64_t channel = group_pack * state->output_count * state->pixel_size;
    struct depthwise_args *args = &context->args;
    args->w = (const char *)stage->buffer[BUFFER_PACKED] +
              group_pack * state->pattern_count * state->output_count * args->w_block;
    args->x = context->scratch + state->x_offset;
    args->y = context->scratch + state->y_offset;
    args->residual = nullptr;
    copy_group_pack(stage, context, SLOT_A, group_pack, context->scratch + state->x_offset);
    if (state->y_in_place)
        args->y =
            (char *)stage->buffer[SLOT_OUT] +
            get_region_offset(problem_get_y(p), &context->y, channel) * state->accumulator_bytes;
    if (problem_has_operand(p, SLOT_RESIDUAL) && state->y_in_place) {
        args->residual = (const char *)stage->buffer[SLOT_RESIDUAL] +
                         get_region_offset(&p->view[SLOT_RESIDUAL], &context->y, channel) *
                             state->accumulator_bytes;
    } else if (problem_has_operand(p, SLOT_RESIDUAL)) {
        args->residual = context->scratch + state->residual_offset;
        copy_group_pack(stage, context, SLOT_RESIDUAL, group_pack,
                        context->scratch + state->residual_offset);
    }
    const struct view *bias = &p->view[SLOT_BIAS];
    for (int64_t o = 0; args->bias && o < state->output_count; o++)
        repeat_channels(state, (vf *)(context->scratch + state->bias_offset) + o,
                        state->output_count, stage->buffer[SLOT_BIAS], bias->dtype, 0,
                        &bias->axis[AXIS_C], channel + o);

    if (state->is_folded)
        convolve_folded(state, context);
    else
        depthwise_convolve_region(depthwise_get_kernels(state->accumulator_dtype)->run, args, p, 1,
                                  &context->x, &context->y);
    if (!state->y_in_place)
        copy_group_pack(stage, context, SLOT_OUT, group_pack, context->scratch + state->y_offset);
}

static void convolve(const struct bound_stage *stage, int64_t task, void *scratch)
{
    const struct rowwise *state = stage->plan->state;
    struct region_context context = {
        .x.size[2] = -1,
        .scratch = scratch,
        .rows = (struct output_row *)((char *)scratch + state->rows_offset)};
    const int64_t region_count =
        state->grid.count / problem_get_y(&stage->plan->problem)->axis[AXIS_N].size;
    const int64_t work_tile_count = state->grid.count * state->chunk_count,
                  end = get_task_begin(task + 1, stage->task_count, work_tile_count);
    for (int64_t work_tile = get_task_begin(task, stage->task_count, work_tile_count);
         work_tile < end; work_tile++) {
        const int64_t chunk = work_tile / region_count % state->chunk_count,
                      end_group_pack =
                          get_task_begin(chunk + 1, state->chunk_count, state->group_pack_count);
        prepare_region(&stage->plan->problem, state, &context,
                       work_tile / region_count / state->chunk_count * region_count +
                           work_tile % region_count);
        for (int64_t group_pack =
                 get_task_begin(chunk, state->chunk_count, state->group_pack_count);
             group_pack < end_group_pack; group_pack++)
            convolve_group_pack(stage, &context, group_pack);
    }
}

static bool has_flat_rows(const struct view *view, int64_t pixel_size)
{
    const struct axis *channels = &view->axis[AXIS_C];
    if (view->dtype == DTYPE_NONE)
        return true;
    if (!axis_has_stride(&view->axis[AXIS_W], pixel_size))
        return false;
    if (channels->blocked)
        return pixel_size == AXIS_BLOCK_SIZE && channels->inner_stride == 1;
    return pixel_size == 1 || (channels->stride == 1 && channels->size % pixel_size == 0);
}

/* Returns the number of elements per pixel that the rows of all activations share, or 0 if there is
 * none. */
static int64_t find_pixel_size(const struct problem *p)
{
    const struct axis *w = problem_get_w(p)->axis;
    const int64_t candidates[] = {w[FILTER_G].size, AXIS_BLOCK_SIZE, 1};
    for (int i = w[FILTER_O].size * w[FILTER_I].size == 1 ? 0 : 2; i < 3; i++)
        if (has_flat_rows(problem_get_x(p), candidates[i]) &&
            has_flat_rows(problem_get_y(p), candidates[i]) &&
            has_flat_rows(&p->view[SLOT_RESIDUAL], candidates[i]))
            return candidates[i];
    return 0;
}

/* Returns `bytes` rounded up to an odd number of vectors, so that staged rows map to different
 * cache sets. */
static int64_t get_odd_pitch(int64_t bytes)
{
    return (ceil_div(bytes, VECTOR_BYTES) | 1) * VECTOR_BYTES;
}

static double estimate_staged_bytes(const struct problem *p, const struct rowwise *state)
{
    const struct axis *x = problem_get_x(p)->axis;
    return (double)(state->input_count * min64(get_receptive_field(p, 0, 1), x[AXIS_D].size)) *
           (double)min64(get_receptive_field(p, 1, state->grid.tile_height), x[AXIS_H].size) *
           ((double)(get_receptive_field(p, 2, state->grid.tile_width) + 2 * p->stride[2]) *
            (double)(state->pixel_size * state->x_element_bytes));
}

/* Shrinks the regions until the staged input fits the cache, but not so far that most of it is
 * halo. */
static void fit_regions_to_cache(const struct problem *p, struct rowwise *state)
{
    const int64_t pixel_bytes = state->pixel_size * state->accumulator_bytes;
    const int64_t min_width = max64((state->is_folded ? 56 : 4) * VECTOR_BYTES / pixel_bytes, 4);
    const int64_t halo_width = get_receptive_field(p, 2, 1) / p->stride[2];
    int64_t height = MAX_REGION_HEIGHT, width = min_width * 16;
    for (;;) {
        state->grid = make_tile_grid(p, height, width);
        const double bytes = estimate_staged_bytes(p, state);
        if (bytes <= MAX_STAGED_BYTES)
            return;
        if (height > 14)
            height /= 2;
        else if (width > min_width &&
                 (state->is_folded || width > 4 * halo_width || bytes > 8 * MAX_STAGED_BYTES))
            width /= 2;
        else if (height > 7)
            height /= 2;
        else
            return;
    }
}

static int64_t reserve_scratch(struct rowwise *state, int64_t bytes)
{
    const int64_t offset = state->scratch_bytes;
    state->scratch_bytes += round_up(bytes, VECTOR_BYTES);
    return offset;
}

static bool allocate_scratch(const struct problem *p, struct rowwise *state)
{
    if (estimate_staged_bytes(p, state) > CPU_SCRATCH_BYTES)
        return false;
    const struct axis *x = problem_get_x(p)->axis;
    const int64_t pixel_bytes = state->pixel_size * state->accumulator_bytes;
    state->x_pitch = get_odd_pitch(
        (ceil_div(get_receptive_field(p, 2, state->grid.tile_width), p->stride[2]) + 1) *
        state->pixel_size * state->x_element_bytes);
    state->x_slice = min64(get_receptive_field(p, 1, state->grid.tile_height), x[AXIS_H].size) *
                     p->stride[2] * state->x_pitch;
    state->x_plane = min64(get_receptive_field(p, 0, 1), x[AXIS_D].size) * state->x_slice;
    state->y_pitch = get_odd_pitch(state->grid.tile_width * pixel_bytes);
    const int64_t line_group_count =
        state->input_count * get_filter_size(p, 0) * get_filter_size(p, 2);
    const int64_t y_bytes =
        state->y_in_place ? 0 : state->output_count * state->grid.tile_height * state->y_pitch;
    state->rows_offset =
        reserve_scratch(state, state->y_pitch / VECTOR_BYTES * (int64_t)sizeof(struct output_row));
    state->line_groups_offset =
        reserve_scratch(state, line_group_count * (int64_t)sizeof(struct filter_line_group));
    state->bias_offset =
        reserve_scratch(state, state->pattern_count * state->output_count * VECTOR_BYTES);
    /* A row's left margin is the end of the row before. */
    state->x_offset = reserve_scratch(state, state->x_pitch + state->input_count * state->x_plane +
                                                 VECTOR_BYTES) +
                      state->x_pitch;
    state->y_offset = reserve_scratch(state, y_bytes);
    state->residual_offset = reserve_scratch(state, y_bytes);
    return state->scratch_bytes <= CPU_SCRATCH_BYTES;
}

static double estimate_work_ns(const struct plan *plan, const struct rowwise *state)
{
    const struct problem *p = &plan->problem;
    const struct axis *y = problem_get_y(p)->axis;
    const int64_t pixel_bytes = state->pixel_size * state->accumulator_bytes, stride = p->stride[2];
    const int64_t row_vectors = ceil_div(state->grid.tile_width * pixel_bytes, VECTOR_BYTES);
    const double region_count = (double)(state->grid.count * state->group_pack_count);
    const double output_vectors =
        region_count * (double)(state->grid.tile_height * row_vectors * state->output_count) *
        (double)y[AXIS_W].size / (double)(state->grid.column_tile_count * state->grid.tile_width);
    const int64_t line_taps =
        get_filter_size(p, 1) * ceil_div(get_filter_size(p, 2), state->line_count);
    const double efficiency =
        depthwise_estimate_efficiency(state->accumulator_dtype, line_taps,
                                      state->is_folded ? 1 : p->stride[1], state->is_folded) *
        (state->is_folded || state->grid.tile_height >= 7 ? 0.9 : 0.5) *
        (state->input_count > 1 ? 0.75 : 1);
    const double arithmetic_ns =
        output_vectors * (double)(state->input_count * count_filter_taps(p)) *
        estimate_non_padding_fraction(p, 0) * estimate_non_padding_fraction(p, 1) * LANES /
        (cpu_get_properties(plan->device)->multiply_adds_per_ns * efficiency);
    const double loads =
        estimate_staged_bytes(p, state) /
        (double)(stride == 1 ||
                         flat_rows_can_shuffle(stride, state->pixel_size * state->x_element_bytes)
                     ? VECTOR_BYTES
                     : min64(state->pixel_size * state->x_element_bytes, VECTOR_BYTES));
    return arithmetic_ns + cpu_estimate_epilogue_ns(plan) + region_count * (30 + 0.5 * loads) +
           output_vectors * (state->y_in_place ? 0.2 : 0.7) +
           cpu_estimate_stream_ns((double)view_count_bytes(problem_get_x(p)) +
                                  (double)view_count_bytes(problem_get_y(p))) /
               4;
}

/* Returns the single-core time if every region were as slow as one with narrow tiles and no padding
 * to skip. */
static double estimate_max_work_ns(const struct plan *plan, const struct rowwise *state)
{
    const struct problem *p = &plan->problem;
    const double min_fraction = 1 / (double)(get_filter_size(p, 0) * get_filter_size(p, 1));
    return estimate_work_ns(plan, state) /
           fmax(estimate_non_padding_fraction(p, 0) * estimate_non_padding_fraction(p, 1),
                min_fraction) *
           (state->is_folded
                ? 1
                : depthwise_estimate_narrow_slowdown(state->grid.tile_height, p->dilation[1]));
}

/* Shrinks the regions until one group pack of a region is within the target task time, or until
 * halving saves less than 20%. */
static void limit_region_time(const struct plan *plan, struct rowwise *state)
{
    const int64_t min_width =
        max64(VECTOR_BYTES / (state->pixel_size * state->accumulator_bytes), 2);
    for (;;) {
        const double work_tile_ns = estimate_max_work_ns(plan, state) /
                                    (double)(state->grid.count * state->group_pack_count);
        if (work_tile_ns <= CPU_TARGET_TASK_NS)
            return;
        struct rowwise smaller = *state;
        const int64_t height = state->grid.tile_height, width = state->grid.tile_width;
        smaller.grid = width >= 2 * min_width
                           ? make_tile_grid(&plan->problem, height, round_up(width / 2, min_width))
                           : make_tile_grid(&plan->problem, ceil_div(height, 2), width);
        if (estimate_max_work_ns(plan, &smaller) >
            0.8 * work_tile_ns * (double)(smaller.grid.count * state->group_pack_count))
            return;
        *state = smaller;
    }
}

static bool build(struct search *, struct plan *plan)
{
    const struct problem *p = &plan->problem;
    const struct view *y = problem_get_y(p), *residual = &p->view[SLOT_RESIDUAL];
    struct rowwise *state = plan->state;
    state->accumulator_dtype = get_accumulator_dtype(y->dtype);
    state->staged_dtype = dtype_is_integer(y->dtype) ? DTYPE_I8 : DTYPE_F32;
    state->accumulator_bytes = dtype_get_size(state->accumulator_dtype);
    state->lane_count = VECTOR_BYTES / state->accumulator_bytes;
    state->x_element_bytes = dtype_get_size(state->staged_dtype);
    state->x_vector_bytes = state->lane_count * state->x_element_bytes;
    state->pixel_size = find_pixel_size(p);
    state->group_pack_count = problem_get_w(p)->axis[FILTER_G].size / state->pixel_size;
    state->input_count = problem_get_w(p)->axis[FILTER_I].size;
    state->output_count = problem_get_w(p)->axis[FILTER_O].size;
    state->pattern_count = state->pixel_size / gcd64(state->pixel_size, state->lane_count);
    state->is_folded =
        state->pattern_count == 1 && y->axis[AXIS_H].size == 1 && get_filter_size(p, 1) == 1;
    state->line_count = get_filter_size(p, 2);
    if (state->is_folded && p->stride[2] == 1 && p->dilation[2] == 1)
        state->line_count = min64(state->line_count, state->lane_count / state->pixel_size);
    /* Tiles store only complete 32-bit words. */
    state->y_in_place =
        y->dtype == state->accumulator_dtype &&
        y->axis[AXIS_W].size * state->pixel_size * state->accumulator_bytes % 4 == 0 &&
        (residual->dtype == DTYPE_NONE || residual->dtype == state->accumulator_dtype);
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        state->end[slot] = problem_has_operand(p, slot) ? view_get_span(&p->view[slot]).end : 0;

    fit_regions_to_cache(p, state);
    limit_region_time(plan, state);
    const int64_t task_count =
        cpu_count_tasks_for_worst_case(plan->device, estimate_work_ns(plan, state),
                                       estimate_max_work_ns(plan, state), MAX_ELEMENTS);
    const int64_t tasks_per_image = task_count / gcd64(task_count, y->axis[AXIS_N].size);
    state->chunk_count = state->group_pack_count >= 4 * tasks_per_image
                             ? tasks_per_image
                             : gcd64(tasks_per_image, state->group_pack_count);
    state->grid =
        balance_tile_grid(p, state->grid, task_count / gcd64(task_count, state->chunk_count));
    if (state->grid.count * state->chunk_count < task_count)
        state->chunk_count = min64(state->group_pack_count, task_count);
    if (state->grid.tile_width * state->pixel_size * state->accumulator_bytes % 4 != 0)
        state->y_in_place = false;
    if (!allocate_scratch(p, state))
        return false;

    const int64_t vector_count = state->group_pack_count * state->pattern_count *
                                 state->output_count * state->input_count * count_filter_taps(p);
    const double pack_ns =
        (double)vector_count * (state->pixel_size == 1 ? 3 : (double)state->lane_count);
    plan_reserve_packed(plan, vector_count * VECTOR_BYTES);
    plan_extend_packing_key(plan, state->accumulator_dtype);
    plan_extend_packing_key(plan, state->pixel_size);
    plan_extend_packing_key(plan, state->line_count);
    cpu_add_stage(plan, PHASE_PREPARE, pack_filter,
                  cpu_count_tasks(plan->device, pack_ns, state->group_pack_count), pack_ns);
    cpu_add_stage(plan, PHASE_RUN, convolve,
                  min64(task_count, state->grid.count * state->chunk_count),
                  estimate_work_ns(plan, state));
    return true;
}

static const char *check_support(const struct device *, const struct problem *p)
{
    const struct axis *w = problem_get_w(p)->axis;
    if (p->op != OP_FORWARD)
        return "the operation is not a forward convolution";
    if (w[FILTER_I].size > MAX_GROUP_CHANNELS || w[FILTER_O].size > MAX_GROUP_CHANNELS)
        return "a group has more than 16 input or output channels";
    if (w[FILTER_H].size > MAX_UNCOMPENSATED_TAPS ||
        w[FILTER_I].size * count_filter_taps(p) > MAX_REDUCTION_SIZE)
        return "the filter has more than 160 rows, or more than 16384 weights per output channel";
    return find_pixel_size(p)
               ? nullptr
               : "the rows of x, y and the residual are not contiguous in a common layout";
}

const struct solver ISA_NAME(solver_rowwise) = {.name = "rowwise",
                                                .check_support = check_support,
                                                .build = build,
                                                .state_size = sizeof(struct rowwise)};
