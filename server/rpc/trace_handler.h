/* The `trace` handler. */
#ifndef SERVER_RPC_TRACE_HANDLER_H
#define SERVER_RPC_TRACE_HANDLER_H

#include "server/state/request_context.h"

request_handler handle_trace;

#endif
