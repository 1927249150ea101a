#include "client/convctl/output/table.h"

#include <stdlib.h>
#include <string.h>

#include "client/convctl/error.h"
#include "client/convctl/output/format.h"

constexpr int MAX_COLUMNS = 16;

bool print_json(const cJSON *value)
{
    char *json = cJSON_PrintUnformatted(value);
    if (!json)
        return set_error("out of memory");
    puts(json);
    free(json);
    return true;
}

static bool ends_with(const char *text, const char *suffix)
{
    return strlen(text) >= strlen(suffix) &&
           strcmp(text + strlen(text) - strlen(suffix), suffix) == 0;
}

static void print_value(FILE *stream, const cJSON *member)
{
    if (cJSON_IsString(member)) {
        print_escaped(stream, member->valuestring);
    } else if (cJSON_IsNumber(member) &&
               (ends_with(member->string, "bytes") || ends_with(member->string, "memory"))) {
        fputs(format_size(member->valuedouble).text, stream);
    } else if (cJSON_IsObject(member)) {
        for (const cJSON *child = member->child; child; child = child->next) {
            print_escaped(stream, child->string);
            fputc(' ', stream);
            print_value(stream, child);
            fputs(child->next ? ", " : "", stream);
        }
    } else if (member) {
        char *json = cJSON_PrintUnformatted(member);
        print_escaped(stream, json ? json : "");
        free(json);
    }
}

/* Returns the display text of `member`, which the caller frees, or NULL if allocation fails. */
static char *format_value(const cJSON *member)
{
    char *text = nullptr;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    if (!stream)
        return nullptr;
    print_value(stream, member);
    fclose(stream);
    return text;
}

int print_cell(FILE *stream, const cJSON *row, const char *column, int width)
{
    char *text = format_value(cJSON_GetObjectItemCaseSensitive(row, column));
    int length = text ? (int)strlen(text) : 0;
    if (stream)
        fprintf(stream, "%-*s", width, text ? text : "");
    free(text);
    return length;
}

bool is_table(const cJSON *member)
{
    return cJSON_IsArray(member) && cJSON_IsObject(member->child);
}

void print_table(FILE *stream, const cJSON *rows, const char *indent)
{
    const char *columns[MAX_COLUMNS];
    int widths[MAX_COLUMNS], column_count = 0;
    if (!is_table(rows))
        return;
    for (const cJSON *column = rows->child->child; column && column_count < MAX_COLUMNS;
         column = column->next) {
        if (is_table(column))
            continue;
        int width = (int)strlen(column->string);
        for (const cJSON *row = rows->child; row; row = row->next) {
            int length = print_cell(nullptr, row, column->string, 0);
            width = length > width ? length : width;
        }
        columns[column_count] = column->string;
        widths[column_count++] = width + 2;
    }
    if (column_count > 0)
        widths[column_count - 1] = 0;
    fputs(indent, stream);
    for (int i = 0; i < column_count; i++) {
        print_escaped(stream, columns[i]);
        fprintf(stream, "%*s", widths[i] ? widths[i] - (int)strlen(columns[i]) : 0, "");
    }
    for (const cJSON *row = rows->child; row; row = row->next) {
        fprintf(stream, "\n%s", indent);
        for (int i = 0; i < column_count; i++)
            print_cell(stream, row, columns[i], widths[i]);
    }
    fputc('\n', stream);
}
