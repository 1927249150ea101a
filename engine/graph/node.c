#include "engine/graph/node.h"

#include <inttypes.h>
#include <string.h>

#include "engine/shape/problem_builder.h"

#define NODE_KIND_ENTRY(id, name, min_count, max_count) [NODE_##id] = {name, min_count, max_count},
static const struct {
    const char *name;
    int min_input_count, max_input_count;
} kinds[NODE_KIND_COUNT] = {[NODE_NONE] = {"unknown", 0, 0}, NODE_KINDS(NODE_KIND_ENTRY)};

/* A bit for each input that convd.proto marks with `#`. */
static const uint32_t static_inputs[NODE_KIND_COUNT] = {
    [NODE_MEAN] = 0b10,      [NODE_RESIZE] = 0b1110, [NODE_PAD] = 0b1010,   [NODE_SLICE] = 0b11110,
    [NODE_SPLIT] = 0b10,     [NODE_RESHAPE] = 0b10,  [NODE_SQUEEZE] = 0b10, [NODE_UNSQUEEZE] = 0b10,
    [NODE_TRANSPOSE] = 0b10, [NODE_EXPAND] = 0b10};

const char *node_get_kind_name(const struct node *node)
{
    if (node->kind == NODE_OPERATOR)
        return operator_schemas[node->operator_id ? node->operator_id
                                                  : operator_find(node->operator_name)]
            .name;
    return kinds[(unsigned)node->kind < NODE_KIND_COUNT ? node->kind : NODE_NONE].name;
}

const struct attribute *node_find_attribute(const struct node *node, const char *name)
{
    for (int i = 0; i < node->attribute_count; i++)
        if (strcmp(node->attributes[i].name, name) == 0)
            return &node->attributes[i];
    return nullptr;
}

bool node_has_static_input(const struct node *node, int index)
{
    uint32_t mask = node->kind == NODE_OPERATOR ? operator_schemas[node->operator_id].static_inputs
                                                : static_inputs[node->kind];
    return index < 32 && mask >> index & 1;
}

enum convd_error add_node_to_error(const struct node *node, int node_index, struct error *error)
{
    struct error cause = *error;
    /* A long name is omitted, because truncating it could split a UTF-8 character. */
    if (node->name && *node->name && strlen(node->name) <= 100)
        return error_set(error, cause.code, "%s \"%s\": %s", node_get_kind_name(node), node->name,
                         cause.message);
    return error_set(error, cause.code, "%s, node %d: %s", node_get_kind_name(node), node_index,
                     cause.message);
}

static enum convd_error check_inputs(const struct node *node, int node_index, int min_count,
                                     int max_count, struct error *error)
{
    if (node->input_count < min_count || node->input_count > max_count)
        return SET_INVALID_ERROR(error, "the node has %d inputs, but takes from %d to %d",
                                 node->input_count, min_count, max_count);
    for (int i = 0; i < node->input_count; i++) {
        bool is_optional = i >= min_count && node->kind != NODE_CONCAT;
        if (node->inputs[i] >= node_index || node->inputs[i] < (is_optional ? NO_NODE : 0))
            return SET_INVALID_ERROR(
                error, "input %d is %d, which is not an earlier node: expected an index below %d",
                i, node->inputs[i], node_index);
    }
    return CONVD_OK;
}

static enum convd_error check_shape(const struct node *node, int64_t *element_count,
                                    struct error *error)
{
    struct tensor_desc array = {.dtype = node_get_dtype(node), .rank = node->settings.rank};
    for (int i = 0; i < MAX_RANK; i++) {
        int64_t size = node->settings.shape[i];
        array.shape[i] =
            (node->kind == NODE_INPUT || node->kind == NODE_OUTPUT) && size == -1 ? 1 : size;
    }
    if (tensor_desc_make_dense(&array, "the node", error))
        return error->code;
    *element_count = tensor_desc_count_elements(&array);
    return CONVD_OK;
}

