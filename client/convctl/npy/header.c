/* Parses the header of a .npy file, which is a Python literal such as {'descr': '<f4',
 * 'fortran_order': False, 'shape': (2,)}. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "client/convctl/error.h"
#include "client/convctl/npy/npy.h"
#include "engine/shape/tensor_desc.h"

constexpr int MAX_STRING_SIZE = 32;

/* ml_dtypes saves bfloat16 as two opaque bytes. */
static const char *const type_codes[] = {
    [CONVD_F32] = "f4",  [CONVD_F16] = "f2", [CONVD_BF16] = "V2", [CONVD_I8] = "i1",
    [CONVD_I16] = "i2",  [CONVD_I32] = "i4", [CONVD_U8] = "u1",   [CONVD_I64] = "i8",
    [CONVD_BOOL] = "b1", [CONVD_F64] = "f8",
};

const char *npy_get_type_code(enum convd_dtype dtype)
{
    return type_codes[dtype];
}

size_t npy_get_data_bytes(const struct convd_array *array)
{
    size_t bytes = dtype_get_size((enum dtype)array->dtype);
    for (int i = 0; i < array->rank; i++)
        bytes *= array->shape[i];
    return bytes;
}

static void skip_spaces(const char **text)
{
    while (isspace((unsigned char)**text))
        ++*text;
}

/* Skips whitespace, then advances `*text` past `token` if it follows. Returns whether it did. */
static bool consume_token(const char **text, const char *token)
{
    skip_spaces(text);
    if (strncmp(*text, token, strlen(token)) != 0)
        return false;
    *text += strlen(token);
    return true;
}

static bool parse_string(const char **text, char *string)
{
    if (!consume_token(text, "'") && !consume_token(text, "\""))
        return false;
    const char *end = strchr(*text, (*text)[-1]);
    if (!end || end - *text >= MAX_STRING_SIZE)
        return false;
    *(char *)mempcpy(string, *text, end - *text) = '\0';
    *text = end + 1;
    return true;
}

static bool report_malformed_header(const char *text)
{
    return set_error("the header is malformed at \"%.20s\"", text);
}

static bool report_unsupported_type(const char *descr, const char *code)
{
    static const struct {
        char letter;
        const char *description;
    } kinds[] = {
        {'u', "unsigned integers"}, {'f', "long doubles"}, {'c', "complex numbers"},
        {'O', "Python objects"},    {'S', "strings"},      {'U', "strings"},
    };
    const char *kind = "elements";
    for (int i = 0; i < COUNT_OF(kinds); i++)
        if (kinds[i].letter == code[0])
            kind = kinds[i].description;
    return set_error("holds %s of type '%s'; use astype() to save it as float64, float32, float16, "
                     "bfloat16, int8, int16, int32, int64, uint8 or bool",
                     kind, descr);
}

static bool parse_type(const char **text, struct npy_header *header)
{
    char descr[MAX_STRING_SIZE];
    if (consume_token(text, "["))
        return set_error("holds a structured array; save one of its fields");
    if (!parse_string(text, descr))
        return report_malformed_header(*text);

    const char *code = descr[0] && strchr("<>|=", descr[0]) ? descr + 1 : descr;
    header->is_byte_swapped = (descr[0] == '<' || descr[0] == '>') && descr[0] != NPY_NATIVE_ORDER;
    header->is_float64 = strcmp(code, "f8") == 0;
    for (int dtype = CONVD_F32; dtype < COUNT_OF(type_codes); dtype++) {
        if (strcmp(header->is_float64 ? "f4" : code, type_codes[dtype]) == 0) {
            header->array.dtype = dtype;
            return true;
        }
    }
    return report_unsupported_type(descr, code);
}

static bool parse_order(const char **text, struct convd_array *array)
{
    array->strided = consume_token(text, "True");
    return array->strided || consume_token(text, "False") || report_malformed_header(*text);
}

static bool parse_shape(const char **text, struct convd_array *array)
{
    if (!consume_token(text, "("))
        return report_malformed_header(*text);
    for (array->rank = 0; !consume_token(text, ")");) {
        if (!isdigit((unsigned char)**text))
            return report_malformed_header(*text);
        if (array->rank == CONVD_MAX_RANK)
            return set_error("has more than %d axes", CONVD_MAX_RANK);
        char *end;
        array->shape[array->rank++] = strtoll(*text, &end, 10);
        *text = end + (*end == 'L'); /* Python 2's suffix for a long */
        if (!consume_token(text, ",") && **text != ')')
            return report_malformed_header(*text);
    }
    return true;
}

/* Validates the shape and sets dense strides. Fortran order is C order with the axes reversed. */
static bool set_strides(struct convd_array *array)
{
    struct tensor_desc dense = {.dtype = (enum dtype)array->dtype, .rank = array->rank};
    for (int i = 0; i < array->rank; i++)
        dense.shape[array->strided ? array->rank - 1 - i : i] = array->shape[i];
    struct error error;
    if (tensor_desc_make_dense(&dense, "the array", &error) != CONVD_OK)
        return set_error("%s", error.message);
    for (int i = 0; i < array->rank; i++)
        array->strides[i] = dense.strides[array->strided ? array->rank - 1 - i : i];
    return true;
}

bool npy_parse_header(const char *text, struct npy_header *header)
{
    bool has_type = false, has_order = false, has_shape = false;
    *header = (struct npy_header){};
    if (!consume_token(&text, "{"))
        return report_malformed_header(text);
    while (!consume_token(&text, "}")) {
        char key[MAX_STRING_SIZE];
        if (!parse_string(&text, key) || !consume_token(&text, ":"))
            return report_malformed_header(text);
        bool ok;
        if (strcmp(key, "descr") == 0)
            ok = has_type = parse_type(&text, header);
        else if (strcmp(key, "fortran_order") == 0)
            ok = has_order = parse_order(&text, &header->array);
        else if (strcmp(key, "shape") == 0)
            ok = has_shape = parse_shape(&text, &header->array);
        else
            ok = set_error("the header has the unknown key '%s'", key);
        if (!ok)
            return false;
        if (!consume_token(&text, ",") && *text != '}')
            return report_malformed_header(text);
    }
    skip_spaces(&text);
    if (*text)
        return report_malformed_header(text);
    if (!has_type || !has_order || !has_shape)
        return set_error("the header has no key '%s'",
                         !has_type ? "descr" : (!has_order ? "fortran_order" : "shape"));
    return set_strides(&header->array);
}
