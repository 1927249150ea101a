/* The GEMM macrokernel: multiplies one cache block by calling the microkernel for each tile. */
#ifndef ENGINE_CPU_GEMM_MACROKERNEL_H
#define ENGINE_CPU_GEMM_MACROKERNEL_H

#include "engine/cpu/gemm/gemm.h"

#define gemm_multiply_block ISA_NAME(gemm_multiply_block)

struct gemm_scratch {
    alignas(vf) char block[GEMM_MAX_BLOCK_BYTES];
    float accumulators[GEMM_MAX_TASK_ROWS * GEMM_DEEP_BLOCK_COLUMNS];
    struct k_segment segments[GEMM_MAX_BLOCK_DEPTH];
};
static_assert(sizeof(struct gemm_scratch) <= CPU_SCRATCH_BYTES, "struct gemm_scratch is too large");

/* A range of rows of A, and the part of B that is in the cache. */
struct gemm_block {
    const struct gemm *gemm;
    struct gemm_scratch *scratch;
    char *base[SLOT_COUNT];
    int64_t row_begin, row_end, column_begin, column_end, k_begin, k_end;
    bool is_first, is_last; /* among the blocks along K */
    const char *b;          /* row `b_first_k` of the first panel */
    int64_t b_first_k, b_panel_bytes;
    bool is_b_unpacked;
    int64_t prefetch_offset; /* bytes from a panel to its next tile's prefetch address */
    int64_t first_tap[TAP_AXES], first_tap_k;
    /* The epilogue steps that the microkernel performs. Any others need a second pass. */
    bool accumulates_in_output, adds_bias, has_row_bias, adds_residual, clamps, needs_epilogue_pass;
    bool has_contiguous_taps;
};

void gemm_multiply_block(struct gemm_block *block);

#endif
