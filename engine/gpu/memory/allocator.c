#include "engine/gpu/memory/allocator.h"

#include <stdlib.h>

#include "engine/gpu/device_internal.h"

/* Eight size classes for each power of two. */
constexpr int SIZE_CLASS_BITS = 3;

/* The host cannot write links into device memory, so each free block has a node in host memory. */
struct free_block {
    struct pool_entry entry;
    void *memory;
};

void gpu_pool_init(struct gpu_pool *pool)
{
    *pool = (struct gpu_pool){.lock = PTHREAD_MUTEX_INITIALIZER,
                              .free_blocks =
                                  SIZE_CLASS_POOL_INITIALIZER(pool->free_blocks, SIZE_CLASS_BITS)};
}

/* Frees the node of `entry`, which has left the pool, and returns its device memory. */
static void *unwrap_block(struct pool_entry *entry)
{
    struct free_block *node = (struct free_block *)entry;
    void *memory = node->memory;
    free(node);
    return memory;
}

/* Returns false if the pool is empty. Calls the driver, which is slow, without the lock. */
static bool evict_largest_block(struct gpu *gpu)
{
    pthread_mutex_lock(&gpu->pool.lock);
    struct pool_entry *entry = size_class_pool_remove_largest(&gpu->pool.free_blocks);
    pthread_mutex_unlock(&gpu->pool.lock);
    if (!entry)
        return false;
    gpu->runtime->free(gpu->driver_context, unwrap_block(entry));
    return true;
}

static bool is_over_limit(struct gpu *gpu)
{
    struct device_usage usage = gpu_pool_get_usage(gpu);
    return usage.used_bytes + usage.pooled_bytes > gpu->device.memory_bytes;
}

/* Allocates `bytes` that the caller has added to `used_bytes`, and subtracts them on failure. */
static void *allocate_from_driver(struct gpu *gpu, int64_t bytes)
{
    while (is_over_limit(gpu) && evict_largest_block(gpu))
        continue;
    /* Other processes may have allocated memory that was free when the GPU was opened. */
    void *block;
    struct error error;
    do {
        error.code = CONVD_OK;
        if (gpu_check_status(gpu, gpu->runtime->allocate(gpu->driver_context, bytes, &block),
                             "allocating", &error))
            return block;
    } while (error.code == CONVD_OUT_OF_MEMORY && evict_largest_block(gpu));
    pthread_mutex_lock(&gpu->pool.lock);
    gpu->pool.used_bytes -= bytes;
    pthread_mutex_unlock(&gpu->pool.lock);
    return nullptr;
}

void *gpu_pool_allocate(struct gpu *gpu, int64_t bytes)
{
    struct gpu_pool *pool = &gpu->pool;
    if (bytes > gpu->device.memory_bytes)
        return nullptr;
    int64_t block_bytes = size_class_pool_round_up(&pool->free_blocks, bytes);
    pthread_mutex_lock(&pool->lock);
    struct pool_entry *entry = size_class_pool_remove(&pool->free_blocks, block_bytes);
    bool fits = entry || pool->used_bytes + block_bytes <= gpu->device.memory_bytes;
    pool->used_bytes += fits ? block_bytes : 0;
    pthread_mutex_unlock(&pool->lock);
    if (!fits)
        return nullptr;

    void *block = entry ? unwrap_block(entry) : allocate_from_driver(gpu, block_bytes);
    if (block && gpu->runtime->poison_block)
        gpu->runtime->poison_block(block, bytes, block_bytes);
    return block;
}

void gpu_pool_release(struct gpu *gpu, void *memory, int64_t bytes)
{
    struct gpu_pool *pool = &gpu->pool;
    if (gpu->runtime->poison_block)
        gpu->runtime->poison_block(memory, 0, bytes);
    int64_t block_bytes = size_class_pool_round_up(&pool->free_blocks, bytes);
    struct free_block *node = malloc(sizeof *node);
    pthread_mutex_lock(&pool->lock);
    pool->used_bytes -= block_bytes;
    if (node) {
        node->memory = memory;
        size_class_pool_insert(&pool->free_blocks, &node->entry, block_bytes);
    }
    pthread_mutex_unlock(&pool->lock);
    if (!node)
        gpu->runtime->free(gpu->driver_context, memory);
}

void gpu_pool_trim(struct gpu *gpu)
{
    while (evict_largest_block(gpu))
        continue;
}

struct device_usage gpu_pool_get_usage(struct gpu *gpu)
{
    pthread_mutex_lock(&gpu->pool.lock);
    struct device_usage usage = {gpu->pool.used_bytes, gpu->pool.free_blocks.pooled_bytes,
                                 gpu->lost};
    pthread_mutex_unlock(&gpu->pool.lock);
    return usage;
}
