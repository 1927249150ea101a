/* Pooling and resampling of channels-last tensors. Both compute one block, a few vectors of one
 * output pixel's channels, at a time. */
#include <math.h>

#include "engine/cpu/conv_tiling.h"
#include "engine/cpu/ops/aux_ops.h"

constexpr int BLOCK_VECTORS = 4;
constexpr int BLOCK_CHANNELS = BLOCK_VECTORS * LANES;
/* A larger window is split into parts. One stage pools each into the workspace, which is indexed by
 * [output pixel][part][channel], and the next pools the parts. */
constexpr int MAX_PART_TAPS = 1 << 15;

/* An output block. Blocks are ordered as [image][pixel][channel block]. */
struct cursor {
    int64_t image, position[SPATIAL_RANK], channel;
};

static int64_t count_blocks(const struct view *out)
{
    int64_t channels = out->axis[AXIS_C].size;
    return view_count_elements(out) / channels * ceil_div(channels, BLOCK_CHANNELS);
}

static struct cursor get_cursor(const struct view *out, int64_t index)
{
    int64_t blocks = ceil_div(out->axis[AXIS_C].size, BLOCK_CHANNELS);
    struct cursor cursor = {.channel = index % blocks * BLOCK_CHANNELS};
    index /= blocks;
    for (int i = SPATIAL_RANK - 1; i >= 0; index /= out->axis[AXIS_D + i--].size)
        cursor.position[i] = index % out->axis[AXIS_D + i].size;
    cursor.image = index;
    return cursor;
}

KERNEL void advance_cursor(const struct view *out, struct cursor *cursor)
{
    if ((cursor->channel += BLOCK_CHANNELS) < out->axis[AXIS_C].size)
        return;
    cursor->channel = 0;
    UNROLLED_FOR (int i = SPATIAL_RANK - 1; i >= 0; i--) {
        if (++cursor->position[i] < out->axis[AXIS_D + i].size)
            return;
        cursor->position[i] = 0;
    }
    cursor->image++;
}

/* Loads vector `index` at `data`, from which `remaining` channels exist. Other lanes are zero. */
KERNEL vf load_vector(const float *data, int index, int64_t remaining)
{
    int64_t first = (int64_t)index * LANES;
    return first < remaining ? vf_load_up_to(data + first, remaining - first) : vf_splat(0);
}

struct window {
    int64_t count[SPATIAL_RANK], step[SPATIAL_RANK];
    float divisor;
};

/* Returns the taps of the cursor's window that are inside x, and advances `*x` to the first. */
KERNEL struct window find_window(const struct problem *p, const struct aux_op *aux_op,
                                 const struct cursor *cursor, const float **x)
{
    struct window window = {.divisor = 1};
    UNROLLED_FOR (int i = 0; i < SPATIAL_RANK; i++) {
        const struct axis *axis = &p->view[SLOT_A].axis[AXIS_D + i];
        int64_t origin = get_window_origin(p, i, cursor->position[i]), dilation = p->dilation[i];
        int64_t first = ceil_div_nonnegative(-origin, dilation);
        int64_t divisor_taps = window.count[i] = max64(
            min64(ceil_div_nonnegative(axis->size - origin, dilation), aux_op->window[i]) - first,
            0);
        window.step[i] = axis->stride * dilation;
        *x += window.count[i] ? (origin + first * dilation) * axis->stride : 0;
        if (aux_op->function == AUX_OP_MEAN_WITH_PADDING)
            divisor_taps =
                min64(ceil_div_nonnegative(axis->size + aux_op->pad_after[i] - origin, dilation),
                      aux_op->window[i]);
        window.divisor *= (float)divisor_taps;
    }
    return window;
}

/* Sets `result` to the maximum of the window at `x`, or to its sum divided by `window.divisor`. */
KERNEL void pool_window(struct window window, const float *x, int64_t remaining, bool is_maximum,
                        vf *result)
{
    vf total[BLOCK_VECTORS];
    UNROLLED_FOR (int v = 0; v < BLOCK_VECTORS; v++)
        total[v] = result[v] = vf_splat(is_maximum ? -INFINITY : 0);
    unsigned tap_count = 0;
    for (int64_t d = 0; d < window.count[0]; d++) {
        for (int64_t h = 0; h < window.count[1]; h++) {
            for (int64_t w = 0; w < window.count[2]; w++) {
                const float *data =
                    x + d * window.step[0] + h * window.step[1] + w * window.step[2];
                bool folds = !is_maximum && ++tap_count % AUX_OP_MAX_PARTIAL_SUM_LENGTH == 0;
                UNROLLED_FOR (int v = 0; v < BLOCK_VECTORS; v++) {
                    vf value = load_vector(data, v, remaining);
                    result[v] =
                        is_maximum ? vf_max_propagate_nan(result[v], value) : result[v] + value;
                    if (folds)
                        vf_add_compensated(&total[v], &result[v]);
                }
            }
        }
    }
    UNROLLED_FOR (int v = 0; v < BLOCK_VECTORS; v++)
        result[v] = is_maximum ? result[v] : (total[v] + result[v]) / window.divisor;
}

