/* A request enumerates a job's candidate plans off the event loop, benchmarks them as internal jobs
 * of its client, and then stores the result and frees its operands off the loop again. */
#include "server/rpc/tuning_handlers.h"

#include <stdlib.h>

#include "engine/graph/tunable_layers.h"
#include "engine/tuning/benchmark.h"
#include "engine/tuning/tuned_plan_lookup.h"
#include "server/jobs/device_selection.h"
#include "server/jobs/server_job.h"
#include "server/jobs/submission.h"
#include "server/rpc/job_decode.h"
#include "server/rpc/plan_encode.h"
#include "server/state/async_work.h"
#include "server/state/handle_table.h"
#include "server/util/log.h"

static constexpr int DEFAULT_BUDGET_MS = 60;
static constexpr int MAX_BUDGET_MS = 10000;
#define ABANDONED_MESSAGE "the measurement request was abandoned"

enum tuning_mode { MODE_EXPLAIN, MODE_BENCH_CHOSEN, MODE_BENCH_ALL, MODE_TUNE };

struct tuning_request {
    enum tuning_mode mode;
    struct client *client;
    struct deferred_reply deferred_reply;
    struct link in_tenant; /* until its candidates have been enumerated */
    struct async_work work;
    struct error status;
    int64_t deadline_ns;

    /* For a graph, `decoded` becomes the job of one layer once that has been found. */
    struct decoded_job decoded;
    struct graph *graph;
    int64_t layer_index;
    struct tunable_layer layer;

    struct device *device;
    struct candidate_list candidates;
    struct synthetic_operands operands;
    struct plan_benchmark benchmark;
    struct server_job *running_job; /* the internal job in progress, or NULL */
};

static void free_request(struct tuning_request *request)
{
    candidate_list_free(&request->candidates);
    decoded_job_free(&request->decoded);
    graph_release(request->graph);
    struct client *client = request->client;
    tenant_deallocate(client->tenant, request, sizeof *request);
    client_release(client);
}

static void attach_store(struct server *server)
{
    for (int i = 0; i < server->device_count; i++)
        attach_tuning_store(server->tuning_store, server->devices[i]);
}

static bool is_past_last_layer(const struct tuning_request *request)
{
    return request->graph && request->layer.node == NO_NODE;
}

static void send_candidates(struct tuning_request *request)
{
    Convd__Layer layer = CONVD__LAYER__INIT;
    if (request->graph) {
        layer.name = (char *)request->graph->nodes[request->layer.node].name;
        layer.operation = request->layer.label;
        layer.n_shape = (size_t)request->decoded.result.rank;
        layer.shape = request->decoded.result.shape;
    }
    reply_with_candidates(&request->deferred_reply, &request->candidates, request->device,
                          &request->decoded.problem, request->mode == MODE_EXPLAIN,
                          request->graph ? &layer : nullptr);
}

static void send_reply_and_free(struct async_work *work)
{
    struct tuning_request *request = CONTAINER_OF(work, struct tuning_request, work);
    if (request->status.code)
        deferred_reply_send_error(&request->deferred_reply, &request->status);
    else if (is_past_last_layer(request))
        deferred_reply_send(&request->deferred_reply, &(Convd__Reply)CONVD__REPLY__INIT);
    else
        send_candidates(request);
    free_request(request);
}

static void finish_benchmark(struct async_work *work)
{
    struct tuning_request *request = CONTAINER_OF(work, struct tuning_request, work);
    synthetic_operands_free(&request->operands);
    if (request->mode != MODE_TUNE || request->status.code)
        return;
    struct candidate_list *list = &request->candidates;
    list->chosen_index = candidate_list_find_fastest(list);
    list->chosen_is_tuned = true;
    const struct candidate *fastest = &list->candidates[list->chosen_index];
    struct error error;
    if (store_tuned_plan(work->server->tuning_store, fastest->plan, fastest->measured_ns, &error))
        request->status = error;
    else
        attach_store(work->server);
}

static void on_run_completed(struct server_job *job);

/* Submits the benchmark's next run. Returns false if the benchmark is complete or has failed. */
static bool start_run(struct tuning_request *request)
{
    struct error *status = &request->status;
    struct job next = {};
    if (!deferred_reply_is_pending(&request->deferred_reply))
        error_set(status, CONVD_CANCELLED, ABANDONED_MESSAGE);
    if (status->code || !plan_benchmark_next_job(&request->benchmark, &next) ||
        submit_internal_job(request->client, &next, on_run_completed, request,
                            &request->running_job, status))
        return false;
    request->running_job->deadline_ns = request->deadline_ns;
    if (request->deadline_ns)
        timer_schedule(&request->client->server->timers, &request->running_job->deadline,
                       request->deadline_ns);
    return true;
}

static void run_next_or_finish(struct tuning_request *request)
{
    if (!start_run(request))
        async_work_start(&request->work, request->client->server, finish_benchmark,
                         send_reply_and_free);
}

