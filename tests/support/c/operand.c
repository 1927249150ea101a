#include "tests/support/c/operand.h"

#include <stdlib.h>
#include <string.h>

#include "tests/support/c/assertions.h"
#include "tests/support/c/dtype_convert.h"

enum { BLOCK_SIZE = 4 };

static void add_axis(struct operand *operand, int64_t size, int64_t index_stride)
{
    operand->index_stride[operand->array.rank] = index_stride;
    operand->array.shape[operand->array.rank++] = size;
}

/* Returns a dense operand with the axes that `pattern` lists. 0 and 1 are the first two axes of
 * `shape`, and * is all the others. A and B are the block indices of the first two axes, a and b
 * the indices within a block, and _ is a unit axis. */
static struct operand make_dense_operand(const struct shape *shape, enum dtype dtype,
                                         const char *pattern)
{
    struct operand operand = {.array.dtype = dtype, .elements = 1};
    int64_t step[MAX_RANK] = {};
    for (int axis = shape->rank - 1; axis >= 0; axis--) {
        step[axis] = operand.elements;
        operand.elements *= shape->size[axis];
    }
    for (const char *letter = pattern; *letter; letter++) {
        int source_axis = strchr("1Bb", *letter) != nullptr;
        if (*letter == '*') {
            for (int axis = 2; axis < shape->rank; axis++)
                add_axis(&operand, shape->size[axis], step[axis]);
        } else if (*letter == '_') {
            add_axis(&operand, 1, 0);
        } else if (strchr("AB", *letter)) {
            add_axis(&operand, shape->size[source_axis] / BLOCK_SIZE,
                     step[source_axis] * BLOCK_SIZE);
        } else if (source_axis < shape->rank) {
            add_axis(&operand, strchr("ab", *letter) ? BLOCK_SIZE : shape->size[source_axis],
                     step[source_axis]);
        }
    }
    int64_t stride = 1;
    for (int axis = operand.array.rank - 1; axis >= 0; axis--) {
        operand.array.strides[axis] = stride;
        stride *= max64(operand.array.shape[axis], 1);
    }
    return operand;
}

struct operand operand_make(const struct shape *shape, enum dtype dtype, enum layout layout)
{
    return make_dense_operand(shape, dtype,
                              layout == LAYOUT_NHWC    ? "0*1"
                              : layout == LAYOUT_NCHW4 ? "0B*b"
                                                       : "01*");
}

struct operand operand_make_filter(const struct shape *shape, enum dtype dtype,
                                   enum filter_layout layout)
{
    const char *const patterns[] = {
        [FILTER_LAYOUT_OIHW] = "01*",
        [FILTER_LAYOUT_OHWI] = "0*1",
        [FILTER_LAYOUT_HWIO] = "*10",
        [FILTER_LAYOUT_BLOCKED4] = shape->size[1] == 1 ? "A__*a" : "AB*ba",
    };
    return make_dense_operand(shape, dtype, patterns[layout]);
}

void operand_scramble_strides(struct operand *operand, struct random *random, bool may_broadcast)
{
    struct tensor_desc *array = &operand->array;
    int64_t order[MAX_RANK] = {}, stride = RANDOM_CHOICE(random, 1, 1, 1, 1, 2, 3);
    for (int axis = 0; axis < array->rank; axis++)
        order[axis] = axis;
    if (random_one_in(random, 3))
        random_permute(random, order, array->rank);
    for (int position = array->rank - 1; position >= 0; position--) {
        int64_t axis = order[position];
        if (may_broadcast && random_one_in(random, 12)) {
            array->strides[axis] = 0;
            continue;
        }
        array->strides[axis] = random_one_in(random, 8) ? -stride : stride;
        stride *= max64(array->shape[axis], 1);
        if (random_one_in(random, 3))
            stride += random_between(random, 1, 5);
    }
}

void operand_allocate(struct operand *operand, int64_t margin, bool at_start)
{
    const struct tensor_desc *array = &operand->array;
    int64_t size = dtype_get_size(array->dtype), position[MAX_RANK] = {};
    int64_t index = 0, offset = 0, begin = 0, end = 0;
    operand->offsets = allocate_zeroed(operand->elements, sizeof *operand->offsets);
    for (int64_t visited = 0; visited < operand->elements; visited++) {
        operand->offsets[index] = offset * size;
        begin = min64(begin, offset * size);
        end = max64(end, (offset + 1) * size);
        for (int axis = array->rank - 1; axis >= 0; axis--) {
            int64_t steps = position[axis] + 1 < array->shape[axis] ? 1 : -position[axis];
            position[axis] += steps;
            index += steps * operand->index_stride[axis];
            offset += steps * array->strides[axis];
            if (position[axis])
                break;
        }
    }
    operand->memory = guarded_buffer_create(end - begin, margin, at_start);
    operand->first = operand->memory.data - begin;
}

void operand_destroy(struct operand *operand)
{
    guarded_buffer_destroy(&operand->memory);
    free(operand->offsets);
}

double operand_get(const struct operand *operand, int64_t index)
{
    return dtype_load_double(operand->array.dtype, operand->first + operand->offsets[index]);
}

void operand_set(const struct operand *operand, int64_t index, double value)
{
    dtype_store_double(operand->array.dtype, operand->first + operand->offsets[index], value);
}

bool operand_poison(const struct operand *operand)
{
    int64_t size = dtype_get_size(operand->array.dtype);
    if (operand->elements * size == operand->memory.bytes)
        memset(operand->memory.data, POISON_BYTE, operand->memory.bytes);
    else
        for (int64_t i = 0; i < operand->elements; i++)
            memset(operand->first + operand->offsets[i], POISON_BYTE, size);
    return is_poison(operand->memory.data, operand->memory.bytes) &&
           guarded_buffer_slack_is_intact(&operand->memory);
}
