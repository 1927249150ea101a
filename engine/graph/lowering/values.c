/* Creates the views, buffers and layers from which each node's lowering is built. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/graph/lowering/emit.h"

struct value slice_value(struct value value, int axis, int64_t first, int64_t count)
{
    value.producer_node = NO_NODE;
    value.array.shape[axis] = count;
    value.offset += count ? first * value.array.strides[axis] : 0;
    return value;
}

struct value permute_value(struct value value, const int *order)
{
    struct value result = value;
    result.producer_node = NO_NODE;
    for (int i = 0; i < value.array.rank; i++) {
        result.array.shape[i] = value.array.shape[order[i]];
        result.array.strides[i] = value.array.strides[order[i]];
    }
    return result;
}

struct value move_axis(struct value value, int from, int to)
{
    int order[MAX_RANK] = {};
    for (int i = 0, next = 0; i < value.array.rank; i++) {
        next += next == from;
        order[i] = i == to ? from : next++;
    }
    return permute_value(value, order);
}

struct value broadcast_to(struct lowering *lowering, struct value value,
                          const struct tensor_desc *shape)
{
    struct value broadcast = value;
    broadcast.producer_node = NO_NODE;
    broadcast.array.rank = shape->rank;
    bool is_valid = value.array.rank <= shape->rank;
    for (int i = shape->rank - 1, from = value.array.rank - 1; i >= 0; i--, from--) {
        int64_t size = from >= 0 ? value.array.shape[from] : 1;
        is_valid &= size == 1 || size == shape->shape[i];
        broadcast.array.shape[i] = shape->shape[i];
        broadcast.array.strides[i] = size > 1 ? value.array.strides[from] : 0;
    }
    if (!is_valid)
        FAIL_LOWERING(lowering, "shape %s must be broadcastable to %s",
                      tensor_desc_format_shape(&value.array).text,
                      tensor_desc_format_shape(shape).text);
    make_dense(lowering, broadcast.array);
    return broadcast;
}

/* Sets the strides of `to` so that it views the elements of `from` in C order, or returns false if
 * there are none. Matches groups of axes that one stride covers, from the innermost. */
static bool find_reshape_strides(const struct tensor_desc *from, struct tensor_desc *to)
{
    int64_t remaining_size = 1, stride = 1;
    for (int i = to->rank - 1, next = from->rank - 1; i >= 0; i--) {
        for (; remaining_size % to->shape[i]; next--) {
            if (from->shape[next] == 1)
                continue;
            if (remaining_size == 1)
                stride = from->strides[next];
            else if (from->strides[next] != stride * remaining_size)
                return false;
            remaining_size *= from->shape[next];
        }
        to->strides[i] = stride;
        stride *= to->shape[i];
        remaining_size /= to->shape[i];
    }
    return true;
}

struct value emit_reshape(struct lowering *lowering, struct value value, struct tensor_desc shape)
{
    shape.dtype = value.array.dtype;
    shape = make_dense(lowering, shape);
    int64_t count = tensor_desc_count_elements(&value.array);
    if (tensor_desc_count_elements(&shape) != count)
        FAIL_LOWERING(lowering,
                      "shape %s cannot become %s, because the element counts differ: %" PRId64
                      " and %" PRId64,
                      tensor_desc_format_shape(&value.array).text,
                      tensor_desc_format_shape(&shape).text, count,
                      tensor_desc_count_elements(&shape));
    struct tensor_desc reshaped = shape;
    if (count && !find_reshape_strides(&value.array, &reshaped)) {
        reshaped = shape;
        value = copy_to_layout(lowering, value, make_dense(lowering, value.array));
    }
    value.array = reshaped;
    value.producer_node = NO_NODE;
    return value;
}

struct value insert_axis(struct lowering *lowering, struct value value, int axis)
{
    if (value.array.rank == MAX_RANK)
        FAIL_LOWERING(lowering, "the result has %d axes; the limit is %d", MAX_RANK + 1, MAX_RANK);
    value.array.shape[value.array.rank] = 1;
    value.array.strides[value.array.rank++] = 0;
    return move_axis(value, value.array.rank - 1, axis);
}

/* Returns `list`, which has `count` elements of `size` bytes, with capacity for one more. Doubles
 * the capacity whenever `count` is a power of two. */
