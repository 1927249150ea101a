/* The CPU's kernels for auxiliary operators: those other than convolution and matmul. Each function
 * adds the stages of one kind of operator to `plan`, whose state is its struct aux_op. */
#ifndef ENGINE_CPU_OPS_AUX_OPS_H
#define ENGINE_CPU_OPS_AUX_OPS_H

#include "engine/aux_op.h"
#include "engine/cpu/device.h"
#include "engine/cpu/ops/epilogue.h"
#include "engine/cpu/simd/compensated_sum.h"

#define aux_op_add_attention ISA_NAME(aux_op_add_attention)
#define aux_op_add_elementwise ISA_NAME(aux_op_add_elementwise)
#define aux_op_add_axis_op ISA_NAME(aux_op_add_axis_op)
#define aux_op_add_pool ISA_NAME(aux_op_add_pool)
#define aux_op_add_resample ISA_NAME(aux_op_add_resample)
#define aux_op_add_row_reduction ISA_NAME(aux_op_add_row_reduction)

void aux_op_add_attention(struct plan *plan);
void aux_op_add_elementwise(struct plan *plan);
void aux_op_add_axis_op(struct plan *plan);
void aux_op_add_pool(struct plan *plan);
void aux_op_add_resample(struct plan *plan);
void aux_op_add_row_reduction(struct plan *plan);

/* A long reduction folds its f32 partial sum into a compensated total after this many elements. */
constexpr int AUX_OP_MAX_PARTIAL_SUM_LENGTH = 64;

/* Near 0 the quotient suffers from cancellation, so the Taylor series is used there. */
KERNEL vf vf_tanh(vf x)
{
    static const float series[] = {62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3, 1};
    const vf magnitude = vf_abs(x), exponential = vf_exp_of_negative(magnitude * 2),
             quotient = (1 - exponential) / (1 + exponential);
    return vf_select(magnitude < 0.25F, x * vf_polynomial(x * x, series, 5),
                     vf_select(x < 0, -quotient, quotient));
}

/* Returns the maximum of `a` and `b` in each lane, or NaN if either is NaN. */
KERNEL vf vf_max_propagate_nan(vf a, vf b)
{
    return vf_select(a != a, a, vf_max(a, b)); // NOLINT(misc-redundant-expression)
}

#endif
