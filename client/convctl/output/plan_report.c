#include "client/convctl/output/plan_report.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/convctl/error.h"
#include "client/convctl/output/format.h"
#include "client/convctl/output/table.h"
#include "client/convctl/parse/enum_names.h"
#include "client/convctl/parse/values.h"

static void print_integer_option(FILE *stream, const char *name, const struct convd_ints *values,
                                 int64_t default_value)
{
    bool differs_from_default = false;
    for (int i = 0; i < values->count; i++)
        differs_from_default |= values->value[i] != default_value;
    if (differs_from_default) {
        fprintf(stream, " --%s ", name);
        print_integers(stream, values->value, values->count);
    }
}

static void print_padding(FILE *stream, const struct convd_job *job)
{
    const struct convd_ints *before = &job->padding, *after = &job->padding_after;
    if (job->pad_same) {
        fputs(" --padding same", stream);
    } else if (memcmp(before->value, after->value, after->count * sizeof *after->value) == 0) {
        print_integer_option(stream, "padding", before, 0);
    } else {
        for (int i = 0; i < before->count; i++)
            fprintf(stream, "%s%" PRId64 ":%" PRId64, i ? "," : " --padding ", before->value[i],
                    after->value[i]);
    }
}

static void print_enum_option(FILE *stream, const char *name, const struct named_value *names,
                              int value, int default_value)
{
    if (value && value != default_value)
        fprintf(stream, " --%s %s", name, get_value_name(names, value));
}

void print_layer(FILE *stream, const struct layer_spec *layer)
{
    const struct convd_job *job = &layer->job;
    fputs(get_value_name(get_operation_names(), job->op), stream);
    print_integer_option(stream, "x", &layer->x, INT64_MIN);
    print_integer_option(stream, "w", &layer->w, INT64_MIN);
    print_integer_option(stream, "stride", &job->stride, 1);
    print_padding(stream, job);
    print_integer_option(stream, "dilation", &job->dilation, 1);
    print_integer_option(stream, "output-padding", &job->output_padding, 0);
    print_integer_option(stream, "groups", &job->groups, 1);
    print_enum_option(stream, "dtype", get_dtype_names(), layer->dtype, CONVD_F32);
    print_enum_option(stream, "out-dtype", get_dtype_names(), job->out_dtype, layer->dtype);
    print_enum_option(stream, "layout", get_layout_names(), job->layout, CONVD_LAYOUT_NCHW);
    print_enum_option(stream, "out-layout", get_layout_names(), job->out_layout,
                      job->layout ? job->layout : CONVD_LAYOUT_NCHW);
    print_enum_option(stream, "filter-layout", get_filter_layout_names(), job->filter_layout, 0);
    fputs(layer->with_bias ? " --with-bias" : "", stream);
    fputs(layer->with_residual ? " --with-residual" : "", stream);
    print_enum_option(stream, "activation", get_activation_names(), job->activation, 0);
    if (job->activation == CONVD_CLAMP || job->activation == CONVD_LEAKY_RELU)
        fprintf(stream, ":%g", job->alpha);
    if (job->activation == CONVD_CLAMP)
        fprintf(stream, ":%g", job->beta);
}

static void print_plan(const struct convd_plan *plan, bool timed)
{
    printf("  %c ", plan->chosen ? '*' : ' ');
    if (timed && plan->measured_ns > 0)
        printf("%9s %8.1f ", format_duration(plan->measured_ns).text,
               2 * plan->multiply_adds / plan->measured_ns);
    else if (timed)
        printf("%9s %8s ", "not run", "");
    printf("%9s %9s  ", format_duration(plan->estimated_ns).text,
           format_size(plan->workspace_bytes).text);
    print_escaped(stdout, plan->plan);
    puts(plan->tuned ? " (tuned)" : "");
}

void print_plans(const struct convd_plans *plans)
{
    bool timed = false;
    for (size_t i = 0; i < plans->count; i++)
        timed |= plans->plans[i].measured_ns > 0;
    printf("    %s%9s %9s  plan on ", timed ? " measured  GFLOP/s " : "", "estimate", "workspace");
    print_escaped(stdout, plans->device);
    putchar('\n');
    for (size_t i = 0; i < plans->count; i++) {
        const struct convd_plan *plan = &plans->plans[i];
        if (plan->plan[0]) {
            print_plan(plan, timed);
            continue;
        }
        fputs("    ", stdout);
        if (!plan->tuned) {
            fputs("declined by ", stdout);
            print_escaped(stdout, plan->solver);
            fputs(": ", stdout);
        }
        print_escaped(stdout, plan->reason);
        putchar('\n');
    }
}

/* Adds `text` in escaped form: JSON must be UTF-8, and cJSON copies bytes unchecked. */
static bool add_escaped_string(cJSON *object, const char *key, const char *text)
{
    char *escaped = nullptr;
    size_t size;
    FILE *stream = open_memstream(&escaped, &size);
    if (!stream)
        return false;
    print_escaped(stream, text);
    bool added = fclose(stream) == 0 && cJSON_AddStringToObject(object, key, escaped);
    free(escaped);
    return added;
}

static bool add_plan(cJSON *applicable, cJSON *declined, const struct convd_plan *plan)
{
    if (!plan->plan[0])
        return add_escaped_string(declined, plan->solver, plan->reason);
    cJSON *entry = cJSON_CreateObject();
    return cJSON_AddItemToArray(applicable, entry) &&
           add_escaped_string(entry, "plan", plan->plan) &&
           cJSON_AddBoolToObject(entry, "chosen", plan->chosen) &&
           cJSON_AddBoolToObject(entry, "tuned", plan->tuned) &&
           cJSON_AddNumberToObject(entry, "workspace_bytes", (double)plan->workspace_bytes) &&
           cJSON_AddNumberToObject(entry, "estimated_ns", plan->estimated_ns) &&
           (plan->measured_ns == 0 ||
            cJSON_AddNumberToObject(entry, "measured_ns", plan->measured_ns));
}

static bool add_plans(cJSON *object, const struct convd_plans *plans)
{
    bool added = add_escaped_string(object, "device", plans->device) &&
                 cJSON_AddNumberToObject(object, "multiply_adds", plans->plans[0].multiply_adds);
    cJSON *applicable = cJSON_AddArrayToObject(object, "plans");
    cJSON *declined = cJSON_AddObjectToObject(object, "declined");
    for (size_t i = 0; added && i < plans->count; i++)
        added = applicable && declined && add_plan(applicable, declined, &plans->plans[i]);
    return added;
}

bool print_plans_json(const char *job, const char *label, bool resident_filter,
                      const struct convd_plans *plans)
{
    cJSON *object = cJSON_CreateObject();
    bool built = add_escaped_string(object, "job", job) &&
                 add_escaped_string(object, "label", label) &&
                 cJSON_AddBoolToObject(object, "resident_filter", resident_filter) &&
                 (plans ? add_plans(object, plans)
                        : add_escaped_string(object, "error", get_error_message()));
    bool printed = print_json(built ? object : nullptr);
    cJSON_Delete(object);
    return printed;
}
