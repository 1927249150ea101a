/* An ordered map. Clients choose its keys, so it is a balanced tree and not a hash table, which
 * they could flood with collisions. An entry is a pointer to a key that is embedded in its
 * value. */
#ifndef SERVER_UTIL_TREE_MAP_H
#define SERVER_UTIL_TREE_MAP_H

#include <search.h>
#include <stdint.h>

struct tree_map {
    void *root;
    int (*compare)(const void *a, const void *b);
};

static inline int tree_map_compare_ids(const void *a, const void *b)
{
    uint64_t first = *(const uint64_t *)a;
    uint64_t second = *(const uint64_t *)b;
    return (first > second) - (first < second);
}

static inline void *tree_map_find(const struct tree_map *map, const void *key)
{
    void **node = tfind(key, &map->root, map->compare);
    return node ? *node : nullptr;
}

/* Inserts `entry`, whose key must be new. Returns false if memory runs out. */
[[nodiscard]] static inline bool tree_map_insert(struct tree_map *map, void *entry)
{
    return tsearch(entry, &map->root, map->compare) != nullptr;
}

static inline void tree_map_remove(struct tree_map *map, const void *key)
{
    tdelete(key, &map->root, map->compare);
}

/* Returns an arbitrary entry, or NULL if `map` is empty. */
static inline void *tree_map_get_any(const struct tree_map *map)
{
    return map->root ? *(void **)map->root : nullptr;
}

#endif
