#include "server/inference/infer_request.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/utf8.h"
#include "engine/reclaim.h"
#include "server/inference/json_header.h"
#include "server/inference/tensor_json.h"

static constexpr size_t MAX_INLINE_FREE_BYTES = 8 << 20;
/* cJSON holds every integer up to this exactly, and a timeout of this many microseconds does not
 * overflow. */
static constexpr double MAX_EXACT_INTEGER = 0x1p50;

struct request_parser {
    struct infer_request *request;
    const uint8_t *body;
    size_t size;
    size_t binary_offset; /* of the next binary input */
    struct error *error;
};

static void unmap_buffer(struct reclaim_request *request)
{
    struct message_buffer *buffer = CONTAINER_OF(request, struct message_buffer, bytes);
    reclaim_discard_pages(request + 1, request->bytes - (int64_t)sizeof *request);
    free(buffer);
}

void free_buffer_async(struct message_buffer *buffer)
{
    if (!buffer || buffer->capacity <= MAX_INLINE_FREE_BYTES) {
        message_buffer_free(buffer);
        return;
    }
    quota_refund(buffer->account, (int64_t)buffer->capacity);
    struct reclaim_request *request = (struct reclaim_request *)buffer->bytes;
    *request =
        (struct reclaim_request){.release = unmap_buffer, .bytes = (int64_t)buffer->capacity};
    reclaim_submit(request);
}

/* Returns NULL if `object` has no member `name`, or if that is null. */
static const cJSON *get_member(const cJSON *object, const char *name)
{
    const cJSON *member =
        cJSON_IsObject(object) ? cJSON_GetObjectItemCaseSensitive(object, name) : nullptr;
    return cJSON_IsNull(member) ? nullptr : member;
}

static const cJSON *get_parameter(const cJSON *object, const char *name)
{
    return get_member(get_member(object, "parameters"), name);
}

/* Returns the value of `item` if it is a non-negative integer, and otherwise -1. */
static int64_t get_count(const cJSON *item)
{
    double value = cJSON_GetNumberValue(item);
    return value >= 0 && value <= MAX_EXACT_INTEGER && value == floor(value) ? (int64_t)value : -1;
}

/* Leaves `value` unchanged if `object` lacks the parameter `name`. */
static enum convd_error parse_flag(const cJSON *object, const char *name, bool *value,
                                   struct error *error)
{
    const cJSON *item = get_parameter(object, name);
    if (item && !cJSON_IsBool(item))
        return SET_INVALID_ERROR(error, "parameter %s must be true or false", name);
    *value = item ? cJSON_IsTrue(item) : *value;
    return CONVD_OK;
}

/* Rejects the extensions that would change a tensor's meaning if they were ignored. */
static enum convd_error reject_extensions(const cJSON *tensor, struct error *error)
{
    if (get_parameter(tensor, "shared_memory_region"))
        return SET_ERROR(error, CONVD_UNSUPPORTED,
                         "parameter shared_memory_region is not supported; use binary data");
    const cJSON *class_count = get_parameter(tensor, "classification");
    if (class_count && get_count(class_count) != 0)
        return SET_ERROR(error, CONVD_UNSUPPORTED,
                         "parameter classification is not supported; add TopK to the model");
    return CONVD_OK;
}

static enum convd_error allocate_input(struct request_parser *parser, struct infer_input *input)
{
    int64_t bytes = get_tensor_bytes(&input->array);
    input->buffer = message_buffer_create(parser->request->account, (size_t)bytes);
    if (input->buffer) {
        input->data = input->buffer->bytes;
        return CONVD_OK;
    }
    if (errno != EDQUOT)
        return SET_NO_MEMORY_ERROR(parser->error);
    parser->request->rejected_bytes = bytes;
    return SET_ERROR(parser->error, CONVD_QUOTA_EXCEEDED, "data exceeds the memory quota");
}

static enum convd_error read_binary_data(struct request_parser *parser, struct infer_input *input,
                                         int64_t bytes)
{
    const struct tensor_desc *array = &input->array;
    size_t remaining_bytes = parser->size - parser->binary_offset;
    if (bytes != get_tensor_bytes(array))
        return SET_INVALID_ERROR(parser->error,
                                 "binary_data_size is %" PRId64 ", but shape %s of %s has %" PRId64
                                 " bytes",
                                 bytes, tensor_desc_format_shape(array).text,
                                 datatype_get_name(array->dtype), get_tensor_bytes(array));
    if ((size_t)bytes > remaining_bytes)
        return SET_INVALID_ERROR(parser->error,
                                 "binary_data_size is %" PRId64 ", but %zu bytes of the body "
                                 "remain after Inference-Header-Content-Length and earlier inputs",
                                 bytes, remaining_bytes);
    const uint8_t *data = input->data = parser->body + parser->binary_offset;
    parser->binary_offset += (size_t)bytes;
    if ((uintptr_t)data % (uintptr_t)dtype_get_size(array->dtype) == 0)
        return CONVD_OK;
    if (allocate_input(parser, input))
        return parser->error->code;
    memcpy(input->buffer->bytes, data, (size_t)bytes);
    return CONVD_OK;
}

