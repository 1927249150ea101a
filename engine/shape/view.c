#include "engine/shape/view.h"

struct view view_from_tensor_desc(const struct tensor_desc *array)
{
    if (!array->dtype)
        return (struct view){};
    struct view view = {array->dtype, array->rank ? array->rank : 1, {make_axis(1, 0)}};
    for (int i = 0; i < array->rank; i++)
        view.axis[i] = make_axis(array->shape[i], array->strides[i]);
    return view;
}

int64_t view_count_elements(const struct view *view)
{
    int64_t element_count = 1;
    for (int i = 0; i < view->rank; i++)
        element_count *= view->axis[i].size;
    return element_count;
}

struct span view_get_span(const struct view *view)
{
    if (!view_count_elements(view))
        return (struct span){0, 0};
    int64_t size = dtype_get_size(view->dtype);
    struct span span = {0, size};
    for (int i = 0; i < view->rank; i++) {
        const struct axis *axis = &view->axis[i];
        int64_t block_size = axis->blocked ? AXIS_BLOCK_SIZE : 1;
        span_extend(&span, (axis->size - 1) / block_size * axis->stride * size);
        span_extend(&span, (block_size - 1) * axis->inner_stride * size);
    }
    return span;
}

bool view_is_blocked(const struct view *view)
{
    for (int i = 0; i < view->rank; i++)
        if (view->axis[i].blocked)
            return true;
    return false;
}

struct view view_make_dense(const struct view *source, enum dtype dtype, int innermost)
{
    struct view dense = {.dtype = dtype, .rank = source->rank};
    int64_t stride = 1;
    if (innermost >= 0) {
        dense.axis[innermost] = make_axis(source->axis[innermost].size, 1);
        stride = source->axis[innermost].size;
    }
    for (int i = source->rank - 1; i >= 0; i--) {
        if (i == innermost)
            continue;
        dense.axis[i] = make_axis(source->axis[i].size, stride);
        stride *= source->axis[i].size;
    }
    return dense;
}

bool view_is_dense(const struct view *view, int innermost)
{
    struct view dense = view_make_dense(view, view->dtype, innermost);
    for (int i = 0; i < view->rank; i++)
        if (!axis_has_stride(&view->axis[i], dense.axis[i].stride))
            return false;
    return true;
}

void view_insert_unit_axis(struct view *view, int index)
{
    for (int i = view->rank++; i > index; i--)
        view->axis[i] = view->axis[i - 1];
    view->axis[index] = make_axis(1, 0);
}

void view_drop_axis(struct view *view, int index)
{
    view->rank--;
    for (int i = index; i < view->rank; i++)
        view->axis[i] = view->axis[i + 1];
    view->axis[view->rank] = (struct axis){};
}

bool view_merge_axes(const struct view *view, int first, int last, struct axis *merged)
{
    struct axis combined = make_axis(1, 0);
    for (int i = last; i >= first; i--) {
        const struct axis *axis = &view->axis[i];
        if (axis->blocked ||
            (combined.size > 1 && !axis_has_stride(axis, combined.size * combined.stride)))
            return false;
        combined = make_axis(combined.size * axis->size,
                             combined.size > 1 ? combined.stride : axis->stride);
    }
    *merged = combined;
    return true;
}
