/* Parses a job's arguments and keyword options into a struct convd_job. */
#include "client/python/native/native.h"

struct choice {
    const char *name;
    int value;
};

static const struct choice layouts[] = {
    {"nchw", CONVD_LAYOUT_NCHW},
    {"nhwc", CONVD_LAYOUT_NHWC},
    {"nchw4", CONVD_LAYOUT_NCHW4},
    {"any", CONVD_LAYOUT_ANY},
    {nullptr, 0},
};

static const struct choice filter_layouts[] = {
    {"oihw", CONVD_FILTER_OIHW},
    {"ohwi", CONVD_FILTER_OHWI},
    {"hwio", CONVD_FILTER_HWIO},
    {"blocked4", CONVD_FILTER_BLOCKED4},
    {nullptr, 0},
};

static const struct choice activations[] = {
    {"relu", CONVD_RELU},       {"clamp", CONVD_CLAMP}, {"leaky_relu", CONVD_LEAKY_RELU},
    {"sigmoid", CONVD_SIGMOID}, {"silu", CONVD_SILU},   {"hard_swish", CONVD_HARD_SWISH},
    {"gelu", CONVD_GELU},       {nullptr, 0},
};

static bool equals_string(PyObject *object, const char *text)
{
    return PyUnicode_Check(object) && PyUnicode_CompareWithASCIIString(object, text) == 0;
}

static bool is_sequence(PyObject *object)
{
    return PySequence_Check(object) && !PyUnicode_Check(object) && PySequence_Size(object) >= 0;
}

/* Returns the value of the choice called `name`, or raises an error about `option` and returns
 * -1. */
static int parse_choice(const char *option, PyObject *name, const struct choice *choices)
{
    for (const struct choice *choice = choices; choice->name; choice++)
        if (equals_string(name, choice->name))
            return choice->value;
    char valid_names[128] = "";
    for (const struct choice *choice = choices; choice->name; choice++) {
        size_t length = strlen(valid_names);
        (void)snprintf(valid_names + length, sizeof valid_names - length, "%s%s",
                       length ? ", " : "", choice->name);
    }
    raise_invalid_argument("%s is %R, which is none of %s", option, name, valid_names);
    return -1;
}

static bool parse_integer(const char *option, PyObject *object, int64_t *value)
{
    PyErr_Clear();
    *value = PyLong_AsLongLong(object);
    return !PyErr_Occurred() ||
           raise_invalid_argument("%s takes integers of 64 bits, not %R", option, object);
}

static bool parse_double(const char *option, PyObject *object, double *value)
{
    *value = PyFloat_AsDouble(object);
    return !PyErr_Occurred() || raise_invalid_argument("%s takes a number, not %R", option, object);
}

/* Parses one axis: an integer or, if `after` is not NULL, optionally a (before, after) pair. */
static bool parse_axis(const char *option, PyObject *object, int64_t *before, int64_t *after)
{
    if (!after)
        return parse_integer(option, object, before);
    if (!is_sequence(object))
        return parse_integer(option, object, before) && parse_integer(option, object, after);
    long long pair[2];
    if (!PyArg_Parse(object, "(LL)", &pair[0], &pair[1]))
        return raise_invalid_argument("%s takes (before, after) pairs of integers, not %R", option,
                                      object);
    *before = pair[0];
    *after = pair[1];
    return true;
}

static bool parse_ints(const char *option, PyObject *object, struct convd_ints *ints,
                       struct convd_ints *after)
{
    if (!is_sequence(object)) {
        ints->count = 1;
        return parse_integer(option, object, &ints->value[0]);
    }
    Py_ssize_t count = PySequence_Size(object);
    if (count < 1 || count > CONVD_MAX_RANK)
        return raise_invalid_argument("%s has %zd values, expected 1 to %d", option, count,
                                      CONVD_MAX_RANK);
    ints->count = (int)count;
    if (after)
        after->count = (int)count;
    bool parsed = true;
    for (Py_ssize_t i = 0; parsed && i < count; i++) {
        PyObject *item = PySequence_GetItem(object, i);
        parsed =
            item && parse_axis(option, item, &ints->value[i], after ? &after->value[i] : nullptr);
        Py_XDECREF(item);
    }
    return parsed;
}

static bool parse_padding(struct convd_job *job, PyObject *value)
{
    if (!PyUnicode_Check(value))
        return parse_ints("padding", value, &job->padding, &job->padding_after);
    job->pad_same = equals_string(value, "same");
    return job->pad_same || equals_string(value, "valid") ||
           raise_invalid_argument("padding is %R, expected integers, \"same\" or \"valid\"", value);
}

/* Parses a name, or a tuple of a name and its parameters. */
static bool parse_activation(struct convd_job *job, PyObject *value)
{
    PyObject *name = value;
    Py_ssize_t parameter_count = PyTuple_Check(value) ? PyTuple_GET_SIZE(value) - 1 : 0;
    job->alpha = 0.01F; /* PyTorch's slope */
    if (PyTuple_Check(value) && !PyArg_ParseTuple(value, "O|ff", &name, &job->alpha, &job->beta))
        return raise_invalid_argument("activation is %R, not a name followed by up to two numbers",
                                      value);
    int kind = parse_choice("activation", name, activations);
    if (kind < 0)
        return false;
    job->activation = (enum convd_activation)kind;
    if (kind == CONVD_CLAMP)
        return parameter_count == 2 ||
               raise_invalid_argument("activation is %R, expected (\"clamp\", low, high)", value);
    if (kind == CONVD_LEAKY_RELU)
        return parameter_count <= 1 ||
               raise_invalid_argument("activation is %R, expected (\"leaky_relu\", slope)", value);
    job->alpha = 0;
    return parameter_count == 0 || raise_invalid_argument("activation %R takes no numbers", name);
}

