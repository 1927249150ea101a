/* The task functions and the microkernel of a sparse convolution. */
#include <math.h>

#include "engine/cpu/sparse/solver.h"

/* A pixel's indices on the batch axis and the spatial axes. */
struct position {
    int64_t index[1 + SPATIAL_RANK];
};

static const int position_axes[1 + SPATIAL_RANK] = {AXIS_N, AXIS_D, AXIS_H, AXIS_W};

static struct position unravel_pixel(const struct view *view, int64_t pixel)
{
    struct position position;
    for (int i = SPATIAL_RANK; i >= 0; pixel /= view->axis[position_axes[i--]].size)
        position.index[i] = pixel % view->axis[position_axes[i]].size;
    return position;
}

KERNEL void increment_position(const struct view *view, struct position *position)
{
    for (int i = SPATIAL_RANK; i >= 0 && ++position->index[i] == view->axis[position_axes[i]].size;
         i--)
        position->index[i] = 0;
}

KERNEL float *get_pixel_address(const struct bound_stage *stage, enum slot slot,
                                const struct position *position)
{
    float *address = stage->buffer[slot];
    UNROLLED_FOR (int i = 0; i <= SPATIAL_RANK; i++)
        address +=
            position->index[i] * stage->plan->problem.view[slot].axis[position_axes[i]].stride;
    return address;
}

static void *get_buffer_address(const struct bound_stage *stage, int buffer, int64_t offset)
{
    return (char *)stage->buffer[buffer] + offset;
}

void sparse_pack_filter(const struct bound_stage *stage, int64_t task, void *)
{
    const struct sparse *state = stage->plan->state;
    const struct axis *w = problem_get_w(&stage->plan->problem)->axis;
    int64_t width = state->vector_count * LANES, depth = state->block_count * SPARSE_DEPTH;
    int64_t column_count = min64(w[FILTER_O].size - task * width, width);
    float *panel = (float *)get_buffer_address(stage, BUFFER_PACKED, state->filter_offset) +
                   task * state->tap_count * depth * width;
    memset(panel, 0, (size_t)(state->tap_count * depth * width) * sizeof *panel);
    bool is_finite = true;
    for (int64_t k = 0; k < w[FILTER_I].size; k++) {
        for (int64_t tap = 0; tap < state->tap_count; tap++) {
            const float *weights =
                (const float *)stage->buffer[SLOT_B] + axis_get_offset(&w[FILTER_I], k);
            for (int64_t i = FILTER_W, quotient = tap; i >= FILTER_D; quotient /= w[i--].size)
                weights += quotient % w[i].size * w[i].stride;
            float *packed_row = panel + (tap * depth + k) * width;
            for (int64_t column = 0; column < column_count; column++) {
                packed_row[column] = weights[axis_get_offset(&w[FILTER_O], task * width + column)];
                is_finite &= isfinite(packed_row[column]) != 0;
            }
        }
    }
    ((char *)get_buffer_address(stage, BUFFER_PACKED, state->nonfinite_flags_offset))[task] =
        !is_finite;
}

/* Returns a bit for each of the block's values that does not equal zero, which includes NaN. */
KERNEL uint64_t compute_block_mask(const float *x, int64_t channel_count)
{
    uint64_t mask = 0;
    UNROLLED_FOR (int first = 0; first < SPARSE_DEPTH; first += LANES)
        if (first < channel_count)
            mask |= (uint64_t)vf_nonzero_bits(vf_load_up_to(x + first, channel_count - first))
                    << first;
    return mask;
}

static void compute_part_masks(const struct bound_stage *stage, int64_t part)
{
    const struct sparse *state = stage->plan->state;
    const struct view *x = problem_get_x(&stage->plan->problem);
    int64_t first = part / state->image_parts * state->pixel_count, total = 0,
            channel_count = x->axis[AXIS_C].size;
    int64_t pixel = first + get_task_begin(part % state->image_parts, state->image_parts,
                                           state->pixel_count),
            end = first + get_task_begin(part % state->image_parts + 1, state->image_parts,
                                         state->pixel_count);
    uint64_t *mask = (uint64_t *)get_buffer_address(stage, BUFFER_WORKSPACE, state->masks_offset) +
                     pixel * state->block_count;
    for (struct position position = unravel_pixel(x, pixel); pixel < end;
         pixel++, increment_position(x, &position)) {
        const float *address = get_pixel_address(stage, SLOT_A, &position);
        for (int64_t remaining_count = channel_count; remaining_count > 0;
             remaining_count -= SPARSE_DEPTH, address += SPARSE_DEPTH) {
            *mask = remaining_count >= SPARSE_DEPTH ? compute_block_mask(address, SPARSE_DEPTH)
                                                    : compute_block_mask(address, remaining_count);
            total += __builtin_popcountll(*mask++);
        }
    }
    ((int64_t *)get_buffer_address(stage, BUFFER_WORKSPACE, state->totals_offset))[part] = total;
}

