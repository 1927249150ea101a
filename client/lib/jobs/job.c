#include "client/lib/jobs/job.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/include/convd_graph.h"

/* The public, engine and protocol enums agree, so values are cast from one to another. */
#define ASSERT_ENUMS_EQUAL(a, b, c) static_assert((int)(a) == (int)(b) && (int)(b) == (int)(c), #a)
ASSERT_ENUMS_EQUAL(CONVD_MAX_RANK, MAX_RANK, MAX_RANK);
ASSERT_ENUMS_EQUAL(CONVD_F64, DTYPE_F64, CONVD__DTYPE__DTYPE_F64);
ASSERT_ENUMS_EQUAL(CONVD_COPY, OPERATION_COPY, CONVD__OPERATION__OPERATION_COPY);
ASSERT_ENUMS_EQUAL(CONVD_LAYOUT_ANY, LAYOUT_ANY, CONVD__LAYOUT__LAYOUT_ANY);
ASSERT_ENUMS_EQUAL(CONVD_FILTER_BLOCKED4, FILTER_LAYOUT_BLOCKED4,
                   CONVD__FILTER_LAYOUT__FILTER_LAYOUT_BLOCKED4);
ASSERT_ENUMS_EQUAL(CONVD_GELU, ACTIVATION_GELU, CONVD__ACTIVATION_KIND__ACTIVATION_GELU);

size_t convd_dtype_size(enum convd_dtype dtype)
{
    return dtype > CONVD_NONE && dtype <= CONVD_F64 ? (size_t)dtype_get_size((enum dtype)dtype) : 0;
}

const char *convd_operand_name(enum convd_op op, int index)
{
    return operation_get_operand_name((enum operation)op, index ? SLOT_B : SLOT_A);
}

const char *job_get_operand_name(const struct checked_job *checked, int index,
                                 struct operand_label *label)
{
    if (!checked->job->model)
        return operation_get_operand_name(checked->spec.operation, (enum slot)index);
    if (checked->operands[index].name)
        (void)snprintf(label->text, sizeof label->text, "input \"%.100s\"",
                       checked->operands[index].name);
    else if (index < checked->input_count)
        (void)snprintf(label->text, sizeof label->text, "input %d", index + 1);
    else if (job_get_output_count(checked) > 1)
        (void)snprintf(label->text, sizeof label->text, "output %d",
                       index - checked->input_count + 1);
    else
        return "out";
    return label->text;
}

#define OPERAND_NAME(checked, index) job_get_operand_name(checked, index, &(struct operand_label){})

static int read_array(const struct convd_array *source, const char *name, struct tensor_desc *array)
{
    array->dtype = (enum dtype)source->dtype;
    array->rank = source->rank;
    array->any_layout = source->any_layout && source->handle.session;
    memcpy(array->shape, source->shape, sizeof array->shape);
    memcpy(array->strides, source->strides, sizeof array->strides);
    struct error error;
    if (source->strided ? tensor_desc_check(array, name, &error)
                        : tensor_desc_make_dense(array, name, &error))
        return SET_INVALID_ARGUMENT("%s", error.message);
    return CONVD_OK;
}

static int read_per_axis(const struct convd_ints *source, const char *name, struct per_axis *values)
{
    if (source->count < 0 || source->count > SPATIAL_RANK)
        return SET_INVALID_ARGUMENT(
            "%s has %d values, expected 0 to %d: one for all spatial axes, or one for each", name,
            source->count, SPATIAL_RANK);
    values->count = source->count;
    memcpy(values->value, source->value, sizeof values->value);
    return CONVD_OK;
}

