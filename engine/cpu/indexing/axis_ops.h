/* Runs axis operators on the CPU, in tiles of adjacent columns and items. */
#ifndef ENGINE_CPU_INDEXING_AXIS_OPS_H
#define ENGINE_CPU_INDEXING_AXIS_OPS_H

#include "engine/aux_op.h"
#include "engine/cpu/device.h"
#include "engine/scalar_convert.h"

#define AXIS_FUNCTION [[gnu::always_inline]] static inline

static inline float load_half(enum dtype dtype, uint16_t bits)
{
    return element_load_float(dtype == DTYPE_F16 ? DTYPE_F16 : DTYPE_BF16, &bits, 0);
}

static inline uint16_t round_to_half(enum dtype dtype, float value)
{
    return dtype == DTYPE_F16 ? float_to_f16(value) : float_to_bf16(value);
}

// NOLINTNEXTLINE(readability-non-const-parameter)
static inline void store_first_fault(int64_t *address, int64_t fault)
{
    int64_t expected = 0;
    __atomic_compare_exchange_n(address, &expected, fault, false, __ATOMIC_RELAXED,
                                __ATOMIC_RELAXED);
}

#include "engine/axis_ops/kernels.h"

/* Computes `task` for `columns->size` columns, of which it describes the first. */
typedef void tile_function(const struct line_task *task, const struct line_loop *columns);

/* Adds the stages of the axis operator in `plan->state`. Their tasks are `run`, which must call
 * cpu_run_axis_task. `is_vectorized` says whether it passes a tile function. */
void cpu_add_axis_stages(struct plan *plan, const struct axis_loops *loops, task_function *run,
                         bool is_vectorized);

/* Runs a task with `vector_function`, or with the portable kernel if that is NULL. */
void cpu_run_axis_task(const struct bound_stage *stage, int64_t task,
                       const struct axis_loops *loops, tile_function *vector_function);

#endif