static enum convd_error read_data(struct request_parser *parser, const cJSON *tensor,
                                  struct infer_input *input)
{
    struct error *error = parser->error;
    const cJSON *binary_size = get_parameter(tensor, "binary_data_size");
    if (binary_size && get_member(tensor, "data"))
        return SET_INVALID_ERROR(error, "data and binary_data_size cannot both be set");
    if (binary_size && get_count(binary_size) < 0)
        return SET_INVALID_ERROR(error, "binary_data_size must be a non-negative integer");
    if (binary_size)
        return read_binary_data(parser, input, get_count(binary_size));

    size_t offset, size;
    if (!json_header_find_data(tensor, &offset, &size))
        return SET_INVALID_ERROR(error, "data must be an array, unless binary_data_size is set");
    /* An element takes at least two bytes of text, which bounds the allocation. */
    int64_t count = tensor_desc_count_elements(&input->array);
    if (count > (int64_t)size / 2)
        return SET_INVALID_ERROR(error, "data has fewer elements than the %" PRId64 " of shape %s",
                                 count, tensor_desc_format_shape(&input->array).text);
    if (allocate_input(parser, input))
        return error->code;
    return tensor_json_parse((const char *)parser->body + offset, size, &input->array,
                             input->buffer->bytes, error);
}

static enum convd_error parse_type_and_shape(const cJSON *tensor, enum dtype dtype,
                                             struct tensor_desc *array, struct error *error)
{
    const char *datatype = cJSON_GetStringValue(get_member(tensor, "datatype"));
    if (!datatype || strcmp(datatype, datatype_get_name(dtype)) != 0)
        return SET_INVALID_ERROR(error, "datatype is %.20s, but the model expects %s",
                                 datatype ? datatype : "missing", datatype_get_name(dtype));
    array->dtype = dtype;
    const cJSON *shape = get_member(tensor, "shape");
    bool is_valid = cJSON_IsArray(shape) && cJSON_GetArraySize(shape) <= MAX_RANK;
    for (const cJSON *size = is_valid ? shape->child : nullptr; size; size = size->next)
        is_valid &= (array->shape[array->rank++] = get_count(size)) >= 0;
    if (!is_valid)
        return SET_INVALID_ERROR(
            error, "shape must be an array of at most %d non-negative integers", MAX_RANK);
    return tensor_desc_make_dense(array, "shape", error);
}

static const struct node *get_input_node(const struct graph *graph, int index)
{
    return &graph->nodes[graph->inputs[index]];
}

static const char *get_input_name(const struct graph *graph, int index)
{
    return get_input_node(graph, index)->name;
}

/* Returns the index of the graph's input or output that `tensor` names, or -1 with `error` set. */
static int find_port(const struct graph *graph, const cJSON *tensor, bool is_input,
                     struct error *error)
{
    const char *kind = is_input ? "input" : "output",
               *name = cJSON_GetStringValue(get_member(tensor, "name"));
    if (!name) {
        error_set(error, CONVD_INVALID_ARGUMENT, "each of %ss must be an object with a name", kind);
        return -1;
    }
    for (int i = 0; i < (is_input ? graph->input_count : graph->output_count); i++)
        if (strcmp((is_input ? get_input_name : graph_get_output_name)(graph, i), name) == 0)
            return i;
    error_set(error, CONVD_INVALID_ARGUMENT, "the model has no %s \"%.100s\"", kind, name);
    return -1;
}

static enum convd_error prefix_error(struct error *error, const char *kind, const char *name)
{
    struct error cause = *error;
    return error_set(error, cause.code, "%s \"%.100s\": %s", kind, name, cause.message);
}

static enum convd_error parse_inputs(struct request_parser *parser, const cJSON *tensors)
{
    const struct graph *graph = parser->request->graph;
    struct error *error = parser->error;
    if (!cJSON_IsArray(tensors))
        return SET_INVALID_ERROR(error, "inputs must be an array of tensors");
    for (const cJSON *tensor = tensors->child; tensor; tensor = tensor->next) {
        int index = find_port(graph, tensor, true, error);
        if (index < 0)
            return error->code;
        const struct node *node = get_input_node(graph, index);
        struct infer_input *input = &parser->request->inputs[index];
        if (input->data)
            return SET_INVALID_ERROR(error, "inputs has \"%.100s\" twice", node->name);
        if (reject_extensions(tensor, error) ||
            parse_type_and_shape(tensor, node->settings.dtype, &input->array, error) ||
            read_data(parser, tensor, input))
            return prefix_error(error, "input", node->name);
    }
    for (int i = 0; i < graph->input_count; i++)
        if (!parser->request->inputs[i].data)
            return SET_INVALID_ERROR(error, "inputs lacks \"%.100s\"", get_input_name(graph, i));
    if (parser->binary_offset < parser->size)
        return SET_INVALID_ERROR(error,
                                 "the body has %zu bytes beyond Inference-Header-Content-Length "
                                 "and every input's binary_data_size",
                                 parser->size - parser->binary_offset);
    return CONVD_OK;
}

