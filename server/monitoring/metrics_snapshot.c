#include "server/monitoring/metrics_snapshot.h"

#include <string.h>

#include "engine/graph/memory_usage.h"
#include "server/jobs/scheduler.h"
#include "server/state/tenant.h"

static struct device_metrics get_device_metrics(const struct server *server, int index)
{
    struct device *device = server->devices[index];
    struct device_metrics metrics = {.name = device->name,
                                     .model = device->model,
                                     .health = health_get_for_device(server, index),
                                     .usage = device->ops->get_usage(device),
                                     .worker_count = device->worker_count,
                                     .failed_check_count = device->failed_check_count,
                                     .memory_bytes = device->memory_bytes,
                                     .backlog_ns =
                                         device->backlog_ns + server->schedulers[index].waiting_ns};
    for (int i = 0; i < device->stream_count; i++)
        metrics.busy_ns += device->stream_stats[i].busy_ns;
    return metrics;
}

static void add_tenant(struct tenant_metrics *row, const struct tenant *tenant, int device_count)
{
    row->memory_bytes += tenant->account.used_bytes;
    row->job_count += tenant->job_count;
    row->connection_count += tenant->connection_count;
    for (int i = 0; i < device_count; i++) {
        row->queued_counts[i] += tenant->queues[i].queued_count;
        row->running_counts[i] += tenant->queues[i].running_count;
    }
    tenant_counters_add(&row->counters, &tenant->counters, device_count);
}

static struct tenant_metrics *add_row(struct metrics_snapshot *snapshot)
{
    struct tenant_metrics *row = &snapshot->tenants[snapshot->tenant_count++];
    memset(row, 0, sizeof *row);
    return row;
}

static bool assign_row(struct tenant *tenant)
{
    if (!tenant->has_metrics_row && tenant->server->metrics_row_count < MAX_NAMED_TENANTS) {
        tenant->has_metrics_row = true;
        tenant->server->metrics_row_count++;
    }
    return tenant->has_metrics_row;
}

static bool has_same_labels(const struct model_metrics *a, const struct model_metrics *b)
{
    return !strcmp(a->version, b->version) && !strcmp(a->name, b->name) &&
           !strcmp(a->tenant, b->tenant);
}

static void add_model(struct metrics_snapshot *snapshot, struct model *model)
{
    struct server *server = model->tenant->server;
    if (!model->has_metrics_row && *model->name &&
        server->model_metrics_row_count < MAX_MODEL_ROWS) {
        model->has_metrics_row = true;
        server->model_metrics_row_count++;
    }
    if (!model->has_metrics_row)
        return;
    struct graph_memory_usage usage = graph_get_memory_usage(model->graph);
    struct model_metrics *row = &snapshot->models[snapshot->model_count++];
    *row = (struct model_metrics){.holder_count = model->holder_counts[HOLDER_HANDLE],
                                  .memory_bytes = usage.charged_bytes + (int64_t)sizeof *model,
                                  .gpu_bytes = usage.gpu_bytes,
                                  .counters = model->counters};
    memcpy(row->tenant, model->tenant->name, sizeof row->tenant);
    memcpy(row->name, model->name, sizeof row->name);
    memcpy(row->version, model->version, SHORT_VERSION_LENGTH);
    for (int size = 2; size <= MAX_BATCH_SIZE; size++) {
        row->batch_count += model->counters.batch_counts[size];
        row->batched_run_count += size * model->counters.batch_counts[size];
    }
    /* After a rollback, a client may still hold an earlier copy of the same version. Labels must
     * be unique, so only the newest copy is reported. */
    for (struct model_metrics *other = snapshot->models; other < row; other++) {
        if (has_same_labels(other, row)) {
            *other = *row;
            snapshot->model_count--;
        }
    }
}

void metrics_snapshot_capture(struct metrics_snapshot *snapshot, struct server *server,
                              bool names_tenants)
{
    snapshot->uptime_ns = clock_get_ns() - server->started_ns;
    snapshot->client_count = server->client_count;
    snapshot->eviction_count = cache_get_eviction_count();
    snapshot->host = host_budget_get();
    snapshot->stopping = server->stopping;
    snapshot->relay_stalled = server->relay_stalled;
    snapshot->device_count = server->device_count;
    for (int i = 0; i < server->device_count; i++) {
        scheduler_update_accounting(&server->schedulers[i]);
        snapshot->devices[i] = get_device_metrics(server, i);
    }

    snapshot->tenant_count = snapshot->model_count = 0;
    struct tenant_metrics *shared_row = add_row(snapshot);
    memcpy(shared_row->counters.error_counts, server->unauthenticated_error_counts,
           sizeof shared_row->counters.error_counts);
    LIST_EACH (link, &server->tenants) {
        struct tenant *tenant = CONTAINER_OF(link, struct tenant, link);
        if (!tenant->was_active)
            continue;
        struct tenant_metrics *row = shared_row;
        if (names_tenants && assign_row(tenant)) {
            row = add_row(snapshot);
            memcpy(row->name, tenant->name, sizeof row->name);
            row->limits = tenant->limits;
        }
        add_tenant(row, tenant, server->device_count);
        if (names_tenants)
            LIST_EACH (model, &tenant->models)
                add_model(snapshot, CONTAINER_OF(model, struct model, link));
    }
}
