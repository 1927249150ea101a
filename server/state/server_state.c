#include "server/state/server_state.h"

#include <malloc.h>

#include "engine/cache.h"
#include "server/util/log.h"

static constexpr int64_t TRIM_DELAY_NS = SECOND_NS;
static constexpr int DEFAULT_GPU_IDLE_SECONDS = 300;
/* An entry expires at most this fraction of `gpu_idle_seconds` late. */
static constexpr int EXPIRY_CHECKS_PER_TIMEOUT = 8;

static void trim_pools(struct reclaim_request *request)
{
    struct server *server = CONTAINER_OF(request, struct server, trim_request);
    for (int i = 0; i < server->device_count; i++) {
        struct device *device = server->devices[i];
        if (!device->host_memory)
            cache_expire(device, server->expiry_ns);
        if (server->trims_pools)
            device->ops->trim(device);
    }
    if (server->trims_pools) {
        server->host_device->ops->trim(server->host_device);
        malloc_trim(0);
    }
    server->is_trimming = false;
}

static int64_t get_gpu_idle_timeout_ns(const struct server *server)
{
    int64_t seconds = server->config->gpu_idle_seconds;
    return (seconds ? seconds : DEFAULT_GPU_IDLE_SECONDS) * SECOND_NS;
}

/* Expires the GPUs' cache entries, and also trims the pools if nothing is running. */
static void start_trimming(struct server *server)
{
    if (atomic_exchange(&server->is_trimming, true))
        return;
    server->trims_pools = server->unfinished_job_count == 0 && server->pending_work_count == 0;
    server->expiry_ns = clock_get_ns() - get_gpu_idle_timeout_ns(server);
    server->trim_request = (struct reclaim_request){.release = trim_pools, .bytes = 1};
    reclaim_submit(&server->trim_request);
}

static void schedule_expiry(struct server *server)
{
    bool is_gpu_memory_used = false;
    for (int i = 0; i < server->device_count; i++) {
        struct device *device = server->devices[i];
        is_gpu_memory_used |= !device->host_memory && device->ops->get_usage(device).used_bytes > 0;
    }
    if (is_gpu_memory_used && !timer_is_scheduled(&server->expiry_timer))
        timer_schedule(&server->timers, &server->expiry_timer,
                       clock_get_ns() +
                           get_gpu_idle_timeout_ns(server) / EXPIRY_CHECKS_PER_TIMEOUT);
}

static void expire_gpu_caches(struct timer *timer)
{
    struct server *server = CONTAINER_OF(timer, struct server, expiry_timer);
    start_trimming(server);
    schedule_expiry(server);
}

static void trim_if_idle(struct timer *timer)
{
    struct server *server = CONTAINER_OF(timer, struct server, idle_timer);
    int64_t idle_at_ns = server->last_activity_ns + TRIM_DELAY_NS;
    schedule_expiry(server);
    if (clock_get_ns() < idle_at_ns)
        timer_schedule(&server->timers, timer, idle_at_ns);
    else
        start_trimming(server);
}

void server_init_idle_timers(struct server *server)
{
    timer_init(&server->idle_timer, trim_if_idle);
    timer_init(&server->expiry_timer, expire_gpu_caches);
}

void server_record_activity(struct server *server)
{
    server->last_activity_ns = clock_get_ns();
    if (!timer_is_scheduled(&server->idle_timer))
        timer_schedule(&server->timers, &server->idle_timer,
                       server->last_activity_ns + TRIM_DELAY_NS);
}

void server_record_device_lost(struct server *server, const char *cause)
{
    if (server->device_lost)
        return;
    log_message(LOG_ERR, "a device is lost, and only a new process can use it again: %s", cause);
    /* The lost device's jobs fail, and those of the other devices drain. */
    server->device_lost = true;
    if (server->on_device_lost && !server->stopping)
        server->on_device_lost(server);
    server->stopping = true;
}
