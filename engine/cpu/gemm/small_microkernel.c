/* Implements the microkernels that small_gemm.h declares. */
#include "engine/cpu/gemm/dot_microkernel.h"
#include "engine/cpu/gemm/small_gemm.h"
#include "engine/cpu/simd/load_store.h"

enum { MAX_ROWS = 6, MAX_VECTORS = 4, PREFETCH_DISTANCE_BYTES = 512 };

/* All fields but `last_lane_count`, the lanes used in the last vector, are compile-time constants.
 */
struct params {
    enum dtype dtype;
    int row_count, vector_count;
    int64_t last_lane_count;
    bool streams_b;
};

KERNEL vf add_accumulators(enum dtype dtype, vf a, vf b)
{
    return dtype == DTYPE_I8 ? (vf)((vu)a + (vu)b) : a + b;
}

KERNEL vf multiply_add(enum dtype dtype, vf a, vf b, vf sum)
{
    return dtype == DTYPE_I8 ? add_accumulators(dtype, sum, vf_dot_i16_pairs(a, b))
                             : vf_fma(a, b, sum);
}

KERNEL vf load_elements(enum dtype dtype, const char *b, int64_t count)
{
    return dtype == DTYPE_I8 && count >= LANES ? vf_widen_to_i32((const int8_t *)b)
                                               : lanes_load(dtype, b, 0, 1, count);
}

KERNEL vf load_k_packs(enum dtype dtype, const char *b, int64_t pair_offset, int64_t count)
{
    const vf first = load_elements(dtype, b, count);
    return dtype == DTYPE_I8
               ? (vf)(((vu)first & 0xffff) | (vu)load_elements(dtype, b + pair_offset, count) << 16)
               : first;
}

KERNEL vf broadcast_k_pack(const float *k_pack)
{
    uint32_t bits;
    memcpy(&bits, k_pack, sizeof bits);
    return (vf)((vu){} + bits);
}

KERNEL void multiply_tile(struct small_gemm *gemm, int64_t column, struct params params)
{
    vf accumulators[MAX_ROWS][MAX_VECTORS];
    const float *a[MAX_ROWS];
    float *c = gemm->c + column;
    UNROLLED_FOR (int r = 0; r < params.row_count; r++) {
        a[r] = gemm->a + r * gemm->a_stride + gemm->depth;
        OPAQUE(a[r]);
        UNROLLED_FOR (int v = 0; v < params.vector_count; v++)
            accumulators[r][v] = (vf){};
    }
    const char *b = gemm->b + column * dtype_get_size(params.dtype);
    const int64_t size = dtype_get_size(params.dtype), b_stride = gemm->b_stride * size,
                  pair_offset = gemm->b_pair_offset,
                  prefetch_offset =
                      PREFETCH_DISTANCE_BYTES +
                      (column * size + PREFETCH_DISTANCE_BYTES < gemm->column_count * size
                           ? 0
                           : gemm->b_wrap_bytes);
    struct prefetcher a_prefetcher = gemm->a_prefetcher, b_prefetcher = gemm->b_prefetcher;
    const int cache_line_count =
        params.streams_b ? (int)ceil_div(size * params.vector_count * LANES, CACHE_LINE_BYTES) : 0;
    int64_t k = -gemm->depth;
    do {
        vf b_vectors[MAX_VECTORS];
        UNROLLED_FOR (int v = 0; v < params.vector_count; v++)
            b_vectors[v] =
                load_k_packs(params.dtype, b + size * v * LANES, pair_offset,
                             v + 1 < params.vector_count ? LANES : params.last_lane_count);
        UNROLLED_FOR (int r = 0; r < params.row_count; r++) {
            const vf factor = broadcast_k_pack(&a[r][k]);
            UNROLLED_FOR (int v = 0; v < params.vector_count; v++)
                accumulators[r][v] =
                    multiply_add(params.dtype, factor, b_vectors[v], accumulators[r][v]);
        }
        if (params.row_count > 2 && !params.streams_b) {
            prefetch_next(&a_prefetcher);
            prefetch_next(&b_prefetcher);
        }
        UNROLLED_FOR (int line = 0; line < cache_line_count; line++) {
            __builtin_prefetch(b + prefetch_offset + (int64_t)line * CACHE_LINE_BYTES);
            if (params.dtype == DTYPE_I8)
                __builtin_prefetch(b + pair_offset + prefetch_offset +
                                   (int64_t)line * CACHE_LINE_BYTES);
        }
        b += b_stride;
    } while (++k);
    gemm->a_prefetcher.address = a_prefetcher.address;
    gemm->b_prefetcher.address = b_prefetcher.address;

    const int64_t c_stride = gemm->c_stride;
    if (!gemm->is_first) {
        UNROLLED_FOR (int r = 0; r < params.row_count; r++)
            UNROLLED_FOR (int v = 0; v < params.vector_count; v++)
                accumulators[r][v] = add_accumulators(
                    params.dtype, accumulators[r][v],
                    vf_load_up_to(c + r * c_stride + (int64_t)v * LANES,
                                  v + 1 < params.vector_count ? LANES : params.last_lane_count));
    }
    UNROLLED_FOR (int r = 0; r < params.row_count; r++, c += c_stride) {
        OPAQUE(c);
        UNROLLED_FOR (int v = 0; v < params.vector_count; v++)
            vf_store_up_to(c + (int64_t)v * LANES, accumulators[r][v],
                           v + 1 < params.vector_count ? LANES : params.last_lane_count);
    }
}

