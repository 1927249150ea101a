#include "tests/support/c/test_case.h"

#include <stdlib.h>
#include <string.h>

#include "engine/cpu/device.h"
#include "engine/planner.h"
#include "tests/support/c/assertions.h"

/* Poisoning all of the scratch memory before every task would take most of a test's time. */
constexpr int SCRATCH_BYTES_POISONED_PER_TASK = 64 << 10;

static const struct plan_options default_options;

static struct operand make_role_operand(const struct layer_spec *layer, enum role role,
                                        enum dtype dtype, enum layout layout)
{
    struct shape shape = layer_get_shape(layer, role);
    if (role == ROLE_CHANNELS || layer->operation == OPERATION_MATMUL)
        return operand_make(&shape, dtype, LAYOUT_NCHW);
    if (role == ROLE_W)
        return operand_make_filter(&shape, dtype, layer->filter_layout);
    return operand_make(&shape, dtype, layout);
}

static struct per_axis make_per_axis(const struct layer_spec *layer, const int64_t *values)
{
    struct per_axis list = {.count = layer->x.rank - 2};
    memcpy(list.value, values, list.count * sizeof *values);
    return list;
}

static void set_spec_geometry(const struct layer_spec *layer, struct job_spec *spec)
{
    spec->stride = make_per_axis(layer, layer->stride);
    spec->dilation = make_per_axis(layer, layer->dilation);
    spec->pad_same = layer->pad_same;
    if (!layer->pad_same) {
        spec->pad_before = make_per_axis(layer, layer->pad_before);
        spec->pad_after = make_per_axis(layer, layer->pad_after);
        if (layer_is_deconvolution(layer))
            spec->output_padding = make_per_axis(layer, layer->output_padding);
    }
    if (!layer_is_forward(layer)) {
        enum role role = layer_get_role(layer, SLOT_OUT);
        struct tensor_desc target =
            make_role_operand(layer, role, layer->dtype, layer->layout).array;
        spec->target_rank = target.rank;
        memcpy(spec->target_shape, target.shape, sizeof target.shape);
    }
}

void test_case_define(struct test_case *test_case, const struct layer_spec *layer,
                      struct random *random)
{
    *test_case = (struct test_case){.layer = *layer,
                                    .spec = {.operation = layer->operation,
                                             .groups = layer->groups,
                                             .layout = layer->layout,
                                             .out_layout = layer->out_layout,
                                             .filter_layout = layer->filter_layout,
                                             .out_dtype = layer->out_dtype,
                                             .activation = layer->activation,
                                             .resident_b = layer->resident}};
    if (layer_is_convolution(layer))
        set_spec_geometry(layer, &test_case->spec);

    bool has_irregular_strides = random && random_one_in(random, 3);
    for (enum slot slot = 0; slot < SLOT_COUNT; slot++) {
        enum role role = layer_get_role(layer, slot);
        if (role == ROLE_NONE)
            continue;
        bool is_factor = slot <= SLOT_B;
        struct operand *operand = &test_case->operand[slot];
        *operand =
            make_role_operand(layer, role, is_factor ? layer->dtype : layer->out_dtype,
                              is_factor || !layer->out_layout ? layer->layout : layer->out_layout);
        bool has_engine_layout = (slot == SLOT_B && layer->resident) ||
                                 (slot == SLOT_OUT && layer->out_layout == LAYOUT_ANY);
        bool scrambled = has_irregular_strides && !has_engine_layout && random_one_in(random, 2);
        if (scrambled)
            operand_scramble_strides(operand, random, slot != SLOT_OUT);
        if (slot != SLOT_OUT || scrambled)
            test_case->spec.operand[slot] = operand->array;
    }

    struct tensor_desc result, *out = &test_case->operand[SLOT_OUT].array;
    struct error error;
    REQUIRE_OK(problem_from_spec(&test_case->spec, &test_case->problem, &result, &error), error);
    REQUIRE(result.dtype == out->dtype && result.rank == out->rank);
    for (int axis = 0; axis < result.rank; axis++) {
        REQUIRE(result.shape[axis] == out->shape[axis]);
        if (layer->out_layout == LAYOUT_ANY)
            out->strides[axis] = result.strides[axis];
    }
}

void test_case_fill(struct test_case *test_case, struct random *random)
{
    test_case_fill_with_kind(test_case, random ? generate_value_kind(random) : VALUES_SIGNED,
                             random);
}

void test_case_fill_with_kind(struct test_case *test_case, enum value_kind kind,
                              struct random *random)
{
    struct random values = {random ? random_bits(random) : 0};
    for (enum slot slot = 0; slot < SLOT_COUNT; slot++) {
        struct operand *operand = &test_case->operand[slot];
        if (operand->array.dtype == DTYPE_NONE)
            continue;
        int64_t margin = random && random_one_in(random, 4) ? random_between(random, 1, 15) : 0;
        operand_allocate(operand, margin * dtype_get_size(operand->array.dtype),
                         !random || random_one_in(random, 4));
        if (slot != SLOT_OUT) {
            struct shape shape =
                layer_get_shape(&test_case->layer, layer_get_role(&test_case->layer, slot));
            fill_operand(operand, &shape, slot, kind, &values);
            guarded_buffer_set_writable(&operand->memory, false);
        }
    }
}

static struct plan *plan_problem(const struct problem *problem, struct device *device,
                                 const struct plan_options *options)
{
    struct plan *plan;
    struct error error;
    REQUIRE_OK(
        planner_get_plan(device, problem, options ? options : &default_options, &plan, &error),
        error);
    return plan;
}

