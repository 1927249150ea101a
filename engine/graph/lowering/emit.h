/* The functions from which a node's lowering is written. Each returns its result as a value, and
 * adds the layers that compute it. Results that are small and depend only on constants and shapes
 * are computed at once. Later passes delete unused layers, fuse the others, and compute large
 * constants once.
 *
 * A function that fails does not return: it sets the lowering's error, and jumps to the start of
 * the lowering, which owns all memory. So a lowering checks no results, and never calls malloc. */
#ifndef ENGINE_GRAPH_LOWERING_EMIT_H
#define ENGINE_GRAPH_LOWERING_EMIT_H

#include "engine/graph/lowering/lowering.h"

/* Lowers the current node, and returns its first output. */
typedef struct value node_lowering(struct lowering *lowering);

#define DECLARE_LOWERING(name, function, ...) node_lowering lower_##function;
OPERATORS(DECLARE_LOWERING) // NOLINT(readability-redundant-declaration)
#undef DECLARE_LOWERING

/* Allocates a value for layers to write: add_temporary or add_node_output. */
typedef struct value value_allocator(struct lowering *lowering, struct tensor_desc array);

/* lowering.c */

/* Aborts the lowering, whose error is set. */
[[noreturn]] void abort_lowering(struct lowering *lowering);

#define FAIL_LOWERING(lowering, ...)                                                               \
    (error_set((lowering)->error, CONVD_INVALID_ARGUMENT, __VA_ARGS__), abort_lowering(lowering))
#define FAIL_UNSUPPORTED(lowering, ...)                                                            \
    (error_set((lowering)->error, CONVD_UNSUPPORTED, __VA_ARGS__), abort_lowering(lowering))

/* Returns `count` zeroed elements of `size` bytes, which the lowering owns. */
void *lowering_allocate(struct lowering *lowering, int64_t count, size_t size);

/* node_inputs.c */

struct integer_list {
    int count;
    const int64_t *values;
};

struct number_list {
    int count;
    const double *values;
};

bool has_input(const struct lowering *lowering, int index);

/* Returns input `index` of the current node. If it is omitted, its type is DTYPE_NONE. */
struct value get_input(const struct lowering *lowering, int index);

/* "Numbers", as convd.proto defines them, take the type that a node needs. Any other input must
 * have it already. An omitted input stays absent. */

/* Returns input `index`, which must have a floating-point type. */
struct value get_float_input(struct lowering *lowering, int index);

/* Returns input `index`, which is present, cast to `dtype`. */
struct value cast_input(struct lowering *lowering, int index, enum dtype dtype);

/* Returns input `index`, which must have the type `dtype`. */
struct value get_input_as(struct lowering *lowering, int index, enum dtype dtype);

/* Returns the type in which to combine the inputs from `first` up to `end`. */
enum dtype get_common_type(const struct lowering *lowering, int first, int end);

/* Returns whether anything reads output `index` of the current operator. */
bool is_output_used(const struct lowering *lowering, int index);

/* Sets output `index`, from 1, of the current operator, if the node has it. */
void set_extra_output(struct lowering *lowering, int index, struct value value);

int64_t get_integer_attribute(struct lowering *lowering, const char *name, int64_t default_value);
float get_float_attribute(struct lowering *lowering, const char *name, float default_value);

/* Returns the values of the attribute `name`; none if it is absent. */
struct integer_list get_list_attribute(const struct lowering *lowering, const char *name);

/* Returns the index of the attribute's text among the values that the operator's row lists, or 0 if
 * it is absent. */
int get_choice_attribute(const struct lowering *lowering, const char *name);

/* Returns the type that the attribute `name` gives by its ONNX number. */
enum dtype get_type_attribute(struct lowering *lowering, const char *name,
                              enum dtype default_value);

/* Returns whether the attribute `name` is present and is `text`. */
bool attribute_equals(const struct lowering *lowering, const char *name, const char *text);

/* Each reads the static input `index`, which error messages call `name`. The count is 0 if it is
 * omitted. Integers are clamped to a magnitude of 2^42, which exceeds any size. */
struct integer_list read_integers(struct lowering *lowering, int index, const char *name);
struct number_list read_numbers(struct lowering *lowering, int index, const char *name);

/* Reads the static input `index`, which must have one element unless it is omitted. */
int64_t read_integer(struct lowering *lowering, int index, const char *name, int64_t default_value);

/* Checks that `requested` is in [-rank, rank), and returns its non-negative equivalent. */
int normalize_axis(struct lowering *lowering, int64_t requested, int rank);

/* Checks that `axes` are valid and distinct, and returns them normalized. */
struct integer_list normalize_axes(struct lowering *lowering, struct integer_list axes, int rank);

/* Reads and normalizes the static input `index`, or else the attribute "axes". */
struct integer_list read_axes(struct lowering *lowering, int index, int rank);

/* Reads axes like read_axes, but defaults to the first `count`. */
struct integer_list read_axes_or_default(struct lowering *lowering, int index, int rank, int count);

