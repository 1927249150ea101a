/* Implicit GEMM: OUT[row, column] is the sum over terms of A[row, term] B[term, column]. An element
 * of A is stored at its row's offset plus its term's, and is zero if the sum of their coordinates
 * is outside A. So one kernel computes matmul and convolution in every direction.
 *
 * A thread accumulates every sixteenth column of ROWS / 16 rows. */
#include "engine/gpu/kernels/load_store.cuh"

#define FRAGMENT_SIZE 16
#define MATRIX_WAVE_SIZE 64

struct tile_position {
    int64_t a_offset;
    int32_t coordinate[SPATIAL_RANK];
};

template <class Value, int ROWS, int COLUMNS> struct tile_memory {
    /* Four padding elements spread a column over the banks and keep rows aligned for wide loads. */
    alignas(16) Value a[TILE_TERMS][ROWS + 4];
    Value b[TILE_TERMS][COLUMNS + 4];
    tile_position row[ROWS], term[MAX_PARTIAL_SUM_TERMS];
    int64_t term_b_offset[MAX_PARTIAL_SUM_TERMS];
    int64_t row_output_offset[SLOT_COUNT - SLOT_BIAS][ROWS];
};

/* If `is_valid` is false, returns a position that is outside A whatever is added to it. */
DEVICE tile_position make_tile_position(const loop_position &p, bool is_valid)
{
    return {p.offset[SLOT_A],
            {is_valid ? p.coordinate[0] : -3 * MAX_COORDINATE, p.coordinate[1], p.coordinate[2]}};
}

/* A cell in a tile of TILE_TERMS by WIDTH elements. `index` is a row of A or a column of B. */
struct tile_cell {
    int term, index;
};

/* Returns the `i`th cell that this thread copies. */
template <int WIDTH> DEVICE tile_cell get_tile_cell(int i, bool is_term_fastest)
{
    int index = i * BLOCK_THREADS + threadIdx.x;
    return is_term_fastest ? tile_cell{index % TILE_TERMS, index / TILE_TERMS}
                           : tile_cell{index / WIDTH, index % WIDTH};
}

/* Returns the tile row of this thread's `i`th accumulators. */
template <int ROWS> DEVICE int get_accumulator_row(int i)
{
    const int thread = threadIdx.x;
    if (HAS_MATRIX_CORES)
        return thread / MATRIX_WAVE_SIZE * (ROWS / 4) + i / 4 * FRAGMENT_SIZE +
               thread % MATRIX_WAVE_SIZE / FRAGMENT_SIZE * 4 + i % 4;
    return thread / FRAGMENT_SIZE * (ROWS / FRAGMENT_SIZE) + i;
}

#if MATRIX_CORES_POSSIBLE
/* A wave multiplies 16 x 16 by 16 x 16. Lane l passes terms 4 (l / 16) to 4 (l / 16) + 3 of A's row
 * and of B's column l % 16, and holds those four rows of column l % 16 of the sums.
 *
 * f16 uses the f32 instruction, because gfx90a's f16 one flushes subnormal inputs to zero. */
template <class Element>
DEVICE void multiply_fragment(Element, const float *a, const float *b, float *sums)
{
    f32x4 c = {sums[0], sums[1], sums[2], sums[3]};
    UNROLL
    for (int k = 0; k < 4; k++)
        c = mfma_f32(a[k], b[k], c);
    UNROLL
    for (int i = 0; i < 4; i++)
        sums[i] = c[i];
}

DEVICE void multiply_fragment(bf16, const float *a, const float *b, float *sums)
{
    i16x4 packed_a = {}, packed_b = {};
    UNROLL
    for (int k = 0; k < 4; k++) {
        packed_a[k] = (int16_t)(__float_as_uint(a[k]) >> 16);
        packed_b[k] = (int16_t)(__float_as_uint(b[k]) >> 16);
    }
    f32x4 c = {sums[0], sums[1], sums[2], sums[3]};
    c = mfma_bf16(packed_a, packed_b, c);
    UNROLL
    for (int i = 0; i < 4; i++)
        sums[i] = c[i];
}

DEVICE void multiply_fragment(int8_t, const uint32_t *a, const uint32_t *b, uint32_t *sums)
{
    uint32_t packed_a = 0, packed_b = 0;
    UNROLL
    for (int k = 0; k < 4; k++) {
        packed_a |= (a[k] & 0xff) << 8 * k;
        packed_b |= (b[k] & 0xff) << 8 * k;
    }
    i32x4 c = {(int32_t)sums[0], (int32_t)sums[1], (int32_t)sums[2], (int32_t)sums[3]};
    c = mfma_i8((int32_t)packed_a, (int32_t)packed_b, c);
    UNROLL
    for (int i = 0; i < 4; i++)
        sums[i] = (uint32_t)c[i];
}

