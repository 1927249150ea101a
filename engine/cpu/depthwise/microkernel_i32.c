/* Depthwise microkernels that read int8 and write int32. */
#define SIGNED_LANE int32_t
#define UNSIGNED_LANE uint32_t
#define load_x(source) vf_widen_to_i32((const int8_t *)(source))
#define FAMILIES(X) X(3, 1) X(3, 2) X(ANY, 1) X(ANY, ANY)
#define REGISTER_FILTER_FAMILIES(X) X(3, 1) X(3, 2)

#include "engine/cpu/depthwise/microkernel_integer.h"

const struct depthwise_kernel_set ISA_NAME(depthwise_kernels_i32) = DEPTHWISE_KERNEL_SET;
