/* Binds jobs to their device's scheduler, and submits the daemon's internal jobs. */
#ifndef SERVER_JOBS_SUBMISSION_H
#define SERVER_JOBS_SUBMISSION_H

#include "server/jobs/server_job.h"

/* Checks that the daemon accepts jobs, and that `client` is within its job limit. */
enum convd_error check_job_limit(const struct client *client, struct error *error);

/* Sets the cost and the flow of `job` from its plan, and creates its resident outputs. On failure,
 * sets `job->status`. */
void bind_job_to_device(struct server_job *job, enum flow_kind flow_kind);

/* Schedules an internal job of `client` with the plan and operands of `engine_job`, which the
 * caller keeps alive. On success, `on_completion` is called in a later loop iteration. */
enum convd_error submit_internal_job(struct client *client, const struct job *engine_job,
                                     server_job_callback *on_completion, void *owner,
                                     struct server_job **submitted, struct error *error);

/* Schedules `plan`, which has no operands, on behalf of an admitted job of `client` that waits for
 * it. It is exempt from the job limit. It has a separate flow, so it neither queues behind the
 * client's jobs nor takes more than one flow's share from the tenant's other jobs. */
enum convd_error submit_setup_job(struct client *client, struct plan *plan,
                                  server_job_callback *on_completion, void *owner,
                                  struct error *error);

#endif