static int read_geometry(const struct convd_job *job, struct job_spec *spec)
{
    const struct convd_ints *after = job->padding_after.count ? &job->padding_after : &job->padding;
    if (read_per_axis(&job->stride, "stride", &spec->stride) ||
        read_per_axis(&job->dilation, "dilation", &spec->dilation) ||
        read_per_axis(&job->padding, "padding", &spec->pad_before) ||
        read_per_axis(after, "padding", &spec->pad_after) ||
        read_per_axis(&job->output_padding, "output_padding", &spec->output_padding))
        return CONVD_INVALID_ARGUMENT;
    if (job->groups.count != 0 && job->groups.count != 1)
        return SET_INVALID_ARGUMENT("groups has %d values, expected 0 or 1", job->groups.count);
    if (job->target.count < 0 || job->target.count > MAX_RANK)
        return SET_INVALID_ARGUMENT("the target shape has %d axes, expected 0 to %d",
                                    job->target.count, MAX_RANK);
    spec->groups = job->groups.count ? job->groups.value[0] : 1;
    spec->pad_same = job->pad_same;
    spec->target_rank = job->target.count;
    memcpy(spec->target_shape, job->target.value, sizeof spec->target_shape);
    return CONVD_OK;
}

static int check_options(const struct convd_job *job)
{
    if (job->out_layout == CONVD_LAYOUT_ANY && !job->resident)
        return SET_INVALID_ARGUMENT("out_layout \"any\" requires resident");
    if (!(job->deadline >= 0))
        return SET_INVALID_ARGUMENT(
            "deadline is %g, expected a positive number of seconds, or 0 for none", job->deadline);
    if (job->limit_workspace && job->max_workspace < 0)
        return SET_INVALID_ARGUMENT("max_workspace is %" PRId64 ", expected 0 or more bytes",
                                    job->max_workspace);
    return CONVD_OK;
}

/* As in PyTorch, the result follows the memory format of the input. */
static bool has_channels_last_result(const struct convd_job *job, const struct tensor_desc *a)
{
    bool produces_activations = job->op == CONVD_CONV || job->op == CONVD_CONV_BACKWARD_DATA ||
                                job->op == CONVD_DECONV || job->op == CONVD_DECONV_BACKWARD_DATA;
    if (!produces_activations || job->layout > CONVD_LAYOUT_NCHW || job->out_layout ||
        job->resident || job->out.dtype != CONVD_NONE || job->a.handle.session || a->rank < 3)
        return false;
    bool has_pixels = false;
    for (int i = 2; i < a->rank; i++)
        has_pixels |= a->shape[i] > 1;
    return has_pixels && a->shape[1] > 1 && a->strides[1] == 1;
}

static bool has_operands(const struct convd_job *job)
{
    return job->a.dtype || job->b.dtype || job->bias.dtype || job->residual.dtype || job->out.dtype;
}

static int check_operand_lists(const struct convd_job *job, const struct convd_operands *lists)
{
    if (!job->model)
        return SET_INVALID_ARGUMENT("the job has no model: lists of operands require job->model");
    if (has_operands(job))
        return SET_INVALID_ARGUMENT(
            "a job with lists of operands takes no a, b, bias, residual or out");
    if (lists->input_count < 0 || lists->input_count > CONVD_MAX_PORTS)
        return SET_INVALID_ARGUMENT("input_count is %d, expected 0 to %d", lists->input_count,
                                    CONVD_MAX_PORTS);
    if (lists->output_count < 1 || lists->output_count > CONVD_MAX_PORTS)
        return SET_INVALID_ARGUMENT("output_count is %d, expected 1 to %d", lists->output_count,
                                    CONVD_MAX_PORTS);
    return lists->inputs || !lists->input_count
               ? CONVD_OK
               : SET_INVALID_ARGUMENT("input_count is %d, but inputs is NULL", lists->input_count);
}

/* Allocates the lists of a model's job, as one block. */
static bool allocate_lists(struct checked_job *checked)
{
    size_t count = (size_t)checked->operand_count;
    struct checked_operand *operands =
        calloc(count, sizeof *operands + sizeof(Convd__Operand *) + 2 * sizeof(struct tensor_desc));
    if (!operands)
        return false;
    checked->operands = operands;
    checked->messages = (Convd__Operand **)(operands + count);
    struct tensor_desc *arrays = (struct tensor_desc *)(checked->messages + count);
    checked->results = arrays + count;
    for (size_t i = 0; i < count; i++) {
        operands[i].array = &arrays[i];
        checked->messages[i] = &operands[i].message;
    }
    return true;
}

