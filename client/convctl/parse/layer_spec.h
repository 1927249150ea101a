/* Describes a job without data by its forward shapes, for any direction, as benchmarks do. */
#ifndef CLIENT_CONVCTL_PARSE_LAYER_SPEC_H
#define CLIENT_CONVCTL_PARSE_LAYER_SPEC_H

#include "client/include/convd.h"

struct layer_spec {
    struct convd_job job; /* the operator and its options, without operands */
    /* The shapes of the forward input and filter, in PyTorch's order for every layout, or of
     * matmul's operands. A unary operator uses only `x`. */
    struct convd_ints x, w;
    enum convd_dtype dtype; /* CONVD_NONE means float32 */
    bool with_bias, with_residual;
    char label[96]; /* the name in the descriptor, or empty */
};

enum direction { DIRECTION_FORWARD, DIRECTION_BACKWARD_DATA, DIRECTION_BACKWARD_FILTER };

static inline enum convd_op get_conv_op(bool transposed, enum direction direction)
{
    return (transposed ? CONVD_DECONV : CONVD_CONV) + direction;
}

static inline enum direction get_direction(enum convd_op op)
{
    return op <= CONVD_DECONV_BACKWARD_FILTER ? op % CONVD_DECONV : DIRECTION_FORWARD;
}

static inline void ints_append(struct convd_ints *ints, int64_t value)
{
    ints->value[ints->count++] = value;
}

/* Initializes `job` from `layer`, with operands that have types and shapes but no data, and
 * validates it. */
bool layer_to_job(const struct layer_spec *layer, struct convd_job *job);

#endif
