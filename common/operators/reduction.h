/* Reductions, scans and normalizations. common/operators.h describes the columns. */
#ifndef COMMON_OPERATORS_REDUCTION_H
#define COMMON_OPERATORS_REDUCTION_H

#define REDUCTION_OPERATORS(X)                                                                     \
    X(ArgMax, arg_extremum, 1, 1, 0, "l", "axis keepdims select_last_index")                       \
    X(ArgMin, arg_extremum, 1, 1, 0, "l", "axis keepdims select_last_index")                       \
    X(BatchNormalization, batch_normalization, 5, 5, 0, "0",                                       \
      "epsilon momentum spatial training_mode")                                                    \
    X(CumProd, scan, 2, 2, 1 << 1, "0", "exclusive reverse")                                       \
    X(CumSum, scan, 2, 2, 1 << 1, "0", "exclusive reverse")                                        \
    X(GlobalLpPool, global_lp_pool, 1, 1, 0, "0", "p")                                             \
    X(GlobalMaxPool, global_max_pool, 1, 1, 0, "0", "")                                            \
    X(GroupNormalization, group_normalization, 3, 3, 0, "0", "epsilon num_groups stash_type")      \
    X(Hardmax, softmax_variant, 1, 1, 0, "0", "axis")                                              \
    X(InstanceNormalization, group_normalization, 3, 3, 0, "0", "epsilon")                         \
    X(LRN, lrn, 1, 1, 0, "0", "alpha beta bias size")                                              \
    X(LayerNormalization, layer_normalization, 2, 3, 0, "0ff", "axis epsilon stash_type")          \
    X(LogCumSumExp, scan, 1, 1, 0, "0", "axis")                                                    \
    X(LogSoftmax, softmax_variant, 1, 1, 0, "0", "axis")                                           \
    X(LpNormalization, lp_normalization, 1, 1, 0, "0", "axis p")                                   \
    X(MeanVarianceNormalization, mean_variance_normalization, 1, 1, 0, "0", "axes epsilon")        \
    X(RMSNormalization, rms_normalization, 2, 2, 0, "1", "axis epsilon stash_type")                \
    X(ReduceL1, reduce, 1, 2, 1 << 1, "0", "axes keepdims noop_with_empty_axes")                   \
    X(ReduceL2, reduce, 1, 2, 1 << 1, "0", "axes keepdims noop_with_empty_axes")                   \
    X(ReduceLogSum, reduce, 1, 2, 1 << 1, "0", "axes keepdims noop_with_empty_axes")               \
    X(ReduceLogSumExp, reduce, 1, 2, 1 << 1, "0", "axes keepdims noop_with_empty_axes")            \
    X(ReduceMax, reduce, 1, 2, 1 << 1, "0", "axes keepdims noop_with_empty_axes")                  \
    X(ReduceMin, reduce, 1, 2, 1 << 1, "0", "axes keepdims noop_with_empty_axes")                  \
    X(ReduceProd, reduce, 1, 2, 1 << 1, "0", "axes keepdims noop_with_empty_axes")                 \
    X(ReduceSum, reduce, 1, 2, 1 << 1, "0", "axes keepdims noop_with_empty_axes")                  \
    X(ReduceSumSquare, reduce, 1, 2, 1 << 1, "0", "axes keepdims noop_with_empty_axes")

#endif
