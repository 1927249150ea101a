/* Validates, copies and frees graphs. */
#include "engine/graph/graph.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "engine/graph/passes/branches.h"
#include "engine/graph/passes/fuse_activations.h"
#include "engine/graph/passes/segments.h"

/* Returns an upper bound on the layers of `node` before fusion, for any input shapes. */
static int get_max_layer_count(const struct node *node)
{
    constexpr int MAX_OPERATOR_LAYERS = 64;
    constexpr int MAX_BASIC_NODE_LAYERS = 4;
    if (node->kind == NODE_OPERATOR || node->kind == NODE_PAD || node->kind == NODE_RESIZE)
        return node->input_count + MAX_OPERATOR_LAYERS;
    return node->input_count ? node->input_count + MAX_BASIC_NODE_LAYERS : 0;
}

static enum convd_error check_nodes(const struct node *nodes, int count, struct error *error)
{
    if (count > GRAPH_MAX_NODES)
        return SET_INVALID_ERROR(error, "the graph has %d nodes; the limit is %d", count,
                                 GRAPH_MAX_NODES);
    int inputs = 0, edge_count = 0, layer_count = GRAPH_MAX_OUTPUTS;
    for (int i = 0; i < count; i++) {
        if (node_check(nodes, count, i, error))
            return add_node_to_error(&nodes[i], i, error);
        inputs += nodes[i].kind == NODE_INPUT;
        edge_count += nodes[i].input_count;
        layer_count += get_max_layer_count(&nodes[i]);
    }
    if (inputs > GRAPH_MAX_INPUTS)
        return SET_INVALID_ERROR(error, "the graph has %d inputs; the limit is %d", inputs,
                                 GRAPH_MAX_INPUTS);
    if (edge_count > GRAPH_MAX_EDGES)
        return SET_INVALID_ERROR(error,
                                 "the graph's nodes have %d inputs in total; the limit is %d",
                                 edge_count, GRAPH_MAX_EDGES);
    if (layer_count > GRAPH_MAX_LAYERS)
        return SET_INVALID_ERROR(error, "the graph may need %d layers; the limit is %d",
                                 layer_count, GRAPH_MAX_LAYERS);
    return CONVD_OK;
}

static enum convd_error check_outputs(const struct graph_output *outputs, int count, int node_count,
                                      struct error *error)
{
    if (count < 1 || count > GRAPH_MAX_OUTPUTS)
        return SET_INVALID_ERROR(error, "the graph has %d outputs, but must have from 1 to %d",
                                 count, GRAPH_MAX_OUTPUTS);
    for (int i = 0; i < count; i++)
        if (outputs[i].node < 0 || outputs[i].node >= node_count)
            return SET_INVALID_ERROR(error, "output %d is node %d, but must be from 0 to %d", i,
                                     outputs[i].node, node_count - 1);
    return CONVD_OK;
}

/* Bump allocator for the single allocation that holds a graph. If `memory` is NULL, it only
 * measures the size. */
struct arena {
    char *memory;
    int64_t used;
};

static void *arena_copy(struct arena *arena, const void *from, int64_t bytes)
{
    char *address = arena->memory ? arena->memory + arena->used : nullptr;
    if (address && from && bytes)
        memcpy(address, from, (size_t)bytes);
    arena->used += round_up(bytes, sizeof(double));
    return address;
}

static const char *arena_copy_string(struct arena *arena, const char *text)
{
    return arena_copy(arena, text, text ? (int64_t)strlen(text) + 1 : 1);
}

static const struct attribute *copy_attributes(struct arena *arena, const struct node *node)
{
    struct attribute *copies =
        arena_copy(arena, node->attributes, node->attribute_count * (int64_t)sizeof *copies);
    for (int i = 0; i < node->attribute_count; i++) {
        const struct attribute *from = &node->attributes[i];
        struct attribute unused, *to = copies ? &copies[i] : &unused;
        to->name = arena_copy_string(arena, from->name);
        to->text = arena_copy_string(arena, from->text);
        to->integers =
            arena_copy(arena, from->integers, from->integer_count * (int64_t)sizeof(int64_t));
        to->floats = arena_copy(arena, from->floats, from->float_count * (int64_t)sizeof(float));
    }
    return copies;
}

static struct graph *copy_graph(struct arena *arena, const struct node *nodes, int node_count,
                                const struct graph_output *outputs, int output_count)
{
    struct graph measured, *graph = arena_copy(arena, nullptr, sizeof *graph), *to = graph;
    if (!to)
        to = &measured;
    to->nodes = arena_copy(arena, nodes, node_count * (int64_t)sizeof *nodes);
    to->uses = arena_copy(arena, nullptr, node_count * (int64_t)sizeof *to->uses);
    to->branches = arena_copy(arena, nullptr,
                              count_branches(nodes, node_count) * (int64_t)sizeof *to->branches);
    to->inputs = arena_copy(arena, nullptr, GRAPH_MAX_INPUTS * (int64_t)sizeof *to->inputs);
    to->outputs = arena_copy(arena, outputs, output_count * (int64_t)sizeof *outputs);
    for (int i = 0; i < node_count; i++) {
        const struct node *from = &nodes[i];
        struct node unused, *node = graph ? &graph->nodes[i] : &unused;
        node->name = arena_copy_string(arena, from->name);
        node->inputs =
            arena_copy(arena, from->inputs, from->input_count * (int64_t)sizeof(int32_t));
        node->data = arena_copy(arena, from->data, from->tensor ? 0 : from->data_bytes);
        node->settings.dtype = node_get_dtype(from);
        node->attributes = copy_attributes(arena, from);
        node->operator_id =
            from->kind == NODE_OPERATOR ? operator_find(from->operator_name) : OPERATOR_NONE;
        node->operator_name = operator_schemas[node->operator_id].name;
    }
    for (int i = 0; i < output_count; i++) {
        const char *name = arena_copy_string(arena, outputs[i].name);
        if (graph)
            graph->outputs[i].name = name;
    }
    to->node_count = node_count;
    to->output_count = output_count;
    return graph;
}

