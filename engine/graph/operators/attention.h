/* Emits the attention primitive, for the operator and for recognized patterns of nodes. */
#ifndef ENGINE_GRAPH_OPERATORS_ATTENTION_H
#define ENGINE_GRAPH_OPERATORS_ATTENTION_H

#include "engine/graph/lowering/emit.h"

/* attention.c */

/* Returns whether the primitive supports these sizes. */
bool can_fuse_attention(int64_t key_count, int64_t head_size, int64_t value_size);

/* Returns a temporary with the type and shape of `shape`. It has the axis order of `query` if that
 * has contiguous rows, so that merging the heads again needs no copy. */
struct value add_attention_output(struct lowering *lowering, struct tensor_desc shape,
                                  const struct tensor_desc *query);

/* Adds a layer for the SLOT_COUNT `operands` of engine/attention.h, and broadcasts their batch axes
 * to the output's. */
void emit_attention(struct lowering *lowering, const struct value *operands,
                    struct attention_settings settings);

/* attention_pattern.c */

/* If the current node, a matmul, is the last step of attention, emits all of that as one layer,
 * sets `result` and returns true. */
bool lower_attention_pattern(struct lowering *lowering, struct value *result);

#endif
