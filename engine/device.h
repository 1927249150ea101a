/* Defines the interface of a device: a table of functions and its properties. device_registry.h
 * opens devices. */
#ifndef ENGINE_DEVICE_H
#define ENGINE_DEVICE_H

#include "engine/plan.h"

struct aux_op_backend;
struct graph_passes;
struct job;
struct stream_stats;

struct device_usage {
    int64_t used_bytes;   /* allocated and not yet released */
    int64_t pooled_bytes; /* released and cached for reuse */
    bool lost;
};

/* All functions are thread-safe. Only `run`, `read` and `close` wait for the device. */
struct device_ops {
    /* Returns uninitialized memory from the device's pool, or NULL. */
    void *(*allocate)(struct device *device, int64_t bytes);
    /* Returns `memory` to the pool. `bytes` is the size that was passed to `allocate`. */
    void (*release)(struct device *device, void *memory, int64_t bytes);
    /* Returns pooled memory to the system. Called when the device has been idle. */
    void (*trim)(struct device *device);
    struct device_usage (*get_usage)(struct device *device);

    /* Starts `job`, and later calls job_finish on it exactly once. */
    void (*submit)(struct device *device, struct job *job);
    /* Optional: runs `job` with the help of the calling thread, and returns when it has
     * finished. */
    void (*run)(struct device *device, struct job *job);
    /* Called after a job's `schedule_key` has changed or the job was cancelled. */
    void (*reorder)(struct device *device);

    /* Optional where `host_memory` is set: copies device memory to the host. */
    bool (*read)(struct device *device, void *host, const void *memory, int64_t bytes);
    /* Optional: registers long-lived host memory, such as an arena, so that copies are faster. */
    void (*register_host)(struct device *device, void *host, int64_t bytes);
    void (*unregister_host)(struct device *device, void *host);

    /* Frees the device. Its jobs must have finished, and its tensors and plans must be released. */
    void (*close)(struct device *device);
};

struct device {
    const struct device_ops *ops;
    char name[24];    /* "cpu", "cuda:0" */
    char model[128];  /* includes all that affects timings, such as the instruction set */
    int worker_count; /* threads or streams: the number of jobs that can run at once */
    int64_t memory_bytes;
    bool host_memory;                        /* the process can address its memory */
    bool packs_filters;                      /* its solvers read filters of any type and strides */
    double stage_ns;                         /* estimated overhead of one stage */
    const struct solver *const *solvers;     /* NULL-terminated; includes one for OP_COPY */
    const struct aux_op_backend *aux_op;     /* implements a graph's auxiliary operators */
    const struct graph_passes *graph_passes; /* optional; see engine/graph/compile.h */
    /* Optional: a single-threaded view of the device, for plans that run within one task. */
    struct device *single_thread_device;
    struct planner *planner;
    _Atomic int64_t backlog_ns; /* estimated total cost of its unfinished jobs */
    /* A bit for each solver that failed its probe, by its index in planner_get_solver. */
    uint64_t failed_solvers;
    bool has_failed_aux_ops; /* they failed their probe, so graphs that need them cannot run here */
    /* The number of solvers and other mechanisms that were disabled for a wrong result. */
    atomic_int failed_check_count;
    struct stream_stats *stream_stats; /* one for each stream */
    int stream_count;
};

struct device_options {
    int threads;     /* for the CPU; 0 for as many as affinity and cgroup limits allow */
    const char *isa; /* the highest instruction set to use; NULL for the best */
};

#endif
