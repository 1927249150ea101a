/* Computes a job's expected output in float64 from the definitions, and checks results against the
 * documented error bounds. */
#ifndef TESTS_SUPPORT_C_REFERENCE_H
#define TESTS_SUPPORT_C_REFERENCE_H

#include "tests/support/c/operand.h"

struct expectation {
    int64_t index;
    double value, tolerance;
    /* Any value is accepted: a non-finite factor multiplies padding, or an activation has a limit
     * at an infinite input but its formula gives NaN. */
    bool unspecified;
};

struct reference {
    struct expectation *expected;
    int64_t count;
    bool finite_inputs;
    double norm;       /* of the results, or of the activation's inputs if that is larger */
    bool terms_cancel; /* far more than random signs would make them */
};

/* Computes every output if that takes at most `budget` multiply-adds, and otherwise a stratified
 * sample. */
struct reference reference_create(const struct layer_spec *layer, const struct operand *operands,
                                  double budget);
void reference_destroy(struct reference *reference);

/* Returns nullptr if `out` is within the bounds, and otherwise a message in a static buffer.
 * `tolerance_scale` multiplies the floating-point bounds; it is 1 for convd's results. */
const char *reference_find_mismatch(const struct reference *reference, const struct operand *out,
                                    double tolerance_scale);

#endif
