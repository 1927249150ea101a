/* A record of each graph that a tenant has created: the name that monitoring reports it by, who
 * holds it, and its counters. `graph->owner` points to it while a handle or a name holds the graph.
 * Only the event loop thread uses it. */
#ifndef SERVER_STATE_MODEL_REGISTRY_H
#define SERVER_STATE_MODEL_REGISTRY_H

#include "engine/graph/graph.h"
#include "engine/job.h"
#include "proto/convd.pb-c.h"
#include "server/state/tenant.h"

static constexpr int SHORT_VERSION_LENGTH = 12;
static constexpr int MODEL_NAME_SIZE = CONVD__CONSTANT__MAX_NAME_BYTES + 1;

enum model_holder { HOLDER_HANDLE, HOLDER_NAME, HOLDER_KIND_COUNT };

/* The runs of one model, by all tenants. */
struct model_counters {
    int64_t done_count, failed_count, device_ns;
    struct histogram duration;                /* of successful runs */
    int64_t batch_counts[MAX_BATCH_SIZE + 1]; /* by the number of runs that were merged */
};

struct model {
    struct link link; /* in the tenant's models while it has a graph */
    struct tenant *tenant;
    struct graph *graph; /* NULL once nothing holds it */
    int64_t number;      /* increases with the time of creation */
    int64_t holder_counts[HOLDER_KIND_COUNT], job_count;
    char name[MODEL_NAME_SIZE]; /* the last one that it was given, or empty */
    char version[sizeof((struct graph){}).version];
    char label[MODEL_NAME_SIZE + SHORT_VERSION_LENGTH + 1]; /* NAME:VERSION, for traces */
    struct model_counters counters;
    bool has_metrics_row;
    int64_t last_logged_ns;
};

/* Creates the record of `graph`, which has its version. The caller then calls model_retain_graph.
 */
enum convd_error model_create(struct tenant *tenant, struct graph *graph, struct error *error);

/* These retain and release `graph` for a handle or a name, and accept NULL. */
struct graph *model_retain_graph(struct graph *graph, enum model_holder holder);
void model_release_graph(struct graph *graph, enum model_holder holder);

/* Records and logs that `graph` now has `name`, in place of `replaced`, which may be NULL. */
void model_set_name(struct graph *graph, const char *name, const struct graph *replaced);

/* Returns the record of `graph`, which stays valid until model_remove_job, or NULL. */
struct model *model_add_job(const struct graph *graph);
/* Accepts NULL. */
void model_remove_job(struct model *model);
/* Counts a run that ended with `status`, and logs a failure that is not the client's doing. */
void model_record_run(struct model *model, const struct error *status, int64_t duration_ns);

/* The streams' trace logs point to labels, so a record is only retired while a trace is recorded.
 * This frees the retired ones, after the logs have been drained. */
void models_free_retired(struct server *server);

#endif
