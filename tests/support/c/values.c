#include "tests/support/c/values.h"

#include <math.h>

/* Limits on a magnitude, so that sums neither overflow nor underflow in float32. */
constexpr double MAX_MAGNITUDE = 1e12;
constexpr double MIN_MAGNITUDE = 1e-12;
constexpr double MAX_F16_MAGNITUDE = 6e4;

enum { MAX_FACTORS = 2 };

const char *const value_kind_names[VALUE_KIND_COUNT] = {
    "signed", "positive", "same-sign", "cancelling", "non-finite", "uneven", "whole", "outliers"};

enum factor_kind { FACTOR_WIDE_RANGE, FACTOR_SPARSE, FACTOR_HEAVY_TAILED, FACTOR_OUTLIERS };

struct factor {
    enum factor_kind kind;
    uint64_t seed;
    double decades, probability;
    int64_t run_length[MAX_RANK]; /* consecutive indices that share one factor, on each axis */
};

enum value_kind generate_value_kind(struct random *random)
{
    return RANDOM_CHOICE(random, VALUES_SIGNED, VALUES_SIGNED, VALUES_SIGNED, VALUES_POSITIVE_A,
                         VALUES_SAME_SIGN, VALUES_CANCELLING, VALUES_NON_FINITE, VALUES_NON_FINITE,
                         VALUES_UNEVEN, VALUES_UNEVEN, VALUES_UNEVEN, VALUES_UNEVEN, VALUES_UNEVEN,
                         VALUES_SMALL_INTEGERS, VALUES_SMALL_INTEGERS, VALUES_OUTLIERS_IN_CONSTANT);
}

static struct factor generate_factor(struct random *random, const struct shape *shape,
                                     enum factor_kind kind)
{
    struct factor factor = {.kind = kind, .seed = random_bits(random)};
    factor.decades = random_real(random, 0.5, random_one_in(random, 2) ? 3 : 8);
    factor.probability = pow(10, random_real(random, kind == FACTOR_SPARSE ? -2.5 : -3.5, -0.1));
    bool per_element = random_one_in(random, 3);
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t size = max64(shape->size[axis], 1), part = random_between(random, 1, size);
        factor.run_length[axis] =
            per_element ? 1 : RANDOM_CHOICE(random, 1, 1, 1, size, size, part);
    }
    return factor;
}

static double compute_factor(const struct factor *factor, const struct shape *shape, int64_t index)
{
    uint64_t run = 0;
    for (int axis = shape->rank - 1; axis >= 0; index /= shape->size[axis--])
        run = run * (uint64_t)shape->size[axis] +
              (uint64_t)(index % shape->size[axis] / factor->run_length[axis]);
    struct random random = random_stream(factor->seed, run);
    double uniform = random_real(&random, 0, 1);
    switch (factor->kind) {
    case FACTOR_WIDE_RANGE:
        return pow(10, factor->decades * (2 * uniform - 1));
    case FACTOR_SPARSE:
        return uniform < factor->probability;
    case FACTOR_HEAVY_TAILED:
        return pow(1 - uniform, -factor->decades / 2);
    default:
        return uniform < factor->probability ? pow(10, factor->decades) : 1;
    }
}

static double generate_integer(struct random *random, enum value_kind kind, enum dtype dtype)
{
    int64_t high = (INT64_C(1) << (8 * dtype_get_size(dtype) - 1)) - 1, low = -high - 1;
    if (kind == VALUES_SAME_SIGN || kind == VALUES_CANCELLING)
        return (double)(kind == VALUES_CANCELLING ? high : low);
    return (double)(kind == VALUES_NON_FINITE ? RANDOM_CHOICE(random, low, high)
                                              : random_between(random, low, high));
}

static double generate_real(struct random *random, enum value_kind kind, enum slot slot,
                            int64_t index)
{
    if (kind == VALUES_CANCELLING)
        return slot == SLOT_A ? 0.7 : index % 2 ? -0.3 : 0.3;
    if (kind == VALUES_SAME_SIGN)
        return random_real(random, 0.25, 0.5);
    if (kind == VALUES_POSITIVE_A && slot == SLOT_A)
        return fmax(random_real(random, -2, 1), 0);
    return random_real(random, -1, 1);
}

