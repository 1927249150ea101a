/* Implements the checks that all operations share, and the shape rules of copy and
 * bias_backward. */
#include <math.h>
#include <string.h>

#include "engine/shape/problem_builder.h"

/* Bounds the work of one job, because broadcast operands can describe any amount in a few bytes. */
static constexpr double MAX_MULTIPLY_ADDS = 0x1p50;
static constexpr int64_t MAX_REDUCTION_SIZE = INT64_C(1) << 32;

static const struct {
    const char *name, *a, *b;
    bool supports_epilogue, supports_integers;
} operations[OPERATION_COUNT] = {
    [OPERATION_CONV] = {"conv", "x", "w", true, true},
    [OPERATION_CONV_BACKWARD_DATA] = {"conv_backward_data", "dy", "w", false, false},
    [OPERATION_CONV_BACKWARD_FILTER] = {"conv_backward_filter", "x", "dy", false, false},
    [OPERATION_DECONV] = {"deconv", "x", "w", true, false},
    [OPERATION_DECONV_BACKWARD_DATA] = {"deconv_backward_data", "dy", "w", false, false},
    [OPERATION_DECONV_BACKWARD_FILTER] = {"deconv_backward_filter", "x", "dy", false, false},
    [OPERATION_BIAS_BACKWARD] = {"bias_backward", "dy", nullptr, false, false},
    [OPERATION_MATMUL] = {"matmul", "a", "b", true, true},
    [OPERATION_COPY] = {"copy", "x", nullptr, false, true},
};

const char *operation_get_operand_name(enum operation operation, enum slot slot)
{
    static const char *const names[SLOT_COUNT] = {"the first operand", "the second operand", "bias",
                                                  "residual", "out"};
    if ((unsigned)operation >= OPERATION_COUNT || slot > SLOT_B)
        return names[slot];
    const char *name = slot == SLOT_A ? operations[operation].a : operations[operation].b;
    return name ? name : names[slot];
}

bool check_expected_shape(struct problem_builder *builder, const struct tensor_desc *array,
                          const char *name, int rank, const int64_t *shape)
{
    return (array->rank == rank && !memcmp(array->shape, shape, (size_t)rank * sizeof *shape)) ||
           FAIL_VALIDATION(builder, "%s has shape %s, but needs %s", name,
                           tensor_desc_format_shape(array).text, format_shape(rank, shape).text);
}

bool build_result(struct problem_builder *builder, int rank, const int64_t *shape)
{
    const struct tensor_desc *out = &builder->spec->operand[SLOT_OUT];
    if (out->dtype != DTYPE_NONE) {
        *builder->result = *out;
        return check_expected_shape(builder, out, "out", rank, shape) &&
               (!tensor_desc_may_overlap_itself(out) ||
                FAIL_VALIDATION(builder,
                                "out has shape %s and strides %s, so its elements may overlap",
                                tensor_desc_format_shape(out).text,
                                format_shape(out->rank, out->strides).text));
    }
    *builder->result = (struct tensor_desc){.dtype = builder->out_dtype, .rank = rank};
    memcpy(builder->result->shape, shape, (size_t)rank * sizeof *shape);
    return !tensor_desc_make_dense(builder->result, "the result", builder->error);
}

bool check_enum_range(const char *name, int value, int count, struct error *error)
{
    if (value >= 0 && value < count)
        return true;
    error_set(error, CONVD_INVALID_ARGUMENT, "invalid %s value %d: expected 0 to %d", name, value,
              count - 1);
    return false;
}

static bool check_enums(struct problem_builder *builder)
{
    const struct job_spec *spec = builder->spec;
    struct error *error = builder->error;
    return check_enum_range("operation", (int)spec->operation, OPERATION_COUNT, error) &&
           check_enum_range("layout", (int)spec->layout, LAYOUT_ANY, error) &&
           check_enum_range("out_layout", (int)spec->out_layout, LAYOUT_COUNT, error) &&
           check_enum_range("filter_layout", (int)spec->filter_layout, FILTER_LAYOUT_COUNT,
                            error) &&
           check_enum_range("out_dtype", (int)spec->out_dtype, DTYPE_COUNT, error) &&
           check_enum_range("activation", (int)spec->activation.kind, ACTIVATION_COUNT, error);
}