static bool parse_out_dtype(struct convd_job *job, PyObject *value)
{
    job->out_dtype = parse_dtype(value);
    return job->out_dtype != CONVD_NONE ||
           raise_invalid_argument(
               "out_dtype is %R, which is none of float32, float16, bfloat16, int16, int32", value);
}

static bool parse_flag(PyObject *value, bool *flag)
{
    int is_true = PyObject_IsTrue(value);
    *flag = is_true > 0;
    return is_true >= 0;
}

static bool parse_name(const char *option, PyObject *value, const char **name)
{
    return PyArg_Parse(value, "s", name) ||
           raise_invalid_argument("%s takes a name, not %R", option, value);
}

static bool parse_priority(struct convd_job *job, PyObject *value)
{
    return PyArg_Parse(value, "i", &job->priority) ||
           raise_invalid_argument("priority is %R, expected an integer from -100 to 100", value);
}

static bool parse_deadline(struct convd_job *job, PyObject *value)
{
    return parse_double("deadline", value, &job->deadline) &&
           (job->deadline > 0 ||
            raise_invalid_argument("deadline is %R, not a positive number of seconds", value));
}

bool parse_layout(PyObject *name, enum convd_layout *layout)
{
    int choice = parse_choice("layout", name, layouts);
    *layout = (enum convd_layout)choice;
    return choice >= 0;
}

static bool parse_filter_layout(struct convd_job *job, PyObject *value)
{
    int choice = parse_choice("filter_layout", value, filter_layouts);
    job->filter_layout = (enum convd_filter_layout)choice;
    return choice >= 0;
}

#define OPTIONS(X)                                                                                 \
    X(stride, parse_ints(name, value, &job->stride, nullptr))                                      \
    X(padding, parse_padding(job, value))                                                          \
    X(out, job_arguments_parse_operand(call, name, call->out = value, &job->out))                  \
    X(groups, parse_ints(name, value, &job->groups, nullptr))                                      \
    X(dilation, parse_ints(name, value, &job->dilation, nullptr))                                  \
    X(layout, parse_layout(value, &job->layout))                                                   \
    X(activation, parse_activation(job, value))                                                    \
    X(residual, job_arguments_parse_operand(call, name, value, &job->residual))                    \
    X(resident, parse_flag(value, &job->resident))                                                 \
    X(output_padding, parse_ints(name, value, &job->output_padding, nullptr))                      \
    X(out_layout, parse_layout(value, &job->out_layout))                                           \
    X(filter_layout, parse_filter_layout(job, value))                                              \
    X(out_dtype, parse_out_dtype(job, value))                                                      \
    X(priority, parse_priority(job, value))                                                        \
    X(deadline, parse_deadline(job, value))                                                        \
    X(tf32, parse_flag(value, &job->tf32))                                                         \
    X(direct, parse_flag(value, &job->direct))                                                     \
    X(nondeterministic, parse_flag(value, &job->nondeterministic))                                 \
    X(max_workspace, (job->limit_workspace = parse_integer(name, value, &job->max_workspace)))     \
    X(model, parse_model(value, &job->model))                                                      \
    X(device, parse_name(name, value, &job->device))                                               \
    X(solver, parse_name(name, value, &job->solver))

/* Parses the option `name`. A `value` of None selects the default. */
static bool parse_option(struct job_arguments *call, const char *name, PyObject *value)
{
    struct convd_job *job = &call->job;
#define PARSE_IF_NAMED(option, parse)                                                              \
    if (strcmp(name, #option) == 0)                                                                \
        return value == Py_None || (parse);
    OPTIONS(PARSE_IF_NAMED)
#undef PARSE_IF_NAMED
    PyErr_Format(PyExc_TypeError, "convd has no option named '%s'", name);
    return false;
}

bool job_arguments_parse(struct job_arguments *call, PyObject *const *arguments, Py_ssize_t count)
{
    *call = (struct job_arguments){};
    struct convd_job *job = &call->job;
    if (count != 6 || !PyLong_Check(arguments[0]) || !PyDict_Check(arguments[5])) {
        PyErr_SetString(PyExc_TypeError, "expected (op, a, b, bias, target, options)");
        return false;
    }
    job->op = (enum convd_op)PyLong_AsLong(arguments[0]);
    if (!job_arguments_parse_operand(call, convd_operand_name(job->op, 0), arguments[1], &job->a) ||
        !job_arguments_parse_operand(call, convd_operand_name(job->op, 1), arguments[2], &job->b) ||
        !job_arguments_parse_operand(call, "bias", arguments[3], &job->bias))
        return false;
    /* NumPy's default type is a common mistake, which deserves advice in NumPy's terms. */
    if (job->b.dtype != CONVD_NONE && (job->a.dtype == CONVD_F64 || job->b.dtype == CONVD_F64))
        return raise_invalid_argument("%s is float64, but must be float32, float16, bfloat16 or "
                                      "int8; convert it, as with .astype(np.float32)",
                                      convd_operand_name(job->op, job->a.dtype != CONVD_F64));
    if (arguments[4] != Py_None && !parse_ints("the shape", arguments[4], &job->target, nullptr))
        return false;

    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(arguments[5], &position, &key, &value);) {
        const char *name = PyUnicode_AsUTF8(key);
        if (!name || !parse_option(call, name, value))
            return false;
    }
    return true;
}
