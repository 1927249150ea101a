#include "server/rpc/job_decode.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "server/state/arena.h"
#include "server/state/handle_table.h"

/* A longer deadline is treated as none, which prevents overflow. */
static constexpr uint64_t MAX_DEADLINE_US = UINT64_C(1) << 50;

struct operand_label {
    char text[128];
};

/* Returns the name of operand `index` in error messages, which may point into `label`. */
static const char *get_operand_name(const struct decoded_job *decoded, int index,
                                    struct operand_label *label)
{
    const struct graph *graph = decoded->graph;
    if (!graph)
        return operation_get_operand_name(decoded->spec.operation, index);
    bool is_input = index < graph->input_count;
    if (!is_input && decoded->graph_operands.output_count == 1)
        return "out";
    index -= is_input ? 0 : graph->input_count;
    const char *kind = is_input ? "input" : "output",
               *name = is_input ? graph->nodes[graph->inputs[index]].name
                                : graph_get_output_name(graph, index);
    if (*name)
        snprintf(label->text, sizeof label->text, "%s \"%.100s\"", kind, name);
    else
        snprintf(label->text, sizeof label->text, "%s %d", kind, index + 1);
    return label->text;
}

int decode_list(int64_t *destination, size_t capacity, const int64_t *values, size_t count)
{
    for (size_t i = 0; i < count && i < capacity; i++)
        destination[i] = values[i];
    return (int)count;
}

void decode_per_axis(struct per_axis *destination, const int64_t *values, size_t count)
{
    destination->count = decode_list(destination->value, SPATIAL_RANK, values, count);
}

static enum convd_error decode_operand(const struct client *client, struct decoded_job *decoded,
                                       int index, struct error *error)
{
    struct operand_source *source = &decoded_job_get_sources(decoded)[index];
    const Convd__Operand *message = source->message;
    const struct operand_list operands = decoded_job_get_operands(decoded);
    struct tensor_desc *array = &operands.arrays[index];
    struct operand_label label;
    const char *name = get_operand_name(decoded, index, &label);
    if (message->tensor) {
        if (index >= operands.input_count)
            return SET_INVALID_ERROR(
                error, "%s cannot be a resident tensor, because those are immutable", name);
        if (handle_find_tensor(client, message->tensor, name, &source->tensor, error))
            return CONVD_NOT_FOUND;
        *array = source->tensor->array;
        return CONVD_OK;
    }

    if (message->dtype == CONVD__DTYPE__DTYPE_NONE)
        return SET_INVALID_ERROR(error, "%s has no dtype", name);
    array->dtype = (enum dtype)message->dtype;
    array->rank = decode_list(array->shape, MAX_RANK, message->shape, message->n_shape);
    if (message->n_strides == 0)
        return tensor_desc_make_dense(array, name, error);
    if (message->n_strides != message->n_shape)
        return SET_INVALID_ERROR(error, "%s has %zu axes but %zu strides", name, message->n_shape,
                                 message->n_strides);
    decode_list(array->strides, MAX_RANK, message->strides, message->n_strides);
    return CONVD_OK;
}

static void decode_geometry(const Convd__Job *job, struct job_spec *spec)
{
    decode_per_axis(&spec->stride, job->stride, job->n_stride);
    decode_per_axis(&spec->dilation, job->dilation, job->n_dilation);
    decode_per_axis(&spec->pad_before, job->pad_before, job->n_pad_before);
    decode_per_axis(&spec->pad_after, job->pad_after, job->n_pad_after);
    decode_per_axis(&spec->output_padding, job->output_padding, job->n_output_padding);
    spec->target_rank =
        decode_list(spec->target_shape, MAX_RANK, job->target_shape, job->n_target_shape);
    spec->pad_same = job->pad_same;
    spec->groups = job->groups ? job->groups : 1;
    spec->layout = (enum layout)job->layout;
    spec->out_layout = (enum layout)job->out_layout;
    spec->filter_layout = (enum filter_layout)job->filter_layout;
    spec->out_dtype = (enum dtype)job->out_dtype;
    if (job->activation)
        spec->activation = (struct activation){(enum activation_kind)job->activation->kind,
                                               job->activation->alpha, job->activation->beta};
}

