/* The microkernel for operands that are both contiguous along K: computes the dot products of a few
 * lines read in place ("direct") with a few lines that were copied to a buffer ("staged"). */
#ifndef ENGINE_CPU_GEMM_DOT_MICROKERNEL_H
#define ENGINE_CPU_GEMM_DOT_MICROKERNEL_H

#include "engine/cpu/simd/simd.h"

#define compute_dot_products ISA_NAME(compute_dot_products)

enum {
    DOT_DIRECT_LINES = VECTOR_REGISTERS >= 32 ? 6 : 4,
    DOT_STAGED_LINES = VECTOR_REGISTERS >= 32 ? 4 : 3,
    DOT_VECTORS = (DOT_DIRECT_LINES * DOT_STAGED_LINES + LANES - 1) / LANES,
};

/* A range of every direct line. A staged line holds the same ranges in order, each padded with
 * zeros to full vectors. */
struct dot_segment {
    int64_t offset, length;
};

struct dot_tile {
    const float *direct[DOT_DIRECT_LINES];
    const vf *staged;
    int64_t pitch; /* vectors between staged lines */
    const struct dot_segment *segments, *end;
    int64_t prefetch_offset; /* floats from a direct element to the one to prefetch */
};

/* Adds the dot products to `totals`, or stores them if `first`. The totals are floats, indexed by
 * [direct line][staged line]. */
void compute_dot_products(const struct dot_tile *dots, vf *totals, bool first);

/* Sums the lanes of each of `count` vectors, and stores the sums in consecutive lanes from
 * vectors[0] on. `count` must be a compile-time constant. */
KERNEL void reduce_lanes(vf *vectors, int count)
{
    const vi even = vi_lane_indices() * 2;
    UNROLLED_FOR (int level = 0; level < __builtin_ctz(LANES); level++) {
        const int input_count = (count + (1 << level) - 1) >> level,
                  pair_count = (input_count + 1) / 2;
        UNROLLED_FOR (int i = 0; i < pair_count; i++) {
            const vf low = vectors[2 * i],
                     high = 2 * i + 1 < input_count ? vectors[2 * i + 1] : (vf){};
            vectors[i] = vf_permute_two(low, high, even) + vf_permute_two(low, high, even + 1);
        }
    }
}

#endif