/* Marks the nodes that an output depends on, and counts the readers of each. */
static void count_uses(struct graph *graph)
{
    for (int i = 0; i < graph->output_count; i++) {
        graph->uses[graph->outputs[i].node].live = true;
        graph->uses[graph->outputs[i].node].reader_count++;
    }
    for (int i = graph->node_count - 1; i >= 0; i--) {
        const struct node *node = &graph->nodes[i];
        for (int k = 0; k < node->input_count && graph->uses[i].live; k++) {
            if (node->inputs[k] == NO_NODE)
                continue;
            graph->uses[node->inputs[k]].live = true;
            graph->uses[node->inputs[k]].reader_count += node->kind != NODE_SHAPE;
        }
    }
}

static void mark_numbers(struct graph *graph)
{
    for (int i = 0; i < graph->node_count; i++) {
        const struct node *node = &graph->nodes[i];
        bool is_numbers = node->kind > NODE_MATMUL && node->kind < NODE_OPERATOR &&
                          (node->settings.dtype == DTYPE_F32 || node->settings.dtype == DTYPE_I64);
        for (int k = 0; k < node->input_count; k++)
            is_numbers &= node->inputs[k] == NO_NODE || graph->uses[node->inputs[k]].is_numbers;
        graph->uses[i].is_numbers =
            is_numbers || node->kind == NODE_NUMBERS || node->kind == NODE_SHAPE;
    }
}

/* Lists the graph's inputs, retains its tensors and sums the size of its constants. */
static void register_inputs_and_constants(struct graph *graph)
{
    for (int i = 0; i < graph->node_count; i++) {
        struct node *node = &graph->nodes[i];
        if (node->kind == NODE_INPUT)
            graph->inputs[graph->input_count++] = i;
        if (node->tensor) {
            node->data_bytes = 0;
            graph->constant_bytes += tensor_retain(node->tensor)->buffer->bytes;
        } else if (node->kind == NODE_CONSTANT) {
            graph->constant_bytes += node->data_bytes;
        }
    }
}

enum convd_error graph_create(const struct node *nodes, int node_count,
                              const struct graph_output *outputs, int output_count,
                              struct quota_account *account, struct graph **created,
                              struct error *error)
{
    *created = nullptr;
    if (check_nodes(nodes, node_count, error) ||
        check_outputs(outputs, output_count, node_count, error))
        return error->code;
    struct arena arena = {nullptr, 0};
    copy_graph(&arena, nodes, node_count, outputs, output_count);
    int64_t bytes = arena.used;
    if (!quota_charge(account, bytes))
        return error_set(error, CONVD_QUOTA_EXCEEDED,
                         "the graph's %" PRId64 " bytes would exceed the memory limit", bytes);
    arena = (struct arena){calloc(1, (size_t)bytes), 0};
    if (!arena.memory) {
        quota_refund(account, bytes);
        return error_set(error, CONVD_OUT_OF_MEMORY, "out of memory while creating a graph");
    }
    struct graph *graph = copy_graph(&arena, nodes, node_count, outputs, output_count);
    graph->account = account;
    graph->charged_bytes = bytes;
    atomic_init(&graph->reference_count, 1);
    register_inputs_and_constants(graph);
    fuse_activation_patterns(graph);
    count_uses(graph);
    mark_numbers(graph);
    if (find_branches(graph, error) || create_segments(graph, error)) {
        graph_release(graph);
        return error->code;
    }
    *created = graph;
    return CONVD_OK;
}

int graph_find_input(const struct graph *graph, const char *name, int likely_index)
{
    for (int i = 0; i < graph->input_count; i++) {
        int index = (likely_index + i) % graph->input_count;
        if (strcmp(graph->nodes[graph->inputs[index]].name, name) == 0)
            return index;
    }
    return -1;
}

const char *graph_get_output_name(const struct graph *graph, int index)
{
    const struct graph_output *output = &graph->outputs[index];
    return *output->name ? output->name : graph->nodes[output->node].name;
}

struct graph *graph_retain(struct graph *graph)
{
    atomic_fetch_add(&(graph->parent ? graph->parent : graph)->reference_count, 1);
    return graph;
}

void graph_release(struct graph *graph)
{
    if (graph && graph->parent)
        graph = graph->parent;
    if (!graph || atomic_fetch_sub(&graph->reference_count, 1) > 1)
        return;
    free_segments(graph);
    cache_clear(&graph->plans);
    cache_clear(&graph->derived_constants);
    for (int i = 0; i < graph->node_count; i++)
        tensor_release(graph->nodes[i].tensor);
    quota_refund(graph->account, graph->charged_bytes);
    free(graph);
}
