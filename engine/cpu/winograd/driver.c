/* The task function of a Winograd convolution. A task transforms, multiplies and inverse-transforms
 * one block of tiles at a time, so that the intermediate values stay in the cache. */
#include <math.h>

#include "engine/cpu/ops/epilogue.h"
#include "engine/cpu/winograd/guard.h"
#include "engine/cpu/winograd/reduction_segments.h"

/* For each position: products[tile][column] = the sum over k of inputs[tile][k] * panel[k][column].
 * Stack heights differ by at most one, since a stack of very few tiles is slow. */
struct batched_gemm {
    const struct winograd *state;
    int64_t tile_count, stack_count, column_count;
    struct winograd_values inputs, products;
    const char *panel;
    const struct winograd_depth_taps *depth_taps; /* of each tile */
};

static struct tile init_microkernel_tile(const struct batched_gemm *gemm,
                                         const struct k_segment *segment)
{
    int64_t row_bytes = get_panel_row_bytes(gemm->column_count);
    return (struct tile){.segments = segment,
                         .count = 1,
                         .a_step = K_PACK_BYTES,
                         .b = gemm->panel,
                         .b_step = row_bytes,
                         .column_count = round_up(gemm->column_count, LANES),
                         .addend_step = LANES,
                         .prefetch_step = (uintptr_t)min64(row_bytes / gemm->stack_count, 64)};
}

KERNEL void set_stack_pointers(const struct batched_gemm *gemm, struct reduction_segment range,
                               int64_t first, int64_t row_count, struct k_segment *segment,
                               struct tile *tile)
{
    int64_t input_length = winograd_get_input_length(gemm->state),
            product_length = winograd_get_product_length(gemm->state);
    segment->k = range.k;
    segment->depth = range.depth;
    for (int r = 0; r < row_count; r++) {
        segment->a[r] = (const char *)(gemm->inputs.data + range.position * gemm->inputs.stride +
                                       (first + r) * input_length + range.k);
        tile->c[r] = gemm->products.data + range.position * gemm->products.stride +
                     (first + r) * product_length;
        tile->addend[r] = range.is_first ? nullptr : tile->c[r];
    }
}

/* Multiplies all stacks by one segment of the panel while the next segment is prefetched. */
static void multiply_by_position(const struct batched_gemm *gemm)
{
    const struct winograd *state = gemm->state;
    struct k_segment segment = {};
    struct tile tile = init_microkernel_tile(gemm, &segment);
    int64_t height = ceil_div(gemm->tile_count, gemm->stack_count),
            tall_stack_count = gemm->tile_count - (height - 1) * gemm->stack_count;
    int64_t position_bytes = winograd_get_position_row_count(state) * tile.b_step;
    for (struct reduction_segment current = get_first_segment(state), next;
         current.position < state->position_count; current = next) {
        next = get_next_segment(state, current);
        tile.prefetch = (uintptr_t)gemm->panel +
                        (uintptr_t)(next.position * position_bytes + next.k * tile.b_step);
        tile.b = gemm->panel + current.position * position_bytes;
        tile.count = current.depth > 0;
        for (int64_t first = 0, row_count = height; first < gemm->tile_count;
             first += tile.repeat_count * row_count--) {
            set_stack_pointers(gemm, current, first, row_count, &segment, &tile);
            tile.repeat_count = first ? gemm->stack_count - tall_stack_count : tall_stack_count;
            tile.a_advance = row_count * winograd_get_input_length(state) * K_PACK_BYTES;
            tile.c_advance = tile.addend_advance =
                row_count * winograd_get_product_length(state) * K_PACK_BYTES;
            get_microkernel(K_PACK_F32, row_count, tile.column_count)(&tile);
        }
    }
}

/* Multiplies a stack at all positions in one microkernel call, which amortizes the call over short
 * reductions. */
static void multiply_by_stack(const struct batched_gemm *gemm)
{
    struct k_segment segment = {};
    struct tile tile = init_microkernel_tile(gemm, &segment);
    tile.repeat_count = gemm->state->position_count;
    tile.a_advance = gemm->inputs.stride * K_PACK_BYTES;
    tile.b_advance = winograd_get_position_row_count(gemm->state) * tile.b_step;
    tile.c_advance = gemm->products.stride * K_PACK_BYTES;
    /* Fetching from past the filter's end would walk the page tables each time. */
    bool has_next = gemm->state->group_count * gemm->state->filter_count > gemm->column_count;
    tile.prefetch =
        (uintptr_t)gemm->panel + (uintptr_t)(has_next ? tile.repeat_count * tile.b_advance : 0);
    for (int64_t stack = 0, first = 0, row_count; stack < gemm->stack_count;
         stack++, first += row_count) {
        row_count = ceil_div(gemm->tile_count - first, gemm->stack_count - stack);
        set_stack_pointers(
            gemm, (struct reduction_segment){.depth = gemm->state->depth, .is_first = true}, first,
            row_count, &segment, &tile);
        get_microkernel(K_PACK_F32, row_count, tile.column_count)(&tile);
    }
}

