/* Initializes the module, and raises its errors. */
#include "client/python/native/native.h"

#include "client/lib/base/user_directory.h"

struct imports imports;

void raise_error(PyObject *message, int code)
{
    if (!message)
        return;
    PyObject *error = PyObject_CallFunction(imports.error, "Ns", message, convd_code_name(code));
    if (error)
        PyErr_SetObject(imports.error, error);
    Py_XDECREF(error);
}

PyObject *raise_code(int code)
{
    if (!PyErr_Occurred())
        raise_error(PyUnicode_FromFormat("%s", convd_message()), code);
    return nullptr;
}

bool raise_invalid_argument(const char *format, ...)
{
    PyErr_Clear();
    va_list arguments;
    va_start(arguments, format);
    raise_error(PyUnicode_FromFormatV(format, arguments), CONVD_INVALID_ARGUMENT);
    va_end(arguments);
    return false;
}

static bool load_imports(void)
{
    const struct {
        const char *name;
        PyObject **object;
    } entries[] = {
        {"Error", &imports.error},
        {"Tensor", &imports.tensor},
        {"ndarray", &imports.ndarray},
        {"get_dtype_code", &imports.get_dtype_code},
        {"get_numpy_dtype", &imports.get_numpy_dtype},
        {"make_native_copy", &imports.make_native_copy},
    };
    PyObject *types = PyImport_ImportModule("convd._types");
    bool loaded = types != nullptr;
    for (size_t i = 0; loaded && i < Py_ARRAY_LENGTH(entries); i++) {
        *entries[i].object = PyObject_GetAttrString(types, entries[i].name);
        loaded = *entries[i].object != nullptr;
    }
    Py_XDECREF(types);
    if (!loaded)
        return false;
    imports.dtype_attribute = PyUnicode_InternFromString("dtype");
    imports.description_attribute = PyUnicode_InternFromString("_description");
    return imports.dtype_attribute && imports.description_attribute;
}

static bool add_constants(PyObject *module)
{
    static const struct {
        const char *name;
        int value;
    } constants[] = {
        {"CONV", CONVD_CONV},
        {"CONV_BACKWARD_DATA", CONVD_CONV_BACKWARD_DATA},
        {"CONV_BACKWARD_FILTER", CONVD_CONV_BACKWARD_FILTER},
        {"DECONV", CONVD_DECONV},
        {"DECONV_BACKWARD_DATA", CONVD_DECONV_BACKWARD_DATA},
        {"DECONV_BACKWARD_FILTER", CONVD_DECONV_BACKWARD_FILTER},
        {"BIAS_BACKWARD", CONVD_BIAS_BACKWARD},
        {"MATMUL", CONVD_MATMUL},
        {"COPY", CONVD_COPY},
    };
    for (size_t i = 0; i < Py_ARRAY_LENGTH(constants); i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) < 0)
            return false;
    return PyModule_AddStringConstant(module, "VERSION", convd_version()) == 0;
}

static PyObject *make_user_directory(PyObject *, PyObject *)
{
    char path[PATH_MAX];
    return user_directory_find(true, path) ? PyUnicode_DecodeFSDefault(path) : Py_NewRef(Py_None);
}

PyMODINIT_FUNC PyInit__native(void)
{
    static PyMethodDef functions[] = {
        {"make_user_directory", make_user_directory, METH_NOARGS, nullptr},
        {nullptr, nullptr, 0, nullptr},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "convd._native", .m_size = -1,
                                     .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    /* libconvd is thread-safe, and all other state that changes after this function is atomic. */
    if (module)
        PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    if (module && load_imports() && add_constants(module) && add_models(module) &&
        PyModule_AddType(module, &connection_type) == 0 &&
        PyModule_AddType(module, &future_type) == 0 && PyModule_AddType(module, &memory_type) == 0)
        return module;
    Py_XDECREF(module);
    return nullptr;
}
