/* Intercepts convd's calls to the real cuDNN. Planning is forwarded, with the properties of an H100
 * instead of a handle. Execution needs a GPU, so it is computed here from the descriptors as
 * NVIDIA's documentation defines them, which tests convd's mapping of arguments. */
#include <cudnn.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine/gpu/backends/emulator/device.h"
#include "engine/scalar_convert.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

/* NOLINTBEGIN(readability-redundant-parentheses): typeof requires them. */
typeof(cudnnBackendSetAttribute) __real_cudnnBackendSetAttribute;
typeof(cudnnBackendDestroyDescriptor) __real_cudnnBackendDestroyDescriptor;
/* NOLINTEND(readability-redundant-parentheses) */

constexpr int MAX_VALUES = 8;

struct cudnnContext {
    cudnnBackendDescriptor_t device_properties;
    struct stream *stream;
};

/* One attribute that was set. An enumeration fills the low half of a value. */
struct attribute {
    struct attribute *next;
    void *descriptor;
    int name, count;
    union {
        int64_t number[MAX_VALUES];
        void *pointer[MAX_VALUES];
    };
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct attribute *attributes;
static thread_local void *graph_being_planned;
static thread_local struct cudnnContext *planning_handle;

static void record_attribute(void *descriptor, int name, int64_t count, const void *values,
                             size_t size)
{
    struct attribute *attribute = calloc(1, sizeof *attribute);
    if (!attribute || count > MAX_VALUES)
        abort();
    pthread_mutex_lock(&lock);
    *attribute = (struct attribute){
        .next = attributes, .descriptor = descriptor, .name = name, .count = (int)count};
    memcpy(attribute->number, values, (size_t)count * size);
    attributes = attribute;
    pthread_mutex_unlock(&lock);
}

static const struct attribute *find_attribute(void *descriptor, int name)
{
    pthread_mutex_lock(&lock);
    const struct attribute *attribute = attributes;
    while (attribute && (attribute->descriptor != descriptor || attribute->name != name))
        attribute = attribute->next;
    pthread_mutex_unlock(&lock);
    return attribute;
}

cudnnStatus_t __wrap_cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor)
{
    pthread_mutex_lock(&lock);
    for (struct attribute **link = &attributes, *attribute; (attribute = *link);) {
        if (attribute->descriptor == descriptor) {
            *link = attribute->next;
            free(attribute);
        } else {
            link = &attribute->next;
        }
    }
    pthread_mutex_unlock(&lock);
    return __real_cudnnBackendDestroyDescriptor(descriptor);
}

static cudnnStatus_t set_device_properties(void *descriptor, cudnnBackendAttributeName_t name)
{
    return __real_cudnnBackendSetAttribute(descriptor, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                                           &planning_handle->device_properties);
}

cudnnStatus_t __wrap_cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                              cudnnBackendAttributeName_t name,
                                              cudnnBackendAttributeType_t type, int64_t count,
                                              const void *values)
{
    if (name == CUDNN_ATTR_OPERATIONGRAPH_HANDLE) {
        planning_handle = *(const cudnnHandle_t *)values;
        graph_being_planned = descriptor;
        return CUDNN_STATUS_SUCCESS;
    }
    if (name == CUDNN_ATTR_EXECUTION_PLAN_HANDLE) {
        record_attribute(descriptor, name, 1, &graph_being_planned, sizeof(void *));
        return set_device_properties(descriptor, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP);
    }
    if (name == CUDNN_ATTR_ENGINEHEUR_MODE)
        set_device_properties(descriptor, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP);
    bool is_64_bit = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR ||
                     type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
    record_attribute(descriptor, name, count, values,
                     is_64_bit                    ? 8
                     : type == CUDNN_TYPE_BOOLEAN ? 1
                                                  : 4);
    return __real_cudnnBackendSetAttribute(descriptor, name, type, count, values);
}

