/* Converts ONNX's types, and emits constant nodes. */
#include <inttypes.h>
#include <stdckdint.h>
#include <string.h>

#include "client/onnx/importer.h"
#include "common/operators.h"

constexpr int64_t MAX_ELEMENTS = (int64_t)1 << 40;
/* Equal constants of up to this size share one node. Exporters repeat them thousands of times. */
constexpr int64_t MAX_SHARED_BYTES = 64;

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "ONNX's data is little-endian");

static const struct {
    Onnx__DataType onnx_type;
    int size;
} types[] = {
#define TYPE(dtype, onnx_type, size) [CONVD_##dtype] = {ONNX__DATA_TYPE__##onnx_type, size}
    TYPE(F32, FLOAT, 4), TYPE(F16, FLOAT16, 2), TYPE(BF16, BFLOAT16, 2), TYPE(F64, DOUBLE, 8),
    TYPE(I8, INT8, 1),   TYPE(I16, INT16, 2),   TYPE(I32, INT32, 4),     TYPE(I64, INT64, 8),
    TYPE(U8, UINT8, 1),  TYPE(BOOL, BOOL, 1),
#undef TYPE
};

enum convd_dtype convert_onnx_type(Onnx__DataType type)
{
    return (enum convd_dtype)dtype_from_onnx(type);
}

const char *get_onnx_type_name(Onnx__DataType type)
{
    const ProtobufCEnumValue *value =
        protobuf_c_enum_descriptor_get_value(&onnx__data_type__descriptor, (int)type);
    return value ? value->name : "an unknown type";
}

const char *get_dtype_name(enum convd_dtype dtype)
{
    return get_onnx_type_name(types[dtype].onnx_type);
}

bool is_floating_point(enum convd_dtype dtype)
{
    return dtype == CONVD_F32 || dtype == CONVD_F16 || dtype == CONVD_BF16 || dtype == CONVD_F64;
}

int64_t count_elements(const struct convd_array *array)
{
    int64_t count = 1;
    for (int i = 0; i < array->rank; i++)
        count *= array->shape[i];
    return count;
}

struct small_constant {
    struct {
        int64_t dtype, rank, shape[CONVD_MAX_RANK];
        char data[MAX_SHARED_BYTES];
    } key;
    int32_t node_index;
};

static int compare_constants(const void *a, const void *b)
{
    return memcmp(a, b, sizeof((struct small_constant *)a)->key);
}

int32_t emit_constant(struct convd_importer *importer, struct convd_array array)
{
    struct convd_node node = {.kind = CONVD_NODE_CONSTANT, .constant = array};
    int64_t bytes = count_elements(&array) * types[array.dtype].size;
    if (bytes > MAX_SHARED_BYTES)
        return emit_node(importer, node);
    struct small_constant *constant = importer_allocate(importer, 1, sizeof *constant);
    if (!constant)
        return UNKNOWN_NODE;
    constant->key.dtype = array.dtype;
    constant->key.rank = array.rank;
    memcpy(constant->key.shape, array.shape, (size_t)array.rank * sizeof *array.shape);
    if (bytes)
        memcpy(constant->key.data, array.data, (size_t)bytes);
    node.constant.data = constant->key.data;
    const struct small_constant *shared =
        insert_entry(importer, &importer->small_constants, constant, compare_constants);
    if (shared == constant)
        constant->node_index = emit_node(importer, node);
    return shared ? shared->node_index : UNKNOWN_NODE;
}

int32_t emit_scalar(struct convd_importer *importer, enum convd_dtype dtype, float value)
{
    int32_t scalar =
        emit_constant(importer, (struct convd_array){.dtype = CONVD_F32, .data = &value});
    return emit_cast(importer, scalar, dtype);
}

int32_t emit_integers(struct convd_importer *importer, const int64_t *values, int count)
{
    return emit_constant(importer, CONVD_ARRAY(CONVD_I64, (void *)values, count));
}

const struct convd_array *find_constant(const struct convd_importer *importer, int32_t index,
                                        enum convd_dtype dtype)
{
    const struct convd_node *node = index == NO_NODE ? nullptr : &importer->nodes[index]->node;
    return node && node->kind == CONVD_NODE_CONSTANT && node->constant.dtype == dtype
               ? &node->constant
               : nullptr;
}

