/* Authenticates each request and passes it to its handler. */
#ifndef SERVER_RPC_DISPATCH_H
#define SERVER_RPC_DISPATCH_H

#include "server/state/connection.h"

/* Decodes the request in `frame`, identifies its tenant and client, and calls its handler. Sends
 * the reply unless the handler defers it. */
void dispatch_request(struct connection *connection, const struct frame *frame);

#endif
