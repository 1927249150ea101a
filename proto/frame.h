/* nanomsg's REQ/REP framing on a byte stream.
 *
 * Each side first sends a greeting. A frame is then a type byte (on IPC only), a 64-bit big-endian
 * length, a route and one message. The route is a list of 32-bit words of which only the last, the
 * request id, has its top bit set; a reply repeats its request's route. */
#ifndef PROTO_FRAME_H
#define PROTO_FRAME_H

#include <stddef.h>
#include <stdint.h>

#define FRAME_GREETING_BYTES 8
#define ROUTE_WORD_BYTES 4
/* nanomsg's default limit of 8 hops, plus one for the relay. */
#define ROUTE_MAX_BYTES (9 * ROUTE_WORD_BYTES)
#define FRAME_MAX_HEADER_BYTES (9 + ROUTE_MAX_BYTES)

enum frame_transport { FRAME_IPC, FRAME_TCP };
enum frame_role { FRAME_REQ = 0x30, FRAME_REP = 0x31 };

struct route {
    uint32_t size;
    uint8_t bytes[ROUTE_MAX_BYTES];
};

struct frame {
    size_t size; /* of the whole frame */
    struct route route;
    const uint8_t *message;
    size_t message_size;
};

enum frame_status {
    FRAME_COMPLETE,
    FRAME_PARTIAL, /* `size` is 0 until the header has arrived */
    FRAME_MALFORMED,
    FRAME_TOO_LARGE, /* over MAX_MESSAGE_BYTES; `route` and `message_size` are set */
};

/* Returns the FRAME_GREETING_BYTES bytes that a peer in `role` sends first. */
const uint8_t *frame_get_greeting(enum frame_role role);

/* Returns the route of a client's request: the low 31 bits of `id`. */
struct route route_make_for_request(uint32_t id);
bool route_equal(const struct route *a, const struct route *b);

size_t frame_get_header_size(enum frame_transport transport, const struct route *route);

/* Writes the header of a message of `message_size` bytes, and returns the header's size. */
size_t frame_write_header(uint8_t *header, enum frame_transport transport,
                          const struct route *route, size_t message_size);

/* Parses the frame at the start of `bytes`, of which `size` have arrived. */
enum frame_status frame_parse(const uint8_t *bytes, size_t size, enum frame_transport transport,
                              struct frame *frame);

#endif
