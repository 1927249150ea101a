/* The tasks of the `fft` solver: packing the filters, overlap-save convolution, and the direct
 * fallback. */
#include <math.h>

#include "engine/cpu/fft/solver.h"
#include "engine/cpu/ops/epilogue.h"
#include "engine/cpu/simd/compensated_sum.h"
#include "engine/cpu/simd/load_store.h"

/* Bounds each output's error, relative to the L2 norms of the window and the filter: 512 rounding
 * errors cover three transforms of 2^17 points and the sum over FFT_MAX_GROUP_CHANNELS inputs. */
constexpr double ERROR_PER_NORM = 0x1p-44;
/* The maximum accepted error relative to the output, and therefore also to its sum of absolute
 * products. */
constexpr double MAX_RELATIVE_ERROR = 8e-6;

typedef struct complex_vector cv;

static cv *get_filter_spectrum(const struct bound_stage *stage, int64_t index)
{
    const struct fft *f = stage->plan->state;
    return (cv *)((char *)stage->buffer[BUFFER_PACKED] + index * f->filter_bytes);
}

static struct fft_filter *get_filter(const struct bound_stage *stage, int64_t index)
{
    const struct fft *f = stage->plan->state;
    return (struct fft_filter *)(get_filter_spectrum(stage, index) +
                                 fourier_get_spectrum_length(&f->fourier));
}

/* A 2D array of any floating-point type. `offset` and `row_step` are in elements. */
struct plane {
    const void *base;
    enum dtype dtype;
    int64_t offset, rows, columns, row_step;
};

static struct plane get_input_plane(const struct bound_stage *stage, int64_t image, int64_t channel)
{
    const struct view *x = problem_get_x(&stage->plan->problem);
    return (struct plane){stage->buffer[SLOT_A],
                          x->dtype,
                          get_region_offset(x, &(struct region){.image = image}, channel),
                          x->axis[AXIS_H].size,
                          x->axis[AXIS_W].size,
                          x->axis[AXIS_H].stride};
}

/* Returns the indices below `count` whose elements, from (row, column) on, are inside `plane`. */
KERNEL struct span find_inside(const struct plane *plane, int64_t row, int64_t column,
                               int64_t count)
{
    if (row < 0 || row >= plane->rows)
        return (struct span){0, 0};
    return (struct span){max64(-column, 0), min64(plane->columns - column, count)};
}

/* Copies `count` elements from (row, column) on, with zeros for those outside the plane, and may
 * write LANES - 1 more zeros. Adds their squares to `sum_of_squares`, and sets lanes of `fractions`
 * for those that are not integers. */
KERNEL void stage_row(vd *destination, const struct plane *x, enum dtype dtype, int64_t row,
                      int64_t column, int64_t count, vd *sum_of_squares, vi *fractions)
{
    const float rounding_constant = 0x1.8p23F;
    const struct span inside = find_inside(x, row, column, count);
    if (inside.end - inside.begin < count)
        memset(destination, 0, (size_t)count * sizeof(double));
    for (int64_t i = inside.begin; i < inside.end; i += LANES) {
        const vf value = lanes_load(dtype, x->base, x->offset + row * x->row_step + column + i, 1,
                                    inside.end - i);
        vd halves[2];
        vd_widen(value, halves);
        UNROLLED_FOR (int64_t half = 0; half < 2; half++)
            memcpy((double *)destination + i + half * DOUBLE_LANES, &halves[half], sizeof(vd));
        *sum_of_squares += halves[0] * halves[0] + halves[1] * halves[1];
        *fractions |= value + rounding_constant - rounding_constant != value;
    }
}

/* Fills the real parts of `tile`, or the imaginary ones if `part` is 1, with the window of `x` that
 * starts at (row, column), and adds it to `stats`. Part 0 must be filled first. */
