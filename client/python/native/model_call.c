#include "client/python/native/model_call.h"

/* Describes `object` in `array`, and appends the objects that keep its memory alive to
 * `owners`. */
static bool parse_operand(PyObject *owners, const char *name, PyObject *object, bool is_output,
                          struct convd_array *array)
{
    struct job_arguments call;
    call.reference_count = 0;
    struct convd_array *slot = is_output ? &call.job.out : &call.job.a;
    *slot = (struct convd_array){};
    bool ok = job_arguments_parse_operand(&call, name, object, slot);
    for (int i = 0; ok && i < call.reference_count; i++)
        ok = PyList_Append(owners, call.references[i]) == 0;
    *array = *slot;
    job_arguments_release(&call);
    return ok;
}

static bool parse_input(PyObject *owners, PyObject *names, PyObject *objects, int index,
                        struct convd_input *input)
{
    char label[128];
    if (names == Py_None)
        (void)snprintf(label, sizeof label, "input %d", index + 1);
    else if (PyArg_Parse(PyTuple_GET_ITEM(names, index), "s", &input->name))
        (void)snprintf(label, sizeof label, "input \"%.100s\"", input->name);
    else
        return false;
    return parse_operand(owners, label, PyTuple_GET_ITEM(objects, index), false, &input->array);
}

bool model_call_parse(struct model_call *call, PyObject *arguments)
{
    PyObject *job, *names, *objects;
    if (!PyArg_ParseTuple(arguments, "O!OO!O!", &PyTuple_Type, &job, &names, &PyTuple_Type,
                          &objects, &PyTuple_Type, &call->outputs) ||
        !job_arguments_parse(&call->call, PySequence_Fast_ITEMS(job), PyTuple_GET_SIZE(job)))
        return false;
    Py_ssize_t input_count = PyTuple_GET_SIZE(objects),
               output_count = PyTuple_GET_SIZE(call->outputs);
    if (input_count > CONVD_MAX_PORTS)
        return raise_invalid_argument("%zd inputs were given, but a model takes at most %d",
                                      input_count, CONVD_MAX_PORTS);
    if (names != Py_None && (!PyTuple_Check(names) || PyTuple_GET_SIZE(names) != input_count))
        return raise_invalid_argument("expected a tuple of %zd input names", input_count);
    PyObject *owners = PyList_New(0);
    if (!owners)
        return false;
    call->call.references[call->call.reference_count++] = owners;

    struct convd_input *inputs = PyMem_Calloc((size_t)input_count, sizeof *inputs);
    struct convd_array *outputs = PyMem_Calloc((size_t)output_count, sizeof *outputs);
    call->operands = (struct convd_operands){inputs, (int)input_count, (int)output_count, outputs};
    bool ok = (inputs && outputs) || PyErr_NoMemory();
    for (int i = 0; ok && i < input_count; i++)
        ok = parse_input(owners, names, objects, i, &inputs[i]);
    for (int i = 0; ok && i < output_count; i++)
        ok = parse_operand(owners, "out", PyTuple_GET_ITEM(call->outputs, i), true, &outputs[i]);
    return ok;
}

void model_call_release(struct model_call *call)
{
    PyMem_Free((void *)call->operands.inputs);
    PyMem_Free((void *)call->operands.outputs);
    job_arguments_release(&call->call);
}

static bool parse_arguments(PyObject *arguments, struct connection **connection,
                            struct model_call *call)
{
    PyObject *job;
    return PyArg_ParseTuple(arguments, "O!O!", &connection_type, connection, &PyTuple_Type, &job) &&
           model_call_parse(call, job);
}

PyObject *run_model(PyObject *, PyObject *arguments)
{
    struct connection *connection;
    struct model_call call = {};
    struct convd_result *results = nullptr;
    PyObject *return_value = nullptr;
    if (parse_arguments(arguments, &connection, &call) &&
        ((results = PyMem_Malloc((size_t)call.operands.output_count * sizeof *results)) ||
         PyErr_NoMemory())) {
        int code;
        WITHOUT_GIL(code = convd_model_run(&call.call.job, &call.operands, results));
        return_value =
            code == CONVD_OK ? wrap_results(connection, call.outputs, results) : raise_code(code);
    }
    PyMem_Free(results);
    model_call_release(&call);
    return return_value;
}

PyObject *submit_model(PyObject *, PyObject *arguments)
{
    struct connection *connection;
    struct model_call call = {};
    PyObject *return_value = nullptr;
    if (parse_arguments(arguments, &connection, &call)) {
        convd_future *future;
        int code;
        call.call.job.report = true;
        WITHOUT_GIL(code = convd_model_submit(&call.call.job, &call.operands, &future));
        return_value = code == CONVD_OK ? wrap_future(connection, future, &call.call, call.outputs)
                                        : raise_code(code);
        /* A signal handler may have raised just as the job ended. */
        if (PyErr_Occurred())
            Py_CLEAR(return_value);
    }
    model_call_release(&call);
    return return_value;
}
