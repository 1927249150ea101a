#include "server/systemd.h"

#include <string.h>
#include <sys/socket.h>
#include <systemd/sd-daemon.h>

#include "server/monitoring/health.h"
#include "server/util/log.h"

static constexpr int NOTIFICATIONS_PER_TIMEOUT = 4;

enum convd_error systemd_take_sockets(struct inherited_sockets *sockets, struct error *error)
{
    *sockets = (struct inherited_sockets){SD_LISTEN_FDS_START, sd_listen_fds(true)};
    if (sockets->count < 0)
        return SET_ERROR(error, CONVD_INVALID_ARGUMENT, "cannot take systemd's sockets: %s",
                         strerror(-sockets->count));
    if (sockets->count > CONFIG_LIST_CAPACITY)
        return SET_ERROR(error, CONVD_INVALID_ARGUMENT,
                         "systemd passed %d sockets, but at most %d are supported", sockets->count,
                         CONFIG_LIST_CAPACITY);
    for (int i = 0; i < sockets->count; i++)
        if (sd_is_socket_unix(sockets->first + i, SOCK_STREAM, true, nullptr, 0) <= 0)
            return SET_ERROR(
                error, CONVD_INVALID_ARGUMENT,
                "a socket unit can pass only ListenStream=/path, with Accept=no; for the "
                "network, set `listen` in the configuration file");
    return CONVD_OK;
}

void systemd_notify_ready(const char *status)
{
    sd_notifyf(false, "READY=1\nSTATUS=%s", status);
}

void systemd_notify_reloading(void)
{
    sd_notify(false, "RELOADING=1");
}

void systemd_notify_stopping(void)
{
    sd_notify(false, "STOPPING=1\nSTATUS=finishing accepted jobs");
}

static void notify_watchdog(struct timer *timer)
{
    struct watchdog *watchdog = CONTAINER_OF(timer, struct watchdog, timer);
    struct error error;
    bool is_unhealthy = health_check(watchdog->server, &error) != CONVD_OK;
    if (!is_unhealthy)
        sd_notify(false, "WATCHDOG=1");
    else if (!watchdog->notifications_suspended)
        log_message(LOG_ERR, "suspending watchdog notifications: %s", error.message);
    watchdog->notifications_suspended = is_unhealthy;
    timer_schedule(&watchdog->server->timers, timer, clock_get_ns() + watchdog->period_ns);
}

void watchdog_start(struct watchdog *watchdog, struct server *server)
{
    *watchdog = (struct watchdog){.server = server};
    timer_init(&watchdog->timer, notify_watchdog);
    uint64_t timeout_us;
    if (sd_watchdog_enabled(false, &timeout_us) <= 0)
        return;
    watchdog->period_ns = (int64_t)(timeout_us / NOTIFICATIONS_PER_TIMEOUT) * 1000;
    notify_watchdog(&watchdog->timer);
}
