/* The runtime plug-in for physical GPUs. HIP mirrors CUDA's API under another prefix, so this file
 * is compiled once for each, and DRIVER_HEADER defines the differences. */
#include <stdio.h>
#include <stdlib.h>

#include "engine/gpu/backends/backend.h"

/* Returns the sustained bandwidth of double-data-rate memory, in bytes per nanosecond. For
 * integrated memory a driver may report a `memory_khz` of 0. */
static double get_bandwidth(int memory_khz, int bus_bits)
{
    const double efficiency = 0.85, integrated_bytes_per_ns = 100;
    double peak = 2e-6 * memory_khz * bus_bits / 8;
    return peak > 0 ? efficiency * peak : integrated_bytes_per_ns;
}

#include DRIVER_HEADER

/* Set in the error code of a failed wait, after which the state of the device's work is unknown. */
constexpr int SYNCHRONIZATION_ERROR_FLAG = 0x10000;

#define RETURN_ON_ERROR(call)                                                                      \
    do {                                                                                           \
        int code = (int)(call);                                                                    \
        if (code)                                                                                  \
            return code;                                                                           \
    } while (0)

/* Makes the device current and then evaluates `call`, because any thread may be the caller. */
#define CALL_ON_DEVICE(context, call) (set_current(context) ?: (int)(call))

__asm__(".pushsection .rodata\n"
        ".balign 4096\n"
        "kernel_image: .incbin \"" KERNEL_IMAGE "\"\n"
        ".popsection");
[[gnu::visibility("hidden")]] extern const char kernel_image[];

struct gpu_context {
    int index;
    driver_module module;
    struct kernel_features features;
    driver_kernel kernels[KERNEL_COUNT];
};

static enum convd_error describe_error(int code, const char **text)
{
    API(Error_t) error = (API(Error_t))(code & ~SYNCHRONIZATION_ERROR_FLAG);
    *text = API(GetErrorString)(error);
    if (code & SYNCHRONIZATION_ERROR_FLAG || driver_error_is_sticky(error))
        return CONVD_DEVICE_LOST;
    return error == API(ErrorMemoryAllocation) ? CONVD_OUT_OF_MEMORY : CONVD_DEVICE_FAILED;
}

static int flag_synchronization_error(int code)
{
    return code ? code | SYNCHRONIZATION_ERROR_FLAG : 0;
}

static int count_devices(int *device_count)
{
    *device_count = 0;
    return (int)API(GetDeviceCount)(device_count);
}

static int set_current(struct gpu_context *context)
{
    return (int)API(SetDevice)(context->index);
}

static int open_device(int index, struct gpu_context **result, struct gpu_properties *properties)
{
    static const char *const names[KERNEL_COUNT] = {KERNELS(KERNEL_NAME)};
    struct gpu_context *context = *result = calloc(1, sizeof *context);
    if (!context)
        return API(ErrorMemoryAllocation);
    context->index = index;
    RETURN_ON_ERROR(set_current(context));
    RETURN_ON_ERROR(driver_load_module(&context->module, kernel_image));
    RETURN_ON_ERROR(driver_get_features(context->module, &context->features));

    driver_properties device;
    RETURN_ON_ERROR(API(GetDeviceProperties)(&device, index));
    *properties =
        (struct gpu_properties){.staging_bytes = 2 << 20,
                                .max_kernel_copy_bytes = 64 << 10,
                                .threads_per_cycle = (int64_t)device.multiProcessorCount *
                                                     driver_get_cores_per_multiprocessor(&device),
                                .cycle_ns = 0.6,
                                .launch_ns = 3000,
                                .features = context->features,
                                .multiprocessor_count = device.multiProcessorCount,
                                .needs_probes = true,
                                .supports_replay = DRIVER_SUPPORTS_REPLAY,
                                .libraries = {DRIVER_LIBRARIES}};
    RETURN_ON_ERROR(API(DriverGetVersion)(&properties->driver_version));
    RETURN_ON_ERROR(driver_complete_properties(index, &device, properties));
    for (int i = 0; i < (context->features.tensor_core_isa ? KERNEL_COUNT : PORTABLE_KERNEL_COUNT);
         i++)
        RETURN_ON_ERROR(
            driver_get_kernel(&context->kernels[i], context->module, names[i],
                              i >= FIRST_TENSOR_CORE_KERNEL ? properties->shared_bytes : 0, index));

    size_t free_bytes, total_bytes;
    RETURN_ON_ERROR(API(MemGetInfo)(&free_bytes, &total_bytes));
    properties->free_bytes = (int64_t)free_bytes;
    snprintf(properties->model, sizeof properties->model, "%.56s, %d units", device.name,
             device.multiProcessorCount);
    return 0;
}

