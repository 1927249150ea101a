/* Builds reductions, scans and sorts of any length from layers of axis operators. */
#include "engine/graph/lowering/axis_layers.h"

#include <stdio.h>

#include "engine/axis_ops/loops.h"

/* Exceeds the host memory of one pass in a plan. */
constexpr int BYTES_PER_PASS = 1024;

struct tensor_desc replace_axis(struct tensor_desc array, enum dtype dtype, int axis, int64_t size)
{
    array.dtype = dtype;
    array.shape[axis] = size;
    return array;
}

struct value append_axes(struct value value, int rank)
{
    value.producer_node = NO_NODE;
    for (; value.array.rank < rank; value.array.rank++) {
        value.array.shape[value.array.rank] = 1;
        value.array.strides[value.array.rank] = 0;
    }
    return value;
}

/* Sets the label of `layer` to the current node's kind and its name, or its index if the name does
 * not fit. */
static void label_with_node(const struct lowering *lowering, struct layer *layer)
{
    const char *kind = node_get_kind_name(lowering->node), *name = lowering->node->name;
    if (!name || !*name ||
        snprintf(layer->label, LAYER_LABEL_SIZE, "%s \"%s\"", kind, name) >= LAYER_LABEL_SIZE)
        snprintf(layer->label, LAYER_LABEL_SIZE, "%s, node %d", kind, lowering->node_index);
}

struct value emit_axis_op(struct lowering *lowering, struct axis_op op, int axis,
                          struct axis_inputs inputs, struct tensor_desc out)
{
    const bool is_dense = op.kernel == AXIS_CHECK_INDICES || op.kernel == AXIS_SUPPRESS;
    struct value result =
        add_temporary(lowering, is_dense ? make_dense(lowering, out)
                                         : make_dense_like(lowering, out, &inputs.a.array));
    const struct value operands[SLOT_COUNT] = {inputs.a, inputs.b, inputs.bias, inputs.residual,
                                               result};
    /* Counts the passes against the limit on the lowering's tables, which bounds their total. */
    const struct axis_loops loops = {.op = op, .lines[SLOT_B].length = inputs.b.array.shape[axis]};
    lowering_allocate(lowering, max64(count_axis_passes(&loops) - 2, 0), BYTES_PER_PASS);
    struct layer layer = make_aux_op_layer(AUX_OP_AXIS, AUX_OP_IDENTITY);
    layer.aux_op.axis_op = op;
    if (op.check_id)
        label_with_node(lowering, &layer);
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        const struct tensor_desc *array = &operands[slot].array;
        if (!array->dtype)
            continue;
        const struct tensor_desc shape = replace_axis(out, array->dtype, axis, array->shape[axis]);
        layer.operand[slot] =
            move_axis(broadcast_to(lowering, operands[slot], &shape), axis, out.rank - 1);
    }
    add_layer(lowering, &layer);
    return result;
}

/* Where one stride covers two of the axes in `axis_mask`, moves all elements to one of them. */
static void merge_reduced_axes(struct tensor_desc *array, unsigned axis_mask)
{
    for (int step = 0; step < array->rank * array->rank * array->rank; step++) {
        const int inner = step % array->rank, outer = step / array->rank % array->rank;
        if (inner == outer || !(axis_mask >> inner & axis_mask >> outer & 1) ||
            array->shape[inner] == 1 ||
            array->strides[outer] != array->shape[inner] * array->strides[inner])
            continue;
        array->shape[inner] *= array->shape[outer];
        array->shape[outer] = 1;
        array->strides[outer] = 0;
    }
}

/* Returns the type of the partial results of `op`. */
static enum dtype get_partial_type(const struct axis_op *op)
{
    return op->uses_integers ? DTYPE_I64 : DTYPE_F64;
}

struct value emit_axis_reduction(struct lowering *lowering, struct axis_op op, struct value x,
                                 struct value center, unsigned axis_mask, enum dtype dtype)
{
    const int rank = x.array.rank;
    /* Without a reduced axis, each element is a chunk. */
    x = append_axes(x, 1);
    center = append_axes(center, 1);
    axis_mask &= (1U << rank) - 1;
    op.kernel = AXIS_REDUCE;
    for (bool is_last = false; !is_last;) {
        merge_reduced_axes(&x.array, axis_mask);
        int axis = axis_mask ? __builtin_ctz(axis_mask) : x.array.rank - 1;
        int64_t length = 1;
        for (int i = 0; i < rank; i++) {
            if (!(axis_mask >> i & 1))
                continue;
            length *= x.array.shape[i];
            axis = x.array.shape[i] > x.array.shape[axis] ? i : axis;
        }
        struct axis_op step = op;
        step.chunk_length = axis_mask ? min64(x.array.shape[axis], MAX_CHUNK_LENGTH) : 1;
        is_last = step.chunk_length == length;
        step.size = is_last ? op.size : 0;
        step.finish = is_last ? op.finish : FINISH_NONE;
        x = emit_axis_op(lowering, step, axis, (struct axis_inputs){.a = x, .b = center},
                         replace_axis(x.array, is_last ? dtype : get_partial_type(&op), axis,
                                      ceil_div(x.array.shape[axis], step.chunk_length)));
        op.term = TERM_IDENTITY;
        center = (struct value){};
    }
    x.array.rank = rank;
    return x;
}

struct value emit_scan(struct lowering *lowering, struct axis_op op, struct value x, int axis,
                       enum dtype dtype)
{
    const int64_t length = x.array.shape[axis];
    struct axis_inputs inputs = {.a = x};
    op.chunk_length = min64(length, MAX_CHUNK_LENGTH);
    if (length > MAX_CHUNK_LENGTH) {
        struct axis_op chunks = op;
        chunks.kernel = AXIS_REDUCE;
        chunks.is_exclusive = false;
        struct value totals = emit_axis_op(
            lowering, chunks, axis, inputs,
            replace_axis(x.array, get_partial_type(&op), axis, ceil_div(length, MAX_CHUNK_LENGTH)));
        inputs.b = emit_scan(lowering, chunks, totals, axis, totals.array.dtype);
    }
    op.kernel = AXIS_SCAN;
    return emit_axis_op(lowering, op, axis, inputs, replace_axis(x.array, dtype, axis, length));
}

/* A merge sort that drops all but the first `count` of each run. A small `count` needs no merges,
 * since repeated selection is faster. */
struct value emit_sorted_indices(struct lowering *lowering, struct axis_op op, struct value x,
                                 int axis, int64_t count)
{
    struct axis_inputs inputs = {.a = x};
    if (!count)
        return add_temporary(lowering,
                             make_dense(lowering, replace_axis(x.array, DTYPE_I64, axis, 0)));
    int64_t length = x.array.shape[axis];
    do {
        const bool merges = count > MAX_SELECTED_COUNT && inputs.b.array.dtype;
        op.kernel = merges ? AXIS_MERGE : AXIS_SELECT;
        op.chunk_length = merges                       ? 2 * op.size
                          : count > MAX_SELECTED_COUNT ? MAX_SELECTED_COUNT
                                                       : min64(length, MAX_CHUNK_LENGTH);
        op.size = min64(op.chunk_length, count);
        length = length / op.chunk_length * op.size + min64(length % op.chunk_length, op.size);
        inputs.b = emit_axis_op(lowering, op, axis, inputs,
                                replace_axis(x.array, DTYPE_I64, axis, length));
    } while (length > op.size);
    return inputs.b;
}
