/* Template for the register-filter microkernel: a small square filter stays in registers while a
 * tile moves down the rows. Each input is loaded once for all the output rows that read it.
 *
 * The including file defines what microkernel_template.h requires, and REGISTER_FILTER_FAMILIES(X),
 * with X(taps, stride) for each family. No output may read only padding. */
#ifndef ENGINE_CPU_DEPTHWISE_REGISTER_FILTER_TEMPLATE_H
#define ENGINE_CPU_DEPTHWISE_REGISTER_FILTER_TEMPLATE_H

#include "engine/cpu/depthwise/microkernel_template.h"

constexpr int MAX_REGISTER_FILTER_TAPS = 3;
constexpr int MAX_REGISTER_FILTER_WIDTH = 7;
/* The number of output rows that read one input row, and so are accumulated at the same time. */
#define LIVE_ROW_COUNT(taps, stride) (((taps) + (stride) - 1) / (stride))

struct loop_state {
    vf weights[MAX_REGISTER_FILTER_TAPS][MAX_REGISTER_FILTER_TAPS];
    vf accumulators[MAX_REGISTER_FILTER_TAPS][MAX_REGISTER_FILTER_WIDTH]; /* the newest row first */
    const vf *bias, *limits;
    const char *x;
    char *y;
    vf *spill_buffer; /* replaces y as the destination if the epilogue is more than a clamp */
    int64_t line;
};

/* Accumulates one line of x into the accumulator rows from `newest` to `oldest`. */
KERNEL void add_input_line(struct loop_state *state, const struct depthwise_args *args, int width,
                           int taps, int stride, int phase, int newest, int oldest)
{
    const char *x = state->x;
    const int column_count = (width - 1) * stride + taps;
    UNROLLED_FOR (int i = 0; i < column_count; i++) {
        if (i > column_count - taps && __builtin_expect(i >= args->end_column, 0))
            break;
        if (i >= taps - 1 || __builtin_expect(i >= args->first_column, 1)) {
            vf input = load_x(x);
            IN_REGISTER(input);
            UNROLLED_FOR (int age = newest; age <= oldest; age++) {
                UNROLLED_FOR (int k = 0; k < taps; k++) {
                    const int t = (i - k) / stride, tap_row = age * stride + phase;
                    if (tap_row < taps && i >= k && (i - k) % stride == 0 && t < width)
                        state->accumulators[age][t] = multiply_add(
                            input, state->weights[tap_row][k], state->accumulators[age][t]);
                }
            }
        }
        x += args->x_column;
        OPAQUE(x);
    }
}

KERNEL void store_output_row(struct loop_state *state, const struct depthwise_args *args,
                             vf *accumulators, int width)
{
    if (state->spill_buffer) {
        UNROLLED_FOR (int t = 0; t < width; t++)
            *state->spill_buffer++ = accumulators[t];
        return;
    }
    if (state->limits) {
        UNROLLED_FOR (int t = 0; t < width; t++)
            accumulators[t] = clamp(accumulators[t], state->limits[0], state->limits[1]);
    }
    store_tile(accumulators, width, state->y, args->y_step.column, LANES);
    state->y += args->y_step.row;
}

/* Advances by one output row. Only the accumulator rows from `newest` to `oldest` are live. */
KERNEL void advance_row(struct loop_state *state, const struct depthwise_args *args, int width,
                        int taps, int stride, int newest, int oldest)
{
    const int live_row_count = LIVE_ROW_COUNT(taps, stride);
    UNROLLED_FOR (int t = 0; t < width; t++) {
        UNROLLED_FOR (int age = live_row_count - 1; age > 0; age--)
            if (age >= newest && age <= oldest)
                state->accumulators[age][t] = state->accumulators[age - 1][t];
        if (newest == 0)
            state->accumulators[0][t] = *state->bias;
    }
    UNROLLED_FOR (int phase = 0; phase < stride; phase++) {
        if (newest * stride + phase < taps &&
            __builtin_expect(state->line >= args->first_line && state->line < args->end_line, 1))
            add_input_line(state, args, width, taps, stride, phase, newest, oldest);
        state->line++;
        state->x += args->x_line;
    }
    if (oldest == live_row_count - 1)
        store_output_row(state, args, state->accumulators[oldest], width);
}

/* Computes `row_count` rows of one block with the weights at `w`. */
KERNEL void convolve_block(struct loop_state *state, const struct depthwise_args *args,
                           const char *w, int64_t row_count, int width, int taps, int stride)
{
    const int live_row_count = LIVE_ROW_COUNT(taps, stride);
    UNROLLED_FOR (int k = 0; k < taps * taps; k++)
        state->weights[k % taps][k / taps] =
            ((const vf *)(w + k % taps * args->w_line))[k - k % taps];
    UNROLLED_FOR (int oldest = 0; oldest < live_row_count - 1; oldest++)
        advance_row(state, args, width, taps, stride, 0, oldest);
    /* Unrolling by `live_row_count` returns the accumulators to their registers, which avoids
     * moves. */
    for (int64_t remaining = row_count - (live_row_count - 1); remaining > 0;) {
        UNROLLED_FOR (int iteration = 0; iteration < live_row_count; iteration++) {
            advance_row(state, args, width, taps, stride, 0, live_row_count - 1);
            if (__builtin_expect(--remaining == 0, 0))
                break;
        }
    }
    UNROLLED_FOR (int newest = 1; newest < live_row_count; newest++)
        advance_row(state, args, width, taps, stride, newest, live_row_count - 1);
}

