/* Parses booleans and sizes, for the INI files and the command line. Both ignore case. */
#ifndef COMMON_SETTING_VALUES_H
#define COMMON_SETTING_VALUES_H

#include <stdint.h>

/* For error messages. */
#define BOOLEAN_SPELLINGS "yes or no, true or false, on or off, 1 or 0"

/* Returns false unless `text` is one of BOOLEAN_SPELLINGS. */
bool parse_boolean(const char *text, bool *value);

/* Parses a non-negative number with an optional unit: K, M, G or T, which are powers of 1024, also
 * spelled like Gi, GB or GiB. Returns false for other text, and from 2^63 bytes. */
bool parse_byte_size(const char *text, int64_t *bytes);

#endif
