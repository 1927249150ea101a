#include "server/inference/tensor_json.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine/scalar_convert.h"

static const struct datatype {
    const char *name;
    int max_text_bytes; /* of one element */
    int digit_count;    /* that identifies every value of a floating-point type */
    int64_t min, max;   /* of an integer type */
} datatypes[DTYPE_COUNT] = {
    [DTYPE_NONE] = {.name = "INVALID"},
    [DTYPE_F32] = {"FP32", 15, .digit_count = 9},
    [DTYPE_F16] = {"FP16", 15, .digit_count = 9},
    [DTYPE_BF16] = {"BF16", 15, .digit_count = 9},
    [DTYPE_F64] = {"FP64", 24, .digit_count = 17},
    [DTYPE_I8] = {"INT8", 4, .min = INT8_MIN, .max = INT8_MAX},
    [DTYPE_I16] = {"INT16", 6, .min = INT16_MIN, .max = INT16_MAX},
    [DTYPE_I32] = {"INT32", 11, .min = INT32_MIN, .max = INT32_MAX},
    [DTYPE_I64] = {"INT64", 20, .min = INT64_MIN, .max = INT64_MAX},
    [DTYPE_U8] = {"UINT8", 3, .max = UINT8_MAX},
    [DTYPE_BOOL] = {"BOOL", 5, .max = 1},
};

/* The text of one element, which a delimiter follows. */
struct token {
    const char *text;
    size_t size;
};

const char *datatype_get_name(enum dtype dtype)
{
    return datatypes[dtype].name;
}

static bool is_space(char character)
{
    return character == ' ' || character == '\n' || character == '\r' || character == '\t';
}

static bool token_equals(struct token token, const char *text)
{
    return token.size == strlen(text) && memcmp(token.text, text, token.size) == 0;
}

/* Advances `*position` past decimal digits. Returns false if there are none. */
static bool skip_digits(const char **position)
{
    const char *start = *position;
    while (**position >= '0' && **position <= '9')
        ++*position;
    return *position > start;
}

/* Rejects the forms that strtod accepts and JSON does not, such as hexadecimal. */
static bool is_number(struct token token, bool must_be_integer)
{
    const char *position = token.text + (*token.text == '-');
    bool is_valid = skip_digits(&position);
    if (!must_be_integer && *position == '.') {
        position++;
        is_valid &= skip_digits(&position);
    }
    if (!must_be_integer && (*position == 'e' || *position == 'E')) {
        position += position[1] == '+' || position[1] == '-' ? 2 : 1;
        is_valid &= skip_digits(&position);
    }
    return is_valid && position == token.text + token.size;
}

static bool parse_integer(struct token token, enum dtype dtype, void *data, int64_t index)
{
    int64_t value = token_equals(token, "true");
    if (dtype != DTYPE_BOOL || !(value || token_equals(token, "false"))) {
        if (!is_number(token, true))
            return false;
        errno = 0;
        value = strtoll(token.text, nullptr, 10);
        if (errno || value < datatypes[dtype].min || value > datatypes[dtype].max)
            return false;
    }
    /* Every supported processor is little-endian. */
    memcpy((char *)data + index * dtype_get_size(dtype), &value, (size_t)dtype_get_size(dtype));
    return true;
}

/* Accepts the bare words that Python writes, and the strings of protobuf's JSON mapping. */
static bool parse_non_finite(struct token token, double *value)
{
    if (token.size > 2 && token.text[0] == '"' && token.text[token.size - 1] == '"')
        token = (struct token){token.text + 1, token.size - 2};
    *value = token_equals(token, "NaN")         ? NAN
             : token_equals(token, "Infinity")  ? INFINITY
             : token_equals(token, "-Infinity") ? -INFINITY
                                                : 0;
    return *value != 0;
}

/* Rounds to odd, so that rounding the result to 16 bits equals rounding `value` once. */
static float round_to_odd(double value)
{
    float rounded = (float)value;
    bool is_inexact = isfinite(rounded) && (double)rounded != value;
    return is_inexact && !(float_bits(rounded) & 1)
               ? nextafterf(rounded, value > (double)rounded ? INFINITY : -INFINITY)
               : rounded;
}

static double load_real(enum dtype dtype, const void *data, int64_t index)
{
    return dtype == DTYPE_F64 ? ((const double *)data)[index]
                              : (double)element_load_float(dtype, data, index);
}

