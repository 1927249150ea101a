#include "common/shared_mapping.h"

#include <errno.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

void *mapping_create(int fd, size_t bytes)
{
    size_t page_bytes = (size_t)getpagesize();
    bytes = (bytes + page_bytes - 1) & -page_bytes;
    char *reservation =
        mmap(nullptr, bytes + HUGE_PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (reservation == MAP_FAILED)
        return nullptr;
    size_t padding_bytes = -(uintptr_t)reservation % HUGE_PAGE_BYTES;
    int flags = MAP_FIXED | (fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
    char *data = mmap(reservation + padding_bytes, bytes, PROT_READ | PROT_WRITE, flags, fd, 0);
    if (data == MAP_FAILED) {
        int saved_errno = errno;
        munmap(reservation, bytes + HUGE_PAGE_BYTES);
        errno = saved_errno;
        return nullptr;
    }
    if (padding_bytes)
        munmap(reservation, padding_bytes);
    munmap(data + bytes, HUGE_PAGE_BYTES - padding_bytes);
    if (bytes >= HUGE_PAGE_BYTES)
        madvise(data, bytes, MADV_HUGEPAGE);
    return data;
}

void mapping_make_huge(char *begin, const char *end)
{
    for (char *page = begin; page < end; page += HUGE_PAGE_BYTES) {
        /* MADV_COLLAPSE skips a range without resident pages, so populate one. Reading it directly
         * would race with the thread that owns those bytes. */
        if (madvise(page, 1, MADV_POPULATE_READ) != 0 ||
            madvise(page, HUGE_PAGE_BYTES, MADV_COLLAPSE) != 0)
            return;
    }
}
