#include "engine/cpu/backward_filter/depthwise_3x3_microkernel.h"

#include "engine/cpu/simd/load_store.h"
#include "engine/cpu/simd/prefetch.h"

constexpr int FILTER_SIZE = 3;
constexpr int TAP_COUNT = FILTER_SIZE * FILTER_SIZE;
constexpr int MAX_PATCH_HEIGHT = 3;
constexpr int MAX_PATCH_WIDTH = 16;
constexpr int PREFETCH_DISTANCE_BYTES = 2 * CACHE_LINE_BYTES;
constexpr int L1_WAYS = 8;
constexpr int L1_WAY_BYTES = 4096;

/* A patch's address and steps in one operand, in bytes. For x, it starts at the first tap of the
 * first output, which may be in the padding. */
struct patch_cursor {
    uintptr_t address;
    int64_t row, column, next; /* `next` is the step to the next patch */
};

struct patch {
    struct patch_cursor x, y;
    int64_t column_count, channel_count;
    bool top, bottom, left, right; /* whether that edge of x is padding */
    bool first, last;              /* whether it is the first or last patch of its region */
};

/* Compile-time constants. */
struct kernel_params {
    enum dtype dtype;
    int stride, row_count;
};

struct loop_state {
    vf accumulators[TAP_COUNT], window[MAX_PATCH_HEIGHT][FILTER_SIZE];
    uintptr_t x, y, x_prefetch, y_prefetch;
};

KERNEL vf load_and_prefetch(enum dtype dtype, uintptr_t address, uintptr_t prefetch_address,
                            bool prefetches)
{
    // NOLINTBEGIN(performance-no-int-to-ptr)
    if (prefetches)
        __builtin_prefetch((const void *)prefetch_address);
    vf value = lanes_load_full(dtype, (const void *)address);
    // NOLINTEND(performance-no-int-to-ptr)
    IN_REGISTER(value);
    return value;
}

/* Accumulates one column of x for the taps from `first` to `last`, in steps of the stride. If
 * `first` is 0, loads a new column of y. `is_padding` skips the column of x. */
KERNEL void add_column(struct loop_state *loop, const struct patch *patch,
                       struct kernel_params params, int first, int last, bool is_padding)
{
    UNROLLED_FOR (int r = 0; r < params.row_count; r++) {
        UNROLLED_FOR (int k = FILTER_SIZE - 1; k > 0; k--)
            loop->window[r][k] = loop->window[r][k - 1];
        if (first == 0)
            loop->window[r][0] = load_and_prefetch(params.dtype, loop->y + r * patch->y.row,
                                                   loop->y_prefetch + r * patch->y.row, true);
    }
    const int height = (params.row_count - 1) * params.stride + FILTER_SIZE;
    UNROLLED_FOR (int h = 0; h < height; h++) {
        if (__builtin_expect(
                is_padding || (h == 0 && patch->top) || (h == height - 1 && patch->bottom), 0))
            continue;
        /* Rows that an earlier patch read are in L2, and a tall patch already issues enough
         * prefetches. */
        const bool prefetches =
            params.row_count < MAX_PATCH_HEIGHT || (h >= FILTER_SIZE - params.stride && last > 0);
        const vf input = load_and_prefetch(params.dtype, loop->x + h * patch->x.row,
                                           loop->x_prefetch + h * patch->x.row, prefetches);
        UNROLLED_FOR (int r = 0; r < params.row_count; r++) {
            const int line = h - r * params.stride;
            UNROLLED_FOR (int k = first; k <= last; k += params.stride)
                if (line >= 0 && line < FILTER_SIZE)
                    loop->accumulators[line * FILTER_SIZE + k] = vf_fma(
                        input, loop->window[r][k], loop->accumulators[line * FILTER_SIZE + k]);
        }
    }
    loop->x += patch->x.column;
    loop->x_prefetch += patch->x.column;
    OPAQUE(loop->x);
    OPAQUE(loop->x_prefetch);
    if (first == 0) {
        loop->y += patch->y.column;
        loop->y_prefetch += patch->y.column;
        OPAQUE(loop->y);
        OPAQUE(loop->y_prefetch);
    }
}