static bool parse_real(struct token token, enum dtype dtype, void *data, int64_t index)
{
    double value;
    bool is_finite = is_number(token, false);
    if (is_finite)
        value =
            dtype == DTYPE_F32 ? (double)strtof(token.text, nullptr) : strtod(token.text, nullptr);
    else if (!parse_non_finite(token, &value))
        return false;
    if (dtype == DTYPE_F64)
        ((double *)data)[index] = value;
    else
        element_store_float(dtype, data, index, round_to_odd(value));
    return !is_finite || isfinite(load_real(dtype, data, index));
}

static enum convd_error parse_element(struct token token, enum dtype dtype, void *data,
                                      int64_t index, struct error *error)
{
    if ((dtype_is_integer(dtype) ? parse_integer : parse_real)(token, dtype, data, index))
        return CONVD_OK;
    char expected[80] = "a number within its range, NaN, Infinity or -Infinity";
    if (dtype == DTYPE_BOOL)
        snprintf(expected, sizeof expected, "true or false");
    else if (dtype_is_integer(dtype))
        snprintf(expected, sizeof expected, "an integer from %" PRId64 " to %" PRId64,
                 datatypes[dtype].min, datatypes[dtype].max);
    return SET_INVALID_ERROR(error, "data element %" PRId64 " is %.*s, but %s needs %s", index,
                             token.size < 40 ? (int)token.size : 40, token.text,
                             datatypes[dtype].name, expected);
}

enum convd_error tensor_json_parse(const char *text, size_t size, const struct tensor_desc *array,
                                   void *data, struct error *error)
{
    int64_t expected_count = tensor_desc_count_elements(array), count = 0;
    char previous = '[';
    for (const char *position = text; position < text + size;) {
        char character = *position;
        if (is_space(character)) {
            position++;
            continue;
        }
        bool follows_value = previous != '[' && previous != ',';
        if (character == ']' ? previous == ',' : follows_value != (character == ','))
            return SET_INVALID_ERROR(
                error, "data has a missing or extra comma after %" PRId64 " elements", count);
        previous = character;
        const char *start = position++;
        if (character == '[' || character == ']' || character == ',')
            continue;
        while (*position != ',' && *position != ']' && !is_space(*position))
            position++;
        struct token token = {start, (size_t)(position - start)};
        if (count < expected_count && parse_element(token, array->dtype, data, count, error))
            return error->code;
        count++;
    }
    if (count != expected_count)
        return SET_INVALID_ERROR(error, "data has %" PRId64 " elements, but shape %s has %" PRId64,
                                 count, tensor_desc_format_shape(array).text, expected_count);
    return CONVD_OK;
}

int64_t tensor_json_get_max_bytes(const struct tensor_desc *array)
{
    return tensor_desc_count_elements(array) * (datatypes[array->dtype].max_text_bytes + 1) + 2;
}

static char *write_element(char *out, enum dtype dtype, const void *data, int64_t index)
{
    size_t capacity = (size_t)datatypes[dtype].max_text_bytes + 1;
    if (dtype == DTYPE_BOOL)
        return stpcpy(out, ((const uint8_t *)data)[index] ? "true" : "false");
    if (dtype_is_integer(dtype)) {
        int64_t value = dtype == DTYPE_I64  ? ((const int64_t *)data)[index]
                        : dtype == DTYPE_U8 ? ((const uint8_t *)data)[index]
                                            : element_load_integer(dtype, data, index);
        return out + snprintf(out, capacity, "%" PRId64, value);
    }
    double value = load_real(dtype, data, index);
    if (!isfinite(value))
        return stpcpy(out, isnan(value) ? "\"NaN\"" : value > 0 ? "\"Infinity\"" : "\"-Infinity\"");
    /* Many parsers read -0 as an integer, which has no sign. */
    if (value == 0)
        return stpcpy(out, signbit(value) ? "-0.0" : "0.0");
    return out + snprintf(out, capacity, "%.*g", datatypes[dtype].digit_count, value);
}

char *tensor_json_write(char *out, const struct tensor_desc *array, const void *data)
{
    *out++ = '[';
    for (int64_t i = 0, count = tensor_desc_count_elements(array); i < count; i++) {
        if (i > 0)
            *out++ = ',';
        out = write_element(out, array->dtype, data, i);
    }
    *out++ = ']';
    return out;
}
