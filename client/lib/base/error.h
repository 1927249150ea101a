/* The calling thread's last error message, which convd_message returns. */
#ifndef CLIENT_LIB_BASE_ERROR_H
#define CLIENT_LIB_BASE_ERROR_H

#include "client/include/convd.h"

constexpr int ERROR_MESSAGE_SIZE = 640;

/* Sets the message and returns `code`. The arguments must not point into the current message. */
[[gnu::format(printf, 2, 3)]] int set_last_error(int code, const char *format, ...);

/* A copy of the message, to keep it across calls that may overwrite it. */
struct saved_error {
    char message[ERROR_MESSAGE_SIZE];
};

void save_last_error(struct saved_error *saved);

static inline int set_no_memory_error(void)
{
    set_last_error(CONVD_OUT_OF_MEMORY, "this process is out of memory");
    return CONVD_OUT_OF_MEMORY;
}

#endif