/* Returns the maximum number of a window's taps that are inside x on spatial axis `i`. */
static int64_t count_taps(const struct plan *plan, int i)
{
    const struct problem *p = &plan->problem;
    return min64(((const struct aux_op *)plan->state)->window[i],
                 ceil_div_nonnegative(p->view[SLOT_A].axis[AXIS_D + i].size, p->dilation[i]));
}

/* How a window is split into rectangular parts. */
struct window_parts {
    int64_t size[SPATIAL_RANK], count[SPATIAL_RANK], total_count;
};

static struct window_parts split_window(const struct plan *plan)
{
    struct window_parts parts = {.total_count = 1};
    int64_t capacity = MAX_PART_TAPS;
    for (int i = SPATIAL_RANK - 1; i >= 0; capacity /= parts.size[i--]) {
        parts.size[i] = min64(count_taps(plan, i), capacity);
        parts.count[i] = ceil_div(count_taps(plan, i), parts.size[i]);
        parts.total_count *= parts.count[i];
    }
    return parts;
}

static float *get_part_results(const struct bound_stage *stage, const struct cursor *cursor,
                               int64_t part_count)
{
    const struct axis *out = stage->plan->problem.view[SLOT_OUT].axis;
    int64_t pixel = cursor->image;
    for (int i = 0; i < SPATIAL_RANK; i++)
        pixel = pixel * out[AXIS_D + i].size + cursor->position[i];
    return (float *)stage->buffer[BUFFER_WORKSPACE] + pixel * part_count * out[AXIS_C].size +
           cursor->channel;
}

KERNEL void store_block(float *destination, const vf *result, int64_t remaining)
{
    UNROLLED_FOR (int64_t v = 0; v < BLOCK_VECTORS; v++)
        if (v * LANES < remaining)
            vf_store_up_to(destination + v * LANES, result[v], remaining - v * LANES);
}

static void pool_parts(const struct bound_stage *stage, int64_t task, void *)
{
    const struct problem *p = &stage->plan->problem;
    const struct aux_op *aux_op = stage->plan->state;
    const struct window_parts parts = split_window(stage->plan);
    const int64_t channel_count = p->view[SLOT_OUT].axis[AXIS_C].size,
                  count = count_blocks(&p->view[SLOT_OUT]) * parts.total_count;
    for (int64_t index = get_task_begin(task, stage->task_count, count);
         index < get_task_begin(task + 1, stage->task_count, count); index++) {
        const struct cursor cursor = get_cursor(&p->view[SLOT_OUT], index / parts.total_count);
        const float *x = (const float *)stage->buffer[SLOT_A] +
                         cursor.image * p->view[SLOT_A].axis[AXIS_N].stride + cursor.channel;
        struct window window = find_window(p, aux_op, &cursor, &x);
        for (int64_t i = 0, part_index = index; i < SPATIAL_RANK; part_index /= parts.count[i++]) {
            const int64_t first = part_index % parts.count[i] * parts.size[i];
            window.count[i] = max64(min64(window.count[i] - first, parts.size[i]), 0);
            x += window.count[i] ? first * window.step[i] : 0;
        }
        vf result[BLOCK_VECTORS];
        pool_window(window, x, channel_count - cursor.channel, aux_op->function == AUX_OP_MAXIMUM,
                    result);
        store_block(get_part_results(stage, &cursor, parts.total_count) +
                        index % parts.total_count * channel_count,
                    result, channel_count - cursor.channel);
    }
}

/* `part_count` is 1 unless pool_parts has run. */
KERNEL void pool_block(const struct bound_stage *stage, const struct cursor *cursor, const float *x,
                       int64_t remaining, bool is_maximum, int64_t part_count, vf *result)
{
    struct window window = find_window(&stage->plan->problem, stage->plan->state, cursor, &x);
    if (part_count > 1) {
        window = (struct window){
            {1, 1, part_count}, {0, 0, stage->plan->problem.view[SLOT_OUT].axis[AXIS_C].size}, 1};
        x = get_part_results(stage, cursor, part_count);
    }
    pool_window(window, x, remaining, is_maximum, result);
}

KERNEL void resample_block(const struct bound_stage *stage, const struct cursor *cursor,
                           const float *x, int64_t remaining, vf *result)
{
    const struct view *views = stage->plan->problem.view;
    const struct resample_entry *table = stage->buffer[SLOT_B];
    float weights[1 << SPATIAL_RANK];
    int64_t offsets[1 << SPATIAL_RANK];
    int corner_count = 1;
    weights[0] = 1;
    offsets[0] = 0;
    UNROLLED_FOR (int i = 0; i < SPATIAL_RANK; i++) {
        struct resample_entry sample = table[cursor->position[i]];
        int64_t stride = views[SLOT_A].axis[AXIS_D + i].stride;
        table += views[SLOT_OUT].axis[AXIS_D + i].size;
        x += sample.low * stride;
        if (sample.weight == 0)
            continue;
        for (int k = 0; k < corner_count; k++) {
            offsets[corner_count + k] = offsets[k] + stride;
            weights[corner_count + k] = weights[k] * sample.weight;
            weights[k] *= 1 - sample.weight;
        }
        corner_count *= 2;
    }
    UNROLLED_FOR (int v = 0; v < BLOCK_VECTORS; v++)
        result[v] = load_vector(x, v, remaining) * weights[0];
    for (int k = 1; k < corner_count; k++) {
        UNROLLED_FOR (int v = 0; v < BLOCK_VECTORS; v++)
            result[v] =
                vf_fma(load_vector(x + offsets[k], v, remaining), vf_splat(weights[k]), result[v]);
    }
}

