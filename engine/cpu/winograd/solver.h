/* The solver "winograd": Winograd convolution on the six points 0, ±5/8, ±3/2 and infinity.
 *
 * Along an axis, six inputs and r taps give 7 - r outputs for six multiplications: F(4, 3), and
 * likewise F(5, 2), F(3, 4) and F(2, 5). With dilation, a tile's outputs are spaced apart. Any
 * other summation along an axis is appended to the reduction over channels as a further "part": the
 * phases of a stride or of a long filter, or the taps of an untransformed axis.
 *
 * A "position" is one element of a transformed tile, and has its own GEMM. A "stack" is the tiles
 * that one microkernel call computes. A "bundle" is the groups that are transformed together. */
#ifndef ENGINE_CPU_WINOGRAD_SOLVER_H
#define ENGINE_CPU_WINOGRAD_SOLVER_H

#include "engine/cpu/conv_tiling.h"
#include "engine/cpu/gemm/gemm.h"
#include "engine/cpu/winograd/transforms_1d.h"

#define winograd_transform_input ISA_NAME(winograd_transform_input)
#define winograd_transform_products ISA_NAME(winograd_transform_products)
#define winograd_transform_taps ISA_NAME(winograd_transform_taps)
#define winograd_pack_compact_filter ISA_NAME(winograd_pack_compact_filter)
#define winograd_multiply_compact ISA_NAME(winograd_multiply_compact)
#define winograd_pack_filter ISA_NAME(winograd_pack_filter)
#define winograd_load_panel ISA_NAME(winograd_load_panel)
#define winograd_multiply ISA_NAME(winograd_multiply)

enum { WINOGRAD_MAX_BLOCK_TILES = 192, WINOGRAD_MAX_BUNDLE_CHANNELS = 128 };

/* With a compact filter, transformed inputs are indexed by [stack][chunk][position][tile in
 * stack][channel in chunk]. */
enum {
    COMPACT_TILES = 4,
    COMPACT_CHANNELS = 32,
    COMPACT_CHUNK_FLOATS = POINTS * POINTS * COMPACT_TILES * COMPACT_CHANNELS
};

/* The solver's variants, by the axes that are transformed. WINOGRAD_PADDED appends a zero tap to a
 * filter of two, which gives F(4, 2) in five multiplications, for output sizes that tiles of four
 * cover better than tiles of five. */
enum {
    WINOGRAD_WIDTH,
    WINOGRAD_HEIGHT,
    WINOGRAD_BOTH,
    WINOGRAD_COMPACT,
    WINOGRAD_PADDED,
    WINOGRAD_VARIANTS
};

struct winograd_axis {
    int point_count;  /* POINTS, or 1 where the axis is not transformed */
    int tap_count;    /* in one part */
    int output_count; /* of one tile */
    int64_t part_count, tile_count;
    int64_t full_part_count; /* the other parts end in a zero tap, so are zero at infinity */
    int64_t spacing;         /* between a tile's outputs */
    int64_t input_count;     /* the extent of x that the outputs read */
};

struct winograd {
    struct gemm fallback_gemm; /* direct convolution, for outputs that the guard marks */
    struct winograd_axis axis[SPATIAL_RANK];
    int position_count;                               /* in a transformed tile */
    int64_t group_count, channel_count, filter_count; /* channels and filters are per group */
    int64_t part_count, depth;                        /* depth = part_count * channel_count */
    int64_t tile_count;                               /* over the whole batch */
    bool has_contiguous_parts; /* the parts along the width are adjacent in x */
    /* The number of narrow groups that are transformed together, as one set of channels. */
    int64_t bundle_size;
    int64_t block_count, column_parts, unit_count;
    int64_t row_mask_offset, norms_offset;                 /* in the workspace */
    int64_t packed_offset, profiles_offset, scales_offset; /* in the packed buffer */
    /* The packed filter stays 3x3 and is transformed in registers, which is faster for few tiles.
     */
    bool is_compact;
    double depth_tap_fraction; /* the taps along the depth that a compact filter does not skip */
};

/* A tile, by its image and its first output. */
struct winograd_tile {
    int64_t image, first[SPATIAL_RANK];
};

/* The address of one tile's values: position p is `p * stride` floats after `data`. */
struct winograd_values {
    float *data;
    int64_t stride;
};

static inline struct winograd_tile winograd_find_tile(const struct winograd *state, int64_t index)
{
    struct winograd_tile tile;
    for (int i = SPATIAL_RANK - 1; i >= 0; index /= state->axis[i--].tile_count) {
        const struct winograd_axis *axis = &state->axis[i];
        int64_t n = index % axis->tile_count;
        tile.first[i] = n / axis->spacing * axis->spacing * axis->output_count + n % axis->spacing;
    }
    tile.image = index;
    return tile;
}

/* The range of taps along the depth that are not padding. */
struct winograd_depth_taps {
    int64_t first, end;
};

static inline struct winograd_depth_taps winograd_find_depth_taps(const struct plan *plan,
                                                                  int64_t output)
{
    const struct problem *p = &plan->problem;
    const struct winograd_axis *axis = &((const struct winograd *)plan->state)->axis[0];
    int64_t input_index = output * p->stride[0] - p->pad[0];
    return (struct winograd_depth_taps){
        ceil_div_nonnegative(-input_index, p->dilation[0]),
        min64(ceil_div_nonnegative(axis->input_count - input_index, p->dilation[0]),
              axis->part_count)};
}

