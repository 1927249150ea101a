/* Backward filter as sums of outer products of channels-last x and dy: the state and the functions
 * that the solver, the driver and the transforms share.
 *
 * dy is split into tiles. Along an axis with a Winograd transform, a tile of m outputs and six
 * inputs yields 7 - m taps for six multiplications. Along any other axis, a tile is one output and
 * yields one tap. The taps that are computed together are a subfilter, so strides, dilations and
 * long filters only add subfilters.
 *
 * A unit of work keeps the partial sums of some channels, subfilters and filters in the cache. It
 * transforms its partition of the tiles one chunk at a time, and accumulates their products. Then
 * it transforms the sums back to taps. */
#ifndef ENGINE_CPU_BACKWARD_FILTER_OUTER_PRODUCT_H
#define ENGINE_CPU_BACKWARD_FILTER_OUTER_PRODUCT_H

#include "engine/cpu/backward_filter/outer_product_microkernel.h"
#include "engine/cpu/backward_filter/winograd_guard.h"
#include "engine/cpu/conv_tiling.h"
#include "engine/cpu/device.h"
#include "engine/cpu/winograd/transforms_1d.h"

#define gradient_list_pixels ISA_NAME(gradient_list_pixels)
#define gradient_transform_x ISA_NAME(gradient_transform_x)
#define gradient_transform_dy ISA_NAME(gradient_transform_dy)
#define gradient_write_taps ISA_NAME(gradient_write_taps)
#define gradient_accumulate_units ISA_NAME(gradient_accumulate_units)
#define gradient_reduce_partitions ISA_NAME(gradient_reduce_partitions)

constexpr int GRADIENT_MAX_CHANNELS = 1 << 16;
constexpr int GRADIENT_MAX_CHUNK_TILES = CPU_MAX_RUN_TERMS;
/* The number of channels that one call should transform. */
constexpr int GRADIENT_TRANSFORM_CHANNELS = 64;
/* Pixel lists are written this many entries at a time. */
constexpr int GRADIENT_LIST_PADDING = 8;

struct gradient_axis {
    int point_count, outputs, taps; /* per tile; all 1 if the axis is not transformed */
    int64_t spacing, tap_step;      /* between a tile's outputs, and between a subfilter's taps */
    int64_t subfilter_count, tile_count;
};

/* The tiling and the work units of one algorithm, Winograd or direct. */
struct gradient_pass {
    struct gradient_axis axis[SPATIAL_RANK];
    /* A tile consists of lines along `inner_axis`: six lines of six points, one of six, or one of
     * one. */
    int inner_axis, outer_axis, position_count;
    int64_t subfilter_count, tile_count;
    /* A pack's input channels are split into blocks of full vectors. */
    int64_t block_channels, block_count;
    int64_t packs_per_transform; /* transformed together, to read more of each pixel at once */
    /* A unit is one partition and one of each of these ranges. */
    int64_t partition_count, pack_range_count, vector_range_count, block_range_count;
    int64_t chunk_tiles, task_count;
    int64_t dy_step; /* dy's pixel stride if it is read in place, or else 0 */
};

struct outer_product_gradient {
    struct gradient_guard guard; /* for Winograd */
    /* A pack is one group, or as many narrow groups as fit in a vector. */
    int64_t group_count, channel_count, filter_count, groups_per_pack, pack_count;
    int64_t filter_vectors; /* per pack */
    /* The direct pass runs after the Winograd pass unless the guard accepts that one's result. */
    struct gradient_pass winograd, direct;
    /* The layout of the result and of each partition: float32, with a pack's filters contiguous. */
    struct view taps;
    struct binding result;
    int64_t partitions_offset;
};

/* A tile's image and first output. */
struct gradient_tile {
    int64_t image, first[SPATIAL_RANK];
};

static inline struct gradient_tile gradient_find_tile(const struct gradient_pass *pass,
                                                      int64_t index)
{
    struct gradient_tile tile;
    for (int i = SPATIAL_RANK - 1; i >= 0; index /= pass->axis[i--].tile_count) {
        const struct gradient_axis *axis = &pass->axis[i];
        const int64_t axis_index = index % axis->tile_count,
                      offset = axis->spacing > 1 ? axis_index % axis->spacing : 0;
        tile.first[i] = (axis_index - offset) * axis->outputs + offset;
    }
    tile.image = index;
    return tile;
}

