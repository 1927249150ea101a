/* Parses the values of options: numbers, lists, times and names. */
#ifndef CLIENT_CONVCTL_PARSE_VALUES_H
#define CLIENT_CONVCTL_PARSE_VALUES_H

#include "client/include/convd.h"

/* An entry of a name table, which is terminated by a NULL `text`. */
struct named_value {
    const char *text;
    int value;
};

/* Returns `character` in lower case, and '-' for '_'. */
char normalize_name_character(char character);
/* Compares two names, ignoring case and the difference between '-' and '_'. */
bool names_match(const char *a, const char *b);
/* Sets `*value` and returns true if `text` matches one of `names`. Stores no error. */
bool find_name(const struct named_value *names, const char *text, int *value);
/* Calls find_name, and on failure stores an error that lists the valid names. */
bool parse_name(const struct named_value *names, const char *text, int *value);
/* Returns the first name of `value`, or NULL. */
const char *get_value_name(const struct named_value *names, int value);

/* Parses the decimal integer at `*text` and advances past it. Stores no error. */
bool consume_integer(const char **text, int64_t *value);
/* Parses an integer from `min_value` to `max_value`, inclusive. */
bool parse_integer(const char *text, int64_t min_value, int64_t max_value, int64_t *value);
/* Parses a list such as "2", "1,3,224,224" or "1x3x224x224". */
bool parse_integers(const char *text, struct convd_ints *values);
/* Parses a positive time such as "0.5", "2s", "20ms" or "50us". */
bool parse_seconds(const char *text, double *seconds);

#endif
