/* A client's connections to the daemon. All functions require the state lock. */
#ifndef CLIENT_LIB_TRANSPORT_CONNECTION_POOL_H
#define CLIENT_LIB_TRANSPORT_CONNECTION_POOL_H

#include "client/lib/transport/connection.h"

enum acquire_mode {
    ACQUIRE_BLOCKING,    /* waits until fewer than MAX_CALLER_CONNECTIONS are in use */
    ACQUIRE_NONBLOCKING, /* returns CONVD_QUEUE_FULL instead of waiting */
    ACQUIRE_RESERVED,    /* does not wait, and may use the connections reserved for the library */
};

/* Takes a connection of `timeout->client` for exclusive use. It may not be open yet. */
int connection_pool_acquire(const struct call_timeout *timeout, enum acquire_mode mode,
                            struct connection **acquired);
void connection_pool_release(struct convd_client *client, struct connection *connection);

/* Closes all connections and marks them idle, in the child after a fork. */
void connection_pool_reset(struct convd_client *client);

/* Ends `session`, if it is still current, and shuts down its connections. The next call starts a
 * new session. */
void client_end_session(struct convd_client *client, uint64_t session);

#endif
