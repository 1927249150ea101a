/* Gathers, scatters and selection. common/operators.h describes the columns.
 *
 * The two padded operators stand for those whose output's shape depends on data. Their first output
 * has the largest possible shape, and their second, of shape [1], is the count of valid entries:
 *
 * NonZeroPadded            [rank of x, elements of x], of which `count` columns are valid
 * NonMaxSuppressionPadded  [batches * classes * min(boxes, max_output_boxes_per_class), 3], of
 * which `count` rows are valid */
#ifndef COMMON_OPERATORS_INDEXING_H
#define COMMON_OPERATORS_INDEXING_H

#define INDEXING_OPERATORS(X)                                                                      \
    X(GatherElements, gather_elements, 2, 2, 0, "0", "axis")                                       \
    X(GatherND, gather_nd, 2, 2, 0, "0", "batch_dims")                                             \
    X(NonMaxSuppressionPadded, non_max_suppression, 2, 5, 1 << 2, "ll", "center_point_box")        \
    X(NonZeroPadded, non_zero, 1, 1, 0, "ll", "")                                                  \
    X(OneHot, one_hot, 3, 3, 1 << 1, "2", "axis")                                                  \
    X(Scatter, scatter_elements, 3, 3, 0, "0", "axis")                                             \
    X(ScatterElements, scatter_elements, 3, 3, 0, "0", "axis reduction=none|add|mul|max|min|mean") \
    X(ScatterND, scatter_nd, 3, 3, 0, "0", "reduction=none|add|mul|max|min|mean")                  \
    X(TensorScatter, tensor_scatter, 2, 3, 0, "0", "axis mode=linear|circular")                    \
    X(TopK, top_k, 1, 2, 1 << 1, "0l", "axis k largest sorted")

#endif
