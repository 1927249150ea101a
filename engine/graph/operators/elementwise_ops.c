/* Lowers the elementwise operators of common/operators/elementwise.h. */
#include <math.h>

#include "engine/graph/lowering/emit.h"

enum type_constraint { TYPES_NUMERIC, TYPES_FLOAT, TYPES_INTEGER, TYPES_BOOL };

/* The operators that are one instruction. */
static const struct primitive {
    enum aux_op_function function;
    enum type_constraint types;
} primitives[OPERATOR_COUNT] = {
    [OPERATOR_Abs] = {AUX_OP_ABS, TYPES_NUMERIC},
    [OPERATOR_Neg] = {AUX_OP_NEGATE, TYPES_NUMERIC},
    [OPERATOR_Sign] = {AUX_OP_SIGN, TYPES_NUMERIC},
    [OPERATOR_Round] = {AUX_OP_ROUND, TYPES_FLOAT},
    [OPERATOR_Log] = {AUX_OP_LOG, TYPES_FLOAT},
    [OPERATOR_Log1p] = {AUX_OP_LOG1P, TYPES_FLOAT},
    [OPERATOR_Expm1] = {AUX_OP_EXPM1, TYPES_FLOAT},
    [OPERATOR_Sin] = {AUX_OP_SIN, TYPES_FLOAT},
    [OPERATOR_Cos] = {AUX_OP_COS, TYPES_FLOAT},
    [OPERATOR_Tan] = {AUX_OP_TAN, TYPES_FLOAT},
    [OPERATOR_Asin] = {AUX_OP_ASIN, TYPES_FLOAT},
    [OPERATOR_Acos] = {AUX_OP_ACOS, TYPES_FLOAT},
    [OPERATOR_Atan] = {AUX_OP_ATAN, TYPES_FLOAT},
    [OPERATOR_Sinh] = {AUX_OP_SINH, TYPES_FLOAT},
    [OPERATOR_Cosh] = {AUX_OP_COSH, TYPES_FLOAT},
    [OPERATOR_Asinh] = {AUX_OP_ASINH, TYPES_FLOAT},
    [OPERATOR_Acosh] = {AUX_OP_ACOSH, TYPES_FLOAT},
    [OPERATOR_Atanh] = {AUX_OP_ATANH, TYPES_FLOAT},
    [OPERATOR_IsNaN] = {AUX_OP_IS_NAN, TYPES_FLOAT},
    [OPERATOR_Less] = {AUX_OP_LESS, TYPES_NUMERIC},
    [OPERATOR_LessOrEqual] = {AUX_OP_LESS_EQUAL, TYPES_NUMERIC},
    [OPERATOR_Greater] = {AUX_OP_GREATER, TYPES_NUMERIC},
    [OPERATOR_GreaterOrEqual] = {AUX_OP_GREATER_EQUAL, TYPES_NUMERIC},
    [OPERATOR_Not] = {AUX_OP_NOT, TYPES_BOOL},
    [OPERATOR_And] = {AUX_OP_AND, TYPES_BOOL},
    [OPERATOR_Or] = {AUX_OP_OR, TYPES_BOOL},
    [OPERATOR_Xor] = {AUX_OP_XOR, TYPES_BOOL},
    [OPERATOR_BitwiseNot] = {AUX_OP_NOT, TYPES_INTEGER},
    [OPERATOR_BitwiseAnd] = {AUX_OP_AND, TYPES_INTEGER},
    [OPERATOR_BitwiseOr] = {AUX_OP_OR, TYPES_INTEGER},
    [OPERATOR_BitwiseXor] = {AUX_OP_XOR, TYPES_INTEGER},
    [OPERATOR_BitShift] = {AUX_OP_SHIFT_LEFT, TYPES_INTEGER},
    [OPERATOR_Mod] = {AUX_OP_MODULO, TYPES_NUMERIC},
};

/* Returns the type of the inputs from `first` up to `end`, which must be one of `types`. */
static enum dtype check_input_type(struct lowering *lowering, int first, int end,
                                   enum type_constraint types)
{
    static const char *const descriptions[] = {"a numeric type", "a floating-point type",
                                               "an integer type", "the type bool"};
    const enum dtype dtype = get_common_type(lowering, first, end);
    const enum type_constraint actual = dtype == DTYPE_BOOL       ? TYPES_BOOL
                                        : dtype_is_integer(dtype) ? TYPES_INTEGER
                                                                  : TYPES_FLOAT;
    if (types == TYPES_NUMERIC ? actual == TYPES_BOOL : actual != types)
        FAIL_LOWERING(lowering, "input %d is %s, but must have %s", first, dtype_get_name(dtype),
                      descriptions[types]);
    return dtype;
}

