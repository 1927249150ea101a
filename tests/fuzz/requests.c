/* Fuzzes a daemon with correctly framed requests. The first byte selects whether they come from the
 * relay. A separator delimits them, because length prefixes would not survive mutation. */
#include <string.h>

#include "proto/frame.h"
#include "tests/fuzz/daemon.h"
#include "tests/fuzz/fuzz.h"

#define SEPARATOR "|next|"

static void send_request(const uint8_t *message, size_t size, uint32_t id)
{
    struct route route = route_make_for_request(id);
    uint8_t *frame = malloc(FRAME_MAX_HEADER_BYTES + size);
    size_t header_size = frame_write_header(frame, FRAME_IPC, &route, size);
    memcpy(frame + header_size, message, size);
    daemon_send(frame, header_size + size);
    free(frame);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    if (size == 0)
        return 0;
    daemon_start(bytes[0] & 1);
    daemon_send(frame_get_greeting(FRAME_REQ), FRAME_GREETING_BYTES);
    for (size_t offset = 1, id = 1; offset < size; id++) {
        const uint8_t *end = memmem(bytes + offset, size - offset, SEPARATOR, strlen(SEPARATOR));
        size_t length = end ? (size_t)(end - bytes) - offset : size - offset;
        send_request(bytes + offset, length, id);
        offset += length + strlen(SEPARATOR);
    }
    daemon_stop();
    return 0;
}
