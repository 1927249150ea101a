/* Plans a Winograd convolution: chooses the transformed axes, and partitions the tiles into tasks.
 */
#include "engine/cpu/winograd/solver.h"

#include <math.h>

#include "engine/cpu/simd/prefetch.h"
#include "engine/cpu/winograd/guard.h"

enum { MIN_CHANNELS = 3, MAX_POLYPHASE_TAPS = 32 };
constexpr double NS_PER_INPUT_VECTOR = 1.1;
constexpr double NS_PER_OUTPUT_VECTOR = 0.9;
/* Vector operations per stack, channel and vector of filters; 144 of them are the products. */
constexpr double COMPACT_OPERATIONS = 220.0;
constexpr double NS_PER_TILE = 32.0;
constexpr double NS_PER_KERNEL_CALL = 16.0;
/* The costs of the accuracy guard. */
constexpr double NS_PER_MEASURED_PIXEL = 2.5;
constexpr double NS_PER_MEASURED_VECTOR = 0.4;
constexpr double NS_PER_WINDOW = 3.0;
constexpr double NS_PER_WINDOW_TAP = 0.25;
constexpr double NS_PER_CHECKED_WEIGHT = 2.0 / LANES;
/* The nearer a filter is to this size, the less likely that the shared cache still holds it. */
constexpr double SHARED_CACHE_BYTES = 24e6;

/* Returns the number of parts on axis `i`. A filter that is too long for a tile is split into
 * phases of three or four taps, as a stride would split it. */
static int64_t count_parts(const struct problem *p, int i)
{
    int64_t tap_count = problem_get_w(p)->axis[FILTER_D + i].size;
    return p->stride[i] == 1 && tap_count >= POINTS && tap_count <= MAX_POLYPHASE_TAPS
               ? ceil_div(tap_count, 4)
               : p->stride[i];
}

static bool can_transform(const struct problem *p, int i)
{
    int64_t tap_count = ceil_div(problem_get_w(p)->axis[FILTER_D + i].size, count_parts(p, i));
    return tap_count >= 2 && tap_count < POINTS && (p->stride[i] == 1 || p->dilation[i] == 1);
}

static const char *check_filter(const struct problem *p)
{
    if (!can_transform(p, 1) && !can_transform(p, 2))
        return "the filter's height or width must have 2 to 32 taps, or 2 to 5 per stride phase";
    if (problem_get_w(p)->axis[FILTER_I].size < MIN_CHANNELS)
        return "a group has fewer than 3 input channels";
    return nullptr;
}

static const char *check_support(const struct device *, const struct problem *p)
{
    const char *reason = gemm_check_convolution(p);
    if (reason)
        return reason;
    if (p->view[SLOT_A].dtype != DTYPE_F32 || p->view[SLOT_OUT].dtype != DTYPE_F32)
        return "the input or the output is not float32";
    return problem_get_reduction_size(p) *
                       (get_panel_row_bytes(PANEL_COLUMNS) + (int64_t)sizeof(float)) >
                   CPU_SCRATCH_BYTES
               ? "the reduction is too long for scratch memory"
               : check_filter(p);
}

static struct winograd_axis plan_axis(const struct problem *p, int i, bool transformed, bool padded)
{
    int64_t tap_count = problem_get_w(p)->axis[FILTER_D + i].size,
            output_count = problem_get_y(p)->axis[AXIS_D + i].size;
    int64_t input_extent =
        (output_count - 1) * p->stride[i] + (tap_count - 1) * p->dilation[i] - p->pad[i] + 1;
    struct winograd_axis axis = {
        .point_count = 1,
        .tap_count = 1,
        .output_count = 1,
        .part_count = tap_count,
        .tile_count = output_count,
        .full_part_count = tap_count,
        .spacing = 1,
        .input_count = max64(min64(input_extent, p->view[SLOT_A].axis[AXIS_D + i].size), 0)};
    if (!transformed)
        return axis;
    axis.point_count = POINTS;
    axis.part_count = count_parts(p, i);
    axis.tap_count = (int)max64(ceil_div(tap_count, axis.part_count), padded ? 3 : 2);
    axis.full_part_count = max64(tap_count - (axis.tap_count - 1) * axis.part_count, 0);
    axis.output_count = POINTS + 1 - axis.tap_count;
    axis.spacing = p->dilation[i] * axis.part_count / p->stride[i];
    int64_t span = axis.output_count * axis.spacing;
    axis.tile_count = output_count / span * axis.spacing + min64(output_count % span, axis.spacing);
    return axis;
}