static void close_device(struct gpu_context *context)
{
    if (context->module)
        (void)CALL_ON_DEVICE(context, driver_unload_module(context->module));
    free(context);
}

static int allocate_memory(struct gpu_context *context, int64_t bytes, void **memory)
{
    return CALL_ON_DEVICE(context, API(Malloc)(memory, (size_t)bytes));
}

static void free_memory(struct gpu_context *context, void *memory)
{
    (void)CALL_ON_DEVICE(context, API(Free)(memory));
}

static int allocate_pinned(struct gpu_context *context, int64_t bytes, void **host)
{
    return CALL_ON_DEVICE(context, driver_allocate_pinned(host, (size_t)bytes));
}

static void free_pinned(struct gpu_context *context, void *host)
{
    (void)CALL_ON_DEVICE(context, driver_free_pinned(host));
}

static int pin_memory(struct gpu_context *context, void *host, int64_t bytes)
{
    return CALL_ON_DEVICE(context,
                          API(HostRegister)(host, (size_t)bytes, API(HostRegisterPortable)));
}

static void unpin_memory(struct gpu_context *context, void *host)
{
    (void)CALL_ON_DEVICE(context, API(HostUnregister)(host));
}

static int stream_create(struct gpu_context *context, bool is_urgent, struct stream **stream)
{
    int lowest, highest;
    API(Stream_t) handle;
    RETURN_ON_ERROR(CALL_ON_DEVICE(context, API(DeviceGetStreamPriorityRange)(&lowest, &highest)));
    /* The default priority is 0 in both CUDA and HIP. */
    RETURN_ON_ERROR(
        API(StreamCreateWithPriority)(&handle, API(StreamNonBlocking), is_urgent ? highest : 0));
    *stream = (struct stream *)handle;
    return 0;
}

static void stream_destroy(struct gpu_context *context, struct stream *stream)
{
    (void)CALL_ON_DEVICE(context, API(StreamDestroy)((API(Stream_t))stream));
}

static int stream_synchronize(struct gpu_context *context, struct stream *stream)
{
    return flag_synchronization_error(
        CALL_ON_DEVICE(context, API(StreamSynchronize)((API(Stream_t))stream)));
}

static int event_create(struct gpu_context *context, bool is_timed, struct event **event)
{
    API(Event_t) handle;
    RETURN_ON_ERROR(CALL_ON_DEVICE(
        context, API(EventCreateWithFlags)(&handle, is_timed ? 0 : API(EventDisableTiming))));
    *event = (struct event *)handle;
    return 0;
}

static void event_destroy(struct gpu_context *context, struct event *event)
{
    (void)CALL_ON_DEVICE(context, API(EventDestroy)((API(Event_t))event));
}

static int event_query(struct gpu_context *context, struct event *event, bool *is_complete)
{
    int code = CALL_ON_DEVICE(context, API(EventQuery)((API(Event_t))event));
    *is_complete = !code;
    return code == API(ErrorNotReady) ? 0 : flag_synchronization_error(code);
}

static int event_get_elapsed_ns(struct gpu_context *context, struct event *start, struct event *end,
                                int64_t *elapsed_ns)
{
    float elapsed_ms = 0;
    int code = CALL_ON_DEVICE(
        context, API(EventElapsedTime)(&elapsed_ms, (API(Event_t))start, (API(Event_t))end));
    *elapsed_ns = max64((int64_t)(elapsed_ms * 1e6), 0);
    return code;
}

