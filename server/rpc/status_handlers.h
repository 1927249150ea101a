/* The `hello`, `status` and `list` handlers. */
#ifndef SERVER_RPC_STATUS_HANDLERS_H
#define SERVER_RPC_STATUS_HANDLERS_H

#include "server/state/request_context.h"

request_handler handle_hello, handle_status, handle_list;

#endif
