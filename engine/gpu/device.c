/* Implements struct device_ops for a GPU, on top of a runtime plug-in. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/gpu/device_internal.h"
#include "engine/gpu/execution/context.h"
#include "engine/gpu/gpu.h"
#include "engine/gpu/memory/transfer.h"

/* The rest of the GPU's free memory is left to the driver and the vendor libraries. */
constexpr int DEFAULT_MEMORY_PERCENT = 90;

bool gpu_check_status(struct gpu *gpu, int code, const char *operation_name, struct error *error)
{
    if (!code)
        return true;
    const char *text;
    enum convd_error error_code = gpu->runtime->describe_error(code, &text);
    bool is_lost = error_code == CONVD_DEVICE_LOST;
    if (is_lost)
        gpu->lost = true;
    if (!error->code || (is_lost && error->code != error_code))
        error_set(error, error_code, "%s %s while %s: %s", gpu->device.name,
                  is_lost ? "was lost" : "failed", operation_name, text);
    return false;
}

void gpu_log_failed_check(struct gpu *gpu, const char *name, const char *reason)
{
    fprintf(stderr, "convd: %s is disabled on %s: %s\n", name, gpu->device.name, reason);
    gpu->device.failed_check_count++;
}

static void *allocate_memory(struct device *device, int64_t bytes)
{
    return gpu_pool_allocate(get_gpu(device), bytes);
}

static void release_memory(struct device *device, void *memory, int64_t bytes)
{
    gpu_pool_release(get_gpu(device), memory, bytes);
}

static void trim_memory(struct device *device)
{
    gpu_pool_trim(get_gpu(device));
}

static struct device_usage get_usage(struct device *device)
{
    return gpu_pool_get_usage(get_gpu(device));
}

static void submit_job(struct device *device, struct job *job)
{
    queue_submit(&get_gpu(device)->queue, job);
}

static void reorder_jobs(struct device *device)
{
    queue_reorder(&get_gpu(device)->queue);
}

static bool read_memory(struct device *device, void *host, const void *memory, int64_t bytes)
{
    struct gpu *gpu = get_gpu(device);
    pthread_mutex_lock(&gpu->reader_lock);
    worker_begin(&gpu->reader);
    bool ok = transfer_download_bytes(&gpu->reader, host, memory, bytes);
    if (!ok)
        worker_synchronize(&gpu->reader);
    pthread_mutex_unlock(&gpu->reader_lock);
    return ok;
}

static void register_host(struct device *device, void *host, int64_t bytes)
{
    pinned_memory_add(get_gpu(device), host, bytes);
}

static void unregister_host(struct device *device, void *host)
{
    pinned_memory_remove(get_gpu(device), host);
}

static void close_device(struct device *device)
{
    struct gpu *gpu = get_gpu(device);
    queue_close(&gpu->queue);
    for (int i = 0; i < WORKER_COUNT; i++)
        worker_close(&gpu->workers[i]);
    worker_close(&gpu->reader);
    for (int i = 0; i < GPU_MAX_LIBRARIES; i++)
        vendor_close(&gpu->vendors[i]);
    gpu_pool_trim(gpu);
    if (gpu->driver_context)
        gpu->runtime->close(gpu->driver_context);
    free(gpu);
}

static const struct device_ops ops = {.allocate = allocate_memory,
                                      .release = release_memory,
                                      .trim = trim_memory,
                                      .get_usage = get_usage,
                                      .submit = submit_job,
                                      .reorder = reorder_jobs,
                                      .read = read_memory,
                                      .register_host = register_host,
                                      .unregister_host = unregister_host,
                                      .close = close_device};

static bool set_memory_limit(struct gpu *gpu, struct error *error)
{
    const char *setting = getenv("CONVD_GPU_MEMORY_PERCENT");
    char *end = "";
    long percent = setting ? strtol(setting, &end, 10) : DEFAULT_MEMORY_PERCENT;
    if (*end || percent < 1 || percent > 100)
        return !error_set(error, CONVD_INVALID_ARGUMENT,
                          "%s: invalid CONVD_GPU_MEMORY_PERCENT value \"%.20s\": expected 1 to 100",
                          gpu->device.name, setting);
    gpu->device.memory_bytes = gpu->properties.free_bytes / 100 * percent;
    return true;
}

/* Reads the environment variable `variable` into `*value`, which is unchanged if it is not set. */
static bool read_boolean_variable(const struct gpu *gpu, const char *variable, bool *value,
                                  struct error *error)
{
    const char *setting = getenv(variable);
    if (setting && strcmp(setting, "0") != 0 && strcmp(setting, "1") != 0)
        return !error_set(error, CONVD_INVALID_ARGUMENT,
                          "%s: invalid %s value \"%.20s\": expected 0 or 1", gpu->device.name,
                          variable, setting);
    *value = setting ? *setting == '1' : *value;
    return true;
}

