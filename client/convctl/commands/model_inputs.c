/* Reads a model's inputs from files, or generates them. */
#include <stdlib.h>
#include <string.h>

#include "client/convctl/commands/models.h"
#include "client/convctl/error.h"
#include "client/convctl/parse/values.h"

/* Sets the shape of `array` as `port` declares it. A dynamic size is that of the same axis of
 * `first`, the first input, if that has one, and a dynamic batch size is otherwise 1. */
static bool set_declared_shape(const struct convd_typed_port *port, const struct convd_array *first,
                               struct convd_array *array)
{
    array->rank = port->shape.count;
    for (int axis = 0; axis < array->rank; axis++) {
        int64_t size = port->shape.value[axis];
        if (size < 0 && first && axis < first->rank)
            size = first->shape[axis];
        if (size < 0 && axis > 0)
            return set_error("the model's input \"%s\" has no fixed size; set its shape with --x, "
                             "or pass the inputs as files",
                             port->name);
        array->shape[axis] = size < 0 ? 1 : size;
    }
    return true;
}

/* Integers may be indices, so they are 0 or 1. Other values are from 0.5 to 1. */
static void fill_array(const struct convd_array *array)
{
    size_t size = convd_dtype_size(array->dtype), count = npy_get_data_bytes(array) / size;
    for (size_t i = 0; i < count; i++) {
        unsigned pattern = i * 37 % 128;
        union {
            float f32;
            double f64;
            uint64_t bits;
        } value = {.bits = i % 2 == 0};
        if (array->dtype == CONVD_F32)
            value.f32 = 0.5F + (float)pattern / 256;
        else if (array->dtype == CONVD_F64)
            value.f64 = 0.5 + (double)pattern / 256;
        else if (array->dtype == CONVD_F16 || array->dtype == CONVD_BF16)
            value.bits = array->dtype == CONVD_F16 ? 0x3800 | pattern << 3 : 0x3f00 | pattern;
        memcpy((char *)array->data + i * size, &value, size);
    }
}

static bool generate_inputs(struct invocation *invocation,
                            const struct convd_model_description *description,
                            struct operands *operands)
{
    const char *shapes = invocation->settings.input_shapes;
    char *position, *word = strtok_r(strdupa(shapes ? shapes : ""), " ", &position);
    if (!operands_allocate(operands, description->input_count))
        return false;
    for (int i = 0; i < description->input_count; i++) {
        struct convd_typed_port port = description->inputs[i];
        struct convd_array *array = &operands->inputs[i].array, dense;
        array->dtype = description->inputs[i].dtype;
        if (word && !parse_integers(word, &port.shape))
            return prefix_error("the shape of input \"%s\"", port.name);
        word = word ? strtok_r(nullptr, " ", &position) : nullptr;
        if (!set_declared_shape(&port, i ? &operands->inputs[0].array : nullptr, array) ||
            !check_status(
                convd_describe(&(struct convd_job){.op = CONVD_COPY, .a = *array}, &dense)) ||
            !check_status(convd_alloc(invocation->client, npy_get_data_bytes(array), &array->data)))
            return false;
        fill_array(array);
    }
    return !word || set_error("\"%.60s\" has more shapes than the model's %d inputs", shapes,
                              description->input_count);
}

/* A float64 file is read as float32, except for an input that is float64. */
static void match_float64_inputs(const struct convd_model_description *description,
                                 struct operands *operands)
{
    for (int i = 0; i < operands->count; i++) {
        struct convd_input *input = &operands->inputs[i];
        struct npy_header *header = &operands->readers[i].header;
        for (int port = 0; header->is_float64 && port < description->input_count; port++) {
            if ((input->name ? !strcmp(input->name, description->inputs[port].name) : port == i) &&
                description->inputs[port].dtype == CONVD_F64) {
                input->array.dtype = header->array.dtype = CONVD_F64;
                header->is_float64 = false;
            }
        }
    }
}

bool model_run_open(struct invocation *invocation, convd_model *model, struct model_run *run)
{
    struct operands *operands = &run->operands;
    int file_count = invocation->positional_count - 1;
    *run = (struct model_run){.operands.job = invocation->settings.layer.job};
    if (file_count > 0 && invocation->settings.input_shapes)
        return set_error("--x cannot be combined with inputs in files");
    if ((file_count > 0 &&
         !operands_open_model_inputs(invocation, invocation->positional_arguments + 1, file_count,
                                     operands)) ||
        !(model ? check_status(convd_model_pin(model, &operands->job.model))
                : model_from_argument(invocation, invocation->positional_arguments[0],
                                      &operands->job.model)))
        return false;
    struct convd_model_description description;
    bool ok = check_status(convd_model_inspect(&operands->job, nullptr, CONVD_PORTS, &description));
    if (ok && file_count > 0) {
        match_float64_inputs(&description, operands);
        ok = operands_read(invocation->client, operands);
    } else if (ok && invocation->command->run != command_run) {
        ok = generate_inputs(invocation, &description, operands);
    }
    run->lists = (struct convd_operands){.inputs = operands->inputs,
                                         .input_count = operands->count,
                                         .output_count = description.output_count};
    convd_model_description_free(&description);
    return ok;
}

int model_run_discard_outputs(const struct model_run *run)
{
    struct convd_result results[CONVD_MAX_PORTS];
    int code = convd_model_run(&run->operands.job, &run->lists, results);
    for (int i = 0; !code && i < run->lists.output_count; i++)
        convd_free(results[i].array.data);
    return code;
}

void model_run_close(struct model_run *run)
{
    convd_model_free(run->operands.job.model);
    operands_close(&run->operands);
}
