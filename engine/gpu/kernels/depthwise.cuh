/* Depthwise convolution. A thread computes a run of outputs along one axis, so that it reuses each
 * input that it loads for up to RUN_LENGTH taps. */
#include "engine/gpu/kernels/load_store.cuh"

/* Adds `tap_count` taps, at most RUN_LENGTH, to each of RUN_LENGTH sums: sum i gets input(i + j) *
 * tap(j). Taps past the last are skipped, because a zero weight would spread a NaN beyond its
 * window. */
template <int RUN_LENGTH, class Value, class Input, class Tap>
DEVICE void slide_window(compensated_sum<Value> *sums, int tap_count, Input input, Tap tap)
{
    Value window[2 * RUN_LENGTH - 1], weight[RUN_LENGTH];
    UNROLL
    for (int i = 0; i < 2 * RUN_LENGTH - 1; i++)
        window[i] = i < RUN_LENGTH - 1 + tap_count ? input(i) : 0;
    UNROLL
    for (int j = 0; j < RUN_LENGTH; j++)
        weight[j] = j < tap_count ? tap(j) : 0;
    UNROLL
    for (int j = 0; j < RUN_LENGTH; j++) {
        if (j < tap_count) {
            UNROLL
            for (int i = 0; i < RUN_LENGTH; i++)
                sums[i].partial += window[i + j] * weight[j];
        }
    }
}

template <int RUN_LENGTH, class Value> DEVICE void flush_partial_sums(compensated_sum<Value> *sums)
{
    UNROLL
    for (int i = 0; i < RUN_LENGTH; i++)
        flush_partial_sum(sums[i]);
}

/* Returns coordinates[axis] without indexing, which would make hipcc copy all the arguments to each
 * thread's stack. */
DEVICE int32_t select_coordinate(const int32_t *coordinates, int axis)
{
    return (axis == 0) * coordinates[0] + (axis == 1) * coordinates[1] +
           (axis == 2) * coordinates[2];
}

/* Returns whether the line through `p` along `axis` intersects A. */
DEVICE bool is_line_inside(const bounds &b, const loop_position &p, int axis)
{
    return is_inside(b, axis == 0 ? 0 : p.coordinate[0], axis == 1 ? 0 : p.coordinate[1],
                     axis == 2 ? 0 : p.coordinate[2]);
}

/* Returns the position of the line of iteration `index` of `args.outputs`, and sets `run_index`. */
DEVICE loop_position locate_run(const depthwise_arguments &args, int64_t index, int32_t &run_index)
{
    loop_position p = locate_iteration(loop_position{}, args.outputs, index);
    run_index = select_coordinate(p.coordinate, args.axis);
    UNROLL
    for (int axis = 0; axis < SPATIAL_RANK; axis++)
        p.coordinate[axis] =
            args.bounds.origin[axis] + (axis == args.axis ? 0 : p.coordinate[axis]);
    return p;
}

/* Adjacent threads differ on an axis other than the sliding one, so that their loads coalesce. */
template <class Element, int RUN_LENGTH> DEVICE void depthwise(const depthwise_arguments &args)
{
    typedef widened<Element> Value;
    const operands &o = args.operands;
    const int64_t index = get_block_index(o) * BLOCK_THREADS + threadIdx.x;
    if (index >= args.outputs.iteration_count)
        return;
    int32_t run_index;
    const loop_position line = locate_run(args, index, run_index);
    const int32_t first = run_index / args.output_spacing * args.output_spacing * RUN_LENGTH +
                          run_index % args.output_spacing;
    const loop_position start = advance_position(line, args.sliding_loop, first);

    const Element *a = (const Element *)o.data[SLOT_A], *b = (const Element *)o.data[SLOT_B];
    const uint32_t length = select_coordinate(args.bounds.size, args.axis);
    const int32_t input_step =
        args.output_spacing * select_coordinate(args.sliding_loop.step, args.axis);
    const int64_t a_step = args.output_spacing * args.sliding_loop.stride[SLOT_A];
    const int64_t b_step = args.tap_period * args.taps.stride[SLOT_B];
    const int32_t tap_count = (int32_t)args.taps.size;

    compensated_sum<Value> sums[RUN_LENGTH] = {};
    int window_count = 0;
    for (int64_t term = 0; term < args.terms.iteration_count; term++) {
        const loop_position row = locate_iteration(start, args.terms, term);
        if (!is_line_inside(args.bounds, row, args.axis))
            continue;
        for (int32_t phase = 0; phase < args.tap_period && phase < tap_count; phase++) {
            int32_t remaining_count =
                args.tap_period == 1 ? tap_count : (tap_count - phase - 1) / args.tap_period + 1;
            for (int32_t tap = phase; remaining_count > 0;
                 remaining_count -= RUN_LENGTH, tap += RUN_LENGTH * args.tap_period) {
                const loop_position p = advance_position(row, args.taps, tap);
                const int32_t coordinate = select_coordinate(p.coordinate, args.axis);
                slide_window<RUN_LENGTH>(
                    sums, remaining_count < RUN_LENGTH ? remaining_count : RUN_LENGTH,
                    [&](int i) -> Value {
                        return (uint32_t)(coordinate + i * input_step) < length
                                   ? widen(a[p.offset[SLOT_A] + i * a_step])
                                   : 0;
                    },
                    [&](int j) { return widen(b[p.offset[SLOT_B] + j * b_step]); });
                if (++window_count % (MAX_PARTIAL_SUM_TERMS / RUN_LENGTH) == 0)
                    flush_partial_sums<RUN_LENGTH>(sums);
            }
        }
    }
    UNROLL
    for (int i = 0; i < RUN_LENGTH; i++)
        if (first + i * args.output_spacing < args.sliding_loop.size)
            store_with_epilogue(o,
                                advance_position(start, args.sliding_loop, i * args.output_spacing),
                                sums[i].value());
}

