/* Instantiates the microkernel templates for a floating-point type. The including file defines
 * Y_TYPE, which is also the type of x, FAMILIES and REGISTER_FILTER_FAMILIES. */
#ifndef ENGINE_CPU_DEPTHWISE_MICROKERNEL_FLOAT_H
#define ENGINE_CPU_DEPTHWISE_MICROKERNEL_FLOAT_H

#include "engine/cpu/ops/epilogue.h"
#include "engine/cpu/simd/load_store.h"

#define SPARE_REGISTERS 0

#define load_x(source) lanes_load_full(Y_TYPE, source)
#define multiply_add vf_fma
#define splat vf_splat
#define activate(value, activation) vf_activate(activation, value)

KERNEL vf add(vf a, vf b)
{
    return a + b;
}

KERNEL vf clamp(vf value, vf low, vf high)
{
    return vf_min(high, vf_max(low, value));
}

KERNEL void activate_all(vf *vectors, int64_t count, const struct activation *activation)
{
    const struct strided_row row = {vectors, DTYPE_F32, 1};
    if (activation->kind != ACTIVATION_NONE)
        epilogue_apply_row(&(struct epilogue_operands){activation, count * LANES,
                                                       .accumulators = row, .out = row});
}

#include "engine/cpu/depthwise/register_filter_template.h"

#endif
