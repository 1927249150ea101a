#include "server/rpc/status_handlers.h"

#include <cjson/cJSON.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine/graph/memory_usage.h"
#include "engine/host_memory_pool.h"
#include "server/jobs/scheduler.h"
#include "server/jobs/server_job.h"
#include "server/monitoring/health.h"
#include "server/state/model_registry.h"
#include "server/state/name_registry.h"

/* These keep the reply within one message. They are also the sizes of the pages of `list`. */
static constexpr int MAX_LISTED_TENANTS = 1000;
static constexpr int MAX_LISTED_JOBS = 1000;
static constexpr int MAX_LISTED_NAMES = 3000;
static constexpr int MAX_LISTED_MODELS = 256;

/* cJSON ignores a NULL parent, so one flag records every failed allocation. */
struct report {
    bool failed, truncated;
    cJSON *tenants, *jobs, *names, *models;
    int tenant_count, job_count, name_count, model_count;
    const struct tenant *tenant; /* the one being listed */
};

static cJSON *check_allocation(struct report *report, cJSON *item)
{
    report->failed |= !item;
    return item;
}

static void add_number(struct report *report, cJSON *object, const char *key, int64_t value)
{
    check_allocation(report, cJSON_AddNumberToObject(object, key, (double)value));
}

static void add_string(struct report *report, cJSON *object, const char *key, const char *value)
{
    check_allocation(report, cJSON_AddStringToObject(object, key, value));
}

static void add_boolean(struct report *report, cJSON *object, const char *key, bool value)
{
    check_allocation(report, cJSON_AddBoolToObject(object, key, value));
}

static cJSON *append_item(struct report *report, cJSON *array, cJSON *item)
{
    if (cJSON_AddItemToArray(array, item))
        return item;
    cJSON_Delete(item);
    return check_allocation(report, nullptr);
}

static bool reserve_entry(struct report *report, int *count, int limit)
{
    report->truncated |= *count == limit;
    return *count < limit && ++*count;
}

static void add_model_state(struct report *report, cJSON *entry, const struct model *model,
                            bool includes_memory)
{
    add_number(report, entry, "nodes", model->graph->node_count);
    add_number(report, entry, "bytes", model->graph->constant_bytes);
    add_string(report, entry, "version", model->version);
    add_number(report, entry, "holders", model->holder_counts[HOLDER_HANDLE]);
    if (!includes_memory)
        return;
    struct graph_memory_usage usage = graph_get_memory_usage(model->graph);
    add_number(report, entry, "memory", usage.charged_bytes + (int64_t)sizeof *model);
    add_number(report, entry, "gpu_memory", usage.gpu_bytes);
}

static void list_model(struct report *report, const struct model *model)
{
    if (!reserve_entry(report, &report->model_count, MAX_LISTED_MODELS))
        return;
    const struct model_counters *counters = &model->counters;
    cJSON *entry = append_item(report, report->models, cJSON_CreateObject());
    add_number(report, entry, "id", model->number);
    add_string(report, entry, "name", model->name);
    add_string(report, entry, "tenant", model->tenant->name);
    add_boolean(report, entry, "current", model->holder_counts[HOLDER_NAME] > 0);
    add_model_state(report, entry, model, true);
    add_number(report, entry, "runs_done", counters->done_count);
    add_number(report, entry, "runs_failed", counters->failed_count);
    add_number(report, entry, "device_us", counters->device_ns / 1000);
    cJSON *batches = check_allocation(report, cJSON_AddArrayToObject(entry, "batches"));
    for (int size = 2; size <= MAX_BATCH_SIZE; size++) {
        if (!counters->batch_counts[size])
            continue;
        cJSON *batch = append_item(report, batches, cJSON_CreateObject());
        add_number(report, batch, "size", size);
        add_number(report, batch, "count", counters->batch_counts[size]);
    }
}

static void list_name(struct report *report, const struct name_entry *name)
{
    cJSON *entry = append_item(report, report->names, cJSON_CreateObject());
    add_string(report, entry, "name", name->text);
    add_string(report, entry, "tenant", report->tenant->name);
    add_boolean(report, entry, "shared", name->shared);
    const struct graph *graph = name->value.graph;
    add_string(report, entry, "kind", graph ? "graph" : "tensor");
    if (graph) {
        /* The status has the memory in its `models`. */
        add_model_state(report, entry, graph->owner, !report->models);
        return;
    }
    const struct tensor_desc *array = &name->value.tensor->array;
    add_string(report, entry, "dtype", dtype_get_name(array->dtype));
    cJSON *shape = check_allocation(report, cJSON_AddArrayToObject(entry, "shape"));
    for (int axis = 0; axis < array->rank; axis++)
        append_item(report, shape, cJSON_CreateNumber((double)array->shape[axis]));
    add_number(report, entry, "bytes", tensor_desc_get_span(array).end);
}