static bool check_operands(struct problem_builder *builder)
{
    const struct job_spec *spec = builder->spec;
    bool supports_epilogue = operations[spec->operation].supports_epilogue;
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        const char *name = operation_get_operand_name(spec->operation, slot);
        bool is_required = slot == SLOT_A || (slot == SLOT_B && operations[spec->operation].b);
        if (spec->operand[slot].dtype == DTYPE_NONE) {
            if (is_required)
                return FAIL_VALIDATION(builder, "the operation needs %s, but it is missing", name);
        } else if (!is_required && slot != SLOT_OUT && (slot == SLOT_B || !supports_epilogue)) {
            return FAIL_VALIDATION(builder, "%s is set, but the operation does not take it", name);
        } else if (tensor_desc_check(&spec->operand[slot], name, builder->error)) {
            return false;
        }
    }
    return supports_epilogue || !spec->activation.kind ||
           FAIL_VALIDATION(builder, "activation is set, but the operation takes no activation");
}

static bool supports_output_type(enum operation operation, enum dtype in, enum dtype out)
{
    if (operation == OPERATION_COPY)
        return in == out || (in <= DTYPE_BF16 && out <= DTYPE_BF16);
    return in == DTYPE_I8 ? out == DTYPE_I32 || out == DTYPE_I16 : out == in || out == DTYPE_F32;
}

/* Describes the output types that supports_output_type accepts. */
static const char *describe_output_types(enum operation operation, enum dtype in)
{
    if (operation == OPERATION_COPY)
        return in > DTYPE_BF16 ? "the same type" : "float32, float16 or bfloat16";
    return in == DTYPE_I8    ? "int32 or int16"
           : in == DTYPE_F32 ? "float32"
                             : "the same type or float32";
}

static bool check_types(struct problem_builder *builder)
{
    const struct job_spec *spec = builder->spec;
    const char *a = operations[spec->operation].a;
    enum dtype in = spec->operand[SLOT_A].dtype, b = spec->operand[SLOT_B].dtype;
    bool is_copy = spec->operation == OPERATION_COPY;
    if (b != DTYPE_NONE && b != in)
        return FAIL_VALIDATION(
            builder, "%s is %s, but %s is %s; their types must be equal", a, dtype_get_name(in),
            operation_get_operand_name(spec->operation, SLOT_B), dtype_get_name(b));
    if (in > DTYPE_I8 && !is_copy)
        return FAIL_VALIDATION(builder, "%s is %s, but must be float32, float16, bfloat16 or int8",
                               a, dtype_get_name(in));
    if (in == DTYPE_I8 && !operations[spec->operation].supports_integers)
        return FAIL_VALIDATION(builder,
                               "%s is int8, but must have a floating-point type: float32, float16 "
                               "or bfloat16; only conv and matmul support int8",
                               a);

    enum dtype out = spec->out_dtype ? spec->out_dtype : spec->operand[SLOT_OUT].dtype;
    builder->out_dtype = out ? out : in == DTYPE_I8 && !is_copy ? DTYPE_I32 : in;
    if (!supports_output_type(spec->operation, in, builder->out_dtype))
        return FAIL_VALIDATION(builder, "%s is %s, so the result cannot be %s: expected %s%s", a,
                               dtype_get_name(in), dtype_get_name(out),
                               describe_output_types(spec->operation, in),
                               spec->out_dtype ? " as out_dtype" : "");
    for (int slot = SLOT_BIAS; slot <= SLOT_OUT; slot++) {
        enum dtype dtype = spec->operand[slot].dtype;
        if (dtype != DTYPE_NONE && dtype != builder->out_dtype)
            return FAIL_VALIDATION(builder,
                                   "%s is %s, but the result is %s; their types must be equal",
                                   operation_get_operand_name(spec->operation, slot),
                                   dtype_get_name(dtype), dtype_get_name(builder->out_dtype));
    }
    return true;
}

static bool is_integer(float value)
{
    return fabsf(value) >= 0x1p23F || value == (float)(int32_t)value;
}

