/* The `plane_gradient` solver: backward filter for planar operands, vectorized along the pixels. dy
 * is read in place. For one chunk of pixels at a time, the inputs of each tap of each channel are
 * staged as one line, so that every result is a dot product. */
#include <math.h>

#include "engine/cpu/conv_tiling.h"
#include "engine/cpu/device.h"
#include "engine/cpu/gemm/dot_microkernel.h"
#include "engine/cpu/simd/compensated_sum.h"
#include "engine/cpu/simd/load_store.h"
#include "engine/cpu/work_partition.h"

/* The gradient of a pointwise filter is symmetric in x and dy, so a second variant swaps them, to
 * stage the smaller one. */
enum { VARIANT_STAGE_X, VARIANT_STAGE_DY, VARIANT_COUNT };

/* A chunk is small enough for a tile's lines of dy to stay in L1, and for its sums to stay
 * accurate. */
constexpr int CHUNK_PIXELS = LANES >= 8 ? 1024 : 512;
constexpr double MAX_UNIT_NS = 0.75 * PLAN_MAX_TASK_NS;
constexpr int MAX_CHUNK_REGIONS = 32;
constexpr int MAX_PARTITION_CHUNKS = 32;

struct plane_gradient {
    struct problem problem; /* swapped and flattened where possible */
    enum slot x, dy;
    struct tile_grid grid;
    struct axis lines; /* dw's input channel and tap axes, merged */
    int64_t regions_per_chunk, chunk_count, pitch;
    int64_t line_tile_count, filter_tile_count;
    int64_t partition_count, line_range_count, filter_range_count, unit_count;
};

/* Loads `count` elements that are `step` apart. */
KERNEL vf load_strided(enum dtype dtype, const void *x, int64_t offset, int64_t step, int64_t count)
{
    if (step != 2)
        return lanes_load(dtype, x, offset, step, count);
    const int64_t extent = 2 * min64(count, LANES) - 1;
    return vf_permute_two(lanes_load(dtype, x, offset, 1, extent),
                          extent > LANES ? lanes_load(dtype, x, offset + LANES, 1, extent - LANES)
                                         : (vf){0},
                          vi_lane_indices() * 2);
}

KERNEL void copy_rows(enum dtype dtype, const void *x, int64_t offset, int64_t row_step,
                      int64_t step, const struct tap_range *inside, int64_t width,
                      float *destination)
{
    const int64_t count = inside[2].count;
    for (int64_t row = 0; row < inside[1].count; row++, offset += row_step, destination += width)
        for (int64_t i = 0; i < count; i += LANES)
            vf_store_up_to(destination + i,
                           load_strided(dtype, x, offset + i * step, step, count - i), count - i);
}

/* Stages the inputs of `tap` for `region`, with zeros for the padding. Returns the end of the
 * staged data. */
static vf *stage_region(const struct problem *p, const void *x, int64_t offset, const int64_t *tap,
                        const struct region *region, vf *destination)
{
    const struct view *view = problem_get_x(p);
    const int64_t vectors = ceil_div(region->size[1] * region->size[2], LANES);
    struct tap_range inside[SPATIAL_RANK];
    offset += region->image * view->axis[AXIS_N].stride;
    for (int i = 0; i < SPATIAL_RANK; i++) {
        const struct axis *axis = &view->axis[AXIS_D + i];
        inside[i] = get_in_bounds_outputs(
            p, i, get_window_origin(p, i, region->first[i]) + tap[i] * p->dilation[i], axis->size,
            region->size[i]);
        offset += (inside[i].input_index + inside[i].first * p->stride[i]) * axis->stride;
    }
    if (inside[0].count * inside[1].count * inside[2].count < region->size[1] * region->size[2])
        memset(destination, 0, (size_t)vectors * sizeof(vf));
    destination[vectors - 1] = (vf){0};
    const int64_t row_step = view->axis[AXIS_H].stride * p->stride[1],
                  step = view->axis[AXIS_W].stride * p->stride[2];
    float *first = (float *)destination + inside[1].first * region->size[2] + inside[2].first;
    inside[1].count *= inside[0].count;
    if (view->dtype == DTYPE_F32 && step == 1)
        copy_rows(DTYPE_F32, x, offset, row_step, 1, inside, region->size[2], first);
    else if (view->dtype == DTYPE_F32 && step == 2)
        copy_rows(DTYPE_F32, x, offset, row_step, 2, inside, region->size[2], first);
    else
        copy_rows(view->dtype, x, offset, row_step, step, inside, region->size[2], first);
    return destination + vectors;
}

