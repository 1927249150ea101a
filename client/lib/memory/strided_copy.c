#include "client/lib/memory/strided_copy.h"

#include <stdlib.h>
#include <string.h>

/* Writes to `order` the axes that are neither broadcast nor of size 1, by increasing stride, and
 * returns their count. */
static int sort_axes_by_stride(const struct tensor_desc *array, int *order)
{
    int count = 0;
    for (int axis = array->rank - 1; axis >= 0; axis--) {
        if (array->shape[axis] == 1 || !array->strides[axis])
            continue;
        int position = count++;
        for (; position > 0 &&
               llabs(array->strides[order[position - 1]]) > llabs(array->strides[axis]);
             position--)
            order[position] = order[position - 1];
        order[position] = axis;
    }
    return count;
}

void compute_compact_layout(const struct tensor_desc *array, struct compact_layout *layout)
{
    int order[MAX_RANK], count = sort_axes_by_stride(array, order);
    layout->array = *array;
    int64_t element_count = 1;
    for (int i = 0; i < count; i++) {
        layout->array.strides[order[i]] = element_count;
        element_count *= array->shape[order[i]];
    }
    layout->bytes = element_count * dtype_get_size(array->dtype);
    layout->first_offset = 0;

    /* Overlapping windows are smaller in their original layout. */
    struct span span = tensor_desc_get_span(array);
    layout->is_compact = span.end - span.begin <= layout->bytes;
    if (layout->is_compact)
        *layout = (struct compact_layout){*array, span.end - span.begin, -span.begin, true};
}

/* Steps are in bytes. */
struct loop {
    int64_t count, destination_step, source_step;
};

static inline void copy_elements(char *destination, const char *source, struct loop loop,
                                 size_t element_size)
{
    for (int64_t i = 0; i < loop.count; i++)
        memcpy(destination + i * loop.destination_step, source + i * loop.source_step,
               element_size);
}

static void copy_row(char *destination, const char *source, struct loop loop, int64_t element_size)
{
    if (loop.destination_step == element_size && loop.source_step == element_size)
        memcpy(destination, source, (size_t)(loop.count * element_size));
    else if (element_size == 8)
        copy_elements(destination, source, loop, 8);
    else if (element_size == 4)
        copy_elements(destination, source, loop, 4);
    else if (element_size == 2)
        copy_elements(destination, source, loop, 2);
    else
        copy_elements(destination, source, loop, 1);
}

static void copy_loops(char *destination, const char *source, const struct loop *loops, int level,
                       int64_t element_size)
{
    if (level == 0) {
        copy_row(destination, source, loops[0], element_size);
        return;
    }
    for (int64_t i = 0; i < loops[level].count; i++)
        copy_loops(destination + i * loops[level].destination_step,
                   source + i * loops[level].source_step, loops, level - 1, element_size);
}

void copy_strided_array(char *destination, const struct tensor_desc *destination_array,
                        const char *source, const struct tensor_desc *source_array)
{
    int order[MAX_RANK], count = sort_axes_by_stride(destination_array, order), level = 0;
    int64_t element_size = dtype_get_size(destination_array->dtype);
    struct loop loops[MAX_RANK] = {{1, element_size, element_size}};
    for (int i = 0; i < count; i++) {
        struct loop next = {destination_array->shape[order[i]],
                            destination_array->strides[order[i]] * element_size,
                            source_array->strides[order[i]] * element_size};
        struct loop *last = &loops[level];
        if (i == 0)
            *last = next;
        else if (next.destination_step == last->count * last->destination_step &&
                 next.source_step == last->count * last->source_step)
            last->count *= next.count;
        else
            loops[++level] = next;
    }
    copy_loops(destination, source, loops, level, element_size);
}
