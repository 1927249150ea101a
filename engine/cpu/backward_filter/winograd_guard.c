#include "engine/cpu/backward_filter/winograd_guard.h"

#include <math.h>

#include "engine/cpu/conv_tiling.h"
#include "engine/cpu/ops/epilogue.h"
#include "engine/cpu/simd/compensated_sum.h"
#include "engine/scalar_convert.h"

/* The maximum ratio of a weight's noise (the L2 norm of its transformed sums) to the lower bound of
 * S. The weight's error is about 2^-23 times the noise, so this leaves several standard deviations
 * below 1e-5 S. */
constexpr double MAX_NOISE_RATIO = 12.0;
/* With random signs, the noise stays below this factor times the square root of the reduction
 * size. */
constexpr double TYPICAL_NOISE = 28.0;
/* A scale is the root mean square of a sample. Outside this range, products may underflow. */
constexpr float MIN_SCALE = 1e-15F;
constexpr float MAX_SCALE = 1e15F;
constexpr double NS_PER_SAMPLED_VECTOR = 3.0;
constexpr double NS_PER_MEASURED_VECTOR = 0.7;

constexpr int MAX_PHASES = 8;
constexpr int SAMPLE_COUNT = 64;
constexpr int MAX_PARTITION_PIXELS = 2048;
constexpr int LEVEL_COUNT = 2;

/* Values are clipped at each of these fractions of the scale, and the best pair is used. */
static const float levels[LEVEL_COUNT] = {1, 0.35F};
/* The mean deficit of a normal distribution at each level. */
static const double normal_deficits[LEVEL_COUNT] = {0.37, 0.14};

struct guard_summary {
    /* Indexed by slot. Bit patterns of non-negative floats, which have the same order as the
     * values. */
    _Atomic uint32_t max_deficits[2][LEVEL_COUNT];
    atomic_bool has_fraction, is_rejected;
};

static struct guard_summary *get_summary(const struct bound_stage *stage)
{
    const struct gradient_guard *guard = stage->plan->state;
    return (struct guard_summary *)((char *)stage->buffer[BUFFER_WORKSPACE] +
                                    guard->summary_offset);
}

/* Returns the deficits of `partition`, as [channel vector][level]. */
static vf *get_deficits(const struct bound_stage *stage, enum slot slot, int64_t partition)
{
    const struct guarded_operand *operand =
        &((const struct gradient_guard *)stage->plan->state)->operand[slot];
    return (vf *)((char *)stage->buffer[BUFFER_WORKSPACE] + operand->deficits_offset) +
           partition * operand->vector_count * LEVEL_COUNT;
}

/* The pixels of one phase of an operand, on the batch axis and the spatial ones. */
struct lattice {
    const float *first;
    struct axis axis[1 + SPATIAL_RANK];
    int64_t pixel_count;
};

static struct lattice get_lattice(const struct bound_stage *stage, enum slot slot,
                                  const int64_t *stride, int64_t phase)
{
    const struct axis *axis = stage->plan->problem.view[slot].axis;
    struct lattice lattice = {stage->buffer[slot], {axis[AXIS_N]}, axis[AXIS_N].size};
    for (int i = 0; i < SPATIAL_RANK; i++) {
        const struct axis *full_axis = &axis[AXIS_D + i];
        const int64_t step = stride ? min64(stride[i], full_axis->size) : 1, first = phase % step;
        phase /= step;
        lattice.first += first * full_axis->stride;
        lattice.axis[1 + i] =
            make_axis(ceil_div(full_axis->size - first, step), full_axis->stride * step);
        lattice.pixel_count *= lattice.axis[1 + i].size;
    }
    return lattice;
}

static const float *get_pixel(const struct lattice *lattice, int64_t index)
{
    const float *pixel = lattice->first;
    for (int i = SPATIAL_RANK; i >= 0; index /= lattice->axis[i--].size)
        pixel += index % lattice->axis[i].size * lattice->axis[i].stride;
    return pixel;
}

