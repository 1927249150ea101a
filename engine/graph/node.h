/* Defines a graph's nodes as a user specifies them. proto/convd.proto documents each kind of
 * node. */
#ifndef ENGINE_GRAPH_NODE_H
#define ENGINE_GRAPH_NODE_H

#include "common/operators.h"
#include "engine/shape/job_spec.h"
#include "engine/tensor.h"

enum {
    GRAPH_MAX_INPUTS = 256,
    GRAPH_MAX_OUTPUTS = 256,
    GRAPH_MAX_NUMBERS = 64,
    GRAPH_MAX_NODES = 32768,
    GRAPH_MAX_EDGES = 131072,
    GRAPH_MAX_LAYERS = 262144,
    GRAPH_MAX_VALUES = 1 << 20,
    NODE_MAX_ATTRIBUTES = 64,
};

/* Lists each kind with its name and its minimum and maximum input count. */
#define NODE_KINDS(X)                                                                              \
    X(INPUT, "input", 0, 0)                                                                        \
    X(CONSTANT, "constant", 0, 0)                                                                  \
    X(NUMBERS, "numbers", 0, 0)                                                                    \
    X(CONV, "conv", 2, 5)                                                                          \
    X(DECONV, "deconv", 2, 3)                                                                      \
    X(MATMUL, "matmul", 2, 4)                                                                      \
    X(ADD, "add", 2, 2)                                                                            \
    X(SUBTRACT, "subtract", 2, 2)                                                                  \
    X(MULTIPLY, "multiply", 2, 2)                                                                  \
    X(DIVIDE, "divide", 2, 2)                                                                      \
    X(MINIMUM, "minimum", 2, 2)                                                                    \
    X(MAXIMUM, "maximum", 2, 2)                                                                    \
    X(ACTIVATION, "activation", 1, 1)                                                              \
    X(HARD_SIGMOID, "hard_sigmoid", 1, 1)                                                          \
    X(TANH, "tanh", 1, 1)                                                                          \
    X(ERF, "erf", 1, 1)                                                                            \
    X(SQRT, "sqrt", 1, 1)                                                                          \
    X(EXP, "exp", 1, 1)                                                                            \
    X(MAX_POOL, "max_pool", 1, 1)                                                                  \
    X(AVERAGE_POOL, "average_pool", 1, 1)                                                          \
    X(MEAN, "mean", 1, 2)                                                                          \
    X(LAYER_NORM, "layer_norm", 1, 3)                                                              \
    X(SOFTMAX, "softmax", 1, 1)                                                                    \
    X(RESIZE, "resize", 1, 4)                                                                      \
    X(PAD, "pad", 2, 4)                                                                            \
    X(CONCAT, "concat", 1, GRAPH_MAX_EDGES)                                                        \
    X(SLICE, "slice", 3, 5)                                                                        \
    X(SPLIT, "split", 1, 2)                                                                        \
    X(RESHAPE, "reshape", 2, 2)                                                                    \
    X(FLATTEN, "flatten", 1, 1)                                                                    \
    X(SQUEEZE, "squeeze", 1, 2)                                                                    \
    X(UNSQUEEZE, "unsqueeze", 2, 2)                                                                \
    X(TRANSPOSE, "transpose", 1, 2)                                                                \
    X(EXPAND, "expand", 2, 2)                                                                      \
    X(GATHER, "gather", 2, 2)                                                                      \
    X(SHAPE, "shape", 1, 1)                                                                        \
    X(CAST, "cast", 1, 1)                                                                          \
    X(FLOOR, "floor", 1, 1)                                                                        \
    X(CEIL, "ceil", 1, 1)                                                                          \
    X(EQUAL, "equal", 2, 2)                                                                        \
    X(WHERE, "where", 3, 3)                                                                        \
    X(PRELU, "prelu", 2, 2)                                                                        \
    X(OPERATOR, "operator", 0, GRAPH_MAX_EDGES)                                                    \
    X(EXTRA_OUTPUT, "extra_output", 1, 1)                                                          \
    X(OUTPUT, "output", 1, 1)

#define NODE_KIND_ID(id, ...) NODE_##id,
enum node_kind { NODE_NONE, NODE_KINDS(NODE_KIND_ID) NODE_KIND_COUNT };

enum interpolation {
    INTERPOLATION_LINEAR,
    INTERPOLATION_ROUND_PREFER_FLOOR,
    INTERPOLATION_ROUND_PREFER_CEIL,
    INTERPOLATION_FLOOR,
    INTERPOLATION_CEIL,
    INTERPOLATION_COUNT
};

enum coordinates {
    COORDINATES_HALF_PIXEL,
    COORDINATES_PYTORCH_HALF_PIXEL,
    COORDINATES_ALIGN_CORNERS,
    COORDINATES_ASYMMETRIC,
    COORDINATES_COUNT
};

enum pad_mode { PAD_CONSTANT, PAD_REFLECT, PAD_EDGE, PAD_WRAP, PAD_MODE_COUNT };

constexpr int NO_NODE = -1;

struct node_settings {
    int64_t shape[MAX_RANK];
    int rank;
    enum dtype dtype; /* of an input, an output, a cast, numbers, or a constant in `data` */
    int opset;
    struct per_axis stride, dilation, pad_before, pad_after, output_padding, window;
    int64_t groups;
    struct activation activation;
    float alpha, beta;
    int axis, part, parts;
    enum interpolation interpolation;
    enum coordinates coordinates;
    enum pad_mode pad_mode;
    bool pad_same, pad_lower, ceil_mode, count_padding, keep_axes, spatial, allow_zero;
};

struct attribute {
    const char *name, *text;
    const int64_t *integers;
    const float *floats;
    int integer_count, float_count;
};

/* Every field is untrusted. */
struct node {
    enum node_kind kind;
    const char *name;
    const int32_t *inputs;
    int input_count;
    /* NODE_CONSTANT has either `tensor` or elements in `data`. NODE_NUMBERS has doubles in `data`.
     */
    struct tensor *tensor;
    const void *data;
    int64_t data_bytes;
    struct node_settings settings;
    const struct attribute *attributes;
    int attribute_count;
    const char *operator_name;
    enum operator_id operator_id; /* set by graph_create for NODE_OPERATOR */
};

struct graph_output {
    int node;
    const char *name;
};

/* Validates node `index` of `nodes`, whose earlier nodes are valid. */
[[nodiscard]] enum convd_error node_check(const struct node *nodes, int node_count, int index,
                                          struct error *error);

/* Prefixes the message in `error` with the kind and the name or index of `node`. Returns the
 * error's code. */
enum convd_error add_node_to_error(const struct node *node, int node_index, struct error *error);

/* Returns the name of the node's kind, or of its operator. */
const char *node_get_kind_name(const struct node *node);

/* Returns the attribute `name` of `node`, or NULL. */
const struct attribute *node_find_attribute(const struct node *node, const char *name);

/* Returns whether the value of input `index`, and not only its shape, is needed while planning. */
bool node_has_static_input(const struct node *node, int index);

/* Returns `settings.dtype`, or its default. */
static inline enum dtype node_get_dtype(const struct node *node)
{
    return node->settings.dtype ? node->settings.dtype : DTYPE_F32;
}

static inline bool node_is_operator(const struct node *node, enum operator_id id)
{
    return node->kind == NODE_OPERATOR && node->operator_id == id;
}

/* Returns the node that is input `index` of `node`, or NO_NODE if that input is omitted. */
static inline int node_get_input(const struct node *node, int index)
{
    return index < node->input_count ? node->inputs[index] : NO_NODE;
}

#endif
