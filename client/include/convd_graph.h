/* Whole networks. A graph describes one; the daemon holds it as a model, which runs as one job:
 *
 *     convd_model *model;
 *     struct convd_result y;
 *     convd_model_open(client, NULL, "resnet50", &model);
 *     convd_run(client, &(struct convd_job){.model = model, .a = x}, &y);
 *
 * The rules at the top of <convd.h> hold here too. */
#ifndef CONVD_GRAPH_H
#define CONVD_GRAPH_H

#include <convd.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Maximum number of a model's inputs, and of its outputs. */
#define CONVD_MAX_PORTS 256
/* Limits of the short forms: the operands of `struct convd_job`, and `struct convd_model_info`. */
#define CONVD_MAX_INPUTS 4
#define CONVD_MAX_OUTPUTS 32
#define CONVD_MAX_NUMBERS 64
#define CONVD_MAX_NODES 32768

/* convd.proto's NodeKind documents each kind's inputs and fields. */
// clang-format off
#define CONVD_NODE_KINDS(X)                                                                        \
    X(NONE) X(INPUT) X(CONSTANT) X(NUMBERS) X(CONV) X(DECONV) X(MATMUL) X(ADD) X(SUBTRACT)         \
    X(MULTIPLY) X(DIVIDE) X(MINIMUM) X(MAXIMUM) X(ACTIVATION) X(HARD_SIGMOID) X(TANH) X(ERF)       \
    X(SQRT) X(EXP) X(MAX_POOL) X(AVERAGE_POOL) X(MEAN) X(LAYER_NORM) X(SOFTMAX) X(RESIZE) X(PAD)   \
    X(CONCAT) X(SLICE) X(SPLIT) X(RESHAPE) X(FLATTEN) X(SQUEEZE) X(UNSQUEEZE) X(TRANSPOSE)         \
    X(EXPAND) X(GATHER) X(SHAPE) X(CAST) X(FLOOR) X(CEIL) X(EQUAL) X(WHERE) X(PRELU)            \
    X(OPERATOR) X(EXTRA_OUTPUT) X(OUTPUT)
// clang-format on

/* CONVD_NODE_INPUT, CONVD_NODE_CONV and so on. */
enum convd_node_kind {
#define CONVD_NODE_KIND(name) CONVD_NODE_##name,
    CONVD_NODE_KINDS(CONVD_NODE_KIND)
#undef CONVD_NODE_KIND
};

enum convd_interpolation {
    CONVD_LINEAR,
    CONVD_NEAREST_PREFER_FLOOR,
    CONVD_NEAREST_PREFER_CEIL,
    CONVD_NEAREST_FLOOR,
    CONVD_NEAREST_CEIL,
};

enum convd_coordinates {
    CONVD_HALF_PIXEL,
    CONVD_PYTORCH_HALF_PIXEL,
    CONVD_ALIGN_CORNERS,
    CONVD_ASYMMETRIC,
};

enum convd_pad_mode { CONVD_PAD_CONSTANT, CONVD_PAD_REFLECT, CONVD_PAD_EDGE, CONVD_PAD_WRAP };

/* Indices into a graph's nodes. Among a node's inputs, -1 omits an optional one. */
struct convd_places {
    int count;
    const int32_t *place;
};

#define CONVD_PLACES(...)                                                                          \
    ((struct convd_places){CONVD_COUNT(__VA_ARGS__), (int32_t[]){__VA_ARGS__}})

/* A named setting of a node. It has `count` integers, or `count` floats, or a text. */
struct convd_attribute {
    const char *name;
    int count;
    const int64_t *integers;
    const float *floats;
    const char *text;
};

/* The attributes of a node, and which ONNX operator a CONVD_NODE_OPERATOR is. */
struct convd_operator {
    const char *name;
    int opset;
    int attribute_count;
    const struct convd_attribute *attributes;
};

/* The fields are those of convd.proto's Node. */
struct convd_node {
    enum convd_node_kind kind;
    struct convd_places inputs;
    const char *name;

    struct convd_ints shape; /* of an input, with -1 for a size that may change, or numbers */
    /* In host memory, or resident. Other kinds of node read only its `dtype`. */
    struct convd_array constant;
    union {
        const double *numbers;           /* for CONVD_NODE_NUMBERS: as many as `shape` says */
        const struct convd_operator *op; /* for any other kind; may be NULL */
    };
    bool whole;

    struct convd_ints stride, dilation, pad_before, pad_after, output_padding, window;
    bool pad_same, pad_lower, ceil_mode, count_padding;
    int64_t groups;

    enum convd_activation activation;
    float alpha, beta; /* the activation's, or else the node's own */
    int axis, part, parts;
    bool keep_axes, spatial, allow_zero;
    enum convd_interpolation interpolation;
    enum convd_coordinates coordinates;
    enum convd_pad_mode pad_mode;
};

struct convd_graph {
    const struct convd_node *nodes;
    int node_count;
    struct convd_places outputs;
    const char *const *output_names; /* NULL: their nodes' names */
};

/* Copies a graph into the daemon. `name`, which may be NULL, and `flags` are as for convd_upload,
 * and convd_delete deletes the name. */
CONVD_API int convd_model_create(convd_client *client, const struct convd_graph *graph,
                                 const char *name, unsigned flags, convd_model **model);