/* Lists the caller's operands: those of `lists`, or if that is NULL, those of the job. */
static int list_operands(const struct convd_job *job, const struct convd_operands *lists,
                         struct checked_job *checked)
{
    static const struct convd_array absent;
    const struct convd_array *slots[SLOT_COUNT] = {&job->a, &job->b, &job->bias, &job->residual,
                                                   &job->out};
    int input_count = lists ? lists->input_count : SLOT_OUT;
    while (job->model && !lists && input_count > 0 && !slots[input_count - 1]->dtype)
        input_count--;
    checked->input_count = input_count;
    checked->operand_count = input_count + (lists ? lists->output_count : 1);
    if (job->model && !allocate_lists(checked))
        return set_no_memory_error();
    for (int i = 0; i < checked->operand_count; i++) {
        struct checked_operand *operand = &checked->operands[i];
        if (!job->model)
            operand->array = &checked->spec.operand[i];
        if (!lists) {
            operand->source = slots[i < input_count ? i : SLOT_OUT];
        } else if (i < input_count) {
            operand->source = &lists->inputs[i].array;
            operand->name = lists->inputs[i].name;
        } else {
            operand->source = lists->outputs ? &lists->outputs[i - input_count] : &absent;
        }
    }
    return CONVD_OK;
}

static int read_operands(struct checked_job *checked)
{
    for (int i = 0; i < checked->operand_count; i++) {
        const struct checked_operand *operand = &checked->operands[i];
        if (!operand->source->dtype)
            continue;
        struct operand_label label;
        const char *name = job_get_operand_name(checked, i, &label);
        if (i >= checked->input_count && operand->source->handle.session)
            return SET_INVALID_ARGUMENT("%s is a resident tensor, and those never change", name);
        if (i >= checked->input_count && checked->job->resident)
            return SET_INVALID_ARGUMENT(
                "%s is set, but a resident result cannot be written to host memory", name);
        if (read_array(operand->source, name, operand->array))
            return CONVD_INVALID_ARGUMENT;
    }
    return CONVD_OK;
}

void checked_job_free(struct checked_job *checked)
{
    if (checked->operands != checked->slots)
        free(checked->operands);
}

static int check_model_job(const struct checked_job *checked)
{
    const struct convd_job *job = checked->job;
    if (job->op || job->target.count || job->stride.count || job->dilation.count ||
        job->output_padding.count || job->groups.count || job->padding.count ||
        job->padding_after.count || job->pad_same || job->layout || job->out_layout ||
        job->filter_layout || job->out_dtype || job->activation)
        return SET_INVALID_ARGUMENT(
            "a model takes no operator, geometry, layout, type or activation");
    for (int i = 0; i < checked->input_count; i++)
        if (!checked->operands[i].array->dtype)
            return SET_INVALID_ARGUMENT("%s is missing", OPERAND_NAME(checked, i));
    return CONVD_OK;
}

int job_check(const struct convd_job *job, const struct convd_operands *operands,
              struct checked_job *checked)
{
    *checked = (struct checked_job){
        .job = job,
        .operands = checked->slots,
        .results = &checked->result,
        .spec = {.operation = (enum operation)job->op,
                 .layout = (enum layout)job->layout,
                 .out_layout = (enum layout)job->out_layout,
                 .filter_layout = (enum filter_layout)job->filter_layout,
                 .out_dtype = (enum dtype)job->out_dtype,
                 .activation = {(enum activation_kind)job->activation, job->alpha, job->beta}}};
    struct job_spec *spec = &checked->spec;
    if ((operands && check_operand_lists(job, operands)) || check_options(job) ||
        read_geometry(job, spec))
        return CONVD_INVALID_ARGUMENT;
    int code = list_operands(job, operands, checked);
    if (code || (code = read_operands(checked)))
        return code;
    if (job->model)
        return check_model_job(checked);
    if (has_channels_last_result(job, &spec->operand[SLOT_A]))
        spec->out_layout = LAYOUT_ANY;

    struct problem problem;
    struct error error;
    if (problem_from_spec(spec, &problem, &checked->result, &error))
        return set_last_error(error.code == CONVD_UNSUPPORTED ? CONVD_UNSUPPORTED
                                                              : CONVD_INVALID_ARGUMENT,
                              "%s", error.message);
    checked->result.any_layout &= job->resident;
    return CONVD_OK;
}