static void stage_lines(const struct bound_stage *stage, int64_t group, int64_t first, int64_t end,
                        const struct region *regions, int64_t count, vf *staged)
{
    const struct plane_gradient *state = stage->plan->state;
    const struct problem *p = &state->problem;
    for (int64_t line = first; line < end; line++, staged += state->pitch) {
        /* A partial tile repeats the last line. */
        int64_t tap[SPATIAL_RANK], channel = min64(line, state->lines.size - 1);
        for (int i = SPATIAL_RANK - 1; i >= 0; channel /= get_filter_size(p, i--))
            tap[i] = channel % get_filter_size(p, i);
        const int64_t offset =
            axis_get_offset(&problem_get_x(p)->axis[AXIS_C],
                            group * problem_get_w(p)->axis[FILTER_I].size + channel);
        vf *destination = staged;
        for (int64_t i = 0; i < count; i++)
            destination =
                stage_region(p, stage->buffer[state->x], offset, tap, &regions[i], destination);
    }
}

/* Returns one filter tile's partial sums, which are stored as
 * [partition][group][filter tile][line tile]. */
static vf *get_partial_sums(const struct bound_stage *stage, int64_t partition, int64_t group,
                            int64_t filter_tile)
{
    const struct plane_gradient *state = stage->plan->state;
    const int64_t group_count = problem_get_w(&state->problem)->axis[FILTER_G].size;
    return (vf *)stage->buffer[BUFFER_WORKSPACE] +
           ((partition * group_count + group) * state->filter_tile_count + filter_tile) *
               state->line_tile_count * DOT_VECTORS;
}

static void accumulate_unit(const struct bound_stage *stage, int64_t unit, vf *staged)
{
    const struct plane_gradient *state = stage->plan->state;
    const struct problem *p = &state->problem;
    const struct view *dy = problem_get_y(p);
    const struct axis *w = problem_get_w(p)->axis;
    const struct range lines = decode_next_range(&unit, state->line_range_count,
                                                 state->line_tile_count),
                       filters = decode_next_range(&unit, state->filter_range_count,
                                                   state->filter_tile_count);
    const int64_t group = unit % w[FILTER_G].size, partition = unit /= w[FILTER_G].size;
    const struct range chunks =
        decode_next_range(&unit, state->partition_count, state->chunk_count);
    const int64_t plane = dy->axis[AXIS_C].stride;
    const float *planes =
        (const float *)stage->buffer[state->dy] + group * w[FILTER_O].size * plane;

    for (int64_t chunk = chunks.begin; chunk < chunks.end; chunk++) {
        struct region regions[MAX_CHUNK_REGIONS];
        struct dot_segment segments[MAX_CHUNK_REGIONS];
        const int64_t count =
            min64(state->grid.count - chunk * state->regions_per_chunk, state->regions_per_chunk);
        for (int64_t i = 0; i < count; i++) {
            regions[i] = get_tile_region(p, &state->grid, chunk * state->regions_per_chunk + i);
            segments[i] = (struct dot_segment){get_region_offset(dy, &regions[i], 0),
                                               regions[i].size[1] * regions[i].size[2]};
        }
        stage_lines(stage, group, lines.begin * DOT_STAGED_LINES, lines.end * DOT_STAGED_LINES,
                    regions, count, staged);

        struct dot_tile dots = {
            .pitch = state->pitch, .segments = segments, .end = segments + count};
        for (int64_t tile = filters.begin; tile < filters.end; tile++) {
            for (int64_t i = 0; i < DOT_DIRECT_LINES; i++)
                dots.direct[i] =
                    planes + min64(tile * DOT_DIRECT_LINES + i, w[FILTER_O].size - 1) * plane;
            vf *partial_sums = get_partial_sums(stage, partition, group, tile);
            for (int64_t i = 0; i < lines.end - lines.begin; i++) {
                /* Each of the first DOT_DIRECT_LINES calls prefetches one line of the next tile. */
                dots.prefetch_offset = i < DOT_DIRECT_LINES ? (DOT_DIRECT_LINES + i) * plane : 0;
                dots.staged = staged + i * DOT_STAGED_LINES * state->pitch;
                compute_dot_products(&dots, partial_sums + (lines.begin + i) * DOT_VECTORS,
                                     chunk == chunks.begin);
            }
        }
    }
}

