/* Emits the nodes for a model's inputs and outputs, with their declared types and shapes. */
#include <string.h>

#include "client/onnx/importer.h"

struct port_attribute {
    struct convd_operator op;
    struct convd_attribute attribute;
    char text[CONVD_NAME_SIZE];
};

/* Writes the names of the axes, separated by commas. Omits each name that does not fit. */
static void format_axis_names(struct convd_importer *importer, const Onnx__Shape *shape,
                              char text[static CONVD_NAME_SIZE])
{
    size_t length = 0;
    for (size_t i = 0; i < shape->n_dim; i++) {
        const char *name = make_node_name(importer, shape->dim[i]->dim_param);
        if (i > 0)
            text[length++] = ',';
        if (length + strlen(name) + CONVD_MAX_RANK < CONVD_NAME_SIZE)
            for (; *name; name++)
                text[length++] = *name == ',' ? (char)';' : *name;
    }
    if (strspn(text, ",") == length)
        *text = '\0';
}

/* Sets the type, shape and attributes of `node` from `port`. Returns false after reporting its type
 * as unsupported. `role` is "inputs" or "outputs". */
static bool read_port(struct convd_importer *importer, const Onnx__ValueInfo *port,
                      const char *role, struct convd_node *node)
{
    importer->node_name = make_node_name(importer, node->name = port->name);
    const Onnx__TensorType *type = port->type ? port->type->tensor_type : nullptr;
    if (port->type && !type) {
        report_unsupported(importer, "%s that are %s", role,
                           port->type->has_sequence_type   ? "sequences"
                           : port->type->has_optional_type ? "optional"
                                                           : "not dense tensors");
        return false;
    }
    if (type && type->elem_type && !(node->constant.dtype = convert_onnx_type(type->elem_type))) {
        report_unsupported(importer, "%s of %s", role, get_onnx_type_name(type->elem_type));
        return false;
    }
    struct port_attribute *stored = importer_allocate(importer, 1, sizeof *stored);
    if (!stored)
        return false;
    const Onnx__Shape *shape = type ? type->shape : nullptr;
    bool has_shape = shape && shape->n_dim <= CONVD_MAX_RANK;
    if (!has_shape && (shape || node->kind == CONVD_NODE_INPUT)) {
        report_unsupported(importer, "%s without a declared shape of up to %d axes", role,
                           CONVD_MAX_RANK);
        return false;
    }
    for (size_t i = 0; has_shape && i < shape->n_dim; i++) {
        const Onnx__Dimension *size = shape->dim[i];
        bool is_fixed = size->has_dim_value && size->dim_value >= 0;
        node->shape.value[node->shape.count++] = is_fixed ? size->dim_value : -1;
    }
    if (has_shape)
        format_axis_names(importer, shape, stored->text);
    stored->attribute = (struct convd_attribute){.name = has_shape ? "axis_names" : "unknown_rank",
                                                 .text = stored->text};
    stored->op = (struct convd_operator){.attribute_count = 1, .attributes = &stored->attribute};
    node->op = !has_shape || *stored->text ? &stored->op : nullptr;
    return true;
}

int32_t emit_input(struct convd_importer *importer, const Onnx__ValueInfo *input)
{
    struct convd_node node = {.kind = CONVD_NODE_INPUT, .constant.dtype = CONVD_F32};
    return read_port(importer, input, "inputs", &node) ? emit_node(importer, node) : UNKNOWN_NODE;
}

int32_t emit_output(struct convd_importer *importer, const Onnx__ValueInfo *output, int32_t x)
{
    enum convd_dtype dtype = get_node_type(importer, x);
    struct convd_node node = {
        .kind = CONVD_NODE_OUTPUT, .inputs = CONVD_PLACES(x), .constant.dtype = dtype};
    if (!read_port(importer, output, "outputs", &node))
        return x;
    if (dtype && node.constant.dtype != dtype && !importer->unsupported_count)
        return SET_MALFORMED_ERROR(importer, "the output \"%s\" is declared as %s, but is %s",
                                   importer->node_name, get_dtype_name(node.constant.dtype),
                                   get_dtype_name(dtype));
    return emit_node(importer, node);
}
