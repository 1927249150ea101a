#include "client/lib/jobs/future.h"

#include <fcntl.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "client/lib/jobs/completion_queue.h"
#include "client/lib/jobs/job_execution.h"
#include "client/lib/jobs/pending_writes.h"

/* The background thread can receive the result while the state is still FUTURE_SUBMITTING. */
enum future_state { FUTURE_SUBMITTING, FUTURE_RUNNING, FUTURE_COMPLETING, FUTURE_ENDED };

struct convd_future {
    TAILQ_ENTRY(convd_future) link;
    struct interval by_id; /* its sequence is the session */
    struct completion completion;
    struct convd_client *client;
    enum future_state state;
    bool abandoned;      /* the caller has freed it, so the background thread destroys it */
    bool result_claimed; /* convd_wait has passed the result to the caller */
    int fd;
    bool writes_caller_memory;
    bool sends_requests; /* to receive its outputs */
    struct job_execution execution;

    int code;
    char message[ERROR_MESSAGE_SIZE];
    int output_count;
    struct convd_result *results; /* follow `outputs` in the future's allocation */
    struct future_output {
        bool is_allocated;             /* by the library, as memory or as a tensor */
        struct interval pending_write; /* to the caller's memory, if any */
    } outputs[];
};

static void register_future(struct convd_future *future)
{
    struct convd_client *client = future->client;
    const struct job_execution *execution = &future->execution;
    TAILQ_INSERT_TAIL(&client->futures, future, link);
    future->by_id = (struct interval){.begin = (int64_t)execution->id,
                                      .end = (int64_t)execution->id + 1,
                                      .sequence = (int64_t)execution->session};
    interval_tree_insert(&client->futures_by_id, &future->by_id);
    future->sends_requests = false;
    for (int i = 0; i < future->output_count; i++) {
        const struct execution_output *output = &execution->outputs[i];
        future->outputs[i].is_allocated = output->owns_destination;
        future->sends_requests |=
            output->output_mode == OUTPUT_CHUNKED || output->output_mode == OUTPUT_DYNAMIC;
        struct extent extent = get_extent(&output->array, output->destination);
        if (output->owns_destination || !extent.begin)
            continue;
        pending_writes_add(client, &future->outputs[i].pending_write, extent,
                           output->output_mode != OUTPUT_IN_PLACE);
        future->writes_caller_memory = true;
    }
}

static void unregister_future(struct convd_future *future)
{
    TAILQ_REMOVE(&future->client->futures, future, link);
    interval_remove(&future->by_id);
    for (int i = 0; i < future->output_count; i++)
        pending_writes_remove(future->client, &future->outputs[i].pending_write);
    pthread_cond_broadcast(&future->client->changed);
}

static void destroy_future(struct convd_future *future)
{
    for (int i = 0; !future->code && !future->result_claimed && i < future->output_count; i++) {
        const struct convd_array *result = &future->results[i].array;
        if (result->handle.session)
            convd_release(future->client, result);
        else if (future->outputs[i].is_allocated)
            convd_free(result->data);
    }
    if (future->fd >= 0)
        close(future->fd);
    state_lock();
    completions_remove(&future->completion);
    client_unreference(future->client);
    state_unlock();
    free(future);
}

/* Ends a future in FUTURE_COMPLETING with `code` and the thread's error message. */
static void finish_future(struct convd_future *future, int code)
{
    future->code = code;
    if (code)
        (void)snprintf(future->message, sizeof future->message, "%s", convd_message());
    execution_end(&future->execution);
    state_lock();
    future->state = FUTURE_ENDED;
    unregister_future(future);
    if (future->fd >= 0)
        eventfd_write(future->fd, 1);
    completions_push(&future->completion);
    bool abandoned = future->abandoned;
    state_unlock();
    if (abandoned)
        destroy_future(future);
}

/* Fails the running futures of `session` and of older sessions. Requires the state lock, and
 * releases it meanwhile. */
