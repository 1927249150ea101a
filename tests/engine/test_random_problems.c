/* Checks the plans of seeded random problems against the float64 reference. */
#include <getopt.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/planner.h"
#include "tests/support/c/arguments.h"
#include "tests/support/c/assertions.h"
#include "tests/support/c/problem_generator.h"
#include "tests/support/c/reference.h"
#include "tests/support/c/test_case.h"

constexpr int MAX_SOLVERS = 64;
constexpr int EXIT_SKIPPED = 77;
/* One problem in LARGE_ODDS is LARGE_FACTOR times larger, to span several blocks, tasks and
 * threads. Only a sample of its outputs is computed in float64, and plans that cost over
 * MAX_COST_RATIO times the cheapest are skipped. */
constexpr int LARGE_ODDS = 8;
constexpr int LARGE_FACTOR = 60;
constexpr int MAX_COST_RATIO = 30;
/* After --count problems, more are generated until each solver has run MIN_RUN_COUNT times. */
constexpr int MIN_RUN_COUNT = 5;
constexpr int MAX_EXTRA_PROBLEMS = 30000;

static const char usage[] =
    "usage: test_random_problems [OPTION]...\n"
    "  --device NAME   cpu (default), emulator, cuda:N or hip:N\n"
    "  --isa NAME      the CPU's instruction set; exits 77 if the machine lacks it\n"
    "  --threads N     the CPU's threads (3)\n"
    "  --solver NAME   run only plans that have this solver in their tree\n"
    "  --plan TREE     force a plan, such as repeat(gemm)\n"
    "  --family NAME   generate problems only from this family\n"
    "  --values KIND   fill the operands with only this kind of values\n"
    "  --seed N        (1)\n"
    "  --first N       the first problem's index (0)\n"
    "  --count N       how many problems to run (300)\n"
    "  --plans N       run at most N plans of a problem, rare solvers first (6)\n"
    "  --budget N      maximum multiply-adds of an ordinary problem (2e6)\n"
    "  --no-large      skip the problems of 60 times that size\n"
    "  --verbose       print each problem and plan\n"
    "Unless restricted to a family, a plan or one problem, it fails if a solver never ran.\n"
    "Families:";

static struct {
    const char *program, *device, *solver, *family, *values;
    struct device_options device_options;
    struct plan_options plan_options;
    int64_t seed, first, count, plans;
    double budget;
    bool no_large, verbose;
} settings = {.device = "cpu",
              .device_options.threads = 3,
              .seed = 1,
              .count = 300,
              .plans = 6,
              .budget = 2e6};

static struct device *device;
static struct {
    const char *name;
    int64_t run_count;
} solvers[MAX_SOLVERS];
static int solver_count;

static int64_t get_min_solver_run_count(const struct plan *plan)
{
    int64_t run_count = INT64_MAX;
    for (int i = 0; i < solver_count; i++)
        if (plan_has_solver(plan, solvers[i].name))
            run_count = min64(run_count, solvers[i].run_count);
    return run_count;
}

static void set_context(int64_t index, const struct layer_spec *layer,
                        const struct test_case *test_case, const char *plan)
{
    char job[1024], strides[1024] = "";
    layer_describe(layer, job, sizeof job);
    FILE *out = fmemopen(strides, sizeof strides, "w");
    REQUIRE(out);
    for (enum slot slot = 0; test_case && slot < SLOT_COUNT; slot++) {
        const struct tensor_desc *array = &test_case->operand[slot].array;
        if (array->rank)
            fprintf(out, "  %s", operation_get_operand_name(layer->operation, slot));
        for (int axis = 0; axis < array->rank; axis++)
            fprintf(out, "%c%" PRId64, axis ? ',' : '=', array->strides[axis]);
    }
    fclose(out);
    const char *isa = settings.device_options.isa, *family = settings.family;
    set_failure_context(
        "job:     %s\nstrides:%s\nplan:    %s\n"
        "repeat:  %s --device %s%s%s%s%s%s%s --threads %d --budget %g%s --seed %" PRId64
        " --first %" PRId64 " --count 1 --plan '%s'\n",
        job, strides, plan, settings.program, settings.device, isa ? " --isa " : "", isa ? isa : "",
        family ? " --family " : "", family ? family : "", settings.values ? " --values " : "",
        settings.values ? settings.values : "", settings.device_options.threads, settings.budget,
        settings.no_large ? " --no-large" : "", settings.seed, index, plan);
    if (settings.verbose && *plan)
        printf("%" PRId64 " %s %s\n", index, plan, job);
}

