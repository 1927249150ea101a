#include "proto/frame.h"

#include <endian.h>
#include <string.h>

#include "proto/convd.pb-c.h"

constexpr uint8_t IPC_MESSAGE_TYPE = 1;
constexpr unsigned LAST_WORD_BIT = 0x80U;

const uint8_t *frame_get_greeting(enum frame_role role)
{
    static const uint8_t request[FRAME_GREETING_BYTES] = {0, 'S', 'P', 0, 0, FRAME_REQ};
    static const uint8_t reply[FRAME_GREETING_BYTES] = {0, 'S', 'P', 0, 0, FRAME_REP};
    return role == FRAME_REQ ? request : reply;
}

struct route route_make_for_request(uint32_t id)
{
    struct route route = {.size = ROUTE_WORD_BYTES};
    uint32_t word = htobe32(id);
    memcpy(route.bytes, &word, sizeof word);
    route.bytes[0] |= LAST_WORD_BIT;
    return route;
}

bool route_equal(const struct route *a, const struct route *b)
{
    return a->size == b->size && memcmp(a->bytes, b->bytes, a->size) == 0;
}

static size_t get_route_offset(enum frame_transport transport)
{
    return (transport == FRAME_IPC) + sizeof(uint64_t);
}

size_t frame_get_header_size(enum frame_transport transport, const struct route *route)
{
    return get_route_offset(transport) + route->size;
}

size_t frame_write_header(uint8_t *header, enum frame_transport transport,
                          const struct route *route, size_t message_size)
{
    uint64_t length = htobe64(route->size + message_size);
    if (transport == FRAME_IPC)
        *header++ = IPC_MESSAGE_TYPE;
    memcpy(header, &length, sizeof length);
    memcpy(header + sizeof length, route->bytes, route->size);
    return frame_get_header_size(transport, route);
}

enum frame_status frame_parse(const uint8_t *bytes, size_t size, enum frame_transport transport,
                              struct frame *frame)
{
    size_t start = get_route_offset(transport);
    frame->size = 0;
    if (transport == FRAME_IPC && size > 0 && bytes[0] != IPC_MESSAGE_TYPE)
        return FRAME_MALFORMED;
    if (size < start)
        return FRAME_PARTIAL;

    uint64_t length;
    memcpy(&length, bytes + start - sizeof length, sizeof length);
    length = be64toh(length);

    /* Read the route first, so that an oversized request can get an error reply. */
    struct route *route = &frame->route;
    route->size = 0;
    do {
        route->size += ROUTE_WORD_BYTES;
        if (route->size > length || route->size > ROUTE_MAX_BYTES)
            return FRAME_MALFORMED;
        if (start + route->size > size)
            return FRAME_PARTIAL;
    } while (!(bytes[start + route->size - ROUTE_WORD_BYTES] & LAST_WORD_BIT));
    memcpy(route->bytes, bytes + start, route->size);

    frame->message_size = length - route->size;
    if (frame->message_size > CONVD__CONSTANT__MAX_MESSAGE_BYTES)
        return FRAME_TOO_LARGE;
    frame->size = start + length;
    frame->message = bytes + start + route->size;
    return size < frame->size ? FRAME_PARTIAL : FRAME_COMPLETE;
}
