/* Tests candidate listing, plan benchmarks and tuned plan lookup on the CPU device. The benchmarks
 * receive fake timings. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/device_registry.h"
#include "engine/tuning/benchmark.h"
#include "engine/tuning/tuned_plan_lookup.h"
#include "tests/support/c/assertions.h"

static struct device *device;
static struct error error;

struct fixture {
    struct job_spec spec;
    struct problem problem;
    struct tensor_desc result;
    struct candidate_list survey;
    struct synthetic_operands samples;
    struct quota_account account;
};

static void update_problem(struct fixture *fixture)
{
    REQUIRE_OK(problem_from_spec(&fixture->spec, &fixture->problem, &fixture->result, &error),
               error);
}

static void set_up(struct fixture *fixture)
{
    *fixture = (struct fixture){
        .spec = {.operand = {{.dtype = DTYPE_F32, .rank = 4, .shape = {2, 16, 12, 12}},
                             {.dtype = DTYPE_F32, .rank = 4, .shape = {16, 8, 3, 3}}},
                 .groups = 2,
                 .resident_b = true},
        .account.limit_bytes = 1 << 30};
    REQUIRE_OK(tensor_desc_make_dense(&fixture->spec.operand[SLOT_A], "x", &error), error);
    REQUIRE_OK(tensor_desc_make_dense(&fixture->spec.operand[SLOT_B], "w", &error), error);
    fixture->spec.operand[SLOT_A].strides[0] *= -2;
    update_problem(fixture);
    REQUIRE_OK(candidate_list_collect_all(&fixture->survey, device, &fixture->problem,
                                          &(struct plan_options){}, &error),
               error);
    REQUIRE_OK(synthetic_operands_create(&fixture->samples, device, &fixture->spec,
                                         &fixture->result, &fixture->account, &error),
               error);
    REQUIRE(fixture->survey.plan_count >= 2 && fixture->survey.chosen_index >= 0 &&
            fixture->account.used_bytes > 0);
}

static void tear_down(struct fixture *fixture)
{
    synthetic_operands_free(&fixture->samples);
    candidate_list_free(&fixture->survey);
    REQUIRE(fixture->account.used_bytes == 0);
}

/* Runs a benchmark in which candidate `special_index` reports `ns` and `status`, and every other
 * takes 1000 ns. */
static void run_benchmark(struct fixture *fixture, int special_index, int64_t ns,
                          enum convd_error status)
{
    struct plan_benchmark benchmark = {.list = &fixture->survey, .operands = &fixture->samples};
    for (int i = 0; i < fixture->survey.plan_count; i++)
        fixture->survey.candidates[i].measured_ns = 0;
    for (struct job job = {}; plan_benchmark_next_job(&benchmark, &job); job = (struct job){}) {
        REQUIRE_OK(job_run(&job), job.error);
        bool is_special = job.plan == fixture->survey.candidates[special_index].plan;
        REQUIRE(!plan_benchmark_record_result(&benchmark, is_special ? status : CONVD_OK,
                                              is_special ? ns : 1000));
    }
}

static void test_benchmark_selects_fastest_candidate(void)
{
    struct fixture fixture;
    set_up(&fixture);
    struct candidate *candidates = fixture.survey.candidates;
    int chosen = fixture.survey.chosen_index, alternative = !chosen,
        last = fixture.survey.plan_count - 1;
    for (int i = 0; i < last; i++)
        REQUIRE(plan_get_cost_ns(candidates[i].plan) <= plan_get_cost_ns(candidates[i + 1].plan));
    struct plan alternative_plan = *candidates[alternative].plan;

    candidates[alternative].plan->cost_ns[PHASE_RUN] = plan_get_cost_ns(candidates[chosen].plan);
    run_benchmark(&fixture, alternative, 500, CONVD_OK);
    REQUIRE(candidate_list_find_fastest(&fixture.survey) == alternative &&
            candidates[alternative].measured_ns == 500);
    run_benchmark(&fixture, alternative, 990, CONVD_OK);
    REQUIRE(candidate_list_find_fastest(&fixture.survey) == chosen);
    run_benchmark(&fixture, chosen, 1, CONVD_QUOTA_EXCEEDED);
    REQUIRE(candidate_list_find_fastest(&fixture.survey) == alternative &&
            candidates[chosen].measured_ns == 0);

    candidates[alternative].plan->cost_ns[PHASE_RUN] =
        100 * plan_get_cost_ns(candidates[chosen].plan);
    run_benchmark(&fixture, alternative, 500, CONVD_OK);
    REQUIRE(candidates[alternative].measured_ns == 0);
    candidates[alternative].plan->cost_ns[PHASE_RUN] = alternative_plan.cost_ns[PHASE_RUN];

    const float *y = fixture.samples.slot[SLOT_OUT].operand.host;
    for (int64_t i = 0; i < tensor_desc_count_elements(&fixture.result); i++)
        REQUIRE(y[i] > -72 && y[i] < 72);
    REQUIRE(y[0] != y[1]);
    tear_down(&fixture);
}

