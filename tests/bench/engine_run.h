/* A layer with operands and a plan, ready for repeated timing on the engine. */
#ifndef TESTS_BENCH_ENGINE_RUN_H
#define TESTS_BENCH_ENGINE_RUN_H

#include "tests/support/c/reference.h"
#include "tests/support/c/test_case.h"

constexpr int MAX_VARIANTS = 6;

struct engine_run {
    struct test_case test_case;
    struct reference reference;
    struct plan *plan;
    const char *mismatch; /* nullptr if the plan's result was correct */
    /* Copies of the test case. Runs cycle through the original and the copies. */
    struct test_case *copies;
    int cold_mib, copy_count, copy_index;
};

/* Fills `variants` with `layer` in each candidate layout and, for a filter gradient, each
 * filter layout. Returns their count. */
int list_layout_variants(const struct layer_spec *layer, struct layer_spec *variants);

/* Allocates and fills the operands, and computes the reference. Sets no plan. */
void engine_run_create(struct engine_run *run, const struct layer_spec *layer,
                       struct device *device);
void engine_run_destroy(struct engine_run *run); /* accepts a zeroed struct */

/* Retains `plan`, runs it, and checks its result. */
void engine_run_set_plan(struct engine_run *run, struct plan *plan);

/* Makes later runs start with cold caches, unless `cold_mib` is 0. See compute_copy_count. */
void engine_run_create_copies(struct engine_run *run, int cold_mib, struct device *device);

double engine_run_time_ns(struct engine_run *run, double seconds);

/* Initializes `run` with the planner's choice in the fastest layout, or in the first layout whose
 * result is wrong. Returns false if no plan satisfies `options`. */
bool engine_run_create_fastest(struct engine_run *run, const struct layer_spec *layer,
                               struct device *device, const struct plan_options *options);

#endif
