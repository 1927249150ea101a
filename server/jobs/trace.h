/* Records timelines of jobs and streams in the Trace Event Format, which Perfetto opens. A tracing
 * client collects its events every few milliseconds. Nothing is recorded while no client traces. */
#ifndef SERVER_JOBS_TRACE_H
#define SERVER_JOBS_TRACE_H

#include "server/jobs/server_job.h"

/* Starts a trace for `client`, which must have none. It records the jobs of the client's tenant,
 * or of all tenants if `sees_all` is set. */
enum convd_error trace_begin(struct client *client, bool sees_all, struct error *error);

/* Returns the events since the previous call as a JSON array, for the caller to free, and the
 * number of events dropped so far in `dropped_count`. With `is_last`, adds the unfinished jobs and
 * ends the trace. Returns NULL, and ends the trace, if memory runs out. */
char *trace_collect(struct client *client, bool is_last, int64_t *dropped_count);

/* Ends the trace of `client`, if it has one. */
void trace_end(struct client *client);

/* Adds `job`, which completed at `end_ns`, to every trace that may see it. */
void trace_record_job(const struct server_job *job, int64_t end_ns);

#endif
