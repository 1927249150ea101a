/* The `publish`, `open` and `unpublish` handlers. */
#ifndef SERVER_RPC_NAME_HANDLERS_H
#define SERVER_RPC_NAME_HANDLERS_H

#include "server/state/request_context.h"

request_handler handle_publish, handle_open, handle_unpublish;

#endif
