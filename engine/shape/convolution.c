/* Implements the shape rules of convolution, and of deconvolution as convolution with its input and
 * output exchanged. */
#include <string.h>

#include "engine/shape/problem_builder.h"

/* Bounds strides, dilations and padding, so that the offset of any padded position fits 64 bits. */
static constexpr int64_t MAX_GEOMETRY_VALUE = INT64_C(1) << 20;

enum role { ROLE_INPUT, ROLE_FILTER, ROLE_OUTPUT, ROLE_COUNT };

/* The forward input, filter and output of the user's layer. The job computes `result_role` from the
 * other two. */
struct conv_layer {
    bool transposed;
    int spatial_rank;
    enum role result_role;
    struct view view[ROLE_COUNT];
    const char *name[ROLE_COUNT];
    int64_t pad_after[SPATIAL_RANK], output_padding[SPATIAL_RANK];
};

bool expand_per_axis(const char *name, const struct per_axis *parameter, int spatial_rank,
                     int64_t min_value, int64_t *values, struct error *error)
{
    int count = parameter->count, first = SPATIAL_RANK - spatial_rank;
    if (count != 0 && count != 1 && count != spatial_rank)
        return !SET_INVALID_ERROR(
            error, "%s has %d values, but needs 1, or one for each of %d spatial axes", name, count,
            spatial_rank);
    for (int i = 0; i < SPATIAL_RANK; i++) {
        values[i] = i < first || !count ? min_value : parameter->value[count > 1 ? i - first : 0];
        if (values[i] < min_value || values[i] > MAX_GEOMETRY_VALUE)
            return !SET_INVALID_ERROR(error,
                                      "%s is %" PRId64 ", but must be from %" PRId64 " to %" PRId64,
                                      name, values[i], min_value, MAX_GEOMETRY_VALUE);
    }
    return true;
}

static bool read_geometry(struct problem_builder *builder, struct conv_layer *layer)
{
    const struct job_spec *spec = builder->spec;
    struct problem *p = builder->problem;
    struct error *error = builder->error;
    int rank = layer->spatial_rank;
    if (!expand_per_axis("stride", &spec->stride, rank, 1, p->stride, error) ||
        !expand_per_axis("dilation", &spec->dilation, rank, 1, p->dilation, error) ||
        !expand_per_axis("padding", &spec->pad_before, rank, 0, p->pad, error) ||
        !expand_per_axis("padding", &spec->pad_after, rank, 0, layer->pad_after, error) ||
        !expand_per_axis("output_padding", &spec->output_padding, rank, 0, layer->output_padding,
                         error))
        return false;
    for (int i = 0; i < SPATIAL_RANK; i++) {
        int64_t output_padding = layer->output_padding[i];
        if (spec->pad_same && (p->pad[i] || layer->pad_after[i]))
            return FAIL_VALIDATION(builder,
                                   "padding is both \"same\" and (%" PRId64 ", %" PRId64
                                   "), but must be only one of them",
                                   p->pad[i], layer->pad_after[i]);
        if (output_padding && !layer->transposed)
            return FAIL_VALIDATION(builder,
                                   "output_padding is %" PRId64
                                   ", but must be 0: it is only for deconvolution",
                                   output_padding);
        if (output_padding >= max64(p->stride[i], p->dilation[i]))
            return FAIL_VALIDATION(builder,
                                   "output_padding is %" PRId64
                                   ", but must be below the stride (%" PRId64
                                   ") or the dilation (%" PRId64 ")",
                                   output_padding, p->stride[i], p->dilation[i]);
    }
    return true;
}

static bool build_role_view(struct problem_builder *builder, struct conv_layer *layer,
                            enum role role, const struct tensor_desc *array, const char *name)
{
    layer->name[role] = name;
    if (role == ROLE_FILTER)
        return layout_build_filter_view(builder, array, name, layer->spatial_rank,
                                        &layer->view[role]);
    return layout_build_activation_view(builder, array, name, builder->layout, layer->spatial_rank,
                                        &layer->view[role]);
}

