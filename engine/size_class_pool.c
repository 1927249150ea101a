#include "engine/size_class_pool.h"

#include "engine/plan.h"

struct size_class {
    int index;
    int64_t block_bytes;
};

static struct size_class get_size_class(const struct size_class_pool *pool, int64_t bytes)
{
    int64_t last_offset = max64(bytes, BUFFER_ALIGNMENT) - 1;
    int shift = 63 - __builtin_clzll((uint64_t)last_offset) - pool->class_bits;
    int64_t leading_bits = last_offset >> shift;
    return (struct size_class){((shift - 1) << pool->class_bits) + (int)leading_bits,
                               (leading_bits + 1) << shift};
}

int64_t size_class_pool_round_up(const struct size_class_pool *pool, int64_t bytes)
{
    return get_size_class(pool, bytes).block_bytes;
}

void size_class_pool_insert(struct size_class_pool *pool, struct pool_entry *entry,
                            int64_t block_bytes)
{
    int index = get_size_class(pool, block_bytes).index;
    entry->bytes = block_bytes;
    LIST_INSERT_HEAD(&pool->free_lists[index], entry, in_class);
    TAILQ_INSERT_TAIL(&pool->lru, entry, in_lru);
    pool->pooled_bytes += block_bytes;
}

/* Unlinks and returns `entry`, which may be NULL. */
static struct pool_entry *remove_entry(struct size_class_pool *pool, struct pool_entry *entry)
{
    if (entry) {
        LIST_REMOVE(entry, in_class);
        TAILQ_REMOVE(&pool->lru, entry, in_lru);
        pool->pooled_bytes -= entry->bytes;
    }
    return entry;
}

struct pool_entry *size_class_pool_remove(struct size_class_pool *pool, int64_t bytes)
{
    return remove_entry(pool, LIST_FIRST(&pool->free_lists[get_size_class(pool, bytes).index]));
}

struct pool_entry *size_class_pool_remove_oldest(struct size_class_pool *pool)
{
    return remove_entry(pool, TAILQ_FIRST(&pool->lru));
}

struct pool_entry *size_class_pool_remove_largest(struct size_class_pool *pool)
{
    int index = MAX_SIZE_CLASS_COUNT - 1;
    while (index > 0 && LIST_EMPTY(&pool->free_lists[index]))
        index--;
    return remove_entry(pool, LIST_FIRST(&pool->free_lists[index]));
}
