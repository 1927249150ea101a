/* Recognizes the activations that exporters decompose into several nodes: SiLU, hard swish and
 * GELU. */
#ifndef ENGINE_GRAPH_PASSES_FUSE_ACTIVATIONS_H
#define ENGINE_GRAPH_PASSES_FUSE_ACTIVATIONS_H

#include "engine/graph/graph.h"

/* Replaces the last node of each pattern with the activation. The pattern's other nodes become dead
 * unless something else reads them. */
void fuse_activation_patterns(struct graph *graph);

#endif
