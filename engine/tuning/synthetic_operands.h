/* Generates operands to time plans on. Copy jobs fill them, so that filling is scheduled like other
 * work. */
#ifndef ENGINE_TUNING_SYNTHETIC_OPERANDS_H
#define ENGINE_TUNING_SYNTHETIC_OPERANDS_H

#include "engine/job.h"
#include "engine/shape/job_spec.h"

constexpr int FILL_PATTERN_LENGTH = 1024;

struct synthetic_operand {
    struct job_operand operand; /* for the jobs that are timed */
    struct job_operand memory;  /* the same memory, from its start */
    struct plan *fill;          /* repeats `pattern` over `memory`; NULL for the output */
    void *pattern;
    int64_t charged_bytes;
};

struct synthetic_operands {
    struct synthetic_operand slot[SLOT_COUNT];
    struct quota_account *account;
    int64_t last_operand_bytes; /* size of the last operand that was allocated, or that failed */
};

/* Allocates the operands of `spec` and its `result` from problem_from_spec, and charges them to
 * `account`. A resident B must be dense. The caller calls synthetic_operands_free even after
 * an error. */
enum convd_error synthetic_operands_create(struct synthetic_operands *operands,
                                           struct device *device, const struct job_spec *spec,
                                           const struct tensor_desc *result,
                                           struct quota_account *account, struct error *error);
void synthetic_operands_free(struct synthetic_operands *operands);

#endif
