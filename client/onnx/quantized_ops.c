/* Translates the integer operators that onnxruntime.quantization writes. Each QLinear operator
 * becomes its floating-point operator between dequantizations and a quantization. The engine
 * recognises that form of a convolution or matmul, and runs it on the int8 kernels. */
#include <string.h>

#include "client/onnx/operator_table.h"

/* A quantized operand is three inputs: its values, scale and zero point. */
constexpr int OPERAND_INPUT_COUNT = 3;

static const struct quantized_operator {
    const char *name;
    translation_function *translate;
    int first_operand, operand_count; /* a count of 0 means all remaining inputs */
    int output_scale, bias;           /* input indices; a bias of 0 means none */
} quantized_operators[] = {
    {"QGemm", translate_gemm, 0, 2, 7, 6},
    {"QLinearAdd", translate_one_to_one, 0, 2, 6, 0},
    {"QLinearAveragePool", translate_pool, 0, 1, 3, 0},
    {"QLinearConcat", translate_with_axis, 2, 0, 0, 0},
    {"QLinearConv", translate_convolution, 0, 2, 6, 8},
    {"QLinearGlobalAveragePool", translate_global_mean, 0, 1, 3, 0},
    {"QLinearLeakyRelu", translate_leaky_relu, 0, 1, 3, 0},
    {"QLinearMatMul", translate_one_to_one, 0, 2, 6, 0},
    {"QLinearMul", translate_one_to_one, 0, 2, 6, 0},
    {"QLinearSigmoid", translate_sigmoid, 0, 1, 3, 0},
    {"QLinearSoftmax", translate_softmax, 0, 1, 3, 0},
    {"QLinearWhere", translate_one_to_one, 1, 2, 7, 0},
};

/* Emits a DequantizeLinear to float32, whose `scale` may vary along `axis`. */
static int32_t dequantize(struct convd_importer *importer, int32_t x, int32_t scale,
                          int32_t zero_point, int64_t axis)
{
    struct {
        struct convd_attribute attribute;
        int64_t axis;
    } *stored = importer_allocate(importer, 1, sizeof *stored);
    int32_t result = EMIT_OPERATOR(importer, DequantizeLinear, x,
                                   emit_cast(importer, scale, CONVD_F32), zero_point);
    if (importer->code)
        return UNKNOWN_NODE;
    stored->axis = axis;
    stored->attribute =
        (struct convd_attribute){.name = "axis", .count = 1, .integers = &stored->axis};
    struct convd_operator *description = (struct convd_operator *)importer->nodes[result]->node.op;
    description->attributes = &stored->attribute;
    description->attribute_count = 1;
    importer->nodes[result]->dtype = CONVD_F32;
    return result;
}

/* Returns the axis along which the scale of operand `index` may vary. */
static int get_scale_axis(struct op *op, int index)
{
    return op->kind == CONVD_NODE_CONV || (index && op_get_int(op, "transB", 0)) ? 0 : index - 2;
}

static int32_t dequantize_bias(struct op *op, int32_t bias)
{
    struct convd_importer *importer = op->importer;
    int32_t scale =
        EMIT(importer, MULTIPLY, op_get_input(op, 1), op_get_input(op, OPERAND_INPUT_COUNT + 1));
    float alpha = op_get_float(op, "alpha", 1);
    if (alpha != 1)
        scale = EMIT(importer, MULTIPLY, scale, emit_scalar(importer, CONVD_F32, alpha));
    return dequantize(importer, bias, scale, NO_NODE, -1);
}

int32_t translate_quantized(struct op *op)
{
    struct convd_importer *importer = op->importer;
    const struct quantized_operator *row = quantized_operators;
    while (strcmp(row->name, op->node->op_type) != 0)
        row++;
    const int count = row->operand_count
                          ? row->operand_count
                          : (op->inputs.count - row->first_operand) / OPERAND_INPUT_COUNT;
    int32_t *inputs = importer_allocate(importer, count + 1, sizeof *inputs);
    if (!inputs)
        return UNKNOWN_NODE;
    int input_count = 0;
    if (op->kind == CONVD_NODE_WHERE)
        inputs[input_count++] = op_get_input(op, 0);
    for (int i = 0, first = row->first_operand; i < count; i++, first += OPERAND_INPUT_COUNT) {
        if (op_get_input(op, first) == NO_NODE || op_get_input(op, first + 1) == NO_NODE)
            return op_report_invalid(op, "operand or scale");
        inputs[input_count++] =
            dequantize(importer, op_get_input(op, first), op_get_input(op, first + 1),
                       op_get_input(op, first + 2), get_scale_axis(op, i));
    }
    if (row->bias && op_get_input(op, row->bias) != NO_NODE)
        inputs[input_count++] = dequantize_bias(op, op_get_input(op, row->bias));
    if (op_get_int(op, "channels_last", 0))
        return op_report_unsupported(op, "with channels_last");

    struct op float_op = *op;
    float_op.inputs = (struct convd_places){input_count, inputs};
    float_op.opset = op_get_int(&float_op, "opset", MAX_OPSET);
    int32_t y = row->translate(&float_op), scale = op_get_input(op, row->output_scale),
            zero_point = op_get_input(op, row->output_scale + 1);
    op->attributes_read = float_op.attributes_read;
    if (scale == NO_NODE)
        return y;
    if (zero_point == NO_NODE)
        zero_point = emit_scalar(importer, op_get_input_type(op, row->first_operand), 0);
    y = EMIT_OPERATOR(importer, QuantizeLinear, y, emit_cast(importer, scale, CONVD_F32),
                      zero_point);
    if (!importer->code)
        importer->nodes[y]->dtype = get_node_type(importer, zero_point);
    return y;
}

int32_t translate_integer_product(struct op *op)
{
    int32_t inputs[] = {op_get_input(op, 0), op_get_input(op, 1), NO_NODE, op_get_input(op, 2),
                        op_get_input(op, 3)};
    struct op convolution = *op;
    convolution.inputs = (struct convd_places){COUNT_OF(inputs), inputs};
    int32_t y = op->kind == CONVD_NODE_CONV ? translate_convolution(&convolution)
                                            : translate_one_to_one(op);
    op->attributes_read = convolution.attributes_read;
    if (y != UNKNOWN_NODE)
        op->importer->nodes[y]->dtype = CONVD_I32;
    return y;
}
