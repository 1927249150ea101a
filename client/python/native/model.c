/* The Model type, which wraps a convd_model from a file, a name or a list of nodes. */
#include "client/python/native/native.h"

#include "client/include/convd_onnx.h"
#include "client/lib/models/transient_name.h"
#include "client/python/native/model_call.h"

struct model {
    PyObject ob_base;
    convd_model *model;
};

static PyTypeObject model_type;

bool parse_model(PyObject *object, convd_model **model)
{
    if (!PyObject_TypeCheck(object, &model_type))
        return raise_invalid_argument(
            "a model comes only from load_onnx(), load_graph() or open_model()");
    *model = ((struct model *)object)->model;
    return true;
}

static PyObject *wrap_model_or_raise(int code, convd_model *model)
{
    if (code != CONVD_OK)
        return raise_code(code);
    struct model *self = PyObject_New(struct model, &model_type);
    if (self)
        self->model = model;
    else
        WITHOUT_GIL(convd_model_free(model));
    return (PyObject *)self;
}

static void model_dealloc(PyObject *self)
{
    WITHOUT_GIL(convd_model_free(((struct model *)self)->model));
    PyObject_Free(self);
}

static PyObject *open_model(PyObject *, PyObject *arguments)
{
    struct connection *connection;
    const char *name, *tenant;
    int follow;
    if (!PyArg_ParseTuple(arguments, "O!szp", &connection_type, &connection, &name, &tenant,
                          &follow))
        return nullptr;
    convd_model *model;
    int code;
    WITHOUT_GIL(code = (follow ? convd_model_follow : convd_model_open)(connection->client, tenant,
                                                                        name, &model));
    return wrap_model_or_raise(code, model);
}

static PyObject *open_transient_model(PyObject *, PyObject *arguments)
{
    struct connection *connection;
    const char *name;
    if (!PyArg_ParseTuple(arguments, "O!s", &connection_type, &connection, &name))
        return nullptr;
    convd_model *model;
    int code;
    WITHOUT_GIL(code = model_open_transient(connection->client, name, &model));
    return wrap_model_or_raise(code, model);
}

static PyObject *publish_transient_model(PyObject *, PyObject *arguments)
{
    struct model *wrapper;
    const char *name;
    if (!PyArg_ParseTuple(arguments, "O!s", &model_type, &wrapper, &name))
        return nullptr;
    int code;
    WITHOUT_GIL(code = model_publish_transient(wrapper->model, name));
    return code == CONVD_OK ? Py_NewRef(Py_None) : raise_code(code);
}

/* Returns (pinned model, its version). */
static PyObject *pin_model(PyObject *, PyObject *object)
{
    convd_model *model = nullptr, *pinned;
    if (!parse_model(object, &model))
        return nullptr;
    int code;
    WITHOUT_GIL(code = convd_model_pin(model, &pinned));
    PyObject *wrapper = wrap_model_or_raise(code, pinned);
    return wrapper ? Py_BuildValue("Ns", wrapper, convd_model_get_version(pinned)) : nullptr;
}

static PyObject *create_model(const struct connection *connection, const struct convd_graph *graph,
                              const char *name, int exclusive, int shared)
{
    unsigned flags = (exclusive ? CONVD_EXCLUSIVE : 0) | (shared ? CONVD_SHARED : 0);
    convd_model *model;
    int code;
    WITHOUT_GIL(code = convd_model_create(connection->client, graph, name, flags, &model));
    return wrap_model_or_raise(code, model);
}

/* Imports `source`, which is a path as str, or a model as bytes, into the zeroed `file`. Call
 * convd_onnx_free afterwards, even on failure. */
static bool import_onnx(PyObject *source, const char *precision, struct convd_onnx *file)
{
    PyObject *path = nullptr;
    if (!PyBytes_Check(source) && !PyUnicode_FSConverter(source, &path))
        return false;
    const char *data = PyBytes_AS_STRING(path ? path : source);
    size_t size = (size_t)PyBytes_GET_SIZE(path ? path : source);
    int code;
    WITHOUT_GIL(code = path ? convd_onnx_read(data, file)
                            : convd_onnx_read_memory(data, size, nullptr, file));
    if (code == CONVD_OK && precision)
        WITHOUT_GIL(code = convd_onnx_set_precision(file, precision));
    if (code != CONVD_OK)
        raise_error(
            PyUnicode_FromFormat("%s: %s", path ? data : "the model's bytes", file->message), code);
    Py_XDECREF(path);
    return code == CONVD_OK;
}

static PyObject *check_onnx(PyObject *, PyObject *source)
{
    struct convd_onnx file = {};
    bool is_valid = import_onnx(source, nullptr, &file);
    convd_onnx_free(&file);
    return is_valid ? Py_NewRef(Py_None) : nullptr;
}

static PyObject *load_onnx(PyObject *, PyObject *arguments)
{
    struct connection *connection;
    PyObject *source;
    const char *precision, *name;
    int exclusive, shared;
    if (!PyArg_ParseTuple(arguments, "O!Ozzpp", &connection_type, &connection, &source, &precision,
                          &name, &exclusive, &shared))
        return nullptr;
    struct convd_onnx file = {};
    PyObject *model = import_onnx(source, precision, &file)
                          ? create_model(connection, &file.graph, name, exclusive, shared)
                          : nullptr;
    convd_onnx_free(&file);
    return model;
}

