/* Defines a job as a user specifies it, and validates it. */
#ifndef ENGINE_SHAPE_JOB_SPEC_H
#define ENGINE_SHAPE_JOB_SPEC_H

#include "engine/shape/problem.h"

/* Each comment lists the operands in SLOT_A and SLOT_B. */
enum operation {
    OPERATION_CONV,                   /* x, w */
    OPERATION_CONV_BACKWARD_DATA,     /* dy, w */
    OPERATION_CONV_BACKWARD_FILTER,   /* x, dy */
    OPERATION_DECONV,                 /* x, w */
    OPERATION_DECONV_BACKWARD_DATA,   /* dy, w */
    OPERATION_DECONV_BACKWARD_FILTER, /* x, dy */
    OPERATION_BIAS_BACKWARD,          /* dy */
    OPERATION_MATMUL,                 /* a, b */
    OPERATION_COPY,                   /* x: uploads, downloads and changes of layout */
    OPERATION_COUNT
};

enum layout {
    LAYOUT_DEFAULT, /* NCHW; as `out_layout`, the same as `layout` */
    LAYOUT_NCHW,
    LAYOUT_NHWC,
    LAYOUT_NCHW4, /* [N, C/4, ..., 4] */
    LAYOUT_ANY,   /* `out_layout` only: NCHW's shape, with strides that the engine selects */
    LAYOUT_COUNT
};

/* O and I stand for the first and second axis of PyTorch's order, also for deconvolution. */
enum filter_layout {
    FILTER_LAYOUT_OIHW,
    FILTER_LAYOUT_OHWI,
    FILTER_LAYOUT_HWIO,
    /* Channel-wise [G/4, 1, 1, ..., 4], or dense [O/4, I/4, ..., 4 i, 4 o]. LAYOUT_NCHW4 implies
     * this for a filter of that rank. */
    FILTER_LAYOUT_BLOCKED4,
    FILTER_LAYOUT_COUNT
};

/* A `count` of 0 selects the default, and 1 applies to every axis. Otherwise there is one value for
 * each spatial axis. */
struct per_axis {
    int count;
    int64_t value[SPATIAL_RANK];
};

/* Every field is untrusted. Zero is the default of each field except `groups`. */
struct job_spec {
    enum operation operation;
    /* SLOT_OUT is present only when the caller provides the output. */
    struct tensor_desc operand[SLOT_COUNT];
    /* x_shape or w_shape, for the gradients that need it. */
    int target_rank;
    int64_t target_shape[MAX_RANK];
    struct per_axis stride, dilation, pad_before, pad_after, output_padding;
    /* Pads so that the output is ceil(input / stride), or input * stride for deconvolution. An odd
     * total puts the extra element after. */
    bool pad_same;
    int64_t groups;
    enum layout layout, out_layout;
    enum filter_layout filter_layout;
    enum dtype out_dtype;
    struct activation activation;
    bool resident_b; /* SLOT_B is a resident tensor, so its packed weights are cached */
};

/* Validates `spec` and converts it to `problem`. `result` describes the output: the caller's, or a
 * dense one, in C order unless `out_layout` is LAYOUT_ANY. An error message starts with the
 * operation's name.
 *
 * The owner of the operands' memory must check, with tensor_desc_get_span, that they are within
 * bounds and that the output overlaps no input. */
[[nodiscard]] enum convd_error problem_from_spec(const struct job_spec *spec,
                                                 struct problem *problem,
                                                 struct tensor_desc *result, struct error *error);

/* Returns the name by which users know the operand in `slot`, such as "dy". */
const char *operation_get_operand_name(enum operation operation, enum slot slot);

#endif
