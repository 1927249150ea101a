#include "server/rpc/job_results.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "server/rpc/job_decode.h"
#include "server/state/handle_table.h"

/* This many results, with the longest messages and names, fit in a reply with MAX_INLINE_BYTES of
 * data. */
static constexpr int MAX_RESULTS_PER_REPLY = 64;
/* The maximum encoded size of one entry of a result's `outputs`, without its data. */
static constexpr int OUTPUT_HEADER_BYTES = 128;
static constexpr int MAX_WAITED_JOBS = 65536;
static constexpr int64_t MAX_TIMEOUT_MS = INT64_C(1) << 40;

/* A pending `wait`, or a `cancel` that waits for its job to complete. */
struct waiter {
    struct link link;
    struct deferred_reply deferred_reply;
    struct timer timeout;
    struct client *client;
    bool collects_results;
    size_t id_count; /* 0 matches any job */
    uint64_t ids[];  /* sorted */
};

struct result_message {
    Convd__Result result;
    Convd__Report report;
};

struct result_batch {
    size_t count;
    int64_t data_bytes;
    struct server_job *jobs[MAX_RESULTS_PER_REPLY]; /* NULL for an unknown id */
    struct result_message messages[MAX_RESULTS_PER_REPLY];
    Convd__Result *results[MAX_RESULTS_PER_REPLY];
};

/* Fills `job->output_messages`. */
static void encode_outputs(struct server_job *job)
{
    for (int i = 0; i < server_job_get_output_count(job); i++) {
        struct server_job_output *output = &job->outputs[i];
        Convd__Operand *message = job->output_messages[i] = &output->message;
        encode_array(message, &output->array);
        *(job->resident ? &message->tensor : &message->arena) = output->handle;
        message->data = (ProtobufCBinaryData){output->data_bytes, output->data};
    }
}

static void encode_report(Convd__Report *report, const struct server_job *job)
{
    const struct job *engine_job = &job->engine_job;
    *report = (Convd__Report)CONVD__REPORT__INIT;
    report->plan = engine_job->plan->name;
    report->device = engine_job->plan->device->name;
    report->queue_ns = server_job_get_wait_ns(job);
    report->copy_ns = engine_job->copy_ns;
    report->kernel_ns = engine_job->kernel_ns;
}

static Convd__Result *encode_result(struct result_message *message, struct server_job *job)
{
    Convd__Result *result = &message->result;
    *result = (Convd__Result)CONVD__RESULT__INIT;
    result->job = job->id;
    if (job->status.code) {
        result->error = (Convd__ErrorCode)job->status.code;
        result->message = job->status.message;
        return result;
    }
    encode_outputs(job);
    if (job->lists_outputs) {
        result->n_outputs = (size_t)server_job_get_output_count(job);
        result->outputs = job->output_messages;
    } else if (job->outputs->array.dtype != DTYPE_NONE) {
        result->out = job->output_messages[0];
    }
    if (job->needs_report) {
        result->report = &message->report;
        encode_report(result->report, job);
    }
    return result;
}

static void discard_result(struct server_job *job)
{
    server_job_release_outputs(job);
    server_job_free(job);
}

void results_acknowledge(struct server_job *job)
{
    Convd__Reply reply = CONVD__REPLY__INIT;
    /* The tensors of a graph with segments do not exist until its last segment is planned. */
    bool has_tensors = job->resident && !job->segmented_run;
    if (has_tensors)
        encode_outputs(job);
    if (has_tensors && job->lists_outputs) {
        reply.n_tensors = (size_t)server_job_get_output_count(job);
        reply.tensors = job->output_messages;
    } else if (has_tensors) {
        reply.tensor = job->output_messages[0];
    }
    deferred_reply_send(&job->deferred_reply, &reply);
}