static void stage_window(const struct fft *f, vd *tile, int part, const struct plane *x,
                         int64_t row, int64_t column, struct fft_operand_stats *stats)
{
    const struct plane local_x = *x;
    const int64_t columns = f->fourier.columns;
    vd sum_of_squares = {}, *destination = tile + part * columns / DOUBLE_LANES;
    vi fractions = {};
    for (int64_t r = 0; r < f->fourier.rows; r++, destination += fourier_get_pitch(&f->fourier)) {
        if (local_x.dtype == DTYPE_F32)
            stage_row(destination, &local_x, DTYPE_F32, row, column, columns, &sum_of_squares,
                      &fractions);
        else
            stage_row(destination, &local_x, local_x.dtype, row, column, columns, &sum_of_squares,
                      &fractions);
        row += f->is_folded ? 0 : 1;
        column += f->is_folded ? columns : 0;
    }
    for (int lane = 0; lane < DOUBLE_LANES; lane++)
        stats->sum_of_squares += sum_of_squares[lane];
    stats->is_integer &= !vi_any(fractions);
}

void fft_pack_filters(const struct bound_stage *stage, int64_t task, void *scratch)
{
    const struct problem *p = &stage->plan->problem;
    const struct fft *f = stage->plan->state;
    const struct axis *w = problem_get_w(p)->axis;
    const int64_t filters_per_group = f->output_count * f->input_count,
                  count = w[FILTER_G].size * filters_per_group;
    const int64_t rows = w[FILTER_H].size, columns = w[FILTER_W].size;
    const int64_t length = fourier_get_spectrum_length(&f->fourier);
    for (int64_t i = get_task_begin(task, stage->task_count, count);
         i < get_task_begin(task + 1, stage->task_count, count); i++) {
        struct fft_filter *filter = get_filter(stage, i);
        const int64_t offset =
            axis_get_offset(&w[FILTER_G], i / filters_per_group) +
            axis_get_offset(&w[FILTER_O], i % filters_per_group / f->input_count) +
            axis_get_offset(&w[FILTER_I], i % f->input_count);
        for (int64_t r = 0; r < rows; r++)
            for (int64_t c = 0; c < columns; c += LANES)
                vf_store_up_to(filter->taps + r * columns + c,
                               lanes_load(problem_get_w(p)->dtype, stage->buffer[SLOT_B],
                                          offset + r * w[FILTER_H].stride + c * w[FILTER_W].stride,
                                          w[FILTER_W].stride, columns - c),
                               columns - c);
        const struct plane parts[] = {{filter->taps, DTYPE_F32, 0, rows, columns, columns}, {0}};
        filter->stats = (struct fft_operand_stats){.is_integer = true};
        for (int part = 0; part < 2; part++)
            stage_window(f, scratch, part, &parts[part], 0, 0, &filter->stats);
        cv *spectrum = get_filter_spectrum(stage, i);
        fourier_forward(&f->fourier, scratch, spectrum);
        const double scale = 1 / (double)(f->fourier.rows * f->fourier.columns);
        for (int64_t k = 0; k < length; k++)
            spectrum[k] = (cv){spectrum[k].re * scale, spectrum[k].im * scale};
    }
}

/* Returns the outputs in row `row` of a window's tile, which may be none. */
static struct region get_output_row(const struct fft *f, struct region window, int64_t row)
{
    if (f->is_folded) {
        window.first[2] += row * f->fourier.columns;
        window.size[2] = min64(window.size[2] - row * f->fourier.columns, f->fourier.columns);
    } else {
        window.first[1] += row;
        window.size[2] = row < window.size[1] ? window.size[2] : 0;
    }
    return window;
}

