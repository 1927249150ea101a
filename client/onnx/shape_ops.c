/* Translates constants, shape arithmetic, and operators that only move elements. */
#include <string.h>

#include "client/onnx/operator_table.h"

int32_t translate_constant(struct op *op)
{
    if (op->node->n_attribute != 1)
        return op_report_invalid(op, "number of attributes");
    const Onnx__Attribute *attribute = op->node->attribute[0];
    int32_t value = strncmp(attribute->name, "value", strlen("value")) == 0
                        ? emit_attribute_value(op->importer, attribute)
                        : NO_NODE;
    op->attributes_read = value != NO_NODE;
    return value == NO_NODE ? UNKNOWN_NODE : value;
}

int32_t translate_constant_of_shape(struct op *op)
{
    struct convd_importer *importer = op->importer;
    const Onnx__Attribute *attribute =
        op_find_attribute(op, "value", ONNX__ATTRIBUTE__TYPE__TENSOR);
    int32_t value =
        attribute ? emit_tensor(importer, attribute->t) : emit_scalar(importer, CONVD_F32, 0);
    return EMIT(importer, EXPAND, EMIT(importer, SQUEEZE, value), op_get_input(op, 0));
}

int32_t slice_list(struct convd_importer *importer, int32_t list, int64_t start, int64_t end)
{
    return EMIT(importer, SLICE, list, EMIT_INTEGERS(importer, start),
                EMIT_INTEGERS(importer, end));
}

int32_t emit_axis_list(struct convd_importer *importer, int32_t x)
{
    int32_t rank = EMIT(importer, SHAPE, EMIT(importer, SHAPE, x));
    return EMIT(importer, SLICE, EMIT_INTEGERS(importer, 0, 1, 2, 3, 4, 5, 6, 7),
                EMIT_INTEGERS(importer, 0), rank);
}

int32_t translate_shape(struct op *op)
{
    int32_t shape = EMIT(op->importer, SHAPE, op_get_input(op, 0));
    int start = op_get_int(op, "start", 0), end = op_get_int(op, "end", CONVD_MAX_RANK);
    return start || end < CONVD_MAX_RANK ? slice_list(op->importer, shape, start, end) : shape;
}

static int32_t flatten_to_vector(struct convd_importer *importer, int32_t x)
{
    return EMIT(importer, RESHAPE, x, EMIT_INTEGERS(importer, -1));
}

int32_t translate_size(struct op *op)
{
    struct convd_importer *importer = op->importer;
    return EMIT(importer, SQUEEZE,
                EMIT(importer, SHAPE, flatten_to_vector(importer, op_get_input(op, 0))));
}

int32_t translate_cast(struct op *op)
{
    /* These apply only to 8-bit floating-point types. */
    op_get_int(op, "saturate", 0);
    OP_GET_CHOICE(op, "round_mode", "up", "down", "nearest");
    if (!op_get_int(op, "to", 0))
        return op_report_invalid(op, "`to`");
    enum convd_dtype dtype = op_get_type(op, "to");
    return dtype ? emit_cast(op->importer, op_get_input(op, 0), dtype) : UNKNOWN_NODE;
}

int32_t translate_with_axis(struct op *op)
{
    return emit_node(op->importer, (struct convd_node){.kind = op->kind,
                                                       .inputs = op->inputs,
                                                       .axis = op_get_int(op, "axis", 0)});
}

int32_t translate_split(struct op *op)
{
    struct convd_node node = {.kind = CONVD_NODE_SPLIT,
                              .inputs = op->inputs,
                              .axis = op_get_int(op, "axis", 0),
                              .parts = (int)op->node->n_output};
    if (op_get_int(op, "num_outputs", node.parts) != node.parts)
        return op_report_invalid(op, "num_outputs");
    for (; !op->importer->code && node.part < node.parts; node.part++)
        op->outputs[node.part] = emit_node(op->importer, node);
    return op->outputs[0];
}

int32_t translate_reshape(struct op *op)
{
    return emit_node(op->importer,
                     (struct convd_node){.kind = CONVD_NODE_RESHAPE,
                                         .inputs = op->inputs,
                                         .allow_zero = op_get_int(op, "allowzero", 0)});
}

int32_t translate_flatten(struct op *op)
{
    return emit_node(op->importer, (struct convd_node){.kind = CONVD_NODE_FLATTEN,
                                                       .inputs = op->inputs,
                                                       .axis = op_get_int(op, "axis", 1)});
}

