/* Converts operands in the users' layouts to views on the canonical axes, and builds results in
 * those layouts. */
#include <stdckdint.h>

#include "engine/shape/problem_builder.h"

static const char *const layout_names[LAYOUT_COUNT] = {"", "nchw", "nhwc", "nchw4", "any"};

static struct axis get_plain_axis(const struct tensor_desc *array, int index)
{
    return make_axis(array->shape[index], array->strides[index]);
}

/* Combines axes `outer` and `inner` of `array`. The result is unblocked if one stride covers
 * both. */
static struct axis get_blocked_axis(const struct tensor_desc *array, int outer, int inner)
{
    int64_t size = array->shape[outer] * AXIS_BLOCK_SIZE, inner_stride = array->strides[inner];
    if (size <= AXIS_BLOCK_SIZE || array->strides[outer] == inner_stride * AXIS_BLOCK_SIZE)
        return make_axis(size, inner_stride);
    return (struct axis){size, array->strides[outer], inner_stride, 1};
}

static void set_spatial_axes(const struct tensor_desc *array, int first, int count,
                             struct view *view)
{
    for (int i = 1; i <= SPATIAL_RANK; i++)
        view->axis[view->rank - i] =
            i <= count ? get_plain_axis(array, first + count - i) : make_axis(1, 0);
}

static enum layout get_effective_layout(const struct tensor_desc *array, enum layout layout)
{
    return array->any_layout || layout == LAYOUT_ANY ? LAYOUT_NCHW : layout;
}

static int get_spatial_rank(const struct tensor_desc *array, enum layout layout)
{
    return array->rank - (get_effective_layout(array, layout) == LAYOUT_NCHW4 ? 3 : 2);
}

bool layout_infer_spatial_rank(struct problem_builder *builder, int min_rank, int *spatial_rank)
{
    const struct tensor_desc *array = &builder->spec->operand[SLOT_A];
    *spatial_rank = get_spatial_rank(array, builder->layout);
    int other_axis_count = array->rank - *spatial_rank;
    return (*spatial_rank >= min_rank && *spatial_rank <= SPATIAL_RANK) ||
           FAIL_VALIDATION(
               builder,
               "%s has %d axes, but layout %s needs %d to %d, including batch and channels",
               operation_get_operand_name(builder->spec->operation, SLOT_A), array->rank,
               layout_names[builder->layout], other_axis_count + min_rank,
               other_axis_count + SPATIAL_RANK);
}

bool layout_build_activation_view(struct problem_builder *builder, const struct tensor_desc *array,
                                  const char *name, enum layout layout, int spatial_rank,
                                  struct view *view)
{
    layout = get_effective_layout(array, layout);
    int last = array->rank - 1, missing_axis_count = spatial_rank - get_spatial_rank(array, layout);
    if (missing_axis_count)
        return FAIL_VALIDATION(
            builder, "%s has %d axes, but needs %d for %d spatial axes in layout %s", name,
            array->rank, array->rank + missing_axis_count, spatial_rank, layout_names[layout]);
    if (layout == LAYOUT_NCHW4 && array->shape[last] != AXIS_BLOCK_SIZE)
        return FAIL_VALIDATION(builder,
                               "the last axis of %s has size %" PRId64 ", but layout nchw4 needs 4",
                               name, array->shape[last]);

    *view = (struct view){.dtype = array->dtype, .rank = ACTIVATION_RANK};
    view->axis[AXIS_N] = get_plain_axis(array, 0);
    view->axis[AXIS_C] = layout == LAYOUT_NCHW4
                             ? get_blocked_axis(array, 1, last)
                             : get_plain_axis(array, layout == LAYOUT_NHWC ? last : 1);
    set_spatial_axes(array, layout == LAYOUT_NHWC ? 1 : 2, spatial_rank, view);
    return true;
}

