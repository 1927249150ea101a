/* Fault injection: errors that the emulator must detect, and failures that the GPU layer must
 * handle. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/engine/gpu/fixture.h"

static void configure_number(struct device *device, const char *name, int value)
{
    char setting[64];
    snprintf(setting, sizeof setting, "%s=%d", name, value);
    configure_emulator(device, setting);
}

/* Returns a job that needs staged operands, packed weights, a workspace and several launches. */
static struct job_fixture *create_multi_stage_fixture(struct device *device)
{
    struct layer_spec layer = make_layer(OPERATION_CONV, SHAPE(2, 8, 9, 9), SHAPE(8, 8, 3, 3));
    layer.dtype = layer.out_dtype = DTYPE_F16;
    layer.bias = true;
    return fixture_create(device, layer, "convert(tiled-narrow)");
}

static void test_missing_barrier_gives_wrong_result(void)
{
    struct layer_spec transposition =
        make_layer(OPERATION_COPY, SHAPE(1, 40, 40), (struct shape){});
    transposition.layout = LAYOUT_NCHW;
    transposition.out_layout = LAYOUT_NHWC;
    const struct {
        const char *plan;
        struct layer_spec layer;
        int first_barrier, last_barrier;
    } kernels[] = {
        /* Its first barrier protects the offsets: without it, loads are out of bounds and ASan
         * aborts. */
        {"tiled", make_layer(OPERATION_MATMUL, SHAPE(200, 32), SHAPE(32, 128)), 2, 12},
        {"dot", make_layer(OPERATION_BIAS_BACKWARD, SHAPE(1, 4, 1000), (struct shape){}), 1, 1},
        {"depthwise-line", make_layer(OPERATION_CONV, SHAPE(1, 2, 700), SHAPE(2, 1, 140)), 1, 5},
        {"transpose", transposition, 1, 1}};
    struct device *device = open_emulator("wave=32");
    for (int i = 0; i < COUNT_OF(kernels); i++) {
        struct job_fixture *fixture = fixture_create(device, kernels[i].layer, kernels[i].plan);
        for (int barrier = kernels[i].first_barrier; barrier <= kernels[i].last_barrier;
             barrier++) {
            configure_number(device, "skip_barrier", barrier);
            REQUIRE_OK(fixture_run(fixture), fixture->job.error);
            if (!fixture_find_mismatch(fixture))
                fail("%s matches the reference without barrier %d", kernels[i].plan, barrier);
        }
        /* Skipping a barrier after the last has no effect, which shows that the loop covered
         * all. */
        configure_number(device, "skip_barrier", kernels[i].last_barrier + 1);
        fixture_run_and_verify(fixture);
        fixture_destroy(fixture);
    }
    close_emulator(device);
}

static void test_each_allocation_failure_is_handled(void)
{
    struct device *device = open_emulator("");
    struct job_fixture *fixture = create_multi_stage_fixture(device);
    for (int allocation = 1; allocation <= 8; allocation++) {
        device->ops->trim(device);
        configure_number(device, "fail_allocation", allocation);
        fixture_run_and_verify(fixture);
    }
    device->ops->trim(device);
    configure_emulator(device, "fail_allocation=0,refuse_allocations=1");
    REQUIRE(fixture_run(fixture) == CONVD_OUT_OF_MEMORY &&
            strstr(fixture->job.error.message, device->name));
    configure_emulator(device, "refuse_allocations=0");
    fixture_run_and_verify(fixture);
    fixture_destroy(fixture);
    close_emulator(device);
}

static void test_failed_launch_fails_only_its_job(void)
{
    struct device *device = open_emulator("");
    struct job_fixture *fixture = create_multi_stage_fixture(device);
    int launch = 1;
    for (;; launch++) {
        configure_number(device, "fail_launch", launch);
        if (fixture_run(fixture) == CONVD_OK)
            break;
        REQUIRE(fixture->job.error.code == CONVD_DEVICE_FAILED &&
                !device->ops->get_usage(device).lost);
        fixture_run_and_verify(fixture);
    }
    REQUIRE(launch > 3);
    fixture_destroy(fixture);
    close_emulator(device);
}

static void test_lost_device_fails_every_job(void)
{
    struct device *device = open_emulator("paused=1,lose_device=1");
    struct job_fixture *fixtures[9];
    for (int i = 0; i < COUNT_OF(fixtures); i++) {
        fixtures[i] = create_multi_stage_fixture(device);
        fixture_submit(fixtures[i], 0, i % 3 == 0);
    }
    configure_emulator(device, "paused=0");
    for (int i = 0; i < COUNT_OF(fixtures); i++) {
        REQUIRE(fixture_wait(fixtures[i]) == CONVD_DEVICE_LOST);
        REQUIRE(strstr(fixtures[i]->job.error.message, device->name));
    }
    REQUIRE(device->ops->get_usage(device).lost && fixture_run(fixtures[0]) == CONVD_DEVICE_LOST);
    for (int i = 0; i < COUNT_OF(fixtures); i++)
        fixture_destroy(fixtures[i]);
    close_emulator(device);
}

static void test_invalid_names_and_settings_are_rejected(void)
{
    static const char *const names[] = {"", "cuda", "cuda:", "cuda:-1", "hip:1x", "../cuda:0"};
    static const char *const settings[] = {"wave=16", "wave", "wave=64x", "paused=", "colour=1"};
    struct device *device;
    struct error error;
    for (int i = 0; i < COUNT_OF(names); i++)
        REQUIRE(device_open(names[i], nullptr, &device, &error) == CONVD_INVALID_ARGUMENT);
    for (int i = 0; i < COUNT_OF(settings); i++) {
        REQUIRE(!setenv("CONVD_EMULATOR", settings[i], 1));
        REQUIRE(device_open("emulator:7", nullptr, &device, &error));
        REQUIRE(strstr(error.message, "emulator:7") && strstr(error.message, "CONVD_EMULATOR"));
    }
}

int main(void)
{
    RUN_TEST(test_missing_barrier_gives_wrong_result);
    RUN_TEST(test_each_allocation_failure_is_handled);
    RUN_TEST(test_failed_launch_fails_only_its_job);
    RUN_TEST(test_lost_device_fails_every_job);
    RUN_TEST(test_invalid_names_and_settings_are_rejected);
    return 0;
}