static void accumulate_units(const struct bound_stage *stage, int64_t task, void *scratch)
{
    const struct plane_gradient *state = stage->plan->state;
    for (int64_t unit = get_task_begin(task, stage->task_count, state->unit_count);
         unit < get_task_begin(task + 1, stage->task_count, state->unit_count); unit++)
        accumulate_unit(stage, unit, scratch);
}

static void write_tiles(const struct bound_stage *stage, int64_t group, int64_t filter_tile)
{
    const struct plane_gradient *state = stage->plan->state;
    const struct view *dw = problem_get_w(&state->problem);
    vf *partial_sums = get_partial_sums(stage, 0, group, filter_tile);
    const int64_t partition_step = get_partial_sums(stage, 1, group, filter_tile) - partial_sums,
                  first = filter_tile * DOT_DIRECT_LINES,
                  filters = min64(dw->axis[FILTER_O].size - first, DOT_DIRECT_LINES);
    for (int64_t v = 0; v < state->line_tile_count * DOT_VECTORS && state->partition_count > 1; v++)
        partial_sums[v] =
            vf_sum_compensated(partial_sums + v, partition_step, state->partition_count);
    const int64_t lines = state->lines.size, step = state->lines.stride;
    void *const out = stage->buffer[SLOT_OUT];
    for (int64_t i = 0; i < filters; i++) {
        const int64_t offset =
            group * dw->axis[FILTER_G].stride + (first + i) * dw->axis[FILTER_O].stride;
        const float *totals = (const float *)partial_sums + i * DOT_STAGED_LINES;
        const int64_t copied =
            dw->dtype == DTYPE_F32 && step == 1 ? lines - lines % DOT_STAGED_LINES : 0;
        for (int64_t line = 0; line < copied;
             line += DOT_STAGED_LINES, totals += (int64_t)DOT_VECTORS * LANES)
            memcpy((float *)out + offset + line, totals, DOT_STAGED_LINES * sizeof(float));
        for (int64_t line = copied; line < lines;
             line += DOT_STAGED_LINES, totals += (int64_t)DOT_VECTORS * LANES)
            for (int64_t j = 0; j < min64(lines - line, DOT_STAGED_LINES); j++)
                element_store_float(dw->dtype, out, offset + (line + j) * step, totals[j]);
    }
}

static void reduce_partitions(const struct bound_stage *stage, int64_t task, void *)
{
    const struct plane_gradient *state = stage->plan->state;
    const int64_t count =
        problem_get_w(&state->problem)->axis[FILTER_G].size * state->filter_tile_count;
    for (int64_t i = get_task_begin(task, stage->task_count, count);
         i < get_task_begin(task + 1, stage->task_count, count); i++)
        write_tiles(stage, i / state->filter_tile_count, i % state->filter_tile_count);
}

/* Merges the spatial axes into one row. Returns false, and leaves `p` unchanged, unless the filter
 * is pointwise and the strides allow it. */
