/* Reductions, norms and softmax of contiguous rows, WIDTH adjacent floats at a time. */
#include "engine/gpu/kernels/aux_ops.cuh"

typedef float wave_results[BLOCK_THREADS / MIN_WAVE_SIZE];

/* Returns to every thread of the block the sum of all their values, or the largest. */
DEVICE float reduce_across_block(wave_results &waves, int thread_count, float value,
                                 bool is_maximum)
{
    for (int mask = warpSize / 2; mask; mask /= 2) {
        float other = shuffle_xor(value, mask);
        value = is_maximum ? get_maximum(value, other) : value + other;
    }
    __syncthreads();
    if (threadIdx.x % warpSize == 0)
        waves[threadIdx.x / warpSize] = value;
    __syncthreads();
    value = waves[0];
    for (int wave = 1; wave < thread_count / warpSize; wave++)
        value = is_maximum ? get_maximum(value, waves[wave]) : value + waves[wave];
    return value;
}

/* A block of `threads_per_reduction` threads reduces one row. Its later passes read from the
 * cache. */
template <int WIDTH> DEVICE void reduce_rows(const aux_op_arguments &args)
{
    SHARED(wave_results, waves);
    const operands &o = args.operands;
    const view *views = args.problem.view;
    const aux_op_function function = args.settings.function;
    const int64_t length = views[SLOT_A].axis[1].size;
    const int64_t input_offset = get_block_index(o) * views[SLOT_A].axis[0].stride;
    const int64_t output_offset = get_block_index(o) * views[SLOT_OUT].axis[0].stride;
    const auto visit_row = [&](auto visit) {
        for (int64_t i = threadIdx.x * WIDTH; i < length; i += args.threads_per_reduction * WIDTH)
            visit(i, load_floats<WIDTH>(o, SLOT_A, input_offset + i));
    };
    const auto sum_row = [&](auto transform) {
        compensated_sum<float> sum = {};
        visit_row([&](int64_t, floats<WIDTH> x) {
            UNROLL
            for (int i = 0; i < WIDTH; i++)
                sum.partial += transform(x.element[i]);
            flush_partial_sum(sum);
        });
        return reduce_across_block(waves, args.threads_per_reduction, sum.value(), false);
    };

    float center = 0;
    if (ROW_NEEDS_MAXIMUM(function)) {
        center = -INFINITY;
        visit_row([&](int64_t, floats<WIDTH> x) {
            UNROLL
            for (int i = 0; i < WIDTH; i++)
                center = get_maximum(center, x.element[i]);
        });
        center = reduce_across_block(waves, args.threads_per_reduction, center, true);
    } else if (function != AUX_OP_RMS_NORM) {
        center = sum_row([](float x) { return x; }) / (function == AUX_OP_ADD ? 1 : (float)length);
    }
    if (ROW_HAS_ONE_OUTPUT(function)) {
        if (threadIdx.x == 0)
            store_floats<1>(o, output_offset, {{center}});
        return;
    }
    const float sum = sum_row([&](float x) {
        return ROW_NEEDS_MAXIMUM(function) ? expf(x - center) : (x - center) * (x - center);
    });
    /* A log-softmax subtracts it. */
    const float factor = function == AUX_OP_LOG_SOFTMAX ? logf(sum)
                         : function == AUX_OP_SOFTMAX
                             ? 1 / sum
                             : 1 / sqrtf(sum / (float)length + args.settings.alpha);
    visit_row([&](int64_t column, floats<WIDTH> x) {
        floats<WIDTH> scale = {}, bias = {};
        if (o.dtype[SLOT_B] != DTYPE_NONE)
            scale = load_floats<WIDTH>(o, SLOT_B, column);
        if (o.dtype[SLOT_BIAS] != DTYPE_NONE)
            bias = load_floats<WIDTH>(o, SLOT_BIAS, column);
        UNROLL
        for (int i = 0; i < WIDTH; i++) {
            const float centered = x.element[i] - center;
            x.element[i] = function == AUX_OP_LOG_SOFTMAX
                               ? centered - factor
                               : (function == AUX_OP_SOFTMAX ? expf(centered) : centered) * factor;
            if (o.dtype[SLOT_B] != DTYPE_NONE)
                x.element[i] *= scale.element[i];
            if (o.dtype[SLOT_BIAS] != DTYPE_NONE)
                x.element[i] += bias.element[i];
        }
        store_floats(o, output_offset + column, x);
    });
}
