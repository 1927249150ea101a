/* Runs one job and waits for its result. */
#ifndef CLIENT_LIB_JOBS_BLOCKING_RUN_H
#define CLIENT_LIB_JOBS_BLOCKING_RUN_H

#include "client/lib/jobs/job.h"

/* Runs the job `checked`, which must have passed job_check_memory, and fills one of `results` for
 * each output. */
int job_run_blocking(convd_client *client, struct checked_job *checked,
                     struct convd_result *results);

#endif
