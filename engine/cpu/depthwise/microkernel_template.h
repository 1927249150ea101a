/* Template for the general depthwise microkernel. The including file defines:
 *
 *   FAMILIES(X)       X(taps, stride) for each family of tiles, ending with X(ANY, ANY)
 *   Y_TYPE            the type of the output and the residual; DTYPE_I32 for any integer type
 *   SPARE_REGISTERS   the number of temporary registers that multiply_add needs
 *   load_x(source), multiply_add(a, b, c), add(a, b), splat(value), clamp(value, low, high),
 *   activate(value, activation), activate_all(vectors, count, activation) */
#ifndef ENGINE_CPU_DEPTHWISE_MICROKERNEL_TEMPLATE_H
#define ENGINE_CPU_DEPTHWISE_MICROKERNEL_TEMPLATE_H

#include "engine/cpu/depthwise/microkernel.h"
#include "engine/cpu/simd/compensated_sum.h"
#include "engine/cpu/simd/load_store.h"
#include "engine/cpu/simd/prefetch.h"

constexpr int MAX_TAPS = 7;
constexpr int MAX_WIDTH = 14;
/* Filter lines of arbitrary length are split into segments of this many taps. */
constexpr int SEGMENT_TAPS = 4;

/* Returns the number of accumulators per output. A narrow tile would be bound by latency, so it
 * accumulates odd and even taps separately. */
KERNEL int count_accumulators_per_output(int width, int taps)
{
    return taps > 3 && 2 * width <= MAX_WIDTH && 2 * width + taps < VECTOR_REGISTERS &&
                   !SPARE_REGISTERS
               ? 2
               : 1;
}

/* Accumulates `taps` taps of one line into `width` outputs, loading each column once. Columns
 * outside [first_column, end_column) are padding, and are skipped. `tests_edges_only` asserts that
 * no output reads only padding, so that only the columns near the ends need a bounds test. */
KERNEL void add_segment(vf *accumulators, int width, int taps, int stride, bool tests_edges_only,
                        const char *x, int64_t x_column, const char *w, int64_t first_column,
                        int64_t end_column)
{
    const int accumulators_per_output =
        tests_edges_only ? count_accumulators_per_output(width, taps) : 1;
    vf weights[MAX_TAPS];
    UNROLLED_FOR (int k = 0; k < taps; k++)
        weights[k] = ((const vf *)w)[k];

    const int column_count = (width - 1) * stride + taps;
    UNROLLED_FOR (int i = 0; i < column_count; i++) {
        if ((!tests_edges_only || i > column_count - taps) && __builtin_expect(i >= end_column, 0))
            break;
        if ((tests_edges_only && i >= taps - 1) || __builtin_expect(i >= first_column, 1)) {
            vf input = load_x(x);
            IN_REGISTER(input);
            UNROLLED_FOR (int k = 0; k < taps; k++) {
                const int t = (i - k) / stride + k % accumulators_per_output * width;
                if (i >= k && (i - k) % stride == 0 && (i - k) / stride < width)
                    accumulators[t] = multiply_add(input, weights[k], accumulators[t]);
            }
        }
        x += x_column;
        OPAQUE(x);
    }
}

/* Accumulates one filter line of a scatter, in which each output gets every second tap. Only the
 * (taps + 1) / 2 columns at either end may be out of bounds. */
KERNEL void add_scatter_line(vf *accumulators, int width, int taps, int lead,
                             const struct depthwise_args *args, const char *x, const char *w)
{
    vf weights[MAX_TAPS];
    UNROLLED_FOR (int k = 0; k < taps; k++)
        weights[k] = ((const vf *)w)[k];

    const int column_count = (width + lead + 1) / 2, edge_column_count = (taps + 1) / 2;
    const int64_t x_column = args->x_column;
    UNROLLED_FOR (int i = 0; i < column_count; i++) {
        if (i >= column_count - edge_column_count && __builtin_expect(i >= args->end_column, 0))
            break;
        if (i >= edge_column_count || __builtin_expect(i >= args->first_column, 1)) {
            vf input = load_x(x);
            IN_REGISTER(input);
            UNROLLED_FOR (int k = 0; k < taps; k++) {
                const int t = 2 * i + k - lead;
                if (t >= 0 && t < width)
                    accumulators[t] = multiply_add(input, weights[k], accumulators[t]);
            }
        }
        x += x_column;
        OPAQUE(x);
    }
}

