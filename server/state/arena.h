/* Host memory for a client's operands and outputs: a memfd that the client shares, or private
 * memory that it reads and writes in chunks. The daemon reads only tensor data from it. */
#ifndef SERVER_STATE_ARENA_H
#define SERVER_STATE_ARENA_H

#include "engine/reclaim.h"
#include "server/state/tenant.h"

struct arena {
    uint8_t *data;
    int64_t bytes;
    struct tenant *tenant;
    int reference_count;
    struct reclaim_request unmap_request;
};

/* Checks that `descriptor` is a memfd of at least `bytes`. Rejects every file that could make an
 * access to its mapping raise SIGBUS. */
enum convd_error arena_check_memfd(int descriptor, int64_t bytes, struct error *error);

/* Maps `bytes` of the memfd `descriptor`, or of private memory if it is -1, and charges them to
 * `tenant`. The new arena has one reference. */
enum convd_error arena_create(struct tenant *tenant, int64_t bytes, int descriptor,
                              struct arena **created, struct error *error);

struct arena *arena_retain(struct arena *arena);
void arena_release(struct arena *arena); /* accepts NULL */

#endif