/* Requires float32 with contiguous channels, and no dilation along the sliding axis. A thread keeps
 * a run of outputs for VECTOR_WIDTH channels in registers, and processes a line of the filter
 * TAP_COUNT taps at a time. */
template <int TAP_COUNT, int STRIDE> DEVICE void depthwise_vector(const depthwise_arguments &args)
{
    typedef floats<VECTOR_WIDTH> vector;
    constexpr int RUN_LENGTH = DEPTHWISE_RUN_LENGTH / STRIDE,
                  INPUT_COUNT = (RUN_LENGTH - 1) * STRIDE + TAP_COUNT;
    const operands &o = args.operands;
    const int64_t index = get_block_index(o) * BLOCK_THREADS + threadIdx.x;
    if (index >= args.outputs.iteration_count)
        return;
    int32_t run_index;
    const loop_position line = locate_run(args, index, run_index),
                        start = advance_position(line, args.sliding_loop, run_index * RUN_LENGTH);
    const uint32_t length = select_coordinate(args.bounds.size, args.axis);
    const int32_t first_coordinate = select_coordinate(start.coordinate, args.axis);
    /* The solver checks that offsets along a line fit in 32 bits. */
    const int32_t a_step = (int32_t)args.taps.stride[SLOT_A] / VECTOR_WIDTH;
    const int32_t b_step = (int32_t)args.taps.stride[SLOT_B] / VECTOR_WIDTH;

    vector sums[RUN_LENGTH] = {}, totals[RUN_LENGTH] = {};
    NO_UNROLL
    for (int term = 0; term < (int)args.terms.iteration_count; term++) {
        const loop_position row = locate_iteration(start, args.terms, term);
        if (!is_line_inside(args.bounds, row, args.axis))
            continue;
        const vector *a = (const vector *)((const float *)o.data[SLOT_A] + row.offset[SLOT_A]);
        const vector *b = (const vector *)((const float *)o.data[SLOT_B] + row.offset[SLOT_B]);
        NO_UNROLL
        for (int tap = 0; tap < (int)args.taps.size; tap += TAP_COUNT) {
            const int tap_count = (int)args.taps.size - tap;
            vector inputs[INPUT_COUNT];
            UNROLL
            for (int i = 0; i < INPUT_COUNT; i++)
                inputs[i] = (uint32_t)(first_coordinate + tap + i) < length ? a[(tap + i) * a_step]
                                                                            : vector{};
            /* A tap past the last is skipped, because a zero weight would spread NaN. */
            UNROLL
            for (int j = 0; j < TAP_COUNT; j++) {
                if (j > 0 && j >= tap_count)
                    continue;
                const vector weights = b[(tap + j) * b_step];
                UNROLL
                for (int i = 0; i < RUN_LENGTH * VECTOR_WIDTH; i++)
                    sums[i / VECTOR_WIDTH].element[i % VECTOR_WIDTH] +=
                        inputs[i / VECTOR_WIDTH * STRIDE + j].element[i % VECTOR_WIDTH] *
                        weights.element[i % VECTOR_WIDTH];
            }
        }
        UNROLL
        for (int i = 0; TAP_COUNT == MAX_DEPTHWISE_VECTOR_TAPS && i < RUN_LENGTH * VECTOR_WIDTH;
             i++) {
            float &sum = sums[i / VECTOR_WIDTH].element[i % VECTOR_WIDTH];
            totals[i / VECTOR_WIDTH].element[i % VECTOR_WIDTH] += sum;
            sum = 0;
        }
    }
    UNROLL
    for (int i = 0; i < RUN_LENGTH; i++)
        if (run_index * RUN_LENGTH + i < args.sliding_loop.size)
            store_floats_with_epilogue(
                o, advance_position(start, args.sliding_loop, i), args.outputs.loop[0],
                TAP_COUNT == MAX_DEPTHWISE_VECTOR_TAPS ? totals[i] : sums[i]);
}