/* Returns the range of `count` items that `task` processes. */
static struct span get_task_range(const struct bound_stage *stage, int64_t task, int64_t count)
{
    return (struct span){get_part_begin(count, stage->task_count, task),
                         get_part_begin(count, stage->task_count, task + 1)};
}

static void compute_scales(const struct bound_stage *stage, int64_t task, void *)
{
    const struct gradient_guard *guard = stage->plan->state;
    if (!task)
        memset(get_summary(stage), 0, sizeof(struct guard_summary));
    for (enum slot slot = SLOT_A; slot <= SLOT_B; slot++) {
        const struct lattice all_pixels = get_lattice(stage, slot, nullptr, 0);
        const int64_t channel_count = stage->plan->problem.view[slot].axis[AXIS_C].size;
        /* Multiples of the golden ratio avoid following a row or a column. */
        const float *samples[SAMPLE_COUNT];
        for (uint64_t i = 0; i < SAMPLE_COUNT; i++)
            samples[i] = get_pixel(&all_pixels,
                                   (int64_t)((unsigned __int128)(i * UINT64_C(0x9e3779b97f4a7c15)) *
                                                 (uint64_t)all_pixels.pixel_count >>
                                             64));
        const struct span vectors =
            get_task_range(stage, task, guard->operand[slot].vector_count + 1);
        for (int64_t channel = vectors.begin * LANES; channel < vectors.end * LANES;
             channel += LANES) {
            vf squares = {};
            for (int i = 0; i < SAMPLE_COUNT && channel < channel_count; i++) {
                const vf value = vf_load_up_to(samples[i] + channel, channel_count - channel);
                squares = vf_fma(value, value, squares);
            }
            const vf scale = vf_sqrt(squares / SAMPLE_COUNT);
            vf_store(
                gradient_guard_get_inverse_scales(stage, slot) + channel,
                vf_select((scale >= MIN_SCALE) & (scale <= MAX_SCALE), 1 / scale, vf_splat(0)));
        }
    }
}

/* Adds the deficits of `count` pixels that are `step` floats apart. Sets lanes of `fractions` for
 * the first pixel's values that are not integers. */
static void measure_pixels(const float *pixels, int64_t step, int64_t count, int64_t channel_count,
                           const float *inverse_scales, vf *deficits, vi *fractions)
{
    const float rounding_constant = 0x1.8p23F;
    for (int64_t channel = 0; channel < channel_count; channel += LANES, deficits += LEVEL_COUNT) {
        const vf inverse_scale = vf_load(inverse_scales + channel),
                 first = vf_load_up_to(pixels + channel, channel_count - channel);
        *fractions |= first + rounding_constant - rounding_constant != first;
        vf sums[LEVEL_COUNT] = {};
        for (int64_t i = 0; i < count; i++) {
            const vf magnitude =
                vf_abs(vf_load_up_to(pixels + i * step + channel, channel_count - channel)) *
                inverse_scale;
            UNROLLED_FOR (int level = 0; level < LEVEL_COUNT; level++)
                sums[level] += vf_min(magnitude, vf_splat(levels[level]));
        }
        UNROLLED_FOR (int level = 0; level < LEVEL_COUNT; level++)
            deficits[level] += (float)count - sums[level] * (1 / levels[level]);
    }
}

static void measure_partition(const struct bound_stage *stage, enum slot slot, int64_t partition)
{
    constexpr int PIXELS_PER_CALL = 8;
    const struct problem *p = &stage->plan->problem;
    const struct guarded_operand *operand =
        &((const struct gradient_guard *)stage->plan->state)->operand[slot];
    const struct lattice lattice = get_lattice(stage, slot, slot == SLOT_A ? p->stride : nullptr,
                                               partition / operand->partition_count);
    const struct axis *row = &lattice.axis[SPATIAL_RANK];
    const int64_t index = partition % operand->partition_count,
                  end = get_task_begin(index + 1, operand->partition_count, lattice.pixel_count);
    vf *deficits = get_deficits(stage, slot, partition);
    memset(deficits, 0, (size_t)(operand->vector_count * LEVEL_COUNT) * sizeof *deficits);
    vi fractions = {};
    for (int64_t pixel = get_task_begin(index, operand->partition_count, lattice.pixel_count);
         pixel < end;) {
        const float *first = get_pixel(&lattice, pixel);
        const int64_t length = min64(row->size - pixel % row->size, end - pixel);
        for (int64_t i = 0; i < length; i += PIXELS_PER_CALL)
            measure_pixels(first + i * row->stride, row->stride, min64(length - i, PIXELS_PER_CALL),
                           p->view[slot].axis[AXIS_C].size,
                           gradient_guard_get_inverse_scales(stage, slot), deficits, &fractions);
        pixel += length;
    }
    if (vi_any(fractions))
        get_summary(stage)->has_fraction = true;
}