static bool read_feature_variables(struct gpu *gpu, struct error *error)
{
    bool is_replay_enabled = gpu->properties.supports_replay, uses_libraries = true;
    if (!read_boolean_variable(gpu, "CONVD_GPU_REPLAY", &is_replay_enabled, error) ||
        !read_boolean_variable(gpu, "CONVD_GPU_LIBRARIES", &uses_libraries, error))
        return false;
    gpu->is_replay_enabled = is_replay_enabled;
    if (!uses_libraries)
        gpu->properties.libraries[0] = nullptr;
    return true;
}

static void add_solvers(struct gpu *gpu)
{
    memcpy(gpu->solvers, gpu_portable_solvers, sizeof gpu_portable_solvers);
    char *model = gpu->device.model;
    snprintf(model, sizeof gpu->device.model, "%s", gpu->properties.model);
    int solver_count = PORTABLE_SOLVER_COUNT;
    for (int i = 0; i < TENSOR_CORE_SOLVER_COUNT; i++)
        if (tensor_core_solver_is_available(&gpu->properties, &tensor_core_solvers[i]))
            gpu->solvers[solver_count++] = &tensor_core_solvers[i].solver;
    for (int i = 0; i < GPU_MAX_LIBRARIES && gpu->properties.libraries[i]; i++) {
        struct error cause = {.message = "failed to create a library handle"};
        const char *name = gpu->properties.libraries[i];
        const struct gpu_library *library = gpu_load_plugin(name, "convd_library", &cause);
        if (!library || !vendor_open(gpu, i, library)) {
            fprintf(stderr, "convd: %s runs without %s: %s\n", gpu->device.name, name,
                    cause.message);
            continue;
        }
        for (int engine = 0; engine < GPU_MAX_ENGINES && library->solver_names[engine]; engine++)
            gpu->solvers[solver_count++] = &gpu->vendors[i].solvers[engine].solver;
        size_t length = strlen(model);
        snprintf(model + length, sizeof gpu->device.model - length, ", %s %zu",
                 library->solver_names[0], library->get_version());
    }
}

static bool start_gpu(struct gpu *gpu, int index, struct error *error)
{
    if (!gpu_check_status(gpu, gpu->runtime->open(index, &gpu->driver_context, &gpu->properties),
                          "opening", error) ||
        !set_memory_limit(gpu, error) || !read_feature_variables(gpu, error) ||
        !worker_open(&gpu->reader, gpu, false, error))
        return false;
    gpu->device.stage_ns = gpu->properties.launch_ns;
    add_solvers(gpu);
    for (int i = 0; i < WORKER_COUNT; i++)
        if (!worker_open(&gpu->workers[i], gpu, i >= NORMAL_WORKER_COUNT, error) ||
            !worker_start(&gpu->workers[i], error))
            return false;
    return true;
}

enum convd_error gpu_create(const char *name, const struct gpu_runtime *runtime, int index,
                            struct device **device, struct error *error)
{
    struct gpu *gpu = malloc(sizeof *gpu);
    if (!gpu)
        return error_set(error, CONVD_OUT_OF_MEMORY, "out of memory while opening %s", name);
    *gpu = (struct gpu){.device = {.ops = &ops,
                                   .worker_count = NORMAL_WORKER_COUNT,
                                   .solvers = gpu->solvers,
                                   .aux_op = &gpu_aux_ops,
                                   .stream_stats = gpu->meters,
                                   .stream_count = WORKER_COUNT},
                        .runtime = runtime,
                        .queue = QUEUE_INITIALIZER,
                        .admission_lock = PTHREAD_MUTEX_INITIALIZER,
                        .reader_lock = PTHREAD_MUTEX_INITIALIZER};
    gpu_pool_init(&gpu->pool);
    snprintf(gpu->device.name, sizeof gpu->device.name, "%s", name);
    for (int i = 0; i < WORKER_COUNT; i++)
        stream_stats_init(&gpu->meters[i], i < NORMAL_WORKER_COUNT ? "lane" : "urgent lane", i);
    error->code = CONVD_OK;
    if (start_gpu(gpu, index, error))
        *device = &gpu->device;
    else
        close_device(&gpu->device);
    return error->code;
}

enum convd_error gpu_configure(struct device *device, const char *settings, struct error *error)
{
    struct gpu *gpu = get_gpu(device);
    if (device->ops != &ops || !gpu->runtime->configure)
        return error_set(error, CONVD_INVALID_ARGUMENT, "%s is not an emulator", device->name);
    error->code = CONVD_OK;
    gpu_check_status(gpu, gpu->runtime->configure(gpu->driver_context, settings),
                     "applying settings", error);
    return error->code;
}
