/* A test case holds a layer's operands in memory and its validated problem, and runs plans on them.
 */
#ifndef TESTS_SUPPORT_C_TEST_CASE_H
#define TESTS_SUPPORT_C_TEST_CASE_H

#include "engine/device_registry.h"
#include "engine/job.h"
#include "tests/support/c/values.h"

struct test_case {
    struct layer_spec layer;
    struct operand operand[SLOT_COUNT];
    struct job_spec spec;
    struct problem problem;
    struct tensor *resident; /* operand B, once uploaded */
};

struct plan_list {
    struct plan *plan[1024];
    int count;
};

struct device *open_cpu(int threads);

/* Validates `layer` and checks the result's shape and dtype, without allocating operands. If
 * `random` is not nullptr, some operands get irregular strides; otherwise all are dense. */
void test_case_define(struct test_case *test_case, const struct layer_spec *layer,
                      struct random *random);

/* Allocates the operands on page boundaries, and fills the inputs with VALUES_SIGNED. If `random`
 * is not nullptr, operands may be misaligned, and the kind of values is random. */
void test_case_fill(struct test_case *test_case, struct random *random);

/* Works like test_case_fill, with values of `kind`. */
void test_case_fill_with_kind(struct test_case *test_case, enum value_kind kind,
                              struct random *random);

/* If operand B is resident, uploads it to a new tensor, which has no cached packed weights. */
void test_case_upload(struct test_case *test_case, struct device *device);

/* Calls test_case_define, test_case_fill and test_case_upload, for dense operands with
 * VALUES_SIGNED. */
void test_case_create(struct test_case *test_case, const struct layer_spec *layer,
                      struct device *device);
void test_case_destroy(struct test_case *test_case);

/* Returns the planner's choice, which the caller releases. `options` may be nullptr. */
struct plan *test_case_plan(const struct test_case *test_case, struct device *device,
                            const struct plan_options *options);

/* Returns every plan that planner_enumerate_plans reports. `options` may be nullptr. */
struct plan_list test_case_list_plans(const struct test_case *test_case, struct device *device,
                                      const struct plan_options *options);
void plan_list_release(struct plan_list *list);
bool plan_has_solver(const struct plan *plan, const char *solver);

void test_case_make_job(const struct test_case *test_case, struct plan *plan, struct job *job);
void test_case_run(const struct test_case *test_case, struct plan *plan);

/* Runs the tasks of a CPU `plan` on this thread, in random order within each stage. The workspace
 * and the scratch memory are poisoned and lie between guard pages. */
void test_case_run_shuffled(const struct test_case *test_case, const struct plan *plan,
                            struct random *random);

#endif