/* Accumulates a filter line whose length `taps` is known only at run time. */
KERNEL void add_any_line(vf *accumulators, int width, int64_t taps, int stride,
                         const struct depthwise_args *args, const char *x, const char *w)
{
    const int64_t step = args->x_column, first_column = args->first_column,
                  end_column = args->end_column;
    int64_t k = 0;
    if (stride != ANY) {
        for (; k + SEGMENT_TAPS <= taps; k += SEGMENT_TAPS)
            add_segment(accumulators, width, SEGMENT_TAPS, stride, false, x + k * step, step,
                        w + k * VECTOR_BYTES, first_column - k, end_column - k);
        if (k + 2 <= taps) {
            add_segment(accumulators, width, 2, stride, false, x + k * step, step,
                        w + k * VECTOR_BYTES, first_column - k, end_column - k);
            k += 2;
        }
    }
    const int64_t column_stride = stride == ANY ? args->stride : stride;
    for (; k < taps; k++)
        add_segment(accumulators, width, 1, 1, false, x + k * step, step * column_stride,
                    w + k * VECTOR_BYTES, ceil_div_nonnegative(first_column - k, column_stride),
                    ceil_div_nonnegative(end_column - k, column_stride));
}

KERNEL void accumulate_tile(vf *accumulators, int width, int taps, int stride,
                            const struct depthwise_args *args, const char *row_x, const char *row_w,
                            int64_t line_count)
{
    const bool uses_compensated_sum = taps == ANY && args->uses_compensated_sum;
    vf totals[MAX_WIDTH];
    int64_t pending_tap_count = 0;
    if (uses_compensated_sum)
        memset(totals, 0, width * sizeof(vf));
    const bool is_scatter = stride < 0;
    const int accumulator_count =
        is_scatter ? width : width * count_accumulators_per_output(width, taps);
    UNROLLED_FOR (int t = 0; t < accumulator_count; t++)
        accumulators[t] = (vf){0};

    for (const struct filter_line_group *line_group = args->line_groups;
         line_group < args->line_groups + args->line_group_count; line_group++) {
        OPAQUE(args);
        if (line_group->rotates) {
            UNROLLED_FOR (int t = 0; t < accumulator_count; t++)
                accumulators[t] = vf_permute(accumulators[t], args->rotation_indices);
            for (int t = 0; uses_compensated_sum && t < width; t++)
                totals[t] = vf_permute(totals[t], args->rotation_indices);
        }
        const char *x = row_x + line_group->x, *w = row_w + line_group->w;
        for (int64_t remaining = line_count; remaining > 0; remaining--) {
            if (uses_compensated_sum &&
                (pending_tap_count += line_group->taps) > MAX_UNCOMPENSATED_TAPS) {
                pending_tap_count = line_group->taps;
                UNROLLED_FOR (int t = 0; t < width; t++)
                    vf_add_compensated(&totals[t], &accumulators[t]);
            }
            if (taps == ANY)
                add_any_line(accumulators, width, line_group->taps, stride, args, x, w);
            else if (is_scatter)
                add_scatter_line(accumulators, width, taps, taps + stride, args, x, w);
            else
                add_segment(accumulators, width, taps, stride, true, x, args->x_column, w,
                            args->first_column, args->end_column);
            x += args->x_line;
            w += is_scatter ? args->w_line : (taps == ANY ? line_group->taps : taps) * VECTOR_BYTES;
        }
    }
    UNROLLED_FOR (int t = width; t < accumulator_count; t++)
        accumulators[t - width] = add(accumulators[t - width], accumulators[t]);
    if (uses_compensated_sum) {
        UNROLLED_FOR (int t = 0; t < width; t++)
            accumulators[t] = add(totals[t], accumulators[t]);
    }
}

/* Adds the residual to the accumulators of `patch` if `adds_residual`. Otherwise applies
 * `activation` to them and stores them. */
KERNEL void visit_patch(const struct depthwise_args *args, vf *accumulators,
                        struct output_patch patch, bool adds_residual, struct activation activation)
{
    const struct output_steps step = adds_residual ? args->residual_step : args->y_step;
    char *block = (adds_residual ? (char *)args->residual : args->y) + patch.block * step.block +
                  patch.row * step.row + patch.column * step.column;
    for (int64_t b = 0; b < patch.block_count; b++, block += step.block) {
        for (int64_t r = 0; r < patch.row_count; r++) {
            char *address = block + r * step.row;
            for (int64_t t = 0; t < patch.column_count;
                 t++, address += step.column, accumulators++) {
                if (adds_residual)
                    *accumulators =
                        add(*accumulators, lanes_load(Y_TYPE, address, 0, 1, patch.word_count));
                else
                    lanes_store(Y_TYPE, address, 0, 1, patch.word_count,
                                activate(*accumulators, &activation));
            }
        }
    }
}

