/* Translates batch normalization, and folds it into the preceding convolution. */
#include <math.h>

#include "client/onnx/operator_table.h"

#define DEFAULT_EPSILON 1e-5F

int32_t broadcast_per_channel(struct convd_importer *importer, int32_t values, int32_t x)
{
    int32_t spatial_axes =
        EMIT(importer, SHAPE, slice_list(importer, EMIT(importer, SHAPE, x), 2, CONVD_MAX_RANK));
    int32_t ones = EMIT(importer, EXPAND, EMIT_INTEGERS(importer, 1), spatial_axes);
    return EMIT(importer, RESHAPE, values,
                EMIT(importer, CONCAT, EMIT_INTEGERS(importer, -1), ones));
}

/* y = x * scale + shift */
struct affine {
    int64_t channel_count;
    double *scale, *shift;
};

static int32_t emit_channel_values(struct convd_importer *importer, const struct affine *affine,
                                   const double *values)
{
    float *data = importer_allocate(importer, affine->channel_count, sizeof *data);
    if (!data)
        return UNKNOWN_NODE;
    for (int64_t c = 0; c < affine->channel_count; c++)
        data[c] = (float)values[c];
    return emit_constant(importer, CONVD_ARRAY(CONVD_F32, data, affine->channel_count));
}

/* Returns false unless the parameters are float32 constants of one size. */
static bool read_affine(struct op *op, struct affine *affine)
{
    enum { SCALE, BIAS, MEAN, VARIANCE, PARAMETER_COUNT };
    const float *parameters[PARAMETER_COUNT];
    for (int i = 0; i < PARAMETER_COUNT; i++) {
        const struct convd_array *array =
            find_constant(op->importer, op_get_input(op, 1 + i), CONVD_F32);
        if (!array || array->rank != 1 || (i > 0 && array->shape[0] != affine->channel_count))
            return false;
        parameters[i] = array->data;
        affine->channel_count = array->shape[0];
    }
    double epsilon = op_get_float(op, "epsilon", DEFAULT_EPSILON);
    affine->scale = importer_allocate(op->importer, affine->channel_count, sizeof(double));
    affine->shift = importer_allocate(op->importer, affine->channel_count, sizeof(double));
    for (int64_t c = 0; !op->importer->code && c < affine->channel_count; c++) {
        affine->scale[c] = parameters[SCALE][c] / sqrt(parameters[VARIANCE][c] + epsilon);
        affine->shift[c] = parameters[BIAS][c] - parameters[MEAN][c] * affine->scale[c];
    }
    return !op->importer->code;
}

/* Emits a copy of `conv` with `affine` folded into its weights and bias. Returns NO_NODE if it
 * cannot be folded. The original is eliminated if it has no other consumer. */
static int32_t fold_into_convolution(struct convd_importer *importer, struct convd_node conv,
                                     struct affine *affine)
{
    bool transposed = conv.kind == CONVD_NODE_DECONV;
    if (conv.kind != CONVD_NODE_CONV && !transposed)
        return NO_NODE;
    const struct convd_array *w = find_constant(importer, conv.inputs.place[1], CONVD_F32);
    const struct convd_array *bias =
        conv.inputs.count > 2 ? find_constant(importer, conv.inputs.place[2], CONVD_F32) : nullptr;
    if (!w || w->rank < 3 || !count_elements(w) || (conv.inputs.count > 2 && !bias))
        return NO_NODE;
    int64_t row_count = w->shape[0], column_count = w->shape[1],
            tap_count = count_elements(w) / row_count / column_count;
    if (row_count % conv.groups ||
        (transposed ? column_count * conv.groups : row_count) != affine->channel_count ||
        (bias && count_elements(bias) != affine->channel_count))
        return NO_NODE;

    float *scaled = importer_allocate(importer, count_elements(w), sizeof *scaled);
    if (!scaled)
        return UNKNOWN_NODE;
    for (int64_t row = 0, offset = 0; row < row_count; row++)
        for (int64_t column = 0; column < column_count; column++) {
            double scale =
                affine->scale[transposed ? row / (row_count / conv.groups) * column_count + column
                                         : row];
            for (int64_t end = offset + tap_count; offset < end; offset++)
                scaled[offset] = (float)(((const float *)w->data)[offset] * scale);
        }
    for (int64_t c = 0; bias && c < affine->channel_count; c++)
        affine->shift[c] += ((const float *)bias->data)[c] * affine->scale[c];
    struct convd_array filter = *w;
    filter.data = scaled;
    conv.inputs = CONVD_PLACES(conv.inputs.place[0], emit_constant(importer, filter),
                               emit_channel_values(importer, affine, affine->shift));
    return emit_node(importer, conv);
}

int32_t translate_batch_norm(struct op *op)
{
    struct convd_importer *importer = op->importer;
    op_get_float(op, "momentum", 0);
    if (!op_get_int(op, "spatial", 1))
        op_report_unsupported(op, "with spatial=0");
    if (op_get_int(op, "training_mode", 0) || op_has_output(op, 1)) {
        op_get_float(op, "epsilon", 0);
        return op_report_unsupported(op, "in training mode (export the model after eval())");
    }
    struct affine affine = {};
    if (op_get_input_type(op, 0) != CONVD_F32 || !read_affine(op, &affine))
        return pass_through(op);
    int32_t x = op_get_input(op, 0);
    int32_t folded = op->is_only_consumer
                         ? fold_into_convolution(importer, importer->nodes[x]->node, &affine)
                         : NO_NODE;
    if (folded != NO_NODE)
        return folded;
    int32_t scale =
        broadcast_per_channel(importer, emit_channel_values(importer, &affine, affine.scale), x);
    int32_t shift =
        broadcast_per_channel(importer, emit_channel_values(importer, &affine, affine.shift), x);
    return EMIT(importer, ADD, EMIT(importer, MULTIPLY, x, scale), shift);
}
