/* Starts the relay process, which serves the network, and restarts it when it exits or stalls. */
#ifndef SERVER_ENDPOINTS_RELAY_SUPERVISOR_H
#define SERVER_ENDPOINTS_RELAY_SUPERVISOR_H

#include "server/config/listen_address.h"
#include "server/state/server_state.h"

struct relay_supervisor {
    struct listen_address addresses[CONFIG_LIST_CAPACITY];
    int address_count;

    struct server *server; /* NULL unless open */
    uv_process_t relay;
    bool relay_exists; /* until its handle has closed */
    struct connection *connection;
    int64_t start_ns, restart_delay_ns;
    struct timer restart_timer, heartbeat_timer;
    int64_t missed_heartbeat_count;
};

/* Starts the relay on `addresses`, and runs the loop until it listens or has failed. */
enum convd_error relay_supervisor_open(struct relay_supervisor *supervisor, struct server *server,
                                       struct error *error);

/* Stops the relay, and runs the loop until it has exited. Does nothing if `supervisor` is not
 * open. */
void relay_supervisor_close(struct relay_supervisor *supervisor);

#endif
