/* A caching allocator of device memory, for tensors and workspaces. A job releases its blocks only
 * after its stream has finished with them, so any stream may reuse a free block immediately. All
 * functions are thread-safe. */
#ifndef ENGINE_GPU_MEMORY_ALLOCATOR_H
#define ENGINE_GPU_MEMORY_ALLOCATOR_H

#include <pthread.h>

#include "engine/device.h"
#include "engine/size_class_pool.h"

struct gpu;

struct gpu_pool {
    pthread_mutex_t lock;
    int64_t used_bytes;
    struct size_class_pool free_blocks;
};

/* Initializes `pool`, which must not move afterwards. */
void gpu_pool_init(struct gpu_pool *pool);

/* Returns `bytes` bytes of device memory, or NULL if the GPU's limit or its driver refuses them. */
[[nodiscard]] void *gpu_pool_allocate(struct gpu *gpu, int64_t bytes);
/* Returns `memory` to the pool. `bytes` is the size that was passed to gpu_pool_allocate. */
void gpu_pool_release(struct gpu *gpu, void *memory, int64_t bytes);
/* Returns all pooled blocks to the driver. */
void gpu_pool_trim(struct gpu *gpu);
struct device_usage gpu_pool_get_usage(struct gpu *gpu);

#endif
