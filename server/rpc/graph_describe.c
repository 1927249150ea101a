#include "server/rpc/graph_describe.h"

#include <stdlib.h>

#include "engine/scalar_convert.h"
#include "server/jobs/graph_compilation.h"
#include "server/jobs/server_job.h"
#include "server/jobs/submission.h"
#include "server/rpc/graph_create.h"
#include "server/state/handle_table.h"

#define ABANDONED_MESSAGE "the describe_graph request was abandoned"
static constexpr int64_t TIMING_BUDGET_NS = 300 * MILLISECOND_NS;
static constexpr int MIN_RUN_COUNT = 2;
static constexpr int MAX_RUN_COUNT = 30;

struct describe_request {
    struct client *client;
    struct deferred_reply deferred_reply;
    struct async_work work;
    struct graph_compilation compilation;
    struct error status;
    uint64_t handle;
    bool lists_layers, times_layers;

    struct graph *graph;
    struct decoded_job decoded; /* for the graph, or for its first segment */
    struct plan *plan;

    struct job timed_job; /* with synthetic operands */
    int64_t operand_bytes;
    double *layer_ns;
    struct server_job *running_job; /* the internal job in progress, or NULL */
    int run_count;
    int64_t spent_ns;
};

static void free_operands(struct async_work *work)
{
    struct describe_request *request = CONTAINER_OF(work, struct describe_request, work);
    struct job_operand *operands = request->timed_job.graph_operands;
    for (int i = 0; operands && i < operand_list_count(&request->decoded.graph_operands); i++)
        free(operands[i].host);
    free(operands);
}

static void free_request(struct async_work *work)
{
    struct describe_request *request = CONTAINER_OF(work, struct describe_request, work);
    plan_release(request->timed_job.plan);
    plan_release(request->plan);
    graph_release(request->graph);
    decoded_job_free(&request->decoded);
    free(request->layer_ns);
    struct client *client = request->client;
    tenant_deallocate(client->tenant, request, (int64_t)sizeof *request + request->operand_bytes);
    client_release(client);
}

static void release_request(struct describe_request *request)
{
    if (request->times_layers)
        async_work_start(&request->work, request->client->server, free_operands, free_request);
    else
        free_request(&request->work);
}

static void encode_layer(Convd__Layer *layer, const struct graph *graph,
                         const struct compiled_layer *report)
{
    *layer = (Convd__Layer)CONVD__LAYER__INIT;
    layer->name = (char *)graph->nodes[report->node].name;
    layer->operation = (char *)report->label;
    layer->plan = report->plan->name;
    layer->n_shape = (size_t)report->rank;
    layer->shape = (int64_t *)report->shape;
    layer->multiply_adds = report->multiply_adds;
    layer->estimated_ns = report->cost_ns;
}

static void reply_with_layers(struct describe_request *request, Convd__Reply *reply)
{
    int count;
    const struct compiled_layer *reports = graph_plan_get_layers(request->plan, &count);
    Convd__Layer *layers = calloc((size_t)count + 1, sizeof *layers);
    Convd__Layer **list = calloc((size_t)count + 1, sizeof(Convd__Layer *));
    for (int i = 0; layers && list && i < count; i++) {
        encode_layer(list[i] = &layers[i], request->decoded.graph, &reports[i]);
        layers[i].measured_ns = request->layer_ns ? request->layer_ns[i] : 0;
    }
    reply->graph->n_layers = (size_t)count;
    reply->graph->layers = list;
    if (!layers || !list)
        (void)SET_NO_MEMORY_ERROR(&request->status);
    else if (convd__reply__get_packed_size(reply) > CONVD__CONSTANT__MAX_INLINE_BYTES)
        error_set(&request->status, CONVD_UNSUPPORTED,
                  "the description of %d layers exceeds the reply limit of %d bytes", count,
                  CONVD__CONSTANT__MAX_INLINE_BYTES);
    else
        deferred_reply_send(&request->deferred_reply, reply);
    free(layers);
    free(list);
}

static void reply_with_description(struct describe_request *request)
{
    struct graph_message message;
    Convd__Reply reply = CONVD__REPLY__INIT;
    reply.graph = encode_graph(&message, request->graph, request->handle);
    reply.graph->device = request->plan->device->name;
    reply.graph->workspace_bytes = plan_get_job_bytes(request->plan);
    const struct tensor_desc *outputs = graph_plan_get_outputs(request->plan);
    for (size_t i = 0; !request->graph->segment_count && i < reply.graph->n_outputs; i++) {
        reply.graph->outputs[i]->dtype = (Convd__Dtype)outputs[i].dtype;
        reply.graph->outputs[i]->unknown_rank = false;
        reply.graph->outputs[i]->n_shape = (size_t)outputs[i].rank;
        reply.graph->outputs[i]->shape = (int64_t *)outputs[i].shape;
    }
    if (request->lists_layers)
        reply_with_layers(request, &reply);
    else
        deferred_reply_send(&request->deferred_reply, &reply);
}

