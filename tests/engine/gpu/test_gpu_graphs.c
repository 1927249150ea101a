/* Tests execution contexts, graph replay and batches of jobs on the emulator. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "engine/gpu/backends/emulator/device.h"
#include "engine/gpu/device_internal.h"
#include "engine/gpu/execution/context.h"
#include "engine/graph/batch_plan.h"
#include "engine/graph/graph.h"
#include "tests/engine/gpu/fixture.h"

constexpr int MAX_VALUES = 1024;
constexpr int MAX_STEPS = 250;
constexpr int SHORT_CHAIN = 6;
constexpr int RUNS_BEFORE_REPLAY = 2;

struct graph_builder {
    struct node nodes[1 + 3 * MAX_STEPS];
    int32_t inputs[1 + 3 * MAX_STEPS][3];
    int count;
};

static int add_node(struct graph_builder *builder, struct node node, int input_count, int a, int b)
{
    int32_t *inputs = builder->inputs[builder->count];
    inputs[0] = a;
    inputs[1] = b;
    node.inputs = inputs;
    node.input_count = input_count;
    builder->nodes[builder->count] = node;
    return builder->count++;
}

static int add_array(struct graph_builder *builder, enum node_kind kind, const float *values,
                     struct shape shape)
{
    struct node node = {.kind = kind, .data = values, .settings.rank = shape.rank};
    node.data_bytes = values ? sizeof(float) : 0;
    for (int i = 0; i < shape.rank; i++)
        node.data_bytes *= node.settings.shape[i] = shape.size[i];
    return add_node(builder, node, 0, 0, 0);
}

/* The last node is the output. */
static struct plan *plan_graph(struct device *device, const struct graph_builder *builder)
{
    const struct node_settings *input = &builder->nodes[0].settings;
    struct tensor_desc arrays[2] = {{.dtype = DTYPE_F32, .rank = input->rank}};
    struct operand_list operands = {.arrays = arrays, .input_count = 1, .output_count = 1};
    memcpy(arrays[0].shape, input->shape, sizeof input->shape);
    struct graph *graph;
    struct pending_graph_plan pending = {.plan = nullptr};
    struct error error;
    REQUIRE_OK(tensor_desc_make_dense(&arrays[0], "x", &error), error);
    REQUIRE_OK(graph_create(builder->nodes, builder->count,
                            &(struct graph_output){.node = builder->count - 1}, 1, nullptr, &graph,
                            &error),
               error);
    REQUIRE_OK(graph_check_job(graph, &operands, &(bool){}, &error), error);
    REQUIRE_OK(graph_compile(graph, device, &operands, &(struct plan_options){}, &pending, &error),
               error);
    struct job setup = {.plan = pending.setup};
    REQUIRE_OK(job_run(&setup), setup.error);
    struct plan *plan = plan_retain(pending.plan);
    pending_graph_plan_free(&pending);
    graph_release(graph);
    return plan;
}

/* Each step subtracts the previous output from its own index, so none can be skipped. A pool over
 * one element keeps the steps from being fused. */
static struct plan *plan_chain(struct device *device, int step_count, int64_t element_count)
{
    static struct graph_builder builder;
    static float numbers[MAX_STEPS];
    builder.count = 0;
    int value = add_array(&builder, NODE_INPUT, nullptr, SHAPE(1, element_count, 1));
    const struct node pool = {.kind = NODE_MAX_POOL, .settings.window = {1, {1}}};
    for (int i = 0; i < step_count; i++) {
        numbers[i] = (float)i + 1;
        int number = add_array(&builder, NODE_CONSTANT, &numbers[i], (struct shape){});
        value = add_node(&builder, (struct node){.kind = NODE_SUBTRACT}, 2, number, value);
        value = add_node(&builder, pool, 1, value, 0);
    }
    return plan_graph(device, &builder);
}

