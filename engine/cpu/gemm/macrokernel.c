#include "engine/cpu/gemm/macrokernel.h"

#include <math.h>

#include "engine/cpu/gemm/indirection.h"
#include "engine/cpu/ops/epilogue.h"

enum { MAX_REPEATED_K_PACKS = 8192 };

static const alignas(64) char zeros[GEMM_MAX_SEGMENT_DEPTH * K_PACK_BYTES];

/* Lists a tile's segments within the block in scratch memory, and returns the end of the list. */
static struct k_segment *list_segments(const struct gemm_block *block, const struct tile_rows *rows,
                                       int64_t a_step)
{
    const struct gemm *gemm = block->gemm;
    const struct axis *taps = gemm->b.tap;
    const int64_t size = dtype_get_size(gemm->operand[SLOT_A].dtype);
    struct k_segment *segment = block->scratch->segments;
    int64_t tap[TAP_AXES] = {block->first_tap[0], block->first_tap[1], block->first_tap[2]},
            tap_k = block->first_tap_k;
    /* Runs end at fixed depths, so that skipping the padding of other rows never changes a sum. */
    const int64_t run_depth = gemm_get_run_depth(gemm);
    int64_t run_end = 0;
    for (int64_t k = block->k_begin; k < block->k_end; tap_k = 0) {
        int64_t merged_count =
            rows->is_interior && block->has_contiguous_taps ? taps[2].size - tap[2] : 1;
        int64_t end = min64(k + merged_count * gemm->tap_depth - tap_k, block->k_end),
                offset = tap_k * a_step;
        UNROLLED_FOR (int axis = 0; axis < TAP_AXES; axis++)
            offset += (tap[axis] * gemm->tap_strides[axis] -
                       gemm->bounds[axis].pad * gemm->bounds[axis].stride) *
                      size;
        unsigned mask =
            rows->is_interior ? (1U << rows->count) - 1 : get_in_bounds_mask(gemm, rows, tap);
        /* A tap that is padding for every row adds nothing, except in K_PACK_I8_QUAD, where a zero
         * in A becomes 128. */
        for (; k < end && (mask || gemm->format == K_PACK_I8_QUAD); segment++) {
            UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++)
                segment->a[r] = mask >> r & 1
                                    ? block->base[SLOT_A] + (rows->offset[SLOT_A][r] + offset)
                                    : zeros;
            segment->k = k - block->b_first_k;
            segment->starts_run = run_end && k >= run_end;
            run_end = block->k_begin + ((k - block->k_begin) | (run_depth - 1)) + 1;
            segment->depth = min64(end, run_end) - k;
            k += segment->depth;
            offset += segment->depth * a_step;
        }
        k = end;
        if ((tap[2] += merged_count) < taps[2].size)
            continue;
        tap[2] = 0;
        if (++tap[1] == taps[1].size) {
            tap[1] = 0;
            tap[0]++;
        }
    }
    return segment;
}

KERNEL struct strided_row get_operand_row(const struct gemm_block *block,
                                          const struct tile_rows *rows, enum slot slot,
                                          int64_t repeat, int r)
{
    const struct gemm_operand *operand = &block->gemm->operand[slot];
    if (!operand->dtype)
        return (struct strided_row){};
    return (struct strided_row){
        block->base[slot] + rows->offset[slot][r] + repeat * get_tile_advance(operand) +
            block->column_begin * operand->column_stride * dtype_get_size(operand->dtype),
        operand->dtype, operand->column_stride};
}

/* Returns whether a tile and its repeats are contiguous, both in the accumulators and in the
 * output. */
static bool are_rows_contiguous(const struct gemm_block *block, const struct tile_rows *rows,
                                float *const *accumulators)
{
    const struct gemm_operand *operand = block->gemm->operand, *out = &operand[SLOT_OUT];
    int64_t width = block->column_end - block->column_begin;
    bool is_contiguous = out->column_stride == 1 && out->row_strides[ROW_AXES - 1] == width &&
                         (block->adds_bias || !operand[SLOT_BIAS].dtype) &&
                         (block->adds_residual || !operand[SLOT_RESIDUAL].dtype);
    for (int r = 1; r < rows->count && is_contiguous; r++)
        is_contiguous = accumulators[r] - accumulators[0] == r * width &&
                        rows->offset[SLOT_OUT][r] - rows->offset[SLOT_OUT][0] ==
                            r * width * dtype_get_size(out->dtype);
    return is_contiguous;
}

