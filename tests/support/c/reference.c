#include "tests/support/c/reference.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/support/c/assertions.h"
#include "tests/support/c/dtype_convert.h"

constexpr double L2_BOUND = 1e-5;
/* Relative to the sum of the magnitudes of an output's own terms. */
constexpr double OUTPUT_BOUND = 1e-5;
/* Relative to the result of an activation that rounds. */
constexpr double ACTIVATION_BOUND = 1e-6;
constexpr int MAX_EXACT_OPERAND = 255;
constexpr double EXACT_SUM_LIMIT = 0x1p24;
constexpr int MIN_SAMPLE_COUNT = 64;

struct sum {
    double total, magnitudes, squares;
    bool unspecified;
};

/* Tap k connects coarse[p] and fine[p * stride + k * dilation - pad]. The fine tensor is a
 * convolution's input and a deconvolution's output. In both cases the filter's shape is [coarse,
 * fine / groups, ...]. */
struct convolution {
    const double *fine, *coarse, *filter; /* nullptr for the tensor being computed */
    int64_t batch, groups, fine_channels, coarse_channels; /* in one group */
    int64_t fine_size[SPATIAL_RANK], coarse_size[SPATIAL_RANK], taps[SPATIAL_RANK];
    int64_t stride[SPATIAL_RANK], dilation[SPATIAL_RANK], pad[SPATIAL_RANK];
};

struct inputs {
    const struct layer_spec *layer;
    double *values[SLOT_COUNT];
    bool finite, has_small_integers;
    struct shape out;
    struct convolution convolution;
};

static void add_term(struct sum *sum, double term)
{
    sum->total += term;
    sum->magnitudes += fabs(term);
    sum->squares += term * term;
}

/* Adds `count` products to `sum`. `a` is nullptr if it lies in the padding. */
static void add_products(struct sum *sum, const double *a, int64_t a_step, const double *b,
                         int64_t b_step, int64_t count)
{
    struct sum running = *sum;
    for (int64_t i = 0; i < count; i++) {
        if (a)
            add_term(&running, a[i * a_step] * b[i * b_step]);
        else
            running.unspecified |= !isfinite(b[i * b_step]);
    }
    *sum = running;
}

static int64_t compute_volume(const int64_t *size)
{
    return size[0] * size[1] * size[2];
}

/* Converts `index` to a spatial `position` within `size`, and returns the flat index over the outer
 * axes. */
static int64_t unravel_index(int64_t index, const int64_t *size, int64_t *position)
{
    for (int axis = SPATIAL_RANK - 1; axis >= 0; axis--) {
        position[axis] = index % size[axis];
        index /= size[axis];
    }
    return index;
}

static void advance_position(int64_t *position, const int64_t *size)
{
    for (int axis = SPATIAL_RANK - 1; axis >= 0 && ++position[axis] == size[axis]; axis--)
        position[axis] = 0;
}

enum { OUTSIDE = -1, BETWEEN_STRIDES = -2 };

static int64_t compute_fine_index(const struct convolution *c, const int64_t *coarse,
                                  const int64_t *tap)
{
    int64_t index = 0;
    for (int axis = 0; axis < SPATIAL_RANK; axis++) {
        int64_t offset =
            coarse[axis] * c->stride[axis] + tap[axis] * c->dilation[axis] - c->pad[axis];
        if (offset < 0 || offset >= c->fine_size[axis])
            return OUTSIDE;
        index = index * c->fine_size[axis] + offset;
    }
    return index;
}

static int64_t compute_coarse_index(const struct convolution *c, const int64_t *fine,
                                    const int64_t *tap)
{
    int64_t index = 0;
    bool outside = false;
    for (int axis = 0; axis < SPATIAL_RANK; axis++) {
        int64_t scaled = fine[axis] + c->pad[axis] - tap[axis] * c->dilation[axis];
        int64_t offset = scaled / c->stride[axis];
        if (offset * c->stride[axis] != scaled)
            return BETWEEN_STRIDES;
        outside |= offset < 0 || offset >= c->coarse_size[axis];
        index = index * c->coarse_size[axis] + offset;
    }
    return outside ? OUTSIDE : index;
}

static void sum_coarse(const struct convolution *c, int64_t index, struct sum *sum)
{
    int64_t position[SPATIAL_RANK], tap[SPATIAL_RANK] = {};
    int64_t map = unravel_index(index, c->coarse_size, position), taps = compute_volume(c->taps);
    int64_t plane = compute_volume(c->fine_size), channel = map % (c->groups * c->coarse_channels);
    const double *fine = c->fine + map / c->coarse_channels * c->fine_channels * plane;
    const double *filter = c->filter + channel * c->fine_channels * taps;
    for (int64_t k = 0; k < taps; k++, advance_position(tap, c->taps)) {
        int64_t offset = compute_fine_index(c, position, tap);
        add_products(sum, offset == OUTSIDE ? nullptr : fine + offset, plane, filter + k, taps,
                     c->fine_channels);
    }
}