static void *reserve_capacity(struct lowering *lowering, void *list, int count, size_t size)
{
    void *grown = count & (count - 1) ? list : reallocarray(list, (size_t)count * 2 + 1, size);
    if (!grown) {
        fail_out_of_memory(lowering->error);
        abort_lowering(lowering);
    }
    return grown;
}

struct value add_buffer(struct lowering *lowering, struct buffer buffer, struct tensor_desc array)
{
    if (lowering->buffer_count == GRAPH_MAX_VALUES)
        FAIL_LOWERING(lowering, "the graph needs more than the limit of %d values",
                      GRAPH_MAX_VALUES);
    lowering->buffers =
        reserve_capacity(lowering, lowering->buffers, lowering->buffer_count, sizeof buffer);
    buffer.dtype = array.dtype;
    buffer.element_count = tensor_desc_count_elements(&array);
    buffer.is_constant = buffer.storage >= STORAGE_TENSOR;
    buffer.last_writer = NO_LAYER;
    lowering->buffers[lowering->buffer_count] = buffer;
    array.any_layout = false;
    /* The stride of an axis with at most one element has not been validated. */
    for (int i = 0; i < array.rank; i++)
        array.strides[i] = array.shape[i] > 1 ? array.strides[i] : 0;
    return (struct value){
        .array = array, .buffer = lowering->buffer_count++, .producer_node = NO_NODE};
}

struct value add_temporary(struct lowering *lowering, struct tensor_desc array)
{
    return add_buffer(lowering, (struct buffer){.storage = STORAGE_WORKSPACE}, array);
}

/* Returns the slice of the current node within the outermost concatenation that contains it, which
 * is allocated on first use. */
static struct value resolve_concat_alias(struct lowering *lowering)
{
    struct concat_alias *concat_aliases = lowering->concat_aliases;
    int outermost = lowering->node_index;
    while (concat_aliases[outermost].concat)
        outermost = concat_aliases[outermost].concat;
    struct value *concat_output = &concat_aliases[outermost].concat_output;
    if (!concat_output->array.dtype)
        *concat_output = add_temporary(lowering, concat_aliases[outermost].array);
    struct value value = *concat_output;
    memcpy(value.array.shape, concat_aliases[lowering->node_index].array.shape,
           sizeof value.array.shape);
    for (int inner = lowering->node_index; inner != outermost; inner = concat_aliases[inner].concat)
        value.offset +=
            concat_aliases[inner].first * concat_output->array.strides[concat_aliases[inner].axis];
    return value;
}

struct value add_node_output(struct lowering *lowering, struct tensor_desc array)
{
    const struct concat_alias *alias =
        lowering->concat_aliases ? &lowering->concat_aliases[lowering->node_index] : nullptr;
    bool is_in_concat = alias && (alias->concat || alias->concat_output.array.dtype) &&
                        alias->array.dtype == array.dtype &&
                        tensor_desc_shapes_equal(&alias->array, &array);
    struct value value =
        is_in_concat ? resolve_concat_alias(lowering) : add_temporary(lowering, array);
    value.producer_node = lowering->node_index;
    return value;
}

struct value emit_constant(struct lowering *lowering, enum dtype dtype, struct tensor_desc shape,
                           void **data)
{
    shape.dtype = dtype;
    shape = make_dense(lowering, shape);
    *data = lowering_allocate(lowering, tensor_desc_count_elements(&shape),
                              (size_t)dtype_get_size(dtype));
    return add_buffer(lowering, (struct buffer){.storage = STORAGE_HOST, .host = *data}, shape);
}

struct value emit_numbers(struct lowering *lowering, const struct node *node, enum dtype dtype)
{
    struct tensor_desc shape = {.rank = node->settings.rank};
    memcpy(shape.shape, node->settings.shape, sizeof shape.shape);
    void *data;
    struct value numbers = emit_constant(lowering, dtype, shape, &data);
    for (int64_t i = 0; i < tensor_desc_count_elements(&shape); i++)
        store_number(dtype, data, i, ((const double *)node->data)[i]);
    return numbers;
}

struct value emit_scalar(struct lowering *lowering, enum dtype dtype, double number)
{
    void *data;
    struct value scalar = emit_constant(lowering, dtype, (struct tensor_desc){}, &data);
    store_number(dtype, data, 0, number);
    return scalar;
}

