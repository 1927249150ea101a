/* The CUDA implementation of the intrinsics in kernels/platform.cuh. */
#ifndef ENGINE_GPU_BACKENDS_CUDA_INTRINSICS_CUH
#define ENGINE_GPU_BACKENDS_CUDA_INTRINSICS_CUH

#define GRID_CONSTANT __grid_constant__

#define MATRIX_CORES_POSSIBLE 0
#define HAS_MATRIX_CORES false

#define TENSOR_CORES_POSSIBLE (__CUDA_ARCH__ >= 800)
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define WGMMA_POSSIBLE 1
#else
#define WGMMA_POSSIBLE 0
#endif
#define HAS_WGMMA WGMMA_POSSIBLE

/* The host reads this, because only the driver knows which of an image's targets it has loaded. */
extern "C" {
__device__ kernel_features convd_features = {WGMMA_POSSIBLE          ? TENSOR_CORE_WGMMA
                                             : TENSOR_CORES_POSSIBLE ? TENSOR_CORE_MMA_SYNC
                                                                     : TENSOR_CORE_NONE,
                                             __CUDA_ARCH__ >= 900};
}

/* Programmatic dependent launch: lets the stream's next kernel start before this one has ended. */
DEVICE void launch_dependent_grids()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Waits until the stream's previous kernel has completed. Must precede every access to global
 * memory. */
DEVICE void wait_previous_grid()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <class Value> DEVICE Value shuffle_xor(Value value, int lane_mask)
{
    return __shfl_xor_sync(0xffffffff, value, lane_mask);
}

DEVICE float widen(f16 value)
{
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

DEVICE f16 round_to_f16(float value)
{
    f16 narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
    return narrow;
}

#if TENSOR_CORES_POSSIBLE
#include "engine/gpu/backends/cuda/tensor_core_intrinsics.cuh"
#endif

#endif