static void multiply_bundle(struct batched_gemm gemm)
{
    const struct winograd *state = gemm.state;
    if (state->is_compact) {
        winograd_multiply_compact(state, gemm.tile_count, gemm.depth_taps, gemm.inputs.data,
                                  gemm.panel, gemm.column_count, gemm.products);
        return;
    }
    for (int64_t i = 0; i < state->bundle_size; i++) {
        (winograd_has_short_reduction(state) ? multiply_by_stack : multiply_by_position)(&gemm);
        gemm.panel += winograd_get_filter_bytes(state, gemm.column_count);
        gemm.inputs.data += state->channel_count;
        gemm.products.data += gemm.column_count;
    }
}

static struct winograd_values get_tile_inputs(const struct winograd *state,
                                              struct winograd_values block_inputs, int64_t tile)
{
    if (!state->is_compact)
        return (struct winograd_values){block_inputs.data + tile * winograd_get_input_length(state),
                                        block_inputs.stride};
    return (struct winograd_values){block_inputs.data +
                                        tile / COMPACT_TILES * winograd_get_stack_length(state) +
                                        tile % COMPACT_TILES * COMPACT_CHANNELS,
                                    (int64_t)COMPACT_TILES * COMPACT_CHANNELS};
}

static void activate_pixels(const struct activation *activation, int64_t channel_count,
                            const struct winograd_outputs *out)
{
    struct epilogue_operands row = {.activation = activation, .length = channel_count};
    for (int i = 0; i < out->axis[1].count; i++) {
        for (int j = 0; j < out->axis[2].count; j++) {
            row.accumulators = row.out = (struct strided_row){
                out->data + i * out->axis[1].step + j * out->axis[2].step, DTYPE_F32, 1};
            epilogue_apply_row(&row);
        }
    }
}

static void write_tile(const struct bound_stage *stage, const struct winograd_tile *tile,
                       int64_t first_channel, int64_t channel_count, struct winograd_values source,
                       vf *sums_of_squares)
{
    const struct problem *p = &stage->plan->problem;
    const struct winograd *state = stage->plan->state;
    const struct view *y = &p->view[SLOT_OUT], *residual = &p->view[SLOT_RESIDUAL];
    enum activation_kind kind = p->activation.kind;
    struct winograd_outputs out;
    out.data =
        (float *)stage->buffer[SLOT_OUT] + winograd_get_pixel_offset(y, tile) + first_channel;
    out.bias = problem_has_operand(p, SLOT_BIAS)
                   ? (const float *)stage->buffer[SLOT_BIAS] + first_channel
                   : nullptr;
    out.residual = residual->dtype ? (const float *)stage->buffer[SLOT_RESIDUAL] +
                                         winograd_get_pixel_offset(residual, tile) + first_channel
                                   : nullptr;
    out.low = kind == ACTIVATION_CLAMP  ? p->activation.alpha
              : kind == ACTIVATION_RELU ? 0
                                        : -INFINITY;
    out.high = kind == ACTIVATION_CLAMP ? p->activation.beta : INFINITY;
    for (int i = 1; i < SPATIAL_RANK; i++) {
        const struct winograd_axis *axis = &state->axis[i];
        out.axis[i] = (struct winograd_output_axis){
            axis->output_count, axis->output_count, axis->spacing * y->axis[AXIS_D + i].stride,
            axis->spacing * residual->axis[AXIS_D + i].stride};
        while (tile->first[i] + (out.axis[i].count - 1) * axis->spacing >= y->axis[AXIS_D + i].size)
            out.axis[i].count--;
    }
    winograd_transform_products(&out, channel_count, source, sums_of_squares);
    if (kind > ACTIVATION_CLAMP)
        activate_pixels(&p->activation, channel_count, &out);
}

/* A block of tiles, and a range of one bundle's columns. */
struct work_unit {
    int64_t group, count;
    struct winograd_values inputs, products;
    struct winograd_tile tiles[WINOGRAD_MAX_BLOCK_TILES];
    struct winograd_depth_taps depth_taps[WINOGRAD_MAX_BLOCK_TILES];
    float *magnitudes; /* from the guard, as [tile][group in the bundle] */
};

static void find_tiles(const struct plan *plan, int64_t first, struct work_unit *unit)
{
    const struct winograd *state = plan->state;
    struct winograd_tile *tiles = unit->tiles;
    tiles[0] = winograd_find_tile(state, first);
    unit->depth_taps[0] = winograd_find_depth_taps(plan, tiles[0].first[0]);
    for (int64_t t = 1; t < unit->count; t++) {
        /* Most tiles are adjacent to the previous one along the width, which saves seven divisions.
         */
        bool is_adjacent =
            state->axis[2].spacing == 1 &&
            tiles[t - 1].first[2] < (state->axis[2].tile_count - 1) * state->axis[2].output_count;
        tiles[t] = is_adjacent ? tiles[t - 1] : winograd_find_tile(state, first + t);
        tiles[t].first[2] += is_adjacent ? state->axis[2].output_count : 0;
        unit->depth_taps[t] = is_adjacent ? unit->depth_taps[t - 1]
                                          : winograd_find_depth_taps(plan, tiles[t].first[0]);
    }
}

