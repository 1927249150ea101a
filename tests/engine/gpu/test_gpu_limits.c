/* Tests convd's own kernels on long sums and, with --huge, on large grids and beyond 2^31 elements.
 * Runs on the device that the last argument names, or on an emulator. */
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/plan_search.h"
#include "engine/planner.h"
#include "tests/engine/gpu/fixture.h"

static struct device *device;

static bool has_solver(const char *name)
{
    return search_parse_solver_list(device, name) != 0;
}

/* Equal terms always round in the same direction, which is the worst case for a plain sum. */
static void test_long_sums_of_one_sign_keep_error_bound(void)
{
    const struct {
        const char *plan;
        struct layer_spec layer;
    } jobs[] = {
        {"tiled-narrow", make_layer(OPERATION_MATMUL, SHAPE(5, 1, 8000), SHAPE(5, 8000, 1))},
        {"tiled-narrow",
         make_layer(OPERATION_CONV_BACKWARD_FILTER, SHAPE(2, 1, 20000), SHAPE(1, 1, 2))},
        {"dot", make_layer(OPERATION_BIAS_BACKWARD, SHAPE(2, 1, 500000), (struct shape){})},
        {"depthwise", make_layer(OPERATION_CONV, SHAPE(1, 1, 100007), SHAPE(1, 1, 100000))},
        {"depthwise-line", make_layer(OPERATION_CONV, SHAPE(1, 1, 30007), SHAPE(1, 1, 30000))},
        {"tensor-64x32", make_layer(OPERATION_MATMUL, SHAPE(2, 5120), SHAPE(5120, 2))},
        {"tensor-64x32", make_layer(OPERATION_MATMUL, SHAPE(2, 70000), SHAPE(70000, 2))},
        {"tensor-64x32-split", make_layer(OPERATION_MATMUL, SHAPE(2, 20000), SHAPE(20000, 2))},
        {"naive", make_layer(OPERATION_MATMUL, SHAPE(1, 100000), SHAPE(100000, 1))}};
    for (int i = 0; i < COUNT_OF(jobs); i++) {
        if (!has_solver(jobs[i].plan))
            continue;
        struct job_fixture *fixture = fixture_create(device, jobs[i].layer, jobs[i].plan);
        for (enum slot slot = SLOT_A; slot <= SLOT_B; slot++) {
            const struct operand *operand = &fixture->test_case.operand[slot];
            if (operand->elements)
                guarded_buffer_set_writable(&operand->memory, true);
            for (int64_t j = 0; j < operand->elements; j++)
                operand_set(operand, j, slot == SLOT_A ? 0.1 : 0.7);
        }
        reference_destroy(&fixture->reference);
        fixture->reference = reference_create(&jobs[i].layer, fixture->test_case.operand, 2e6);
        fixture_run_and_verify(fixture);
        fixture_destroy(fixture);
    }
}

/* Each row of `a` and column of `b` repeats one value, so the errors of splitting the operands and
 * of truncating the sums all have one sign. The first terms are then made dominant, or extreme. */
static void test_float32_split_keeps_error_bound(void)
{
    enum { SIZE = 32, DEPTH = 256 };
    static const float first_terms[] = {1,       0x1p11f,      0x1p14f, 0x1p24f,
                                        FLT_MAX, -0x1.ffp127f, INFINITY};
    const struct layer_spec layer =
        make_layer(OPERATION_MATMUL, SHAPE(SIZE, DEPTH), SHAPE(DEPTH, SIZE));
    struct random random = {1};
    for (int i = 0; has_solver("tensor-64x32") && i < 2 * COUNT_OF(first_terms); i++) {
        struct job_fixture *fixture = fixture_create(device, layer, "tensor-64x32");
        for (enum slot slot = SLOT_A; slot <= SLOT_B; slot++) {
            const struct operand *operand = &fixture->test_case.operand[slot];
            guarded_buffer_set_writable(&operand->memory, true);
            for (int line = 0; line < SIZE; line++) {
                /* Relative rounding errors are largest just above a power of two. */
                double value = 0.5 + (double)random_between(&random, 0, 1 << 19) * 0x1p-24;
                for (int k = 0; k < DEPTH; k++) {
                    double first = first_terms[i / 2];
                    operand_set(operand, slot == SLOT_A ? line * DEPTH + k : k * SIZE + line,
                                k == 0 && (int)slot == i % 2 ? first : value);
                }
            }
        }
        reference_destroy(&fixture->reference);
        fixture->reference = reference_create(&layer, fixture->test_case.operand, 2e6);
        fixture_run_and_verify(fixture);
        fixture_destroy(fixture);
    }
}

