/* Graceful shutdown: accepted jobs complete and their results are collected. If another daemon will
 * inherit the sockets, local clients are redirected to it. */
#ifndef SERVER_SHUTDOWN_H
#define SERVER_SHUTDOWN_H

#include "server/state/server_state.h"

struct shutdown_state {
    struct server *server;
    void (*stop_accepting)(struct shutdown_state *state);
    struct timer check_timer;
    bool is_done;
    bool has_stuck_device; /* whose jobs will never complete */
    int64_t drain_deadline_ns, last_job_ns, handover_deadline_ns;
};

void shutdown_init(struct shutdown_state *state, struct server *server,
                   void (*stop_accepting)(struct shutdown_state *state));

/* Starts the shutdown, which finally sets `is_done` and stops the loop. A second call aborts the
 * remaining jobs. */
void shutdown_begin(struct shutdown_state *state);

#endif
