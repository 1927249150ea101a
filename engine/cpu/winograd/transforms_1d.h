/* Winograd's three transforms along one axis, on the points 0, ±5/8, ±3/2 and infinity. */
#ifndef ENGINE_CPU_WINOGRAD_TRANSFORMS_1D_H
#define ENGINE_CPU_WINOGRAD_TRANSFORMS_1D_H

#include "engine/cpu/simd/simd.h"

enum { POINTS = 6, MAX_TILE_OUTPUTS = POINTS - 1 };
constexpr float NEAR_POINT = 0.625F;
constexpr float FAR_POINT = 1.5F;
constexpr float NEAR_SQUARED = NEAR_POINT * NEAR_POINT;
constexpr float FAR_SQUARED = FAR_POINT * FAR_POINT;

KERNEL vf scale_and_add(float scale, vf v, vf addend)
{
    return vf_fma(vf_splat(scale), v, addend);
}

/* Returns the reciprocal of the factor that the input transform leaves at `point`. */
static inline float winograd_point_scale(int point)
{
    const float near = NEAR_POINT * NEAR_POINT, far = FAR_POINT * FAR_POINT;
    return point == 0   ? 1 / (near * far)
           : point <= 2 ? 1 / (2 * near * (near - far))
           : point <= 4 ? 1 / (2 * far * (far - near))
                        : 1;
}

/* Applies the input transform in place. Its row p holds the coefficients of the product of (x - q)
 * over the other finite points q. */
KERNEL void transform_input_line(vf *d)
{
    vf near_even = scale_and_add(-FAR_SQUARED, d[2], d[4]),
       near_odd = scale_and_add(-FAR_SQUARED, d[1], d[3]);
    vf far_even = scale_and_add(-NEAR_SQUARED, d[2], d[4]),
       far_odd = scale_and_add(-NEAR_SQUARED, d[1], d[3]);
    d[0] = scale_and_add(NEAR_SQUARED * FAR_SQUARED, d[0],
                         scale_and_add(-(NEAR_SQUARED + FAR_SQUARED), d[2], d[4]));
    d[5] = scale_and_add(NEAR_SQUARED * FAR_SQUARED, d[1],
                         scale_and_add(-(NEAR_SQUARED + FAR_SQUARED), d[3], d[5]));
    d[1] = scale_and_add(NEAR_POINT, near_odd, near_even);
    d[2] = scale_and_add(-NEAR_POINT, near_odd, near_even);
    d[3] = scale_and_add(FAR_POINT, far_odd, far_even);
    d[4] = scale_and_add(-FAR_POINT, far_odd, far_even);
}

/* Applies the filter transform in place: evaluates the taps as a polynomial at each point. A
 * `tap_count` of 1 means that the axis is not transformed. */
KERNEL void transform_filter_line(vf *g, int tap_count)
{
    if (tap_count == 1)
        return;
    vf even[2] = {g[0], g[0]}, odd[2] = {}, last = g[0];
    float powers[2] = {1, 1};
    UNROLLED_FOR (int t = 1; t < MAX_TILE_OUTPUTS; t++) {
        if (t >= tap_count)
            break;
        last = g[t];
        UNROLLED_FOR (int i = 0; i < 2; i++) {
            vf *part = t % 2 ? &odd[i] : &even[i];
            powers[i] *= i ? FAR_POINT : NEAR_POINT;
            *part = scale_and_add(powers[i], g[t], *part);
        }
    }
    g[POINTS - 1] = last;
    g[0] *= winograd_point_scale(0);
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        g[1 + 2 * i] = (even[i] + odd[i]) * winograd_point_scale(1 + 2 * i);
        g[2 + 2 * i] = (even[i] - odd[i]) * winograd_point_scale(1 + 2 * i);
    }
}

/* Applies the output transform in place. Output j is the sum of the products times each point to
 * the power j; infinity adds only to the last output. */
KERNEL void transform_output_line(vf *m, int output_count)
{
    vf near_sum = m[1] + m[2], near_difference = m[1] - m[2], far_sum = m[3] + m[4],
       far_difference = m[3] - m[4];
    m[0] = m[0] + near_sum + far_sum;
    float near = 1, far = 1;
    UNROLLED_FOR (int j = 1; j < MAX_TILE_OUTPUTS; j++) {
        near *= NEAR_POINT;
        far *= FAR_POINT;
        vf near_part = j % 2 ? near_difference : near_sum;
        m[j] = scale_and_add(far, j % 2 ? far_difference : far_sum,
                             j == output_count - 1 ? scale_and_add(near, near_part, m[POINTS - 1])
                                                   : near * near_part);
    }
}

/* Returns the square of the largest factor on a product at a far point, for a tile of
 * `output_count` outputs. */
KERNEL float get_far_weight(int output_count)
{
    static const float weights[] = {1, FAR_SQUARED, FAR_SQUARED * FAR_SQUARED,
                                    FAR_SQUARED * FAR_SQUARED * FAR_SQUARED,
                                    FAR_SQUARED * FAR_SQUARED * FAR_SQUARED * FAR_SQUARED};
    return weights[output_count - 1];
}

KERNEL bool is_far_point(int point)
{
    return point == 3 || point == 4;
}

#endif