static void measure_partitions(const struct bound_stage *stage, int64_t task, void *)
{
    const struct gradient_guard *guard = stage->plan->state;
    for (enum slot slot = SLOT_A; slot <= SLOT_B; slot++) {
        const struct span partitions = get_task_range(
            stage, task, guard->operand[slot].phase_count * guard->operand[slot].partition_count);
        for (int64_t partition = partitions.begin; partition < partitions.end; partition++)
            measure_partition(stage, slot, partition);
    }
}

/* Raises `*maximum` to the largest of the first `count` lanes of `deficits`. */
static void record_deficits(_Atomic uint32_t *maximum, vf deficits, int64_t count)
{
    uint32_t bits = 0, previous = *maximum;
    for (int lane = 0; lane < min64(count, LANES); lane++)
        bits = (uint32_t)max64(bits, float_bits(fabsf(deficits[lane])));
    while (previous < bits && !atomic_compare_exchange_weak(maximum, &previous, bits))
        continue;
}

static void sum_deficits(const struct bound_stage *stage, int64_t task, void *)
{
    for (enum slot slot = SLOT_A; slot <= SLOT_B; slot++) {
        const struct guarded_operand *operand =
            &((const struct gradient_guard *)stage->plan->state)->operand[slot];
        const int64_t count = operand->vector_count * LEVEL_COUNT;
        const struct span range = get_task_range(stage, task, operand->phase_count * count);
        for (int64_t i = range.begin; i < range.end; i++)
            record_deficits(
                &get_summary(stage)->max_deficits[slot][i % LEVEL_COUNT],
                vf_sum_compensated(get_deficits(stage, slot, i / count * operand->partition_count) +
                                       i % count,
                                   count, operand->partition_count),
                stage->plan->problem.view[slot].axis[AXIS_C].size -
                    i % count / LEVEL_COUNT * LANES);
    }
}

/* Returns the maximum accepted noise for each level's deficits. Returns 0 if products of random
 * sign would exceed it, because the Winograd pass would then be wasted. */
static double compute_max_noise(const struct gradient_guard *guard, const double *x_deficits,
                                const double *dy_deficits)
{
    double min_sum = 0;
    for (int i = 0; i < LEVEL_COUNT; i++)
        for (int j = 0; j < LEVEL_COUNT; j++)
            min_sum =
                fmax(min_sum, levels[i] * levels[j] *
                                  (guard->min_reduction_size - x_deficits[i] - dy_deficits[j]));
    const double max_noise = MAX_NOISE_RATIO * min_sum;
    return max_noise >= TYPICAL_NOISE * sqrt(guard->max_reduction_size) ? max_noise : 0;
}

bool gradient_guard_accepts_normal_data(const struct gradient_guard *guard)
{
    /* The worst of many channels exceeds the mean. */
    const double margin = 1.25;
    double deficits[LEVEL_COUNT];
    for (int level = 0; level < LEVEL_COUNT; level++)
        deficits[level] = margin * normal_deficits[level] * guard->max_reduction_size;
    return compute_max_noise(guard, deficits, deficits) > 0;
}

float gradient_guard_get_max_sum_of_squares(const struct bound_stage *stage)
{
    const struct guard_summary *summary = get_summary(stage);
    /* Sums of integers must be exact. */
    if (summary->is_rejected || !summary->has_fraction)
        return 0;
    double deficits[2][LEVEL_COUNT];
    for (int slot = SLOT_A; slot <= SLOT_B; slot++)
        for (int level = 0; level < LEVEL_COUNT; level++)
            deficits[slot][level] = float_from_bits(summary->max_deficits[slot][level]);
    const double max_noise =
        compute_max_noise(stage->plan->state, deficits[SLOT_A], deficits[SLOT_B]);
    return (float)(max_noise * max_noise);
}

