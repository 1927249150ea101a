#include "engine/host_memory_pool.h"

#include <malloc.h>
#include <pthread.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "engine/cache.h"
#include "engine/reclaim.h"
#include "engine/size_class_pool.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void)0)
#endif

constexpr int64_t MAX_POOLED_BYTES = INT64_C(1) << 30;
/* Smaller blocks are freed on the calling thread. */
constexpr int MIN_RECLAIMED_BYTES = 64 << 10;
/* Four classes for each power of two, so that at most a fifth of a block is unused. */
constexpr int SIZE_CLASS_BITS = 2;

/* Follows each block. A write to the block itself could fault in an unused huge page. */
struct block_footer {
    struct reclaim_request request; /* `bytes` is the size of the block */
    struct pool_entry entry;
};

static pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER;
static struct size_class_pool pool = SIZE_CLASS_POOL_INITIALIZER(pool, SIZE_CLASS_BITS);
static _Atomic int64_t used_bytes;

static _Atomic int64_t budget_limit_bytes = INT64_C(1) << 60;
static _Atomic int64_t budget_charged_bytes; /* with pooled blocks */

void *memory_allocate_unpooled(int64_t bytes)
{
    /* On huge pages, packed weights miss the TLB less and spread evenly over the cache's sets. */
    bool use_huge_pages = bytes >= CPU_HUGE_PAGE_BYTES;
    void *block;
    if (posix_memalign(&block, use_huge_pages ? CPU_HUGE_PAGE_BYTES : BUFFER_ALIGNMENT,
                       (size_t)bytes))
        return nullptr;
    if (use_huge_pages)
        madvise(block, (size_t)bytes, MADV_HUGEPAGE);
    return block;
}

static void *get_block(struct block_footer *footer)
{
    return (char *)footer - footer->request.bytes;
}

static struct block_footer *get_footer(struct pool_entry *entry)
{
    return (struct block_footer *)((char *)entry - offsetof(struct block_footer, entry));
}

static int64_t get_mapping_bytes(int64_t block_bytes)
{
    return block_bytes + getpagesize();
}

/* Returns a block with room for its footer, or NULL. For a block on huge pages, posix_memalign
 * would also keep the address space that it skips, which counts against RLIMIT_AS. */
