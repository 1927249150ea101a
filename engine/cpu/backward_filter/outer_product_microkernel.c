#include "engine/cpu/backward_filter/outer_product_microkernel.h"

/* Compile-time constants. */
struct kernel_params {
    int row_count, vector_count;
    bool packs_groups;
};

KERNEL void multiply_tile(struct outer_product_args *args, const float *x, const float *y,
                          vf *destination, struct kernel_params params)
{
    vf accumulators[LANES][OUTER_PRODUCT_MAX_VECTORS];
    vi lanes[LANES];
    UNROLLED_FOR (int r = 0; r < params.row_count; r++) {
        lanes[r] = params.packs_groups ? (*args->group_lanes + r) & (LANES - 1) : (vi){0};
        UNROLLED_FOR (int v = 0; v < params.vector_count; v++)
            accumulators[r][v] = (vf){0};
    }
    const float *end = x + args->tile_count * LANES;
    do {
        vf columns[OUTER_PRODUCT_MAX_VECTORS];
        UNROLLED_FOR (int v = 0; v < params.vector_count; v++)
            columns[v] = vf_load(y + v * args->y_vector);
        UNROLLED_FOR (int r = 0; r < params.row_count; r++) {
            const vf row = params.packs_groups ? vf_permute(vf_load(x), lanes[r]) : vf_splat(x[r]);
            UNROLLED_FOR (int v = 0; v < params.vector_count; v++)
                accumulators[r][v] = vf_fma(row, columns[v], accumulators[r][v]);
        }
        prefetch_next(&args->prefetchers[0]);
        prefetch_next(&args->prefetchers[1]);
        y += args->y_tile;
    } while ((x += LANES) < end);

    const vf *previous = destination;
    if (!args->is_first_chunk) {
        UNROLLED_FOR (int r = 0; r < params.row_count; r++, previous += args->vector_count) {
            OPAQUE(previous);
            UNROLLED_FOR (int v = 0; v < params.vector_count; v++)
                accumulators[r][v] += previous[v];
        }
    }
    UNROLLED_FOR (int r = 0; r < params.row_count; r++, destination += args->vector_count) {
        OPAQUE(destination);
        UNROLLED_FOR (int v = 0; v < params.vector_count; v++)
            destination[v] = accumulators[r][v];
    }
}

/* Computes all rows, in the tallest tiles that fit the registers and then in tiles of half the
 * height. */
KERNEL void multiply_rows(struct outer_product_args *args, const vf *x, const float *y,
                          vf *destination, int vector_count, bool packs_groups)
{
    uint64_t row = 0;
    UNROLLED_FOR (int halvings = 0; halvings < 3; halvings++) {
        const int height = outer_product_get_max_rows(vector_count) >> halvings;
        if (height < OUTER_PRODUCT_ROW_MULTIPLE ||
            (packs_groups && height > LANES / 2 && height > OUTER_PRODUCT_ROW_MULTIPLE))
            continue;
        for (; row + height <= (uint64_t)args->row_count; row += height)
            multiply_tile(args,
                          (const float *)(x + row / LANES * args->buffer_vectors) + row % LANES, y,
                          destination + row * args->vector_count,
                          (struct kernel_params){height, vector_count, packs_groups});
    }
}

/* Returns the number of vectors in the next tile. A single vector needs one load per multiply-add,
 * so four are split as two and two. */
KERNEL int64_t get_next_width(int64_t remaining)
{
    return remaining == OUTER_PRODUCT_MAX_VECTORS + 1 ? 2
                                                      : min64(remaining, OUTER_PRODUCT_MAX_VECTORS);
}

void outer_product_accumulate(struct outer_product_args *caller_args)
{
    struct outer_product_args args = *caller_args;
    const int64_t prefetch_batch =
        ceil_div(args.next_channel_count > 0 ? args.pixel_count : 0,
                 __builtin_popcountll(args.position_mask) *
                     ceil_div(args.vector_count, OUTER_PRODUCT_MAX_VECTORS));
    int64_t prefetched_count = 0;
    for (uint64_t remaining = args.position_mask; remaining; remaining &= remaining - 1) {
        const int64_t position = __builtin_ctzll(remaining);
        const vf *x = args.x + position * args.pitch;
        for (int64_t v = 0, width; v < args.vector_count; v += width) {
            for (const int64_t end = min64(prefetched_count + prefetch_batch, args.pixel_count);
                 prefetched_count < end; prefetched_count++)
                for (int64_t c = 0; c < args.next_channel_count; c += CACHE_LINE_FLOATS)
                    __builtin_prefetch(args.pixels[prefetched_count] + args.next_channel + c, 0, 2);
            const float *y = args.y + position * args.pitch * LANES + v * args.y_vector;
            vf *destination = args.partial_sums + position * args.partial_sums_pitch + v;
            width = get_next_width(args.vector_count - v);
            if (width == OUTER_PRODUCT_MAX_VECTORS)
                multiply_rows(&args, x, y, destination, OUTER_PRODUCT_MAX_VECTORS, false);
            else if (width == 2)
                multiply_rows(&args, x, y, destination, 2, false);
            else if (!args.group_lanes)
                multiply_rows(&args, x, y, destination, 1, false);
            else
                multiply_rows(&args, x, y, destination, 1, true);
        }
    }
    memcpy(caller_args->prefetchers, args.prefetchers, sizeof args.prefetchers);
}

double outer_product_estimate_cost(int64_t row_count, int64_t vector_count, bool packs_groups)
{
    const int64_t full_tile_count = max64(vector_count / OUTER_PRODUCT_MAX_VECTORS - 1, 0);
    int64_t cost = full_tile_count * OUTER_PRODUCT_MAX_VECTORS * row_count;
    for (int64_t remaining = vector_count - full_tile_count * OUTER_PRODUCT_MAX_VECTORS, width;
         remaining; remaining -= width) {
        width = get_next_width(remaining);
        /* With few accumulators, loads, permutations and the addition latency are the
         * bottleneck. */
        for (int64_t height = outer_product_get_max_rows(width), remaining_rows = row_count;
             remaining_rows; remaining_rows %= height, height /= 2)
            cost += remaining_rows / height *
                    max64(height * (width + packs_groups) + (width == 1 ? 2 : 0), 9);
    }
    return (double)cost;
}
