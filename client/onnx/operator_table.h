/* Declares the translation of one ONNX node into convd nodes, and the helpers that it uses. */
#ifndef CLIENT_ONNX_OPERATOR_TABLE_H
#define CLIENT_ONNX_OPERATOR_TABLE_H

#include "client/onnx/importer.h"
#include "common/operators.h"

constexpr size_t MAX_ATTRIBUTES = 64;
/* The maximum input count of an operator that takes any number. */
constexpr int VARIADIC = CONVD_MAX_NODES;

/* The ONNX node being translated. */
struct op {
    struct convd_importer *importer;
    const Onnx__Node *node;
    int64_t opset;
    enum convd_node_kind kind; /* from the table of translations */
    struct convd_places inputs;
    int32_t *outputs;         /* NO_NODE until a translation sets them */
    bool is_only_consumer;    /* no other node reads the first input */
    uint64_t attributes_read; /* a bit for each attribute */
};

/* Emits the nodes for `op`, and returns the index of its first output. */
typedef int32_t translation_function(struct op *op);

/* operator_table.c */

/* Returns whether the NULL-terminated `names` contain `name`. */
bool is_listed(const char *name, const char *const *names);
bool is_default_domain(const char *domain);
/* Sets `op->outputs`, or reports the node as unsupported. */
void translate_node(struct op *op);

/* pass_through.c */

/* Emits the engine's operator `name`, and consecutive nodes for its first `output_count` outputs.
 * It has the attributes and opset of `op`, or if that is NULL, none and the newest. */
int32_t emit_operator(struct convd_importer *importer, const char *name, int output_count,
                      struct convd_places inputs, struct op *op);
#define EMIT_OPERATOR(importer, name, ...)                                                         \
    emit_operator(importer, #name, 1, CONVD_PLACES(__VA_ARGS__), nullptr)
/* Translates `op` into the engine's operator of the same name. */
translation_function pass_through;

/* attributes.c. An attribute that no translation reads makes its node unsupported. */

/* Returns the node index of input `index`, or NO_NODE. */
int32_t op_get_input(const struct op *op, int index);
/* Returns input `index`, or NO_NODE if it is a constant without elements. */
int32_t op_get_nonempty_input(const struct op *op, int index);
enum convd_dtype op_get_input_type(const struct op *op, int index);
/* Checks that `op` has from `min_count` to `max_count` inputs, and omits no required one. */
bool op_check_inputs(const struct op *op, int min_count, int max_count);
/* Reports each attribute that has not been read. */
void op_report_unread_attributes(const struct op *op);
bool op_has_output(const struct op *op, size_t index);
/* Reports the operator, with the formatted detail, as unsupported. Returns UNKNOWN_NODE. */
[[gnu::format(printf, 2, 3)]] int32_t op_report_unsupported(const struct op *op, const char *format,
                                                            ...);
/* Stores an error that the node's `parameter` is invalid. Returns UNKNOWN_NODE. */
int32_t op_report_invalid(const struct op *op, const char *parameter);

/* Returns the attribute `name`, or NULL if it is missing or not of `type`, which is an error. */
const Onnx__Attribute *op_find_attribute(struct op *op, const char *name,
                                         Onnx__Attribute__Type type);
int op_get_int(struct op *op, const char *name, int default_value);
float op_get_float(struct op *op, const char *name, float default_value);
struct convd_ints op_get_ints(struct op *op, const char *name);
/* Returns the type in the attribute `name`, or 0 if it is missing or reported as unsupported. */
enum convd_dtype op_get_type(struct op *op, const char *name);
/* Returns the index of the string attribute `name` in the NULL-terminated `choices`; 0 by default.
 */
int op_get_choice(struct op *op, const char *name, const char *const *choices);
#define OP_GET_CHOICE(op, name, ...)                                                               \
    op_get_choice(op, name, (const char *const[]){__VA_ARGS__, nullptr})

/* precision.c */

/* Calls `translate`, with half inputs widened to float32 and its outputs rounded back. */
int32_t translate_in_float32(struct op *op, translation_function *translate);

/* quantized_ops.c */
translation_function translate_quantized, translate_integer_product;

/* nn_ops.c */
translation_function translate_convolution, translate_gemm, translate_pool, translate_global_mean,
    translate_mean, translate_softmax, translate_upsample, translate_pad;

/* batch_norm.c */
translation_function translate_batch_norm;
/* Reshapes `values`, which has one element per channel, to broadcast over `x`. */
int32_t broadcast_per_channel(struct convd_importer *importer, int32_t values, int32_t x);

/* elementwise_ops.c */
translation_function translate_one_to_one, translate_identity, translate_dropout,
    translate_variadic, translate_average, translate_relu, translate_leaky_relu, translate_sigmoid,
    translate_hard_sigmoid, translate_hard_swish;

/* shape_ops.c */
translation_function translate_constant, translate_constant_of_shape, translate_shape,
    translate_size, translate_cast, translate_split, translate_reshape, translate_flatten,
    translate_with_axis, translate_depth_to_space, translate_space_to_depth, translate_nonzero,
    translate_non_max_suppression, translate_compress;
/* Returns the elements of `list` from `start` up to, but excluding, `end`. */
int32_t slice_list(struct convd_importer *importer, int32_t list, int64_t start, int64_t end);
/* Returns the list 0, 1, ... of the axes of `x`. */
int32_t emit_axis_list(struct convd_importer *importer, int32_t x);

#endif
