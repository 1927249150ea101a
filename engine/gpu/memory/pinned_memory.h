/* Long-lived host memory, such as a client's arena, that GPUs may access directly. A range is
 * pinned once for all the GPUs of a runtime. Pinning is slow, so it waits for the first large copy,
 * which is on a worker's thread. */
#ifndef ENGINE_GPU_MEMORY_PINNED_MEMORY_H
#define ENGINE_GPU_MEMORY_PINNED_MEMORY_H

#include <stdint.h>

struct gpu;

/* Registers `bytes` bytes at `host` for `gpu`, without pinning them yet. */
void pinned_memory_add(struct gpu *gpu, void *host, int64_t bytes);
/* Unregisters the range at `host`, which no job may be using. Each GPU must remove its ranges
 * before it is closed; the last one unpins them. */
void pinned_memory_remove(struct gpu *gpu, void *host);

/* Returns whether `bytes` bytes at `host` are pinned. Tries to pin their range on its first use. */
bool pinned_memory_pin(struct gpu *gpu, const void *host, int64_t bytes);

#endif