static bool needs_another_run(const struct describe_request *request)
{
    return request->times_layers && !request->status.code &&
           deferred_reply_is_pending(&request->deferred_reply) &&
           request->run_count < MAX_RUN_COUNT &&
           (request->run_count < MIN_RUN_COUNT || request->spent_ns < TIMING_BUDGET_NS);
}

static void on_run_completed(struct server_job *job);

static void run_next_or_reply(struct describe_request *request)
{
    if (needs_another_run(request) &&
        !submit_internal_job(request->client, &request->timed_job, on_run_completed, request,
                             &request->running_job, &request->status))
        return;
    if (!request->status.code)
        reply_with_description(request);
    if (request->status.code)
        deferred_reply_send_error(&request->deferred_reply, &request->status);
    release_request(request);
}

static void on_run_completed(struct server_job *job)
{
    struct describe_request *request = job->owner;
    request->status = job->status;
    request->running_job = nullptr;
    request->run_count++;
    request->spent_ns += job->engine_job.kernel_ns;
    run_next_or_reply(request);
}

static bool generate_operands(struct describe_request *request)
{
    const struct operand_list *list = &request->decoded.graph_operands;
    struct job_operand *operands = request->timed_job.graph_operands =
        calloc((size_t)operand_list_count(list), sizeof *operands);
    if (!operands)
        return false;
    for (int index = 0; index < operand_list_count(list); index++) {
        int64_t count = tensor_desc_count_elements(&list->arrays[index]);
        enum dtype dtype = list->arrays[index].dtype;
        void *values = operands[index].host =
            calloc((size_t)count + 1, (size_t)dtype_get_size(dtype));
        if (!values)
            return false;
        /* Integers stay 0, which is a valid index. */
        for (int64_t i = 0; (dtype == DTYPE_F32 || dtype_is_half(dtype)) && i < count; i++)
            element_store_float(dtype, values, i, (float)(i * 37 % 101 + 1) / 101);
    }
    return true;
}

static bool create_timed_plan(struct describe_request *request)
{
    int layer_count;
    graph_plan_get_layers(request->plan, &layer_count);
    return (request->layer_ns = calloc((size_t)layer_count + 1, sizeof *request->layer_ns)) &&
           (request->timed_job.plan = graph_plan_create_profiled(request->plan, request->layer_ns));
}

static void create_timed_job(struct async_work *work)
{
    struct describe_request *request = CONTAINER_OF(work, struct describe_request, work);
    if (!generate_operands(request) || !create_timed_plan(request))
        (void)SET_NO_MEMORY_ERROR(&request->status);
}

static void finish_preparation(struct async_work *work)
{
    struct describe_request *request = CONTAINER_OF(work, struct describe_request, work);
    client_adjust_job_count(request->client, -1);
    run_next_or_reply(request);
}

static enum convd_error charge_operands(struct describe_request *request)
{
    const struct operand_list *operands = &request->decoded.graph_operands;
    int64_t bytes = 0;
    for (int i = 0; i < operand_list_count(operands); i++)
        bytes += tensor_desc_get_span(&operands->arrays[i]).end;
    struct tenant *tenant = request->client->tenant;
    if (!quota_charge(&tenant->account, bytes))
        return tenant_set_memory_error(tenant, "describing a graph", bytes, &request->status);
    request->operand_bytes = bytes;
    return CONVD_OK;
}

static void after_compilation(struct graph_compilation *compilation, struct plan *plan)
{
    struct describe_request *request =
        CONTAINER_OF(compilation, struct describe_request, compilation);
    if (!(request->plan = plan))
        request->status = compilation->error;
    if (plan && request->times_layers && !charge_operands(request))
        async_work_start(&request->work, request->client->server, create_timed_job,
                         finish_preparation);
    else
        finish_preparation(&request->work);
}

static void on_abandoned(struct deferred_reply *deferred_reply)
{
    struct describe_request *request =
        CONTAINER_OF(deferred_reply, struct describe_request, deferred_reply);
    if (request->running_job)
        server_job_abort(request->running_job, CONVD_CANCELLED, ABANDONED_MESSAGE);
}

/* Decodes the job that would run `graph` on dense inputs of the requested shapes, with separate
 * outputs. */
