/* Derives the shapes and strides of new values. */
#include <stdlib.h>

#include "engine/graph/lowering/emit.h"

int find_innermost_axis(const struct tensor_desc *array)
{
    for (int i = array->rank - 1; i >= 0; i--)
        if (array->shape[i] > 1 && array->strides[i] == 1)
            return i;
    return -1;
}

struct tensor_desc make_dense(struct lowering *lowering, struct tensor_desc array)
{
    array.dtype = array.dtype ? array.dtype : DTYPE_F32;
    array.any_layout = false;
    if (tensor_desc_make_dense(&array, "the result", lowering->error))
        abort_lowering(lowering);
    return array;
}

/* Returns the key by which axes are ordered, innermost first. A broadcast or unit axis is
 * outermost. */
static int64_t get_axis_order_key(const struct tensor_desc *reference, int axis)
{
    return reference->shape[axis] > 1 && reference->strides[axis] ? llabs(reference->strides[axis])
                                                                  : INT64_MAX;
}

struct tensor_desc make_dense_like(struct lowering *lowering, struct tensor_desc array,
                                   const struct tensor_desc *reference)
{
    array = make_dense(lowering, array);
    const bool is_empty = !tensor_desc_count_elements(&array);
    for (int i = 0; i < array.rank; i++) {
        array.strides[i] = 1;
        for (int j = 0; j < array.rank && !is_empty; j++) {
            int64_t key = get_axis_order_key(reference, i),
                    other = get_axis_order_key(reference, j);
            if (other < key || (other == key && j > i))
                array.strides[i] *= array.shape[j];
        }
    }
    return array;
}

struct tensor_desc make_channels_last(struct lowering *lowering, struct tensor_desc array)
{
    struct tensor_desc reference = {.rank = array.rank};
    for (int i = 0; i < array.rank; i++) {
        reference.shape[i] = 2;
        reference.strides[i] = i == AXIS_C ? 1 : MAX_RANK + 1 - i;
    }
    return make_dense_like(lowering, array, &reference);
}

struct tensor_desc broadcast_shapes(struct lowering *lowering, const struct tensor_desc *a,
                                    const struct tensor_desc *b)
{
    struct tensor_desc result = {.dtype = a->dtype, .rank = a->rank > b->rank ? a->rank : b->rank};
    for (int i = 1; i <= result.rank; i++) {
        int64_t a_size = i <= a->rank ? a->shape[a->rank - i] : 1;
        int64_t b_size = i <= b->rank ? b->shape[b->rank - i] : 1;
        if (a_size != b_size && a_size != 1 && b_size != 1)
            FAIL_LOWERING(lowering,
                          "shapes %s and %s do not broadcast: each pair of sizes must be "
                          "equal or contain a 1",
                          tensor_desc_format_shape(a).text, tensor_desc_format_shape(b).text);
        result.shape[result.rank - i] = a_size == 1 ? b_size : a_size;
    }
    return make_dense(lowering, result);
}
