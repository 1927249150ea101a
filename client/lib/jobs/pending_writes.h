/* Tracks the `out` buffers of submitted jobs. The daemon orders only the accesses that it performs
 * in place, so the client orders those that involve a copy. */
#ifndef CLIENT_LIB_JOBS_PENDING_WRITES_H
#define CLIENT_LIB_JOBS_PENDING_WRITES_H

#include "client/lib/jobs/job.h"

/* Records `node` as a write to `extent`. `is_copied` is true if the client copies the result there.
 * Requires the state lock. */
void pending_writes_add(struct convd_client *client, struct interval *node, struct extent extent,
                        bool is_copied);

/* Does nothing unless `node` was added. Requires the state lock. */
void pending_writes_remove(struct convd_client *client, struct interval *node);

/* Waits for the pending writes that overlap `extent` and that the daemon cannot order: all of them
 * if the caller's access `is_copied`, and otherwise those that the client copies. */
int pending_writes_wait(struct rpc_call *call, struct extent extent, bool is_copied);

#endif