KERNEL void add_columns(struct loop_state *loop, const struct patch *patch,
                        struct kernel_params params)
{
    add_column(loop, patch, params, 0, 0, patch->left);
    if (params.stride == 2 || patch->column_count == 1) {
        add_column(loop, patch, params, 1, 1, false);
        for (int64_t remaining = patch->column_count - 1; params.stride == 2 && remaining;
             remaining--) {
            add_column(loop, patch, params, 0, 2, false);
            add_column(loop, patch, params, 1, 1, false);
        }
    } else {
        add_column(loop, patch, params, 0, 1, false);
        for (int64_t remaining = patch->column_count - 2; remaining; remaining--)
            add_column(loop, patch, params, 0, 2, false);
        add_column(loop, patch, params, 1, 2, false);
    }
    add_column(loop, patch, params, 2, 2, patch->right);
}

KERNEL void accumulate_patch(struct depthwise_3x3_args args, struct patch patch,
                             struct kernel_params params)
{
    const int64_t size = dtype_get_size(params.dtype), vector = LANES * size,
                  begin = args.first_block * vector, end = args.end_block * vector,
                  last = (patch.channel_count - LANES) * size,
                  prefetch_distance = min64(PREFETCH_DISTANCE_BYTES, end - begin);
    for (int64_t offset = begin; offset < end;
         offset += vector, args.region_sums += TAP_COUNT, args.partial_sums += TAP_COUNT) {
        /* The last channels prefetch the first channels of the next patch. */
        const bool wraps = offset + prefetch_distance >= end;
        struct loop_state loop = {.x = patch.x.address + min64(offset, last),
                                  .y = patch.y.address + min64(offset, last)};
        loop.x_prefetch =
            patch.x.address + offset + prefetch_distance + (wraps ? patch.x.next + begin - end : 0);
        loop.y_prefetch =
            patch.y.address + offset + prefetch_distance + (wraps ? patch.y.next + begin - end : 0);
        if (!patch.first) {
            UNROLLED_FOR (int k = 0; k < TAP_COUNT; k++)
                loop.accumulators[k] = args.region_sums[k];
        }
        add_columns(&loop, &patch, params);
        if (patch.last) {
            UNROLLED_FOR (int k = 0; k < TAP_COUNT; k++)
                args.partial_sums[k] += loop.accumulators[k];
        } else {
            UNROLLED_FOR (int k = 0; k < TAP_COUNT; k++)
                args.region_sums[k] = loop.accumulators[k];
        }
    }
}

// clang-format off
#if VECTOR_REGISTERS >= 32
#define EACH_SIZE(X, dtype) \
    X(dtype, 1, 1) X(dtype, 1, 2) X(dtype, 1, 3) X(dtype, 2, 1) X(dtype, 2, 2) X(dtype, 2, 3)
#else
#define EACH_SIZE(X, dtype) X(dtype, 1, 1) X(dtype, 2, 1) X(dtype, 2, 2)
#endif
#define EACH_KERNEL(X) EACH_SIZE(X, DTYPE_F32) EACH_SIZE(X, DTYPE_F16) EACH_SIZE(X, DTYPE_BF16)
#define DEFINE(dtype, stride, row_count) \
    static void accumulate_##dtype##_##stride##_##row_count( \
        const struct depthwise_3x3_args *args, const struct patch *patch) \
    { \
        accumulate_patch(*args, *patch, (struct kernel_params){dtype, stride, row_count}); \
    }
#define LIST(dtype, stride, row_count) \
    [dtype][(stride) - 1][(row_count) - 1] = accumulate_##dtype##_##stride##_##row_count,

EACH_KERNEL(DEFINE)
static void (*const kernels[DTYPE_COUNT][2][MAX_PATCH_HEIGHT])(
    const struct depthwise_3x3_args *, const struct patch *) = {EACH_KERNEL(LIST)};
// clang-format on

/* Returns the number of rows in a patch. Each row keeps a window of y in registers, which is
 * shorter with stride 2. */
static int64_t get_patch_height(const struct problem *p)
{
    return VECTOR_REGISTERS >= 32 ? MAX_PATCH_HEIGHT : p->stride[2];
}

/* Returns the number of columns in a patch. One cache line per pixel should stay in L1, where
 * aliasing may leave few sets. */
