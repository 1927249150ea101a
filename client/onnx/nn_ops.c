/* Translates convolution, matrix multiplication, pooling and resampling. */
#include "client/onnx/operator_table.h"

enum auto_pad { EXPLICIT, VALID, SAME_UPPER, SAME_LOWER };

static enum auto_pad read_geometry(struct op *op, struct convd_node *node)
{
    node->stride = op_get_ints(op, "strides");
    node->dilation = op_get_ints(op, "dilations");
    struct convd_ints pads = op_get_ints(op, "pads"), window = op_get_ints(op, "kernel_shape");
    if (window.count > 3)
        op_report_unsupported(op, "with more than 3 spatial axes");
    if (pads.count % 2)
        op_report_invalid(op, "pads");
    if (op->kind == CONVD_NODE_MAX_POOL || op->kind == CONVD_NODE_AVERAGE_POOL)
        node->window = window;
    enum auto_pad mode =
        OP_GET_CHOICE(op, "auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER");
    node->pad_same = mode >= SAME_UPPER;
    node->pad_lower = mode == SAME_LOWER;
    int axes = node->pad_before.count = node->pad_after.count = mode ? 0 : pads.count / 2;
    for (int i = 0; i < axes; i++) {
        node->pad_before.value[i] = pads.value[i];
        node->pad_after.value[i] = pads.value[axes + i];
    }
    return mode;
}

/* Emits a ConvTranspose with the spatial output shape `size`. The padding depends on the input's
 * size, so this computes the full output, then pads or crops it. */
static int32_t deconvolve_to_size(struct op *op, struct convd_node node, struct convd_ints size,
                                  enum auto_pad mode)
{
    struct convd_importer *importer = op->importer;
    node.inputs.count = 2;
    node.pad_same = node.pad_lower = false;
    node.pad_before.count = node.pad_after.count = 0;
    int32_t y = emit_node(importer, node),
            requested_size = emit_integers(importer, size.value, size.count);
    int32_t axes = emit_integers(
        importer, (int64_t[]){-8, -7, -6, -5, -4, -3, -2, -1} + 8 - size.count, size.count);
    int32_t full_size = slice_list(importer, EMIT(importer, SHAPE, y), -size.count, CONVD_MAX_RANK);
    int32_t padded_size = EMIT(importer, MAXIMUM, full_size, requested_size),
            zeros = EMIT(importer, SUBTRACT, full_size, full_size);
    int32_t excess = EMIT(importer, SUBTRACT, padded_size, requested_size);
    int32_t start = EMIT(importer, DIVIDE, excess, EMIT_INTEGERS(importer, 2));
    start = mode == SAME_UPPER ? start : EMIT(importer, SUBTRACT, excess, start);
    y = EMIT(importer, PAD, y,
             EMIT(importer, CONCAT, zeros, EMIT(importer, SUBTRACT, padded_size, full_size)),
             NO_NODE, axes);
    y = EMIT(importer, SLICE, y, start, EMIT(importer, ADD, start, requested_size), axes);
    return op_get_input(op, 2) == NO_NODE
               ? y
               : EMIT(importer, ADD, y, broadcast_per_channel(importer, op_get_input(op, 2), y));
}

int32_t translate_convolution(struct op *op)
{
    struct convd_node node = {
        .kind = op->kind, .inputs = op->inputs, .groups = op_get_int(op, "group", 1)};
    enum auto_pad mode = read_geometry(op, &node);
    if (node.groups < 1)
        return op_report_invalid(op, "group");
    if (op->kind == CONVD_NODE_CONV)
        return emit_node(op->importer, node);
    node.output_padding = op_get_ints(op, "output_padding");
    struct convd_ints size = op_get_ints(op, "output_shape");
    return size.count ? deconvolve_to_size(op, node, size, mode) : emit_node(op->importer, node);
}

static int32_t scale_by_attribute(struct op *op, int32_t x, const char *name)
{
    float factor = op_get_float(op, name, 1);
    return factor == 1 || x == NO_NODE
               ? x
               : EMIT(op->importer, MULTIPLY, x,
                      emit_scalar(op->importer, get_node_type(op->importer, x), factor));
}

/* Transposes the last two axes of `x`. Leaves a vector unchanged. */
static int32_t swap_last_axes(struct convd_importer *importer, int32_t x)
{
    int32_t axes = emit_axis_list(importer, x), leading = slice_list(importer, axes, 0, -2);
    int32_t last = slice_list(importer, axes, -1, CONVD_MAX_RANK),
            second_last = slice_list(importer, axes, -2, -1);
    return EMIT(importer, TRANSPOSE, x, EMIT(importer, CONCAT, leading, last, second_last));
}

int32_t translate_gemm(struct op *op)
{
    struct convd_importer *importer = op->importer;
    int32_t a = op_get_input(op, 0), b = op_get_input(op, 1);
    a = op_get_int(op, "transA", 0) ? swap_last_axes(importer, a) : a;
    b = op_get_int(op, "transB", 0) ? EMIT(importer, TRANSPOSE, b) : b;
    /* With beta = 0, not even a NaN in C reaches the result. */
    int32_t c = op_get_float(op, "beta", 1) == 0 ? NO_NODE : op_get_input(op, 2);
    int32_t addend = scale_by_attribute(op, c, "beta");
    int32_t product = scale_by_attribute(op, EMIT(importer, MATMUL, a, b), "alpha");
    return addend == NO_NODE ? product : EMIT(importer, ADD, product, addend);
}

