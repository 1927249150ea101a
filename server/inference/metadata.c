#include "server/inference/metadata.h"

#include <stdio.h>

#include "server/inference/tensor_json.h"
#include "server/rpc/graph_create.h"

#define PLATFORM "onnx_onnxv1"

/* Returns `document` if `is_complete` is set, and otherwise deletes it. */
static cJSON *finish_document(cJSON *document, bool is_complete)
{
    if (!is_complete)
        cJSON_Delete(document);
    return is_complete ? document : nullptr;
}

/* Appends a new object with `name` to `array`. Returns NULL if memory runs out. */
static cJSON *append_named_object(cJSON *array, const char *name)
{
    cJSON *object = array ? cJSON_CreateObject() : nullptr;
    return cJSON_AddItemToArray(array, object) && cJSON_AddStringToObject(object, "name", name)
               ? object
               : nullptr;
}

cJSON *metadata_describe_server(void)
{
    return cJSON_Parse("{\"name\":\"convd\",\"version\":\"" CONVD_VERSION "\","
                       "\"extensions\":[\"binary_tensor_data\",\"model_configuration\"]}");
}

/* Adds `ports` to `document` as the array `key`, without their first `skipped_axis_count` axes. */
static bool add_ports(cJSON *document, const char *key, Convd__Port *const *ports, size_t count,
                      bool is_config, int skipped_axis_count)
{
    cJSON *array = cJSON_AddArrayToObject(document, key);
    for (size_t i = 0; i < count; i++) {
        const Convd__Port *port = ports[i];
        char datatype[16];
        snprintf(datatype, sizeof datatype, "%s%s", is_config ? "TYPE_" : "",
                 datatype_get_name(port->dtype ? (enum dtype)port->dtype : DTYPE_F32));
        struct formatted_shape shape = {"[-1]"};
        if (!port->unknown_rank)
            shape = format_shape((int)port->n_shape - skipped_axis_count,
                                 port->shape + skipped_axis_count);
        cJSON *object = append_named_object(array, port->name);
        if (!cJSON_AddStringToObject(object, is_config ? "data_type" : "datatype", datatype) ||
            !cJSON_AddRawToObject(object, is_config ? "dims" : "shape", shape.text))
            return false;
    }
    return array != nullptr;
}

cJSON *metadata_describe_model(const char *name, const struct graph *graph)
{
    struct graph_message message;
    const Convd__GraphInfo *info = encode_graph(&message, graph, 0);
    char versions[sizeof graph->version + 4];
    snprintf(versions, sizeof versions, "[\"%s\"]", graph->version);
    cJSON *document = cJSON_CreateObject();
    return finish_document(
        document, cJSON_AddStringToObject(document, "name", name) &&
                      cJSON_AddRawToObject(document, "versions", versions) &&
                      cJSON_AddStringToObject(document, "platform", PLATFORM) &&
                      add_ports(document, "inputs", info->inputs, info->n_inputs, false, 0) &&
                      add_ports(document, "outputs", info->outputs, info->n_outputs, false, 0));
}

static bool have_variable_first_axis(Convd__Port *const *ports, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!ports[i]->unknown_rank && (ports[i]->n_shape < 2 || ports[i]->shape[0] >= 0))
            return false;
    return true;
}

/* As in Triton, `dims` omit the batch axis if `max_batch_size` is not 0. Only memory limits the
 * size of that axis. */
cJSON *metadata_describe_config(const char *name, const struct graph *graph)
{
    struct graph_message message;
    const Convd__GraphInfo *info = encode_graph(&message, graph, 0);
    bool has_batch_axis = have_variable_first_axis(info->inputs, info->n_inputs) &&
                          have_variable_first_axis(info->outputs, info->n_outputs);
    cJSON *document = cJSON_CreateObject();
    return finish_document(
        document,
        cJSON_AddStringToObject(document, "name", name) &&
            cJSON_AddStringToObject(document, "platform", PLATFORM) &&
            cJSON_AddStringToObject(document, "backend", "convd") &&
            cJSON_AddNumberToObject(document, "max_batch_size", has_batch_axis ? INT32_MAX : 0) &&
            add_ports(document, "input", info->inputs, info->n_inputs, true, has_batch_axis) &&
            add_ports(document, "output", info->outputs, info->n_outputs, true, has_batch_axis));
}

cJSON *metadata_list_models(const struct tenant *tenant)
{
    cJSON *document = cJSON_CreateArray();
    for (const struct name_entry *name = names_find_next(tenant, ""); name;
         name = names_find_next(tenant, name->text)) {
        if (!name->value.graph)
            continue;
        cJSON *object = append_named_object(document, name->text);
        if (!cJSON_AddStringToObject(object, "version", name->value.graph->version) ||
            !cJSON_AddStringToObject(object, "state", "READY"))
            return finish_document(document, false);
    }
    return document;
}