static int event_record(struct gpu_context *context, struct stream *stream, struct event *event)
{
    return CALL_ON_DEVICE(context, API(EventRecord)((API(Event_t))event, (API(Stream_t))stream));
}

static int copy_memory(struct gpu_context *context, struct stream *stream, void *destination,
                       const void *source, int64_t bytes)
{
    return CALL_ON_DEVICE(context, API(MemcpyAsync)(destination, source, (size_t)bytes,
                                                    API(MemcpyDefault), (API(Stream_t))stream));
}

static int fill_memory(struct gpu_context *context, struct stream *stream, void *memory, int byte,
                       int64_t bytes)
{
    return CALL_ON_DEVICE(context,
                          API(MemsetAsync)(memory, byte, (size_t)bytes, (API(Stream_t))stream));
}

static int launch_kernel(struct gpu_context *context, struct stream *stream,
                         const struct launch_config *config, void *arguments, size_t argument_bytes)
{
    return CALL_ON_DEVICE(context, driver_launch(context->kernels[config->kernel], config,
                                                 &context->features, (API(Stream_t))stream,
                                                 arguments, argument_bytes));
}

/* Captures in thread-local mode, so that other threads can still allocate and synchronize. */
static int capture_begin(struct gpu_context *context, struct stream *stream)
{
    return CALL_ON_DEVICE(
        context, API(StreamBeginCapture)((API(Stream_t))stream, API(StreamCaptureModeThreadLocal)));
}

static int capture_end(struct gpu_context *context, struct stream *stream,
                       struct graph_exec **graph_exec)
{
    API(Graph_t) graph;
    API(GraphExec_t) executable;
    int code = CALL_ON_DEVICE(context, API(StreamEndCapture)((API(Stream_t))stream, &graph));
    if (!code) {
        code = (int)API(GraphInstantiateWithFlags)(&executable, graph, 0);
        (void)API(GraphDestroy)(graph);
    }
    /* Clears this thread's last error, which a vendor library would attribute to its own launch. */
    if (code)
        (void)API(GetLastError)();
    else
        *graph_exec = (struct graph_exec *)executable;
    return code;
}

static int graph_launch(struct gpu_context *context, struct stream *stream,
                        struct graph_exec *graph_exec)
{
    int code = CALL_ON_DEVICE(
        context, API(GraphLaunch)((API(GraphExec_t))graph_exec, (API(Stream_t))stream));
    if (code)
        (void)API(GetLastError)();
    return code;
}

static void graph_exec_destroy(struct gpu_context *context, struct graph_exec *graph_exec)
{
    (void)CALL_ON_DEVICE(context, API(GraphExecDestroy)((API(GraphExec_t))graph_exec));
}

PLUGIN_EXPORT const struct gpu_runtime convd_runtime = {.version = CONVD_VERSION,
                                                        .describe_error = describe_error,
                                                        .count_devices = count_devices,
                                                        .open = open_device,
                                                        .close = close_device,
                                                        .set_current = set_current,
                                                        .allocate = allocate_memory,
                                                        .free = free_memory,
                                                        .allocate_pinned = allocate_pinned,
                                                        .free_pinned = free_pinned,
                                                        .pin = pin_memory,
                                                        .unpin = unpin_memory,
                                                        .stream_create = stream_create,
                                                        .stream_destroy = stream_destroy,
                                                        .stream_synchronize = stream_synchronize,
                                                        .event_create = event_create,
                                                        .event_destroy = event_destroy,
                                                        .event_query = event_query,
                                                        .event_get_elapsed_ns =
                                                            event_get_elapsed_ns,
                                                        .event_record = event_record,
                                                        .copy = copy_memory,
                                                        .fill = fill_memory,
                                                        .launch = launch_kernel,
                                                        .capture_begin = capture_begin,
                                                        .capture_end = capture_end,
                                                        .graph_launch = graph_launch,
                                                        .graph_exec_destroy = graph_exec_destroy};
