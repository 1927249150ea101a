/* Instantiates the microkernel templates for an integer type. The including file defines
 * SIGNED_LANE, UNSIGNED_LANE, load_x, FAMILIES and REGISTER_FILTER_FAMILIES. */
#ifndef ENGINE_CPU_DEPTHWISE_MICROKERNEL_INTEGER_H
#define ENGINE_CPU_DEPTHWISE_MICROKERNEL_INTEGER_H

#include "engine/cpu/depthwise/microkernel.h"
#include "engine/cpu/ops/epilogue.h"

#define Y_TYPE DTYPE_I32
#define SPARE_REGISTERS 1

/* Arithmetic uses unsigned lanes, because it may wrap around. */
typedef UNSIGNED_LANE unsigned_vector __attribute__((vector_size(sizeof(vf))));
typedef SIGNED_LANE signed_vector __attribute__((vector_size(sizeof(vf))));

KERNEL vf add(vf a, vf b)
{
    return (vf)((unsigned_vector)a + (unsigned_vector)b);
}

KERNEL vf multiply_add(vf a, vf b, vf c)
{
    vf sum = add((vf)((unsigned_vector)a * (unsigned_vector)b), c);
    /* Stop the compiler from reassociating the additions, which makes it run out of registers. */
    IN_REGISTER(sum);
    return sum;
}

KERNEL vf splat(float value)
{
    const SIGNED_LANE max_value = (UNSIGNED_LANE)-1 / 2, min_value = -max_value - 1;
    const SIGNED_LANE lane = value <= (float)min_value   ? min_value
                             : value >= (float)max_value ? max_value
                                                         : (SIGNED_LANE)value;
    return (vf)((signed_vector){0} + lane);
}

KERNEL vf clamp(vf value, vf low, vf high)
{
    value = vf_select((vi)((signed_vector)value < (signed_vector)low), low, value);
    return vf_select((vi)((signed_vector)value > (signed_vector)high), high, value);
}

KERNEL vf activate(vf value, const struct activation *activation)
{
    return activation->kind == ACTIVATION_RELU || activation->kind == ACTIVATION_CLAMP
               ? clamp(value, splat(get_clamp_min(activation)), splat(get_clamp_max(activation)))
               : value;
}

KERNEL void activate_all(vf *vectors, int64_t count, const struct activation *activation)
{
    for (int64_t i = 0; i < count; i++)
        vectors[i] = activate(vectors[i], activation);
}

#include "engine/cpu/depthwise/register_filter_template.h"

#endif
