#include "server/endpoints/relay_supervisor.h"

#include <errno.h>
#include <inttypes.h>
#include <unistd.h>

#include "server/monitoring/health.h"
#include "server/state/connection.h"
#include "server/transport/relay.h"
#include "server/util/log.h"

static constexpr int64_t DEFAULT_RELAY_MEMORY = INT64_C(1) << 30;
static constexpr int DEFAULT_RELAY_CONNECTIONS = 8192;
/* The restart delay doubles within this range while the relay keeps exiting soon after its
 * start. */
static constexpr int64_t MIN_RESTART_DELAY_NS = 5 * MILLISECOND_NS;
static constexpr int64_t MAX_RESTART_DELAY_NS = SECOND_NS;
static constexpr int64_t EXIT_TIMEOUT_NS = SECOND_NS;
static constexpr int64_t HEARTBEAT_INTERVAL_NS = RELAY_HEARTBEAT_INTERVAL_MS * MILLISECOND_NS;
static constexpr int MAX_MISSED_HEARTBEATS = 2;

static void kill_relay(struct relay_supervisor *supervisor)
{
    if (uv_is_active((uv_handle_t *)&supervisor->relay))
        uv_process_kill(&supervisor->relay, SIGKILL);
}

static void expect_heartbeat(struct relay_supervisor *supervisor)
{
    supervisor->missed_heartbeat_count = 0;
    timer_schedule(&supervisor->server->timers, &supervisor->heartbeat_timer,
                   clock_get_ns() + 2 * HEARTBEAT_INTERVAL_NS);
}

static void on_heartbeat(void *owner)
{
    struct relay_supervisor *supervisor = owner;
    supervisor->server->relay_stalled = false;
    expect_heartbeat(supervisor);
}

/* Counts timer expirations instead of elapsed time, so that a pause of the daemon's own loop is not
 * attributed to the relay. */
static void on_heartbeat_missed(struct timer *timer)
{
    struct relay_supervisor *supervisor =
        CONTAINER_OF(timer, struct relay_supervisor, heartbeat_timer);
    struct server *server = supervisor->server;
    int64_t stalled_ns =
        (++supervisor->missed_heartbeat_count - MAX_MISSED_HEARTBEATS) * HEARTBEAT_INTERVAL_NS;
    server->relay_stalled |= stalled_ns >= 0;
    if (stalled_ns >= health_get_stuck_timeout_ns(server)) {
        log_warning("replacing the relay, which has missed %" PRId64 " heartbeats",
                    supervisor->missed_heartbeat_count);
        kill_relay(supervisor);
    } else {
        timer_schedule(&server->timers, timer, clock_get_ns() + HEARTBEAT_INTERVAL_NS);
    }
}

static void on_connection_closed(void *owner)
{
    struct relay_supervisor *supervisor = owner;
    timer_cancel(&supervisor->heartbeat_timer);
    supervisor->connection = nullptr;
    if (supervisor->server)
        kill_relay(supervisor);
}

static void schedule_restart(struct relay_supervisor *supervisor)
{
    int64_t now_ns = clock_get_ns();
    bool exited_early = now_ns - supervisor->start_ns < MAX_RESTART_DELAY_NS;
    supervisor->restart_delay_ns =
        exited_early ? min64(2 * supervisor->restart_delay_ns, MAX_RESTART_DELAY_NS)
                     : MIN_RESTART_DELAY_NS;
    timer_schedule(&supervisor->server->timers, &supervisor->restart_timer,
                   now_ns + supervisor->restart_delay_ns);
}

static void on_relay_closed(uv_handle_t *handle)
{
    struct relay_supervisor *supervisor = CONTAINER_OF(handle, struct relay_supervisor, relay);
    supervisor->relay_exists = false;
    if (supervisor->server)
        schedule_restart(supervisor);
}

static void on_relay_exit(uv_process_t *relay, int64_t status, int signal_number)
{
    struct relay_supervisor *supervisor = CONTAINER_OF(relay, struct relay_supervisor, relay);
    if (supervisor->server)
        log_warning("the relay ended with %s %d", signal_number ? "signal" : "status",
                    signal_number ? signal_number : (int)status);
    uv_close((uv_handle_t *)relay, on_relay_closed);
    if (supervisor->connection)
        connection_close(supervisor->connection);
}

