/* The `bias_gradient` solver: sums y over all axes but the channels. The work is split into
 * partitions that depend only on the problem. One stage accumulates each partition, a few vectors
 * wide, and a second one reduces the partitions. */
#include "engine/cpu/device.h"
#include "engine/cpu/simd/compensated_sum.h"
#include "engine/cpu/simd/load_store.h"

constexpr int STEP_VECTORS = 4;
constexpr int64_t STEP_ELEMENTS = (int64_t)STEP_VECTORS * LANES;
/* Accumulators stay in registers for one run of steps, and a partition adds up at most
 * MAX_PARTITION_RUNS runs. */
constexpr int STEPS_PER_RUN = 64;
constexpr int MAX_PARTITION_RUNS = 64;

/* A column is a set of channels that are accumulated together. In channels-last layout, a step
 * reads STEP_ELEMENTS channels of one pixel. Otherwise images are flat arrays with 1 or 4 channels
 * per pixel, and a step reads STEP_ELEMENTS consecutive elements. */
struct bias_gradient {
    bool is_flat;
    int64_t column_channels, column_count;
    int64_t image_count, image_elements, step_count, step; /* steps per image, and their stride */
    int64_t runs_per_image, partition_count;
};

KERNEL void add_run(vf *partial_sums, enum dtype dtype, const void *y, int64_t offset, int64_t step,
                    int64_t step_count, int64_t width)
{
    vf accumulators[STEP_VECTORS] = {};
    for (int64_t i = 0; i < step_count; i++, offset += step) {
        UNROLLED_FOR (int64_t v = 0; v < STEP_VECTORS; v++)
            if (v * LANES < width)
                accumulators[v] += lanes_load(dtype, y, offset + v * LANES, 1, width - v * LANES);
    }
    UNROLLED_FOR (int v = 0; v < STEP_VECTORS; v++)
        partial_sums[v] += accumulators[v];
}

static void add_steps(vf *partial_sums, enum dtype dtype, const void *y, int64_t offset,
                      int64_t step, int64_t step_count, int64_t width)
{
    if (dtype == DTYPE_F32 && width >= STEP_ELEMENTS)
        add_run(partial_sums, DTYPE_F32, y, offset, step, step_count, STEP_ELEMENTS);
    else
        add_run(partial_sums, dtype, y, offset, step, step_count, width);
}

static void accumulate_run(const struct bound_stage *stage, int64_t run, int64_t first_column,
                           int64_t end_column, vf *partial_sums)
{
    const struct bias_gradient *state = stage->plan->state;
    const struct view *y = &stage->plan->problem.view[SLOT_A];
    const int64_t first = run % state->runs_per_image * STEPS_PER_RUN;
    const int64_t end = min64(first + STEPS_PER_RUN, state->step_count);
    const int64_t tail_count =
        state->is_flat && end == state->step_count ? state->image_elements % STEP_ELEMENTS : 0;
    const int64_t full_step_count = end - first - (tail_count > 0);
    const int64_t start =
        run / state->runs_per_image * y->axis[AXIS_N].stride + first * state->step;
    for (int64_t column = first_column; column < end_column; column++) {
        const int64_t channel = column * state->column_channels;
        const int64_t offset = start + axis_get_offset(&y->axis[AXIS_C], channel);
        add_steps(partial_sums + column * STEP_VECTORS, y->dtype, stage->buffer[SLOT_A], offset,
                  state->step, full_step_count,
                  state->is_flat ? STEP_ELEMENTS : y->axis[AXIS_C].size - channel);
        if (tail_count)
            add_steps(partial_sums + column * STEP_VECTORS, y->dtype, stage->buffer[SLOT_A],
                      offset + full_step_count * state->step, 0, 1, tail_count);
    }
}

static void accumulate_partitions(const struct bound_stage *stage, int64_t task, void *)
{
    const struct bias_gradient *state = stage->plan->state;
    const int64_t unit_count = state->partition_count * state->column_count,
                  run_count = state->image_count * state->runs_per_image;
    const int64_t end = get_task_begin(task + 1, stage->task_count, unit_count);
    for (int64_t unit = get_task_begin(task, stage->task_count, unit_count); unit < end;) {
        const int64_t partition = unit / state->column_count, column = unit % state->column_count;
        const int64_t column_count = min64(state->column_count - column, end - unit);
        vf *partial_sums =
            (vf *)stage->buffer[BUFFER_WORKSPACE] + partition * state->column_count * STEP_VECTORS;
        memset(partial_sums + column * STEP_VECTORS, 0,
               (size_t)column_count * STEP_VECTORS * sizeof(vf));
        const int64_t end_run = get_task_begin(partition + 1, state->partition_count, run_count);
        for (int64_t run = get_task_begin(partition, state->partition_count, run_count);
             run < end_run; run++)
            accumulate_run(stage, run, column, column + column_count, partial_sums);
        unit += column_count;
    }
}

