/* The public functions that run and submit jobs. They combine the job and model layers. */
#include "client/lib/jobs/blocking_run.h"
#include "client/lib/jobs/future.h"
#include "client/lib/models/model.h"

/* Pins the model of `job`, if any, and validates the job. Then submits it if `submitted` is not
 * NULL, and otherwise runs it and fills `results`. */
static int execute_job(convd_client *client, const struct convd_job *job,
                       const struct convd_operands *operands, struct convd_result *results,
                       convd_future **submitted)
{
    struct convd_job pinned;
    int code = model_pin_job(&job, &pinned);
    if (!code) {
        struct checked_job checked;
        if (!(code = job_check(job, operands, &checked)) && !(code = job_check_memory(&checked))) {
            checked.bind_model = job->model ? model_bind_job : nullptr;
            code = submitted ? future_submit(client, &checked, submitted)
                             : job_run_blocking(client, &checked, results);
        }
        checked_job_free(&checked);
    }
    convd_model_free(pinned.model);
    return code;
}

static convd_client *get_model_client(const struct convd_job *job)
{
    return job->model ? job->model->client : nullptr;
}

static int run_job(convd_client *client, const struct convd_job *job,
                   const struct convd_operands *operands, struct convd_result *results)
{
    int code = execute_job(client, job, operands, results, nullptr);
    int output_count = operands ? operands->output_count : 1;
    for (int i = 0; code && output_count <= CONVD_MAX_PORTS && i < output_count; i++)
        results[i].array = (struct convd_array){};
    return code;
}

int convd_run(convd_client *client, const struct convd_job *job, struct convd_result *result)
{
    return run_job(client, job, nullptr, result);
}

int convd_model_run(const struct convd_job *job, const struct convd_operands *operands,
                    struct convd_result *results)
{
    return run_job(get_model_client(job), job, operands, results);
}

int convd_submit(convd_client *client, const struct convd_job *job, convd_future **submitted)
{
    *submitted = nullptr;
    return execute_job(client, job, nullptr, nullptr, submitted);
}

int convd_model_submit(const struct convd_job *job, const struct convd_operands *operands,
                       convd_future **submitted)
{
    *submitted = nullptr;
    return execute_job(get_model_client(job), job, operands, nullptr, submitted);
}
