#include "server/server.h"

#include <stdlib.h>
#include <string.h>

#include "engine/cpu/host_info.h"
#include "engine/device_registry.h"
#include "engine/host_memory_pool.h"
#include "engine/planner.h"
#include "server/jobs/scheduler.h"
#include "server/jobs/server_job.h"
#include "server/jobs/trace.h"
#include "server/rpc/dispatch.h"
#include "server/rpc/job_results.h"
#include "server/rpc/tuning_handlers.h"
#include "server/state/connection.h"
#include "server/util/log.h"

/* This fraction of the host's memory is reserved for what no tenant is charged for: code, stacks,
 * the planner's cache, fragmentation, memory that is being freed, and the relay. */
static constexpr int HOST_OVERHEAD_DIVISOR = 8;

static enum convd_error open_devices(struct server *server, const struct config *config,
                                     struct error *error)
{
    const char *isa = getenv("CONVD_ISA");
    struct device_options options = {(int)config->threads, isa && *isa ? isa : nullptr};
    int configured_count = config->devices.count;
    int gpu_count = configured_count ? 0 : device_open_gpus(server->devices, MAX_DEVICES);
    if (gpu_count < 0)
        return SET_ERROR(
            error, CONVD_DEVICE_FAILED,
            "a GPU is present but failed to open; to serve without it, name the devices "
            "to use, as in --device cpu");
    server->device_count = gpu_count;
    while (server->device_count < max64(configured_count, 1)) {
        const char *name = configured_count ? config->devices.text[server->device_count] : "cpu";
        if (device_open(name, &options, &server->devices[server->device_count], error))
            return error->code;
        server->device_count++;
    }
    server->host_device = device_get_host_storage();
    for (int i = 0; i < server->device_count; i++) {
        scheduler_init(&server->schedulers[i], server->devices[i], i, &server->timers);
        if (server->devices[i]->host_memory)
            server->host_device = server->devices[i];
    }
    server->host_memory_bytes = host_get_memory_bytes();
    host_budget_set_limit(server->host_memory_bytes -
                          server->host_memory_bytes / HOST_OVERHEAD_DIVISOR);
    return CONVD_OK;
}

static bool has_solver(const struct server *server, const char *name)
{
    const struct solver *solver;
    for (int i = 0; i < server->device_count; i++)
        for (int index = 0; (solver = planner_get_solver(server->devices[i], index)); index++)
            if (strcmp(solver->name, name) == 0)
                return true;
    return false;
}

static void disable_solvers(struct server *server)
{
    char requested[2 * CONFIG_TEXT_SIZE];
    char *disabled = server->disabled_solvers;
    *disabled = '\0';
    const char *from_environment = getenv("CONVD_DISABLE_SOLVERS");
    snprintf(requested, sizeof requested, "%s,%s", server->config->disable_solvers,
             from_environment ? from_environment : "");

    char *position;
    size_t length = 0;
    for (char *name = strtok_r(requested, ", ", &position); name;
         name = strtok_r(nullptr, ", ", &position)) {
        if (has_solver(server, name))
            length += snprintf(disabled + length, sizeof server->disabled_solvers - length,
                               length ? ",%s" : "%s", name);
        else
            log_warning("cannot disable solver \"%s\": no device has it", name);
    }
    for (int i = 0; i < server->device_count; i++)
        planner_set_disabled_solvers(server->devices[i], disabled);
}

enum convd_error server_configure(struct server *server, const struct config *config,
                                  struct error *error)
{
    if (!tenants_reserve(server, config))
        return SET_NO_MEMORY_ERROR(error);
    server->config = config;
    tenants_configure(server);
    connections_close_revoked(server);
    disable_solvers(server);
    return CONVD_OK;
}

static void on_jobs_completed(uv_async_t *signal)
{
    server_jobs_finish_completed(CONTAINER_OF(signal, struct server, completion_signal));
}

static void on_client_end(struct client *client)
{
    trace_end(client);
    server_jobs_abort_all(client, CONVD_CANCELLED, "the client has disconnected");
    results_free_all(client);
}

enum convd_error server_create(uv_loop_t *loop, const struct config *config,
                               struct server **created, struct error *error)
{
    struct server *server = calloc(1, sizeof *server);
    if (!server)
        return SET_NO_MEMORY_ERROR(error);
    int uv_error =
        uv_random(nullptr, nullptr, &server->instance, sizeof server->instance, 0, nullptr);
    if (uv_error ||
        (uv_error = uv_async_init(loop, &server->completion_signal, on_jobs_completed))) {
        free(server);
        return SET_ERROR(error, CONVD_UNAVAILABLE, "cannot start: %s", uv_strerror(uv_error));
    }
    server->instance |= 1;
    server->loop = loop;
    server->on_frame = dispatch_request;
    server->on_client_end = on_client_end;
    server->started_ns = clock_get_ns();
    list_init(&server->tenants);
    list_init(&server->graph_compilations);
    list_init(&server->connections);
    list_init(&server->traces);
    list_init(&server->retired_models);
    list_init(&server->aborted_jobs);
    timer_queue_init(&server->timers, loop);
    uv_idle_init(loop, &server->throttle_idle);
    server_init_idle_timers(server);

    if (open_devices(server, config, error) || server_configure(server, config, error) ||
        tuning_handlers_open_store(server, error)) {
        server_destroy(server);
        return error->code;
    }
    *created = server;
    return CONVD_OK;
}

void server_abort_jobs(struct server *server, enum convd_error code, const char *message)
{
    LIST_EACH (tenant, &server->tenants)
        LIST_EACH (client, &CONTAINER_OF(tenant, struct tenant, link)->clients)
            server_jobs_abort_all(CONTAINER_OF(client, struct client, link), code, message);
}

void server_destroy(struct server *server)
{
    LIST_EACH (link, &server->connections)
        connection_close(CONTAINER_OF(link, struct connection, link));
    LIST_EACH (tenant, &server->tenants)
        LIST_EACH (client, &CONTAINER_OF(tenant, struct tenant, link)->clients)
            client_end(CONTAINER_OF(client, struct client, link));
    while (server->unfinished_job_count > 0 || server->pending_work_count > 0 ||
           !list_is_empty(&server->graph_compilations))
        uv_run(server->loop, UV_RUN_ONCE);

    timer_cancel(&server->idle_timer);
    timer_cancel(&server->expiry_timer);
    reclaim_wait(0);
    tenants_free(server);
    /* A device's thread may still be inside uv_async_send, so the devices close first. */
    for (int i = 0; i < server->device_count; i++)
        device_close(server->devices[i]);
    memory_trim();
    tuning_handlers_close_store(server);
    uv_close((uv_handle_t *)&server->completion_signal, nullptr);
    uv_close((uv_handle_t *)&server->throttle_idle, nullptr);
    uv_close((uv_handle_t *)&server->timers.handle, nullptr);
    uv_run(server->loop, UV_RUN_NOWAIT);
    free(server);
}
