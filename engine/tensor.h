/* Resident tensors and device buffers. A tensor is immutable once the job that writes it has
 * finished, so it can cache buffers that are derived from it. All functions are thread-safe. */
#ifndef ENGINE_TENSOR_H
#define ENGINE_TENSOR_H

#include <pthread.h>

#include "engine/cache.h"
#include "engine/device.h"
#include "engine/quota.h"

/* Allocates from `device`, evicting its cache entries as needed. Returns NULL if that is not
 * enough. The caller frees the memory with the device's `release`. */
void *device_allocate(struct device *device, int64_t bytes);

/* Reference-counted device memory. */
struct device_buffer {
    struct device *device;
    void *data;
    int64_t bytes;
    struct quota_account *account;
    atomic_int reference_count;
};

/* Allocates an uninitialized buffer of `bytes` on `device`, and charges it to `account`
 * unless that is NULL. */
[[nodiscard]] enum convd_error device_buffer_create(struct device *device, int64_t bytes,
                                                    struct quota_account *account,
                                                    struct device_buffer **buffer,
                                                    struct error *error);
struct device_buffer *device_buffer_retain(struct device_buffer *buffer);
void device_buffer_release(struct device_buffer *buffer); /* accepts NULL */

/* Maximum number of cached buffers of one tensor on one device. The least recently used is
 * evicted. */
constexpr int TENSOR_CACHE_ENTRIES_PER_DEVICE = 4;

struct tensor {
    struct tensor_desc array;
    struct device_buffer *buffer; /* starts with the first element */

    /* Private to tensor.c. */
    struct cache cached_buffers;
    atomic_int reference_count;
};

/* Creates a tensor for `array`, which must be dense, as from problem_from_spec. The memory is
 * uninitialized: nothing may read it until a job has written it successfully. */
enum convd_error tensor_create(struct device *device, const struct tensor_desc *array,
                               struct quota_account *account, struct tensor **tensor,
                               struct error *error);
struct tensor *tensor_retain(struct tensor *tensor);
void tensor_release(struct tensor *tensor); /* accepts NULL */

/* Returns a new reference to the buffer that `tensor` caches on `device` under `key`, or NULL. A
 * plan's `packing_key` selects packed weights, and the empty key a plain copy. */
struct device_buffer *tensor_cache_lookup(struct tensor *tensor, const struct device *device,
                                          const void *key, size_t key_size);

/* Caches the fully written `buffer`, which must not be charged to any account, and charges it to
 * the tensor's account. Does nothing if `key` is already cached, or if the buffer exceeds the quota
 * after evicting the account's other entries. */
void tensor_cache_insert(struct tensor *tensor, struct device_buffer *buffer, const void *key,
                         size_t key_size);

/* The same for any `cache` of buffers, with `capacity` entries for each device. */
struct device_buffer *buffer_cache_lookup(struct cache *cache, const struct device *device,
                                          const void *key, size_t key_size);
void buffer_cache_insert(struct cache *cache, int capacity, struct quota_account *account,
                         struct device_buffer *buffer, const void *key, size_t key_size);

#endif
