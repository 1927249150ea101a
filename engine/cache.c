#include "engine/cache.h"

#include <pthread.h>
#include <stdlib.h>

#include "common/clock.h"

/* Guards the LRU list and every cache, so that eviction needs no reference to an entry's owner. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, cache_entry) lru = TAILQ_HEAD_INITIALIZER(lru); /* oldest first */
static _Atomic int64_t eviction_count;

/* Moves `entry` to `removed`, for release_entries to free once the lock is dropped. */
static void remove_entry(struct cache_entry *entry, struct cache *removed)
{
    TAILQ_REMOVE(&lru, entry, in_lru);
    LIST_REMOVE(entry, in_cache);
    LIST_INSERT_HEAD(removed, entry, in_cache);
}

static void release_entries(const struct cache *removed)
{
    for (struct cache_entry *entry = LIST_FIRST(removed), *next; entry; entry = next) {
        next = LIST_NEXT(entry, in_cache);
        entry->release(entry->value);
        free(entry);
    }
}

static struct cache_entry *find_entry(const struct cache *cache, cache_matcher *matches,
                                      const void *key)
{
    struct cache_entry *entry;
    LIST_FOREACH (entry, cache, in_cache)
        if (matches(entry, key))
            break;
    return entry;
}

static void add_as_most_recent(struct cache *cache, struct cache_entry *entry)
{
    entry->last_use_ns = clock_get_ns();
    LIST_INSERT_HEAD(cache, entry, in_cache);
    TAILQ_INSERT_TAIL(&lru, entry, in_lru);
}

void *cache_find(struct cache *cache, cache_matcher *matches, const void *key)
{
    void *value = nullptr;
    pthread_mutex_lock(&lock);
    struct cache_entry *entry = find_entry(cache, matches, key);
    if (entry) {
        TAILQ_REMOVE(&lru, entry, in_lru);
        LIST_REMOVE(entry, in_cache);
        add_as_most_recent(cache, entry);
        atomic_fetch_add(entry->reference_count, 1);
        value = entry->value;
    }
    pthread_mutex_unlock(&lock);
    return value;
}

void cache_insert(struct cache *cache, struct cache_entry *entry, cache_matcher *matches,
                  const void *key, int64_t capacity)
{
    struct cache removed = {};
    pthread_mutex_lock(&lock);
    struct cache_entry *replaced = find_entry(cache, matches, key);
    if (replaced)
        remove_entry(replaced, &removed);
    capacity -= 1 + entry->extra_weight;
    for (struct cache_entry *other = LIST_FIRST(cache), *next; other; other = next) {
        next = LIST_NEXT(other, in_cache);
        if (other->device == entry->device && (capacity -= 1 + other->extra_weight) < 0)
            remove_entry(other, &removed);
    }
    add_as_most_recent(cache, entry);
    pthread_mutex_unlock(&lock);
    release_entries(&removed);
}

void cache_visit(const struct cache *cache,
                 void (*visit)(const struct cache_entry *entry, void *context), void *context)
{
    pthread_mutex_lock(&lock);
    const struct cache_entry *entry;
    LIST_FOREACH (entry, cache, in_cache)
        visit(entry, context);
    pthread_mutex_unlock(&lock);
}

void cache_clear(struct cache *cache)
{
    struct cache removed = {};
    pthread_mutex_lock(&lock);
    while (!LIST_EMPTY(cache))
        remove_entry(LIST_FIRST(cache), &removed);
    pthread_mutex_unlock(&lock);
    release_entries(&removed);
}

/* Evicts unreferenced entries that match `key` until `bytes` are freed, and returns whether there
 * were any. INT64_MAX evicts all of them and leaves `eviction_count` unchanged. */
static bool evict_matching(cache_matcher *matches, const void *key, int64_t bytes)
{
    struct cache removed = {};
    pthread_mutex_lock(&lock);
    for (struct cache_entry *entry = TAILQ_FIRST(&lru), *next; entry; entry = next) {
        next = TAILQ_NEXT(entry, in_lru);
        if (!matches(entry, key) || *entry->reference_count > 1)
            continue;
        remove_entry(entry, &removed);
        if (bytes == INT64_MAX)
            continue;
        eviction_count++;
        /* Releasing a plan can make older entries evictable, so the next search starts over. */
        if (entry->bytes == 0 || (bytes -= entry->bytes) <= 0)
            break;
    }
    pthread_mutex_unlock(&lock);
    release_entries(&removed);
    return !LIST_EMPTY(&removed);
}

static bool has_account(const struct cache_entry *entry, const void *account)
{
    return entry->account == account;
}

static bool has_device(const struct cache_entry *entry, const void *device)
{
    return entry->device == device;
}

static bool uses_host_memory(const struct cache_entry *entry, const void *)
{
    return entry->uses_host_memory;
}

bool cache_evict_for_account(const struct quota_account *account, int64_t bytes)
{
    return evict_matching(has_account, account, bytes);
}

bool cache_evict_for_device(const struct device *device, int64_t bytes)
{
    return evict_matching(has_device, device, bytes);
}

bool cache_evict_for_host(int64_t bytes)
{
    return evict_matching(uses_host_memory, nullptr, bytes);
}

struct expiry_key {
    const struct device *device;
    int64_t time_ns;
};

static bool has_expired(const struct cache_entry *entry, const void *expiry_key)
{
    const struct expiry_key *key = expiry_key;
    return entry->device == key->device && entry->last_use_ns < key->time_ns;
}

void cache_expire(const struct device *device, int64_t time_ns)
{
    /* Releasing a plan makes its weights evictable. */
    while (evict_matching(has_expired, &(struct expiry_key){device, time_ns}, INT64_MAX))
        continue;
}

int64_t cache_get_eviction_count(void)
{
    return eviction_count;
}
