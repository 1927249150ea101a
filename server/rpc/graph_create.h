/* The `create_graph` and `retain_graphs` handlers, and the encoding of a graph's description. */
#ifndef SERVER_RPC_GRAPH_CREATE_H
#define SERVER_RPC_GRAPH_CREATE_H

#include "server/rpc/job_decode.h"
#include "server/state/request_context.h"

request_handler handle_create_graph, handle_retain_graphs;

/* Returns the graph that the client with `holder_key`, of the request's tenant, holds as `id`, or
 * NULL. Does not retain it. */
struct graph *find_graph_of_holder(const struct request_context *context,
                                   ProtobufCBinaryData holder_key, uint64_t id);

struct graph_message {
    Convd__GraphInfo info;
    Convd__Port ports[GRAPH_MAX_INPUTS + GRAPH_MAX_OUTPUTS];
    Convd__Port *list[GRAPH_MAX_INPUTS + GRAPH_MAX_OUTPUTS];
};

/* Fills `message` with pointers into `graph`, and returns its `info`. */
Convd__GraphInfo *encode_graph(struct graph_message *message, const struct graph *graph,
                               uint64_t handle);

#endif