static void fail_running_futures(struct convd_client *client, uint64_t session, int code,
                                 const char *message)
{
    struct convd_future *future = TAILQ_FIRST(&client->futures);
    while (future) {
        if (future->state != FUTURE_RUNNING || future->execution.session > session) {
            future = TAILQ_NEXT(future, link);
            continue;
        }
        future->state = FUTURE_COMPLETING;
        future->execution.may_write = true;
        state_unlock();
        finish_future(future, set_last_error(code, "%s", message));
        state_lock();
        future = TAILQ_FIRST(&client->futures);
    }
}

void futures_fail_stale(struct convd_client *client)
{
    struct interval_query stale = {.end = INT64_MAX, .max_sequence = (int64_t)client->session - 1};
    if (!interval_tree_find_last(&client->futures_by_id, stale))
        return;
    if (client->closed)
        fail_running_futures(client, client->session - 1, CONVD_CANCELLED,
                             "the client was closed before the job ended");
    else
        fail_running_futures(
            client, client->session - 1, CONVD_CLIENT_LOST,
            "the daemon exited or dropped this client before the job ended; submit it again");
}

bool futures_are_running(const struct convd_client *client)
{
    const struct convd_future *future;
    TAILQ_FOREACH (future, &client->futures, link)
        if (future->state == FUTURE_RUNNING)
            return true;
    return false;
}

/* Moves the future of job `id` to FUTURE_COMPLETING and returns it, or returns NULL if there is no
 * such unfinished future. Sets `*is_needed` if the caller can still receive its result. */
static struct convd_future *claim_future(struct convd_client *client, uint64_t id, bool *is_needed)
{
    struct interval_query query = {(int64_t)id, (int64_t)(id + 1), 0, INT64_MAX};
    state_lock();
    char *node = (char *)interval_tree_find_last(&client->futures_by_id, query);
    struct convd_future *future =
        node ? (void *)(node - offsetof(struct convd_future, by_id)) : nullptr;
    if (future && future->state >= FUTURE_COMPLETING)
        future = nullptr;
    if (future)
        future->state = FUTURE_COMPLETING;
    *is_needed = future && !future->abandoned;
    state_unlock();
    return future;
}

static void complete_future(struct rpc_call *call, const Convd__Result *job_result)
{
    bool is_needed;
    struct convd_future *future = claim_future(call->client, job_result->job, &is_needed);
    if (!is_needed) {
        state_lock();
        client_queue_release(call->client, call->timeout.session,
                             job_result->out ? job_result->out->tensor : 0);
        for (size_t i = 0; i < job_result->n_outputs; i++) {
            const Convd__Operand *output = job_result->outputs[i];
            client_queue_release(call->client, call->timeout.session,
                                 output->arena ? output->arena : output->tensor);
        }
        state_unlock();
        if (future)
            finish_future(future, CONVD_CANCELLED);
        return;
    }
    int code;
    if (job_result->error) {
        code = set_last_error((int)job_result->error, "%s", job_result->message);
    } else if (!future->sends_requests) {
        code = execution_receive_output(call, &future->execution, job_result, future->results);
    } else {
        /* Use another call, because this one's reply holds further results. */
        struct rpc_call download_call;
        if (!(code = rpc_begin(&download_call, &call->timeout, ACQUIRE_RESERVED))) {
            code = execution_receive_output(&download_call, &future->execution, job_result,
                                            future->results);
            rpc_end(&download_call);
        }
    }
    finish_future(future, code);
}

