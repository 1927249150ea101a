/* The Connection type, which wraps a convd_client. */
#include "client/python/native/native.h"

#include "client/lib/base/state.h"

static convd_client *get_client(PyObject *self)
{
    return ((struct connection *)self)->client;
}

static PyObject *return_none_or_raise(int code)
{
    return code == CONVD_OK ? Py_NewRef(Py_None) : raise_code(code);
}

static PyObject *wrap_result_or_raise(PyObject *self, int code, const struct convd_array *array)
{
    return code == CONVD_OK ? wrap_result((struct connection *)self, array) : raise_code(code);
}

/* Runs signal handlers. An exception, such as KeyboardInterrupt, stays set, and the interrupted
 * call raises it. */
static bool check_signals(void)
{
    PyGILState_STATE state = PyGILState_Ensure();
    bool raised = PyErr_Occurred() || PyErr_CheckSignals() < 0;
    PyGILState_Release(state);
    return raised;
}

static bool parse_seconds(const char *name, PyObject *value, double *seconds)
{
    return value == Py_None || (PyArg_Parse(value, "d", seconds) && *seconds > 0) ||
           raise_invalid_argument("%s is %R, expected a positive number of seconds or None", name,
                                  value);
}

static PyObject *connection_new(PyTypeObject *type, PyObject *arguments, PyObject *)
{
    struct convd_options options = {.interrupted = check_signals};
    PyObject *timeout, *reconnect_timeout;
    if (!PyArg_ParseTuple(arguments, "zzOO", &options.url, &options.token, &timeout,
                          &reconnect_timeout) ||
        !parse_seconds("timeout", timeout, &options.timeout) ||
        !parse_seconds("reconnect_timeout", reconnect_timeout, &options.reconnect_timeout))
        return nullptr;
    options.connect_timeout = options.timeout;

    struct connection *self = (struct connection *)type->tp_alloc(type, 0);
    if (!self)
        return nullptr;
    int code;
    WITHOUT_GIL(code = convd_connect(&options, &self->client));
    if (code == CONVD_OK)
        return (PyObject *)self;
    raise_code(code);
    Py_DECREF(self);
    return nullptr;
}

static void connection_dealloc(PyObject *self)
{
    WITHOUT_GIL(convd_close(get_client(self)));
    Py_TYPE(self)->tp_free(self);
}

static PyObject *connection_close(PyObject *self, PyObject *)
{
    WITHOUT_GIL(convd_disconnect(get_client(self)));
    Py_RETURN_NONE;
}

static PyObject *connection_run(PyObject *self, PyObject *const *arguments, Py_ssize_t count)
{
    struct job_arguments call;
    PyObject *return_value = nullptr;
    if (job_arguments_parse(&call, arguments, count)) {
        struct convd_result result;
        int code;
        WITHOUT_GIL(code = convd_run(get_client(self), &call.job, &result));
        return_value = call.out && code == CONVD_OK
                           ? Py_NewRef(call.out)
                           : wrap_result_or_raise(self, code, &result.array);
    }
    job_arguments_release(&call);
    return return_value;
}

static PyObject *connection_submit(PyObject *self, PyObject *const *arguments, Py_ssize_t count)
{
    struct job_arguments call;
    PyObject *return_value = nullptr;
    if (job_arguments_parse(&call, arguments, count)) {
        convd_future *future;
        int code;
        call.job.report = true;
        WITHOUT_GIL(code = convd_submit(get_client(self), &call.job, &future));
        return_value = code == CONVD_OK
                           ? wrap_future((struct connection *)self, future, &call, nullptr)
                           : raise_code(code);
        /* A signal handler may have raised just as the job ended. */
        if (PyErr_Occurred())
            Py_CLEAR(return_value);
    }
    job_arguments_release(&call);
    return return_value;
}

static PyObject *wrap_plan(const void *item)
{
    const struct convd_plan *plan = item;
    return Py_BuildValue("{sssssssLsdsdsNsN}", "solver", plan->solver, "plan", plan->plan, "reason",
                         plan->reason, "workspace_bytes", (long long)plan->workspace_bytes,
                         "estimated_ns", plan->estimated_ns, "measured_ns", plan->measured_ns,
                         "chosen", PyBool_FromLong(plan->chosen), "tuned",
                         PyBool_FromLong(plan->tuned));
}

static PyObject *connection_explain(PyObject *self, PyObject *const *arguments, Py_ssize_t count)
{
    struct job_arguments call;
    PyObject *return_value = nullptr;
    if (job_arguments_parse(&call, arguments, count)) {
        struct convd_plans plans = {};
        int code;
        WITHOUT_GIL(code = convd_explain(get_client(self), &call.job, false, &plans));
        return_value = code == CONVD_OK
                           ? wrap_list(plans.plans, plans.count, sizeof *plans.plans, wrap_plan)
                           : raise_code(code);
        free(plans.plans);
    }
    job_arguments_release(&call);
    return return_value;
}

