/* The solver "naive": supports every problem, and computes one output at a time in double
 * precision. */
#include <math.h>

#include "engine/cpu/device.h"
#include "engine/scalar_convert.h"

constexpr double NS_PER_TERM = 2.0;
constexpr double NS_PER_OUTPUT = 30.0;
/* Terms may be far apart in memory, so tasks are sized for this many times the estimate. */
constexpr int CACHE_MISS_FACTOR = 4;

/* A reduction that is too long for one task is split into parts, whose results are in the
 * workspace. To bound its size, outputs are then processed in batches: one stage sums a batch's
 * parts, and the next adds them up. */
enum { MIN_BATCH_PARTS = 4096, MAX_BATCH_COUNT = 128 };

struct naive {
    int64_t part_count, batch_size;
};

static double load_element(const struct bound_stage *stage, enum slot slot, int64_t offset)
{
    enum dtype dtype = stage->plan->problem.view[slot].dtype;
    return dtype_is_integer(dtype)
               ? (double)element_load_integer(dtype, stage->buffer[slot], offset)
               : element_load_float(dtype, stage->buffer[slot], offset);
}

static int64_t get_offset(const struct view *view, const int64_t *index)
{
    int64_t offset = 0;
    for (int i = 0; i < view->rank; i++)
        offset += axis_get_offset(&view->axis[i], index[i]);
    return offset;
}

/* Increments `index` over axes[0] to axes[count - 1] in C order. Returns false when it wraps
 * around. */
static bool increment_index(int64_t *index, const struct axis *axes, int count)
{
    for (int i = count - 1; i >= 0; i--) {
        if (++index[i] < axes[i].size)
            return true;
        index[i] = 0;
    }
    return false;
}

/* Returns the sum of A times B along one axis of each, over `terms` from the given indices on. */
static double compute_dot_product(const struct bound_stage *stage, const int64_t *a_index,
                                  int a_axis, const int64_t *b_index, int b_axis, struct span terms)
{
    const struct view *a = &stage->plan->problem.view[SLOT_A],
                      *b = &stage->plan->problem.view[SLOT_B];
    int64_t a_base = get_offset(a, a_index) - axis_get_offset(&a->axis[a_axis], a_index[a_axis]);
    int64_t b_base = get_offset(b, b_index) - axis_get_offset(&b->axis[b_axis], b_index[b_axis]);
    double sum = 0;
    for (int64_t k = terms.begin; k < terms.end; k++)
        sum += load_element(stage, SLOT_A,
                            a_base + axis_get_offset(&a->axis[a_axis], a_index[a_axis] + k)) *
               load_element(stage, SLOT_B,
                            b_base + axis_get_offset(&b->axis[b_axis], b_index[b_axis] + k));
    return sum;
}

/* Sets `index` to position `flat_index`, in C order, among axes[0] to axes[count - 1]. Returns the
 * remaining quotient. */
static int64_t unravel_index(int64_t *index, const struct axis *axes, int count, int64_t flat_index)
{
    for (int i = count - 1; i >= 0; flat_index /= axes[i--].size)
        index[i] = flat_index % axes[i].size;
    return flat_index;
}

/* Returns the part of `terms` in the `length` terms from `first` on, relative to `first`. */
static struct span clip_terms(struct span terms, int64_t first, int64_t length)
{
    return (struct span){max64(terms.begin - first, 0), min64(terms.end - first, length)};
}

/* Sets the spatial indices of `x` to those that tap `w` connects to `y`. Returns false if they are
 * in the padding. */
static bool find_x_index(const struct problem *p, const int64_t *y, const int64_t *w, int64_t *x)
{
    for (int i = 0; i < SPATIAL_RANK; i++) {
        x[AXIS_D + i] = y[AXIS_D + i] * p->stride[i] + w[FILTER_D + i] * p->dilation[i] - p->pad[i];
        if (x[AXIS_D + i] < 0 || x[AXIS_D + i] >= problem_get_x(p)->axis[AXIS_D + i].size)
            return false;
    }
    return true;
}

/* Sets the spatial indices of `y` to those that tap `w` connects to `x`. Returns false if there are
 * none. */
static bool find_y_index(const struct problem *p, const int64_t *x, const int64_t *w, int64_t *y)
{
    for (int i = 0; i < SPATIAL_RANK; i++) {
        int64_t scaled_index = x[AXIS_D + i] + p->pad[i] - w[FILTER_D + i] * p->dilation[i];
        y[AXIS_D + i] = scaled_index / p->stride[i];
        if (scaled_index < 0 || scaled_index % p->stride[i] ||
            y[AXIS_D + i] >= problem_get_y(p)->axis[AXIS_D + i].size)
            return false;
    }
    return true;
}

