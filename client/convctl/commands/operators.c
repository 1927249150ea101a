/* Implements the commands that run one operator, such as conv and matmul. */
#include <string.h>
#include <unistd.h>

#include "client/convctl/error.h"
#include "client/convctl/operands.h"
#include "client/convctl/output/atomic_file.h"
#include "client/convctl/output/format.h"
#include "client/convctl/parse/enum_names.h"
#include "client/convctl/parse/values.h"

static void print_report(const char *output, const struct convd_result *result)
{
    const struct convd_report *report = &result->report;
    print_escaped(stderr, output);
    fprintf(stderr, ": %s [", get_value_name(get_dtype_names(), result->array.dtype));
    print_integers(stderr, result->array.shape, result->array.rank);
    fputs("] by ", stderr);
    print_escaped(stderr, report->plan);
    fputs(" on ", stderr);
    print_escaped(stderr, report->device);
    fprintf(stderr, " in %s (queue %s, copy %s)\n", format_duration(report->kernel_ns).text,
            format_duration(report->queue_ns).text, format_duration(report->copy_ns).text);
}

bool check_output_file(const struct settings *settings)
{
    if (settings->shared || settings->layer.job.out_layout == CONVD_LAYOUT_ANY)
        return set_error(
            "--shared and --out-layout any require a named tensor as the output: -o @NAME");
    if (strcmp(settings->output, "-") == 0 && isatty(STDOUT_FILENO))
        return set_error("standard output is a terminal; redirect it, or set -o to a file");
    return output_check_writable(settings->output);
}

static bool run_to_file(struct invocation *invocation, struct operands *operands,
                        struct convd_result *result)
{
    /* Allocates the output here, so that it is in C order even if the input file is not. */
    struct convd_job *job = &operands->job;
    struct convd_array out;
    if (!check_output_file(&invocation->settings) || !check_status(convd_describe(job, &out)) ||
        !invocation_connect(invocation) || !operands_read(invocation->client, operands) ||
        !check_status(convd_alloc(invocation->client, npy_get_data_bytes(&out), &out.data)))
        return false;
    out.strided = false;
    job->out = out;
    bool ok = check_status(convd_run(invocation->client, job, result)) &&
              npy_write(invocation->settings.output, &out);
    convd_free(out.data);
    return ok;
}

static bool run_to_named_tensor(struct invocation *invocation, struct operands *operands,
                                const char *name, struct convd_result *result)
{
    struct convd_job *job = &operands->job;
    job->resident = true;
    if (!check_status(convd_describe(job, &result->array)) || !invocation_connect(invocation) ||
        !operands_read(invocation->client, operands))
        return false;
    /* convd_upload copies the tensor, so a copy without conversion needs no job. */
    bool is_upload = job->op == CONVD_COPY && !job->out_dtype && !job->out_layout && !job->report;
    unsigned flags = invocation->settings.shared ? CONVD_SHARED : 0;
    struct convd_array named_tensor;
    return (is_upload || check_status(convd_run(invocation->client, job, result))) &&
           check_status(convd_upload(invocation->client, is_upload ? &job->a : &result->array, name,
                                     flags, &named_tensor));
}

bool command_operator(struct invocation *invocation)
{
    int op = 0;
    find_name(get_operation_names(), invocation->command->name, &op);
    const char *output = invocation->settings.output;
    struct operands operands;
    struct convd_result result;
    bool ok = operands_open(invocation, op, invocation->positional_arguments,
                            invocation->positional_count, &operands) &&
              (output[0] == '@' ? run_to_named_tensor(invocation, &operands, output + 1, &result)
                                : run_to_file(invocation, &operands, &result));
    if (ok && operands.job.report)
        print_report(output, &result);
    operands_close(&operands);
    return ok;
}