void gradient_guard_reject(const struct bound_stage *stage)
{
    get_summary(stage)->is_rejected = true;
}

static void set_reduction_sizes(const struct problem *p, struct gradient_guard *guard)
{
    guard->min_reduction_size = guard->max_reduction_size =
        (double)problem_get_y(p)->axis[AXIS_N].size;
    for (int i = 0; i < SPATIAL_RANK; i++) {
        const int64_t size = problem_get_x(p)->axis[AXIS_D + i].size,
                      outputs = problem_get_y(p)->axis[AXIS_D + i].size,
                      last_position = (get_filter_size(p, i) - 1) * p->dilation[i] - p->pad[i];
        /* The shortest reduction is that of an outermost tap, or of a tap that reads a complete
         * phase of x. */
        const struct tap_range first = get_in_bounds_outputs(p, i, -p->pad[i], size, outputs),
                               last = get_in_bounds_outputs(p, i, last_position, size, outputs);
        guard->min_reduction_size *=
            (double)min64(min64(first.count, last.count), size / p->stride[i]);
        guard->max_reduction_size *= (double)outputs;
    }
}

bool gradient_guard_add_stages(struct plan *plan)
{
    const struct problem *p = &plan->problem;
    struct gradient_guard *guard = plan->state;
    int64_t vector_count = 0;
    double measuring_ns = 0, summing_ns = 0;
    for (enum slot slot = SLOT_A; slot <= SLOT_B; slot++) {
        struct guarded_operand *operand = &guard->operand[slot];
        const struct axis *axis = p->view[slot].axis;
        operand->phase_count = 1;
        for (int i = 0; i < SPATIAL_RANK && slot == SLOT_A; i++)
            operand->phase_count *= min64(p->stride[i], axis[AXIS_D + i].size);
        if (operand->phase_count > MAX_PHASES)
            return false;
        operand->vector_count = ceil_div(axis[AXIS_C].size, LANES);
        const int64_t pixel_count = view_count_elements(&p->view[slot]) / axis[AXIS_C].size;
        const double ns =
            (double)pixel_count * (double)(operand->vector_count + 1) * NS_PER_MEASURED_VECTOR +
            cpu_estimate_stream_ns((double)view_count_bytes(&p->view[slot])) / 2;
        operand->partition_count =
            max64(ceil_div(pixel_count / operand->phase_count, MAX_PARTITION_PIXELS),
                  cpu_count_tasks(plan->device, 2 * ns, pixel_count));
        const int64_t deficit_count =
            operand->phase_count * operand->partition_count * operand->vector_count * LEVEL_COUNT;
        operand->scales_offset =
            plan_reserve_workspace(plan, (operand->vector_count + 1) * (int64_t)sizeof(vf));
        operand->deficits_offset =
            plan_reserve_workspace(plan, deficit_count * (int64_t)sizeof(vf));
        vector_count += operand->vector_count;
        measuring_ns += ns;
        summing_ns += 2 * (double)deficit_count;
    }
    guard->summary_offset = plan_reserve_workspace(plan, sizeof(struct guard_summary));
    set_reduction_sizes(p, guard);
    const double sampling_ns = NS_PER_SAMPLED_VECTOR * SAMPLE_COUNT * (double)vector_count;
    cpu_add_stage(plan, PHASE_RUN, compute_scales,
                  cpu_count_tasks(plan->device, sampling_ns, vector_count), sampling_ns);
    cpu_add_stage(plan, PHASE_RUN, measure_partitions,
                  cpu_count_tasks(plan->device, measuring_ns, INT64_MAX), measuring_ns);
    cpu_add_stage(plan, PHASE_RUN, sum_deficits,
                  cpu_count_tasks(plan->device, summing_ns, vector_count), summing_ns);
    return true;
}
