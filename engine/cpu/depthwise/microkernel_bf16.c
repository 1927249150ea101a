#define Y_TYPE DTYPE_BF16
#define FAMILIES(X) X(3, 1) X(5, 1) X(3, 2) X(5, 2) X(ANY, ANY)
#define ROLLS(X) X(3, 1) X(3, 2)

#include "engine/cpu/depthwise/microkernel_float.h"

const struct strip_set ISA_NAME(strips_bf16) = STRIP_SET;
