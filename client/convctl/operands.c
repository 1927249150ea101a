#include "client/convctl/operands.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/convctl/error.h"

constexpr int OPERATOR_INPUT_COUNT = 4;

/* Copies the arrays into the job, unless the job runs a model. */
static void copy_arrays_to_job(struct operands *operands)
{
    struct convd_job *job = &operands->job;
    struct convd_array *slots[OPERATOR_INPUT_COUNT] = {&job->a, &job->b, &job->bias,
                                                       &job->residual};
    for (int i = 0; !job->model && i < OPERATOR_INPUT_COUNT; i++)
        *slots[i] = operands->inputs[i].array;
}

const char *find_tensor_name(const char *argument)
{
    const char *separator = argument + strcspn(argument, "@/");
    const char *extension = strrchr(argument, '.');
    if (*separator != '@')
        return nullptr;
    bool is_file = (extension && strcmp(extension, ".npy") == 0) || access(argument, F_OK) == 0;
    return separator == argument || !is_file ? separator + 1 : nullptr;
}

static bool open_tensor(struct invocation *invocation, const char *argument, const char *name,
                        struct convd_array *tensor)
{
    const char *tenant = argument[0] == '@' ? nullptr : strndupa(argument, name - 1 - argument);
    return invocation_connect(invocation) &&
           check_status(convd_open(invocation->client, tenant, name, tensor));
}

bool operands_allocate(struct operands *operands, int count)
{
    operands->inputs = calloc((size_t)count + 1, sizeof *operands->inputs);
    operands->readers = calloc((size_t)count + 1, sizeof *operands->readers);
    if (!operands->inputs || !operands->readers)
        return set_error("out of memory for %d operands", count);
    operands->count = count;
    return true;
}

/* Reads the type and shape of operand `index` from `source`: a file or a named tensor. */
static bool open_operand(struct invocation *invocation, const char *source,
                         struct operands *operands, int index)
{
    struct convd_array *array = &operands->inputs[index].array;
    const char *name = find_tensor_name(source);
    if (name)
        return open_tensor(invocation, source, name, array);
    for (int i = 0; strcmp(source, "-") == 0 && i < index; i++)
        if (operands->readers[i].file == stdin)
            return set_error("only one operand can come from standard input");
    if (!npy_open(source, &operands->readers[index]))
        return false;
    *array = operands->readers[index].header.array;
    return true;
}

bool operands_open(struct invocation *invocation, enum convd_op op, char **arguments, int count,
                   struct operands *operands)
{
    const struct settings *settings = &invocation->settings;
    const char *sources[OPERATOR_INPUT_COUNT] = {arguments[0], count > 1 ? arguments[1] : nullptr,
                                                 settings->bias_path, settings->residual_path};
    *operands = (struct operands){.job = settings->layer.job};
    operands->job.op = op;
    enum direction direction = get_direction(op);
    if (direction != DIRECTION_FORWARD && operands->job.target.count == 0)
        return set_error("--%s-shape is required: it sets the result's shape",
                         direction == DIRECTION_BACKWARD_DATA ? "x" : "w");
    if (!operands_allocate(operands, OPERATOR_INPUT_COUNT))
        return false;
    for (int i = 0; i < OPERATOR_INPUT_COUNT; i++)
        if (sources[i] && !open_operand(invocation, sources[i], operands, i))
            return false;
    copy_arrays_to_job(operands);
    return true;
}

bool operands_open_model_inputs(struct invocation *invocation, char **arguments, int count,
                                struct operands *operands)
{
    *operands = (struct operands){.job = invocation->settings.layer.job};
    if (count > CONVD_MAX_PORTS)
        return set_error("%d inputs were given, but a model takes at most %d", count,
                         CONVD_MAX_PORTS);
    if (!operands_allocate(operands, count))
        return false;
    for (int i = 0; i < count; i++) {
        char *source = arguments[i], *separator = strchr(source, '=');
        if (separator && source[0] != '@' && access(source, F_OK) != 0) {
            *separator = '\0';
            operands->inputs[i].name = source;
            source = separator + 1;
        }
        if (!open_operand(invocation, source, operands, i))
            return false;
    }
    return true;
}

bool operands_read(convd_client *client, struct operands *operands)
{
    for (int i = 0; i < operands->count; i++) {
        struct convd_array *array = &operands->inputs[i].array;
        if (!operands->readers[i].file)
            continue;
        if (!check_status(convd_alloc(client, npy_get_data_bytes(array), &array->data)))
            return prefix_error("%s", operands->readers[i].path);
        if (!npy_read(&operands->readers[i], array->data))
            return false;
    }
    copy_arrays_to_job(operands);
    return true;
}

void operands_close(struct operands *operands)
{
    for (int i = 0; i < operands->count; i++) {
        if (!operands->inputs[i].array.handle.session)
            convd_free(operands->inputs[i].array.data);
        npy_close(&operands->readers[i]);
    }
    free(operands->inputs);
    free(operands->readers);
}
