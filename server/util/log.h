/* The daemon's log. */
#ifndef SERVER_UTIL_LOG_H
#define SERVER_UTIL_LOG_H

#include <syslog.h>

/* Writes one sanitized line to standard error, with the syslog `priority` if that is the
 * journal. */
[[gnu::format(printf, 2, 3)]] void log_message(int priority, const char *format, ...);
#define log_warning(...) log_message(LOG_WARNING, __VA_ARGS__)

#endif
