/* Defines the attention primitive, OUT = softmax(scores) V, where scores = scale * Q K^T with an
 * optional soft cap, mask and band, applied in that order. Its memory is linear in the sequence
 * lengths.
 *
 * Q is [..., queries, head size], K [..., keys, head size], V [..., keys, value size], the mask
 * [..., queries, keys] and OUT [..., queries, value size]. All have the same batch axes and any
 * strides, so a broadcast mask or a group of heads that shares K and V has stride 0. Each is
 * float32, float16 or bfloat16; all arithmetic is in float32. */
#ifndef ENGINE_ATTENTION_H
#define ENGINE_ATTENTION_H

#include "engine/shape/problem.h"

#define SLOT_QUERY SLOT_A
#define SLOT_KEY SLOT_B
#define SLOT_VALUE SLOT_BIAS
#define SLOT_MASK SLOT_RESIDUAL

/* The maximum head size and value size. */
#define ATTENTION_MAX_HEAD_SIZE 1024

/* Selects the queries whose probabilities are replaced with zeros. The zeros are still multiplied
 * by V, so they propagate its NaN and infinity. */
enum attention_guard {
    ATTENTION_GUARD_NONE,
    ATTENTION_GUARD_NAN,          /* those whose softmax is NaN */
    ATTENTION_GUARD_FULLY_MASKED, /* those for which the mask and band add -infinity to every key */
};

struct attention_settings {
    float scale;
    float soft_cap; /* if above 0, a score s becomes soft_cap * tanh(s / soft_cap) */
    /* The mask is added to the scores. With `mask_selects`, `masked_score` instead replaces each
     * score whose mask is not 0. */
    float masked_score;
    bool mask_selects;
    /* With `has_band`, -infinity is added to the score of query i and key j unless j - i is in
     * [min_distance, max_distance]. */
    bool has_band;
    int64_t min_distance, max_distance;
    enum attention_guard guard;
};

#endif
