/* Wraps results: NumPy arrays over libconvd's memory, and resident tensors. */
#include "client/python/native/native.h"

struct memory {
    PyObject ob_base;
    void *data;
    Py_ssize_t bytes;
};

static void memory_dealloc(PyObject *self)
{
    convd_free(((struct memory *)self)->data);
    PyObject_Free(self);
}

static int memory_get_buffer(PyObject *self, Py_buffer *view, int flags)
{
    const struct memory *memory = (struct memory *)self;
    return PyBuffer_FillInfo(view, self, memory->data, memory->bytes, 0, flags);
}

PyTypeObject memory_type = {
    .ob_base = {PyObject_HEAD_INIT(nullptr) 0},
    .tp_name = "convd._native.Memory",
    .tp_basicsize = sizeof(struct memory),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = memory_dealloc,
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = memory_get_buffer},
};

PyObject *wrap_memory(void *data, Py_ssize_t bytes)
{
    struct memory *memory = PyObject_New(struct memory, &memory_type);
    if (!memory) {
        convd_free(data);
        return nullptr;
    }
    memory->data = data;
    memory->bytes = bytes;
    return (PyObject *)memory;
}

PyObject *make_scaled_tuple(const int64_t *values, int count, int64_t scale)
{
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *item = PyLong_FromLongLong(values[i] * scale);
        if (item)
            PyTuple_SET_ITEM(tuple, i, item);
        else
            Py_CLEAR(tuple);
    }
    return tuple;
}

/* Never released, so threads that fill an entry at the same time only leak a reference. */
static PyObject *_Atomic cached_dtypes[CONVD_F64 + 1];

/* Returns a borrowed reference to the NumPy type for `dtype`. */
static PyObject *get_numpy_dtype(enum convd_dtype dtype)
{
    if (!cached_dtypes[dtype])
        cached_dtypes[dtype] = PyObject_CallFunction(imports.get_numpy_dtype, "i", (int)dtype);
    return cached_dtypes[dtype];
}

enum convd_dtype parse_dtype(PyObject *dtype_like)
{
    for (enum convd_dtype dtype = CONVD_F32; dtype <= CONVD_F64; dtype++)
        if (dtype_like == cached_dtypes[dtype])
            return dtype;
    PyObject *code = PyObject_CallOneArg(imports.get_dtype_code, dtype_like);
    long value = code ? PyLong_AsLong(code) : CONVD_NONE;
    Py_XDECREF(code);
    return (enum convd_dtype)value;
}

PyObject *wrap_result(struct connection *connection, const struct convd_array *array)
{
    if (array->handle.session)
        return PyObject_CallFunction(imports.tensor, "Oy#iN", connection, (const char *)array,
                                     (Py_ssize_t)sizeof *array, (int)array->dtype,
                                     make_scaled_tuple(array->shape, array->rank, 1));

    int64_t element_size = (int64_t)convd_dtype_size(array->dtype), bytes = element_size;
    for (int i = 0; i < array->rank; i++)
        bytes *= array->shape[i];
    PyObject *memory = wrap_memory(array->data, bytes);
    PyObject *dtype = memory ? get_numpy_dtype(array->dtype) : nullptr;
    PyObject *shape = dtype ? make_scaled_tuple(array->shape, array->rank, 1) : nullptr;
    PyObject *offset = shape ? PyLong_FromLong(0) : nullptr;
    PyObject *strides =
        offset ? make_scaled_tuple(array->strides, array->rank, element_size) : nullptr;
    PyObject *arguments[] = {shape, dtype, memory, offset, strides};
    PyObject *result =
        strides ? PyObject_Vectorcall(imports.ndarray, arguments, 5, nullptr) : nullptr;
    Py_XDECREF(strides);
    Py_XDECREF(offset);
    Py_XDECREF(shape);
    Py_XDECREF(memory);
    return result;
}

PyObject *wrap_results(struct connection *connection, PyObject *outputs,
                       const struct convd_result *results)
{
    PyObject *tuple = PyTuple_New(PyTuple_GET_SIZE(outputs));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(outputs); i++) {
        PyObject *output = PyTuple_GET_ITEM(outputs, i);
        const struct convd_array *array = &results[i].array;
        if (tuple) {
            PyObject *item = output == Py_None ? wrap_result(connection, array) : Py_NewRef(output);
            if (item)
                PyTuple_SET_ITEM(tuple, i, item);
            else
                Py_CLEAR(tuple);
        } else if (array->handle.session) {
            WITHOUT_GIL(convd_release(connection->client, array));
        } else if (output == Py_None) {
            convd_free(array->data);
        }
    }
    return tuple;
}

PyObject *wrap_list(const void *items, size_t count, size_t size, PyObject *(*wrap)(const void *))
{
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *item = wrap((const char *)items + i * size);
        if (item)
            PyList_SET_ITEM(list, (Py_ssize_t)i, item);
        else
            Py_CLEAR(list);
    }
    return list;
}