void sparse_compute_masks(const struct bound_stage *stage, int64_t task, void *)
{
    const struct sparse *state = stage->plan->state;
    int64_t count = state->image_count * state->image_parts,
            end = get_task_begin(task + 1, stage->task_count, count);
    for (int64_t part = get_task_begin(task, stage->task_count, count); part < end; part++)
        compute_part_masks(stage, part);
}

void sparse_select_images(const struct bound_stage *stage, int64_t task, void *)
{
    const struct sparse *state = stage->plan->state;
    const int64_t *totals = get_buffer_address(stage, BUFFER_WORKSPACE, state->totals_offset);
    char *dense_images = get_buffer_address(stage, BUFFER_WORKSPACE, state->dense_images_offset);
    /* A zero times a weight that is not finite has to give NaN. */
    bool is_finite =
        !memchr(get_buffer_address(stage, BUFFER_PACKED, state->nonfinite_flags_offset), 1,
                (size_t)state->panel_count);
    int64_t first = get_task_begin(task, stage->task_count, state->image_count),
            end = get_task_begin(task + 1, stage->task_count, state->image_count);
    for (int64_t image = first; image < end; image++) {
        int64_t total = 0;
        for (int64_t part = 0; part < state->image_parts; part++)
            total += totals[image * state->image_parts + part];
        dense_images[image] = (char)(!is_finite || (double)total > state->max_nonzero_count);
    }
    ((char *)get_buffer_address(stage, BUFFER_WORKSPACE, state->dense_tasks_offset))[task] =
        memchr(dense_images + first, 1, (size_t)(end - first)) != nullptr;
}

bool sparse_needs_child(const struct bound_stage *stage)
{
    const struct sparse *state = stage->plan->state;
    return memchr(get_buffer_address(stage, BUFFER_WORKSPACE, state->dense_tasks_offset), 1,
                  (size_t)state->selection_task_count) != nullptr;
}

enum { PREFETCH_DISTANCE_ROWS = 3, LINE_BYTES = 64 };

/* The state of a task: a range of y's pixels and one panel of the filter. */
struct work_unit {
    int64_t row_count, column_count;
    const float *filter;
    uint64_t next_block_mask; /* the channels of the next block that will be read */
    const float *bias;
    float low, high;
    struct position position[SPARSE_MAX_ROWS];
    /* For each row, the pixel of x that the current tap reads. */
    struct input_pixel {
        const float *values;
        const uint64_t *masks;
    } source[SPARSE_MAX_ROWS + PREFETCH_DISTANCE_ROWS];
    const float *residual[SPARSE_MAX_ROWS];
    float *out[SPARSE_MAX_ROWS];
    vf accumulators[SPARSE_MAX_ROWS * SPARSE_MAX_VECTORS];
};

KERNEL void write_row(const struct work_unit *unit, int64_t row, vf *accumulators,
                      int64_t column_count, int vector_count)
{
    const float *residual = unit->residual[row], *bias = unit->bias;
    float *out = unit->out[row], low = unit->low, high = unit->high;
    UNROLLED_FOR (int v = 0; v < vector_count; v++) {
        int64_t first = (int64_t)v * LANES, remaining_count = column_count - first;
        if (remaining_count <= 0)
            break;
        if (bias)
            accumulators[v] += vf_load_up_to(bias + first, remaining_count);
        if (residual)
            accumulators[v] += vf_load_up_to(residual + first, remaining_count);
        vf_store_up_to(out + first, vf_clamp(accumulators[v], low, high), remaining_count);
    }
}