void test_case_upload(struct test_case *test_case, struct device *device)
{
    if (!test_case->layer.resident)
        return;
    const struct operand *b = &test_case->operand[SLOT_B];
    struct job_spec spec = {.operation = OPERATION_COPY, .operand[SLOT_A] = b->array, .groups = 1};
    struct problem problem;
    struct tensor_desc array;
    struct error error;
    tensor_release(test_case->resident);
    REQUIRE_OK(problem_from_spec(&spec, &problem, &array, &error), error);
    REQUIRE_OK(tensor_create(device, &array, nullptr, &test_case->resident, &error), error);
    struct job job = {.plan = plan_problem(&problem, device, nullptr),
                      .operand[SLOT_A].host = b->first,
                      .operand[SLOT_OUT].tensor = test_case->resident};
    REQUIRE_OK(job_run(&job), job.error);
    plan_release(job.plan);
}

void test_case_destroy(struct test_case *test_case)
{
    tensor_release(test_case->resident);
    for (enum slot slot = 0; slot < SLOT_COUNT; slot++)
        operand_destroy(&test_case->operand[slot]);
}

struct plan *test_case_plan(const struct test_case *test_case, struct device *device,
                            const struct plan_options *options)
{
    return plan_problem(&test_case->problem, device, options);
}

void test_case_make_job(const struct test_case *test_case, struct plan *plan, struct job *job)
{
    memset(job, 0, sizeof *job);
    job->plan = plan;
    for (enum slot slot = 0; slot < SLOT_COUNT; slot++)
        job->operand[slot].host = test_case->operand[slot].first;
    if (test_case->resident)
        job->operand[SLOT_B] = (struct job_operand){.tensor = test_case->resident};
}

void test_case_run(const struct test_case *test_case, struct plan *plan)
{
    struct job job;
    test_case_make_job(test_case, plan, &job);
    REQUIRE_OK(job_run(&job), job.error);
}

static struct guarded_buffer create_buffer(int64_t bytes)
{
    return guarded_buffer_create(bytes, round_up(bytes, BUFFER_ALIGNMENT) - bytes, false);
}

void test_case_run_shuffled(const struct test_case *test_case, const struct plan *plan,
                            struct random *random)
{
    static struct guarded_buffer scratch;
    if (!scratch.data)
        scratch = create_buffer(CPU_SCRATCH_BYTES);
    memset(scratch.data, POISON_BYTE, scratch.bytes);
    struct guarded_buffer workspace = create_buffer(plan->workspace_bytes);
    struct guarded_buffer packed = create_buffer(plan->packed_bytes);
    void *buffers[BUFFER_COUNT] = {[BUFFER_WORKSPACE] = workspace.data,
                                   [BUFFER_PACKED] = packed.data};
    for (enum slot slot = 0; slot < SLOT_COUNT; slot++)
        buffers[slot] = test_case->operand[slot].first;
    if (plan->problem.swaps_operands) {
        buffers[SLOT_A] = test_case->operand[SLOT_B].first;
        buffers[SLOT_B] = test_case->operand[SLOT_A].first;
    }

    int64_t prepare_stage_count = plan->stage_count[PHASE_PREPARE];
    for (int64_t stage = 0; stage < prepare_stage_count + plan->stage_count[PHASE_RUN]; stage++) {
        if (stage == prepare_stage_count) {
            /* A job that finds the packed weights in the cache starts here, and shares them with
             * other jobs. */
            memset(workspace.data, POISON_BYTE, workspace.bytes);
            guarded_buffer_set_writable(&packed, false);
        }
        struct bound_stage bound_stage;
        plan_bind_stage(plan, stage, buffers, &bound_stage);
        REQUIRE(bound_stage.task_count > 0);
        int64_t *order = allocate_zeroed(bound_stage.task_count, sizeof *order);
        random_permute(random, order, bound_stage.task_count);
        for (int64_t i = 0; i < bound_stage.task_count; i++) {
            bound_stage.run(&bound_stage, order[i], scratch.data);
            memset(scratch.data, POISON_BYTE, SCRATCH_BYTES_POISONED_PER_TASK);
        }
        free(order);
    }
    REQUIRE(guarded_buffer_slack_is_intact(&workspace));
    REQUIRE(guarded_buffer_slack_is_intact(&packed));
    guarded_buffer_destroy(&workspace);
    guarded_buffer_destroy(&packed);
}

void test_case_create(struct test_case *test_case, const struct layer_spec *layer,
                      struct device *device)
{
    test_case_define(test_case, layer, nullptr);
    test_case_fill(test_case, nullptr);
    test_case_upload(test_case, device);
}

struct device *open_cpu(int threads)
{
    struct device *device;
    struct error error;
    REQUIRE_OK(device_open("cpu", &(struct device_options){.threads = threads}, &device, &error),
               error);
    return device;
}

static void collect_plan(void *context, const char *solver, struct plan *plan, const char *reason)
{
    struct plan_list *list = context;
    if (!plan && !(reason && *reason))
        fail("solver %s rejected the problem without a reason", solver);
    if (plan) {
        REQUIRE(list->count < COUNT_OF(list->plan));
        list->plan[list->count++] = plan_retain(plan);
    }
}

struct plan_list test_case_list_plans(const struct test_case *test_case, struct device *device,
                                      const struct plan_options *options)
{
    struct plan_list list = {};
    struct error error;
    REQUIRE_OK(planner_enumerate_plans(device, &test_case->problem,
                                       options ? options : &default_options, collect_plan, &list,
                                       &error),
               error);
    return list;
}

void plan_list_release(struct plan_list *list)
{
    while (list->count)
        plan_release(list->plan[--list->count]);
}

bool plan_has_solver(const struct plan *plan, const char *solver)
{
    for (const char *word = plan->name; *word;) {
        size_t length = strcspn(word, "(),");
        if (length == strlen(solver) && strncmp(word, solver, length) == 0)
            return true;
        word += length ? length : 1;
    }
    return false;
}