/* Applies the epilogue to `sums`, and stores them as the first row of `region`. */
static void write_row(const struct bound_stage *stage, const struct region *region, int64_t channel,
                      vf *sums)
{
    const struct problem *p = &stage->plan->problem;
    struct strided_row rows[SLOT_COUNT] = {};
    for (int slot = SLOT_BIAS; slot <= SLOT_OUT; slot++) {
        const struct view *view = &p->view[slot];
        if (view->dtype)
            rows[slot] = (struct strided_row){(char *)stage->buffer[slot] +
                                                  get_region_offset(view, region, channel) *
                                                      dtype_get_size(view->dtype),
                                              view->dtype, view->axis[AXIS_W].stride};
    }
    epilogue_apply_row(&(struct epilogue_operands){&p->activation,
                                                   region->size[2],
                                                   {sums, DTYPE_F32, 1},
                                                   rows[SLOT_BIAS],
                                                   rows[SLOT_RESIDUAL],
                                                   rows[SLOT_OUT]});
}

/* How the results of one inverse transform are checked. */
struct accuracy_check {
    /* Added and then subtracted. If the exact results are integers, this rounds to them. */
    double rounding_constant;
    float min_magnitude; /* of a result that is accepted; NaN if none is */
};

static struct accuracy_check get_accuracy_check(const struct bound_stage *stage,
                                                const struct fft_operand_stats *inputs,
                                                int64_t channel)
{
    const struct fft *f = stage->plan->state;
    double max_error = 0;
    bool is_integer = true;
    for (int64_t i = 0; i < f->input_count; i++) {
        const struct fft_operand_stats *filter =
            &get_filter(stage, channel * f->input_count + i)->stats;
        max_error += ERROR_PER_NORM * sqrt(inputs[i].sum_of_squares * filter->sum_of_squares);
        is_integer &= inputs[i].is_integer && filter->is_integer;
    }
    if (is_integer && max_error < 0.25)
        return (struct accuracy_check){.rounding_constant = 0x1.8p52};
    const float min_magnitude = (float)(max_error / MAX_RELATIVE_ERROR);
    return (struct accuracy_check){.min_magnitude = isfinite(min_magnitude) ? min_magnitude : NAN};
}

/* Rounds `length` results to float32 in `sums`, which may alias `results`, and sets the flag of
 * each segment that fails `check`. */
KERNEL void check_row(const vd *results, int64_t length, struct accuracy_check check, vf *sums,
                      char *flags)
{
    for (int64_t first = 0; first < length; first += FFT_SEGMENT_LENGTH) {
        vi rejected = {};
        for (int64_t i = first; i < min64(first + FFT_SEGMENT_LENGTH, length);
             i += LANES, results += 2) {
            const vf sum =
                vd_narrow(results[0] + check.rounding_constant - check.rounding_constant,
                          results[1] + check.rounding_constant - check.rounding_constant);
            rejected |=
                ~(vf_abs(sum) >= check.min_magnitude) & (vi_lane_indices() < (int32_t)(length - i));
            *sums++ = sum;
        }
        *flags++ = (char)vi_any(rejected);
    }
}

static void write_window(const struct bound_stage *stage, vd *results, int64_t window,
                         int64_t channel, struct accuracy_check check)
{
    const struct problem *p = &stage->plan->problem;
    const struct fft *f = stage->plan->state;
    const struct view *y = problem_get_y(p);
    const struct region region = get_tile_region(p, &f->grid, window);
    const bool has_no_epilogue = y->dtype == DTYPE_F32 && !problem_has_operand(p, SLOT_BIAS) &&
                                 !problem_has_operand(p, SLOT_RESIDUAL) &&
                                 p->activation.kind == ACTIVATION_NONE;
    char *flags = (char *)stage->buffer[BUFFER_WORKSPACE] +
                  (channel * f->grid.count + window) * f->flags_per_window;
    memset(flags, 0, (size_t)f->flags_per_window);
    for (int64_t r = 0;;
         r++, results += fourier_get_pitch(&f->fourier), flags += f->segments_per_row) {
        const struct region row = get_output_row(f, region, r);
        if (row.size[2] <= 0)
            return;
        vf *sums = (vf *)results;
        check_row(results, row.size[2], check, sums, flags);
        if (!has_no_epilogue) {
            write_row(stage, &row, channel, sums);
            continue;
        }
        float *destination = (float *)stage->buffer[SLOT_OUT] + get_region_offset(y, &row, channel);
        for (int64_t i = 0; i < row.size[2]; i += LANES)
            vf_store_up_to(destination + i, *sums++, row.size[2] - i);
    }
}

