/* The backward-filter microkernel that vectorizes across channels. It iterates over rows of y and
 * over several streams of x, and keeps a sliding window of y's last few pixels. A stream is the
 * pixels of x that some taps of one filter row read. The product of pixel u of a stream and
 * pixel u - t of y is added to the stream's tap t. Steps are in floats. */
#ifndef ENGINE_CPU_BACKWARD_FILTER_DEPTHWISE_MICROKERNEL_H
#define ENGINE_CPU_BACKWARD_FILTER_DEPTHWISE_MICROKERNEL_H

#include "engine/cpu/simd/prefetch.h"

#define gradient_kernel_shapes ISA_NAME(gradient_kernel_shapes)

constexpr int MAX_STREAMS = 9;

/* Consecutive rows of a region in which the same streams are inside x rather than in its
 * padding. */
struct row_run {
    int64_t row, row_count;
    int64_t inner_begin, inner_end, end; /* [inner_begin, inner_end) has no padding */
    struct tap_stream {
        int64_t offset;         /* in x, of pixel 0 in the first row */
        int32_t first, length;  /* the pixels that are not padding */
        int32_t tap, tap_count; /* the first tap, and the number of taps to store */
    } streams[MAX_STREAMS];
};

struct depthwise_gradient_args {
    vi rotation_indices[2]; /* permutations of y's lanes */
    const float *x, *y;
    vf *partial_sums; /* indexed by tap; the kernel adds to them */
    int64_t column_count, tap_step, second_offset;
    int64_t x_row, x_column, y_row, y_column;
    struct prefetcher x_prefetcher,
        y_prefetcher; /* unused if the window is 1, which is load-bound */
};

/* What one call computes: one block, one rotation of y's lanes within a block, or two consecutive
 * blocks or rotations. */
enum gradient_kernel_variant {
    VARIANT_BLOCK,
    VARIANT_ROTATION,
    VARIANT_TWO_BLOCKS,
    VARIANT_TWO_ROTATIONS,
    VARIANT_COUNT
};

static inline int get_variant_width(enum gradient_kernel_variant variant)
{
    return variant >= VARIANT_TWO_BLOCKS ? 2 : 1;
}

struct gradient_kernel_shape {
    int stream_count, window_size; /* both are 0 in the list's terminator */
    /* nullptr for the double variants if there are too few registers. */
    void (*run[VARIANT_COUNT])(struct depthwise_gradient_args *args, const struct row_run *run);
};

extern const struct gradient_kernel_shape gradient_kernel_shapes[];

#endif