/* Returns the fraction of the transformed filter that is not skipped as zero. */
static double get_nonzero_fraction(const struct winograd *state)
{
    double fraction = 1;
    for (const struct winograd_axis *axis = &state->axis[1];
         axis < state->axis + SPATIAL_RANK && winograd_skips_zeros(state); axis++)
        fraction *= 1 - (double)(axis->part_count - axis->full_part_count) /
                            (double)(POINTS * axis->part_count);
    return fraction;
}

static double get_read_filter_bytes(const struct winograd *state, int64_t column_count)
{
    return (double)winograd_get_filter_bytes(state, column_count) * get_nonzero_fraction(state);
}

static int64_t get_scratch_bytes(const struct winograd *state, int64_t tile_count)
{
    int64_t input_floats =
        state->is_compact
            ? ceil_div(tile_count, COMPACT_TILES) * winograd_get_stack_length(state)
            : state->position_count *
                  winograd_get_position_stride(tile_count, winograd_get_input_length(state));
    return (input_floats + state->position_count *
                               winograd_get_position_stride(round_up(tile_count, COMPACT_TILES),
                                                            winograd_get_product_length(state))) *
           (int64_t)sizeof(float);
}

static double estimate_multiply_ns(const struct cpu_properties *properties,
                                   const struct winograd *state, int64_t tile_count,
                                   int64_t column_count)
{
    double depth = (double)state->depth * get_nonzero_fraction(state),
           peak = properties->multiply_adds_per_ns;
    if (state->is_compact)
        return COMPACT_OPERATIONS *
               (double)(ceil_div(tile_count, COMPACT_TILES) * round_up(column_count, LANES)) *
               (depth * state->depth_tap_fraction + 3) / peak;
    int64_t stack_count = ceil_div(tile_count, TILE_ROWS), min_height = tile_count / stack_count,
            tall_stack_count = tile_count % stack_count;
    double arithmetic_ns = (double)(stack_count - tall_stack_count) *
                               estimate_microkernel_ns(peak, min_height, column_count, depth + 2) +
                           (tall_stack_count ? (double)tall_stack_count *
                                                   estimate_microkernel_ns(peak, min_height + 1,
                                                                           column_count, depth + 2)
                                             : 0);
    double call_count = winograd_has_short_reduction(state)
                            ? 0
                            : (double)ceil_div(column_count, PANEL_COLUMNS) * ceil(depth / 128);
    return (double)(state->bundle_size * state->position_count) *
           (arithmetic_ns + NS_PER_KERNEL_CALL * call_count);
}

static double estimate_transform_ns(const struct winograd *state, int64_t tile_count,
                                    int64_t column_count)
{
    int64_t merged_count = state->has_contiguous_parts ? state->axis[2].part_count : 1,
            input_part_count =
                ceil_div(state->part_count / merged_count, winograd_can_pair_parts(state) ? 2 : 1);
    int64_t input_call_count =
        input_part_count *
        (state->is_compact ? ceil_div(state->channel_count, COMPACT_CHANNELS) : 1);
    double vector_ns =
        NS_PER_INPUT_VECTOR *
            (double)(input_part_count *
                     ceil_div(merged_count * state->bundle_size * state->channel_count, LANES)) +
        NS_PER_OUTPUT_VECTOR * (state->axis[2].output_count == MAX_TILE_OUTPUTS ? 1.4 : 1) *
            (double)(state->bundle_size * ceil_div(column_count, LANES));
    return (double)tile_count *
           (NS_PER_TILE * (double)(input_call_count + ceil_div(column_count, PANEL_COLUMNS)) +
            state->position_count * vector_ns);
}

