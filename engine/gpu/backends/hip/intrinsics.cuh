/* The HIP implementation of the intrinsics in kernels/platform.cuh. */
#ifndef ENGINE_GPU_BACKENDS_HIP_INTRINSICS_CUH
#define ENGINE_GPU_BACKENDS_HIP_INTRINSICS_CUH

#include <hip/hip_runtime.h>

#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
#define MATRIX_CORES_POSSIBLE 1
#define HAS_MATRIX_CORES true
#else
#define MATRIX_CORES_POSSIBLE 0
#define HAS_MATRIX_CORES false
#endif

#define GRID_CONSTANT
#define TENSOR_CORES_POSSIBLE 0
/* A stream's kernels never overlap. */
#define launch_dependent_grids()
#define wait_previous_grid()

typedef float f32x4 __attribute__((ext_vector_type(4)));
typedef int32_t i32x4 __attribute__((ext_vector_type(4)));
typedef int16_t i16x4 __attribute__((ext_vector_type(4)));

#define mfma_f32(a, b, c) __builtin_amdgcn_mfma_f32_16x16x4f32(a, b, c, 0, 0, 0)
#define mfma_bf16(a, b, c) __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, 0, 0, 0)
#ifdef __gfx90a__
#define mfma_i8(a, b, c) __builtin_amdgcn_mfma_i32_16x16x16i8(a, b, c, 0, 0, 0)
#else
/* Later GPUs take eight terms from each lane, of which the last four are zero here. */
#define mfma_i8(a, b, c)                                                                           \
    __builtin_amdgcn_mfma_i32_16x16x32_i8((uint32_t)(a), (uint32_t)(b), c, 0, 0, 0)
#endif

template <class Value> DEVICE Value shuffle_xor(Value value, int lane_mask)
{
    return __shfl_xor(value, lane_mask);
}

DEVICE float widen(f16 value)
{
    return __builtin_bit_cast(_Float16, value.bits);
}

DEVICE f16 round_to_f16(float value)
{
    return {__builtin_bit_cast(uint16_t, (_Float16)value)};
}

#endif
