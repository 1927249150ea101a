/* The kernels of a graph's operators other than convolution and matmul; engine/aux_op.h defines
 * them. Each handles WIDTH adjacent floats at a time. */
#ifndef ENGINE_GPU_KERNELS_AUX_OPS_CUH
#define ENGINE_GPU_KERNELS_AUX_OPS_CUH

#include "engine/gpu/kernels/load_store.cuh"

/* Returns NaN if either argument is NaN. */
DEVICE float get_maximum(float a, float b)
{
    return b > a || b != b ? b : a;
}

/* An output vector of a pool or a resampling. */
struct output_pixel {
    int64_t coordinate[SPATIAL_RANK];
    int64_t input_offset; /* of its batch item and first channel */
    int64_t output_offset;
};

template <int WIDTH> DEVICE output_pixel locate_pixel(const problem &p, int64_t index)
{
    const axis *out = p.view[SLOT_OUT].axis;
    output_pixel pixel;
    pixel.input_offset = pixel.output_offset =
        divmod_in_place(index, out[AXIS_C].size / WIDTH) * WIDTH;
    UNROLL
    for (int i = SPATIAL_RANK - 1; i >= 0; i--) {
        pixel.coordinate[i] =
            out[AXIS_D + i].size > 1 ? divmod_in_place(index, out[AXIS_D + i].size) : 0;
        pixel.output_offset += pixel.coordinate[i] * out[AXIS_D + i].stride;
    }
    pixel.input_offset += index * p.view[SLOT_A].axis[AXIS_N].stride;
    pixel.output_offset += index * out[AXIS_N].stride;
    return pixel;
}

/* Returns how many taps of a window that starts at `origin` are before `end`, on spatial axis i. */
DEVICE int count_taps_before(const aux_op_arguments &args, int i, int64_t origin, int64_t end)
{
    const int64_t dilation = args.problem.dilation[i];
    int64_t tap_count = end <= origin ? 0 : end - origin + dilation - 1;
    if (dilation > 1)
        divmod_in_place(tap_count, dilation);
    return (int)(tap_count < args.settings.window[i] ? tap_count : args.settings.window[i]);
}

/* The part of a pool's window that is inside the input. */
struct pool_window {
    int64_t offset, tap_count, size[SPATIAL_RANK], stride[SPATIAL_RANK];
    float divisor;
};

DEVICE pool_window clip_window(const aux_op_arguments &args, const output_pixel &pixel)
{
    const problem &p = args.problem;
    pool_window window = {pixel.input_offset, 1, {}, {}, 1};
    UNROLL
    for (int i = 0; i < SPATIAL_RANK; i++) {
        const axis &input_axis = p.view[SLOT_A].axis[AXIS_D + i];
        const int64_t origin = pixel.coordinate[i] * p.stride[i] - p.pad[i];
        const int64_t first = count_taps_before(args, i, origin, 0);
        window.size[i] = count_taps_before(args, i, origin, input_axis.size) - first;
        window.stride[i] = input_axis.stride * p.dilation[i];
        window.offset += window.size[i] ? (origin + first * p.dilation[i]) * input_axis.stride : 0;
        window.tap_count *= window.size[i];
        window.divisor *=
            (float)(args.settings.function == AUX_OP_MEAN_WITH_PADDING
                        ? count_taps_before(args, i, origin,
                                            input_axis.size + args.settings.pad_after[i])
                        : window.size[i]);
    }
    return window;
}

template <int WIDTH> struct pool_partials {
    floats<WIDTH> of_thread[BLOCK_THREADS];
};

/* Adjacent threads compute adjacent outputs, and `threads_per_reduction` threads of a block share a
 * window. */
