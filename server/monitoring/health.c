#include "server/monitoring/health.h"

#include <inttypes.h>

static constexpr int DEFAULT_STUCK_SECONDS = 30;
/* The timeout is extended by this multiple of the longest running step's estimated time. */
static constexpr int ESTIMATE_MARGIN = 10;

int64_t health_get_stuck_timeout_ns(const struct server *server)
{
    int64_t seconds = server->config->stuck_seconds;
    return (seconds ? seconds : DEFAULT_STUCK_SECONDS) * SECOND_NS;
}

struct health health_get_for_device(const struct server *server, int device_index)
{
    const struct scheduler *scheduler = &server->schedulers[device_index];
    struct device *device = scheduler->device;
    int64_t now_ns = clock_get_ns();
    int64_t latest_ns = scheduler->running_count > 0 ? scheduler->busy_since_ns : now_ns;
    int64_t earliest_ns = now_ns, longest_step_ns = 0;
    for (int i = 0; i < device->stream_count; i++) {
        const struct stream_stats *meter = &device->stream_stats[i];
        bool is_working = meter->active_thread_count > 0;
        int64_t progress_ns = meter->last_progress_ns;
        latest_ns = max64(latest_ns, progress_ns);
        if (!is_working)
            continue;
        earliest_ns = min64(earliest_ns, progress_ns);
        /* On a GPU, one stream's long kernel can delay the others. */
        longest_step_ns = max64(longest_step_ns, meter->expected_step_ns);
    }

    int64_t timeout_ns = health_get_stuck_timeout_ns(server) + ESTIMATE_MARGIN * longest_step_ns;
    struct health health = {.stalled_ns = now_ns - min64(earliest_ns, latest_ns)};
    if (device->ops->get_usage(device).lost)
        health.state = HEALTH_LOST;
    else if (health.stalled_ns > timeout_ns)
        health.state = HEALTH_STUCK;
    return health;
}

const char *health_get_state_name(enum health_state state)
{
    return (const char *const[HEALTH_STATE_COUNT]){"ok", "stuck", "lost"}[state];
}

enum convd_error health_check(const struct server *server, struct error *error)
{
    for (int i = 0; i < server->device_count; i++) {
        const char *name = server->devices[i]->name;
        struct health health = health_get_for_device(server, i);
        if (health.state == HEALTH_LOST)
            return SET_ERROR(error, CONVD_DEVICE_LOST, "%s is lost", name);
        if (health.state == HEALTH_STUCK)
            return SET_ERROR(error, CONVD_DEVICE_FAILED,
                             "%s is stuck: its work has not advanced for %" PRId64 " s", name,
                             health.stalled_ns / SECOND_NS);
    }
    return CONVD_OK;
}

enum convd_error health_check_service(const struct server *server, struct error *error)
{
    if (health_check(server, error))
        return error->code;
    if (server->relay_stalled)
        return SET_ERROR(error, CONVD_UNAVAILABLE,
                         "the relay is stalled, so remote clients are not served");
    return CONVD_OK;
}
