#include "client/lib/jobs/introspection.h"

#include <stdlib.h>
#include <string.h>

static int attempt_status(struct rpc_call *call, void *context)
{
    char **json = context;
    Convd__Status status = CONVD__STATUS__INIT;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = CONVD__REQUEST__CALL_STATUS;
    request.status = &status;
    int code = rpc_exchange(call, &request, -1);
    if (!code && !(*json = strdup(call->reply->status_json)))
        return set_no_memory_error();
    return code;
}

int convd_status(convd_client *client, char **json)
{
    *json = nullptr;
    return rpc_perform(client, attempt_status, json);
}

/* Writes the entries of each page to `stream`, separated by commas. */
static int write_pages(struct rpc_call *call, bool list_jobs, FILE *stream)
{
    char cursor[2 * CONVD_NAME_SIZE] = "";
    Convd__List list = CONVD__LIST__INIT;
    list.jobs = list_jobs;
    list.cursor = cursor;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = CONVD__REQUEST__CALL_LIST;
    request.list = &list;
    for (const char *separator = "";;) {
        int code = rpc_exchange(call, &request, -1);
        if (code)
            return code;
        const char *page = call->reply->list_json;
        int entry_bytes = (int)strlen(page) - 2;
        if (entry_bytes < 0)
            return rpc_set_reply_error(call, "list_json");
        if (entry_bytes) {
            if (fprintf(stream, "%s%.*s", separator, entry_bytes, page + 1) < 0)
                return set_no_memory_error();
            separator = ",";
        }
        COPY_TEXT(cursor, call->reply->list_cursor);
        if (!*cursor)
            return CONVD_OK;
    }
}

struct list_request {
    bool list_jobs;
    char **json;
};

static int attempt_list(struct rpc_call *call, void *context)
{
    const struct list_request *list_request = context;
    char *json = nullptr;
    size_t size;
    FILE *stream = open_memstream(&json, &size);
    if (!stream)
        return set_no_memory_error();
    int code = fputc('[', stream) == EOF ? set_no_memory_error()
                                         : write_pages(call, list_request->list_jobs, stream);
    bool is_complete = fputc(']', stream) != EOF;
    if ((fclose(stream) != 0 || !is_complete || !json) && !code)
        code = set_no_memory_error();
    if (code)
        free(json);
    else
        *list_request->json = json;
    return code;
}

int convd_list_names(convd_client *client, char **json)
{
    *json = nullptr;
    return rpc_perform(client, attempt_list, &(struct list_request){.json = json});
}

int convd_list_jobs(convd_client *client, char **json)
{
    *json = nullptr;
    return rpc_perform(client, attempt_list,
                       &(struct list_request){.list_jobs = true, .json = json});
}

struct trace_request {
    bool last;
    char *json;
    int64_t dropped_count;
};

static int attempt_trace(struct rpc_call *call, void *context)
{
    struct trace_request *trace_request = context;
    Convd__Trace trace = CONVD__TRACE__INIT;
    trace.last = trace_request->last;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = CONVD__REQUEST__CALL_TRACE;
    request.trace = &trace;
    int code = rpc_exchange(call, &request, -1);
    if (code)
        return code;
    trace_request->dropped_count = call->reply->trace_dropped;
    return (trace_request->json = strdup(call->reply->trace_json)) ? CONVD_OK
                                                                   : set_no_memory_error();
}

int convd_trace(convd_client *client, bool last, char **json, int64_t *dropped_count)
{
    struct trace_request trace_request = {.last = last};
    int code = rpc_perform(client, attempt_trace, &trace_request);
    *json = trace_request.json;
    *dropped_count = trace_request.dropped_count;
    return code;
}

int decode_plans(const Convd__Reply *reply, struct convd_plans *plans)
{
    plans->plans = calloc(reply->n_plans + 1, sizeof *plans->plans);
    if (!plans->plans)
        return set_no_memory_error();
    plans->count = reply->n_plans;
    for (size_t i = 0; i < reply->n_plans; i++) {
        const Convd__PlanReport *report = reply->plans[i];
        struct convd_plan *plan = &plans->plans[i];
        COPY_TEXT(plan->device, report->device);
        COPY_TEXT(plan->solver, report->solver);
        COPY_TEXT(plan->plan, report->plan);
        COPY_TEXT(plan->reason, report->declined);
        plan->workspace_bytes = report->workspace_bytes;
        plan->estimated_ns = report->estimated_ns;
        plan->measured_ns = report->measured_ns;
        plan->multiply_adds = report->multiply_adds;
        plan->chosen = report->chosen;
        plan->tuned = report->tuned;
        if (i == 0 || plan->chosen)
            COPY_TEXT(plans->device, report->device);
    }
    return CONVD_OK;
}

struct plan_request {
    Convd__Request__CallCase kind;
    bool resident_b, all_plans;
    struct convd_plans *plans;
    struct checked_job checked;
};

static int attempt_plan_request(struct rpc_call *call, void *context)
{
    struct plan_request *plan_request = context;
    struct job_message message;
    Convd__Measure measure = CONVD__MEASURE__INIT;
    measure.job = &message.job;
    measure.resident_b = plan_request->resident_b;
    measure.all_plans = plan_request->all_plans;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = plan_request->kind;
    if (plan_request->kind == CONVD__REQUEST__CALL_EXPLAIN)
        request.explain = &measure;
    else if (plan_request->kind == CONVD__REQUEST__CALL_BENCH)
        request.bench = &measure;
    else
        request.tune = &measure;

    int code = job_encode(call, &plan_request->checked, &message);
    /* The plan depends on the result's strides, which may follow a channels-last input. */
    if (plan_request->checked.spec.out_layout == LAYOUT_ANY) {
        message.job.out_layout = CONVD__LAYOUT__LAYOUT_ANY;
        message.job.resident = true;
    }
    if (code || (code = rpc_exchange(call, &request, -1)))
        return code;
    return decode_plans(call->reply, plan_request->plans);
}

static int request_plans(convd_client *client, Convd__Request__CallCase kind,
                         const struct convd_job *job, bool resident_b, bool all_plans,
                         struct convd_plans *plans)
{
    *plans = (struct convd_plans){};
    struct plan_request plan_request = {
        .kind = kind, .resident_b = resident_b, .all_plans = all_plans, .plans = plans};
    int code = job_check(job, nullptr, &plan_request.checked);
    if (!code)
        code = rpc_perform(client, attempt_plan_request, &plan_request);
    checked_job_free(&plan_request.checked);
    return code;
}

int convd_explain(convd_client *client, const struct convd_job *job, bool resident_b,
                  struct convd_plans *plans)
{
    return request_plans(client, CONVD__REQUEST__CALL_EXPLAIN, job, resident_b, true, plans);
}

int convd_bench(convd_client *client, const struct convd_job *job, bool resident_b,
                struct convd_plans *plans)
{
    return request_plans(client, CONVD__REQUEST__CALL_BENCH, job, resident_b, false, plans);
}

int convd_bench_all(convd_client *client, const struct convd_job *job, bool resident_b,
                    struct convd_plans *plans)
{
    return request_plans(client, CONVD__REQUEST__CALL_BENCH, job, resident_b, true, plans);
}

int convd_tune(convd_client *client, const struct convd_job *job, bool resident_b,
               struct convd_plans *plans)
{
    return request_plans(client, CONVD__REQUEST__CALL_TUNE, job, resident_b, true, plans);
}
