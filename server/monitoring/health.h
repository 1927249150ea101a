/* Detects devices that make no progress. Health is computed on demand from the streams' statistics,
 * so it costs an idle daemon nothing. Only the event loop thread computes it, so a result also
 * shows that the loop is running. */
#ifndef SERVER_MONITORING_HEALTH_H
#define SERVER_MONITORING_HEALTH_H

#include "server/state/server_state.h"

enum health_state {
    HEALTH_OK,    /* idle or making progress, however long its jobs are */
    HEALTH_STUCK, /* stalled for longer than `stuck_seconds`; it may yet recover */
    HEALTH_LOST,
    HEALTH_STATE_COUNT
};

struct health {
    enum health_state state;
    /* How long a stream, or the whole device, has had work without completing a step. */
    int64_t stalled_ns;
};

/* Returns the `stuck_seconds` setting, or its default, in nanoseconds. */
int64_t health_get_stuck_timeout_ns(const struct server *server);

/* Returns the health of the device with index `device_index`. */
struct health health_get_for_device(const struct server *server, int device_index);
const char *health_get_state_name(enum health_state state);

/* Fails, naming the device, if any is stuck or lost. A draining daemon is healthy. */
enum convd_error health_check(const struct server *server, struct error *error);

/* Fails if health_check does or the relay is stalled. The daemon replaces a stalled relay, so
 * liveness checks use health_check instead. */
enum convd_error health_check_service(const struct server *server, struct error *error);

#endif
