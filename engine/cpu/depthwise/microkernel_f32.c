/* Depthwise microkernels for float32. */
#define Y_TYPE DTYPE_F32
#define SCATTER_FAMILIES(X, taps)                                                                  \
    X(taps, SCATTER_FROM_LAST_TAP) X(taps, SCATTER_FROM_PENULTIMATE_TAP)
#define FAMILIES(X)                                                                                \
    SCATTER_FAMILIES(X, 2)                                                                         \
    SCATTER_FAMILIES(X, 3)                                                                         \
    SCATTER_FAMILIES(X, 4)                                                                         \
    SCATTER_FAMILIES(X, 5)                                                                         \
    X(1, 1) X(2, 1) X(3, 1) X(5, 1) X(7, 1) X(3, 2) X(5, 2) X(ANY, 1) X(ANY, 2) X(ANY, ANY)
#define REGISTER_FILTER_FAMILIES(X) X(3, 1) X(3, 2)

#include "engine/cpu/depthwise/microkernel_float.h"

const struct depthwise_kernel_set ISA_NAME(depthwise_kernels_f32) = DEPTHWISE_KERNEL_SET;
