/* Implements `convctl explain` and `convctl tune` for a model, which work layer by layer. */
#include <stdlib.h>
#include <string.h>

#include "client/convctl/commands/models.h"
#include "client/convctl/error.h"
#include "client/convctl/output/format.h"
#include "client/convctl/output/plan_report.h"
#include "client/convctl/output/table.h"

static double sum_layer_times_ns(const struct convd_model_description *description)
{
    double total_time_ns = 0;
    for (size_t i = 0; i < description->layer_count; i++)
        total_time_ns += description->layers[i].measured_ns;
    return total_time_ns;
}

static void print_layers(const struct convd_model_description *description)
{
    double total_time_ns = sum_layer_times_ns(description);
    printf("%10s %6s %8s  layer\n", "time", "share", "GFLOP/s");
    for (size_t i = 0; i < description->layer_count; i++) {
        const struct convd_layer *layer = &description->layers[i];
        printf("%10s %5.1f%% ", format_duration(layer->measured_ns).text,
               total_time_ns > 0 ? 100 * layer->measured_ns / total_time_ns : 0);
        if (layer->multiply_adds > 0 && layer->measured_ns > 0)
            printf("%8.0f  ", 2 * layer->multiply_adds / layer->measured_ns);
        else
            printf("%10s", "");
        print_escaped(stdout, layer->name);
        fputs(": ", stdout);
        print_escaped(stdout, layer->operation);
        fputs(" [", stdout);
        print_integers(stdout, layer->shape.value, layer->shape.count);
        fputs("] by ", stdout);
        print_escaped(stdout, layer->plan);
        putchar('\n');
    }
    printf("%10s in %zu layers on ", format_duration(total_time_ns).text, description->layer_count);
    print_escaped(stdout, description->device);
    printf(", with %s of weights and %s of workspace\n",
           format_size((double)description->constant_bytes).text,
           format_size((double)description->workspace_bytes).text);
}

static bool add_layer(cJSON *layers, const struct convd_layer *layer)
{
    cJSON *item = cJSON_CreateObject(), *shape = cJSON_AddArrayToObject(item, "shape");
    bool added = cJSON_AddItemToArray(layers, item);
    for (int i = 0; added && i < layer->shape.count; i++)
        added = cJSON_AddItemToArray(shape, cJSON_CreateNumber((double)layer->shape.value[i]));
    return added && cJSON_AddStringToObject(item, "name", layer->name) &&
           cJSON_AddStringToObject(item, "operation", layer->operation) &&
           cJSON_AddStringToObject(item, "plan", layer->plan) &&
           cJSON_AddNumberToObject(item, "multiply_adds", layer->multiply_adds) &&
           cJSON_AddNumberToObject(item, "estimated_ns", layer->estimated_ns) &&
           cJSON_AddNumberToObject(item, "measured_ns", layer->measured_ns);
}

static bool print_layers_json(const struct convd_model_description *description)
{
    cJSON *root = cJSON_CreateObject();
    bool built =
        cJSON_AddStringToObject(root, "device", description->device) &&
        cJSON_AddNumberToObject(root, "measured_ns", sum_layer_times_ns(description)) &&
        cJSON_AddNumberToObject(root, "constant_bytes", (double)description->constant_bytes) &&
        cJSON_AddNumberToObject(root, "workspace_bytes", (double)description->workspace_bytes);
    cJSON *layers = cJSON_AddArrayToObject(root, "layers");
    for (size_t i = 0; built && i < description->layer_count; i++)
        built = layers && add_layer(layers, &description->layers[i]);
    bool printed = print_json(built ? root : nullptr);
    cJSON_Delete(root);
    return printed;
}

bool command_explain_model(struct invocation *invocation)
{
    struct model_run run;
    struct convd_model_description description = {};
    bool ok = model_run_open(invocation, nullptr, &run) &&
              check_status(convd_model_inspect(&run.operands.job, &run.lists, CONVD_TIMED_LAYERS,
                                               &description));
    if (ok && invocation->settings.json)
        ok = print_layers_json(&description);
    else if (ok)
        print_layers(&description);
    convd_model_description_free(&description);
    model_run_close(&run);
    return ok;
}

static bool print_tuned_layer(const struct convd_layer *layer, const struct convd_plans *plans,
                              bool is_json)
{
    if (is_json)
        return print_plans_json(layer->operation, layer->name, true, plans);
    print_escaped(stdout, layer->name);
    fputs(": ", stdout);
    print_escaped(stdout, layer->operation);
    fputs(" [", stdout);
    print_integers(stdout, layer->shape.value, layer->shape.count);
    puts("]");
    print_plans(plans);
    return true;
}

bool command_tune_model(struct invocation *invocation)
{
    struct model_run run;
    bool ok = model_run_open(invocation, nullptr, &run), has_layer = true;
    for (int index = 0; ok && has_layer && fflush(stdout) == 0; index++) {
        struct convd_layer layer;
        struct convd_plans plans;
        ok = check_status(convd_model_tune(&run.operands.job, &run.lists, index, &layer, &plans));
        if ((has_layer = plans.count > 0))
            ok = print_tuned_layer(&layer, &plans, invocation->settings.json);
        else if (ok && index == 0)
            fputs("convctl: the model has no convolution or matmul to tune\n", stderr);
        free(plans.plans);
    }
    model_run_close(&run);
    return ok;
}