static void set_clamped(const struct operand *operand, int64_t index, double value)
{
    double limit = operand->array.dtype == DTYPE_F16 ? MAX_F16_MAGNITUDE : MAX_MAGNITUDE;
    operand_set(operand, index, fabs(value) < MIN_MAGNITUDE ? 0 : fmax(fmin(value, limit), -limit));
}

static void fill_uneven(const struct operand *operand, const struct shape *shape, enum slot slot,
                        struct random *random)
{
    enum value_kind base =
        RANDOM_CHOICE(random, VALUES_SIGNED, VALUES_POSITIVE_A, VALUES_SAME_SIGN);
    struct factor factors[MAX_FACTORS];
    int64_t factor_count =
        slot == SLOT_A ? RANDOM_CHOICE(random, 0, 1, 1, 1, 2) : RANDOM_CHOICE(random, 0, 0, 1, 2);
    for (int64_t f = 0; f < factor_count; f++)
        factors[f] = generate_factor(random, shape, random_between(random, 0, FACTOR_OUTLIERS));
    /* A large bias or residual would widen the bound of every output. */
    double scale = slot > SLOT_B && !random_one_in(random, 4) ? 1e-9 : 1;
    for (int64_t i = 0; i < operand->elements; i++) {
        double value = scale * generate_real(random, base, slot, i);
        for (int64_t f = 0; f < factor_count; f++)
            value *= compute_factor(&factors[f], shape, i);
        set_clamped(operand, i, value);
    }
}

static void fill_small_integers(const struct operand *operand, const struct shape *shape,
                                struct random *random)
{
    int64_t high = RANDOM_CHOICE(random, 1, 3, 15, 255), low = RANDOM_CHOICE(random, -high, 0, 1);
    struct factor mask = generate_factor(random, shape, FACTOR_SPARSE);
    bool is_sparse = random_one_in(random, 3);
    for (int64_t i = 0; i < operand->elements; i++)
        operand_set(operand, i,
                    is_sparse && compute_factor(&mask, shape, i) == 0
                        ? 0
                        : (double)random_between(random, low, high));
}

static void fill_outliers(const struct operand *operand, enum slot slot, struct random *random)
{
    double constant = slot > SLOT_B ? 0 : random_real(random, 0.01, 0.02);
    for (int64_t i = 0; i < operand->elements; i++)
        operand_set(operand, i, constant);
    for (int64_t i = 0; slot == SLOT_A && i < operand->elements;
         i += random_between(random, 1, RANDOM_CHOICE(random, 300, 3000, operand->elements)))
        set_clamped(operand, i, constant * pow(10, random_real(random, 4, 9)));
}

static void add_non_finite_values(const struct operand *operand, enum slot slot,
                                  struct random *random)
{
    static const double non_finite[] = {NAN, INFINITY, -INFINITY};
    for (int64_t count = RANDOM_CHOICE(random, 0, slot == SLOT_A, 1, 2); count > 0; count--) {
        int64_t index = random_between(random, 0, operand->elements - 1);
        operand_set(operand, index, non_finite[random_between(random, 0, 2)]);
    }
}

void fill_operand(const struct operand *operand, const struct shape *shape, enum slot slot,
                  enum value_kind kind, struct random *random)
{
    enum dtype dtype = operand->array.dtype;
    if (dtype_is_integer(dtype)) {
        for (int64_t i = 0; i < operand->elements; i++)
            operand_set(operand, i, generate_integer(random, kind, dtype));
    } else if (kind == VALUES_UNEVEN) {
        fill_uneven(operand, shape, slot, random);
    } else if (kind == VALUES_SMALL_INTEGERS) {
        fill_small_integers(operand, shape, random);
    } else if (kind == VALUES_OUTLIERS_IN_CONSTANT) {
        fill_outliers(operand, slot, random);
    } else {
        for (int64_t i = 0; i < operand->elements; i++)
            operand_set(operand, i, generate_real(random, kind, slot, i));
        if (kind == VALUES_NON_FINITE && operand->elements)
            add_non_finite_values(operand, slot, random);
    }
}