static double sum_over_taps(const struct bound_stage *stage, const int64_t *out, struct span terms)
{
    const struct problem *p = &stage->plan->problem;
    const struct axis *filter = problem_get_w(p)->axis;
    bool is_forward = p->op == OP_FORWARD;
    int output_axis = is_forward ? FILTER_O : FILTER_I,
        reduced_axis = is_forward ? FILTER_I : FILTER_O;
    int64_t w[MAX_RANK] = {out[AXIS_C] / filter[output_axis].size};
    int64_t in[MAX_RANK] = {out[AXIS_N], w[FILTER_G] * filter[reduced_axis].size};
    w[output_axis] = out[AXIS_C] % filter[output_axis].size;
    double sum = 0;
    int64_t length = filter[reduced_axis].size;
    unravel_index(&w[FILTER_D], &filter[FILTER_D], SPATIAL_RANK, terms.begin / length);
    for (int64_t first = terms.begin / length * length; first < terms.end; first += length) {
        if (is_forward ? find_x_index(p, out, w, in) : find_y_index(p, out, w, in))
            sum += compute_dot_product(stage, in, AXIS_C, w, reduced_axis,
                                       clip_terms(terms, first, length));
        increment_index(&w[FILTER_D], &filter[FILTER_D], SPATIAL_RANK);
    }
    return sum;
}

static double sum_over_pixels(const struct bound_stage *stage, const int64_t *w, struct span terms)
{
    const struct problem *p = &stage->plan->problem;
    const struct axis *filter = problem_get_w(p)->axis, *pixels = problem_get_y(p)->axis;
    int64_t x[MAX_RANK] = {0, w[FILTER_G] * filter[FILTER_I].size + w[FILTER_I]};
    int64_t y[MAX_RANK] = {0, w[FILTER_G] * filter[FILTER_O].size + w[FILTER_O]};
    double sum = 0;
    int64_t length = pixels[AXIS_N].size;
    unravel_index(&y[AXIS_D], &pixels[AXIS_D], SPATIAL_RANK, terms.begin / length);
    for (int64_t first = terms.begin / length * length; first < terms.end; first += length) {
        if (find_x_index(p, y, w, x))
            sum +=
                compute_dot_product(stage, x, AXIS_N, y, AXIS_N, clip_terms(terms, first, length));
        increment_index(&y[AXIS_D], &pixels[AXIS_D], SPATIAL_RANK);
    }
    return sum;
}

static double sum_over_channel(const struct bound_stage *stage, int64_t channel, struct span terms)
{
    const struct view *dy = &stage->plan->problem.view[SLOT_A];
    int64_t index[MAX_RANK] = {0, channel};
    double sum = 0;
    index[AXIS_N] = unravel_index(&index[AXIS_D], &dy->axis[AXIS_D], SPATIAL_RANK, terms.begin);
    for (int64_t term = terms.begin; term < terms.end; term++) {
        sum += load_element(stage, SLOT_A, get_offset(dy, index));
        index[AXIS_N] += !increment_index(&index[AXIS_D], &dy->axis[AXIS_D], SPATIAL_RANK);
    }
    return sum;
}

static double sum_matmul_terms(const struct bound_stage *stage, const int64_t *out,
                               struct span terms)
{
    const struct problem *p = &stage->plan->problem;
    int last = p->view[SLOT_OUT].rank - 1;
    int64_t a[MAX_RANK], b[MAX_RANK];
    memcpy(a, out, sizeof a);
    memcpy(b, out, sizeof b);
    a[last] = b[last - 1] = 0;
    return compute_dot_product(stage, a, last, b, last - 1, terms);
}

static double sum_output_terms(const struct bound_stage *stage, const int64_t *out,
                               struct span terms)
{
    const struct problem *p = &stage->plan->problem;
    if (problem_is_empty(p))
        return 0;
    switch (p->op) {
    case OP_BACKWARD_FILTER:
        return sum_over_pixels(stage, out, terms);
    case OP_BIAS_BACKWARD:
        return sum_over_channel(stage, out[0], terms);
    case OP_MATMUL:
        return sum_matmul_terms(stage, out, terms);
    default:
        return sum_over_taps(stage, out, terms);
    }
}

static double apply_activation(struct activation activation, double v)
{
    switch (activation.kind) {
    case ACTIVATION_RELU:
        return v < 0 ? 0 : v;
    case ACTIVATION_CLAMP:
        return v < activation.alpha ? activation.alpha : v > activation.beta ? activation.beta : v;
    case ACTIVATION_LEAKY_RELU:
        return v < 0 ? v * activation.alpha : v;
    case ACTIVATION_SIGMOID:
        return 1 / (1 + exp(-v));
    case ACTIVATION_SILU:
        return v / (1 + exp(-v));
    case ACTIVATION_HARD_SWISH:
        return v * fmin(fmax(v + 3, 0), 6) / 6;
    case ACTIVATION_GELU:
        return v * erfc(-v * M_SQRT1_2) / 2;
    default:
        return v;
    }
}

static void write_output(const struct bound_stage *stage, const int64_t *index, double value)
{
    const struct problem *p = &stage->plan->problem;
    const struct view *out = &p->view[SLOT_OUT];
    for (int slot = SLOT_BIAS; slot <= SLOT_RESIDUAL; slot++)
        if (problem_has_operand(p, slot))
            value += load_element(stage, slot, get_offset(&p->view[slot], index));
    if (dtype_is_integer(out->dtype)) {
        value = out->dtype == DTYPE_I16 ? (int16_t)(int64_t)value : (int32_t)(int64_t)value;
        element_store_integer(out->dtype, stage->buffer[SLOT_OUT], get_offset(out, index),
                              (int32_t)apply_activation(p->activation, value));
    } else {
        element_store_float(out->dtype, stage->buffer[SLOT_OUT], get_offset(out, index),
                            (float)apply_activation(p->activation, value));
    }
}

