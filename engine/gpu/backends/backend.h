/* The interface that GPU plug-ins export: a runtime (CUDA, HIP or the emulator) or a vendor
 * library. A plug-in calls no engine code but engine/shape/ and common/. */
#ifndef ENGINE_GPU_BACKENDS_BACKEND_H
#define ENGINE_GPU_BACKENDS_BACKEND_H

#include "engine/gpu/kernels/kernel_list.h"
#include "engine/plan.h"

#define PLUGIN_EXPORT [[gnu::visibility("default")]]
constexpr int GPU_MAX_LIBRARIES = 2;
constexpr int GPU_MAX_ENGINES = 3;

/* Opaque handles, defined by each runtime. A graph_exec is an executable CUDA graph. */
struct gpu_context;
struct stream;
struct event;
struct graph_exec;

struct gpu_properties {
    char model[80];
    int64_t free_bytes;
    int64_t staging_bytes;         /* the size of each half of a staging buffer */
    int64_t max_kernel_copy_bytes; /* larger copies use the copy engine */
    /* For the cost model: the threads that advance in one cycle, the cycle time and the launch
     * latency. */
    int64_t threads_per_cycle;
    double cycle_ns, launch_ns;
    double bytes_per_ns; /* device memory bandwidth */
    struct kernel_features features;
    int multiprocessor_count;
    int shared_bytes;     /* of one multiprocessor, less what the driver reserves for a block */
    int tensor_core_rate; /* TF32 multiply-adds in one cycle of one multiprocessor */
    int driver_version;
    bool needs_probes;
    bool supports_replay;                     /* graph capture and launch are reliable */
    const char *libraries[GPU_MAX_LIBRARIES]; /* library plug-in names, or NULL */
};

struct launch_config {
    enum kernel kernel;
    int64_t block_count;
    int thread_count;
    int shared_bytes; /* dynamic */
};

/* A function that returns int returns 0, or an error code for describe_error. All are
 * thread-safe. */
struct gpu_runtime {
    const char *version; /* CONVD_VERSION; first in every version of this table */

    /* Sets `*text` to the description of `code`. Returns CONVD_OUT_OF_MEMORY, CONVD_DEVICE_FAILED
     * or CONVD_DEVICE_LOST. */
    enum convd_error (*describe_error)(int code, const char **text);
    int (*count_devices)(int *device_count);
    int (*open)(int index, struct gpu_context **context, struct gpu_properties *properties);
    void (*close)(struct gpu_context *context);
    /* Makes `context` the calling thread's current device, as vendor libraries require. */
    int (*set_current)(struct gpu_context *context);

    int (*allocate)(struct gpu_context *context, int64_t bytes, void **memory);
    void (*free)(struct gpu_context *context, void *memory);
    int (*allocate_pinned)(struct gpu_context *context, int64_t bytes, void **host);
    void (*free_pinned)(struct gpu_context *context, void *host);
    int (*pin)(struct gpu_context *context, void *host, int64_t bytes);
    void (*unpin)(struct gpu_context *context, void *host);

    int (*stream_create)(struct gpu_context *context, bool is_urgent, struct stream **stream);
    void (*stream_destroy)(struct gpu_context *context, struct stream *stream);
    int (*stream_synchronize)(struct gpu_context *context, struct stream *stream);
    int (*event_create)(struct gpu_context *context, bool is_timed, struct event **event);
    void (*event_destroy)(struct gpu_context *context, struct event *event);
    int (*event_query)(struct gpu_context *context, struct event *event, bool *is_complete);
    int (*event_get_elapsed_ns)(struct gpu_context *context, struct event *start, struct event *end,
                                int64_t *elapsed_ns);

    /* Asynchronous operations on `stream`. Host memory must be pinned. */
    int (*event_record)(struct gpu_context *context, struct stream *stream, struct event *event);
    int (*copy)(struct gpu_context *context, struct stream *stream, void *destination,
                const void *source, int64_t bytes);
    int (*fill)(struct gpu_context *context, struct stream *stream, void *memory, int byte,
                int64_t bytes);
    int (*launch)(struct gpu_context *context, struct stream *stream,
                  const struct launch_config *config, void *arguments, size_t argument_bytes);

    /* From capture_begin to capture_end, the calling thread's launches on `stream` are captured and
     * do not run. capture_end ends the capture even if it fails, and sets `*graph_exec` only on
     * success. */
    int (*capture_begin)(struct gpu_context *context, struct stream *stream);
    int (*capture_end)(struct gpu_context *context, struct stream *stream,
                       struct graph_exec **graph_exec);
    /* Enqueues the entire graph, or fails and enqueues nothing. */
    int (*graph_launch)(struct gpu_context *context, struct stream *stream,
                        struct graph_exec *graph_exec);
    /* Destroys `graph_exec`, which must not be pending in any stream. */
    void (*graph_exec_destroy)(struct gpu_context *context, struct graph_exec *graph_exec);

    /* Optional, for the emulator. Fills the first `used_bytes` of a block of `bytes` with NaNs, and
     * makes the rest inaccessible under AddressSanitizer. */
    void (*poison_block)(void *memory, int64_t used_bytes, int64_t bytes);
    /* Optional, for the emulator. Applies `settings`, in the syntax of CONVD_EMULATOR. */
    int (*configure)(struct gpu_context *context, const char *settings);
};

struct library_session;
struct library_plan;

/* The caller must have called set_current. One thread at a time may use a session. */
struct gpu_library {
    const char *version;
    /* One name for each of the library's best engines, in rank order. NULL ends a shorter list. */
    const char *solver_names[GPU_MAX_ENGINES];
    size_t (*get_version)(void);
    /* Returns NULL if the library may support `problem`, else the reason. Ignores the epilogue. */
    const char *(*check_support)(const struct problem *problem);

    /* Opens a session on `stream`, which is NULL for one that only plans. Returns NULL on
     * failure. */
    struct library_session *(*open)(struct stream *stream);
    void (*close)(struct library_session *session);

    /* Returns a plan for exactly `problem`, with its epilogue and within `options`, or NULL. */
    struct library_plan *(*plan)(struct library_session *session, const struct problem *problem,
                                 const struct plan_options *options, int engine_index,
                                 int64_t *workspace_bytes);
    void (*destroy)(struct library_plan *plan);
    /* Enqueues `plan` on the session's stream. `buffers` holds the operands and
     * BUFFER_WORKSPACE. */
    enum convd_error (*run)(struct library_session *session, struct library_plan *plan,
                            void *const *buffers, struct error *error);
};

#endif
