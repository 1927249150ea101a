/* Checks that no CPU task is long, on random problems of extreme shapes.
 *
 * Every problem must have a plan, although the search rejects those with a task estimated above
 * PLAN_MAX_TASK_NS. Then a sample of each stage's tasks is timed in CPU time, which shows where an
 * estimate is far too low. The inputs are NaN, so that fallbacks run too. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "engine/aux_op.h"
#include "engine/cpu/device.h"
#include "engine/plan_search.h"
#include "tests/support/c/arguments.h"
#include "tests/support/c/assertions.h"
#include "tests/support/c/test_case.h"

constexpr int64_t MAX_OPERAND_ELEMENTS = INT64_C(1) << 24;
constexpr double MIN_MULTIPLY_ADDS = 3e7;
constexpr int64_t MAX_BUFFER_BYTES = INT64_C(1) << 32;
/* Far above the estimates, for slow machines, and far below the time of most whole stages. */
constexpr double MAX_MEASURED_NS = 30 * PLAN_MAX_TASK_NS;
constexpr double SAMPLING_NS_PER_STAGE = 5e5;

enum { MAX_SAMPLED_STAGES = 8, MAX_PLANS = 3, ATTEMPT_COUNT = 3 };

static struct device *device;
static void *inputs, *output, *scratch;
static double max_measured_ns;
static bool is_verbose;

static void *map_zeros(int64_t bytes)
{
    void *memory = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(memory != MAP_FAILED);
    return memory;
}

static double get_cpu_time_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return 1e9 * (double)now.tv_sec + (double)now.tv_nsec;
}

/* Returns the shortest of a few attempts, because the first may fault pages in. */
static double time_task(const struct bound_stage *bound_stage, int64_t task)
{
    double ns = INFINITY;
    for (int attempt = 0; attempt < ATTEMPT_COUNT && ns > 2 * PLAN_MAX_TASK_NS; attempt++) {
        double start = get_cpu_time_ns();
        bound_stage->run(bound_stage, task, scratch);
        ns = fmin(ns, get_cpu_time_ns() - start);
    }
    return ns;
}

static void check_plan(const struct plan *plan, const char *description)
{
    if (plan->max_task_ns > PLAN_MAX_TASK_NS)
        fail("%s has a task estimated at %.0f ns", plan->name, plan->max_task_ns);
    if (plan->workspace_bytes + plan->packed_bytes > MAX_BUFFER_BYTES)
        return;
    void *buffers[BUFFER_COUNT] = {[SLOT_OUT] = output,
                                   [BUFFER_WORKSPACE] = map_zeros(plan->workspace_bytes),
                                   [BUFFER_PACKED] = map_zeros(plan->packed_bytes)};
    for (enum slot slot = 0; slot < SLOT_OUT; slot++)
        buffers[slot] = problem_has_operand(&plan->problem, slot) ? inputs : nullptr;
    for (int64_t phase = 0, first = 0; phase < PHASE_COUNT; first += plan->stage_count[phase++]) {
        for (int64_t stage = 0; stage < min64(plan->stage_count[phase], MAX_SAMPLED_STAGES);
             stage++) {
            struct bound_stage bound_stage;
            plan_bind_stage(plan, first + stage, buffers, &bound_stage);
            /* The first tasks may lie in the padding. */
            double ns = time_task(&bound_stage, bound_stage.task_count / 2),
                   end = get_cpu_time_ns() + SAMPLING_NS_PER_STAGE;
            for (int64_t task = 0; task < bound_stage.task_count && get_cpu_time_ns() < end; task++)
                ns = fmax(ns, time_task(&bound_stage, task));
            max_measured_ns = fmax(max_measured_ns, ns);
            if (is_verbose && ns > 4 * PLAN_MAX_TASK_NS)
                printf("%.1f ms in stage %" PRId64 " of %s within %s: %s\n", ns / 1e6,
                       bound_stage.stage, bound_stage.plan->name, plan->name, description);
            if (!is_verbose && ns > MAX_MEASURED_NS)
                fail("a task in stage %" PRId64 " of %s, within %s, took %.1f ms",
                     bound_stage.stage, bound_stage.plan->name, plan->name, ns / 1e6);
        }
    }
    munmap(buffers[BUFFER_WORKSPACE], plan->workspace_bytes + 1);
    munmap(buffers[BUFFER_PACKED], plan->packed_bytes + 1);
}

/* Returns 1 with probability 1 / `odds_of_one`, and else a size with a uniform logarithm. */
static int64_t generate_size(struct random *random, double max_size, int odds_of_one)
{
    return random_one_in(random, odds_of_one) ? 1
                                              : (int64_t)exp(random_real(random, 0, log(max_size)));
}

