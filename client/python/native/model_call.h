/* Runs of a model, whose operands are lists. */
#ifndef CLIENT_PYTHON_NATIVE_MODEL_CALL_H
#define CLIENT_PYTHON_NATIVE_MODEL_CALL_H

#include "client/python/native/native.h"

#include "client/include/convd_graph.h"

struct model_call {
    struct job_arguments call;
    struct convd_operands operands;
    PyObject *outputs; /* borrowed: a tuple of the caller's arrays, with None for each absent one */
};

/* Parses (job, input names or None, inputs, outputs), where `job` holds the model and the options.
 * `call` must be zeroed. Call model_call_release afterwards, even on failure. */
bool model_call_parse(struct model_call *call, PyObject *arguments);
void model_call_release(struct model_call *call);

/* Module functions that take a connection and the arguments of model_call_parse. run_model returns
 * a tuple of outputs, and submit_model a Future of one. */
PyObject *run_model(PyObject *module, PyObject *arguments);
PyObject *submit_model(PyObject *module, PyObject *arguments);

#endif
