/* Tests the planner's options, the disabling of solvers, and the bounds on the plan and
 * packed-weight caches. */
#include <stdio.h>
#include <string.h>

#include "engine/planner.h"
#include "tests/support/c/assertions.h"
#include "tests/support/c/problem_generator.h"
#include "tests/support/c/test_case.h"

static struct device *device;

static struct plan_options force_plan(const char *name)
{
    struct plan_options options = {};
    snprintf(options.forced, sizeof options.forced, "%s", name);
    return options;
}

static void assert_plan_error(const struct test_case *test_case, struct plan_options options,
                              enum convd_error expected_status, const char *expected_text)
{
    struct plan *plan;
    struct error error = {};
    if (planner_get_plan(device, &test_case->problem, &options, &plan, &error) != expected_status ||
        !strstr(error.message, expected_text))
        fail("forcing \"%s\" gave \"%s\", expected \"%s\"", options.forced, error.message,
             expected_text);
}

static bool is_solver_chosen(const struct test_case *test_case, struct plan_options options,
                             const char *solver)
{
    struct plan *plan = test_case_plan(test_case, device, &options);
    bool has_solver = plan_has_solver(plan, solver);
    plan_release(plan);
    return has_solver;
}

static void test_listed_plans_can_be_forced_and_none_is_cheaper(const struct test_case *test_case)
{
    struct plan *chosen = test_case_plan(test_case, device, nullptr);
    struct plan_list list = test_case_list_plans(test_case, device, nullptr);
    for (int i = 0; i < list.count; i++) {
        struct plan_options options = force_plan(list.plan[i]->name);
        struct plan *forced = test_case_plan(test_case, device, &options);
        if (strcmp(forced->name, options.forced) != 0)
            fail("forcing %s gave %s", options.forced, forced->name);
        if (plan_get_cost_ns(forced) < plan_get_cost_ns(chosen) * (1 - 1e-9))
            fail("%s was chosen, though %s is cheaper", chosen->name, forced->name);
        plan_release(forced);
    }
    plan_list_release(&list);
    plan_release(chosen);
}

static void test_workspace_limit_is_respected(const struct test_case *test_case)
{
    struct plan_options options = {};
    for (int step = 0; step < 4; step++) {
        struct plan *plan = test_case_plan(test_case, device, &options);
        int64_t bytes = plan_get_job_bytes(plan);
        plan_release(plan);
        REQUIRE(!options.workspace_limit || bytes <= options.workspace_limit);
        options.workspace_limit = step == 2 ? 1 : max64(bytes - 1, 1);
    }
}

static void test_direct_excludes_fast_algorithms(const struct test_case *test_case)
{
    struct plan_list list =
        test_case_list_plans(test_case, device, &(struct plan_options){.direct = true});
    REQUIRE(list.count > 0);
    for (int i = 0; i < list.count; i++) {
        const struct solver *solver;
        for (int index = 0; (solver = planner_get_solver(device, index)); index++) {
            bool transforms = strstr(solver->name, "winograd") || strstr(solver->name, "fft");
            REQUIRE(solver->uses_fast_algorithm || !transforms);
            REQUIRE(!solver->uses_fast_algorithm || !plan_has_solver(list.plan[i], solver->name));
        }
    }
    plan_list_release(&list);
}

static void test_invalid_forced_plan_reports_reason(const struct test_case *test_case)
{
    assert_plan_error(test_case, force_plan("wizard"), CONVD_INVALID_ARGUMENT, "wizard");
    assert_plan_error(test_case, force_plan("repeat(wizard)"), CONVD_INVALID_ARGUMENT, "wizard");
    assert_plan_error(test_case, force_plan("depthwise"), CONVD_UNSUPPORTED, "depthwise declines");
    assert_plan_error(test_case, force_plan("naive(naive)"), CONVD_UNSUPPORTED, "no child");
    static const char *const malformed[] = {"repeat(", "repeat()", "naive)", "(naive)", " naive"};
    for (int i = 0; i < COUNT_OF(malformed); i++)
        assert_plan_error(test_case, force_plan(malformed[i]), CONVD_INVALID_ARGUMENT,
                          "repeat(gemm)");

    struct plan_options options = force_plan("winograd");
    options.direct = true;
    assert_plan_error(test_case, options, CONVD_UNSUPPORTED, "direct sums");
    options = force_plan("convert");
    options.workspace_limit = 1;
    assert_plan_error(test_case, options, CONVD_UNSUPPORTED, "convert");
}

