/* Fails each allocation in a graph's lifecycle, and tries a range of quotas. The lifecycle either
 * fails for lack of memory or gives the correct result, and in both cases leaks nothing. */
#include "engine/device_registry.h"
#include "engine/graph/graph.h"
#include "engine/job.h"
#include "tests/support/c/assertions.h"
#include "tests/support/c/failing_allocator.h"

enum { CHANNELS = 16, SIDE = 4, PIXELS = SIDE * SIDE };
enum { X, W, CONV, RELU, SCALES, RESIZE, POOL, CONCAT, TWO, SUM, GRAPH_NODE_COUNT };

static float image[CHANNELS * PIXELS];

/* Creates a graph for [relu(sum of x's channels), x] + 2, which upsamples by 2 and pools again. */
static enum convd_error create_graph(struct tensor *ones, struct quota_account *account,
                                     struct graph **graph, struct error *error)
{
    const struct node nodes[GRAPH_NODE_COUNT] = {
        [X] = {.kind = NODE_INPUT, .settings = {.rank = 4, .shape = {-1, CHANNELS, -1, -1}}},
        [W] = {.kind = NODE_CONSTANT, .tensor = ones},
        [CONV] = {.kind = NODE_CONV, .inputs = (int32_t[]){X, W}, .input_count = 2},
        [RELU] = {.kind = NODE_ACTIVATION,
                  .inputs = (int32_t[]){CONV},
                  .input_count = 1,
                  .settings.activation.kind = ACTIVATION_RELU},
        [SCALES] = {.kind = NODE_NUMBERS,
                    .data = (double[]){1, 1, 2, 2},
                    .data_bytes = 4 * sizeof(double),
                    .settings = {.rank = 1, .shape = {4}}},
        [RESIZE] = {.kind = NODE_RESIZE,
                    .inputs = (int32_t[]){RELU, SCALES},
                    .input_count = 2,
                    .settings.interpolation = INTERPOLATION_ROUND_PREFER_FLOOR},
        [POOL] = {.kind = NODE_AVERAGE_POOL,
                  .inputs = (int32_t[]){RESIZE},
                  .input_count = 1,
                  .settings = {.window = {1, {2}}, .stride = {1, {2}}}},
        [CONCAT] = {.kind = NODE_CONCAT,
                    .inputs = (int32_t[]){POOL, X},
                    .input_count = 2,
                    .settings.axis = 1},
        [TWO] = {.kind = NODE_CONSTANT, .data = (float[]){2}, .data_bytes = sizeof(float)},
        [SUM] = {.kind = NODE_ADD, .inputs = (int32_t[]){CONCAT, TWO}, .input_count = 2},
    };
    return graph_create(nodes, GRAPH_NODE_COUNT, &(struct graph_output){.node = SUM}, 1, account,
                        graph, error);
}

static void check_result(const float *y)
{
    for (int pixel = 0; pixel < PIXELS; pixel++) {
        float sum = 0;
        for (int c = 0; c < CHANNELS; c++)
            sum += image[c * PIXELS + pixel];
        for (int c = 0; c < CHANNELS; c++) {
            REQUIRE(y[c * PIXELS + pixel] == (sum < 0 ? 0 : sum) + 2);
            REQUIRE(y[(CHANNELS + c) * PIXELS + pixel] == image[c * PIXELS + pixel] + 2);
        }
    }
}

static struct tensor_desc make_dense_array(int64_t n, int64_t c, int64_t side)
{
    struct tensor_desc array = {.dtype = DTYPE_F32, .rank = 4, .shape = {n, c, side, side}};
    struct error error;
    REQUIRE_OK(tensor_desc_make_dense(&array, "an operand", &error), error);
    return array;
}