static void reply_to_run(struct server_job *job)
{
    struct result_message message;
    Convd__Result *result = encode_result(&message, job);
    Convd__Reply reply = CONVD__REPLY__INIT;
    reply.n_results = 1;
    reply.results = &result;
    if (deferred_reply_send(&job->deferred_reply, &reply))
        server_job_free(job);
    else
        discard_result(job);
}

/* Adds the result of `job`, or an error for `id` if `job` is NULL. Returns false if `batch` is
 * full. */
static bool add_result(struct result_batch *batch, struct server_job *job, uint64_t id)
{
    int64_t bytes = job ? job->output_bytes : 0;
    if (job && job->lists_outputs)
        bytes += server_job_get_output_count(job) * (int64_t)OUTPUT_HEADER_BYTES;
    if (batch->count == MAX_RESULTS_PER_REPLY ||
        (batch->count && batch->data_bytes + bytes > CONVD__CONSTANT__MAX_INLINE_BYTES))
        return false;
    struct result_message *message = &batch->messages[batch->count];
    if (job) {
        encode_result(message, job);
    } else {
        message->result = (Convd__Result)CONVD__RESULT__INIT;
        message->result.job = id;
        message->result.error = CONVD__ERROR_CODE__ERROR_NOT_FOUND;
        message->result.message = "this client has no such job, or its result was collected";
    }
    batch->data_bytes += bytes;
    batch->jobs[batch->count] = job;
    batch->results[batch->count++] = &message->result;
    return true;
}

static void gather_results(struct result_batch *batch, const struct waiter *waiter)
{
    const struct client *client = waiter->client;
    batch->count = 0;
    batch->data_bytes = 0;
    if (waiter->id_count == 0) {
        LIST_EACH (link, &client->results)
            if (!add_result(batch, CONTAINER_OF(link, struct server_job, in_client), 0))
                return;
    }
    for (size_t i = 0; waiter->collects_results && i < waiter->id_count; i++) {
        if (i > 0 && waiter->ids[i] == waiter->ids[i - 1])
            continue;
        struct server_job *job = tree_map_find(&client->jobs, &waiter->ids[i]);
        if ((!job || job->state == JOB_COMPLETED) && !add_result(batch, job, waiter->ids[i]))
            return;
    }
}

static void waiter_free(struct waiter *waiter)
{
    list_remove(&waiter->link);
    timer_cancel(&waiter->timeout);
    quota_refund(&waiter->client->tenant->account,
                 (int64_t)(waiter->id_count * sizeof *waiter->ids));
    free(waiter);
}

/* Replies if a result is ready or `even_if_empty` is set, and then frees `waiter`. Returns true if
 * it did. The results stay uncollected if the reply fails. */
static bool try_reply_to_waiter(struct waiter *waiter, bool even_if_empty)
{
    struct result_batch batch;
    gather_results(&batch, waiter);
    if (batch.count == 0 && !even_if_empty)
        return false;
    Convd__Reply reply = CONVD__REPLY__INIT;
    reply.n_results = batch.count;
    reply.results = batch.results;
    bool collected = deferred_reply_send(&waiter->deferred_reply, &reply);
    for (size_t i = 0; collected && i < batch.count; i++)
        if (batch.jobs[i])
            server_job_free(batch.jobs[i]);
    waiter_free(waiter);
    return true;
}

static void wake_waiters(struct client *client, uint64_t id)
{
    LIST_EACH (link, &client->waiters) {
        struct waiter *waiter = CONTAINER_OF(link, struct waiter, link);
        if (waiter->id_count == 0 ||
            bsearch(&id, waiter->ids, waiter->id_count, sizeof id, tree_map_compare_ids))
            try_reply_to_waiter(waiter, !waiter->collects_results);
    }
}

