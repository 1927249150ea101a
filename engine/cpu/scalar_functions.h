/* The semantics of an expression's instructions on one element, for the CPU (C23) and for GPUs
 * (C++17). No input traps or has undefined behavior.
 *
 * A value is held in the low bytes of a uint64_t, as a "register": a float for float32 and the half
 * types, an int32_t for bool (0 or 1) and the integers of up to 32 bits, an int64_t or a double.
 *
 * A GPU defines SCALAR_FUNCTION and the three half-precision conversions before including this. */
#ifndef ENGINE_CPU_SCALAR_FUNCTIONS_H
#define ENGINE_CPU_SCALAR_FUNCTIONS_H

#include <math.h>
#include <string.h>

#include "engine/aux_op.h"

#ifndef SCALAR_FUNCTION
#include "engine/scalar_convert.h"
#define SCALAR_FUNCTION static inline
#define WIDEN_F16(bits) f16_to_float(bits)
#define ROUND_TO_F16(value) float_to_f16(value)
#define ROUND_TO_BF16(value) float_to_bf16(value)
#endif

#define COMPARE(function, a, b)                                                                    \
    ((function) == AUX_OP_EQUAL           ? (a) == (b)                                             \
     : (function) == AUX_OP_LESS          ? (a) < (b)                                              \
     : (function) == AUX_OP_LESS_EQUAL    ? (a) <= (b)                                             \
     : (function) == AUX_OP_GREATER       ? (a) > (b)                                              \
     : (function) == AUX_OP_GREATER_EQUAL ? (a) >= (b)                                             \
                                          : (a) != (b))

// clang-format off
#define MATH_FUNCTIONS(X)                                                                          \
    X(SQRT, sqrt) X(EXP, exp) X(EXPM1, expm1) X(LOG, log) X(LOG1P, log1p) X(ERF, erf)              \
    X(SIN, sin) X(COS, cos) X(TAN, tan) X(ASIN, asin) X(ACOS, acos) X(ATAN, atan) X(SINH, sinh)    \
    X(COSH, cosh) X(TANH, tanh) X(ASINH, asinh) X(ACOSH, acosh) X(ATANH, atanh)
// clang-format on

#define REAL float
#define TYPED(name) name##f
#include "engine/cpu/scalar_real_template.h"
#define REAL double
#define TYPED(name) name
#include "engine/cpu/scalar_real_template.h"

SCALAR_FUNCTION float register_to_float(uint64_t bits)
{
    const uint32_t low_bits = (uint32_t)bits;
    float value;
    memcpy(&value, &low_bits, sizeof value);
    return value;
}