KERNEL void multiply_rows(struct small_gemm *gemm, enum dtype dtype, int row_count)
{
    const int width = small_gemm_get_max_vectors(row_count);
    int64_t column = 0;
    for (; column + (int64_t)width * LANES <= gemm->column_count;
         column += (int64_t)width * LANES) {
        if (gemm->streams_b)
            multiply_tile(gemm, column, (struct params){dtype, row_count, width, LANES, true});
        else
            multiply_tile(gemm, column, (struct params){dtype, row_count, width, LANES, false});
    }
    const int64_t remaining_count = gemm->column_count - column,
                  tail_lane_count = remaining_count % LANES;
    UNROLLED_FOR (int vector_count = 1; vector_count <= MAX_VECTORS; vector_count++) {
        if (vector_count < width && remaining_count == (int64_t)vector_count * LANES)
            multiply_tile(gemm, column,
                          (struct params){dtype, row_count, vector_count, LANES, false});
        if (vector_count <= width && tail_lane_count && remaining_count / LANES + 1 == vector_count)
            multiply_tile(gemm, column,
                          (struct params){dtype, row_count, vector_count,
                                          tail_lane_count & (LANES - 1), false});
    }
}

// clang-format off
#define FOR_EACH_KERNEL(X) \
    X(DTYPE_F32, 1) X(DTYPE_F32, 2) X(DTYPE_F32, 3) X(DTYPE_F32, 4) \
    X(DTYPE_F32, 5) X(DTYPE_F32, 6) \
    X(DTYPE_F16, 1) X(DTYPE_F16, 2) X(DTYPE_BF16, 1) X(DTYPE_BF16, 2) \
    X(DTYPE_I8, 1) X(DTYPE_I8, 2) X(DTYPE_I8, 3) X(DTYPE_I8, 4)
#define DEFINE_KERNEL(dtype, row_count) \
    static void multiply_##dtype##_##row_count(struct small_gemm *gemm) \
    { \
        multiply_rows(gemm, dtype, row_count); \
    }
#define KERNEL_ENTRY(dtype, row_count) \
    [dtype][(row_count) - 1] = multiply_##dtype##_##row_count,

FOR_EACH_KERNEL(DEFINE_KERNEL)
static void (*const kernels[DTYPE_COUNT][MAX_ROWS])(struct small_gemm *) = {
    FOR_EACH_KERNEL(KERNEL_ENTRY)};
// clang-format on

void small_gemm_multiply_row_major(struct small_gemm *gemm)
{
    kernels[gemm->b_type][gemm->row_count - 1](gemm);
}

KERNEL void accumulate_vector(vf *accumulators, const struct small_gemm *gemm, enum dtype dtype,
                              const float *a, int64_t k, int64_t count, bool has_all_columns)
{
    vf factors = vf_load_up_to(a + k, count);
    if (dtype == DTYPE_I8)
        factors = (vf)((vu)factors & 0xffff);
    const char *b = gemm->b + k * dtype_get_size(dtype);
    UNROLLED_FOR (int j = 0; j < LANES; j++, b += gemm->b_stride * dtype_get_size(dtype)) {
        OPAQUE(b);
        if (has_all_columns || j < gemm->column_count)
            accumulators[j] =
                multiply_add(dtype, factors, load_elements(dtype, b, count), accumulators[j]);
    }
}

KERNEL void multiply_columns(struct small_gemm gemm, enum dtype dtype, bool has_all_columns)
{
    for (int64_t r = 0; r < gemm.row_count; r++) {
        const float *a = gemm.a + r * gemm.a_stride;
        vf accumulators[LANES];
        UNROLLED_FOR (int j = 0; j < LANES; j++)
            accumulators[j] = (vf){};
        int64_t k = 0;
        for (; k + LANES <= gemm.depth; k += LANES)
            accumulate_vector(accumulators, &gemm, dtype, a, k, LANES, has_all_columns);
        if (k < gemm.depth)
            accumulate_vector(accumulators, &gemm, dtype, a, k, (gemm.depth - k) & (LANES - 1),
                              has_all_columns);
        if (dtype == DTYPE_I8) {
            vf_transpose(accumulators);
            UNROLLED_FOR (int j = 1; j < LANES; j++)
                accumulators[0] = add_accumulators(dtype, accumulators[0], accumulators[j]);
        } else {
            reduce_lanes(accumulators, LANES);
        }
        float *c = gemm.c + r * gemm.c_stride;
        vf_store_up_to(c,
                       gemm.is_first ? accumulators[0]
                                     : add_accumulators(dtype, accumulators[0],
                                                        vf_load_up_to(c, gemm.column_count)),
                       gemm.column_count);
    }
}

KERNEL void multiply_typed_columns(const struct small_gemm *gemm, enum dtype dtype)
{
    if (gemm->column_count == LANES)
        multiply_columns(*gemm, dtype, true);
    else
        multiply_columns(*gemm, dtype, false);
}

void small_gemm_multiply_column_major(const struct small_gemm *gemm)
{
    if (gemm->b_type == DTYPE_F32)
        multiply_typed_columns(gemm, DTYPE_F32);
    else if (gemm->b_type == DTYPE_F16)
        multiply_typed_columns(gemm, DTYPE_F16);
    else if (gemm->b_type == DTYPE_BF16)
        multiply_typed_columns(gemm, DTYPE_BF16);
    else
        multiply_typed_columns(gemm, DTYPE_I8);
}