int32_t translate_pool(struct op *op)
{
    struct convd_node node = {.kind = op->kind, .inputs = op->inputs};
    /* With automatic padding, the size does not depend on the rounding. */
    bool explicit_padding = read_geometry(op, &node) == EXPLICIT;
    node.ceil_mode = op_get_int(op, "ceil_mode", 0) && explicit_padding;
    if (op->kind == CONVD_NODE_AVERAGE_POOL)
        node.count_padding = op_get_int(op, "count_include_pad", 0);
    else
        op_get_int(op, "storage_order", 0);
    return emit_node(op->importer, node);
}

int32_t translate_global_mean(struct op *op)
{
    return emit_node(op->importer, (struct convd_node){.kind = CONVD_NODE_MEAN,
                                                       .inputs = op->inputs,
                                                       .spatial = true,
                                                       .keep_axes = true});
}

int32_t translate_mean(struct op *op)
{
    int32_t x = op_get_input(op, 0), axes = op_get_nonempty_input(op, 1);
    struct convd_node node = {.kind = CONVD_NODE_MEAN,
                              .inputs = CONVD_PLACES(x, axes),
                              .keep_axes = op_get_int(op, "keepdims", 1),
                              .allow_zero = op_get_int(op, "noop_with_empty_axes", 0)};
    return emit_node(op->importer, node);
}

int32_t translate_softmax(struct op *op)
{
    struct convd_importer *importer = op->importer;
    struct convd_node node = {.kind = CONVD_NODE_SOFTMAX,
                              .inputs = op->inputs,
                              .axis = op_get_int(op, "axis", op->opset < 13 ? 1 : -1)};
    if (op->opset >= 13)
        return emit_node(importer, node);
    /* Before opset 13, it normalizes over all axes from `axis` on. */
    node.kind = CONVD_NODE_FLATTEN;
    int32_t rows = emit_node(importer, node);
    rows = emit_node(
        importer,
        (struct convd_node){.kind = CONVD_NODE_SOFTMAX, .inputs = CONVD_PLACES(rows), .axis = 1});
    return emit_node(importer,
                     (struct convd_node){
                         .kind = CONVD_NODE_RESHAPE,
                         .inputs = CONVD_PLACES(rows, EMIT(importer, SHAPE, op_get_input(op, 0))),
                         .allow_zero = true});
}

static bool has_small_scale(const struct convd_array *scales)
{
    for (int64_t i = 0; scales && i < count_elements(scales); i++)
        if (((const float *)scales->data)[i] < 1)
            return true;
    return !scales;
}

enum asymmetric_mode { NEAREST_FLOOR, NEAREST_CEIL, LINEAR };

static int32_t emit_asymmetric_resize(struct convd_importer *importer, enum asymmetric_mode mode,
                                      int32_t x, int32_t scales)
{
    static const struct convd_attribute attributes[][2] = {
        {{.name = "coordinate_transformation_mode", .text = "asymmetric"},
         {.name = "nearest_mode", .text = "floor"}},
        {{.name = "coordinate_transformation_mode", .text = "asymmetric"},
         {.name = "nearest_mode", .text = "ceil"}},
        {{.name = "coordinate_transformation_mode", .text = "asymmetric"},
         {.name = "mode", .text = "linear"}}};
    static const struct convd_operator operators[] = {
        {"Resize", MAX_OPSET, 2, attributes[NEAREST_FLOOR]},
        {"Resize", MAX_OPSET, 2, attributes[NEAREST_CEIL]},
        {"Resize", MAX_OPSET, 2, attributes[LINEAR]}};
    return emit_node(importer, (struct convd_node){.kind = CONVD_NODE_OPERATOR,
                                                   .inputs = CONVD_PLACES(x, NO_NODE, scales),
                                                   .op = &operators[mode],
                                                   .parts = 1});
}

int32_t translate_upsample(struct op *op)
{
    struct convd_importer *importer = op->importer;
    int32_t x = op_get_input(op, 0), scales = op_get_input(op, 1);
    if (OP_GET_CHOICE(op, "mode", "nearest", "linear", "bilinear") != 0)
        return emit_asymmetric_resize(importer, LINEAR, x, scales);
    /* In opset 10, nearest coordinates round up on an axis that shrinks, and down on the others. */
    if (op->opset >= 10 && has_small_scale(find_constant(importer, scales, CONVD_F32))) {
        int32_t one = emit_scalar(importer, CONVD_F32, 1);
        x = emit_asymmetric_resize(importer, NEAREST_CEIL, x, EMIT(importer, MINIMUM, scales, one));
        scales = EMIT(importer, MAXIMUM, scales, one);
    }
    return emit_asymmetric_resize(importer, NEAREST_FLOOR, x, scales);
}

int32_t translate_pad(struct op *op)
{
    return emit_node(op->importer,
                     (struct convd_node){.kind = CONVD_NODE_PAD,
                                         .inputs = op->inputs,
                                         .pad_mode = OP_GET_CHOICE(op, "mode", "constant",
                                                                   "reflect", "edge", "wrap")});
}