/* Splits the O axis of the filter `view` into its G and O axes. */
static bool split_groups(struct problem_builder *builder, const char *name, struct view *view)
{
    int64_t groups = builder->spec->groups;
    struct axis all_filters = view->axis[FILTER_O];
    if (all_filters.size % groups)
        return FAIL_VALIDATION(
            builder, "groups is %" PRId64 ", which does not divide the %" PRId64 " filters in %s",
            groups, all_filters.size, name);
    int64_t filters_per_group = all_filters.size / groups, channel_count;
    if (ckd_mul(&channel_count, groups, view->axis[FILTER_I].size) || channel_count > MAX_ELEMENTS)
        return FAIL_VALIDATION(builder,
                               "groups is %" PRId64 " and %s has %" PRId64
                               " channels per group, which exceeds the limit of 2^40 channels",
                               groups, name, view->axis[FILTER_I].size);
    if (all_filters.blocked && filters_per_group % AXIS_BLOCK_SIZE)
        return FAIL_VALIDATION(builder,
                               "%s has %" PRId64
                               " filters per group, but a blocked filter needs a multiple of 4",
                               name, filters_per_group);
    view->axis[FILTER_G] = make_axis(groups, axis_get_offset(&all_filters, filters_per_group));
    view->axis[FILTER_O].size = filters_per_group;
    if (filters_per_group <= AXIS_BLOCK_SIZE)
        view->axis[FILTER_O] = make_axis(filters_per_group, axis_get_offset(&all_filters, 1));
    return true;
}

static bool build_blocked_filter_view(struct problem_builder *builder,
                                      const struct tensor_desc *array, const char *name,
                                      int spatial_rank, struct view *view)
{
    const int64_t *shape = array->shape;
    int last = array->rank - 1;
    if (shape[last] == AXIS_BLOCK_SIZE && shape[1] == 1 && shape[2] == 1 &&
        shape[0] * AXIS_BLOCK_SIZE == builder->spec->groups) {
        view->axis[FILTER_G] = get_blocked_axis(array, 0, last);
        view->axis[FILTER_O] = view->axis[FILTER_I] = make_axis(1, 0);
        set_spatial_axes(array, 3, spatial_rank, view);
        return true;
    }
    if (shape[last] != AXIS_BLOCK_SIZE || shape[last - 1] != AXIS_BLOCK_SIZE)
        return FAIL_VALIDATION(
            builder,
            "%s has shape %s and groups is %" PRId64
            ", but a blocked filter is [groups/4, 1, 1, ..., 4] or [O/4, I/4, ..., 4, 4]",
            name, tensor_desc_format_shape(array).text, builder->spec->groups);
    view->axis[FILTER_O] = get_blocked_axis(array, 0, last);
    view->axis[FILTER_I] = get_blocked_axis(array, 1, last - 1);
    set_spatial_axes(array, 2, spatial_rank, view);
    return split_groups(builder, name, view);
}

bool layout_build_filter_view(struct problem_builder *builder, const struct tensor_desc *array,
                              const char *name, int spatial_rank, struct view *view)
{
    enum filter_layout layout = builder->spec->filter_layout;
    if (layout == FILTER_LAYOUT_OIHW && builder->layout == LAYOUT_NCHW4 &&
        array->rank == spatial_rank + 4)
        layout = FILTER_LAYOUT_BLOCKED4;
    int rank = spatial_rank + (layout == FILTER_LAYOUT_BLOCKED4 ? 4 : 2);
    if (array->rank != rank)
        return FAIL_VALIDATION(builder, "%s has %d axes, but needs %d for %d spatial axes%s", name,
                               array->rank, rank, spatial_rank,
                               array->rank == rank + 1 ? "; a single image needs a batch axis of 1"
                                                       : "");

    *view = (struct view){.dtype = array->dtype, .rank = FILTER_RANK};
    if (layout == FILTER_LAYOUT_BLOCKED4)
        return build_blocked_filter_view(builder, array, name, spatial_rank, view);
    const struct {
        int o, i, spatial;
    } axis_indices[] = {[FILTER_LAYOUT_OIHW] = {0, 1, 2},
                        [FILTER_LAYOUT_OHWI] = {0, rank - 1, 1},
                        [FILTER_LAYOUT_HWIO] = {rank - 1, rank - 2, 0}};
    view->axis[FILTER_O] = get_plain_axis(array, axis_indices[layout].o);
    view->axis[FILTER_I] = get_plain_axis(array, axis_indices[layout].i);
    set_spatial_axes(array, axis_indices[layout].spatial, spatial_rank, view);
    return split_groups(builder, name, view);
}

