#include "engine/cpu/backward_filter/few_channels_microkernel.h"

constexpr int MAX_CALL_SEGMENTS = 9;

KERNEL void accumulate_segments(struct few_channels_args *caller_args, int length,
                                int segment_count, int vector_count)
{
    struct few_channels_args args = *caller_args;
    vf accumulators[MAX_FILTER_VECTORS][MAX_CALL_SEGMENTS * MAX_SEGMENT_LENGTH];
    const float *x[MAX_CALL_SEGMENTS];
    UNROLLED_FOR (int segment = 0; segment < segment_count; segment++) {
        x[segment] = args.x + args.offsets[segment];
        OPAQUE(x[segment]);
    }
    UNROLLED_FOR (int v = 0; v < vector_count; v++)
        UNROLLED_FOR (int i = 0; i < segment_count * length; i++)
            accumulators[v][i] = (vf){0};
    for (int64_t row = 0; row < args.row_count; row++) {
        const float *y = args.y + row * args.y_row;
        int64_t offset = row * args.x_row, remaining = args.column_count;
        do {
            vf dy[MAX_FILTER_VECTORS];
            UNROLLED_FOR (int v = 0; v < vector_count; v++)
                dy[v] = vf_load(y + v * args.y_vector);
            UNROLLED_FOR (int segment = 0; segment < segment_count; segment++) {
                UNROLLED_FOR (int i = 0; i < length; i++) {
                    const vf input = vf_splat(x[segment][offset + i]);
                    UNROLLED_FOR (int v = 0; v < vector_count; v++)
                        accumulators[v][segment * length + i] =
                            vf_fma(input, dy[v], accumulators[v][segment * length + i]);
                }
            }
            prefetch_next(&args.prefetchers[0]);
            prefetch_next(&args.prefetchers[1]);
            y += args.y_column;
            offset += args.x_column;
            OPAQUE(offset);
        } while (--remaining);
    }
    memcpy(caller_args->prefetchers, args.prefetchers, sizeof args.prefetchers);
    UNROLLED_FOR (int v = 0; v < vector_count; v++)
        UNROLLED_FOR (int i = 0; i < segment_count * length; i++)
            args.partial_sums[v * args.partial_sums_step + i] += accumulators[v][i];
}

// clang-format off
#define UP_TO_1(X, length, vectors) X(length, 1, vectors)
#define UP_TO_2(X, length, vectors) UP_TO_1(X, length, vectors) X(length, 2, vectors)
#define UP_TO_3(X, length, vectors) UP_TO_2(X, length, vectors) X(length, 3, vectors)
#define UP_TO_4(X, length, vectors) UP_TO_3(X, length, vectors) X(length, 4, vectors)
#if VECTOR_REGISTERS >= 32
#define UP_TO_5(X, length, vectors) UP_TO_4(X, length, vectors) X(length, 5, vectors)
#define UP_TO_7(X, length, vectors) \
    UP_TO_5(X, length, vectors) X(length, 6, vectors) X(length, 7, vectors)
#define EACH_KERNEL(X) \
    UP_TO_7(X, 3, 1) X(3, 8, 1) X(3, 9, 1) UP_TO_7(X, 4, 1) UP_TO_5(X, 5, 1) \
    UP_TO_4(X, 7, 1) UP_TO_3(X, 9, 1) \
    UP_TO_4(X, 3, 2) UP_TO_3(X, 4, 2) UP_TO_2(X, 5, 2) UP_TO_2(X, 7, 2) UP_TO_1(X, 9, 2)
#else
#define EACH_KERNEL(X) \
    UP_TO_4(X, 3, 1) UP_TO_3(X, 4, 1) UP_TO_2(X, 5, 1) \
    UP_TO_2(X, 3, 2) UP_TO_1(X, 4, 2) UP_TO_1(X, 5, 2)
#endif
#define DEFINE(length, segments, vectors) \
    static void accumulate_##length##x##segments##x##vectors(struct few_channels_args *args) \
    { \
        accumulate_segments(args, length, segments, vectors); \
    }
#define LIST(length, segments, vectors) \
    [(length) - 1][(segments) - 1][(vectors) - 1] = accumulate_##length##x##segments##x##vectors,

EACH_KERNEL(DEFINE)
static few_channels_microkernel *const
    kernels[MAX_SEGMENT_LENGTH][MAX_CALL_SEGMENTS][MAX_FILTER_VECTORS] = {EACH_KERNEL(LIST)};
// clang-format on

few_channels_microkernel *few_channels_get_microkernel(int64_t length, int64_t segment_count,
                                                       int64_t vector_count)
{
    return kernels[length - 1][segment_count - 1][vector_count - 1];
}