static inline int64_t winograd_get_pixel_offset(const struct view *view,
                                                const struct winograd_tile *tile)
{
    int64_t offset = tile->image * view->axis[AXIS_N].stride;
    for (int i = 0; i < SPATIAL_RANK; i++)
        offset += tile->first[i] * view->axis[AXIS_D + i].stride;
    return offset;
}

/* Returns the floats that a tile's transformed inputs occupy at one position, including slack for
 * the last vector. */
static inline int64_t winograd_get_input_length(const struct winograd *state)
{
    return round_up(state->bundle_size * state->depth +
                        (state->channel_count % LANES && state->part_count > 1 ? LANES : 0),
                    LANES);
}

/* Returns whether two parts along the height fit in one vector, as with the few channels of an RGB
 * image. */
static inline bool winograd_can_pair_parts(const struct winograd *state)
{
    return state->position_count > POINTS && state->has_contiguous_parts &&
           state->axis[1].part_count > 1 &&
           2 * state->axis[2].part_count * state->channel_count <= LANES;
}

/* Returns the floats between positions. An odd number of cache lines avoids cache set aliasing. */
static inline int64_t winograd_get_position_stride(int64_t tile_count, int64_t length)
{
    return round_up(tile_count * round_up(length, LANES), 32) + 16;
}

/* Returns whether parts that are zero are skipped. With few channels, multiplying them is cheaper
 * than splitting the reduction. */
static inline bool winograd_skips_zeros(const struct winograd *state)
{
    return state->channel_count >= 16 &&
           (state->axis[1].full_part_count < state->axis[1].part_count ||
            state->axis[2].full_part_count < state->axis[2].part_count);
}

static inline bool winograd_has_short_reduction(const struct winograd *state)
{
    return state->depth * round_up(min64(state->filter_count, PANEL_COLUMNS), LANES) <= 512 &&
           !winograd_skips_zeros(state) && state->depth <= CPU_MAX_RUN_TERMS;
}

/* Returns the floats in one stack of transformed inputs, for a compact filter. */
static inline int64_t winograd_get_stack_length(const struct winograd *state)
{
    return state->part_count * ceil_div(state->channel_count, COMPACT_CHANNELS) *
           COMPACT_CHUNK_FLOATS;
}

/* Returns the floats that a tile's products occupy at one position. */
static inline int64_t winograd_get_product_length(const struct winograd *state)
{
    return state->bundle_size * round_up(min64(state->filter_count, PANEL_COLUMNS), LANES);
}

/* Returns the rows of the packed filter between positions. An odd number avoids cache set aliasing.
 */
static inline int64_t winograd_get_position_row_count(const struct winograd *state)
{
    return state->depth | 1;
}

/* Returns the packed filter's bytes for `column_count` output channels of one group. */
static inline int64_t winograd_get_filter_bytes(const struct winograd *state, int64_t column_count)
{
    return (state->is_compact ? 9 * state->depth
                              : state->position_count * winograd_get_position_row_count(state)) *
           get_panel_row_bytes(column_count);
}

static inline int64_t winograd_get_panel_offset(const struct winograd *state, int64_t group,
                                                int64_t column)
{
    return state->packed_offset + group * winograd_get_filter_bytes(state, state->filter_count) +
           winograd_get_filter_bytes(state, column);
}

/* Transforms the inputs of `tile`, for the bundle that starts at `group`. */
void winograd_transform_input(const struct bound_stage *stage, const struct winograd_tile *tile,
                              int64_t group, struct winograd_values destination);

/* The destination and epilogue of a tile's outputs. axis[0] is unused. */
struct winograd_outputs {
    float *data;
    const float *bias, *residual; /* either may be NULL */
    struct winograd_output_axis {
        int size;  /* of a full tile; 1 if the axis is not transformed */
        int count; /* how many of those are written */
        int64_t step, residual_step;
    } axis[SPATIAL_RANK];
    float low, high; /* results are clamped last */
};

/* Applies the output transform and the epilogue. `source` is read in full vectors. Sets
 * `sums_of_squares` to each channel's sum of squared products, each weighted by the largest factor
 * with which it adds to an output. */
void winograd_transform_products(const struct winograd_outputs *destination, int64_t channel_count,
                                 struct winograd_values source, vf *sums_of_squares);

/* Transforms `length` filters, writing full vectors. Tap (i, j) is at source[i * POINTS + j], or is
 * zero if that is NULL. */
void winograd_transform_taps(const float *const *source, int64_t length, int height, int width,
                             struct winograd_values destination);

/* Reorders a panel from winograd_load_panel for winograd_multiply_compact. */
void winograd_pack_compact_filter(const struct winograd *state, const vf *untransformed,
                                  int64_t row_vectors, vf *destination);
/* Computes the products of `tile_count` tiles with a compact panel. `depth_taps` has an entry for
 * each tile. */
void winograd_multiply_compact(const struct winograd *state, int64_t tile_count,
                               const struct winograd_depth_taps *depth_taps, const float *inputs,
                               const char *panel, int64_t column_count,
                               struct winograd_values products);

/* Copies `column_count` filters of `group` to `untransformed`, as [tap][channel][filter]. */
void winograd_load_panel(const struct bound_stage *stage, int64_t group, int64_t column,
                         int64_t column_count, vf *untransformed);

/* The stages, defined in pack_filter.c and driver.c. */
task_function winograd_pack_filter, winograd_multiply;

#endif
