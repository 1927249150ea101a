/* Formats text for the terminal. All text from a file or another user is printed with
 * print_escaped. */
#ifndef CLIENT_CONVCTL_OUTPUT_FORMAT_H
#define CLIENT_CONVCTL_OUTPUT_FORMAT_H

#include <stdint.h>
#include <stdio.h>

/* Prints `text`, with unprintable characters and invalid UTF-8 bytes as \xNN. */
void print_escaped(FILE *stream, const char *text);
/* Prints "convctl: " and the stored error message to standard error. */
void print_error(void);
/* Prints `count` values, separated by commas. */
void print_integers(FILE *stream, const int64_t *values, int count);

struct formatted_quantity {
    char text[32];
};

/* Formats a time with a unit, such as "1.50 ms". */
struct formatted_quantity format_duration(double ns);
/* Formats a size with a binary unit, such as "64.0 MiB". */
struct formatted_quantity format_size(double bytes);

#endif
