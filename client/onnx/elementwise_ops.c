/* Translates arithmetic operators and activations. */
#include "client/onnx/operator_table.h"

int32_t translate_one_to_one(struct op *op)
{
    return emit_node(op->importer, (struct convd_node){.kind = op->kind, .inputs = op->inputs});
}

int32_t translate_identity(struct op *op)
{
    return op_get_input(op, 0);
}

int32_t translate_dropout(struct op *op)
{
    struct convd_importer *importer = op->importer;
    op_get_int(op, "seed", 0);
    op_get_float(op, "ratio", 0);
    int32_t x = op_get_input(op, 0), training_mode = op_get_input(op, 2);
    const uint8_t *is_training = find_scalar(importer, training_mode, CONVD_BOOL);
    if (training_mode != NO_NODE && (!is_training || *is_training))
        return op_report_unsupported(op, "in training mode (export the model after eval())");
    if (op_has_output(op, 1)) {
        int32_t one =
            emit_scalar(importer, op->opset < 10 ? op_get_input_type(op, 0) : CONVD_BOOL, 1);
        op->outputs[1] = EMIT(importer, EXPAND, one, EMIT(importer, SHAPE, x));
    }
    return x;
}

int32_t translate_variadic(struct op *op)
{
    int32_t result = op_get_input(op, 0);
    for (int i = 1; !op->importer->code && i < op->inputs.count; i++) {
        struct convd_node step = {.kind = op->kind,
                                  .inputs = CONVD_PLACES(result, op_get_input(op, i))};
        result = emit_node(op->importer, step);
    }
    return result;
}

int32_t translate_average(struct op *op)
{
    int32_t count = emit_scalar(op->importer, op_get_input_type(op, 0), (float)op->inputs.count);
    return EMIT(op->importer, DIVIDE, translate_variadic(op), count);
}

static int32_t emit_activation(const struct op *op, enum convd_activation kind, float alpha,
                               float beta)
{
    return emit_node(op->importer, (struct convd_node){.kind = CONVD_NODE_ACTIVATION,
                                                       .inputs = {1, op->inputs.place},
                                                       .activation = kind,
                                                       .alpha = alpha,
                                                       .beta = beta});
}

int32_t translate_relu(struct op *op)
{
    return emit_activation(op, CONVD_RELU, 0, 0);
}

int32_t translate_leaky_relu(struct op *op)
{
    return emit_activation(op, CONVD_LEAKY_RELU, op_get_float(op, "alpha", 0.01F), 0);
}

int32_t translate_sigmoid(struct op *op)
{
    return emit_activation(op, CONVD_SIGMOID, 0, 0);
}

int32_t translate_hard_swish(struct op *op)
{
    return emit_activation(op, CONVD_HARD_SWISH, 0, 0);
}

int32_t translate_hard_sigmoid(struct op *op)
{
    return emit_node(op->importer, (struct convd_node){.kind = CONVD_NODE_HARD_SIGMOID,
                                                       .inputs = op->inputs,
                                                       .alpha = op_get_float(op, "alpha", 0.2F),
                                                       .beta = op_get_float(op, "beta", 0.5F)});
}
