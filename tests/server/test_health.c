/* Checks a device's health for stream statistics that no emulated fault can produce. */
#include "server/monitoring/health.h"
#include "tests/support/c/assertions.h"

static bool is_lost;

static struct device_usage get_usage(struct device *)
{
    return (struct device_usage){.lost = is_lost};
}

static int64_t get_past_time_ns(int seconds)
{
    return clock_get_ns() - seconds * SECOND_NS;
}

static void require_health(const struct server *server, enum health_state state, const char *reason)
{
    enum health_state actual = health_get_for_device(server, 0).state;
    if (actual != state)
        fail("%s, so the device should be %s, but is %s", reason, health_get_state_name(state),
             health_get_state_name(actual));
}

int main(void)
{
    static const struct device_ops ops = {.get_usage = get_usage};
    static const struct job_label job = {};
    static const struct config config = {.stuck_seconds = 1000};
    static struct stream_stats meters[2];
    static struct device device = {.ops = &ops, .stream_stats = meters, .stream_count = 2};
    static struct server server = {.config = &config, .schedulers = {{.device = &device}}};
    for (int i = 0; i < 2; i++) {
        stream_stats_init(&meters[i], "lane", i);
        meters[i].last_progress_ns = get_past_time_ns(9000);
    }
    require_health(&server, HEALTH_OK, "a long idle period is not a stall");

    server.schedulers[0].running_count = 1;
    server.schedulers[0].busy_since_ns = get_past_time_ns(5000);
    require_health(&server, HEALTH_STUCK, "no stream starts the job");

    stream_stats_begin_work(&meters[0], get_past_time_ns(2000));
    stream_stats_record_step(&meters[1], &job, get_past_time_ns(1), get_past_time_ns(0));
    require_health(&server, HEALTH_STUCK, "one stream hangs while another works");

    stream_stats_set_expected_step(&meters[0], 200.0 * SECOND_NS);
    require_health(&server, HEALTH_OK, "a long estimate extends the timeout");
    stream_stats_set_expected_step(&meters[0], 50.0 * SECOND_NS);
    require_health(&server, HEALTH_STUCK, "the step has exceeded ten times its estimate");

    stream_stats_record_step(&meters[0], &job, get_past_time_ns(2000), get_past_time_ns(0));
    require_health(&server, HEALTH_OK, "the stream has made progress");

    is_lost = true;
    require_health(&server, HEALTH_LOST, "the driver reports the device as lost");
}
