/* Delivers each job's result to its client exactly once. Has the `wait` and `cancel` handlers. */
#ifndef SERVER_RPC_JOB_RESULTS_H
#define SERVER_RPC_JOB_RESULTS_H

#include "server/jobs/server_job.h"

request_handler handle_wait, handle_cancel;

/* Replies to the `submit` of the admitted `job`. */
void results_acknowledge(struct server_job *job);

/* Takes ownership of the completed `job`: replies with its result, keeps it for a `wait`, or frees
 * it. */
void results_deliver(struct server_job *job);

/* Frees the uncollected results of `client`. */
void results_free_all(struct client *client);

#endif
