/* A daemon that a client starts for its user (--on-demand). It detaches from that client, and stops
 * once it has been unused for a timeout. */
#ifndef SERVER_ON_DEMAND_H
#define SERVER_ON_DEMAND_H

#include "server/shutdown.h"

struct on_demand {
    int ready_fd; /* the parent process waits for a byte on this pipe */
    int64_t idle_timeout_ns, last_used_ns;
    struct shutdown_state *shutdown_state;
    struct timer timer;
};

/* Forks, and returns in the child. The parent exits with 0 after on_demand_start, or with 1 if the
 * child exits first. Call it before any thread starts. */
enum convd_error on_demand_detach(struct on_demand *on_demand, struct error *error);

/* Releases the parent process, and begins the shutdown once the server has had no client and no
 * name for `idle_timeout_ns`. Cancel `on_demand->timer` before the server is destroyed. */
void on_demand_start(struct on_demand *on_demand, struct shutdown_state *shutdown_state,
                     int64_t idle_timeout_ns);

#endif
