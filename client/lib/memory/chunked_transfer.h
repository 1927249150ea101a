/* Transfers large tensors to and from the daemon's memory, in chunks. */
#ifndef CLIENT_LIB_MEMORY_CHUNKED_TRANSFER_H
#define CLIENT_LIB_MEMORY_CHUNKED_TRANSFER_H

#include "client/lib/memory/allocator.h"
#include "client/lib/transport/rpc.h"

/* Gets an arena of at least `bytes`: the client's cached one, or a new one. `*arena` must be
 * zero. */
int transfer_acquire_arena(struct rpc_call *call, int64_t bytes, struct remote_arena *arena);

/* Releases `arena`, or caches it if it is `reusable`, which means that no request or job can still
 * write it. Requires the state lock. */
void transfer_release_arena(struct convd_client *client, uint64_t session,
                            struct remote_arena arena, bool reusable);

int transfer_write(struct rpc_call *call, struct remote_address address, const char *data,
                   int64_t bytes);
int transfer_read(struct rpc_call *call, struct remote_address address, char *data, int64_t bytes);

#endif
