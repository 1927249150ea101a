/* Lowers gather, and the check of indices that all gathers and scatters share. */
#include "engine/graph/index_checks.h"
#include "engine/graph/lowering/axis_layers.h"

struct value get_index_input(struct lowering *lowering, int index)
{
    struct value indices = get_input(lowering, index);
    return indices.array.dtype == DTYPE_I32 ? indices : get_input_as(lowering, index, DTYPE_I64);
}

/* Returns element `position` of the known `indices`, from 0 to `size - 1`. */
static int64_t get_known_index(struct lowering *lowering, const struct value *indices,
                               int64_t position, int64_t size)
{
    const double index = get_known_number(lowering, indices, position);
    if (!(index >= (double)-size && index < (double)size)) {
        set_index_error(lowering->error, index, size);
        abort_lowering(lowering);
    }
    return (int64_t)index + (index < 0 ? size : 0);
}

static bool are_known_indices(const struct lowering *lowering, const struct value *indices)
{
    return is_known(lowering, indices) &&
           tensor_desc_count_elements(&indices->array) <= MAX_FOLDED_ELEMENTS;
}

struct value emit_checked_indices(struct lowering *lowering, struct value indices, int64_t size,
                                  struct value outer)
{
    const int rank = indices.array.rank;
    const int64_t count = tensor_desc_count_elements(&indices.array);
    if (count && !size)
        FAIL_LOWERING(lowering, "there are %" PRId64 " indices, but the indexed axis is empty",
                      count);
    struct axis_inputs inputs = {.a = append_axes(indices, 1), .b = append_axes(outer, 1)};
    struct tensor_desc out = inputs.a.array;
    out.dtype = DTYPE_I64;
    struct axis_op op = {.kernel = AXIS_CHECK_INDICES, .size = size};
    if (are_known_indices(lowering, &indices)) {
        for (int64_t i = 0; i < count; i++)
            get_known_index(lowering, &indices, i, size);
    } else {
        const struct buffer fault = {.storage = STORAGE_OPERAND,
                                     .operand_index = operand_list_count(lowering->operands)};
        static_assert(GRAPH_MAX_LAYERS < INDEX_FAULT_ID_COUNT);
        op.check_id = lowering->layer_count + 1;
        inputs.residual = append_axes(
            add_buffer(lowering, fault, (struct tensor_desc){.dtype = DTYPE_I64}), out.rank);
    }
    struct value checked = emit_axis_op(lowering, op, out.rank - 1, inputs, out);
    checked.array.rank = rank;
    return checked;
}

struct value emit_gather_along_axis(struct lowering *lowering, struct value x, struct value indices,
                                    int axis)
{
    return emit_axis_op(lowering, (struct axis_op){.kernel = AXIS_GATHER}, axis,
                        (struct axis_inputs){.a = x, .b = indices},
                        replace_axis(x.array, x.array.dtype, axis, indices.array.shape[axis]));
}

/* If the known `indices` advance by a constant step along each of their axes, stores those in
 * `steps` and returns true. */
static bool find_index_steps(struct lowering *lowering, const struct value *indices, int64_t size,
                             int64_t *steps)
{
    int64_t block_length = 1;
    for (int axis = indices->array.rank - 1; axis >= 0; axis--) {
        for (int64_t i = block_length; i < block_length * indices->array.shape[axis]; i++) {
            const int64_t step = get_known_index(lowering, indices, i, size) -
                                 get_known_index(lowering, indices, i - block_length, size);
            if (i > block_length && step != steps[axis])
                return false;
            steps[axis] = step;
        }
        block_length *= indices->array.shape[axis];
    }
    return true;
}

struct value emit_gather(struct lowering *lowering, struct value x, struct value indices, int axis)
{
    const int index_rank = indices.array.rank;
    const int64_t count = tensor_desc_count_elements(&indices.array), size = x.array.shape[axis];
    int64_t steps[MAX_RANK] = {};
    const bool is_view = count && are_known_indices(lowering, &indices) &&
                         find_index_steps(lowering, &indices, size, steps);
    struct tensor_desc shape = {.dtype = x.array.dtype, .rank = x.array.rank - 1 + index_rank};
    if (shape.rank > MAX_RANK)
        FAIL_LOWERING(lowering, "the result has %d axes; the limit is %d", shape.rank, MAX_RANK);
    for (int i = 0; i < shape.rank; i++) {
        const bool is_index_axis = i >= axis && i < axis + index_rank;
        const int source = i < axis ? i : i - index_rank + 1;
        shape.shape[i] = is_index_axis ? indices.array.shape[i - axis] : x.array.shape[source];
        shape.strides[i] =
            is_index_axis ? steps[i - axis] * x.array.strides[axis] : x.array.strides[source];
    }
    make_dense(lowering, shape);
    if (is_view) {
        struct value view = slice_value(x, axis, get_known_index(lowering, &indices, 0, size), 1);
        view.array = shape;
        return view;
    }
    struct value flat = emit_reshape(
        lowering, emit_checked_indices(lowering, indices, size, (struct value){}), SHAPE(count));
    flat = move_axis(append_axes(flat, x.array.rank), 0, axis);
    return emit_reshape(lowering, emit_gather_along_axis(lowering, x, flat, axis), shape);
}

struct value lower_gather(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0);
    return emit_gather(lowering, x, get_index_input(lowering, 1),
                       normalize_axis(lowering, lowering->node->settings.axis, x.array.rank));
}
