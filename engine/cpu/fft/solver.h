/* The `fft` solver: convolution with long 1D or 2D filters by overlap-save, on planar operands and
 * in double precision. Each complex transform processes two windows of one image, as its real and
 * imaginary parts.
 *
 * A transform distributes its rounding errors, and any NaN or infinity, over all its outputs.
 * Outputs that may exceed the error bound are flagged, and a second stage recomputes them
 * directly. */
#ifndef ENGINE_CPU_FFT_SOLVER_H
#define ENGINE_CPU_FFT_SOLVER_H

#include "engine/cpu/conv_tiling.h"
#include "engine/cpu/device.h"
#include "engine/cpu/fft/fft.h"

#define fft_pack_filters ISA_NAME(fft_pack_filters)
#define fft_convolve ISA_NAME(fft_convolve)
#define fft_recompute_flagged ISA_NAME(fft_recompute_flagged)

constexpr int FFT_MAX_GROUP_CHANNELS = 128;
/* One flag covers a segment of this many vectors in one row of a window's outputs. */
constexpr int FFT_SEGMENT_VECTORS = 4;
constexpr int FFT_SEGMENT_LENGTH = FFT_SEGMENT_VECTORS * LANES;

struct fft {
    struct fourier fourier;
    bool is_folded;
    struct tile_grid grid;             /* one region is one window's outputs */
    int64_t input_count, output_count; /* channels per group */
    /* A unit is a pair of windows and a range of one group's output channels. */
    int64_t windows_per_image, pair_count, output_range_count, unit_count;
    int64_t filter_bytes; /* of one packed filter: its spectrum and a struct fft_filter */
    /* The workspace holds one flag byte for each [channel][window][row][segment]. */
    int64_t segments_per_row, flags_per_window;
};

/* The statistics of one operand of a transform that bound its error. */
struct fft_operand_stats {
    double sum_of_squares;
    bool is_integer; /* whether every value is an integer */
};

struct fft_filter {
    struct fft_operand_stats stats;
    float taps[];
};

/* Returns whether the product of spectra may overwrite the first input's spectrum, because no other
 * output needs it. */
static inline bool fft_multiplies_in_place(const struct fft *f)
{
    return f->output_range_count == f->output_count;
}

/* The stages, defined in driver.c. */
task_function fft_pack_filters, fft_convolve, fft_recompute_flagged;

#endif