/* Returns a mask with a bit for each of the normalized `axes`. */
unsigned get_axis_mask(struct integer_list axes);

/* constant_folding.c */

/* Bounds the results that are computed while planning, and static inputs. */
constexpr int MAX_FOLDED_ELEMENTS = 1024;

/* Returns whether the elements of `value` are known while planning. */
bool is_known(const struct lowering *lowering, const struct value *value);

/* Returns element `index`, in C order, of a known `value`. */
double get_known_number(const struct lowering *lowering, const struct value *value, int64_t index);

/* Returns whether `value` is known, not too long to scan, and has only elements in [low, high]. */
bool is_known_in_range(const struct lowering *lowering, const struct value *value, double low,
                       double high);

/* Returns whether `value` is absent, or is known and has only elements that equal `number`. */
bool is_known_to_equal(const struct lowering *lowering, const struct value *value, double number);

/* Converts `number` to `dtype`, and stores it as element `index` of `data`. */
void store_number(enum dtype dtype, void *data, int64_t index, double number);

/* layouts.c. A shape without a type becomes float32. Each function that takes the lowering
 * validates the shape. */

/* Returns the axis of `array` that has stride 1 and more than one element, or -1. */
int find_innermost_axis(const struct tensor_desc *array);

/* Each returns `array` with dense strides: in C order; channels-last; or in the axis order of
 * `reference`, which has the same rank. */
struct tensor_desc make_dense(struct lowering *lowering, struct tensor_desc array);
struct tensor_desc make_channels_last(struct lowering *lowering, struct tensor_desc array);
struct tensor_desc make_dense_like(struct lowering *lowering, struct tensor_desc array,
                                   const struct tensor_desc *reference);

/* Returns the dense broadcast of two shapes, with the type of `a`. */
struct tensor_desc broadcast_shapes(struct lowering *lowering, const struct tensor_desc *a,
                                    const struct tensor_desc *b);

/* A shape as an argument, such as SHAPE(batch, channels, 1). */
#define SHAPE(...)                                                                                 \
    ((struct tensor_desc){.rank = sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t),              \
                          .shape = {__VA_ARGS__}})

/* values.c */

/* Returns a view of `count` elements of `value` along `axis`, from index `first`. */
struct value slice_value(struct value value, int axis, int64_t first, int64_t count);

/* Returns a view of `value` whose axis i is its axis `order[i]`. */
struct value permute_value(struct value value, const int *order);

/* Returns a view of `value` in which axis `from` has moved to position `to`. */
struct value move_axis(struct value value, int from, int to);

/* Returns a view of `value` with `shape`. Fails unless it is broadcastable to that. */
struct value broadcast_to(struct lowering *lowering, struct value value,
                          const struct tensor_desc *shape);

/* Returns the elements of `value` in C order with the shape of `shape`, which must have as many.
 * Copies only if strides cannot express the result. */
struct value emit_reshape(struct lowering *lowering, struct value value, struct tensor_desc shape);

/* Returns a view of `value` with a new axis of size 1 at position `axis`. */
struct value insert_axis(struct lowering *lowering, struct value value, int axis);

/* Adds `buffer`, and returns a view of it as `array`. */
struct value add_buffer(struct lowering *lowering, struct buffer buffer, struct tensor_desc array);

/* Returns a new value with the type, shape and dense strides of `array`, for layers to write. */
struct value add_temporary(struct lowering *lowering, struct tensor_desc array);

/* Does the same for the value that the current node returns. If a concatenation reads that, the
 * result is a slice of it, with other strides than `array` but the same innermost axis. */
struct value add_node_output(struct lowering *lowering, struct tensor_desc array);

/* Returns a known value in C order, and sets `data` to its zeroed elements for the caller to fill.
 * `shape` is validated, and its type is replaced with `dtype`. */
struct value emit_constant(struct lowering *lowering, enum dtype dtype, struct tensor_desc shape,
                           void **data);

/* Returns the numbers of `node`, a NODE_NUMBERS, converted to `dtype`. */
struct value emit_numbers(struct lowering *lowering, const struct node *node, enum dtype dtype);

/* Returns `number`, converted to `dtype`, as a value without axes. */
struct value emit_scalar(struct lowering *lowering, enum dtype dtype, double number);

struct layer make_aux_op_layer(enum aux_op_kind kind, enum aux_op_function function);
void extend_label(struct layer *layer, const char *name);

/* Adds `layer` for the current node, unless its output is empty, and returns that output. */
struct value add_layer(struct lowering *lowering, struct layer *layer);

/* Adds `layer` without folding it. */
void append_layer(struct lowering *lowering, struct layer *layer);

/* Returns whether `value` is the same in every run. It need not be known while planning. */
bool is_constant(const struct lowering *lowering, const struct value *value);

/* Copies `from` to `to`, which has the same type and shape and is part of a temporary. */
void emit_copy(struct lowering *lowering, struct value from, struct value to);

/* Returns a copy of `value` with the strides of `layout`. */
struct value copy_to_layout(struct lowering *lowering, struct value value,
                            struct tensor_desc layout);

