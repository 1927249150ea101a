/* Declarations shared by the source files of the tensor-core solvers. */
#ifndef ENGINE_GPU_SOLVERS_TENSOR_CORE_SOLVER_H
#define ENGINE_GPU_SOLVERS_TENSOR_CORE_SOLVER_H

#include "engine/gpu/solvers/contraction.h"
#include "engine/gpu/solvers/solver_table.h"

/* A plan's state. */
struct tensor_core_launches {
    struct launch product, pack_filter, pack_input;
    int64_t partial_sums_offset; /* in the workspace */
    int64_t work_count, max_block_count;
};

/* A problem as the kernel computes it. Its `terms` are the taps alone. */
struct tensor_core_product {
    struct contraction loops;
    struct loop channels;
    enum precision precision;
    int64_t channel_chunk_count, k_tile_count;
    struct binding input; /* of the first element */
};

static inline int get_plane_count(enum precision precision)
{
    return precision == PRECISION_F32 ? 2 : 1;
}

/* packing.c */

/* Fills `product`, and adds the stages that pack the filter and, if its layout requires, the input.
 */
void tensor_core_add_packing(struct plan *plan, struct tensor_core_product *product);

/* cost.c */

struct tensor_core_schedule {
    int tile_rows, tile_columns, blocks_per_multiprocessor;
    int64_t tile_count, split_count, k_tiles_per_split;
};

/* Returns the estimated time of the product kernel, without packing and launch latency. */
double tensor_core_estimate_ns(const struct plan *plan, const struct tensor_core_product *product,
                               const struct tensor_core_schedule *schedule);

#endif
