/* Binds jobs to models, and implements convd_model_inspect and convd_model_describe. */
#include <stdlib.h>
#include <string.h>

#include "client/lib/models/model.h"
#include "engine/shape/problem_builder.h"

static int describe_graph(struct rpc_call *call, struct checked_job *checked,
                          enum convd_detail detail)
{
    struct job_message message;
    int code = job_encode(call, checked, &message);
    for (int i = 0; !code && i < checked->input_count; i++) {
        Convd__Operand *input = checked->messages[i];
        input->tensor = 0;
        input->dtype = (Convd__Dtype)checked->operands[i].array->dtype;
        input->n_strides = 0;
        input->n_shape = (size_t)checked->operands[i].array->rank;
        input->shape = checked->operands[i].array->shape;
    }
    Convd__DescribeGraph describe = CONVD__DESCRIBE_GRAPH__INIT;
    describe.graph = checked->graph;
    describe.n_inputs = (size_t)checked->input_count;
    describe.inputs = checked->messages;
    describe.options = message.job.options;
    describe.layers = detail != CONVD_PORTS;
    describe.timed = detail == CONVD_TIMED_LAYERS;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = CONVD__REQUEST__CALL_DESCRIBE_GRAPH;
    request.describe_graph = &describe;
    if (code || (code = rpc_exchange(call, &request, -1)))
        return code;
    const Convd__GraphInfo *info = call->reply->graph;
    return info && info->n_inputs <= CONVD_MAX_PORTS && info->n_outputs > 0 &&
                   info->n_outputs <= CONVD_MAX_PORTS
               ? CONVD_OK
               : rpc_set_reply_error(call, "graph");
}

static struct convd_ints make_ints(size_t count, const int64_t *values)
{
    struct convd_ints ints = {};
    for (; (size_t)ints.count < count && ints.count < CONVD_MAX_RANK; ints.count++)
        ints.value[ints.count] = values[ints.count];
    return ints;
}

static size_t append_bytes(char *buffer, size_t used_bytes, const void *data, size_t bytes)
{
    if (buffer)
        memcpy(buffer + used_bytes, data, bytes);
    return used_bytes + bytes;
}

/* Writes the cache key of the job's inputs to `key`, unless that is NULL. Returns its size. */
static size_t write_key(const struct checked_job *checked, char *key)
{
    size_t bytes = 0;
    for (int i = 0; i < checked->input_count; i++) {
        const struct tensor_desc *array = checked->operands[i].array;
        const char *name = checked->operands[i].name ? checked->operands[i].name : "";
        bytes = append_bytes(key, bytes, name, strlen(name) + 1);
        bytes = append_bytes(key, bytes, &array->dtype, sizeof array->dtype);
        bytes = append_bytes(key, bytes, &array->rank, sizeof array->rank);
        bytes = append_bytes(key, bytes, array->shape, (size_t)array->rank * sizeof *array->shape);
    }
    return bytes;
}

/* Asks the daemon for the outputs' shapes, and creates a cache entry with the key of `query`. */
static int fetch_shapes(struct rpc_call *call, struct checked_job *checked,
                        const struct shape_cache_entry *query, struct shape_cache_entry **created)
{
    int code = describe_graph(call, checked, CONVD_PORTS);
    if (code)
        return code;
    const Convd__GraphInfo *info = call->reply->graph;
    if (info->n_inputs && !checked->input_count)
        return SET_INVALID_ARGUMENT("the model was given no input");
    struct shape_cache_entry *entry =
        malloc(sizeof *entry + info->n_outputs * sizeof *entry->outputs + query->key_bytes);
    if (!entry)
        return set_no_memory_error();
    *entry = *query;
    entry->output_count = (int)info->n_outputs;
    entry->key = memcpy(entry->outputs + info->n_outputs, query->key, query->key_bytes);
    for (size_t i = 0; i < info->n_outputs; i++) {
        const Convd__Port *port = info->outputs[i];
        if (!decode_dense_array(port->dtype, port->shape, port->n_shape, &entry->outputs[i])) {
            free(entry);
            return rpc_set_reply_error(call, "graph");
        }
    }
    *created = entry;
    return CONVD_OK;
}

static size_t get_cache_index(const struct shape_cache_entry *query)
{
    uint64_t hash = 0;
    for (size_t i = query->key_bytes; i-- > 0;)
        hash = (hash * 256 + (uint8_t)query->key[i]) % SHAPE_CACHE_SIZE;
    return hash;
}

static bool has_key(const struct shape_cache_entry *entry, const struct shape_cache_entry *query)
{
    return entry && entry->graph.session == query->graph.session &&
           entry->graph.id == query->graph.id && entry->key_bytes == query->key_bytes &&
           memcmp(entry->key, query->key, query->key_bytes) == 0;
}