static bool build_role_views(struct problem_builder *builder, struct conv_layer *layer)
{
    const struct job_spec *spec = builder->spec;
    enum role roles[] = {layer->result_role == ROLE_INPUT ? ROLE_OUTPUT : ROLE_INPUT,
                         layer->result_role == ROLE_FILTER ? ROLE_OUTPUT : ROLE_FILTER};
    for (int slot = SLOT_A; slot <= SLOT_B; slot++)
        if (!build_role_view(builder, layer, roles[slot], &spec->operand[slot],
                             operation_get_operand_name(spec->operation, slot)))
            return false;
    if (layer->result_role == ROLE_OUTPUT)
        return true;

    const char *name = layer->result_role == ROLE_INPUT ? "x_shape" : "w_shape";
    struct tensor_desc target = {.dtype = builder->out_dtype, .rank = spec->target_rank};
    memcpy(target.shape, spec->target_shape, sizeof target.shape);
    return !tensor_desc_make_dense(&target, name, builder->error) &&
           build_role_view(builder, layer, layer->result_role, &target, name);
}

/* Computes the output's `size` on canonical spatial axis `i`, and the padding if that is "same". */
static bool compute_output_size(struct problem_builder *builder, const struct conv_layer *layer,
                                int i, int64_t *size)
{
    struct problem *p = builder->problem;
    int axis = i - (SPATIAL_RANK - layer->spatial_rank);
    int64_t input = layer->view[ROLE_INPUT].axis[AXIS_D + i].size;
    int64_t tap_count = layer->view[ROLE_FILTER].axis[FILTER_D + i].size;
    int64_t extent = (tap_count - 1) * p->dilation[i] + 1,
            padding = p->pad[i] + layer->pad_after[i];
    int64_t uncropped_size = (input - 1) * p->stride[i] + extent + layer->output_padding[i];
    if (!tap_count || extent > MAX_ELEMENTS)
        return FAIL_VALIDATION(builder,
                               "%s spans %" PRId64
                               " elements on spatial axis %d, but must span from 1 to 2^40",
                               layer->name[ROLE_FILTER], tap_count ? extent : 0, axis);

    if (builder->spec->pad_same) {
        *size = layer->transposed ? input * p->stride[i] : ceil_div(input, p->stride[i]);
        padding = layer->transposed ? uncropped_size - *size
                                    : (*size - 1) * p->stride[i] + extent - input;
        p->pad[i] = max64(padding, 0) / 2;
        return p->pad[i] <= MAX_GEOMETRY_VALUE ||
               FAIL_VALIDATION(builder,
                               "padding \"same\" resolves to %" PRId64
                               " on spatial axis %d; the limit is %" PRId64,
                               p->pad[i], axis, MAX_GEOMETRY_VALUE);
    }
    if (layer->transposed) {
        *size = uncropped_size - padding;
        return (input && *size > 0) ||
               FAIL_VALIDATION(
                   builder,
                   "on spatial axis %d, %s has size %" PRId64 " and the total padding is %" PRId64
                   ", which leaves no output; the size must be at least 1 and the padding less "
                   "than %" PRId64,
                   axis, layer->name[ROLE_INPUT], input, padding, max64(uncropped_size, 1));
    }
    *size = (input + padding - extent) / p->stride[i] + 1;
    return input + padding >= extent ||
           FAIL_VALIDATION(builder,
                           "on spatial axis %d, %s spans %" PRId64
                           " elements, but %s has only %" PRId64 " including its padding",
                           axis, layer->name[ROLE_FILTER], extent, layer->name[ROLE_INPUT],
                           input + padding);
}

static bool compute_output_shape(struct problem_builder *builder, const struct conv_layer *layer,
                                 struct view *output)
{
    const struct view *input = &layer->view[ROLE_INPUT];
    const struct axis *filter = layer->view[ROLE_FILTER].axis;
    int64_t groups = filter[FILTER_G].size;
    int64_t inputs_per_group = filter[layer->transposed ? FILTER_O : FILTER_I].size;
    int64_t outputs_per_group = filter[layer->transposed ? FILTER_I : FILTER_O].size;
    if (input->axis[AXIS_C].size != groups * inputs_per_group)
        return FAIL_VALIDATION(builder,
                               "%s has %" PRId64 " channels, but %s takes %" PRId64 " (%" PRId64
                               " for each of %" PRId64 " groups)",
                               layer->name[ROLE_INPUT], input->axis[AXIS_C].size,
                               layer->name[ROLE_FILTER], groups * inputs_per_group,
                               inputs_per_group, groups);
    *output = *input;
    output->axis[AXIS_C].size = groups * outputs_per_group;
    for (int i = 0; i < SPATIAL_RANK; i++)
        if (!compute_output_size(builder, layer, i, &output->axis[AXIS_D + i].size))
            return false;
    return true;
}

