/* Caches of values that can be rebuilt: packed weights, device copies and compiled plans.
 *
 * A cache belongs to the tensor or graph that its values are derived from. All entries of all
 * caches are also on one list in order of use, from which they are evicted when a quota, a device
 * or the host runs out of memory. All functions are thread-safe. */
#ifndef ENGINE_CACHE_H
#define ENGINE_CACHE_H

#include <stdatomic.h>
#include <stdint.h>
#include <sys/queue.h>

struct quota_account;
struct device;

/* Holds one reference to a reference-counted value. */
struct cache_entry {
    void *value;
    atomic_int *reference_count;  /* in the value; evictable while this is 1 */
    void (*release)(void *value); /* called on any thread, without the cache's lock */
    const struct quota_account *account;
    const struct device *device; /* NULL if no device's lack of memory evicts it */
    bool uses_host_memory;
    int64_t extra_weight; /* it takes 1 plus this much of its cache's capacity */
    int64_t bytes;        /* freed by eviction; 0 if unknown, as when it references other entries */

    /* Private to cache.c. */
    int64_t last_use_ns;
    LIST_ENTRY(cache_entry) in_cache;
    TAILQ_ENTRY(cache_entry) in_lru;
};

/* A zeroed cache is empty. */
LIST_HEAD(cache, cache_entry);

/* Called with the cache's lock held, so it must not block or call into a cache. */
typedef bool cache_matcher(const struct cache_entry *entry, const void *key);

/* Returns a new reference to the value that matches `key` and marks it as used, or returns NULL. */
void *cache_find(struct cache *cache, cache_matcher *matches, const void *key);

/* Takes ownership of `entry`, which is the start of a block from malloc. Replaces the entry that
 * matches `key`, and removes the least recently used ones while the weights of its device's entries
 * exceed `capacity`. */
void cache_insert(struct cache *cache, struct cache_entry *entry, cache_matcher *matches,
                  const void *key, int64_t capacity);

/* Calls `visit` for each entry, with the same restrictions as a cache_matcher. */
void cache_visit(const struct cache *cache,
                 void (*visit)(const struct cache_entry *entry, void *context), void *context);

void cache_clear(struct cache *cache);

/* Each function evicts unreferenced entries, least recently used first, until about `bytes` are
 * freed, and returns false if there were none. The caller checks its limit again and repeats. */
bool cache_evict_for_account(const struct quota_account *account, int64_t bytes);
bool cache_evict_for_device(const struct device *device, int64_t bytes);
bool cache_evict_for_host(int64_t bytes);

/* Evicts every unreferenced entry of `device` that was last used before `time_ns`. */
void cache_expire(const struct device *device, int64_t time_ns);

/* Returns the number of entries that have been evicted for lack of memory. */
int64_t cache_get_eviction_count(void);

#endif