KERNEL void prefetch_lines(uintptr_t address, int64_t line_count, bool into_l1)
{
    UNROLLED_FOR (int64_t i = 0; i < line_count; i++) {
        const void *line = (const void *)(address + (uintptr_t)i * LINE_BYTES);
        if (into_l1)
            __builtin_prefetch(line);
        else
            __builtin_prefetch(line, 0, 2);
    }
}

KERNEL void multiply_block(struct work_unit *unit, int64_t block, bool first, bool last,
                           int vector_count)
{
    const int64_t row_count = unit->row_count, channel = block * SPARSE_DEPTH;
    const vf *filter = (const vf *)unit->filter;
    uint64_t prefetch_mask = unit->next_block_mask;
    const int64_t prefetches_per_row = ceil_div(__builtin_popcountll(prefetch_mask), row_count);
    for (int64_t row = 0; row < row_count; row++) {
        for (int64_t i = 0; prefetch_mask && i < prefetches_per_row;
             i++, prefetch_mask &= prefetch_mask - 1)
            prefetch_lines((uintptr_t)filter + (SPARSE_DEPTH + __builtin_ctzll(prefetch_mask)) *
                                                   sizeof(vf) * vector_count,
                           ceil_div(vector_count * (int64_t)sizeof(vf), LINE_BYTES), false);
        prefetch_lines((uintptr_t)unit->source[row + PREFETCH_DISTANCE_ROWS].values +
                           (uintptr_t)channel * sizeof(float),
                       SPARSE_DEPTH * sizeof(float) / LINE_BYTES, true);
        uint64_t mask = unit->source[row].masks[block];
        if (!mask && !first && !last)
            continue;
        vf accumulators[SPARSE_MAX_VECTORS], *totals = unit->accumulators + row * vector_count;
        UNROLLED_FOR (int v = 0; v < vector_count; v++)
            accumulators[v] = vf_splat(0);
        const float *values = unit->source[row].values + channel;
        OPAQUE(values);
        for (; mask; mask &= mask - 1) {
            int64_t k = (unsigned)__builtin_ctzll(mask);
            const vf *weights = filter + k * vector_count;
            OPAQUE(weights);
            vf value = vf_splat(values[k]);
            UNROLLED_FOR (int v = 0; v < vector_count; v++)
                accumulators[v] = vf_fma(value, weights[v], accumulators[v]);
        }
        if (!first) {
            UNROLLED_FOR (int v = 0; v < vector_count; v++)
                accumulators[v] += totals[v];
        }
        if (!last) {
            UNROLLED_FOR (int v = 0; v < vector_count; v++)
                totals[v] = accumulators[v];
        } else if (unit->column_count == (int64_t)vector_count * LANES) {
            write_row(unit, row, accumulators, (int64_t)vector_count * LANES, vector_count);
        } else {
            write_row(unit, row, accumulators, unit->column_count, vector_count);
        }
    }
}

static void multiply_any_block(struct work_unit *unit, int64_t block, bool first, bool last,
                               int64_t vector_count)
{
    UNROLLED_FOR (int constant_count = SPARSE_MIN_VECTORS; constant_count <= SPARSE_MAX_VECTORS;
                  constant_count++)
        if (vector_count == constant_count)
            multiply_block(unit, block, first, last, constant_count);
}

static void find_sources(const struct bound_stage *stage, struct work_unit *unit, int64_t tap)
{
    static const uint64_t padding[SPARSE_MAX_BLOCKS];
    const struct problem *p = &stage->plan->problem;
    const struct sparse *state = stage->plan->state;
    const struct axis *x = &problem_get_x(p)->axis[AXIS_D], *w = &problem_get_w(p)->axis[FILTER_D];
    const uint64_t *masks = get_buffer_address(stage, BUFFER_WORKSPACE, state->masks_offset);
    int64_t shift[SPATIAL_RANK];
    for (int i = SPATIAL_RANK - 1; i >= 0; tap /= w[i--].size)
        shift[i] = tap % w[i].size * p->dilation[i] - p->pad[i];
    for (int64_t row = 0; row < unit->row_count; row++) {
        struct position position = unit->position[row];
        int64_t pixel = position.index[0];
        bool is_in_bounds = true;
        UNROLLED_FOR (int i = 0; i < SPATIAL_RANK; i++) {
            int64_t index = position.index[i + 1] = position.index[i + 1] * p->stride[i] + shift[i];
            is_in_bounds &= (uint64_t)index < (uint64_t)x[i].size;
            pixel = is_in_bounds ? pixel * x[i].size + index : 0;
        }
        unit->source[row] = is_in_bounds
                                ? (struct input_pixel){get_pixel_address(stage, SLOT_A, &position),
                                                       masks + pixel * state->block_count}
                                : (struct input_pixel){stage->buffer[SLOT_A], padding};
    }
    /* Prefetching wraps around to the first rows of the next block. */
    for (int64_t row = 0; row < PREFETCH_DISTANCE_ROWS; row++)
        unit->source[unit->row_count + row].values = unit->source[row].values + SPARSE_DEPTH;
}

