/* Allocates a client's memory for results, staged operands and convd_alloc. It reuses freed blocks,
 * because new shared pages cost several times as much as copying into them. No metadata is stored
 * in shared memory. */
#ifndef CLIENT_LIB_MEMORY_ALLOCATOR_H
#define CLIENT_LIB_MEMORY_ALLOCATOR_H

#include "client/lib/base/state.h"
#include "client/lib/memory/arena.h"

/* Idle memory in an arena of at least this size is soon returned to the system. Smaller arenas last
 * as long as the client. */
constexpr size_t LARGE_ARENA_BYTES = 8 << 20;

struct rpc_call;

/* An address in the daemon: an offset in an arena or a tensor. `arena` is 0 for a tensor, and for
 * memory that the daemon cannot access. */
struct remote_address {
    uint64_t arena, tensor, offset;
};

/* Allocates `bytes` in the call's session. Free `*memory` with convd_free. */
int allocator_allocate(struct rpc_call *call, size_t bytes, char **memory);

/* How a job accesses an operand, which decides whether it may do so in place. */
enum access_mode {
    ACCESS_INTERNAL,      /* to a block that the library has just allocated for it */
    ACCESS_READ,          /* before the call returns */
    ACCESS_DEFERRED_READ, /* after convd_submit returns, when only convd_alloc's memory is stable */
    ACCESS_WRITE,         /* to the caller's `out` */
};

/* An arena that a job uses in place. `arena` is NULL if there is none. */
struct arena_use {
    struct arena *arena;
    enum access_mode access;
};

/* Gets the daemon's `address` of `first`, an element of the array that spans `begin` to `end`. If
 * the daemon can access the array in place, sets `use->arena`, and the caller must call
 * allocator_end_use. Otherwise `address->arena` is 0. */
int allocator_locate(struct rpc_call *call, const char *first, const char *begin, const char *end,
                     struct arena_use *use, struct remote_address *address);

/* The functions below require the state lock. */

void allocator_end_use(struct arena_use *use);

/* Retires the arena of an output that the daemon might still write, and detaches a caller's `out`
 * from the daemon. */
void allocator_quarantine(const struct arena_use *use);

/* Releases the cached remote arena, and the memory in arenas of at least `min_arena_bytes`, if idle
 * since before `idle_before_ns`. That frees system memory and the tenant's quota. NO_TIMEOUT, for
 * an exceeded quota, also retires sparse arenas. Returns whether it released any. */
bool allocator_trim(struct convd_client *client, int64_t idle_before_ns, size_t min_arena_bytes);
/* Returns whether allocator_trim will find memory in a large arena. */
bool allocator_is_trimmable(const struct convd_client *client);

/* Detaches all arenas from `client`. Each lasts until its blocks are freed. */
void allocator_detach_all(struct convd_client *client);

/* Completes arenas_before_fork. The child's shared arenas become private and lose their client. */
void allocator_after_fork(bool in_child);

#endif
