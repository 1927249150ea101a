#include "client/convctl/error.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "client/include/convd.h"

static char message[PATH_MAX + 1024];

bool set_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return false;
}

bool prefix_error(const char *format, ...)
{
    char context[PATH_MAX], cause[sizeof message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    memcpy(cause, message, sizeof cause);
    return set_error("%s: %s", context, cause);
}

bool check_status(int code)
{
    return code == CONVD_OK || set_error("%s", convd_message());
}

const char *get_error_message(void)
{
    return message;
}