/* Returns `value`, or a copy if it is not dense in C order. */
struct value ensure_dense(struct lowering *lowering, struct value value);

/* Returns the activation `value`, or a channels-last copy unless its channels are contiguous and
 * its elements do not overlap. */
struct value ensure_channels_last(struct lowering *lowering, struct value value);

/* elementwise.c. Operands broadcast, and must have one type. A comparison returns bool. */

struct value emit_unary(struct lowering *lowering, enum aux_op_function function, struct value x);
struct value emit_binary(struct lowering *lowering, enum aux_op_function function, struct value a,
                         struct value b);
/* Computes `function` of `x` and `number`, which is converted to the type of `x`. */
struct value emit_with_scalar(struct lowering *lowering, enum aux_op_function function,
                              struct value x, double number);
struct value emit_activation(struct lowering *lowering, struct activation activation,
                             struct value x);
struct value emit_where(struct lowering *lowering, struct value condition, struct value a,
                        struct value b);
/* Returns `x` itself if it has the type `dtype`. */
struct value emit_cast(struct lowering *lowering, struct value x, enum dtype dtype);
/* Casts `x` for a kernel that computes in float32. Rejects float64. */
struct value convert_to_float32(struct lowering *lowering, struct value x);
/* Casts `x` to float32 if it has a half type. */
struct value widen_half(struct lowering *lowering, struct value x);
/* Returns `result`, the value of the current node. If an emit function above has just computed it,
 * that layer writes to add_node_output instead. */
struct value move_to_node_output(struct lowering *lowering, struct value result);
/* Returns the slot in which the elementwise `layer` reads `value`, after assigning a free one if
 * necessary, or -1 if none is free. */
int bind_elementwise_input(struct layer *layer, const struct value *value);
/* Returns an elementwise layer that copies `from` to `to`, which has the same type and shape. */
struct layer make_identity_layer(struct value from, struct value to);
/* Returns the int64 values 0 to `count - 1`. */
struct value emit_iota(struct lowering *lowering, int64_t count);

/* conv_matmul_pool.c */

/* Validates and adds `layer`, a convolution or matmul that has only its inputs. */
struct value add_contraction(struct lowering *lowering, struct layer *layer,
                             value_allocator *allocate);

/* Multiplies floating-point matrices, with NumPy's broadcasting. */
struct value emit_matmul(struct lowering *lowering, struct value a, struct value b);

/* concat_pad.c */

struct value emit_concat(struct lowering *lowering, const struct value *parts, int count, int axis);

/* Pads each axis of `x` with the scalar `constant`. A negative count crops. */
struct value emit_pad(struct lowering *lowering, struct value x, const int64_t *before,
                      const int64_t *after, struct value constant);

/* integer_contraction.c */

/* Sets `result` and returns true if the current convolution or matmul has 8-bit operands, or ones
 * that are dequantized from 8 bits. */
bool lower_integer_contraction(struct lowering *lowering, struct value *result);

/* operators/quantization_ops.c */

/* Rounds the float32 `x` to even, adds `zero_point` unless it is absent, and converts the sum to
 * the nearest value of the integer `dtype`. */
struct value emit_saturating_cast(struct lowering *lowering, struct value x, enum dtype dtype,
                                  struct value zero_point);

/* reductions.c. `axis_mask` has a bit for each reduced axis. */

/* `function` is AUX_OP_ADD, _MULTIPLY, _MINIMUM, _MAXIMUM or _MEAN. */
struct value emit_reduce(struct lowering *lowering, enum aux_op_function function, struct value x,
                         unsigned axis_mask, bool keep_axes);
struct value emit_softmax(struct lowering *lowering, struct value x, int axis);
/* Normalizes over `axis` and all later axes. `scale` and `bias` may be absent. */
struct value emit_layer_norm(struct lowering *lowering, struct value x, int axis, float epsilon,
                             struct value scale, struct value bias);

/* gather.c */

/* Computes ONNX's Gather. An index out of range fails the job. */
struct value emit_gather(struct lowering *lowering, struct value x, struct value indices, int axis);

/* The lowerings of the other kinds of node. */
node_lowering lower_elementwise, lower_activation, lower_cast, lower_where; /* elementwise.c */
node_lowering lower_convolution, lower_matmul, lower_pool;                  /* conv_matmul_pool.c */
node_lowering lower_resize;                                                 /* resize.c */
node_lowering lower_mean, lower_layer_norm, lower_softmax;                  /* reductions.c */
node_lowering lower_concat, lower_pad;                                      /* concat_pad.c */
node_lowering lower_gather;                                                 /* gather.c */

/* views.c */

/* Reads the static input `index` as a shape, which it does not validate. */
struct tensor_desc read_shape(struct lowering *lowering, int index, const char *name);

node_lowering lower_shape, lower_slice, lower_split, lower_transpose, lower_expand;
node_lowering lower_reshape, lower_flatten, lower_squeeze, lower_unsqueeze;

#endif
