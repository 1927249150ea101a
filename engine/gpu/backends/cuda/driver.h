/* The CUDA-specific definitions for backends/cuda_hip.c. */
#ifndef ENGINE_GPU_BACKENDS_CUDA_DRIVER_H
#define ENGINE_GPU_BACKENDS_CUDA_DRIVER_H

#include <cuda_runtime_api.h>

#define API(name) cuda##name
#define DRIVER_LIBRARIES "cudnn", "cublaslt"
#define DRIVER_SUPPORTS_REPLAY true

typedef cudaLibrary_t driver_module;
typedef cudaKernel_t driver_kernel;
typedef struct cudaDeviceProp driver_properties;

#define driver_load_module(module, image)                                                          \
    cudaLibraryLoadData(module, image, nullptr, nullptr, 0, nullptr, nullptr, 0)
#define driver_unload_module cudaLibraryUnload
#define driver_allocate_pinned(host, bytes) cudaHostAlloc(host, bytes, cudaHostAllocPortable)
#define driver_free_pinned cudaFreeHost

static inline cudaError_t driver_get_features(driver_module module,
                                              struct kernel_features *features)
{
    void *address;
    cudaError_t error = cudaLibraryGetGlobal(&address, nullptr, module, "convd_features");
    return error ? error : cudaMemcpy(features, address, sizeof *features, cudaMemcpyDeviceToHost);
}

/* Returns the dense TF32 multiply-adds per cycle of one multiprocessor, from NVIDIA's data sheets.
 * Except on Hopper, these are the rates of mma.sync. */
static inline int get_tensor_core_rate(const driver_properties *device, enum tensor_core_isa isa)
{
    int capability = device->major * 10 + device->minor;
    if (isa != TENSOR_CORE_MMA_SYNC)
        return isa == TENSOR_CORE_WGMMA ? 1024 : 0;
    return capability == 80 || device->major == 9 || device->major == 10 ? 512 : 128;
}

static inline cudaError_t driver_complete_properties(int index, const driver_properties *device,
                                                     struct gpu_properties *properties)
{
    int memory_khz = 0;
    cudaError_t error = cudaDeviceGetAttribute(&memory_khz, cudaDevAttrMemoryClockRate, index);
    properties->bytes_per_ns = get_bandwidth(memory_khz, device->memoryBusWidth);
    properties->shared_bytes = (int)device->sharedMemPerBlockOptin;
    properties->tensor_core_rate =
        get_tensor_core_rate(device, properties->features.tensor_core_isa);
    return error;
}

/* Looks up kernel `name`. Querying its attributes loads it now, so that a GPU without matching code
 * fails to open, and no job waits for JIT compilation. */
static inline cudaError_t driver_get_kernel(driver_kernel *kernel, driver_module module,
                                            const char *name, int max_shared_bytes,
                                            int device_index)
{
    struct cudaFuncAttributes attributes;
    cudaError_t error = cudaLibraryGetKernel(kernel, module, name);
    if (!error && max_shared_bytes)
        error = cudaKernelSetAttributeForDevice(
            *kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, max_shared_bytes, device_index);
    return error ? error : cudaFuncGetAttributes(&attributes, *kernel);
}

static inline cudaError_t driver_launch(driver_kernel kernel, const struct launch_config *config,
                                        const struct kernel_features *features, cudaStream_t stream,
                                        void *arguments, size_t)
{
    cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                   .val.programmaticStreamSerializationAllowed = 1};
    cudaLaunchConfig_t launch = {.gridDim = {(unsigned)config->block_count, 1, 1},
                                 .blockDim = {(unsigned)config->thread_count, 1, 1},
                                 .dynamicSmemBytes = (size_t)config->shared_bytes,
                                 .stream = stream,
                                 .attrs = &overlap,
                                 .numAttrs = features->has_dependent_launch};
    return cudaLaunchKernelExC(&launch, kernel, &arguments);
}

static inline int driver_get_cores_per_multiprocessor(const driver_properties *device)
{
    return device->major * 10 + device->minor <= 80 ? 64 : 128;
}

/* Returns whether `error` corrupts the context. Uses numbers, because older toolkits lack some of
 * the names. */
static inline bool driver_error_is_sticky(cudaError_t error)
{
    static const int sticky[] = {214, 220, 226, 700, 702, 710, 714, 715,
                                 716, 717, 718, 719, 721, 810, 911};
    for (size_t i = 0; i < sizeof sticky / sizeof sticky[0]; i++)
        if ((int)error == sticky[i])
            return true;
    return false;
}

#endif
