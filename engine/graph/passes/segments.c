/* A node runs in the earliest segment in which its static inputs are known, so parallel chains
 * share their segments, and all that precedes the first dynamic shape has one plan. A segment keeps
 * the graph's node indices: a value from an earlier segment becomes an input node, and the nodes
 * that it does not need are dead. A node that depends only on constants and shapes is repeated in
 * each segment that reads it, so that it is a constant there too. */
#include "engine/graph/passes/segments.h"

#include <inttypes.h>
#include <stdlib.h>

static constexpr int NO_VALUE = -1;
/* Bounds the time and memory that repeated nodes take. */
static constexpr int MAX_NODES_IN_SEGMENTS = 2 * GRAPH_MAX_NODES;

struct node_analysis {
    int segment;     /* the first that can compute it */
    bool is_data;    /* it varies between runs of one plan */
    bool is_known;   /* planning computes it */
    int value_index; /* among a run's values, or NO_VALUE */

    /* For the segment that is being built. */
    bool is_needed, is_static, is_imported;
    int reader_count;
};

/* Returns the first segment that can be planned with the value of node `index`. */
static int get_first_planned_segment(const struct graph *graph, const struct node_analysis *nodes,
                                     int index)
{
    return nodes[index].segment +
           (!nodes[index].is_known && graph->nodes[index].kind != NODE_INPUT);
}

static void analyze_node(const struct graph *graph, struct node_analysis *nodes, int index)
{
    const struct node *node = &graph->nodes[index];
    struct node_analysis *analysis = &nodes[index];
    analysis->is_data = node->kind == NODE_INPUT;
    analysis->is_known = node->kind != NODE_INPUT && !node->tensor && node->kind != NODE_MATMUL &&
                         node->kind != NODE_CONV && node->kind != NODE_DECONV;
    int64_t segment = 0;
    for (int k = 0; k < node->input_count; k++) {
        int input = node->inputs[k];
        if (input == NO_NODE)
            continue;
        bool is_static = node_has_static_input(node, k);
        segment = max64(segment, is_static ? get_first_planned_segment(graph, nodes, input)
                                           : nodes[input].segment);
        if (!is_static && node->kind != NODE_SHAPE) {
            analysis->is_data |= nodes[input].is_data;
            analysis->is_known &= nodes[input].is_known;
        }
    }
    for (int i = graph->uses[index].branch; i != NO_BRANCH; i = graph->branches[i].parent)
        segment =
            max64(segment, get_first_planned_segment(graph, nodes, graph->branches[i].condition));
    analysis->segment = (int)segment;
    /* The outputs of one operator are either all repeated or all imported. */
    analysis->is_data |=
        node->kind == NODE_OPERATOR && node->settings.parts > 1 && !analysis->is_known;
}

/* Returns whether `segment` takes the needed node `index` as an input. */
static bool must_import(const struct graph *graph, const struct node_analysis *nodes, int index,
                        int segment)
{
    const struct node *node = &graph->nodes[index];
    const struct node_analysis *analysis = &nodes[index];
    bool is_shape_of_data = node->kind == NODE_SHAPE && nodes[node->inputs[0]].is_data;
    return node->kind == NODE_INPUT ||
           (analysis->segment < segment && (analysis->is_data || is_shape_of_data ||
                                            (analysis->is_static && !analysis->is_known)));
}

/* Marks what the needed node `index` reads, unless `segment` imports it. */
static void mark_node_inputs(const struct graph *graph, struct node_analysis *nodes, int index,
                             int segment)
{
    const struct node *node = &graph->nodes[index];
    if ((nodes[index].is_imported = must_import(graph, nodes, index, segment))) {
        nodes[index].is_static |= node->kind == NODE_SHAPE;
        return;
    }
    for (int k = 0; k < node->input_count; k++) {
        if (node->inputs[k] == NO_NODE)
            continue;
        struct node_analysis *input = &nodes[node->inputs[k]];
        input->is_needed = true;
        input->is_static |= node_has_static_input(node, k);
        input->reader_count += node->kind != NODE_SHAPE;
    }
    for (int i = graph->uses[index].branch; i != NO_BRANCH; i = graph->branches[i].parent) {
        struct node_analysis *condition = &nodes[graph->branches[i].condition];
        condition->is_needed = condition->is_static = true;
        condition->reader_count++;
    }
}

/* Lists the outputs of `segment`, whose successors have been built, and returns their number. */
static int list_outputs(const struct graph *graph, const struct node_analysis *nodes, int segment,
                        struct graph_output *outputs)
{
    int count = 0;
    if (segment == graph->segment_count - 1) {
        for (; count < graph->output_count; count++)
            outputs[count] = (struct graph_output){graph->outputs[count].node,
                                                   graph_get_output_name(graph, count)};
        return count;
    }
    for (int i = 0; i < graph->node_count; i++)
        if (nodes[i].value_index >= graph->input_count && nodes[i].segment == segment)
            outputs[count++] = (struct graph_output){i, ""};
    return count;
}

static void mark_segment(const struct graph *graph, struct node_analysis *nodes, int index,
                         const struct graph *segment)
{
    for (int i = 0; i < graph->node_count; i++) {
        nodes[i].is_needed = nodes[i].is_static = nodes[i].is_imported = false;
        nodes[i].reader_count = 0;
    }
    for (int i = 0; i < segment->output_count; i++) {
        nodes[segment->outputs[i].node].is_needed = true;
        nodes[segment->outputs[i].node].reader_count++;
    }
    for (int i = graph->node_count - 1; i >= 0; i--)
        if (nodes[i].is_needed)
            mark_node_inputs(graph, nodes, i, index);
}

