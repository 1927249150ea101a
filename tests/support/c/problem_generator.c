#include "tests/support/c/problem_generator.h"

#include <math.h>
#include <string.h>

#include "tests/support/c/assertions.h"

/* Filling and checking an element takes about as long as this many of a kernel's multiply-adds. */
constexpr int MULTIPLY_ADDS_PER_ELEMENT = 100;
constexpr int BASE_ELEMENT_BUDGET = 30000;

/* Returns a size from `low` to `high`. Favours small values, so that a layer is rarely large on
 * every axis. */
static int64_t generate_size(struct random *random, int64_t low, int64_t high)
{
    return random_between(random, low, random_between(random, low, high));
}

/* Returns a channel count up to about `max_count`, often within 1 of a multiple of a vector or tile
 * size. */
static int64_t generate_channels(struct random *random, int64_t max_count)
{
    if (random_one_in(random, 4))
        return generate_size(random, 1, max_count);
    int64_t unit = min64(max_count, RANDOM_CHOICE(random, 4, 8, 16, 16, 32, 64));
    int64_t multiple = unit * generate_size(random, 1, max_count / unit);
    return multiple + RANDOM_CHOICE(random, 0, 0, 0, 0, -1, 1);
}

static void generate_direction(struct random *random, struct layer_spec *layer)
{
    if (random_one_in(random, 2))
        layer->operation =
            RANDOM_CHOICE(random, OPERATION_CONV_BACKWARD_DATA, OPERATION_DECONV,
                          OPERATION_CONV_BACKWARD_FILTER, OPERATION_CONV_BACKWARD_FILTER,
                          OPERATION_DECONV_BACKWARD_DATA, OPERATION_DECONV_BACKWARD_FILTER);
}

/* Sets the channel axes and a random batch size. `in` and `out` are channel counts per group. */
static void set_channels(struct random *random, struct layer_spec *layer, int64_t groups,
                         int64_t in, int64_t out)
{
    bool transposed = layer_is_deconvolution(layer);
    layer->groups = groups;
    layer->x.rank = layer->w.rank = 2;
    layer->x.size[0] = RANDOM_CHOICE(random, 1, 1, 1, 1, 2, 2, 3, 5);
    layer->x.size[1] = groups * in;
    layer->w.size[0] = groups * (transposed ? in : out);
    layer->w.size[1] = transposed ? out : in;
}

/* Appends `axis_count` spatial axes with the same geometry. Half of the calls use symmetric
 * padding, as networks do. */
static void add_axes(struct random *random, struct layer_spec *layer, int64_t axis_count,
                     int64_t max_size, int64_t get_filter_size, int64_t stride, int64_t dilation)
{
    enum { CENTRED, NONE, UNEVEN } style = RANDOM_CHOICE(random, CENTRED, CENTRED, NONE, UNEVEN);
    int64_t extent = (get_filter_size - 1) * dilation;
    for (; axis_count > 0; axis_count--) {
        int axis = layer->x.rank - 2;
        layer->x.size[layer->x.rank++] = generate_size(random, 1, max_size);
        layer->w.size[layer->w.rank++] = get_filter_size;
        layer->stride[axis] = stride;
        layer->dilation[axis] = dilation;
        if (style != NONE) {
            bool centred = style == CENTRED;
            layer->pad_before[axis] = centred ? extent / 2 : random_between(random, 0, extent + 2);
            layer->pad_after[axis] = centred ? extent / 2 : random_between(random, 0, extent + 2);
        }
        if (layer_is_deconvolution(layer))
            layer->output_padding[axis] = random_between(random, 0, max64(stride, dilation) - 1);
    }
}

static void add_mixed_axes(struct random *random, struct layer_spec *layer, int64_t max_size)
{
    for (int64_t axis_count = RANDOM_CHOICE(random, 1, 2, 2, 3); axis_count > 0; axis_count--) {
        int64_t get_filter_size = RANDOM_CHOICE(random, 1, 2, 3, 3, 4, 5, 7),
                stride = RANDOM_CHOICE(random, 1, 1, 1, 2, 2, 3, 5);
        add_axes(random, layer, 1, max_size, get_filter_size, stride,
                 RANDOM_CHOICE(random, 1, 1, 1, 2, 3));
    }
}

static void set_dense_channels(struct random *random, struct layer_spec *layer, int64_t max_count)
{
    int64_t groups = RANDOM_CHOICE(random, 1, 1, 1, 1, 1, 1, 2, 3),
            in = generate_channels(random, max_count);
    set_channels(random, layer, groups, in, generate_channels(random, max_count));
}

