/* The emulator's runtime plug-in: settings, device properties and memory regions. */
#include "engine/gpu/backends/emulator/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/gpu/backends/emulator/thread_block.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)(address), (void)(size))
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void)(address), (void)(size))
#endif

constexpr int MAX_DEVICE_COUNT = 1000;

struct region {
    struct region *next;
    const struct gpu_context *context; /* NULL for pinned memory */
    void *memory;
    int64_t bytes, id;
};

static pthread_mutex_t regions_lock = PTHREAD_MUTEX_INITIALIZER;
static struct region *regions;
static int64_t last_region_id;

static enum convd_error describe_error(int code, const char **text)
{
    static const char *const texts[] = {
        [EMULATOR_OUT_OF_MEMORY] = "out of memory",
        [EMULATOR_INVALID_SETTINGS] =
            "invalid CONVD_EMULATOR: expected settings such as wave=64,memory_mib=256",
        [EMULATOR_INVALID_ADDRESS] = "an address is in neither device memory nor pinned memory",
        [EMULATOR_INVALID_LAUNCH] = "the launch was rejected",
        [EMULATOR_PINNING_FAILED] = "the memory cannot be pinned",
        [EMULATOR_INVALID_CAPTURE] = "only launches can be captured",
        [EMULATOR_DIVERGED] = "the threads of a block did not all reach the same barrier",
        [EMULATOR_DEVICE_LOST] = "the emulated GPU has failed"};
    *text = texts[code];
    return code == EMULATOR_OUT_OF_MEMORY ? CONVD_OUT_OF_MEMORY
           : code >= EMULATOR_DIVERGED    ? CONVD_DEVICE_LOST
                                          : CONVD_DEVICE_FAILED;
}

/* Marks the kernels whose names start with `prefix`, and returns their count. */
static long mark_faulty_kernels(struct gpu_context *context, const char *prefix)
{
    static const char *const names[KERNEL_COUNT] = {KERNELS(KERNEL_NAME)};
    long faulty_count = 0;
    for (int i = 0; i < KERNEL_COUNT; i++) {
        context->is_faulty[i] = strncmp(names[i] + strlen("convd_"), prefix, strlen(prefix)) == 0;
        faulty_count += context->is_faulty[i];
    }
    return faulty_count;
}

static int apply_settings(struct gpu_context *context, const char *settings)
{
    static char *const names[SETTING_COUNT + 1] = {[SETTING_WAVE] = "wave",
                                                   [SETTING_TENSOR_CORES] = "tensor_cores",
                                                   [SETTING_MEMORY_MIB] = "memory_mib",
                                                   [SETTING_LARGE_CARD] = "large_card",
                                                   [SETTING_VENDOR_MODELS] = "vendor_models",
                                                   [SETTING_PAUSED] = "paused",
                                                   [SETTING_SKIP_BARRIER] = "skip_barrier",
                                                   [SETTING_FAULTY_KERNEL] = "faulty_kernel",
                                                   [SETTING_KERNEL_FAULT] = "kernel_fault",
                                                   [SETTING_CORRUPT_REPLAY] = "corrupt_replay",
                                                   [SETTING_REFUSE_PINNING] = "refuse_pinning",
                                                   [SETTING_REFUSE_ALLOCATIONS] =
                                                       "refuse_allocations",
                                                   [SETTING_FAIL_ALLOCATION] = "fail_allocation",
                                                   [SETTING_FAIL_LAUNCH] = "fail_launch",
                                                   [SETTING_LOSE_DEVICE] = "lose_device",
                                                   [SETTING_FAIL_CAPTURE] = "fail_capture",
                                                   [SETTING_FAIL_REPLAY] = "fail_replay"};
    char *copy = strdup(settings), *remaining = copy;
    int error = copy ? 0 : EMULATOR_OUT_OF_MEMORY;
    pthread_mutex_lock(&context->lock);
    while (!error && *remaining) {
        char *text, *end = nullptr;
        int setting = getsubopt(&remaining, names, &text);
        if (setting == SETTING_FAULTY_KERNEL && text) {
            context->settings[setting] = mark_faulty_kernels(context, text);
            error = context->settings[setting] ? 0 : EMULATOR_INVALID_SETTINGS;
            continue;
        }
        long value = setting >= 0 && text ? strtol(text, &end, 10) : -1;
        if (value < 0 || value > INT32_MAX || end == text || *end ||
            (setting == SETTING_WAVE && value != 32 && value != 64) ||
            (setting == SETTING_TENSOR_CORES && value > TENSOR_CORE_WGMMA))
            error = EMULATOR_INVALID_SETTINGS;
        else
            context->settings[setting] = value;
    }
    pthread_cond_broadcast(&context->resumed);
    pthread_mutex_unlock(&context->lock);
    free(copy);
    return error;
}

