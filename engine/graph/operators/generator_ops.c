/* Lowers the operators that compute elements from their positions. */
#include <math.h>

#include "engine/graph/lowering/emit.h"

struct value lower_range(struct lowering *lowering)
{
    static const char *const names[] = {"start", "limit", "delta"};
    enum dtype dtype = get_common_type(lowering, 0, 3);
    double bounds[3];
    for (int i = 0; i < 3; i++) {
        struct number_list numbers = read_numbers(lowering, i, names[i]);
        if (numbers.count != 1)
            FAIL_LOWERING(lowering, "%s has %d elements, but must have one", names[i],
                          numbers.count);
        bounds[i] = numbers.values[0];
    }
    double count = ceil((bounds[1] - bounds[0]) / bounds[2]);
    if (!bounds[2] || !(count <= (double)MAX_ELEMENTS) ||
        (dtype == DTYPE_I64 && fmax(fabs(bounds[0]), fabs(bounds[1])) > 0x1p53))
        FAIL_LOWERING(lowering,
                      "start, limit and delta are %g, %g and %g, but delta must be nonzero, "
                      "integers at most 2^53, and the count at most 2^40",
                      bounds[0], bounds[1], bounds[2]);
    enum dtype sum_dtype = dtype_is_half(dtype) ? DTYPE_F32 : dtype;
    struct value range =
        emit_cast(lowering, emit_iota(lowering, (int64_t)fmax(count, 0)), sum_dtype);
    if (bounds[2] != 1)
        range = emit_with_scalar(lowering, AUX_OP_MULTIPLY, range, bounds[2]);
    if (bounds[0])
        range = emit_with_scalar(lowering, AUX_OP_ADD, range, bounds[0]);
    return emit_cast(lowering, range, dtype);
}

/* Returns the int64 matrix of column index minus row index, for the last two axes of `array`. */
static struct value emit_diagonal_indices(struct lowering *lowering,
                                          const struct tensor_desc *array)
{
    if (array->rank < 2)
        FAIL_LOWERING(lowering, "x has %d axes, but needs at least 2", array->rank);
    struct value rows =
        insert_axis(lowering, emit_iota(lowering, array->shape[array->rank - 2]), 1);
    return emit_binary(lowering, AUX_OP_SUBTRACT,
                       emit_iota(lowering, array->shape[array->rank - 1]), rows);
}

struct value lower_trilu(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0);
    struct value k =
        has_input(lowering, 1)
            ? emit_reshape(lowering, get_input_as(lowering, 1, DTYPE_I64), (struct tensor_desc){})
            : emit_scalar(lowering, DTYPE_I64, 0);
    struct value is_retained = emit_binary(
        lowering,
        get_integer_attribute(lowering, "upper", 1) ? AUX_OP_GREATER_EQUAL : AUX_OP_LESS_EQUAL,
        emit_diagonal_indices(lowering, &x.array), k);
    return emit_where(lowering, is_retained, x, emit_scalar(lowering, x.array.dtype, 0));
}

struct value lower_eye_like(struct lowering *lowering)
{
    const struct tensor_desc x = get_input(lowering, 0).array;
    if (x.rank != 2)
        FAIL_LOWERING(lowering, "x has %d axes, but needs 2", x.rank);
    struct value is_diagonal =
        emit_with_scalar(lowering, AUX_OP_EQUAL, emit_diagonal_indices(lowering, &x),
                         (double)get_integer_attribute(lowering, "k", 0));
    return emit_cast(lowering, is_diagonal, get_type_attribute(lowering, "dtype", x.dtype));
}
