/* Compiles the GPU kernels as host code, and lists their entry points in the order of enum
 * kernel. */
#include "engine/gpu/kernels/kernels.cu"

#define KERNEL_ENTRY(name, arguments, ...)                                                         \
    [](const void *bytes) { convd_##name(*(const arguments *)bytes); },

emulated_kernel *const emulated_kernels[] = {KERNELS(KERNEL_ENTRY)};
