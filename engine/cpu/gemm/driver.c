/* The task functions of a GEMM: packing B, the loops over cache blocks, and the split-K reduction.
 */
#include "engine/cpu/gemm/macrokernel.h"

static char *get_operand_address(const struct bound_stage *stage,
                                 const struct gemm_operand *operand)
{
    return (char *)stage->buffer[operand->binding.buffer] + operand->binding.offset;
}

/* Sets the address and strides of the block's part of B, and packs it into scratch memory if
 * needed. */
static void prepare_b_block(struct gemm_block *block, const char *packed)
{
    const struct gemm *gemm = block->gemm;
    block->b_first_k = 0;
    block->is_b_unpacked = gemm->b_packing_mode == B_UNPACKED && block->column_end % LANES == 0;
    if (gemm->b_packing_mode == B_PREPACKED) {
        block->b_panel_bytes = gemm_get_panel_row_count(gemm) * get_panel_row_bytes(PANEL_COLUMNS);
        block->b = packed + block->column_begin / PANEL_COLUMNS * block->b_panel_bytes;
    } else if (block->is_b_unpacked) {
        block->b_panel_bytes = get_panel_row_bytes(PANEL_COLUMNS);
        block->b = block->base[SLOT_B] + block->column_begin * K_PACK_BYTES;
    } else {
        block->b_panel_bytes = (block->k_end - block->k_begin) * get_panel_row_bytes(PANEL_COLUMNS);
        block->b_first_k = block->k_begin;
        char *panel = block->scratch->block;
        block->b = panel;
        for (int64_t column = block->column_begin; column < block->column_end;
             column += PANEL_COLUMNS, panel += block->b_panel_bytes)
            pack_panel(&gemm->b, gemm->format, block->base[SLOT_B], column,
                       min64(block->column_end - column, PANEL_COLUMNS), block->k_begin,
                       block->k_end, panel);
    }
}

/* Decides which steps of the epilogue the microkernel performs. */
static void choose_epilogue(struct gemm_block *block)
{
    const struct gemm *gemm = block->gemm;
    const struct gemm_operand *bias = &gemm->operand[SLOT_BIAS], *out = &gemm->operand[SLOT_OUT];
    enum activation_kind kind = gemm->activation.kind;
    block->accumulates_in_output = dtype_get_size(out->dtype) == K_PACK_BYTES &&
                                   (out->column_stride == 1 || gemm->column_count == 1);
    block->adds_bias = bias->dtype && dtype_get_size(bias->dtype) == K_PACK_BYTES &&
                       gemm->format != K_PACK_I8_QUAD &&
                       (bias->column_stride == 0 || bias->column_stride == 1);
    block->has_row_bias = block->adds_bias && !bias->column_stride;
    const struct gemm_operand *residual = &gemm->operand[SLOT_RESIDUAL];
    block->adds_residual = residual->dtype && dtype_get_size(residual->dtype) == K_PACK_BYTES &&
                           residual->column_stride == 1 && !block->has_row_bias;
    bool has_remaining_addend =
        (residual->dtype && !block->adds_residual) || (bias->dtype && !block->adds_bias);
    block->clamps = !has_remaining_addend && gemm->format < K_PACK_I16_PAIR &&
                    (kind == ACTIVATION_RELU || kind == ACTIVATION_CLAMP);
    block->needs_epilogue_pass =
        !block->accumulates_in_output || has_remaining_addend || (kind && !block->clamps);
}

/* Narrows the block to the panels whose row mask equals that of its first panel. Returns that mask,
 * indexed by row, or NULL if it selects none of the block's rows. */
static const char *select_masked_columns(const struct bound_stage *stage, struct gemm_block *block,
                                         int64_t batch)
{
    const struct gemm *gemm = block->gemm;
    const char *row_mask = (const char *)stage->buffer[BUFFER_WORKSPACE] + gemm->row_mask_offset -
                           1 + gemm_get_row_mask_index(gemm, batch, block->column_begin);
    const char *first = row_mask + block->row_begin, *next = first + gemm->row_count;
    const size_t row_count = (size_t)(block->row_end - block->row_begin);
    int64_t column = block->column_begin + PANEL_COLUMNS;
    for (; column < block->column_end && !memcmp(first, next, row_count); next += gemm->row_count)
        column += PANEL_COLUMNS;
    block->column_end = min64(column, block->column_end);
    return memchr(first, 1, row_count) ? row_mask : nullptr;
}

