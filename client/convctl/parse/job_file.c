/* Splits text into lines and tokens, and detects the format of each line. */
#include "client/convctl/parse/job_file.h"

#include <ctype.h>
#include <string.h>

#include "client/convctl/error.h"
#include "client/convctl/parse/enum_names.h"
#include "client/convctl/parse/options.h"
#include "client/convctl/parse/values.h"

constexpr int MAX_LINE_LENGTH = 65535;
constexpr int MAX_TOKENS = 1024;
constexpr char BYTE_ORDER_MARK[] = "\xEF\xBB\xBF";

/* Splits `line` in place, like a shell: quotes group characters, and # starts a comment. */
static bool split_tokens(char *line, char **tokens, int *count)
{
    for (*count = 0;;) {
        while (isspace((unsigned char)*line))
            line++;
        if (!*line || *line == '#')
            return true;
        if (*count == MAX_TOKENS)
            return set_error("the line has more than %d arguments", MAX_TOKENS);
        char *end = line, quote = 0;
        tokens[(*count)++] = line;
        for (; *line && (quote || !isspace((unsigned char)*line)); line++) {
            if (*line == quote)
                quote = 0;
            else if (!quote && (*line == '"' || *line == '\''))
                quote = *line;
            else
                *end++ = *line;
        }
        line += *line != '\0';
        *end = '\0';
    }
}

static bool parse_option_line(struct descriptor_reader *reader, enum convd_op op, char **tokens,
                              int count)
{
    struct settings settings = {.layer.job.op = op};
    if (!options_parse(tokens, &count, OPTIONS_JOB | OPTIONS_SHAPES, &settings))
        return false;
    if (count > 0)
        return set_error("expected an option, not \"%.60s\"", tokens[0]);
    return reader->visit(reader->context, &settings.layer);
}

static bool parse_line(struct descriptor_reader *reader, char *line)
{
    if (line[strspn(line, " \t")] == '{')
        return json_line_read(reader, line);

    char *tokens[MAX_TOKENS];
    int count, op;
    if (!split_tokens(line, tokens, &count))
        return false;
    if (count == 0)
        return true;
    /* MIOpen's log has a prefix before the command. */
    for (int i = 0; i < count; i++)
        if (miopen_is_driver(tokens[i]))
            return miopen_read(reader, tokens + i + 1, count - i - 1);
    bool has_short_option = count > 1 && tokens[1][0] == '-' && tokens[1][1] != '-';
    if (find_name(get_operation_names(), tokens[0], &op) && !has_short_option)
        return parse_option_line(reader, op, tokens + 1, count - 1);
    if (miopen_is_command(tokens[0]))
        return miopen_read(reader, tokens, count);
    if (tokens[0][0] == '[')
        return set_error("a JSON array is not supported; write one object per line");
    return benchdnn_read(reader, tokens, count);
}

/* Copies the next line into `line`, joining lines that end in a backslash, and advances
 * `*text` and `*line_count`. */
static bool read_logical_line(const char **text, const char *end, char *line, int *line_count)
{
    size_t length = 0;
    bool continues = true;
    while (continues && *text < end) {
        for (; *text < end && **text != '\n' && **text != '\r'; ++*text) {
            if (**text == '\0')
                return set_error("the file is not UTF-8 text: it contains a NUL byte");
            if (length == MAX_LINE_LENGTH)
                return set_error("the line is longer than %d bytes", MAX_LINE_LENGTH);
            line[length++] = **text;
        }
        *text += *text < end && **text == '\r';
        *text += *text < end && **text == '\n';
        ++*line_count;
        continues = length > 0 && line[length - 1] == '\\';
        if (continues)
            line[length - 1] = ' ';
    }
    line[length] = '\0';
    return true;
}

bool descriptors_read(struct descriptor_reader *reader, const char *text, size_t size)
{
    const char *end = text + size;
    size_t mark_size = strlen(BYTE_ORDER_MARK);
    if (size >= mark_size && memcmp(text, BYTE_ORDER_MARK, mark_size) == 0)
        text += mark_size;
    for (int line_count = 0; text < end;) {
        char line[MAX_LINE_LENGTH + 1];
        reader->line_number = line_count + 1;
        if (!read_logical_line(&text, end, line, &line_count) || !parse_line(reader, line))
            return false;
    }
    return true;
}
