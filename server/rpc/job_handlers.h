/* The `run` and `submit` handlers, which create a server_job with operands, a plan and outputs. */
#ifndef SERVER_RPC_JOB_HANDLERS_H
#define SERVER_RPC_JOB_HANDLERS_H

#include "server/state/request_context.h"

request_handler handle_run, handle_submit;

#endif
