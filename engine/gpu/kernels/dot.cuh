/* Computes few outputs with long reductions, each shared by many threads: bias gradients, depthwise
 * filter gradients and matrix-vector products. */
#include "engine/gpu/kernels/load_store.cuh"

template <class Value> struct wave_sums {
    Value sum[BLOCK_THREADS / MIN_WAVE_SIZE][MIN_WAVE_SIZE];
};

template <class Value> DEVICE void dot(const dot_arguments &args)
{
    SHARED(wave_sums<Value>, waves);
    const operands &o = args.operands;
    const int thread = threadIdx.x, width = args.width;
    int64_t block = get_block_index(o);
    const int64_t output =
        divmod_in_place(block, (args.outputs.iteration_count + width - 1) / width) * width +
        thread % width;
    const int64_t first = block * args.split_k.terms_per_split;
    const int64_t end = first + args.split_k.terms_per_split < args.terms.iteration_count
                            ? first + args.split_k.terms_per_split
                            : args.terms.iteration_count;
    const bool is_valid = output < args.outputs.iteration_count;
    loop_position start =
        locate_iteration(get_origin(args.bounds), args.outputs, is_valid ? output : 0);

    compensated_sum<Value> sum = {};
    for (int64_t term = first + thread / width; is_valid && term < end;
         term += BLOCK_THREADS / width) {
        loop_position p = locate_iteration(start, args.terms, term);
        if (!is_inside(args.bounds, p))
            continue;
        Value factor =
            o.dtype[SLOT_B] == DTYPE_NONE ? 1 : load_element<Value>(o, SLOT_B, p.offset[SLOT_B]);
        sum.partial += load_element<Value>(o, SLOT_A, p.offset[SLOT_A]) * factor;
        flush_partial_sum(sum);
    }

    Value value = sum.value();
    for (int mask = warpSize / 2; mask >= width; mask /= 2)
        value += shuffle_xor(value, mask);
    if (thread % warpSize < width)
        waves.sum[thread / warpSize][thread % warpSize] = value;
    __syncthreads();
    if (thread >= width || !is_valid)
        return;
    for (int wave = 1; wave < BLOCK_THREADS / warpSize; wave++)
        value += waves.sum[wave][thread];
    start.offset[SLOT_OUT] += block * args.split_k.stride;
    store_with_epilogue(o, start, value);
}