int32_t translate_depth_to_space(struct op *op)
{
    struct convd_importer *importer = op->importer;
    int64_t block = op_get_int(op, "blocksize", 0);
    bool channels_first = OP_GET_CHOICE(op, "mode", "DCR", "CRD");
    if (block < 1)
        return op_report_invalid(op, "blocksize");
    int32_t x = op_get_input(op, 0), shape = EMIT(importer, SHAPE, x),
            square = EMIT_INTEGERS(importer, block, block);
    int32_t batch = slice_list(importer, shape, 0, 1),
            image = slice_list(importer, shape, 2, CONVD_MAX_RANK);
    int32_t channels = EMIT(importer, DIVIDE, slice_list(importer, shape, 1, 2),
                            EMIT_INTEGERS(importer, block * block));
    int32_t split = channels_first ? EMIT(importer, CONCAT, batch, channels, square, image)
                                   : EMIT(importer, CONCAT, batch, square, channels, image);
    int32_t order = channels_first ? EMIT_INTEGERS(importer, 0, 1, 4, 2, 5, 3)
                                   : EMIT_INTEGERS(importer, 0, 3, 4, 1, 5, 2);
    int32_t moved = EMIT(importer, TRANSPOSE, EMIT(importer, RESHAPE, x, split), order);
    return EMIT(importer, RESHAPE, moved,
                EMIT(importer, CONCAT, batch, channels, EMIT(importer, MULTIPLY, image, square)));
}

int32_t translate_space_to_depth(struct op *op)
{
    struct convd_importer *importer = op->importer;
    int64_t block = op_get_int(op, "blocksize", 0);
    bool channels_first = OP_GET_CHOICE(op, "mode", "DCR", "CRD");
    if (block < 1)
        return op_report_invalid(op, "blocksize");
    int32_t x = op_get_input(op, 0), shape = EMIT(importer, SHAPE, x),
            side = EMIT_INTEGERS(importer, block);
    int32_t leading = slice_list(importer, shape, 0, 2);
    int32_t height = EMIT(importer, DIVIDE, slice_list(importer, shape, 2, 3), side),
            width = EMIT(importer, DIVIDE, slice_list(importer, shape, 3, CONVD_MAX_RANK), side);
    int32_t split = EMIT(importer, CONCAT, leading, height, side, width, side);
    int32_t order = channels_first ? EMIT_INTEGERS(importer, 0, 1, 3, 5, 2, 4)
                                   : EMIT_INTEGERS(importer, 0, 3, 5, 1, 2, 4);
    int32_t moved = EMIT(importer, TRANSPOSE, EMIT(importer, RESHAPE, x, split), order);
    leading = EMIT(importer, MULTIPLY, leading, EMIT_INTEGERS(importer, 1, block * block));
    return EMIT(importer, RESHAPE, moved, EMIT(importer, CONCAT, leading, height, width));
}

/* Slices `axis` of the result of the operator `padded` to the count that is its second output. */
static int32_t slice_to_count(struct convd_importer *importer, int32_t padded, int axis)
{
    if (padded == UNKNOWN_NODE)
        return UNKNOWN_NODE;
    return EMIT(importer, SLICE, padded, EMIT_INTEGERS(importer, 0), padded + 1,
                EMIT_INTEGERS(importer, axis));
}

static int32_t emit_nonzero(struct convd_importer *importer, int32_t x)
{
    return slice_to_count(importer,
                          emit_operator(importer, "NonZeroPadded", 2, CONVD_PLACES(x), nullptr), 1);
}

int32_t translate_nonzero(struct op *op)
{
    return emit_nonzero(op->importer, op_get_input(op, 0));
}

int32_t translate_non_max_suppression(struct op *op)
{
    return slice_to_count(
        op->importer, emit_operator(op->importer, "NonMaxSuppressionPadded", 2, op->inputs, op), 0);
}

int32_t translate_compress(struct op *op)
{
    struct convd_importer *importer = op->importer;
    int32_t x = op_get_input(op, 0);
    if (!op_find_attribute(op, "axis", ONNX__ATTRIBUTE__TYPE__INT))
        x = flatten_to_vector(importer, x);
    int32_t indices = flatten_to_vector(importer, emit_nonzero(importer, op_get_input(op, 1)));
    return emit_node(importer, (struct convd_node){.kind = CONVD_NODE_GATHER,
                                                   .inputs = CONVD_PLACES(x, indices),
                                                   .axis = op_get_int(op, "axis", 0)});
}