static int spawn_relay(struct relay_supervisor *supervisor, int socket)
{
    const struct config *config = supervisor->server->config;
    char memory[24];
    char connections[24];
    snprintf(memory, sizeof memory, "%" PRId64,
             config->relay_memory ? config->relay_memory : DEFAULT_RELAY_MEMORY);
    snprintf(connections, sizeof connections, "%" PRId64,
             config->relay_connections ? config->relay_connections : DEFAULT_RELAY_CONNECTIONS);
    char *arguments[CONFIG_LIST_CAPACITY + 5] = {"convd", RELAY_FLAG, memory, connections};
    for (int i = 0; i < supervisor->address_count; i++)
        arguments[4 + i] = supervisor->addresses[i].text;

    uv_stdio_container_t descriptors[RELAY_DESCRIPTOR + 1] = {
        [STDERR_FILENO] = {UV_INHERIT_FD, {.fd = STDERR_FILENO}},
        [RELAY_DESCRIPTOR] = {UV_INHERIT_FD, {.fd = socket}}};
    /* This names the running program even after an upgrade has replaced its file. */
    uv_process_options_t options = {.file = "/proc/self/exe",
                                    .args = arguments,
                                    .exit_cb = on_relay_exit,
                                    .stdio_count = RELAY_DESCRIPTOR + 1,
                                    .stdio = descriptors};
    supervisor->relay_exists = true;
    int uv_error = uv_spawn(supervisor->server->loop, &supervisor->relay, &options);
    if (uv_error)
        uv_close((uv_handle_t *)&supervisor->relay, on_relay_closed);
    return uv_error;
}

/* Returns 0 or a libuv error. In either case, a restart is scheduled once this relay has exited. */
static int start_relay(struct relay_supervisor *supervisor)
{
    supervisor->start_ns = clock_get_ns();
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, sockets) != 0) {
        int uv_error = uv_translate_sys_error(errno);
        schedule_restart(supervisor);
        return uv_error;
    }
    int size = RELAY_SOCKET_BUFFER_BYTES;
    for (int i = 0; i < 2; i++)
        setsockopt(sockets[i], SOL_SOCKET, SO_SNDBUF, &size, sizeof size);
    int uv_error = spawn_relay(supervisor, sockets[1]);
    close(sockets[1]);
    if (uv_error) {
        close(sockets[0]);
        return uv_error;
    }
    supervisor->connection = connection_open(supervisor->server, sockets[0], NO_USER);
    if (!supervisor->connection)
        return UV_ENOMEM;
    supervisor->connection->on_close = on_connection_closed;
    supervisor->connection->on_heartbeat = on_heartbeat;
    supervisor->connection->owner = supervisor;
    expect_heartbeat(supervisor);
    return 0;
}

static void on_restart(struct timer *timer)
{
    struct relay_supervisor *supervisor =
        CONTAINER_OF(timer, struct relay_supervisor, restart_timer);
    if (!supervisor->server) {
        kill_relay(supervisor);
        return;
    }
    int uv_error = start_relay(supervisor);
    if (uv_error)
        log_warning("cannot restart the relay yet: %s", uv_strerror(uv_error));
}

enum convd_error relay_supervisor_open(struct relay_supervisor *supervisor, struct server *server,
                                       struct error *error)
{
    supervisor->server = server;
    supervisor->restart_delay_ns = MIN_RESTART_DELAY_NS;
    timer_init(&supervisor->restart_timer, on_restart);
    timer_init(&supervisor->heartbeat_timer, on_heartbeat_missed);
    int uv_error = start_relay(supervisor);
    if (uv_error)
        return SET_ERROR(error, CONVD_UNAVAILABLE, "cannot start the relay: %s",
                         uv_strerror(uv_error));
    while (supervisor->connection && !supervisor->connection->framed_socket.handshake_done)
        uv_run(server->loop, UV_RUN_ONCE);
    if (!supervisor->connection)
        return SET_ERROR(error, CONVD_UNAVAILABLE, "the network endpoint did not start");
    return CONVD_OK;
}

void relay_supervisor_close(struct relay_supervisor *supervisor)
{
    struct server *server = supervisor->server;
    if (!server)
        return;
    supervisor->server = nullptr;
    if (supervisor->connection)
        connection_close(supervisor->connection);
    timer_schedule(&server->timers, &supervisor->restart_timer, clock_get_ns() + EXIT_TIMEOUT_NS);
    while (supervisor->relay_exists)
        uv_run(server->loop, UV_RUN_ONCE);
    timer_cancel(&supervisor->restart_timer);
}
