/* The priority queue of a GPU's jobs that no worker is running: new jobs, preempted jobs and jobs
 * that wait for memory. All functions are thread-safe. */
#ifndef ENGINE_GPU_EXECUTION_JOB_QUEUE_H
#define ENGINE_GPU_EXECUTION_JOB_QUEUE_H

#include "engine/gpu/execution/job_state.h"

struct job_queue {
    pthread_mutex_t lock;
    pthread_cond_t job_available[2]; /* arrays of two are indexed by urgency */
    struct job_state *first;
    int64_t submitted_count;
    int idle_worker_count[2];
    /* An idle worker spins while this is set, and the next job clears it instead of signaling. */
    atomic_bool has_spinning_worker[2];
    int within_share_worker_count; /* running a job within its fair share */
    /* The number of jobs that hold device memory, and of times that a job has released its
     * memory. */
    int64_t memory_holder_count, release_count;
    /* The highest-priority job that failed to allocate memory, until it succeeds or finishes. */
    const struct job_state *starved_job;
    bool is_closing;
};

#define QUEUE_INITIALIZER                                                                          \
    {                                                                                              \
        .lock = PTHREAD_MUTEX_INITIALIZER, .job_available = {                                      \
            PTHREAD_COND_INITIALIZER,                                                              \
            PTHREAD_COND_INITIALIZER                                                               \
        }                                                                                          \
    }

/* Enqueues a new job, or finishes it with CONVD_OUT_OF_MEMORY. */
void queue_submit(struct job_queue *queue, struct job *job);
/* Finishes the cancelled jobs in the queue, and wakes idle workers to check the others again. */
void queue_reorder(struct job_queue *queue);
/* Makes queue_pop return NULL instead of blocking. */
void queue_close(struct job_queue *queue);

/* Blocks for the highest-priority runnable job of this urgency. Returns NULL if there is none and
 * the queue is closed. */
struct job_state *queue_pop(struct job_queue *queue, bool is_urgent);
/* Records that a worker has stopped running `state`, which queue_pop returned. */
void queue_record_job_stopped(struct job_queue *queue, const struct job_state *state);
/* Enqueues `state`. A job that was queued before keeps its sequence number. */
void queue_push(struct job_queue *queue, struct job_state *state);
/* Returns whether a job with a higher priority than `state` is waiting for a worker, or `state`
 * must yield to a running job that is within its fair share. */
bool queue_should_preempt(struct job_queue *queue, struct job_state *state);

/* Records the release count before `state` tries to allocate memory. */
void queue_record_allocation_attempt(struct job_queue *queue, struct job_state *state);
/* Returns whether waiting can help after a failed allocation. If so, `state` is not runnable until
 * another job has released memory. */
bool queue_begin_memory_wait(struct job_queue *queue, struct job_state *state);
/* Records that `state` has its memory, or is about to finish. */
void queue_end_memory_wait(struct job_queue *queue, struct job_state *state);
/* Records that a job has acquired its memory or, if `is_acquired` is false, released it. */
void queue_update_memory_holders(struct job_queue *queue, bool is_acquired);

#endif
