/* Parses the numeric arguments of the test and benchmark programs. */
#ifndef TESTS_SUPPORT_C_ARGUMENTS_H
#define TESTS_SUPPORT_C_ARGUMENTS_H

#include <stdint.h>

/* Each returns the number in `text`, which may end in a newline. If `text` is not a number in the
 * type's range, the program fails with a message that names the argument `name`. */
int parse_int_argument(const char *name, const char *text);
int64_t parse_int64_argument(const char *name, const char *text);
double parse_double_argument(const char *name, const char *text);

#endif
