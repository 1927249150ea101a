/* Socket activation, status notifications and the watchdog. All of it does nothing without
 * systemd. */
#ifndef SERVER_SYSTEMD_H
#define SERVER_SYSTEMD_H

#include "server/state/server_state.h"

struct inherited_sockets {
    int first, count;
};

enum convd_error systemd_take_sockets(struct inherited_sockets *sockets, struct error *error);

void systemd_notify_ready(const char *status);
void systemd_notify_reloading(void);
void systemd_notify_stopping(void);

/* Notified from the event loop, and only while every device makes progress. */
struct watchdog {
    struct server *server;
    struct timer timer;
    int64_t period_ns;
    bool notifications_suspended;
};

/* Starts the notifications, if systemd expects them. timer_cancel on `watchdog->timer` stops
 * them. */
void watchdog_start(struct watchdog *watchdog, struct server *server);

#endif
