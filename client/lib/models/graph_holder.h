/* Identifies the daemon's clients that keep a parent's graphs alive for a forked child. */
#ifndef CLIENT_LIB_MODELS_GRAPH_HOLDER_H
#define CLIENT_LIB_MODELS_GRAPH_HOLDER_H

#include <sys/types.h>

#include "proto/convd.pb-c.h"

/* The parent's session holds the graphs. Locally, so does a connection that the child inherits, so
 * that they outlive the parent's references. On the network that connection would need a lease. */
struct graph_holder {
    uint8_t parent_key[CONVD__CONSTANT__CLIENT_KEY_BYTES];
    uint8_t connection_key[CONVD__CONSTANT__CLIENT_KEY_BYTES];
    int fd;      /* -1 if there is no connection */
    ino_t inode; /* of `fd` */
    int reference_count;
};

/* Makes `holder` the owner of the socket `fd`. */
void graph_holder_set_socket(struct graph_holder *holder, int fd);

/* Releases `*holder`, which may be NULL, and clears it. */
void graph_holder_release(struct graph_holder **holder);

#endif
