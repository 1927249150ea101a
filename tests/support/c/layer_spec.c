#include "tests/support/c/layer_spec.h"

#include <inttypes.h>
#include <stdio.h>

#include "tests/support/c/assertions.h"

const char *const operation_names[OPERATION_COUNT] = {
    "conv",
    "conv_backward_data",
    "conv_backward_filter",
    "deconv",
    "deconv_backward_data",
    "deconv_backward_filter",
    "bias_backward",
    "matmul",
    "copy",
};
const char *const dtype_names[DTYPE_COUNT] = {"none", "f32", "f16", "bf16", "i8", "i16",
                                              "i32",  "u8",  "i64", "bool", "f64"};
const char *const layout_names[LAYOUT_COUNT] = {"default", "nchw", "nhwc", "nchw4", "any"};

struct layer_spec layer_make_default(enum operation operation)
{
    return (struct layer_spec){.operation = operation,
                               .stride = {1, 1, 1},
                               .dilation = {1, 1, 1},
                               .groups = 1,
                               .dtype = DTYPE_F32,
                               .out_dtype = DTYPE_F32,
                               .layout = LAYOUT_NCHW};
}

struct layer_spec layer_make_square(int64_t batch, int64_t channels, int64_t size,
                                    int64_t get_filter_size)
{
    struct layer_spec layer = layer_make_default(OPERATION_CONV);
    layer.x = (struct shape){4, {batch, channels, size, size}};
    layer.w = (struct shape){4, {channels, channels, get_filter_size, get_filter_size}};
    layer.layout = LAYOUT_NHWC;
    for (int axis = 0; axis < 2; axis++)
        layer.pad_before[axis] = layer.pad_after[axis] = get_filter_size / 2;
    return layer;
}

bool layer_is_convolution(const struct layer_spec *layer)
{
    return layer->operation <= OPERATION_DECONV_BACKWARD_FILTER;
}

bool layer_is_deconvolution(const struct layer_spec *layer)
{
    return layer_is_convolution(layer) && layer->operation >= OPERATION_DECONV;
}

bool layer_is_forward(const struct layer_spec *layer)
{
    return layer->operation == OPERATION_CONV || layer->operation == OPERATION_DECONV ||
           layer->operation == OPERATION_MATMUL;
}

enum role layer_get_role(const struct layer_spec *layer, enum slot slot)
{
    static const struct {
        enum role a, b, out;
    } roles[OPERATION_COUNT] = {
        [OPERATION_CONV] = {ROLE_X, ROLE_W, ROLE_Y},
        [OPERATION_CONV_BACKWARD_DATA] = {ROLE_Y, ROLE_W, ROLE_X},
        [OPERATION_CONV_BACKWARD_FILTER] = {ROLE_X, ROLE_Y, ROLE_W},
        [OPERATION_DECONV] = {ROLE_X, ROLE_W, ROLE_Y},
        [OPERATION_DECONV_BACKWARD_DATA] = {ROLE_Y, ROLE_W, ROLE_X},
        [OPERATION_DECONV_BACKWARD_FILTER] = {ROLE_X, ROLE_Y, ROLE_W},
        [OPERATION_BIAS_BACKWARD] = {ROLE_Y, ROLE_NONE, ROLE_CHANNELS},
        [OPERATION_MATMUL] = {ROLE_X, ROLE_W, ROLE_Y},
        [OPERATION_COPY] = {ROLE_X, ROLE_NONE, ROLE_Y},
    };
    switch (slot) {
    case SLOT_A:
        return roles[layer->operation].a;
    case SLOT_B:
        return roles[layer->operation].b;
    case SLOT_BIAS:
        return layer->bias ? ROLE_CHANNELS : ROLE_NONE;
    case SLOT_RESIDUAL:
        return layer->residual ? ROLE_Y : ROLE_NONE;
    default:
        return roles[layer->operation].out;
    }
}

static struct shape compute_convolution_shape(const struct layer_spec *layer)
{
    bool transposed = layer_is_deconvolution(layer);
    struct shape y = layer->x;
    y.size[1] = transposed ? layer->w.size[1] * layer->groups : layer->w.size[0];
    for (int axis = 0; axis < y.rank - 2; axis++) {
        int64_t input = layer->x.size[2 + axis], stride = layer->stride[axis];
        int64_t dilated_size = (layer->w.size[2 + axis] - 1) * layer->dilation[axis] + 1;
        int64_t padding = layer->pad_before[axis] + layer->pad_after[axis];
        if (transposed)
            y.size[2 + axis] =
                (input - 1) * stride + dilated_size - padding + layer->output_padding[axis];
        else
            y.size[2 + axis] = (input + padding - dilated_size + stride) / stride;
    }
    return y;
}