/* A stem, a pool and two residual blocks, with small integer weights so that all sums are exact. */
static struct plan *plan_residual_network(struct device *device, int64_t channel_count)
{
    static struct graph_builder builder;
    static float weights[32 * 32 * 9];
    struct random random = {1};
    for (int i = 0; i < COUNT_OF(weights); i++)
        weights[i] = (float)RANDOM_CHOICE(&random, -1, 0, 0, 0, 0, 1);
    const struct per_axis one = {1, {1}};
    const struct node relu = {.kind = NODE_ACTIVATION, .settings.activation.kind = ACTIVATION_RELU};
    const struct node conv = {.kind = NODE_CONV, .settings = {.pad_before = one, .pad_after = one}};
    const struct node pool = {.kind = NODE_MAX_POOL,
                              .settings = {.window = {1, {2}}, .stride = {1, {2}}}};
    builder.count = 0;
    int x = add_array(&builder, NODE_INPUT, nullptr, SHAPE(1, 3, 6, 6));
    int w = add_array(&builder, NODE_CONSTANT, weights, SHAPE(channel_count, 3, 3, 3));
    x = add_node(&builder, pool, 1, add_node(&builder, conv, 2, x, w), 0);
    for (int block = 0; block < 2; block++) {
        w = add_array(&builder, NODE_CONSTANT, weights, SHAPE(channel_count, channel_count, 3, 3));
        int y = add_node(&builder, conv, 2, x, w);
        x = add_node(&builder, relu, 1,
                     add_node(&builder, (struct node){.kind = NODE_ADD}, 2, y, x), 0);
    }
    return plan_graph(device, &builder);
}

struct graph_run {
    struct job job;
    struct job_operand operands[2];
    float x[MAX_VALUES], y[MAX_VALUES];
    sem_t completed;
};

static void signal_completion(struct job *job)
{
    sem_post(&((struct graph_run *)job)->completed);
}

/* No two runs have the same input. */
static void prepare_run(struct graph_run *run, struct plan *plan)
{
    static struct random random = {2};
    *run = (struct graph_run){
        .job = {.plan = plan, .graph_operands = run->operands, .on_finish = signal_completion},
        .operands = {{.host = run->x}, {.host = run->y}}};
    for (int i = 0; i < MAX_VALUES; i++)
        run->x[i] = (float)random_between(&random, -9, 9);
    sem_init(&run->completed, 0, 0);
}

static void check_chain_output(const struct graph_run *run)
{
    int layer_count;
    graph_plan_get_layers(run->job.plan, &layer_count);
    for (int i = 0; i < run->job.plan->operand_views[0].axis[1].size; i++) {
        float expected = run->x[i];
        for (int step = 1; step <= layer_count / 2; step++)
            expected = (float)step - expected;
        REQUIRE(run->y[i] == expected);
    }
}

static _Atomic int64_t *get_call_counts(const struct plan *plan)
{
    return get_gpu(plan->device)->driver_context->call_counts;
}

/* Runs and verifies `plan`. Returns the number of graph launches. */
static int64_t run_chain(struct plan *plan)
{
    struct graph_run run;
    int64_t before = get_call_counts(plan)[CALL_GRAPH_LAUNCH];
    prepare_run(&run, plan);
    REQUIRE_OK(job_run(&run.job), run.job.error);
    check_chain_output(&run);
    return get_call_counts(plan)[CALL_GRAPH_LAUNCH] - before;
}

static void warm_up_chain(struct plan *plan)
{
    REQUIRE(run_chain(plan) == 0);
    /* This run captures the kernels, and replays them once to check them. */
    REQUIRE(run_chain(plan) > 0);
}

static void test_each_shape_replays_its_own_graph(void)
{
    struct device *device = open_emulator("");
    struct plan *narrow = plan_chain(device, SHORT_CHAIN, 3);
    struct plan *wide = plan_chain(device, SHORT_CHAIN, 40);
    warm_up_chain(narrow);
    warm_up_chain(wide);
    for (int i = 0; i < 10; i++)
        REQUIRE(run_chain(narrow) == 1 && run_chain(wide) == 1);
    plan_release(narrow);
    plan_release(wide);
    close_emulator(device);
}

