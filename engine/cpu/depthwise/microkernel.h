/* Microkernels for convolutions with no reduction across lanes: depthwise, planar and channel-wise.
 *
 * A tile is a few output vectors along one spatial axis, which share their inputs in registers. One
 * microkernel call repeats a tile over rows and blocks. The solver chooses the tile's axis, and
 * whether lanes are channels or pixels. The register-filter variant keeps a small square filter in
 * registers, so that rows share their inputs too. All steps and offsets are in bytes. */
#ifndef ENGINE_CPU_DEPTHWISE_MICROKERNEL_H
#define ENGINE_CPU_DEPTHWISE_MICROKERNEL_H

#include <math.h>

#include "engine/cpu/conv_tiling.h"
#include "engine/cpu/simd/simd.h"

constexpr int64_t VECTOR_BYTES = (int64_t)sizeof(vf);
/* A longer reduction is split into runs of at most this many taps, which are added with
 * compensation. The value leaves a margin below CPU_MAX_SUM_DEPTH. */
constexpr int MAX_UNCOMPENSATED_TAPS = 160;
/* Wildcard for a tap count or a stride. */
constexpr int ANY = 0;
/* Stride values that select backward data of stride 2, which scatters each input column: tap k of
 * column i is added to output 2 * i + k - lead, where lead is taps - 1 or taps - 2. */
enum { SCATTER_FROM_LAST_TAP = -1, SCATTER_FROM_PENULTIMATE_TAP = -2 };
/* With fewer registers, register-filter tiles are too narrow to beat the general microkernel, so
 * only the variant that interleaves blocks is built. */
#define HAS_WIDE_REGISTER_FILTER (VECTOR_REGISTERS >= 32)
constexpr int MIN_REGISTER_FILTER_ROWS = 2;
constexpr int MAX_REGISTER_FILTER_BLOCKS = 256 / LANES;

/* One row of tiles. A filter line is a run of taps along the tile's axis, with one weight vector
 * per tap. Each filter_line_group adds `line_count` lines to the row. */
struct output_row {
    int64_t x, w, line_count;
    int32_t bias;       /* index into the bias, in vectors */
    int32_t word_count; /* valid 32-bit lanes in each output vector */
};

/* The filter lines of one slice and one input plane, as offsets into x and the weights. */
struct filter_line_group {
    int64_t x, w;
    int32_t taps; /* per line; at most MAX_UNCOMPENSATED_TAPS */
    bool rotates; /* rotate the accumulators by one lane before this group */
};

struct depthwise_args {
    vi rotation_indices; /* the source lane of each lane */
    const char *x, *w;
    char *y;
    const char *residual; /* optional */
    const vf *bias;       /* optional */
    const struct activation *activation;

    const struct output_row *rows;
    const struct filter_line_group *line_groups;
    int64_t row_count, line_group_count, block_count;
    int64_t forward_row_count; /* the remaining rows run in reverse order */

    /* Tap k of output t reads column t * stride + k. Only columns in [first_column, end_column)
     * exist. `taps` is ANY if it differs between line groups. */
    int64_t taps, stride, first_column, end_column;
    bool uses_compensated_sum;

    /* For operands that exceed the caches, each tile prefetches the next row's outputs, and this
     * many input lines from `x_prefetch_offset` on. */
    int64_t prefetch_line_count, x_prefetch_offset;

    /* The register-filter kernel uses neither `rows` nor `line_groups`. Tap k of row r reads
     * line r * stride + k, and only lines in [first_line, end_line) exist. The weights of tap k
     * start at k * w_line, and are one filter row apart. `accumulators` must hold all outputs of
     * the call. */
    int64_t first_line, end_line;
    int64_t w_line; /* for a scatter, also the step between the weights of lines */
    vf *accumulators;
    bool interleaves_blocks; /* switch blocks every MIN_REGISTER_FILTER_ROWS rows */

    int64_t x_column, x_line, x_block, w_block;
    struct output_steps {
        int64_t column, row, block;
    } y_step, residual_step;
};