static void sum_fine(const struct convolution *c, int64_t index, struct sum *sum)
{
    int64_t position[SPATIAL_RANK], tap[SPATIAL_RANK] = {};
    int64_t map = unravel_index(index, c->fine_size, position), taps = compute_volume(c->taps);
    int64_t plane = compute_volume(c->coarse_size), group = map / c->fine_channels % c->groups;
    const double *coarse = c->coarse + map / c->fine_channels * c->coarse_channels * plane;
    const double *filter =
        c->filter + (group * c->coarse_channels * c->fine_channels + map % c->fine_channels) * taps;
    for (int64_t k = 0; k < taps; k++, advance_position(tap, c->taps)) {
        int64_t offset = compute_coarse_index(c, position, tap);
        if (offset != BETWEEN_STRIDES)
            add_products(sum, offset == OUTSIDE ? nullptr : coarse + offset, plane, filter + k,
                         c->fine_channels * taps, c->coarse_channels);
    }
}

static void sum_filter(const struct convolution *c, int64_t index, struct sum *sum)
{
    int64_t tap[SPATIAL_RANK], position[SPATIAL_RANK] = {};
    int64_t pair = unravel_index(index, c->taps, tap), channel = pair / c->fine_channels;
    int64_t fine_plane = compute_volume(c->fine_size),
            coarse_plane = compute_volume(c->coarse_size);
    int64_t group = channel / c->coarse_channels;
    const double *fine =
        c->fine + (group * c->fine_channels + pair % c->fine_channels) * fine_plane;
    const double *coarse = c->coarse + channel * coarse_plane;
    for (int64_t p = 0; p < coarse_plane; p++, advance_position(position, c->coarse_size)) {
        int64_t offset = compute_fine_index(c, position, tap);
        add_products(sum, offset == OUTSIDE ? nullptr : fine + offset,
                     c->groups * c->fine_channels * fine_plane, coarse + p,
                     c->groups * c->coarse_channels * coarse_plane, c->batch);
    }
}

static struct convolution make_convolution(const struct layer_spec *layer, double *const *values)
{
    enum role fine_role = layer_is_deconvolution(layer) ? ROLE_Y : ROLE_X;
    enum role coarse_role = fine_role == ROLE_X ? ROLE_Y : ROLE_X;
    struct shape fine = layer_get_shape(layer, fine_role),
                 coarse = layer_get_shape(layer, coarse_role);
    const double *by_role[ROLE_CHANNELS] = {};
    by_role[layer_get_role(layer, SLOT_A)] = values[SLOT_A];
    by_role[layer_get_role(layer, SLOT_B)] = values[SLOT_B];
    struct convolution c = {.fine = by_role[fine_role],
                            .coarse = by_role[coarse_role],
                            .filter = by_role[ROLE_W],
                            .batch = fine.size[0],
                            .groups = layer->groups,
                            .fine_channels = fine.size[1] / layer->groups,
                            .coarse_channels = coarse.size[1] / layer->groups};
    for (int axis = 0; axis < SPATIAL_RANK; axis++) {
        int layer_axis = axis - SPATIAL_RANK + fine.rank - 2;
        c.fine_size[axis] = layer_axis < 0 ? 1 : fine.size[2 + layer_axis];
        c.coarse_size[axis] = layer_axis < 0 ? 1 : coarse.size[2 + layer_axis];
        c.taps[axis] = layer_axis < 0 ? 1 : layer->w.size[2 + layer_axis];
        c.stride[axis] = layer_axis < 0 ? 1 : layer->stride[layer_axis];
        c.dilation[axis] = layer_axis < 0 ? 1 : layer->dilation[layer_axis];
        c.pad[axis] = layer_axis < 0 ? 0 : layer->pad_before[layer_axis];
    }
    return c;
}

/* Returns the index of the matrix of `operand` that is broadcast to output matrix `batch`. */
static int64_t get_broadcast_index(const struct shape *operand, const struct shape *other,
                                   int64_t batch)
{
    int64_t matrix = 0, step = 1;
    for (int reverse_axis = 3; reverse_axis <= operand->rank; reverse_axis++) {
        int64_t size = operand->size[operand->rank - reverse_axis];
        int64_t broadcast_size = size == 1 && reverse_axis <= other->rank
                                     ? other->size[other->rank - reverse_axis]
                                     : size;
        matrix += batch % broadcast_size % size * step;
        step *= size;
        batch /= broadcast_size;
    }
    return matrix;
}