/* Gives `name` to a model of the caller's tenant, as convd_model_create does. So a new version can
 * be tested or warmed up before it replaces the old one. */
CONVD_API int convd_model_publish(convd_model *model, const char *name, unsigned flags);

/* Opens a named model of `tenant`, which is NULL for the caller's own.
 *
 * A model from here or from convd_model_create is pinned to its version, and also runs in the child
 * after a fork. After a restart of the daemon, one with a name waits up to `reconnect_timeout` for
 * that name to be loaded, and returns CONVD_NOT_FOUND if it then has another version. */
CONVD_API int convd_model_open(convd_client *client, const char *tenant, const char *name,
                               convd_model **model);

/* Opens a named model that follows its name: each job first looks up the name's newest version. */
CONVD_API int convd_model_follow(convd_client *client, const char *tenant, const char *name,
                                 convd_model **model);

/* Gets a model that is pinned to the version that `model` would run now. Free `*pinned` with
 * convd_model_free. */
CONVD_API int convd_model_pin(convd_model *model, convd_model **pinned);

/* Returns a pinned model's digest of its graph and weights, in hexadecimal, which is valid
 * as long as the model. Returns NULL for one that follows its name. */
CONVD_API const char *convd_model_get_version(const convd_model *model);

/* Releases this reference to the model. A name, and submitted jobs, keep theirs. Accepts NULL. */
CONVD_API void convd_model_free(convd_model *model);

struct convd_input {
    const char *name; /* NULL: the model's input at this position */
    struct convd_array array;
};

/* The operands of one run of a model. They replace the operands of its job. */
struct convd_operands {
    const struct convd_input *inputs;
    int input_count;
    /* The model's number of outputs, or 1 for one axis that holds them all consecutively, if they
     * have one type. */
    int output_count;
    /* Host memory for each output. The library allocates each absent one, or all if NULL. */
    const struct convd_array *outputs;
};

/* Runs `job->model` with the job's options, as convd_run does, and fills `output_count` results. */
CONVD_API int convd_model_run(const struct convd_job *job, const struct convd_operands *operands,
                              struct convd_result *results);

/* Submits a run of `job->model`, as convd_submit does. convd_wait then fills `output_count`
 * results. */
CONVD_API int convd_model_submit(const struct convd_job *job, const struct convd_operands *operands,
                                 convd_future **future);

struct convd_port {
    char name[CONVD_NAME_SIZE];
    struct convd_ints shape;
};

/* A model's input or output. Without inputs to infer it from, an output is as the graph declares.
 */
struct convd_typed_port {
    char name[CONVD_NAME_SIZE];
    struct convd_ints shape; /* with -1 for a size that is not known */
    enum convd_dtype dtype;  /* CONVD_NONE for an output that is neither declared nor inferred */
    bool unknown_rank;       /* `shape` is empty, because nothing is known of it */
    const char *axis_names[CONVD_MAX_RANK]; /* "" for an axis without a name */
};

/* One step of a run, after fusion. */
struct convd_layer {
    char name[CONVD_NAME_SIZE], operation[64], plan[CONVD_NAME_SIZE];
    struct convd_ints shape;
    double multiply_adds, estimated_ns, measured_ns;
};

struct convd_model_description {
    int input_count, output_count;
    struct convd_typed_port *inputs, *outputs;
    int64_t node_count, constant_bytes;
    /* The outputs' shapes depend on the inputs' values, so only a run determines them. The layers
     * are then only those that run before any shape depends on a value. */
    bool has_dynamic_shapes;

    /* For a run with inputs. */
    char device[32];
    int64_t workspace_bytes;
    struct convd_layer *layers;
    size_t layer_count;
};

struct convd_model_info {
    int input_count, output_count;
    struct convd_port inputs[CONVD_MAX_INPUTS], outputs[CONVD_MAX_OUTPUTS];
    int64_t nodes, constant_bytes;

    /* For a job with inputs. */
    char device[32];
    int64_t workspace_bytes;
    struct convd_layer *layers; /* free it with free() */
    size_t layer_count;
};

enum convd_detail { CONVD_PORTS, CONVD_LAYERS, CONVD_TIMED_LAYERS };

/* Describes `job->model`. If `operands`, which may be NULL, has inputs, the outputs have their
 * shapes and `detail` applies. Only the inputs' names, types and shapes are read. */
CONVD_API int convd_model_inspect(const struct convd_job *job,
                                  const struct convd_operands *operands, enum convd_detail detail,
                                  struct convd_model_description *description);
/* Frees what convd_model_inspect allocated. It may also be called after a failure. */
CONVD_API void convd_model_description_free(struct convd_model_description *description);

/* Does what convd_tune does, for the `index`th distinct convolution or matmul of `job->model`, and
 * describes it in `layer`. Past the last one, `plans->count` is 0. Only the inputs' names, types
 * and shapes are read. */
CONVD_API int convd_model_tune(const struct convd_job *job, const struct convd_operands *operands,
                               int index, struct convd_layer *layer, struct convd_plans *plans);

/* The short form of convd_model_inspect, for the inputs in `job`. Fails for a model with more than
 * CONVD_MAX_INPUTS inputs or CONVD_MAX_OUTPUTS outputs. */
CONVD_API int convd_model_describe(const struct convd_job *job, enum convd_detail detail,
                                   struct convd_model_info *info);

#ifdef __cplusplus
}
#endif

#endif