/* Parses `bytes`, an array of int32, into a struct convd_places. */
static int parse_indices(PyObject *bytes, void *destination)
{
    char *data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(bytes, &data, &size) < 0)
        return false;
    size /= sizeof(int32_t);
    *(struct convd_places *)destination =
        (struct convd_places){(int)Py_MIN(size, INT_MAX), (const int32_t *)data};
    return true;
}

/* Parses `bytes`, an array of int64, into a struct convd_ints. */
static int parse_sizes(PyObject *bytes, void *destination)
{
    struct convd_ints *sizes = destination;
    char *data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(bytes, &data, &size) < 0)
        return false;
    if ((size_t)size > sizeof sizes->value)
        return raise_invalid_argument("a shape or a window has %zd axes, expected at most %d axes",
                                      size / (Py_ssize_t)sizeof(int64_t), CONVD_MAX_RANK);
    memcpy(sizes->value, data, (size_t)size);
    sizes->count = (int)(size / (Py_ssize_t)sizeof(int64_t));
    return true;
}

static int parse_bool(PyObject *object, void *destination)
{
    int is_true = PyObject_IsTrue(object);
    *(bool *)destination = is_true > 0;
    return is_true >= 0;
}

/* Parses (name, opset, attributes) into a new struct convd_operator, which the caller frees even
 * after a failure. An attribute is (name, count, int64 bytes, float32 bytes, text), where the last
 * three may be None. */
static int parse_operator(PyObject *item, void *destination)
{
    const char *name;
    int opset;
    PyObject *items;
    if (!PyArg_ParseTuple(item, "siO!", &name, &opset, &PyTuple_Type, &items))
        return false;
    int count = (int)Py_MIN(PyTuple_GET_SIZE(items), INT_MAX);
    struct convd_operator *op =
        PyMem_Calloc(1, sizeof *op + (size_t)count * sizeof *op->attributes);
    *(struct convd_operator **)destination = op;
    if (!op)
        return PyErr_NoMemory() != nullptr;
    struct convd_attribute *attributes = (struct convd_attribute *)(op + 1);
    *op = (struct convd_operator){name, opset, count, attributes};
    for (int i = 0; i < count; i++) {
        struct convd_attribute *attribute = &attributes[i];
        Py_ssize_t size;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(items, i), "siz#z#z", &attribute->name,
                              &attribute->count, &attribute->integers, &size, &attribute->floats,
                              &size, &attribute->text))
            return false;
    }
    return true;
}

/* Parses `item`, a tuple of a node's own fields and a job. The job holds the node's constant, and
 * the options that nodes share with jobs. */
static bool parse_node(PyObject *item, struct job_arguments *call, struct convd_node *node)
{
    static char *keywords[] = {
        "kind",          "inputs",      "name",      "shape",         "window",    "numbers",
        "whole",         "pad_lower",   "ceil_mode", "count_padding", "keep_axes", "spatial",
        "allow_zero",    "alpha",       "beta",      "axis",          "part",      "parts",
        "interpolation", "coordinates", "pad_mode",  "dtype",         "operator",  nullptr};
    PyObject *fields, *job;
    Py_ssize_t number_bytes;
    if (!PyArg_ParseTuple(item, "O!O!", &PyDict_Type, &fields, &PyTuple_Type, &job) ||
        !job_arguments_parse(call, PySequence_Fast_ITEMS(job), PyTuple_GET_SIZE(job)))
        return false;
    const struct convd_job *options = &call->job;
    *node = (struct convd_node){.constant = options->a,
                                .stride = options->stride,
                                .dilation = options->dilation,
                                .pad_before = options->padding,
                                .pad_after = options->padding_after.count ? options->padding_after
                                                                          : options->padding,
                                .output_padding = options->output_padding,
                                .pad_same = options->pad_same,
                                .groups = options->groups.value[0],
                                .activation = options->activation,
                                .alpha = options->alpha,
                                .beta = options->beta};
    PyObject *no_arguments = PyTuple_New(0);
    bool parsed =
        no_arguments &&
        PyArg_ParseTupleAndKeywords(
            no_arguments, fields, "iO&|sO&O&y#O&O&O&O&O&O&O&ffiiiiiiiO&:a node", keywords,
            &node->kind, parse_indices, &node->inputs, &node->name, parse_sizes, &node->shape,
            parse_sizes, &node->window, &node->numbers, &number_bytes, parse_bool, &node->whole,
            parse_bool, &node->pad_lower, parse_bool, &node->ceil_mode, parse_bool,
            &node->count_padding, parse_bool, &node->keep_axes, parse_bool, &node->spatial,
            parse_bool, &node->allow_zero, &node->alpha, &node->beta, &node->axis, &node->part,
            &node->parts, &node->interpolation, &node->coordinates, &node->pad_mode,
            &node->constant.dtype, parse_operator, &node->op);
    Py_XDECREF(no_arguments);
    return parsed;
}

