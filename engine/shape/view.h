/* Maps each element of an operand to its memory offset, on the engine's canonical axes. */
#ifndef ENGINE_SHAPE_VIEW_H
#define ENGINE_SHAPE_VIEW_H

#include "engine/shape/tensor_desc.h"

#define AXIS_BLOCK_SIZE 4

/* Strides are in elements. A blocked axis, such as NCHW4's channels, advances by `inner_stride`
 * within each block of AXIS_BLOCK_SIZE and by `stride` between blocks. An axis of size 1 has stride
 * 0. */
struct axis {
    int64_t size, stride, inner_stride, blocked;
};

/* Axes past `rank` are all zero. */
struct view {
    enum dtype dtype;
    int rank;
    struct axis axis[MAX_RANK];
};

/* Returns the offset of `index` on `axis`, in elements. */
static inline int64_t axis_get_offset(const struct axis *axis, int64_t index)
{
    if (axis->blocked)
        return index / AXIS_BLOCK_SIZE * axis->stride +
               index % AXIS_BLOCK_SIZE * axis->inner_stride;
    return index * axis->stride;
}

static inline struct axis make_axis(int64_t size, int64_t stride)
{
    return (struct axis){.size = size, .stride = size > 1 ? stride : 0};
}

/* Returns whether consecutive elements of `axis` are `stride` elements apart. */
static inline bool axis_has_stride(const struct axis *axis, int64_t stride)
{
    return axis->size <= 1 || (!axis->blocked && axis->stride == stride);
}

static inline int64_t ceil_div(int64_t a, int64_t b)
{
    return (a + b - 1) / b;
}

static inline int64_t round_up(int64_t a, int64_t b)
{
    return ceil_div(a, b) * b;
}

static inline int64_t min64(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t max64(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static inline int64_t gcd64(int64_t a, int64_t b)
{
    return b ? gcd64(b, a % b) : a;
}

/* Returns a view with the axes of `array`. A scalar gets one axis, and an absent operand
 * none. */
struct view view_from_tensor_desc(const struct tensor_desc *array);

int64_t view_count_elements(const struct view *view);

/* Returns the bytes that `view` occupies, relative to its first element. */
struct span view_get_span(const struct view *view);

bool view_is_blocked(const struct view *view);

/* Returns a contiguous view of `dtype` with the sizes of `source`, in C order except that axis
 * `innermost` has stride 1. AXIS_C selects channels-last, and -1 plain C order. */
struct view view_make_dense(const struct view *source, enum dtype dtype, int innermost);
bool view_is_dense(const struct view *view, int innermost);

static inline int64_t view_count_bytes(const struct view *view)
{
    return view_count_elements(view) * dtype_get_size(view->dtype);
}

void view_insert_unit_axis(struct view *view, int index);
void view_drop_axis(struct view *view, int index);

/* Merges axes `first` to `last` into `merged`. Returns false if no single stride traverses them in
 * C order. */
bool view_merge_axes(const struct view *view, int first, int last, struct axis *merged);

#endif
