/* Depthwise microkernels that read int8 and write int16. */
#define SIGNED_LANE int16_t
#define UNSIGNED_LANE uint16_t
#define load_x(source) vf_widen_to_i16((const int8_t *)(source))
#define FAMILIES(X) X(2, 1) X(3, 1) X(5, 1) X(2, 2) X(3, 2) X(5, 2) X(ANY, 1) X(ANY, ANY)
#define REGISTER_FILTER_FAMILIES(X) X(3, 1) X(3, 2) X(2, 1)

#include "engine/cpu/depthwise/microkernel_integer.h"

const struct depthwise_kernel_set ISA_NAME(depthwise_kernels_i16) = DEPTHWISE_KERNEL_SET;
