/* Resident tensors, and the names of tensors and graphs. */
#ifndef CLIENT_LIB_JOBS_TENSOR_H
#define CLIENT_LIB_JOBS_TENSOR_H

#include "client/lib/transport/rpc.h"

/* Publishes the tensor or graph `handle` as `name`. `flags` are convd_name_flags. */
int publish_handle(struct rpc_call *call, uint64_t handle, const char *name, unsigned flags);

#endif