/* Overwrites the first batch item of A, and asserts that the other items' results keep the bits
 * that they have in `first_result`, a copy of the output's memory. */
static void check_items_are_independent(const struct test_case *test_case, struct plan *plan,
                                        const unsigned char *first_result, struct random *random)
{
    static const double replacements[] = {0, 1e4, NAN};
    const struct operand *a = &test_case->operand[SLOT_A], *out = &test_case->operand[SLOT_OUT];
    int64_t item_count = a->array.shape[0];
    if (!layer_is_convolution(&test_case->layer) ||
        layer_get_role(&test_case->layer, SLOT_OUT) == ROLE_W || item_count < 2 ||
        !a->array.strides[0] || dtype_is_integer(a->array.dtype))
        return;
    void *original = allocate_zeroed(a->memory.bytes, 1);
    memcpy(original, a->memory.data, a->memory.bytes);
    guarded_buffer_set_writable(&a->memory, true);
    double replacement = replacements[random_between(random, 0, COUNT_OF(replacements) - 1)];
    for (int64_t i = 0; i < a->elements / item_count; i++)
        operand_set(a, i, replacement);
    test_case_run(test_case, plan);
    for (int64_t i = out->elements / item_count; i < out->elements; i++) {
        const unsigned char *element = out->first + out->offsets[i];
        if (memcmp(element, first_result + (element - out->memory.data),
                   dtype_get_size(out->array.dtype)) != 0)
            fail("element %" PRId64 " changed when batch item 0 was set to %g", i, replacement);
    }
    operand_poison(out);
    memcpy(a->memory.data, original, a->memory.bytes);
    guarded_buffer_set_writable(&a->memory, false);
    free(original);
}

static void check_plan(struct test_case *test_case, struct plan *plan,
                       const struct reference *reference, struct random random)
{
    const struct operand *out = &test_case->operand[SLOT_OUT];
    bool runs_shuffled = strcmp(device->name, "cpu") == 0;
    if (runs_shuffled)
        test_case_run_shuffled(test_case, plan, &random);
    else
        test_case_run(test_case, plan);
    const char *mismatch = reference_find_mismatch(reference, out, 1);
    if (mismatch)
        fail("%s", mismatch);

    /* The tensor caches the packed weights of this problem's earlier plans, so the repeated runs
     * also detect an ambiguous packing key. */
    void *first_result = allocate_zeroed(out->memory.bytes, 1);
    memcpy(first_result, out->memory.data, out->memory.bytes);
    for (int repeat_count = runs_shuffled + test_case->layer.resident;; repeat_count--) {
        if (!operand_poison(out))
            fail("memory around or between the output's elements was written");
        if (!repeat_count)
            break;
        test_case_run(test_case, plan);
        if (memcmp(first_result, out->memory.data, out->memory.bytes) != 0) {
            mismatch = reference_find_mismatch(reference, out, 1);
            fail("a later run, on the device%s, was not bitwise identical: %s",
                 test_case->layer.resident ? " and perhaps with cached packed weights" : "",
                 mismatch ? mismatch : "both are within bounds");
        }
    }
    check_items_are_independent(test_case, plan, first_result, &random);
    free(first_result);
    for (int i = 0; i < solver_count; i++)
        solvers[i].run_count += plan_has_solver(plan, solvers[i].name);
}

