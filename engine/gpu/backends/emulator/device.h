/* The state of an emulated GPU, shared by the emulator's source files and read by tests. */
#ifndef ENGINE_GPU_BACKENDS_EMULATOR_DEVICE_H
#define ENGINE_GPU_BACKENDS_EMULATOR_DEVICE_H

#include <pthread.h>

#include "engine/gpu/backends/backend.h"

enum emulator_error {
    EMULATOR_OUT_OF_MEMORY = 1,
    EMULATOR_INVALID_SETTINGS,
    EMULATOR_INVALID_ADDRESS,
    EMULATOR_INVALID_LAUNCH,
    EMULATOR_PINNING_FAILED,
    EMULATOR_INVALID_CAPTURE,
    /* Sticky errors, which fail every later call. */
    EMULATOR_DIVERGED,
    EMULATOR_DEVICE_LOST,
};

/* The keys of CONVD_EMULATOR, described in docs/gpu.md. */
enum setting {
    SETTING_WAVE,
    SETTING_TENSOR_CORES,
    SETTING_MEMORY_MIB,
    SETTING_LARGE_CARD,
    SETTING_VENDOR_MODELS,
    SETTING_PAUSED,
    SETTING_SKIP_BARRIER,
    SETTING_FAULTY_KERNEL,
    SETTING_KERNEL_FAULT,
    SETTING_CORRUPT_REPLAY,
    SETTING_REFUSE_PINNING,
    SETTING_REFUSE_ALLOCATIONS,
    SETTING_FAIL_ALLOCATION,
    SETTING_FAIL_LAUNCH,
    SETTING_LOSE_DEVICE,
    SETTING_FAIL_CAPTURE,
    SETTING_FAIL_REPLAY,
    SETTING_COUNT
};

/* The values of SETTING_KERNEL_FAULT. */
enum kernel_fault { KERNEL_SKIPS_BLOCK, KERNEL_HANGS, KERNEL_LOSES_DEVICE };

/* Categories of counted driver calls. A launch of the copy_bytes kernel counts as CALL_COPY. */
enum call_kind {
    CALL_LAUNCH,
    CALL_GRAPH_LAUNCH,
    CALL_COPY,
    CALL_FILL,
    CALL_ALLOCATE,
    CALL_BLOCKING_WAIT,
    CALL_PIN,
    CALL_KIND_COUNT
};

/* As with the vendors' runtimes, all GPUs can access pinned memory. */
enum region_kind { REGION_DEVICE, REGION_PINNED };

struct gpu_context {
    pthread_mutex_t lock;
    pthread_cond_t resumed;
    _Atomic int64_t settings[SETTING_COUNT];
    atomic_int sticky_error;
    bool is_faulty[KERNEL_COUNT];
    int64_t allocated_bytes;
    _Atomic int64_t call_counts[CALL_KIND_COUNT]; /* for tests to read */
};

/* Decrements `setting`, a countdown of events to an injected fault. Returns true when it reaches
 * 0. */
bool should_inject_fault(struct gpu_context *context, enum setting setting);
void wait_while_paused(struct gpu_context *context);
/* Returns the ID of the region that contains `bytes` bytes at `memory`, or 0. IDs are never
 * reused. */
int64_t find_region_id(struct gpu_context *context, enum region_kind kind, const void *memory,
                       int64_t bytes);

/* Runs all pending commands of `stream`, for fake vendor libraries that compute synchronously.
 * During a capture, invalidates the capture and returns false. */
PLUGIN_EXPORT bool emulator_synchronize_stream(struct stream *stream);

/* The functions of struct gpu_runtime that streams.c implements. */
int stream_create(struct gpu_context *context, bool is_urgent, struct stream **stream);
void stream_destroy(struct gpu_context *context, struct stream *stream);
int stream_synchronize(struct gpu_context *context, struct stream *stream);
int stream_record(struct gpu_context *context, struct stream *stream, struct event *event);
int stream_copy(struct gpu_context *context, struct stream *stream, void *destination,
                const void *source, int64_t bytes);
int stream_fill(struct gpu_context *context, struct stream *stream, void *memory, int byte,
                int64_t bytes);
int stream_launch(struct gpu_context *context, struct stream *stream,
                  const struct launch_config *config, void *arguments, size_t argument_bytes);
int capture_begin(struct gpu_context *context, struct stream *stream);
int capture_end(struct gpu_context *context, struct stream *stream, struct graph_exec **graph_exec);
int stream_launch_graph(struct gpu_context *context, struct stream *stream,
                        struct graph_exec *graph_exec);
void graph_exec_destroy(struct gpu_context *context, struct graph_exec *graph_exec);
int event_create(struct gpu_context *context, bool is_timed, struct event **event);
void event_destroy(struct gpu_context *context, struct event *event);
int event_query(struct gpu_context *context, struct event *event, bool *is_complete);
int event_get_elapsed_ns(struct gpu_context *context, struct event *start, struct event *end,
                         int64_t *elapsed_ns);

#endif