/* Follows NumPy: batch axes broadcast from the right, and a vector's unit axis is removed. */
static struct shape compute_matmul_shape(const struct shape *a, const struct shape *b)
{
    struct shape y = {};
    for (int reverse_axis = (int)max64(a->rank, b->rank); reverse_axis > 2; reverse_axis--) {
        int64_t a_size = reverse_axis <= a->rank ? a->size[a->rank - reverse_axis] : 1;
        int64_t b_size = reverse_axis <= b->rank ? b->size[b->rank - reverse_axis] : 1;
        y.size[y.rank++] = a_size == 1 ? b_size : a_size;
    }
    if (a->rank > 1)
        y.size[y.rank++] = a->size[a->rank - 2];
    if (b->rank > 1)
        y.size[y.rank++] = b->size[b->rank - 1];
    return y;
}

struct shape layer_get_shape(const struct layer_spec *layer, enum role role)
{
    if (role == ROLE_X || role == ROLE_W)
        return role == ROLE_X ? layer->x : layer->w;
    bool matmul = layer->operation == OPERATION_MATMUL;
    struct shape y = matmul                        ? compute_matmul_shape(&layer->x, &layer->w)
                     : layer_is_convolution(layer) ? compute_convolution_shape(layer)
                                                   : layer->x;
    return role == ROLE_Y ? y : (struct shape){1, {y.size[matmul ? y.rank - 1 : 1]}};
}

int64_t shape_count_elements(const struct shape *shape)
{
    int64_t elements = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        elements *= shape->size[axis];
    return elements;
}

double layer_count_multiply_adds(const struct layer_spec *layer)
{
    struct shape coarse = layer_get_shape(layer, layer_is_deconvolution(layer) ? ROLE_X : ROLE_Y);
    double count = (double)shape_count_elements(&coarse);
    if (layer->operation == OPERATION_MATMUL)
        return count * (double)layer->x.size[layer->x.rank - 1];
    for (int axis = 1; axis < layer->w.rank; axis++)
        count *= (double)layer->w.size[axis];
    return count;
}

static void print_list(FILE *out, const char *name, const int64_t *values, int count)
{
    fprintf(out, ",\"%s\":[", name);
    for (int i = 0; i < count; i++)
        fprintf(out, "%s%" PRId64, i ? "," : "", values[i]);
    fputc(']', out);
}

static void print_geometry(FILE *out, const struct layer_spec *layer)
{
    static const char *const filter_layouts[] = {"oihw", "ohwi", "hwio", "blocked4"};
    int axis_count = layer->x.rank - 2;
    print_list(out, "stride", layer->stride, axis_count);
    print_list(out, "dilation", layer->dilation, axis_count);
    if (layer_is_deconvolution(layer))
        print_list(out, "output_padding", layer->output_padding, axis_count);
    fputs(",\"padding\":[", out);
    for (int axis = 0; axis < axis_count; axis++)
        fprintf(out, "%s[%" PRId64 ",%" PRId64 "]", axis ? "," : "", layer->pad_before[axis],
                layer->pad_after[axis]);
    fprintf(out, "]%s,\"groups\":%" PRId64 ",\"filter_layout\":\"%s\"",
            layer->pad_same ? ",\"same\":true" : "", layer->groups,
            filter_layouts[layer->filter_layout]);
}

void layer_describe(const struct layer_spec *layer, char *text, size_t size)
{
    static const char *const activations[ACTIVATION_COUNT] = {
        "none", "relu", "clamp", "leaky_relu", "sigmoid", "silu", "hard_swish", "gelu"};
    FILE *out = fmemopen(text, size, "w");
    REQUIRE(out);
    fprintf(out, "{\"op\":\"%s\"", operation_names[layer->operation]);
    print_list(out, "x", layer->x.size, layer->x.rank);
    print_list(out, "w", layer->w.size, layer->w.rank);
    if (layer_is_convolution(layer))
        print_geometry(out, layer);
    fprintf(out, ",\"dtype\":\"%s\",\"out_dtype\":\"%s\",\"layout\":\"%s\"",
            dtype_names[layer->dtype], dtype_names[layer->out_dtype], layout_names[layer->layout]);
    if (layer->out_layout)
        fprintf(out, ",\"out_layout\":\"%s\"", layout_names[layer->out_layout]);
    if (layer->activation.kind)
        fprintf(out, ",\"activation\":[\"%s\",%g,%g]", activations[layer->activation.kind],
                layer->activation.alpha, layer->activation.beta);
    fprintf(out, "%s%s%s}", layer->bias ? ",\"bias\":true" : "",
            layer->residual ? ",\"residual\":true" : "",
            layer->resident ? ",\"resident\":true" : "");
    fclose(out);
}