/* Applies the epilogue to `patch` and stores it. Not inlined, because it is too large to repeat in
 * every tile. */
[[gnu::noinline]] static void apply_patch_epilogue(const struct depthwise_args *args,
                                                   vf *accumulators,
                                                   const struct output_patch *patch)
{
    const struct activation none = {.kind = ACTIVATION_NONE};
    if (args->residual)
        visit_patch(args, accumulators, *patch, true, none);
    if (args->activation->kind == ACTIVATION_HARD_SWISH) {
        visit_patch(args, accumulators, *patch, false,
                    (struct activation){.kind = ACTIVATION_HARD_SWISH});
        return;
    }
    activate_all(accumulators, patch->block_count * patch->row_count * patch->column_count,
                 args->activation);
    visit_patch(args, accumulators, *patch, false, none);
}

KERNEL void store_tile(const vf *accumulators, int width, char *y, int64_t y_column, int word_count)
{
    UNROLLED_FOR (int t = 0; t < width; t++) {
        lanes_store(Y_TYPE, y, 0, 1, word_count, accumulators[t]);
        y += y_column;
        OPAQUE(y);
    }
}

/* Prefetches the next row's inputs and outputs. It must be inlined, because GCC removes calls to a
 * function that only prefetches. */
KERNEL void prefetch_next_row(const struct depthwise_args *args, const char *x, const char *y,
                              int width)
{
    for (int64_t line = 0; line < args->prefetch_line_count; line++) {
        const char *address = x + args->x_prefetch_offset + line * args->x_line;
        for (int64_t i = 0; i < width * args->stride; i++, address += args->x_column)
            __builtin_prefetch(address, 0, 2);
    }
    for (int t = 0; t < width; t++)
        __builtin_prefetch(y + args->y_step.row + t * args->y_step.column, 1, 2);
}

KERNEL void run_tile(const struct depthwise_args *args, int width, int taps, int stride, int64_t r,
                     int64_t block)
{
    const struct output_row *row = &args->rows[r];
    const char *x = args->x + row->x + block * args->x_block;
    if (args->prefetch_line_count)
        prefetch_next_row(args, x, args->y + r * args->y_step.row + block * args->y_step.block,
                          width);
    vf accumulators[MAX_WIDTH];
    accumulate_tile(accumulators, width, taps, stride, args, x,
                    args->w + row->w + block * args->w_block, row->line_count);
    if (args->bias) {
        UNROLLED_FOR (int t = 0; t < width; t++)
            accumulators[t] = add(accumulators[t], args->bias[row->bias + block]);
    }

    const enum activation_kind kind = args->activation->kind;
    const bool is_partial = row->word_count < LANES;
    char *y = args->y + r * args->y_step.row + block * args->y_step.block;
    if (!epilogue_is_clamp_only(args) || (is_partial && dtype_get_size(Y_TYPE) < 4)) {
        vf spilled[MAX_WIDTH];
        UNROLLED_FOR (int t = 0; t < width; t++)
            spilled[t] = accumulators[t];
        apply_patch_epilogue(args, spilled,
                             &(struct output_patch){block, r, 0, 1, 1, width, row->word_count});
        return;
    }
    if (kind != ACTIVATION_NONE) {
        const vf low = splat(get_clamp_min(args->activation));
        const vf high = splat(get_clamp_max(args->activation));
        UNROLLED_FOR (int t = 0; t < width; t++)
            accumulators[t] = clamp(accumulators[t], low, high);
    }
    if (is_partial && dtype_get_size(Y_TYPE) == 4)
        store_tile(accumulators, width, y, args->y_step.column, row->word_count);
    else
        store_tile(accumulators, width, y, args->y_step.column, LANES);
}

/* Computes row `r` of a scatter that has one line group. Its reduction is so short that the
 * branches in run_tile would dominate. */
