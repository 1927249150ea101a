/* A socket on which requests arrive: from one local peer, or from the relay for all remote
 * clients. */
#ifndef SERVER_STATE_CONNECTION_H
#define SERVER_STATE_CONNECTION_H

#include "server/state/client.h"
#include "server/transport/framed_socket.h"

struct connection {
    struct framed_socket framed_socket;
    struct link link;
    struct server *server;
    struct link deferred_replies; /* the replies that are pending on it */

    /* For the relay's connection. */
    bool remote;
    void (*on_close)(void *owner);
    void (*on_heartbeat)(void *owner);
    void *owner;

    /* For a local connection. Until its first request, it counts against its user's tenant. */
    uid_t user;
    struct tenant *tenant;
    struct client *client;
    bool by_token, over_limit;
    bool is_sealed;       /* by retain_graphs, after which it rejects all requests */
    int token_generation; /* the tenant's, at authentication */
    struct timer handshake_timer;
    struct link throttle_link;               /* see read_throttle.h */
    struct message_buffer *deferred_request; /* see rpc/deferred_requests.h */
    struct route deferred_route;
};

/* Takes ownership of the non-blocking `socket`, whose peer is `user`, or the relay if that is
 * NO_USER. Closes it and returns NULL on failure. */
struct connection *connection_open(struct server *server, int socket, uid_t user);
void connection_close(struct connection *connection);

/* Returns true if the connection limit of `tenant` admits the local `connection`. */
bool connection_is_within_limit(const struct connection *connection, const struct tenant *tenant);
/* Binds the local `connection` to `client` permanently. */
void connection_bind_client(struct connection *connection, struct client *client, bool by_token);

/* Frees the deferred request of `connection`, if it has one. */
void connection_drop_deferred_request(struct connection *connection);

/* Returns true for root or the daemon's user, on a local connection without a token. */
bool connection_is_administrator(const struct connection *connection);

/* Closes the connections whose token or user no longer identifies their tenant. */
void connections_close_revoked(struct server *server);

#endif