bool check_activation_parameters(const struct activation *activation, struct error *error)
{
    if (activation->kind == ACTIVATION_CLAMP && !(activation->alpha <= activation->beta))
        return !SET_INVALID_ERROR(
            error, "activation clamp has the bounds %g and %g, but needs low <= high",
            activation->alpha, activation->beta);
    if (activation->kind == ACTIVATION_LEAKY_RELU && !isfinite(activation->alpha))
        return !SET_INVALID_ERROR(error,
                                  "activation leaky_relu has the slope %g, but needs a finite one",
                                  activation->alpha);
    return true;
}

static bool read_activation(struct problem_builder *builder)
{
    struct activation requested = builder->spec->activation;
    bool is_clamp = requested.kind == ACTIVATION_CLAMP,
         is_leaky_relu = requested.kind == ACTIVATION_LEAKY_RELU;
    if (!check_activation_parameters(&requested, builder->error))
        return false;
    if (dtype_is_integer(builder->out_dtype)) {
        float limit = builder->out_dtype == DTYPE_I16 ? 0x1p15F : 0x1p31F;
        if (requested.kind > ACTIVATION_CLAMP ||
            (is_clamp && !(is_integer(requested.alpha) && is_integer(requested.beta))))
            return FAIL_VALIDATION(builder, "an integer result supports only the activations relu, "
                                            "and clamp with integer bounds");
        if (is_clamp && (requested.alpha >= limit || requested.beta < -limit))
            return FAIL_VALIDATION(builder,
                                   "activation clamp has the bounds %g and %g, but the result's "
                                   "type, %s, has no value in that range",
                                   requested.alpha, requested.beta,
                                   dtype_get_name(builder->out_dtype));
    }
    builder->problem->activation =
        (struct activation){requested.kind, is_clamp || is_leaky_relu ? requested.alpha : 0,
                            is_clamp ? requested.beta : 0};
    return true;
}

static bool build_bias_view(struct problem_builder *builder)
{
    const struct tensor_desc *bias = &builder->spec->operand[SLOT_BIAS];
    struct problem *p = builder->problem;
    if (bias->dtype == DTYPE_NONE)
        return true;
    const struct view *out = &p->view[SLOT_OUT];
    int channel_axis = problem_get_channel_axis(p);
    if (!check_expected_shape(builder, bias, "bias", 1, &out->axis[channel_axis].size))
        return false;
    p->view[SLOT_BIAS] = (struct view){.dtype = bias->dtype, .rank = out->rank};
    for (int i = 0; i < out->rank; i++)
        p->view[SLOT_BIAS].axis[i] =
            make_axis(out->axis[i].size, i == channel_axis ? bias->strides[0] : 0);
    return true;
}

static bool build_first_operand_view(struct problem_builder *builder, int *spatial_rank)
{
    const struct job_spec *spec = builder->spec;
    return layout_infer_spatial_rank(builder, 0, spatial_rank) &&
           layout_build_activation_view(builder, &spec->operand[SLOT_A],
                                        operations[spec->operation].a, builder->layout,
                                        *spatial_rank, &builder->problem->view[SLOT_A]);
}

static bool build_bias_backward(struct problem_builder *builder)
{
    struct problem *p = builder->problem;
    int spatial_rank;
    p->op = OP_BIAS_BACKWARD;
    if (!build_first_operand_view(builder, &spatial_rank) ||
        !build_result(builder, 1, &p->view[SLOT_A].axis[AXIS_C].size))
        return false;
    p->view[SLOT_OUT] = view_from_tensor_desc(builder->result);
    return true;
}

static bool build_typed_copy(struct problem_builder *builder)
{
    const struct tensor_desc *x = &builder->spec->operand[SLOT_A];
    struct problem *p = builder->problem;
    int spatial_rank;
    p->op = OP_COPY;
    if (x->any_layout || builder->spec->operand[SLOT_OUT].any_layout ||
        builder->out_layout != builder->layout)
        return build_first_operand_view(builder, &spatial_rank) &&
               layout_build_activation_result(builder, &p->view[SLOT_A], spatial_rank);
    if (!build_result(builder, x->rank, x->shape))
        return false;
    p->view[SLOT_A] = view_from_tensor_desc(x);
    p->view[SLOT_OUT] = view_from_tensor_desc(builder->result);
    return true;
}

