/* Plans an FFT convolution: chooses the transform size and the units of work. */
#include "engine/cpu/fft/solver.h"

#include <math.h>

/* Filter spectra of this total size are read entirely from main memory. */
constexpr double UNCACHED_SPECTRA_BYTES = 48e6;
constexpr int MIN_TAP_COUNT = 32;
constexpr int64_t MAX_POINTS = 1 << 17;
constexpr double MAX_PACKED_BYTES = 0x1p28;
/* Costs of the direct fallback: per segment, per filter row, and its fraction of the peak rate. */
constexpr double NS_PER_DIRECT_SEGMENT = 100.0;
constexpr double NS_PER_DIRECT_ROW = 12.0;
constexpr double DIRECT_EFFICIENCY = 0.35;

static int64_t get_spectrum_bytes(const struct fft *f)
{
    return fourier_get_spectrum_length(&f->fourier) * (int64_t)sizeof(struct complex_vector);
}

/* Returns the time of one transform with its staging, in nanoseconds. Tiles that exceed the L1
 * cache are slower. */
static double estimate_transform_ns(const struct device *device, const struct fft *f)
{
    const double point_count = (double)(f->fourier.rows * f->fourier.columns);
    const double levels = log2(point_count) + 8 + 2 * fmax(log2(point_count) - 10, 0);
    return 100 + point_count * (4.0 * levels + 4.0 * LANES * 16 / (double)f->fourier.columns / 4) /
                     cpu_get_properties(device)->multiply_adds_per_ns;
}

static double count_filters(const struct problem *p)
{
    return (double)(view_count_elements(problem_get_w(p)) / count_filter_taps(p));
}

/* Returns the single-core time of a unit with `output_count` output channels, in nanoseconds. */
static double estimate_unit_ns(const struct plan *plan, const struct fft *f, int64_t output_count)
{
    const double spectrum_bytes = (double)get_spectrum_bytes(f);
    /* A group's single spectrum stays in the cache. Otherwise the read cost grows with the total
     * size of the spectra. */
    const double uncached_fraction =
        fmin(count_filters(&plan->problem) * spectrum_bytes / UNCACHED_SPECTRA_BYTES, 1);
    const double read_cost =
        f->input_count * f->output_count == 1 ? 0.5 : 0.7 + 1.3 * uncached_fraction;
    return (double)(f->input_count + output_count) * estimate_transform_ns(plan->device, f) +
           (double)(f->input_count * output_count) * cpu_estimate_stream_ns(spectrum_bytes) *
               read_cost +
           (double)(2 * output_count * f->grid.tile_height * f->grid.tile_width) *
               cpu_estimate_activation_ns(plan->device, &plan->problem.activation);
}

static double estimate_work_ns(const struct plan *plan, const struct fft *f)
{
    return (double)f->unit_count *
           estimate_unit_ns(plan, f, ceil_div(f->output_count, f->output_range_count));
}

static double estimate_pack_ns(const struct plan *plan, const struct fft *f)
{
    return count_filters(&plan->problem) * estimate_transform_ns(plan->device, f);
}

/* Splits the output channels until a unit is within the task time limit and fits the scratch
 * memory. Returns false if no split is. */
static bool choose_units(const struct plan *plan, struct fft *f)
{
    const struct problem *p = &plan->problem;
    const int64_t image_count = problem_get_y(p)->axis[AXIS_N].size,
                  buffer_bytes = fourier_get_buffer_length(&f->fourier) *
                                 (int64_t)sizeof(struct complex_vector);
    f->windows_per_image = f->grid.count / image_count;
    f->pair_count = image_count * ceil_div(f->windows_per_image, 2);
    for (f->output_range_count = 1;;
         f->output_range_count = min64(2 * f->output_range_count, f->output_count)) {
        f->unit_count =
            problem_get_w(p)->axis[FILTER_G].size * f->pair_count * f->output_range_count;
        if ((f->input_count + !fft_multiplies_in_place(f)) * buffer_bytes <= CPU_SCRATCH_BYTES &&
            estimate_unit_ns(plan, f, ceil_div(f->output_count, f->output_range_count)) <
                PLAN_MAX_TASK_NS)
            return true;
        if (f->output_range_count == f->output_count)
            return false;
    }
}

static bool try_size(const struct plan *plan, struct fft *f, int64_t rows, int64_t columns)
{
    const struct problem *p = &plan->problem;
    const int64_t height = f->is_folded ? 1 : rows - get_filter_size(p, 1) + 1;
    const int64_t width = (f->is_folded ? rows * columns : columns) - get_filter_size(p, 2) + 1;
    if (height < 1 || width < 1)
        return false;
    f->fourier = (struct fourier){.rows = rows, .columns = columns};
    f->grid = make_tile_grid(p, height, width);
    f->filter_bytes =
        get_spectrum_bytes(f) +
        round_up((int64_t)sizeof(struct fft_filter) + count_filter_taps(p) * (int64_t)sizeof(float),
                 sizeof(vd));
    return count_filters(p) * (double)f->filter_bytes <= MAX_PACKED_BYTES && choose_units(plan, f);
}

