#include "server/inference/infer_response.h"

#include <cJSON.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "server/inference/tensor_json.h"

/* Bounds the text of the response's or one output's object, apart from strings and data. */
static constexpr int MAX_OBJECT_BYTES = 160 + sizeof(struct formatted_shape);

/* The longest escape, such as \u0001, has six bytes. cJSON needs a few spare bytes. */
static int get_max_string_bytes(const char *text)
{
    return 6 * (int)strlen(text) + 8;
}

static char *write_string(char *out, const char *prefix, const char *text)
{
    out = stpcpy(out, prefix);
    cJSON item = {.type = cJSON_String, .valuestring = (char *)text};
    cJSON_PrintPreallocated(&item, out, get_max_string_bytes(text), false);
    return out + strlen(out);
}

struct response_size infer_response_measure(const struct infer_response *response)
{
    const struct infer_request *request = response->request;
    struct response_size size = {.max_bytes = MAX_OBJECT_BYTES + get_max_string_bytes(request->id) +
                                              get_max_string_bytes(response->model_name)};
    for (int i = 0; i < request->output_count; i++) {
        struct requested_output requested = request->outputs[i];
        const struct tensor_desc *array = &response->outputs[requested.index].array;
        size.max_bytes +=
            MAX_OBJECT_BYTES +
            get_max_string_bytes(graph_get_output_name(request->graph, requested.index)) +
            (requested.is_binary ? get_tensor_bytes(array) : tensor_json_get_max_bytes(array));
        size.json_element_count += requested.is_binary ? 0 : tensor_desc_count_elements(array);
    }
    return size;
}

static char *write_output(char *out, const struct infer_response *response,
                          struct requested_output requested)
{
    const struct server_job_output *output = &response->outputs[requested.index];
    out = write_string(
        out, "{\"name\":", graph_get_output_name(response->request->graph, requested.index));
    out = write_string(out, ",\"datatype\":", datatype_get_name(output->array.dtype));
    out = stpcpy(stpcpy(out, ",\"shape\":"), tensor_desc_format_shape(&output->array).text);
    if (requested.is_binary)
        out += sprintf(out, ",\"parameters\":{\"binary_data_size\":%" PRId64 "}",
                       get_tensor_bytes(&output->array));
    else
        out = tensor_json_write(stpcpy(out, ",\"data\":"), &output->array, output->data);
    return stpcpy(out, "}");
}

size_t infer_response_write(const struct infer_response *response, struct message_buffer *buffer)
{
    const struct infer_request *request = response->request;
    char *start = (char *)buffer->bytes;
    char *out = write_string(start, "{\"model_name\":", response->model_name);
    out = write_string(out, ",\"model_version\":", request->graph->version);
    if (*request->id)
        out = write_string(out, ",\"id\":", request->id);
    out = stpcpy(out, ",\"outputs\":[");
    for (int i = 0; i < request->output_count; i++)
        out = write_output(stpcpy(out, i ? "," : ""), response, request->outputs[i]);
    out = stpcpy(out, "]}");

    size_t json_size = (size_t)(out - start);
    bool has_binary_output = false;
    for (int i = 0; i < request->output_count; i++) {
        const struct server_job_output *output = &response->outputs[request->outputs[i].index];
        has_binary_output |= request->outputs[i].is_binary;
        if (request->outputs[i].is_binary && output->data)
            out = mempcpy(out, output->data, (size_t)get_tensor_bytes(&output->array));
    }
    buffer->end = (size_t)(out - start);
    return has_binary_output ? json_size : 0;
}