static enum convd_error plan_graph(struct device *device, struct quota_account *account,
                                   struct plan **plan)
{
    struct tensor_desc w = make_dense_array(CHANNELS, CHANNELS, 1),
                       arrays[2] = {make_dense_array(1, CHANNELS, SIDE)};
    struct operand_list operands = {.arrays = arrays, .input_count = 1, .output_count = 1};
    struct tensor *ones;
    struct graph *graph = nullptr;
    struct error error;
    if (tensor_create(device, &w, account, &ones, &error))
        return error.code;
    for (int i = 0; i < CHANNELS * CHANNELS; i++)
        ((float *)ones->buffer->data)[i] = 1;
    enum convd_error status = create_graph(ones, account, &graph, &error);
    if (!status && !(status = graph_check_job(graph, &operands, &(bool){}, &error))) {
        struct pending_graph_plan pending = {.plan = nullptr};
        if (!(status = graph_compile(graph, device, &operands, &(struct plan_options){}, &pending,
                                     &error)) &&
            !(status = job_run(&(struct job){.plan = pending.setup})) &&
            !(status = graph_cache_plan(graph, &pending, &error)))
            *plan = plan_retain(pending.plan);
        pending_graph_plan_free(&pending);
    }
    /* The plan must stay valid without the tensor and the graph. */
    tensor_release(ones);
    graph_release(graph);
    return status;
}

/* Creates and releases a graph that reshapes its input to the input's doubled values. */
static enum convd_error create_segmented_graph(struct quota_account *account)
{
    const struct node nodes[] = {
        {.kind = NODE_INPUT, .settings = {.rank = 1, .shape = {-1}}},
        {.kind = NODE_ADD, .inputs = (int32_t[]){0, 0}, .input_count = 2},
        {.kind = NODE_RESHAPE, .inputs = (int32_t[]){0, 1}, .input_count = 2},
    };
    struct graph *graph;
    enum convd_error status = graph_create(nodes, 3, &(struct graph_output){.node = 2}, 1, account,
                                           &graph, &(struct error){});
    REQUIRE(status || graph->segment_count == 2);
    graph_release(graph);
    return status;
}

static enum convd_error run_graph_lifecycle(int64_t quota)
{
    struct quota_account account = {.limit_bytes = quota};
    struct device *device;
    struct error error;
    if (device_open("cpu", &(struct device_options){.threads = 1}, &device, &error))
        return error.code;
    float y[2 * CHANNELS * PIXELS] = {};
    struct job job = {.graph_operands = (struct job_operand[]){{.host = image}, {.host = y}}};
    enum convd_error status = create_segmented_graph(&account);
    if (!status && !(status = plan_graph(device, &account, &job.plan)) && !(status = job_run(&job)))
        check_result(y);
    plan_release(job.plan);
    REQUIRE(account.used_bytes == 0 && device->ops->get_usage(device).used_bytes == 0);
    device_close(device);
    return status;
}

int main(void)
{
    for (int i = 0; i < CHANNELS * PIXELS; i++)
        image[i] = (float)(i * 7 % 11 - 5);
    int64_t live_count = allocator_get_live_count();
    for (int is_persistent = 0; is_persistent < 2; is_persistent++) {
        for (int ordinal = 1, failed = true; failed; ordinal++) {
            set_failure_context("failing allocation %d", ordinal);
            allocator_fail_at(ordinal, is_persistent);
            enum convd_error status = run_graph_lifecycle(INT64_MAX);
            failed = allocator_has_failed();
            allocator_fail_at(0, false);
            REQUIRE(!status || (failed && status == CONVD_OUT_OF_MEMORY));
            REQUIRE(allocator_get_live_count() == live_count && (failed || ordinal > 20));
        }
    }
    enum convd_error status = CONVD_QUOTA_EXCEEDED;
    for (int64_t quota = 0; status == CONVD_QUOTA_EXCEEDED; quota += 500)
        status = run_graph_lifecycle(quota);
    REQUIRE(status == CONVD_OK && allocator_get_live_count() == live_count);
    return 0;
}