static void request_all_outputs(struct infer_request *request, bool is_binary)
{
    request->output_count = request->graph->output_count;
    for (int i = 0; i < request->output_count; i++)
        request->outputs[i] = (struct requested_output){i, is_binary};
}

static enum convd_error parse_outputs(struct infer_request *request, const cJSON *document,
                                      struct error *error)
{
    bool is_binary = false;
    const cJSON *tensors = get_member(document, "outputs");
    if (parse_flag(document, "binary_data_output", &is_binary, error))
        return error->code;
    if (tensors && !cJSON_IsArray(tensors))
        return SET_INVALID_ERROR(error, "outputs must be an array of objects with a name");
    bool is_requested[GRAPH_MAX_OUTPUTS] = {};
    for (const cJSON *tensor = tensors ? tensors->child : nullptr; tensor; tensor = tensor->next) {
        struct requested_output output = {find_port(request->graph, tensor, false, error),
                                          is_binary};
        if (output.index < 0)
            return error->code;
        const char *name = graph_get_output_name(request->graph, output.index);
        if (is_requested[output.index])
            return SET_INVALID_ERROR(error, "outputs has \"%.100s\" twice", name);
        if (reject_extensions(tensor, error) ||
            parse_flag(tensor, "binary_data", &output.is_binary, error))
            return prefix_error(error, "output", name);
        is_requested[output.index] = true;
        request->outputs[request->output_count++] = output;
    }
    if (request->output_count == 0)
        request_all_outputs(request, is_binary);
    return CONVD_OK;
}

static enum convd_error parse_options(struct infer_request *request, const cJSON *document,
                                      struct error *error)
{
    const cJSON *id = get_member(document, "id"), *timeout = get_parameter(document, "timeout");
    if (id && (!cJSON_IsString(id) || !utf8_is_printable(id->valuestring) ||
               !memccpy(request->id, id->valuestring, '\0', sizeof request->id)))
        return SET_INVALID_ERROR(
            error, "id must be a string of at most %d bytes of UTF-8 without control characters",
            MAX_REQUEST_ID_BYTES);
    if (timeout && (request->timeout_us = get_count(timeout)) < 0)
        return SET_INVALID_ERROR(error, "parameter timeout must be 0 to 2^50 microseconds");
    return CONVD_OK;
}

/* Infers the size of the input's one variable axis, if it has one, from the body's size. */
static enum convd_error parse_raw_body(struct request_parser *parser)
{
    struct infer_request *request = parser->request;
    struct error *error = parser->error;
    if (request->graph->input_count != 1)
        return SET_INVALID_ERROR(error,
                                 "Inference-Header-Content-Length is 0, which needs a model with "
                                 "one input, but this one has %d",
                                 request->graph->input_count);
    const struct node_settings *declared = &get_input_node(request->graph, 0)->settings;
    struct tensor_desc *array = &request->inputs->array;
    *array = (struct tensor_desc){.dtype = declared->dtype, .rank = declared->rank};
    int variable_axis = 0, variable_count = 0;
    int64_t variable_size = (int64_t)parser->size / dtype_get_size(array->dtype);
    for (int axis = 0; axis < array->rank; axis++) {
        array->shape[axis] = declared->shape[axis];
        if (array->shape[axis] > 0)
            variable_size /= array->shape[axis];
        if (array->shape[axis] < 0) {
            variable_axis = axis;
            variable_count++;
        }
    }
    if (variable_count == 1)
        array->shape[variable_axis] = variable_size;
    if (variable_count > 1 || tensor_desc_make_dense(array, "shape", error) ||
        get_tensor_bytes(array) != (int64_t)parser->size)
        return SET_INVALID_ERROR(error,
                                 "Inference-Header-Content-Length is 0, but the body's %zu bytes "
                                 "do not determine one %s tensor of shape %s",
                                 parser->size, datatype_get_name(array->dtype),
                                 format_shape(declared->rank, declared->shape).text);
    request_all_outputs(request, true);
    return read_binary_data(parser, request->inputs, (int64_t)parser->size);
}

enum convd_error infer_request_parse(struct infer_request *request, const uint8_t *body,
                                     size_t size, size_t json_size, struct error *error)
{
    struct request_parser parser = {request, body, size, json_size, error};
    /* One more, because calloc may return NULL for a graph with no input. */
    request->inputs = calloc((size_t)request->graph->input_count + 1, sizeof *request->inputs);
    if (!request->inputs)
        return SET_NO_MEMORY_ERROR(error);
    if (json_size == 0 && size > 0)
        return parse_raw_body(&parser);
    cJSON *document = nullptr;
    bool has_failed = json_header_parse((const char *)body, json_size, &document, error) ||
                      parse_options(request, document, error) ||
                      parse_outputs(request, document, error) ||
                      parse_inputs(&parser, get_member(document, "inputs"));
    cJSON_Delete(document);
    return has_failed ? error->code : CONVD_OK;
}

void infer_request_free_inputs(struct infer_request *request)
{
    for (int i = 0; request->inputs && i < request->graph->input_count; i++)
        free_buffer_async(request->inputs[i].buffer);
    free(request->inputs);
    request->inputs = nullptr;
}
