/* The `create_arena`, `create_tensor`, `write` and `read` handlers. The last two transfer data in
 * chunks that fit in a message. */
#ifndef SERVER_RPC_TRANSFER_HANDLERS_H
#define SERVER_RPC_TRANSFER_HANDLERS_H

#include "server/state/request_context.h"

request_handler handle_create_arena, handle_create_tensor, handle_write, handle_read;

#endif