static void generate_general(struct random *random, struct layer_spec *layer)
{
    layer->operation = random_between(random, 0, OPERATION_DECONV_BACKWARD_FILTER);
    int64_t groups = RANDOM_CHOICE(random, 1, 1, 1, 2, 3, 4), in = generate_size(random, 1, 40);
    set_channels(random, layer, groups, in, generate_size(random, 1, 40));
    add_mixed_axes(random, layer, 24);
}

static void generate_dense3x3(struct random *random, struct layer_spec *layer)
{
    generate_direction(random, layer);
    set_dense_channels(random, layer, RANDOM_CHOICE(random, 64, 128, 640));
    int64_t axis_count = RANDOM_CHOICE(random, 1, 2, 2, 2, 2, 3),
            dilation = RANDOM_CHOICE(random, 1, 1, 1, 1, 2, 4, 12);
    add_axes(random, layer, axis_count,
             axis_count == 1   ? 400
             : axis_count == 2 ? 70
                               : 16,
             3, 1, dilation);
}

static void generate_strided(struct random *random, struct layer_spec *layer)
{
    generate_direction(random, layer);
    set_dense_channels(random, layer, RANDOM_CHOICE(random, 64, 256));
    int64_t axis_count = RANDOM_CHOICE(random, 1, 2, 2, 2, 3),
            get_filter_size = RANDOM_CHOICE(random, 2, 3, 3, 4, 4, 5);
    add_axes(random, layer, axis_count,
             axis_count == 1   ? 400
             : axis_count == 2 ? 60
                               : 14,
             get_filter_size, 2, 1);
}

static void generate_wide_filter(struct random *random, struct layer_spec *layer)
{
    generate_direction(random, layer);
    set_dense_channels(random, layer, 64);
    for (int64_t axis_count = RANDOM_CHOICE(random, 1, 2); axis_count > 0; axis_count--) {
        int64_t get_filter_size = RANDOM_CHOICE(random, 1, 6, 7, 7, 9, 11, 13),
                dilation = RANDOM_CHOICE(random, 1, 1, 3);
        add_axes(random, layer, 1, 60, get_filter_size, 1, dilation);
    }
}

static void generate_pointwise(struct random *random, struct layer_spec *layer)
{
    generate_direction(random, layer);
    set_dense_channels(random, layer, RANDOM_CHOICE(random, 64, 256, 2100));
    int64_t axis_count = RANDOM_CHOICE(random, 1, 2, 2, 2, 3);
    add_axes(random, layer, axis_count, 48, 1, RANDOM_CHOICE(random, 1, 1, 1, 2), 1);
}

/* Generates a layer with few input or output channels, like the first or last in a network. */
static void generate_stem(struct random *random, struct layer_spec *layer)
{
    generate_direction(random, layer);
    int64_t small_count = RANDOM_CHOICE(random, 1, 2, 3, 3, 3, 4),
            large_count = generate_channels(random, 96);
    bool has_few_outputs = random_one_in(random, 4);
    set_channels(random, layer, 1, has_few_outputs ? large_count : small_count,
                 has_few_outputs ? small_count : large_count);
    if (random_one_in(random, 5))
        add_axes(random, layer, 1, 6, 3, 1, 1);
    int64_t get_filter_size = RANDOM_CHOICE(random, 3, 3, 4, 5, 7, 7, 11);
    add_axes(random, layer, 2, 120, get_filter_size, RANDOM_CHOICE(random, 1, 2, 2, 2, 4), 1);
}

static void generate_depthwise(struct random *random, struct layer_spec *layer)
{
    generate_direction(random, layer);
    /* The kernel uses a different loop order when the pixel stride is a large power of two. */
    int64_t groups =
        random_one_in(random, 8) ? RANDOM_CHOICE(random, 256, 512) : generate_channels(random, 200);
    set_channels(random, layer, groups, 1,
                 random_one_in(random, 8) ? RANDOM_CHOICE(random, 2, 3) : 1);
    if (random_one_in(random, 4)) {
        add_mixed_axes(random, layer, 40);
        return;
    }
    int64_t get_filter_size = random_one_in(random, 5) ? random_between(random, 2, 31)
                                                       : RANDOM_CHOICE(random, 2, 3, 3, 5, 7);
    int64_t stride = RANDOM_CHOICE(random, 1, 1, 2);
    add_axes(random, layer, 2, 72, get_filter_size, stride, random_one_in(random, 8) ? 2 : 1);
}

