/* Finds the nodes that only one branch of an If needs. */
#ifndef ENGINE_GRAPH_PASSES_BRANCHES_H
#define ENGINE_GRAPH_PASSES_BRANCHES_H

#include "engine/graph/graph.h"

/* Returns the number of entries that `graph->branches` needs for `nodes`. */
int count_branches(const struct node *nodes, int node_count);

/* Fills `graph->branches`, and sets each live node's `branch`. */
[[nodiscard]] enum convd_error find_branches(struct graph *graph, struct error *error);

#endif