void results_deliver(struct server_job *job)
{
    struct client *client = client_retain(job->client);
    uint64_t id = job->id;
    if (job->status.code && deferred_reply_is_pending(&job->deferred_reply)) {
        deferred_reply_send_error(&job->deferred_reply, &job->status);
        discard_result(job);
    } else if (job->is_blocking) {
        reply_to_run(job);
    } else if (job->discard || client->has_ended) {
        discard_result(job);
    } else {
        /* An uncollected result must not keep a graph's plan from being evicted. */
        if (!job->needs_report) {
            plan_release(job->engine_job.plan);
            job->engine_job.plan = nullptr;
        }
        list_append(&client->results, &job->in_client);
    }
    if (id)
        wake_waiters(client, id);
    client_release(client);
}

void results_free_all(struct client *client)
{
    for (struct link *link; (link = list_pop_front(&client->results));)
        server_job_free(CONTAINER_OF(link, struct server_job, in_client));
}

static void on_timeout(struct timer *timer)
{
    try_reply_to_waiter(CONTAINER_OF(timer, struct waiter, timeout), true);
}

static void on_abandoned(struct deferred_reply *deferred_reply)
{
    waiter_free(CONTAINER_OF(deferred_reply, struct waiter, deferred_reply));
}

/* Defers the reply until one of the `count` jobs in `ids` completes. Returns NULL if memory runs
 * out. */
static struct waiter *waiter_create(struct request_context *context, const uint64_t *ids,
                                    size_t count)
{
    size_t id_bytes = count * sizeof *ids;
    struct quota_account *account = &context->tenant->account;
    if (!message_charge_quota(account, (int64_t)id_bytes))
        return nullptr;
    struct waiter *waiter = calloc(1, sizeof *waiter + id_bytes);
    if (!waiter) {
        quota_refund(account, (int64_t)id_bytes);
        return nullptr;
    }
    waiter->client = context->client;
    waiter->id_count = count;
    if (count > 0)
        memcpy(waiter->ids, ids, id_bytes);
    qsort(waiter->ids, count, sizeof *ids, tree_map_compare_ids);
    timer_init(&waiter->timeout, on_timeout);
    list_append(&context->client->waiters, &waiter->link);
    request_defer_reply(context, &waiter->deferred_reply, on_abandoned);
    return waiter;
}

enum convd_error handle_wait(struct request_context *context)
{
    const Convd__Wait *wait = context->request->wait;
    if (wait->n_jobs > MAX_WAITED_JOBS)
        return SET_ERROR(&context->error, CONVD_INVALID_ARGUMENT,
                         "wait names %zu jobs, but at most %d jobs are allowed", wait->n_jobs,
                         MAX_WAITED_JOBS);
    struct waiter *waiter = waiter_create(context, wait->jobs, wait->n_jobs);
    if (!waiter)
        return SET_NO_MEMORY_ERROR(&context->error);
    waiter->collects_results = waiter->deferred_reply.has_no_timeout = true;
    if (!try_reply_to_waiter(waiter, wait->timeout_ms == 0) && wait->timeout_ms > 0)
        timer_schedule(&context->server->timers, &waiter->timeout,
                       clock_get_ns() + min64(wait->timeout_ms, MAX_TIMEOUT_MS) * MILLISECOND_NS);
    return CONVD_OK;
}

enum convd_error handle_cancel(struct request_context *context)
{
    const Convd__Cancel *cancel = context->request->cancel;
    struct server_job *job = tree_map_find(&context->client->jobs, &cancel->job);
    if (!job)
        return SET_ERROR(&context->error, CONVD_NOT_FOUND,
                         "this client has no job %" PRIu64 ", or its result was collected",
                         cancel->job);
    if (job->state == JOB_COMPLETED) {
        if (cancel->discard)
            discard_result(job);
        return CONVD_OK;
    }
    if (!waiter_create(context, &cancel->job, 1))
        return SET_NO_MEMORY_ERROR(&context->error);
    job->discard |= cancel->discard;
    server_job_abort(job, CONVD_CANCELLED, "the job was cancelled");
    return CONVD_OK;
}