static enum convd_error find_device(const struct server *server, const char *name,
                                    struct device **device, struct error *error)
{
    char device_names[MAX_DEVICES * (sizeof(*device)->name + 2)] = "";
    size_t length = 0;
    for (int i = 0; i < server->device_count; i++) {
        *device = server->devices[i];
        if (strcmp((*device)->name, name) == 0)
            return CONVD_OK;
        length += snprintf(device_names + length, sizeof device_names - length, i ? ", %s" : "%s",
                           (*device)->name);
    }
    return SET_ERROR(error, CONVD_NOT_FOUND, "this daemon has no device \"%.40s\"; it has %s", name,
                     device_names);
}

static enum convd_error decode_options(const struct server *server,
                                       const Convd__PlanOptions *message,
                                       struct decoded_job *decoded, struct error *error)
{
    struct plan_options *options = &decoded->options;
    size_t length = strlen(message->plan);
    if (length >= sizeof options->forced)
        return SET_INVALID_ERROR(error,
                                 "the plan name has %zu bytes, but at most %d bytes are allowed",
                                 length, PLAN_NAME_SIZE - 1);
    if (message->workspace_limit < 0)
        return SET_INVALID_ERROR(error,
                                 "the workspace limit is %" PRId64 ", but cannot be negative",
                                 message->workspace_limit);
    memcpy(options->forced, message->plan, length);
    options->workspace_limit = message->workspace_limit;
    options->direct = message->direct;
    options->tf32 = message->tf32;
    options->nondeterministic = message->nondeterministic;
    return *message->device ? find_device(server, message->device, &decoded->device, error)
                            : CONVD_OK;
}

bool has_unknown_fields(const void *message)
{
    return message && ((const ProtobufCMessage *)message)->n_unknown_fields > 0;
}

enum convd_error set_unknown_field_error(struct error *error, const char *message_name)
{
    return SET_ERROR(error, CONVD_UNSUPPORTED,
                     "the %s has a field that this daemon, version " CONVD_VERSION
                     ", does not know",
                     message_name);
}

static enum convd_error assign_inputs(struct decoded_job *decoded, Convd__Operand *const *inputs,
                                      struct error *error)
{
    for (int i = 0; i < decoded->graph->input_count; i++) {
        if (!inputs[i])
            return SET_INVALID_ERROR(error, "input %d is missing", i + 1);
        int index = *inputs[i]->name ? graph_find_input(decoded->graph, inputs[i]->name, i) : i;
        if (index < 0)
            return SET_INVALID_ERROR(error, "the graph has no input \"%.100s\"", inputs[i]->name);
        if (decoded->graph_sources[index].message)
            return SET_INVALID_ERROR(error, "%s is given twice",
                                     get_operand_name(decoded, index, &(struct operand_label){}));
        decoded->graph_sources[index].message = inputs[i];
    }
    return CONVD_OK;
}

static bool is_empty_operand(const Convd__Operand *operand)
{
    return !operand->dtype && !operand->tensor && !operand->arena && !operand->n_shape &&
           !operand->data.len;
}

/* Allocates the operand lists of a graph's job, and sets each source's message. */
static enum convd_error list_graph_operands(const Convd__Job *job, struct decoded_job *decoded,
                                            struct error *error)
{
    Convd__Operand *short_form[SLOT_OUT] = {job->a, job->b, job->bias, job->residual};
    int short_count = SLOT_OUT;
    while (short_count > 0 && !short_form[short_count - 1])
        short_count--;
    if ((short_count && job->n_inputs) || (job->out && job->n_outputs))
        return SET_INVALID_ERROR(error, "a job's inputs replace a, b, bias and residual, and its "
                                        "outputs replace out, so it cannot have both");
    int input_count = short_count ? short_count : (int)job->n_inputs,
        output_count = job->n_outputs ? (int)job->n_outputs : 1;
    if (graph_check_operand_counts(decoded->graph, input_count, output_count, error))
        return error->code;
    if (decoded_job_allocate_operands(decoded, input_count, output_count, error))
        return error->code;
    struct operand_source *sources = decoded->graph_sources;
    sources[input_count].message = job->out;
    for (size_t i = 0; i < job->n_outputs; i++)
        if (has_unknown_fields(job->outputs[i]) || !is_empty_operand(job->outputs[i]))
            sources[input_count + i].message = job->outputs[i];
    return assign_inputs(decoded, short_count ? short_form : job->inputs, error);
}