template <class Element, class Value, int ROWS, int COLUMNS>
DEVICE void multiply_on_matrix_cores(const tile_memory<Value, ROWS, COLUMNS> &tile,
                                     compensated_sum<Value> (*sums)[COLUMNS / FRAGMENT_SIZE])
{
    const int lane = threadIdx.x % FRAGMENT_SIZE,
              term = threadIdx.x % MATRIX_WAVE_SIZE / FRAGMENT_SIZE * 4;
    const int first_row = threadIdx.x / MATRIX_WAVE_SIZE * (ROWS / 4);
    UNROLL
    for (int i = 0; i < ROWS / FRAGMENT_SIZE; i += 4) {
        UNROLL
        for (int j = 0; j < COLUMNS / FRAGMENT_SIZE; j++) {
            Value a[4], b[4], c[4];
            UNROLL
            for (int k = 0; k < 4; k++) {
                a[k] = tile.a[term + k][first_row + i / 4 * FRAGMENT_SIZE + lane];
                b[k] = tile.b[term + k][j * FRAGMENT_SIZE + lane];
                c[k] = sums[i + k][j].partial;
            }
            multiply_fragment(Element(), a, b, c);
            UNROLL
            for (int k = 0; k < 4; k++)
                sums[i + k][j].partial = c[k];
        }
    }
}
#endif

template <class Element, class Value, int ROWS, int COLUMNS>
DEVICE void multiply_tile(const tile_memory<Value, ROWS, COLUMNS> &tile,
                          compensated_sum<Value> (*sums)[COLUMNS / FRAGMENT_SIZE])
{
#if MATRIX_CORES_POSSIBLE
    if (HAS_MATRIX_CORES)
        return multiply_on_matrix_cores<Element>(tile, sums);
#endif
    const int first_row = get_accumulator_row<ROWS>(0), lane = threadIdx.x % FRAGMENT_SIZE;
    UNROLL
    for (int term = 0; term < TILE_TERMS; term++) {
        Value b[COLUMNS / FRAGMENT_SIZE];
        UNROLL
        for (int j = 0; j < COLUMNS / FRAGMENT_SIZE; j++)
            b[j] = tile.b[term][j * FRAGMENT_SIZE + lane];
        UNROLL
        for (int i = 0; i < ROWS / FRAGMENT_SIZE; i++) {
            Value a = tile.a[term][first_row + i];
            UNROLL
            for (int j = 0; j < COLUMNS / FRAGMENT_SIZE; j++)
                sums[i][j].partial += a * b[j];
        }
    }
}

/* This thread's part of the next tile, which is loaded while the current one is multiplied. */
template <class Element, int ROWS, int COLUMNS> struct tile_prefetch {
    typedef tile_memory<widened<Element>, ROWS, COLUMNS> memory;
    static const int A_COUNT = ROWS * TILE_TERMS / BLOCK_THREADS;
    static const int B_COUNT = COLUMNS * TILE_TERMS / BLOCK_THREADS;
    Element a[A_COUNT], b[B_COUNT];

    /* `term_count` and `column_count` are the valid extents, and `b_offset` is the offset of the
     * first column in B. */
    DEVICE void load_global(const implicit_gemm_arguments &args, const memory &tile, int first,
                            int term_count, int column_count, int64_t b_offset)
    {
        const Element *a_data = (const Element *)args.operands.data[SLOT_A];
        const Element *b_data = (const Element *)args.operands.data[SLOT_B];
        UNROLL
        for (int i = 0; i < A_COUNT; i++) {
            tile_cell cell = get_tile_cell<ROWS>(i, args.is_a_term_fastest);
            const tile_position &r = tile.row[cell.index], &t = tile.term[first + cell.term];
            bool is_valid =
                is_inside(args.bounds, r.coordinate[0] + t.coordinate[0],
                          r.coordinate[1] + t.coordinate[1], r.coordinate[2] + t.coordinate[2]);
            a[i] = is_valid ? a_data[r.a_offset + t.a_offset] : Element();
        }
        UNROLL
        for (int i = 0; i < B_COUNT; i++) {
            tile_cell cell = get_tile_cell<COLUMNS>(i, args.is_b_term_fastest);
            int64_t offset = b_offset + tile.term_b_offset[first + cell.term] +
                             cell.index * args.columns.stride[SLOT_B];
            b[i] = first + cell.term < term_count && cell.index < column_count ? b_data[offset]
                                                                               : Element();
        }
    }

    DEVICE void store_shared(const implicit_gemm_arguments &args, memory &tile) const
    {
        UNROLL
        for (int i = 0; i < A_COUNT; i++) {
            tile_cell cell = get_tile_cell<ROWS>(i, args.is_a_term_fastest);
            tile.a[cell.term][cell.index] = widen(a[i]);
        }
        UNROLL
        for (int i = 0; i < B_COUNT; i++) {
            tile_cell cell = get_tile_cell<COLUMNS>(i, args.is_b_term_fastest);
            tile.b[cell.term][cell.index] = widen(b[i]);
        }
    }
};

