/* Monotonic time, in nanoseconds. */
#ifndef COMMON_CLOCK_H
#define COMMON_CLOCK_H

#include <stdint.h>
#include <time.h>

#define MILLISECOND_NS INT64_C(1000000)
#define SECOND_NS (1000 * MILLISECOND_NS)
/* Longer than any real timeout, and safe to add to any time without overflow. */
#define NO_TIMEOUT (INT64_MAX / 4)

static inline int64_t clock_get_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND_NS + now.tv_nsec;
}

static inline struct timespec clock_to_timespec(int64_t ns)
{
    return (struct timespec){.tv_sec = ns / SECOND_NS, .tv_nsec = ns % SECOND_NS};
}

/* Converts non-negative `seconds` to nanoseconds, at most NO_TIMEOUT. */
static inline int64_t clock_from_seconds(double seconds)
{
    double ns = seconds * (double)SECOND_NS;
    return ns < (double)NO_TIMEOUT ? (int64_t)ns : NO_TIMEOUT;
}

#endif
