#include "engine/cpu/ops/vector_instructions.h"

#include "engine/cpu/ops/aux_ops.h"
#include "engine/cpu/scalar_functions.h"
#include "engine/cpu/simd/load_store.h"

constexpr float LN2_HIGH = 0.693359375F;
constexpr float LN2_LOW = -2.12194440e-4F;

/* `magnitude` must not have its sign bit set. */
KERNEL vf vf_with_sign(vf magnitude, vf sign)
{
    return (vf)((vi)magnitude | ((vi)sign & INT32_MIN));
}

/* Rounds halves to even. From 2^23 on, every float is an integer. */
KERNEL vf vf_round(vf x)
{
    const vf magnitude = vf_abs(x);
    return vf_select(magnitude < 0x1p23F, vf_with_sign(magnitude + 0x1p23F - 0x1p23F, x), x);
}

KERNEL vf vf_floor(vf x)
{
    const vf rounded = vf_round(x);
    return vf_select(rounded > x, rounded - 1, rounded);
}

/* Computes 2^n times a series for e^r, with |r| <= ln(2) / 2. 2^n is applied as two factors, so
 * that the result overflows and underflows correctly. */
KERNEL vf vf_exp(vf x)
{
    static const float series[] = {1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24,
                                   1.0F / 6,    0.5F,       1,          1};
    const float rounding_constant = 0x1.8p23F, min_input = -104;
    const vf exponent = vf_clamp(x, min_input, 89),
             shifted = vf_fma(exponent, vf_splat(1.44269504F), vf_splat(rounding_constant)),
             n = shifted - rounding_constant,
             r = vf_fma(n, vf_splat(-LN2_LOW), vf_fma(n, vf_splat(-LN2_HIGH), exponent));
    const vu power = (vu)shifted - (vu)vf_splat(rounding_constant), half = (vu)((vi)power >> 1);
    /* An exact zero avoids the slow path that some processors take on underflow. */
    return vf_polynomial(r, series, 8) * (vf)((half + 127) << 23) *
           (vf)((power - half + 127) << 23 & ~(vu)(x < min_input));
}

KERNEL vf vf_expm1(vf x)
{
    static const float series[] = {1.0F / 40320, 1.0F / 5040, 1.0F / 720, 1.0F / 120,
                                   1.0F / 24,    1.0F / 6,    0.5F,       1};
    return vf_select(vf_abs(x) < 0.5F, x * vf_polynomial(x, series, 8), vf_exp(x) - 1);
}

/* Splits x into 2^n times m, with m within a factor of sqrt(2) of 1. Then log(m) is
 * 2 atanh((m - 1) / (m + 1)). */
KERNEL vf vf_log(vf x)
{
    static const float series[] = {2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3, 2};
    const vi is_subnormal = x < 0x1p-126F;
    const vu bits = (vu)vf_select(is_subnormal, x * 0x1p23F, x);
    const vi exponent = (vi)(bits - (vu)vf_splat(0.70710678F)) >> 23;
    const vf m = (vf)(bits - ((vu)exponent << 23)), s = (m - 1) / (m + 1),
             n = __builtin_convertvector(exponent - (is_subnormal & 23), vf);
    const vf result = vf_fma(n, vf_splat(LN2_HIGH),
                             vf_fma(n, vf_splat(LN2_LOW), s * vf_polynomial(s * s, series, 5)));
    return vf_select(x > 0, vf_select(x < INFINITY, result, x),
                     vf_select(x == 0, vf_splat(-INFINITY), vf_splat(NAN)));
}

/* The second factor cancels the rounding error of 1 + x. */
KERNEL vf vf_log1p(vf x)
{
    const vf sum = 1 + x;
    return vf_select((sum == 1) | (x == INFINITY), x, vf_log(sum) * (x / (sum - 1)));
}

/* Uses the Taylor series near 0, and elsewhere erf(a / sqrt(2)) = 1 + 2 GELU(-a) / a. */
KERNEL vf vf_erf(vf x)
{
    static const float series[] = {-1.0F / 75600, 1.0F / 9360, -1.0F / 1320, 1.0F / 216,
                                   -1.0F / 42,    1.0F / 10,   -1.0F / 3,    1};
    const vf magnitude = vf_abs(x), a = vf_clamp(magnitude, 0.5F, 5) * 1.41421356F;
    return vf_select(magnitude < 0.75F, x * 1.12837917F * vf_polynomial(x * x, series, 8),
                     vf_with_sign(vf_abs(1 + 2 * vf_gelu(-a) / a), x));
}