/* Fills segment `index`, whose arrays are allocated and zeroed. Returns its number of live nodes.
 */
static int build_segment(struct graph *graph, struct node_analysis *nodes, int index)
{
    struct graph *segment = graph->segments[index];
    segment->output_count = list_outputs(graph, nodes, index, segment->outputs);
    mark_segment(graph, nodes, index, segment);
    int live_count = 0;
    for (int i = 0; i < graph->node_count; i++) {
        struct node_analysis *analysis = &nodes[i];
        if (!analysis->is_needed)
            continue;
        live_count++;
        struct node_use *use = &segment->uses[i];
        *use = graph->uses[i];
        use->reader_count = analysis->reader_count;
        use->is_static = analysis->is_imported && analysis->is_static;
        segment->nodes[i] = graph->nodes[i];
        if (!analysis->is_imported)
            continue;
        segment->nodes[i] = (struct node){.kind = NODE_INPUT, .name = graph->nodes[i].name};
        use->branch = NO_BRANCH;
        if (analysis->value_index == NO_VALUE)
            analysis->value_index = graph->value_count++;
        else if (analysis->value_index < graph->input_count)
            graph->uses[i].is_static |= use->is_static;
        segment->value_indices[segment->input_count] = analysis->value_index;
        segment->inputs[segment->input_count++] = i;
    }
    for (int i = 0; i < segment->output_count; i++)
        segment->value_indices[segment->input_count + i] =
            nodes[segment->outputs[i].node].value_index;
    return live_count;
}

static enum convd_error allocate_segment(struct graph *graph, struct graph **created,
                                         struct error *error)
{
    size_t node_count = (size_t)graph->node_count,
           max_output_count = node_count + (size_t)graph->output_count;
    size_t bytes = sizeof(struct graph) +
                   node_count * (sizeof(struct node) + sizeof(struct node_use) + 2 * sizeof(int)) +
                   max_output_count * (sizeof(struct graph_output) + sizeof(int));
    if (!quota_charge(graph->account, (int64_t)bytes))
        return SET_ERROR(
            error, CONVD_QUOTA_EXCEEDED,
            "the graph's %d segments, of %zu bytes each, would exceed the memory limit",
            graph->segment_count, bytes);
    graph->charged_bytes += (int64_t)bytes;
    struct graph *segment = *created = calloc(1, bytes);
    if (!segment)
        return SET_NO_MEMORY_ERROR(error);
    segment->parent = graph;
    segment->account = graph->account;
    segment->branches = graph->branches;
    segment->node_count = graph->node_count;
    segment->nodes = (struct node *)(segment + 1);
    segment->outputs = (struct graph_output *)(segment->nodes + node_count);
    segment->uses = (struct node_use *)(segment->outputs + max_output_count);
    segment->inputs = (int *)(segment->uses + node_count);
    segment->value_indices = segment->inputs + node_count;
    return CONVD_OK;
}

/* Returns the number of segments, or 0 if no shape depends on a value. */
static int count_segments(const struct graph *graph, struct node_analysis *nodes)
{
    int count = 0, input_count = 0;
    for (int i = 0; i < graph->node_count; i++) {
        const struct node *node = &graph->nodes[i];
        nodes[i].value_index = node->kind == NODE_INPUT ? input_count++ : NO_VALUE;
        if (!graph->uses[i].live)
            continue;
        analyze_node(graph, nodes, i);
        for (int k = 0; k < node->input_count; k++)
            if (node_has_static_input(node, k) && node->inputs[k] != NO_NODE &&
                !nodes[node->inputs[k]].is_known)
                count = (int)max64(count, nodes[i].segment + 1);
    }
    return count;
}

enum convd_error create_segments(struct graph *graph, struct error *error)
{
    struct node_analysis *nodes = calloc((size_t)graph->node_count, sizeof *nodes);
    if (!nodes)
        return SET_NO_MEMORY_ERROR(error);
    int count = count_segments(graph, nodes);
    enum convd_error code = CONVD_OK;
    if (count > GRAPH_MAX_SEGMENTS)
        code = SET_INVALID_ERROR(error,
                                 "the graph has %d segments, each of which has shapes that depend "
                                 "on values from the one before; the limit is %d",
                                 count, GRAPH_MAX_SEGMENTS);
    else
        graph->segment_count = count;
    graph->value_count = graph->input_count;
    for (int i = graph->segment_count - 1, live_count = 0; !code && i >= 0; i--) {
        code = allocate_segment(graph, &graph->segments[i], error);
        if (!code && (live_count += build_segment(graph, nodes, i)) > MAX_NODES_IN_SEGMENTS)
            code = SET_INVALID_ERROR(
                error, "the graph's %d segments have at least %d nodes in total; the limit is %d",
                count, live_count, MAX_NODES_IN_SEGMENTS);
    }
    free(nodes);
    return code;
}

void free_segments(struct graph *graph)
{
    for (int i = 0; i < graph->segment_count; i++) {
        struct graph *segment = graph->segments[i];
        if (!segment)
            continue;
        cache_clear(&segment->plans);
        cache_clear(&segment->derived_constants);
        free(segment);
    }
}
