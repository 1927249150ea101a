#include "common/setting_values.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

bool parse_boolean(const char *text, bool *value)
{
    static const char *const spellings[] = {"no", "yes", "false", "true", "off", "on", "0", "1"};
    for (size_t i = 0; i < sizeof spellings / sizeof *spellings; i++) {
        if (strcasecmp(text, spellings[i]) == 0) {
            *value = i % 2;
            return true;
        }
    }
    return false;
}

bool parse_byte_size(const char *text, int64_t *bytes)
{
    static const char units[] = "KMGT";
    char *suffix;
    double size = strtod(text, &suffix);
    if (suffix == text)
        return false;
    suffix += strspn(suffix, " \t");
    const char *unit = *suffix ? strchr(units, toupper((unsigned char)*suffix)) : nullptr;
    if (unit) {
        size *= (double)(INT64_C(1) << 10 * (unit - units + 1));
        suffix += tolower((unsigned char)suffix[1]) == 'i' ? 2 : 1;
    }
    suffix += toupper((unsigned char)*suffix) == 'B';
    if (*suffix || !(size >= 0 && size < 0x1p63))
        return false;
    *bytes = (int64_t)size;
    return true;
}