/* Returns one core's time for `tile_count` tiles and `column_count` filters. */
static double estimate_unit_ns(const struct plan *plan, const struct winograd *state,
                               int64_t tile_count, int64_t column_count)
{
    const struct cpu_properties *properties = cpu_get_properties(plan->device);
    double arithmetic_ns = estimate_multiply_ns(properties, state, tile_count, column_count);
    double unit_filter_bytes =
               get_read_filter_bytes(state, column_count) * (double)state->bundle_size,
           total_filter_bytes =
               get_read_filter_bytes(state, state->filter_count) * (double)state->group_count;
    double scratch_bytes = (double)get_scratch_bytes(state, tile_count),
           cache_bytes = 0.8 * (double)properties->l2_bytes;
    double fetch_ns = total_filter_bytes + scratch_bytes < cache_bytes
                          ? 0
                          : cpu_estimate_stream_ns(unit_filter_bytes) *
                                (0.5 + 1.2 * fmin(total_filter_bytes / SHARED_CACHE_BYTES, 1));
    double spill_ns = scratch_bytes > cache_bytes
                          ? 0.2 * cpu_estimate_stream_ns(scratch_bytes - cache_bytes) *
                                (double)(ceil_div(column_count, PANEL_COLUMNS) + 1)
                          : 0;
    /* Each of many narrow groups uses only a part of the cache lines that it touches. */
    double cache_line_penalty =
        state->group_count >= 8 && state->channel_count < CACHE_LINE_FLOATS ? 1.3 : 1;
    double pixel_ns =
        NS_PER_WINDOW + NS_PER_WINDOW_TAP * (double)count_filter_taps(&plan->problem) +
        (double)column_count * cpu_estimate_activation_ns(plan->device, &plan->problem.activation);
    return (double)(tile_count * state->bundle_size * state->axis[1].output_count *
                    state->axis[2].output_count) *
               pixel_ns +
           cache_line_penalty * (estimate_transform_ns(state, tile_count, column_count) +
                                 estimate_overlapped_ns(arithmetic_ns, fetch_ns)) +
           spill_ns;
}

/* Chooses the numbers of tile blocks and column parts. Returns one core's time for all units, or 0
 * if no block fits in scratch memory. */
static double partition_work(const struct plan *plan, struct winograd *state)
{
    const struct device *device = plan->device;
    int64_t panel_count = ceil_div(state->filter_count, PANEL_COLUMNS),
            max_column_parts = min64(panel_count, 4 * (int64_t)device->worker_count);
    int64_t stack_height = state->is_compact ? COMPACT_TILES : TILE_ROWS;
    double best_ns = INFINITY, work_ns = 0;
    for (int64_t column_parts = 1;;
         column_parts = min64(column_parts * 2,
                              column_parts < max_column_parts ? max_column_parts : panel_count)) {
        int64_t column_count =
            min64(ceil_div(panel_count, column_parts) * PANEL_COLUMNS, state->filter_count);
        int64_t multiple =
            device->worker_count /
            gcd64(device->worker_count, state->group_count / state->bundle_size * column_parts);
        for (int64_t max_tile_count = stack_height; max_tile_count <= WINOGRAD_MAX_BLOCK_TILES;
             max_tile_count += max64(stack_height, max_tile_count / 4)) {
            int64_t block_count =
                        min64(round_up(ceil_div(state->tile_count, max_tile_count), multiple),
                              state->tile_count),
                    tile_count = ceil_div(state->tile_count, block_count);
            if (get_scratch_bytes(state, tile_count) > CPU_SCRATCH_BYTES)
                break;
            int64_t unit_count =
                state->group_count / state->bundle_size * column_parts * block_count;
            double unit_ns = estimate_unit_ns(plan, state, tile_count, column_count);
            /* The last task leaves threads idle. */
            double total_ns = unit_ns *
                              ((double)ceil_div(unit_count, device->worker_count) + 0.03) *
                              cpu_get_length_penalty(unit_ns);
            if (total_ns < best_ns) {
                best_ns = total_ns;
                work_ns = unit_ns * (double)unit_count;
                state->block_count = block_count;
                state->column_parts = column_parts;
                state->unit_count = unit_count;
            }
        }
        if (column_parts == panel_count ||
            (column_parts >= max_column_parts &&
             work_ns <= PLAN_MAX_TASK_NS * (double)state->unit_count))
            return work_ns;
    }
}

