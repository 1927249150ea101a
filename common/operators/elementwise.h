/* Elementwise operators. common/operators.h describes the columns. */
#ifndef COMMON_OPERATORS_ELEMENTWISE_H
#define COMMON_OPERATORS_ELEMENTWISE_H

#define ELEMENTWISE_OPERATORS(X)                                                                   \
    X(Abs, primitive, 1, 1, 0, "0", "")                                                            \
    X(Neg, primitive, 1, 1, 0, "0", "")                                                            \
    X(Sign, primitive, 1, 1, 0, "0", "")                                                           \
    X(Round, primitive, 1, 1, 0, "0", "")                                                          \
    X(Log, primitive, 1, 1, 0, "0", "")                                                            \
    X(Log1p, primitive, 1, 1, 0, "0", "")                                                          \
    X(Expm1, primitive, 1, 1, 0, "0", "")                                                          \
    X(Sin, primitive, 1, 1, 0, "0", "")                                                            \
    X(Cos, primitive, 1, 1, 0, "0", "")                                                            \
    X(Tan, primitive, 1, 1, 0, "0", "")                                                            \
    X(Asin, primitive, 1, 1, 0, "0", "")                                                           \
    X(Acos, primitive, 1, 1, 0, "0", "")                                                           \
    X(Atan, primitive, 1, 1, 0, "0", "")                                                           \
    X(Sinh, primitive, 1, 1, 0, "0", "")                                                           \
    X(Cosh, primitive, 1, 1, 0, "0", "")                                                           \
    X(Asinh, primitive, 1, 1, 0, "0", "")                                                          \
    X(Acosh, primitive, 1, 1, 0, "0", "")                                                          \
    X(Atanh, primitive, 1, 1, 0, "0", "")                                                          \
    X(Not, primitive, 1, 1, 0, "0", "")                                                            \
    X(BitwiseNot, primitive, 1, 1, 0, "0", "")                                                     \
    X(IsNaN, primitive, 1, 1, 0, "b", "")                                                          \
    X(Less, primitive, 2, 2, 0, "b", "")                                                           \
    X(LessOrEqual, primitive, 2, 2, 0, "b", "")                                                    \
    X(Greater, primitive, 2, 2, 0, "b", "")                                                        \
    X(GreaterOrEqual, primitive, 2, 2, 0, "b", "")                                                 \
    X(And, primitive, 2, 2, 0, "b", "")                                                            \
    X(Or, primitive, 2, 2, 0, "b", "")                                                             \
    X(Xor, primitive, 2, 2, 0, "b", "")                                                            \
    X(BitwiseAnd, primitive, 2, 2, 0, "0", "")                                                     \
    X(BitwiseOr, primitive, 2, 2, 0, "0", "")                                                      \
    X(BitwiseXor, primitive, 2, 2, 0, "0", "")                                                     \
    X(BitShift, primitive, 2, 2, 0, "0", "direction=LEFT|RIGHT")                                   \
    X(Mod, primitive, 2, 2, 0, "0", "fmod")                                                        \
    X(Pow, power, 2, 2, 0, "0", "")                                                                \
    X(IsInf, is_infinite, 1, 1, 0, "b", "detect_negative detect_positive")                         \
    X(CastLike, cast_like, 2, 2, 0, "1", "saturate round_mode")                                    \
    X(BitCast, bit_cast, 1, 1, 0, "?", "to")                                                       \
    X(Clip, clip, 1, 3, 0, "0", "min max")                                                         \
    X(Shrink, shrink, 1, 1, 0, "0", "bias lambd")                                                  \
    X(Reciprocal, formula, 1, 1, 0, "0", "")                                                       \
    X(Softplus, formula, 1, 1, 0, "0", "")                                                         \
    X(Softsign, formula, 1, 1, 0, "0", "")                                                         \
    X(Mish, formula, 1, 1, 0, "0", "")                                                             \
    X(Elu, formula, 1, 1, 0, "0", "alpha")                                                         \
    X(Celu, formula, 1, 1, 0, "0", "alpha")                                                        \
    X(Swish, formula, 1, 1, 0, "0", "alpha")                                                       \
    X(ThresholdedRelu, formula, 1, 1, 0, "0", "alpha")                                             \
    X(Selu, formula, 1, 1, 0, "0", "alpha gamma")                                                  \
    X(Gelu, formula, 1, 1, 0, "0", "approximate=none|tanh")                                        \
    X(SwiGLU, formula, 2, 2, 0, "0", "alpha")                                                      \
    X(GeGLU, formula, 2, 2, 0, "0", "approximate=none|tanh")

#endif