static int64_t find_mask_value(const char *row_mask, int64_t begin, int64_t end, int value)
{
    const char *found = memchr(row_mask + begin, value, (size_t)(end - begin));
    return found ? found - row_mask : end;
}

static void multiply_masked_rows(const struct gemm_block *block, const char *row_mask)
{
    struct gemm_block part = *block;
    part.row_end = block->row_begin;
    while ((part.row_begin = find_mask_value(row_mask, part.row_end, block->row_end, 1)) <
           block->row_end) {
        part.row_end = find_mask_value(row_mask, part.row_begin, block->row_end, 0);
        gemm_multiply_block(&part);
    }
}

static void multiply_unit(const struct bound_stage *stage, struct gemm_block *block, int64_t unit)
{
    const struct gemm *gemm = block->gemm;
    int64_t part_count = gemm->row_parts * gemm->column_parts, part = unit % part_count;
    int64_t slice = unit / part_count % gemm->slice_count,
            batch = unit / part_count / gemm->slice_count;
    int64_t row_part =
        gemm->has_outer_column_loop ? part % gemm->row_parts : part / gemm->column_parts;
    int64_t column_part =
        gemm->has_outer_column_loop ? part / gemm->row_parts : part % gemm->column_parts;
    int64_t tile_count = ceil_div(gemm->row_count, TILE_ROWS),
            panel_count = ceil_div(gemm->column_count, PANEL_COLUMNS);
    block->row_begin = get_task_begin(row_part, gemm->row_parts, tile_count) * TILE_ROWS;
    block->row_end = min64(get_task_begin(row_part + 1, gemm->row_parts, tile_count) * TILE_ROWS,
                           gemm->row_count);

    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        const struct gemm_operand *operand = &gemm->operand[slot];
        int64_t offset =
            slot == SLOT_B ? axis_get_offset(&gemm->b.batch, batch) : batch * operand->batch_stride;
        block->base[slot] = operand->dtype ? get_operand_address(stage, operand) +
                                                 offset * dtype_get_size(operand->dtype)
                                           : nullptr;
    }
    block->base[SLOT_OUT] += slice * gemm->slice_bytes;
    const char *packed = nullptr;
    if (gemm->b_packing_mode == B_PREPACKED)
        packed = (const char *)stage->buffer[BUFFER_PACKED] + gemm->packed_offset +
                 (gemm_packs_each_batch(gemm) ? batch : 0) * gemm_get_packed_matrix_bytes(gemm);

    int64_t column_end =
        min64(get_task_begin(column_part + 1, gemm->column_parts, panel_count) * PANEL_COLUMNS,
              gemm->column_count);
    int64_t k_begin = get_task_begin(slice, gemm->slice_count, gemm->depth),
            k_end = get_task_begin(slice + 1, gemm->slice_count, gemm->depth);
    block->column_begin =
        get_task_begin(column_part, gemm->column_parts, panel_count) * PANEL_COLUMNS;
    for (; block->column_begin < column_end; block->column_begin = block->column_end) {
        block->column_end =
            min64(block->column_begin + gemm->block_panels * PANEL_COLUMNS, column_end);
        const char *row_mask =
            gemm->row_mask_offset ? select_masked_columns(stage, block, batch) : nullptr;
        if (gemm->row_mask_offset && !row_mask)
            continue;
        /* Microkernels read full vectors, so a partial last panel is packed as a separate block. */
        if (gemm->b_packing_mode == B_UNPACKED && block->column_end % LANES &&
            block->column_end - block->column_begin > PANEL_COLUMNS)
            block->column_end -= block->column_end % PANEL_COLUMNS;
        for (block->k_begin = k_begin; block->k_begin < k_end; block->k_begin = block->k_end) {
            block->k_end = min64(gemm_get_block_end(gemm, block->k_begin), k_end);
            block->is_first = block->k_begin == k_begin;
            block->is_last = block->k_end == k_end;
            prepare_b_block(block, packed);
            if (row_mask)
                multiply_masked_rows(block, row_mask);
            else
                gemm_multiply_block(block);
        }
    }
}