static void on_run_completed(struct server_job *job)
{
    struct tuning_request *request = job->owner;
    enum convd_error code = job->status.code;
    if (code && code != CONVD_QUOTA_EXCEEDED && code != CONVD_OUT_OF_MEMORY)
        code = CONVD_CANCELLED;
    if (plan_benchmark_record_result(&request->benchmark, code, job->engine_job.kernel_ns))
        request->status = job->status;
    request->running_job = nullptr;
    run_next_or_finish(request);
}

/* Replaces the graph's job by that of the requested layer. Returns false if there is none. */
static bool select_layer(struct tuning_request *request)
{
    struct decoded_job *job = &request->decoded;
    struct error error;
    if (graph_check_job(job->graph, &job->graph_operands, &(bool){}, &error) ||
        graph_find_tunable_layer(
            job->graph, job->device ? job->device : request->client->server->devices[0],
            &job->graph_operands, request->layer_index, &request->layer, &error))
        request->status = error;
    if (request->status.code || is_past_last_layer(request))
        return false;
    decoded_job_free(job);
    *job = (struct decoded_job){.spec = request->layer.spec,
                                .problem = request->layer.problem,
                                .result = request->layer.spec.operand[SLOT_OUT],
                                .options = job->options,
                                .device = job->device};
    return true;
}

static void enumerate_candidates(struct async_work *work)
{
    struct tuning_request *request = CONTAINER_OF(work, struct tuning_request, work);
    const struct decoded_job *job = &request->decoded;
    if (request->graph && !select_layer(request))
        return;
    struct plan *plan;
    enum convd_error code = select_job_plan(work->server, job, true, &plan, &request->status);
    if (code && (code != CONVD_UNSUPPORTED || request->mode != MODE_EXPLAIN))
        return;
    request->status.code = CONVD_OK;
    request->device = plan ? plan->device : job->device ? job->device : work->server->devices[0];
    plan_release(plan);

    struct error error;
    code = (request->mode == MODE_BENCH_CHOSEN ? candidate_list_collect_chosen
                                               : candidate_list_collect_all)(
        &request->candidates, request->device, &job->problem, &job->options, &error);
    if (!code && request->mode != MODE_EXPLAIN && request->candidates.chosen_index < 0)
        code = error_set(&error, CONVD_UNSUPPORTED,
                         "the job's solver was disabled during the request");
    if (!code && request->mode != MODE_EXPLAIN)
        code = synthetic_operands_create(&request->operands, request->device, &job->spec,
                                         &job->result, &request->client->tenant->account, &error);
    if (code)
        request->status = error;
}

static void dequeue_request(struct tuning_request *request)
{
    list_remove(&request->in_tenant);
    client_adjust_job_count(request->client, -1);
}

static void after_enumeration(struct async_work *work);

/* A tenant's enumerations run one at a time, so that it cannot occupy the whole thread pool. */
static void start_next_enumeration(struct tenant *tenant)
{
    if (!list_is_empty(&tenant->tuning_requests))
        async_work_start(
            &CONTAINER_OF(tenant->tuning_requests.next, struct tuning_request, in_tenant)->work,
            tenant->server, enumerate_candidates, after_enumeration);
}

static void after_enumeration(struct async_work *work)
{
    struct tuning_request *request = CONTAINER_OF(work, struct tuning_request, work);
    struct tenant *tenant = request->client->tenant;
    dequeue_request(request);
    start_next_enumeration(tenant);
    if (request->status.code == CONVD_QUOTA_EXCEEDED)
        tenant_set_memory_error(tenant, "a benchmark operand", request->operands.last_operand_bytes,
                                &request->status);
    if (request->mode == MODE_EXPLAIN || is_past_last_layer(request))
        send_reply_and_free(work);
    else
        run_next_or_finish(request);
}

/* Work on the thread pool cannot be cancelled, so such a request checks for abandonment when the
 * work completes. */
static void on_abandoned(struct deferred_reply *deferred_reply)
{
    struct tuning_request *request =
        CONTAINER_OF(deferred_reply, struct tuning_request, deferred_reply);
    if (request->running_job) {
        server_job_abort(request->running_job, CONVD_CANCELLED, ABANDONED_MESSAGE);
    } else if (list_is_member(&request->in_tenant) &&
               request->client->tenant->tuning_requests.next != &request->in_tenant) {
        dequeue_request(request);
        free_request(request);
    }
}

/* Decodes a graph's job with one absent operand for each output. */
static enum convd_error decode_graph_measure(struct request_context *context, Convd__Job message,
                                             struct decoded_job *job)
{
    struct graph *graph;
    if (handle_find_graph(context->client, message.graph, "the job", &graph, &context->error))
        return context->error.code;
    if (graph->segment_count)
        return SET_ERROR(&context->error, CONVD_UNSUPPORTED,
                         "the model's shapes depend on its inputs' values, so its layers cannot be "
                         "tuned together; tune them as single jobs");
    Convd__Operand absent = CONVD__OPERAND__INIT, *outputs[GRAPH_MAX_OUTPUTS];
    for (int i = 0; i < graph->output_count; i++)
        outputs[i] = &absent;
    message.n_outputs = (size_t)graph->output_count;
    message.outputs = outputs;
    return decode_job(context->client, &message, false, job, &context->error);
}

