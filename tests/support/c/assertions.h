/* Assertions that print the failure context and terminate the test program. */
#ifndef TESTS_SUPPORT_C_ASSERTIONS_H
#define TESTS_SUPPORT_C_ASSERTIONS_H

#include <stddef.h>

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0 : fail("%s:%d: expected %s", __FILE__, __LINE__, #condition))

/* Asserts that `call` returns CONVD_OK. Otherwise prints the message that it stored in `error`. */
#define REQUIRE_OK(call, error)                                                                    \
    ((call) == CONVD_OK ? (void)0 : fail("%s:%d: %s", __FILE__, __LINE__, (error).message))

/* Prints the message and the failure context, and exits with EXIT_FAILURE. */
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char *format, ...);

/* Sets the description of the current test, which is printed after a failure, a crash or a
 * sanitizer report. */
[[gnu::format(printf, 1, 2)]] void set_failure_context(const char *format, ...);

/* Returns `count` zeroed elements of `size` bytes each. Fails the test if allocation fails. */
[[nodiscard]] void *allocate_zeroed(size_t count, size_t size);

#endif
