/* Emits the operators that the engine takes by name, which common/operators.h lists. */
#include <string.h>

#include "client/onnx/operator_table.h"

static bool convert_attribute(const Onnx__Attribute *source, struct convd_attribute *attribute)
{
    *attribute = (struct convd_attribute){.name = source->name, .count = 1};
    switch (source->type) {
    case ONNX__ATTRIBUTE__TYPE__INT:
        attribute->integers = &source->i;
        return true;
    case ONNX__ATTRIBUTE__TYPE__FLOAT:
        attribute->floats = &source->f;
        return true;
    case ONNX__ATTRIBUTE__TYPE__INTS:
        attribute->count = (int)source->n_ints;
        attribute->integers = source->ints;
        return true;
    case ONNX__ATTRIBUTE__TYPE__FLOATS:
        attribute->count = (int)source->n_floats;
        attribute->floats = source->floats;
        return true;
    case ONNX__ATTRIBUTE__TYPE__STRING:
        attribute->count = 0;
        attribute->text = source->s;
        return true;
    default:
        return false;
    }
}

/* Copies the unread attributes of `op` to `description`, and reports those that `id` rejects. */
static void convert_attributes(struct op *op, enum operator_id id,
                               struct convd_operator *description)
{
    const Onnx__Node *node = op->node;
    struct convd_attribute *attributes =
        importer_allocate(op->importer, (int64_t)node->n_attribute, sizeof *attributes);
    description->attributes = attributes;
    for (size_t i = 0; attributes && i < node->n_attribute; i++) {
        if (op->attributes_read >> i & 1)
            continue;
        struct convd_attribute *attribute = &attributes[description->attribute_count];
        if (convert_attribute(node->attribute[i], attribute) &&
            operator_accepts_attribute(id, attribute->name, attribute->text ? attribute->text : ""))
            description->attribute_count++;
        else if (attribute->text)
            op_report_unsupported(op, "with %s=%s", attribute->name, attribute->text);
        else
            continue;
        op->attributes_read |= (uint64_t)1 << i;
    }
}

/* Returns the type of an output that the table of operators marks with `?`. */
static enum convd_dtype get_selected_type(struct op *op)
{
    static const char *const names[] = {"to", "dtype", "output_dtype"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (op_get_int(op, names[i], 0))
            return op_get_type(op, names[i]);
    const char *name = op->node->op_type;
    if (strcmp(name, "QuantizeLinear") == 0)
        return op_get_input(op, 2) == NO_NODE ? CONVD_U8 : op_get_input_type(op, 2);
    if (strcmp(name, "DequantizeLinear") == 0)
        return op_get_input_type(op, 1);
    return op_get_input_type(op, 0);
}

/* Returns the type that `code`, a character of operator_schema.output_types, stands for. */
static enum convd_dtype get_output_type(struct convd_importer *importer, char code,
                                        struct convd_places inputs, struct op *op)
{
    switch (code) {
    case 'b':
        return CONVD_BOOL;
    case 'u':
        return CONVD_U8;
    case 'i':
        return CONVD_I32;
    case 'l':
        return CONVD_I64;
    case 'f':
        return CONVD_F32;
    case '?':
        return op ? get_selected_type(op) : 0;
    default:
        int32_t input = code - '0' < inputs.count ? inputs.place[code - '0'] : NO_NODE;
        return input == NO_NODE ? CONVD_F32 : get_node_type(importer, input);
    }
}

int32_t emit_operator(struct convd_importer *importer, const char *name, int output_count,
                      struct convd_places inputs, struct op *op)
{
    enum operator_id id = operator_find(name);
    const struct operator_schema *schema = &operator_schemas[id];
    if (!id)
        return report_unsupported(importer, "%s", name);
    struct convd_operator *description = importer_allocate(importer, 1, sizeof *description);
    if (!description)
        return UNKNOWN_NODE;
    *description =
        (struct convd_operator){.name = schema->name, .opset = op ? (int)op->opset : MAX_OPSET};
    if (op)
        convert_attributes(op, id, description);
    int32_t first = emit_node(importer, (struct convd_node){.kind = CONVD_NODE_OPERATOR,
                                                            .inputs = inputs,
                                                            .op = description,
                                                            .parts = output_count});
    for (int i = 0; i < output_count; i++) {
        int32_t output = i ? EMIT(importer, EXTRA_OUTPUT, first) : first;
        if (importer->code)
            return UNKNOWN_NODE;
        importer->nodes[output]->dtype =
            get_output_type(importer, schema->output_types[i], inputs, op);
    }
    return first;
}

int32_t pass_through(struct op *op)
{
    const struct operator_schema *schema = &operator_schemas[operator_find(op->node->op_type)];
    size_t output_count = strnlen(schema->output_types, op->node->n_output);
    int32_t first = emit_operator(op->importer, schema->name, (int)output_count, op->inputs, op);
    for (size_t i = 1; first != UNKNOWN_NODE && i < output_count; i++)
        op->outputs[i] = first + (int32_t)i;
    return first;
}
