/* Injects allocation failures, by wrapping the C library's allocators with the linker's --wrap. */
#ifndef TESTS_SUPPORT_C_FAILING_ALLOCATOR_H
#define TESTS_SUPPORT_C_FAILING_ALLOCATOR_H

#include <stdint.h>

/* Makes allocation number `ordinal` fail, counting from 1, and all later ones if `is_persistent`.
 * An `ordinal` of 0 disables injection. */
void allocator_fail_at(int ordinal, bool is_persistent);
bool allocator_has_failed(void);

/* Sets whether the calling thread's allocations are exempt from numbering and from failure. */
void allocator_exempt_thread(bool exempt);

/* Returns the number of heap blocks, mapped pages and tsearch entries that have not been freed. */
int64_t allocator_get_live_count(void);

#endif