struct value lower_primitive(struct lowering *lowering)
{
    const enum operator_id id = lowering->node->operator_id;
    enum aux_op_function function = primitives[id].function;
    if (id == OPERATOR_BitShift && !node_find_attribute(lowering->node, "direction"))
        FAIL_LOWERING(lowering, "the attribute direction is missing; it must be LEFT or RIGHT");
    if (attribute_equals(lowering, "direction", "RIGHT"))
        function = AUX_OP_SHIFT_RIGHT;
    if (get_integer_attribute(lowering, "fmod", 0))
        function = AUX_OP_REMAINDER;
    const enum dtype dtype = check_input_type(lowering, 0, 2, primitives[id].types);
    const struct value a = get_input_as(lowering, 0, dtype), b = get_input_as(lowering, 1, dtype);
    return move_to_node_output(lowering, b.array.dtype ? emit_binary(lowering, function, a, b)
                                                       : emit_unary(lowering, function, a));
}

/* Returns whether `operand` is one known number that does not add axes to `x`. */
static bool is_known_scalar(const struct lowering *lowering, const struct value *operand,
                            const struct value *x)
{
    return is_known(lowering, operand) && tensor_desc_count_elements(&operand->array) == 1 &&
           operand->array.rank <= x->array.rank;
}

/* Computes pow(x, 0.5), which unlike sqrt(x) is +inf for -inf and +0 for -0. */
static struct value emit_square_root_power(struct lowering *lowering, struct value x)
{
    const struct value is_infinite = emit_with_scalar(lowering, AUX_OP_EQUAL, x, -INFINITY);
    const struct value root = emit_unary(lowering, AUX_OP_SQRT, x);
    return emit_unary(lowering, AUX_OP_ABS, emit_where(lowering, is_infinite, x, root));
}

static struct value emit_reciprocal(struct lowering *lowering, struct value x)
{
    return emit_binary(lowering, AUX_OP_DIVIDE, emit_scalar(lowering, x.array.dtype, 1), x);
}

/* `x` and `y` have one type. Common constant exponents become SIMD instructions. */
static struct value emit_power(struct lowering *lowering, struct value x, struct value y)
{
    const double exponent = is_known_scalar(lowering, &y, &x) && !dtype_is_integer(x.array.dtype)
                                ? get_known_number(lowering, &y, 0)
                                : 0;
    if (fabs(exponent) == 0.5 || fabs(exponent) == 1) {
        x = fabs(exponent) == 1 ? x : emit_square_root_power(lowering, x);
        return exponent < 0 ? emit_reciprocal(lowering, x) : x;
    }
    if (fabs(exponent) != 2 && fabs(exponent) != 3 && fabs(exponent) != 4)
        return emit_binary(lowering, AUX_OP_POWER, x, y);
    x = exponent < 0 ? emit_reciprocal(lowering, x) : x;
    const struct value square = emit_binary(lowering, AUX_OP_MULTIPLY, x, x);
    return fabs(exponent) == 2
               ? square
               : emit_binary(lowering, AUX_OP_MULTIPLY, square, fabs(exponent) == 3 ? x : square);
}

struct value lower_power(struct lowering *lowering)
{
    const enum dtype base = check_input_type(lowering, 0, 1, TYPES_NUMERIC),
                     exponent = check_input_type(lowering, 1, 2, TYPES_NUMERIC);
    /* A type that holds both operands; float32 holds the integer exponents up to 2^24. */
    const enum dtype dtype = base == exponent                                       ? base
                             : dtype_is_integer(base) && dtype_is_integer(exponent) ? DTYPE_I64
                             : dtype_is_integer(base) || base == DTYPE_F64 || exponent == DTYPE_F64
                                 ? DTYPE_F64
                                 : DTYPE_F32;
    const struct value x = cast_input(lowering, 0, dtype), y = cast_input(lowering, 1, dtype);
    return move_to_node_output(lowering, emit_cast(lowering, emit_power(lowering, x, y), base));
}

struct value lower_is_infinite(struct lowering *lowering)
{
    struct value x = get_float_input(lowering, 0);
    const bool detects_negative = get_integer_attribute(lowering, "detect_negative", 1),
               detects_positive = get_integer_attribute(lowering, "detect_positive", 1);
    if (detects_negative && detects_positive)
        x = emit_unary(lowering, AUX_OP_ABS, x);
    /* Nothing equals NaN. */
    return emit_with_scalar(lowering, AUX_OP_EQUAL, x,
                            detects_positive   ? INFINITY
                            : detects_negative ? -INFINITY
                                               : NAN);
}