/* Moves the plans to run to the front of `list`, and returns their count. */
static int choose_plans(struct plan_list *list, bool large, bool only_rare)
{
    double min_cost_ns = INFINITY;
    for (int i = 0; i < list->count; i++)
        min_cost_ns = fmin(min_cost_ns, plan_get_cost_ns(list->plan[i]));
    int chosen_count = 0;
    for (; chosen_count < settings.plans; chosen_count++) {
        int64_t min_run_count = only_rare ? MIN_RUN_COUNT : INT64_MAX;
        int next = -1;
        for (int i = chosen_count; i < list->count; i++) {
            const struct plan *plan = list->plan[i];
            if (settings.solver ? !plan_has_solver(plan, settings.solver)
                                : large && plan_get_cost_ns(plan) > MAX_COST_RATIO * min_cost_ns)
                continue;
            /* The planner's choice always runs. */
            int64_t run_count = !only_rare && !chosen_count && plan_get_cost_ns(plan) == min_cost_ns
                                    ? -1
                                    : get_min_solver_run_count(plan);
            if (run_count < min_run_count) {
                min_run_count = run_count;
                next = i;
            }
        }
        if (next < 0)
            break;
        struct plan *displaced = list->plan[chosen_count];
        list->plan[chosen_count] = list->plan[next];
        list->plan[next] = displaced;
    }
    return chosen_count;
}

static struct plan_list list_plans(const struct test_case *test_case)
{
    struct plan_list list = {};
    if (!*settings.plan_options.forced) {
        list = test_case_list_plans(test_case, device, nullptr);
        if (!list.count)
            fail("no solver supports the problem");
        return list;
    }
    struct error error;
    enum convd_error status =
        planner_get_plan(device, &test_case->problem, &settings.plan_options, list.plan, &error);
    if (status && status != CONVD_UNSUPPORTED)
        fail("%s", error.message);
    list.count = !status;
    return list;
}

static enum value_kind choose_value_kind(struct random *random)
{
    if (!settings.values)
        return generate_value_kind(random);
    for (enum value_kind kind = 0; kind < VALUE_KIND_COUNT; kind++)
        if (strcmp(settings.values, value_kind_names[kind]) == 0)
            return kind;
    fail("invalid --values %s: --help lists the kinds", settings.values);
}

/* Returns whether any plan ran. */
static bool check_problem(int64_t index, bool only_rare)
{
    struct random random = random_stream(settings.seed, index);
    bool large = random_one_in(&random, LARGE_ODDS) && !settings.no_large;
    struct layer_spec layer =
        generate_layer(&random, settings.family, settings.budget * (large ? LARGE_FACTOR : 1));
    struct test_case test_case;
    set_context(index, &layer, nullptr, "");
    test_case_define(&test_case, &layer, &random);
    set_context(index, &layer, &test_case, "");

    struct plan_list list = list_plans(&test_case);
    int chosen_count =
        choose_plans(&list, layer_count_multiply_adds(&layer) > settings.budget, only_rare);
    if (chosen_count) {
        enum value_kind kind = choose_value_kind(&random);
        test_case_fill_with_kind(&test_case, kind, &random);
        test_case_upload(&test_case, device);
        struct reference reference = reference_create(&layer, test_case.operand, settings.budget);
        /* At the borders their sums can be as large as random signs would make them. */
        reference.terms_cancel |= kind == VALUES_CANCELLING;
        for (int i = 0; i < chosen_count; i++) {
            set_context(index, &layer, &test_case, list.plan[i]->name);
            check_plan(&test_case, list.plan[i], &reference, random);
        }
        reference_destroy(&reference);
    }
    plan_list_release(&list);
    test_case_destroy(&test_case);
    return chosen_count > 0;
}

static const char *find_solver_with_fewer_runs(int64_t min_run_count)
{
    for (int i = 0; i < solver_count; i++)
        if (solvers[i].run_count < min_run_count)
            return solvers[i].name;
    return nullptr;
}