/* Lists the names of `report->tenant` that sort after `last`, as far as they fit. Returns the last
 * one listed, or else `last`. */
static const char *list_names_after(struct report *report, const char *last)
{
    for (const struct name_entry *name;
         (name = names_find_next(report->tenant, last)) &&
         reserve_entry(report, &report->name_count, MAX_LISTED_NAMES);
         last = name->text)
        list_name(report, name);
    return last;
}

static void list_job(struct report *report, const struct server_job *job)
{
    static const char *const states[] = {[JOB_PLANNING] = "planning", [JOB_BLOCKED] = "blocked",
                                         [JOB_QUEUED] = "queued",     [JOB_RUNNING] = "running",
                                         [JOB_ABORTING] = "ending",   [JOB_COMPLETED] = "ended"};
    if (!reserve_entry(report, &report->job_count, MAX_LISTED_JOBS))
        return;
    const struct plan *plan = job->engine_job.plan;
    cJSON *entry = append_item(report, report->jobs, cJSON_CreateObject());
    add_string(report, entry, "tenant", report->tenant->name);
    add_string(report, entry, "state", states[job->state]);
    add_string(report, entry, "device", plan ? plan->device->name : "");
    add_string(report, entry, "plan", plan ? plan->name : "");
    add_string(report, entry, "model", job->model ? job->model->name : "");
    add_string(report, entry, "version", job->model ? job->model->version : "");
    add_number(report, entry, "priority", job->priority);
    add_number(report, entry, "age_ms", (clock_get_ns() - job->arrival_ns) / MILLISECOND_NS);
}

static void list_tenant(struct report *report, const struct tenant *tenant)
{
    if (!reserve_entry(report, &report->tenant_count, MAX_LISTED_TENANTS))
        return;
    report->tenant = tenant;
    cJSON *entry = append_item(report, report->tenants, cJSON_CreateObject());
    add_string(report, entry, "name", tenant->name);
    add_number(report, entry, "memory", tenant->account.used_bytes);
    add_number(report, entry, "jobs", tenant->job_count);
    add_number(report, entry, "connections", tenant->connection_count);
    add_number(report, entry, "arenas", tenant->arena_count);
    struct job_counters total =
        tenant_counters_sum_devices(&tenant->counters, tenant->server->device_count);
    add_number(report, entry, "jobs_done", total.completed_counts[CONVD_OK]);
    add_number(report, entry, "device_us", total.device_ns / 1000);
    cJSON *limits = check_allocation(report, cJSON_AddObjectToObject(entry, "limits"));
    add_number(report, limits, "memory", tenant->limits.memory);
    add_number(report, limits, "jobs", tenant->limits.jobs);
    add_number(report, limits, "connections", tenant->limits.connections);
    add_number(report, limits, "arenas", tenant->limits.arenas);
    add_number(report, limits, "weight", tenant->limits.weight);

    LIST_EACH (job, &tenant->unfinished_jobs)
        list_job(report, CONTAINER_OF(job, struct server_job, in_tenant));
    list_names_after(report, "");
    LIST_EACH (model, &tenant->models)
        list_model(report, CONTAINER_OF(model, struct model, link));
}

static void list_streams(struct report *report, cJSON *entry, const struct device *device)
{
    cJSON *streams = check_allocation(report, cJSON_AddArrayToObject(entry, "streams"));
    for (int i = 0; i < device->stream_count; i++) {
        cJSON *stream = append_item(report, streams, cJSON_CreateObject());
        add_string(report, stream, "name", device->stream_stats[i].name);
        add_number(report, stream, "busy_us", device->stream_stats[i].busy_ns / 1000);
    }
}

