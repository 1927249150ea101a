#include "common/utf8.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Returns the size in bytes of the printable character at the start of `text`, or 0. */
static int get_character_length(const char *text)
{
    static const uint32_t min_code_point[] = {[2] = 0xa0, [3] = 0x800, [4] = 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    if (bytes[0] < 0xc0 || bytes[0] >= 0xf8)
        return bytes[0] >= ' ' && bytes[0] <= '~';

    int length = 2 + (bytes[0] >= 0xe0) + (bytes[0] >= 0xf0);
    uint32_t code_point = bytes[0] & (0x7fU >> length);
    for (int i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        code_point = code_point << 6 | (bytes[i] & 0x3f);
    }
    bool is_surrogate = code_point >= 0xd800 && code_point <= 0xdfff;
    return code_point >= min_code_point[length] && code_point <= 0x10ffff && !is_surrogate ? length
                                                                                           : 0;
}

bool utf8_is_printable(const char *text)
{
    for (int length; (length = get_character_length(text)) > 0;)
        text += length;
    return *text == '\0';
}

void utf8_sanitize(char *text)
{
    while (*text) {
        int length = get_character_length(text);
        if (length == 0)
            *text = '?';
        else
            text += length;
    }
}

void utf8_write_quoted(FILE *out, const char *text)
{
    putc_unlocked('"', out);
    while (*text) {
        int length = get_character_length(text);
        if (*text == '"' || *text == '\\')
            putc_unlocked('\\', out);
        fwrite_unlocked(length ? text : "?", 1, length ? length : 1, out);
        text += length ? length : 1;
    }
    putc_unlocked('"', out);
}

bool close_memory_stream(FILE *out, char **text)
{
    bool is_complete = !ferror(out);
    if (fclose(out) == 0 && is_complete && *text)
        return true;
    free(*text);
    *text = nullptr;
    return false;
}
