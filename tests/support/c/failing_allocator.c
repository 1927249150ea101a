#include "tests/support/c/failing_allocator.h"

#include <errno.h>
#include <search.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static atomic_int attempt_count, first_failure;
static atomic_bool is_failure_persistent;
static _Atomic int64_t live_count;
static thread_local bool is_thread_exempt;

void allocator_fail_at(int ordinal, bool is_persistent)
{
    attempt_count = 0;
    is_failure_persistent = is_persistent;
    first_failure = ordinal;
}

bool allocator_has_failed(void)
{
    return first_failure > 0 && attempt_count >= first_failure;
}

void allocator_exempt_thread(bool exempt)
{
    is_thread_exempt = exempt;
}

int64_t allocator_get_live_count(void)
{
    return live_count;
}

/* Returns whether the next allocation may succeed. If so, adds `unit_count` to the live count. */
static bool admit_allocation(int unit_count)
{
    int ordinal = first_failure > 0 && !is_thread_exempt ? ++attempt_count : 0;
    if (ordinal > 0 &&
        (ordinal == first_failure || (is_failure_persistent && ordinal > first_failure))) {
        errno = ENOMEM;
        return false;
    }
    live_count += unit_count;
    return true;
}

/* NOLINTBEGIN(readability-redundant-parentheses): typeof requires them. */
typeof(malloc) __real_malloc;
typeof(calloc) __real_calloc;
typeof(realloc) __real_realloc;
typeof(reallocarray) __real_reallocarray;
typeof(aligned_alloc) __real_aligned_alloc;
typeof(posix_memalign) __real_posix_memalign;
typeof(free) __real_free;
typeof(mmap) __real_mmap;
typeof(munmap) __real_munmap;
typeof(tsearch) __real_tsearch;
typeof(tdelete) __real_tdelete;
/* NOLINTEND(readability-redundant-parentheses) */

void *__wrap_malloc(size_t size)
{
    return admit_allocation(1) ? __real_malloc(size) : nullptr;
}

void *__wrap_calloc(size_t count, size_t size)
{
    return admit_allocation(1) ? __real_calloc(count, size) : nullptr;
}

void *__wrap_realloc(void *block, size_t size)
{
    return admit_allocation(!block) ? __real_realloc(block, size) : nullptr;
}

void *__wrap_reallocarray(void *block, size_t count, size_t size)
{
    return admit_allocation(!block) ? __real_reallocarray(block, count, size) : nullptr;
}

void *__wrap_aligned_alloc(size_t alignment, size_t size)
{
    return admit_allocation(1) ? __real_aligned_alloc(alignment, size) : nullptr;
}

int __wrap_posix_memalign(void **block, size_t alignment, size_t size)
{
    return admit_allocation(1) ? __real_posix_memalign(block, alignment, size) : ENOMEM;
}

void __wrap_free(void *block)
{
    live_count -= block != nullptr;
    __real_free(block);
}

/* Returns the number of pages in `size` bytes. Mappings are counted in pages because they may be
 * partly unmapped. */
static int count_pages(size_t size)
{
    return (int)((size + (size_t)getpagesize() - 1) / (size_t)getpagesize());
}

void *__wrap_mmap(void *address, size_t size, int protection, int flags, int file, off_t offset)
{
    return admit_allocation(flags & MAP_FIXED ? 0 : count_pages(size))
               ? __real_mmap(address, size, protection, flags, file, offset)
               : MAP_FAILED;
}

int __wrap_munmap(void *address, size_t size)
{
    live_count -= count_pages(size);
    return __real_munmap(address, size);
}

void *__wrap_tsearch(const void *key, void **root, __compar_fn_t compare)
{
    return admit_allocation(1) ? __real_tsearch(key, root, compare) : nullptr;
}

void *__wrap_tdelete(const void *key, void **root, __compar_fn_t compare)
{
    void *parent = __real_tdelete(key, root, compare);
    live_count -= parent != nullptr;
    return parent;
}