static PyObject *connection_alloc(PyObject *self, PyObject *size)
{
    Py_ssize_t bytes = PyLong_AsSsize_t(size);
    if (bytes < 0) {
        raise_invalid_argument("cannot allocate %R bytes: expected 0 to 2^63 - 1", size);
        return nullptr;
    }
    void *data;
    int code;
    WITHOUT_GIL(code = convd_alloc(get_client(self), (size_t)bytes, &data));
    return code == CONVD_OK ? wrap_memory(data, bytes) : raise_code(code);
}

static PyObject *connection_upload(PyObject *self, PyObject *arguments)
{
    PyObject *object, *return_value = nullptr;
    const char *name;
    int exclusive, shared;
    struct job_arguments call = {};
    if (PyArg_ParseTuple(arguments, "Ozpp", &object, &name, &exclusive, &shared) &&
        job_arguments_parse_operand(&call, "the array", object, &call.job.a)) {
        unsigned flags = (exclusive ? CONVD_EXCLUSIVE : 0) | (shared ? CONVD_SHARED : 0);
        struct convd_array tensor;
        int code;
        WITHOUT_GIL(code = convd_upload(get_client(self), &call.job.a, name, flags, &tensor));
        return_value = wrap_result_or_raise(self, code, &tensor);
    }
    job_arguments_release(&call);
    return return_value;
}

static PyObject *connection_download(PyObject *self, PyObject *arguments)
{
    PyObject *object, *layout_name, *return_value = nullptr;
    enum convd_layout layout = CONVD_LAYOUT_DEFAULT;
    struct job_arguments call = {};
    if (PyArg_ParseTuple(arguments, "OO", &object, &layout_name) &&
        (layout_name == Py_None || parse_layout(layout_name, &layout)) &&
        job_arguments_parse_operand(&call, "the tensor", object, &call.job.a)) {
        struct convd_array array;
        int code;
        WITHOUT_GIL(code = convd_download(get_client(self), &call.job.a, layout, &array));
        return_value = wrap_result_or_raise(self, code, &array);
    }
    job_arguments_release(&call);
    return return_value;
}

static PyObject *connection_release(PyObject *self, PyObject *object)
{
    PyObject *return_value = nullptr;
    struct job_arguments call = {};
    if (job_arguments_parse_operand(&call, "the tensor", object, &call.job.a)) {
        int code;
        WITHOUT_GIL(code = convd_release(get_client(self), &call.job.a));
        return_value = return_none_or_raise(code);
    }
    job_arguments_release(&call);
    return return_value;
}

static PyObject *connection_open(PyObject *self, PyObject *arguments)
{
    const char *name, *tenant;
    if (!PyArg_ParseTuple(arguments, "sz", &name, &tenant))
        return nullptr;
    struct convd_array tensor;
    int code;
    WITHOUT_GIL(code = convd_open(get_client(self), tenant, name, &tensor));
    return wrap_result_or_raise(self, code, &tensor);
}

static PyObject *connection_delete(PyObject *self, PyObject *text)
{
    const char *name;
    if (!PyArg_Parse(text, "s", &name))
        return nullptr;
    int code;
    WITHOUT_GIL(code = convd_delete(get_client(self), nullptr, name));
    return return_none_or_raise(code);
}

static PyObject *fetch_json(PyObject *self, int (*fetch)(convd_client *, char **))
{
    char *json = nullptr;
    int code;
    WITHOUT_GIL(code = fetch(get_client(self), &json));
    PyObject *return_value = code == CONVD_OK ? PyUnicode_FromString(json) : raise_code(code);
    free(json);
    return return_value;
}

static PyObject *connection_status(PyObject *self, PyObject *)
{
    return fetch_json(self, convd_status);
}

static PyObject *connection_list_names(PyObject *self, PyObject *)
{
    return fetch_json(self, convd_list_names);
}

static PyObject *connection_list_jobs(PyObject *self, PyObject *)
{
    return fetch_json(self, convd_list_jobs);
}

static PyObject *connection_get_url(PyObject *self, PyObject *)
{
    return PyUnicode_DecodeFSDefault(get_client(self)->endpoint.url);
}

#define FASTCALL(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

static PyMethodDef methods[] = {
    {"run", FASTCALL(connection_run), nullptr},
    {"submit", FASTCALL(connection_submit), nullptr},
    {"explain", FASTCALL(connection_explain), nullptr},
    {"alloc", connection_alloc, METH_O, nullptr},
    {"upload", connection_upload, METH_VARARGS, nullptr},
    {"download", connection_download, METH_VARARGS, nullptr},
    {"release", connection_release, METH_O, nullptr},
    {"open", connection_open, METH_VARARGS, nullptr},
    {"delete", connection_delete, METH_O, nullptr},
    {"status", connection_status, METH_NOARGS, nullptr},
    {"list_names", connection_list_names, METH_NOARGS, nullptr},
    {"list_jobs", connection_list_jobs, METH_NOARGS, nullptr},
    {"get_url", connection_get_url, METH_NOARGS, nullptr},
    {"close", connection_close, METH_NOARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyTypeObject connection_type = {
    .ob_base = {PyObject_HEAD_INIT(nullptr) 0},
    .tp_name = "convd._native.Connection",
    .tp_basicsize = sizeof(struct connection),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = connection_new,
    .tp_dealloc = connection_dealloc,
    .tp_methods = methods,
};
