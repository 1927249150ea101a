/* Selects the precision of a model's arithmetic.
 *
 * Operators on float16 or bfloat16 become float32 ones, with no rounding between them. Their
 * convolutions and matmuls get that type as their precision, so a device that is faster in it still
 * uses it for the operands. */
#include <stdio.h>
#include <string.h>

#include "client/onnx/operator_table.h"

enum precision { PRECISION_TF32, PRECISION_F16, PRECISION_BF16, PRECISION_COUNT };

static const struct convd_attribute attributes[PRECISION_COUNT] = {
    {.name = "precision", .text = "tf32"},
    {.name = "precision", .text = "f16"},
    {.name = "precision", .text = "bf16"}};

static void set_precision(struct convd_node *node, enum precision precision)
{
    static const struct convd_operator descriptions[PRECISION_COUNT] = {
        {.attribute_count = 1, .attributes = &attributes[PRECISION_TF32]},
        {.attribute_count = 1, .attributes = &attributes[PRECISION_F16]},
        {.attribute_count = 1, .attributes = &attributes[PRECISION_BF16]}};
    if (node->kind == CONVD_NODE_CONV || node->kind == CONVD_NODE_DECONV ||
        node->kind == CONVD_NODE_MATMUL)
        node->op = &descriptions[precision];
}

int convd_onnx_set_precision(struct convd_onnx *file, const char *precision)
{
    if (!precision)
        return CONVD_OK;
    enum precision index = 0;
    while (index < PRECISION_COUNT && strcmp(attributes[index].text, precision) != 0)
        index++;
    if (index == PRECISION_COUNT) {
        snprintf(file->message, sizeof file->message,
                 "precision is \"%.40s\", but must be tf32, f16 or bf16", precision);
        return CONVD_INVALID_ARGUMENT;
    }
    for (int i = 0; i < file->graph.node_count; i++)
        if (!file->graph.nodes[i].op || index != PRECISION_TF32)
            set_precision((struct convd_node *)&file->graph.nodes[i], index);
    return CONVD_OK;
}

static bool is_half(enum convd_dtype dtype)
{
    return dtype == CONVD_F16 || dtype == CONVD_BF16;
}

/* Returns the half type that `op` should compute in float32 instead, or 0. */
static enum convd_dtype find_widened_type(struct op *op)
{
    static const char *const type_dependent[] = {"BitCast", "CastLike",      "DequantizeLinear",
                                                 "EyeLike", "QLinearMatMul", "QuantizeLinear",
                                                 "Range",   nullptr};
    /* These stay half, unless their input has been widened. */
    static const char *const copies[] = {"Cast",      "Expand",    "Flatten", "Gather", "Identity",
                                         "Reshape",   "Shape",     "Slice",   "Split",  "Squeeze",
                                         "Transpose", "Unsqueeze", nullptr};
    const char *name = op->node->op_type;
    enum convd_dtype dtype = 0;
    for (int i = 0; i < op->inputs.count; i++) {
        enum convd_dtype input_dtype = op_get_input_type(op, i);
        /* With mixed types, an output's type depends on which input it follows. */
        if (is_floating_point(input_dtype) &&
            (!is_half(input_dtype) || (dtype && dtype != input_dtype)) &&
            (i == 0 || strcmp(name, "Resize") != 0))
            return 0;
        dtype = is_half(input_dtype) ? input_dtype : dtype;
    }
    if (!dtype || is_listed(name, type_dependent))
        return 0;
    /* A cast to the same type is an identity, which does not round. */
    if (strcmp(name, "Cast") == 0 && convert_onnx_type(op_get_int(op, "to", 0)) == dtype)
        return 0;
    const int32_t first = op_get_input(op, 0);
    return is_listed(name, copies) && (first == NO_NODE || !op->importer->nodes[first]->widened ||
                                       op->importer->nodes[first]->widened > first)
               ? 0
               : dtype;
}

int32_t translate_in_float32(struct op *op, translation_function *translate)
{
    struct convd_importer *importer = op->importer;
    const enum convd_dtype dtype = find_widened_type(op);
    int32_t *inputs =
        dtype ? importer_allocate(importer, op->inputs.count, sizeof *inputs) : nullptr;
    if (!inputs)
        return translate(op);
    for (int i = 0; i < op->inputs.count; i++) {
        inputs[i] = op_get_input(op, i);
        if (get_node_type(importer, inputs[i]) != dtype)
            continue;
        struct pending_node *input = importer->nodes[inputs[i]];
        if (!input->widened)
            input->widened = emit_cast(importer, inputs[i], CONVD_F32);
        inputs[i] = input->widened;
    }
    op->inputs.place = inputs;
    op->is_only_consumer = false;
    const int32_t first_node = importer->node_count;
    op->outputs[0] = translate(op);
    for (int32_t i = first_node; i < importer->node_count; i++)
        set_precision(&importer->nodes[i]->node,
                      dtype == CONVD_F16 ? PRECISION_F16 : PRECISION_BF16);

    /* A cast has its own result type, and a layer norm's statistics are float32. */
    const size_t count = strcmp(op->node->op_type, "Cast") == 0 ? 0
                         : strcmp(op->node->op_type, "LayerNormalization") == 0
                             ? 1
                             : op->node->n_output;
    for (size_t i = 0; i < count && !importer->code; i++) {
        const int32_t wide = op->outputs[i];
        if (get_node_type(importer, wide) != CONVD_F32)
            continue;
        op->outputs[i] = emit_cast(importer, wide, dtype);
        importer->nodes[op->outputs[i]]->widened = wide;
    }
    return op->outputs[0];
}