struct value lower_cast_like(struct lowering *lowering)
{
    return move_to_node_output(lowering,
                               cast_input(lowering, 0, get_input(lowering, 1).array.dtype));
}

struct value lower_bit_cast(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0);
    const int64_t to = get_integer_attribute(lowering, "to", 0);
    const enum dtype dtype = (enum dtype)dtype_from_onnx(to);
    if (!dtype || dtype_get_size(dtype) != dtype_get_size(x.array.dtype))
        FAIL_LOWERING(lowering,
                      "the attribute to is %" PRId64
                      ", but must be the ONNX code of a supported type with the size of %s",
                      to, dtype_get_name(x.array.dtype));
    x.array.dtype = dtype;
    x.producer_node = NO_NODE;
    return x;
}

/* Returns Clip's bound in input `index`, or before opset 11 in the attribute `name`. */
static struct value get_clip_bound(struct lowering *lowering, int index, const char *name,
                                   enum dtype dtype)
{
    if (!node_find_attribute(lowering->node, name))
        return get_input_as(lowering, index, dtype);
    return emit_cast(
        lowering, emit_scalar(lowering, DTYPE_F32, get_float_attribute(lowering, name, 0)), dtype);
}

/* Returns the value of `bound`: `default_value` if it is absent, and NaN if it is not known. */
static float read_clip_bound(const struct lowering *lowering, const struct value *bound,
                             const struct value *x, float default_value)
{
    return !bound->array.dtype                   ? default_value
           : is_known_scalar(lowering, bound, x) ? (float)get_known_number(lowering, bound, 0)
                                                 : NAN;
}

struct value lower_clip(struct lowering *lowering)
{
    const enum dtype dtype = check_input_type(lowering, 0, 3, TYPES_NUMERIC);
    struct value x = get_input_as(lowering, 0, dtype);
    const struct value low = get_clip_bound(lowering, 1, "min", dtype),
                       high = get_clip_bound(lowering, 2, "max", dtype);
    const struct activation clamp = {ACTIVATION_CLAMP,
                                     read_clip_bound(lowering, &low, &x, -INFINITY),
                                     read_clip_bound(lowering, &high, &x, INFINITY)};
    /* An activation can join a convolution. */
    if (dtype <= DTYPE_BF16 && clamp.alpha <= clamp.beta)
        return move_to_node_output(lowering, emit_activation(lowering, clamp, x));
    x = low.array.dtype ? emit_binary(lowering, AUX_OP_MAXIMUM, x, low) : x;
    x = high.array.dtype ? emit_binary(lowering, AUX_OP_MINIMUM, x, high) : x;
    return move_to_node_output(lowering, x);
}

struct value lower_shrink(struct lowering *lowering)
{
    const enum dtype dtype = check_input_type(lowering, 0, 1, TYPES_NUMERIC);
    const float bias = get_float_attribute(lowering, "bias", 0),
                threshold = get_float_attribute(lowering, "lambd", 0.5F);
    const struct value x =
        emit_cast(lowering, get_input(lowering, 0), dtype <= DTYPE_BF16 ? DTYPE_F32 : DTYPE_F64);
    struct value y = emit_scalar(lowering, x.array.dtype, 0);
    for (int sign = 1; sign >= -1; sign -= 2) {
        const struct value is_outside = emit_with_scalar(
            lowering, sign > 0 ? AUX_OP_GREATER : AUX_OP_LESS, x, (double)sign * threshold);
        y = emit_where(lowering, is_outside,
                       emit_with_scalar(lowering, AUX_OP_SUBTRACT, x, (double)sign * bias), y);
    }
    return move_to_node_output(lowering, emit_cast(lowering, y, dtype));
}

static struct value emit_scaled(struct lowering *lowering, struct value x, double factor)
{
    return factor == 1 ? x : emit_with_scalar(lowering, AUX_OP_MULTIPLY, x, factor);
}

/* Computes `x` where it is positive, and alpha * (exp(exponent) - 1) elsewhere. */
static struct value emit_elu(struct lowering *lowering, struct value x, struct value exponent,
                             float alpha)
{
    const struct value negative =
        emit_scaled(lowering, emit_unary(lowering, AUX_OP_EXPM1, exponent), alpha);
    return emit_where(lowering, emit_with_scalar(lowering, AUX_OP_GREATER, x, 0), x, negative);
}

