/* Depthwise microkernels that read and write float16. */
#define Y_TYPE DTYPE_F16
#define FAMILIES(X) X(3, 1) X(5, 1) X(3, 2) X(5, 2) X(ANY, ANY)
#define REGISTER_FILTER_FAMILIES(X) X(3, 1) X(3, 2)

#include "engine/cpu/depthwise/microkernel_float.h"

const struct depthwise_kernel_set ISA_NAME(depthwise_kernels_f16) = DEPTHWISE_KERNEL_SET;
