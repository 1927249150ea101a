/* F(4x4, 3x3) with the filter transformed in registers. On a small map with many channels, the
 * transformed filter is four times too large for the cache, and each weight is used only a few
 * times; redoing its transform is cheaper than fetching it. */
#include "engine/cpu/winograd/solver.h"

enum { TAPS = 3, TAP_VECTORS = TAPS * TAPS };

void winograd_pack_compact_filter(const struct winograd *state, const vf *untransformed,
                                  int64_t row_vectors, vf *destination)
{
    for (int64_t v = 0; v < row_vectors; v++)
        for (int64_t part = 0; part < state->part_count; part++)
            for (int64_t channel = 0; channel < state->channel_count; channel++)
                for (int tap = 0; tap < TAP_VECTORS; tap++)
                    *destination++ =
                        untransformed[((part * TAP_VECTORS + tap) * state->channel_count +
                                       channel) *
                                          row_vectors +
                                      v];
}

/* One row of positions, for a stack of tiles, a vector of filters and a chunk of channels. */
struct position_row {
    const vf *filter;
    const float *inputs;
    int64_t channel_count;
    float *products;
    int64_t position_stride, tile_stride;
    bool is_first;
    uintptr_t prefetch, prefetch_step;
};

KERNEL void accumulate(vf *accumulators, const float *inputs, vf weight)
{
    UNROLLED_FOR (int t = 0; t < COMPACT_TILES; t++)
        accumulators[t] =
            vf_fma(vf_splat(inputs[(int64_t)t * COMPACT_CHANNELS]), weight, accumulators[t]);
}

/* Accumulates one row of positions. At the points 0 and infinity (`is_end_point`), the transformed
 * filter is its first or last row. */
KERNEL void multiply_row(struct position_row *row, int position, bool is_end_point)
{
    const int64_t step = (int64_t)COMPACT_TILES * COMPACT_CHANNELS;
    const float point = (position <= 2 ? NEAR_POINT : FAR_POINT) * (position % 2 ? 1.0F : -1.0F);
    const vf *filter = row->filter + (position == POINTS - 1 ? TAP_VECTORS - TAPS : 0);
    const float *inputs = row->inputs + (int64_t)position * POINTS * step,
                *end = inputs + row->channel_count;
    uintptr_t prefetch = row->prefetch;
    vf accumulators[POINTS][COMPACT_TILES];
    UNROLLED_FOR (int j = 0; j < POINTS; j++)
        UNROLLED_FOR (int t = 0; t < COMPACT_TILES; t++)
            accumulators[j][t] = vf_splat(0);
    do {
        vf g[TAPS];
        UNROLLED_FOR (int j = 0; j < TAPS; j++) {
            g[j] = is_end_point
                       ? filter[j]
                       : scale_and_add(point,
                                       scale_and_add(point, filter[2 * TAPS + j], filter[TAPS + j]),
                                       filter[j]);
            IN_REGISTER(g[j]);
        }
        __builtin_prefetch((const void *)prefetch, 0, 2);
        __builtin_prefetch((const void *)(prefetch + 64), 0, 2);
        prefetch += row->prefetch_step;
        accumulate(accumulators[0], inputs, g[0]);
        accumulate(accumulators[POINTS - 1], inputs + (POINTS - 1) * step, g[2]);
        UNROLLED_FOR (int j = 1; j < POINTS - 1; j += 2) {
            const float column_point = j == 1 ? NEAR_POINT : FAR_POINT;
            vf even = scale_and_add(column_point * column_point, g[2], g[0]);
            accumulate(accumulators[j], inputs + j * step, scale_and_add(column_point, g[1], even));
            accumulate(accumulators[j + 1], inputs + (j + 1) * step,
                       scale_and_add(-column_point, g[1], even));
        }
        filter += TAP_VECTORS;
    } while (++inputs < end);
    row->prefetch = prefetch;

    UNROLLED_FOR (int j = 0; j < POINTS; j++) {
        float scale = winograd_point_scale(position) * winograd_point_scale(j);
        float *destination = row->products + (position * POINTS + j) * row->position_stride;
        UNROLLED_FOR (int t = 0; t < COMPACT_TILES; t++, destination += row->tile_stride)
            vf_store(destination,
                     scale_and_add(scale, accumulators[j][t],
                                   row->is_first ? vf_splat(0) : vf_load(destination)));
    }
}

static void multiply_stack(struct position_row *row)
{
    for (int position = 0; position < POINTS; position++) {
        if (position == 0 || position == POINTS - 1)
            multiply_row(row, position, true);
        else
            multiply_row(row, position, false);
    }
}

/* Returns the union of the tiles' ranges. It has at least one tap, so that every product is
 * written. */
static struct winograd_depth_taps get_stack_depth_taps(const struct winograd *state,
                                                       const struct winograd_depth_taps *depth_taps,
                                                       int64_t count)
{
    struct winograd_depth_taps range = {state->part_count - 1, 0};
    for (int64_t t = 0; t < count; t++)
        range = (struct winograd_depth_taps){min64(range.first, depth_taps[t].first),
                                             max64(range.end, depth_taps[t].end)};
    range.end = max64(range.end, range.first + 1);
    return range;
}

void winograd_multiply_compact(const struct winograd *state, int64_t tile_count,
                               const struct winograd_depth_taps *depth_taps, const float *inputs,
                               const char *panel, int64_t column_count,
                               struct winograd_values products)
{
    int64_t stack_count = ceil_div(tile_count, COMPACT_TILES),
            chunk_count = ceil_div(state->channel_count, COMPACT_CHANNELS);
    struct position_row row = {.filter = (const vf *)panel,
                               .position_stride = products.stride,
                               .tile_stride = winograd_get_product_length(state),
                               .prefetch_step =
                                   TAP_VECTORS * sizeof(vf) / POINTS / (uintptr_t)stack_count};
    struct winograd_depth_taps stack_depth_taps[WINOGRAD_MAX_BLOCK_TILES / COMPACT_TILES];
    for (int64_t stack = 0; stack < stack_count; stack++)
        stack_depth_taps[stack] =
            get_stack_depth_taps(state, depth_taps + stack * COMPACT_TILES,
                                 min64(tile_count - stack * COMPACT_TILES, COMPACT_TILES));
    for (int64_t column = 0; column < column_count; column += LANES) {
        for (int64_t chunk = 0; chunk < state->part_count * chunk_count; chunk++) {
            row.channel_count = min64(state->channel_count - chunk % chunk_count * COMPACT_CHANNELS,
                                      COMPACT_CHANNELS);
            row.prefetch = (uintptr_t)(row.filter + row.channel_count * TAP_VECTORS);
            for (int64_t stack = 0; stack < stack_count; stack++) {
                if (chunk < stack_depth_taps[stack].first * chunk_count ||
                    chunk >= stack_depth_taps[stack].end * chunk_count)
                    continue;
                row.is_first = chunk == stack_depth_taps[stack].first * chunk_count;
                row.inputs = inputs + (stack * state->part_count * chunk_count + chunk) *
                                          COMPACT_CHUNK_FLOATS;
                row.products = products.data + stack * COMPACT_TILES * row.tile_stride + column;
                multiply_stack(&row);
            }
            row.filter += row.channel_count * TAP_VECTORS;
        }
    }
}