/* Returns the indices, in C order, of the outputs in the batch of `stage`. */
static struct span get_batch(const struct bound_stage *stage)
{
    int64_t size = ((const struct naive *)stage->plan->state)->batch_size,
            first = stage->stage / 2 * size;
    return (struct span){
        first, min64(first + size, view_count_elements(&stage->plan->problem.view[SLOT_OUT]))};
}

static void sum_parts(const struct bound_stage *stage, int64_t task, void *)
{
    const struct view *out = &stage->plan->problem.view[SLOT_OUT];
    const struct span batch = get_batch(stage);
    int64_t part_count = ((const struct naive *)stage->plan->state)->part_count;
    int64_t count = (batch.end - batch.begin) * part_count,
            term_count = problem_get_reduction_size(&stage->plan->problem);
    double *partial_sums = stage->buffer[BUFFER_WORKSPACE];
    for (int64_t i = get_task_begin(task, stage->task_count, count);
         i < get_task_begin(task + 1, stage->task_count, count); i++) {
        int64_t index[MAX_RANK] = {}, part = i % part_count;
        unravel_index(index, out->axis, out->rank, batch.begin + i / part_count);
        partial_sums[i] =
            sum_output_terms(stage, index,
                             (struct span){get_task_begin(part, part_count, term_count),
                                           get_task_begin(part + 1, part_count, term_count)});
    }
}

static void write_outputs(const struct bound_stage *stage, int64_t task, void *)
{
    const struct view *out = &stage->plan->problem.view[SLOT_OUT];
    const struct span batch = get_batch(stage),
                      terms = {0, problem_get_reduction_size(&stage->plan->problem)};
    int64_t i = get_task_begin(task, stage->task_count, batch.end - batch.begin),
            end = get_task_begin(task + 1, stage->task_count, batch.end - batch.begin);
    int64_t index[MAX_RANK] = {},
            part_count = ((const struct naive *)stage->plan->state)->part_count;
    const double *partial_sums = stage->buffer[BUFFER_WORKSPACE];
    unravel_index(index, out->axis, out->rank, batch.begin + i);
    for (; i < end; i++, increment_index(index, out->axis, out->rank)) {
        double sum = part_count > 1 ? 0 : sum_output_terms(stage, index, terms);
        for (int64_t part = 0; part_count > 1 && part < part_count; part++)
            sum += partial_sums[i * part_count + part];
        write_output(stage, index, sum);
    }
}

static const char *check_support(const struct device *, const struct problem *p)
{
    return p->op == OP_COPY ? "the operation is a copy" : nullptr;
}

static void add_stage(struct plan *plan, task_function *function, int64_t count, double item_ns)
{
    double work_ns = (double)count * item_ns;
    int64_t task_count =
        cpu_count_tasks_for_worst_case(plan->device, work_ns, CACHE_MISS_FACTOR * work_ns, count);
    cpu_add_stage(plan, PHASE_RUN, function, task_count, work_ns);
}

static bool build(struct search *, struct plan *plan)
{
    const struct problem *p = &plan->problem;
    int64_t output_count = view_count_elements(&p->view[SLOT_OUT]);
    /* With few channels, finding each tap costs more than its products. */
    double term_count = (double)problem_get_reduction_size(p), position_count = 1;
    for (int i = 1; i <= SPATIAL_RANK && problem_is_convolution(p); i++)
        position_count *= (double)p->view[SLOT_B].axis[p->view[SLOT_B].rank - i].size;
    double sum_ns = problem_is_empty(p) ? 0 : NS_PER_TERM * (term_count + 8 * position_count);
    struct naive *state = plan->state;
    state->part_count = cpu_count_target_tasks(CACHE_MISS_FACTOR * sum_ns / 2);
    state->batch_size = output_count;
    if (state->part_count == 1) {
        add_stage(plan, write_outputs, output_count, NS_PER_OUTPUT + sum_ns);
        return true;
    }
    state->batch_size = min64(max64(ceil_div(MIN_BATCH_PARTS, state->part_count),
                                    ceil_div(output_count, MAX_BATCH_COUNT)),
                              output_count);
    plan_reserve_workspace(plan, state->batch_size * state->part_count * (int64_t)sizeof(double));
    for (int64_t remaining_count = output_count; remaining_count > 0;
         remaining_count -= state->batch_size) {
        int64_t count = min64(remaining_count, state->batch_size);
        add_stage(plan, sum_parts, count * state->part_count, sum_ns / (double)state->part_count);
        add_stage(plan, write_outputs, count, NS_PER_OUTPUT + (double)state->part_count);
    }
    return true;
}

const struct solver solver_naive = {.name = "naive",
                                    .check_support = check_support,
                                    .build = build,
                                    .state_size = sizeof(struct naive),
                                    .supports_empty_operands = true};
