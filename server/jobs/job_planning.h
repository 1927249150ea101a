/* Chooses the plan of an admitted job, off the event loop if it is not cached, and allocates the
 * outputs that the job's result contains. */
#ifndef SERVER_JOBS_JOB_PLANNING_H
#define SERVER_JOBS_JOB_PLANNING_H

#include "server/jobs/decoded_job.h"
#include "server/jobs/server_job.h"

/* Sets the shapes of the outputs that the caller has not supplied from `decoded`, and allocates
 * those that are not resident. */
enum convd_error allocate_job_outputs(struct server_job *job, const struct decoded_job *decoded,
                                      struct error *error);

/* Plans and advances the admitted `job`, which may complete before this returns. Its outputs are
 * allocated, unless `decoded` needs shape inference. The caller then frees `decoded`, whose operand
 * lists may have been moved. */
void plan_job(struct server_job *job, struct decoded_job *decoded);

/* A run of a graph on buffers in the daemon's host memory. */
struct graph_run_request {
    struct graph *graph;
    /* One for each of the graph's inputs, in order. They are validated. The caller keeps the data,
     * which is aligned to its element size, alive until `on_completion`. */
    const struct tensor_desc *input_arrays;
    void *const *input_data;
    struct plan_options options;
    int priority;
    int64_t deadline_ns; /* 0 for none */
    /* Receives the job, perhaps before submit_graph_run returns, and calls server_job_free. Unless
     * `job->status` is set, `job->outputs` has each output's `array` and its `data` in C order. */
    server_job_callback *on_completion;
    void *owner;
};

/* Runs `request` as a job of `client`. Sets `*submitted`, for server_job_abort, before any call of
 * `on_completion`. After an error, `on_completion` is not called. */
enum convd_error submit_graph_run(struct client *client, const struct graph_run_request *request,
                                  struct server_job **submitted, struct error *error);

#endif
