#include "tests/support/c/arguments.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/c/assertions.h"

/* Returns whether a strto* call converted all of `text`, given the `end` that it stored. */
static bool is_fully_converted(const char *text, const char *end)
{
    return !errno && end != text && !end[strspn(end, "\n")];
}

static int64_t parse_integer(const char *name, const char *text, int64_t min, int64_t max)
{
    char *end;
    errno = 0;
    int64_t value = strtoll(text, &end, 10);
    if (!is_fully_converted(text, end) || value < min || value > max)
        fail("invalid %s \"%s\": expected an integer from %" PRId64 " to %" PRId64, name, text, min,
             max);
    return value;
}

int parse_int_argument(const char *name, const char *text)
{
    return (int)parse_integer(name, text, INT_MIN, INT_MAX);
}

int64_t parse_int64_argument(const char *name, const char *text)
{
    return parse_integer(name, text, INT64_MIN, INT64_MAX);
}

double parse_double_argument(const char *name, const char *text)
{
    char *end;
    errno = 0;
    double value = strtod(text, &end);
    if (!is_fully_converted(text, end))
        fail("invalid %s \"%s\": expected a number", name, text);
    return value;
}