cudnnStatus_t __wrap_cudnnCreate(cudnnHandle_t *handle)
{
    char json[4096];
    FILE *file = fopen(DEVICE_PROPERTIES_PATH, "r");
    if (!file || !(*handle = calloc(1, sizeof **handle)))
        abort();
    size_t bytes = fread(json, 1, sizeof json, file);
    fclose(file);
    cudnnBackendCreateDescriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR,
                                 &(*handle)->device_properties);
    __real_cudnnBackendSetAttribute((*handle)->device_properties,
                                    CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
                                    (int64_t)bytes, json);
    return cudnnBackendFinalize((*handle)->device_properties);
}

cudnnStatus_t __wrap_cudnnDestroy(cudnnHandle_t handle)
{
    __real_cudnnBackendDestroyDescriptor(handle->device_properties);
    free(handle);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t __wrap_cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream)
{
    handle->stream = (struct stream *)stream;
    return CUDNN_STATUS_SUCCESS;
}

/* A tensor, expanded to rank 5. An axis of size 1 has stride 0, which broadcasts it. */
struct fake_tensor {
    enum dtype dtype;
    int64_t size[5], stride[5], element_count;
    void *data; /* nullptr if it is virtual */
};

/* Copies `attribute` to `values`, inserting `depth` at `depth_axis` if it has fewer than `rank`
 * values. */
static void expand_to_rank(int rank, int64_t *values, const struct attribute *attribute,
                           int depth_axis, int64_t depth)
{
    for (int i = 0, source_index = 0; i < rank; i++)
        values[i] =
            i == depth_axis && attribute->count < rank ? depth : attribute->number[source_index++];
}