static void set_any_layout_strides(struct tensor_desc *array)
{
    int64_t stride = max64(array->shape[1], 1);
    array->strides[1] = 1;
    for (int i = array->rank - 1; i >= 0; i--) {
        if (i == 1)
            continue;
        array->strides[i] = stride;
        stride *= max64(array->shape[i], 1);
    }
    array->any_layout = true;
}

/* Writes to `shape` the sizes of `sizes` in `layout`, and returns the rank. */
static int get_activation_shape(const struct view *sizes, enum layout layout, int spatial_rank,
                                int64_t *shape)
{
    int64_t channel_count = sizes->axis[AXIS_C].size;
    int rank = 0;
    shape[rank++] = sizes->axis[AXIS_N].size;
    if (layout != LAYOUT_NHWC)
        shape[rank++] = layout == LAYOUT_NCHW4 ? channel_count / AXIS_BLOCK_SIZE : channel_count;
    for (int i = ACTIVATION_RANK - spatial_rank; i < ACTIVATION_RANK; i++)
        shape[rank++] = sizes->axis[i].size;
    if (layout == LAYOUT_NHWC || layout == LAYOUT_NCHW4)
        shape[rank++] = layout == LAYOUT_NHWC ? channel_count : AXIS_BLOCK_SIZE;
    return rank;
}

static bool build_residual_view(struct problem_builder *builder, int spatial_rank)
{
    const struct tensor_desc *residual = &builder->spec->operand[SLOT_RESIDUAL];
    struct view *view = builder->problem->view;
    if (residual->dtype == DTYPE_NONE)
        return true;
    enum layout layout = builder->out_layout == LAYOUT_ANY ? builder->layout : builder->out_layout;
    int64_t shape[MAX_RANK];
    int rank = get_activation_shape(&view[SLOT_OUT], get_effective_layout(residual, layout),
                                    spatial_rank, shape);
    return check_expected_shape(builder, residual, "residual", rank, shape) &&
           layout_build_activation_view(builder, residual, "residual", layout, spatial_rank,
                                        &view[SLOT_RESIDUAL]) &&
           (view[SLOT_RESIDUAL].axis[AXIS_C].size == view[SLOT_OUT].axis[AXIS_C].size ||
            FAIL_VALIDATION(builder,
                            "the result has %" PRId64
                            " channels, but a residual in layout nchw4 needs a multiple of 4",
                            view[SLOT_OUT].axis[AXIS_C].size));
}

bool layout_build_activation_result(struct problem_builder *builder, const struct view *sizes,
                                    int spatial_rank)
{
    const struct tensor_desc *out = &builder->spec->operand[SLOT_OUT];
    bool has_caller_output = out->dtype != DTYPE_NONE;
    enum layout layout =
        has_caller_output ? get_effective_layout(out, builder->out_layout) : builder->out_layout;
    if (layout == LAYOUT_NCHW4 && sizes->axis[AXIS_C].size % AXIS_BLOCK_SIZE)
        return FAIL_VALIDATION(
            builder, "the result has %" PRId64 " channels, but layout nchw4 needs a multiple of 4",
            sizes->axis[AXIS_C].size);
    int64_t shape[MAX_RANK];
    if (!build_result(builder, get_activation_shape(sizes, layout, spatial_rank, shape), shape))
        return false;
    if (layout == LAYOUT_ANY)
        set_any_layout_strides(builder->result);
    return layout_build_activation_view(builder, builder->result, "out", layout, spatial_rank,
                                        &builder->problem->view[SLOT_OUT]) &&
           build_residual_view(builder, spatial_rank);
}