static bool check_gradient_shape(struct problem_builder *builder, const struct conv_layer *layer,
                                 const struct view *output)
{
    static const char *const axis_names[] = {"batch size", "channel count", "depth", "height",
                                             "width"};
    const struct problem *p = builder->problem;
    /* A deconvolution's dy implies the output padding, so a range of sizes is valid. */
    bool infers_output_padding =
        layer->transposed && !builder->spec->output_padding.count && !builder->spec->pad_same;
    for (int i = 0; i < ACTIVATION_RANK; i++) {
        int64_t size = layer->view[ROLE_OUTPUT].axis[i].size, min_size = output->axis[i].size;
        int64_t max_output_padding = infers_output_padding && i >= AXIS_D
                                         ? max64(p->stride[i - AXIS_D], p->dilation[i - AXIS_D]) - 1
                                         : 0;
        if (size < min_size || size > min_size + max_output_padding)
            return FAIL_VALIDATION(
                builder, "dy has a %s of %" PRId64 ", but %s and %s require %s%" PRId64,
                axis_names[i], size, layer->name[ROLE_INPUT], layer->name[ROLE_FILTER],
                size > min_size && max_output_padding ? "at most "
                : max_output_padding                  ? "at least "
                                                      : "",
                size > min_size ? min_size + max_output_padding : min_size);
    }
    return true;
}

static bool build_output(struct problem_builder *builder, struct conv_layer *layer)
{
    const struct job_spec *spec = builder->spec;
    if (layer->result_role != ROLE_FILTER)
        return layout_build_activation_result(builder, &layer->view[layer->result_role],
                                              layer->spatial_rank);
    return build_result(builder, spec->target_rank, spec->target_shape) &&
           layout_build_filter_view(builder, builder->result, "out", layer->spatial_rank,
                                    &builder->problem->view[SLOT_OUT]);
}

/* Sets the operation and the inputs of `p`. Deconvolution exchanges the roles of x and y. */
static void assign_slots(struct problem *p, const struct conv_layer *layer)
{
    enum role x = layer->transposed ? ROLE_OUTPUT : ROLE_INPUT;
    enum role y = layer->transposed ? ROLE_INPUT : ROLE_OUTPUT;
    p->op = layer->result_role == y   ? OP_FORWARD
            : layer->result_role == x ? OP_BACKWARD_DATA
                                      : OP_BACKWARD_FILTER;
    p->view[SLOT_A] = layer->view[p->op == OP_BACKWARD_DATA ? y : x];
    p->view[SLOT_B] = layer->view[p->op == OP_BACKWARD_FILTER ? y : ROLE_FILTER];
    p->swaps_operands = layer->transposed && p->op == OP_BACKWARD_FILTER;
}

bool build_convolution(struct problem_builder *builder)
{
    static const enum role result_roles[] = {ROLE_OUTPUT, ROLE_INPUT, ROLE_FILTER};
    const struct job_spec *spec = builder->spec;
    struct conv_layer layer = {.transposed = spec->operation >= OPERATION_DECONV,
                               .result_role = result_roles[spec->operation % 3]};
    if (spec->groups < 1 || spec->groups > MAX_ELEMENTS)
        return FAIL_VALIDATION(builder, "groups is %" PRId64 ", but must be from 1 to 2^40",
                               spec->groups);
    struct view output;
    if (!layout_infer_spatial_rank(builder, 1, &layer.spatial_rank) ||
        !read_geometry(builder, &layer) || !build_role_views(builder, &layer) ||
        !compute_output_shape(builder, &layer, &output))
        return false;
    if (layer.result_role == ROLE_OUTPUT)
        layer.view[ROLE_OUTPUT] = output;
    else if (!check_gradient_shape(builder, &layer, &output))
        return false;
    assign_slots(builder->problem, &layer);
    return build_output(builder, &layer);
}
