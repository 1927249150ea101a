/* The backward-filter microkernel that accumulates outer products. It reads transformed buffers,
 * each of which holds one vector of input channels or of filters as [position][tile]. */
#ifndef ENGINE_CPU_BACKWARD_FILTER_OUTER_PRODUCT_MICROKERNEL_H
#define ENGINE_CPU_BACKWARD_FILTER_OUTER_PRODUCT_MICROKERNEL_H

#include "engine/cpu/simd/prefetch.h"

#define outer_product_accumulate ISA_NAME(outer_product_accumulate)
#define outer_product_estimate_cost ISA_NAME(outer_product_estimate_cost)

constexpr int OUTER_PRODUCT_ROW_MULTIPLE = 4;
constexpr int OUTER_PRODUCT_MAX_VECTORS = 3;

/* At each position, the kernel adds the sum over the tiles of x[row] * y[v] to
 * partial_sums[row][v]. */
struct outer_product_args {
    const vf *x; /* the transformed buffers of `row_count` channels */
    const float *y;
    int64_t y_tile, y_vector; /* steps in floats; with one position, y may be the operand itself */
    vf *partial_sums;
    int64_t tile_count, pitch, buffer_vectors; /* `pitch` is the step between positions */
    int64_t row_count, vector_count; /* `row_count` is a multiple of OUTER_PRODUCT_ROW_MULTIPLE */
    int64_t partial_sums_pitch;
    uint64_t position_mask; /* the positions to compute */
    bool is_first_chunk;    /* overwrite `partial_sums` instead of adding to them */
    /* If several groups share the single vector of y, the lane of x at which each lane's rows
     * start. Otherwise nullptr. */
    const vi *group_lanes;
    /* Each reduction step advances `prefetchers`. The kernel also prefetches `next_channel_count`
     * channels of `pixels`, from `next_channel` on. */
    struct prefetcher prefetchers[2];
    const float *const *pixels;
    int64_t pixel_count, next_channel, next_channel_count;
};

void outer_product_accumulate(struct outer_product_args *caller_args);

/* Returns the maximum number of rows whose accumulators fit the registers with `vector_count`
 * vectors of y. */
static inline int outer_product_get_max_rows(int64_t vector_count)
{
    const int height = VECTOR_REGISTERS / (vector_count == 1 ? 2 : 4);
    return height < LANES ? height : LANES;
}

/* Returns the cost of one tile at one position, in vector multiply-adds. */
double outer_product_estimate_cost(int64_t row_count, int64_t vector_count, bool packs_groups);

#endif
