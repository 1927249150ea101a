/* Reads the inputs and attributes of an ONNX node. */
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "client/onnx/operator_table.h"

int32_t op_report_unsupported(const struct op *op, const char *format, ...)
{
    char detail[MAX_FEATURE_TEXT_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(detail, sizeof detail, format, arguments);
    va_end(arguments);
    return report_unsupported(op->importer, "%s %s", op->node->op_type, detail);
}

int32_t op_report_invalid(const struct op *op, const char *parameter)
{
    return SET_MALFORMED_ERROR(op->importer, "%s node \"%s\" has an invalid %s", op->node->op_type,
                               op->importer->node_name, parameter);
}

int32_t op_get_input(const struct op *op, int index)
{
    return index < op->inputs.count ? op->inputs.place[index] : NO_NODE;
}

int32_t op_get_nonempty_input(const struct op *op, int index)
{
    int32_t input = op_get_input(op, index);
    const struct convd_array *constant =
        find_constant(op->importer, input, op_get_input_type(op, index));
    return constant && !count_elements(constant) ? NO_NODE : input;
}

enum convd_dtype op_get_input_type(const struct op *op, int index)
{
    return get_node_type(op->importer, op_get_input(op, index));
}

bool op_check_inputs(const struct op *op, int min_count, int max_count)
{
    int count = op->inputs.count;
    bool is_valid = count >= min_count && count <= max_count;
    for (int i = 0; is_valid && i < (max_count >= VARIADIC ? count : min_count); i++)
        is_valid = op->inputs.place[i] != NO_NODE;
    if (!is_valid)
        op_report_invalid(op, "number of inputs");
    return is_valid;
}

void op_report_unread_attributes(const struct op *op)
{
    for (size_t i = 0; i < op->node->n_attribute; i++)
        if (!(op->attributes_read >> i & 1))
            op_report_unsupported(op, "with the attribute %s", op->node->attribute[i]->name);
}

bool op_has_output(const struct op *op, size_t index)
{
    return index < op->node->n_output && *op->node->output[index];
}

const Onnx__Attribute *op_find_attribute(struct op *op, const char *name,
                                         Onnx__Attribute__Type type)
{
    for (size_t i = 0; i < op->node->n_attribute; i++) {
        const Onnx__Attribute *attribute = op->node->attribute[i];
        if (strcmp(attribute->name, name) != 0)
            continue;
        op->attributes_read |= (uint64_t)1 << i;
        if (attribute->type == type && (attribute->t || type != ONNX__ATTRIBUTE__TYPE__TENSOR))
            return attribute;
        op_report_invalid(op, name);
    }
    return nullptr;
}

int op_get_int(struct op *op, const char *name, int default_value)
{
    const Onnx__Attribute *attribute = op_find_attribute(op, name, ONNX__ATTRIBUTE__TYPE__INT);
    if (!attribute)
        return default_value;
    return attribute->i >= -INT_MAX && attribute->i <= INT_MAX ? (int)attribute->i
                                                               : op_report_invalid(op, name);
}

float op_get_float(struct op *op, const char *name, float default_value)
{
    const Onnx__Attribute *attribute = op_find_attribute(op, name, ONNX__ATTRIBUTE__TYPE__FLOAT);
    return attribute ? attribute->f : default_value;
}

struct convd_ints op_get_ints(struct op *op, const char *name)
{
    const Onnx__Attribute *attribute = op_find_attribute(op, name, ONNX__ATTRIBUTE__TYPE__INTS);
    struct convd_ints ints = {};
    if (attribute && attribute->n_ints > CONVD_MAX_RANK)
        op_report_unsupported(op, "with %zu %s", attribute->n_ints, name);
    else
        for (; attribute && (size_t)ints.count < attribute->n_ints; ints.count++)
            ints.value[ints.count] = attribute->ints[ints.count];
    return ints;
}

enum convd_dtype op_get_type(struct op *op, const char *name)
{
    Onnx__DataType type = op_get_int(op, name, 0);
    if (type && !convert_onnx_type(type))
        op_report_unsupported(op, "with %s=%s", name, get_onnx_type_name(type));
    return convert_onnx_type(type);
}

int op_get_choice(struct op *op, const char *name, const char *const *choices)
{
    const Onnx__Attribute *attribute = op_find_attribute(op, name, ONNX__ATTRIBUTE__TYPE__STRING);
    for (int i = 0; attribute && choices[i]; i++)
        if (strcmp(attribute->s, choices[i]) == 0)
            return i;
    if (attribute)
        op_report_unsupported(op, "with %s=%s", name, attribute->s);
    return 0;
}