static void generate_int8_depthwise(struct random *random, struct layer_spec *layer)
{
    layer->dtype = DTYPE_I8;
    layer->layout = RANDOM_CHOICE(random, LAYOUT_NCHW4, LAYOUT_NCHW4, LAYOUT_NHWC, LAYOUT_NCHW);
    set_channels(random, layer, 4 * generate_size(random, 1, 40), 1, 1);
    int64_t get_filter_size = RANDOM_CHOICE(random, 2, 3, 5);
    add_axes(random, layer, 2, 72, get_filter_size, RANDOM_CHOICE(random, 1, 2), 1);
}

static void generate_narrow_groups(struct random *random, struct layer_spec *layer)
{
    generate_direction(random, layer);
    int64_t groups = RANDOM_CHOICE(random, 2, 3, 4, 5, 8, 9, 16, 32);
    int64_t in = RANDOM_CHOICE(random, 2, 3, 4, 4, 8, 8, 16, 32);
    set_channels(random, layer, groups, in,
                 random_one_in(random, 4) ? generate_size(random, 1, 32) : in);
    if (random_one_in(random, 4))
        add_mixed_axes(random, layer, 24);
    else
        add_axes(random, layer, 2, 40, random_one_in(random, 6) ? 5 : 3,
                 RANDOM_CHOICE(random, 1, 1, 2), 1);
}

static void generate_long_filter(struct random *random, struct layer_spec *layer)
{
    generate_direction(random, layer);
    int64_t groups = RANDOM_CHOICE(random, 1, 1, 1, 2, 5, 16),
            in = RANDOM_CHOICE(random, 1, 1, 1, 1, 2, 3);
    set_channels(random, layer, groups, in, RANDOM_CHOICE(random, 1, 1, 1, 1, 2, 3));
    if (random_one_in(random, 3)) {
        add_axes(random, layer, 2, 80, random_between(random, 9, 33), 1, 1);
        return;
    }
    int64_t get_filter_size = generate_size(random, 16, RANDOM_CHOICE(random, 100, 600, 5000));
    int64_t max_size = RANDOM_CHOICE(random, 500, 5000, 50000),
            stride = random_one_in(random, 8) ? 2 : 1;
    add_axes(random, layer, 1, max_size, get_filter_size, stride, random_one_in(random, 8) ? 3 : 1);
}

static void set_matrices(struct layer_spec *layer, int64_t rows, int64_t depth, int64_t columns)
{
    layer->operation = OPERATION_MATMUL;
    layer->x.size[layer->x.rank++] = rows;
    layer->x.size[layer->x.rank++] = layer->w.size[layer->w.rank++] = depth;
    layer->w.size[layer->w.rank++] = columns;
}

static void generate_matmul(struct random *random, struct layer_spec *layer)
{
    for (int64_t axis_count = RANDOM_CHOICE(random, 0, 0, 1, 1, 2, 3); axis_count > 0;
         axis_count--) {
        int64_t size = generate_size(random, 1, 7);
        /* Once an operand has a batch axis, it has all that follow. */
        if (layer->x.rank || !random_one_in(random, 4))
            layer->x.size[layer->x.rank++] = random_one_in(random, 4) ? 1 : size;
        if (layer->w.rank || !random_one_in(random, 3))
            layer->w.size[layer->w.rank++] = random_one_in(random, 4) ? 1 : size;
    }
    int64_t rows =
        random_one_in(random, 6) ? generate_size(random, 1, 4) : generate_size(random, 1, 400);
    int64_t depth = generate_channels(random, RANDOM_CHOICE(random, 32, 256, 3200));
    set_matrices(layer, rows, depth,
                 generate_channels(random, RANDOM_CHOICE(random, 32, 256, 1100)));
    if (random_one_in(random, 16))
        layer->x = (struct shape){1, {depth}};
    if (random_one_in(random, 16))
        layer->w = (struct shape){1, {depth}};
}

/* Generates a layer with few outputs and a very long reduction. */
static void generate_long_sum(struct random *random, struct layer_spec *layer)
{
    int64_t term_count = generate_size(random, 3000, 300000);
    int64_t in = generate_size(random, 1, 6), out = generate_size(random, 1, 20);
    layer->operation = RANDOM_CHOICE(random, OPERATION_MATMUL, OPERATION_CONV,
                                     OPERATION_CONV_BACKWARD_FILTER, OPERATION_BIAS_BACKWARD);
    if (layer->operation == OPERATION_MATMUL) {
        set_matrices(layer, in, term_count, out);
    } else if (layer->operation == OPERATION_BIAS_BACKWARD) {
        layer->x = (struct shape){3, {in, generate_size(random, 1, 4), term_count / in}};
    } else if (layer->operation == OPERATION_CONV) {
        set_channels(random, layer, 1, term_count / 9, out);
        add_axes(random, layer, 2, 8, 3, 1, 1);
    } else {
        bool depthwise = random_one_in(random, 2);
        set_channels(random, layer, depthwise ? in : 1, depthwise ? 1 : in, depthwise ? 1 : out);
        add_axes(random, layer, 2, 2 * (int64_t)sqrt((double)term_count),
                 RANDOM_CHOICE(random, 1, 3), 1, 1);
    }
}