static enum convd_error check_contents(const struct node *node, struct error *error)
{
    if (node->kind == NODE_CONSTANT && node->tensor)
        return CONVD_OK;
    int64_t element_count = 0;
    if (check_shape(node, &element_count, error))
        return error->code;
    if (node->kind == NODE_NUMBERS && element_count > GRAPH_MAX_NUMBERS)
        return SET_INVALID_ERROR(error, "the node has %" PRId64 " numbers; the limit is %d",
                                 element_count, GRAPH_MAX_NUMBERS);
    size_t size = node->kind == NODE_NUMBERS    ? sizeof(double)
                  : node->kind == NODE_CONSTANT ? (size_t)dtype_get_size(node_get_dtype(node))
                                                : 0;
    if (node->tensor || node->data_bytes != element_count * (int64_t)size)
        return SET_INVALID_ERROR(
            error, "the node holds %" PRId64 " bytes, but needs %" PRId64 " for its kind and shape",
            node->data_bytes, element_count * (int64_t)size);
    return CONVD_OK;
}

static enum convd_error check_settings(const struct node_settings *settings, struct error *error)
{
    bool ok =
        check_enum_range("activation", (int)settings->activation.kind, ACTIVATION_COUNT, error) &&
        check_enum_range("interpolation", (int)settings->interpolation, INTERPOLATION_COUNT,
                         error) &&
        check_enum_range("coordinates", (int)settings->coordinates, COORDINATES_COUNT, error) &&
        check_enum_range("pad_mode", (int)settings->pad_mode, PAD_MODE_COUNT, error) &&
        check_activation_parameters(&settings->activation, error);
    return ok ? CONVD_OK : error->code;
}

static enum convd_error check_operator(const struct node *nodes, int node_count, int index,
                                       struct error *error)
{
    const struct node *node = &nodes[index];
    enum operator_id id = operator_find(node->operator_name);
    if (!id)
        return SET_ERROR(error, CONVD_UNSUPPORTED, "there is no operator \"%s\"",
                         node->operator_name);
    const struct operator_schema *schema = &operator_schemas[id];
    for (int i = 0; i < node->attribute_count; i++) {
        const struct attribute *attribute = &node->attributes[i];
        if (!operator_accepts_attribute(id, attribute->name, attribute->text))
            return SET_ERROR(error, CONVD_UNSUPPORTED, "the attribute %s%s%s is not supported",
                             attribute->name, *attribute->text ? "=" : "", attribute->text);
    }
    int output_count = node->settings.parts, max_output_count = (int)strlen(schema->output_types);
    if (output_count < 0 || output_count > max_output_count)
        return SET_INVALID_ERROR(error, "parts is %d, but the operator has at most %d outputs",
                                 output_count, max_output_count);
    for (int i = index + 1; i < index + output_count; i++)
        if (i == node_count || nodes[i].kind != NODE_EXTRA_OUTPUT ||
            node_get_input(&nodes[i], 0) != index)
            return SET_INVALID_ERROR(error, "parts is %d, so node %d must be its extra_output",
                                     output_count, i);
    return check_inputs(node, index, schema->min_input_count, schema->max_input_count, error);
}

static enum convd_error check_extra_output(const struct node *nodes, int index, struct error *error)
{
    int source = nodes[index].inputs[0];
    if (nodes[source].kind == NODE_OPERATOR && index - source < nodes[source].settings.parts)
        return CONVD_OK;
    return SET_INVALID_ERROR(error, "input 0 is node %d, which is not an operator with %d outputs",
                             source, index - source + 1);
}

enum convd_error node_check(const struct node *nodes, int node_count, int index,
                            struct error *error)
{
    const struct node *node = &nodes[index];
    if (node->kind == NODE_NONE || (unsigned)node->kind >= NODE_KIND_COUNT)
        return SET_INVALID_ERROR(error, "invalid kind value %d: expected 1 to %d", (int)node->kind,
                                 NODE_KIND_COUNT - 1);
    if (node->attribute_count > NODE_MAX_ATTRIBUTES)
        return SET_INVALID_ERROR(error, "the node has %d attributes; the limit is %d",
                                 node->attribute_count, NODE_MAX_ATTRIBUTES);
    if (node->kind == NODE_OPERATOR ? check_operator(nodes, node_count, index, error)
                                    : check_inputs(node, index, kinds[node->kind].min_input_count,
                                                   kinds[node->kind].max_input_count, error))
        return error->code;
    if (check_contents(node, error) || check_settings(&node->settings, error) ||
        (node->kind == NODE_EXTRA_OUTPUT && check_extra_output(nodes, index, error)))
        return error->code;
    return CONVD_OK;
}
