/* Operators that generate or rearrange elements, and products. common/operators.h describes the
 * columns. */
#ifndef COMMON_OPERATORS_TENSOR_MANIPULATION_H
#define COMMON_OPERATORS_TENSOR_MANIPULATION_H

// clang-format off
#define TENSOR_MANIPULATION_OPERATORS(X) \
    X(CenterCropPad, center_crop_pad, 2, 2, 0b10, "0", "axes") \
    X(Einsum, einsum, 1, 16, 0, "0", "equation") \
    X(EyeLike, eye_like, 1, 1, 0, "?", "dtype k") \
    X(Range, range, 3, 3, 0b111, "0", "stash_type") \
    X(ReverseSequence, reverse_sequence, 2, 2, 0, "0", "batch_axis time_axis") \
    X(Tile, tile, 2, 2, 0b10, "0", "") \
    X(Trilu, trilu, 1, 2, 0, "0", "upper")
// clang-format on

#endif
