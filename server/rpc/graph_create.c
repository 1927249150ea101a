#include "server/rpc/graph_create.h"

#include <stdlib.h>
#include <string.h>

#include "common/utf8.h"
#include "server/jobs/dependencies.h"
#include "server/rpc/graph_version.h"
#include "server/state/handle_table.h"
#include "server/state/model_registry.h"

#define SAME_KIND(id, ...) &&(int)NODE_##id == (int)CONVD__NODE_KIND__NODE_##id
#define SAME_LIMIT(name) &&(int)GRAPH_MAX_##name == (int)CONVD__CONSTANT__MAX_GRAPH_##name
static_assert(true NODE_KINDS(SAME_KIND) SAME_LIMIT(INPUTS) SAME_LIMIT(OUTPUTS) SAME_LIMIT(NUMBERS)
                  SAME_LIMIT(NODES),
              "the protocol and the engine must agree");

static enum convd_error check_name(const char *name, struct error *error)
{
    if (strlen(name) <= CONVD__CONSTANT__MAX_NAME_BYTES && utf8_is_printable(name))
        return CONVD_OK;
    return SET_INVALID_ERROR(
        error, "a name in a graph must be at most %d bytes of UTF-8 without control characters",
        CONVD__CONSTANT__MAX_NAME_BYTES);
}

static void decode_settings(const Convd__Node *message, struct node_settings *settings)
{
    settings->rank = decode_list(settings->shape, MAX_RANK, message->shape, message->n_shape);
    decode_per_axis(&settings->stride, message->stride, message->n_stride);
    decode_per_axis(&settings->dilation, message->dilation, message->n_dilation);
    decode_per_axis(&settings->pad_before, message->pad_before, message->n_pad_before);
    decode_per_axis(&settings->pad_after, message->pad_after, message->n_pad_after);
    decode_per_axis(&settings->output_padding, message->output_padding, message->n_output_padding);
    decode_per_axis(&settings->window, message->window, message->n_window);
    settings->groups = message->groups;
    if (message->activation)
        settings->activation =
            (struct activation){(enum activation_kind)message->activation->kind,
                                message->activation->alpha, message->activation->beta};
    settings->alpha = message->alpha;
    settings->beta = message->beta;
    settings->axis = message->axis;
    settings->part = message->part;
    settings->parts = message->parts;
    settings->interpolation = (enum interpolation)message->interpolation;
    settings->coordinates = (enum coordinates)message->coordinates;
    settings->pad_mode = (enum pad_mode)message->pad_mode;
    settings->dtype = message->whole && (message->kind == CONVD__NODE_KIND__NODE_NUMBERS ||
                                         message->kind == CONVD__NODE_KIND__NODE_CAST)
                          ? DTYPE_I64
                          : (enum dtype)message->dtype;
    settings->opset = message->opset;
    settings->pad_same = message->pad_same;
    settings->pad_lower = message->pad_lower;
    settings->ceil_mode = message->ceil_mode;
    settings->count_padding = message->count_padding;
    settings->keep_axes = message->keep_axes;
    settings->spatial = message->spatial;
    settings->allow_zero = message->allow_zero;
}

static enum convd_error decode_constant(const struct client *client, const Convd__Operand *constant,
                                        struct node *node, struct error *error)
{
    if (constant->tensor) {
        if (handle_find_tensor(client, constant->tensor, "a constant", &node->tensor, error))
            return CONVD_NOT_FOUND;
        return dependencies_has_writer(client, node->tensor)
                   ? SET_INVALID_ERROR(error, "a constant is still being written; wait for the job "
                                              "that produces it before creating the graph")
                   : CONVD_OK;
    }
    if (constant->arena || constant->offset || constant->n_strides)
        return SET_INVALID_ERROR(error, "a graph's constant must be a tensor, or data in C order");
    node->settings.dtype = (enum dtype)constant->dtype;
    node->settings.rank =
        decode_list(node->settings.shape, MAX_RANK, constant->shape, constant->n_shape);
    node->data = constant->data.data;
    node->data_bytes = (int64_t)constant->data.len;
    return CONVD_OK;
}

