/* What the normalization operators share with the patterns that replace their decomposed forms. */
#ifndef ENGINE_GRAPH_OPERATORS_NORMALIZATION_H
#define ENGINE_GRAPH_OPERATORS_NORMALIZATION_H

#include "engine/graph/lowering/axis_layers.h"

constexpr float DEFAULT_EPSILON = 1e-5F;

/* Normalizes each of `group_count` groups of the channels of the non-empty `x`. `scale` and `bias`
 * are float32, with one element for each channel. */
struct value emit_group_norm(struct lowering *lowering, struct value x, int64_t group_count,
                             float epsilon, struct value scale, struct value bias);

/* Returns the `group_count` elements of `parameter` in float32, each repeated for its group of the
 * `channel_count` channels. */
struct value expand_groups(struct lowering *lowering, struct value parameter, int64_t group_count,
                           int64_t channel_count);

/* normalization_patterns.c */

/* Replaces the current node's value with one normalization, if the node ends a decomposed one. */
void match_normalization(struct lowering *lowering);

#endif
