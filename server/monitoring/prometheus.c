#include "server/monitoring/prometheus.h"

#include <inttypes.h>
#include <string.h>

#include "common/utf8.h"

/* The metric family being written, and the device, tenant and model, any of which may be NULL. */
struct cursor {
    FILE *out;
    const struct metrics_snapshot *snapshot;
    const struct metric_family *family;
    const struct device_metrics *device;
    const struct tenant_metrics *tenant;
    const struct model_metrics *model;
    int index; /* of the device, or NO_DEVICE */
};

enum scope {
    DAEMON = 0,
    BY_DEVICE = 1,
    BY_TENANT = 2,
    BY_BOTH = BY_DEVICE | BY_TENANT,
    ALSO_NO_DEVICE = 4,
    NAMED_ONLY = 8,
    BY_MODEL = 16,
};

struct metric_family {
    const char *name, *type;
    unsigned scope;
    void (*write)(const struct cursor *cursor);
    const char *help;
};

static void write_label(FILE *out, const char **separator, const char *key, const char *value)
{
    fprintf(out, "%s%s=", *separator, key);
    utf8_write_quoted(out, value);
    *separator = ",";
}

/* Writes one sample. `key` and `label` add a label unless `key` is NULL. If the metric is in
 * seconds, `value` is in nanoseconds. */
static void write_sample(const struct cursor *cursor, const char *suffix, const char *key,
                         const char *label, int64_t value)
{
    const char *separator = "{", *name = cursor->family->name;
    fprintf(cursor->out, "convd_%s%s", name, suffix);
    if (cursor->device)
        write_label(cursor->out, &separator, "device", cursor->device->name);
    if (cursor->tenant && cursor->tenant->name[0])
        write_label(cursor->out, &separator, "tenant", cursor->tenant->name);
    if (cursor->model) {
        write_label(cursor->out, &separator, "tenant", cursor->model->tenant);
        write_label(cursor->out, &separator, "model", cursor->model->name);
        write_label(cursor->out, &separator, "version", cursor->model->version);
    }
    if (key)
        write_label(cursor->out, &separator, key, label);
    fputs(*separator == ',' ? "} " : " ", cursor->out);
    if (strstr(name, "_seconds") && (!*suffix || strcmp(suffix, "_sum") == 0))
        fprintf(cursor->out, "%.9f\n", (double)value / SECOND_NS);
    else
        fprintf(cursor->out, "%" PRId64 "\n", value);
}

static void write_histogram(const struct cursor *cursor, const struct histogram *histogram)
{
    int64_t count = 0;
    for (int i = 0; i <= LATENCY_BOUND_COUNT; i++) {
        char bound[16] = "+Inf";
        if (i < LATENCY_BOUND_COUNT)
            snprintf(bound, sizeof bound, "%g", (double)latency_bounds_ns[i] / SECOND_NS);
        count += histogram->counts[i];
        write_sample(cursor, "_bucket", "le", bound, count);
    }
    write_sample(cursor, "_sum", nullptr, nullptr, histogram->sum_ns);
    write_sample(cursor, "_count", nullptr, nullptr, count);
}

/* Writes one sample for each error code. increase() misses the first value of a series, so the
 * codes in `alerted_mask` are written even at 0. */
static void write_error_counts(const struct cursor *cursor, const int64_t *counts,
                               uint32_t alerted_mask)
{
    for (int code = CONVD_OK + 1; code < ERROR_CODE_COUNT; code++)
        if (counts[code] > 0 || alerted_mask >> code & 1)
            write_sample(cursor, "", "code", error_get_name(code), counts[code]);
}

static const struct job_counters *get_job_counters(const struct cursor *cursor)
{
    return &cursor->tenant->counters.by_device[cursor->index];
}

#define DEFINE_WRITER(function, value)                                                             \
    static void function(const struct cursor *cursor)                                              \
    {                                                                                              \
        write_sample(cursor, "", nullptr, nullptr, value);                                         \
    }