static enum convd_error list_operands(const struct client *client, const Convd__Job *job,
                                      struct decoded_job *decoded, struct error *error)
{
    if (job->operation == CONVD__OPERATION__OPERATION_GRAPH)
        return handle_find_graph(client, job->graph, "the job", &decoded->graph, error)
                   ? CONVD_NOT_FOUND
                   : list_graph_operands(job, decoded, error);
    if ((unsigned)job->operation >= OPERATION_COUNT)
        return SET_INVALID_ERROR(error,
                                 "there is no operation %d: expected 0 to %d, or OPERATION_GRAPH",
                                 (int)job->operation, OPERATION_COUNT - 1);
    if (job->graph || job->n_inputs || job->n_outputs)
        return SET_INVALID_ERROR(
            error,
            "the job names a graph or lists operands, but its operation is not OPERATION_GRAPH");
    const Convd__Operand *messages[SLOT_COUNT] = {job->a, job->b, job->bias, job->residual,
                                                  job->out};
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        decoded->source[slot] = (struct operand_source){.message = messages[slot]};
    return CONVD_OK;
}

/* Rejects the fields that a graph does not use, and sets the outputs' shapes if they are cached. */
static enum convd_error check_graph_job(const Convd__Job *job, struct decoded_job *decoded,
                                        struct error *error)
{
    if (job->n_stride || job->n_dilation || job->n_pad_before || job->n_pad_after ||
        job->n_output_padding || job->pad_same || job->groups > 1 || job->n_target_shape ||
        job->layout > CONVD__LAYOUT__LAYOUT_NCHW || job->out_layout > CONVD__LAYOUT__LAYOUT_NCHW ||
        job->filter_layout || job->out_dtype > CONVD__DTYPE__DTYPE_F32 ||
        decoded->spec.activation.kind)
        return SET_INVALID_ERROR(error,
                                 "a graph's job takes no geometry, layout, type or activation");
    return decoded_job_check_operands(decoded, error);
}

static enum convd_error decode_fields(const struct client *client, const Convd__Job *job,
                                      bool resident_b, struct decoded_job *decoded,
                                      struct error *error)
{
    if (has_unknown_fields(job) || has_unknown_fields(job->options) ||
        has_unknown_fields(job->activation))
        return set_unknown_field_error(error, "job");
    memset(&decoded->spec, 0, sizeof decoded->spec);
    memset(&decoded->options, 0, sizeof decoded->options);
    decoded->spec.operation = (enum operation)job->operation;
    if (list_operands(client, job, decoded, error))
        return error->code;
    const struct operand_list operands = decoded_job_get_operands(decoded);
    for (int i = 0; i < operand_list_count(&operands); i++) {
        const Convd__Operand *message = decoded_job_get_sources(decoded)[i].message;
        if (has_unknown_fields(message))
            return set_unknown_field_error(error, "job");
        if (message && decode_operand(client, decoded, i, error))
            return error->code;
    }
    decode_geometry(job, &decoded->spec);
    if (job->options && decode_options(client->server, job->options, decoded, error))
        return error->code;

    if (decoded->graph)
        return check_graph_job(job, decoded, error);
    decoded->spec.resident_b = resident_b || decoded->source[SLOT_B].tensor;
    return problem_from_spec(&decoded->spec, &decoded->problem, &decoded->result, error);
}