/* Decodes the attributes of `message` into a new list, which the caller frees. */
static enum convd_error decode_attributes(const Convd__Node *message, struct node *node,
                                          struct error *error)
{
    if (!message->n_attributes)
        return CONVD_OK;
    struct attribute *attributes = calloc(message->n_attributes, sizeof *attributes);
    if (!(node->attributes = attributes))
        return SET_NO_MEMORY_ERROR(error);
    node->attribute_count = (int)message->n_attributes;
    for (size_t i = 0; i < message->n_attributes; i++) {
        const Convd__Attribute *source = message->attributes[i];
        if (has_unknown_fields(source))
            return set_unknown_field_error(error, "graph");
        if (check_name(source->name, error) || check_name(source->text, error))
            return error->code;
        attributes[i] = (struct attribute){source->name,
                                           source->text,
                                           source->integers,
                                           source->floats,
                                           (int)source->n_integers,
                                           (int)source->n_floats};
    }
    return CONVD_OK;
}

/* Decodes `message` into the zeroed `node`. */
static enum convd_error decode_node(const struct client *client, const Convd__Node *message,
                                    struct node *node, struct error *error)
{
    if (has_unknown_fields(message) || has_unknown_fields(message->activation) ||
        has_unknown_fields(message->constant))
        return set_unknown_field_error(error, "graph");
    if (check_name(message->name, error) || check_name(message->operator_name, error) ||
        decode_attributes(message, node, error))
        return error->code;
    node->operator_name = message->operator_name;
    node->kind = (enum node_kind)message->kind;
    node->name = message->name;
    node->inputs = message->inputs;
    node->input_count = (int)message->n_inputs;
    node->data = message->numbers;
    node->data_bytes = (int64_t)(message->n_numbers * sizeof *message->numbers);
    decode_settings(message, &node->settings);
    return message->constant ? decode_constant(client, message->constant, node, error) : CONVD_OK;
}

static enum convd_error decode_outputs(const Convd__Graph *message, struct graph_output *outputs,
                                       struct error *error)
{
    if (message->n_output_names && message->n_output_names != message->n_outputs)
        return SET_INVALID_ERROR(error, "the graph has %zu outputs, but %zu names for them",
                                 message->n_outputs, message->n_output_names);
    for (size_t i = 0; i < message->n_outputs && i < GRAPH_MAX_OUTPUTS; i++) {
        outputs[i] = (struct graph_output){message->outputs[i],
                                           message->n_output_names ? message->output_names[i] : ""};
        if (check_name(outputs[i].name, error))
            return error->code;
    }
    return CONVD_OK;
}

static enum convd_error decode_graph(const struct client *client, const Convd__Graph *message,
                                     struct graph **graph, struct error *error)
{
    struct graph_output outputs[GRAPH_MAX_OUTPUTS];
    if (has_unknown_fields(message))
        return set_unknown_field_error(error, "graph");
    if (decode_outputs(message, outputs, error))
        return error->code;
    /* The engine rejects a longer list without reading it. */
    size_t count = message->n_nodes <= GRAPH_MAX_NODES ? message->n_nodes : 0;
    struct node *nodes = calloc(count + 1, sizeof *nodes);
    enum convd_error code = nodes ? CONVD_OK : SET_NO_MEMORY_ERROR(error);
    for (size_t i = 0; !code && i < count; i++)
        code = decode_node(client, message->nodes[i], &nodes[i], error);
    if (!code && graph_create(nodes, (int)message->n_nodes, outputs, (int)message->n_outputs,
                              &client->tenant->account, graph, error))
        code = error->code;
    for (size_t i = 0; nodes && i < count; i++)
        free((void *)nodes[i].attributes);
    free(nodes);
    return code;
}

