/* Fuses layers, so that fewer intermediates are written to memory:
 *
 * - A bias, a residual or an activation joins the convolution or matmul before it.
 * - An elementwise layer joins the elementwise layer that is its only reader.
 * - A layer writes directly to the destination of a copy that is its only reader.
 *
 * Each applies through reshapes and transposes that strides can express. */
#ifndef ENGINE_GRAPH_PASSES_FUSE_LAYERS_H
#define ENGINE_GRAPH_PASSES_FUSE_LAYERS_H

#include "engine/graph/lowering/lowering.h"

/* The lowering must have no dead layers. Takes linear time. */
void fuse_layers(struct lowering *lowering);

/* fuse_views.c */

/* `companion` has the shape of `source`, and `view` is another view of the buffer of `source`. Sets
 * `result` to the view that is to `companion` as `view` is to `source`. Returns false if `view` has
 * an element outside `source`, or if strides cannot express the result. */
bool translate_view(const struct value *source, const struct value *companion,
                    const struct value *view, struct value *result);

/* fuse_expressions.c */

/* Sets `merged` to a layer that computes the elementwise `consumer` with the elementwise `producer`
 * of its input `slot` inlined. Sets no label. Returns false if that would exceed a limit. */
bool merge_expressions(const struct layer *producer, const struct layer *consumer, int slot,
                       struct layer *merged);

#endif
