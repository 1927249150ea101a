/* Limits each tenant's socket reads in one loop iteration. Connections over the limit are queued,
 * so a tenant with many busy connections delays another tenant's request by at most that many
 * reads. */
#ifndef SERVER_STATE_READ_THROTTLE_H
#define SERVER_STATE_READ_THROTTLE_H

#include "server/state/connection.h"

/* Returns true if the local `connection` may read now. Otherwise queues it, to be resumed in a
 * later iteration. */
bool throttle_try_read(struct connection *connection);

#endif
