/* A worker is a thread that runs one job at a time on its own stream, so that the jobs of different
 * workers overlap on the GPU. It polls for completion, and never blocks in the driver. */
#ifndef ENGINE_GPU_EXECUTION_WORKER_H
#define ENGINE_GPU_EXECUTION_WORKER_H

#include <pthread.h>

#include "engine/gpu/backends/backend.h"

/* The length of a time slice. A worker checks for cancellation and preemption after each. */
constexpr double SLICE_NS = 4e6;

/* Only the first two events have timing enabled. Each half of the staging buffer has an event. */
enum {
    EVENT_KERNELS_STARTED,
    EVENT_KERNELS_ENDED,
    EVENT_COMPLETED,
    EVENT_STAGED,
    WORKER_EVENT_COUNT = EVENT_STAGED + 2
};

struct gpu;

/* Passed to each task of a plan as its context. */
struct worker {
    struct gpu *gpu;
    bool is_urgent, has_thread;
    pthread_t thread;
    struct stream *stream;
    struct event *events[WORKER_EVENT_COUNT];
    struct library_session *sessions[GPU_MAX_LIBRARIES];
    /* SPLIT_COUNTER_COUNT zeros for the kernels being enqueued: the worker's own, or those of an
     * execution context, whose captured kernels any worker may launch. */
    uint32_t *split_counters, *default_split_counters;

    /* A pinned double buffer: the host accesses one half while the GPU accesses the other. */
    char *staging;
    int staging_half;
    int64_t staged_bytes;

    double enqueued_ns; /* the estimated time of this slice's kernels */
    struct error error; /* the first error of this slice */
};

/* Creates the worker's stream, events and buffers. Returns false with `error` set on failure. */
bool worker_open(struct worker *worker, struct gpu *gpu, bool is_urgent, struct error *error);
/* Starts the worker's thread. Returns false with `error` set on failure. */
bool worker_start(struct worker *worker, struct error *error);
/* Joins the thread and frees the resources of `worker`, which may be zeroed or have failed to open.
 * The queue must be closed. */
void worker_close(struct worker *worker);

/* Resets the per-slice state. The stream must be idle. */
void worker_begin(struct worker *worker);
/* Blocks until the stream is idle. A slice must call this after a failure. */
void worker_synchronize(struct worker *worker);

/* Calls gpu_check_status with `worker->error`. */
bool worker_check_status(struct worker *worker, int code, const char *operation_name);
/* Enqueues the event with index `event`. Returns false with `worker->error` set on failure. */
bool worker_record_event(struct worker *worker, int event);
/* Polls until event `event` has completed. Returns false with `worker->error` set on failure. */
bool worker_poll_event(struct worker *worker, int event);
/* Polls until the stream is idle. Returns false with `worker->error` set on failure. */
bool worker_poll_stream(struct worker *worker);

/* The next task of a plan. */
struct plan_position {
    int64_t stage, task;
};

static inline bool plan_has_tasks_at(const struct plan *plan, struct plan_position position)
{
    return position.stage < plan->stage_count[PHASE_PREPARE] + plan->stage_count[PHASE_RUN];
}

/* Enqueues about SLICE_NS of the plan's tasks from `*position`, and advances it. Returns false with
 * `worker->error` set on failure. */
bool worker_enqueue_tasks(struct worker *worker, const struct plan *plan, void *const *buffers,
                          struct plan_position *position);

#endif
