/* Computes the addresses of a GEMM tile's rows, and which of their taps are padding. */
#ifndef ENGINE_CPU_GEMM_INDIRECTION_H
#define ENGINE_CPU_GEMM_INDIRECTION_H

#include "engine/cpu/gemm/gemm.h"

/* The rows of one tile, and of later tiles that differ only by a step along the last axis. */
struct tile_rows {
    int count;
    int64_t repeat_count;
    int64_t row_index[TILE_ROWS];
    int64_t offset[SLOT_COUNT][TILE_ROWS];    /* in bytes */
    int64_t input_index[TAP_AXES][TILE_ROWS]; /* of the first tap, on the bounded axes */
    bool is_interior;                         /* no tap of any row is out of bounds */
};

static inline void increment_index(int64_t *index, const int64_t *sizes)
{
    for (int i = ROW_AXES - 1; ++index[i] == sizes[i] && i > 0; i--)
        index[i] = 0;
}

KERNEL int64_t get_row_offset(const struct gemm_operand *operand, const int64_t *index)
{
    int64_t offset = 0;
    UNROLLED_FOR (int i = 0; i < ROW_AXES; i++)
        offset += index[i] * operand->row_strides[i];
    return offset * dtype_get_size(operand->dtype);
}

/* Fills in `rows` for the `count` rows that start at `index`, and advances `index` past them. */
static inline void locate_tile_rows(const struct gemm *gemm, int64_t *index, int count,
                                    struct tile_rows *rows)
{
    const int last = ROW_AXES - 1;
    rows->count = count;
    rows->is_interior = true;
    for (int r = 0, line_row_count; r < count; r += line_row_count) {
        line_row_count = (int)min64(count - r, gemm->row_sizes[last] - index[last]);
        UNROLLED_FOR (int slot = 0; slot < SLOT_COUNT; slot++) {
            const struct gemm_operand *operand = &gemm->operand[slot];
            if (slot == SLOT_B || !operand->dtype)
                continue;
            int64_t offset = get_row_offset(operand, index),
                    step = operand->row_strides[last] * dtype_get_size(operand->dtype);
            for (int i = r; i < TILE_ROWS; i++, offset += step)
                rows->offset[slot][i] = offset;
        }
        UNROLLED_FOR (int axis = 0; axis < TAP_AXES; axis++) {
            const struct tap_bounds *bounds = &gemm->bounds[axis];
            if (!bounds->limit)
                continue;
            int64_t input_index = index[axis + 1] * bounds->step - bounds->pad,
                    step = axis + 1 == last ? bounds->step : 0;
            rows->is_interior &=
                input_index >= 0 && input_index + (line_row_count - 1) * step +
                                            (gemm->b.tap[axis].size - 1) * bounds->dilation <
                                        bounds->limit;
            for (int i = r; i < TILE_ROWS; i++, input_index += step)
                rows->input_index[axis][i] = input_index;
        }
        index[last] += line_row_count - 1;
        increment_index(index, gemm->row_sizes);
    }
}

/* Extends a full tile by up to `max_repeat_count` - 1 further tiles along the last row axis, and
 * advances `index` past them. */
static inline void count_tile_repeats(const struct gemm *gemm, int64_t *index,
                                      int64_t max_repeat_count, struct tile_rows *rows)
{
    const int last = ROW_AXES - 1;
    const struct tap_bounds *bounds = &gemm->bounds[TAP_AXES - 1];
    int64_t end = gemm->row_sizes[last];
    rows->repeat_count = 1;
    if (max_repeat_count <= 1 || !rows->is_interior || index[last] < TILE_ROWS)
        return;
    int64_t last_tap_offset = (gemm->b.tap[TAP_AXES - 1].size - 1) * bounds->dilation;
    if (bounds->limit)
        end = min64(end, ceil_div(bounds->limit + bounds->pad - last_tap_offset, bounds->step));
    rows->repeat_count = min64(max_repeat_count, 1 + (end - index[last]) / TILE_ROWS);
    index[last] += (rows->repeat_count - 1) * TILE_ROWS - 1;
    increment_index(index, gemm->row_sizes);
}

/* Returns the bytes between consecutive tiles of `operand` along the last row axis. */
KERNEL int64_t get_tile_advance(const struct gemm_operand *operand)
{
    return TILE_ROWS * operand->row_strides[ROW_AXES - 1] * dtype_get_size(operand->dtype);
}

/* Returns a mask with a bit set for each row for which `tap` is not padding. */
KERNEL unsigned get_in_bounds_mask(const struct gemm *gemm, const struct tile_rows *rows,
                                   const int64_t *tap)
{
    unsigned mask = (1U << rows->count) - 1;
    UNROLLED_FOR (int axis = 0; axis < TAP_AXES; axis++) {
        const struct tap_bounds *bounds = &gemm->bounds[axis];
        if (bounds->limit)
            UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++)
                mask &= ~(
                    (unsigned)((uint64_t)(rows->input_index[axis][r] +
                                          tap[axis] * bounds->dilation) >= (uint64_t)bounds->limit)
                    << r);
    }
    return mask;
}

#endif
