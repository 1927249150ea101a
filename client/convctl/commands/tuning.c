/* Implements the planner commands: explain, bench and tune. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/convctl/error.h"
#include "client/convctl/operands.h"
#include "client/convctl/output/format.h"
#include "client/convctl/output/plan_report.h"
#include "client/convctl/parse/enum_names.h"
#include "client/convctl/parse/job_file.h"
#include "client/convctl/parse/values.h"

constexpr int MAX_FILE_BYTES = 256 << 20;

typedef int planner_function(convd_client *client, const struct convd_job *job, bool resident_b,
                             struct convd_plans *plans);

struct batch {
    struct invocation *invocation;
    planner_function *call;
    char **argument_buffer; /* a buffer for a copy of the invocation's arguments */
    int job_count, started_count, failed_count;
};

static void print_heading(const struct batch *batch, const char *title, const char *label,
                          bool resident)
{
    bool json = batch->invocation->settings.json;
    if (json && (batch->job_count == 1 || batch->call == convd_explain))
        return;
    FILE *stream = json ? stderr : stdout;
    if (batch->job_count > 1)
        fprintf(stream, "[%d/%d] ", batch->started_count, batch->job_count);
    print_escaped(stream, title);
    fputs(resident ? " --resident-filter" : "", stream);
    fputs(label[0] ? "  # " : "", stream);
    print_escaped(stream, label);
    fputc('\n', stream);
    fflush(stream);
}

/* Records and reports a failed job. Returns true if the batch has several jobs, and so continues.
 */
static bool record_job_failure(struct batch *batch, const char *title, const char *label,
                               bool resident)
{
    batch->failed_count++;
    if (batch->invocation->settings.json && !print_plans_json(title, label, resident, nullptr))
        return false;
    if (batch->job_count > 1)
        print_error();
    return batch->job_count > 1;
}

/* Returns true if `code` affects one job only, unlike a lost connection. */
static bool is_job_error(int code)
{
    return code == CONVD_INVALID_ARGUMENT || code == CONVD_UNSUPPORTED ||
           code == CONVD_QUOTA_EXCEEDED || code == CONVD_OUT_OF_MEMORY ||
           code == CONVD_DEADLINE_EXCEEDED || code == CONVD_DEVICE_FAILED;
}

/* Runs `batch->call` on `job` and prints the plans. By default tuning covers both a resident and a
 * non-resident filter, because each has its own fastest plan. */
static bool query_planner(struct batch *batch, const struct convd_job *job, const char *title,
                          const char *label)
{
    const struct settings *settings = &batch->invocation->settings;
    bool has_filter = job->b.dtype && get_direction(job->op) != DIRECTION_BACKWARD_FILTER;
    bool resident_only = has_filter && (job->b.handle.session ||
                                        (settings->resident_filter && !settings->fresh_filter));
    bool include_resident = has_filter && (settings->resident_filter ||
                                           (batch->call == convd_tune && !settings->fresh_filter));
    if (!invocation_connect(batch->invocation))
        return false;
    for (int resident = resident_only; resident <= (resident_only || include_resident);
         resident++) {
        print_heading(batch, title, label, resident);
        struct convd_plans plans;
        int code = batch->call(batch->invocation->client, job, resident, &plans);
        if (!check_status(code))
            return is_job_error(code) && record_job_failure(batch, title, label, resident);
        if (!settings->json)
            print_plans(&plans);
        bool printed = !settings->json || print_plans_json(title, label, resident, &plans);
        free(plans.plans);
        fflush(stdout);
        if (!printed)
            return false;
    }
    return true;
}

static bool run_layer(void *context, const struct layer_spec *parsed_layer)
{
    /* Parses the command line again, so that its options override the descriptor's. */
    struct batch *batch = context;
    const struct invocation *invocation = batch->invocation;
    struct settings settings = {.layer = *parsed_layer};
    int count = invocation->argument_count;
    memcpy(batch->argument_buffer, invocation->arguments, count * sizeof(char *));
    if (!options_parse(batch->argument_buffer, &count,
                       invocation->command->option_groups | OPTIONS_HELP, &settings))
        return false;

    char title[2048] = "";
    FILE *stream = fmemopen(title, sizeof title - 1, "w");
    if (!stream)
        return set_error("%s", strerror(errno));
    print_layer(stream, &settings.layer);
    fclose(stream);

    batch->started_count++;
    struct convd_job job;
    if (layer_to_job(&settings.layer, &job))
        return query_planner(batch, &job, title, parsed_layer->label);
    print_heading(batch, title, parsed_layer->label, false);
    return record_job_failure(batch, title, parsed_layer->label, false);
}

static bool count_layer(void *context, const struct layer_spec *)
{
    ((struct batch *)context)->job_count++;
    return true;
}

