#include "engine/cpu/gemm/microkernel.h"

#include "engine/cpu/gemm/microkernel_store.h"

KERNEL vf broadcast_k_pack(enum k_pack_format format, const char *address)
{
    if (format == K_PACK_F32)
        return vf_splat(*(const float *)address);
    uint32_t bits;
    memcpy(&bits, address, sizeof bits);
    vu broadcast = (vu){} + bits;
    return (vf)(format == K_PACK_I8_QUAD ? broadcast ^ 0x80808080 : broadcast);
}

KERNEL vf multiply_add(enum k_pack_format format, vf a, vf b, vf sum)
{
#ifdef HAS_DOT_EXTENSIONS
    if (format == K_PACK_BF16_PAIR)
        return vf_dot_bf16_pairs(a, b, sum);
    if (format == K_PACK_I8_QUAD)
        return vf_dot_u8_i8_quads(a, b, sum);
#endif
    return format == K_PACK_F32 ? vf_fma(a, b, sum)
                                : add_accumulators(format, sum, vf_dot_i16_pairs(a, b));
}

/* Moves `accumulators` into `totals`, or adds them to it if `has_totals`. */
KERNEL void end_accumulation_run(vf accumulators[][TILE_VECTORS], vf *totals, bool has_totals,
                                 int row_count, int vector_count)
{
    if (has_totals) {
        UNROLLED_FOR (int i = 0; i < row_count * vector_count; i++)
            accumulators[i / vector_count][i % vector_count] += totals[i];
    }
    UNROLLED_FOR (int i = 0; i < row_count * vector_count; i++) {
        totals[i] = accumulators[i / vector_count][i % vector_count];
        accumulators[i / vector_count][i % vector_count] = vf_splat(0);
    }
}

KERNEL void multiply_tile(struct tile *tile, int64_t repeat, enum k_pack_format format,
                          int row_count, int vector_count)
{
    vf accumulators[TILE_ROWS][TILE_VECTORS];
    UNROLLED_FOR (int r = 0; r < row_count; r++)
        UNROLLED_FOR (int v = 0; v < vector_count; v++)
            accumulators[r][v] = vf_splat(0);

    /* The opaque pointer keeps these in memory, and the registers free for `accumulators`. */
    vf total_storage[TILE_ROWS * TILE_VECTORS], *totals = total_storage;
    OPAQUE(totals);
    bool has_totals = false;

    const int64_t a_step = tile->a_step, b_step = tile->b_step;
    const char *panel = tile->b + repeat * tile->b_advance;
    uintptr_t prefetch = tile->prefetch;
    for (const struct k_segment *segment = tile->segments; segment < tile->segments + tile->count;
         segment++) {
        if (format < K_PACK_I16_PAIR && segment->starts_run) {
            end_accumulation_run(accumulators, totals, has_totals, row_count, vector_count);
            has_totals = true;
        }
        const char *a[TILE_ROWS], *b = panel + segment->k * b_step;
        UNROLLED_FOR (int r = 0; r < row_count; r++)
            a[r] = segment->a[r];
        int64_t remaining_depth = segment->depth, offset = repeat * tile->a_advance;
        do {
            vf b_vectors[TILE_VECTORS];
            UNROLLED_FOR (int v = 0; v < vector_count; v++)
                b_vectors[v] = vf_load((const float *)b + (int64_t)v * LANES);
            __builtin_prefetch((const void *)prefetch, 0, 2);
            prefetch += tile->prefetch_step;
            UNROLLED_FOR (int r = 0; r < row_count; r++) {
                vf broadcast = broadcast_k_pack(format, a[r] + offset);
                UNROLLED_FOR (int v = 0; v < vector_count; v++)
                    accumulators[r][v] =
                        multiply_add(format, broadcast, b_vectors[v], accumulators[r][v]);
            }
            offset += a_step;
            b += b_step;
        } while (--remaining_depth);
    }
    tile->prefetch = prefetch;
    if (has_totals) {
        UNROLLED_FOR (int i = 0; i < row_count * vector_count; i++)
            accumulators[i / vector_count][i % vector_count] += totals[i];
    }
    store_accumulators(tile, repeat, accumulators, format, row_count, vector_count);
}

// clang-format off
#if VECTOR_REGISTERS >= 32
#define FOR_EACH_WIDTH(X, format, row_count) \
    X(format, row_count, 1) X(format, row_count, 2) \
    X(format, row_count, 3) X(format, row_count, 4)
#else
#define FOR_EACH_WIDTH(X, format, row_count) X(format, row_count, 1) X(format, row_count, 2)
#endif
#define FOR_EACH_SIZE(X, format) \
    FOR_EACH_WIDTH(X, format, 1) FOR_EACH_WIDTH(X, format, 2) FOR_EACH_WIDTH(X, format, 3) \
    FOR_EACH_WIDTH(X, format, 4) FOR_EACH_WIDTH(X, format, 5) FOR_EACH_WIDTH(X, format, 6)
#ifdef HAS_DOT_EXTENSIONS
#define FOR_EACH_EXTENSION(X) FOR_EACH_SIZE(X, K_PACK_BF16_PAIR) FOR_EACH_SIZE(X, K_PACK_I8_QUAD)
#else
#define FOR_EACH_EXTENSION(X)
#endif
#define FOR_EACH_KERNEL(X) \
    FOR_EACH_SIZE(X, K_PACK_F32) FOR_EACH_SIZE(X, K_PACK_I16_PAIR) FOR_EACH_EXTENSION(X)

#define DEFINE_KERNEL(format, row_count, vector_count) \
    static void tile_##format##_##row_count##x##vector_count(struct tile *tile) \
    { \
        for (int64_t repeat = 0; repeat < tile->repeat_count; repeat++) \
            multiply_tile(tile, repeat, format, row_count, vector_count); \
    }
#define KERNEL_ENTRY(format, row_count, vector_count) \
    [format][(row_count) - 1][(vector_count) - 1] = tile_##format##_##row_count##x##vector_count,

FOR_EACH_KERNEL(DEFINE_KERNEL)
gemm_microkernel *const gemm_microkernels[K_PACK_FORMAT_COUNT][TILE_ROWS][4] = {
    FOR_EACH_KERNEL(KERNEL_ENTRY)};
// clang-format on
