/* Maps arenas, in the client and the daemon, with huge pages where possible. */
#ifndef COMMON_SHARED_MAPPING_H
#define COMMON_SHARED_MAPPING_H

#include <stddef.h>

#define HUGE_PAGE_BYTES ((size_t)2 << 20)

/* Maps `bytes` of the memfd `fd`, or of private memory if `fd` is -1, read-write and aligned to a
 * huge page. Returns NULL, with errno set, on failure. Unmap it with munmap. */
void *mapping_create(int fd, size_t bytes);

/* Backs the memfd mapping from `begin` to `end`, both aligned to HUGE_PAGE_BYTES, with huge pages
 * now. Most systems do not do that for shared memory by default, and first use of small pages costs
 * five times as much. Has no effect before Linux 6.1. */
void mapping_make_huge(char *begin, const char *end);

#endif
