/* The list of kernels. Each entry is a name, the type of its arguments, and the function that is
 * its body. */
#ifndef ENGINE_GPU_KERNELS_KERNEL_LIST_H
#define ENGINE_GPU_KERNELS_KERNEL_LIST_H

#include "engine/gpu/kernels/tensor_core_arguments.h"

/* One kernel for each input type, in the order of enum dtype. */
#define KERNELS_BY_TYPE(X, name, arguments, body, ...)                                             \
    X(name##_f32, arguments, body<float, __VA_ARGS__>)                                             \
    X(name##_f16, arguments, body<f16, __VA_ARGS__>)                                               \
    X(name##_bf16, arguments, body<bf16, __VA_ARGS__>)                                             \
    X(name##_i8, arguments, body<int8_t, __VA_ARGS__>)

/* A scalar kernel, followed by one that processes VECTOR_WIDTH floats per access. */
#define KERNELS_BY_WIDTH(X, name, arguments, body)                                                 \
    X(name##_scalar, arguments, body<1>)                                                           \
    X(name##_vector, arguments, body<VECTOR_WIDTH>)

#define KERNELS_BY_STRIDE(X, taps)                                                                 \
    X(depthwise_vector_##taps##_stride_1, depthwise_arguments, depthwise_vector<taps, 1>)          \
    X(depthwise_vector_##taps##_stride_2, depthwise_arguments, depthwise_vector<taps, 2>)

/* In the order of enum axis_kernel. */
#define AXIS_KERNELS(X)                                                                            \
    X(check_indices, axis_op_arguments, run_axis_op<AXIS_CHECK_INDICES>)                           \
    X(gather, axis_op_arguments, run_axis_op<AXIS_GATHER>)                                         \
    X(scatter, axis_op_arguments, run_axis_op<AXIS_SCATTER>)                                       \
    X(reduce, axis_op_arguments, run_axis_op<AXIS_REDUCE>)                                         \
    X(scan, axis_op_arguments, run_axis_op<AXIS_SCAN>)                                             \
    X(select, axis_op_arguments, run_axis_op<AXIS_SELECT>)                                         \
    X(merge, axis_op_arguments, run_axis_op<AXIS_MERGE>)                                           \
    X(search, axis_op_arguments, run_axis_op<AXIS_SEARCH>)                                         \
    X(suppress, axis_op_arguments, run_axis_op<AXIS_SUPPRESS>)

/* The kernels that every GPU supports. */
#define PORTABLE_KERNELS(X)                                                                        \
    X(naive, naive_arguments, naive)                                                               \
    X(copy, copy_arguments, copy)                                                                  \
    X(copy_bytes, copy_bytes_arguments, copy_bytes)                                                \
    X(transpose, copy_arguments, transpose)                                                        \
    KERNELS_BY_WIDTH(X, map, map_arguments, map_elements)                                          \
    KERNELS_BY_WIDTH(X, pool, aux_op_arguments, pool_pixels)                                       \
    KERNELS_BY_WIDTH(X, resample, aux_op_arguments, resample_pixels)                               \
    KERNELS_BY_WIDTH(X, rows, aux_op_arguments, reduce_rows)                                       \
    X(attention, attention_arguments, compute_attention)                                           \
    AXIS_KERNELS(X)                                                                                \
    KERNELS_BY_STRIDE(X, 3)                                                                        \
    KERNELS_BY_STRIDE(X, 5)                                                                        \
    KERNELS_BY_STRIDE(X, 7)                                                                        \
    X(dot_floats, dot_arguments, dot<float>)                                                       \
    X(dot_integers, dot_arguments, dot<uint32_t>)                                                  \
    KERNELS_BY_TYPE(X, tiled_large, implicit_gemm_arguments, implicit_gemm, LARGE_TILE)            \
    KERNELS_BY_TYPE(X, tiled_square, implicit_gemm_arguments, implicit_gemm, SQUARE_TILE)          \
    KERNELS_BY_TYPE(X, tiled_narrow, implicit_gemm_arguments, implicit_gemm, NARROW_TILE)          \
    KERNELS_BY_TYPE(X, depthwise, depthwise_arguments, depthwise, DEPTHWISE_RUN_LENGTH)            \
    KERNELS_BY_TYPE(X, depthwise_line, depthwise_arguments, depthwise_line, DEPTHWISE_RUN_LENGTH)

/* An image has the remaining kernels only if it has tensor-core instructions. */
#define PACKING_KERNELS(X)                                                                         \
    X(pack_filter_32, pack_filter_arguments, pack_filter<uint32_t>)                                \
    X(pack_filter_16, pack_filter_arguments, pack_filter<uint16_t>)                                \
    X(pack_input_32, pack_input_arguments, pack_input<uint32_t>)                                   \
    X(pack_input_16, pack_input_arguments, pack_input<uint16_t>)

/* One kernel for each precision, in the order of enum precision. The last argument of an entry is a
 * class, which also has the launch bounds. */
#define KERNELS_BY_PRECISION(X, rows, columns)                                                     \
    X(tensor_##rows##x##columns##_f32, tensor_core_arguments,                                      \
      tensor_core_gemm<PRECISION_F32, rows, columns>)                                              \
    X(tensor_##rows##x##columns##_tf32, tensor_core_arguments,                                     \
      tensor_core_gemm<PRECISION_TF32, rows, columns>)                                             \
    X(tensor_##rows##x##columns##_f16, tensor_core_arguments,                                      \
      tensor_core_gemm<PRECISION_F16, rows, columns>)                                              \
    X(tensor_##rows##x##columns##_bf16, tensor_core_arguments,                                     \
      tensor_core_gemm<PRECISION_BF16, rows, columns>)

#define TENSOR_CORE_KERNELS(X)                                                                     \
    KERNELS_BY_PRECISION(X, 128, 128)                                                              \
    KERNELS_BY_PRECISION(X, 128, 64)                                                               \
    KERNELS_BY_PRECISION(X, 64, 64)                                                                \
    KERNELS_BY_PRECISION(X, 64, 32)

#define KERNELS(X) PORTABLE_KERNELS(X) PACKING_KERNELS(X) TENSOR_CORE_KERNELS(X)

#define KERNEL_NAME(name, ...) "convd_" #name,
#define KERNEL_ID(name, ...) KERNEL_##name,
enum kernel { KERNELS(KERNEL_ID) KERNEL_COUNT };
enum {
    PORTABLE_KERNEL_COUNT = KERNEL_pack_filter_32,
    FIRST_TENSOR_CORE_KERNEL = KERNEL_tensor_128x128_f32
};

#endif