static void generate_one_operand(struct random *random, struct layer_spec *layer)
{
    layer->operation =
        RANDOM_CHOICE(random, OPERATION_COPY, OPERATION_COPY, OPERATION_BIAS_BACKWARD);
    set_channels(random, layer, 1, generate_channels(random, 200), 1);
    add_mixed_axes(random, layer, 40);
    layer->w.rank = 0;
}

static void generate_empty(struct random *random, struct layer_spec *layer)
{
    int64_t size[3];
    for (int i = 0; i < 3; i++)
        size[i] = generate_size(random, 1, 20);
    size[random_between(random, 0, 2)] = 0;
    layer->operation = random_between(random, 0, OPERATION_COUNT - 1);
    if (layer->operation == OPERATION_MATMUL) {
        set_matrices(layer, size[0], size[1], size[2]);
        return;
    }
    set_channels(random, layer, RANDOM_CHOICE(random, 1, 1, 2), size[1], size[2]);
    layer->x.size[0] = min64(size[0], 2);
    add_mixed_axes(random, layer, 10);
    if (!layer_is_convolution(layer))
        layer->w.rank = 0;
}

static const struct family {
    const char *name;
    void (*generate)(struct random *random, struct layer_spec *layer);
    int weight;
} families[] = {
    {"general", generate_general, 5},
    {"dense3x3", generate_dense3x3, 5},
    {"strided", generate_strided, 3},
    {"wide-filter", generate_wide_filter, 1},
    {"pointwise", generate_pointwise, 2},
    {"stem", generate_stem, 2},
    {"depthwise", generate_depthwise, 5},
    {"int8-depthwise", generate_int8_depthwise, 2},
    {"narrow-groups", generate_narrow_groups, 3},
    {"long-filter", generate_long_filter, 2},
    {"matmul", generate_matmul, 4},
    {"long-sum", generate_long_sum, 1},
    {"one-operand", generate_one_operand, 2},
    {"empty", generate_empty, 1},
};

const char *get_family_name(int index)
{
    return index < COUNT_OF(families) ? families[index].name : nullptr;
}

static void apply_same_padding(struct layer_spec *layer)
{
    layer->pad_same = true;
    for (int axis = 0; axis < layer->x.rank - 2; axis++) {
        int64_t input = layer->x.size[2 + axis], stride = layer->stride[axis];
        int64_t extent = (layer->w.size[2 + axis] - 1) * layer->dilation[axis] + 1;
        int64_t total = extent - stride;
        if (!layer_is_deconvolution(layer))
            total = max64(0, total + round_up(input, stride) - input);
        /* A deconvolution whose filter is shorter than its stride has no padding to split. */
        layer->pad_same &= total >= 0;
        total = max64(total, 0);
        layer->pad_before[axis] = total / 2;
        layer->pad_after[axis] = total - total / 2;
        layer->output_padding[axis] = 0;
    }
}

static void generate_types(struct random *random, struct layer_spec *layer)
{
    bool is_copy = layer->operation == OPERATION_COPY;
    bool supports_integers =
        is_copy || layer->operation == OPERATION_CONV || layer->operation == OPERATION_MATMUL;
    if (layer->dtype == DTYPE_I8 || (supports_integers && random_one_in(random, 5))) {
        layer->dtype = DTYPE_I8;
        layer->out_dtype = RANDOM_CHOICE(random, DTYPE_I16, DTYPE_I32);
        if (is_copy)
            layer->dtype = layer->out_dtype = RANDOM_CHOICE(random, DTYPE_I8, DTYPE_I16, DTYPE_I32);
    } else if (random_one_in(random, 4)) {
        layer->dtype = RANDOM_CHOICE(random, DTYPE_F16, DTYPE_BF16);
        layer->out_dtype = random_one_in(random, 3) ? DTYPE_F32 : layer->dtype;
    }
}