/* Computes the widest tile that has at most `width` outputs, and returns its width. */
typedef int64_t depthwise_microkernel(const struct depthwise_args *args, int64_t width);

/* A subset of a call's outputs, whose accumulators are stored as [block][row][column]. */
struct output_patch {
    int64_t block, row, column, block_count, row_count, column_count;
    int word_count;
};

/* Returns whether the epilogue is at most a clamp, which tiles apply in registers. */
static inline bool epilogue_is_clamp_only(const struct depthwise_args *args)
{
    return !args->residual && args->activation->kind <= ACTIVATION_CLAMP;
}

static inline float get_clamp_min(const struct activation *activation)
{
    return activation->kind == ACTIVATION_CLAMP  ? activation->alpha
           : activation->kind == ACTIVATION_RELU ? 0
                                                 : -INFINITY;
}

static inline float get_clamp_max(const struct activation *activation)
{
    return activation->kind == ACTIVATION_CLAMP ? activation->beta : INFINITY;
}

/* The microkernels for one output type. Floating-point ones read x in that type and accumulate in
 * f32. Integer ones read int8 and accumulate in the output type, with wraparound. Weights and bias
 * have the accumulators' type. */
struct depthwise_kernel_set {
    depthwise_microkernel *run, *run_register_filter;
    bool (*has_specialized_tiles)(int64_t taps, int64_t stride);
    bool (*has_register_filter)(int64_t taps, int64_t stride);
};

#define depthwise_get_kernels ISA_NAME(depthwise_get_kernels)
const struct depthwise_kernel_set *depthwise_get_kernels(enum dtype output);

static inline enum dtype get_accumulator_dtype(enum dtype output)
{
    return dtype_is_integer(output) ? output : DTYPE_F32;
}

/* Returns a vector of type `vector_dtype` filled with `count` channels of a filter or a bias,
 * repeated as needed. Channel 0 is at element `offset` of `base`. Lane 0 gets
 * channel `first + skipped`. */
#define depthwise_load_channels ISA_NAME(depthwise_load_channels)
vf depthwise_load_channels(enum dtype vector_dtype, const void *base, enum dtype dtype,
                           int64_t offset, const struct axis *channels, int64_t first,
                           int64_t count, int64_t skipped);

/* Computes region `y` from region `x` with `microkernel`, in tiles along spatial axis `axis`. On
 * entry, `args` must point at the start of each region, with the column steps of adjacent pixels.
 * Overwrites the stride, the column bounds and the pointers in `args`. */
#define depthwise_convolve_region ISA_NAME(depthwise_convolve_region)
void depthwise_convolve_region(depthwise_microkernel *microkernel, struct depthwise_args *args,
                               const struct problem *p, int axis, const struct region *x,
                               const struct region *y);

/* Computes region `y` of backward data of stride 2 from region `x`, in tiles along its rows. */
#define depthwise_scatter_region ISA_NAME(depthwise_scatter_region)
void depthwise_scatter_region(depthwise_microkernel *microkernel, const struct depthwise_args *args,
                              const struct problem *p, const struct region *x,
                              const struct region *y);

/* Returns the fraction of the peak multiply-add rate that tiles reach on lines of `taps` taps.
 */
static inline double depthwise_estimate_efficiency(enum dtype output, int64_t taps, int64_t stride,
                                                   bool uses_compensated_sum)
{
    if (!uses_compensated_sum && depthwise_get_kernels(output)->has_specialized_tiles(taps, stride))
        return taps > 3 ? 0.95 : 0.85;
    return taps < 4 || stride > 2 ? 0.35 : 0.7;
}

/* Returns the slowdown factor of tiles on an axis with only `output_count` outputs, which
 * `dilation` splits into separate tiles. A narrow tile is bound by the multiply-add latency. */
static inline double depthwise_estimate_narrow_slowdown(int64_t output_count, int64_t dilation)
{
    return fmax(8 / (double)ceil_div(output_count, dilation), 1);
}

#endif
