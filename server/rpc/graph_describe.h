/* The `describe_graph` handler. It compiles the graph off the event loop, and times its layers in
 * internal jobs of the client. */
#ifndef SERVER_RPC_GRAPH_DESCRIBE_H
#define SERVER_RPC_GRAPH_DESCRIBE_H

#include "server/state/request_context.h"

request_handler handle_describe_graph;

#endif