/* The vector form of saturate_to_integer, for a type whose range is from `low` to `high`. */
KERNEL vi vf_saturate(vf x, float low, float high)
{
    const vf clamped = vf_clamp((vf)((vi)x & (x == x)), low, high); // NOLINT(misc-redundant-*)
    const vi overflows = clamped >= 0x1p31F;
    return __builtin_convertvector((vf)((vi)clamped & ~overflows), vi) | (overflows & INT32_MAX);
}

KERNEL vf vf_round_to_half(enum dtype dtype, vf x)
{
    const vf narrow = lanes_narrow(dtype, x);
    return lanes_load_full(dtype, &narrow);
}

/* The state of a loop over vectors. An operand's step is 0 or LANES. */
struct vector_loop {
    const float *a, *b, *c;
    int64_t a_step, b_step, c_step;
    float *result, *end;
};

/* Stores `expression` of the vectors a, b and c for each iteration of `loop`, and returns true. */
#define RETURN_MAPPED(expression)                                                                  \
    do {                                                                                           \
        for (; loop.result < loop.end; loop.result += LANES, loop.a += loop.a_step,                \
                                       loop.b += loop.b_step, loop.c += loop.c_step) {             \
            [[maybe_unused]] const vf a = vf_load(loop.a), b = vf_load(loop.b),                    \
                                      c = vf_load(loop.c);                                         \
            vf_store(loop.result, (vf)(expression));                                               \
        }                                                                                          \
        return true;                                                                               \
    } while (false)

#define COMPARISON_CASES(type)                                                                     \
    case AUX_OP_EQUAL:                                                                             \
        RETURN_MAPPED(-((type)a == (type)b));                                                      \
    case AUX_OP_NOT_EQUAL:                                                                         \
        RETURN_MAPPED(-((type)a != (type)b));                                                      \
    case AUX_OP_LESS:                                                                              \
        RETURN_MAPPED(-((type)a < (type)b));                                                       \
    case AUX_OP_LESS_EQUAL:                                                                        \
        RETURN_MAPPED(-((type)a <= (type)b));                                                      \
    case AUX_OP_GREATER:                                                                           \
        RETURN_MAPPED(-((type)a > (type)b));                                                       \
    case AUX_OP_GREATER_EQUAL:                                                                     \
        RETURN_MAPPED(-((type)a >= (type)b))

KERNEL bool map_activation(const struct instruction *instruction, struct vector_loop loop)
{
    const struct activation activation = {instruction->activation, instruction->parameter[0],
                                          instruction->parameter[1]};
    switch (activation.kind) {
    case ACTIVATION_RELU:
        RETURN_MAPPED(vf_max(vf_splat(0), a));
    case ACTIVATION_SIGMOID:
        RETURN_MAPPED(vf_sigmoid(a));
    case ACTIVATION_SILU:
        RETURN_MAPPED(a * vf_sigmoid(a));
    case ACTIVATION_GELU:
        RETURN_MAPPED(vf_gelu(a));
    default:
        RETURN_MAPPED(vf_activate(&activation, a));
    }
}

KERNEL bool map_floats(const struct instruction *instruction, struct vector_loop loop)
{
    switch (instruction->function) {
        COMPARISON_CASES(vf);
    case AUX_OP_ADD:
        RETURN_MAPPED(a + b);
    case AUX_OP_SUBTRACT:
        RETURN_MAPPED(a - b);
    case AUX_OP_MULTIPLY:
        if (instruction->operand_count == 2)
            RETURN_MAPPED(a * b);
        if (instruction->activation)
            RETURN_MAPPED(vf_max(vf_splat(0), a * b + c));
        RETURN_MAPPED(a * b + c);
    case AUX_OP_DIVIDE:
        RETURN_MAPPED(a / b);
    case AUX_OP_MINIMUM:
        RETURN_MAPPED(-vf_max_propagate_nan(-a, -b));
    case AUX_OP_MAXIMUM:
        RETURN_MAPPED(vf_max_propagate_nan(a, b));
    case AUX_OP_PRELU:
        RETURN_MAPPED(vf_select(a < 0, a * b, a));
    case AUX_OP_NEGATE:
        RETURN_MAPPED(-a);
    case AUX_OP_ABS:
        RETURN_MAPPED(vf_abs(a));
    case AUX_OP_FLOOR:
        RETURN_MAPPED(vf_floor(a));
    case AUX_OP_CEIL:
        RETURN_MAPPED(-vf_floor(-a));
    case AUX_OP_ROUND:
        RETURN_MAPPED(vf_round(a));
    case AUX_OP_SQRT:
        RETURN_MAPPED(vf_sqrt(a));
    case AUX_OP_EXP:
        RETURN_MAPPED(vf_exp(a));
    case AUX_OP_EXPM1:
        RETURN_MAPPED(vf_expm1(a));
    case AUX_OP_LOG:
        RETURN_MAPPED(vf_log(a));
    case AUX_OP_LOG1P:
        RETURN_MAPPED(vf_log1p(a));
    case AUX_OP_TANH:
        RETURN_MAPPED(vf_tanh(a));
    case AUX_OP_ERF:
        RETURN_MAPPED(vf_erf(a));
    case AUX_OP_ACTIVATION:
        return map_activation(instruction, loop);
    default:
        return false;
    }
}

