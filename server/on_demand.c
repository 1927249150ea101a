#include "server/on_demand.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "server/state/tenant.h"
#include "server/util/log.h"

enum convd_error on_demand_detach(struct on_demand *on_demand, struct error *error)
{
    /* If the client is a systemd service, these variables are meant for it. */
    unsetenv("NOTIFY_SOCKET");
    unsetenv("WATCHDOG_USEC");

    int pipe_fds[2];
    pid_t child = pipe2(pipe_fds, O_CLOEXEC) == 0 ? fork() : -1;
    if (child < 0)
        return SET_ERROR(error, CONVD_UNAVAILABLE, "cannot detach: %s", strerror(errno));
    if (child > 0) {
        char byte;
        close(pipe_fds[1]);
        _exit(TEMP_FAILURE_RETRY(read(pipe_fds[0], &byte, 1)) == 1 ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    close(pipe_fds[0]);
    on_demand->ready_fd = pipe_fds[1];
    setsid();
    return CONVD_OK;
}

/* A name counts as a use, because its tensor or model would be lost with the daemon. */
static bool is_in_use(const struct server *server)
{
    LIST_EACH (link, &server->tenants)
        if (CONTAINER_OF(link, struct tenant, link)->names.root)
            return true;
    return server->client_count > 0 || !list_is_empty(&server->connections);
}

static void stop_if_unused(struct timer *timer)
{
    struct on_demand *on_demand = CONTAINER_OF(timer, struct on_demand, timer);
    struct server *server = on_demand->shutdown_state->server;
    int64_t now_ns = clock_get_ns();
    on_demand->last_used_ns =
        is_in_use(server) ? now_ns : max64(on_demand->last_used_ns, server->last_activity_ns);
    int64_t deadline_ns = on_demand->last_used_ns + on_demand->idle_timeout_ns;
    if (now_ns < deadline_ns) {
        timer_schedule(&server->timers, timer, deadline_ns);
    } else if (!server->stopping) {
        log_message(LOG_INFO, "stopping after %g s without a client",
                    (double)on_demand->idle_timeout_ns / (double)SECOND_NS);
        shutdown_begin(on_demand->shutdown_state);
    }
}

void on_demand_start(struct on_demand *on_demand, struct shutdown_state *shutdown_state,
                     int64_t idle_timeout_ns)
{
    on_demand->shutdown_state = shutdown_state;
    on_demand->idle_timeout_ns = idle_timeout_ns;
    on_demand->last_used_ns = clock_get_ns();
    timer_init(&on_demand->timer, stop_if_unused);
    stop_if_unused(&on_demand->timer);
    if (write(on_demand->ready_fd, "", 1) != 1)
        log_warning("the process that started the daemon has exited");
    close(on_demand->ready_fd);
}