static void test_warm_request_is_two_copies_and_one_graph_launch(void)
{
    struct device *device = open_emulator("large_card=1");
    struct plan *plan = plan_residual_network(device, 32);
    struct graph_run run;
    prepare_run(&run, plan);
    for (int i = 0; i < RUNS_BEFORE_REPLAY + 3; i++) {
        /* The daemon trims a device after an idle period. */
        device->ops->trim(device);
        _Atomic int64_t *counts = get_call_counts(plan);
        for (int kind = 0; kind < CALL_KIND_COUNT; kind++)
            counts[kind] = 0;
        REQUIRE_OK(job_run(&run.job), run.job.error);
        for (int kind = 0; i >= RUNS_BEFORE_REPLAY && kind < CALL_KIND_COUNT; kind++)
            REQUIRE(counts[kind] == (kind == CALL_COPY ? 2 : kind == CALL_GRAPH_LAUNCH));
    }
    plan_release(plan);
    close_emulator(device);
}

static void test_contexts_are_evicted_when_idle_or_under_memory_pressure(void)
{
    struct device *device = open_emulator("memory_mib=1");
    struct plan *plan = plan_chain(device, SHORT_CHAIN, MAX_VALUES);
    int64_t base_bytes = device->ops->get_usage(device).used_bytes;
    warm_up_chain(plan);
    cache_expire(device, clock_get_ns() + 1);
    REQUIRE(device->ops->get_usage(device).used_bytes == base_bytes);

    warm_up_chain(plan);
    enum { BLOCK_BYTES = 4096 };
    void *blocks[(1 << 20) / BLOCK_BYTES];
    int count = 0;
    while ((blocks[count] = device_allocate(device, BLOCK_BYTES)))
        count++;
    REQUIRE(device->ops->get_usage(device).used_bytes == base_bytes + count * BLOCK_BYTES);
    while (count > 0)
        device->ops->release(device, blocks[--count], BLOCK_BYTES);
    warm_up_chain(plan);
    plan_release(plan);
    close_emulator(device);
}

static void test_failed_capture_or_replay_fails_no_job(void)
{
    const enum setting failures[] = {SETTING_FAIL_CAPTURE, SETTING_FAIL_REPLAY};
    for (int kind = 0; kind < COUNT_OF(failures); kind++) {
        struct device *device = open_emulator("");
        struct plan *plan = plan_chain(device, MAX_STEPS, 4);
        _Atomic int64_t *countdown = &get_gpu(device)->driver_context->settings[failures[kind]];
        /* The second failure is in a later segment, and the third in a plain replay. */
        for (int failure = 1; failure <= 3; failure++) {
            if (failure == 3 && failures[kind] == SETTING_FAIL_REPLAY)
                REQUIRE(run_chain(plan) + run_chain(plan) > 0);
            *countdown = failure;
            for (int run = 0; *countdown; run++) {
                REQUIRE(run < RUNS_BEFORE_REPLAY);
                run_chain(plan);
            }
        }
        for (int i = 0; i <= RUNS_BEFORE_REPLAY; i++)
            REQUIRE(run_chain(plan) == 0);
        plan_release(plan);
        close_emulator(device);
    }
}

static void test_wrong_replay_output_disables_replay(void)
{
    struct device *device = open_emulator("corrupt_replay=1");
    struct plan *plan = plan_chain(device, SHORT_CHAIN, 40);
    warm_up_chain(plan);
    for (int i = 0; i <= RUNS_BEFORE_REPLAY; i++)
        REQUIRE(run_chain(plan) == 0);
    REQUIRE(device->failed_check_count == 1);
    plan_release(plan);
    close_emulator(device);
}

static void test_environment_variable_disables_replay(void)
{
    REQUIRE(!setenv("CONVD_GPU_REPLAY", "0", 1));
    struct device *device = open_emulator("");
    REQUIRE(!unsetenv("CONVD_GPU_REPLAY"));
    struct plan *plan = plan_chain(device, SHORT_CHAIN, 40);
    for (int i = 0; i <= RUNS_BEFORE_REPLAY; i++)
        REQUIRE(run_chain(plan) == 0);
    plan_release(plan);
    close_emulator(device);
}