static void sum_matmul(const struct inputs *inputs, int64_t index, struct sum *sum)
{
    const struct shape *a = &inputs->layer->x, *b = &inputs->layer->w;
    int64_t rows = a->rank > 1 ? a->size[a->rank - 2] : 1, depth = a->size[a->rank - 1];
    int64_t columns = b->rank > 1 ? b->size[b->rank - 1] : 1, batch = index / columns / rows;
    int64_t row = get_broadcast_index(a, b, batch) * rows + index / columns % rows;
    int64_t column = get_broadcast_index(b, a, batch) * depth * columns + index % columns;
    add_products(sum, inputs->values[SLOT_A] + row * depth, 1, inputs->values[SLOT_B] + column,
                 columns, depth);
}

static int64_t compute_plane_size(const struct shape *shape)
{
    int64_t plane = 1;
    for (int axis = 2; axis < shape->rank; axis++)
        plane *= shape->size[axis];
    return plane;
}

static void sum_channel(const struct inputs *inputs, int64_t channel, struct sum *sum)
{
    const struct shape *dy = &inputs->layer->x;
    int64_t plane = compute_plane_size(dy);
    for (int64_t image = 0; image < dy->size[0]; image++)
        for (int64_t offset = 0; offset < plane; offset++)
            add_term(sum, inputs->values[SLOT_A][(image * dy->size[1] + channel) * plane + offset]);
}

static struct sum compute_output_sum(const struct inputs *inputs, int64_t index)
{
    const struct convolution *c = &inputs->convolution;
    const struct shape *out = &inputs->out;
    enum operation operation = inputs->layer->operation;
    struct sum sum = {};
    if (operation == OPERATION_COPY)
        add_term(&sum, inputs->values[SLOT_A][index]);
    else if (operation == OPERATION_BIAS_BACKWARD)
        sum_channel(inputs, index, &sum);
    else if (operation == OPERATION_MATMUL)
        sum_matmul(inputs, index, &sum);
    else
        (!c->coarse ? sum_coarse : !c->fine ? sum_fine : sum_filter)(c, index, &sum);

    if (inputs->values[SLOT_BIAS]) {
        int64_t channel = operation == OPERATION_MATMUL
                              ? index % out->size[out->rank - 1]
                              : index / compute_plane_size(out) % out->size[1];
        add_term(&sum, inputs->values[SLOT_BIAS][channel]);
    }
    if (inputs->values[SLOT_RESIDUAL])
        add_term(&sum, inputs->values[SLOT_RESIDUAL][index]);
    return sum;
}

static double apply_activation(const struct activation *activation, double x)
{
    if (isnan(x))
        return x;
    switch (activation->kind) {
    case ACTIVATION_RELU:
        return fmax(x, 0);
    case ACTIVATION_CLAMP:
        return fmin(fmax(x, activation->alpha), activation->beta);
    case ACTIVATION_LEAKY_RELU:
        return x < 0 ? x * activation->alpha : x;
    case ACTIVATION_SIGMOID:
        return 1 / (1 + exp(-x));
    case ACTIVATION_SILU:
        return x / (1 + exp(-x));
    case ACTIVATION_HARD_SWISH:
        return x * fmin(fmax(x + 3, 0), 6) / 6;
    case ACTIVATION_GELU:
        return x * erfc(-x / sqrt(2)) / 2;
    default:
        return x;
    }
}

static struct inputs read_inputs(const struct layer_spec *layer, const struct operand *operands)
{
    struct inputs inputs = {.layer = layer,
                            .finite = true,
                            .has_small_integers = true,
                            .out = layer_get_shape(layer, layer_get_role(layer, SLOT_OUT))};
    for (enum slot slot = 0; slot < SLOT_OUT; slot++) {
        if (layer_get_role(layer, slot) == ROLE_NONE)
            continue;
        inputs.values[slot] = allocate_zeroed(operands[slot].elements, sizeof(double));
        for (int64_t i = 0; i < operands[slot].elements; i++) {
            double value = inputs.values[slot][i] = operand_get(&operands[slot], i);
            inputs.finite &= isfinite(value) != 0;
            inputs.has_small_integers &= fabs(value) <= MAX_EXACT_OPERAND && value == rint(value);
        }
    }
    if (layer_is_convolution(layer))
        inputs.convolution = make_convolution(layer, inputs.values);
    return inputs;
}

