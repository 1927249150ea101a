/* Random operand values, from ordinary ones to those that expose rounding errors. */
#ifndef TESTS_SUPPORT_C_VALUES_H
#define TESTS_SUPPORT_C_VALUES_H

#include "tests/support/c/operand.h"

enum value_kind {
    VALUES_SIGNED,
    VALUES_POSITIVE_A, /* as after a ReLU */
    VALUES_SAME_SIGN,  /* rounding errors accumulate */
    VALUES_CANCELLING, /* a constant A and a B of alternating sign */
    VALUES_NON_FINITE,
    /* A, B or both are multiplied by wide-range, sparse or heavy-tailed factors. A factor is
     * constant along a random subset of the axes, so it may scale items, channels, pixels or taps.
     */
    VALUES_UNEVEN,
    VALUES_SMALL_INTEGERS, /* integers from -255 to 255, dense or sparse */
    /* Constant operands with a few large values in A: each later addition has the same error. */
    VALUES_OUTLIERS_IN_CONSTANT,
    VALUE_KIND_COUNT
};

extern const char *const value_kind_names[VALUE_KIND_COUNT];

enum value_kind generate_value_kind(struct random *random);

/* Sets every element of `operand`, whose shape in PyTorch's order is `shape`. */
void fill_operand(const struct operand *operand, const struct shape *shape, enum slot slot,
                  enum value_kind kind, struct random *random);

#endif