/* Chooses the fastest transform size, or returns false if none fits. It ignores the thread count
 * and whether the filter is resident, so that the result's bits do not depend on them. */
static bool choose_size(const struct plan *plan, struct fft *best)
{
    struct fft f = *best;
    double min_ns = INFINITY;
    for (int64_t rows = LANES; rows * LANES <= MAX_POINTS; rows *= 2) {
        for (int64_t columns = LANES; rows * columns <= MAX_POINTS; columns *= 2) {
            if ((f.is_folded && columns != rows && columns != 2 * rows) ||
                !try_size(plan, &f, rows, columns))
                continue;
            const double ns = estimate_work_ns(plan, &f) + estimate_pack_ns(plan, &f) / 4;
            if (ns < min_ns) {
                min_ns = ns;
                *best = f;
            }
        }
    }
    return min_ns < INFINITY;
}

static void add_direct_stage(struct plan *plan, struct fft *f)
{
    const struct problem *p = &plan->problem;
    const int64_t columns = f->fourier.columns;
    f->segments_per_row = ceil_div(min64(f->grid.tile_width, columns), FFT_SEGMENT_LENGTH);
    f->flags_per_window =
        f->segments_per_row *
        (f->is_folded ? ceil_div(f->grid.tile_width, columns) : f->grid.tile_height);
    const int64_t flag_count =
        problem_get_y(p)->axis[AXIS_C].size * f->grid.count * f->flags_per_window;
    plan_reserve_workspace(plan, flag_count);
    const double row_ns =
        NS_PER_DIRECT_ROW * (double)ceil_div(get_filter_size(p, 2), CPU_MAX_RUN_TERMS) +
        (double)(get_filter_size(p, 2) * FFT_SEGMENT_LENGTH) /
            (DIRECT_EFFICIENCY * cpu_get_properties(plan->device)->multiply_adds_per_ns);
    const double ns =
        (double)flag_count *
        (NS_PER_DIRECT_SEGMENT + (double)(f->input_count * get_filter_size(p, 1)) * row_ns);
    cpu_add_fallback_stage(plan, fft_recompute_flagged,
                           min64(cpu_count_target_tasks(ns), flag_count), ns);
}

static bool build(struct search *, struct plan *plan)
{
    const struct problem *p = &plan->problem;
    struct fft *f = plan->state;
    f->is_folded = get_filter_size(p, 1) == 1;
    f->input_count = problem_get_w(p)->axis[FILTER_I].size;
    f->output_count = problem_get_w(p)->axis[FILTER_O].size;
    if (!choose_size(plan, f))
        return false;
    if (!fourier_create(&f->fourier, f->is_folded)) {
        plan->out_of_memory = true;
        return false;
    }
    const int64_t filter_count = (int64_t)count_filters(p);
    plan_reserve_packed(plan, filter_count * f->filter_bytes);
    plan_extend_packing_key(plan, f->fourier.rows);
    plan_extend_packing_key(plan, f->fourier.columns);
    cpu_add_stage(plan, PHASE_PREPARE, fft_pack_filters,
                  cpu_count_tasks(plan->device, estimate_pack_ns(plan, f), filter_count),
                  estimate_pack_ns(plan, f));
    const double ns = estimate_work_ns(plan, f);
    cpu_add_stage(plan, PHASE_RUN, fft_convolve, cpu_count_tasks(plan->device, ns, f->unit_count),
                  ns);
    add_direct_stage(plan, f);
    return true;
}

static void destroy(struct plan *plan)
{
    fourier_destroy(&((struct fft *)plan->state)->fourier);
}

static const char *check_support(const struct device *, const struct problem *p)
{
    const struct view *x = problem_get_x(p), *y = problem_get_y(p);
    const struct axis *w = problem_get_w(p)->axis;
    if (p->op != OP_FORWARD || dtype_is_integer(x->dtype))
        return "the operation is not a floating-point forward convolution";
    if (count_filter_taps(p) < MIN_TAP_COUNT)
        return "the filter has fewer than 32 taps";
    if (w[FILTER_D].size > 1 || x->axis[AXIS_D].size > 1 || y->axis[AXIS_D].size > 1 || p->pad[0])
        return "the convolution has 3 spatial axes; expected 1 or 2";
    if (p->stride[1] > 1 || p->stride[2] > 1 || p->dilation[1] > 1 || p->dilation[2] > 1)
        return "a stride or a dilation is greater than 1";
    if (w[FILTER_I].size > FFT_MAX_GROUP_CHANNELS || w[FILTER_O].size > FFT_MAX_GROUP_CHANNELS)
        return "a group has more than 128 input or output channels";
    if (!axis_has_stride(&x->axis[AXIS_W], 1) || !axis_has_stride(&y->axis[AXIS_W], 1))
        return "the width axis of x or y is not contiguous";
    return nullptr;
}

const struct solver ISA_NAME(solver_fft) = {.name = "fft",
                                            .check_support = check_support,
                                            .build = build,
                                            .destroy = destroy,
                                            .state_size = sizeof(struct fft),
                                            .uses_fast_algorithm = true};
