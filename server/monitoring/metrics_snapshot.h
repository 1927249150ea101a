/* A copy of the daemon's metrics, which the HTTP thread formats without blocking the event loop. */
#ifndef SERVER_MONITORING_METRICS_SNAPSHOT_H
#define SERVER_MONITORING_METRICS_SNAPSHOT_H

#include "engine/host_memory_pool.h"
#include "server/monitoring/health.h"
#include "server/state/model_registry.h"

/* The first tenants to become active keep their own rows permanently, so that no counter
 * decreases. */
static constexpr int MAX_NAMED_TENANTS = 64;
/* A named model keeps its row until it is unloaded. Further ones have none meanwhile. */
static constexpr int MAX_MODEL_ROWS = 256;

struct device_metrics {
    const char *name, *model;
    struct health health;
    struct device_usage usage;
    int64_t failed_check_count, worker_count, memory_bytes, busy_ns, backlog_ns;
};

struct tenant_metrics {
    char name[TENANT_NAME_SIZE];
    struct tenant_limits limits;
    int64_t memory_bytes, job_count, connection_count;
    int64_t queued_counts[MAX_DEVICES], running_counts[MAX_DEVICES];
    struct tenant_counters counters;
};

struct model_metrics {
    char tenant[TENANT_NAME_SIZE], name[MODEL_NAME_SIZE], version[SHORT_VERSION_LENGTH + 1];
    int64_t holder_count, memory_bytes, gpu_bytes, batch_count, batched_run_count;
    struct model_counters counters;
};

struct metrics_snapshot {
    int64_t uptime_ns, client_count, eviction_count;
    struct host_budget host;
    bool stopping, relay_stalled;
    int device_count, tenant_count, model_count;
    struct device_metrics devices[MAX_DEVICES];
    /* Row 0 has no name or limits. It sums the tenants that have no row of their own. */
    struct tenant_metrics tenants[1 + MAX_NAMED_TENANTS];
    struct model_metrics models[MAX_MODEL_ROWS];
};

/* Fills `snapshot`, which stays valid while the devices are open. Tenants and models get their own
 * rows only if `names_tenants` is set. */
void metrics_snapshot_capture(struct metrics_snapshot *snapshot, struct server *server,
                              bool names_tenants);

#endif