static void apply_epilogue(const struct gemm_block *block, const struct tile_rows *rows,
                           float *const *accumulators, int64_t accumulator_advance)
{
    static const struct activation no_activation;
    const struct gemm *gemm = block->gemm;
    int64_t total_row_count = rows->count * rows->repeat_count,
            merged_count = are_rows_contiguous(block, rows, accumulators) ? total_row_count : 1;
    for (int64_t repeat = 0, finished_count = 0; finished_count < total_row_count; repeat++)
        for (int r = 0; r < rows->count && finished_count < total_row_count;
             r++, finished_count += merged_count)
            epilogue_apply_row(&(struct epilogue_operands){
                block->clamps ? &no_activation : &gemm->activation,
                merged_count * (block->column_end - block->column_begin),
                {(char *)accumulators[r] + repeat * accumulator_advance,
                 gemm->format >= K_PACK_I16_PAIR ? DTYPE_I32 : DTYPE_F32, 1},
                block->adds_bias ? (struct strided_row){}
                                 : get_operand_row(block, rows, SLOT_BIAS, repeat, r),
                block->adds_residual ? (struct strided_row){}
                                     : get_operand_row(block, rows, SLOT_RESIDUAL, repeat, r),
                get_operand_row(block, rows, SLOT_OUT, repeat, r)});
}

/* Chooses what the microkernel adds to its accumulators: the results of earlier blocks, or for the
 * first block the bias and the residual. */
KERNEL void choose_addends(const struct gemm_block *block, const struct tile_rows *rows,
                           int64_t column, const vf *row_bias, struct tile *tile)
{
    const struct gemm *gemm = block->gemm;
    column += block->column_begin;
    tile->bias = nullptr;
    tile->addend[0] = nullptr;
    tile->addend_step = LANES;
    if (!block->is_first) {
        memcpy(tile->addend, tile->c, sizeof tile->addend);
        tile->addend_advance = tile->c_advance;
        return;
    }
    if (gemm->format == K_PACK_I8_QUAD)
        tile->bias = (const float *)(tile->b + gemm->depth * tile->b_step);
    else if (block->adds_bias && !block->has_row_bias)
        tile->bias = (const float *)block->base[SLOT_BIAS] + column;
    if (block->adds_residual) {
        for (int r = 0; r < rows->count; r++)
            tile->addend[r] =
                (const float *)(block->base[SLOT_RESIDUAL] + rows->offset[SLOT_RESIDUAL][r]) +
                column;
        tile->addend_advance = get_tile_advance(&gemm->operand[SLOT_RESIDUAL]);
    } else if (block->has_row_bias) {
        for (int r = 0; r < rows->count; r++)
            tile->addend[r] = (const float *)&row_bias[r];
        tile->addend_step = tile->addend_advance = 0;
    }
}

static void multiply_rows(struct gemm_block *block, const struct tile_rows *rows, struct tile *tile)
{
    const struct gemm *gemm = block->gemm;
    tile->count = list_segments(block, rows, tile->a_step) - tile->segments;
    int64_t width = block->column_end - block->column_begin;
    int64_t first_buffered_row =
        block->is_first && block->is_last ? rows->row_index[0] : block->row_begin;

    float *accumulators[TILE_ROWS];
    vf row_bias[TILE_ROWS];
    for (int r = 0; r < rows->count; r++) {
        accumulators[r] =
            block->accumulates_in_output
                ? (float *)(block->base[SLOT_OUT] + rows->offset[SLOT_OUT][r]) + block->column_begin
                : block->scratch->accumulators +
                      (rows->row_index[r] - first_buffered_row) * round_up(width, LANES);
        if (block->is_first && block->has_row_bias)
            row_bias[r] = (vf)((vi){} + *(const int32_t *)(block->base[SLOT_BIAS] +
                                                           rows->offset[SLOT_BIAS][r]));
    }

    tile->b = block->b;
    tile->repeat_count = rows->repeat_count;
    tile->c_advance = block->accumulates_in_output ? get_tile_advance(&gemm->operand[SLOT_OUT])
                                                   : TILE_ROWS * get_panel_row_bytes(width);
    for (int64_t column = 0; column < width;
         column += PANEL_COLUMNS, tile->b += column < width ? block->b_panel_bytes : 0) {
        tile->column_count = min64(width - column, PANEL_COLUMNS);
        tile->b_step = block->is_b_unpacked ? gemm->b.inner_k.stride * K_PACK_BYTES
                                            : get_panel_row_bytes(tile->column_count);
        for (int r = 0; r < rows->count; r++)
            tile->c[r] = accumulators[r] + column;
        choose_addends(block, rows, column, row_bias, tile);
        tile->prefetch = (uintptr_t)tile->b + (uintptr_t)block->prefetch_offset;
        get_microkernel(gemm->format, rows->count, tile->column_count)(tile);
    }
    block->prefetch_offset +=
        rows->repeat_count * (block->k_end - block->k_begin) * (int64_t)tile->prefetch_step;
    if (block->is_last && block->needs_epilogue_pass)
        apply_epilogue(block, rows, accumulators, tile->c_advance);
}