KERNEL void compute_block(const struct bound_stage *stage, const struct cursor *cursor,
                          int64_t remaining, enum aux_op_function function, int64_t part_count)
{
    const struct view *views = stage->plan->problem.view;
    const float *x = (const float *)stage->buffer[SLOT_A] +
                     cursor->image * views[SLOT_A].axis[AXIS_N].stride + cursor->channel;
    float *y = (float *)stage->buffer[SLOT_OUT] +
               cursor->image * views[SLOT_OUT].axis[AXIS_N].stride + cursor->channel;
    UNROLLED_FOR (int i = 0; i < SPATIAL_RANK; i++)
        y += cursor->position[i] * views[SLOT_OUT].axis[AXIS_D + i].stride;
    vf result[BLOCK_VECTORS];
    if (function == AUX_OP_IDENTITY)
        resample_block(stage, cursor, x, remaining, result);
    else
        pool_block(stage, cursor, x, remaining, function == AUX_OP_MAXIMUM, part_count, result);
    store_block(y, result, remaining);
}

KERNEL void compute_blocks(const struct bound_stage *stage, int64_t task,
                           enum aux_op_function function, int64_t part_count)
{
    const struct view *out = &stage->plan->problem.view[SLOT_OUT];
    int64_t index = get_task_begin(task, stage->task_count, count_blocks(out));
    int64_t end = get_task_begin(task + 1, stage->task_count, count_blocks(out));
    for (struct cursor cursor = get_cursor(out, index); index < end; index++) {
        int64_t remaining = out->axis[AXIS_C].size - cursor.channel;
        if (remaining >= BLOCK_CHANNELS)
            compute_block(stage, &cursor, BLOCK_CHANNELS, function, part_count);
        else
            compute_block(stage, &cursor, remaining, function, part_count);
        advance_cursor(out, &cursor);
    }
}

static void run_maximum(const struct bound_stage *stage, int64_t task, void *)
{
    compute_blocks(stage, task, AUX_OP_MAXIMUM, 1);
}

static void run_mean(const struct bound_stage *stage, int64_t task, void *)
{
    compute_blocks(stage, task, AUX_OP_MEAN, 1);
}

static void run_resample(const struct bound_stage *stage, int64_t task, void *)
{
    compute_blocks(stage, task, AUX_OP_IDENTITY, 1);
}

static void combine_parts(const struct bound_stage *stage, int64_t task, void *)
{
    const bool is_maximum = ((const struct aux_op *)stage->plan->state)->function == AUX_OP_MAXIMUM;
    compute_blocks(stage, task, is_maximum ? AUX_OP_MAXIMUM : AUX_OP_MEAN,
                   split_window(stage->plan).total_count);
}

/* Adds a stage that reads `tap_count` taps for each of `part_count` parts of each block. */
static void add_stage(struct plan *plan, task_function *function, int64_t part_count,
                      int64_t tap_count)
{
    int64_t count = count_blocks(&plan->problem.view[SLOT_OUT]) * part_count;
    double work =
        (double)count *
        (8 + (double)tap_count * cpu_estimate_stream_ns(BLOCK_CHANNELS * sizeof(float)) / 3);
    double max_work = (double)count * (double)(tap_count + 1) *
                      cpu_estimate_cold_stream_ns(BLOCK_CHANNELS * sizeof(float)) / 3;
    cpu_add_stage(plan, PHASE_RUN, function,
                  cpu_count_tasks_for_worst_case(plan->device, work, max_work, count), work);
}

void aux_op_add_pool(struct plan *plan)
{
    const struct window_parts parts = split_window(plan);
    const int64_t tap_count = parts.size[0] * parts.size[1] * parts.size[2];
    if (parts.total_count == 1) {
        add_stage(plan,
                  ((const struct aux_op *)plan->state)->function == AUX_OP_MAXIMUM ? run_maximum
                                                                                   : run_mean,
                  1, tap_count);
        return;
    }
    plan_reserve_workspace(plan,
                           view_count_bytes(&plan->problem.view[SLOT_OUT]) * parts.total_count);
    add_stage(plan, pool_parts, parts.total_count, tap_count);
    add_stage(plan, combine_parts, 1, parts.total_count);
}

void aux_op_add_resample(struct plan *plan)
{
    add_stage(plan, run_resample, 1, 4);
}