/* Sets the job's results from the shapes in `entry`, with which the caller's outputs must agree. */
static int set_results(struct checked_job *checked, const struct shape_cache_entry *entry)
{
    int output_count = job_get_output_count(checked);
    const struct tensor_desc *shapes = entry->outputs;
    struct tensor_desc concatenated;
    if (output_count != entry->output_count) {
        if (output_count != 1)
            return SET_INVALID_ARGUMENT("output_count is %d, but the model has %d output%s",
                                        output_count, entry->output_count,
                                        entry->output_count == 1 ? "" : "s");
        concatenated = (struct tensor_desc){.dtype = shapes->dtype, .rank = 1, .strides = {1}};
        for (int i = 0; i < entry->output_count; i++) {
            if (shapes[i].dtype != shapes->dtype)
                return SET_INVALID_ARGUMENT(
                    "output_count is 1, but the model's outputs are %s and %s, so it must be %d",
                    dtype_get_name(shapes->dtype), dtype_get_name(shapes[i].dtype),
                    entry->output_count);
            concatenated.shape[0] += tensor_desc_count_elements(&shapes[i]);
        }
        shapes = &concatenated;
    }
    for (int i = 0; i < output_count; i++) {
        const struct tensor_desc *out = checked->operands[checked->input_count + i].array;
        const struct tensor_desc *result = out->dtype ? out : &shapes[i];
        if (result->dtype != shapes[i].dtype || !tensor_desc_shapes_equal(result, &shapes[i]))
            return SET_INVALID_ARGUMENT(
                "%s is %s %s, but the model gives %s %s",
                job_get_operand_name(checked, checked->input_count + i, &(struct operand_label){}),
                dtype_get_name(out->dtype), format_shape(out->rank, out->shape).text,
                dtype_get_name(shapes[i].dtype),
                format_shape(shapes[i].rank, shapes[i].shape).text);
        checked->results[i] = *result;
    }
    return CONVD_OK;
}

/* Sets the job's results for the inputs that are the key of `query`. */
static int infer_results(struct rpc_call *call, struct checked_job *checked,
                         const struct shape_cache_entry *query)
{
    struct convd_model *model = checked->job->model;
    size_t index = get_cache_index(query);
    state_lock();
    if (!model->shape_cache)
        model->shape_cache =
            (struct shape_cache_entry **)calloc(SHAPE_CACHE_SIZE, sizeof *model->shape_cache);
    int code = model->shape_cache ? CONVD_OK : set_no_memory_error();
    if (model->shape_cache && !has_key(model->shape_cache[index], query)) {
        struct shape_cache_entry *entry = nullptr;
        state_unlock();
        code = fetch_shapes(call, checked, query, &entry);
        state_lock();
        free(model->shape_cache[index]);
        model->shape_cache[index] = entry;
    }
    if (model->shape_cache && model->shape_cache[index])
        code = set_results(checked, model->shape_cache[index]);
    state_unlock();
    return code;
}

int model_bind_job(struct rpc_call *call, struct checked_job *checked)
{
    struct convd_model *model = checked->job->model;
    struct shape_cache_entry query = {.key_bytes = write_key(checked, nullptr)};
    int code = model_get_handle(call, model, &query.graph);
    if (code)
        return code;
    checked->graph = query.graph.id;
    checked->has_dynamic_shapes = model->has_dynamic_shapes;
    if (checked->has_dynamic_shapes) {
        for (int i = 0; i < job_get_output_count(checked); i++)
            checked->results[i] = *checked->operands[checked->input_count + i].array;
        return CONVD_OK;
    }
    if (!(query.key = malloc(query.key_bytes + 1)))
        return set_no_memory_error();
    write_key(checked, query.key);
    code = infer_results(call, checked, &query);
    free(query.key);
    return code;
}

/* Fills `port`, and stores its axis names at `text`. Returns the end of those. */
static char *read_port(const Convd__Port *source, struct convd_typed_port *port, char *text)
{
    COPY_TEXT(port->name, source->name);
    port->shape = make_ints(source->n_shape, source->shape);
    port->dtype = (enum convd_dtype)source->dtype;
    port->unknown_rank = source->unknown_rank;
    char *end = stpcpy(text, source->axis_names) + 1;
    for (int axis = 0; axis < CONVD_MAX_RANK; axis++)
        port->axis_names[axis] = text ? strsep(&text, ",") : "";
    return end;
}

static const Convd__Port *get_port(const Convd__GraphInfo *info, size_t index)
{
    return index < info->n_inputs ? info->inputs[index] : info->outputs[index - info->n_inputs];
}