void gemm_multiply(const struct bound_stage *stage, int64_t task, void *scratch)
{
    struct gemm_block block = {.gemm = stage->plan->state, .scratch = scratch};
    choose_epilogue(&block);
    int64_t end = get_task_begin(task + 1, stage->task_count, block.gemm->unit_count);
    for (int64_t unit = get_task_begin(task, stage->task_count, block.gemm->unit_count); unit < end;
         unit++)
        multiply_unit(stage, &block, unit);
}

/* Appends the row that subtracts 128 times each column's sum; see K_PACK_I8_QUAD. */
static void append_compensation(vu *panel, int64_t depth, int64_t vector_count)
{
    for (int64_t v = 0; v < vector_count; v++) {
        vf sum = {};
#ifdef HAS_DOT_EXTENSIONS
        for (int64_t k = 0; k < depth; k++)
            sum =
                vf_dot_u8_i8_quads((vf)((vu){} + 0x80808080), (vf)panel[k * vector_count + v], sum);
#endif
        panel[depth * vector_count + v] = -(vu)sum;
    }
}

static const char *get_b_matrix(const struct bound_stage *stage, int64_t batch)
{
    const struct gemm *gemm = stage->plan->state;
    return get_operand_address(stage, &gemm->operand[SLOT_B]) +
           axis_get_offset(&gemm->b.batch, batch) * dtype_get_size(gemm->b.dtype);
}

void gemm_pack_b(const struct bound_stage *stage, int64_t task, void *)
{
    const struct gemm *gemm = stage->plan->state;
    int64_t panel_count = ceil_div(gemm->column_count, PANEL_COLUMNS);
    int64_t item_count = panel_count * gemm->pack_parts *
                         (gemm_packs_each_batch(gemm) ? gemm_get_batch_size(gemm) : 1);
    for (int64_t i = get_task_begin(task, stage->task_count, item_count);
         i < get_task_begin(task + 1, stage->task_count, item_count); i++) {
        int64_t part = i % gemm->pack_parts, index = i / gemm->pack_parts;
        int64_t k_begin = get_task_begin(part, gemm->pack_parts, gemm->depth),
                k_end = get_task_begin(part + 1, gemm->pack_parts, gemm->depth);
        int64_t batch = index / panel_count, column = index % panel_count * PANEL_COLUMNS,
                column_count = min64(gemm->column_count - column, PANEL_COLUMNS);
        void *panel = (char *)stage->buffer[BUFFER_PACKED] + gemm->packed_offset +
                      batch * gemm_get_packed_matrix_bytes(gemm) +
                      column * gemm_get_panel_row_count(gemm) * K_PACK_BYTES +
                      k_begin * get_panel_row_bytes(column_count);
        pack_panel(&gemm->b, gemm->format, get_b_matrix(stage, batch), column, column_count,
                   k_begin, k_end, panel);
        if (gemm->format == K_PACK_I8_QUAD)
            append_compensation(panel, gemm->depth, ceil_div(column_count, LANES));
    }
}

void gemm_add_slices(const struct bound_stage *stage, int64_t task, void *)
{
    enum { CHUNK_LENGTH = BUFFER_ALIGNMENT / sizeof(float) };
    const struct gemm *gemm = stage->plan->state;
    int64_t item_count = gemm->slice_bytes / BUFFER_ALIGNMENT;
    float *first = (float *)get_operand_address(stage, &gemm->operand[SLOT_OUT]);
    for (int64_t item = get_task_begin(task, stage->task_count, item_count);
         item < get_task_begin(task + 1, stage->task_count, item_count); item++) {
        if (gemm->format >= K_PACK_I16_PAIR) {
            uint32_t *integers = (uint32_t *)first + item * CHUNK_LENGTH;
            for (int64_t slice = 1; slice < gemm->slice_count; slice++)
                for (int i = 0; i < CHUNK_LENGTH; i++)
                    integers[i] += integers[slice * item_count * CHUNK_LENGTH + i];
            continue;
        }
        double totals[CHUNK_LENGTH] = {};
        for (int64_t slice = 0; slice < gemm->slice_count; slice++)
            for (int i = 0; i < CHUNK_LENGTH; i++)
                totals[i] += first[(slice * item_count + item) * CHUNK_LENGTH + i];
        for (int i = 0; i < CHUNK_LENGTH; i++)
            first[item * CHUNK_LENGTH + i] = (float)totals[i];
    }
}
