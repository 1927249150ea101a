#include "common/operators.h"

#include <string.h>

#define OPERATOR_SCHEMA(name, lowering, ...) {#name, __VA_ARGS__},
const struct operator_schema operator_schemas[OPERATOR_COUNT] = {{"operator", 0, 0, 0, "", ""},
                                                                 OPERATORS(OPERATOR_SCHEMA)};

enum operator_id operator_find(const char *name)
{
    int id = OPERATOR_COUNT - 1;
    while (id > OPERATOR_NONE && strcmp(operator_schemas[id].name, name) != 0)
        id--;
    return (enum operator_id)id;
}

/* Returns whether the first `length` bytes of `list` equal `word`. */
static bool equals_prefix(const char *list, size_t length, const char *word)
{
    return length == strlen(word) && memcmp(list, word, length) == 0;
}

int operator_find_choice(enum operator_id id, const char *name, const char *text)
{
    const char *next = operator_schemas[id].attributes;
    while (*next && !equals_prefix(next, strcspn(next, "= "), name)) {
        next += strcspn(next, " ");
        next += *next == ' ';
    }
    if (!*next)
        return -1;
    next += strlen(name);
    if (*next != '=')
        return 0;
    for (int index = 0; *next == '=' || *next == '|'; index++) {
        size_t length = strcspn(++next, "| ");
        if (equals_prefix(next, length, text))
            return index;
        next += length;
    }
    return -1;
}

bool operator_accepts_attribute(enum operator_id id, const char *name, const char *text)
{
    return operator_find_choice(id, name, text) >= 0;
}

int dtype_from_onnx(int64_t onnx_type)
{
    /* float32, float16, bfloat16, int8, int16, int32, uint8, int64, bool and float64 */
    static const int onnx_types[] = {0, 1, 10, 16, 3, 5, 6, 2, 7, 9, 11};
    int dtype = sizeof onnx_types / sizeof *onnx_types - 1;
    while (dtype && onnx_types[dtype] != onnx_type)
        dtype--;
    return dtype;
}