/* Cancels a run in each phase of its context, which the next run must be able to reuse. */
static void test_long_graph_is_cancelled_between_segments(void)
{
    struct device *device = open_emulator("");
    struct plan *plan = plan_chain(device, MAX_STEPS, 3);
    _Atomic int64_t *counts = get_call_counts(plan);
    int64_t segment_count = 0;
    for (int phase = 0; phase <= RUNS_BEFORE_REPLAY; phase++) {
        struct graph_run run;
        int64_t replays_before = counts[CALL_GRAPH_LAUNCH], copies_before = counts[CALL_COPY];
        configure_emulator(device, "paused=1");
        prepare_run(&run, plan);
        job_submit(&run.job);
        while (counts[CALL_COPY] == copies_before)
            usleep(200);
        job_cancel(&run.job);
        configure_emulator(device, "paused=0");
        while (sem_wait(&run.completed))
            continue;
        REQUIRE(run.job.error.code == CONVD_CANCELLED &&
                counts[CALL_GRAPH_LAUNCH] - replays_before <= 1);
        segment_count = run_chain(plan);
    }
    REQUIRE(segment_count > 4 && (double)segment_count >= plan_get_cost_ns(plan) / SLICE_NS / 1.5);
    plan_release(plan);
    close_emulator(device);
}

/* With 5 channels no buffer's size is a multiple of the vector alignment. */
static void test_batches_of_every_size_match_single_runs(void)
{
    static struct graph_run members[MAX_BATCH_SIZE], single;
    static const int channel_counts[] = {5, 16};
    for (int i = 0; i < COUNT_OF(channel_counts); i++) {
        struct device *device = open_emulator("large_card=1");
        struct plan *plan = plan_residual_network(device, channel_counts[i]);
        struct job *jobs[MAX_BATCH_SIZE];
        for (int size_index = 0; size_index < BATCH_SIZE_COUNT; size_index++)
            plan_compile_batch(plan, size_index);
        for (int count = 2; count <= MAX_BATCH_SIZE; count++) {
            for (int member = 0; member < count; member++) {
                prepare_run(&members[member], plan);
                jobs[member] = &members[member].job;
            }
            members[1].x[7] = NAN;
            struct job batch = {.plan = nullptr};
            REQUIRE(job_get_max_batch_size(jobs[0]) == MAX_BATCH_SIZE);
            REQUIRE(jobs_form_batch(jobs, count, &batch) && batch.batch.size >= count);
            REQUIRE_OK(job_run(&batch), batch.error);
            plan_release(batch.plan);
            for (int member = 0; member < count; member += member < 2 ? 1 : max64(count - 3, 1)) {
                prepare_run(&single, plan);
                memcpy(single.x, members[member].x, sizeof single.x);
                REQUIRE_OK(job_run(&single.job), single.job.error);
                for (int k = 0; k < MAX_VALUES; k++)
                    REQUIRE(isnan(single.y[k]) ? member == 1 && isnan(members[member].y[k])
                                               : members[member].y[k] == single.y[k]);
            }
        }
        plan_release(plan);
        close_emulator(device);
    }
}

int main(void)
{
    RUN_TEST(test_each_shape_replays_its_own_graph);
    RUN_TEST(test_warm_request_is_two_copies_and_one_graph_launch);
    RUN_TEST(test_contexts_are_evicted_when_idle_or_under_memory_pressure);
    RUN_TEST(test_failed_capture_or_replay_fails_no_job);
    RUN_TEST(test_wrong_replay_output_disables_replay);
    RUN_TEST(test_environment_variable_disables_replay);
    RUN_TEST(test_long_graph_is_cancelled_between_segments);
    RUN_TEST(test_batches_of_every_size_match_single_runs);
    return 0;
}