static void list_devices(struct report *report, cJSON *root, const struct server *server)
{
    cJSON *devices = check_allocation(report, cJSON_AddArrayToObject(root, "devices"));
    for (int i = 0; i < server->device_count; i++) {
        struct device *device = server->devices[i];
        struct device_usage usage = device->ops->get_usage(device);
        cJSON *entry = append_item(report, devices, cJSON_CreateObject());
        add_string(report, entry, "name", device->name);
        add_string(report, entry, "model", device->model);
        struct health health = health_get_for_device(server, i);
        add_string(report, entry, "health", health_get_state_name(health.state));
        add_number(report, entry, "stalled_ms", health.stalled_ns / MILLISECOND_NS);
        add_number(report, entry, "running", server->schedulers[i].running_count);
        add_number(report, entry, "queued", scheduler_get_queued_count(&server->schedulers[i]));
        add_number(report, entry, "lanes", device->worker_count);
        add_number(report, entry, "memory_bytes", device->memory_bytes);
        add_number(report, entry, "used_bytes", usage.used_bytes);
        add_number(report, entry, "pooled_bytes", usage.pooled_bytes);
        list_streams(report, entry, device);
    }
}

static bool is_visible(const struct request_context *context, const struct tenant *tenant)
{
    return tenant == context->tenant ||
           connection_is_administrator(context->destination.connection);
}

static void build_status(struct report *report, cJSON *root, const struct request_context *context)
{
    struct server *server = context->server;
    for (int i = 0; i < server->device_count; i++)
        scheduler_update_accounting(&server->schedulers[i]);
    bool is_administrator = connection_is_administrator(context->destination.connection);
    int64_t client_bytes = 0;
    struct tenant_counters all_counters = {};
    LIST_EACH (link, &server->tenants) {
        const struct tenant *tenant = CONTAINER_OF(link, struct tenant, link);
        client_bytes += tenant->account.used_bytes;
        if (tenant->was_active)
            tenant_counters_add(&all_counters, &tenant->counters, server->device_count);
    }
    struct job_counters total = tenant_counters_sum_devices(&all_counters, server->device_count);

    add_string(report, root, "version", CONVD_VERSION);
    struct error health_error;
    bool is_healthy = health_check_service(server, &health_error) == CONVD_OK;
    add_boolean(report, root, "healthy", is_healthy);
    if (!is_healthy)
        add_string(report, root, "problem", health_error.message);
    add_number(report, root, "uptime_s", (clock_get_ns() - server->started_ns) / SECOND_NS);
    add_number(report, root, "clients", server->client_count);
    add_number(report, root, "client_bytes", client_bytes);
    struct host_budget host = host_budget_get();
    add_number(report, root, "host_budget_bytes", host.limit_bytes);
    add_number(report, root, "host_used_bytes", host.used_bytes);
    add_number(report, root, "cache_evictions", cache_get_eviction_count());
    add_number(report, root, "jobs_done", total.completed_counts[CONVD_OK]);
    add_number(report, root, "jobs_failed", job_counters_count_failures(&total));
    add_number(report, root, "jobs_merged", total.batched_job_count);
    add_number(report, root, "jobs_unfinished", server->unfinished_job_count);
    add_string(report, root, "tenant", context->tenant->name);
    add_boolean(report, root, "administrator", is_administrator);
    list_devices(report, root, server);

    report->tenants = check_allocation(report, cJSON_AddArrayToObject(root, "tenants"));
    report->jobs = check_allocation(report, cJSON_AddArrayToObject(root, "jobs"));
    report->names = check_allocation(report, cJSON_AddArrayToObject(root, "names"));
    report->models = check_allocation(report, cJSON_AddArrayToObject(root, "models"));
    LIST_EACH (link, &server->tenants) {
        const struct tenant *tenant = CONTAINER_OF(link, struct tenant, link);
        if (is_visible(context, tenant))
            list_tenant(report, tenant);
    }
    add_boolean(report, root, "truncated", report->truncated);
}

enum convd_error handle_status(struct request_context *context)
{
    if (context->server->stopping)
        return SET_ERROR(&context->error, CONVD_UNAVAILABLE, "the daemon is stopping%s",
                         context->server->device_lost ? ", because a device is lost" : "");
    struct report report = {.failed = false};
    cJSON *root = cJSON_CreateObject();
    build_status(&report, root, context);
    Convd__Reply reply = CONVD__REPLY__INIT;
    reply.status_json = report.failed ? nullptr : cJSON_PrintUnformatted(root);
    cJSON_Delete(root);
    if (!reply.status_json)
        return SET_NO_MEMORY_ERROR(&context->error);
    request_send_reply(context, &reply);
    cJSON_free(reply.status_json);
    return CONVD_OK;
}

/* A position in a listing, encoded as "NUMBER/TEXT". */
struct cursor {
    uint64_t number;
    const char *text;
};

/* Lists names from `cursor`, which has a tenant's index and its last listed name. The index is
 * stable because tenants are never removed. */
