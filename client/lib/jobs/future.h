/* Submitted jobs. The client's background thread collects their results. */
#ifndef CLIENT_LIB_JOBS_FUTURE_H
#define CLIENT_LIB_JOBS_FUTURE_H

#include "client/include/convd.h"

struct checked_job;

/* Submits the job `checked`, which must have passed job_check_memory. */
int future_submit(convd_client *client, struct checked_job *checked, convd_future **submitted);

/* Has the non-zero `tag` pushed to the completion queue when the job ends, in place of any earlier
 * tag. Returns false, and queues nothing, if the job has ended already. */
bool future_watch(convd_future *future, uintptr_t tag);

/* Waits up to `wait_ns` for jobs of `session` to end, and completes their futures. */
void futures_collect(convd_client *client, uint64_t session, int64_t wait_ns);

/* The functions below require the state lock. */

/* Returns whether any submitted job has yet to be collected. */
bool futures_are_running(const convd_client *client);

/* Fails the futures of sessions that have ended. Releases the lock meanwhile. */
void futures_fail_stale(convd_client *client);

/* Fails the parent's futures, in the child after a fork. */
void futures_after_fork(convd_client *client);

#endif