static void choose_bundle_size(struct winograd *state)
{
    if (state->is_compact || state->part_count > 1 || state->filter_count % LANES ||
        state->filter_count > PANEL_COLUMNS)
        return;
    for (state->bundle_size = max64(
             WINOGRAD_MAX_BUNDLE_CHANNELS / max64(state->channel_count, state->filter_count), 1);
         state->group_count % state->bundle_size;)
        state->bundle_size--;
}

static void add_packing(struct plan *plan, struct winograd *state)
{
    int64_t panel_count = state->group_count * ceil_div(state->filter_count, PANEL_COLUMNS);
    int64_t bytes = winograd_get_filter_bytes(state, state->filter_count) * state->group_count;
    double weight_ns = estimate_pack_ns(&state->fallback_gemm.b) + NS_PER_CHECKED_WEIGHT;
    double work_ns =
        (double)bytes / 8 + (double)view_count_elements(&plan->problem.view[SLOT_B]) * weight_ns;
    double profile_work_ns = (double)(state->group_count * winograd_count_profiled_filters(state) *
                                      state->fallback_gemm.depth) *
                             weight_ns;
    state->profiles_offset =
        plan_reserve_packed(plan, state->group_count * get_panel_row_bytes(state->channel_count));
    state->scales_offset =
        plan_reserve_packed(plan, state->group_count * get_panel_row_bytes(state->filter_count));
    cpu_add_stage(plan, PHASE_PREPARE, winograd_compute_profiles,
                  cpu_count_tasks(plan->device, profile_work_ns, state->group_count),
                  profile_work_ns);
    state->packed_offset = plan_reserve_packed(plan, bytes);
    for (int i = 1; i < SPATIAL_RANK; i++)
        plan_extend_packing_key(plan, state->axis[i].part_count);
    /* The packed buffer is usually fresh memory, whose page faults take longer than the work. */
    double max_work_ns = work_ns + 2 * cpu_estimate_cold_stream_ns((double)bytes);
    cpu_add_stage(plan, PHASE_PREPARE, winograd_pack_filter,
                  cpu_count_tasks_for_worst_case(plan->device, work_ns, max_work_ns, panel_count),
                  work_ns);
}

/* Estimates, from the first and last outputs, the fraction of the taps along the depth that are
 * multiplied. A stack that spans two planes skips fewer. */
static double estimate_depth_tap_fraction(const struct plan *plan, const struct winograd *state)
{
    const struct winograd_axis *axis = &state->axis[0];
    int64_t skipped_count = 0;
    for (int64_t output = 0; output < axis->tile_count; output += max64(axis->tile_count - 1, 1)) {
        struct winograd_depth_taps depth_taps = winograd_find_depth_taps(plan, output);
        skipped_count += axis->part_count - max64(depth_taps.end - depth_taps.first, 1);
    }
    bool fills_stacks = state->axis[1].tile_count * state->axis[2].tile_count >= COMPACT_TILES;
    return 1 - (fills_stacks ? (double)skipped_count / (double)(axis->tile_count * axis->part_count)
                             : 0);
}

