/* Split-K: divides long reductions with few outputs among blocks, so that every core has work. The
 * partial sums are added in a fixed order, so results are bitwise reproducible. */
#ifndef ENGINE_GPU_SOLVERS_SPLIT_K_H
#define ENGINE_GPU_SOLVERS_SPLIT_K_H

#include "engine/gpu/solvers/launch.h"

/* The plan state of a solver that supports split-K. */
struct split_k_launches {
    struct launch partial_sums, reduction;
};

/* Returns a division of `term_count` terms into splits of at least `min_terms_per_split`. It has
 * one split if `block_count` blocks already saturate the GPU. */
struct split_k split_k_select(const struct device *device, int64_t block_count, int64_t term_count,
                              int64_t min_terms_per_split);

/* Adds the stages of `plan->state`, a split_k_launches: the kernel and, with several splits, the
 * reduction of its partial sums. `outputs` lists the `loop_count` loops in the kernel's arguments
 * that cover OUT, innermost first. With several splits, they and `split_k` are changed to address
 * the workspace. */
void split_k_add_stages(struct plan *plan, double cycles_per_thread, struct split_k *split_k,
                        struct loop *const *outputs, int loop_count);

#endif
