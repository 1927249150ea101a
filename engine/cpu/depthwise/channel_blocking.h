/* Channel blocking for kernels that vectorize across channels. They process one block of groups at
 * a time, and stage operands of any other layout or type in planes that have one vector per pixel.
 *
 * A block has one of two layouts:
 * - Each lane is a group, and each channel of a group has its own plane.
 * - If a group's input and output channel counts are the same power of two, lanes are adjacent
 *   channels. The accumulators then rotate through the lanes of their group, so that each is
 *   aligned with every input channel once. */
#ifndef ENGINE_CPU_DEPTHWISE_CHANNEL_BLOCKING_H
#define ENGINE_CPU_DEPTHWISE_CHANNEL_BLOCKING_H

#include "engine/cpu/conv_tiling.h"
#include "engine/cpu/simd/simd.h"

/* Maximum number of input or output channels in a group, and so of planes in a block. */
constexpr int MAX_PLANES = 32;

/* Offsets of a vector's lanes in an operand, in elements. Lanes from `count` on are read as
 * zero. */
struct lane_offsets {
    enum dtype dtype;
    int count;
    bool contiguous;
    /* If `contiguous`, the number of following vectors to copy too, staged `pitch` vectors
     * apart. */
    int64_t extra_vector_count, pitch;
    int64_t offset[LANES];
};

/* Maps the channels of x or y to lanes. Within a block, lane l of plane p holds
 * channel p * plane_step + l * lane_step. */
struct channel_mapping {
    int64_t channels_per_group, plane_count, plane_step, lane_step;
};

struct channel_blocking {
    int64_t group_count, groups_per_block, count, rotation_count;
    struct channel_mapping x, y;
};

#define channel_blocking_create ISA_NAME(channel_blocking_create)
struct channel_blocking channel_blocking_create(const struct view *filter);

/* Returns nullptr if `filter` can be blocked, or else why its groups are better computed as
 * GEMMs. */
static inline const char *channel_blocking_check_support(const struct view *filter)
{
    return max64(filter->axis[FILTER_I].size, filter->axis[FILTER_O].size) > MAX_PLANES
               ? "a group has more than 32 input or output channels"
               : nullptr;
}

/* Returns the number of blocks, excluding a partial last block unless it is the only one. */
static inline int64_t count_full_blocks(const struct channel_blocking *blocks)
{
    return max64(blocks->group_count / blocks->groups_per_block, 1);
}

/* Returns the first group of `block`. A partial last block overlaps its predecessor, so that its
 * vectors are full. */
static inline int64_t block_get_first_group(const struct channel_blocking *blocks, int64_t block)
{
    return min64(block * blocks->groups_per_block,
                 max64(blocks->group_count - blocks->groups_per_block, 0));
}

/* Returns the permutation (the source lane of each lane) that rotates every group by `count`
 * lanes. */
KERNEL vi get_rotation_indices(const struct channel_blocking *blocks, int64_t count)
{
    const int32_t group_mask = (int32_t)blocks->rotation_count - 1;
    const vi lane = vi_lane_indices();
    return (lane & ~group_mask) | ((lane + (int32_t)count) & group_mask);
}

/* Returns the lane offsets of plane `plane` of block `block` in the activation `view`. */
#define get_channel_lane_offsets ISA_NAME(get_channel_lane_offsets)
struct lane_offsets get_channel_lane_offsets(const struct view *view,
                                             const struct channel_blocking *blocks,
                                             const struct channel_mapping *mapping, int64_t block,
                                             int64_t plane);

/* Returns the lane offsets of 3D filter `index` of `block`. A block's filters are ordered by y
 * plane, then rotation, then x plane. In rotation t, a lane multiplies its own input for the output
 * t + 1 lanes later, to which the remaining rotations move its accumulator. */
#define get_filter_lane_offsets ISA_NAME(get_filter_lane_offsets)
struct lane_offsets get_filter_lane_offsets(const struct view *filter,
                                            const struct channel_blocking *blocks, int64_t block,
                                            int64_t index);

static inline int64_t count_filters_per_block(const struct channel_blocking *blocks)
{
    return blocks->y.plane_count * blocks->rotation_count * blocks->x.plane_count;
}

/* Returns whether the activation `view` needs no staging: it is absent, or has type `dtype` and
 * stores a block's vectors contiguously. */
static inline bool block_is_in_place(const struct view *view, const struct channel_mapping *mapping,
                                     enum dtype dtype)
{
    return view->dtype == DTYPE_NONE ||
           (view->dtype == dtype && mapping->lane_step == 1 && view->axis[AXIS_C].size >= LANES &&
            axis_has_stride(&view->axis[AXIS_C], 1));
}

/* Returns whether microkernels that write `dtype` can access all of x, y and the residual without
 * staging. */
static inline bool blocks_are_all_in_place(const struct problem *p,
                                           const struct channel_blocking *blocks, enum dtype dtype)
{
    return block_is_in_place(problem_get_x(p), &blocks->x,
                             dtype_is_integer(dtype) ? DTYPE_I8 : dtype) &&
           block_is_in_place(problem_get_y(p), &blocks->y, dtype) &&
           block_is_in_place(&p->view[SLOT_RESIDUAL], &blocks->y, dtype);
}

/* Returns the number of output vectors in the whole problem. */
static inline double count_output_vectors(const struct problem *p,
                                          const struct channel_blocking *blocks)
{
    const int64_t pixels =
        view_count_elements(problem_get_y(p)) / problem_get_y(p)->axis[AXIS_C].size;
    return (double)pixels * (double)(blocks->count * blocks->y.plane_count);
}

/* From about this aliasing stride, a block's pixels map to so few cache sets that the misses are
 * serialized. */
constexpr int MIN_ALIASING_STRIDE_BYTES = 1024;

/* Returns the largest power of two, up to the page size, that divides the pixel stride of `view` in
 * bytes. */
static inline int64_t get_aliasing_stride(const struct view *view)
{
    const int64_t step = view->axis[AXIS_W].stride * dtype_get_size(view->dtype);
    return min64(step & -step, 4096);
}

/* Copy `region` of an activation, or of a filter with image 0, to and from `staged`. `row_pitch`
 * and `slice_pitch` are the strides of the outer two axes in `staged`, in vectors. */
#define block_gather ISA_NAME(block_gather)
void block_gather(vf *staged, int64_t row_pitch, int64_t slice_pitch, const void *base,
                  const struct view *view, const struct lane_offsets *lanes,
                  const struct region *region);
#define block_scatter ISA_NAME(block_scatter)
void block_scatter(const vf *staged, int64_t row_pitch, int64_t slice_pitch, void *base,
                   const struct view *view, const struct lane_offsets *lanes,
                   const struct region *region);

/* Returns the time to stage one vector of the activation `view`, excluding memory traffic, in
 * nanoseconds. */
#define block_estimate_copy_ns ISA_NAME(block_estimate_copy_ns)
double block_estimate_copy_ns(const struct view *view, const struct channel_mapping *mapping);

#endif
