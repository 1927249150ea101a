/* A job's progress on a GPU, and the memory that it holds there. */
#ifndef ENGINE_GPU_EXECUTION_JOB_STATE_H
#define ENGINE_GPU_EXECUTION_JOB_STATE_H

#include "engine/gpu/memory/transfer.h"
#include "engine/job.h"

/* An operand, or one partition of it, as the kernels access it. */
struct device_operand {
    struct transfer transfer;      /* `remote` is NULL if it needs none */
    struct device_buffer *buffer;  /* NULL in a context, or in a tensor on this GPU */
    struct tensor *caching_tensor; /* may cache `buffer` after the upload */
};

struct job_state {
    struct job *job;
    bool holds_memory, is_uploaded;
    struct execution_context *context; /* for a graph */
    struct plan_position position;

    /* The job itself or, if that does not fit in memory, `partition`: up to `partition_item_count`
     * items of its batch axis, from `first_item` on. */
    struct job *work;
    struct job partition;
    int64_t first_item, partition_item_count;

    /* For the queue. */
    struct job_state *next;
    int64_t sequence_number, observed_release_count;
    bool waits_for_memory;
    bool is_within_share; /* counted in `within_share_worker_count` while it runs */

    struct device_operand operands[]; /* one for each operand of the plan */
};

/* Returns the initial state of `job`, or NULL if out of memory. */
struct job_state *job_state_create(struct job *job);

enum admission { ADMISSION_GRANTED, ADMISSION_DEFERRED, ADMISSION_REJECTED };

/* Acquires the memory that `state->work` needs, and binds its buffers. Partitions a job that does
 * not fit. With ADMISSION_REJECTED, the job's error is set. */
enum admission job_state_admit(struct job_state *state);

/* Returns whether the job has failed, was cancelled or has lost its device, and if so makes sure
 * that its error is set. */
bool job_state_is_stopped(struct job_state *state);

/* If another partition follows the completed one, releases its memory, advances to the next and
 * returns true. */
bool job_state_advance_partition(struct job_state *state);

/* Finishes the job and frees `state`. The GPU must no longer be using its memory. */
void job_state_finish(struct job_state *state);

#endif
