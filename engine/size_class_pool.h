/* Free lists of memory blocks by size class, for the CPU and GPU allocators. The pool only links
 * blocks: its owner allocates and frees them, and serializes the calls that modify the pool. */
#ifndef ENGINE_SIZE_CLASS_POOL_H
#define ENGINE_SIZE_CLASS_POOL_H

#include <stdint.h>
#include <sys/queue.h>

constexpr int MAX_SIZE_CLASS_BITS = 3;
constexpr int MAX_SIZE_CLASS_COUNT = 64 << MAX_SIZE_CLASS_BITS;

/* Represents one free block. The owner embeds it in a structure that locates the block. */
struct pool_entry {
    LIST_ENTRY(pool_entry) in_class;
    TAILQ_ENTRY(pool_entry) in_lru;
    int64_t bytes;
};

struct size_class_pool {
    int class_bits;               /* each power of two has 2^class_bits size classes */
    _Atomic int64_t pooled_bytes; /* may be read without the owner's lock */
    TAILQ_HEAD(, pool_entry) lru; /* oldest first */
    LIST_HEAD(, pool_entry) free_lists[MAX_SIZE_CLASS_COUNT]; /* newest first */
};

/* Initializes the variable `pool`, which must not move. `bits` is 0 to MAX_SIZE_CLASS_BITS. */
#define SIZE_CLASS_POOL_INITIALIZER(pool, bits)                                                    \
    {.class_bits = (bits), .lru = TAILQ_HEAD_INITIALIZER((pool).lru)}

/* Returns the block size for a request of `bytes`, at least BUFFER_ALIGNMENT. Needs no lock. */
int64_t size_class_pool_round_up(const struct size_class_pool *pool, int64_t bytes);

/* Adds a free block of `block_bytes`, a size that size_class_pool_round_up returned. */
void size_class_pool_insert(struct size_class_pool *pool, struct pool_entry *entry,
                            int64_t block_bytes);

/* Removes and returns the newest block in the size class of `bytes`, or NULL if there is none. */
[[nodiscard]] struct pool_entry *size_class_pool_remove(struct size_class_pool *pool,
                                                        int64_t bytes);

/* Removes and returns the block that was inserted first, or NULL if the pool is empty. */
[[nodiscard]] struct pool_entry *size_class_pool_remove_oldest(struct size_class_pool *pool);

/* Removes and returns the newest of the largest blocks, or NULL if the pool is empty. */
[[nodiscard]] struct pool_entry *size_class_pool_remove_largest(struct size_class_pool *pool);

#endif
