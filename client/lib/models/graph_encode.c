/* convd_model_create: encodes a caller's graph, uploads its constants and sends it to the
 * daemon. */
#include <stdlib.h>
#include <string.h>

#include "client/lib/jobs/direct_transfer.h"
#include "client/lib/jobs/tensor.h"
#include "client/lib/memory/strided_copy.h"
#include "client/lib/models/model.h"

/* Small constants are sent in the graph's message, which saves a round trip for each. */
constexpr int64_t SMALL_CONSTANT_BYTES = 8192;
constexpr int64_t INLINE_CONSTANT_BYTES = 1 << 20;
/* Constants of this size always are, since a shape may depend on them. */
constexpr int64_t SHAPE_CONSTANT_BYTES = 128;

#define ASSERT_ENUMS_EQUAL(a, b) static_assert((int)(a) == (int)(b), #a);
#define ASSERT_NODE_KIND_EQUAL(name)                                                               \
    ASSERT_ENUMS_EQUAL(CONVD_NODE_##name, CONVD__NODE_KIND__NODE_##name)
CONVD_NODE_KINDS(ASSERT_NODE_KIND_EQUAL)
ASSERT_ENUMS_EQUAL(CONVD_NEAREST_CEIL, CONVD__INTERPOLATION__INTERPOLATION_CEIL)
ASSERT_ENUMS_EQUAL(CONVD_ASYMMETRIC, CONVD__COORDINATES__COORDINATES_ASYMMETRIC)
ASSERT_ENUMS_EQUAL(CONVD_PAD_WRAP, CONVD__PAD_MODE__PAD_MODE_WRAP)
ASSERT_ENUMS_EQUAL(CONVD_MAX_PORTS, CONVD__CONSTANT__MAX_GRAPH_INPUTS)
ASSERT_ENUMS_EQUAL(CONVD_MAX_PORTS, CONVD__CONSTANT__MAX_GRAPH_OUTPUTS)
ASSERT_ENUMS_EQUAL(CONVD_MAX_NUMBERS, CONVD__CONSTANT__MAX_GRAPH_NUMBERS)
ASSERT_ENUMS_EQUAL(CONVD_MAX_NODES, CONVD__CONSTANT__MAX_GRAPH_NODES)

struct node_message {
    Convd__Node node;
    Convd__Operand constant;
    Convd__Activation activation;
    Convd__Attribute **attributes; /* followed by the messages */
    struct convd_handle tensor;
    bool uploaded; /* by convd_model_create, which must release it */
};

struct create_request {
    const struct convd_graph *graph;
    struct convd_model *model;
    struct node_message *messages;
    Convd__Node **nodes;
    int64_t inline_bytes;
};

static bool encode_ints(const struct convd_ints *ints, size_t *count, int64_t **values)
{
    *count = (size_t)ints->count;
    *values = (int64_t *)ints->value;
    return *count <= CONVD_MAX_RANK;
}

#define ENCODE_INTS(field) encode_ints(&source->field, &node->n_##field, &node->field)

static int encode_numbers(const struct convd_node *source, int index, Convd__Node *node)
{
    node->numbers = (double *)source->numbers;
    node->n_numbers = 1;
    for (int i = 0; i < source->shape.count; i++) {
        uint64_t size = (uint64_t)source->shape.value[i];
        if (size > CONVD_MAX_NUMBERS || (node->n_numbers *= size) > CONVD_MAX_NUMBERS)
            return SET_INVALID_ARGUMENT("node %d has more than %d numbers", index,
                                        CONVD_MAX_NUMBERS);
    }
    return source->numbers || !node->n_numbers
               ? CONVD_OK
               : SET_INVALID_ARGUMENT("node %d: `numbers` is NULL", index);
}

struct constant_upload {
    struct convd_array source, tensor;
    int64_t bytes;
};

static int attempt_upload(struct rpc_call *call, void *context)
{
    struct constant_upload *upload = context;
    return direct_transfer_upload(call, &upload->source, upload->bytes, true, &upload->tensor);
}

static struct tensor_desc make_tensor_desc(const struct convd_array *array)
{
    struct tensor_desc desc = {.dtype = (enum dtype)array->dtype, .rank = array->rank};
    memcpy(desc.shape, array->shape, sizeof desc.shape);
    memcpy(desc.strides, array->strides, sizeof desc.strides);
    return desc;
}

/* Uploads `source` to the daemon's host memory, so that a GPU only caches it. `dense` describes
 * it in C order, with `bytes`, and gets the tensor's handle. */
static int upload_constant(struct convd_client *client, const struct convd_array *source,
                           int64_t bytes, struct convd_array *dense)
{
    if (!bytes || !source->data)
        return convd_upload(client, source, nullptr, 0, dense);
    struct constant_upload upload = {.source = *source, .bytes = bytes};
    char *copy = nullptr;
    if (source->strided) {
        struct tensor_desc from = make_tensor_desc(source), to = make_tensor_desc(dense);
        if (!(upload.source.data = copy = malloc((size_t)bytes)))
            return set_no_memory_error();
        copy_strided_array(copy, &to, source->data, &from);
    }
    int code = rpc_perform(client, attempt_upload, &upload);
    dense->handle = code ? (struct convd_handle){} : upload.tensor.handle;
    free(copy);
    return code;
}

static int encode_constant(struct create_request *create_request, int index)
{
    const struct convd_array *source = &create_request->graph->nodes[index].constant;
    struct node_message *message = &create_request->messages[index];
    Convd__Operand *operand = message->node.constant = &message->constant;
    convd__operand__init(operand);
    message->tensor = source->handle;
    if (source->handle.session)
        return CONVD_OK;

    struct convd_array dense;
    int code = convd_describe(&(struct convd_job){.op = CONVD_COPY, .a = *source}, &dense);
    if (code)
        return code;
    int64_t bytes = (int64_t)convd_dtype_size(dense.dtype);
    for (int axis = dense.rank - 1; axis >= 0; bytes *= dense.shape[axis--])
        dense.strides[axis] = bytes / (int64_t)convd_dtype_size(dense.dtype);
    if (!source->strided && source->data && bytes <= SMALL_CONSTANT_BYTES &&
        (bytes <= SHAPE_CONSTANT_BYTES ||
         create_request->inline_bytes + bytes <= INLINE_CONSTANT_BYTES)) {
        create_request->inline_bytes += bytes;
        operand->dtype = (Convd__Dtype)source->dtype;
        operand->n_shape = (size_t)source->rank;
        operand->shape = (int64_t *)source->shape;
        operand->data = (ProtobufCBinaryData){(size_t)bytes, source->data};
        return CONVD_OK;
    }
    code = upload_constant(create_request->model->client, source, bytes, &dense);
    message->tensor = dense.handle;
    message->uploaded = !code;
    return code;
}

static int encode_operator(const struct convd_operator *op, int index, struct node_message *message)
{
    if (op->attribute_count < 0 || (op->attribute_count && !op->attributes))
        return SET_INVALID_ARGUMENT("node %d: attribute_count is %d, expected 0, or a positive "
                                    "count and a list of attributes",
                                    index, op->attribute_count);
    size_t count = (size_t)op->attribute_count;
    message->attributes = calloc(count + 1, sizeof(Convd__Attribute *) + sizeof(Convd__Attribute));
    if (!message->attributes)
        return set_no_memory_error();
    for (size_t i = 0; i < count; i++) {
        const struct convd_attribute *source = &op->attributes[i];
        if (!source->name || source->count < 0)
            return SET_INVALID_ARGUMENT("node %d: attribute %zu has no name, or a negative count",
                                        index, i);
        Convd__Attribute *attribute = message->attributes[i] =
            (Convd__Attribute *)(message->attributes + count) + i;
        convd__attribute__init(attribute);
        attribute->name = (char *)source->name;
        attribute->n_integers = source->integers ? (size_t)source->count : 0;
        attribute->integers = (int64_t *)source->integers;
        attribute->n_floats = source->floats ? (size_t)source->count : 0;
        attribute->floats = (float *)source->floats;
        attribute->text = (char *)(source->text ? source->text : "");
    }
    message->node.operator_name = (char *)(op->name ? op->name : "");
    message->node.opset = op->opset;
    message->node.n_attributes = count;
    message->node.attributes = message->attributes;
    return CONVD_OK;
}

static int encode_node(struct create_request *create_request, int index)
{
    const struct convd_node *source = &create_request->graph->nodes[index];
    struct node_message *message = &create_request->messages[index];
    Convd__Node *node = create_request->nodes[index] = &message->node;
    convd__node__init(node);
    if (!ENCODE_INTS(shape) || !ENCODE_INTS(stride) || !ENCODE_INTS(dilation) ||
        !ENCODE_INTS(pad_before) || !ENCODE_INTS(pad_after) || !ENCODE_INTS(output_padding) ||
        !ENCODE_INTS(window))
        return SET_INVALID_ARGUMENT("node %d: a shape, stride, dilation, padding or window has an "
                                    "invalid count, expected 0 to %d",
                                    index, CONVD_MAX_RANK);
    if (source->inputs.count < 0 || (source->inputs.count && !source->inputs.place))
        return SET_INVALID_ARGUMENT(
            "node %d: inputs.count is %d, expected 0, or a positive count and a list of indices",
            index, source->inputs.count);
    node->kind = (Convd__NodeKind)source->kind;
    node->n_inputs = (size_t)source->inputs.count;
    node->inputs = (int32_t *)source->inputs.place;
    node->name = (char *)(source->name ? source->name : "");
    node->whole = source->whole;
    node->pad_same = source->pad_same;
    node->pad_lower = source->pad_lower;
    node->ceil_mode = source->ceil_mode;
    node->count_padding = source->count_padding;
    node->groups = source->groups;
    node->axis = source->axis;
    node->part = source->part;
    node->parts = source->parts;
    node->keep_axes = source->keep_axes;
    node->spatial = source->spatial;
    node->allow_zero = source->allow_zero;
    node->interpolation = (Convd__Interpolation)source->interpolation;
    node->coordinates = (Convd__Coordinates)source->coordinates;
    node->pad_mode = (Convd__PadMode)source->pad_mode;
    if (source->activation) {
        convd__activation__init(node->activation = &message->activation);
        node->activation->kind = (Convd__ActivationKind)source->activation;
        node->activation->alpha = source->alpha;
        node->activation->beta = source->beta;
    } else {
        node->alpha = source->alpha;
        node->beta = source->beta;
    }
    if (source->kind == CONVD_NODE_NUMBERS)
        return encode_numbers(source, index, node);
    if (source->kind == CONVD_NODE_CONSTANT)
        return encode_constant(create_request, index);
    /* The default is not encoded, so that it does not change a model's version. */
    node->dtype = source->constant.dtype == CONVD_F32 ? CONVD__DTYPE__DTYPE_NONE
                                                      : (Convd__Dtype)source->constant.dtype;
    return source->op ? encode_operator(source->op, index, message) : CONVD_OK;
}

static int attempt_create(struct rpc_call *call, void *context)
{
    const struct create_request *create_request = context;
    const struct convd_graph *source = create_request->graph;
    for (int i = 0; i < source->node_count; i++) {
        struct node_message *message = &create_request->messages[i];
        message->constant.tensor = message->tensor.id;
        int code = message->tensor.session ? job_check_handle(call, "a constant", message->tensor)
                                           : CONVD_OK;
        if (code)
            return code;
    }
    Convd__Graph graph = CONVD__GRAPH__INIT;
    graph.n_nodes = (size_t)source->node_count;
    graph.nodes = create_request->nodes;
    graph.n_outputs = (size_t)source->outputs.count;
    graph.outputs = (int32_t *)source->outputs.place;
    graph.n_output_names = source->output_names ? graph.n_outputs : 0;
    graph.output_names = (char **)source->output_names;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = CONVD__REQUEST__CALL_CREATE_GRAPH;
    request.create_graph = &graph;
    int code = rpc_exchange(call, &request, -1);
    return code ? code : model_store_handle(call, create_request->model);
}

static void release_uploads(const struct create_request *create_request)
{
    struct convd_client *client = create_request->model->client;
    for (int i = 0, queued_count = 0; i < create_request->graph->node_count; i++) {
        const struct node_message *message = &create_request->messages[i];
        if (!message->uploaded)
            continue;
        state_lock();
        client_queue_release(client, message->tensor.session, message->tensor.id);
        state_unlock();
        if (++queued_count % MAX_RELEASES_PER_REQUEST == 0)
            rpc_send_best_effort(client, message->tensor.session, nullptr);
    }
    rpc_send_best_effort(client, client->session, nullptr);
}

static int send_graph(struct create_request *create_request)
{
    int count = create_request->graph->node_count, code = CONVD_OK;
    create_request->messages = calloc((size_t)count, sizeof *create_request->messages);
    create_request->nodes = calloc((size_t)count, sizeof *create_request->nodes);
    if (create_request->messages && create_request->nodes) {
        for (int i = 0; !code && i < count; i++)
            code = encode_node(create_request, i);
        if (!code)
            code = rpc_perform(create_request->model->client, attempt_create, create_request);
        release_uploads(create_request);
    } else {
        code = set_no_memory_error();
    }
    for (int i = 0; create_request->messages && i < count; i++)
        free(create_request->messages[i].attributes);
    free(create_request->messages);
    free(create_request->nodes);
    return code;
}

/* Sets `array` to the shape that the input `node` declares. A dynamic batch size becomes 1,
 * which sets `*assumed_batch_size`. Returns false if another size is dynamic. */
static bool read_declared_shape(const struct convd_node *node, struct convd_array *array,
                                bool *assumed_batch_size)
{
    *array = (struct convd_array){.dtype = node->constant.dtype ? node->constant.dtype : CONVD_F32,
                                  .rank = node->shape.count};
    for (int axis = 0; axis < array->rank; axis++) {
        bool is_dynamic = node->shape.value[axis] < 0;
        if (is_dynamic && axis > 0)
            return false;
        array->shape[axis] = is_dynamic ? 1 : node->shape.value[axis];
        *assumed_batch_size |= is_dynamic;
    }
    return true;
}

/* Compiles the graph for its declared input shapes, if they fix all sizes except perhaps the batch.
 * Errors then appear before the graph replaces a working model of the same name. */
static int check_declared_shapes(const struct create_request *create_request)
{
    struct convd_input *inputs = calloc(CONVD_MAX_PORTS, sizeof *inputs);
    if (!inputs)
        return set_no_memory_error();
    struct convd_operands operands = {.inputs = inputs};
    bool assumed_batch_size = false, is_known = true;
    for (int i = 0; is_known && i < create_request->graph->node_count; i++) {
        const struct convd_node *node = &create_request->graph->nodes[i];
        if (node->kind == CONVD_NODE_INPUT && operands.input_count < CONVD_MAX_PORTS)
            is_known = read_declared_shape(node, &inputs[operands.input_count++].array,
                                           &assumed_batch_size);
    }
    struct convd_model_description description = {};
    int code = is_known ? convd_model_inspect(&(struct convd_job){.model = create_request->model},
                                              &operands, CONVD_PORTS, &description)
                        : CONVD_OK;
    convd_model_description_free(&description);
    free(inputs);
    return assumed_batch_size && code == CONVD_INVALID_ARGUMENT ? CONVD_OK : code;
}

struct publish_request {
    struct convd_model *model;
    const char *name;
    unsigned flags;
};

static int attempt_publish(struct rpc_call *call, void *context)
{
    const struct publish_request *request = context;
    struct convd_handle handle;
    int code = model_get_handle(call, request->model, &handle);
    return code ? code : publish_handle(call, handle.id, request->name, request->flags);
}

int convd_model_publish(convd_model *model, const char *name, unsigned flags)
{
    struct publish_request request = {.name = name ? name : "", .flags = flags};
    int code = convd_model_pin(model, &request.model);
    if (!code)
        code = rpc_perform(model->client, attempt_publish, &request);
    convd_model_free(request.model);
    return code;
}

int convd_model_create(convd_client *client, const struct convd_graph *graph, const char *name,
                       unsigned flags, convd_model **model)
{
    *model = nullptr;
    if (flags && !name)
        return SET_INVALID_ARGUMENT(
            "convd_model_create: a model must have a name to be shared or exclusive");
    if (graph->node_count < 1 || graph->node_count > CONVD_MAX_NODES || !graph->nodes)
        return SET_INVALID_ARGUMENT("the graph has %d nodes, expected a list of 1 to %d",
                                    graph->node_count, CONVD_MAX_NODES);
    if (graph->outputs.count < 1 || graph->outputs.count > CONVD_MAX_PORTS || !graph->outputs.place)
        return SET_INVALID_ARGUMENT("the graph has %d outputs, expected a list of 1 to %d",
                                    graph->outputs.count, CONVD_MAX_PORTS);
    struct create_request create_request = {.graph = graph};
    int code = model_allocate(client, nullptr, name, &create_request.model);
    if (!code && !(code = send_graph(&create_request)) &&
        !(code = check_declared_shapes(&create_request)) && name)
        code = convd_model_publish(create_request.model, name, flags);
    if (code)
        convd_model_free(create_request.model);
    else
        *model = create_request.model;
    return code;
}