static enum convd_error decode_inputs(struct request_context *context, const struct graph *graph,
                                      struct decoded_job *decoded)
{
    const Convd__DescribeGraph *message = context->request->describe_graph;
    Convd__Operand absent = CONVD__OPERAND__INIT, *outputs[GRAPH_MAX_OUTPUTS];
    for (int i = 0; i < graph->output_count; i++)
        outputs[i] = &absent;
    for (size_t i = 0; i < message->n_inputs; i++) {
        Convd__Operand *input = message->inputs[i];
        int index = *input->name ? graph_find_input(graph, input->name, 0) : (int)i;
        if (!input->dtype && index >= 0 && index < graph->input_count)
            input->dtype = (Convd__Dtype)graph->nodes[graph->inputs[index]].settings.dtype;
        input->n_strides = 0;
    }
    Convd__Job job = CONVD__JOB__INIT;
    job.operation = CONVD__OPERATION__OPERATION_GRAPH;
    job.graph = message->graph;
    job.options = message->options;
    job.n_inputs = message->n_inputs;
    job.inputs = message->inputs;
    job.n_outputs = (size_t)graph->output_count;
    job.outputs = outputs;
    if (decode_job(context->client, &job, false, decoded, &context->error))
        return context->error.code;
    /* The message and its tensors may be freed before the description is complete. */
    for (int i = 0; i < graph->input_count; i++)
        decoded->graph_sources[i] = (struct operand_source){.message = nullptr};
    return CONVD_OK;
}

static bool has_static_input(const struct graph *graph)
{
    for (int i = 0; i < graph->input_count; i++)
        if (graph_is_input_static(graph, i))
            return true;
    return false;
}

/* Replaces `job`, for a graph with segments, with the job of its first segment. */
static enum convd_error select_first_segment(struct decoded_job *job, struct error *error)
{
    struct decoded_job whole = decoded_job_move(job);
    const struct graph *segment = job->graph = whole.graph->segments[0];
    enum convd_error code =
        decoded_job_allocate_operands(job, segment->input_count, segment->output_count, error);
    for (int i = 0; !code && i < segment->input_count; i++)
        job->graph_operands.arrays[i] = whole.graph_operands.arrays[segment->value_indices[i]];
    decoded_job_free(&whole);
    return code;
}

/* Compiles and describes `graph` for `job`, whose operand lists it may move. */
static enum convd_error start_describe_request(struct request_context *context, struct graph *graph,
                                               struct decoded_job *job)
{
    const Convd__DescribeGraph *message = context->request->describe_graph;
    struct error *error = &context->error;
    if (check_job_limit(context->client, error) ||
        (graph->segment_count && select_first_segment(job, error)))
        return error->code;
    struct describe_request *request = tenant_allocate(context->tenant, "describing a graph",
                                                       sizeof *request, sizeof *request, error);
    if (!request)
        return error->code;
    *request = (struct describe_request){.client = client_retain(context->client),
                                         .compilation = {.client = context->client,
                                                         .job = &request->decoded,
                                                         .on_done = after_compilation},
                                         .handle = message->graph,
                                         .lists_layers = message->layers || message->timed,
                                         .times_layers = message->timed,
                                         .graph = graph_retain(graph),
                                         .decoded = decoded_job_move(job)};
    request_defer_reply(context, &request->deferred_reply, on_abandoned);
    client_adjust_job_count(context->client, 1);
    graph_compilation_start(&request->compilation);
    return CONVD_OK;
}

static enum convd_error reply_with_declared_ports(struct request_context *context,
                                                  const struct graph *graph)
{
    struct graph_message encoded;
    Convd__Reply reply = CONVD__REPLY__INIT;
    reply.graph = encode_graph(&encoded, graph, context->request->describe_graph->graph);
    request_send_reply(context, &reply);
    return CONVD_OK;
}

enum convd_error handle_describe_graph(struct request_context *context)
{
    const Convd__DescribeGraph *message = context->request->describe_graph;
    struct graph *graph;
    if (handle_find_graph(context->client, message->graph, "describe_graph", &graph,
                          &context->error))
        return CONVD_NOT_FOUND;
    if (!message->n_inputs && graph->input_count)
        return reply_with_declared_ports(context, graph);
    struct decoded_job job;
    if (decode_inputs(context, graph, &job))
        return context->error.code;
    enum convd_error code = graph->segment_count && has_static_input(graph->segments[0])
                                ? reply_with_declared_ports(context, graph)
                                : start_describe_request(context, graph, &job);
    decoded_job_free(&job);
    return code;
}
