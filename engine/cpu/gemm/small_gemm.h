/* The microkernels of a matmul that reads B in place, in any type. A has contiguous rows of
 * K-packs: one float32, or for an int8 B two int16, of which the column-major kernel uses only the
 * first. The accumulators are then int32. Strides count elements. */
#ifndef ENGINE_CPU_GEMM_SMALL_GEMM_H
#define ENGINE_CPU_GEMM_SMALL_GEMM_H

#include "engine/cpu/simd/prefetch.h"

#define small_gemm_multiply_row_major ISA_NAME(small_gemm_multiply_row_major)
#define small_gemm_multiply_column_major ISA_NAME(small_gemm_multiply_column_major)

struct small_gemm {
    const float *a;
    const char *b;
    float *c;
    enum dtype b_type;
    int64_t a_stride, b_stride, c_stride;   /* B's stride is along its non-contiguous axis */
    int64_t b_pair_offset;                  /* row-major: between the two rows of B in a K-pack */
    int64_t row_count, depth, column_count; /* the depth counts K-packs */
    bool is_first;                          /* if false, the results are added to c */
    bool streams_b;       /* B's rows are long: prefetch along them, and ignore the prefetchers */
    int64_t b_wrap_bytes; /* from the end of a streamed row to the next one that is read */
    struct prefetcher a_prefetcher, b_prefetcher;
};

/* Returns how many rows of A share each load of B. Converting B needs registers, and a B that is
 * converted here has few rows of A. */
static inline int small_gemm_get_max_rows(enum dtype b_type)
{
    return b_type == DTYPE_F32 ? 6 : b_type == DTYPE_I8 ? 4 : 2;
}

static inline int small_gemm_get_max_vectors(int64_t row_count)
{
    return VECTOR_REGISTERS >= 32 || row_count <= 2 ? 4 : 2;
}

/* Multiplies at most small_gemm_get_max_rows rows of A by a B whose rows are contiguous. */
void small_gemm_multiply_row_major(struct small_gemm *gemm);

/* Multiplies A by at most LANES contiguous columns of B. */
void small_gemm_multiply_column_major(const struct small_gemm *gemm);

#endif