DEVICE int clamp_count(int64_t value, int limit)
{
    return value < limit ? (int)value : limit;
}

/* Stores the FRAGMENT_SIZE columns from `first_column` on, whose sums are staged in `tile.a`. */
template <class Value, int ROWS, int COLUMNS>
DEVICE void store_strip(const implicit_gemm_arguments &args,
                        const tile_memory<Value, ROWS, COLUMNS> &tile, int row_count,
                        int64_t first_column)
{
    NO_UNROLL
    for (int i = 0; i < ROWS * FRAGMENT_SIZE / BLOCK_THREADS; i++) {
        tile_cell cell = get_tile_cell<ROWS>(i, args.is_out_column_fastest);
        if (cell.index >= row_count || first_column + cell.term >= args.columns.size)
            continue;
        loop_position p = {};
        UNROLL
        for (int slot = SLOT_BIAS; slot < SLOT_COUNT; slot++)
            p.offset[slot] = tile.row_output_offset[slot - SLOT_BIAS][cell.index];
        store_with_epilogue(args.operands,
                            advance_position(p, args.columns, first_column + cell.term),
                            tile.a[cell.term][cell.index]);
    }
}

template <class Element, int ROWS, int COLUMNS>
DEVICE void implicit_gemm(const implicit_gemm_arguments &args)
{
    static_assert(FRAGMENT_SIZE == TILE_TERMS, "a strip of outputs reuses the memory of A's tile");
    typedef tile_prefetch<Element, ROWS, COLUMNS> prefetch;
    SHARED(typename prefetch::memory, tile);
    const int thread = threadIdx.x;
    int64_t block = get_block_index(args.operands);
    const int64_t first_column =
        divmod_in_place(block, (args.columns.size + COLUMNS - 1) / COLUMNS) * COLUMNS;
    const int64_t first_row =
        divmod_in_place(block, (args.rows.iteration_count + ROWS - 1) / ROWS) * ROWS;
    const int64_t split = divmod_in_place(block, args.split_k.split_count);
    const int row_count = clamp_count(args.rows.iteration_count - first_row, ROWS);
    const int column_count = clamp_count(args.columns.size - first_column, COLUMNS);

    loop_position start = locate_iteration(get_origin(args.bounds), args.batches, block);
    start.offset[SLOT_OUT] += split * args.split_k.stride;
    const int64_t b_offset = advance_position(start, args.columns, first_column).offset[SLOT_B];
    if (thread < ROWS) {
        loop_position p =
            locate_iteration(start, args.rows, thread < row_count ? first_row + thread : 0);
        tile.row[thread] = make_tile_position(p, thread < row_count);
        UNROLL
        for (int slot = SLOT_BIAS; slot < SLOT_COUNT; slot++)
            tile.row_output_offset[slot - SLOT_BIAS][thread] = p.offset[slot];
    }

    compensated_sum<widened<Element>> sums[ROWS / FRAGMENT_SIZE][COLUMNS / FRAGMENT_SIZE] = {};
    const int64_t split_end = (split + 1) * args.split_k.terms_per_split;
    const int64_t end =
        split_end < args.terms.iteration_count ? split_end : args.terms.iteration_count;
    for (int64_t first_term = split * args.split_k.terms_per_split; first_term < end;
         first_term += MAX_PARTIAL_SUM_TERMS) {
        const int term_count = clamp_count(end - first_term, MAX_PARTIAL_SUM_TERMS);
        if (thread < MAX_PARTIAL_SUM_TERMS) {
            loop_position p = locate_iteration(loop_position{}, args.terms,
                                               thread < term_count ? first_term + thread : 0);
            tile.term[thread] = make_tile_position(p, thread < term_count);
            tile.term_b_offset[thread] = p.offset[SLOT_B];
        }
        __syncthreads();
        prefetch next;
        next.load_global(args, tile, 0, term_count, column_count, b_offset);
        for (int term = 0; term < term_count; term += TILE_TERMS) {
            next.store_shared(args, tile);
            __syncthreads();
            if (term + TILE_TERMS < term_count)
                next.load_global(args, tile, term + TILE_TERMS, term_count, column_count, b_offset);
            multiply_tile<Element>(tile, sums);
            __syncthreads();
        }
        UNROLL
        for (int i = 0; i < ROWS / FRAGMENT_SIZE; i++) {
            UNROLL
            for (int j = 0; j < COLUMNS / FRAGMENT_SIZE; j++)
                flush_partial_sum(sums[i][j]);
        }
    }

    UNROLL
    for (int j = 0; j < COLUMNS / FRAGMENT_SIZE; j++) {
        if (j > 0)
            __syncthreads();
        UNROLL
        for (int i = 0; i < ROWS / FRAGMENT_SIZE; i++)
            tile.a[thread % FRAGMENT_SIZE][get_accumulator_row<ROWS>(i)] = sums[i][j].value();
        __syncthreads();
        store_strip(args, tile, row_count, first_column + j * FRAGMENT_SIZE);
    }
}
