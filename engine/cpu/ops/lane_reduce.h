/* Reductions across the lanes of a vector. */
#ifndef ENGINE_CPU_OPS_LANE_REDUCE_H
#define ENGINE_CPU_OPS_LANE_REDUCE_H

#include "engine/cpu/ops/aux_ops.h"

KERNEL vf vf_keep_first(vf v, int64_t count, float fill_value)
{
    return count >= LANES ? v
                          : vf_select(vi_lane_indices() < (int32_t)count, v, vf_splat(fill_value));
}

/* Returns, in every lane, the maximum of all lanes of `v` if `is_maximum`, and otherwise their
 * sum. */
KERNEL vf vf_reduce_lanes(vf v, bool is_maximum)
{
    UNROLLED_FOR (int distance = LANES / 2; distance; distance /= 2) {
        vf other = vf_permute(v, vi_lane_indices() ^ distance);
        v = is_maximum ? vf_max_propagate_nan(v, other) : v + other;
    }
    return v;
}

#endif