struct extent get_extent(const struct tensor_desc *array, const void *first)
{
    struct span span = array->dtype && first ? tensor_desc_get_span(array) : (struct span){};
    if (span.begin == span.end)
        return (struct extent){};
    return (struct extent){(const char *)first + span.begin, (const char *)first + span.end};
}

static struct extent get_operand_extent(const struct checked_operand *operand)
{
    return get_extent(operand->array,
                      operand->source->handle.session ? nullptr : operand->source->data);
}

int job_check_memory(const struct checked_job *checked)
{
    for (int i = 0; i < checked->operand_count; i++) {
        const struct checked_operand *operand = &checked->operands[i];
        if (!operand->source->dtype || operand->source->handle.session)
            continue;
        if (!operand->source->data && tensor_desc_count_elements(operand->array))
            return SET_INVALID_ARGUMENT("the data of %s is NULL", OPERAND_NAME(checked, i));
        for (int other = 0; i >= checked->input_count && other < i; other++)
            if (extents_overlap(get_operand_extent(operand),
                                get_operand_extent(&checked->operands[other])))
                return SET_INVALID_ARGUMENT("%s overlaps %s in memory", OPERAND_NAME(checked, i),
                                            OPERAND_NAME(checked, other));
    }
    return CONVD_OK;
}

struct convd_array make_public_array(const struct tensor_desc *array, void *data)
{
    struct convd_array converted = {.dtype = (enum convd_dtype)array->dtype,
                                    .rank = array->rank,
                                    .data = data,
                                    .strided = true,
                                    .any_layout = array->any_layout};
    memcpy(converted.shape, array->shape, sizeof converted.shape);
    memcpy(converted.strides, array->strides, sizeof converted.strides);
    return converted;
}

bool decode_dense_array(Convd__Dtype dtype, const int64_t *shape, size_t rank,
                        struct tensor_desc *array)
{
    if (rank > MAX_RANK)
        return false;
    *array = (struct tensor_desc){.dtype = (enum dtype)dtype, .rank = (int)rank};
    for (size_t i = 0; i < rank; i++)
        array->shape[i] = shape[i];
    return !tensor_desc_make_dense(array, "the array", &(struct error){});
}

int decode_resident_tensor(const struct rpc_call *call, const Convd__Operand *operand,
                           struct convd_array *tensor)
{
    struct tensor_desc array;
    if (!operand || !operand->tensor ||
        !decode_dense_array(operand->dtype, operand->shape, operand->n_shape, &array))
        return rpc_set_reply_error(call, "the tensor");
    array.any_layout = operand->any_layout;
    *tensor = make_public_array(&array, nullptr);
    tensor->handle = (struct convd_handle){call->timeout.session, operand->tensor};
    return CONVD_OK;
}

int convd_describe(const struct convd_job *job, struct convd_array *result)
{
    if (job->model)
        return SET_INVALID_ARGUMENT(
            "convd_describe cannot infer a model's shapes; use convd_model_describe");
    struct checked_job checked;
    int code = job_check(job, nullptr, &checked);
    if (!code)
        *result = make_public_array(&checked.result, nullptr);
    checked_job_free(&checked);
    return code;
}

int job_check_handle(const struct rpc_call *call, const char *name, struct convd_handle handle)
{
    if (handle.session == call->timeout.session)
        return CONVD_OK;
    if (handle.session >> 32 != call->timeout.session >> 32)
        return set_last_error(CONVD_NOT_FOUND,
                              "%s is another client's tensor; upload it with a name, and open that "
                              "name in this client",
                              name);
    return set_last_error(
        CONVD_CLIENT_LOST,
        "%s is a tensor from before the daemon restarted, this client's lease ended "
        "or this process was forked; upload or open it again",
        name);
}