static enum convd_error decode_measure(struct request_context *context,
                                       const Convd__Measure *measure, struct decoded_job *job)
{
    struct error *error = &context->error;
    if (check_job_limit(context->client, error))
        return error->code;
    if (measure->budget_ms > MAX_BUDGET_MS)
        return SET_ERROR(error, CONVD_INVALID_ARGUMENT, "budget_ms is %u, but the limit is %d",
                         measure->budget_ms, MAX_BUDGET_MS);
    if (measure->job && measure->job->operation == CONVD__OPERATION__OPERATION_GRAPH)
        return decode_graph_measure(context, *measure->job, job);
    if (decode_job(context->client, measure->job, measure->resident_b, job, error))
        return error->code;

    /* An upload would make B dense, whatever its strides are now. */
    struct tensor_desc *b = &job->spec.operand[SLOT_B];
    if (measure->resident_b && b->dtype != DTYPE_NONE && !job->source[SLOT_B].tensor &&
        (tensor_desc_make_dense(b, "b", error) ||
         problem_from_spec(&job->spec, &job->problem, &job->result, error)))
        return error->code;
    /* The message and its tensors may be freed before the request completes. */
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        job->source[slot] = (struct operand_source){.message = nullptr};
    return CONVD_OK;
}

static enum convd_error check_may_tune(struct request_context *context,
                                       const struct plan_options *options)
{
    if (!connection_is_administrator(context->destination.connection))
        return SET_ERROR(
            &context->error, CONVD_PERMISSION_DENIED,
            "tuning changes every tenant's plans, so only an administrator (root or the "
            "daemon's user, on its local socket) may tune; convctl bench --all-plans "
            "measures the same plans and stores nothing");
    if (options->forced[0] || options->direct || options->workspace_limit)
        return SET_ERROR(&context->error, CONVD_INVALID_ARGUMENT,
                         "a tuned choice serves every tenant, so tune takes no forced solver, "
                         "workspace limit or `direct` option");
    struct error error;
    return tuning_store_check_open(context->server->tuning_store, &error)
               ? (context->error = error).code
               : CONVD_OK;
}

static enum convd_error start_tuning_request(struct request_context *context,
                                             const Convd__Measure *measure, enum tuning_mode mode)
{
    struct tenant *tenant = context->tenant;
    struct decoded_job job;
    if (decode_measure(context, measure, &job))
        return context->error.code;
    struct tuning_request *request = mode == MODE_TUNE && check_may_tune(context, &job.options)
                                         ? nullptr
                                         : tenant_allocate(tenant, "a measurement", sizeof *request,
                                                           sizeof *request, &context->error);
    if (!request) {
        decoded_job_free(&job);
        return context->error.code;
    }

    int64_t budget_ms = measure->budget_ms ? measure->budget_ms : DEFAULT_BUDGET_MS;
    *request =
        (struct tuning_request){.mode = mode,
                                .client = client_retain(context->client),
                                .deadline_ns = compute_deadline(measure->job, clock_get_ns()),
                                .decoded = job,
                                .graph = job.graph ? graph_retain(job.graph) : nullptr,
                                .layer_index = measure->layer,
                                .benchmark = {.list = &request->candidates,
                                              .operands = &request->operands,
                                              .budget_ns = budget_ms * MILLISECOND_NS}};
    request_defer_reply(context, &request->deferred_reply, on_abandoned);
    client_adjust_job_count(context->client, 1);
    list_append(&tenant->tuning_requests, &request->in_tenant);
    if (tenant->tuning_requests.next == &request->in_tenant)
        start_next_enumeration(tenant);
    return CONVD_OK;
}

enum convd_error handle_explain(struct request_context *context)
{
    return start_tuning_request(context, context->request->explain, MODE_EXPLAIN);
}

enum convd_error handle_bench(struct request_context *context)
{
    const Convd__Measure *measure = context->request->bench;
    return start_tuning_request(context, measure,
                                measure->all_plans ? MODE_BENCH_ALL : MODE_BENCH_CHOSEN);
}

enum convd_error handle_tune(struct request_context *context)
{
    return start_tuning_request(context, context->request->tune, MODE_TUNE);
}

enum convd_error tuning_handlers_open_store(struct server *server, struct error *error)
{
    const char *cache_dir = server->config->cache_dir;
    struct error warning;
    server->tuning_store = tuning_store_open(*cache_dir ? cache_dir : nullptr, &warning);
    if (warning.code)
        log_warning("%s", warning.message);
    if (!server->tuning_store)
        return SET_NO_MEMORY_ERROR(error);
    attach_store(server);
    return CONVD_OK;
}

void tuning_handlers_close_store(struct server *server)
{
    tuning_store_close(server->tuning_store);
}
