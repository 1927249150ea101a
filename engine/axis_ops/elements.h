/* Loads, stores and combines the elements of lines, in the common subset of C and C++. The file
 * that includes this one first defines:
 *
 *   AXIS_FUNCTION                       the specifiers of an inline function
 *   load_half(dtype, bits)              converts float16 or bfloat16 to float
 *   round_to_half(dtype, value)         the inverse
 *   store_first_fault(address, fault)   stores an int64 that other threads may store too, if it is
 *                                       still 0 */
#ifndef ENGINE_AXIS_OPS_ELEMENTS_H
#define ENGINE_AXIS_OPS_ELEMENTS_H

#include <math.h>
#include <string.h>

#include "engine/axis_ops/loops.h"

#define ELEMENT(type, line, index) (*(type *)((line).data + (index) * (line).stride))

/* `integer` is valid only for an integer type. */
struct number {
    double real;
    int64_t integer;
};

AXIS_FUNCTION int64_t get_smaller(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

AXIS_FUNCTION struct number make_real(double real)
{
    const struct number number = {real, 0};
    return number;
}

AXIS_FUNCTION struct number make_integer(int64_t integer)
{
    const struct number number = {(double)integer, integer};
    return number;
}

AXIS_FUNCTION bool has_integers(struct line line)
{
    return line.dtype >= DTYPE_I8 && line.dtype != DTYPE_F64;
}

AXIS_FUNCTION struct number read_number(struct line line, int64_t index)
{
    if (line.dtype == DTYPE_F32)
        return make_real(ELEMENT(float, line, index));
    switch (line.dtype) {
    case DTYPE_F64:
        return make_real(ELEMENT(double, line, index));
    case DTYPE_I64:
        return make_integer(ELEMENT(int64_t, line, index));
    case DTYPE_I32:
        return make_integer(ELEMENT(int32_t, line, index));
    case DTYPE_I16:
        return make_integer(ELEMENT(int16_t, line, index));
    case DTYPE_I8:
        return make_integer(ELEMENT(int8_t, line, index));
    case DTYPE_U8:
        return make_integer(ELEMENT(uint8_t, line, index));
    case DTYPE_BOOL:
        return make_integer(ELEMENT(uint8_t, line, index) != 0);
    default:
        return make_real(load_half(line.dtype, ELEMENT(uint16_t, line, index)));
    }
}

/* An integer type gets the low bits of `number.integer`, and any other type `number.real`. */
AXIS_FUNCTION void write_number(struct line line, int64_t index, struct number number)
{
    if (line.dtype == DTYPE_F32)
        ELEMENT(float, line, index) = (float)number.real;
    else if (line.dtype == DTYPE_I64)
        ELEMENT(int64_t, line, index) = number.integer;
    else if (line.dtype == DTYPE_F64)
        ELEMENT(double, line, index) = number.real;
    else if (line.dtype == DTYPE_I32)
        ELEMENT(int32_t, line, index) = (int32_t)number.integer;
    else if (line.dtype == DTYPE_I16)
        ELEMENT(int16_t, line, index) = (int16_t)number.integer;
    else if (has_integers(line))
        ELEMENT(uint8_t, line, index) =
            (uint8_t)(line.dtype == DTYPE_BOOL ? number.integer != 0 : number.integer);
    else
        ELEMENT(uint16_t, line, index) = round_to_half(line.dtype, (float)number.real);
}

/* Copies the bits of an element between lines of one type. */
AXIS_FUNCTION void copy_element(struct line to, int64_t to_index, struct line from, int64_t index)
{
    if (to.dtype == DTYPE_F32 || to.dtype == DTYPE_I32)
        ELEMENT(uint32_t, to, to_index) = ELEMENT(uint32_t, from, index);
    else if (to.dtype == DTYPE_I64 || to.dtype == DTYPE_F64)
        ELEMENT(uint64_t, to, to_index) = ELEMENT(uint64_t, from, index);
    else if (to.dtype == DTYPE_I8 || to.dtype == DTYPE_U8 || to.dtype == DTYPE_BOOL)
        ELEMENT(uint8_t, to, to_index) = ELEMENT(uint8_t, from, index);
    else
        ELEMENT(uint16_t, to, to_index) = ELEMENT(uint16_t, from, index);
}

AXIS_FUNCTION int64_t combine_integers(enum combiner combiner, int64_t a, int64_t b)
{
    if (combiner == COMBINER_SUM)
        return (int64_t)((uint64_t)a + (uint64_t)b);
    if (combiner == COMBINER_PRODUCT)
        return (int64_t)((uint64_t)a * (uint64_t)b);
    return (a < b) == (combiner == COMBINER_MINIMUM) ? a : b;
}

AXIS_FUNCTION double combine_reals(enum combiner combiner, double a, double b)
{
    if (combiner == COMBINER_SUM)
        return a + b;
    if (combiner == COMBINER_PRODUCT)
        return a * b;
    if (combiner == COMBINER_MINIMUM)
        return b < a || b != b ? b : a;
    const double maximum = b > a || b != b ? b : a;
    if (combiner == COMBINER_MAXIMUM || !(fabs(maximum) < INFINITY))
        return maximum;
    return maximum + log1p(exp(-fabs(a - b)));
}

AXIS_FUNCTION struct number combine_numbers(struct axis_op op, enum combiner combiner,
                                            struct number a, struct number b)
{
    return op.uses_integers ? make_integer(combine_integers(combiner, a.integer, b.integer))
                            : make_real(combine_reals(combiner, a.real, b.real));
}

/* Returns a key for an element, such that larger keys come first in the sort of `op`. */
AXIS_FUNCTION int64_t load_sort_key(struct axis_op op, struct line line, int64_t index)
{
    const struct number number = read_number(line, index);
    int64_t key = number.integer;
    if (!has_integers(line)) {
        if (number.real != number.real) // NOLINT(misc-redundant-expression)
            return op.is_ascending && !op.puts_nan_first ? INT64_MIN : INT64_MAX;
        memcpy(&key, &number.real, sizeof key);
        key = key < 0 ? -(key & INT64_MAX) : key;
    }
    return op.is_ascending ? ~key : key;
}

#endif
