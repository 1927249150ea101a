/* The functions from which gathers, scatters, reductions, sorts and normalizations are lowered.
 * They follow the conventions of emit.h. */
#ifndef ENGINE_GRAPH_LOWERING_AXIS_LAYERS_H
#define ENGINE_GRAPH_LOWERING_AXIS_LAYERS_H

#include "engine/graph/lowering/emit.h"

/* axis_layers.c */

struct axis_inputs {
    struct value a, b, bias, residual;
};

/* Adds a layer of `op` along `axis`, whose result has the type and shape of `out`. The inputs have
 * its rank, and broadcast to it on the other axes. */
struct value emit_axis_op(struct lowering *lowering, struct axis_op op, int axis,
                          struct axis_inputs inputs, struct tensor_desc out);

/* Returns `array` with the type `dtype`, and `size` elements on `axis`. */
struct tensor_desc replace_axis(struct tensor_desc array, enum dtype dtype, int axis, int64_t size);

/* Returns a view of `value` with trailing axes of size 1, up to `rank`. */
struct value append_axes(struct value value, int rank);

/* Reduces the non-empty axes in `axis_mask` to size 1 with AXIS_REDUCE. `center` is its operand B,
 * and may be absent. */
struct value emit_axis_reduction(struct lowering *lowering, struct axis_op op, struct value x,
                                 struct value center, unsigned axis_mask, enum dtype dtype);

/* Computes the scan `op` of `x` along `axis`, with a result of type `dtype`. */
struct value emit_scan(struct lowering *lowering, struct axis_op op, struct value x, int axis,
                       enum dtype dtype);

/* Returns the indices of the first `count` elements along `axis`, in the stable sort of `op`. */
struct value emit_sorted_indices(struct lowering *lowering, struct axis_op op, struct value x,
                                 int axis, int64_t count);

/* gather.c */

/* Returns input `index`, which must be int32 or int64. */
struct value get_index_input(struct lowering *lowering, int index);

/* Returns `outer * size + indices` as dense int64, where a negative index counts from `size`, and
 * `outer` may be absent. An index out of range fails the lowering if it is known, and otherwise
 * the job. */
struct value emit_checked_indices(struct lowering *lowering, struct value indices, int64_t size,
                                  struct value outer);

/* Computes GatherElements for trusted int64 `indices`, which broadcast to `x` on the other axes. */
struct value emit_gather_along_axis(struct lowering *lowering, struct value x, struct value indices,
                                    int axis);

/* reductions.c */

/* Computes any reduction `op`, including that of an empty set. `op.size` is 0, or 1 for a mean. */
struct value emit_reduction(struct lowering *lowering, struct axis_op op, struct value x,
                            unsigned axis_mask, bool keep_axes);

/* Computes a softmax, a log-softmax, a layer norm or an RMS norm over the axes in `axis_mask`, in
 * float32. `scale` and `bias` are optional, and only for the norms. */
struct value emit_normalization(struct lowering *lowering, enum aux_op_function function,
                                struct value x, unsigned axis_mask, float epsilon,
                                struct value scale, struct value bias);

#endif
