/* Translates a view of one array to the corresponding view of another. */
#include <stdlib.h>

#include "engine/graph/passes/fuse_layers.h"

/* Consecutive axes that one stride traverses in the source, and another in its companion. */
struct axis_group {
    int64_t size, source_stride, companion_stride;
    int64_t min_index, max_index; /* that the view reaches */
};

/* Fills `groups`, innermost first in `source`. Returns their count, or -1 unless the strides of
 * `source` are positive. */
static int group_axes(const struct tensor_desc *source, const struct tensor_desc *companion,
                      struct axis_group *groups)
{
    int axis_count = 0, group_count = 0;
    for (int axis = 0; axis < source->rank; axis++) {
        if (source->shape[axis] == 1)
            continue;
        if (source->strides[axis] <= 0)
            return -1;
        int i = axis_count++;
        for (; i > 0 && groups[i - 1].source_stride > source->strides[axis]; i--)
            groups[i] = groups[i - 1];
        groups[i] = (struct axis_group){.size = source->shape[axis],
                                        .source_stride = source->strides[axis],
                                        .companion_stride = companion->strides[axis]};
    }
    for (int i = 0; i < axis_count; i++) {
        struct axis_group *inner = &groups[group_count ? group_count - 1 : 0];
        if (group_count && groups[i].source_stride == inner->source_stride * inner->size &&
            groups[i].companion_stride == inner->companion_stride * inner->size)
            inner->size *= groups[i].size;
        else
            groups[group_count++] = groups[i];
    }
    return group_count;
}

bool translate_view(const struct value *source, const struct value *companion,
                    const struct value *view, struct value *result)
{
    struct axis_group groups[MAX_RANK];
    const int group_count = group_axes(&source->array, &companion->array, groups);
    int64_t offset = view->offset - source->offset;
    if (group_count < 0 || offset < 0)
        return false;
    *result = (struct value){view->array, companion->buffer, companion->offset, NO_NODE};
    result->array.dtype = companion->array.dtype;
    for (int i = group_count - 1; i >= 0; offset %= groups[i--].source_stride) {
        groups[i].min_index = groups[i].max_index = offset / groups[i].source_stride;
        if (groups[i].max_index >= groups[i].size)
            return false;
        result->offset += groups[i].min_index * groups[i].companion_stride;
    }
    /* Each axis of the view must stay within one group. */
    for (int axis = 0; axis < view->array.rank; axis++) {
        const int64_t size = view->array.shape[axis], stride = view->array.strides[axis];
        result->array.strides[axis] = 0;
        if (size == 1 || !stride)
            continue;
        int i = group_count - 1;
        while (i >= 0 && groups[i].source_stride > llabs(stride))
            i--;
        if (i < 0 || stride % groups[i].source_stride)
            return false;
        struct axis_group *group = &groups[i];
        const int64_t step = stride / group->source_stride;
        *(step < 0 ? &group->min_index : &group->max_index) += step * (size - 1);
        if (group->min_index < 0 || group->max_index >= group->size)
            return false;
        result->array.strides[axis] = step * group->companion_stride;
    }
    return !offset;
}
