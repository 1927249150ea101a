/* Fuzzes the frame parser and a daemon with a byte stream. The first byte selects the chunk size,
 * and whether the stream comes from the relay. */
#include <string.h>

#include "proto/frame.h"
#include "tests/fuzz/daemon.h"
#include "tests/fuzz/fuzz.h"

/* Checks that a complete frame is partial without its last byte, and that its header encodes to the
 * same bytes. */
static void check_parser(const uint8_t *bytes, size_t size, enum frame_transport transport)
{
    struct frame frame, truncated;
    if (frame_parse(bytes, size, transport, &frame) != FRAME_COMPLETE)
        return;
    CHECK(frame.size <= size && frame.message + frame.message_size == bytes + frame.size);
    CHECK(frame_parse(bytes, frame.size - 1, transport, &truncated) == FRAME_PARTIAL);
    uint8_t header[FRAME_MAX_HEADER_BYTES];
    size_t header_size = frame_write_header(header, transport, &frame.route, frame.message_size);
    CHECK(bytes + header_size == frame.message && memcmp(header, bytes, header_size) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    size_t first_frame = 1 + FRAME_GREETING_BYTES;
    if (size > first_frame) {
        check_parser(bytes + first_frame, size - first_frame, FRAME_IPC);
        check_parser(bytes + first_frame + 1, size - first_frame - 1, FRAME_TCP);
    }
    if (size == 0)
        return 0;

    size_t chunk_size = 1 + (size_t)(bytes[0] >> 1) * (bytes[0] >> 1);
    daemon_start(bytes[0] & 1);
    for (size_t offset = 1; offset < size; offset += chunk_size)
        daemon_send(bytes + offset, size - offset < chunk_size ? size - offset : chunk_size);
    daemon_stop();
    return 0;
}
