/* Passes a client's models to a forked child, which has its own session. The child opens each graph
 * by its handle and the key of a client that still holds it. All functions require the state
 * lock. */
#ifndef CLIENT_LIB_MODELS_MODEL_FORK_H
#define CLIENT_LIB_MODELS_MODEL_FORK_H

#include "client/lib/base/state.h"

/* Sets `client->holder_for_child`. Releases the lock while it waits for the daemon, for at most
 * CLEANUP_TIMEOUT_NS. Forks must be serialized. */
void models_before_fork(struct convd_client *client);
/* Passes the holder to the child's models, or releases it in the parent. In the child, call it
 * before the session changes. */
void models_after_fork(struct convd_client *client, bool in_child);

/* Releases all graph holders of a closed client. */
void models_release_holders(struct convd_client *client);

#endif
