/* Plans every floating-point convolution of a shapes file with the real cuDNN, for an H100 and in
 * both layouts. Prints the planner's choice and its search time. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/planner.h"
#include "tests/bench/shapes.h"
#include "tests/support/c/assertions.h"
#include "tests/support/c/test_case.h"

static int second_engine_count;

static void plan_layer(struct device *device, const struct layer_spec *layer,
                       const char *class_name)
{
    char job[1024];
    layer_describe(layer, job, sizeof job);
    set_failure_context("%s\n", job);
    struct test_case test_case;
    test_case_define(&test_case, layer, nullptr);
    int64_t start_ns = clock_get_ns();
    struct plan *chosen = test_case_plan(&test_case, device, nullptr);
    int64_t search_ns = clock_get_ns() - start_ns;
    struct plan *forced = test_case_plan(
        &test_case, device, &(struct plan_options){.forced = "cudnn,convert(cudnn)", .tf32 = true});
    /* Without tf32 no long float32 sum reaches cuDNN. */
    REQUIRE(layer->dtype != DTYPE_F32 || problem_get_reduction_size(&test_case.problem) <= 1024 ||
            !strstr(chosen->name, "cudnn"));
    struct plan *second;
    second_engine_count += !planner_get_plan(
        device, &test_case.problem, &(struct plan_options){.forced = "cudnn-2", .tf32 = true},
        &second, &(struct error){});
    plan_release(second);
    printf("%-16s %s %-5s bias %d: %-16s %9ld bytes of workspace; chose %s in %.0f ms\n",
           class_name, layout_names[layer->layout], dtype_names[layer->dtype], layer->bias,
           forced->name, (long)forced->workspace_bytes, chosen->name, (double)search_ns / 1e6);
    plan_release(forced);
    plan_release(chosen);
    test_case_destroy(&test_case);
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 2 && !setenv("CONVD_EMULATOR", "large_card=1,vendor_models=1", 1));
    struct device *device;
    struct error error;
    REQUIRE_OK(device_open("emulator", nullptr, &device, &error), error);
    REQUIRE(strstr(device->model, "cudnn"));
    FILE *shapes = fopen(argv[1], "r");
    REQUIRE(shapes);
    int planned_count = 0;
    for (char text[1024]; fgets(text, sizeof text, shapes);) {
        struct shape_line line = shape_line_parse(text);
        struct layer_spec *layer = &line.layer;
        if (!layer_is_convolution(layer) || dtype_is_integer(layer->dtype))
            continue;
        layer->layout = layer->out_layout = LAYOUT_NCHW;
        plan_layer(device, layer, line.class_name);
        layer->layout = layer->out_layout = LAYOUT_NHWC;
        layer->bias = layer_is_forward(layer);
        layer->activation.kind = layer->bias ? ACTIVATION_RELU : ACTIVATION_NONE;
        plan_layer(device, layer, line.class_name);
        planned_count++;
    }
    fclose(shapes);
    device_close(device);
    printf("cuDNN planned %d convolutions\n", planned_count);
    REQUIRE(planned_count > 0 && second_engine_count > 0);
    return 0;
}
