/* Dynamic batching across clients, for every device. Jobs that benefit from batching, and that
 * arrive while a compatible job is running, are queued and then run as one batch. A job with no
 * such predecessor never waits. Long runs of one graph on the CPU are queued too, and then run
 * serially, because time sharing would evict each from the cache.
 *
 * A queue holds jobs of one tenant and priority. All of them count as running, and each is charged
 * an equal part of its batch's time. */
#ifndef SERVER_JOBS_BATCHER_H
#define SERVER_JOBS_BATCHER_H

#include "server/jobs/server_job.h"

/* These replace job_submit and job_cancel. In either case, `job->engine_job.done` is called. */
void batcher_submit(struct server_job *job);
void batcher_cancel(struct server_job *job);

/* Returns the engine job that the device runs for `job`, which may be that of its batch. */
struct job *batcher_get_device_job(struct server_job *job);

/* Returns the device time of the running `job` so far, or its part of its batch's. */
int64_t batcher_get_used_ns(const struct server_job *job);

/* Removes `job` from its batch, and starts the next batch after the last member. Must be called for
 * every job whose engine job has completed. */
void batcher_remove_job(struct server_job *job);

#endif
