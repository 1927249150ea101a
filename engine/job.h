/* Defines a job: one run of a plan on its device. */
#ifndef ENGINE_JOB_H
#define ENGINE_JOB_H

#include "common/clock.h"
#include "engine/stream_stats.h"
#include "engine/tensor.h"

/* Either the address of the first element in host memory, or a resident tensor on any device. An
 * output tensor is on the plan's device. */
struct job_operand {
    void *host;
    struct tensor *tensor;
    struct device_buffer *copy; /* the CPU's copy of a GPU tensor; released by job_finish */
};

constexpr int MAX_BATCH_SIZE = 16;

/* The members of a batched job on a GPU. Its operands that are not tensors have `size` equal parts,
 * of which the first `member_count` belong to the members. */
struct job_batch {
    struct job *const *members;
    int member_count, size;
};

/* The caller zeroes a job, sets the first group of fields, and keeps the job, its plan and its
 * operands alive until it has finished. After that, the engine accesses none of them. */
struct job {
    struct plan *plan;
    struct job_operand operand[SLOT_COUNT];
    /* Replaces `operand` for a graph: one entry for each of the plan's `operand_views`. */
    struct job_operand *graph_operands;
    /* Called once, on any thread, perhaps before job_submit returns. It must not block. */
    void (*on_finish)(struct job *job);
    /* A device runs the job with the lowest key first, then the oldest, and selects again between
     * tasks. */
    _Atomic int64_t schedule_key;
    /* The job has exceeded its fair share. Where jobs run concurrently on streams, the key cannot
     * delay one, so this job pauses while a job without the flag is running. */
    atomic_bool over_fair_share;
    struct job_batch batch;
    bool high_priority; /* uses a GPU's high-priority stream */
    /* Timing has overhead on a GPU. Without it, `kernel_ns` includes the copies. */
    bool is_timed;
    struct job_label label;

    /* Time on the device so far, summed over its workers. Increases while the job runs. */
    _Atomic int64_t used_ns;
    /* Valid once the job has finished. */
    struct error error;
    int64_t queue_ns, copy_ns, kernel_ns;

    /* For devices. */
    atomic_bool cancelled;
    int64_t submitted_ns;
    int64_t index_fault; /* see engine/graph/index_checks.h */
    void *waiter;
    void *buffer[BUFFER_COUNT];
    int64_t first_stage; /* after the prepare phase if packed weights were cached */
    struct device_buffer *packed;
};

/* Returns the operands of `job`, of which there are `job->plan->operand_count`. */
static inline struct job_operand *job_get_operands(const struct job *job)
{
    return job->graph_operands ? job->graph_operands : (struct job_operand *)job->operand;
}

/* Returns whether `a` and `b` have the same plan and share their weights. */
bool jobs_are_batchable(const struct job *a, const struct job *b);

void job_submit(struct job *job);

/* Runs `job` and returns its status, without calling `on_finish`. On the CPU the calling thread
 * runs tasks, with the pool's help if that is faster, so a short job needs no thread switch. */
enum convd_error job_run(struct job *job);

/* Changes the key of a submitted job whose `on_finish` has not been observed. It is safe if the job
 * finishes concurrently. */
void job_set_schedule_key(struct job *job, int64_t schedule_key);

/* Cancels a submitted job. `on_finish` is still called: with CONVD_CANCELLED, unless the job
 * finished first. */
void job_cancel(struct job *job);

/* For devices. */

/* Returns the array in which the device stores each operand's address, valid until the job
 * finishes. Sets `job->error` and returns NULL if memory ran out. */
void **job_acquire_operand_addresses(struct job *job);

/* Sets the workspace and packed buffers and `first_stage`. On failure, sets `job->error`, holds
 * nothing and returns false; the caller may retry. */
bool job_acquire_buffers(struct job *job);

/* Releases the buffers, caches newly packed weights in their tensor if the job succeeded, and calls
 * `on_finish`. The device must no longer access the job's memory. */
void job_finish(struct job *job);

#endif
