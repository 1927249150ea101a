#include "server/inference/inference.h"

#include <errno.h>
#include <stdlib.h>

#include "server/jobs/job_planning.h"

/* Each of these takes the event loop about as long as a thread handoff would take. */
static constexpr size_t MAX_INLINE_JSON_BYTES = 4096;
static constexpr int64_t MAX_INLINE_JSON_ELEMENTS = 128;
static constexpr int64_t MAX_INLINE_BINARY_BYTES = 1 << 20;
/* The pool has four threads. One stays free for planning, and one for other tenants. */
static constexpr int MAX_CONVERSIONS = 3;
static constexpr int MAX_CONVERSIONS_PER_TENANT = 2;
/* Pages of a larger output are dropped on the pool, so that freeing it takes the loop no time. */
static constexpr int64_t MAX_RETAINED_OUTPUT_BYTES = 8 << 20;

static void start_conversions(struct conversion_queue *queue);

static void run_conversion(struct async_work *work)
{
    struct inference *inference = CONTAINER_OF(work, struct inference, work);
    inference->convert(inference);
}

static void after_conversion(struct async_work *work)
{
    struct inference *inference = CONTAINER_OF(work, struct inference, work);
    list_remove(&inference->in_queue);
    start_conversions(inference->queue);
    inference->on_converted(inference);
}

static void skip_conversion(struct inference *inference)
{
    error_set(&inference->error, CONVD_CANCELLED, "the client has disconnected");
}

static void start_conversions(struct conversion_queue *queue)
{
    LIST_EACH (link, &queue->waiting) {
        struct inference *inference = CONTAINER_OF(link, struct inference, in_queue);
        int running_count = 0, same_tenant_count = 0;
        LIST_EACH (other, &queue->running) {
            running_count++;
            same_tenant_count += CONTAINER_OF(other, struct inference, in_queue)->client->tenant ==
                                 inference->client->tenant;
        }
        if (running_count == MAX_CONVERSIONS)
            return;
        if (same_tenant_count == MAX_CONVERSIONS_PER_TENANT)
            continue;
        if (inference->client->has_ended)
            inference->convert = skip_conversion;
        list_remove(link);
        list_append(&queue->running, link);
        async_work_start(&inference->work, inference->client->server, run_conversion,
                         after_conversion);
    }
}

/* Calls `convert`, on the pool if `is_large` is set, and then `on_converted` on the event loop. */
static void schedule_conversion(struct inference *inference, bool is_large,
                                void (*convert)(struct inference *),
                                void (*on_converted)(struct inference *))
{
    if (!is_large) {
        convert(inference);
        on_converted(inference);
        return;
    }
    inference->convert = convert;
    inference->on_converted = on_converted;
    list_append(&inference->queue->waiting, &inference->in_queue);
    start_conversions(inference->queue);
}

static void free_inputs(struct inference *inference)
{
    infer_request_free_inputs(&inference->request);
    free_buffer_async(inference->body);
    inference->body = nullptr;
}

static void finish_inference(struct inference *inference)
{
    free_inputs(inference);
    if (inference->job)
        server_job_free(inference->job);
    inference->on_completion(inference);
}

/* Finishes a request that failed before it became a job. Jobs count their own failures. */
static void reject_inference(struct inference *inference)
{
    inference->client->tenant->counters.error_counts[inference->error.code]++;
    finish_inference(inference);
}

static struct infer_response get_response(const struct inference *inference)
{
    return (struct infer_response){&inference->request, inference->model_name,
                                   inference->job->outputs};
}

static void write_response(struct inference *inference)
{
    struct infer_response response = get_response(inference);
    inference->response_json_size = infer_response_write(&response, inference->response);
    for (int i = 0; i < inference->request.output_count; i++) {
        const struct server_job_output *output =
            &response.outputs[inference->request.outputs[i].index];
        if (output->data_bytes > MAX_RETAINED_OUTPUT_BYTES)
            reclaim_discard_pages(output->data, output->data_bytes);
    }
}

static void on_job_completed(struct server_job *job)
{
    struct inference *inference = job->owner;
    free_inputs(inference);
    if (job->status.code) {
        inference->error = job->status;
        finish_inference(inference);
        return;
    }
    struct infer_response response = get_response(inference);
    struct response_size size = infer_response_measure(&response);
    struct tenant *tenant = inference->client->tenant;
    inference->response = message_buffer_create(&tenant->account, (size_t)size.max_bytes);
    if (inference->response) {
        schedule_conversion(inference,
                            size.max_bytes > MAX_INLINE_BINARY_BYTES ||
                                size.json_element_count > MAX_INLINE_JSON_ELEMENTS,
                            write_response, finish_inference);
        return;
    }
    if (errno == EDQUOT)
        tenant_set_memory_error(tenant, "the response", (uint64_t)size.max_bytes,
                                &inference->error);
    else
        (void)SET_NO_MEMORY_ERROR(&inference->error);
    finish_inference(inference);
}

/* On success, `inference` may have been freed already. */
static enum convd_error submit_job(struct inference *inference, struct error *error)
{
    const struct infer_request *request = &inference->request;
    struct tensor_desc arrays[GRAPH_MAX_INPUTS];
    void *data[GRAPH_MAX_INPUTS];
    for (int i = 0; i < request->graph->input_count; i++) {
        arrays[i] = request->inputs[i].array;
        data[i] = (void *)request->inputs[i].data;
    }
    struct graph_run_request run = {
        .graph = request->graph,
        .input_arrays = arrays,
        .input_data = data,
        .deadline_ns = request->timeout_us ? clock_get_ns() + request->timeout_us * 1000 : 0,
        .on_completion = on_job_completed,
        .owner = inference};
    return submit_graph_run(inference->client, &run, &inference->job, error);
}

static void parse_request(struct inference *inference)
{
    const struct message_buffer *body = inference->body;
    infer_request_parse(&inference->request, body->bytes + body->start, body->end - body->start,
                        inference->json_size, &inference->error);
}

static void after_parsing(struct inference *inference)
{
    if (inference->request.rejected_bytes > 0)
        tenant_set_memory_error(inference->client->tenant, "an input's data",
                                (uint64_t)inference->request.rejected_bytes, &inference->error);
    if (inference->error.code || submit_job(inference, &inference->error))
        reject_inference(inference);
}

void inference_start(struct inference *inference)
{
    schedule_conversion(inference,
                        inference->json_size > MAX_INLINE_JSON_BYTES ||
                            (int64_t)inference->body->end > MAX_INLINE_BINARY_BYTES,
                        parse_request, after_parsing);
}
