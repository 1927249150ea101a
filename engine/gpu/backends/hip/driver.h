/* The HIP-specific definitions for backends/cuda_hip.c. */
#ifndef ENGINE_GPU_BACKENDS_HIP_DRIVER_H
#define ENGINE_GPU_BACKENDS_HIP_DRIVER_H

#include <hip/hip_runtime_api.h>

#define API(name) hip##name
#define DRIVER_LIBRARIES nullptr
/* HIP's header marks graphs as beta, and does not say that they capture module launches. */
#define DRIVER_SUPPORTS_REPLAY false

typedef hipModule_t driver_module;
typedef hipFunction_t driver_kernel;
typedef hipDeviceProp_t driver_properties;

#define driver_load_module hipModuleLoadData
#define driver_unload_module hipModuleUnload
#define driver_get_kernel(kernel, module, name, ...) hipModuleGetFunction(kernel, module, name)
#define driver_get_features(module, features) hipSuccess
#define driver_allocate_pinned(host, bytes) hipHostMalloc(host, bytes, hipHostMallocPortable)
#define driver_free_pinned hipHostFree

static inline hipError_t driver_complete_properties(int, const driver_properties *device,
                                                    struct gpu_properties *properties)
{
    properties->bytes_per_ns = get_bandwidth(device->memoryClockRate, device->memoryBusWidth);
    return hipSuccess;
}

/* HIP's header marks `kernelParams` as unimplemented, so the arguments are passed as one buffer. */
static inline hipError_t driver_launch(driver_kernel kernel, const struct launch_config *config,
                                       const struct kernel_features *, hipStream_t stream,
                                       void *arguments, size_t size)
{
    void *extra[] = {HIP_LAUNCH_PARAM_BUFFER_POINTER, arguments, HIP_LAUNCH_PARAM_BUFFER_SIZE,
                     &size, HIP_LAUNCH_PARAM_END};
    return hipModuleLaunchKernel(kernel, (unsigned)config->block_count, 1, 1,
                                 (unsigned)config->thread_count, 1, 1,
                                 (unsigned)config->shared_bytes, stream, nullptr, extra);
}

/* With a wave size of 32, HIP reports each pair of compute units as one multiprocessor. */
static inline int driver_get_cores_per_multiprocessor(const driver_properties *device)
{
    return device->warpSize == 32 ? 128 : 64;
}

static inline bool driver_error_is_sticky(hipError_t error)
{
    return error == hipErrorECCNotCorrectable || error == hipErrorIllegalAddress ||
           error == hipErrorLaunchTimeOut || error == hipErrorContextIsDestroyed ||
           error == hipErrorAssert || error == hipErrorLaunchFailure;
}

#endif