static void convolve_unit(const struct bound_stage *stage, int64_t unit, cv *spectra)
{
    const struct problem *p = &stage->plan->problem;
    const struct fft *f = stage->plan->state;
    const struct fourier *fourier = &f->fourier;
    const int64_t pair = unit % f->pair_count, range = unit / f->pair_count % f->output_range_count,
                  group = unit / f->pair_count / f->output_range_count;
    const int64_t pairs_per_image = ceil_div(f->windows_per_image, 2),
                  image = pair / pairs_per_image,
                  window = image * f->windows_per_image + pair % pairs_per_image * 2,
                  window_count = min64((image + 1) * f->windows_per_image - window, 2);
    const int64_t length = fourier_get_spectrum_length(fourier),
                  step = fourier_get_buffer_length(fourier);
    const struct region regions[] = {get_tile_region(p, &f->grid, window),
                                     get_tile_region(p, &f->grid, window + window_count - 1)};

    struct fft_operand_stats stats[FFT_MAX_GROUP_CHANNELS];
    for (int64_t input = 0; input < f->input_count; input++) {
        vd *tile = fourier_get_tile(fourier, spectra + input * step);
        stats[input] = (struct fft_operand_stats){.is_integer = true};
        for (int part = 0; part < 2; part++) {
            const struct plane x =
                part < window_count ? get_input_plane(stage, image, group * f->input_count + input)
                                    : (struct plane){};
            stage_window(f, tile, part, &x, get_window_origin(p, 1, regions[part].first[1]),
                         get_window_origin(p, 2, regions[part].first[2]), &stats[input]);
        }
        fourier_forward(fourier, tile, spectra + input * step);
    }

    cv *product = fft_multiplies_in_place(f) ? spectra : spectra + f->input_count * step;
    vd *tile = fourier_get_tile(fourier, product);
    const int64_t end = get_task_begin(range + 1, f->output_range_count, f->output_count);
    for (int64_t output = get_task_begin(range, f->output_range_count, f->output_count);
         output < end; output++) {
        const int64_t channel = group * f->output_count + output;
        for (int64_t input = 0; input < f->input_count; input++) {
            const cv *x = spectra + input * step,
                     *w = get_filter_spectrum(stage, channel * f->input_count + input);
            for (int64_t k = 0; k < length; k++) {
                const cv channel_product = complex_multiply(x[k], w[k], true);
                product[k] =
                    input == 0 ? channel_product : complex_add(product[k], channel_product);
            }
        }
        fourier_inverse(fourier, product, tile);
        const struct accuracy_check check = get_accuracy_check(stage, stats, channel);
        for (int part = 0; part < window_count; part++)
            write_window(stage, tile + part * fourier->columns / DOUBLE_LANES, window + part,
                         channel, check);
    }
}

void fft_convolve(const struct bound_stage *stage, int64_t task, void *scratch)
{
    const struct fft *f = stage->plan->state;
    const int64_t end = get_task_begin(task + 1, stage->task_count, f->unit_count);
    for (int64_t unit = get_task_begin(task, stage->task_count, f->unit_count); unit < end; unit++)
        convolve_unit(stage, unit, scratch);
}

/* Accumulates `tap_count` taps, at most CPU_MAX_RUN_TERMS, into a segment whose first input is at
 * (row, column). */
