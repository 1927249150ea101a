#include "client/lib/base/error.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/error.h"

static thread_local char message[ERROR_MESSAGE_SIZE];

int set_last_error(int code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return code;
}

void save_last_error(struct saved_error *saved)
{
    (void)snprintf(saved->message, sizeof saved->message, "%s", message);
}

const char *convd_message(void)
{
    return message;
}

const char *convd_code_name(int code)
{
    return error_get_name(code);
}