/* Spreads the prefetching of each panel's part of the next block evenly over this block's tiles. */
static void configure_prefetch(struct gemm_block *block, struct tile *tile)
{
    const struct gemm *gemm = block->gemm;
    int64_t width = block->column_end - block->column_begin,
            row_bytes = get_panel_row_bytes(min64(width, PANEL_COLUMNS));
    int64_t tile_count = (int64_t)((double)ceil_div(block->row_end - block->row_begin, TILE_ROWS) *
                                   gemm->non_padding_fraction);
    /* After the last block there may be no mapping, and each fetch would walk the page tables. */
    bool has_next =
        !block->is_last || block->column_end < gemm->column_count || gemm_packs_each_batch(gemm);
    bool prefetches = gemm->b_packing_mode == B_PREPACKED && tile_count > 1 && has_next;
    tile->prefetch_step = prefetches ? (uintptr_t)min64(row_bytes / tile_count, 64) : 0;
    block->prefetch_offset = !tile->prefetch_step ? 0
                             : block->is_last
                                 ? ceil_div(width, PANEL_COLUMNS) * block->b_panel_bytes
                                 : block->k_end * row_bytes;
}

/* Forms full tiles from only the rows for which the block's tap is not padding. The block must
 * cover one tap, and be neither the first nor the last along K. */
static void multiply_non_padding_rows(struct gemm_block *block, int64_t *index, struct tile *tile)
{
    const struct gemm *gemm = block->gemm;
    struct tile_rows rows = {.repeat_count = 1, .is_interior = true};
    for (int64_t row = block->row_begin; row < block->row_end;
         row++, increment_index(index, gemm->row_sizes)) {
        bool is_in_bounds = true;
        UNROLLED_FOR (int axis = 0; axis < TAP_AXES; axis++) {
            const struct tap_bounds *bounds = &gemm->bounds[axis];
            is_in_bounds &= !bounds->limit || (uint64_t)(index[axis + 1] * bounds->step +
                                                         block->first_tap[axis] * bounds->dilation -
                                                         bounds->pad) < (uint64_t)bounds->limit;
        }
        if (is_in_bounds) {
            rows.offset[SLOT_A][rows.count] = get_row_offset(&gemm->operand[SLOT_A], index);
            rows.offset[SLOT_OUT][rows.count] = get_row_offset(&gemm->operand[SLOT_OUT], index);
            rows.row_index[rows.count++] = row;
        }
        if (rows.count == TILE_ROWS || (rows.count && row + 1 == block->row_end)) {
            multiply_rows(block, &rows, tile);
            rows.count = 0;
        }
    }
}

void gemm_multiply_block(struct gemm_block *block)
{
    const struct gemm *gemm = block->gemm;
    const struct gemm_operand *a = &gemm->operand[SLOT_A];
    bool clamp = gemm->activation.kind == ACTIVATION_CLAMP;
    struct tile tile = {.segments = block->scratch->segments,
                        .clamps = block->clamps && block->is_last,
                        .a_step = gemm_get_a_step(gemm),
                        .a_advance = get_tile_advance(a),
                        .low = clamp ? gemm->activation.alpha : 0,
                        .high = clamp ? gemm->activation.beta : INFINITY};
    configure_prefetch(block, &tile);

    int64_t index[ROW_AXES], quotient = block->row_begin;
    for (int i = ROW_AXES - 1; i >= 0; quotient /= gemm->row_sizes[i--])
        index[i] = quotient % gemm->row_sizes[i];
    block->first_tap_k = block->k_begin % gemm->tap_depth;
    quotient = block->k_begin / gemm->tap_depth;
    for (int i = TAP_AXES - 1; i >= 0; quotient /= gemm->b.tap[i--].size)
        block->first_tap[i] = quotient % gemm->b.tap[i].size;
    block->has_contiguous_taps = gemm_has_contiguous_taps(gemm);

    if (gemm->non_padding_fraction < 1 && !block->is_first && !block->is_last) {
        multiply_non_padding_rows(block, index, &tile);
        return;
    }

    /* Repeats amortize the indirection over short reductions. Rows that are read again should stay
     * in L1. */
    int64_t width = block->column_end - block->column_begin,
            row_pack_count = width > PANEL_COLUMNS || block->needs_epilogue_pass
                                 ? block->k_end - block->k_begin + width
                                 : 16;
    int64_t max_repeat_count =
        block->has_row_bias ? 1 : MAX_REPEATED_K_PACKS / TILE_ROWS / row_pack_count;
    struct tile_rows rows = {};
    for (int64_t row = block->row_begin; row < block->row_end;
         row += rows.count * rows.repeat_count) {
        /* The last two tiles split their rows evenly, since a tile with very few rows is slow. */
        int64_t remaining_count = block->row_end - row;
        locate_tile_rows(gemm, index,
                         (int)(remaining_count <= TILE_ROWS ? remaining_count
                               : remaining_count < 2 * (int64_t)TILE_ROWS
                                   ? (remaining_count + 1) / 2
                                   : TILE_ROWS),
                         &rows);
        count_tile_repeats(gemm, index,
                           min64(max_repeat_count,
                                 remaining_count / TILE_ROWS - (remaining_count % TILE_ROWS > 0)),
                           &rows);
        UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++)
            rows.row_index[r] = row + r;
        multiply_rows(block, &rows, &tile);
    }
}
