/* Fails each allocation between opening and closing a device, either once or persistently. A step
 * may fail only with CONVD_OUT_OF_MEMORY, must leak nothing, and must succeed when retried. */
#include "engine/planner.h"
#include "tests/support/c/assertions.h"
#include "tests/support/c/failing_allocator.h"
#include "tests/support/c/problem_generator.h"
#include "tests/support/c/reference.h"
#include "tests/support/c/test_case.h"

/* Plan search repeats a few allocation sites many times, so later allocations are sampled
 * geometrically. */
constexpr int EXHAUSTIVE_ALLOCATION_COUNT = 40;
constexpr int SAMPLING_DIVISOR = 8;

static bool has_injected_failure;

/* Returns whether a step that returned `status` must be retried. If so, disables failure injection.
 */
static bool must_retry(enum convd_error status, const struct error *error)
{
    if (!status)
        return false;
    if (status != CONVD_OUT_OF_MEMORY || !allocator_has_failed())
        fail("%s", error->message);
    has_injected_failure = true;
    allocator_fail_at(0, false);
    return true;
}

static void ignore_plan(void *, const char *, struct plan *, const char *)
{
}

static void run_with_retries(struct device *device, const struct problem *problem,
                             const struct job *job_template)
{
    struct plan *plan;
    struct error error;
    while (must_retry(planner_get_plan(device, problem, &(struct plan_options){}, &plan, &error),
                      &error))
        continue;
    struct job job;
    do {
        job = *job_template;
        job.plan = plan;
    } while (must_retry(job_run(&job), &job.error));
    plan_release(plan);
}

static struct tensor *upload_with_retries(struct device *device, const struct operand *operand)
{
    struct job_spec spec = {.operation = OPERATION_COPY, .operand = {operand->array}, .groups = 1};
    struct problem copy;
    struct tensor_desc array;
    struct tensor *tensor;
    struct error error;
    REQUIRE_OK(problem_from_spec(&spec, &copy, &array, &error), error);
    while (must_retry(tensor_create(device, &array, nullptr, &tensor, &error), &error))
        continue;
    run_with_retries(
        device, &copy,
        &(struct job){.operand[SLOT_A].host = operand->first, .operand[SLOT_OUT].tensor = tensor});
    return tensor;
}

static void run_device_lifecycle(struct test_case *test_case, const struct reference *reference)
{
    struct device *device;
    struct error error;
    while (must_retry(device_open("cpu", &(struct device_options){.threads = 2}, &device, &error),
                      &error))
        continue;
    test_case->resident = test_case->layer.resident
                              ? upload_with_retries(device, &test_case->operand[SLOT_B])
                              : nullptr;
    struct job job;
    test_case_make_job(test_case, nullptr, &job);
    for (int run_index = 0; run_index < 2; run_index++) {
        REQUIRE(operand_poison(&test_case->operand[SLOT_OUT]));
        run_with_retries(device, &test_case->problem, &job);
        const char *mismatch = reference_find_mismatch(reference, &test_case->operand[SLOT_OUT], 1);
        if (mismatch)
            fail("%s", mismatch);
    }
    must_retry(planner_enumerate_plans(device, &test_case->problem,
                                       &(struct plan_options){.forced = "naive"}, ignore_plan,
                                       nullptr, &error),
               &error);
    tensor_release(test_case->resident);
    test_case->resident = nullptr;
    REQUIRE(device->ops->get_usage(device).used_bytes == 0);
    device_close(device);
}

static void fail_each_allocation(const struct layer_spec *layer, bool is_persistent)
{
    struct test_case test_case;
    test_case_define(&test_case, layer, nullptr);
    test_case_fill(&test_case, nullptr);
    struct reference reference = reference_create(layer, test_case.operand, 1e5);
    int64_t live_count = allocator_get_live_count();
    for (int ordinal = 1;;
         ordinal += ordinal < EXHAUSTIVE_ALLOCATION_COUNT ? 1 : ordinal / SAMPLING_DIVISOR) {
        has_injected_failure = false;
        allocator_fail_at(ordinal, is_persistent);
        run_device_lifecycle(&test_case, &reference);
        has_injected_failure |= allocator_has_failed();
        allocator_fail_at(0, false);
        if (allocator_get_live_count() != live_count)
            fail("failing allocation %d leaked memory", ordinal);
        if (!has_injected_failure) {
            REQUIRE(ordinal > 5);
            break;
        }
    }
    reference_destroy(&reference);
    test_case_destroy(&test_case);
}

int main(void)
{
    for (int ordinal = 0; ordinal < 8; ordinal++) {
        struct layer_spec layer = generate_indexed_layer(6, ordinal, 1e5);
        fail_each_allocation(&layer, ordinal % 2);
    }
    return 0;
}