/* Computes log(1 + exp(x)) as max(x, 0) + log(1 + exp(-|x|)), which cannot overflow. */
static struct value emit_softplus(struct lowering *lowering, struct value x)
{
    struct value y = emit_unary(lowering, AUX_OP_NEGATE, emit_unary(lowering, AUX_OP_ABS, x));
    y = emit_unary(lowering, AUX_OP_LOG1P, emit_unary(lowering, AUX_OP_EXP, y));
    return emit_binary(lowering, AUX_OP_ADD, y, emit_with_scalar(lowering, AUX_OP_MAXIMUM, x, 0));
}

/* Computes x * sigmoid(gate). */
static struct value emit_gated(struct lowering *lowering, struct value x, struct value gate)
{
    return emit_binary(
        lowering, AUX_OP_MULTIPLY, x,
        emit_activation(lowering, (struct activation){.kind = ACTIVATION_SIGMOID}, gate));
}

static struct value emit_gelu(struct lowering *lowering, struct value x)
{
    if (!attribute_equals(lowering, "approximate", "tanh"))
        return emit_activation(lowering, (struct activation){.kind = ACTIVATION_GELU}, x);
    /* (1 + tanh(u)) / 2 is sigmoid(2 u). */
    const double slope = 2 * sqrt(2 / M_PI);
    struct value gate =
        emit_scaled(lowering, emit_binary(lowering, AUX_OP_MULTIPLY, x, x), 0.044715 * slope);
    gate = emit_with_scalar(lowering, AUX_OP_ADD, gate, slope);
    return emit_gated(lowering, x, emit_binary(lowering, AUX_OP_MULTIPLY, gate, x));
}

static struct value emit_formula(struct lowering *lowering, enum operator_id id, struct value x,
                                 float alpha)
{
    switch (id) {
    case OPERATOR_Reciprocal:
        return emit_reciprocal(lowering, x);
    case OPERATOR_Elu:
        return emit_elu(lowering, x, x, alpha);
    case OPERATOR_Celu:
        return emit_elu(lowering, x, emit_with_scalar(lowering, AUX_OP_DIVIDE, x, alpha), alpha);
    case OPERATOR_Selu:
        return emit_scaled(lowering, emit_elu(lowering, x, x, alpha),
                           get_float_attribute(lowering, "gamma", 1.05070102F));
    case OPERATOR_Softplus:
        return emit_softplus(lowering, x);
    case OPERATOR_Softsign:
        return emit_binary(
            lowering, AUX_OP_DIVIDE, x,
            emit_with_scalar(lowering, AUX_OP_ADD, emit_unary(lowering, AUX_OP_ABS, x), 1));
    case OPERATOR_Mish:
        return emit_binary(lowering, AUX_OP_MULTIPLY, x,
                           emit_unary(lowering, AUX_OP_TANH, emit_softplus(lowering, x)));
    case OPERATOR_ThresholdedRelu:
        return emit_where(lowering, emit_with_scalar(lowering, AUX_OP_GREATER, x, alpha), x,
                          emit_scalar(lowering, x.array.dtype, 0));
    case OPERATOR_Swish:
    case OPERATOR_SwiGLU:
        return alpha == 1
                   ? emit_activation(lowering, (struct activation){.kind = ACTIVATION_SILU}, x)
                   : emit_gated(lowering, x, emit_scaled(lowering, x, alpha));
    default:
        return emit_gelu(lowering, x);
    }
}

/* Lowers an activation that is a formula of floating-point instructions, and its gated form. */
struct value lower_formula(struct lowering *lowering)
{
    const enum operator_id id = lowering->node->operator_id;
    const float alpha =
        get_float_attribute(lowering, "alpha", id == OPERATOR_Selu ? 1.67326319F : 1);
    const struct value x = get_float_input(lowering, 0),
                       factor = get_input_as(lowering, 1, x.array.dtype);
    /* Exact GELU has no constants that need float32, and a cast would keep it out of a matmul. */
    const bool is_one_instruction =
        id == OPERATOR_Gelu && !attribute_equals(lowering, "approximate", "tanh");
    struct value y =
        emit_formula(lowering, id, is_one_instruction ? x : widen_half(lowering, x), alpha);
    if (factor.array.dtype) {
        if (!tensor_desc_shapes_equal(&x.array, &factor.array))
            FAIL_LOWERING(lowering, "A has shape %s and B has shape %s, but they must be equal",
                          tensor_desc_format_shape(&x.array).text,
                          tensor_desc_format_shape(&factor.array).text);
        y = emit_binary(lowering, AUX_OP_MULTIPLY, y, widen_half(lowering, factor));
    }
    return move_to_node_output(lowering, emit_cast(lowering, y, x.array.dtype));
}