template <int WIDTH> DEVICE void pool_pixels(const aux_op_arguments &args)
{
    /* This many loads are in flight. */
    constexpr int STEP = 3;
    SHARED(pool_partials<WIDTH>, partials);
    const operands &o = args.operands;
    const bool is_maximum = args.settings.function == AUX_OP_MAXIMUM;
    const float identity = is_maximum ? -INFINITY : 0;
    const int thread = threadIdx.x, block_width = BLOCK_THREADS / args.threads_per_reduction;
    const int64_t index = get_block_index(o) * block_width + thread % block_width;
    const output_pixel pixel =
        locate_pixel<WIDTH>(args.problem, index < args.vector_count ? index : 0);
    const pool_window window = clip_window(args, pixel);

    compensated_sum<float> sums[WIDTH];
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        sums[i] = {identity, 0};
    int64_t tap = thread / block_width, column = tap, row = 0, row_offset = window.offset;
    while (tap < window.tap_count) {
        floats<WIDTH> values[STEP];
        UNROLL
        for (int step = 0; step < STEP; step++) {
            if (column >= window.size[2] && tap < window.tap_count) {
                row = tap;
                column = divmod_in_place(row, window.size[2]);
                const int64_t height =
                    window.size[0] > 1 ? divmod_in_place(row, window.size[1]) : row;
                row_offset = window.offset + height * window.stride[1] +
                             (window.size[0] > 1 ? row * window.stride[0] : 0);
            }
            UNROLL
            for (int i = 0; i < WIDTH; i++)
                values[step].element[i] = identity;
            if (tap < window.tap_count)
                values[step] =
                    load_floats<WIDTH>(o, SLOT_A, row_offset + column * window.stride[2]);
            tap += args.threads_per_reduction;
            column += args.threads_per_reduction;
        }
        UNROLL
        for (int i = 0; i < WIDTH; i++) {
            UNROLL
            for (int step = 0; step < STEP; step++) {
                if (is_maximum)
                    sums[i].total = get_maximum(sums[i].total, values[step].element[i]);
                else
                    sums[i].partial += values[step].element[i];
            }
            if (!is_maximum)
                flush_partial_sum(sums[i]);
        }
    }

    floats<WIDTH> result;
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        result.element[i] = is_maximum ? sums[i].total : sums[i].value();
    for (int distance = BLOCK_THREADS / 2; distance >= block_width; distance /= 2) {
        if (thread >= distance && thread < 2 * distance)
            partials.of_thread[thread] = result;
        __syncthreads();
        UNROLL
        for (int i = 0; thread < distance && i < WIDTH; i++) {
            const float other = partials.of_thread[thread + distance].element[i];
            result.element[i] =
                is_maximum ? get_maximum(result.element[i], other) : result.element[i] + other;
        }
    }
    if (!is_maximum) {
        UNROLL
        for (int i = 0; i < WIDTH; i++)
            result.element[i] /= window.divisor;
    }
    if (thread < block_width && index < args.vector_count)
        store_floats(o, pixel.output_offset, result);
}

template <int WIDTH> DEVICE void resample_pixels(const aux_op_arguments &args)
{
    const operands &o = args.operands;
    const view *views = args.problem.view;
    const int64_t index = get_block_index(o) * BLOCK_THREADS + threadIdx.x;
    if (index >= args.vector_count)
        return;
    const output_pixel pixel = locate_pixel<WIDTH>(args.problem, index);
    const resample_entry *table = (const resample_entry *)o.data[SLOT_B];
    resample_entry samples[SPATIAL_RANK];
    UNROLL
    for (int i = 0; i < SPATIAL_RANK; i++) {
        samples[i] = table[pixel.coordinate[i]];
        table += views[SLOT_OUT].axis[AXIS_D + i].size;
    }
    floats<WIDTH> sums = {};
    UNROLL
    for (int corner = 0; corner < 1 << SPATIAL_RANK; corner++) {
        float weight = 1;
        int64_t offset = pixel.input_offset;
        bool is_read = true;
        UNROLL
        for (int i = 0; i < SPATIAL_RANK; i++) {
            const int next = corner >> i & 1;
            is_read &= !next || samples[i].weight != 0;
            weight *= next ? samples[i].weight : 1 - samples[i].weight;
            offset += (samples[i].low + next) * views[SLOT_A].axis[AXIS_D + i].stride;
        }
        if (!is_read)
            continue;
        const floats<WIDTH> values = load_floats<WIDTH>(o, SLOT_A, offset);
        UNROLL
        for (int i = 0; i < WIDTH; i++)
            sums.element[i] =
                corner ? sums.element[i] + weight * values.element[i] : weight * values.element[i];
    }
    store_floats(o, pixel.output_offset, sums);
}

#endif