static struct fake_tensor get_tensor(void *operation, int role, void *variant_pack)
{
    void *descriptor = find_attribute(operation, role)->pointer[0];
    int64_t type = find_attribute(descriptor, CUDNN_ATTR_TENSOR_DATA_TYPE)->number[0];
    struct fake_tensor t = {.dtype = type == CUDNN_DATA_FLOAT  ? DTYPE_F32
                                     : type == CUDNN_DATA_HALF ? DTYPE_F16
                                                               : DTYPE_BF16,
                            .element_count = 1};
    expand_to_rank(5, t.size, find_attribute(descriptor, CUDNN_ATTR_TENSOR_DIMENSIONS), 2, 1);
    expand_to_rank(5, t.stride, find_attribute(descriptor, CUDNN_ATTR_TENSOR_STRIDES), 2, 0);
    for (int i = 0; i < 5; i++) {
        t.element_count *= t.size[i];
        t.stride[i] *= t.size[i] > 1;
    }
    const struct attribute *ids = find_attribute(variant_pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    for (int i = 0; i < ids->count; i++)
        if (ids->number[i] == find_attribute(descriptor, CUDNN_ATTR_TENSOR_UNIQUE_ID)->number[0])
            t.data =
                find_attribute(variant_pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)->pointer[i];
    if ((t.data == nullptr) !=
            find_attribute(descriptor, CUDNN_ATTR_TENSOR_IS_VIRTUAL)->number[0] ||
        (uintptr_t)t.data % find_attribute(descriptor, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)->number[0])
        abort();
    return t;
}

static void unravel_index(const struct fake_tensor *t, int64_t number, int64_t *index)
{
    for (int i = 4; i >= 0; number /= t->size[i--])
        index[i] = number % t->size[i];
}

static int64_t get_offset(const int64_t *index, const int64_t *strides)
{
    int64_t sum = 0;
    for (int i = 0; i < 5; i++)
        sum += index[i] * strides[i];
    return sum;
}

static double load_element(const struct fake_tensor *t, const int64_t *index)
{
    return element_load_float(t->dtype, t->data, get_offset(index, t->stride));
}

enum { X, W, Y, GEOMETRY };

/* Returns the sums, at the offsets that they have in `*result`. */
static double *convolve(void *operation, void *variant_pack, struct fake_tensor *result)
{
#define ROLES(name, x, w, y)                                                                       \
    {                                                                                              \
        name##x, name##w, name##y, name##CONV_DESC                                                 \
    }
    /* Indexed by the tensor that is the result. */
    static const int roles[3][4] = {
        [X] = ROLES(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_, DX, W, DY),
        [W] = ROLES(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_, X, DW, DY),
        [Y] = ROLES(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_, X, W, Y)};
    int out = find_attribute(operation, roles[X][X])   ? X
              : find_attribute(operation, roles[W][X]) ? W
                                                       : Y;
    struct fake_tensor t[3];
    for (int i = 0; i < 3; i++)
        t[i] = get_tensor(operation, roles[out][i], variant_pack);
    void *geometry = find_attribute(operation, roles[out][GEOMETRY])->pointer[0];
    int64_t stride[3], dilation[3], pad[3], indexes[3][5];
    expand_to_rank(3, stride, find_attribute(geometry, CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES), 0,
                   1);
    expand_to_rank(3, dilation, find_attribute(geometry, CUDNN_ATTR_CONVOLUTION_DILATIONS), 0, 1);
    expand_to_rank(3, pad, find_attribute(geometry, CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS), 0, 0);

    double *sums = calloc((size_t)t[out].element_count, sizeof *sums);
    int64_t outputs_per_group = t[W].size[0] / (t[X].size[1] / t[W].size[1]);
    for (int64_t y = 0; y < t[Y].element_count; y++) {
        unravel_index(&t[Y], y, indexes[Y]);
        for (int64_t w = 0; w < t[W].element_count / t[W].size[0]; w++) {
            unravel_index(&t[W], w, indexes[W]);
            indexes[W][0] = indexes[Y][1];
            indexes[X][0] = indexes[Y][0];
            indexes[X][1] = indexes[Y][1] / outputs_per_group * t[W].size[1] + indexes[W][1];
            bool is_inside = true;
            for (int i = 2; i < 5; i++) {
                indexes[X][i] =
                    indexes[Y][i] * stride[i - 2] + indexes[W][i] * dilation[i - 2] - pad[i - 2];
                is_inside &= indexes[X][i] >= 0 && indexes[X][i] < t[X].size[i];
            }
            int a = (out + 1) % 3, b = (out + 2) % 3;
            if (is_inside)
                sums[get_offset(indexes[out], t[out].stride)] +=
                    load_element(&t[a], indexes[a]) * load_element(&t[b], indexes[b]);
        }
    }
    *result = t[out];
    return sums;
}

static void apply_pointwise(void *operation, void *variant_pack, double *sums,
                            struct fake_tensor *result)
{
    void *function =
        find_attribute(operation, CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR)->pointer[0];
    bool is_addition =
        find_attribute(function, CUDNN_ATTR_POINTWISE_MODE)->number[0] == CUDNN_POINTWISE_ADD;
    struct fake_tensor addend = {};
    if (is_addition)
        addend = get_tensor(operation, CUDNN_ATTR_OPERATION_POINTWISE_BDESC, variant_pack);
    *result = get_tensor(operation, CUDNN_ATTR_OPERATION_POINTWISE_YDESC, variant_pack);
    for (int64_t i = 0, index[5]; i < result->element_count; i++) {
        unravel_index(result, i, index);
        double *sum = &sums[get_offset(index, result->stride)];
        *sum = is_addition ? *sum + load_element(&addend, index) : *sum < 0 ? 0 : *sum;
    }
}

cudnnStatus_t __wrap_cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                         cudnnBackendDescriptor_t variant_pack)
{
    if (!emulator_synchronize_stream(handle->stream))
        return CUDNN_STATUS_EXECUTION_FAILED;
    int64_t workspace_bytes = 0;
    cudnnBackendGetAttribute(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1,
                             &(int64_t){0}, &workspace_bytes);
    if (workspace_bytes)
        memset(find_attribute(variant_pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE)->pointer[0], 0xff,
               (size_t)workspace_bytes);

    void *graph = find_attribute(plan, CUDNN_ATTR_EXECUTION_PLAN_HANDLE)->pointer[0];
    const struct attribute *operations = find_attribute(graph, CUDNN_ATTR_OPERATIONGRAPH_OPS);
    struct fake_tensor result;
    double *sums = convolve(operations->pointer[0], variant_pack, &result);
    for (int i = 1; i < operations->count; i++)
        apply_pointwise(operations->pointer[i], variant_pack, sums, &result);
    for (int64_t i = 0; i < result.element_count; i++)
        element_store_float(result.dtype, result.data, i, (float)sums[i]);
    free(sums);
    return CUDNN_STATUS_SUCCESS;
}
