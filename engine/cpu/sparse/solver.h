/* The solver "sparse": forward convolution that skips the zeros in x, such as a ReLU produces.
 *
 * The first stage computes bit masks of the nonzero values, and the second selects the images that
 * are sparse enough. Unless all are selected, the child plan then computes the entire batch. The
 * last stage computes the selected images from their nonzero values only, one pixel at a time
 * against a block of the filter that stays in L1. An image's result thus does not depend on the
 * other images. */
#ifndef ENGINE_CPU_SPARSE_SOLVER_H
#define ENGINE_CPU_SPARSE_SOLVER_H

#include "engine/cpu/device.h"
#include "engine/cpu/ops/epilogue.h"

#define sparse_pack_filter ISA_NAME(sparse_pack_filter)
#define sparse_compute_masks ISA_NAME(sparse_compute_masks)
#define sparse_multiply ISA_NAME(sparse_multiply)
#define sparse_select_images ISA_NAME(sparse_select_images)
#define sparse_needs_child ISA_NAME(sparse_needs_child)

enum {
    SPARSE_DEPTH = 64, /* channels in a block, and bits in its mask */
    SPARSE_MAX_BLOCKS = CPU_MAX_SUM_DEPTH - SPARSE_DEPTH, /* their sums add in float32 */
    SPARSE_MIN_VECTORS = 6,
    SPARSE_MAX_VECTORS = 10,
    SPARSE_MAX_ROWS = 256,
};

struct sparse {
    struct plan *child;
    int64_t image_count, pixel_count, block_count; /* of x; pixels are per image */
    int64_t row_count, row_parts;                  /* y's pixels */
    int64_t tap_count, panel_count, vector_count;
    int64_t image_parts, selection_task_count;
    double max_nonzero_count; /* per image; above this count the child is faster */
    /* In the workspace: each pixel's masks; the number of nonzero values in each part of an image;
     * and a flag byte for each image and each selection task, set if it needs the child. */
    int64_t masks_offset, totals_offset, dense_images_offset, dense_tasks_offset;
    /* In the packed buffer: the panels, and a flag byte for each, set if it has a non-finite
     * weight. */
    int64_t filter_offset, nonfinite_flags_offset;
};

static inline int64_t sparse_get_block_length(const struct sparse *state)
{
    return state->vector_count * SPARSE_DEPTH * LANES;
}

task_function sparse_pack_filter, sparse_compute_masks, sparse_select_images, sparse_multiply;

/* Returns whether any image needs the child. Valid after the stage sparse_select_images. */
bool sparse_needs_child(const struct bound_stage *stage);

#endif