static int64_t get_patch_width(const struct problem *p)
{
    const int64_t stride = p->stride[2], row_count = get_patch_height(p),
                  line_count =
                      L1_WAYS * L1_WAY_BYTES / max64(get_aliasing_stride(problem_get_x(p)), 1);
    return min64(
        max64(line_count / (get_receptive_field(p, 1, row_count) * stride + row_count), 4 / stride),
        MAX_PATCH_WIDTH);
}

static bool ends_in_padding(const struct problem *p, int axis, int64_t output)
{
    return get_window_origin(p, axis, output) + FILTER_SIZE >
           problem_get_x(p)->axis[AXIS_D + axis].size;
}

static struct patch_cursor get_patch_cursor(const struct view *view, const void *base,
                                            const struct region *region)
{
    const int64_t size = dtype_get_size(view->dtype);
    return (struct patch_cursor){.address =
                                     (uintptr_t)base + get_region_offset(view, region, 0) * size,
                                 .row = view->axis[AXIS_H].stride * size,
                                 .column = view->axis[AXIS_W].stride * size};
}

void depthwise_3x3_accumulate(const struct problem *p, const struct depthwise_3x3_args *args,
                              const struct region *region)
{
    struct region input_region = *region;
    for (int axis = 0; axis < SPATIAL_RANK; axis++)
        input_region.first[axis] = get_window_origin(p, axis, region->first[axis]);
    struct patch patch = {.x = get_patch_cursor(problem_get_x(p), args->x, &input_region),
                          .y = get_patch_cursor(problem_get_y(p), args->y, region),
                          .channel_count = problem_get_x(p)->axis[AXIS_C].size,
                          .first = true};
    const int64_t stride = p->stride[2], height = get_patch_height(p),
                  region_width = region->size[2],
                  width = ceil_div(region_width, ceil_div(region_width, get_patch_width(p))),
                  end_row = region->first[1] + region->size[1],
                  end_column = region->first[2] + region_width;
    for (int64_t row = region->first[1]; row < end_row; row += height) {
        const int64_t row_count = min64(end_row - row, height);
        patch.top = get_window_origin(p, 1, row) < 0;
        patch.bottom = ends_in_padding(p, 1, row + row_count - 1);
        for (int64_t column = region->first[2]; column < end_column; column += width) {
            const bool ends_row = column + width >= end_column;
            const int64_t row_advance = ends_row ? row_count : 0,
                          column_advance = ends_row ? region->first[2] - column : width;
            patch.column_count = min64(end_column - column, width);
            patch.left = get_window_origin(p, 2, column) < 0;
            patch.right = ends_in_padding(p, 2, column + patch.column_count - 1);
            patch.last = ends_row && row + row_count == end_row;
            patch.x.next = stride * (row_advance * patch.x.row + column_advance * patch.x.column);
            patch.y.next = row_advance * patch.y.row + column_advance * patch.y.column;
            kernels[problem_get_x(p)->dtype][stride - 1][row_count - 1](args, &patch);
            patch.x.address += patch.x.next;
            patch.y.address += patch.y.next;
            patch.first = false;
        }
    }
}

struct tile_grid depthwise_3x3_create_grid(const struct problem *p, int64_t max_pixel_count)
{
    const int64_t height = get_patch_height(p),
                  width = min64(problem_get_y(p)->axis[AXIS_W].size, max_pixel_count / height);
    return make_aligned_tile_grid(p, max_pixel_count / width / height * height, width, height);
}

bool depthwise_3x3_is_supported(const struct problem *p, const struct channel_blocking *blocks)
{
    const struct view *x = problem_get_x(p), *y = problem_get_y(p);
    bool is_supported = count_filters_per_block(blocks) == 1 &&
                        block_is_in_place(x, &blocks->x, y->dtype) &&
                        block_is_in_place(y, &blocks->y, x->dtype) && get_filter_size(p, 0) == 1 &&
                        is_padding_shallow(p) && p->stride[1] == p->stride[2] && p->stride[2] <= 2;
    for (int axis = 1; axis < SPATIAL_RANK; axis++)
        is_supported &= get_filter_size(p, axis) == FILTER_SIZE && p->dilation[axis] == 1 &&
                        p->pad[axis] <= 1 &&
                        get_window_origin(p, axis, y->axis[AXIS_D + axis].size - 1) + FILTER_SIZE <=
                            x->axis[AXIS_D + axis].size + 1;
    return is_supported;
}