struct gradient_subfilter {
    int64_t first[SPATIAL_RANK];
    int count[SPATIAL_RANK];
    /* The point at infinity contributes only to the last tap of a full subfilter, so shorter
     * subfilters omit it. */
    int point_count[SPATIAL_RANK];
};

static inline struct gradient_subfilter
gradient_get_subfilter(const struct problem *p, const struct gradient_pass *pass, int64_t index)
{
    struct gradient_subfilter subfilter;
    for (int i = SPATIAL_RANK - 1; i >= 0; index /= pass->axis[i--].subfilter_count) {
        const struct gradient_axis *axis = &pass->axis[i];
        const int64_t n = index % axis->subfilter_count;
        subfilter.first[i] = n / axis->tap_step * axis->tap_step * axis->taps + n % axis->tap_step;
        subfilter.count[i] = (int)min64(
            ceil_div(get_filter_size(p, i) - subfilter.first[i], axis->tap_step), axis->taps);
        subfilter.point_count[i] = axis->point_count - (subfilter.count[i] < axis->taps);
    }
    return subfilter;
}

/* Returns `vector_count` rounded up to an odd number, so that positions map to different cache
 * sets. */
static inline int64_t gradient_get_pitch(int64_t vector_count)
{
    return vector_count | 1;
}

/* Returns the number of rows of partial sums at one position of channel block `block`. */
static inline int64_t gradient_count_rows(const struct outer_product_gradient *state,
                                          const struct gradient_pass *pass, int64_t block)
{
    return round_up(
        min64(state->channel_count - block * pass->block_channels, pass->block_channels),
        OUTER_PRODUCT_ROW_MULTIPLE);
}

static inline int64_t gradient_count_units(const struct gradient_pass *pass)
{
    return pass->partition_count * pass->pack_range_count * pass->vector_range_count *
           pass->block_range_count;
}

/* Defined in winograd_transforms.c. */

/* Lists in `pixels` the addresses of the pixels of `count` tiles from tile `first` on: those of x
 * that `subfilter` reads, or those of dy if it is nullptr. Padding points to zeros. May write
 * GRADIENT_LIST_PADDING extra entries. */
void gradient_list_pixels(const struct bound_stage *stage, const struct gradient_pass *pass,
                          const struct gradient_subfilter *subfilter, int64_t first, int64_t count,
                          const float **pixels);

/* A range of channels of listed pixels. */
struct gradient_source {
    const float *const *pixels;
    int64_t tile_count, channel, channel_count;
};

/* Transform `source` into one buffer per vector of channels, at the positions that `subfilter`
 * needs. */
void gradient_transform_x(const struct gradient_pass *pass,
                          const struct gradient_subfilter *subfilter, struct gradient_source source,
                          vf *buffers);
void gradient_transform_dy(const struct gradient_pass *pass,
                           const struct gradient_subfilter *subfilter,
                           struct gradient_source source, vf *buffers);

/* The partial sums of one input channel, and the address of their first tap and filter in the
 * result. */
struct gradient_row {
    const vf *partial_sums;
    int64_t pitch, filter_count;
    float *destination;
    int64_t inner_step, outer_step;
    /* For the Winograd pass, the guard's inverse scales: of each filter, and of each lane's input
     * channel. */
    const float *inverse_dy_scales;
    vf inverse_x_scales;
    float max_sum_of_squares;
};

/* Transforms `row` back to taps and stores them. Returns false if the sum of squares of any
 * weight's transformed sums exceeds `strided_row->max_sum_of_squares`. */
bool gradient_write_taps(const struct gradient_pass *pass,
                         const struct gradient_subfilter *subfilter,
                         const struct gradient_row *row);

/* Defined in outer_product_driver.c. */

/* Computes the units of `task`, each into its partition, or into the result if there is only
 * one. */
void gradient_accumulate_units(const struct bound_stage *stage, const struct gradient_pass *pass,
                               int64_t task, void *scratch);
/* Sums `task`'s range of the partitions into the result. */
void gradient_reduce_partitions(const struct bound_stage *stage, const struct gradient_pass *pass,
                                int64_t task);

#endif