/* Merges two adjacent axes of the copy `p`, or returns false if no pair allows it. */
static bool merge_two_axes(struct problem *p)
{
    struct view *from = &p->view[SLOT_A], *to = &p->view[SLOT_OUT];
    struct axis merged_from, merged_to;
    for (int i = 0; i + 1 < to->rank; i++) {
        if (!view_merge_axes(from, i, i + 1, &merged_from) ||
            !view_merge_axes(to, i, i + 1, &merged_to))
            continue;
        from->axis[i] = merged_from;
        to->axis[i] = merged_to;
        view_drop_axis(from, i + 1);
        view_drop_axis(to, i + 1);
        return true;
    }
    return false;
}

/* Kernels copy uint8 and bool as int8, and an 8-byte element as two of int32. */
static bool build_copy(struct problem_builder *builder)
{
    struct problem *p = builder->problem;
    const enum dtype dtype = builder->out_dtype;
    const bool is_wide = dtype_get_size(dtype) == 8;
    if (!build_typed_copy(builder))
        return false;
    if (is_wide && p->view[SLOT_OUT].rank == MAX_RANK && !merge_two_axes(p))
        return FAIL_VALIDATION(builder,
                               "x is %s with %d axes, so two adjacent ones must be contiguous",
                               dtype_get_name(dtype), MAX_RANK);
    for (int slot = SLOT_A; dtype > DTYPE_I32 && slot <= SLOT_OUT; slot += SLOT_OUT) {
        struct view *view = &p->view[slot];
        view->dtype = is_wide ? DTYPE_I32 : DTYPE_I8;
        for (int i = 0; is_wide && i < view->rank; i++) {
            view->axis[i].stride *= 2;
            view->axis[i].inner_stride *= 2;
        }
        if (is_wide)
            view->axis[view->rank++] = make_axis(2, 1);
    }
    return true;
}

static bool check_work_limits(struct problem_builder *builder)
{
    const struct problem *p = builder->problem;
    if (problem_get_reduction_size(p) > MAX_REDUCTION_SIZE)
        return FAIL_VALIDATION(builder,
                               "each output is a sum of %" PRId64 " products; the limit is 2^32",
                               problem_get_reduction_size(p));
    return problem_count_multiply_adds(p) <= MAX_MULTIPLY_ADDS ||
           FAIL_VALIDATION(builder, "the job has %g multiply-adds; the limit is 2^50",
                           problem_count_multiply_adds(p));
}

enum convd_error problem_from_layer_spec(const struct job_spec *spec, struct problem *problem,
                                         struct tensor_desc *result, struct error *error)
{
    struct problem_builder builder = {
        .spec = spec, .problem = problem, .result = result, .error = error};
    builder.layout = spec->layout ? spec->layout : LAYOUT_NCHW;
    builder.out_layout = spec->out_layout ? spec->out_layout : builder.layout;
    bool (*build)(struct problem_builder *) = spec->operation == OPERATION_MATMUL ? build_matmul
                                              : spec->operation == OPERATION_COPY ? build_copy
                                              : spec->operation == OPERATION_BIAS_BACKWARD
                                                  ? build_bias_backward
                                                  : build_convolution;
    memset(problem, 0, sizeof *problem);
    if (!check_enums(&builder) || !check_operands(&builder) || !check_types(&builder) ||
        !read_activation(&builder) || !build(&builder) || !build_bias_view(&builder) ||
        !check_work_limits(&builder))
        return error->code;
    problem->constant_b = spec->resident_b && problem_has_operand(problem, SLOT_B) &&
                          problem->op != OP_BACKWARD_FILTER;
    return CONVD_OK;
}

enum convd_error problem_from_spec(const struct job_spec *spec, struct problem *problem,
                                   struct tensor_desc *result, struct error *error)
{
    enum convd_error status = problem_from_layer_spec(spec, problem, result, error);
    if (status == CONVD_OK || (unsigned)spec->operation >= OPERATION_COUNT)
        return status;
    const struct error cause = *error;
    return error_set(error, status, "%s: %s", operations[spec->operation].name, cause.message);
}