static int encode_operand(const struct rpc_call *call, struct checked_job *checked, int index)
{
    struct checked_operand *checked_operand = &checked->operands[index];
    struct convd_handle handle = checked_operand->source->handle;
    struct tensor_desc *array = checked_operand->array;
    Convd__Operand *operand = &checked_operand->message;
    convd__operand__init(operand);
    if (checked_operand->name)
        operand->name = (char *)checked_operand->name;
    if (!checked_operand->source->dtype)
        return CONVD_OK;
    if (handle.session) {
        struct operand_label label;
        operand->tensor = handle.id;
        return job_check_handle(call, job_get_operand_name(checked, index, &label), handle);
    }
    operand->dtype = (Convd__Dtype)array->dtype;
    operand->n_shape = operand->n_strides = (size_t)array->rank;
    operand->shape = array->shape;
    operand->strides = array->strides;
    return CONVD_OK;
}

#define ENCODE_PER_AXIS(job, spec, field)                                                          \
    ((job)->n_##field = (size_t)(spec)->field.count, (job)->field = (spec)->field.value)

static void encode_geometry(struct job_spec *spec, Convd__Job *job)
{
    ENCODE_PER_AXIS(job, spec, stride);
    ENCODE_PER_AXIS(job, spec, dilation);
    ENCODE_PER_AXIS(job, spec, pad_before);
    ENCODE_PER_AXIS(job, spec, pad_after);
    ENCODE_PER_AXIS(job, spec, output_padding);
    job->pad_same = spec->pad_same;
    job->groups = spec->groups == 1 ? 0 : spec->groups;
    job->n_target_shape = (size_t)spec->target_rank;
    job->target_shape = spec->target_shape;
}

static void encode_options(const struct convd_job *source, struct job_message *message)
{
    Convd__Job *job = &message->job;
    job->resident = source->resident;
    job->priority = source->priority;
    job->report = source->report;
    if (source->deadline > 0)
        job->deadline_us = (uint64_t)max64(clock_from_seconds(source->deadline) / 1000, 1);
    if (source->activation) {
        convd__activation__init(job->activation = &message->activation);
        job->activation->kind = (Convd__ActivationKind)source->activation;
        job->activation->alpha = source->alpha;
        job->activation->beta = source->beta;
    }
    if (source->solver || source->device || source->limit_workspace || source->direct ||
        source->tf32 || source->nondeterministic) {
        convd__plan_options__init(job->options = &message->options);
        job->options->plan = (char *)(source->solver ? source->solver : "");
        job->options->device = (char *)(source->device ? source->device : "");
        /* On the wire 0 means no limit, and no plan needs just one byte. */
        job->options->workspace_limit =
            source->limit_workspace ? max64(source->max_workspace, 1) : 0;
        job->options->direct = source->direct;
        job->options->tf32 = source->tf32;
        job->options->nondeterministic = source->nondeterministic;
    }
}

int job_encode(const struct rpc_call *call, struct checked_job *checked,
               struct job_message *message)
{
    const struct convd_job *source = checked->job;
    Convd__Job *job = &message->job;
    convd__job__init(job);
    job->operation =
        source->model ? CONVD__OPERATION__OPERATION_GRAPH : (Convd__Operation)source->op;
    job->graph = checked->graph;
    job->layout = (Convd__Layout)source->layout;
    job->out_layout = (Convd__Layout)source->out_layout;
    job->filter_layout = (Convd__FilterLayout)source->filter_layout;
    job->out_dtype = (Convd__Dtype)checked->result.dtype;
    encode_geometry(&checked->spec, job);
    encode_options(source, message);

    if (source->model) {
        job->n_inputs = (size_t)checked->input_count;
        job->inputs = checked->messages;
        job->n_outputs = (size_t)job_get_output_count(checked);
        job->outputs = checked->messages + checked->input_count;
    }
    Convd__Operand **fields[SLOT_COUNT] = {&job->a, &job->b, &job->bias, &job->residual, &job->out};
    for (int i = 0; i < checked->operand_count; i++) {
        if (!source->model && !checked->operands[i].source->dtype)
            continue;
        if (!source->model)
            *fields[i] = &checked->operands[i].message;
        int code = encode_operand(call, checked, i);
        if (code)
            return code;
    }
    return CONVD_OK;
}