/* Runs the jobs in `text`. Parses it twice, so that a syntax error on any line is reported before
 * any job runs. */
static bool run_text(struct batch *batch, const char *path, const char *text, size_t size)
{
    struct descriptor_reader reader = {.visit = count_layer, .context = batch};
    if (!descriptors_read(&reader, text, size))
        return path && prefix_error("%s:%d", path, reader.line_number);
    if (batch->job_count == 0)
        return set_error("%s has no job; see convctl %s --help", path ? path : "the command line",
                         batch->invocation->command->name);
    reader = (struct descriptor_reader){.visit = run_layer, .context = batch};
    if (!descriptors_read(&reader, text, size))
        return false;
    return batch->failed_count == 0 ||
           set_error("%d of %d jobs failed", batch->failed_count, batch->job_count);
}

static bool copy_file(const char *path, FILE *destination)
{
    FILE *source = strcmp(path, "-") == 0 ? stdin : fopen(path, "re");
    if (!source)
        return set_error("%s: %s", path, strerror(errno));
    char chunk[BUFSIZ];
    size_t size, total = 0;
    while (total <= MAX_FILE_BYTES && !feof(source) && !ferror(source) &&
           (size = fread(chunk, 1, sizeof chunk, source)) > 0 &&
           fwrite(chunk, 1, size, destination) == size)
        total += size;
    bool copied = total > MAX_FILE_BYTES
                      ? set_error("%s is larger than %d MiB", path, MAX_FILE_BYTES >> 20)
                      : feof(source) || set_error("%s: %s", path, strerror(errno));
    fclose(source);
    return copied;
}

static bool run_descriptors(struct batch *batch)
{
    const struct invocation *invocation = batch->invocation;
    char **arguments = invocation->positional_arguments, *text = nullptr;
    const char *path = invocation->settings.jobs_path;
    int op;
    if (path && invocation->positional_count > 0)
        return set_error("--file cannot be combined with a job on the command line");
    if (invocation->positional_count == 1 && !find_name(get_operation_names(), arguments[0], &op) &&
        (access(arguments[0], F_OK) == 0 || strcmp(arguments[0], "-") == 0))
        path = arguments[0];

    size_t size;
    FILE *stream = open_memstream(&text, &size);
    if (!stream)
        return set_error("%s", strerror(errno));
    for (int i = 0; !path && i < invocation->positional_count; i++)
        fprintf(stream, "%s ", arguments[i]);
    /* The operator defaults to convolution. */
    if (!path && invocation->positional_count == 0 && invocation->settings.layer.x.count > 0)
        fputs("conv", stream);
    bool ok = !path || copy_file(path, stream);
    ok = (fclose(stream) == 0 || set_error("%s", strerror(errno))) && ok &&
         run_text(batch, path, text, size);
    free(text);
    return ok;
}

static bool run_operands(struct batch *batch, enum convd_op op)
{
    struct invocation *invocation = batch->invocation;
    const struct layer_spec *layer = &invocation->settings.layer;
    if (invocation->positional_count > 3 || invocation->settings.jobs_path || layer->x.count ||
        layer->w.count || layer->dtype || layer->with_bias || layer->with_residual)
        return set_error("specify a job either by one or two operands or by its shapes");
    struct operands operands;
    struct convd_array result;
    batch->job_count = batch->started_count = 1;
    bool ok = operands_open(invocation, op, invocation->positional_arguments + 1,
                            invocation->positional_count - 1, &operands) &&
              check_status(convd_describe(&operands.job, &result)) &&
              query_planner(batch, &operands.job, get_value_name(get_operation_names(), op), "");
    operands_close(&operands);
    return ok;
}

static bool run_batch(struct invocation *invocation, planner_function *call)
{
    const struct settings *settings = &invocation->settings;
    struct batch batch = {.invocation = invocation, .call = call};
    int op;
    if (invocation->positional_count > 1 &&
        find_name(get_operation_names(), invocation->positional_arguments[0], &op))
        return run_operands(&batch, op);
    if (settings->bias_path || settings->residual_path || settings->layer.job.target.count)
        return set_error("--bias, --residual, --x-shape and --w-shape require operands in files; "
                         "with shapes, use --with-bias, --with-residual, --x and --w");
    batch.argument_buffer = calloc(invocation->argument_count + 1, sizeof(char *));
    bool ok = batch.argument_buffer ? run_descriptors(&batch) : set_error("%s", strerror(errno));
    free(batch.argument_buffer);
    return ok;
}

bool command_explain(struct invocation *invocation)
{
    return run_batch(invocation, convd_explain);
}

bool command_bench(struct invocation *invocation)
{
    return run_batch(invocation, invocation->settings.all_plans ? convd_bench_all : convd_bench);
}

bool command_tune(struct invocation *invocation)
{
    return run_batch(invocation, convd_tune);
}
