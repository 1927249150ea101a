#include "server/inference/json_header.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A `data` array is replaced by a string of this byte, the array's offset and its size. No UTF-8
 * text or JSON escape yields the byte, so a request cannot forge such a string. */
static constexpr char PLACEHOLDER_PREFIX = (char)0xff;
static constexpr size_t MAX_PLACEHOLDER_BYTES = 48;
/* The nesting depth of a tensor's members: the request, `inputs`, and the tensor. */
static constexpr int TENSOR_DEPTH = 3;
/* Bounds the recursion of cJSON. */
static constexpr int MAX_DEPTH = 32;

/* Returns the offset after the string that starts at `offset`, or `size`. */
static size_t skip_string(const char *text, size_t size, size_t offset)
{
    for (offset++; offset < size; offset += text[offset] == '\\' ? 2 : 1)
        if (text[offset] == '"')
            return offset + 1;
    return size;
}

/* Returns the offset after the array that starts at `offset`, or 0 if it does not end. */
static size_t skip_array(const char *text, size_t size, size_t offset)
{
    for (size_t depth = 0; offset < size; offset++) {
        depth += text[offset] == '[';
        if (text[offset] == ']' && --depth == 0)
            return offset + 1;
    }
    return 0;
}

/* Copies `text` to `out`, which holds MAX_JSON_HEADER_BYTES and a placeholder, and replaces each
 * `data` array. */
static enum convd_error replace_data_arrays(const char *text, size_t size, char *out,
                                            struct error *error)
{
    static const char key[] = "\"data\"";
    size_t length = 0;
    int depth = 0;
    bool follows_key = false;
    for (size_t offset = 0, end; offset < size; offset = end) {
        char character = text[offset];
        bool is_data = follows_key && character == '[';
        end = is_data            ? skip_array(text, size, offset)
              : character == '"' ? skip_string(text, size, offset)
                                 : offset + 1;
        if (end == 0)
            return SET_INVALID_ERROR(error, "the data array at byte %zu does not end", offset);
        size_t token_size = end - offset;
        if (length + (is_data ? 0 : token_size) > MAX_JSON_HEADER_BYTES)
            return SET_INVALID_ERROR(
                error, "the request has over %zu bytes of JSON outside its data arrays",
                MAX_JSON_HEADER_BYTES);
        if (is_data) {
            length += (size_t)snprintf(out + length, MAX_PLACEHOLDER_BYTES, "\"%c%zu %zu\"",
                                       PLACEHOLDER_PREFIX, offset, token_size);
            follows_key = false;
            continue;
        }
        if (memchr(text + offset, PLACEHOLDER_PREFIX, token_size) ||
            memchr(text + offset, '\0', token_size))
            return SET_INVALID_ERROR(error,
                                     "the JSON has binary data at byte %zu; "
                                     "Inference-Header-Content-Length must be the JSON's size",
                                     offset);
        depth += (character == '{' || character == '[') - (character == '}' || character == ']');
        if (depth > MAX_DEPTH)
            return SET_INVALID_ERROR(error, "the JSON is nested over %d levels deep", MAX_DEPTH);
        if (!strchr(": \t\r\n", character))
            follows_key = depth == TENSOR_DEPTH && token_size == strlen(key) &&
                          memcmp(text + offset, key, token_size) == 0;
        memcpy(out + length, text + offset, token_size);
        length += token_size;
    }
    out[length] = '\0';
    return CONVD_OK;
}

enum convd_error json_header_parse(const char *text, size_t size, cJSON **document,
                                   struct error *error)
{
    char *header = malloc(MAX_JSON_HEADER_BYTES + MAX_PLACEHOLDER_BYTES);
    if (!header)
        return SET_NO_MEMORY_ERROR(error);
    const char *end = header;
    enum convd_error code = replace_data_arrays(text, size, header, error);
    if (!code && !(*document = cJSON_ParseWithOpts(header, &end, true)))
        code = *end ? SET_INVALID_ERROR(error, "the request is not valid JSON near: %.24s", end)
                    : SET_INVALID_ERROR(error, "the request's JSON is incomplete after %zu bytes",
                                        size);
    else if (!code && !cJSON_IsObject(*document))
        code = SET_INVALID_ERROR(error, "the request must be a JSON object with inputs");
    free(header);
    return code;
}

bool json_header_find_data(const cJSON *tensor, size_t *offset, size_t *size)
{
    char *placeholder = cJSON_GetStringValue(cJSON_GetObjectItemCaseSensitive(tensor, "data"));
    if (!placeholder || *placeholder != PLACEHOLDER_PREFIX)
        return false;
    *offset = strtoull(placeholder + 1, &placeholder, 10);
    *size = strtoull(placeholder, nullptr, 10);
    return true;
}
