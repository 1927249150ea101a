/* Encodes candidate plans as a reply. */
#ifndef SERVER_RPC_PLAN_ENCODE_H
#define SERVER_RPC_PLAN_ENCODE_H

#include "engine/tuning/candidates.h"
#include "server/state/request_context.h"

/* Sends `candidates` as the reply `deferred`. Lists the solvers that do not support `problem` only
 * if `with_reasons` is set. `layer` is NULL, or the graph's layer that they are for. */
void reply_with_candidates(struct deferred_reply *deferred, const struct candidate_list *candidates,
                           const struct device *device, const struct problem *problem,
                           bool with_reasons, Convd__Layer *layer);

#endif