template <class Value, int RUN_LENGTH> struct line_buffer {
    static const int OUTPUT_COUNT = DEPTHWISE_LINE_THREADS * RUN_LENGTH,
                     INPUT_COUNT = OUTPUT_COUNT + MAX_PARTIAL_SUM_TERMS;
    Value line[INPUT_COUNT + INPUT_COUNT / RUN_LENGTH], tap[MAX_PARTIAL_SUM_TERMS];

    /* A gap after each run puts the threads' windows in different banks. */
    DEVICE Value &operator[](int i)
    {
        return line[i + i / RUN_LENGTH];
    }
};

/* Requires a contiguous sliding axis and an `output_spacing` of 1. A block computes one segment of
 * a line, and stages its inputs and outputs in shared memory. */
template <class Element, int RUN_LENGTH> DEVICE void depthwise_line(const depthwise_arguments &args)
{
    typedef widened<Element> Value;
    typedef line_buffer<Value, RUN_LENGTH> memory;
    SHARED(memory, shared);
    const operands &o = args.operands;
    const int thread = threadIdx.x;
    int32_t run_index;
    const loop_position line = locate_run(args, get_block_index(o), run_index);
    const int32_t first = run_index * memory::OUTPUT_COUNT;
    const loop_position start = advance_position(line, args.sliding_loop, first);

    const Element *a = (const Element *)o.data[SLOT_A], *b = (const Element *)o.data[SLOT_B];
    const uint32_t length = select_coordinate(args.bounds.size, args.axis);
    const int32_t total_tap_count = (int32_t)args.taps.size;

    compensated_sum<Value> sums[RUN_LENGTH] = {};
    for (int64_t term = 0; term < args.terms.iteration_count; term++) {
        const loop_position row = locate_iteration(start, args.terms, term);
        if (!is_line_inside(args.bounds, row, args.axis))
            continue;
        for (int32_t phase = 0; phase < args.tap_period && phase < total_tap_count; phase++) {
            const int32_t phase_tap_count = (total_tap_count - phase - 1) / args.tap_period + 1;
            for (int32_t first_tap = 0; first_tap < phase_tap_count;
                 first_tap += MAX_PARTIAL_SUM_TERMS) {
                const int tap_count = phase_tap_count - first_tap < MAX_PARTIAL_SUM_TERMS
                                          ? phase_tap_count - first_tap
                                          : MAX_PARTIAL_SUM_TERMS;
                const loop_position p =
                    advance_position(row, args.taps, phase + first_tap * args.tap_period);
                for (int i = thread; i < memory::OUTPUT_COUNT + tap_count - 1;
                     i += DEPTHWISE_LINE_THREADS) {
                    loop_position q = advance_position(p, args.sliding_loop, i);
                    bool is_valid = (uint32_t)select_coordinate(q.coordinate, args.axis) < length;
                    shared[i] = is_valid ? widen(a[q.offset[SLOT_A]]) : 0;
                }
                for (int j = thread; j < tap_count; j += DEPTHWISE_LINE_THREADS)
                    shared.tap[j] = widen(
                        b[advance_position(p, args.taps, j * args.tap_period).offset[SLOT_B]]);
                __syncthreads();
                for (int tap = 0; tap < tap_count; tap += RUN_LENGTH)
                    slide_window<RUN_LENGTH>(
                        sums, tap_count - tap < RUN_LENGTH ? tap_count - tap : RUN_LENGTH,
                        [&](int i) { return shared[thread * RUN_LENGTH + tap + i]; },
                        [&](int j) { return shared.tap[tap + j]; });
                flush_partial_sums<RUN_LENGTH>(sums);
                __syncthreads();
            }
        }
    }
    UNROLL
    for (int i = 0; i < RUN_LENGTH; i++)
        shared[thread * RUN_LENGTH + i] = sums[i].value();
    __syncthreads();
    NO_UNROLL
    for (int i = thread; i < memory::OUTPUT_COUNT && first + i < args.sliding_loop.size;
         i += DEPTHWISE_LINE_THREADS)
        store_with_epilogue(o, advance_position(start, args.sliding_loop, i), shared[i]);
}
