/* Pooling and resampling. common/operators.h describes the columns. */
#ifndef COMMON_OPERATORS_SPATIAL_H
#define COMMON_OPERATORS_SPATIAL_H

// clang-format off
#define SPATIAL_OPERATORS(X) \
    X(AffineGrid, affine_grid, 2, 2, 0b10, "0", "align_corners") \
    X(GridSample, grid_sample, 2, 2, 0, "0", \
      "align_corners mode=linear|bilinear|nearest|cubic|bicubic " \
      "padding_mode=zeros|border|reflection") \
    X(Resize, onnx_resize, 1, 4, 0b1110, "0", \
      "antialias axes cubic_coeff_a exclude_outside extrapolation_value " \
      "mode=nearest|linear|cubic keep_aspect_ratio_policy=stretch|not_larger|not_smaller " \
      "nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil " \
      "coordinate_transformation_mode=half_pixel|pytorch_half_pixel|align_corners|asymmetric|" \
      "half_pixel_symmetric|tf_crop_and_resize|tf_half_pixel_for_nn")
// clang-format on

#endif