KERNEL void add_taps(vf *accumulators, const struct plane *x, int64_t row, int64_t column,
                     const float *taps, int64_t tap_count)
{
    const int64_t count = tap_count + FFT_SEGMENT_LENGTH - 1,
                  offset = x->offset + row * x->row_step + column;
    const struct span inside = find_inside(x, row, column, count);
    if (inside.begin >= inside.end)
        return;
    float staged[CPU_MAX_RUN_TERMS + FFT_SEGMENT_LENGTH + LANES];
    const float *inputs = staged;
    if (x->dtype == DTYPE_F32 && inside.end - inside.begin == count) {
        inputs = (const float *)x->base + offset;
    } else {
        memset(staged, 0, (size_t)count * sizeof *staged);
        for (int64_t i = inside.begin; i < inside.end; i += LANES)
            vf_store(staged + i, lanes_load(x->dtype, x->base, offset + i, 1, inside.end - i));
    }
    for (int64_t k = 0; k < tap_count; k++) {
        UNROLLED_FOR (int64_t v = 0; v < FFT_SEGMENT_VECTORS; v++)
            accumulators[v] =
                vf_fma(vf_load(inputs + k + v * LANES), vf_splat(taps[k]), accumulators[v]);
    }
}

static void recompute_segment(const struct bound_stage *stage, int64_t flag_index)
{
    const struct problem *p = &stage->plan->problem;
    const struct fft *f = stage->plan->state;
    const int64_t segment = flag_index % f->flags_per_window,
                  window = flag_index / f->flags_per_window % f->grid.count,
                  channel = flag_index / f->flags_per_window / f->grid.count,
                  first = segment % f->segments_per_row * FFT_SEGMENT_LENGTH,
                  width = get_filter_size(p, 2);
    struct region region =
        get_output_row(f, get_tile_region(p, &f->grid, window), segment / f->segments_per_row);
    region.first[2] += first;
    region.size[2] = min64(region.size[2] - first, FFT_SEGMENT_LENGTH);

    vf totals[FFT_SEGMENT_VECTORS] = {}, accumulators[FFT_SEGMENT_VECTORS] = {};
    int64_t pending_tap_count = 0;
    for (int64_t input = 0; input < f->input_count; input++) {
        const struct plane x = get_input_plane(stage, region.image,
                                               channel / f->output_count * f->input_count + input);
        const float *taps = get_filter(stage, channel * f->input_count + input)->taps;
        for (int64_t r = 0; r < get_filter_size(p, 1); r++, taps += width) {
            for (int64_t k = 0; k < width; k += CPU_MAX_RUN_TERMS) {
                const int64_t tap_count = min64(width - k, CPU_MAX_RUN_TERMS);
                if ((pending_tap_count += tap_count) > CPU_MAX_RUN_TERMS) {
                    pending_tap_count = tap_count;
                    UNROLLED_FOR (int v = 0; v < FFT_SEGMENT_VECTORS; v++)
                        vf_add_compensated(&totals[v], &accumulators[v]);
                }
                add_taps(accumulators, &x, get_window_origin(p, 1, region.first[1]) + r,
                         get_window_origin(p, 2, region.first[2]) + k, taps + k, tap_count);
            }
        }
    }
    vf results[FFT_SEGMENT_VECTORS];
    UNROLLED_FOR (int v = 0; v < FFT_SEGMENT_VECTORS; v++)
        results[v] = totals[v] + accumulators[v];
    write_row(stage, &region, channel, results);
}

void fft_recompute_flagged(const struct bound_stage *stage, int64_t task, void *)
{
    const struct fft *f = stage->plan->state;
    const int64_t count = problem_get_y(&stage->plan->problem)->axis[AXIS_C].size * f->grid.count *
                          f->flags_per_window;
    const char *flags = stage->buffer[BUFFER_WORKSPACE],
               *end = flags + get_task_begin(task + 1, stage->task_count, count);
    for (const char *flag = flags + get_task_begin(task, stage->task_count, count);
         (flag = memchr(flag, 1, (size_t)(end - flag))); flag++)
        recompute_segment(stage, flag - flags);
}