/* Computes all rows and blocks. With `interleaves_blocks`, computes MIN_REGISTER_FILTER_ROWS rows
 * of every block before the next rows; the last set of rows may overlap its predecessor. */
KERNEL void run_register_filter(const struct depthwise_args *restrict args, int width, int taps,
                                int stride, bool interleaves_blocks)
{
    static const vf zero_bias[MAX_REGISTER_FILTER_BLOCKS];
    const vf limits[] = {splat(get_clamp_min(args->activation)),
                         splat(get_clamp_max(args->activation))};
    const int64_t row_count = interleaves_blocks ? MIN_REGISTER_FILTER_ROWS : args->row_count;
    const bool spills = !epilogue_is_clamp_only(args);
    const vf *bias = args->bias ? args->bias : zero_bias;
    struct loop_state state = {.limits =
                                   args->activation->kind != ACTIVATION_NONE ? limits : nullptr};
    OPAQUE(state.limits);
    for (int64_t next_row = 0; next_row < args->row_count; next_row += row_count) {
        const int64_t row = min64(next_row, args->row_count - row_count);
        const char *x = args->x + row * stride * args->x_line, *w = args->w;
        char *y = args->y + row * args->y_step.row;
        state.spill_buffer = spills ? args->accumulators : nullptr;
        for (int64_t block = 0; block < args->block_count; block++) {
            state.bias = bias + block;
            state.line = row * stride;
            state.x = x;
            state.y = y;
            convolve_block(&state, args, w, row_count, width, taps, stride);
            if (spills && !interleaves_blocks) {
                apply_patch_epilogue(
                    args, args->accumulators,
                    &(struct output_patch){block, 0, 0, 1, row_count, width, LANES});
                state.spill_buffer = args->accumulators;
            }
            x += args->x_block;
            w += args->w_block;
            y += args->y_step.block;
        }
        if (spills && interleaves_blocks)
            apply_patch_epilogue(
                args, args->accumulators,
                &(struct output_patch){0, row, 0, args->block_count, row_count, width, LANES});
    }
}

#if HAS_WIDE_REGISTER_FILTER
#define WIDE_SIZES(X, taps, stride)                                                                \
    X(taps, stride, 7, 0) X(taps, stride, 4, 0) X(taps, stride, 2, 0) X(taps, stride, 1, 0)
#else
#define WIDE_SIZES(X, taps, stride)
#endif
#define INTERLEAVED_SIZES(X, taps, stride) X(taps, stride, 2, 1) X(taps, stride, 1, 1)

#define DEFINE_KERNEL(taps, stride, size, interleaves_blocks)                                      \
    static void register_filter_##taps##_##stride##_##size##_##interleaves_blocks(                 \
        const struct depthwise_args *args)                                                         \
    {                                                                                              \
        run_register_filter(args, size, taps, stride, interleaves_blocks);                         \
    }
#define DEFINE_KERNELS(taps, stride)                                                               \
    WIDE_SIZES(DEFINE_KERNEL, taps, stride) INTERLEAVED_SIZES(DEFINE_KERNEL, taps, stride)
REGISTER_FILTER_FAMILIES(DEFINE_KERNELS)

#define LIST_KERNEL(taps, stride, size, interleaves_blocks)                                        \
    {size, register_filter_##taps##_##stride##_##size##_##interleaves_blocks},
#define LIST_WIDE_FAMILY(taps, stride) {taps, stride, {WIDE_SIZES(LIST_KERNEL, taps, stride)}},
#define LIST_INTERLEAVED_FAMILY(taps, stride)                                                      \
    {taps, stride, {INTERLEAVED_SIZES(LIST_KERNEL, taps, stride)}},
static const struct tile_family wide_families[] = {REGISTER_FILTER_FAMILIES(LIST_WIDE_FAMILY)};
static const struct tile_family interleaved_families[] = {
    REGISTER_FILTER_FAMILIES(LIST_INTERLEAVED_FAMILY){.taps = ANY, .stride = ANY}};

static bool has_register_filter(int64_t taps, int64_t stride)
{
    return find_family(interleaved_families, taps, stride)->taps != ANY;
}

static int64_t run_widest_register_filter(const struct depthwise_args *args, int64_t width)
{
    const struct tile_kernel *tile =
        find_tile(args->interleaves_blocks ? interleaved_families : wide_families, args->taps,
                  args->stride, width);
    tile->run(args);
    return tile->width;
}

#define DEPTHWISE_KERNEL_SET                                                                       \
    {run_widest_tile, run_widest_register_filter, has_specialized_tiles, has_register_filter}

#endif
