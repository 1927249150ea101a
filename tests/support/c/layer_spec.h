/* Describes a job with the parameters of the case files. Its shape inference is independent of the
 * engine's. */
#ifndef TESTS_SUPPORT_C_LAYER_SPEC_H
#define TESTS_SUPPORT_C_LAYER_SPEC_H

#include <stddef.h>

#include "engine/shape/job_spec.h"

struct shape {
    int rank;
    int64_t size[MAX_RANK];
};

struct layer_spec {
    enum operation operation;
    /* The forward input and filter in PyTorch's order, whatever the direction and layouts are. For
     * matmul, its operands; for a copy or a bias gradient, `x` is the only operand. */
    struct shape x, w;
    int64_t stride[SPATIAL_RANK], dilation[SPATIAL_RANK], output_padding[SPATIAL_RANK];
    int64_t pad_before[SPATIAL_RANK], pad_after[SPATIAL_RANK];
    bool pad_same; /* the job requests "same" padding, which must equal the values above */
    int64_t groups;
    enum dtype dtype, out_dtype;
    enum layout layout, out_layout;
    enum filter_layout filter_layout;
    bool bias, residual, resident;
    struct activation activation;
};

/* An operand's role in the forward operation, which determines its layout. */
enum role { ROLE_NONE, ROLE_X, ROLE_W, ROLE_Y, ROLE_CHANNELS };

/* The names that the case files use. */
extern const char *const operation_names[OPERATION_COUNT];
extern const char *const dtype_names[DTYPE_COUNT];
extern const char *const layout_names[LAYOUT_COUNT];

/* Returns an f32 layer with unit strides, dilations and groups, and empty shapes. */
struct layer_spec layer_make_default(enum operation operation);

/* Returns a square f32 convolution in NHWC, padded so that the output has the input's size. */
struct layer_spec layer_make_square(int64_t batch, int64_t channels, int64_t size,
                                    int64_t get_filter_size);

bool layer_is_convolution(
    const struct layer_spec *layer); /* in any direction, or a deconvolution */
bool layer_is_deconvolution(const struct layer_spec *layer);
bool layer_is_forward(const struct layer_spec *layer);

enum role layer_get_role(const struct layer_spec *layer, enum slot slot);
/* Returns the shape of the operand with `role`, in PyTorch's axis order. A convolution's output
 * size is below 1 on an axis where the filter exceeds the padded input. */
struct shape layer_get_shape(const struct layer_spec *layer, enum role role);
int64_t shape_count_elements(const struct shape *shape);

/* Returns the number of multiply-adds in the direct algorithm, including those with padding. */
double layer_count_multiply_adds(const struct layer_spec *layer);

/* Writes `layer` as one line of JSON to `text`, whose capacity is `size` bytes. */
void layer_describe(const struct layer_spec *layer, char *text, size_t size);

#endif