void futures_collect(struct convd_client *client, uint64_t session, int64_t wait_ns)
{
    struct call_timeout timeout = timeout_start(client, NO_TIMEOUT, false);
    timeout.session = session;
    Convd__Wait wait = CONVD__WAIT__INIT;
    wait.timeout_ms = wait_ns / MILLISECOND_NS;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = CONVD__REQUEST__CALL_WAIT;
    request.wait = &wait;

    struct rpc_call call;
    int code = rpc_begin(&call, &timeout, ACQUIRE_RESERVED);
    if (!code) {
        code = rpc_exchange(&call, &request, -1);
        for (size_t i = 0; !code && i < call.reply->n_results; i++)
            complete_future(&call, call.reply->results[i]);
        rpc_end(&call);
    }
    /* A local daemon that is slow to accept this call's connection still has the jobs. */
    if (code == CONVD_QUEUE_FULL || (code == CONVD_TIMEOUT && !client->endpoint.remote)) {
        timeout_sleep(&timeout, MILLISECOND_NS);
    } else if (code && !client->closed) {
        struct saved_error saved;
        save_last_error(&saved);
        state_lock();
        fail_running_futures(client, session, code, saved.message);
        state_unlock();
    }
}

void futures_after_fork(struct convd_client *client)
{
    struct convd_future *future;
    while ((future = TAILQ_FIRST(&client->futures))) {
        future->state = FUTURE_ENDED;
        future->code = CONVD_CLIENT_LOST;
        (void)snprintf(future->message, sizeof future->message,
                       "the job belongs to the process that this one was forked from");
        unregister_future(future);
        /* The parent shares the descriptor, so this process needs its own under that number. */
        int new_fd = future->fd >= 0 ? eventfd(1, EFD_CLOEXEC | EFD_NONBLOCK) : -1;
        if (new_fd >= 0) {
            dup3(new_fd, future->fd, O_CLOEXEC);
            close(new_fd);
        }
    }
}

struct submission {
    struct checked_job *checked;
    struct convd_future *future;
};

static int send_submission(struct rpc_call *call, struct convd_future *future, Convd__Job *job)
{
    struct convd_client *client = call->client;
    state_lock();
    int code = client->background_thread_running ? CONVD_OK : client_wake_background_thread(client);
    if (!code)
        register_future(future);
    /* From here on, the background thread may end the execution at any time, so send a copy. */
    struct job_execution execution_copy = {.session = future->execution.session,
                                           .id = future->execution.id};
    state_unlock();
    if (code)
        return code;

    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = CONVD__REQUEST__CALL_SUBMIT;
    request.submit = job;
    code = execution_send(call, &execution_copy, &request);

    state_lock();
    if (future->state != FUTURE_SUBMITTING) {
        code = CONVD_OK;
    } else if (code) {
        future->execution.may_write = execution_copy.may_write;
        unregister_future(future);
    } else {
        future->state = FUTURE_RUNNING;
        pthread_cond_signal(&client->background_thread_cond);
    }
    state_unlock();
    return code;
}

static int attempt_submission(struct rpc_call *call, void *context)
{
    struct submission *submission = context;
    struct convd_future *future = submission->future;
    struct job_message message;
    int code = execution_prepare(call, submission->checked, ACCESS_DEFERRED_READ, &message,
                                 &future->execution);
    if (code || (code = send_submission(call, future, &message.job)))
        execution_end(&future->execution);
    return code;
}

int future_submit(convd_client *client, struct checked_job *checked, convd_future **submitted)
{
    int output_count = job_get_output_count(checked);
    struct convd_future *future =
        calloc(1, sizeof *future +
                      (size_t)output_count * (sizeof *future->outputs + sizeof *future->results));
    if (!future)
        return set_no_memory_error();
    future->client = client;
    future->fd = -1;
    future->output_count = output_count;
    future->results = (struct convd_result *)(future->outputs + output_count);
    int code = rpc_perform(client, attempt_submission, &(struct submission){checked, future});
    if (code) {
        free(future);
        return code;
    }
    state_lock();
    client->reference_count++;
    state_unlock();
    *submitted = future;
    return CONVD_OK;
}

static bool has_ended(const void *future)
{
    return ((const struct convd_future *)future)->state == FUTURE_ENDED;
}