bool should_inject_fault(struct gpu_context *context, enum setting setting)
{
    return context->settings[setting] > 0 && context->settings[setting]-- == 1;
}

void wait_while_paused(struct gpu_context *context)
{
    pthread_mutex_lock(&context->lock);
    while (context->settings[SETTING_PAUSED])
        pthread_cond_wait(&context->resumed, &context->lock);
    pthread_mutex_unlock(&context->lock);
}

static int count_devices(int *device_count)
{
    *device_count = MAX_DEVICE_COUNT;
    return 0;
}

static int open_device(int, struct gpu_context **result, struct gpu_properties *properties)
{
    struct gpu_context *context = *result = malloc(sizeof *context);
    if (!context)
        return EMULATOR_OUT_OF_MEMORY;
    *context = (struct gpu_context){.lock = PTHREAD_MUTEX_INITIALIZER,
                                    .resumed = PTHREAD_COND_INITIALIZER,
                                    .settings = {[SETTING_WAVE] = 32,
                                                 [SETTING_TENSOR_CORES] = TENSOR_CORE_WGMMA,
                                                 [SETTING_MEMORY_MIB] = 2048}};
    const char *settings = getenv("CONVD_EMULATOR");
    int error = apply_settings(context, settings ? settings : "");
    /* The device is small enough for small tests to saturate it and to exceed its staging
     * buffers. */
    *properties =
        (struct gpu_properties){.free_bytes = context->settings[SETTING_MEMORY_MIB] << 20,
                                .staging_bytes = 32 << 10,
                                .max_kernel_copy_bytes = 1 << 10,
                                .needs_probes = context->settings[SETTING_FAULTY_KERNEL] > 0,
                                .threads_per_cycle = 512,
                                .cycle_ns = 200,
                                .launch_ns = 5000,
                                .multiprocessor_count = 4,
                                .supports_replay = true};
    if (context->settings[SETTING_LARGE_CARD]) {
        properties->threads_per_cycle = INT64_C(132) * 128;
        properties->multiprocessor_count = 132;
        properties->cycle_ns = 0.6;
    }
    properties->bytes_per_ns = (double)properties->threads_per_cycle / properties->cycle_ns / 10;
    if (context->settings[SETTING_WAVE] == 32) {
        bool has_wgmma = context->settings[SETTING_TENSOR_CORES] == TENSOR_CORE_WGMMA;
        properties->features.tensor_core_isa =
            (enum tensor_core_isa)context->settings[SETTING_TENSOR_CORES];
        properties->shared_bytes = (has_wgmma ? 227 : 99) << 10;
        properties->tensor_core_rate = has_wgmma ? 1024 : 512;
    }
    if (context->settings[SETTING_VENDOR_MODELS]) {
        properties->libraries[0] = "cudnn_model";
        properties->libraries[1] = "cublaslt_model";
    }
    snprintf(properties->model, sizeof properties->model, "emulated GPU, waves of %d",
             (int)context->settings[SETTING_WAVE]);
    return error;
}

static void close_device(struct gpu_context *context)
{
    free(context);
}

static int set_current(struct gpu_context *context)
{
    return context->sticky_error;
}

static int add_region(struct gpu_context *context, enum region_kind kind, void *memory,
                      int64_t bytes)
{
    struct region *region = memory ? malloc(sizeof *region) : nullptr;
    if (!region)
        return EMULATOR_OUT_OF_MEMORY;
    pthread_mutex_lock(&regions_lock);
    int64_t allocated_bytes = context->allocated_bytes + (kind == REGION_DEVICE ? bytes : 0);
    bool fits = kind != REGION_DEVICE || allocated_bytes <= context->settings[SETTING_MEMORY_MIB]
                                                                << 20;
    if (fits) {
        *region = (struct region){regions, kind == REGION_DEVICE ? context : nullptr, memory, bytes,
                                  ++last_region_id};
        regions = region;
        context->allocated_bytes = allocated_bytes;
    }
    pthread_mutex_unlock(&regions_lock);
    if (!fits)
        free(region);
    return fits ? 0 : EMULATOR_OUT_OF_MEMORY;
}

