/* The `explain`, `bench` and `tune` handlers. */
#ifndef SERVER_RPC_TUNING_HANDLERS_H
#define SERVER_RPC_TUNING_HANDLERS_H

#include "server/state/request_context.h"

request_handler handle_explain, handle_bench, handle_tune;

/* Opens the tuning store for all devices: in the cache directory, or in memory if there is none. */
enum convd_error tuning_handlers_open_store(struct server *server, struct error *error);
/* Closes the tuning store, if it was opened. The devices must be closed first. */
void tuning_handlers_close_store(struct server *server);

#endif