static void test_disabling_solver_invalidates_cached_plans(const struct test_case *test_case)
{
    struct plan_options defaults = {};
    REQUIRE(is_solver_chosen(test_case, defaults, "winograd"));
    REQUIRE(!is_solver_chosen(test_case, (struct plan_options){.direct = true}, "winograd"));
    planner_set_disabled_solvers(device, "no_such_solver,winograd");
    REQUIRE(!is_solver_chosen(test_case, defaults, "winograd"));
    assert_plan_error(test_case, force_plan("repeat(winograd)"), CONVD_UNSUPPORTED, "");
    assert_plan_error(test_case, force_plan("winograd"), CONVD_UNSUPPORTED, "it is disabled");
    planner_set_disabled_solvers(device, "winogra");
    REQUIRE(is_solver_chosen(test_case, defaults, "winograd"));
    planner_set_disabled_solvers(device, "");
}

static bool is_plan_cached(const struct problem *problem)
{
    struct plan *plan = planner_cache_lookup(device, problem, &(struct plan_options){});
    plan_release(plan);
    return plan != nullptr;
}

static void define_copy(struct test_case *test_case, int64_t length)
{
    struct layer_spec layer = layer_make_default(OPERATION_COPY);
    layer.x = (struct shape){3, {1, 1, length}};
    test_case_define(test_case, &layer, nullptr);
}

static void test_plan_cache_is_bounded_and_keeps_recent_plans(const struct test_case *used)
{
    enum { SHAPE_COUNT = 20000 };
    struct plan *first = test_case_plan(used, device, nullptr);
    struct test_case test_case;
    for (int length = 1; length <= SHAPE_COUNT; length++) {
        define_copy(&test_case, length);
        plan_release(test_case_plan(&test_case, device, nullptr));
        REQUIRE(is_plan_cached(&test_case.problem));
        struct plan *again = test_case_plan(used, device, nullptr);
        REQUIRE(again == first);
        plan_release(again);
    }
    int cached_count = 0;
    for (int length = 1; length <= SHAPE_COUNT; length++) {
        define_copy(&test_case, length);
        cached_count += is_plan_cached(&test_case.problem);
    }
    REQUIRE(cached_count > SHAPE_COUNT / 20 && cached_count < SHAPE_COUNT / 2);
    planner_cache_invalidate(device, &used->problem);
    REQUIRE(!is_plan_cached(&used->problem));
    plan_release(first);
}

static void insert_cached_buffer(struct tensor *tensor, int key, int64_t bytes)
{
    struct device_buffer *buffer;
    struct error error;
    REQUIRE_OK(device_buffer_create(device, bytes, nullptr, &buffer, &error), error);
    tensor_cache_insert(tensor, buffer, &key, sizeof key);
    device_buffer_release(buffer);
}

static bool has_cached_buffer(struct tensor *tensor, int key)
{
    struct device_buffer *buffer = tensor_cache_lookup(tensor, device, &key, sizeof key);
    device_buffer_release(buffer);
    return buffer != nullptr;
}

static void test_cached_buffers_are_bounded_and_charged(void)
{
    enum { BYTES = 1024, INSERTION_COUNT = 50 };
    struct quota_account account = {.limit_bytes = 100 * BYTES};
    struct tensor_desc array = {.dtype = DTYPE_I8, .rank = 1, .shape = {BYTES}, .strides = {1}};
    struct tensor *tensor;
    struct error error;
    REQUIRE_OK(tensor_create(device, &array, &account, &tensor, &error), error);
    for (int key = 0; key < INSERTION_COUNT; key++) {
        insert_cached_buffer(tensor, key, BYTES);
        REQUIRE(has_cached_buffer(tensor, key) && has_cached_buffer(tensor, 0));
    }
    REQUIRE(!has_cached_buffer(tensor, 1) &&
            account.used_bytes == (1 + TENSOR_CACHE_ENTRIES_PER_DEVICE) * BYTES);
    insert_cached_buffer(tensor, INSERTION_COUNT, account.limit_bytes);
    REQUIRE(!has_cached_buffer(tensor, INSERTION_COUNT));
    tensor_release(tensor);
    REQUIRE(account.used_bytes == 0 && device->ops->get_usage(device).used_bytes == 0);
}

int main(void)
{
    device = open_cpu(2);
    struct layer_spec layer = layer_make_square(2, 64, 56, 3);
    struct test_case test_case;
    layer.resident = true;
    test_case_define(&test_case, &layer, nullptr);
    test_invalid_forced_plan_reports_reason(&test_case);
    test_disabling_solver_invalidates_cached_plans(&test_case);
    test_plan_cache_is_bounded_and_keeps_recent_plans(&test_case);
    test_cached_buffers_are_bounded_and_charged();

    for (int index = 0; index < 100; index++) {
        layer = generate_indexed_layer(4, index, 1e9);
        test_case_define(&test_case, &layer, nullptr);
        test_listed_plans_can_be_forced_and_none_is_cheaper(&test_case);
        test_workspace_limit_is_respected(&test_case);
        test_direct_excludes_fast_algorithms(&test_case);
    }
    device_close(device);
    return 0;
}