static void remove_region(struct gpu_context *context, void *memory)
{
    pthread_mutex_lock(&regions_lock);
    struct region **link = &regions;
    while ((*link)->memory != memory)
        link = &(*link)->next;
    struct region *region = *link;
    *link = region->next;
    context->allocated_bytes -= region->context ? region->bytes : 0;
    pthread_mutex_unlock(&regions_lock);
    free(region);
}

int64_t find_region_id(struct gpu_context *context, enum region_kind kind, const void *memory,
                       int64_t bytes)
{
    pthread_mutex_lock(&regions_lock);
    const struct region *region = regions;
    while (region &&
           (region->context != (kind == REGION_DEVICE ? context : nullptr) ||
            bytes > region->bytes ||
            (uintptr_t)memory - (uintptr_t)region->memory > (uintptr_t)(region->bytes - bytes)))
        region = region->next;
    int64_t id = region ? region->id : 0;
    pthread_mutex_unlock(&regions_lock);
    return id;
}

static int allocate_region(struct gpu_context *context, enum region_kind kind, int64_t bytes,
                           void **memory)
{
    void *allocation = aligned_alloc(BUFFER_ALIGNMENT, (size_t)round_up(bytes, BUFFER_ALIGNMENT));
    int error = add_region(context, kind, allocation, bytes);
    if (error)
        free(allocation);
    else
        *memory = allocation;
    return error;
}

static int allocate_memory(struct gpu_context *context, int64_t bytes, void **memory)
{
    context->call_counts[CALL_ALLOCATE]++;
    if (context->sticky_error)
        return context->sticky_error;
    if (should_inject_fault(context, SETTING_FAIL_ALLOCATION) ||
        context->settings[SETTING_REFUSE_ALLOCATIONS])
        return EMULATOR_OUT_OF_MEMORY;
    return allocate_region(context, REGION_DEVICE, bytes, memory);
}

static int allocate_pinned(struct gpu_context *context, int64_t bytes, void **host)
{
    return allocate_region(context, REGION_PINNED, bytes, host);
}

static void free_region(struct gpu_context *context, void *memory)
{
    remove_region(context, memory);
    free(memory);
}

static int pin_memory(struct gpu_context *context, void *host, int64_t bytes)
{
    context->call_counts[CALL_PIN]++;
    return context->settings[SETTING_REFUSE_PINNING]
               ? EMULATOR_PINNING_FAILED
               : add_region(context, REGION_PINNED, host, bytes);
}

static void poison_block(void *memory, int64_t used_bytes, int64_t bytes)
{
    ASAN_POISON_MEMORY_REGION(memory, (size_t)bytes);
    ASAN_UNPOISON_MEMORY_REGION(memory, (size_t)used_bytes);
    memset(memory, POISON_BYTE, (size_t)used_bytes);
}

PLUGIN_EXPORT const struct gpu_runtime convd_runtime = {.version = CONVD_VERSION,
                                                        .describe_error = describe_error,
                                                        .count_devices = count_devices,
                                                        .open = open_device,
                                                        .close = close_device,
                                                        .set_current = set_current,
                                                        .allocate = allocate_memory,
                                                        .free = free_region,
                                                        .allocate_pinned = allocate_pinned,
                                                        .free_pinned = free_region,
                                                        .pin = pin_memory,
                                                        .unpin = remove_region,
                                                        .stream_create = stream_create,
                                                        .stream_destroy = stream_destroy,
                                                        .stream_synchronize = stream_synchronize,
                                                        .event_create = event_create,
                                                        .event_destroy = event_destroy,
                                                        .event_query = event_query,
                                                        .event_get_elapsed_ns =
                                                            event_get_elapsed_ns,
                                                        .event_record = stream_record,
                                                        .copy = stream_copy,
                                                        .fill = stream_fill,
                                                        .launch = stream_launch,
                                                        .capture_begin = capture_begin,
                                                        .capture_end = capture_end,
                                                        .graph_launch = stream_launch_graph,
                                                        .graph_exec_destroy = graph_exec_destroy,
                                                        .poison_block = poison_block,
                                                        .configure = apply_settings};