static void parse_arguments(int argc, char **argv)
{
    static const struct option options[] = {{"device", required_argument, nullptr, 'd'},
                                            {"isa", required_argument, nullptr, 'i'},
                                            {"threads", required_argument, nullptr, 't'},
                                            {"solver", required_argument, nullptr, 's'},
                                            {"plan", required_argument, nullptr, 'p'},
                                            {"family", required_argument, nullptr, 'f'},
                                            {"seed", required_argument, nullptr, 'S'},
                                            {"first", required_argument, nullptr, 'F'},
                                            {"count", required_argument, nullptr, 'c'},
                                            {"plans", required_argument, nullptr, 'P'},
                                            {"budget", required_argument, nullptr, 'b'},
                                            {"no-large", no_argument, nullptr, 'L'},
                                            {"verbose", no_argument, nullptr, 'v'},
                                            {"values", required_argument, nullptr, 'V'},
                                            {}};
    settings.program = argv[0];
    for (int option; (option = getopt_long(argc, argv, "", options, nullptr)) != -1;) {
        switch (option) {
        case 'd':
            settings.device = optarg;
            break;
        case 'i':
            settings.device_options.isa = optarg;
            break;
        case 't':
            settings.device_options.threads = parse_int_argument("--threads", optarg);
            break;
        case 's':
            settings.solver = optarg;
            break;
        case 'p':
            snprintf(settings.plan_options.forced, PLAN_NAME_SIZE, "%s", optarg);
            break;
        case 'f':
            settings.family = optarg;
            break;
        case 'V':
            settings.values = optarg;
            break;
        case 'S':
            settings.seed = parse_int64_argument("--seed", optarg);
            break;
        case 'F':
            settings.first = parse_int64_argument("--first", optarg);
            break;
        case 'c':
            settings.count = parse_int64_argument("--count", optarg);
            break;
        case 'P':
            settings.plans = parse_int64_argument("--plans", optarg);
            break;
        case 'b':
            settings.budget = fmax(parse_double_argument("--budget", optarg), 1e4);
            break;
        case 'L':
            settings.no_large = true;
            break;
        case 'v':
            settings.verbose = true;
            break;
        default:
            fputs(usage, stderr);
            for (int i = 0; get_family_name(i); i++)
                fprintf(stderr, " %s", get_family_name(i));
            fputs("\nKinds of values:", stderr);
            for (int i = 0; i < VALUE_KIND_COUNT; i++)
                fprintf(stderr, " %s", value_kind_names[i]);
            fputc('\n', stderr);
            exit(2);
        }
    }
}

int main(int argc, char **argv)
{
    parse_arguments(argc, argv);
    struct error error;
    REQUIRE_OK(device_open(settings.device, &settings.device_options, &device, &error), error);
    const char *isa = settings.device_options.isa;
    if (isa && !strstr(device->model, isa)) {
        printf("skipped: this machine lacks %s, and the engine chose %s\n", isa, device->model);
        device_close(device);
        return EXIT_SKIPPED;
    }
    for (const struct solver *solver; (solver = planner_get_solver(device, solver_count));) {
        REQUIRE(solver_count < MAX_SOLVERS);
        solvers[solver_count++].name = solver->name;
    }

    int64_t index = settings.first, problem_count = 0;
    int64_t last = index + (settings.count == 1 ? 0 : settings.count + MAX_EXTRA_PROBLEMS);
    while (problem_count < settings.count && index <= last)
        problem_count += check_problem(index++, false);
    bool is_restricted = settings.solver || settings.family || *settings.plan_options.forced;
    bool must_cover = !is_restricted && settings.count > 1;
    while (must_cover && find_solver_with_fewer_runs(MIN_RUN_COUNT) && index <= last)
        problem_count += check_problem(index++, true);
    set_failure_context("%s", "");

    printf("%" PRId64 " problems on %s (%s); plans run with each solver:\n", problem_count,
           device->name, device->model);
    for (int i = 0; i < solver_count; i++)
        printf("%8" PRId64 "  %s\n", solvers[i].run_count, solvers[i].name);
    if (!problem_count)
        fail("no problem had a plan to run");
    if (must_cover && find_solver_with_fewer_runs(1))
        fail("solver %s never ran: add a family that covers it", find_solver_with_fewer_runs(1));
    device_close(device);
    return 0;
}
