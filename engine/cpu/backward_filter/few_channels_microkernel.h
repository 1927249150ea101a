/* The backward-filter microkernel for few input channels. A segment is a few adjacent floats of x's
 * window. Each pair of such a float and a vector of dy has its own accumulator. Steps are in
 * floats. */
#ifndef ENGINE_CPU_BACKWARD_FILTER_FEW_CHANNELS_MICROKERNEL_H
#define ENGINE_CPU_BACKWARD_FILTER_FEW_CHANNELS_MICROKERNEL_H

#include "engine/cpu/simd/prefetch.h"

#define few_channels_get_microkernel ISA_NAME(few_channels_get_microkernel)

constexpr int MAX_SEGMENT_LENGTH = 9;
constexpr int MAX_FILTER_VECTORS = 2;
constexpr int MAX_ACCUMULATORS = VECTOR_REGISTERS - 4;

struct few_channels_args {
    const float *x, *y;
    const int32_t *offsets; /* of the segments in x */
    vf *partial_sums;       /* [vector][segment][float]; the kernel adds to them */
    int64_t row_count, column_count, partial_sums_step;
    int64_t x_row, x_column, y_row, y_column, y_vector;
    struct prefetcher prefetchers[2];
};

typedef void few_channels_microkernel(struct few_channels_args *args);

/* Returns the kernel for `segment_count` segments of `length` floats and `vector_count` vectors of
 * dy, or nullptr if there is none. The product of the three must not exceed MAX_ACCUMULATORS. */
few_channels_microkernel *few_channels_get_microkernel(int64_t length, int64_t segment_count,
                                                       int64_t vector_count);

#endif
