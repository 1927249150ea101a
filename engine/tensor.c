#include "engine/tensor.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct cached_buffer_key {
    const struct device *device;
    const void *bytes;
    size_t size;
};

struct cached_buffer {
    struct cache_entry entry;
    size_t key_size;
    unsigned char key[];
};

void *device_allocate(struct device *device, int64_t bytes)
{
    /* The host's allocator does its own eviction, because its budget covers more than this
     * device. */
    bool may_evict = !device->host_memory && bytes <= device->memory_bytes;
    void *memory;
    while (!(memory = device->ops->allocate(device, bytes)) && may_evict &&
           cache_evict_for_device(device, 1))
        continue;
    return memory;
}

enum convd_error device_buffer_create(struct device *device, int64_t bytes,
                                      struct quota_account *account, struct device_buffer **buffer,
                                      struct error *error)
{
    *buffer = nullptr;
    if (!quota_charge_device_memory(account, bytes))
        return error_set(
            error, CONVD_QUOTA_EXCEEDED,
            "allocating %" PRId64 " bytes on %s would exceed the memory limit of %" PRId64
            " bytes, of which %" PRId64 " are in use",
            bytes, device->name, (int64_t)account->limit_bytes, (int64_t)account->used_bytes);
    struct device_buffer *created = malloc(sizeof *created);
    void *data = created ? device_allocate(device, max64(bytes, 1)) : nullptr;
    if (!data) {
        free(created);
        quota_refund_device_memory(account, bytes);
        return error_set(error, CONVD_OUT_OF_MEMORY,
                         "out of memory on %s: failed to allocate %" PRId64 " bytes", device->name,
                         bytes);
    }
    *created = (struct device_buffer){device, data, bytes, account, 1};
    *buffer = created;
    return CONVD_OK;
}

struct device_buffer *device_buffer_retain(struct device_buffer *buffer)
{
    atomic_fetch_add(&buffer->reference_count, 1);
    return buffer;
}

void device_buffer_release(struct device_buffer *buffer)
{
    if (!buffer || atomic_fetch_sub(&buffer->reference_count, 1) > 1)
        return;
    buffer->device->ops->release(buffer->device, buffer->data, max64(buffer->bytes, 1));
    quota_refund_device_memory(buffer->account, buffer->bytes);
    free(buffer);
}

enum convd_error tensor_create(struct device *device, const struct tensor_desc *array,
                               struct quota_account *account, struct tensor **tensor,
                               struct error *error)
{
    struct device_buffer *buffer;
    *tensor = nullptr;
    if (device_buffer_create(device, tensor_desc_get_span(array).end, account, &buffer, error))
        return error->code;
    struct tensor *created = malloc(sizeof *created);
    if (!created) {
        device_buffer_release(buffer);
        return error_set(error, CONVD_OUT_OF_MEMORY, "out of memory while creating a tensor");
    }
    *created = (struct tensor){.array = *array, .buffer = buffer, .reference_count = 1};
    *tensor = created;
    return CONVD_OK;
}

struct tensor *tensor_retain(struct tensor *tensor)
{
    atomic_fetch_add(&tensor->reference_count, 1);
    return tensor;
}

void tensor_release(struct tensor *tensor)
{
    if (!tensor || atomic_fetch_sub(&tensor->reference_count, 1) > 1)
        return;
    cache_clear(&tensor->cached_buffers);
    device_buffer_release(tensor->buffer);
    free(tensor);
}

static bool has_buffer_key(const struct cache_entry *entry, const void *context)
{
    const struct cached_buffer *cached = (const struct cached_buffer *)entry;
    const struct cached_buffer_key *key = context;
    return entry->device == key->device && cached->key_size == key->size &&
           (!key->size || !memcmp(cached->key, key->bytes, key->size));
}

struct device_buffer *buffer_cache_lookup(struct cache *cache, const struct device *device,
                                          const void *key, size_t key_size)
{
    return cache_find(cache, has_buffer_key, &(struct cached_buffer_key){device, key, key_size});
}

struct device_buffer *tensor_cache_lookup(struct tensor *tensor, const struct device *device,
                                          const void *key, size_t key_size)
{
    return buffer_cache_lookup(&tensor->cached_buffers, device, key, key_size);
}

static void release_cached_buffer(void *buffer)
{
    device_buffer_release(buffer);
}

void buffer_cache_insert(struct cache *cache, int capacity, struct quota_account *account,
                         struct device_buffer *buffer, const void *key, size_t key_size)
{
    struct device_buffer *existing = buffer_cache_lookup(cache, buffer->device, key, key_size);
    struct cached_buffer *cached = existing ? nullptr : malloc(sizeof *cached + key_size);
    device_buffer_release(existing);
    if (!cached || !quota_charge_device_memory(account, buffer->bytes)) {
        free(cached);
        return;
    }
    buffer->account = account;
    *cached = (struct cached_buffer){.entry = {.value = device_buffer_retain(buffer),
                                               .reference_count = &buffer->reference_count,
                                               .release = release_cached_buffer,
                                               .account = account,
                                               .device = buffer->device,
                                               .uses_host_memory = buffer->device->host_memory,
                                               .bytes = buffer->bytes},
                                     .key_size = key_size};
    if (key_size)
        memcpy(cached->key, key, key_size);
    cache_insert(cache, &cached->entry, has_buffer_key,
                 &(struct cached_buffer_key){buffer->device, key, key_size}, capacity);
}

void tensor_cache_insert(struct tensor *tensor, struct device_buffer *buffer, const void *key,
                         size_t key_size)
{
    buffer_cache_insert(&tensor->cached_buffers, TENSOR_CACHE_ENTRIES_PER_DEVICE,
                        tensor->buffer->account, buffer, key, key_size);
}
