/* The GEMM microkernel that all dense solvers use: multiplies a few rows of A by one panel of B. */
#ifndef ENGINE_CPU_GEMM_MICROKERNEL_H
#define ENGINE_CPU_GEMM_MICROKERNEL_H

#include "engine/cpu/simd/simd.h"
#include "engine/shape/view.h"

#define gemm_microkernels ISA_NAME(gemm_microkernels)

enum {
    TILE_ROWS = 6,
    TILE_VECTORS = VECTOR_REGISTERS >= 32 ? 4 : 2,
    PANEL_COLUMNS = TILE_VECTORS * LANES,
    K_PACK_BYTES = 4,
};

/* The microkernel steps along K in K-packs: 32-bit groups of one, two or four consecutive elements
 * of a row of A or a column of B. */
enum k_pack_format {
    K_PACK_F32,
    K_PACK_BF16_PAIR,
    K_PACK_I16_PAIR,
    K_PACK_I8_QUAD,
    K_PACK_FORMAT_COUNT
};

static inline enum dtype get_k_pack_dtype(enum k_pack_format format)
{
    return format == K_PACK_F32         ? DTYPE_F32
           : format == K_PACK_BF16_PAIR ? DTYPE_BF16
           : format == K_PACK_I16_PAIR  ? DTYPE_I16
                                        : DTYPE_I8;
}

/* Returns the number of elements in a K-pack. */
static inline int64_t get_k_pack_size(enum k_pack_format format)
{
    return K_PACK_BYTES / dtype_get_size(get_k_pack_dtype(format));
}

/* A range of K: `depth` K-packs from each row pointer of A, times the rows of B from `k` on. */
struct k_segment {
    const char *a[TILE_ROWS];
    int64_t k, depth;
    bool starts_run; /* floating-point accumulators are added to the totals and cleared */
};

/* The microkernel's arguments: c = addend + bias + the sum over all segments. Integer formats
 * produce int32 instead of float. K_PACK_I8_QUAD adds 128 to each element of A, because the
 * instruction needs one unsigned operand. */
struct tile {
    const struct k_segment *segments;
    int64_t count;
    int64_t a_step; /* bytes between consecutive K-packs of a row */
    const char *b;
    int64_t b_step; /* bytes between rows of B, each of which is readable in full vectors */
    int64_t column_count;
    float *c[TILE_ROWS];
    const float *addend[TILE_ROWS]; /* may be `c`; none if the first is NULL */
    int64_t addend_step;            /* LANES, or 0 to add one vector to a whole row */
    const float *bias;              /* one row for all, or NULL */
    /* The tile is computed `repeat_count` times, at least once. Between repeats, each pointer
     * advances by the given number of bytes. */
    int64_t repeat_count, a_advance, b_advance, c_advance, addend_advance;
    bool clamps;
    float low, high;
    /* The address that is prefetched for each K-pack, and its increment in bytes. */
    uintptr_t prefetch, prefetch_step;
};

typedef void gemm_microkernel(struct tile *tile);

/* Indexed by [format][rows - 1][vectors - 1]. NULL if the instruction set lacks the format. */
extern gemm_microkernel *const gemm_microkernels[K_PACK_FORMAT_COUNT][TILE_ROWS][4];

static inline gemm_microkernel *get_microkernel(enum k_pack_format format, int64_t row_count,
                                                int64_t column_count)
{
    return gemm_microkernels[format][row_count - 1][(column_count - 1) / LANES];
}

/* Returns one core's time for `row_count` by `column_count` outputs over `depth` K-packs, given its
 * float32 peak rate. */
static inline double estimate_microkernel_ns(double multiply_adds_per_ns, int64_t row_count,
                                             int64_t column_count, double depth)
{
    /* With few accumulators, loads and the latency of additions limit the rate. */
    int64_t vector_count = ceil_div(column_count, LANES),
            tail_vector_count = vector_count % TILE_VECTORS, tail_row_count = row_count % TILE_ROWS;
    int64_t issue_slot_count = 0;
    for (int is_tail = 0; is_tail < 2; is_tail++) {
        int64_t height = is_tail ? tail_row_count : TILE_ROWS,
                tile_count = is_tail ? tail_row_count > 0 : row_count / TILE_ROWS;
        issue_slot_count +=
            tile_count * (vector_count / TILE_VECTORS * max64(height * TILE_VECTORS, 9) +
                          (tail_vector_count ? max64(height * tail_vector_count + 1, 9) : 0));
    }
    return (double)issue_slot_count * LANES * depth / multiply_adds_per_ns;
}

#endif
