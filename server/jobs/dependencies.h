/* Orders a client's dependent jobs: a job waits for each earlier one that writes what it reads, or
 * that accesses what it writes. */
#ifndef SERVER_JOBS_DEPENDENCIES_H
#define SERVER_JOBS_DEPENDENCIES_H

#include "server/jobs/server_job.h"

/* Appends `job` to its client's unfinished jobs, and blocks it if it conflicts with one of them. */
void dependencies_add_job(struct server_job *job);
/* Records operand `index` of an added `job`: a resident output, which is created once the job has a
 * plan. */
void dependencies_add_result_tensor(struct server_job *job, int index);

static inline bool dependencies_is_blocked(const struct server_job *job)
{
    return list_is_member(&job->in_dependents);
}

/* Removes the completed `job`, which still holds its operands. Queues the jobs that waited only for
 * it. If it failed, fails the jobs that read its output. */
void dependencies_remove_job(struct server_job *job);

/* Returns true if an unfinished job of `client` writes `tensor`. */
bool dependencies_has_writer(const struct client *client, const struct tensor *tensor);

#endif
