/* A cursor that prefetches a range of memory sequentially, spread over a kernel's iterations. */
#ifndef ENGINE_CPU_SIMD_PREFETCH_H
#define ENGINE_CPU_SIMD_PREFETCH_H

#include "engine/cpu/simd/simd.h"
#include "engine/shape/view.h"

constexpr int CACHE_LINE_BYTES = 64;
constexpr int CACHE_LINE_FLOATS = 16;

struct prefetcher {
    uintptr_t address, step;
};

/* Returns a cursor over as much of [begin, end) as `prefetch_count` prefetches can cover. */
static inline struct prefetcher make_prefetcher(uintptr_t begin, uintptr_t end,
                                                int64_t prefetch_count)
{
    const int64_t bytes = max64((int64_t)(end - begin), 0);
    return (struct prefetcher){begin,
                               min64(ceil_div(bytes, max64(prefetch_count, 1)), CACHE_LINE_BYTES)};
}

KERNEL void prefetch_next(struct prefetcher *prefetcher)
{
    __builtin_prefetch((const void *)prefetcher->address, 0, 2);
    prefetcher->address += prefetcher->step;
}

#endif