static void test_grid_exceeds_65535_blocks(void)
{
    struct job_fixture *fixture =
        fixture_create(device, make_layer(OPERATION_CONV, SHAPE(1, 65539, 3), SHAPE(65539, 1, 2)),
                       "depthwise-line");
    fixture_run_and_verify(fixture);
    fixture_destroy(fixture);
}

constexpr int ROW_COUNT = 3;
constexpr int COLUMN_COUNT = 40;
constexpr int64_t ROW_STRIDE = (INT64_C(1) << 30) + 64;

static void run_with_tensor(struct tensor *huge, enum slot slot, const struct job_spec *spec,
                            const char *forced, struct job job)
{
    struct problem problem;
    struct tensor_desc result;
    struct plan_options options = {};
    memccpy(options.forced, forced, 0, sizeof options.forced - 1);
    set_failure_context("past 2^31 elements, with %s\n", forced);
    REQUIRE_OK(problem_from_spec(spec, &problem, &result, &job.error), job.error);
    REQUIRE_OK(planner_get_plan(device, &problem, &options, &job.plan, &job.error), job.error);
    job.operand[slot].tensor = huge;
    REQUIRE_OK(job_run(&job), job.error);
    plan_release(job.plan);
}

/* Three rows, a gigabyte apart in one tensor, are written and then convolved with {1, 2}. */
static void test_indexes_exceed_2_to_the_31(void)
{
    const struct tensor_desc storage = {DTYPE_I8, 1, {2 * ROW_STRIDE + COLUMN_COUNT}, {1}, false};
    const struct tensor_desc rows = {
        DTYPE_I8, 3, {ROW_COUNT, 1, COLUMN_COUNT}, {ROW_STRIDE, 0, 1}, false};
    const struct tensor_desc column_major = {
        DTYPE_I8, 3, {ROW_COUNT, 1, COLUMN_COUNT}, {1, 0, ROW_COUNT}, false};
    const struct tensor_desc filter = {DTYPE_I8, 3, {1, 1, 2}, {2, 2, 1}, false};
    static const char *const writers[] = {"copy", "transpose", "naive"};
    static const char *const readers[] = {"tiled", "depthwise", "depthwise-line", "dot", "naive"};
    struct tensor *huge;
    struct error error;
    REQUIRE_OK(tensor_create(device, &storage, nullptr, &huge, &error), error);
    for (int writer = 0; writer < COUNT_OF(writers); writer++) {
        int8_t x[COLUMN_COUNT][ROW_COUNT], taps[] = {1, 2};
        for (int i = 0; i < ROW_COUNT * COLUMN_COUNT; i++)
            x[i / ROW_COUNT][i % ROW_COUNT] = (int8_t)(i + writer);
        struct job_spec spec = {.operation = OPERATION_COPY, .groups = 1};
        spec.operand[SLOT_A] = column_major;
        spec.operand[SLOT_OUT] = rows;
        run_with_tensor(huge, SLOT_OUT, &spec, writers[writer],
                        (struct job){.operand[SLOT_A].host = x});

        spec =
            (struct job_spec){.operation = OPERATION_CONV, .operand = {rows, filter}, .groups = 1};
        for (int reader = 0; reader < COUNT_OF(readers); reader++) {
            int32_t y[ROW_COUNT][COLUMN_COUNT - 1] = {};
            run_with_tensor(
                huge, SLOT_A, &spec, readers[reader],
                (struct job){.operand[SLOT_B].host = taps, .operand[SLOT_OUT].host = y});
            for (int row = 0; row < ROW_COUNT; row++)
                for (int i = 0; i < COLUMN_COUNT - 1; i++)
                    REQUIRE(y[row][i] == x[i][row] + 2 * x[i + 1][row]);
        }
    }
    tensor_release(huge);
}

int main(int argc, char **argv)
{
    bool is_huge = argc > 1 && strcmp(argv[1], "--huge") == 0;
    struct error error;
    REQUIRE_OK(
        device_open(argc > 1 + is_huge ? argv[argc - 1] : "emulator", nullptr, &device, &error),
        error);
    RUN_TEST(test_long_sums_of_one_sign_keep_error_bound);
    RUN_TEST(test_float32_split_keeps_error_bound);
    if (is_huge) {
        RUN_TEST(test_grid_exceeds_65535_blocks);
        RUN_TEST(test_indexes_exceed_2_to_the_31);
    }
    device_close(device);
    return 0;
}
