/* Implements the model commands: load, run and unload. */
#include <errno.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "client/convctl/commands/models.h"

#include "client/convctl/error.h"
#include "client/convctl/operands.h"
#include "client/convctl/output/format.h"
#include "client/convctl/parse/enum_names.h"
#include "client/convctl/parse/job_file.h"
#include "client/convctl/parse/values.h"
#include "client/include/convd_onnx.h"

constexpr char ONNX_EXTENSION[] = ".onnx";
/* On a GPU, the second run captures the kernels, so that later ones are replayed. */
constexpr int WARM_UP_RUN_COUNT = 2;

static bool is_onnx_path(const char *argument)
{
    const char *extension = strrchr(argument, '.');
    return extension && strcasecmp(extension, ONNX_EXTENSION) == 0;
}

bool is_model_file(const char *argument)
{
    return argument[0] != '@' && is_onnx_path(argument);
}

static bool ignore_layer(void *, const struct layer_spec *)
{
    return true;
}

bool is_model_argument(const char *argument)
{
    struct stat status;
    int op;
    if (is_onnx_path(argument) || find_tensor_name(argument))
        return true;
    if (argument[0] == '-' || strpbrk(argument, " {") || miopen_is_driver(argument) ||
        miopen_is_command(argument) || find_name(get_operation_names(), argument, &op) ||
        (stat(argument, &status) == 0 && !S_ISDIR(status.st_mode)))
        return false;
    return !descriptors_read(&(struct descriptor_reader){.visit = ignore_layer}, argument,
                             strlen(argument));
}

static bool create_model(struct invocation *invocation, const char *path, convd_model **model)
{
    const char *precision = invocation->settings.precision;
    struct convd_onnx file;
    bool parsed = (convd_onnx_read(path, &file) == CONVD_OK &&
                   convd_onnx_set_precision(&file, precision) == CONVD_OK) ||
                  set_error("%s: %s", path, file.message);
    bool created =
        parsed && invocation_connect(invocation) &&
        (check_status(convd_model_create(invocation->client, &file.graph, nullptr, 0, model)) ||
         prefix_error("%s", path));
    convd_onnx_free(&file);
    return created;
}

static bool warm_up_model(const struct invocation *invocation, convd_model *model,
                          const char *shapes)
{
    struct invocation warm_up = {.command = invocation->command,
                                 .settings.input_shapes = shapes,
                                 .client = invocation->client};
    struct model_run run;
    bool ok = model_run_open(&warm_up, model, &run);
    for (int i = 0; ok && i < WARM_UP_RUN_COUNT; i++)
        ok = check_status(model_run_discard_outputs(&run));
    model_run_close(&run);
    return ok || prefix_error("the warm-up run for %.60s", shapes);
}

bool model_load(struct invocation *invocation, const char *path, const char *name)
{
    const struct settings *settings = &invocation->settings;
    convd_model *model = nullptr;
    bool ok = create_model(invocation, path, &model);
    for (int i = 0; ok && i < settings->warm_up.count; i++)
        ok = warm_up_model(invocation, model, settings->warm_up.text[i]);
    ok = ok && check_status(convd_model_publish(model, name, settings->shared ? CONVD_SHARED : 0));
    convd_model_free(model);
    return ok;
}

/* Returns the NAME of NAME, @NAME or TENANT@NAME, and sets `tenant` to the TENANT or to "". */
static const char *split_model_name(const char *argument, char tenant[CONVD_NAME_SIZE])
{
    const char *name = find_tensor_name(argument);
    snprintf(tenant, CONVD_NAME_SIZE, "%.*s", name ? (int)(name - 1 - argument) : 0, argument);
    return name ? name : argument;
}

