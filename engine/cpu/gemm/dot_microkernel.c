#include "engine/cpu/gemm/dot_microkernel.h"

KERNEL void accumulate_vector(vf *accumulators, const float *const *direct_lines, int64_t offset,
                              const vf *staged, int64_t pitch, int64_t count)
{
    vf lines[DOT_STAGED_LINES];
    UNROLLED_FOR (int j = 0; j < DOT_STAGED_LINES; j++) {
        lines[j] = staged[j * pitch];
        IN_REGISTER(lines[j]);
    }
    UNROLLED_FOR (int i = 0; i < DOT_DIRECT_LINES; i++) {
        vf line = vf_load_up_to(direct_lines[i] + offset, count);
        IN_REGISTER(line);
        UNROLLED_FOR (int j = 0; j < DOT_STAGED_LINES; j++)
            accumulators[i * DOT_STAGED_LINES + j] =
                vf_fma(line, lines[j], accumulators[i * DOT_STAGED_LINES + j]);
    }
}

void compute_dot_products(const struct dot_tile *dots, vf *totals, bool first)
{
    vf accumulators[DOT_DIRECT_LINES * DOT_STAGED_LINES];
    const float *direct_lines[DOT_DIRECT_LINES];
    UNROLLED_FOR (int i = 0; i < DOT_DIRECT_LINES; i++) {
        direct_lines[i] = dots->direct[i];
        UNROLLED_FOR (int j = 0; j < DOT_STAGED_LINES; j++)
            accumulators[i * DOT_STAGED_LINES + j] = (vf){};
    }
    const vf *staged = dots->staged;
    const float *prefetch_base = direct_lines[0] + dots->prefetch_offset;
    const int64_t pitch = dots->pitch;
    for (const struct dot_segment *segment = dots->segments; segment < dots->end; segment++) {
        const int64_t end = segment->offset + segment->length / LANES * LANES;
        for (int64_t offset = segment->offset; offset < end; offset += LANES, staged++) {
            OPAQUE(offset);
            __builtin_prefetch(prefetch_base + offset, 0, 2);
            accumulate_vector(accumulators, direct_lines, offset, staged, pitch, LANES);
        }
        if (segment->length & (LANES - 1))
            accumulate_vector(accumulators, direct_lines, end, staged++, pitch,
                              segment->length & (LANES - 1));
    }
    reduce_lanes(accumulators, DOT_DIRECT_LINES * DOT_STAGED_LINES);
    UNROLLED_FOR (int v = 0; v < DOT_VECTORS; v++)
        totals[v] = first ? accumulators[v] : totals[v] + accumulators[v];
}
