/* Parses operands: NumPy arrays (through the buffer protocol, which needs no NumPy headers), DLPack
 * tensors and resident tensors. */
#include "client/python/native/native.h"

/* DLPack's DLTensor, with which an unversioned "dltensor" capsule begins. */
struct dlpack_tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t rank;
    uint8_t type_code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};

/* DLPack's DLManagedTensorVersioned, the content of a "dltensor_versioned" capsule. */
struct dlpack_versioned {
    uint32_t major, minor;
    void *manager_context;
    void (*deleter)(struct dlpack_versioned *);
    uint64_t flags;
    struct dlpack_tensor tensor;
};

enum { DLPACK_MAJOR_VERSION = 1 };
enum { DLPACK_READ_ONLY = 1, DLPACK_IS_COPIED = 2 };
enum { DLPACK_CPU = 1, DLPACK_CUDA_HOST = 3, DLPACK_ROCM_HOST = 11 };
enum { DLPACK_INT = 0, DLPACK_UINT = 1, DLPACK_FLOAT = 2, DLPACK_BFLOAT = 4, DLPACK_BOOL = 6 };

static bool check_rank(const char *name, int rank)
{
    return rank <= CONVD_MAX_RANK || raise_invalid_argument("%s has %d axes, expected at most %d",
                                                            name, rank, CONVD_MAX_RANK);
}

static enum convd_dtype get_ndarray_dtype(PyObject *object)
{
    PyObject *dtype = PyObject_GetAttr(object, imports.dtype_attribute);
    enum convd_dtype code = dtype ? parse_dtype(dtype) : CONVD_NONE;
    Py_XDECREF(dtype);
    return code;
}

/* Leaves `array` absent if libconvd cannot address the elements without a copy. */
static bool describe_ndarray(const char *name, PyObject *object, bool is_output,
                             struct convd_array *array)
{
    enum convd_dtype dtype = get_ndarray_dtype(object);
    if (dtype == CONVD_NONE)
        return !PyErr_Occurred();

    /* Without PyBUF_FORMAT, NumPy also exports types that have no format, such as bfloat16. */
    Py_buffer view;
    if (PyObject_GetBuffer(object, &view, PyBUF_STRIDES) < 0)
        return false;
    bool is_valid =
        check_rank(name, view.ndim) &&
        (!is_output || !view.readonly || raise_invalid_argument("%s is read-only", name));
    *array =
        (struct convd_array){.dtype = dtype, .rank = view.ndim, .data = view.buf, .strided = true};
    for (int i = 0; is_valid && i < view.ndim; i++) {
        array->shape[i] = view.shape[i];
        array->strides[i] = view.strides[i] / view.itemsize;
        if (view.shape[i] > 1 && view.strides[i] % view.itemsize)
            array->dtype = CONVD_NONE;
    }
    PyBuffer_Release(&view);
    return is_valid;
}

static bool parse_ndarray(struct job_arguments *call, const char *name, PyObject *object,
                          struct convd_array *array)
{
    bool is_output = array == &call->job.out;
    if (!describe_ndarray(name, object, is_output, array))
        return false;
    if (array->dtype != CONVD_NONE) {
        call->references[call->reference_count++] = Py_NewRef(object);
        return true;
    }
    PyObject *copy = PyObject_CallFunction(imports.make_native_copy, "sO", name, object);
    if (!copy)
        return false;
    call->references[call->reference_count++] = copy;
    if (is_output)
        return raise_invalid_argument(
            "out must have native byte order, and strides that are multiples of the element size");
    return describe_ndarray(name, copy, false, array);
}

static enum convd_dtype get_dlpack_dtype(const struct dlpack_tensor *tensor)
{
    static const struct {
        uint8_t type_code, bits;
    } types[] = {
        [CONVD_F32] = {DLPACK_FLOAT, 32},   [CONVD_F16] = {DLPACK_FLOAT, 16},
        [CONVD_BF16] = {DLPACK_BFLOAT, 16}, [CONVD_I8] = {DLPACK_INT, 8},
        [CONVD_I16] = {DLPACK_INT, 16},     [CONVD_I32] = {DLPACK_INT, 32},
        [CONVD_U8] = {DLPACK_UINT, 8},      [CONVD_I64] = {DLPACK_INT, 64},
        [CONVD_BOOL] = {DLPACK_BOOL, 8},    [CONVD_F64] = {DLPACK_FLOAT, 64},
    };
    for (enum convd_dtype dtype = CONVD_F32; dtype <= CONVD_F64; dtype++)
        if (tensor->lanes == 1 && tensor->type_code == types[dtype].type_code &&
            tensor->bits == types[dtype].bits)
            return dtype;
    return CONVD_NONE;
}

static bool check_dlpack_device(const char *name, PyObject *object)
{
    PyObject *device = PyObject_CallMethod(object, "__dlpack_device__", nullptr);
    int type = 0, index = 0;
    bool parsed = device && PyArg_Parse(device, "(ii)", &type, &index);
    Py_XDECREF(device);
    if (!parsed)
        return false;
    return type == DLPACK_CPU || type == DLPACK_CUDA_HOST || type == DLPACK_ROCM_HOST ||
           raise_invalid_argument(
               "%s is on this process's own GPU, which the daemon cannot read; pass a host copy "
               "(.cpu()), and keep tensors on the daemon's device with upload() or "
               "resident=True",
               name);
}

/* Raises an error that includes the producer's message, which explains the failure best, as for a
 * tensor that needs .detach(). */