SCALAR_FUNCTION uint32_t register_from_float(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

SCALAR_FUNCTION double register_to_double(uint64_t bits)
{
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

SCALAR_FUNCTION uint64_t register_from_double(double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

SCALAR_FUNCTION int64_t register_to_integer(int dtype, uint64_t bits)
{
    return dtype == DTYPE_I64 ? (int64_t)bits : (int32_t)bits;
}

SCALAR_FUNCTION bool is_held_as_float(int dtype)
{
    return dtype <= DTYPE_BF16;
}

/* Returns the register for the element of `dtype` in the low bytes of `bits`. For an integer type,
 * that wraps `bits` to the type. */
SCALAR_FUNCTION uint64_t widen_element(int dtype, uint64_t bits)
{
    switch (dtype) {
    case DTYPE_F16:
        return register_from_float(WIDEN_F16((uint16_t)bits));
    case DTYPE_BF16:
        return (uint32_t)bits << 16;
    case DTYPE_I8:
        return (uint32_t)(int8_t)bits;
    case DTYPE_U8:
        return (uint8_t)bits;
    case DTYPE_I16:
        return (uint32_t)(int16_t)bits;
    case DTYPE_BOOL:
        return (uint8_t)bits != 0;
    default:
        return bits;
    }
}

/* The inverse of widen_element. Rounds a half type to the nearest. */
SCALAR_FUNCTION uint64_t narrow_register(int dtype, uint64_t bits)
{
    return dtype == DTYPE_F16    ? ROUND_TO_F16(register_to_float(bits))
           : dtype == DTYPE_BF16 ? ROUND_TO_BF16(register_to_float(bits))
                                 : bits;
}

SCALAR_FUNCTION int64_t get_integer_maximum(int dtype)
{
    return dtype == DTYPE_I64   ? INT64_MAX
           : dtype == DTYPE_I32 ? INT32_MAX
           : dtype == DTYPE_I16 ? INT16_MAX
           : dtype == DTYPE_I8  ? INT8_MAX
                                : UINT8_MAX;
}

SCALAR_FUNCTION int64_t get_integer_minimum(int dtype)
{
    return dtype == DTYPE_U8 || dtype == DTYPE_BOOL ? 0 : -get_integer_maximum(dtype) - 1;
}

/* Truncates `x` toward zero, and saturates it to `dtype`. NaN becomes 0. */
SCALAR_FUNCTION int64_t saturate_to_integer(int dtype, double x)
{
    const int64_t low = get_integer_minimum(dtype), high = get_integer_maximum(dtype);
    return x >= (double)high ? high : x <= (double)low ? low : x != x ? 0 : (int64_t)x;
}

/* Rounds `x` to odd, so that rounding the result to a half type is the same as rounding `x`. */
SCALAR_FUNCTION uint32_t round_to_odd_float(double x)
{
    const float nearest = (float)x;
    const uint32_t bits = register_from_float(nearest);
    return nearest == x || x != x ? bits : (bits - (fabsf(nearest) > fabs(x))) | 1;
}

SCALAR_FUNCTION uint64_t cast_register(int from, int to, uint64_t bits)
{
    const bool is_integer = !is_held_as_float(from) && from != DTYPE_F64;
    const int64_t integer = register_to_integer(from, bits);
    if (is_held_as_float(to)) {
        if (from == DTYPE_F64)
            bits = to == DTYPE_F32 ? register_from_float((float)register_to_double(bits))
                                   : round_to_odd_float(register_to_double(bits));
        else if (is_integer)
            bits = register_from_float((float)integer);
        return widen_element(to, narrow_register(to, bits));
    }
    if (is_integer && to != DTYPE_F64)
        return to == DTYPE_BOOL ? integer != 0 : widen_element(to, (uint64_t)integer);
    const double real = is_integer          ? (double)integer
                        : from == DTYPE_F64 ? register_to_double(bits)
                                            : register_to_float(bits);
    return to == DTYPE_F64    ? register_from_double(real)
           : to == DTYPE_BOOL ? real != 0
                              : (uint64_t)saturate_to_integer(to, real);
}

/* A negative exponent truncates the exact result toward zero; a base of 0 then gives 0. */
SCALAR_FUNCTION uint64_t raise_integer(int64_t base, int64_t exponent)
{
    uint64_t result = exponent >= 0 || base == 1 || base == -1, square = (uint64_t)base;
    for (uint64_t bits = (uint64_t)exponent; bits; bits >>= 1, square *= square)
        result *= bits & 1 ? square : 1;
    return result;
}

/* Returns a result that still needs to be wrapped to `dtype`. A divisor of 0 gives 0. */
SCALAR_FUNCTION uint64_t evaluate_integer(int function, int dtype, int64_t a, int64_t b)
{
    const uint64_t x = (uint64_t)a, y = (uint64_t)b;
    switch (function) {
    case AUX_OP_ADD:
        return x + y;
    case AUX_OP_SUBTRACT:
        return x - y;
    case AUX_OP_MULTIPLY:
        return x * y;
    case AUX_OP_DIVIDE:
        return b == 0 ? 0 : b == -1 ? 0 - x : (uint64_t)(a / b);
    case AUX_OP_REMAINDER:
    case AUX_OP_MODULO:
        a = b == 0 || b == -1 ? 0 : a % b;
        return (uint64_t)(function == AUX_OP_MODULO && a && (a < 0) != (b < 0) ? a + b : a);
    case AUX_OP_MINIMUM:
        return a < b ? x : y;
    case AUX_OP_MAXIMUM:
        return a > b ? x : y;
    case AUX_OP_PRELU:
        return a < 0 ? x * y : x;
    case AUX_OP_POWER:
        return raise_integer(a, b);
    case AUX_OP_AND:
        return x & y;
    case AUX_OP_OR:
        return x | y;
    case AUX_OP_XOR:
        return x ^ y;
    case AUX_OP_NOT:
        return dtype == DTYPE_BOOL ? x ^ 1 : ~x;
    case AUX_OP_SHIFT_LEFT:
        return y < 64 ? x << y : 0;
    case AUX_OP_SHIFT_RIGHT:
        return (uint64_t)(a >> (y < 64 ? y : 63));
    case AUX_OP_NEGATE:
        return 0 - x;
    case AUX_OP_ABS:
        return a < 0 ? 0 - x : x;
    case AUX_OP_SIGN:
        return (uint64_t)(int64_t)((a > 0) - (a < 0));
    default:
        return x;
    }
}

/* Returns the result of `instruction` for the registers `a`, `b` and `c`. */
SCALAR_FUNCTION uint64_t evaluate_instruction(struct instruction instruction, uint64_t a,
                                              uint64_t b, uint64_t c)
{
    const int function = instruction.function, dtype = instruction.dtype;
    const bool is_comparison = IS_COMPARISON(function);
    const float alpha = instruction.parameter[0], beta = instruction.parameter[1];
    if (function == AUX_OP_WHERE)
        return (uint32_t)a ? b : c;
    if (function == AUX_OP_CAST)
        return cast_register(dtype, instruction.result_dtype, a);
    if (is_held_as_float(dtype)) {
        const float x = register_to_float(a), y = register_to_float(b);
        return is_comparison ? compare_realsf(function, x, y)
                             : register_from_float(
                                   function == AUX_OP_ACTIVATION
                                       ? activate_realf(instruction.activation, alpha, beta, x)
                                       : evaluate_realf(function, x, y));
    }
    if (dtype == DTYPE_F64) {
        const double x = register_to_double(a), y = register_to_double(b);
        return is_comparison ? compare_reals(function, x, y)
                             : register_from_double(
                                   function == AUX_OP_ACTIVATION
                                       ? activate_real(instruction.activation, alpha, beta, x)
                                       : evaluate_real(function, x, y));
    }
    const int64_t x = register_to_integer(dtype, a), y = register_to_integer(dtype, b);
    return is_comparison ? COMPARE(function, x, y)
                         : widen_element(dtype, evaluate_integer(function, dtype, x, y));
}

#endif
