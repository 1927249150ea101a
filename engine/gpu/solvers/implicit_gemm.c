/* The implicit GEMM solvers, one for each of three tile sizes, for matmul and for convolution in
 * every direction. */
#include <stdlib.h>

#include "engine/gpu/solvers/contraction.h"
#include "engine/gpu/solvers/loop_nest.h"
#include "engine/gpu/solvers/solver_table.h"
#include "engine/gpu/solvers/split_k.h"

constexpr double CYCLES_PER_PRODUCT = 1.3;
constexpr int CYCLES_PER_LOAD = 25;
constexpr int CYCLES_PER_OUTPUT = 40;
constexpr int STARTUP_CYCLES = 300;
constexpr int MIN_TERMS_PER_SPLIT = 128;

enum { VARIANT_UNSPLIT, VARIANT_SPLIT_K, VARIANT_COUNT };

static const char *check_support(const struct device *, const struct problem *p)
{
    return p->op == OP_BIAS_BACKWARD ? "a bias gradient has no products"
                                     : contraction_check_support(p);
}

static bool are_columns_innermost(const struct contraction *c, const struct loop_nest *nest,
                                  enum slot slot)
{
    return c->columns.size > 1 &&
           llabs(c->columns.stride[slot]) < loop_nest_get_inner_stride(nest, slot);
}

static bool build(struct plan *plan, enum kernel f32_kernel, int tile_rows, int tile_columns)
{
    const struct problem *p = &plan->problem;
    struct launch *launch = plan->state;
    struct contraction c;
    contraction_init(p, &c);
    int64_t block_count = c.batches.iteration_count * ceil_div(c.rows.iteration_count, tile_rows) *
                          ceil_div(c.columns.size, tile_columns);
    struct split_k split_k = {.split_count = 1, .terms_per_split = c.terms.iteration_count};
    if (plan->variant == VARIANT_SPLIT_K) {
        split_k =
            split_k_select(plan->device, block_count, c.terms.iteration_count, MIN_TERMS_PER_SPLIT);
        if (split_k.split_count == 1)
            return false;
    }

    struct implicit_gemm_arguments *arguments = &launch->arguments.implicit_gemm;
    *arguments = (struct implicit_gemm_arguments){
        .batches = c.batches,
        .rows = c.rows,
        .terms = c.terms,
        .columns = c.columns,
        .bounds = c.bounds,
        .split_k = split_k,
        .is_a_term_fastest = loop_nest_get_inner_stride(&c.terms, SLOT_A) <
                             loop_nest_get_inner_stride(&c.rows, SLOT_A),
        .is_b_term_fastest = !are_columns_innermost(&c, &c.terms, SLOT_B),
        .is_out_column_fastest = are_columns_innermost(&c, &c.rows, SLOT_OUT)};
    launch_prepare(launch, p, select_kernel_by_dtype(f32_kernel, p->view[SLOT_A].dtype),
                   block_count * split_k.split_count);
    launch_set_origin(launch, c.origin);

    struct loop *outputs[2 * MAX_RANK + 1];
    int loop_count = 0;
    if (arguments->is_out_column_fastest)
        outputs[loop_count++] = &arguments->columns;
    for (int i = 0; i < c.rows.rank; i++)
        outputs[loop_count++] = &arguments->rows.loop[i];
    if (!arguments->is_out_column_fastest)
        outputs[loop_count++] = &arguments->columns;
    for (int i = 0; i < c.batches.rank; i++)
        outputs[loop_count++] = &arguments->batches.loop[i];

    double outputs_per_thread = (double)tile_rows * tile_columns / BLOCK_THREADS;
    double cycles_per_term = outputs_per_thread * CYCLES_PER_PRODUCT +
                             (double)(tile_rows + tile_columns) / BLOCK_THREADS * CYCLES_PER_LOAD;
    split_k_add_stages(plan,
                       STARTUP_CYCLES + outputs_per_thread * CYCLES_PER_OUTPUT +
                           cycles_per_term * (double)round_up(split_k.terms_per_split, TILE_TERMS),
                       &arguments->split_k, outputs, loop_count);
    return true;
}

#define TILED_SOLVER(symbol, solver_name, f32_kernel, ...)                                         \
    static bool build_##symbol(struct search *, struct plan *plan)                                 \
    {                                                                                              \
        return build(plan, f32_kernel, __VA_ARGS__);                                               \
    }                                                                                              \
    const struct solver symbol = {.name = (solver_name),                                           \
                                  .check_support = check_support,                                  \
                                  .build = build_##symbol,                                         \
                                  .state_size = sizeof(struct split_k_launches),                   \
                                  .variant_count = VARIANT_COUNT}

TILED_SOLVER(gpu_solver_tiled, "tiled", KERNEL_tiled_large_f32, LARGE_TILE);
TILED_SOLVER(gpu_solver_tiled_square, "tiled-square", KERNEL_tiled_square_f32, SQUARE_TILE);
TILED_SOLVER(gpu_solver_tiled_narrow, "tiled-narrow", KERNEL_tiled_narrow_f32, NARROW_TILE);
