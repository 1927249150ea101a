/* Describes an operand as its owner sees it: element type, shape and strides. */
#ifndef ENGINE_SHAPE_TENSOR_DESC_H
#define ENGINE_SHAPE_TENSOR_DESC_H

#include <stdint.h>

#include "common/error.h"

#define MAX_RANK 8
/* Bounds every axis size, element count and offset, so that small multiples cannot overflow. */
#define MAX_ELEMENTS (INT64_C(1) << 40)

enum dtype {
    DTYPE_NONE,
    DTYPE_F32,
    DTYPE_F16,
    DTYPE_BF16,
    DTYPE_I8,
    DTYPE_I16,
    DTYPE_I32,
    /* Only copies and graphs take these. */
    DTYPE_U8,
    DTYPE_I64,
    DTYPE_BOOL, /* one byte; any value but 0 is true */
    DTYPE_F64,
    DTYPE_COUNT
};

struct tensor_desc {
    enum dtype dtype; /* DTYPE_NONE marks an absent operand */
    int rank;
    int64_t shape[MAX_RANK];
    int64_t strides[MAX_RANK]; /* in elements; may be negative or zero */
    /* Set on a result of LAYOUT_ANY: `shape` is in NCHW order, whatever layout a job specifies. */
    bool any_layout;
};

/* A half-open range. For an operand: the bytes that it occupies, relative to its first element. */
struct span {
    int64_t begin, end;
};

/* Extends `span` by `distance`: downwards if that is negative, and otherwise upwards. */
static inline void span_extend(struct span *span, int64_t distance)
{
    *(distance < 0 ? &span->begin : &span->end) += distance;
}

/* Returns the size of one element in bytes. */
static inline int64_t dtype_get_size(enum dtype dtype)
{
    return dtype == DTYPE_F32 || dtype == DTYPE_I32                        ? 4
           : dtype == DTYPE_I8 || dtype == DTYPE_U8 || dtype == DTYPE_BOOL ? 1
           : dtype == DTYPE_I64 || dtype == DTYPE_F64                      ? 8
                                                                           : 2;
}

/* Returns whether `dtype` is an integer type or bool. */
static inline bool dtype_is_integer(enum dtype dtype)
{
    return dtype >= DTYPE_I8 && dtype != DTYPE_F64;
}

static inline bool dtype_is_half(enum dtype dtype)
{
    return dtype == DTYPE_F16 || dtype == DTYPE_BF16;
}

/* Returns NumPy's name for `dtype`, such as "float32". */
const char *dtype_get_name(enum dtype dtype);

/* Validates the untrusted type, rank and shape of `array`, then sets C-order strides. Error
 * messages call the operand `name`. */
enum convd_error tensor_desc_make_dense(struct tensor_desc *array, const char *name,
                                        struct error *error);

/* Validates an untrusted `array`, including its strides. Error messages call the operand
 * `name`. Functions that take no `error` require a validated description. */
[[nodiscard]] enum convd_error tensor_desc_check(const struct tensor_desc *array, const char *name,
                                                 struct error *error);

int64_t tensor_desc_count_elements(const struct tensor_desc *array);

/* Returns the bytes that `array` occupies, relative to its first element; empty if it has no
 * elements. */
struct span tensor_desc_get_span(const struct tensor_desc *array);

/* Returns false if each axis's stride exceeds the extent of all axes with smaller strides, which
 * proves that no two elements share an address. */
bool tensor_desc_may_overlap_itself(const struct tensor_desc *array);

bool tensor_desc_shapes_equal(const struct tensor_desc *a, const struct tensor_desc *b);

/* Returns whether `a` and `b` have the same type, shape and strides. Ignores the strides of axes
 * with at most one element. */
bool tensor_desc_equal(const struct tensor_desc *a, const struct tensor_desc *b);

struct formatted_shape {
    char text[MAX_RANK * 22 + 3];
};

/* Formats a shape for a message, such as "[1, 3, 224, 224]". */
struct formatted_shape format_shape(int rank, const int64_t *shape);

static inline struct formatted_shape tensor_desc_format_shape(const struct tensor_desc *array)
{
    return format_shape(array->rank, array->shape);
}

#endif
