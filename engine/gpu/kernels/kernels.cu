/* Defines every kernel's entry point. nvcc, hipcc and the emulator's compiler each compile this
 * file. */
#include "engine/gpu/kernels/attention.cuh"
#include "engine/gpu/kernels/aux_ops.cuh"
#include "engine/gpu/kernels/axis_ops.cuh"
#include "engine/gpu/kernels/copy.cuh"
#include "engine/gpu/kernels/depthwise.cuh"
#include "engine/gpu/kernels/dot.cuh"
#include "engine/gpu/kernels/elementwise.cuh"
#include "engine/gpu/kernels/implicit_gemm.cuh"
#include "engine/gpu/kernels/kernel_list.h"
#include "engine/gpu/kernels/naive.cuh"
#include "engine/gpu/kernels/rows.cuh"

#define DEFINE_KERNEL(name, arguments, ...)                                                        \
    KERNEL(BLOCK_THREADS) void convd_##name(const GRID_CONSTANT arguments args)                    \
    {                                                                                              \
        launch_dependent_grids();                                                                  \
        wait_previous_grid();                                                                      \
        __VA_ARGS__(args);                                                                         \
    }

PORTABLE_KERNELS(DEFINE_KERNEL)

#if TENSOR_CORES_POSSIBLE
#include "engine/gpu/kernels/tensor_core.cuh"
#include "engine/gpu/kernels/tensor_core_packing.cuh"

#define DEFINE_TENSOR_CORE_KERNEL(name, arguments, ...)                                            \
    KERNEL((__VA_ARGS__::THREADS), (__VA_ARGS__::BLOCKS_PER_SM))                                   \
    void convd_##name(const GRID_CONSTANT arguments args)                                          \
    {                                                                                              \
        __VA_ARGS__::run(args);                                                                    \
    }

PACKING_KERNELS(DEFINE_KERNEL)
TENSOR_CORE_KERNELS(DEFINE_TENSOR_CORE_KERNEL)
#endif
