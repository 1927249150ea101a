/* Buffers that detect out-of-bounds accesses. Each lies between inaccessible guard pages, which
 * also catch the masked loads that ASan misses. The slack between the data and the guard pages is
 * filled with POISON_BYTE. */
#ifndef TESTS_SUPPORT_C_GUARDED_BUFFER_H
#define TESTS_SUPPORT_C_GUARDED_BUFFER_H

#include <stdint.h>

/* An element that consists of this byte is a NaN in every floating-point type. */
constexpr int POISON_BYTE = 0xff;

struct guarded_buffer {
    unsigned char *data;
    int64_t bytes;
    unsigned char *pages; /* the accessible pages */
    int64_t pages_bytes;
};

/* Returns a buffer of `bytes` bytes, filled with POISON_BYTE. It ends `margin` bytes before the
 * upper guard or, if `at_start`, starts `margin` bytes after the lower guard. */
struct guarded_buffer guarded_buffer_create(int64_t bytes, int64_t margin, bool at_start);
void guarded_buffer_destroy(struct guarded_buffer *buffer); /* accepts a zeroed struct */

void guarded_buffer_set_writable(const struct guarded_buffer *buffer, bool writable);
bool guarded_buffer_slack_is_intact(const struct guarded_buffer *buffer);

bool is_poison(const void *memory, int64_t bytes);

#endif
