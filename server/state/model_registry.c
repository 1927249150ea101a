#include "server/state/model_registry.h"

#include <stdlib.h>
#include <string.h>

#include "server/util/log.h"

static constexpr int64_t MIN_FAILURE_LOG_INTERVAL_NS = 10 * SECOND_NS;

static void update_label(struct model *model)
{
    snprintf(model->label, sizeof model->label, "%s:%.*s", *model->name ? model->name : "graph",
             SHORT_VERSION_LENGTH, model->version);
}

enum convd_error model_create(struct tenant *tenant, struct graph *graph, struct error *error)
{
    struct model *model = tenant_allocate(tenant, "a graph", sizeof *model, sizeof *model, error);
    if (!model)
        return error->code;
    *model = (struct model){.tenant = tenant, .graph = graph};
    memcpy(model->version, graph->version, sizeof model->version);
    model->number = ++tenant->server->last_model_number;
    update_label(model);
    list_append(&tenant->models, &model->link);
    graph->owner = model;
    return CONVD_OK;
}

static void retire_if_unused(struct model *model)
{
    if (model->graph || model->job_count > 0)
        return;
    struct server *server = model->tenant->server;
    quota_refund(&model->tenant->account, sizeof *model);
    if (list_is_empty(&server->traces))
        free(model);
    else
        list_append(&server->retired_models, &model->link);
}

void models_free_retired(struct server *server)
{
    for (struct link *link; (link = list_pop_front(&server->retired_models));)
        free(CONTAINER_OF(link, struct model, link));
}

struct graph *model_retain_graph(struct graph *graph, enum model_holder holder)
{
    if (!graph)
        return nullptr;
    ((struct model *)graph->owner)->holder_counts[holder]++;
    return graph_retain(graph);
}

void model_release_graph(struct graph *graph, enum model_holder holder)
{
    if (!graph)
        return;
    struct model *model = graph->owner;
    model->holder_counts[holder]--;
    if (!model->holder_counts[HOLDER_HANDLE] && !model->holder_counts[HOLDER_NAME]) {
        if (*model->name && !model->tenant->server->stopping)
            log_message(LOG_INFO, "tenant %s: unloaded model %s", model->tenant->name,
                        model->label);
        model->tenant->server->model_metrics_row_count -= model->has_metrics_row;
        graph->owner = nullptr;
        model->graph = nullptr;
        list_remove(&model->link);
        retire_if_unused(model);
    }
    graph_release(graph);
}

void model_set_name(struct graph *graph, const char *name, const struct graph *replaced)
{
    struct model *model = graph->owner;
    snprintf(model->name, sizeof model->name, "%s", name);
    update_label(model);
    log_message(LOG_INFO, "tenant %s: serving model %s%s%.*s", model->tenant->name, model->label,
                replaced ? " in place of version " : "", SHORT_VERSION_LENGTH,
                replaced ? replaced->version : "");
}

struct model *model_add_job(const struct graph *graph)
{
    struct model *model = graph ? graph->owner : nullptr;
    if (model)
        model->job_count++;
    return model;
}

void model_remove_job(struct model *model)
{
    if (!model)
        return;
    model->job_count--;
    retire_if_unused(model);
}

void model_record_run(struct model *model, const struct error *status, int64_t duration_ns)
{
    if (!status->code) {
        model->counters.done_count++;
        histogram_record(&model->counters.duration, duration_ns);
        return;
    }
    model->counters.failed_count++;
    int64_t now_ns = clock_get_ns();
    if ((status->code != CONVD_OUT_OF_MEMORY && status->code != CONVD_DEVICE_FAILED) ||
        (model->last_logged_ns && now_ns - model->last_logged_ns < MIN_FAILURE_LOG_INTERVAL_NS))
        return;
    model->last_logged_ns = now_ns;
    log_warning("tenant %s: a run of model %s failed: %s", model->tenant->name, model->label,
                status->message);
}
