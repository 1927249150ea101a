/* Defines struct gpu, the state of a GPU device, for the files under engine/gpu. */
#ifndef ENGINE_GPU_DEVICE_INTERNAL_H
#define ENGINE_GPU_DEVICE_INTERNAL_H

#include "engine/gpu/execution/job_queue.h"
#include "engine/gpu/execution/worker.h"
#include "engine/gpu/memory/allocator.h"
#include "engine/gpu/memory/pinned_memory.h"
#include "engine/gpu/solvers/solver_table.h"

enum {
    NORMAL_WORKER_COUNT = 4,
    URGENT_WORKER_COUNT = 2,
    WORKER_COUNT = NORMAL_WORKER_COUNT + URGENT_WORKER_COUNT
};

struct gpu {
    struct device device;
    const struct gpu_runtime *runtime;
    struct gpu_context *driver_context;
    struct gpu_properties properties;
    atomic_bool lost, is_replay_enabled;
    atomic_int busy_worker_count;

    struct gpu_pool pool;
    struct job_queue queue;
    struct worker workers[WORKER_COUNT];
    struct stream_stats meters[WORKER_COUNT];
    /* One job at a time allocates its memory, so that two cannot each hold half and deadlock. */
    pthread_mutex_t admission_lock;

    /* A worker without a thread, used under `reader_lock` by any thread that reads device
     * memory. */
    struct worker reader;
    pthread_mutex_t reader_lock;

    struct vendor vendors[GPU_MAX_LIBRARIES];
    const struct solver *solvers[PORTABLE_SOLVER_COUNT + TENSOR_CORE_SOLVER_COUNT +
                                 GPU_MAX_LIBRARIES * GPU_MAX_ENGINES + 1];
};

static inline struct gpu *get_gpu(const struct device *device)
{
    return (struct gpu *)device;
}

/* Returns whether `code`, a runtime's result, is 0. Otherwise records a lost device and sets
 * `error`, unless that holds an earlier error of at least equal severity. `operation_name`
 * completes the message "failed while ...". */
bool gpu_check_status(struct gpu *gpu, int code, const char *operation_name, struct error *error);

/* Logs and counts that `name`, a solver or graph replay, is disabled because it failed a check. */
void gpu_log_failed_check(struct gpu *gpu, const char *name, const char *reason);

#endif
