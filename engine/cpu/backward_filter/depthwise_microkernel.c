#include "engine/cpu/backward_filter/depthwise_microkernel.h"

constexpr int MAX_WINDOW = 7;

/* Compile-time constants. */
struct kernel_params {
    int stream_count, window_size;
    enum gradient_kernel_variant variant;
};

struct loop_state {
    vf accumulators[2][MAX_STREAMS][MAX_WINDOW], window[2][MAX_WINDOW];
    const float *x[MAX_STREAMS], *y;
    int64_t offset, pixel;
    struct prefetcher x_prefetcher, y_prefetcher;
};

/* Accumulates one pixel of every stream. With `is_edge`, skips the pixels that are out of
 * bounds. */
KERNEL void add_pixel(struct loop_state *loop, const struct depthwise_gradient_args *args,
                      const struct row_run *run, struct kernel_params params, bool is_edge)
{
    const int width = get_variant_width(params.variant);
    const bool is_rotated =
        params.variant == VARIANT_ROTATION || params.variant == VARIANT_TWO_ROTATIONS;
    UNROLLED_FOR (int v = 0; v < width; v++) {
        UNROLLED_FOR (int t = params.window_size - 1; t > 0; t--)
            loop->window[v][t] = loop->window[v][t - 1];
        if (!is_edge || params.window_size == 1 || loop->pixel < args->column_count)
            loop->window[v][0] = is_rotated
                                     ? vf_permute(vf_load(loop->y), args->rotation_indices[v])
                                     : vf_load(loop->y + (int64_t)v * LANES);
    }
    if (!is_edge && params.window_size > 1) {
        UNROLLED_FOR (int i = 0; i <= (params.variant == VARIANT_TWO_BLOCKS); i++) {
            prefetch_next(&loop->x_prefetcher);
            prefetch_next(&loop->y_prefetcher);
        }
    }
    UNROLLED_FOR (int s = 0; s < params.stream_count; s++) {
        const struct tap_stream *stream = &run->streams[s];
        if (is_edge && (uint32_t)(loop->pixel - stream->first) >= (uint32_t)stream->length)
            continue;
        vf inputs[2];
        UNROLLED_FOR (int v = 0; v < width; v++) {
            inputs[v] = v && is_rotated ? inputs[0]
                                        : vf_load(loop->x[s] + loop->offset + (int64_t)v * LANES);
            if (params.window_size > 1 || is_rotated)
                IN_REGISTER(inputs[v]);
        }
        UNROLLED_FOR (int t = 0; t < params.window_size; t++) {
            if (is_edge && params.window_size > 1 &&
                (uint64_t)(loop->pixel - t) >= (uint64_t)args->column_count)
                continue;
            UNROLLED_FOR (int v = 0; v < width; v++)
                loop->accumulators[v][s][t] =
                    vf_fma(inputs[v], loop->window[v][t], loop->accumulators[v][s][t]);
        }
    }
    loop->y += args->y_column;
    loop->offset += args->x_column;
    OPAQUE(loop->offset);
    loop->pixel++;
}

KERNEL void accumulate_run(struct depthwise_gradient_args *args, const struct row_run *run,
                           struct kernel_params params)
{
    const int width = get_variant_width(params.variant);
    struct loop_state loop;
    loop.x_prefetcher = args->x_prefetcher;
    loop.y_prefetcher = args->y_prefetcher;
    UNROLLED_FOR (int s = 0; s < params.stream_count; s++) {
        loop.x[s] = args->x + run->streams[s].offset;
        OPAQUE(loop.x[s]);
        UNROLLED_FOR (int v = 0; v < width; v++)
            UNROLLED_FOR (int t = 0; t < params.window_size; t++)
                loop.accumulators[v][s][t] = loop.window[v][t] = (vf){0};
    }
    for (int64_t row = 0; row < run->row_count; row++) {
        loop.y = args->y + (run->row + row) * args->y_row;
        loop.offset = row * args->x_row;
        loop.pixel = 0;
        while (loop.pixel < run->inner_begin)
            add_pixel(&loop, args, run, params, true);
        while (__builtin_expect(loop.pixel < run->inner_end, 1))
            add_pixel(&loop, args, run, params, false);
        while (loop.pixel < run->end)
            add_pixel(&loop, args, run, params, true);
    }
    args->x_prefetcher.address = loop.x_prefetcher.address;
    args->y_prefetcher.address = loop.y_prefetcher.address;
    const int64_t second_offset = args->second_offset, tap_step = args->tap_step;
    vf *const partial_sums = args->partial_sums;
    UNROLLED_FOR (int s = 0; s < params.stream_count; s++) {
        const struct tap_stream stream = run->streams[s];
        UNROLLED_FOR (int t = 0; t < params.window_size; t++)
            UNROLLED_FOR (int v = 0; v < width; v++)
                if (t < stream.tap_count)
                    partial_sums[stream.tap + t * tap_step + v * second_offset] +=
                        loop.accumulators[v][s][t];
    }
}

// clang-format off
#define SINGLE(X, streams, window) \
    X(streams, window, VARIANT_BLOCK) X(streams, window, VARIANT_ROTATION)
#define PAIRED(X, streams, window) \
    SINGLE(X, streams, window) \
    X(streams, window, VARIANT_TWO_BLOCKS) X(streams, window, VARIANT_TWO_ROTATIONS)
#if VECTOR_REGISTERS >= 32
#define EACH_SHAPE(X) \
    X(PAIRED, 9, 1) X(PAIRED, 3, 3) X(SINGLE, 4, 4) X(SINGLE, 5, 5) X(SINGLE, 2, 7)
#else
#define EACH_SHAPE(X) X(PAIRED, 5, 1) X(SINGLE, 3, 3) X(SINGLE, 2, 4) X(SINGLE, 1, 7)
#endif

#define DEFINE_VARIANT(streams, window, variant) \
    static void accumulate_##streams##x##window##_##variant( \
        struct depthwise_gradient_args *args, const struct row_run *run) \
    { \
        accumulate_run(args, run, (struct kernel_params){streams, window, variant}); \
    }
#define LIST_VARIANT(streams, window, variant) \
    [variant] = accumulate_##streams##x##window##_##variant,
#define DEFINE(VARIANTS, streams, window) VARIANTS(DEFINE_VARIANT, streams, window)
#define LIST(VARIANTS, streams, window) \
    {streams, window, {VARIANTS(LIST_VARIANT, streams, window)}},

EACH_SHAPE(DEFINE)
const struct gradient_kernel_shape gradient_kernel_shapes[] = {EACH_SHAPE(LIST) {0}};
// clang-format on