static void generate_convolution(struct random *random, struct layer_spec *layer)
{
    int axis_count = (int)RANDOM_CHOICE(random, 1, 2, 2, 3);
    int64_t in = generate_size(random, 4096, 3),
            out = random_one_in(random, 2) ? in : generate_size(random, 4096, 3);
    layer->groups = random_one_in(random, 2) ? 1 : generate_size(random, 4096, 100);
    layer->x = (struct shape){2 + axis_count, {generate_size(random, 1024, 2), layer->groups * in}};
    layer->w = (struct shape){2 + axis_count, {layer->groups * out, in}};
    int64_t taps =
                random_one_in(random, 3) ? 3 : generate_size(random, pow(2e5, 1.0 / axis_count), 8),
            stride = RANDOM_CHOICE(random, 1, 1, 1, 1, 2, 2, 7),
            dilation = RANDOM_CHOICE(random, 1, 1, 1, 1, 2, 9);
    for (int axis = 0; axis < axis_count; axis++) {
        layer->w.size[2 + axis] = taps;
        layer->stride[axis] = stride;
        layer->dilation[axis] = dilation;
        layer->pad_before[axis] = layer->pad_after[axis] =
            random_one_in(random, 2) ? taps / 2 * dilation : 0;
        layer->x.size[2 + axis] =
            (taps - 1) * dilation + generate_size(random, pow(2e7, 1.0 / axis_count), 20);
    }
    layer->layout = RANDOM_CHOICE(random, LAYOUT_NCHW, LAYOUT_NHWC);
}

static bool is_in_range(const struct layer_spec *layer)
{
    for (enum slot slot = 0; slot < SLOT_COUNT; slot++) {
        if (layer_get_role(layer, slot) == ROLE_NONE)
            continue;
        struct shape shape = layer_get_shape(layer, layer_get_role(layer, slot));
        double elements = 1;
        for (int axis = 0; axis < shape.rank; axis++)
            elements *= (double)shape.size[axis];
        if (elements > (double)MAX_OPERAND_ELEMENTS)
            return false;
    }
    return layer_count_multiply_adds(layer) >= MIN_MULTIPLY_ADDS / (layer->w.rank ? 1 : 10);
}

static struct layer_spec generate_extreme_layer(struct random *random)
{
    enum operation operation = RANDOM_CHOICE(
        random, OPERATION_CONV, OPERATION_CONV, OPERATION_CONV, OPERATION_CONV,
        OPERATION_CONV_BACKWARD_DATA, OPERATION_CONV_BACKWARD_DATA, OPERATION_CONV_BACKWARD_FILTER,
        OPERATION_CONV_BACKWARD_FILTER, OPERATION_CONV_BACKWARD_FILTER, OPERATION_MATMUL,
        OPERATION_MATMUL, OPERATION_BIAS_BACKWARD, OPERATION_COPY);
    struct layer_spec layer;
    do {
        layer = layer_make_default(operation);
        if (operation == OPERATION_MATMUL) {
            int64_t batch = generate_size(random, 1e5, 2), depth = generate_size(random, 2e7, 20);
            layer.x = (struct shape){3, {batch, generate_size(random, 1e6, 4), depth}};
            layer.w = (struct shape){
                3, {random_one_in(random, 2) ? 1 : batch, depth, generate_size(random, 1e6, 4)}};
            continue;
        }
        generate_convolution(random, &layer);
        if (!layer_is_convolution(&layer))
            layer.w.rank = 0;
    } while (!is_in_range(&layer));
    if (operation == OPERATION_COPY)
        layer.out_layout = RANDOM_CHOICE(random, LAYOUT_NCHW, LAYOUT_NHWC);
    if (layer_is_forward(&layer) && random_one_in(random, 6)) {
        layer.dtype = DTYPE_I8;
        layer.out_dtype = DTYPE_I32;
    } else if (random_one_in(random, 5)) {
        layer.dtype = layer.out_dtype = RANDOM_CHOICE(random, DTYPE_F16, DTYPE_BF16);
    } else if (layer_is_forward(&layer) && random_one_in(random, 3)) {
        layer.activation.kind = ACTIVATION_GELU;
    }
    layer.resident = layer.w.rank && random_one_in(random, 2);
    return layer;
}

/* Checks the planner's choice and a few other plans, which a job may force. */
static void check_layer(const struct layer_spec *layer, struct random *random)
{
    char job[1024];
    layer_describe(layer, job, sizeof job);
    set_failure_context("job: %s\n", job);
    struct test_case test_case;
    test_case_define(&test_case, layer, nullptr);
    struct plan *chosen = test_case_plan(&test_case, device, nullptr);
    check_plan(chosen, job);
    plan_release(chosen);
    struct plan_list list = test_case_list_plans(&test_case, device, nullptr);
    for (int i = 1; i < min64(MAX_PLANS, list.count); i++)
        check_plan(list.plan[random_between(random, 0, list.count - 1)], job);
    plan_list_release(&list);
}

