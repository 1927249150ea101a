/* Selects the macros and intrinsics that differ between CUDA, HIP and the emulator. */
#ifndef ENGINE_GPU_KERNELS_PLATFORM_CUH
#define ENGINE_GPU_KERNELS_PLATFORM_CUH

#include <math.h>
#include <stdint.h>

#include "engine/gpu/kernels/tensor_core_arguments.h"

struct f16 {
    uint16_t bits;
};

struct bf16 {
    uint16_t bits;
};

/* COUNT adjacent elements, moved by one memory access. */
template <class Element, int COUNT> struct alignas(sizeof(Element) * COUNT) vector_of {
    Element element[COUNT];
};

#if defined(__HIPCC__) || defined(__CUDACC__)
#define DEVICE __device__ __forceinline__
#define DEVICE_OUT_OF_LINE static __device__ __attribute__((noinline))
/* Takes the maximum block size, and optionally the minimum number of blocks on a multiprocessor. */
#define KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__)
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
/* A kernel has one shared variable at most. */
#define SHARED(type, name) __shared__ type name
#endif

#if defined(__HIPCC__)
#include "engine/gpu/backends/hip/intrinsics.cuh"
#elif defined(__CUDACC__)
#include "engine/gpu/backends/cuda/intrinsics.cuh"
#else
#include "engine/gpu/backends/emulator/intrinsics.cuh"
#endif

#endif
