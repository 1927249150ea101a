/* Chooses a job's device and plan. */
#ifndef SERVER_JOBS_DEVICE_SELECTION_H
#define SERVER_JOBS_DEVICE_SELECTION_H

#include "server/jobs/decoded_job.h"

/* Sets `plan` to the plan that would complete `job` soonest, for the caller to release. Sets it to
 * NULL if that needs a graph to be compiled or, unless `may_block` is set, a search on a GPU.
 * Thread-safe. */
enum convd_error select_job_plan(const struct server *server, const struct decoded_job *job,
                                 bool may_block, struct plan **plan, struct error *error);

/* Returns the plan that would complete `job` soonest, or NULL, and releases the others.
 * `candidate_plans` has a plan or NULL for each device. */
struct plan *select_fastest_plan(const struct server *server, const struct decoded_job *job,
                                 struct plan *const *candidate_plans);

#endif
