#include "client/convctl/output/format.h"

#include <inttypes.h>
#include <locale.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

#include "client/convctl/error.h"

void print_escaped(FILE *stream, const char *text)
{
    static bool has_utf8_locale;
    if (!has_utf8_locale)
        has_utf8_locale = setlocale(LC_CTYPE, "C.UTF-8") != nullptr;
    for (const char *end = text + strlen(text); text < end;) {
        wchar_t character;
        size_t size = mbrtowc(&character, text, end - text, &(mbstate_t){});
        if (size <= (size_t)(end - text) && iswprint(character)) {
            fwrite(text, 1, size, stream);
            text += size;
        } else {
            fprintf(stream, "\\x%02x", (unsigned char)*text++);
        }
    }
}

void print_error(void)
{
    fflush(stdout);
    fputs("convctl: ", stderr);
    print_escaped(stderr, get_error_message());
    fputc('\n', stderr);
}

void print_integers(FILE *stream, const int64_t *values, int count)
{
    for (int i = 0; i < count; i++)
        fprintf(stream, "%s%" PRId64, i ? "," : "", values[i]);
}

static struct formatted_quantity format_quantity(double value, double unit_ratio,
                                                 const char *const *units)
{
    int unit = 0;
    for (; value >= unit_ratio && units[unit + 1]; unit++)
        value /= unit_ratio;
    struct formatted_quantity quantity;
    int decimals = unit == 0 || value >= 100 ? 0 : value >= 10 ? 1 : 2;
    snprintf(quantity.text, sizeof quantity.text, "%.*f %s", decimals, value, units[unit]);
    return quantity;
}

struct formatted_quantity format_duration(double ns)
{
    return format_quantity(ns, 1000, (const char *const[]){"ns", "us", "ms", "s", nullptr});
}

struct formatted_quantity format_size(double bytes)
{
    return format_quantity(bytes, 1024,
                           (const char *const[]){"B", "KiB", "MiB", "GiB", "TiB", nullptr});
}