static bool flatten(struct problem *p)
{
    struct axis x, dy;
    for (int i = 0; i < SPATIAL_RANK; i++)
        if (get_filter_size(p, i) > 1 || p->pad[i] || p->stride[i] > 1 ||
            problem_get_x(p)->axis[AXIS_D + i].size != problem_get_y(p)->axis[AXIS_D + i].size)
            return false;
    if (!view_merge_axes(problem_get_x(p), AXIS_D, AXIS_W, &x) ||
        !view_merge_axes(problem_get_y(p), AXIS_D, AXIS_W, &dy))
        return false;
    for (int slot = SLOT_A; slot <= SLOT_B; slot++) {
        struct axis *axis = p->view[slot].axis;
        axis[AXIS_D] = axis[AXIS_H] = make_axis(1, 0);
        axis[AXIS_W] = slot == SLOT_A ? x : dy;
    }
    return true;
}

static bool init_state(const struct problem *original, bool is_swapped,
                       struct plane_gradient *state)
{
    struct problem *p = &state->problem;
    *p = *original;
    if (!flatten(p) && is_swapped)
        return false;
    state->x = is_swapped ? SLOT_B : SLOT_A;
    state->dy = is_swapped ? SLOT_A : SLOT_B;
    const struct problem flat = *p;
    p->view[SLOT_A] = flat.view[state->x];
    p->view[SLOT_B] = flat.view[state->dy];
    p->view[SLOT_OUT].axis[FILTER_O] = flat.view[SLOT_OUT].axis[is_swapped ? FILTER_I : FILTER_O];
    p->view[SLOT_OUT].axis[FILTER_I] = flat.view[SLOT_OUT].axis[is_swapped ? FILTER_O : FILTER_I];

    const struct view *dy = problem_get_y(p), *dw = problem_get_w(p);
    const int64_t width = dy->axis[AXIS_W].size;
    if (dy->dtype != DTYPE_F32 || view_is_blocked(dy) || view_is_blocked(dw) ||
        !axis_has_stride(&dy->axis[AXIS_W], 1) ||
        !view_merge_axes(dw, FILTER_I, FILTER_W, &state->lines))
        return false;
    state->grid = make_tile_grid(
        p, axis_has_stride(&dy->axis[AXIS_H], width) ? max64(CHUNK_PIXELS / width, 1) : 1,
        round_up(ceil_div(width, ceil_div(width, CHUNK_PIXELS)), LANES));
    const int64_t region_vectors =
                      ceil_div(state->grid.tile_height * state->grid.tile_width, LANES),
                  max_region_count =
                      min64(CHUNK_PIXELS / LANES / region_vectors, MAX_CHUNK_REGIONS);
    state->chunk_count = ceil_div(state->grid.count, max_region_count);
    state->regions_per_chunk = ceil_div(state->grid.count, state->chunk_count);
    state->pitch = state->regions_per_chunk * region_vectors | 1;
    state->line_tile_count = ceil_div(state->lines.size, DOT_STAGED_LINES);
    state->filter_tile_count = ceil_div(dw->axis[FILTER_O].size, DOT_DIRECT_LINES);
    return true;
}

/* Returns the single-core time for all units, in nanoseconds. */
static double estimate_work_ns(const struct device *device, const struct plane_gradient *state)
{
    const struct problem *p = &state->problem;
    const struct view *x = problem_get_x(p), *dy = problem_get_y(p);
    const double region_count = (double)state->grid.count,
                 group_count = (double)problem_get_w(p)->axis[FILTER_G].size,
                 vectors =
                     region_count *
                     (double)ceil_div(state->grid.tile_height * state->grid.tile_width, LANES);
    const double multiply_add_count =
        DOT_DIRECT_LINES * DOT_STAGED_LINES *
        (1.05 * vectors + 0.3 * region_count + 4 * (double)state->chunk_count);
    const int64_t step = x->axis[AXIS_W].stride * p->stride[2];
    const double vector_ns = step == 1   ? 0.6
                             : step == 2 ? 1
                                         : 0.6 * LANES,
                 line_ns =
                     region_count *
                     (15 + (double)state->grid.tile_height *
                               (1 + (double)ceil_div(state->grid.tile_width, LANES) * vector_ns));
    return group_count * (double)state->line_tile_count *
               ((double)state->filter_tile_count * multiply_add_count * LANES /
                    cpu_get_properties(device)->multiply_adds_per_ns +
                (double)(DOT_STAGED_LINES * state->filter_range_count) * line_ns) +
           0.3 * cpu_estimate_stream_ns((double)view_count_bytes(x) +
                                        0.3 * (double)view_count_bytes(dy) *
                                            (double)state->line_range_count);
}

