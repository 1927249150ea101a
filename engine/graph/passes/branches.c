/* Branches form a tree, and a node belongs to the lowest common ancestor of the branches that read
 * it. */
#include "engine/graph/passes/branches.h"

#include <string.h>

static constexpr int UNASSIGNED = -1;

int count_branches(const struct node *nodes, int node_count)
{
    int count = NO_BRANCH + 1;
    for (int i = 0; i < node_count; i++)
        if (nodes[i].kind == NODE_OPERATOR && strcmp(nodes[i].operator_name, "If") == 0)
            count += 2;
    return count;
}

static int find_common_ancestor(const struct branch *branches, int a, int b)
{
    /* A parent precedes its children. */
    while (a != b) {
        int *later = a > b ? &a : &b;
        *later = branches[*later].parent;
    }
    return a;
}

/* Returns the innermost ancestor of branch `index` whose conditions all precede `node`. */
static int find_decided_ancestor(const struct branch *branches, int index, int node)
{
    for (int ancestor = index; ancestor != NO_BRANCH; ancestor = branches[ancestor].parent)
        if (branches[ancestor].condition >= node)
            index = branches[ancestor].parent;
    return index;
}

/* Returns the then-branch of `condition` within `parent`, which the else-branch follows. The If
 * nodes for the outputs of one conditional share their branches. */
static int find_or_add_branches(struct branch *branches, int *count, int parent, int condition)
{
    for (int i = *count - 2; i > parent; i -= 2)
        if (branches[i].parent == parent && branches[i].condition == condition)
            return i;
    for (int i = 0; i < 2; i++)
        branches[(*count)++] =
            (struct branch){parent, condition, branches[parent].depth + 1, i == 0};
    return *count - 2;
}

enum convd_error find_branches(struct graph *graph, struct error *error)
{
    struct branch *branches = graph->branches;
    int branch_count = NO_BRANCH + 1;
    for (int i = 0; i < graph->node_count; i++)
        graph->uses[i].branch = graph->uses[i].live ? UNASSIGNED : NO_BRANCH;
    for (int i = 0; i < graph->output_count; i++)
        graph->uses[graph->outputs[i].node].branch = NO_BRANCH;
    for (int i = graph->node_count - 1; i >= 0; i--) {
        const struct node *node = &graph->nodes[i];
        if (!graph->uses[i].live)
            continue;
        int branch = graph->uses[i].branch =
            find_decided_ancestor(branches, graph->uses[i].branch, i);
        bool is_if = node_is_operator(node, OPERATOR_If);
        if (is_if && branches[branch].depth == GRAPH_MAX_BRANCH_DEPTH) {
            error_set(error, CONVD_INVALID_ARGUMENT, "the limit is %d nested conditions",
                      GRAPH_MAX_BRANCH_DEPTH);
            return add_node_to_error(node, i, error);
        }
        int then_branch =
            is_if ? find_or_add_branches(branches, &branch_count, branch, node->inputs[0])
                  : NO_BRANCH;
        for (int k = 0; k < node->input_count; k++) {
            if (node->inputs[k] == NO_NODE)
                continue;
            int reader = is_if && k > 0 ? then_branch + k - 1 : branch,
                *input = &graph->uses[node->inputs[k]].branch;
            *input = *input == UNASSIGNED ? reader : find_common_ancestor(branches, *input, reader);
        }
    }
    for (int i = 0; i < graph->node_count; i++)
        if (graph->nodes[i].kind == NODE_INPUT)
            graph->uses[i].branch = NO_BRANCH;
        else if (graph->nodes[i].kind == NODE_EXTRA_OUTPUT)
            graph->uses[i].branch = graph->uses[graph->nodes[i].inputs[0]].branch;
    return CONVD_OK;
}
