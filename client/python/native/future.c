/* The Future type, which wraps a convd_future. */
#include "client/python/native/native.h"

#include <stdatomic.h>

#include "client/lib/jobs/completion_queue.h"
#include "client/lib/jobs/future.h"

struct future {
    PyObject ob_base;
    convd_future *future;
    struct connection *connection;
    struct job_arguments call;
    PyObject *_Atomic result; /* the caller's `out`, or else NULL until the first wait succeeds */
    PyObject *outputs;        /* for a model: see wrap_results */
    atomic_bool result_claimed;
};

PyObject *wrap_future(struct connection *connection, convd_future *future,
                      struct job_arguments *call, PyObject *outputs)
{
    struct future *self = PyObject_New(struct future, &future_type);
    if (!self) {
        WITHOUT_GIL(convd_future_free(future));
        return nullptr;
    }
    self->future = future;
    self->connection = (struct connection *)Py_NewRef(connection);
    self->call = *call;
    call->reference_count = 0;
    self->result = Py_XNewRef(call->out);
    self->outputs = Py_XNewRef(outputs);
    self->result_claimed = false;
    return (PyObject *)self;
}

static void future_dealloc(PyObject *object)
{
    struct future *self = (struct future *)object;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    WITHOUT_GIL(convd_future_free(self->future));
    if (PyErr_Occurred())
        PyErr_WriteUnraisable(nullptr);
    PyErr_Restore(type, value, traceback);
    job_arguments_release(&self->call);
    Py_XDECREF(atomic_load(&self->result));
    Py_XDECREF(self->outputs);
    Py_DECREF(self->connection);
    PyObject_Free(self);
}

/* Returns (result, report). A negative `timeout` is the client's. */
static PyObject *wait_for_results(struct future *self, double timeout, struct convd_result *results)
{
    int code;
    WITHOUT_GIL(code = convd_wait(self->future, timeout, results));
    if (code != CONVD_OK)
        return raise_code(code);

    /* Only one of several waiters may wrap the result. */
    if (!atomic_exchange(&self->result_claimed, true)) {
        PyObject *wrapped = self->result    ? nullptr
                            : self->outputs ? wrap_results(self->connection, self->outputs, results)
                                            : wrap_result(self->connection, &results->array);
        if (!self->result && !wrapped)
            wrapped = Py_NewRef(Py_None);
        if (wrapped)
            self->result = wrapped;
        job_arguments_release(&self->call);
        if (PyErr_Occurred())
            return nullptr;
    }
    while (!self->result)
        WITHOUT_GIL(sched_yield());
    if (self->result == Py_None)
        return PyErr_Format(PyExc_RuntimeError, "the result was lost to an earlier exception");

    const struct convd_report *report = &results->report;
    return Py_BuildValue("O{sssssLsLsL}", self->result, "plan", report->plan, "device",
                         report->device, "queue_ns", (long long)report->queue_ns, "copy_ns",
                         (long long)report->copy_ns, "kernel_ns", (long long)report->kernel_ns);
}

static PyObject *future_wait(PyObject *object, PyObject *seconds)
{
    struct future *self = (struct future *)object;
    double timeout = -1;
    if (seconds != Py_None && !PyArg_Parse(seconds, "d", &timeout))
        return nullptr;
    size_t count = self->outputs ? (size_t)PyTuple_GET_SIZE(self->outputs) : 1;
    struct convd_result *results = PyMem_Malloc(count * sizeof *results);
    if (!results)
        return PyErr_NoMemory();
    PyObject *return_value =
        wait_for_results(self, seconds != Py_None && timeout < 0 ? 0 : timeout, results);
    PyMem_Free(results);
    return return_value;
}

static PyObject *future_done(PyObject *object, PyObject *)
{
    bool done;
    WITHOUT_GIL(done = convd_poll(((struct future *)object)->future));
    return PyBool_FromLong(done);
}

static PyObject *future_cancel(PyObject *object, PyObject *)
{
    int code;
    WITHOUT_GIL(code = convd_cancel(((struct future *)object)->future));
    return code == CONVD_OK ? Py_NewRef(Py_None) : raise_code(code);
}

static PyObject *future_fileno(PyObject *object, PyObject *)
{
    int code, fd;
    WITHOUT_GIL(code = convd_future_fd(((struct future *)object)->future, &fd));
    return code == CONVD_OK ? PyLong_FromLong(fd) : raise_code(code);
}

static PyObject *watch_future(PyObject *object, PyObject *tag_object)
{
    uintptr_t tag = (uintptr_t)PyLong_AsVoidPtr(tag_object);
    if (PyErr_Occurred())
        return nullptr;
    bool is_pending;
    WITHOUT_GIL(is_pending = future_watch(((struct future *)object)->future, tag));
    return PyBool_FromLong(is_pending);
}

static PyObject *get_completion_fd(PyObject *, PyObject *)
{
    int code, fd;
    WITHOUT_GIL(code = completions_get_fd(&fd));
    return code == CONVD_OK ? PyLong_FromLong(fd) : raise_code(code);
}

static PyObject *pop_completion(PyObject *, PyObject *)
{
    uintptr_t tag;
    WITHOUT_GIL(tag = completions_pop());
    return PyLong_FromSize_t(tag);
}

static PyMethodDef methods[] = {
    {"wait", future_wait, METH_O, nullptr},
    {"done", future_done, METH_NOARGS, nullptr},
    {"cancel", future_cancel, METH_NOARGS, nullptr},
    {"fileno", future_fileno, METH_NOARGS, nullptr},
    {"watch", watch_future, METH_O, nullptr},
    {"get_completion_fd", get_completion_fd, METH_NOARGS | METH_STATIC, nullptr},
    {"pop_completion", pop_completion, METH_NOARGS | METH_STATIC, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyTypeObject future_type = {
    .ob_base = {PyObject_HEAD_INIT(nullptr) 0},
    .tp_name = "convd._native.Future",
    .tp_basicsize = sizeof(struct future),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = future_dealloc,
    .tp_methods = methods,
};
