/* Splits a problem into work tiles for the solver that vectorizes across channels. A work tile is
 * one region of the output and one chunk of channel blocks. Channels-last operands are accessed in
 * place; others are staged as f32, one work tile at a time. */
#ifndef ENGINE_CPU_DEPTHWISE_TILING_H
#define ENGINE_CPU_DEPTHWISE_TILING_H

#include "engine/cpu/depthwise/channel_blocking.h"
#include "engine/cpu/depthwise/microkernel.h"
#include "engine/plan.h"

#define tiling_create ISA_NAME(tiling_create)
#define tiling_partition ISA_NAME(tiling_partition)
#define tiling_run_task ISA_NAME(tiling_run_task)
#define work_tile_init_args ISA_NAME(work_tile_init_args)

/* Maximum numbers of rows and of blocks in a work tile. */
constexpr int MAX_REGION_HEIGHT = 32;
constexpr int MAX_CHUNK_BLOCKS = MAX_REGISTER_FILTER_BLOCKS;
/* The part of a thread's scratch memory that staging leaves for `work_tile.free_scratch`. */
constexpr int64_t RESERVED_SCRATCH_BYTES = 2 << 20;

/* Must be the first member of the plan's state. */
struct depthwise_tiling {
    /* The plan's problem. Backward data is stored in forward form: x is its input, y is its output,
     * and the filter's input and output axes are swapped. */
    struct problem problem;
    bool is_backward_data;
    struct channel_blocking blocks;
    enum dtype kernel_dtype; /* the type that the microkernels write */
    bool x_in_place, y_in_place;
    bool exceeds_l2;    /* x and y exceed the L2 caches */
    bool uses_prefetch; /* x and y exceed all caches, and are accessed in place */
    struct tile_grid grid;
    int64_t chunk_alignment; /* chunks start at multiples of this many blocks */
    int64_t max_chunk_blocks, chunk_count;
    int64_t regions_per_run;            /* consecutive regions in one chunk before the next chunk */
    int64_t task_count, task_alignment; /* tasks start at multiples of this many work tiles */
    double work_ns; /* single-core time if every task were as long as the longest */
};

static inline const struct problem *tiling_get_problem(const struct plan *plan)
{
    return &((const struct depthwise_tiling *)plan->state)->problem;
}

/* A work tile's part of an operand, in place or staged. Steps are in bytes. */
struct operand_window {
    char *data;
    int64_t column, row, slice, plane, block;
};

struct work_tile {
    struct region x, y;
    int64_t first_block, block_count;
    /* Whether another thread writes the rows above and below. The hardware prefetches past the end
     * of a traversal, so traversals should move away from those rows. */
    bool has_neighbor_above, has_neighbor_below;
    struct operand_window in, residual, out;
    char *free_scratch;
};

/* Returns a tiling that is not partitioned yet. Its microkernels write `native_dtype` if that needs
 * no staging, and otherwise f32. */
struct depthwise_tiling tiling_create(const struct plan *plan, enum dtype native_dtype);

/* A solver's preferred work tile, before the limits of cache size and thread count are applied. */
struct tiling_preferences {
    int64_t max_height, max_chunk_blocks, filter_bytes;
    double arithmetic_ns; /* single-core time for all multiply-adds and the epilogue */
    double max_slowdown;  /* of the slowest work tile, relative to its part of that time */
};

/* Chooses the work tiles and the tasks of `tiling`. Returns false if even the smallest work tile
 * does not fit the scratch memory. */
bool tiling_partition(const struct plan *plan, struct depthwise_tiling *tiling,
                      const struct tiling_preferences *preferences);

typedef void work_tile_function(const struct bound_stage *stage, const struct work_tile *work_tile);

/* Calls `compute` for each work tile of `task`, and stages operands in `scratch` as needed. */
void tiling_run_task(const struct bound_stage *stage, int64_t task, char *scratch,
                     work_tile_function *compute);

/* Sets the operand pointers and steps in `args` for output plane `plane` of `work_tile`. Loads the
 * bias into `bias`, which must hold one vector per block. */
void work_tile_init_args(const struct bound_stage *stage, const struct work_tile *work_tile,
                         int64_t plane, vf *bias, struct depthwise_args *args);

#endif
