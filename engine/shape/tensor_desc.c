#include "engine/shape/tensor_desc.h"

#include <inttypes.h>
#include <stdckdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *dtype_get_name(enum dtype dtype)
{
    static const char *const names[DTYPE_COUNT] = {"none",  "float32", "float16", "bfloat16",
                                                   "int8",  "int16",   "int32",   "uint8",
                                                   "int64", "bool",    "float64"};
    return (unsigned)dtype < DTYPE_COUNT ? names[dtype] : "an unknown type";
}

struct formatted_shape format_shape(int rank, const int64_t *shape)
{
    struct formatted_shape result = {"["};
    char *next = result.text + 1, *end = result.text + sizeof result.text - 1;
    for (int i = 0; i < rank; i++)
        next += snprintf(next, (size_t)(end - next), "%s%" PRId64, i ? ", " : "", shape[i]);
    *next = ']';
    return result;
}

static enum convd_error check_shape(const struct tensor_desc *array, const char *name,
                                    struct error *error)
{
    if (array->dtype == DTYPE_NONE || (unsigned)array->dtype >= DTYPE_COUNT)
        return error_set(error, CONVD_INVALID_ARGUMENT,
                         "%s has the invalid dtype %d: expected 1 to %d", name, (int)array->dtype,
                         DTYPE_COUNT - 1);
    if (array->rank < 0 || array->rank > MAX_RANK)
        return error_set(error, CONVD_INVALID_ARGUMENT, "%s has %d axes; the limit is %d", name,
                         array->rank, MAX_RANK);
    int64_t element_count = 1;
    for (int i = 0; i < array->rank; i++) {
        int64_t size = array->shape[i];
        if (size < 0)
            return error_set(error, CONVD_INVALID_ARGUMENT,
                             "axis %d of %s has size %" PRId64
                             ", but must have a size of at least 0",
                             i, name, size);
        /* Counts an empty axis as 1, because the other sizes still determine the strides. */
        if (ckd_mul(&element_count, element_count, size ? size : 1) || element_count > MAX_ELEMENTS)
            return error_set(error, CONVD_INVALID_ARGUMENT,
                             "%s has shape %s, which exceeds the limit of 2^40 elements", name,
                             tensor_desc_format_shape(array).text);
    }
    return CONVD_OK;
}

enum convd_error tensor_desc_make_dense(struct tensor_desc *array, const char *name,
                                        struct error *error)
{
    if (check_shape(array, name, error))
        return error->code;
    int64_t stride = 1;
    for (int i = array->rank - 1; i >= 0; i--) {
        array->strides[i] = stride;
        stride *= array->shape[i] ? array->shape[i] : 1;
    }
    return CONVD_OK;
}

enum convd_error tensor_desc_check(const struct tensor_desc *array, const char *name,
                                   struct error *error)
{
    if (check_shape(array, name, error))
        return error->code;
    int64_t extent = 0;
    for (int i = 0; i < array->rank; i++) {
        int64_t axis_extent;
        if (array->shape[i] <= 1)
            continue;
        if (ckd_mul(&axis_extent, array->strides[i], array->shape[i] - 1) ||
            axis_extent < -MAX_ELEMENTS || axis_extent > MAX_ELEMENTS ||
            extent + llabs(axis_extent) > MAX_ELEMENTS)
            return error_set(
                error, CONVD_INVALID_ARGUMENT,
                "the strides of %s are %s, which reach past the limit of 2^40 elements", name,
                format_shape(array->rank, array->strides).text);
        extent += llabs(axis_extent);
    }
    return CONVD_OK;
}

int64_t tensor_desc_count_elements(const struct tensor_desc *array)
{
    int64_t element_count = 1;
    for (int i = 0; i < array->rank; i++)
        element_count *= array->shape[i];
    return element_count;
}

struct span tensor_desc_get_span(const struct tensor_desc *array)
{
    if (!tensor_desc_count_elements(array))
        return (struct span){0, 0};
    int64_t size = dtype_get_size(array->dtype);
    struct span span = {0, size};
    for (int i = 0; i < array->rank; i++)
        span_extend(&span, (array->shape[i] - 1) * array->strides[i] * size);
    return span;
}

bool tensor_desc_may_overlap_itself(const struct tensor_desc *array)
{
    if (!tensor_desc_count_elements(array))
        return false;
    for (int i = 0; i < array->rank; i++) {
        if (array->shape[i] == 1)
            continue;
        int64_t stride = llabs(array->strides[i]), inner_extent = 0;
        for (int j = 0; j < array->rank; j++)
            if (j != i && array->shape[j] > 1 && llabs(array->strides[j]) <= stride)
                inner_extent += (array->shape[j] - 1) * llabs(array->strides[j]);
        if (stride <= inner_extent)
            return true;
    }
    return false;
}

bool tensor_desc_shapes_equal(const struct tensor_desc *a, const struct tensor_desc *b)
{
    return a->rank == b->rank && !memcmp(a->shape, b->shape, (size_t)a->rank * sizeof *a->shape);
}

bool tensor_desc_equal(const struct tensor_desc *a, const struct tensor_desc *b)
{
    bool equal = a->dtype == b->dtype && (!a->dtype || tensor_desc_shapes_equal(a, b));
    for (int i = 0; equal && a->dtype && i < a->rank; i++)
        equal = a->shape[i] <= 1 || a->strides[i] == b->strides[i];
    return equal;
}