static bool build(struct search *, struct plan *plan)
{
    struct plane_gradient *state = plan->state;
    if (!init_state(&plan->problem, plan->variant == VARIANT_STAGE_DY, state))
        return false;
    const struct view *dw = problem_get_w(&state->problem);
    const int64_t group_count = dw->axis[FILTER_G].size, thread_count = plan->device->worker_count,
                  capacity =
                      min64(cpu_get_properties(plan->device)->l2_bytes / 2, CPU_SCRATCH_BYTES);
    state->line_range_count =
        ceil_div(state->line_tile_count,
                 max64(capacity / (DOT_STAGED_LINES * state->pitch * (int64_t)sizeof(vf)), 1));
    state->filter_range_count = 1;

    /* Partitions read no operand twice, but each has its own copy of the result. */
    const int64_t task_count = cpu_count_tasks(plan->device, estimate_work_ns(plan->device, state),
                                               INT64_MAX),
                  max_partition_count = max64(view_count_elements(problem_get_y(&state->problem)) /
                                                  (32 * view_count_elements(dw)),
                                              1);
    state->partition_count =
        min64(ceil_div(task_count, group_count * state->line_range_count), max_partition_count);
    state->partition_count =
        min64(max64(state->partition_count, ceil_div(state->chunk_count, MAX_PARTITION_CHUNKS)),
              state->chunk_count);
    if (state->partition_count > thread_count &&
        state->chunk_count <= thread_count * MAX_PARTITION_CHUNKS)
        state->partition_count -= state->partition_count % thread_count;
    const int64_t independent_count = group_count * state->partition_count;
    if (task_count > 1 && independent_count * state->line_range_count < 4 * thread_count)
        state->line_range_count =
            min64(round_up(state->line_range_count,
                           thread_count / gcd64(thread_count, independent_count)),
                  state->line_tile_count);
    const int64_t min_unit_count = cpu_count_target_tasks(estimate_work_ns(plan->device, state) *
                                                          CPU_TARGET_TASK_NS / MAX_UNIT_NS);
    state->line_range_count =
        min64(max64(state->line_range_count, ceil_div(min_unit_count, independent_count)),
              state->line_tile_count);
    state->filter_range_count =
        min64(ceil_div(max64(min64(task_count, thread_count), min_unit_count),
                       independent_count * state->line_range_count),
              state->filter_tile_count);
    state->unit_count = independent_count * state->line_range_count * state->filter_range_count;

    const double vectors = (double)independent_count * (double)state->filter_tile_count *
                           (double)state->line_tile_count * DOT_VECTORS;
    if (vectors > (double)MAX_ELEMENTS)
        return false;
    plan_reserve_workspace(plan, (int64_t)vectors * (int64_t)sizeof(vf));
    const double work = estimate_work_ns(plan->device, state),
                 reduction_ns = 1.5 * vectors + 0.5 * (double)view_count_elements(dw);
    cpu_add_stage(plan, PHASE_RUN, accumulate_units,
                  cpu_count_tasks(plan->device, work, state->unit_count), work);
    cpu_add_stage(
        plan, PHASE_RUN, reduce_partitions,
        cpu_count_tasks(plan->device, reduction_ns, group_count * state->filter_tile_count),
        reduction_ns);
    return true;
}

static const char *check_support(const struct device *, const struct problem *p)
{
    if (p->op != OP_BACKWARD_FILTER)
        return "the operation is not a backward-filter convolution";
    return axis_has_stride(&problem_get_y(p)->axis[AXIS_W], 1)
               ? nullptr
               : "the width axis of dy is not contiguous";
}

const struct solver ISA_NAME(solver_plane_gradient) = {.name = "plane_gradient",
                                                       .check_support = check_support,
                                                       .build = build,
                                                       .state_size = sizeof(struct plane_gradient),
                                                       .variant_count = VARIANT_COUNT};
