#include "tests/bench/scaling.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "engine/planner.h"
#include "tests/support/c/assertions.h"

constexpr int SCALE_FACTOR = 10;
/* A larger input may fall out of a cache, but a cost that grew with its square would be 100. */
constexpr int MAX_TIME_GROWTH = 20;
constexpr int MAX_MEMORY_GROWTH = 12;
constexpr double MAX_INPUT_ELEMENTS = 4e7;
constexpr int MAX_SOLVERS = 64;

static struct record {
    const char *solver;
    int run_count;
    double log_time_sum, worst_time, worst_memory;
} records[MAX_SOLVERS];

/* Returns a job's memory use. Includes the operands, because a plan may need no workspace for the
 * smaller input. */
static double compute_memory_bytes(const struct plan *plan)
{
    int64_t bytes = plan_get_job_bytes(plan);
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        if (problem_has_operand(&plan->problem, slot))
            bytes += view_count_bytes(&plan->problem.view[slot]);
    return (double)bytes;
}

static void record_growth(const struct plan *plan, double time, double memory)
{
    const struct solver *solver;
    for (int i = 0; i < MAX_SOLVERS && (solver = planner_get_solver(plan->device, i)); i++) {
        if (!plan_has_solver(plan, solver->name))
            continue;
        struct record *record = &records[i];
        record->solver = solver->name;
        record->run_count++;
        record->log_time_sum += log(time);
        record->worst_time = fmax(record->worst_time, time);
        record->worst_memory = fmax(record->worst_memory, memory);
    }
}

/* Returns `layer` with one axis multiplied by SCALE_FACTOR. That is the first axis if
 * `first_axis`, and otherwise the first spatial axis or a matmul's reduction axis. */
static struct layer_spec enlarge_layer(struct layer_spec layer, bool first_axis)
{
    if (layer.operation != OPERATION_MATMUL) {
        layer.x.size[first_axis ? 0 : 2] *= SCALE_FACTOR;
    } else if (first_axis) {
        layer.x.size[0] *= SCALE_FACTOR;
        layer.w.size[0] *= layer.w.rank > 2 ? SCALE_FACTOR : 1;
    } else {
        layer.x.size[layer.x.rank - 1] *= SCALE_FACTOR;
        layer.w.size[layer.w.rank - 2] *= SCALE_FACTOR;
    }
    return layer;
}

void scaling_measure(struct engine_run *run, struct device *device, double ns, double seconds)
{
    struct plan_options options = {};
    memcpy(options.forced, run->plan->name, sizeof options.forced);
    for (int first_axis = 1; first_axis >= 0; first_axis--) {
        const struct layer_spec layer = enlarge_layer(run->test_case.layer, first_axis);
        struct engine_run large;
        if ((double)shape_count_elements(&layer.x) > MAX_INPUT_ELEMENTS ||
            !engine_run_create_fastest(&large, &layer, device, &options))
            continue;
        if (large.mismatch)
            fail("%s, on ten times the input: %s", large.plan->name, large.mismatch);
        engine_run_create_copies(&large, run->cold_mib, device);
        /* Without padding, ten times the input gives more than ten times the output. */
        const double excess =
            fmax(layer_count_multiply_adds(&layer) /
                     layer_count_multiply_adds(&run->test_case.layer) / SCALE_FACTOR,
                 1);
        const double time = engine_run_time_ns(&large, seconds) / ns / excess,
                     memory = compute_memory_bytes(large.plan) / compute_memory_bytes(run->plan) /
                              excess;
        printf("%20s ten times the %-10s %4.1f times the time, %4.1f the memory\n", "",
               first_axis ? "first axis:" : "length:", time, memory);
        record_growth(run->plan, time, memory);
        engine_run_destroy(&large);
    }
}

bool scaling_summarise(void)
{
    bool linear = true;
    printf("%-20s %5s %10s %10s %12s\n", "solver", "runs", "mean time", "worst time",
           "worst memory");
    for (const struct record *record = records; record < records + MAX_SOLVERS; record++) {
        if (!record->run_count)
            continue;
        const bool is_superlinear =
            record->worst_time > MAX_TIME_GROWTH || record->worst_memory > MAX_MEMORY_GROWTH;
        printf("%-20s %5d %9.1fx %9.1fx %11.1fx%s\n", record->solver, record->run_count,
               exp(record->log_time_sum / record->run_count), record->worst_time,
               record->worst_memory, is_superlinear ? "  SUPERLINEAR" : "");
        linear &= !is_superlinear;
    }
    return linear;
}
