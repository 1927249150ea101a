/* Declares the importer's state and the functions that build the graph.
 *
 * Errors are sticky. After one, the builder returns UNKNOWN_NODE, which is valid as any input. So
 * translations need not check each step, and the import continues past an unsupported operator to
 * report the others. */
#ifndef CLIENT_ONNX_IMPORTER_H
#define CLIENT_ONNX_IMPORTER_H

#include "client/include/convd_onnx.h"
#include "client/onnx/onnx.pb-c.h"
#include "proto/decode_arena.h"

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/* Special node indices: an omitted optional input, and the result of a failed translation. */
constexpr int32_t NO_NODE = -1;
constexpr int32_t UNKNOWN_NODE = 0;

/* The limit on nodes before dead node elimination. */
constexpr int32_t MAX_PENDING_NODES = 4 * CONVD_MAX_NODES;
constexpr int MAX_UNSUPPORTED_FEATURES = 256;
/* The newest version of ONNX's default operator set that the translations were checked against. */
constexpr int MAX_OPSET = 29;

/* A node before dead node elimination. */
struct pending_node {
    struct convd_node node;
    enum convd_dtype dtype;         /* of its result; 0 if that depends on an unsupported node */
    const char *unsupported_reason; /* reported if an output depends on the node */
    /* For a half type: the node that has its value in float32, or 0. That is an earlier node if
     * this one only rounds it. */
    int32_t widened;
    int32_t final_index;
};

constexpr int MAX_FEATURE_TEXT_SIZE = 160;

struct unsupported_feature {
    char description[MAX_FEATURE_TEXT_SIZE];
    const char *node_name; /* of the first occurrence */
    int occurrence_count;
};

struct convd_importer {
    struct convd_onnx *file;
    int code;              /* of the first error */
    const char *directory; /* of external data; may be NULL */
    struct convd_onnx_metadata metadata;

    struct decoded_message *decoded_messages;
    struct allocation *allocations;
    int64_t remaining_bytes; /* the allocation budget, which grows with each file that is read */
    void *functions, *small_constants, *data_files; /* tsearch trees */

    int nesting_depth;     /* of the function or subgraph being inlined */
    const char *node_name; /* the name of the nodes being emitted */
    struct pending_node *nodes[MAX_PENDING_NODES];
    int32_t node_count;
    struct unsupported_feature unsupported_features[MAX_UNSUPPORTED_FEATURES];
    int unsupported_count;
};

/* builder.c */

/* Stores `code` and the message, unless an error is stored already. Returns UNKNOWN_NODE. */
[[gnu::format(printf, 3, 4)]] int32_t importer_set_error(struct convd_importer *importer, int code,
                                                         const char *format, ...);
/* Adds a feature to the list in the final "unsupported" error. Returns UNKNOWN_NODE. */
[[gnu::format(printf, 2, 3)]] int32_t report_unsupported(struct convd_importer *importer,
                                                         const char *format, ...);
/* Returns a node that is reported as unsupported only if an output depends on it. */
[[gnu::format(printf, 2, 3)]] int32_t emit_unsupported(struct convd_importer *importer,
                                                       const char *format, ...);
#define SET_MALFORMED_ERROR(importer, ...)                                                         \
    importer_set_error(importer, CONVD_INVALID_ARGUMENT, __VA_ARGS__)

/* Returns `count` zeroed elements of `size` bytes, which the importer owns, or NULL after storing
 * an error. */
void *importer_allocate(struct convd_importer *importer, int64_t count, size_t size);
void importer_free_allocations(struct convd_importer *importer);
/* Returns the entry of the tsearch `tree` that equals `entry`, inserting that if there is none, or
 * NULL after storing an error. The importer must own `entry`. */
void *insert_entry(struct convd_importer *importer, void **tree, void *entry,
                   int (*compare)(const void *, const void *));
void destroy_tree(void *tree);
/* Returns a copy of `name` that is valid as a node name: its last bytes, in printable ASCII. */
const char *make_node_name(struct convd_importer *importer, const char *name);

/* Appends a copy of `node` and its input list. Like every emit function, returns the node's index.
 * The result's type is `node.constant.dtype` if that is set, or else follows from the inputs. */
int32_t emit_node(struct convd_importer *importer, struct convd_node node);
#define EMIT(importer, name, ...)                                                                  \
    emit_node(importer,                                                                            \
              (struct convd_node){.kind = CONVD_NODE_##name, .inputs = CONVD_PLACES(__VA_ARGS__)})
/* Returns the type of the node at `index`, or 0 for NO_NODE and for an unknown type. */
enum convd_dtype get_node_type(const struct convd_importer *importer, int32_t index);
int32_t emit_cast(struct convd_importer *importer, int32_t x, enum convd_dtype dtype);

/* Eliminates the nodes that none of the `count` outputs needs. Then sets the file's graph, or
 * stores an error that lists the unsupported features. */
void finish_graph(struct convd_importer *importer, int32_t *outputs, int count);

/* model_file.c */

/* Each returns the decoded message, which the importer owns, or NULL after storing an error. */
const Onnx__Model *read_model(struct convd_importer *importer, const char *path);
const Onnx__Model *decode_model(struct convd_importer *importer, const void *bytes, size_t size);
const Onnx__Graph *decode_subgraph(struct convd_importer *importer, ProtobufCBinaryData bytes);
void free_decoded_messages(struct convd_importer *importer);
/* Reads the `bytes` of `tensor` from its external file. Returns NULL after storing an error. */
const void *read_external_data(struct convd_importer *importer, const Onnx__Tensor *tensor,
                               int64_t bytes);

/* constants.c */

/* Returns the type that corresponds to `type`, or 0 if that is not supported. */
enum convd_dtype convert_onnx_type(Onnx__DataType type);
const char *get_onnx_type_name(Onnx__DataType type);
/* Returns ONNX's name for `dtype`. */
const char *get_dtype_name(enum convd_dtype dtype);
bool is_floating_point(enum convd_dtype dtype);

/* Emits the dense `array`. The data of one that is larger than 64 bytes is not copied. */
int32_t emit_constant(struct convd_importer *importer, struct convd_array array);
int32_t emit_tensor(struct convd_importer *importer, const Onnx__Tensor *tensor);
/* Emits the value of a FLOAT, INT, FLOATS, INTS or TENSOR attribute. Returns NO_NODE for others. */
int32_t emit_attribute_value(struct convd_importer *importer, const Onnx__Attribute *attribute);
int32_t emit_scalar(struct convd_importer *importer, enum convd_dtype dtype, float value);
int32_t emit_integers(struct convd_importer *importer, const int64_t *values, int count);
#define EMIT_INTEGERS(importer, ...)                                                               \
    emit_integers(importer, (int64_t[]){__VA_ARGS__}, CONVD_COUNT(__VA_ARGS__))

/* Returns the array of the node at `index` if that is a constant of `dtype`, or else NULL. */
const struct convd_array *find_constant(const struct convd_importer *importer, int32_t index,
                                        enum convd_dtype dtype);
int64_t count_elements(const struct convd_array *array);
/* Returns the element of the node at `index` if that is a constant of `dtype` with one element, or
 * else NULL. */
const void *find_scalar(const struct convd_importer *importer, int32_t index,
                        enum convd_dtype dtype);

/* ports.c */
int32_t emit_input(struct convd_importer *importer, const Onnx__ValueInfo *input);
int32_t emit_output(struct convd_importer *importer, const Onnx__ValueInfo *output, int32_t x);

/* traversal.c */

/* Translates the graph of `model`, and finishes it. */
void import_graph(struct convd_importer *importer, const Onnx__Model *model);

#endif
