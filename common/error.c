#include "common/error.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/utf8.h"

const char *error_get_name(int code)
{
#define NAME_ERROR(constant, number, name, meaning) [number] = (name),
    static const char *const names[ERROR_CODE_COUNT] = {CONVD_ERROR_MAP(NAME_ERROR)};
    return code >= 0 && code < ERROR_CODE_COUNT ? names[code] : "unknown";
}

enum convd_error error_set(struct error *error, enum convd_error code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    utf8_sanitize(error->message);
    error->code = code;
    return code;
}