bool model_from_argument(struct invocation *invocation, const char *argument, convd_model **model)
{
    if (is_model_file(argument))
        return create_model(invocation, argument, model);
    if (invocation->settings.precision)
        return set_error("--precision needs FILE.onnx: %.60s keeps the one that it was loaded with",
                         argument);
    char tenant[CONVD_NAME_SIZE];
    const char *name = split_model_name(argument, tenant);
    if (invocation_connect(invocation) &&
        check_status(convd_model_open(invocation->client, *tenant ? tenant : nullptr, name, model)))
        return true;
    if (name != argument || !invocation->command->run_model)
        return false;
    char *model_error = strdupa(get_error_message());
    descriptors_read(&(struct descriptor_reader){.visit = ignore_layer}, name, strlen(name));
    return prefix_error("the argument is not a file, a model (%s) or a job", model_error);
}

bool command_load(struct invocation *invocation)
{
    const struct settings *settings = &invocation->settings;
    if (settings->list_path && (invocation->positional_count || settings->name ||
                                settings->shared || settings->precision || settings->warm_up.count))
        return set_error(
            "--list cannot be combined with a file, --name, --shared, --precision or --warm-up");
    if (settings->list_path)
        return load_model_list(invocation);
    if (!invocation->positional_count)
        return set_error("load needs an ONNX file or --list");
    char *stem = basename(strdupa(invocation->positional_arguments[0]));
    if (is_onnx_path(stem))
        stem[strlen(stem) - strlen(ONNX_EXTENSION)] = '\0';
    const char *name = settings->name ? settings->name + (settings->name[0] == '@') : stem;
    return model_load(invocation, invocation->positional_arguments[0], name);
}

static bool unload_model(const struct invocation *invocation, const char *argument)
{
    char tenant[CONVD_NAME_SIZE];
    const char *name = split_model_name(argument, tenant);
    struct invocation owner = {.settings = invocation->settings};
    owner.settings.tenant = *tenant ? tenant : owner.settings.tenant;
    /* Opens the name as a model first, so that a tensor of that name is not deleted. */
    convd_model *model = nullptr;
    bool ok = invocation_connect(&owner) &&
              check_status(convd_model_open(owner.client, nullptr, name, &model));
    convd_model_free(model);
    ok = ok && check_status(convd_delete(owner.client, nullptr, name));
    convd_close(owner.client);
    return ok;
}

bool command_unload(struct invocation *invocation)
{
    for (int i = 0; i < invocation->positional_count; i++)
        if (!unload_model(invocation, invocation->positional_arguments[i]))
            return false;
    return true;
}

/* Writes output `index` of `count`. If there are several, inserts the index into `path`: y.npy
 * becomes y.0.npy. */
static bool write_output(const char *path, int index, int count, const struct convd_array *array)
{
    if (count == 1 || strcmp(path, "-") == 0)
        return npy_write(path, array);
    const char *extension = strrchr(path, '.');
    int stem =
        (int)(extension && strcmp(extension, ".npy") == 0 ? extension - path : (long)strlen(path));
    char *indexed_path;
    if (asprintf(&indexed_path, "%.*s.%d.npy", stem, path, index) < 0)
        return set_error("%s", strerror(errno));
    bool written = npy_write(indexed_path, array);
    free(indexed_path);
    return written;
}

static bool run_to_files(const struct model_run *run, const char *path)
{
    static struct convd_result results[CONVD_MAX_PORTS];
    if (!check_status(convd_model_run(&run->operands.job, &run->lists, results)))
        return false;
    bool written = true;
    for (int i = 0; i < run->lists.output_count; i++) {
        written = written && write_output(path, i, run->lists.output_count, &results[i].array);
        convd_free(results[i].array.data);
    }
    return written;
}

bool command_run(struct invocation *invocation)
{
    const char *output = invocation->settings.output;
    if (output[0] == '@')
        return set_error("run writes its outputs to files, and does not support -o @NAME");
    struct model_run run = {};
    bool ok = check_output_file(&invocation->settings) &&
              model_run_open(invocation, nullptr, &run) && run_to_files(&run, output);
    model_run_close(&run);
    return ok;
}