KERNEL void scatter_row(const struct depthwise_args *restrict args, int width, int taps, int lead,
                        int64_t r)
{
    const struct output_row row = args->rows[r];
    const char *x = args->x + args->line_groups->x + row.x,
               *w = args->w + args->line_groups->w + row.w;
    char *y = args->y + r * args->y_step.row;
    const vf limits[] = {splat(get_clamp_min(args->activation)),
                         splat(get_clamp_max(args->activation))};
    const vf *active_limits = args->activation->kind != ACTIVATION_NONE ? limits : nullptr;
    OPAQUE(active_limits);
    for (int64_t block = 0; block < args->block_count; block++) {
        if (args->prefetch_line_count && block * VECTOR_BYTES % CACHE_LINE_BYTES == 0) {
            UNROLLED_FOR (int t = width; t < 2 * width; t++)
                __builtin_prefetch(y + t * args->y_step.column, 1, 3);
        }
        vf accumulators[MAX_WIDTH];
        const vf bias = args->bias ? args->bias[row.bias + block] : (vf){0};
        UNROLLED_FOR (int t = 0; t < width; t++)
            accumulators[t] = bias;
        for (int64_t line = 0; line < row.line_count; line++)
            add_scatter_line(accumulators, width, taps, lead, args, x + line * args->x_line,
                             w + line * args->w_line);
        if (active_limits) {
            UNROLLED_FOR (int t = 0; t < width; t++)
                accumulators[t] = clamp(accumulators[t], active_limits[0], active_limits[1]);
        }
        store_tile(accumulators, width, y, args->y_step.column, LANES);
        x += args->x_block;
        w += args->w_block;
        y += args->y_step.block;
    }
}

KERNEL void run_microkernel(const struct depthwise_args *args, int width, int taps, int stride)
{
    const bool is_simple_scatter =
        stride < 0 && args->line_group_count == 1 && epilogue_is_clamp_only(args);
    for (int64_t i = 0; i < args->row_count; i++) {
        const int64_t r =
            i < args->forward_row_count ? i : args->row_count - 1 - (i - args->forward_row_count);
        if (is_simple_scatter) {
            scatter_row(args, width, taps, taps + stride, r);
            continue;
        }
        for (int64_t block = 0; block < args->block_count; block++) {
            /* Reloading `args` for each tile is faster than spilling copies of its fields. */
            OPAQUE(args);
            run_tile(args, width, taps, stride, r, block);
        }
    }
}

/* A family's widest tile fills the registers with accumulators, weights and one input. */
#define MAX_FITTING_WIDTH(taps)                                                                    \
    (VECTOR_REGISTERS - 1 - SPARE_REGISTERS - ((taps) == ANY ? SEGMENT_TAPS : (taps)))
#define WIDTH(taps, size) (MAX_FITTING_WIDTH(taps) < (size) ? MAX_FITTING_WIDTH(taps) : (size))
#define SIZES(X, taps, stride)                                                                     \
    X(taps, stride, 14)                                                                            \
    X(taps, stride, 8) X(taps, stride, 7) X(taps, stride, 4) X(taps, stride, 2) X(taps, stride, 1)

#define DEFINE_TILE(taps, stride, size)                                                            \
    static void tile_##taps##_##stride##_##size(const struct depthwise_args *args)                 \
    {                                                                                              \
        run_microkernel(args, WIDTH(taps, size), taps, stride);                                    \
    }
#define DEFINE_FAMILY(taps, stride) SIZES(DEFINE_TILE, taps, stride)
FAMILIES(DEFINE_FAMILY)

#define LIST_TILE(taps, stride, size) {WIDTH(taps, size), tile_##taps##_##stride##_##size},
#define LIST_FAMILY(taps, stride) {taps, stride, {SIZES(LIST_TILE, taps, stride)}},
static const struct tile_family {
    int taps, stride;
    struct tile_kernel {
        int width;
        void (*run)(const struct depthwise_args *args);
    } tiles[6];
} families[] = {FAMILIES(LIST_FAMILY)};

static const struct tile_family *find_family(const struct tile_family *family, int64_t taps,
                                             int64_t stride)
{
    while ((family->taps != ANY && family->taps != taps) ||
           (family->stride != ANY && family->stride != stride))
        family++;
    return family;
}

static bool has_specialized_tiles(int64_t taps, int64_t stride)
{
    return find_family(families, taps, stride)->taps != ANY;
}

static const struct tile_kernel *find_tile(const struct tile_family *list, int64_t taps,
                                           int64_t stride, int64_t width)
{
    const struct tile_kernel *tile = find_family(list, taps, stride)->tiles;
    while (tile->width > width)
        tile++;
    return tile;
}

static int64_t run_widest_tile(const struct depthwise_args *args, int64_t width)
{
    const struct tile_kernel *tile = find_tile(families, args->taps, args->stride, width);
    if (args->stride > 0 && (args->uses_compensated_sum || args->first_column >= args->taps ||
                             args->end_column <= (tile->width - 1) * args->stride))
        tile = find_tile(families, ANY, args->stride, width);
    tile->run(args);
    return tile->width;
}

#endif
