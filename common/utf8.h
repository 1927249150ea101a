/* Validates and escapes users' text before it goes into a log, a metric or JSON. */
#ifndef COMMON_UTF8_H
#define COMMON_UTF8_H

#include <stdio.h>

/* Returns whether `text` is valid UTF-8 without control characters. */
bool utf8_is_printable(const char *text);

/* Replaces each byte of `text` that is invalid UTF-8 or part of a control character with '?'. */
void utf8_sanitize(char *text);

/* Writes `text` to `out`, sanitized and quoted as both JSON and Prometheus require. */
void utf8_write_quoted(FILE *out, const char *text);

/* Closes `out`, a stream from open_memstream. If memory ran out, frees `*text` and returns
 * false. */
bool close_memory_stream(FILE *out, char **text);

#endif
