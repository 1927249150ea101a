#include "common/ini_reader.h"

#include <ctype.h>
#include <errno.h>
#include <ini.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

static_assert(INI_MAX_LINE <= INI_TEXT_SIZE, "a line of inih must fit INI_TEXT_SIZE");

struct parser {
    struct ini_file *file;
    FILE *stream;
    bool stopped; /* by a callback */
};

static bool check_line(const struct parser *parser, const char *line, int size)
{
    struct ini_file *file = parser->file;
    const char *carriage_return = strchr(line, '\r');
    if (file->line_number == 1 && ((unsigned char)line[0] >= 0xfe || !line[0]))
        snprintf(file->error, sizeof file->error, "the file is UTF-16; save it as UTF-8");
    else if (carriage_return && carriage_return[1] > '\r')
        snprintf(file->error, sizeof file->error, "lines must end in LF or CRLF, not CR");
    else if (!strchr(line, '\n') && !feof(parser->stream))
        snprintf(file->error, sizeof file->error,
                 "the line is longer than %d bytes, or is not text", size - 3);
    return !*file->error;
}

static void strip_comment(char *line)
{
    char *marker = strpbrk(line, "#;");
    while (marker && marker > line && !isspace((unsigned char)marker[-1]))
        marker = strpbrk(marker + 1, "#;");
    if (marker)
        *marker = '\0';
}

static char *read_line(char *line, int size, void *context)
{
    struct parser *parser = context;
    struct ini_file *file = parser->file;
    if (parser->stopped || !fgets(line, size, parser->stream))
        return nullptr;
    file->line_number++;
    if (!check_line(parser, line, size))
        return nullptr;

    /* inih would parse an indented line as a continuation of the previous value. */
    const char *text = line;
    if (strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        text += strlen(BYTE_ORDER_MARK);
    text += strspn(text, " \t");
    memmove(line, text, strlen(text) + 1);
    strip_comment(line);
    parser->stopped = line[0] == '[' && !file->on_section(file->context);
    return parser->stopped ? nullptr : line;
}

static int forward_setting(void *context, const char *section, const char *name, const char *value)
{
    struct parser *parser = context;
    parser->stopped = !parser->file->on_setting(parser->file->context, section, name, value);
    return true;
}

bool ini_file_read(struct ini_file *file, const char *path)
{
    struct parser parser = {.file = file, .stream = fopen(path, "re")};
    int invalid_line =
        parser.stream ? ini_parse_stream(read_line, &parser, forward_setting, &parser) : 0;
    struct stat status = {};
    if (!parser.stream || ferror(parser.stream) || fstat(fileno(parser.stream), &status) != 0) {
        file->line_number = 0;
        snprintf(file->error, sizeof file->error, "%s", strerror(errno));
    } else if (invalid_line) {
        file->line_number = invalid_line;
        snprintf(file->error, sizeof file->error, "expected [section] or name = value");
    }
    if (parser.stream)
        fclose(parser.stream);
    file->mode = status.st_mode;
    return !*file->error && !parser.stopped;
}
