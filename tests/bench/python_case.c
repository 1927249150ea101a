/* Exports to the Python backends the operands and the result check that the C backends use. */
#include <string.h>

#include "tests/bench/measure.h"
#include "tests/bench/shapes.h"
#include "tests/bench/worker.h"
#include "tests/support/c/reference.h"
#include "tests/support/c/test_case.h"

#define EXPORT [[gnu::visibility("default")]]

static struct test_case test_case;
static struct reference reference;

/* Replaces the open case. Its operands are dense, in PyTorch's order. */
EXPORT void case_open(const char *json)
{
    struct layer_spec layer = shape_line_parse(json).layer;
    layer.layout = LAYOUT_NCHW;
    test_case_destroy(&test_case);
    reference_destroy(&reference);
    test_case_define(&test_case, &layer, nullptr);
    test_case_fill(&test_case, nullptr);
    reference = reference_create(&layer, test_case.operand, CHECK_MULTIPLY_ADDS);
}

EXPORT bool case_is_resident(void)
{
    return test_case.layer.resident;
}

EXPORT int case_get_copy_count(int cold_mib)
{
    return compute_copy_count(&test_case.layer, cold_mib);
}

/* Returns an array's data, and stores its `rank` and `shape`. `index` is 0 or 1 for an input, and 2
 * for the result. */
EXPORT void *case_get_array(int index, int *rank, int64_t *shape)
{
    const struct operand *operand = &test_case.operand[index < 2 ? index : SLOT_OUT];
    *rank = operand->array.rank;
    memcpy(shape, operand->array.shape, sizeof operand->array.shape);
    return operand->first;
}

EXPORT const char *case_find_mismatch(bool peer)
{
    return reference_find_mismatch(&reference, &test_case.operand[SLOT_OUT],
                                   peer ? PEER_TOLERANCE_SCALE : 1);
}

EXPORT double count_multiply_adds(const char *json)
{
    struct layer_spec layer = shape_line_parse(json).layer;
    return layer_count_multiply_adds(&layer);
}

EXPORT double measure_machine_peak(const char *model, int threads)
{
    return measure_peak_multiply_adds_per_ns(model, threads);
}