static void check_large_filters(struct random *random)
{
    static const struct shape shapes[][2] = {{{5, {1, 1, 128, 128, 128}}, {5, {1, 1, 31, 31, 31}}},
                                             {{4, {1, 64, 256, 256}}, {4, {64, 64, 31, 31}}},
                                             {{4, {1, 1, 2048, 2048}}, {4, {1, 1, 255, 255}}},
                                             {{3, {1, 1, 4000000}}, {3, {1, 1, 100000}}},
                                             {{3, {1, 1, 16000000}}, {3, {1, 1, 16000000}}}};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        struct layer_spec layer = layer_make_default(OPERATION_CONV);
        layer.x = shapes[i][0];
        layer.w = shapes[i][1];
        check_layer(&layer, random);
    }
}

/* Returns dense channels-last images, with a size of `side` on each of the last `axis_count` axes.
 */
static struct view make_images(int64_t channels, int axis_count, int64_t side)
{
    struct view view = {.rank = ACTIVATION_RANK, .axis = {{.size = 1}, {.size = channels}}};
    for (int axis = AXIS_D; axis <= AXIS_W; axis++)
        view.axis[axis].size = axis > AXIS_W - axis_count ? side : 1;
    return view_make_dense(&view, DTYPE_F32, AXIS_C);
}

static void check_graph_operator(struct random *random)
{
    struct problem p = {.op = OP_AUX, .stride = {1, 1, 1}, .dilation = {1, 1, 1}};
    struct aux_op aux_op = {.kind = RANDOM_CHOICE(random, AUX_OP_POOL, AUX_OP_ROW_REDUCTION)};
    int64_t count = generate_size(random, aux_op.kind == AUX_OP_POOL ? 256 : 1e6, 3),
            length = MAX_OPERAND_ELEMENTS / count;
    if (aux_op.kind == AUX_OP_POOL) {
        int axis_count = (int)random_between(random, 1, SPATIAL_RANK);
        int64_t side = (int64_t)pow((double)length, 1.0 / axis_count),
                out_side = generate_size(random, (double)side, 2);
        aux_op.function = RANDOM_CHOICE(random, AUX_OP_MAXIMUM, AUX_OP_MEAN);
        p.view[SLOT_A] = make_images(count, axis_count, side);
        p.view[SLOT_OUT] = make_images(count, axis_count, out_side);
        for (int i = 0; i < SPATIAL_RANK; i++)
            aux_op.window[i] = i >= SPATIAL_RANK - axis_count ? side - out_side + 1 : 1;
    } else {
        aux_op.function = RANDOM_CHOICE(random, AUX_OP_MEAN, AUX_OP_LAYER_NORM, AUX_OP_SOFTMAX);
        p.view[SLOT_A] =
            (struct view){DTYPE_F32, 2, {make_axis(count, length), make_axis(length, 1)}};
        p.view[SLOT_OUT] = p.view[SLOT_A];
    }
    char description[128];
    snprintf(description, sizeof description,
             "graph operator %d of kind %d on %" PRId64 " by %" PRId64 ", window %" PRId64,
             aux_op.function, aux_op.kind, count, length, aux_op.window[SPATIAL_RANK - 1]);
    set_failure_context("%s\n", description);
    struct plan *plan = plan_create(device, device->aux_op->solver, 0, &p);
    REQUIRE(plan);
    device->aux_op->build(plan, &aux_op);
    check_plan(plan, description);
    plan_release(plan);
}

/* Optional arguments: the number of problems and a seed. With them, long tasks are only listed. */
int main(int argc, char **argv)
{
    const int64_t count = argc > 1 ? parse_int64_argument("problem count", argv[1]) : 60,
                  operand_bytes = MAX_OPERAND_ELEMENTS * (int64_t)sizeof(float);
    is_verbose = argc > 1;
    struct random random = random_stream(argc > 2 ? parse_int64_argument("seed", argv[2]) : 1, 0);
    device = open_cpu(2);
    inputs = memset(map_zeros(operand_bytes), POISON_BYTE, operand_bytes);
    output = memset(map_zeros(operand_bytes), 0, operand_bytes);
    scratch = map_zeros(CPU_SCRATCH_BYTES);
    check_large_filters(&random);
    for (int64_t i = 0; i < count; i++) {
        struct layer_spec layer = generate_extreme_layer(&random);
        check_layer(&layer, &random);
        if (i % 4 == 0)
            check_graph_operator(&random);
    }
    printf("the longest task took %.1f ms\n", max_measured_ns / 1e6);
    device_close(device);
    return 0;
}
