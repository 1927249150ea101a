/* Times every solver and variant on a GPU, for calibrating the cost model. Reads shape lines from
 * standard input and writes CSV. Layers are NHWC and have a bias and ReLU; a class name that ends
 * in "+residual" adds a residual. Results are not checked: the tests do that. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/plan_search.h"
#include "engine/planner.h"
#include "engine/scalar_convert.h"
#include "tests/bench/shapes.h"
#include "tests/support/c/assertions.h"
#include "tests/support/c/test_case.h"

constexpr int64_t RANDOM_ELEMENTS = INT64_C(1) << 20;
/* Plans estimated at more than this multiple of the cheapest are skipped. */
constexpr int MAX_COST_RATIO = 3;
/* A timed graph repeats the plan for about this long. */
constexpr double GRAPH_NS = 150e3;

static struct device *device;
static int64_t buffer_elements; /* of each operand */

static void run_plan(struct plan *plan, struct job *job)
{
    job->plan = plan;
    job->is_timed = true;
    REQUIRE_OK(job_run(job), job->error);
}

/* Returns device memory that repeats a block of random values. Zeros would run faster. */
static void *create_random_buffer(enum dtype dtype)
{
    struct random random = {1};
    void *values = allocate_zeroed(RANDOM_ELEMENTS, sizeof(float));
    for (int64_t i = 0; i < RANDOM_ELEMENTS; i++)
        element_store_float(dtype, values, i, (float)random_between(&random, -9999, 9999) / 9973);
    struct tensor_desc array = {dtype,
                                2,
                                {buffer_elements / RANDOM_ELEMENTS, RANDOM_ELEMENTS},
                                {RANDOM_ELEMENTS, 1},
                                false};
    struct problem copy = {.op = OP_COPY};
    copy.view[SLOT_A] = copy.view[SLOT_OUT] = (struct view){
        dtype, 2, {make_axis(array.shape[0], RANDOM_ELEMENTS), make_axis(RANDOM_ELEMENTS, 1)}};
    copy.view[SLOT_A].axis[0].stride = 0;
    struct job job = {.operand[SLOT_A].host = values};
    struct plan *plan;
    REQUIRE_OK(tensor_create(device, &array, nullptr, &job.operand[SLOT_OUT].tensor, &job.error),
               job.error);
    REQUIRE_OK(planner_get_plan(device, &copy, &(struct plan_options){}, &plan, &job.error),
               job.error);
    run_plan(plan, &job);
    plan_release(plan);
    free(values);
    return job.operand[SLOT_OUT].tensor->buffer->data;
}

static struct plan *repeat_phase(struct plan *plan, enum phase phase, int repeat_count,
                                 void *packed)
{
    static const struct solver solver = {.name = "repetition"};
    static void *buffers[SLOT_COUNT][DTYPE_COUNT];
    struct binding bindings[SLOT_COUNT];
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        enum dtype dtype = plan->problem.view[slot].dtype;
        if (dtype && !buffers[slot][dtype])
            buffers[slot][dtype] = create_random_buffer(dtype);
        REQUIRE(slot == SLOT_BIAS ||
                view_count_elements(&plan->problem.view[slot]) <= buffer_elements);
        bindings[slot] = make_fixed_binding(buffers[slot][dtype]);
    }
    struct plan *repeated = plan_create(device, &solver, 0, &(struct problem){.op = OP_GRAPH});
    REQUIRE(repeated);
    for (int i = 0; i < repeat_count; i++)
        plan_add_stage_range(repeated, plan,
                             phase == PHASE_RUN ? plan->stage_count[PHASE_PREPARE] : 0,
                             plan->stage_count[phase], bindings, packed);
    repeated->uses_contexts = phase == PHASE_RUN;
    return repeated;
}

/* Returns the time of one run within a replayed graph. */
static double measure_ns(struct plan *plan)
{
    struct device_buffer *packed;
    struct error error;
    REQUIRE_OK(device_buffer_create(device, plan->packed_bytes, nullptr, &packed, &error), error);
    int repeat_count = (int)fmin(fmax(GRAPH_NS / plan->cost_ns[PHASE_RUN], 2), 16);
    struct plan *prepare = repeat_phase(plan, PHASE_PREPARE, 1, packed->data);
    struct plan *repeated = repeat_phase(plan, PHASE_RUN, repeat_count, packed->data);
    run_plan(prepare, &(struct job){});
    double min_ns = INFINITY;
    for (int run = 0; run < 4; run++) {
        struct job job = {};
        run_plan(repeated, &job);
        min_ns = fmin(min_ns, (double)job.kernel_ns / repeat_count);
    }
    plan_release(prepare);
    plan_release(repeated);
    device_buffer_release(packed);
    return min_ns;
}

static void measure_line(int line_number, const char *text, const struct plan_options *options)
{
    struct shape_line line = shape_line_parse(text);
    struct layer_spec *layer = &line.layer;
    layer->layout = layer->layout == LAYOUT_ANY ? LAYOUT_NHWC : layer->layout;
    if (layer->operation == OPERATION_CONV || layer->operation == OPERATION_MATMUL) {
        layer->bias = true;
        layer->residual = strstr(line.class_name, "+residual");
        layer->activation.kind = ACTIVATION_RELU;
    }
    struct test_case test_case;
    test_case_define(&test_case, layer, nullptr);
    struct plan *cheapest = test_case_plan(&test_case, device, options);
    const struct solver *solver;
    for (int i = 0; (solver = planner_get_solver(device, i)); i++) {
        for (int variant = 0; variant < max64(solver->variant_count, 1); variant++) {
            struct search search = planner_begin_search(device, options);
            search.ancestors = (solver_set)1 << i;
            if (solver->check_support(device, &test_case.problem) || solver->needs_forcing)
                continue;
            struct plan *plan = plan_create(device, solver, variant, &test_case.problem);
            REQUIRE(plan);
            plan->options = *options;
            if (solver->build(&search, plan) &&
                (plan_get_cost_ns(plan) <= MAX_COST_RATIO * plan_get_cost_ns(cheapest) ||
                 !strncmp(solver->name, "cu", 2)))
                printf("%d,\"%s\",%d,%.2f,%.2f\n", line_number, plan->name, variant,
                       plan->cost_ns[PHASE_RUN] / 1e3, measure_ns(plan) / 1e3);
            plan_release(plan);
        }
    }
    fflush(stdout);
    plan_release(cheapest);
}

int main(int argc, char **argv)
{
    if (argc < 2)
        fail("usage: bench_kernels DEVICE [tf32] < SHAPES.jsonl");
    struct error error;
    REQUIRE_OK(device_open(argv[1], nullptr, &device, &error), error);
    buffer_elements = round_up(device->memory_bytes / 256, RANDOM_ELEMENTS);
    const struct plan_options options = {.tf32 = argc > 2};
    puts("line,plan,variant,estimated_us,measured_us");
    char text[1024];
    for (int line_number = 1; fgets(text, sizeof text, stdin); line_number++)
        measure_line(line_number, text, &options);
    return 0;
}