const void *find_scalar(const struct convd_importer *importer, int32_t index,
                        enum convd_dtype dtype)
{
    const struct convd_array *constant = find_constant(importer, index, dtype);
    return constant && count_elements(constant) == 1 ? constant->data : nullptr;
}

/* Returns false if a size is negative, or the nonzero sizes' product is too large. */
static bool read_shape(const Onnx__Tensor *tensor, struct convd_array *array)
{
    int64_t product = 1;
    for (size_t i = 0; i < tensor->n_dims; i++) {
        int64_t size = array->shape[array->rank++] = tensor->dims[i];
        if (size < 0 || ckd_mul(&product, product, size ? size : 1) || product > MAX_ELEMENTS)
            return false;
    }
    return true;
}

/* Points `array` at the typed field of `tensor`, and returns that field's element count. */
static size_t read_typed_field(struct convd_importer *importer, const Onnx__Tensor *tensor,
                               struct convd_array *array)
{
    switch (array->dtype) {
    case CONVD_F32:
        array->data = tensor->float_data;
        return tensor->n_float_data;
    case CONVD_F64:
        array->data = tensor->double_data;
        return tensor->n_double_data;
    case CONVD_I64:
        array->data = tensor->int64_data;
        return tensor->n_int64_data;
    default:
        /* Each element of a narrower type is the low bytes of an int32. */
        size_t size = (size_t)types[array->dtype].size;
        char *data = array->data = importer_allocate(importer, (int64_t)tensor->n_int32_data, size);
        for (size_t i = 0; data && i < tensor->n_int32_data; i++)
            memcpy(data + i * size, &tensor->int32_data[i], size);
        return tensor->n_int32_data;
    }
}

int32_t emit_tensor(struct convd_importer *importer, const Onnx__Tensor *tensor)
{
    struct convd_array array = {.dtype = convert_onnx_type(tensor->data_type)};
    if (!array.dtype)
        return report_unsupported(importer, "constants of %s",
                                  get_onnx_type_name(tensor->data_type));
    if (tensor->n_dims > CONVD_MAX_RANK)
        return report_unsupported(importer, "constants of more than %d axes", CONVD_MAX_RANK);
    if (!read_shape(tensor, &array))
        return SET_MALFORMED_ERROR(
            importer, "tensor \"%.200s\" has a negative size or more than 2^40 elements",
            tensor->name);

    int64_t count = count_elements(&array), bytes = count * types[array.dtype].size;
    bool has_expected_size = true;
    if (tensor->data_location) {
        array.data = (void *)read_external_data(importer, tensor, bytes);
    } else if (tensor->has_raw_data) {
        array.data = tensor->raw_data.data;
        has_expected_size = tensor->raw_data.len == (size_t)bytes;
    } else {
        has_expected_size = read_typed_field(importer, tensor, &array) == (size_t)count;
    }
    if (importer->code || !has_expected_size)
        return SET_MALFORMED_ERROR(
            importer, "tensor \"%.200s\" does not hold the %" PRId64 " values of its shape",
            tensor->name, count);
    return emit_constant(importer, array);
}

int32_t emit_attribute_value(struct convd_importer *importer, const Onnx__Attribute *attribute)
{
    switch (attribute->type) {
    case ONNX__ATTRIBUTE__TYPE__FLOAT:
        return emit_scalar(importer, CONVD_F32, attribute->f);
    case ONNX__ATTRIBUTE__TYPE__INT:
        return emit_constant(
            importer, (struct convd_array){.dtype = CONVD_I64, .data = (void *)&attribute->i});
    case ONNX__ATTRIBUTE__TYPE__FLOATS:
        return emit_constant(
            importer, CONVD_ARRAY(CONVD_F32, attribute->floats, (int64_t)attribute->n_floats));
    case ONNX__ATTRIBUTE__TYPE__INTS:
        return emit_integers(importer, attribute->ints, (int)attribute->n_ints);
    case ONNX__ATTRIBUTE__TYPE__TENSOR:
        return attribute->t ? emit_tensor(importer, attribute->t) : NO_NODE;
    default:
        return NO_NODE;
    }
}