static void *create_block(int64_t bytes)
{
    if (bytes < CPU_HUGE_PAGE_BYTES)
        return memory_allocate_unpooled(bytes + (int64_t)sizeof(struct block_footer));
    int64_t mapping_bytes = get_mapping_bytes(bytes);
    char *mapping = mmap(nullptr, mapping_bytes + CPU_HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
        return nullptr;
    size_t skipped_bytes = -(uintptr_t)mapping % CPU_HUGE_PAGE_BYTES;
    char *block = mapping + skipped_bytes;
    if (skipped_bytes)
        munmap(mapping, skipped_bytes);
    munmap(block + mapping_bytes, CPU_HUGE_PAGE_BYTES - skipped_bytes);
    madvise(block, mapping_bytes, MADV_HUGEPAGE);
    return block;
}

/* Frees a block. Discards its pages first, because malloc may keep them resident in its heap. */
static void free_block(struct reclaim_request *request)
{
    void *block = get_block((struct block_footer *)request);
    int64_t bytes = request->bytes;
    if (bytes >= MIN_RECLAIMED_BYTES)
        reclaim_discard_pages(block, bytes);
    ASAN_UNPOISON_MEMORY_REGION(block, (size_t)bytes);
    if (bytes < CPU_HUGE_PAGE_BYTES)
        free(block);
    else
        munmap(block, get_mapping_bytes(bytes));
}

static void free_block_async(struct reclaim_request *request)
{
    if (request->bytes >= MIN_RECLAIMED_BYTES)
        reclaim_submit(request);
    else
        free_block(request);
}

/* Passes the oldest pooled blocks to `release` until they add up to `bytes`. Returns false if there
 * were none. */
static bool evict_pooled_blocks(int64_t bytes, void (*release)(struct reclaim_request *request))
{
    int64_t evicted_bytes = 0;
    while (evicted_bytes < bytes) {
        pthread_mutex_lock(&pool_lock);
        struct pool_entry *entry = size_class_pool_remove_oldest(&pool);
        pthread_mutex_unlock(&pool_lock);
        if (!entry)
            break;
        struct block_footer *footer = get_footer(entry);
        evicted_bytes += footer->request.bytes;
        host_budget_refund(footer->request.bytes);
        release(&footer->request);
    }
    return evicted_bytes > 0;
}

/* Evicts pooled blocks before cache entries, because they hold nothing that must be recomputed. */
static bool evict_host_memory(int64_t bytes)
{
    return evict_pooled_blocks(bytes, free_block_async) || cache_evict_for_host(bytes);
}

void host_budget_set_limit(int64_t bytes)
{
    budget_limit_bytes = bytes;
}

struct host_budget host_budget_get(void)
{
    return (struct host_budget){budget_limit_bytes, budget_charged_bytes - pool.pooled_bytes};
}

bool host_budget_charge(int64_t bytes, int64_t margin_bytes)
{
    int64_t limit = budget_limit_bytes + margin_bytes, charged = budget_charged_bytes;
    if (bytes > limit)
        return false;
    do {
        for (; charged + bytes > limit; charged = budget_charged_bytes)
            if (!evict_host_memory(charged + bytes - limit))
                return false;
    } while (!atomic_compare_exchange_weak(&budget_charged_bytes, &charged, charged + bytes));

    /* Memory is refunded before it is reclaimed. Until then it may exceed the limit by 1/16. */
    int64_t max_pending_bytes = limit - (charged + bytes) + limit / 16;
    if (reclaim_get_pending_bytes() > max_pending_bytes)
        reclaim_wait(max_pending_bytes);
    return true;
}

void host_budget_refund(int64_t bytes)
{
    budget_charged_bytes -= bytes;
}

bool host_memory_relieve_pressure(int64_t bytes)
{
    bool freed = reclaim_get_pending_bytes() > 0 || evict_host_memory(bytes);
    reclaim_wait(0);
    return freed;
}

static void *allocate_new_block(int64_t bytes)
{
    if (!host_budget_charge(bytes, 0))
        return nullptr;
    void *block;
    while (!(block = create_block(bytes)) && host_memory_relieve_pressure(bytes))
        continue;
    if (!block)
        host_budget_refund(bytes);
    return block;
}

void *memory_allocate(int64_t bytes)
{
    int64_t class_bytes = size_class_pool_round_up(&pool, bytes);
    pthread_mutex_lock(&pool_lock);
    struct pool_entry *entry = size_class_pool_remove(&pool, class_bytes);
    pthread_mutex_unlock(&pool_lock);

    char *block = entry ? get_block(get_footer(entry)) : allocate_new_block(class_bytes);
    if (!block)
        return nullptr;
    used_bytes += class_bytes;
    ASAN_POISON_MEMORY_REGION(block, (size_t)class_bytes + sizeof(struct block_footer));
    ASAN_UNPOISON_MEMORY_REGION(block, (size_t)bytes);
    return block;
}

void memory_release(void *block, int64_t bytes)
{
    int64_t class_bytes = size_class_pool_round_up(&pool, bytes);
    struct block_footer *footer = (struct block_footer *)((char *)block + class_bytes);
    ASAN_POISON_MEMORY_REGION(block, (size_t)class_bytes);
    ASAN_UNPOISON_MEMORY_REGION(footer, sizeof *footer);
    footer->request = (struct reclaim_request){.release = free_block, .bytes = class_bytes};
    used_bytes -= class_bytes;

    int64_t max_pooled_bytes = min64(budget_limit_bytes / 8, MAX_POOLED_BYTES);
    if (class_bytes > max_pooled_bytes) {
        host_budget_refund(class_bytes);
        free_block_async(&footer->request);
        return;
    }
    pthread_mutex_lock(&pool_lock);
    size_class_pool_insert(&pool, &footer->entry, class_bytes);
    int64_t excess_bytes = pool.pooled_bytes - max_pooled_bytes;
    pthread_mutex_unlock(&pool_lock);
    evict_pooled_blocks(excess_bytes, free_block_async);
}

void memory_trim(void)
{
    evict_pooled_blocks(pool.pooled_bytes, free_block);
    malloc_trim(0);
}

struct device_usage memory_get_usage(void)
{
    return (struct device_usage){.used_bytes = used_bytes, .pooled_bytes = pool.pooled_bytes};
}

static void *allocate_host_memory(struct device *, int64_t bytes)
{
    return memory_allocate(bytes);
}

static void release_host_memory(struct device *, void *memory, int64_t bytes)
{
    memory_release(memory, bytes);
}

static void trim_host_memory(struct device *)
{
    memory_trim();
}

static bool read_host_memory(struct device *, void *host, const void *memory, int64_t bytes)
{
    memcpy(host, memory, (size_t)bytes);
    return true;
}

struct device *device_get_host_storage(void)
{
    static const struct device_ops ops = {.allocate = allocate_host_memory,
                                          .release = release_host_memory,
                                          .trim = trim_host_memory,
                                          .read = read_host_memory};
    static struct device storage = {.ops = &ops, .name = "the host", .host_memory = true};
    return &storage;
}
