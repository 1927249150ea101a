/* The floating-point functions of scalar_functions.h, which includes this file for float and for
 * double. REAL is the type, and TYPED(name) appends the suffix that <math.h> uses for it. */

SCALAR_FUNCTION REAL TYPED(clamp_real)(REAL x, REAL low, REAL high)
{
    return x < low ? low : x > high ? high : x;
}

SCALAR_FUNCTION REAL TYPED(activate_real)(int kind, REAL alpha, REAL beta, REAL x)
{
    switch (kind) {
    case ACTIVATION_RELU:
        return x < 0 ? 0 : x;
    case ACTIVATION_CLAMP:
        return TYPED(clamp_real)(x, alpha, beta);
    case ACTIVATION_LEAKY_RELU:
        return x < 0 ? alpha * x : x;
    case ACTIVATION_SIGMOID:
        return 1 / (1 + TYPED(exp)(-x));
    case ACTIVATION_SILU:
        return x / (1 + TYPED(exp)(-x));
    case ACTIVATION_HARD_SWISH:
        return x * (TYPED(clamp_real)(x + 3, 0, 6) / 6);
    case ACTIVATION_GELU:
        return x / 2 * TYPED(erfc)(-x * (REAL){M_SQRT1_2});
    default:
        return x;
    }
}

SCALAR_FUNCTION bool TYPED(compare_reals)(int function, REAL a, REAL b)
{
    return COMPARE(function, a, b);
}

SCALAR_FUNCTION REAL TYPED(evaluate_real)(int function, REAL a, REAL b)
{
    switch (function) {
    case AUX_OP_ADD:
        return a + b;
    case AUX_OP_SUBTRACT:
        return a - b;
    case AUX_OP_MULTIPLY:
        return a * b;
    case AUX_OP_DIVIDE:
        return a / b;
    case AUX_OP_MINIMUM:
        return a < b || a != a ? a : b;
    case AUX_OP_MAXIMUM:
        return a > b || a != a ? a : b;
    case AUX_OP_PRELU:
        return a < 0 ? a * b : a;
    case AUX_OP_POWER:
        return TYPED(pow)(a, b);
    case AUX_OP_REMAINDER:
        return TYPED(fmod)(a, b);
    case AUX_OP_MODULO:
        a = TYPED(fmod)(a, b);
        return a == 0 ? TYPED(copysign)(a, b) : (a < 0) != (b < 0) ? a + b : a;
    case AUX_OP_NEGATE:
        return -a;
    case AUX_OP_ABS:
        return TYPED(fabs)(a);
    case AUX_OP_SIGN:
        return a > 0 ? 1 : a < 0 ? -1 : a == 0 ? 0 : a;
    case AUX_OP_FLOOR:
        return TYPED(floor)(a);
    case AUX_OP_CEIL:
        return TYPED(ceil)(a);
    case AUX_OP_ROUND:
        return TYPED(rint)(a);
#define MATH_CASE(id, name)                                                                        \
    case AUX_OP_##id:                                                                              \
        return TYPED(name)(a);
        MATH_FUNCTIONS(MATH_CASE)
#undef MATH_CASE
    default:
        return a;
    }
}

#undef REAL
#undef TYPED
