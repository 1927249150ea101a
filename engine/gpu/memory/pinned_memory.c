#include "engine/gpu/memory/pinned_memory.h"

#include <stdlib.h>

#include "engine/gpu/device_internal.h"

struct host_range {
    LIST_ENTRY(host_range) link;
    const struct gpu_runtime *runtime;
    void *host;
    int64_t bytes;
    int gpu_count;
    bool is_pin_attempted;
    atomic_bool is_pinned;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, host_range) ranges;

/* Requires the lock. */
static struct host_range *find_range(const struct gpu *gpu, const void *host, int64_t bytes)
{
    struct host_range *range;
    LIST_FOREACH (range, &ranges, link)
        if (range->runtime == gpu->runtime && bytes <= range->bytes &&
            (uintptr_t)host - (uintptr_t)range->host <= (uintptr_t)(range->bytes - bytes))
            break;
    return range;
}

void pinned_memory_add(struct gpu *gpu, void *host, int64_t bytes)
{
    pthread_mutex_lock(&lock);
    struct host_range *range = find_range(gpu, host, bytes);
    /* If this allocation fails, copies of the range use the staging buffer. */
    if (!range && (range = malloc(sizeof *range))) {
        *range = (struct host_range){.runtime = gpu->runtime, .host = host, .bytes = bytes};
        LIST_INSERT_HEAD(&ranges, range, link);
    }
    if (range)
        range->gpu_count++;
    pthread_mutex_unlock(&lock);
}

void pinned_memory_remove(struct gpu *gpu, void *host)
{
    pthread_mutex_lock(&lock);
    struct host_range *range = find_range(gpu, host, 1);
    bool is_last = range && --range->gpu_count == 0;
    if (is_last)
        LIST_REMOVE(range, link);
    pthread_mutex_unlock(&lock);
    if (!is_last)
        return;
    if (range->is_pinned)
        gpu->runtime->unpin(gpu->driver_context, host);
    free(range);
}

bool pinned_memory_pin(struct gpu *gpu, const void *host, int64_t bytes)
{
    pthread_mutex_lock(&lock);
    struct host_range *range = find_range(gpu, host, bytes);
    bool is_first_use = range && !range->is_pin_attempted;
    if (is_first_use)
        range->is_pin_attempted = true;
    pthread_mutex_unlock(&lock);
    if (is_first_use)
        range->is_pinned = !gpu->runtime->pin(gpu->driver_context, range->host, range->bytes);
    return range && range->is_pinned;
}
