#include "engine/tuning/synthetic_operands.h"

#include <inttypes.h>
#include <stdlib.h>

#include "engine/planner.h"

/* Returns at least FILL_PATTERN_LENGTH random elements from malloc, or NULL. Floating-point values
 * have magnitudes from 0.5 to 1, which avoids slow subnormal arithmetic. Integers that may be
 * indices are 0 or 1. */
static void *create_fill_pattern(enum dtype dtype)
{
    static const struct {
        uint32_t random_bits, fixed_bits;
    } formats[DTYPE_COUNT] = {
        [DTYPE_F32] = {0x807fffff, 0x3f000000},
        [DTYPE_F16] = {0x83ff83ff, 0x38003800},
        [DTYPE_BF16] = {0x807f807f, 0x3f003f00},
        [DTYPE_I8] = {UINT32_MAX, 0},
        [DTYPE_I16] = {UINT32_MAX, 0},
        [DTYPE_I32] = {1, 0},
        [DTYPE_U8] = {0x01010101, 0},
        [DTYPE_BOOL] = {0x01010101, 0},
        [DTYPE_F64] = {0x800fffff, 0x3fe00000},
    };
    uint32_t *words = malloc(2 * FILL_PATTERN_LENGTH * sizeof *words), random = 1;
    for (int i = 0; words && i < 2 * FILL_PATTERN_LENGTH; i++) {
        random = random * 1664525 + 1013904223;
        words[i] = (random & formats[dtype].random_bits) | formats[dtype].fixed_bits;
        if (dtype == DTYPE_I64)
            words[i] = i % 2 ? 0 : random >> 31;
    }
    return words;
}

static enum convd_error plan_fill(struct synthetic_operand *synthetic, struct device *device,
                                  const struct tensor_desc *rows, struct error *error)
{
    struct job_spec spec = {.operation = OPERATION_COPY, .operand[SLOT_A] = *rows, .groups = 1};
    spec.operand[SLOT_A].strides[0] = 0;
    struct problem problem;
    struct tensor_desc result;
    synthetic->pattern = create_fill_pattern(rows->dtype);
    if (!synthetic->pattern)
        return error_set(error, CONVD_OUT_OF_MEMORY,
                         "out of memory while creating benchmark operands");
    if (problem_from_spec(&spec, &problem, &result, error) != CONVD_OK)
        return error->code;
    return planner_get_plan(device, &problem, &(struct plan_options){}, &synthetic->fill, error);
}

static enum convd_error allocate_on_host(struct synthetic_operand *synthetic, int64_t bytes,
                                         struct quota_account *account, struct error *error)
{
    if (!quota_charge(account, bytes))
        return error_set(error, CONVD_QUOTA_EXCEEDED,
                         "a benchmark operand of %" PRId64 " bytes would exceed the memory limit",
                         bytes);
    synthetic->charged_bytes = bytes;
    synthetic->memory.host = aligned_alloc(BUFFER_ALIGNMENT, bytes);
    if (!synthetic->memory.host)
        return error_set(error, CONVD_OUT_OF_MEMORY,
                         "out of memory while creating benchmark operands");
    return CONVD_OK;
}

enum convd_error synthetic_operands_create(struct synthetic_operands *operands,
                                           struct device *device, const struct job_spec *spec,
                                           const struct tensor_desc *result,
                                           struct quota_account *account, struct error *error)
{
    *operands = (struct synthetic_operands){.account = account};
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        const struct tensor_desc *array = slot == SLOT_OUT ? result : &spec->operand[slot];
        struct synthetic_operand *synthetic = &operands->slot[slot];
        if (array->dtype == DTYPE_NONE)
            continue;

        struct span span = tensor_desc_get_span(array);
        int64_t row_bytes = FILL_PATTERN_LENGTH * dtype_get_size(array->dtype);
        int64_t row_count = max64(1, ceil_div(span.end - span.begin, row_bytes));
        operands->last_operand_bytes = row_count * row_bytes;
        struct tensor_desc rows = {.dtype = array->dtype,
                                   .rank = 2,
                                   .shape = {row_count, FILL_PATTERN_LENGTH},
                                   .strides = {FILL_PATTERN_LENGTH, 1}};
        enum convd_error status =
            slot == SLOT_B && spec->resident_b
                ? tensor_create(device, &rows, account, &synthetic->memory.tensor, error)
                : allocate_on_host(synthetic, operands->last_operand_bytes, account, error);
        if (status == CONVD_OK && slot != SLOT_OUT)
            status = plan_fill(synthetic, device, &rows, error);
        if (status != CONVD_OK)
            return status;
        synthetic->operand = synthetic->memory;
        if (synthetic->memory.host)
            synthetic->operand.host = (char *)synthetic->memory.host - span.begin;
    }
    return CONVD_OK;
}

void synthetic_operands_free(struct synthetic_operands *operands)
{
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        struct synthetic_operand *synthetic = &operands->slot[slot];
        if (synthetic->fill)
            plan_release(synthetic->fill);
        free(synthetic->pattern);
        free(synthetic->memory.host);
        tensor_release(synthetic->memory.tensor);
        quota_refund(operands->account, synthetic->charged_bytes);
    }
    *operands = (struct synthetic_operands){};
}
