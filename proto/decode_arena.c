#include "proto/decode_arena.h"

#include <stdlib.h>

constexpr size_t CHUNK_BYTES = 65536;
/* Enough for the structures of the longest lists in a legitimate message: a graph's nodes. */
constexpr size_t DEFAULT_EXTRA_BYTES = 24 << 20;

struct decode_arena_chunk {
    struct decode_arena_chunk *next;
    alignas(max_align_t) uint8_t bytes[];
};

static void *allocate_bytes(void *context, size_t size)
{
    struct decode_arena *arena = context;
    if (size >= arena->remaining_bytes)
        return nullptr;
    size = (size + alignof(max_align_t) - 1) & -alignof(max_align_t);
    arena->remaining_bytes -= size < arena->remaining_bytes ? size : arena->remaining_bytes;

    if (size > (size_t)(arena->end - arena->next)) {
        bool needs_own_chunk = size > CHUNK_BYTES / 4;
        struct decode_arena_chunk *chunk =
            malloc(sizeof *chunk + (needs_own_chunk ? size : CHUNK_BYTES));
        if (!chunk) {
            arena->out_of_memory = true;
            return nullptr;
        }
        chunk->next = arena->chunks;
        arena->chunks = chunk;
        if (needs_own_chunk)
            return chunk->bytes;
        arena->next = chunk->bytes;
        arena->end = chunk->bytes + CHUNK_BYTES;
    }
    arena->next += size;
    return arena->next - size;
}

static void skip_free(void *, void *)
{
}

void *decode_arena_unpack(struct decode_arena *arena, const ProtobufCMessageDescriptor *type,
                          const uint8_t *bytes, size_t size)
{
    return decode_arena_unpack_large(arena, type, bytes, size, DEFAULT_EXTRA_BYTES);
}

void *decode_arena_unpack_large(struct decode_arena *arena, const ProtobufCMessageDescriptor *type,
                                const uint8_t *bytes, size_t size, size_t extra_bytes)
{
    arena->chunks = nullptr;
    arena->next = arena->inline_storage;
    arena->end = arena->inline_storage + sizeof arena->inline_storage;
    arena->remaining_bytes = extra_bytes + size;
    arena->out_of_memory = false;
    ProtobufCAllocator allocator = {
        .alloc = allocate_bytes, .free = skip_free, .allocator_data = arena};
    return protobuf_c_message_unpack(type, &allocator, size, bytes);
}

void decode_arena_free(struct decode_arena *arena)
{
    while (arena->chunks) {
        struct decode_arena_chunk *chunk = arena->chunks;
        arena->chunks = chunk->next;
        free(chunk);
    }
}