DEFINE_WRITER(write_uptime, cursor->snapshot->uptime_ns)
DEFINE_WRITER(write_stopping, cursor->snapshot->stopping)
DEFINE_WRITER(write_relay_stalled, cursor->snapshot->relay_stalled)
DEFINE_WRITER(write_clients, cursor->snapshot->client_count)
DEFINE_WRITER(write_host_budget, cursor->snapshot->host.limit_bytes)
DEFINE_WRITER(write_host_used, cursor->snapshot->host.used_bytes)
DEFINE_WRITER(write_evictions, cursor->snapshot->eviction_count)
DEFINE_WRITER(write_stalled_time, cursor->device->health.stalled_ns)
DEFINE_WRITER(write_worker_count, cursor->device->worker_count)
DEFINE_WRITER(write_failed_checks, cursor->device->failed_check_count)
DEFINE_WRITER(write_busy_time, cursor->device->busy_ns)
DEFINE_WRITER(write_backlog, cursor->device->backlog_ns)
DEFINE_WRITER(write_pool_limit, cursor->device->memory_bytes)
DEFINE_WRITER(write_pool_used, cursor->device->usage.used_bytes)
DEFINE_WRITER(write_pool_idle, cursor->device->usage.pooled_bytes)
DEFINE_WRITER(write_successful_jobs, get_job_counters(cursor)->completed_counts[CONVD_OK])
DEFINE_WRITER(write_device_time, get_job_counters(cursor)->device_ns)
DEFINE_WRITER(write_batches, get_job_counters(cursor)->batch_count)
DEFINE_WRITER(write_batched_jobs, get_job_counters(cursor)->batched_job_count)
DEFINE_WRITER(write_queued_jobs, cursor->tenant->queued_counts[cursor->index])
DEFINE_WRITER(write_running_jobs, cursor->tenant->running_counts[cursor->index])
DEFINE_WRITER(write_memory, cursor->tenant->memory_bytes)
DEFINE_WRITER(write_memory_limit, cursor->tenant->limits.memory)
DEFINE_WRITER(write_jobs, cursor->tenant->job_count)
DEFINE_WRITER(write_job_limit, cursor->tenant->limits.jobs)
DEFINE_WRITER(write_connections, cursor->tenant->connection_count)
DEFINE_WRITER(write_connection_limit, cursor->tenant->limits.connections)
DEFINE_WRITER(write_model_runs, cursor->model->counters.done_count)
DEFINE_WRITER(write_model_failures, cursor->model->counters.failed_count)
DEFINE_WRITER(write_model_device_time, cursor->model->counters.device_ns)
DEFINE_WRITER(write_model_batches, cursor->model->batch_count)
DEFINE_WRITER(write_model_batched_runs, cursor->model->batched_run_count)
DEFINE_WRITER(write_model_holders, cursor->model->holder_count)
DEFINE_WRITER(write_model_memory, cursor->model->memory_bytes)
DEFINE_WRITER(write_model_gpu_memory, cursor->model->gpu_bytes)

static void write_version(const struct cursor *cursor)
{
    write_sample(cursor, "", "version", CONVD_VERSION, 1);
}

static void write_model(const struct cursor *cursor)
{
    write_sample(cursor, "", "model", cursor->device->model, 1);
}

static void write_health(const struct cursor *cursor)
{
    for (enum health_state state = HEALTH_OK; state < HEALTH_STATE_COUNT; state++)
        write_sample(cursor, "", "state", health_get_state_name(state),
                     cursor->device->health.state == state);
}

static void write_failed_jobs(const struct cursor *cursor)
{
    write_error_counts(cursor, get_job_counters(cursor)->completed_counts,
                       1U << CONVD_DEVICE_FAILED | 1U << CONVD_OUT_OF_MEMORY);
}

static void write_rejected_requests(const struct cursor *cursor)
{
    write_error_counts(cursor, cursor->tenant->counters.error_counts,
                       1U << CONVD_UNAUTHENTICATED | 1U << CONVD_QUOTA_EXCEEDED |
                           1U << CONVD_QUEUE_FULL);
}

static void write_duration(const struct cursor *cursor)
{
    write_histogram(cursor, &get_job_counters(cursor)->duration);
}

static void write_wait_time(const struct cursor *cursor)
{
    write_histogram(cursor, &get_job_counters(cursor)->wait);
}

static void write_model_duration(const struct cursor *cursor)
{
    write_histogram(cursor, &cursor->model->counters.duration);
}

