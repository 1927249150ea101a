/* Describes the auxiliary operators: those of a graph other than convolution, matmul and copy. A
 * device has one implementation of each kind, so there is no search. All operands are non-empty
 * float32 without blocked axes. */
#ifndef ENGINE_AUX_OP_H
#define ENGINE_AUX_OP_H

#include "engine/attention.h"
#include "engine/axis_ops/axis_op.h"
#include "engine/expression.h"

enum aux_op_kind {
    /* OUT = expression(A, B, BIAS, RESIDUAL), whose inputs fill the first slots. Operands have any
     * types, and one shape of two or more axes; OUT's last axis has its smallest stride. */
    AUX_OP_ELEMENTWISE,
    /* Pools activations with contiguous channels. Windows are positioned as in a convolution. */
    AUX_OP_POOL,
    /* Resizes activations with contiguous channels. B holds a struct resample_entry for each output
     * position on D, then on H, then on W. */
    AUX_OP_RESAMPLE,
    /* A and OUT are matrices with contiguous rows. A layer norm may have a row of scales in B and a
     * row of biases in BIAS. */
    AUX_OP_ROW_REDUCTION,
    AUX_OP_ATTENTION, /* see engine/attention.h */
    AUX_OP_AXIS,      /* see engine/axis_ops/axis_op.h */
};

enum aux_op_function {
    /* The instructions of an expression, as engine/cpu/scalar_functions.h defines them. */
    AUX_OP_ADD,
    AUX_OP_SUBTRACT,
    AUX_OP_MULTIPLY,
    AUX_OP_DIVIDE,
    AUX_OP_MINIMUM,
    AUX_OP_MAXIMUM, /* also a pool; minimum and maximum propagate NaN */
    AUX_OP_PRELU,   /* a * b where a is negative, and a elsewhere */
    AUX_OP_POWER,
    AUX_OP_REMAINDER, /* has the sign of the dividend */
    AUX_OP_MODULO,    /* has the sign of the divisor */
    AUX_OP_EQUAL,
    AUX_OP_NOT_EQUAL,
    AUX_OP_LESS,
    AUX_OP_LESS_EQUAL,
    AUX_OP_GREATER,
    AUX_OP_GREATER_EQUAL,
    AUX_OP_AND, /* the logical functions are bitwise for integers */
    AUX_OP_OR,
    AUX_OP_XOR,
    AUX_OP_SHIFT_LEFT,
    AUX_OP_SHIFT_RIGHT,
    AUX_OP_WHERE, /* a ? b : c */
    /* The unary ones. */
    AUX_OP_IDENTITY,
    AUX_OP_CAST,
    AUX_OP_ACTIVATION,
    AUX_OP_NOT,
    AUX_OP_IS_NAN, /* emit_unary turns it into a comparison */
    AUX_OP_ABS,
    AUX_OP_NEGATE,
    AUX_OP_SIGN,
    AUX_OP_FLOOR,
    AUX_OP_CEIL,
    AUX_OP_ROUND, /* to even */
    /* The unary ones that need a floating-point type. */
    AUX_OP_SQRT,
    AUX_OP_EXP,
    AUX_OP_EXPM1,
    AUX_OP_LOG,
    AUX_OP_LOG1P,
    AUX_OP_ERF,
    AUX_OP_SIN,
    AUX_OP_COS,
    AUX_OP_TAN,
    AUX_OP_ASIN,
    AUX_OP_ACOS,
    AUX_OP_ATAN,
    AUX_OP_SINH,
    AUX_OP_COSH,
    AUX_OP_TANH,
    AUX_OP_ASINH,
    AUX_OP_ACOSH,
    AUX_OP_ATANH,
    /* Pools and row reductions. */
    AUX_OP_MEAN,
    AUX_OP_MEAN_WITH_PADDING,
    AUX_OP_LAYER_NORM, /* alpha is added to the variance */
    AUX_OP_RMS_NORM,   /* a layer norm that takes the mean as 0 */
    AUX_OP_SOFTMAX,
    AUX_OP_LOG_SOFTMAX,
};

/* A row reduction may also be AUX_OP_ADD or AUX_OP_MAXIMUM. */
#define ROW_HAS_ONE_OUTPUT(function) ((function) < AUX_OP_LAYER_NORM)
#define ROW_NEEDS_MAXIMUM(function)                                                                \
    ((function) == AUX_OP_MAXIMUM || (function) == AUX_OP_SOFTMAX ||                               \
     (function) == AUX_OP_LOG_SOFTMAX)

/* Complements a problem of OP_AUX, which has the views and a pool's geometry. */
struct aux_op {
    enum aux_op_kind kind;
    enum aux_op_function function;
    float alpha, beta;
    int64_t window[SPATIAL_RANK], pad_after[SPATIAL_RANK];
    struct axis_op axis_op;
    struct attention_settings attention;
    struct expression expression;
};

/* Interpolates between the inputs at `low` and `low + 1`; `weight` is that of the second. If it is
 * 0, the second is not read. */
struct resample_entry {
    int32_t low;
    float weight;
};

struct plan;
struct solver;

struct aux_op_backend {
    const struct solver *solver; /* provides the plans' name and state size */
    void (*build)(struct plan *plan, const struct aux_op *aux_op);
    /* Optional: called from a task; waits for the work that earlier tasks have enqueued. */
    void (*wait)(void *context);
};

#endif
