/* convd._native: converts between Python objects and libconvd's structs. A function that returns
 * false or NULL has set a Python exception. */
#ifndef CLIENT_PYTHON_NATIVE_NATIVE_H
#define CLIENT_PYTHON_NATIVE_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "client/include/convd.h"

/* Objects from convd._types, and interned attribute names that every job looks up. */
struct imports {
    PyObject *error, *tensor, *ndarray, *get_dtype_code, *get_numpy_dtype, *make_native_copy;
    PyObject *dtype_attribute, *description_attribute;
};
extern struct imports imports;

/* Raises convd.Error, and steals the reference to `message`. Does nothing if `message` is NULL. */
void raise_error(PyObject *message, int code);
/* Raises convd.Error for a failed libconvd call, unless a signal handler has raised already. */
PyObject *raise_code(int code);
/* Raises convd.Error with the code "invalid_argument", and returns false. */
bool raise_invalid_argument(const char *format, ...);

/* Releases the GIL around a libconvd call that may block. */
#define WITHOUT_GIL(statement)                                                                     \
    do {                                                                                           \
        PyThreadState *thread_state = PyEval_SaveThread();                                         \
        statement;                                                                                 \
        PyEval_RestoreThread(thread_state);                                                        \
    } while (0)

struct connection {
    PyObject ob_base;
    convd_client *client;
};

/* A job, and the objects that keep its operands' memory alive. */
struct job_arguments {
    struct convd_job job;
    PyObject *out; /* borrowed */
    PyObject *references[6];
    int reference_count;
};

/* Parses `arguments`, which are (op, a, b, bias, target, options). Call job_arguments_release
 * afterwards, even on failure. */
bool job_arguments_parse(struct job_arguments *call, PyObject *const *arguments, Py_ssize_t count);
void job_arguments_release(struct job_arguments *call);

/* Fills `array` from `object`, a NumPy array, a DLPack tensor or a convd.Tensor, and keeps
 * its memory alive. None leaves `array` absent. `name` is for error messages. */
bool job_arguments_parse_operand(struct job_arguments *call, const char *name, PyObject *object,
                                 struct convd_array *array);
bool parse_layout(PyObject *name, enum convd_layout *layout);

/* Converts a NumPy dtype-like. Returns CONVD_NONE for an unsupported type, or after an
 * exception. */
enum convd_dtype parse_dtype(PyObject *like);

/* Returns a convd.Tensor or a NumPy array that owns the tensor or memory of `array`. */
PyObject *wrap_result(struct connection *connection, const struct convd_array *array);
/* Returns a tuple like `outputs`, in which each None is replaced by wrap_result of its result. */
PyObject *wrap_results(struct connection *connection, PyObject *outputs,
                       const struct convd_result *results);
/* Returns a writable buffer that owns `data`, which libconvd allocated. */
PyObject *wrap_memory(void *data, Py_ssize_t bytes);

/* Returns a Future that owns `future` and the references in `call`. `outputs` is as for
 * wrap_results for a model, and otherwise NULL. */
PyObject *wrap_future(struct connection *connection, convd_future *future,
                      struct job_arguments *call, PyObject *outputs);

/* Returns a list of `wrap(item)` for `count` items of `size` bytes each. */
PyObject *wrap_list(const void *items, size_t count, size_t size, PyObject *(*wrap)(const void *));
/* Returns a tuple of the `count` values, each multiplied by `scale`. */
PyObject *make_scaled_tuple(const int64_t *values, int count, int64_t scale);

bool parse_model(PyObject *object, convd_model **model);
/* Adds the type and the functions for models to the module. */
bool add_models(PyObject *module);

extern PyTypeObject connection_type, future_type, memory_type;

#endif