/* Wraps each lane to the integer type `dtype`, which is not bool. */
KERNEL vi vi_wrap(enum dtype dtype, vu x)
{
    const int unused_bits = 32 - 8 * (int)dtype_get_size(dtype);
    return (vi)(x << unused_bits) >> unused_bits & (dtype == DTYPE_U8 ? UINT8_MAX : -1);
}

KERNEL bool map_integers(const struct instruction *instruction, struct vector_loop loop)
{
    const enum dtype dtype = instruction->dtype;
    const int32_t all_ones = dtype == DTYPE_BOOL ? 1 : dtype == DTYPE_U8 ? UINT8_MAX : -1;
    switch (instruction->function) {
        COMPARISON_CASES(vi);
    case AUX_OP_AND:
        RETURN_MAPPED((vi)a & (vi)b);
    case AUX_OP_OR:
        RETURN_MAPPED((vi)a | (vi)b);
    case AUX_OP_XOR:
        RETURN_MAPPED((vi)a ^ (vi)b);
    case AUX_OP_NOT:
        RETURN_MAPPED((vi)a ^ all_ones);
    case AUX_OP_MINIMUM:
        RETURN_MAPPED(vf_select((vi)a < (vi)b, a, b));
    case AUX_OP_MAXIMUM:
        RETURN_MAPPED(vf_select((vi)a > (vi)b, a, b));
    default:
        break;
    }
    switch (dtype == DTYPE_BOOL ? AUX_OP_IDENTITY : instruction->function) {
    case AUX_OP_ADD:
        RETURN_MAPPED(vi_wrap(dtype, (vu)a + (vu)b));
    case AUX_OP_SUBTRACT:
        RETURN_MAPPED(vi_wrap(dtype, (vu)a - (vu)b));
    case AUX_OP_MULTIPLY:
        RETURN_MAPPED(vi_wrap(dtype, (vu)a * (vu)b));
    default:
        return false;
    }
}

KERNEL bool map_cast(enum dtype from, enum dtype to, struct vector_loop loop)
{
    if (!is_held_as_float(from)) {
        if (to == DTYPE_F32)
            RETURN_MAPPED(__builtin_convertvector((vi)a, vf));
        if (is_held_as_float(to))
            RETURN_MAPPED(vf_round_to_half(to == DTYPE_F16 ? DTYPE_F16 : DTYPE_BF16,
                                           __builtin_convertvector((vi)a, vf)));
        if (to == DTYPE_BOOL)
            RETURN_MAPPED(-((vi)a != 0));
        RETURN_MAPPED(vi_wrap(to, (vu)a));
    }
    const float low = (float)get_integer_minimum(to), high = (float)get_integer_maximum(to);
    switch (to) {
    case DTYPE_F32:
        RETURN_MAPPED(a);
    case DTYPE_F16:
        RETURN_MAPPED(vf_round_to_half(DTYPE_F16, a));
    case DTYPE_BF16:
        RETURN_MAPPED(vf_round_to_half(DTYPE_BF16, a));
    case DTYPE_BOOL:
        RETURN_MAPPED(-(a != 0));
    default:
        RETURN_MAPPED(vf_saturate(a, low, high));
    }
}

bool evaluate_vectors(const struct instruction *instruction,
                      const struct register_array operands[MAX_INSTRUCTION_OPERANDS],
                      float *results, int64_t vector_count)
{
    struct vector_loop loop = {.a = operands[0].data,
                               .b = operands[1].data,
                               .c = operands[2].data,
                               .a_step = operands[0].is_uniform ? 0 : LANES,
                               .b_step = operands[1].is_uniform ? 0 : LANES,
                               .c_step = operands[2].is_uniform ? 0 : LANES,
                               .result = results,
                               .end = results + vector_count * LANES};
    if (get_register_size(instruction->dtype) == 8 ||
        get_register_size(instruction->result_dtype) == 8)
        return false;
    if (instruction->function == AUX_OP_WHERE)
        RETURN_MAPPED(vf_select((vi)a != 0, b, c));
    if (instruction->function == AUX_OP_IDENTITY)
        RETURN_MAPPED(a);
    if (instruction->function == AUX_OP_CAST)
        return map_cast(instruction->dtype, instruction->result_dtype, loop);
    return is_held_as_float(instruction->dtype) ? map_floats(instruction, loop)
                                                : map_integers(instruction, loop);
}
