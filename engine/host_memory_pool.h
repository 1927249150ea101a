/* The process's budget of host memory, and the pool from which the CPU device allocates within it.
 * Fresh pages cost more than most jobs, so freed blocks are kept, by size class, up to a cap. All
 * functions are thread-safe. */
#ifndef ENGINE_HOST_MEMORY_POOL_H
#define ENGINE_HOST_MEMORY_POOL_H

#include "engine/device.h"

#define CPU_HUGE_PAGE_BYTES (INT64_C(2) << 20)

struct host_budget {
    int64_t limit_bytes;
    int64_t used_bytes; /* without pooled blocks */
};

/* Sets the limit to `bytes`. The budget is unlimited until the first call. */
void host_budget_set_limit(int64_t bytes);
struct host_budget host_budget_get(void);

/* Charges `bytes` of memory from outside the pool, and may exceed the limit by `margin_bytes`.
 * Evicts pooled blocks and then cache entries as needed. Returns false if that is not enough. */
bool host_budget_charge(int64_t bytes, int64_t margin_bytes);
void host_budget_refund(int64_t bytes);

/* Completes pending frees or evicts memory, after the system refused an allocation of `bytes`
 * within the budget, as it may when a limited address space is fragmented. Returns true if a retry
 * may succeed. */
bool host_memory_relieve_pressure(int64_t bytes);

/* Returns `bytes` bytes of uninitialized memory that is charged to the budget, or NULL. */
void *memory_allocate(int64_t bytes);
/* Returns `block` to the pool. `bytes` is the size that was passed to memory_allocate. */
void memory_release(void *block, int64_t bytes);
/* Returns the pooled blocks to the system, on the calling thread. */
void memory_trim(void);
struct device_usage memory_get_usage(void);

/* Returns a device that only stores tensors, in this pool. It runs no jobs. */
struct device *device_get_host_storage(void);

/* Returns memory outside the pool and the budget, or NULL. The caller passes it to free(). */
void *memory_allocate_unpooled(int64_t bytes);

#endif