struct layer make_aux_op_layer(enum aux_op_kind kind, enum aux_op_function function)
{
    return (struct layer){.operation = OPERATION_COUNT,
                          .aux_op = {.kind = kind, .function = function}};
}

void extend_label(struct layer *layer, const char *name)
{
    size_t length = strlen(layer->label);
    snprintf(layer->label + length, sizeof layer->label - length, length ? "+%s" : "%s", name);
}

void append_layer(struct lowering *lowering, struct layer *layer)
{
    if (lowering->layer_count == GRAPH_MAX_LAYERS)
        FAIL_LOWERING(lowering, "the graph needs more than the limit of %d layers",
                      GRAPH_MAX_LAYERS);
    lowering->layers =
        reserve_capacity(lowering, lowering->layers, lowering->layer_count, sizeof *layer);
    if (!*layer->label)
        extend_label(layer, node_get_kind_name(lowering->node));
    layer->node = lowering->node_index;
    struct buffer *out = &lowering->buffers[layer->operand[SLOT_OUT].buffer];
    out->is_constant |= out->storage == STORAGE_WORKSPACE && out->last_writer == NO_LAYER;
    for (int slot = 0; slot < SLOT_OUT; slot++)
        out->is_constant &=
            !layer->operand[slot].array.dtype || is_constant(lowering, &layer->operand[slot]);
    out->last_writer = lowering->layer_count;
    lowering->layers[lowering->layer_count++] = *layer;
}

static struct layer make_copy_layer(struct value from, struct value to)
{
    struct layer layer = {.operation = OPERATION_COPY,
                          .operand = {[SLOT_A] = from, [SLOT_OUT] = to}};
    if (dtype_get_size(to.array.dtype) > 4)
        layer = make_identity_layer(from, to);
    extend_label(&layer, "copy");
    return layer;
}

/* Turns the buffer `index`, of which folded layers have written a part, into one in the workspace.
 */
static void move_to_workspace(struct lowering *lowering, int index)
{
    struct buffer known = lowering->buffers[index];
    struct value from = add_buffer(
                     lowering, known,
                     (struct tensor_desc){known.dtype, 1, {known.element_count}, {1}, false}),
                 to = from;
    to.buffer = index;
    lowering->buffers[index].storage = STORAGE_WORKSPACE;
    struct layer layer = make_copy_layer(from, to);
    append_layer(lowering, &layer);
}

struct value add_layer(struct lowering *lowering, struct layer *layer)
{
    const struct value out = layer->operand[SLOT_OUT];
    if (!tensor_desc_count_elements(&out.array) || fold_layer(lowering, layer))
        return out;
    if (is_known(lowering, &out))
        move_to_workspace(lowering, out.buffer);
    append_layer(lowering, layer);
    return out;
}

bool is_constant(const struct lowering *lowering, const struct value *value)
{
    return lowering->buffers[value->buffer].is_constant ||
           !tensor_desc_count_elements(&value->array);
}

void emit_copy(struct lowering *lowering, struct value from, struct value to)
{
    struct layer layer = make_copy_layer(from, to);
    add_layer(lowering, &layer);
}

struct value copy_to_layout(struct lowering *lowering, struct value value,
                            struct tensor_desc layout)
{
    layout.dtype = value.array.dtype;
    struct value copy = add_temporary(lowering, layout);
    emit_copy(lowering, value, copy);
    return copy;
}

struct value ensure_dense(struct lowering *lowering, struct value value)
{
    struct tensor_desc dense = make_dense(lowering, value.array);
    return tensor_desc_equal(&dense, &value.array) ? value : copy_to_layout(lowering, value, dense);
}

struct value ensure_channels_last(struct lowering *lowering, struct value value)
{
    const struct tensor_desc *array = &value.array;
    if (array->rank < 3 || array->rank > ACTIVATION_RANK)
        FAIL_LOWERING(lowering,
                      "x has %d axes, but needs 3 to 5: batch, channels and 1 to 3 spatial axes",
                      array->rank);
    /* Without overlap, the input's size in memory bounds the work for one output. */
    if ((array->shape[AXIS_C] == 1 || array->strides[AXIS_C] == 1) &&
        !tensor_desc_may_overlap_itself(array))
        return value;
    return copy_to_layout(lowering, value, make_channels_last(lowering, *array));
}