static void reduce_partitions(const struct bound_stage *stage, int64_t task, void *)
{
    const struct bias_gradient *state = stage->plan->state;
    const struct view *out = &stage->plan->problem.view[SLOT_OUT];
    const int64_t end = get_task_begin(task + 1, stage->task_count, state->column_count);
    for (int64_t column = get_task_begin(task, stage->task_count, state->column_count);
         column < end; column++) {
        const vf *partial_sums =
            (const vf *)stage->buffer[BUFFER_WORKSPACE] + column * STEP_VECTORS;
        float total[STEP_ELEMENTS];
        for (int64_t v = 0; v < STEP_VECTORS; v++)
            vf_store(total + v * LANES,
                     vf_sum_compensated(partial_sums + v, state->column_count * STEP_VECTORS,
                                        state->partition_count));
        for (int64_t half = STEP_ELEMENTS / 2; half >= state->column_channels; half /= 2)
            for (int64_t i = 0; i < half; i++)
                total[i] += total[i + half];
        const int64_t first = column * state->column_channels;
        for (int64_t i = 0; i < min64(state->column_channels, out->axis[0].size - first); i++)
            element_store_float(out->dtype, stage->buffer[SLOT_OUT],
                                axis_get_offset(&out->axis[0], first + i), total[i]);
    }
}

static bool find_columns(const struct view *y, struct bias_gradient *state)
{
    const struct axis *channels = &y->axis[AXIS_C];
    struct axis pixels;
    if (!view_merge_axes(y, AXIS_D, AXIS_W, &pixels))
        return false;
    const int64_t pixel_size = channels->blocked ? AXIS_BLOCK_SIZE : 1;
    state->image_count = y->axis[AXIS_N].size;
    state->is_flat = channels->size == 1 || !axis_has_stride(channels, 1);
    if (state->is_flat) {
        state->column_channels = pixel_size;
        state->image_elements = pixels.size * pixel_size;
        state->step = STEP_ELEMENTS;
        state->step_count = ceil_div(state->image_elements, STEP_ELEMENTS);
        return axis_has_stride(&pixels, pixel_size) &&
               (!channels->blocked || channels->inner_stride == 1);
    }
    if (pixels.size == 1) {
        pixels = y->axis[AXIS_N];
        state->image_count = 1;
    }
    state->column_channels = STEP_ELEMENTS;
    state->step = pixels.stride;
    state->step_count = pixels.size;
    return true;
}

static const char *check_support(const struct device *, const struct problem *p)
{
    if (p->op != OP_BIAS_BACKWARD)
        return "the operation is not a bias gradient";
    struct bias_gradient state;
    return find_columns(&p->view[SLOT_A], &state)
               ? nullptr
               : "y's spatial axes cannot be merged, or neither its channels nor its pixels "
                 "are contiguous";
}

static bool build(struct search *, struct plan *plan)
{
    const struct view *y = &plan->problem.view[SLOT_A];
    struct bias_gradient *state = plan->state;
    find_columns(y, state);
    state->column_count = ceil_div(y->axis[AXIS_C].size, state->column_channels);
    state->runs_per_image = ceil_div(state->step_count, STEPS_PER_RUN);
    const int64_t run_count = state->image_count * state->runs_per_image;
    state->partition_count =
        max64(ceil_div(run_count, MAX_PARTITION_RUNS),
              min64(run_count / 2, state->is_flat ? 64 / state->column_count : 32));
    plan_reserve_workspace(plan, state->partition_count * state->column_count * STEP_VECTORS *
                                     (int64_t)sizeof(vf));

    const double ns =
        cpu_estimate_stream_ns((double)view_count_bytes(y)) / 2 +
        (double)state->column_count *
            ((double)(state->image_count * state->step_count) + 5 * (double)run_count);
    cpu_add_stage(plan, PHASE_RUN, accumulate_partitions,
                  cpu_count_tasks(plan->device, ns, state->partition_count * state->column_count),
                  ns);
    const double reduction_ns =
        (double)state->column_count * (30 + 4 * (double)state->partition_count);
    cpu_add_stage(plan, PHASE_RUN, reduce_partitions,
                  cpu_count_tasks(plan->device, reduction_ns, state->column_count), reduction_ns);
    return true;
}

const struct solver ISA_NAME(solver_bias_gradient) = {.name = "bias_gradient",
                                                      .check_support = check_support,
                                                      .build = build,
                                                      .state_size = sizeof(struct bias_gradient)};
