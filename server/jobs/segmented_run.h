/* Runs a graph that has segments as one job, which is planned, queued and run once for each. The
 * values that pass between segments stay in host memory, charged to the job's tenant. */
#ifndef SERVER_JOBS_SEGMENTED_RUN_H
#define SERVER_JOBS_SEGMENTED_RUN_H

#include "server/jobs/decoded_job.h"
#include "server/jobs/server_job.h"

/* Implements plan_job for a graph with segments. */
void segmented_run_start(struct server_job *job, struct decoded_job *decoded);

/* Starts the first segment of `job`, which has been blocked until now. */
void segmented_run_unblock(struct server_job *job);

/* Returns whether `job` has segments, and its current one is not the last. */
bool has_later_segment(const struct server_job *job);

/* Allocates the outputs in `operands` for the current segment of `job`, which is not the last. */
enum convd_error segmented_run_allocate_values(struct server_job *job,
                                               const struct operand_list *operands,
                                               struct error *error);

/* Starts the next segment of `job` and returns true. If the job has failed or has run its last
 * segment, frees `job->segmented_run` and returns false. */
bool segmented_run_continue(struct server_job *job);

#endif
