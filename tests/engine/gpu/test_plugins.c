/* Loads the named plug-in as the daemon does. Opening a GPU that does not exist must fail with an
 * error that names it. */
#include <stdio.h>
#include <string.h>

#include "engine/device_registry.h"
#include "engine/gpu/backends/backend.h"
#include "engine/gpu/gpu.h"
#include "tests/support/c/assertions.h"

static void check_runtime(const char *name)
{
    struct error error;
    const struct gpu_runtime *runtime = gpu_load_plugin(name, "convd_runtime", &error);
    if (!runtime)
        fail("%s", error.message);
    int gpu_count = -1, code = runtime->count_devices(&gpu_count);
    REQUIRE(gpu_count >= 0 && (!code || !gpu_count));

    char missing_name[24];
    struct device *device;
    snprintf(missing_name, sizeof missing_name, "%s:%d", name, gpu_count + 3);
    REQUIRE(device_open(missing_name, nullptr, &device, &error) == CONVD_DEVICE_FAILED);
    REQUIRE(strstr(error.message, missing_name));
    printf("%d GPUs; %s\n", gpu_count, error.message);
}

static void check_library(const char *name)
{
    struct error error;
    const struct gpu_library *library = gpu_load_plugin(name, "convd_library", &error);
    if (!library)
        fail("%s", error.message);
    REQUIRE(strcmp(library->solver_names[0], name) == 0 && library->get_version() > 0);
    printf("%s %zu\n", name, library->get_version());
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 2);
    if (strcmp(argv[1], "cuda") == 0 || strcmp(argv[1], "hip") == 0)
        check_runtime(argv[1]);
    else
        check_library(argv[1]);
    return 0;
}
