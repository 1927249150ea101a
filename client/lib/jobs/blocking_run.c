#include "client/lib/jobs/blocking_run.h"

#include "client/lib/jobs/direct_transfer.h"
#include "client/lib/jobs/job_execution.h"

struct run_context {
    struct checked_job *checked;
    struct convd_result *results;
    bool over_quota;
};

static int attempt_run(struct rpc_call *call, void *context)
{
    struct run_context *run = context;
    /* Locally a copy job is faster, but its shared memory counts against the quota in addition to
     * the tensor. */
    bool try_direct_transfer = call->client->endpoint.remote || run->over_quota;
    int code = try_direct_transfer ? direct_transfer_run(call, run->checked, run->results)
                                   : CONVD_UNSUPPORTED;
    if (code != CONVD_UNSUPPORTED)
        return code;

    struct job_message message;
    struct job_execution execution;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = CONVD__REQUEST__CALL_RUN;
    request.run = &message.job;
    code = execution_prepare(call, run->checked, ACCESS_READ, &message, &execution);
    if (!code && !(code = execution_send(call, &execution, &request)))
        code =
            call->reply->n_results == 1
                ? execution_receive_output(call, &execution, call->reply->results[0], run->results)
                : rpc_set_reply_error(call, "results");
    execution_end(&execution);
    run->over_quota = code == CONVD_QUOTA_EXCEEDED;
    return code;
}

int job_run_blocking(convd_client *client, struct checked_job *checked,
                     struct convd_result *results)
{
    return rpc_perform(client, attempt_run,
                       &(struct run_context){.checked = checked, .results = results});
}