static int wait_for_end(struct convd_future *future, int64_t timeout_ns, bool interruptible)
{
    struct call_timeout timeout = timeout_start(future->client, timeout_ns, interruptible);
    state_lock();
    int code = timeout_wait_until(&timeout, has_ended, future);
    state_unlock();
    if (code == CONVD_TIMEOUT)
        return set_last_error(code, "the job has not ended within %g s",
                              (double)timeout_ns / (double)SECOND_NS);
    return code;
}

int convd_wait(convd_future *future, double timeout, struct convd_result *result)
{
    int64_t timeout_ns = timeout >= 0 ? clock_from_seconds(timeout) : future->client->timeout_ns;
    int code = wait_for_end(future, timeout_ns, true);
    if (!code && future->code)
        code = set_last_error(future->code, "%s", future->message);
    if (code) {
        for (int i = 0; i < future->output_count; i++)
            result[i].array = (struct convd_array){};
        return code;
    }
    state_lock();
    future->result_claimed = true;
    state_unlock();
    memcpy(result, future->results, (size_t)future->output_count * sizeof *result);
    return CONVD_OK;
}

bool convd_poll(convd_future *future)
{
    state_lock();
    bool ended = has_ended(future);
    state_unlock();
    return ended;
}

bool future_watch(convd_future *future, uintptr_t tag)
{
    state_lock();
    bool is_pending = !has_ended(future);
    if (is_pending)
        future->completion.tag = tag;
    state_unlock();
    return is_pending;
}

int convd_future_fd(convd_future *future, int *fd)
{
    state_lock();
    if (future->fd < 0)
        future->fd = eventfd(has_ended(future), EFD_CLOEXEC | EFD_NONBLOCK);
    *fd = future->fd;
    state_unlock();
    return *fd >= 0 ? CONVD_OK
                    : set_last_error(CONVD_OUT_OF_MEMORY, "cannot create an eventfd: %m");
}

static Convd__Request make_cancel_request(const struct convd_future *future, Convd__Cancel *cancel)
{
    convd__cancel__init(cancel);
    cancel->job = future->execution.id;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = CONVD__REQUEST__CALL_CANCEL;
    request.cancel = cancel;
    return request;
}

int convd_cancel(convd_future *future)
{
    if (convd_poll(future))
        return CONVD_OK;
    struct call_timeout timeout = timeout_start(future->client, future->client->timeout_ns, true);
    timeout.session = future->execution.session;
    Convd__Cancel cancel;
    Convd__Request request = make_cancel_request(future, &cancel);
    struct rpc_call call;
    int code = rpc_begin(&call, &timeout, ACQUIRE_BLOCKING);
    if (!code) {
        code = rpc_exchange(&call, &request, -1);
        rpc_end(&call);
    }
    /* Both errors mean that the job has ended. */
    return code == CONVD_NOT_FOUND || code == CONVD_CLIENT_LOST ? CONVD_OK : code;
}

static bool is_not_completing(const void *future)
{
    return ((const struct convd_future *)future)->state != FUTURE_COMPLETING;
}

void convd_future_free(convd_future *future)
{
    if (!future)
        return;
    struct convd_client *client = future->client;
    if (future->writes_caller_memory)
        wait_for_end(future, client->timeout_ns, true);
    Convd__Cancel cancel;
    Convd__Request request = make_cancel_request(future, &cancel);
    bool stopped =
        convd_poll(future) || (!client->unresponsive &&
                               rpc_send_best_effort(client, future->execution.session, &request));

    /* The caller may free `out` next, so no copy into it may be in progress or start later. */
    struct call_timeout timeout = timeout_start(client, NO_TIMEOUT, false);
    state_lock();
    if (future->writes_caller_memory)
        timeout_wait_until(&timeout, is_not_completing, future);
    bool ended = has_ended(future);
    if (!ended && !stopped && future->writes_caller_memory)
        execution_quarantine_outputs(&future->execution);
    future->abandoned = !ended;
    state_unlock();
    if (ended)
        destroy_future(future);
}