enum convd_error handle_create_graph(struct request_context *context)
{
    struct graph *graph = nullptr;
    enum convd_error code =
        decode_graph(context->client, context->request->create_graph, &graph, &context->error);
    if (!code)
        code = graph_version_start(context, graph);
    graph_release(graph);
    return code;
}

struct graph *find_graph_of_holder(const struct request_context *context,
                                   ProtobufCBinaryData holder_key, uint64_t id)
{
    struct client_key key = {.remote = context->client->key.remote};
    if (holder_key.len != sizeof key.bytes)
        return nullptr;
    memcpy(key.bytes, holder_key.data, sizeof key.bytes);
    const struct client *holder = client_find(context->tenant, &key);
    const struct handle *handle = holder ? tree_map_find(&holder->handles, &id) : nullptr;
    return handle ? handle->graph : nullptr;
}

enum convd_error handle_retain_graphs(struct request_context *context)
{
    const Convd__RetainGraphs *retain = context->request->retain_graphs;
    struct connection *connection = context->destination.connection;
    if (connection->remote)
        return SET_ERROR(&context->error, CONVD_UNSUPPORTED,
                         "retain_graphs needs a local connection");
    if (retain->n_graphs > CONVD__CONSTANT__MAX_RETAINED_GRAPHS)
        return SET_INVALID_ERROR(&context->error, "retain_graphs has %zu handles; the limit is %d",
                                 retain->n_graphs, CONVD__CONSTANT__MAX_RETAINED_GRAPHS);
    connection->is_sealed = true;
    for (size_t i = 0; i < retain->n_graphs; i++) {
        uint64_t id = retain->graphs[i];
        struct graph *graph = find_graph_of_holder(context, retain->holder, id);
        struct handle *handle;
        if (!graph || tree_map_find(&context->client->handles, &id))
            continue;
        if (handle_add_with_id(context->client, id, &handle, &context->error))
            return context->error.code;
        handle_replace(context->client, id, nullptr, graph);
    }
    return CONVD_OK;
}

static void encode_port(const struct node *node, const char *name, Convd__Port *port)
{
    port->name = (char *)name;
    port->unknown_rank = node->kind != NODE_INPUT && node->kind != NODE_OUTPUT;
    if (port->unknown_rank)
        return;
    const struct attribute *axis_names = node_find_attribute(node, "axis_names");
    port->unknown_rank = node_find_attribute(node, "unknown_rank") != nullptr;
    port->dtype = (Convd__Dtype)node->settings.dtype;
    port->axis_names = (char *)(axis_names ? axis_names->text : "");
    port->n_shape = (size_t)node->settings.rank;
    port->shape = (int64_t *)node->settings.shape;
}

Convd__GraphInfo *encode_graph(struct graph_message *message, const struct graph *graph,
                               uint64_t handle)
{
    Convd__GraphInfo *info = &message->info;
    *info = (Convd__GraphInfo)CONVD__GRAPH_INFO__INIT;
    info->graph = handle;
    info->version = (char *)graph->version;
    info->dynamic_shapes = graph->segment_count > 0;
    info->nodes = graph->node_count;
    info->constant_bytes = graph->constant_bytes;
    info->n_inputs = (size_t)graph->input_count;
    info->n_outputs = (size_t)graph->output_count;
    info->inputs = message->list;
    info->outputs = message->list + graph->input_count;
    for (size_t i = 0; i < info->n_inputs + info->n_outputs; i++) {
        message->ports[i] = (Convd__Port)CONVD__PORT__INIT;
        message->list[i] = &message->ports[i];
    }
    for (int i = 0; i < graph->input_count; i++) {
        const struct node *node = &graph->nodes[graph->inputs[i]];
        encode_port(node, node->name, info->inputs[i]);
    }
    for (int i = 0; i < graph->output_count; i++)
        encode_port(&graph->nodes[graph->outputs[i].node], graph_get_output_name(graph, i),
                    info->outputs[i]);
    return info;
}
