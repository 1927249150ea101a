/* Executes one job: stages its operands, sends it, and receives its output. */
#ifndef CLIENT_LIB_JOBS_JOB_EXECUTION_H
#define CLIENT_LIB_JOBS_JOB_EXECUTION_H

#include "client/lib/jobs/job.h"
#include "client/lib/memory/allocator.h"
#include "client/lib/memory/strided_copy.h"

/* How a job's output reaches its destination. */
enum output_mode {
    OUTPUT_RESIDENT, /* it stays in the daemon */
    OUTPUT_IN_PLACE, /* the daemon writes the destination itself */
    OUTPUT_STAGED,   /* through shared memory and a copy */
    OUTPUT_INLINE,   /* in the reply */
    OUTPUT_CHUNKED,  /* in chunks, from a remote arena */
    OUTPUT_DYNAMIC,  /* the reply has its shape, and its data or an arena to read and release */
};

struct execution_operand {
    struct compact_layout layout;
    char *staged;
    struct arena_use arena_use;
};

struct execution_output {
    struct tensor_desc array;
    char *destination;     /* its first element */
    bool owns_destination; /* false for the caller's own memory */
    enum output_mode output_mode;
    struct remote_address remote_address;
    void *reply_data; /* a copy of a dynamic output's data in the reply */
};

/* The state of one job. It points into itself, so it must not be moved. */
struct job_execution {
    struct convd_client *client;
    uint64_t session, id;
    bool may_write; /* the daemon has not confirmed that the job ended */
    struct remote_arena remote_arena;

    int input_count, operand_count;
    struct execution_operand *operands; /* inputs, then outputs */
    struct execution_output *outputs;
    /* Storage for `operands` and `outputs`, unless they need an allocation. */
    struct execution_operand inline_operands[SLOT_COUNT];
    struct execution_output inline_output;
};

/* Makes the operands accessible to the daemon, and encodes the job in `message`. `input_access` is
 * ACCESS_READ or ACCESS_DEFERRED_READ. Call execution_end afterwards, even on failure. */
int execution_prepare(struct rpc_call *call, struct checked_job *checked,
                      enum access_mode input_access, struct job_message *message,
                      struct job_execution *execution);

/* Sends a `run` or `submit` request, and retries while the daemon's queue is full. Cancels the job
 * if the call times out or is interrupted. */
int execution_send(struct rpc_call *call, struct job_execution *execution, Convd__Request *request);

/* Receives the outputs of a successful job, and passes their ownership to `results`. May send
 * requests on `call`, which frees its current reply. */
int execution_receive_output(struct rpc_call *call, struct job_execution *execution,
                             const Convd__Result *job_result, struct convd_result *results);

/* Quarantines the outputs, which the daemon might still write. Requires the state lock. */
void execution_quarantine_outputs(struct job_execution *execution);

/* Frees the staging memory, and the outputs that execution_receive_output has not passed on. */
void execution_end(struct job_execution *execution);

#endif
