/* Benchmark backend for the in-process engine: job_run on the planner's untuned choice. */
#include <stdio.h>
#include <stdlib.h>

#include "engine/device_registry.h"
#include "tests/bench/engine_run.h"
#include "tests/bench/worker.h"
#include "tests/support/c/arguments.h"
#include "tests/support/c/assertions.h"

static struct device *device;
static struct engine_run run;

static void prepare_layer(const struct layer_spec *layer, int cold_mib)
{
    static const struct plan_options options;
    engine_run_destroy(&run);
    REQUIRE(engine_run_create_fastest(&run, layer, device, &options));
    engine_run_create_copies(&run, cold_mib, device);
    if (run.mismatch)
        printf("wrong %s: %s\n", run.plan->name, run.mismatch);
    else if (layer_is_convolution(layer))
        printf("ready %s, %s\n", run.plan->name, layout_names[run.test_case.layer.layout]);
    else
        printf("ready %s\n", run.plan->name);
}

static double time_layer_ns(double seconds)
{
    return engine_run_time_ns(&run, seconds);
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 2);
    struct device_options options = {.threads = parse_int_argument("thread count", argv[1]),
                                     .isa = getenv("CONVD_ISA")};
    struct error error;
    REQUIRE_OK(device_open("cpu", &options, &device, &error), error);
    puts(device->model);
    worker_serve(&(struct worker){prepare_layer, time_layer_ns});
    engine_run_destroy(&run);
    device_close(device);
    return 0;
}
