/* The local endpoint: a Unix socket, whose peers are identified by their user ID. */
#ifndef SERVER_ENDPOINTS_UNIX_LISTENER_H
#define SERVER_ENDPOINTS_UNIX_LISTENER_H

#include "server/config/listen_address.h"
#include "server/state/server_state.h"

struct unix_listener {
    uv_poll_t poll;
    struct server *server; /* NULL unless open */
    int socket;
    int lock_fd;    /* -1 for an inherited socket, whose file systemd owns */
    int reserve_fd; /* closed to reject a peer when no descriptor is left */
    struct listen_address address;
    char lock_path[sizeof(struct listen_address) + 8];
};

/* Listens on `address`. Replaces a stale socket file, and fails on one that is being served. A
 * `mode` of 0 selects the default permissions. */
enum convd_error unix_listener_open(struct unix_listener *listener, struct server *server,
                                    const struct listen_address *address, mode_t mode,
                                    struct error *error);

/* Takes ownership of `socket`, which is already listening. */
enum convd_error unix_listener_adopt(struct unix_listener *listener, struct server *server,
                                     int socket, struct error *error);

/* Closes `listener`, and removes the socket file if it created it. Does nothing if it is zeroed or
 * closed. */
void unix_listener_close(struct unix_listener *listener);

#endif