static const struct metric_family families[] = {
    {"build_info", "gauge", DAEMON, write_version, "The daemon's version."},
    {"uptime_seconds", "gauge", DAEMON, write_uptime, "Time since the daemon started."},
    {"stopping", "gauge", DAEMON, write_stopping, "1 while the daemon drains."},
    {"relay_stalled", "gauge", DAEMON, write_relay_stalled,
     "1 while the network relay is stalled."},
    {"clients", "gauge", DAEMON, write_clients, "Number of local and remote clients."},
    {"host_budget_bytes", "gauge", DAEMON, write_host_budget,
     "Host memory that all tenants may use."},
    {"host_used_bytes", "gauge", DAEMON, write_host_used,
     "Host memory in use, with cache entries."},
    {"cache_evictions_total", "counter", DAEMON, write_evictions,
     "Packed weights, device copies and compiled plans evicted for lack of memory."},

    {"device_info", "gauge", BY_DEVICE, write_model, "The model of the device."},
    {"device_health", "gauge", BY_DEVICE, write_health, "1 for the state that the device is in."},
    {"device_stalled_seconds", "gauge", BY_DEVICE, write_stalled_time,
     "Time for which the device has had work without making progress."},
    {"device_failed_checks", "gauge", BY_DEVICE, write_failed_checks,
     "GPU solvers, and graph replay, that were disabled because they failed a check."},
    {"device_lanes", "gauge", BY_DEVICE, write_worker_count,
     "Number of CPU threads or normal-priority GPU workers of the device."},
    {"device_busy_seconds_total", "counter", BY_DEVICE, write_busy_time,
     "Total busy time of the device, summed over its streams."},
    {"device_backlog_seconds", "gauge", BY_DEVICE, write_backlog,
     "Estimated cost of unfinished jobs."},
    {"pool_limit_bytes", "gauge", BY_DEVICE, write_pool_limit,
     "The memory that the device may use."},
    {"pool_used_bytes", "gauge", BY_DEVICE, write_pool_used, "Memory in tensors and workspaces."},
    {"pool_idle_bytes", "gauge", BY_DEVICE, write_pool_idle, "Memory kept for reuse."},

    {"jobs_done_total", "counter", BY_BOTH, write_successful_jobs,
     "Total number of jobs that completed successfully."},
    {"jobs_failed_total", "counter", BY_BOTH | ALSO_NO_DEVICE, write_failed_jobs,
     "Total number of failed jobs, by error code."},
    {"jobs_queued", "gauge", BY_BOTH, write_queued_jobs,
     "Jobs that have not been submitted to the device yet."},
    {"jobs_running", "gauge", BY_BOTH, write_running_jobs,
     "Jobs that have been submitted to the device."},
    {"job_duration_seconds", "histogram", BY_BOTH, write_duration,
     "Time from the arrival of a successful job to its completion."},
    {"job_wait_seconds", "histogram", BY_BOTH, write_wait_time,
     "Time from the arrival of a successful job to the start of its execution."},
    {"job_device_seconds_total", "counter", BY_BOTH, write_device_time,
     "Total device time used by jobs, divided by the device's worker count."},
    {"batches_total", "counter", BY_BOTH, write_batches,
     "Total number of batches of several jobs."},
    {"batched_jobs_total", "counter", BY_BOTH, write_batched_jobs,
     "Total number of jobs that ran in batches."},

    {"refusals_total", "counter", BY_TENANT, write_rejected_requests,
     "Total number of rejected requests, by error code."},
    {"tenant_memory_bytes", "gauge", BY_TENANT, write_memory,
     "Memory that counts against the tenant."},
    {"tenant_memory_limit_bytes", "gauge", BY_TENANT | NAMED_ONLY, write_memory_limit,
     "The tenant's memory limit."},
    {"tenant_jobs", "gauge", BY_TENANT, write_jobs, "The tenant's unfinished jobs."},
    {"tenant_jobs_limit", "gauge", BY_TENANT | NAMED_ONLY, write_job_limit,
     "The tenant's limit on unfinished jobs."},
    {"tenant_connections", "gauge", BY_TENANT, write_connections,
     "Connections and remote clients."},
    {"tenant_connections_limit", "gauge", BY_TENANT | NAMED_ONLY, write_connection_limit,
     "The tenant's limit on connections."},

    {"model_runs_done_total", "counter", BY_MODEL, write_model_runs,
     "Total number of the model's successful runs."},
    {"model_runs_failed_total", "counter", BY_MODEL, write_model_failures,
     "Total number of the model's failed runs."},
    {"model_run_duration_seconds", "histogram", BY_MODEL, write_model_duration,
     "Time from the arrival of a successful run to its completion."},
    {"model_device_seconds_total", "counter", BY_MODEL, write_model_device_time,
     "Total device time used by the model's runs, divided by the device's worker count."},
    {"model_batches_total", "counter", BY_MODEL, write_model_batches,
     "Total number of batches of several runs."},
    {"model_batched_runs_total", "counter", BY_MODEL, write_model_batched_runs,
     "Total number of runs in batches."},
    {"model_holders", "gauge", BY_MODEL, write_model_holders, "Clients' handles to the model."},
    {"model_memory_bytes", "gauge", BY_MODEL, write_model_memory,
     "The model's weights, device copies, packed weights and plans."},
    {"model_gpu_memory_bytes", "gauge", BY_MODEL, write_model_gpu_memory,
     "The part of the model's memory that is on GPUs."},
};

static void write_devices(struct cursor cursor)
{
    unsigned scope = cursor.family->scope;
    if (!(scope & BY_DEVICE) || scope & ALSO_NO_DEVICE)
        cursor.family->write(&cursor);
    for (cursor.index = 0; scope & BY_DEVICE && cursor.index < cursor.snapshot->device_count;
         cursor.index++) {
        cursor.device = &cursor.snapshot->devices[cursor.index];
        cursor.family->write(&cursor);
    }
}

void prometheus_write_metrics(FILE *out, const struct metrics_snapshot *snapshot)
{
    for (size_t i = 0; i < sizeof families / sizeof *families; i++) {
        const struct metric_family *family = &families[i];
        struct cursor cursor = {
            .out = out, .snapshot = snapshot, .family = family, .index = NO_DEVICE};
        fprintf(out, "# HELP convd_%s %s\n# TYPE convd_%s %s\n", family->name, family->help,
                family->name, family->type);
        if (family->scope & BY_MODEL) {
            for (int row = 0; row < snapshot->model_count; row++) {
                cursor.model = &snapshot->models[row];
                family->write(&cursor);
            }
            continue;
        }
        if (!(family->scope & BY_TENANT)) {
            write_devices(cursor);
            continue;
        }
        for (int row = family->scope & NAMED_ONLY ? 1 : 0; row < snapshot->tenant_count; row++) {
            cursor.tenant = &snapshot->tenants[row];
            write_devices(cursor);
        }
    }
}
