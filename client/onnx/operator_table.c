/* Chooses how to import each ONNX operator: with a translation that is listed here, or by passing
 * it through to the engine. Validates a node's inputs and types. */
#include <inttypes.h>
#include <string.h>

#include "client/onnx/operator_table.h"

static const struct translation {
    const char *name;
    int min_input_count, max_input_count;
    translation_function *translate;
    enum convd_node_kind kind;
} translations[] = {
#define OPERATOR(name, min_count, max_count, function, kind)                                       \
    {#name, min_count, max_count, translate_##function, CONVD_NODE_##kind}
    OPERATOR(Add, 2, 2, variadic, ADD),
    OPERATOR(AveragePool, 1, 1, pool, AVERAGE_POOL),
    OPERATOR(BatchNormalization, 5, 5, batch_norm, NONE),
    OPERATOR(Cast, 1, 1, cast, NONE),
    OPERATOR(Ceil, 1, 1, one_to_one, CEIL),
    OPERATOR(Compress, 2, 2, compress, NONE),
    OPERATOR(Concat, 1, VARIADIC, with_axis, CONCAT),
    OPERATOR(Constant, 0, 0, constant, NONE),
    OPERATOR(ConstantOfShape, 1, 1, constant_of_shape, NONE),
    OPERATOR(Conv, 2, 3, convolution, CONV),
    OPERATOR(ConvInteger, 2, 4, integer_product, CONV),
    OPERATOR(ConvTranspose, 2, 3, convolution, DECONV),
    OPERATOR(DepthToSpace, 1, 1, depth_to_space, NONE),
    OPERATOR(Div, 2, 2, variadic, DIVIDE),
    OPERATOR(Dropout, 1, 3, dropout, NONE),
    OPERATOR(Equal, 2, 2, one_to_one, EQUAL),
    OPERATOR(Erf, 1, 1, one_to_one, ERF),
    OPERATOR(Exp, 1, 1, one_to_one, EXP),
    OPERATOR(Expand, 2, 2, one_to_one, EXPAND),
    OPERATOR(Flatten, 1, 1, flatten, NONE),
    OPERATOR(Floor, 1, 1, one_to_one, FLOOR),
    OPERATOR(Gather, 2, 2, with_axis, GATHER),
    OPERATOR(Gemm, 2, 3, gemm, NONE),
    OPERATOR(GlobalAveragePool, 1, 1, global_mean, NONE),
    OPERATOR(HardSigmoid, 1, 1, hard_sigmoid, NONE),
    OPERATOR(HardSwish, 1, 1, hard_swish, NONE),
    OPERATOR(Identity, 1, 1, identity, NONE),
    OPERATOR(LeakyRelu, 1, 1, leaky_relu, NONE),
    OPERATOR(MatMul, 2, 2, one_to_one, MATMUL),
    OPERATOR(MatMulInteger, 2, 4, integer_product, MATMUL),
    OPERATOR(Max, 1, VARIADIC, variadic, MAXIMUM),
    OPERATOR(MaxPool, 1, 1, pool, MAX_POOL),
    OPERATOR(Mean, 1, VARIADIC, average, ADD),
    OPERATOR(Min, 1, VARIADIC, variadic, MINIMUM),
    OPERATOR(Mul, 2, 2, variadic, MULTIPLY),
    OPERATOR(NonMaxSuppression, 2, 5, non_max_suppression, NONE),
    OPERATOR(NonZero, 1, 1, nonzero, NONE),
    OPERATOR(PRelu, 2, 2, one_to_one, PRELU),
    OPERATOR(Pad, 2, 4, pad, NONE),
    OPERATOR(QGemm, 6, 9, quantized, MATMUL),
    OPERATOR(QLinearAdd, 7, 8, quantized, ADD),
    OPERATOR(QLinearAveragePool, 4, 5, quantized, AVERAGE_POOL),
    OPERATOR(QLinearConcat, 5, VARIADIC, quantized, CONCAT),
    OPERATOR(QLinearConv, 8, 9, quantized, CONV),
    OPERATOR(QLinearGlobalAveragePool, 5, 5, quantized, NONE),
    OPERATOR(QLinearLeakyRelu, 4, 5, quantized, NONE),
    OPERATOR(QLinearMatMul, 8, 8, quantized, MATMUL),
    OPERATOR(QLinearMul, 7, 8, quantized, MULTIPLY),
    OPERATOR(QLinearSigmoid, 4, 5, quantized, NONE),
    OPERATOR(QLinearSoftmax, 4, 5, quantized, NONE),
    OPERATOR(QLinearWhere, 9, 9, quantized, WHERE),
    OPERATOR(ReduceMean, 1, 2, mean, NONE),
    OPERATOR(Relu, 1, 1, relu, NONE),
    OPERATOR(Reshape, 2, 2, reshape, NONE),
    OPERATOR(Shape, 1, 1, shape, NONE),
    OPERATOR(Sigmoid, 1, 1, sigmoid, NONE),
    OPERATOR(Size, 1, 1, size, NONE),
    OPERATOR(Slice, 3, 5, one_to_one, SLICE),
    OPERATOR(Softmax, 1, 1, softmax, NONE),
    OPERATOR(SpaceToDepth, 1, 1, space_to_depth, NONE),
    OPERATOR(Split, 1, 2, split, NONE),
    OPERATOR(Sqrt, 1, 1, one_to_one, SQRT),
    OPERATOR(Squeeze, 1, 2, one_to_one, SQUEEZE),
    OPERATOR(Sub, 2, 2, variadic, SUBTRACT),
    OPERATOR(Sum, 1, VARIADIC, variadic, ADD),
    OPERATOR(Tanh, 1, 1, one_to_one, TANH),
    OPERATOR(Transpose, 1, 2, one_to_one, TRANSPOSE),
    OPERATOR(Unsqueeze, 2, 2, one_to_one, UNSQUEEZE),
    OPERATOR(Upsample, 2, 2, upsample, NONE),
    OPERATOR(Where, 3, 3, one_to_one, WHERE),
#undef OPERATOR
};

/* The attributes that are inputs in newer opsets, or in a graph's nodes. */
static const struct {
    const char *operator_prefix, *name;
    int input_index;
} attribute_inputs[] = {
    {"Clip", "min", 1},       {"Clip", "max", 2},        {"Pad", "pads", 1},
    {"Pad", "value", 2},      {"Reduce", "axes", 1},     {"Slice", "starts", 1},
    {"Slice", "ends", 2},     {"Slice", "axes", 3},      {"Split", "split", 1},
    {"Squeeze", "axes", 1},   {"TopK", "k", 1},          {"Transpose", "perm", 1},
    {"Unsqueeze", "axes", 1}, {"Upsample", "scales", 1},
};
constexpr int MAX_ATTRIBUTE_INPUTS = 4;

static bool has_prefix(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool is_listed(const char *name, const char *const *names)
{
    while (*names && strcmp(*names, name) != 0)
        names++;
    return *names != nullptr;
}

bool is_default_domain(const char *domain)
{
    return !*domain || strcmp(domain, "ai.onnx") == 0;
}

/* Returns whether `node` is in the default domain, or is a quantized operator of ONNX Runtime. */
static bool has_known_domain(const Onnx__Node *node)
{
    return is_default_domain(node->domain) ||
           (strcmp(node->domain, "com.microsoft") == 0 &&
            (has_prefix(node->op_type, "Q") || has_prefix(node->op_type, "Dequantize")));
}

/* Returns the translation for `op`, whose `translate` is NULL if there is none. */
static struct translation find_translation(const struct op *op)
{
    const char *name = op->node->op_type;
    if (op->opset < 11 && strcmp(name, "Resize") == 0)
        name = "Upsample";
    /* The engine's operators with padded results are not ONNX's. */
    if (!has_known_domain(op->node) || strstr(name, "Padded"))
        return (struct translation){};
    const struct operator_schema *schema = &operator_schemas[operator_find(name)];
    if (schema != operator_schemas && strcmp(name, "BatchNormalization") != 0)
        return (struct translation){name, schema->min_input_count, schema->max_input_count,
                                    pass_through, CONVD_NODE_OPERATOR};
    for (size_t i = 0; i < COUNT_OF(translations); i++)
        if (strcmp(translations[i].name, name) == 0)
            return translations[i];
    return (struct translation){};
}

/* Converts the attributes in `attribute_inputs` into inputs, which it stores in `inputs`. */
static void convert_attributes_to_inputs(struct op *op, int32_t inputs[static MAX_ATTRIBUTE_INPUTS])
{
    const Onnx__Node *node = op->node;
    if (op->inputs.count != 1)
        return;
    for (int i = 0; i < MAX_ATTRIBUTE_INPUTS; i++)
        inputs[i] = op_get_input(op, i);
    op->inputs.place = inputs;
    for (size_t i = 0; i < node->n_attribute; i++)
        for (size_t row = 0; row < COUNT_OF(attribute_inputs); row++) {
            const Onnx__Attribute *attribute = node->attribute[i];
            if (!has_prefix(node->op_type, attribute_inputs[row].operator_prefix) ||
                strcmp(attribute->name, attribute_inputs[row].name) != 0 ||
                operator_accepts_attribute(operator_find(node->op_type), attribute->name, ""))
                continue;
            int index = attribute_inputs[row].input_index;
            inputs[index] = emit_attribute_value(op->importer, attribute);
            if (inputs[index] == NO_NODE)
                op_report_invalid(op, attribute->name);
            if (attribute->type == ONNX__ATTRIBUTE__TYPE__FLOAT)
                inputs[index] = emit_cast(op->importer, inputs[index], op_get_input_type(op, 0));
            op->inputs.count = index < op->inputs.count ? op->inputs.count : index + 1;
            op->attributes_read |= (uint64_t)1 << i;
        }
}

/* Returns whether `op` has changed since its opset in a way that no attribute reveals. */
static bool is_obsolete(const struct op *op)
{
    static const struct {
        const char *name;
        int min_opset;
    } changes[] = {{"BatchNormalization", 7},
                   {"Cast", 6},
                   {"Concat", 4},
                   {"Dropout", 7},
                   {"Pad", 2},
                   {"PRelu", 7},
                   {"Reshape", 5},
                   {"Selu", 6},
                   {"Tile", 6},
                   {"Upsample", 7}};
    for (size_t i = 0; i < COUNT_OF(changes); i++)
        if (op->opset < changes[i].min_opset && strcmp(changes[i].name, op->node->op_type) == 0)
            return true;
    return false;
}

/* Returns an input type of `op` that is valid in ONNX but that the engine cannot take, or 0. */
static enum convd_dtype find_unsupported_type(const struct op *op)
{
    /* Their kernels compute in float32. */
    static const char *const float32_operators[] = {"AffineGrid",
                                                    "Attention",
                                                    "AveragePool",
                                                    "Conv",
                                                    "ConvTranspose",
                                                    "Gemm",
                                                    "GridSample",
                                                    "GroupNormalization",
                                                    "InstanceNormalization",
                                                    "LayerNormalization",
                                                    "LogSoftmax",
                                                    "MatMul",
                                                    "MaxPool",
                                                    "RMSNormalization",
                                                    "Softmax",
                                                    nullptr};
    const char *name = op->node->op_type;
    enum convd_dtype dtype = op_get_input_type(op, 0);
    struct op copy = *op;
    const Onnx__Attribute *reduction =
        has_prefix(name, "Scatter")
            ? op_find_attribute(&copy, "reduction", ONNX__ATTRIBUTE__TYPE__STRING)
            : nullptr;
    if (reduction && strcmp(reduction->s, "mean") == 0)
        return dtype == CONVD_I64 || dtype == CONVD_BOOL ? dtype : 0;
    if (!is_listed(name, float32_operators) &&
        (strcmp(name, "Einsum") != 0 || op->inputs.count < 2))
        return 0;
    for (int i = 0; i < op->inputs.count; i++)
        if (op_get_input_type(op, i) == CONVD_F64)
            return CONVD_F64;
    return is_floating_point(dtype) || strcmp(name, "MaxPool") == 0 ? 0 : dtype;
}

void translate_node(struct op *op)
{
    const Onnx__Node *node = op->node;
    struct translation translation = find_translation(op);
    if (!translation.translate) {
        report_unsupported(op->importer, "%.60s%s%s", node->domain, *node->domain ? "." : "",
                           node->op_type);
        return;
    }
    if (is_obsolete(op)) {
        op_report_unsupported(op, "in opset %" PRId64, op->opset);
        return;
    }
    enum convd_dtype unsupported_type = find_unsupported_type(op);
    if (unsupported_type)
        op_report_unsupported(op, "%son %s",
                              has_prefix(node->op_type, "Scatter") ? "with reduction=mean " : "",
                              get_dtype_name(unsupported_type));
    struct op converted = *op;
    int32_t inputs[MAX_ATTRIBUTE_INPUTS];
    convert_attributes_to_inputs(&converted, inputs);
    if (!op_check_inputs(&converted, translation.min_input_count, translation.max_input_count))
        return;
    converted.kind = translation.kind;
    op->outputs[0] = translate_in_float32(&converted, translation.translate);
    op_report_unread_attributes(&converted);
    for (size_t i = 1; !op->importer->code && i < node->n_output; i++)
        if (op->outputs[i] == NO_NODE && op->outputs[0] != UNKNOWN_NODE && op_has_output(op, i))
            op->outputs[i] =
                emit_unsupported(op->importer, "output %zu of %s", i + 1, node->op_type);
}
