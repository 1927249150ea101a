/* Parses a line of a shapes file, such as {"op": "conv", "x": [1, 3, 8, 8], "w": [4, 3, 3, 3],
 * "stride": 2}. */
#include <cjson/cJSON.h>
#include <stdio.h>
#include <string.h>

#include "client/convctl/error.h"
#include "client/convctl/parse/enum_names.h"
#include "client/convctl/parse/job_file.h"
#include "client/convctl/parse/options.h"
#include "client/convctl/parse/values.h"

constexpr int MAX_VALUE_SIZE = 512;

static void append_text(char *text, size_t size, const char *suffix)
{
    size_t length = strlen(text);
    snprintf(text + length, size - length, "%s", suffix);
}

/* Appends `value` to `text` in the syntax of an option: [[0, 1], [2, 2]] becomes 0:1,2:2.
 * `separators` has one character per nesting level. */
static bool format_option_value(const cJSON *value, const char *separators, char *text)
{
    char number[32];
    if (cJSON_IsArray(value) && *separators) {
        for (const cJSON *item = value->child; item; item = item->next) {
            append_text(text, MAX_VALUE_SIZE,
                        (char[]){item == value->child ? '\0' : *separators, '\0'});
            if (!format_option_value(item, separators + 1, text))
                return false;
        }
    } else if (cJSON_IsNumber(value)) {
        snprintf(number, sizeof number, "%.17g", value->valuedouble);
        append_text(text, MAX_VALUE_SIZE, number);
    } else if (cJSON_IsString(value)) {
        append_text(text, MAX_VALUE_SIZE, value->valuestring);
    } else if (cJSON_IsBool(value)) {
        append_text(text, MAX_VALUE_SIZE, cJSON_IsTrue(value) ? "true" : "false");
    } else {
        return set_error("expected a number, a string or a list of them");
    }
    return strlen(text) + 1 < MAX_VALUE_SIZE ||
           set_error("the value is longer than %d bytes", MAX_VALUE_SIZE - 2);
}

static bool parse_member(const cJSON *member, struct settings *settings)
{
    enum { LABEL, IGNORED, BIAS, RESIDUAL, OP };
    /* Notes and a test case's data do not affect plans. */
    static const struct named_value keys[] = {
        {"name", LABEL},
        {"class", LABEL},
        {"source", LABEL},
        {"kind", LABEL},
        {"note", IGNORED},
        {"fill", IGNORED},
        {"poke", IGNORED},
        {"view", IGNORED},
        {"expect", IGNORED},
        {"bias", BIAS},
        {"residual", RESIDUAL},
        {"op", OP},
        {},
    };
    struct layer_spec *layer = &settings->layer;
    int role = -1;
    find_name(keys, member->string, &role);
    if (role == IGNORED || cJSON_IsNull(member))
        return true;
    char value_text[MAX_VALUE_SIZE] = "";
    if (!format_option_value(member, ",:", value_text))
        return false;
    if (role == LABEL) {
        append_text(layer->label, sizeof layer->label, layer->label[0] ? " " : "");
        append_text(layer->label, sizeof layer->label, value_text);
        return true;
    }
    if (role == OP)
        return parse_name(get_operation_names(), value_text, (int *)&layer->job.op);

    const char *name = role == BIAS ? "with-bias" : role == RESIDUAL ? "with-residual" : nullptr;
    const struct option_spec *option =
        option_find(name ? name : member->string, OPTIONS_JOB | OPTIONS_SHAPES);
    if (!option)
        return set_error("unknown key");
    if (option_borrows_text(option))
        return cJSON_IsString(member) ? option_apply(option, member->valuestring, settings)
                                      : set_error("expected a string");
    return option_apply(option, value_text, settings);
}

bool json_line_read(struct descriptor_reader *reader, const char *line)
{
    const char *end = line;
    cJSON *object = cJSON_ParseWithOpts(line, &end, true);
    if (!object)
        return set_error("the JSON is malformed at column %td; each job must be on one line",
                         end - line + 1);
    struct settings settings = {};
    bool ok = true;
    for (const cJSON *member = object->child; ok && member; member = member->next)
        ok = parse_member(member, &settings) || prefix_error("\"%.60s\"", member->string);
    ok = ok && reader->visit(reader->context, &settings.layer);
    cJSON_Delete(object);
    return ok;
}
