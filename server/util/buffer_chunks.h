/* Reads a buffer of any device in chunks, off the event loop. */
#ifndef SERVER_UTIL_BUFFER_CHUNKS_H
#define SERVER_UTIL_BUFFER_CHUNKS_H

#include "engine/tensor.h"

static constexpr int64_t BUFFER_CHUNK_BYTES = INT64_C(4) << 20;

/* Returns `bytes` of `buffer` from `offset`: directly for host memory, and otherwise copied to
 * `staging`. Returns NULL if the device fails, or if `staging` is needed and is NULL. */
static inline const void *read_buffer_chunk(const struct device_buffer *buffer, int64_t offset,
                                            int64_t bytes, void *staging)
{
    const char *data = (const char *)buffer->data + offset;
    if (buffer->device->host_memory)
        return data;
    return staging && buffer->device->ops->read(buffer->device, staging, data, bytes) ? staging
                                                                                      : nullptr;
}

#endif
