/* The graph passes that only the CPU has. Functions that return bool have set the lowering's error
 * when they return false. */
#ifndef ENGINE_CPU_GRAPH_PASSES_H
#define ENGINE_CPU_GRAPH_PASSES_H

#include "engine/graph/compile.h"

extern const struct graph_passes cpu_graph_passes;

/* Replans the convolutions whose input is likely to hold many zeros. */
bool select_sparse_plans(struct graph_compiler *assembly);

/* Fuses the runs of planned layers that are faster when computed one row tile at a time. */
bool fuse_layers_depth_first(struct graph_compiler *assembly);

/* Sets the operands and the packed weights of layer `index` within `fused_plan`. */
void bind_fused_layer(struct plan *fused_plan, int index, const struct binding *bindings,
                      void *packed);

#endif