static int read_info(const Convd__GraphInfo *source, struct convd_model_description *info)
{
    size_t port_count = source->n_inputs + source->n_outputs,
           bytes = port_count * sizeof *info->inputs;
    for (size_t i = 0; i < port_count; i++)
        bytes += strlen(get_port(source, i)->axis_names) + 1;
    if (!(info->inputs = calloc(1, bytes)))
        return set_no_memory_error();
    char *text = (char *)(info->inputs + port_count);
    for (size_t i = 0; i < port_count; i++)
        text = read_port(get_port(source, i), &info->inputs[i], text);
    info->outputs = info->inputs + source->n_inputs;
    info->input_count = (int)source->n_inputs;
    info->output_count = (int)source->n_outputs;
    info->has_dynamic_shapes = source->dynamic_shapes;
    info->node_count = source->nodes;
    info->constant_bytes = source->constant_bytes;
    info->workspace_bytes = source->workspace_bytes;
    COPY_TEXT(info->device, source->device);
    if (source->n_layers && !(info->layers = calloc(source->n_layers, sizeof *info->layers)))
        return set_no_memory_error();
    info->layer_count = source->n_layers;
    for (size_t i = 0; i < source->n_layers; i++) {
        const Convd__Layer *source_layer = source->layers[i];
        struct convd_layer *layer = &info->layers[i];
        COPY_TEXT(layer->name, source_layer->name);
        COPY_TEXT(layer->operation, source_layer->operation);
        COPY_TEXT(layer->plan, source_layer->plan);
        layer->shape = make_ints(source_layer->n_shape, source_layer->shape);
        layer->multiply_adds = source_layer->multiply_adds;
        layer->estimated_ns = source_layer->estimated_ns;
        layer->measured_ns = source_layer->measured_ns;
    }
    return CONVD_OK;
}

struct describe_request {
    struct checked_job checked;
    enum convd_detail detail;
    struct convd_model_description *info;
};

static int attempt_describe(struct rpc_call *call, void *context)
{
    struct describe_request *describe_request = context;
    struct convd_handle graph;
    int code = model_get_handle(call, describe_request->checked.job->model, &graph);
    if (code)
        return code;
    describe_request->checked.graph = graph.id;
    code = describe_graph(call, &describe_request->checked, describe_request->detail);
    return code ? code : read_info(call->reply->graph, describe_request->info);
}

static int inspect_model(const struct convd_job *job, const struct convd_operands *operands,
                         enum convd_detail detail, struct convd_model_description *info)
{
    *info = (struct convd_model_description){};
    if (!job->model)
        return SET_INVALID_ARGUMENT("cannot describe a model: job->model is NULL");
    struct describe_request describe_request = {.detail = detail, .info = info};
    struct convd_job pinned;
    int code = model_pin_job(&job, &pinned);
    if (!code) {
        if (!(code = job_check(job, operands, &describe_request.checked)))
            code = rpc_perform(job->model->client, attempt_describe, &describe_request);
        checked_job_free(&describe_request.checked);
    }
    convd_model_free(pinned.model);
    if (code)
        convd_model_description_free(info);
    return code;
}

int convd_model_inspect(const struct convd_job *job, const struct convd_operands *operands,
                        enum convd_detail detail, struct convd_model_description *description)
{
    struct convd_operands inputs = {.inputs = operands ? operands->inputs : nullptr,
                                    .input_count = operands ? operands->input_count : 0,
                                    .output_count = 1};
    return inspect_model(job, &inputs, detail, description);
}

void convd_model_description_free(struct convd_model_description *description)
{
    free(description->inputs);
    free(description->layers);
    *description = (struct convd_model_description){};
}

static struct convd_port make_short_port(const struct convd_typed_port *source)
{
    struct convd_port port = {.shape = source->shape};
    memcpy(port.name, source->name, sizeof port.name);
    return port;
}

int convd_model_describe(const struct convd_job *job, enum convd_detail detail,
                         struct convd_model_info *info)
{
    memset(info, 0, sizeof *info);
    struct convd_model_description full;
    int code = inspect_model(job, nullptr, detail, &full);
    if (code)
        return code;
    if (full.input_count > CONVD_MAX_INPUTS || full.output_count > CONVD_MAX_OUTPUTS) {
        code = SET_INVALID_ARGUMENT(
            "the model has %d inputs and %d outputs, but convd_model_describe holds %d "
            "and %d; use convd_model_inspect",
            full.input_count, full.output_count, CONVD_MAX_INPUTS, CONVD_MAX_OUTPUTS);
    } else {
        for (; info->input_count < full.input_count; info->input_count++)
            info->inputs[info->input_count] = make_short_port(&full.inputs[info->input_count]);
        for (; info->output_count < full.output_count; info->output_count++)
            info->outputs[info->output_count] = make_short_port(&full.outputs[info->output_count]);
        info->nodes = full.node_count;
        info->constant_bytes = full.constant_bytes;
        COPY_TEXT(info->device, full.device);
        info->workspace_bytes = full.workspace_bytes;
        info->layers = full.layers;
        info->layer_count = full.layer_count;
        full.layers = nullptr;
    }
    convd_model_description_free(&full);
    return code;
}
