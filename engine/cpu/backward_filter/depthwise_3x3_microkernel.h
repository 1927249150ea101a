/* Backward-filter microkernel for channels-last depthwise 3x3 layers, in any floating-point type.
 * It processes all channels of a small patch of pixels before the next patch, so that every cache
 * line is used completely and nearly in order. The partial sums stay in the cache between
 * patches. */
#ifndef ENGINE_CPU_BACKWARD_FILTER_DEPTHWISE_3X3_MICROKERNEL_H
#define ENGINE_CPU_BACKWARD_FILTER_DEPTHWISE_3X3_MICROKERNEL_H

#include "engine/cpu/depthwise/channel_blocking.h"

#define depthwise_3x3_is_supported ISA_NAME(depthwise_3x3_is_supported)
#define depthwise_3x3_create_grid ISA_NAME(depthwise_3x3_create_grid)
#define depthwise_3x3_accumulate ISA_NAME(depthwise_3x3_accumulate)

bool depthwise_3x3_is_supported(const struct problem *p, const struct channel_blocking *blocks);

/* Returns a grid of regions that consist of complete patches and have at most `max_pixel_count`
 * pixels. */
struct tile_grid depthwise_3x3_create_grid(const struct problem *p, int64_t max_pixel_count);

struct depthwise_3x3_args {
    const void *x, *y;
    int64_t first_block, end_block;
    /* Both are [block][tap], from `first_block` on. A region is accumulated in `region_sums`, which
     * is then added to `partial_sums`. */
    vf *region_sums, *partial_sums;
};

/* Adds the gradient of `region` of y to `args->partial_sums`. */
void depthwise_3x3_accumulate(const struct problem *p, const struct depthwise_3x3_args *args,
                              const struct region *region);

#endif
