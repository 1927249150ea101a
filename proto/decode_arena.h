/* Decodes a protobuf message into an arena that is freed as a whole. A small message needs no
 * malloc, and a malicious one cannot use much more memory than its own size. */
#ifndef PROTO_DECODE_ARENA_H
#define PROTO_DECODE_ARENA_H

#include <protobuf-c/protobuf-c.h>

constexpr size_t DECODE_ARENA_INLINE_BYTES = 8192;

struct decode_arena {
    struct decode_arena_chunk *chunks;
    uint8_t *next, *end;
    size_t remaining_bytes;
    bool out_of_memory; /* decoding failed in malloc, not on the message */
    alignas(max_align_t) uint8_t inline_storage[DECODE_ARENA_INLINE_BYTES];
};

/* Decodes `size` bytes as a message of `type`; `arena` needs no initialization. Returns the
 * message, whose bytes fields are aligned for any type, or NULL. In both cases call
 * decode_arena_free, not free_unpacked. */
void *decode_arena_unpack(struct decode_arena *arena, const ProtobufCMessageDescriptor *type,
                          const uint8_t *bytes, size_t size);
/* Like decode_arena_unpack, but allows the message's lists `extra_bytes` beyond its own size. */
void *decode_arena_unpack_large(struct decode_arena *arena, const ProtobufCMessageDescriptor *type,
                                const uint8_t *bytes, size_t size, size_t extra_bytes);
void decode_arena_free(struct decode_arena *arena);

#endif
