/* Computes a new graph's version: a 128-bit XXH3 digest of its nodes, outputs and constants. */
#ifndef SERVER_RPC_GRAPH_VERSION_H
#define SERVER_RPC_GRAPH_VERSION_H

#include "engine/graph/graph.h"
#include "server/state/request_context.h"

/* Computes the version of `graph`, which was decoded from the request's `create_graph`, off the
 * event loop. Then adds a handle and replies. Retains `graph` meanwhile. */
enum convd_error graph_version_start(struct request_context *context, struct graph *graph);

#endif