static void generate_layouts(struct random *random, struct layer_spec *layer)
{
    if (layer->operation == OPERATION_MATMUL)
        return;
    bool has_full_blocks =
        layer->x.size[1] % 4 == 0 && layer_get_shape(layer, ROLE_Y).size[1] % 4 == 0;
    if (layer->layout == LAYOUT_DEFAULT)
        layer->layout = has_full_blocks && random_one_in(random, 5)
                            ? LAYOUT_NCHW4
                            : RANDOM_CHOICE(random, LAYOUT_NCHW, LAYOUT_NHWC, LAYOUT_NHWC);
    enum role out = layer_get_role(layer, SLOT_OUT);
    if ((out == ROLE_X || out == ROLE_Y) &&
        random_one_in(random, layer->operation == OPERATION_COPY ? 1 : 10))
        layer->out_layout = RANDOM_CHOICE(random, LAYOUT_NCHW, LAYOUT_NHWC, LAYOUT_ANY,
                                          has_full_blocks ? LAYOUT_NCHW4 : LAYOUT_NHWC);
    if (!layer_is_convolution(layer))
        return;
    const int64_t *w = layer->w.size;
    bool channelwise = w[1] == 1 && w[0] == layer->groups && w[0] % 4 == 0;
    bool dense = layer->groups == 1 && w[0] && w[1] && w[0] % 4 == 0 && w[1] % 4 == 0;
    if (layer->layout == LAYOUT_NCHW4 && (channelwise || dense) && random_one_in(random, 2))
        layer->filter_layout = FILTER_LAYOUT_BLOCKED4;
    else if (random_one_in(random, 4))
        layer->filter_layout = RANDOM_CHOICE(random, FILTER_LAYOUT_OHWI, FILTER_LAYOUT_HWIO);
}

static void generate_epilogue(struct random *random, struct layer_spec *layer)
{
    layer->bias = layer->w.rank > 1 && random_one_in(random, 2);
    layer->residual = layer->out_layout != LAYOUT_ANY && random_one_in(random, 5);
    if (!random_one_in(random, 3))
        return;
    bool integer = dtype_is_integer(layer->dtype);
    struct activation *activation = &layer->activation;
    activation->kind =
        random_between(random, ACTIVATION_RELU, integer ? ACTIVATION_CLAMP : ACTIVATION_COUNT - 1);
    if (activation->kind == ACTIVATION_LEAKY_RELU) {
        activation->alpha = (float)RANDOM_CHOICE(random, 1, 20, 150, -50) / 100;
    } else if (activation->kind == ACTIVATION_CLAMP) {
        activation->alpha = (float)(RANDOM_CHOICE(random, 0, -1, 1) * (integer ? 3000 : 1));
        activation->beta = integer ? 20000 : 6;
    }
}

static bool is_within_budget(const struct layer_spec *layer, double budget)
{
    struct shape y = layer_get_shape(layer, ROLE_Y);
    for (int axis = 2; axis < y.rank && layer_is_convolution(layer); axis++)
        if (y.size[axis] < 1)
            return false;
    int64_t elements = shape_count_elements(&layer->x) + shape_count_elements(&layer->w) +
                       shape_count_elements(&y);
    return layer_count_multiply_adds(layer) <= budget &&
           (double)elements <= BASE_ELEMENT_BUDGET + budget / MULTIPLY_ADDS_PER_ELEMENT;
}

static const struct family *choose_family(struct random *random, const char *name)
{
    const struct family *chosen = nullptr;
    int total = 0;
    for (int i = 0; i < COUNT_OF(families); i++) {
        total += families[i].weight;
        bool is_selected = random_between(random, 1, total) <= families[i].weight;
        if (name ? strcmp(name, families[i].name) == 0 : is_selected)
            chosen = &families[i];
    }
    if (!chosen)
        fail("invalid family %s: --help lists the families", name);
    return chosen;
}

struct layer_spec generate_layer(struct random *random, const char *family, double budget)
{
    const struct family *chosen = choose_family(random, family);
    struct layer_spec layer;
    do {
        layer = layer_make_default(OPERATION_CONV);
        layer.layout = LAYOUT_DEFAULT;
        chosen->generate(random, &layer);
        if (layer_is_convolution(&layer) && random_one_in(random, 10))
            apply_same_padding(&layer);
    } while (!is_within_budget(&layer, budget));

    generate_types(random, &layer);
    generate_layouts(random, &layer);
    if (layer_is_forward(&layer))
        generate_epilogue(random, &layer);
    layer.resident = layer.w.rank && random_one_in(random, 2);
    return layer;
}

struct layer_spec generate_indexed_layer(uint64_t seed, int index, double budget)
{
    struct random random = random_stream(seed, index);
    struct layer_spec layer = generate_layer(&random, nullptr, budget);
    char job[1024];
    layer_describe(&layer, job, sizeof job);
    set_failure_context("job %d: %s\n", index, job);
    return layer;
}