static bool raise_export_error(const char *name)
{
    if (!PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    PyObject *type, *reason, *traceback;
    PyErr_Fetch(&type, &reason, &traceback);
    PyErr_NormalizeException(&type, &reason, &traceback);
    raise_invalid_argument("%s cannot be exported through DLPack: %S", name, reason);
    Py_XDECREF(type);
    Py_XDECREF(reason);
    Py_XDECREF(traceback);
    return false;
}

/* Returns a new capsule. It is never consumed, so it keeps the memory alive and finally frees
 * it. */
static PyObject *export_capsule(PyObject *object, bool allows_copy)
{
    PyObject *method = PyObject_GetAttrString(object, "__dlpack__");
    PyObject *keywords =
        method ? Py_BuildValue("{s(ii)}", "max_version", DLPACK_MAJOR_VERSION, 0) : nullptr;
    PyObject *capsule = nullptr;
    if (keywords && (allows_copy || PyDict_SetItemString(keywords, "copy", Py_False) == 0))
        capsule = PyObject_VectorcallDict(method, nullptr, 0, keywords);
    /* The protocol prescribes this retry for producers from before version 1. */
    if (keywords && !capsule && PyErr_ExceptionMatches(PyExc_TypeError)) {
        PyErr_Clear();
        capsule = PyObject_CallNoArgs(method);
    }
    Py_XDECREF(keywords);
    Py_XDECREF(method);
    return capsule;
}

/* Returns the tensor in `capsule` and its `flags`, which are 0 for an unversioned capsule. */
static const struct dlpack_tensor *open_capsule(const char *name, PyObject *capsule,
                                                uint64_t *flags)
{
    *flags = 0;
    if (!PyCapsule_IsValid(capsule, "dltensor_versioned"))
        return PyCapsule_GetPointer(capsule, "dltensor");
    const struct dlpack_versioned *versioned = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (versioned->major != DLPACK_MAJOR_VERSION) {
        raise_invalid_argument("%s has DLPack version %u, but convd reads version %d", name,
                               versioned->major, DLPACK_MAJOR_VERSION);
        return nullptr;
    }
    *flags = versioned->flags;
    return &versioned->tensor;
}

/* Checks that writes reach `object`. Not every producer flags a copy, so this exports it again: a
 * second copy has another address. */
static bool check_dlpack_writable(const char *name, PyObject *object,
                                  const struct dlpack_tensor *tensor, uint64_t flags)
{
    if (flags & DLPACK_READ_ONLY)
        return raise_invalid_argument("%s is read-only", name);
    PyObject *capsule = export_capsule(object, false);
    if (!capsule)
        return raise_export_error(name);
    uint64_t second_flags;
    const struct dlpack_tensor *second = open_capsule(name, capsule, &second_flags);
    bool is_view = second && second->data == tensor->data && !(flags & DLPACK_IS_COPIED);
    Py_DECREF(capsule);
    return is_view ||
           raise_invalid_argument(
               "%s exports a copy through DLPack, so the result would not reach it", name);
}

static bool parse_dlpack(struct job_arguments *call, const char *name, PyObject *object,
                         struct convd_array *array)
{
    if (!check_dlpack_device(name, object))
        return false;
    bool is_output = array == &call->job.out;
    PyObject *capsule = export_capsule(object, !is_output);
    if (!capsule)
        return raise_export_error(name);
    call->references[call->reference_count++] = capsule;
    uint64_t flags;
    const struct dlpack_tensor *tensor = open_capsule(name, capsule, &flags);
    if (!tensor || !check_rank(name, tensor->rank) ||
        (is_output && !check_dlpack_writable(name, object, tensor, flags)))
        return false;

    *array = (struct convd_array){.dtype = get_dlpack_dtype(tensor),
                                  .rank = tensor->rank,
                                  .data = (char *)tensor->data + tensor->byte_offset,
                                  .strided = tensor->strides != nullptr};
    for (int i = 0; i < tensor->rank; i++) {
        array->shape[i] = tensor->shape[i];
        array->strides[i] = tensor->strides ? tensor->strides[i] : 0;
    }
    return array->dtype != CONVD_NONE ||
           raise_invalid_argument(
               "%s has a type of %d bits that convd does not support; use "
               "float32, float16, bfloat16, int8 or, for a model, its input's type",
               name, tensor->bits);
}

static bool parse_resident_tensor(struct job_arguments *call, PyObject *object,
                                  struct convd_array *array)
{
    PyObject *description = PyObject_GetAttr(object, imports.description_attribute);
    if (!description)
        return false;
    bool valid = PyBytes_Check(description) && PyBytes_GET_SIZE(description) == sizeof *array;
    if (valid)
        memcpy(array, PyBytes_AS_STRING(description), sizeof *array);
    Py_DECREF(description);
    call->references[call->reference_count++] = Py_NewRef(object);
    return valid || raise_invalid_argument(
                        "a convd.Tensor comes only from upload(), open() or resident=True");
}

bool job_arguments_parse_operand(struct job_arguments *call, const char *name, PyObject *object,
                                 struct convd_array *array)
{
    if (object == Py_None)
        return true;
    if (PyObject_TypeCheck(object, (PyTypeObject *)imports.ndarray))
        return parse_ndarray(call, name, object, array);
    if (PyObject_TypeCheck(object, (PyTypeObject *)imports.tensor))
        return parse_resident_tensor(call, object, array);
    if (PyObject_HasAttrString(object, "__dlpack__"))
        return parse_dlpack(call, name, object, array);
    return raise_invalid_argument(
        "%s is a %s, not a NumPy array, a DLPack tensor or a convd.Tensor", name,
        Py_TYPE(object)->tp_name);
}

void job_arguments_release(struct job_arguments *call)
{
    while (call->reference_count > 0) {
        call->reference_count--;
        Py_DECREF(call->references[call->reference_count]);
    }
}
