#include "server/state/read_throttle.h"

static constexpr int MAX_READS_PER_ITERATION = 64;
/* The counts are reset only after one has reached this, so that light load costs nothing. */
static constexpr int READS_BEFORE_RESET = 8;

static void start_iteration(uv_idle_t *idle)
{
    struct server *server = CONTAINER_OF(idle, struct server, throttle_idle);
    uv_idle_stop(idle);
    int connected_tenant_count = 0;
    LIST_EACH (link, &server->tenants) {
        struct tenant *tenant = CONTAINER_OF(link, struct tenant, link);
        connected_tenant_count += tenant->connection_count > 0;
        tenant->iteration_read_count = 0;
        while (tenant->iteration_read_count < MAX_READS_PER_ITERATION &&
               !list_is_empty(&tenant->throttled_connections))
            framed_socket_resume(&CONTAINER_OF(list_pop_front(&tenant->throttled_connections),
                                               struct connection, throttle_link)
                                      ->framed_socket);
    }
    server->loop_is_shared = connected_tenant_count > 1;
}

bool throttle_try_read(struct connection *connection)
{
    struct server *server = connection->server;
    struct tenant *tenant = connection->tenant;
    if (tenant->iteration_read_count >= MAX_READS_PER_ITERATION && server->loop_is_shared) {
        list_append(&tenant->throttled_connections, &connection->throttle_link);
        return false;
    }
    if (++tenant->iteration_read_count == READS_BEFORE_RESET)
        uv_idle_start(&server->throttle_idle, start_iteration);
    return true;
}