static PyObject *load_graph(PyObject *, PyObject *arguments)
{
    struct connection *connection;
    PyObject *items, *model = nullptr;
    struct convd_graph graph = {};
    const char *name;
    int exclusive, shared;
    if (!PyArg_ParseTuple(arguments, "O!O!O&zpp", &connection_type, &connection, &PyTuple_Type,
                          &items, parse_indices, &graph.outputs, &name, &exclusive, &shared))
        return nullptr;
    Py_ssize_t count = PyTuple_GET_SIZE(items);
    if (count > CONVD_MAX_NODES) {
        raise_invalid_argument("the graph has %zd nodes; the limit is %d", count, CONVD_MAX_NODES);
        return nullptr;
    }
    struct convd_node *nodes = PyMem_Calloc((size_t)count, sizeof *nodes);
    struct job_arguments *calls = PyMem_Calloc((size_t)count, sizeof *calls);
    bool parsed = (nodes && calls) || PyErr_NoMemory();
    for (Py_ssize_t i = 0; parsed && i < count; i++)
        parsed = parse_node(PyTuple_GET_ITEM(items, i), &calls[i], &nodes[i]);
    graph.nodes = nodes;
    graph.node_count = (int)count;
    if (parsed)
        model = create_model(connection, &graph, name, exclusive, shared);
    for (Py_ssize_t i = 0; calls && i < count; i++)
        job_arguments_release(&calls[i]);
    for (Py_ssize_t i = 0; nodes && i < count; i++)
        PyMem_Free(nodes[i].kind == CONVD_NODE_NUMBERS ? nullptr : (void *)nodes[i].op);
    PyMem_Free(nodes);
    PyMem_Free(calls);
    return model;
}

static PyObject *wrap_axis_name(const void *item)
{
    return PyUnicode_FromString(*(const char *const *)item);
}

static PyObject *wrap_port(const void *item)
{
    const struct convd_typed_port *port = item;
    return Py_BuildValue("sNiN", port->name,
                         make_scaled_tuple(port->shape.value, port->shape.count, 1),
                         (int)port->dtype,
                         wrap_list((const void *)port->axis_names, (size_t)port->shape.count,
                                   sizeof *port->axis_names, wrap_axis_name));
}

static PyObject *wrap_layer(const void *item)
{
    const struct convd_layer *layer = item;
    return Py_BuildValue("{sssssssNsdsdsd}", "name", layer->name, "operation", layer->operation,
                         "plan", layer->plan, "shape",
                         make_scaled_tuple(layer->shape.value, layer->shape.count, 1),
                         "multiply_adds", layer->multiply_adds, "estimated_ns", layer->estimated_ns,
                         "measured_ns", layer->measured_ns);
}

/* Takes a convd_detail and a model's call, and returns (inputs, outputs, layers). */
static PyObject *describe_model(PyObject *, PyObject *arguments)
{
    PyObject *job, *return_value = nullptr;
    struct convd_model_description info;
    struct model_call call = {};
    int detail, code;
    if (PyArg_ParseTuple(arguments, "iO!", &detail, &PyTuple_Type, &job) &&
        model_call_parse(&call, job)) {
        WITHOUT_GIL(code = convd_model_inspect(&call.call.job, &call.operands,
                                               (enum convd_detail)detail, &info));
        return_value =
            code != CONVD_OK
                ? raise_code(code)
                : Py_BuildValue(
                      "NNN",
                      wrap_list(info.inputs, info.input_count, sizeof *info.inputs, wrap_port),
                      wrap_list(info.outputs, info.output_count, sizeof *info.outputs, wrap_port),
                      wrap_list(info.layers, info.layer_count, sizeof *info.layers, wrap_layer));
        convd_model_description_free(&info);
    }
    model_call_release(&call);
    return return_value;
}

static PyTypeObject model_type = {
    .ob_base = {PyObject_HEAD_INIT(nullptr) 0},
    .tp_name = "convd._native.Model",
    .tp_basicsize = sizeof(struct model),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = model_dealloc,
};

bool add_models(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"open_model", open_model, METH_VARARGS, nullptr},
        {"pin_model", pin_model, METH_O, nullptr},
        {"open_transient_model", open_transient_model, METH_VARARGS, nullptr},
        {"publish_transient_model", publish_transient_model, METH_VARARGS, nullptr},
        {"check_onnx", check_onnx, METH_O, nullptr},
        {"load_onnx", load_onnx, METH_VARARGS, nullptr},
        {"load_graph", load_graph, METH_VARARGS, nullptr},
        {"run_model", run_model, METH_VARARGS, nullptr},
        {"submit_model", submit_model, METH_VARARGS, nullptr},
        {"describe_model", describe_model, METH_VARARGS, nullptr},
        {nullptr, nullptr, 0, nullptr},
    };
#define STRINGIFY_KIND(name) #name " "
    return PyModule_AddType(module, &model_type) == 0 &&
           PyModule_AddFunctions(module, functions) == 0 &&
           PyModule_AddStringConstant(module, "NODE_KINDS", CONVD_NODE_KINDS(STRINGIFY_KIND)) == 0;
}
