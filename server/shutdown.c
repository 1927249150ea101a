#include "server/shutdown.h"

#include <sys/socket.h>

#include "server/monitoring/health.h"
#include "server/rpc/deferred_requests.h"
#include "server/server.h"
#include "server/state/connection.h"

/* The time for jobs to complete, and then for clients to collect their results. */
static constexpr int64_t DRAIN_TIMEOUT_NS = 30 * SECOND_NS;
static constexpr int64_t COLLECT_TIMEOUT_NS = 2 * SECOND_NS;
static constexpr int64_t HANDOVER_TIMEOUT_NS = SECOND_NS;
static constexpr int64_t IDLE_TIMEOUT_NS = 100 * MILLISECOND_NS;
static constexpr int64_t CHECK_INTERVAL_NS = 5 * MILLISECOND_NS;

static bool has_undelivered_data(const struct server *server)
{
    if (server->http_exchange_count > 0)
        return true;
    LIST_EACH (link, &server->connections)
        if (!framed_socket_is_drained(&CONTAINER_OF(link, struct connection, link)->framed_socket))
            return true;
    LIST_EACH (tenant, &server->tenants)
        LIST_EACH (client, &CONTAINER_OF(tenant, struct tenant, link)->clients)
            if (!list_is_empty(&CONTAINER_OF(client, struct client, link)->results))
                return true;
    /* A remote client may be reading an output, chunk by chunk. */
    return server->client_count > 0 && clock_get_ns() - server->last_activity_ns < IDLE_TIMEOUT_NS;
}

static bool is_drained(struct shutdown_state *state, int64_t now_ns)
{
    struct server *server = state->server;
    if (server->unfinished_job_count == 0)
        return !has_undelivered_data(server) || now_ns - state->last_job_ns > COLLECT_TIMEOUT_NS;
    state->last_job_ns = now_ns;
    if (now_ns < state->drain_deadline_ns)
        return false;
    server_abort_jobs(server, CONVD_UNAVAILABLE, "the daemon stopped before the job completed");
    for (int i = 0; i < server->device_count; i++)
        state->has_stuck_device |= health_get_for_device(server, i).state == HEALTH_STUCK;
    return state->has_stuck_device;
}

/* A client cannot know whether an unanswered request ran. So each connection is shut down for
 * reading: requests already sent are answered, and later ones fail in send(). */
static bool is_handed_over(struct shutdown_state *state, int64_t now_ns)
{
    struct server *server = state->server;
    if (!server->restarting) {
        server->restarting = true;
        state->handover_deadline_ns = now_ns + HANDOVER_TIMEOUT_NS;
        state->stop_accepting(state);
        retry_deferred_requests(server);
    }
    bool has_local_connection = false;
    LIST_EACH (link, &server->connections) {
        const struct connection *connection = CONTAINER_OF(link, struct connection, link);
        has_local_connection |= !connection->remote;
        if (!connection->remote && connection->framed_socket.handshake_done)
            shutdown(connection->framed_socket.fd, SHUT_RD);
    }
    return !has_local_connection || now_ns >= state->handover_deadline_ns;
}

static void check_progress(struct timer *timer)
{
    struct shutdown_state *state = CONTAINER_OF(timer, struct shutdown_state, check_timer);
    struct server *server = state->server;
    int64_t now_ns = clock_get_ns();
    state->is_done = (server->restarting || is_drained(state, now_ns)) &&
                     (!server->socket_activated || is_handed_over(state, now_ns));
    if (state->is_done)
        uv_stop(server->loop);
    else
        timer_schedule(&server->timers, timer, now_ns + CHECK_INTERVAL_NS);
}

void shutdown_init(struct shutdown_state *state, struct server *server,
                   void (*stop_accepting)(struct shutdown_state *state))
{
    *state = (struct shutdown_state){.server = server, .stop_accepting = stop_accepting};
    timer_init(&state->check_timer, check_progress);
}

/* The sockets stay open meanwhile, as a client may need another connection to collect a job. */
void shutdown_begin(struct shutdown_state *state)
{
    struct server *server = state->server;
    int64_t now_ns = clock_get_ns();
    state->drain_deadline_ns = server->stopping ? now_ns : now_ns + DRAIN_TIMEOUT_NS;
    state->last_job_ns = now_ns;
    server->stopping = true;
    timer_schedule(&server->timers, &state->check_timer, now_ns);
}