enum convd_error decode_job(const struct client *client, const Convd__Job *job, bool resident_b,
                            struct decoded_job *decoded, struct error *error)
{
    if (!job)
        return SET_INVALID_ERROR(error, "the request has no job");
    decoded->graph = nullptr;
    decoded->graph_operands = (struct operand_list){};
    decoded->graph_sources = nullptr;
    decoded->needs_shape_inference = false;
    decoded->device = nullptr;
    enum convd_error code = decode_fields(client, job, resident_b, decoded, error);
    if (code)
        decoded_job_free(decoded);
    return code;
}

static enum convd_error locate_operand(const struct client *client, struct decoded_job *decoded,
                                       int index, struct error *error)
{
    struct operand_source *source = &decoded_job_get_sources(decoded)[index];
    const Convd__Operand *message = source->message;
    const struct operand_list operands = decoded_job_get_operands(decoded);
    const struct tensor_desc *array = &operands.arrays[index];
    struct operand_label label;
    const char *name = get_operand_name(decoded, index, &label);
    if (message->arena && handle_find_arena(client, message->arena, name, &source->arena, error))
        return CONVD_NOT_FOUND;

    const char *memory = source->arena ? "arena" : "data";
    int64_t size = source->arena ? source->arena->bytes : (int64_t)message->data.len;
    if (message->offset > (uint64_t)size || message->offset % dtype_get_size(array->dtype) != 0)
        return SET_INVALID_ERROR(error,
                                 "%s has offset %" PRIu64 ", which must be a multiple of %" PRId64
                                 " within the %" PRId64 " bytes of its %s",
                                 name, message->offset, dtype_get_size(array->dtype), size, memory);

    struct span span = tensor_desc_get_span(array);
    span.begin += (int64_t)message->offset;
    span.end += (int64_t)message->offset;
    if (index >= operands.input_count && !source->arena && span.begin < span.end)
        return SET_INVALID_ERROR(
            error, "%s must be in an arena; omit it to receive the output in the reply", name);
    bool must_fill_data = !source->arena && message->n_strides == 0;
    if (span.begin < 0 || span.end > size || (must_fill_data && span.end != size))
        return SET_INVALID_ERROR(
            error, "%s spans bytes %" PRId64 " to %" PRId64 ", but its %s has %" PRId64, name,
            span.begin, span.end, memory, size);
    source->span = span;
    return CONVD_OK;
}

enum convd_error decode_memory(const struct client *client, struct decoded_job *decoded,
                               struct error *error)
{
    const struct operand_list operands = decoded_job_get_operands(decoded);
    const struct operand_source *sources = decoded_job_get_sources(decoded);
    for (int i = 0; i < operand_list_count(&operands); i++)
        if (sources[i].message && !sources[i].tensor && locate_operand(client, decoded, i, error))
            return error->code;

    for (int output = operands.input_count; output < operand_list_count(&operands); output++)
        for (int i = 0; sources[output].arena && i < output; i++)
            if (sources[i].arena == sources[output].arena &&
                spans_overlap(sources[i].span, sources[output].span))
                return SET_INVALID_ERROR(
                    error, "%s overlaps %s",
                    get_operand_name(decoded, output, &(struct operand_label){}),
                    get_operand_name(decoded, i, &(struct operand_label){}));
    return CONVD_OK;
}

void encode_array(Convd__Operand *operand, const struct tensor_desc *array)
{
    *operand = (Convd__Operand)CONVD__OPERAND__INIT;
    operand->dtype = (Convd__Dtype)array->dtype;
    operand->n_shape = array->rank;
    operand->shape = (int64_t *)array->shape;
    operand->any_layout = array->any_layout;
}

int64_t compute_deadline(const Convd__Job *job, int64_t arrival_ns)
{
    bool has_deadline = job->deadline_us > 0 && job->deadline_us < MAX_DEADLINE_US;
    return has_deadline ? arrival_ns + (int64_t)job->deadline_us * 1000 : 0;
}
