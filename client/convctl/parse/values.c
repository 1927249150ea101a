#include "client/convctl/parse/values.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/convctl/error.h"

char normalize_name_character(char character)
{
    return character == '_' ? '-' : tolower((unsigned char)character);
}

bool names_match(const char *a, const char *b)
{
    while (*a && normalize_name_character(*a) == normalize_name_character(*b))
        a++, b++;
    return *a == *b;
}

bool find_name(const struct named_value *names, const char *text, int *value)
{
    for (; names->text; names++) {
        if (names_match(names->text, text)) {
            *value = names->value;
            return true;
        }
    }
    return false;
}

bool parse_name(const struct named_value *names, const char *text, int *value)
{
    if (find_name(names, text, value))
        return true;
    char choices[512] = "";
    for (const struct named_value *name = names; name->text; name++) {
        size_t length = strlen(choices);
        snprintf(choices + length, sizeof choices - length, "%s%s", length ? ", " : "", name->text);
    }
    return set_error("\"%.60s\" is not one of %s", text, choices);
}

const char *get_value_name(const struct named_value *names, int value)
{
    while (names->text && names->value != value)
        names++;
    return names->text;
}

bool consume_integer(const char **text, int64_t *value)
{
    char *end;
    errno = 0;
    *value = strtoll(*text, &end, 10);
    bool parsed = end != *text && errno == 0;
    *text = end;
    return parsed;
}

bool parse_integer(const char *text, int64_t min_value, int64_t max_value, int64_t *value)
{
    const char *rest = text;
    return (consume_integer(&rest, value) && !*rest && *value >= min_value &&
            *value <= max_value) ||
           set_error("\"%.60s\" is not an integer from %" PRId64 " to %" PRId64, text, min_value,
                     max_value);
}

bool parse_integers(const char *text, struct convd_ints *values)
{
    const char *rest = text;
    *values = (struct convd_ints){};
    while (values->count < CONVD_MAX_RANK &&
           consume_integer(&rest, &values->value[values->count])) {
        values->count++;
        if (!*rest)
            return true;
        if (!strchr(",x", *rest++))
            break;
    }
    return set_error("\"%.60s\" is not a list of up to %d integers, such as 2 or 1,2", text,
                     CONVD_MAX_RANK);
}

bool parse_seconds(const char *text, double *seconds)
{
    static const struct named_value units_per_second[] = {
        {"", 1}, {"s", 1}, {"ms", 1000}, {"us", 1000000}, {}};
    char *unit;
    int divisor;
    double number = strtod(text, &unit);
    if (!(number > 0 && isfinite(number)) || !find_name(units_per_second, unit, &divisor))
        return set_error("\"%.60s\" is not a positive time, such as 2, 0.5s or 20ms", text);
    *seconds = number / divisor;
    return true;
}