static void init_unit(const struct bound_stage *stage, int64_t task, struct work_unit *unit)
{
    const struct problem *p = &stage->plan->problem;
    const struct sparse *state = stage->plan->state;
    const struct view *y = problem_get_y(p);
    int64_t part = task / state->panel_count, panel = task % state->panel_count,
            column = panel * state->vector_count * LANES;
    int64_t first = get_task_begin(part, state->row_parts, state->row_count);
    int64_t end = get_task_begin(part + 1, state->row_parts, state->row_count);
    unit->column_count = min64(y->axis[AXIS_C].size - column, state->vector_count * LANES);
    unit->filter = (const float *)get_buffer_address(stage, BUFFER_PACKED, state->filter_offset) +
                   panel * state->tap_count * state->block_count * sparse_get_block_length(state);
    unit->bias =
        problem_has_operand(p, SLOT_BIAS) ? (float *)stage->buffer[SLOT_BIAS] + column : nullptr;
    bool clamps = p->activation.kind == ACTIVATION_CLAMP;
    unit->low = clamps                                  ? p->activation.alpha
                : p->activation.kind == ACTIVATION_RELU ? 0
                                                        : -INFINITY;
    unit->high = clamps ? p->activation.beta : INFINITY;
    struct position position = unravel_pixel(y, first);
    const char *dense_images =
        get_buffer_address(stage, BUFFER_WORKSPACE, state->dense_images_offset);
    for (unit->row_count = 0; first < end; first++, increment_position(y, &position)) {
        if (dense_images[position.index[0]])
            continue;
        int64_t row = unit->row_count++;
        unit->position[row] = position;
        unit->out[row] = get_pixel_address(stage, SLOT_OUT, &position) + column;
        unit->residual[row] = problem_has_operand(p, SLOT_RESIDUAL)
                                  ? get_pixel_address(stage, SLOT_RESIDUAL, &position) + column
                                  : nullptr;
    }
}

/* Returns the channels of `block` that are nonzero in any row. On a small feature map many are zero
 * everywhere, and their weights need not be prefetched. */
static uint64_t get_used_channel_mask(const struct work_unit *unit, int64_t block)
{
    uint64_t mask = unit->row_count > SPARSE_DEPTH ? UINT64_MAX : 0;
    for (int64_t row = 0; row < unit->row_count && mask != UINT64_MAX; row++)
        mask |= unit->source[row].masks[block];
    return mask;
}

void sparse_multiply(const struct bound_stage *stage, int64_t task, void *scratch)
{
    const struct problem *p = &stage->plan->problem;
    const struct sparse *state = stage->plan->state;
    struct work_unit *unit = scratch;
    init_unit(stage, task, unit);
    if (!unit->row_count)
        return;
    for (int64_t tap = 0; tap < state->tap_count; tap++) {
        find_sources(stage, unit, tap);
        for (int64_t block = 0; block < state->block_count; block++) {
            unit->next_block_mask = get_used_channel_mask(unit, (block + 1) % state->block_count);
            multiply_any_block(unit, block, !tap && !block,
                               tap == state->tap_count - 1 && block == state->block_count - 1,
                               state->vector_count);
            unit->filter += sparse_get_block_length(state);
        }
    }
    for (int64_t row = 0; p->activation.kind > ACTIVATION_CLAMP && row < unit->row_count; row++) {
        struct strided_row out = {unit->out[row], DTYPE_F32, 1};
        epilogue_apply_row(&(struct epilogue_operands){&p->activation, unit->column_count,
                                                       .accumulators = out, .out = out});
    }
}