static bool describe_convolution(struct plan *plan)
{
    const struct problem *p = &plan->problem;
    const struct axis *filter = problem_get_w(p)->axis;
    struct winograd *state = plan->state;
    int64_t image_count = problem_get_y(p)->axis[AXIS_N].size;
    *state = (struct winograd){.position_count = 1,
                               .group_count = filter[FILTER_G].size,
                               .channel_count = filter[FILTER_I].size,
                               .filter_count = filter[FILTER_O].size,
                               .part_count = 1,
                               .bundle_size = 1,
                               .tile_count = image_count,
                               .is_compact = plan->variant == WINOGRAD_COMPACT};
    if (state->is_compact && (VECTOR_REGISTERS < 32 || filter[FILTER_H].size != 3 ||
                              filter[FILTER_W].size != 3 || p->stride[1] * p->stride[2] > 1))
        return false;
    for (int i = 0; i < SPATIAL_RANK; i++) {
        bool transformed = i > 0 && (plan->variant >= WINOGRAD_BOTH ||
                                     plan->variant == (i == 1 ? WINOGRAD_HEIGHT : WINOGRAD_WIDTH));
        if (transformed && !can_transform(p, i))
            return false;
        state->axis[i] = plan_axis(p, i, transformed, plan->variant == WINOGRAD_PADDED);
        state->position_count *= state->axis[i].point_count;
        state->part_count *= state->axis[i].part_count;
        state->tile_count *= state->axis[i].tile_count;
    }
    state->depth = state->part_count * state->channel_count;
    state->depth_tap_fraction = estimate_depth_tap_fraction(plan, state);
    state->has_contiguous_parts =
        state->axis[2].part_count > 1 &&
        p->view[SLOT_A].axis[AXIS_W].stride * p->dilation[2] == state->channel_count;
    return plan->variant != WINOGRAD_PADDED || !state->axis[1].full_part_count ||
           !state->axis[2].full_part_count;
}

/* Reserves the guard's workspace, and adds the stage that fills it. */
static void add_norm_stage(struct plan *plan, struct winograd *state)
{
    const struct view *x = problem_get_x(&plan->problem), *y = problem_get_y(&plan->problem);
    int64_t pixel_count = view_count_elements(x) / x->axis[AXIS_C].size,
            mark_count = view_count_elements(y) / state->filter_count *
                         ceil_div(state->filter_count, PANEL_COLUMNS);
    state->row_mask_offset = plan_reserve_workspace(plan, mark_count);
    state->norms_offset = plan_reserve_workspace(plan, pixel_count * state->group_count *
                                                           (int64_t)sizeof(pixel_norms));
    double row_padding =
        (double)round_up(x->axis[AXIS_W].size, LANES) / (double)x->axis[AXIS_W].size;
    double work_ns = cpu_estimate_stream_ns((double)mark_count) +
                     (double)(pixel_count * state->group_count) * row_padding *
                         (NS_PER_MEASURED_PIXEL +
                          NS_PER_MEASURED_VECTOR * (double)ceil_div(state->channel_count, LANES));
    cpu_add_stage(plan, PHASE_RUN, winograd_measure_pixels,
                  cpu_count_tasks(plan->device, work_ns, INT64_MAX), work_ns);
}

/* Returns about what fraction of the outputs the guard rejects on ordinary data. */
static double estimate_rejected_fraction(const struct plan *plan, const struct winograd *state)
{
    const double min_channels = 8, min_terms = 100;
    return (double)state->channel_count < min_channels
               ? 1
               : fmin(pow(min_terms / (double)problem_get_reduction_size(&plan->problem), 3), 1);
}

static bool build(struct search *search, struct plan *plan)
{
    struct winograd *state = plan->state;
    if (!describe_convolution(plan))
        return false;
    choose_bundle_size(state);
    double work_ns = partition_work(plan, state);
    if (work_ns == 0)
        return false;

    add_norm_stage(plan, state);
    int64_t task_count = work_ns / (double)state->unit_count > 20000
                             ? state->unit_count
                             : cpu_count_tasks(plan->device, work_ns, state->unit_count);
    cpu_add_stage(plan, PHASE_RUN, winograd_multiply, task_count, work_ns);
    struct gemm_request request = gemm_make_request(plan, gemm_describe_convolution, AXIS_C);
    request.row_mask_offset = state->row_mask_offset + 1;
    if (!gemm_plan(search, plan, &request))
        return false;
    plan->cost_ns[PHASE_RUN] +=
        estimate_rejected_fraction(plan, state) * plan->fallback_ns / plan->device->worker_count;
    add_packing(plan, state);
    return true;
}

const struct solver ISA_NAME(solver_winograd) = {.name = "winograd",
                                                 .check_support = check_support,
                                                 .build = build,
                                                 .state_size = sizeof(struct winograd),
                                                 .variant_count = WINOGRAD_VARIANTS,
                                                 .uses_fast_algorithm = true};
