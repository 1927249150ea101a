/* Defines a validated job in canonical form: a plain value that is compared and hashed by its
 * bytes. */
#ifndef ENGINE_SHAPE_PROBLEM_H
#define ENGINE_SHAPE_PROBLEM_H

#include "engine/shape/view.h"

#define SPATIAL_RANK 3

/* Activations are [N, C, D, H, W], with C over all groups. Filters are [G, O, I, D, H, W], with O
 * and I per group. A convolution with fewer spatial axes has leading axes of size 1. */
enum { AXIS_N, AXIS_C, AXIS_D, AXIS_H, AXIS_W, ACTIVATION_RANK };
enum { FILTER_G, FILTER_O, FILTER_I, FILTER_D, FILTER_H, FILTER_W, FILTER_RANK };

enum slot { SLOT_A, SLOT_B, SLOT_BIAS, SLOT_RESIDUAL, SLOT_OUT, SLOT_COUNT };

/* In all three directions of convolution, tap k connects y[p] and x[p * stride + k * dilation -
 * pad]. Positions outside x count as zero, so the sizes are independent and there is no trailing
 * padding. */
enum op {
    OP_FORWARD,         /* A = x, B = w, OUT = y */
    OP_BACKWARD_DATA,   /* A = y, B = w, OUT = x */
    OP_BACKWARD_FILTER, /* A = x, B = y, OUT = w */
    OP_BIAS_BACKWARD,   /* A = y, OUT = [C] */
    /* A = [..., M, K], B = [..., K, N], OUT = [..., M, N]. All have one rank, 3 or more, and the
     * same batch sizes: a broadcast axis has stride 0. */
    OP_MATMUL,
    /* OUT = A, in any one shape; the types are both floating or both integer. */
    OP_COPY,
    /* These bypass the solver search. See engine/aux_op.h and engine/graph/graph.h. */
    OP_AUX,
    OP_GRAPH,
};

enum activation_kind {
    ACTIVATION_NONE,
    ACTIVATION_RELU,
    ACTIVATION_CLAMP,      /* to [alpha, beta] */
    ACTIVATION_LEAKY_RELU, /* alpha is the slope below zero */
    ACTIVATION_SIGMOID,
    ACTIVATION_SILU,
    ACTIVATION_HARD_SWISH,
    ACTIVATION_GELU, /* the exact form, with erf */
    ACTIVATION_COUNT
};

/* Every activation propagates NaN. Integer outputs support only ReLU and a clamp to integer
 * bounds. */
struct activation {
    enum activation_kind kind;
    float alpha, beta;
};

/* OUT = activation(sum + BIAS + RESIDUAL), rounded once; integers wrap to OUT's type before the
 * activation. BIAS and RESIDUAL are optional and have OUT's sizes: BIAS has stride 0 on every axis
 * but the channels (matmul's last). Child problems may mix floating types among their operands. */
struct problem {
    struct view view[SLOT_COUNT];
    int64_t stride[SPATIAL_RANK], dilation[SPATIAL_RANK];
    int64_t pad[SPATIAL_RANK]; /* before the first element; may be negative */
    enum op op;
    struct activation activation;
    int16_t swaps_operands; /* 1 if job.c must exchange the job's A and B */
    int16_t constant_b;     /* 1 if B outlives the job, so packing it is free */
    /* On a GPU: a bit for each slot whose first element may not be aligned to VECTOR_ALIGNMENT
     * bytes. */
    uint32_t unaligned_slots;
};

#define VECTOR_ALIGNMENT 16

static inline bool problem_is_aligned(const struct problem *p, enum slot slot)
{
    return !(p->unaligned_slots >> slot & 1);
}

static inline bool problem_has_operand(const struct problem *p, enum slot slot)
{
    return p->view[slot].dtype != DTYPE_NONE;
}

static inline bool problem_is_convolution(const struct problem *p)
{
    return p->op <= OP_BACKWARD_FILTER;
}

/* Accessors for a convolution's x, w and y, in any direction. */
static inline enum slot problem_get_x_slot(const struct problem *p)
{
    return p->op == OP_BACKWARD_DATA ? SLOT_OUT : SLOT_A;
}

static inline enum slot problem_get_w_slot(const struct problem *p)
{
    return p->op == OP_BACKWARD_FILTER ? SLOT_OUT : SLOT_B;
}

static inline enum slot problem_get_y_slot(const struct problem *p)
{
    return p->op == OP_FORWARD ? SLOT_OUT : p->op == OP_BACKWARD_DATA ? SLOT_A : SLOT_B;
}

static inline const struct view *problem_get_x(const struct problem *p)
{
    return &p->view[problem_get_x_slot(p)];
}

static inline const struct view *problem_get_w(const struct problem *p)
{
    return &p->view[problem_get_w_slot(p)];
}

static inline const struct view *problem_get_y(const struct problem *p)
{
    return &p->view[problem_get_y_slot(p)];
}

/* Turns a backward data problem into a forward one by exchanging the filter's O and I axes. Leaves
 * its taps and strides unchanged. */
static inline void problem_convert_to_forward(struct problem *p)
{
    struct axis *w = p->view[SLOT_B].axis;
    const struct axis output_axis = w[FILTER_O];
    w[FILTER_O] = w[FILTER_I];
    w[FILTER_I] = output_axis;
    p->op = OP_FORWARD;
}

/* Returns the axis of OUT along which BIAS varies. */
static inline int problem_get_channel_axis(const struct problem *p)
{
    return p->op == OP_MATMUL ? p->view[SLOT_OUT].rank - 1 : AXIS_C;
}

/* Returns whether any operand has no elements. */
bool problem_is_empty(const struct problem *p);

/* Returns the maximum number of products that are summed for one output. */
int64_t problem_get_reduction_size(const struct problem *p);

/* Returns the multiply-add count of the direct algorithm, including padding. For a copy, returns
 * the element count. */
double problem_count_multiply_adds(const struct problem *p);

#endif
