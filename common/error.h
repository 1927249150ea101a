/* The error type of the engine and the daemon. A function that can fail takes a `struct error`,
 * and returns CONVD_OK or the code that it stored there. */
#ifndef COMMON_ERROR_H
#define COMMON_ERROR_H

#include <convd_errors.h>

#define COUNT_ERROR(constant, number, name, meaning) COUNTED_##constant,
enum { CONVD_ERROR_MAP(COUNT_ERROR) ERROR_CODE_COUNT };
#undef COUNT_ERROR

struct error {
    enum convd_error code;
    char message[400]; /* UTF-8 without control characters */
};

/* Returns the name of `code`, such as "not_found", or "unknown". */
const char *error_get_name(int code);

/* Stores `code` and the formatted message in `error`, and returns `code`. */
enum convd_error error_set(struct error *error, enum convd_error code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Calls error_set in a way that lets static analysis see the returned code. */
#define SET_ERROR(error, code, ...) (error_set(error, code, __VA_ARGS__), code)
#define SET_INVALID_ERROR(error, ...) SET_ERROR(error, CONVD_INVALID_ARGUMENT, __VA_ARGS__)
#define SET_NO_MEMORY_ERROR(error)                                                                 \
    SET_ERROR(error, CONVD_OUT_OF_MEMORY, "the daemon is out of memory")

#endif
