/* The microkernel's epilogue: adds the tile's addends to the accumulators, clamps and stores them.
 */
#ifndef ENGINE_CPU_GEMM_MICROKERNEL_STORE_H
#define ENGINE_CPU_GEMM_MICROKERNEL_STORE_H

#include "engine/cpu/gemm/microkernel.h"

KERNEL vf add_accumulators(enum k_pack_format format, vf a, vf b)
{
    return format >= K_PACK_I16_PAIR ? (vf)((vu)a + (vu)b) : a + b;
}

KERNEL void store_accumulators(const struct tile *tile, int64_t repeat,
                               vf accumulators[][TILE_VECTORS], enum k_pack_format format,
                               int row_count, int vector_count)
{
    int64_t last_lane_count = tile->column_count - (int64_t)(vector_count - 1) * LANES;
    int64_t c_offset = repeat * tile->c_advance;
    if (tile->addend[0]) {
        int64_t step = tile->addend_step,
                addend_offset = repeat * (tile->addend_advance / K_PACK_BYTES);
        UNROLLED_FOR (int r = 0; r < row_count; r++) {
            UNROLLED_FOR (int v = 0; v < vector_count; v++) {
                vf addend = vf_load_up_to(tile->addend[r] + addend_offset + v * step,
                                          v < vector_count - 1 ? LANES : last_lane_count);
                accumulators[r][v] = add_accumulators(format, accumulators[r][v], addend);
            }
        }
    }
    if (tile->bias) {
        UNROLLED_FOR (int v = 0; v < vector_count; v++) {
            vf bias = vf_load_up_to(tile->bias + (int64_t)v * LANES,
                                    v < vector_count - 1 ? LANES : last_lane_count);
            UNROLLED_FOR (int r = 0; r < row_count; r++)
                accumulators[r][v] = add_accumulators(format, accumulators[r][v], bias);
        }
    }
    if (format < K_PACK_I16_PAIR && tile->clamps) {
        vf low = vf_splat(tile->low), high = vf_splat(tile->high);
        UNROLLED_FOR (int r = 0; r < row_count; r++)
            UNROLLED_FOR (int v = 0; v < vector_count; v++)
                accumulators[r][v] = vf_min(high, vf_max(low, accumulators[r][v]));
    }
    UNROLLED_FOR (int r = 0; r < row_count; r++) {
        float *c = (float *)((char *)tile->c[r] + c_offset);
        UNROLLED_FOR (int v = 0; v < vector_count; v++)
            vf_store_up_to(c + (int64_t)v * LANES, accumulators[r][v],
                           v < vector_count - 1 ? LANES : last_lane_count);
    }
}

#endif
