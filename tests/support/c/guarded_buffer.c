#include "tests/support/c/guarded_buffer.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "engine/shape/view.h"
#include "tests/support/c/assertions.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(memory, bytes) ((void)(memory), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION(memory, bytes) ((void)(memory), (void)(bytes))
#endif

/* Large enough to catch an access that is several rows out of bounds. */
constexpr int64_t GUARD_BYTES = INT64_C(1) << 20;

static void poison_slack_for_asan(const struct guarded_buffer *buffer)
{
    unsigned char *end = buffer->data + buffer->bytes;
    ASAN_POISON_MEMORY_REGION(buffer->pages, buffer->data - buffer->pages);
    ASAN_POISON_MEMORY_REGION(end, buffer->pages + buffer->pages_bytes - end);
}

struct guarded_buffer guarded_buffer_create(int64_t bytes, int64_t margin, bool at_start)
{
    struct guarded_buffer buffer = {.bytes = bytes,
                                    .pages_bytes = round_up(bytes + margin, sysconf(_SC_PAGESIZE))};
    unsigned char *mapping = mmap(nullptr, buffer.pages_bytes + 2 * GUARD_BYTES, PROT_NONE,
                                  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(mapping != MAP_FAILED);
    buffer.pages = mapping + GUARD_BYTES;
    buffer.data = buffer.pages + (at_start ? margin : buffer.pages_bytes - margin - bytes);
    guarded_buffer_set_writable(&buffer, true);
    memset(buffer.pages, POISON_BYTE, buffer.pages_bytes);
    poison_slack_for_asan(&buffer);
    return buffer;
}

void guarded_buffer_destroy(struct guarded_buffer *buffer)
{
    if (!buffer->pages)
        return;
    ASAN_UNPOISON_MEMORY_REGION(buffer->pages, buffer->pages_bytes);
    munmap(buffer->pages - GUARD_BYTES, buffer->pages_bytes + 2 * GUARD_BYTES);
    *buffer = (struct guarded_buffer){};
}

void guarded_buffer_set_writable(const struct guarded_buffer *buffer, bool writable)
{
    int protection = writable ? PROT_READ | PROT_WRITE : PROT_READ;
    if (buffer->pages_bytes > 0) /* qemu-user rejects an empty range */
        REQUIRE(mprotect(buffer->pages, buffer->pages_bytes, protection) == 0);
}

bool guarded_buffer_slack_is_intact(const struct guarded_buffer *buffer)
{
    const unsigned char *end = buffer->data + buffer->bytes;
    ASAN_UNPOISON_MEMORY_REGION(buffer->pages, buffer->pages_bytes);
    bool intact = is_poison(buffer->pages, buffer->data - buffer->pages) &&
                  is_poison(end, buffer->pages + buffer->pages_bytes - end);
    poison_slack_for_asan(buffer);
    return intact;
}

bool is_poison(const void *memory, int64_t bytes)
{
    const unsigned char *first = memory;
    return bytes == 0 || (*first == POISON_BYTE && memcmp(first, first + 1, bytes - 1) == 0);
}