static void list_page_of_names(struct report *report, const struct request_context *context,
                               struct cursor *cursor)
{
    uint64_t index = 0;
    LIST_EACH (link, &context->server->tenants) {
        report->tenant = CONTAINER_OF(link, struct tenant, link);
        if (!is_visible(context, report->tenant) || index++ < cursor->number)
            continue;
        cursor->text = list_names_after(report, cursor->text);
        if (report->truncated)
            return;
        *cursor = (struct cursor){index, ""};
    }
}

static int compare_job_numbers(const void *left, const void *right)
{
    uint64_t a = (*(const struct server_job *const *)left)->engine_job.label.number;
    uint64_t b = (*(const struct server_job *const *)right)->engine_job.label.number;
    return (a > b) - (a < b);
}

/* Counts the visible unfinished jobs after job `number`, and stores them unless `jobs` is NULL. */
static size_t collect_jobs(const struct request_context *context, uint64_t number,
                           const struct server_job **jobs)
{
    size_t count = 0;
    LIST_EACH (link, &context->server->tenants) {
        const struct tenant *tenant = CONTAINER_OF(link, struct tenant, link);
        if (!is_visible(context, tenant))
            continue;
        LIST_EACH (in_tenant, &tenant->unfinished_jobs) {
            const struct server_job *job = CONTAINER_OF(in_tenant, struct server_job, in_tenant);
            bool is_later = (uint64_t)job->engine_job.label.number > number;
            if (is_later && jobs)
                jobs[count] = job;
            count += is_later;
        }
    }
    return count;
}

/* Lists jobs from `cursor`, which has the number of the last listed job. */
static void list_page_of_jobs(struct report *report, const struct request_context *context,
                              struct cursor *cursor)
{
    size_t count = collect_jobs(context, cursor->number, nullptr);
    const struct server_job **jobs = calloc(count + 1, sizeof(struct server_job *));
    if (!jobs) {
        report->failed = true;
        return;
    }
    collect_jobs(context, cursor->number, jobs);
    qsort(jobs, count, sizeof(struct server_job *), compare_job_numbers);
    for (size_t i = 0; i < count && !report->truncated; i++) {
        report->tenant = jobs[i]->client->tenant;
        list_job(report, jobs[i]);
        if (!report->truncated)
            *cursor = (struct cursor){jobs[i]->engine_job.label.number, ""};
    }
    free(jobs);
}

enum convd_error handle_list(struct request_context *context)
{
    const Convd__List *list = context->request->list;
    char *separator, next_cursor[CONVD__CONSTANT__MAX_NAME_BYTES + 32];
    struct cursor cursor = {.number = strtoull(list->cursor, &separator, 10)};
    if (*list->cursor && *separator != '/')
        return SET_INVALID_ERROR(&context->error,
                                 "the cursor is not from an earlier reply to list");
    cursor.text = *separator ? separator + 1 : "";

    cJSON *page = cJSON_CreateArray();
    struct report report = {.jobs = page, .names = page};
    (list->jobs ? list_page_of_jobs : list_page_of_names)(&report, context, &cursor);
    Convd__Reply reply = CONVD__REPLY__INIT;
    reply.list_json = report.failed ? nullptr : cJSON_PrintUnformatted(page);
    cJSON_Delete(page);
    if (!reply.list_json)
        return SET_NO_MEMORY_ERROR(&context->error);
    snprintf(next_cursor, sizeof next_cursor, "%" PRIu64 "/%s", cursor.number, cursor.text);
    reply.list_cursor = report.truncated ? next_cursor : "";
    request_send_reply(context, &reply);
    cJSON_free(reply.list_json);
    return CONVD_OK;
}

enum convd_error handle_hello(struct request_context *context)
{
    const struct server *server = context->server;
    char *devices[MAX_DEVICES];
    for (int i = 0; i < server->device_count; i++)
        devices[i] = server->devices[i]->name;

    Convd__Welcome welcome = CONVD__WELCOME__INIT;
    welcome.daemon_version = CONVD_VERSION;
    welcome.tenant = context->tenant->name;
    welcome.n_devices = server->device_count;
    welcome.devices = devices;
    if (context->client->key.remote)
        welcome.lease_ms = (uint32_t)(client_get_lease_ns(server) / MILLISECOND_NS);
    Convd__Reply reply = CONVD__REPLY__INIT;
    reply.welcome = &welcome;
    request_send_reply(context, &reply);
    return CONVD_OK;
}