/* Returns the largest error allowed in `value`, which is `sum` after the activation. */
static double compute_tolerance(const struct inputs *inputs, const struct sum *sum, double value)
{
    const struct activation *activation = &inputs->layer->activation;
    if (dtype_is_integer(inputs->layer->out_dtype) || !isfinite(sum->magnitudes))
        return 0;
    bool is_exact =
        sum->magnitudes == 0 || (inputs->has_small_integers && sum->magnitudes < EXACT_SUM_LIMIT);
    double tolerance = is_exact ? 0 : fmax(OUTPUT_BOUND * sum->magnitudes, FLT_MIN);
    if (activation->kind <= ACTIVATION_CLAMP)
        return tolerance;
    /* No activation is steeper than hard swish, except a leaky ReLU. */
    double max_slope = fmax(1.5, fabsf(activation->alpha));
    return max_slope * OUTPUT_BOUND * sum->magnitudes + ACTIVATION_BOUND * fabs(value) + FLT_MIN;
}

struct reference reference_create(const struct layer_spec *layer, const struct operand *operands,
                                  double budget)
{
    struct inputs inputs = read_inputs(layer, operands);
    int64_t elements = shape_count_elements(&inputs.out);
    double sampled_fraction = fmin(1, budget / fmax(1, layer_count_multiply_adds(layer)));
    struct reference reference = {
        .count = min64(elements,
                       max64(MIN_SAMPLE_COUNT, (int64_t)(sampled_fraction * (double)elements))),
        .finite_inputs = inputs.finite};
    reference.expected = allocate_zeroed(reference.count, sizeof *reference.expected);

    struct random random = {};
    double sum_squares = 0, value_squares = 0, term_squares = 0;
    for (int64_t i = 0; i < reference.count; i++) {
        int64_t index = random_between(&random, i * elements / reference.count,
                                       (i + 1) * elements / reference.count - 1);
        struct sum sum = compute_output_sum(&inputs, index);
        if (dtype_is_integer(layer->out_dtype))
            sum.total = dtype_round_double(layer->out_dtype, sum.total);
        double value = apply_activation(&layer->activation, sum.total);
        reference.expected[i] =
            (struct expectation){index, value, compute_tolerance(&inputs, &sum, value),
                                 sum.unspecified || (isnan(value) && !isnan(sum.total))};
        if (!isfinite(sum.total))
            continue;
        sum_squares += sum.total * sum.total;
        value_squares += value * value;
        term_squares += sum.squares;
    }
    reference.norm = sqrt(fmax(sum_squares, value_squares));
    /* With random signs, the two sums of squares would be about equal. */
    reference.terms_cancel = sum_squares < term_squares / 4;

    for (enum slot slot = 0; slot < SLOT_OUT; slot++)
        free(inputs.values[slot]);
    return reference;
}

void reference_destroy(struct reference *reference)
{
    free(reference->expected);
}

/* Returns the absolute error of `actual`, or infinity if it does not match a non-finite value or is
 * an unexpected NaN. */
static double compute_error(enum dtype dtype, double actual, const struct expectation *expected)
{
    if (expected->unspecified || actual == expected->value ||
        (isnan(actual) && isnan(expected->value)))
        return 0;
    if (isnan(actual) || !isfinite(expected->value))
        return INFINITY;
    return dtype_compute_error(dtype, actual, expected->value);
}

const char *reference_find_mismatch(const struct reference *reference, const struct operand *out,
                                    double tolerance_scale)
{
    static char message[512];
    enum dtype dtype = out->array.dtype;
    if (reference->finite_inputs && reference->count < out->elements && !dtype_is_integer(dtype)) {
        for (int64_t index = 0; index < out->elements; index++) {
            if (isnan(operand_get(out, index))) {
                snprintf(message, sizeof message, "element %" PRId64 " is NaN", index);
                return message;
            }
        }
    }

    double max_excess = 0, squares = 0;
    int64_t wrong_count = 0;
    const struct expectation *worst = nullptr;
    for (int64_t i = 0; i < reference->count; i++) {
        const struct expectation *expected = &reference->expected[i];
        double error = compute_error(dtype, operand_get(out, expected->index), expected);
        squares += error * error;
        if (error <= tolerance_scale * expected->tolerance)
            continue;
        wrong_count++;
        if (error / expected->tolerance > max_excess) {
            max_excess = error / expected->tolerance;
            worst = expected;
        }
    }
    double l2_error = sqrt(squares);
    if (worst)
        snprintf(message, sizeof message,
                 "%" PRId64 " of %" PRId64 " elements are out of bounds; element %" PRId64
                 " (in PyTorch's order) is %.9g, expected %.9g within %.3g",
                 wrong_count, reference->count, worst->index, operand_get(out, worst->index),
                 worst->value, tolerance_scale * worst->tolerance);
    else if (!reference->terms_cancel &&
             l2_error > tolerance_scale * L2_BOUND * reference->norm + FLT_MIN)
        snprintf(message, sizeof message, "the relative L2 error is %.3g, expected at most %g",
                 l2_error / reference->norm, tolerance_scale * L2_BOUND);
    else
        return nullptr;
    return message;
}