static void test_synthetic_operands_respect_quota(void)
{
    struct fixture fixture;
    set_up(&fixture);
    fixture.account.limit_bytes = fixture.account.used_bytes - 1;
    synthetic_operands_free(&fixture.samples);
    REQUIRE(synthetic_operands_create(&fixture.samples, device, &fixture.spec, &fixture.result,
                                      &fixture.account, &error) == CONVD_QUOTA_EXCEEDED);
    tear_down(&fixture);
}

static bool is_plan_chosen(const struct fixture *fixture, const struct plan *expected)
{
    struct plan *plan;
    REQUIRE_OK(planner_get_plan(device, &fixture->problem, &(struct plan_options){}, &plan, &error),
               error);
    bool same = strcmp(plan->name, expected->name) == 0;
    plan_release(plan);
    return same;
}

static void store_and_attach_plan(struct tuning_store *store, const struct plan *plan)
{
    REQUIRE_OK(store_tuned_plan(store, plan, 1, &error), error);
    attach_tuning_store(store, device);
}

static void test_tuned_plan_lookup(struct tuning_store *store)
{
    struct fixture fixture;
    set_up(&fixture);
    const struct plan *default_plan = fixture.survey.candidates[fixture.survey.chosen_index].plan;
    const struct plan *slowest = fixture.survey.candidates[fixture.survey.plan_count - 1].plan;
    store_and_attach_plan(store, slowest);
    REQUIRE(is_plan_chosen(&fixture, slowest) && !is_plan_chosen(&fixture, default_plan));

    planner_set_disabled_solvers(device, "phases");
    REQUIRE(is_plan_chosen(&fixture, slowest));
    planner_set_disabled_solvers(device, slowest->solver->name);
    REQUIRE(!is_plan_chosen(&fixture, slowest));
    planner_set_disabled_solvers(device, "");

    fixture.spec.activation.kind = ACTIVATION_RELU;
    update_problem(&fixture);
    REQUIRE(is_plan_chosen(&fixture, slowest));
    fixture.spec.activation.kind = ACTIVATION_NONE;
    update_problem(&fixture);

    static const char *const unusable_names[] = {"copy", "no_such_solver", "repeat(((", ""};
    for (size_t i = 0; i < sizeof unusable_names / sizeof *unusable_names; i++) {
        struct plan renamed = *slowest;
        strcpy(renamed.name, unusable_names[i]);
        store_and_attach_plan(store, &renamed);
        REQUIRE(is_plan_chosen(&fixture, default_plan));
    }
    tear_down(&fixture);
}

int main(void)
{
    REQUIRE_OK(device_open("cpu", &(struct device_options){.threads = 2}, &device, &error), error);
    char directory[] = "/tmp/convd-tune-XXXXXX", path[64];
    REQUIRE(mkdtemp(directory));
    struct tuning_store *store = tuning_store_open(directory, &error);
    test_benchmark_selects_fastest_candidate();
    test_synthetic_operands_respect_quota();
    test_tuned_plan_lookup(store);
    device_close(device);
    tuning_store_close(store);
    snprintf(path, sizeof path, "%s/" TUNING_STORE_FILE, directory);
    return remove(path) || remove(directory);
}
