/* Splits a graph whose shapes depend on values into segments. */
#ifndef ENGINE_GRAPH_PASSES_SEGMENTS_H
#define ENGINE_GRAPH_PASSES_SEGMENTS_H

#include "engine/graph/graph.h"

/* Sets `graph->segments` if it needs any, and adds their size to its charge. Its uses and branches
 * are complete. */
[[nodiscard]] enum convd_error create_segments(struct graph *graph, struct error *error);

/* Frees the segments of `graph`, also after create_segments has failed. */
void free_segments(struct graph *graph);

#endif