/* Returns whether every group of the bundle has a rejected filter in the panel that starts at
 * `column`. */
static bool is_panel_rejected(const struct bound_stage *stage, const struct work_unit *unit,
                              int64_t column)
{
    const struct winograd *state = stage->plan->state;
    for (int64_t i = 0; i < state->bundle_size; i++)
        if (*winograd_get_scales(stage, unit->group + i, column) >= 0)
            return false;
    return true;
}

static void transform_inputs(const struct bound_stage *stage, struct work_unit *unit)
{
    const struct winograd *state = stage->plan->state;
    for (int64_t t = 0; t < unit->count; t++) {
        winograd_transform_input(stage, &unit->tiles[t], unit->group,
                                 get_tile_inputs(state, unit->inputs, t));
        for (int64_t i = 0; i < state->bundle_size; i++)
            unit->magnitudes[t * state->bundle_size + i] =
                winograd_estimate_tile(stage, &unit->tiles[t], unit->group + i);
    }
}

static void compute_panel(const struct bound_stage *stage, const struct work_unit *unit,
                          int64_t column)
{
    const struct winograd *state = stage->plan->state;
    const int64_t column_count = min64(state->filter_count - column, PANEL_COLUMNS);
    multiply_bundle((struct batched_gemm){state, unit->count, ceil_div(unit->count, TILE_ROWS),
                                          column_count, unit->inputs, unit->products,
                                          (const char *)stage->buffer[BUFFER_PACKED] +
                                              winograd_get_panel_offset(state, unit->group, column),
                                          unit->depth_taps});
    for (int64_t t = 0; t < unit->count; t++) {
        struct winograd_values products = {
            unit->products.data + t * winograd_get_product_length(state), unit->products.stride};
        vf sums_of_squares[WINOGRAD_MAX_BUNDLE_CHANNELS / LANES];
        write_tile(stage, &unit->tiles[t], unit->group * state->filter_count + column,
                   state->bundle_size * column_count, products, sums_of_squares);
        for (int64_t i = 0; i < state->bundle_size; i++, products.data += column_count)
            if (!winograd_is_within_bound(state, unit->magnitudes[t * state->bundle_size + i],
                                          winograd_get_scales(stage, unit->group + i, column),
                                          sums_of_squares + i * column_count / LANES, products,
                                          column_count))
                winograd_mark_tile(stage, &unit->tiles[t], unit->group + i, column);
    }
}

static void run_unit(const struct bound_stage *stage, int64_t index, void *scratch)
{
    const struct winograd *state = stage->plan->state;
    int64_t block = index % state->block_count,
            column_part = index / state->block_count % state->column_parts,
            first = get_task_begin(block, state->block_count, state->tile_count);
    struct work_unit unit;
    unit.group = index / state->block_count / state->column_parts * state->bundle_size;
    unit.count = get_task_begin(block + 1, state->block_count, state->tile_count) - first;
    unit.products = (struct winograd_values){
        scratch, winograd_get_position_stride(round_up(unit.count, COMPACT_TILES),
                                              winograd_get_product_length(state))};
    unit.inputs = (struct winograd_values){
        unit.products.data + state->position_count * unit.products.stride,
        winograd_get_position_stride(unit.count, winograd_get_input_length(state))};
    find_tiles(stage->plan, first, &unit);
    float magnitudes[WINOGRAD_MAX_BLOCK_TILES * WINOGRAD_MAX_BUNDLE_CHANNELS / LANES];
    unit.magnitudes = magnitudes;
    bool has_inputs = false;
    int64_t panel_count = ceil_div(state->filter_count, PANEL_COLUMNS);
    for (int64_t panel = get_task_begin(column_part, state->column_parts, panel_count);
         panel < get_task_begin(column_part + 1, state->column_parts, panel_count); panel++) {
        int64_t column = panel * PANEL_COLUMNS;
        if (is_panel_rejected(stage, &unit, column)) {
            for (int64_t t = 0; t < unit.count; t++)
                for (int64_t i = 0; i < state->bundle_size; i++)
                    winograd_mark_tile(stage, &unit.tiles[t], unit.group + i, column);
            continue;
        }
        if (!has_inputs)
            transform_inputs(stage, &unit);
        has_inputs = true;
        compute_panel(stage, &unit, column);
    }
}

void winograd_multiply(const struct bound_stage *stage, int64_t task, void *scratch)
{
    const struct winograd *state = stage->plan->state;
    for (int64_t unit = get_task_begin(task, stage->task_count, state->unit_count);
         unit < get_task_begin(task + 1, stage->task_count, state->unit_count); unit++)
        run_unit(stage, unit, scratch);
}
