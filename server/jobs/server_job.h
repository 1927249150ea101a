/* The daemon's record of one job and its state machine, from admission until its result is
 * collected. */
#ifndef SERVER_JOBS_SERVER_JOB_H
#define SERVER_JOBS_SERVER_JOB_H

#include "server/state/model_registry.h"
#include "server/state/request_context.h"

enum server_job_state {
    JOB_PLANNING, /* on the thread pool */
    JOB_BLOCKED,  /* by an earlier job of its client */
    JOB_QUEUED,
    JOB_RUNNING,
    JOB_ABORTING, /* aborted before it ran, and not yet finished by the event loop */
    JOB_COMPLETED,
};

/* An operand's reference to its memory: a tensor, or part of an arena. It can be read while the job
 * runs, unlike the engine job's operands, which the engine may rearrange. */
struct operand_ref {
    struct tensor *tensor;
    struct arena *arena;
    struct span span;
};

/* The addresses that a job reads or writes through one operand. */
struct memory_access {
    struct interval range; /* its sequence is the job's number */
    struct server_job *job;
};

/* An output that is returned in the result, as data, a new tensor or a new arena. */
struct server_job_output {
    bool is_supplied;         /* by the caller, in an arena */
    struct tensor_desc array; /* has no dtype if the output is supplied */
    uint64_t handle;
    uint8_t *data; /* charged to the tenant */
    int64_t data_bytes;
    Convd__Operand message;
};

/* Receives a completed job on the event loop. An internal job is freed when this returns. For any
 * other, this takes ownership. */
typedef void server_job_callback(struct server_job *job);

struct server_job {
    uint64_t id; /* 0 if the client gave none */
    struct client *client;
    enum server_job_state state;
    struct job engine_job;
    struct model *model; /* the record of its graph, or NULL */
    /* Operands are inputs, then outputs. The job's arrays follow it in the same allocation. */
    int input_count, operand_count;
    struct operand_ref *operand_refs;
    struct link in_client, in_tenant;
    struct server_job *next_completed;

    struct segmented_run *segmented_run; /* while a graph with segments runs */

    /* For dependencies.c. */
    struct memory_access *accesses;        /* one for each operand */
    struct link dependents, in_dependents; /* the jobs that are blocked on this one */

    struct flow *flow;
    struct link in_queue;
    struct batch_queue *batch_queue;
    struct running_batch *batch; /* NULL while it waits in its batch queue */
    struct link in_batcher;
    int priority;
    int64_t cost_ns, charged_ns;
    int64_t large_workspace_bytes; /* its part of the tenant queue's, while it runs */
    int64_t arrival_ns, started_ns, deadline_ns;
    struct timer deadline;

    /* Charged to the tenant. */
    uint8_t *inline_operands;
    int64_t allocation_bytes, operand_bytes, output_bytes, workspace_bytes;

    struct server_job_output *outputs;
    Convd__Operand **output_messages;
    bool lists_outputs;   /* its result has `outputs` in place of `out` */
    bool is_blocking;     /* a `run`, whose reply is the result; `submit` replies at admission */
    bool has_reply_limit; /* its outputs' data must fit in one message */
    bool resident, needs_report, discard;
    struct deferred_reply deferred_reply;
    struct error status;

    bool is_internal; /* submitted by the daemon, for a measurement or for setup */
    /* Unless NULL, called once before completion if the job is accepted, which a `submit` needs. */
    void (*on_accepted)(struct server_job *job);
    server_job_callback *on_completion;
    void *owner;
};

/* Creates an empty job of `client`, charged to its tenant. The first `input_count` of its
 * `operand_count` operands are inputs. */
enum convd_error server_job_create(struct client *client, int input_count, int operand_count,
                                   bool is_graph, struct server_job **created, struct error *error);
/* Allocates `bytes`, unless that is 0, and adds them to `*charged_bytes`, a field of `job`. */
enum convd_error server_job_allocate_buffer(struct server_job *job, const char *purpose,
                                            int64_t bytes, uint8_t **memory, int64_t *charged_bytes,
                                            struct error *error);
/* Releases the handles of the resident outputs of `job`. */
void server_job_release_outputs(struct server_job *job);

static inline int server_job_get_output_count(const struct server_job *job)
{
    return job->operand_count - job->input_count;
}

/* Frees `job`, which was never admitted or has completed. */
void server_job_free(struct server_job *job);

/* Adds `job` to its client's unfinished jobs. It then completes exactly once. */
void server_job_admit(struct server_job *job);
/* Calls `job->on_accepted`, unless it has been called. */
void server_job_accept(struct server_job *job);
/* Continues `job`, which is no longer blocked by an earlier one. */
void server_job_unblock(struct server_job *job);
/* Runs, queues or blocks `job`, which has its plan and output. Completes it if it has failed. */
void server_job_advance(struct server_job *job);

/* Makes `job` complete asynchronously with `code` and `message`, unless it completes otherwise
 * first. */
void server_job_abort(struct server_job *job, enum convd_error code, const char *message);
void server_jobs_abort_all(struct client *client, enum convd_error code, const char *message);

/* Finishes the jobs that devices have completed, and a bounded number of aborted ones. */
void server_jobs_finish_completed(struct server *server);

/* Returns the counters of the tenant and device of `job`. */
struct job_counters *server_job_get_counters(const struct server_job *job);
/* Returns the time from the arrival of the successful `job` to the start of its execution. */
int64_t server_job_get_wait_ns(const struct server_job *job);

/* Submits `job` to its device. Only the scheduler calls this. */
void server_job_start(struct server_job *job);
/* Returns and counts the device time of `job` since the previous call, divided by the device's
 * worker count. */
int64_t server_job_charge_device_time(struct server_job *job);

#endif
