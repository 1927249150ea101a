/* Fused attention with an online softmax; engine/attention.h defines it. A block computes
 * ATTENTION_TILE queries by ATTENTION_TILE output columns of one head, and visits the keys in tiles
 * of that size. Each thread has a square of scores and a square of outputs, for the same queries.
 */
#include <float.h>

#include "engine/gpu/kernels/load_store.cuh"

constexpr int ATTENTION_THREAD_TILE = 4;
/* Adjacent threads that share their queries. They are in one wave. */
constexpr int ATTENTION_ROW_THREADS = ATTENTION_TILE / ATTENTION_THREAD_TILE;
constexpr int ATTENTION_TILE_TERMS = 32;
static_assert(ATTENTION_ROW_THREADS * ATTENTION_ROW_THREADS == BLOCK_THREADS);

/* One term of each sum. The last vector is padding against bank conflicts. */
typedef floats<ATTENTION_THREAD_TILE> attention_line[ATTENTION_ROW_THREADS + 1];
typedef float attention_square[ATTENTION_THREAD_TILE][ATTENTION_THREAD_TILE];

struct attention_tiles {
    attention_line queries[ATTENTION_TILE_TERMS];
    attention_line keys_or_values[ATTENTION_TILE_TERMS];
    attention_line probabilities[ATTENTION_TILE];
};

/* One head of an operand. */
struct attention_matrix {
    int slot;
    int64_t offset;
    axis rows, columns;
};

DEVICE attention_matrix get_head_matrix(const problem &p, int slot, int64_t head)
{
    const view &operand = p.view[slot];
    const int rank = p.view[SLOT_OUT].rank;
    int64_t offset = 0;
    for (int i = rank - 3; i >= 0; i--)
        offset += divmod_in_place(head, p.view[SLOT_OUT].axis[i].size) * operand.axis[i].stride;
    return {slot, offset, operand.axis[rank - 2], operand.axis[rank - 1]};
}

/* Returns 0 outside `matrix`. */
DEVICE float load_matrix_element(const operands &o, const attention_matrix &matrix, int64_t row,
                                 int64_t column)
{
    if (row >= matrix.rows.size || column >= matrix.columns.size)
        return 0;
    return load_element<float>(
        o, matrix.slot, matrix.offset + row * matrix.rows.stride + column * matrix.columns.stride);
}

/* Loads ATTENTION_TILE_TERMS terms, which are columns of `matrix` if `IS_TRANSPOSED` and otherwise
 * rows. Adjacent threads read adjacent columns. */
template <bool IS_TRANSPOSED>
DEVICE void load_attention_tile(const operands &o, const attention_matrix &matrix,
                                int64_t first_row, int64_t first_column, float scale,
                                attention_line *tile)
{
    constexpr int WIDTH = IS_TRANSPOSED ? ATTENTION_TILE_TERMS : ATTENTION_TILE;
    UNROLL
    for (int step = 0; step < ATTENTION_TILE * ATTENTION_TILE_TERMS / BLOCK_THREADS; step++) {
        const int index = step * BLOCK_THREADS + (int)threadIdx.x;
        const int row = index / WIDTH, column = index % WIDTH;
        const int term = IS_TRANSPOSED ? column : row, position = IS_TRANSPOSED ? row : column;
        tile[term][position / ATTENTION_THREAD_TILE].element[position % ATTENTION_THREAD_TILE] =
            scale * load_matrix_element(o, matrix, first_row + row, first_column + column);
    }
}

/* Sets `products` to this thread's square of the product of two tiles. */
DEVICE void multiply_attention_tiles(const attention_line *left, const attention_line *right,
                                     attention_square &products)
{
    UNROLL
    for (int term = 0; term < ATTENTION_TILE_TERMS; term++) {
        const floats<ATTENTION_THREAD_TILE> a = left[term][threadIdx.x / ATTENTION_ROW_THREADS],
                                            b = right[term][threadIdx.x % ATTENTION_ROW_THREADS];
        UNROLL
        for (int i = 0; i < ATTENTION_THREAD_TILE; i++) {
            UNROLL
            for (int j = 0; j < ATTENTION_THREAD_TILE; j++)
                products[i][j] = a.element[i] * b.element[j] + (term ? products[i][j] : 0);
        }
    }
}

/* Returns to the threads that share a query the sum of their values, or the largest. */
DEVICE float reduce_across_row(float value, bool is_maximum)
{
    UNROLL
    for (int mask = ATTENTION_ROW_THREADS / 2; mask; mask /= 2) {
        const float other = shuffle_xor(value, mask);
        value = is_maximum ? fmaxf(value, other) : value + other;
    }
    return value;
}

DEVICE_OUT_OF_LINE float apply_soft_cap(float score, float soft_cap)
{
    return soft_cap * tanhf(score / soft_cap);
}

/* Applies the soft cap, the mask and the band. Sets `has_key` unless they add -infinity. */
DEVICE float adjust_score(const attention_arguments &args, const attention_matrix &mask,
                          int64_t query, int64_t key, float score, bool &has_key)
{
    const attention_settings &settings = args.settings;
    if (settings.soft_cap > 0)
        score = apply_soft_cap(score, settings.soft_cap);
    /* An absent mask has no rows. */
    float addend = load_matrix_element(args.operands, mask, query, key);
    if (settings.mask_selects) {
        score = addend != 0 ? settings.masked_score : score;
        addend = 0;
    }
    if (settings.has_band &&
        (key - query < settings.min_distance || key - query > settings.max_distance))
        addend -= INFINITY;
    has_key |= addend != -INFINITY;
    return score + addend;
}

DEVICE void compute_attention(const attention_arguments &args)
{
    constexpr int SIDE = ATTENTION_THREAD_TILE;
    SHARED(attention_tiles, tiles);
    const operands &o = args.operands;
    int64_t head = get_block_index(o);
    const int64_t first_column = divmod_in_place(head, args.column_tile_count) * ATTENTION_TILE;
    const int64_t first_query = divmod_in_place(head, args.query_tile_count) * ATTENTION_TILE;
    const attention_matrix queries = get_head_matrix(args.problem, SLOT_QUERY, head),
                           keys = get_head_matrix(args.problem, SLOT_KEY, head),
                           values = get_head_matrix(args.problem, SLOT_VALUE, head),
                           mask = get_head_matrix(args.problem, SLOT_MASK, head);
    const int thread_row = threadIdx.x / ATTENTION_ROW_THREADS * SIDE,
              thread_column = threadIdx.x % ATTENTION_ROW_THREADS * SIDE;

    compensated_sum<float> outputs[SIDE][SIDE] = {}, sums[SIDE] = {};
    bool has_key[SIDE] = {};
    /* A finite maximum gives a score of -infinity the exponential 0. A NaN score need not reach the
     * maximum, because it reaches the sum. */
    float maxima[SIDE] = {-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX};
    for (int64_t first_key = 0; first_key < keys.rows.size; first_key += ATTENTION_TILE) {
        attention_square scores = {}, products;
        for (int64_t term = 0; term < keys.columns.size; term += ATTENTION_TILE_TERMS) {
            __syncthreads();
            load_attention_tile<true>(o, queries, first_query, term, args.settings.scale,
                                      tiles.queries);
            load_attention_tile<true>(o, keys, first_key, term, 1, tiles.keys_or_values);
            __syncthreads();
            multiply_attention_tiles(tiles.queries, tiles.keys_or_values, products);
            UNROLL
            for (int i = 0; i < SIDE * SIDE; i++)
                scores[i / SIDE][i % SIDE] += products[i / SIDE][i % SIDE];
        }
        UNROLL
        for (int i = 0; i < SIDE; i++) {
            float maximum = maxima[i];
            UNROLL
            for (int j = 0; j < SIDE; j++) {
                const int64_t key = first_key + thread_column + j;
                scores[i][j] = key < keys.rows.size
                                   ? adjust_score(args, mask, first_query + thread_row + i, key,
                                                  scores[i][j], has_key[i])
                                   : -INFINITY;
                maximum = fmaxf(maximum, scores[i][j]);
            }
            maximum = reduce_across_row(maximum, true);
            const float factor = expf(maxima[i] - maximum);
            maxima[i] = maximum;
            sums[i] = {sums[i].total * factor, sums[i].partial * factor};
            UNROLL
            for (int j = 0; j < SIDE; j++) {
                const float exponential = expf(scores[i][j] - maximum);
                tiles.probabilities[thread_column + j][thread_row / SIDE].element[i] = exponential;
                sums[i].partial += exponential;
                outputs[i][j] = {outputs[i][j].total * factor, outputs[i][j].partial * factor};
            }
            flush_partial_sum(sums[i]);
        }
        NO_UNROLL
        for (int term = 0; term < ATTENTION_TILE && first_key + term < keys.rows.size;
             term += ATTENTION_TILE_TERMS) {
            __syncthreads();
            load_attention_tile<false>(o, values, first_key + term, first_column, 1,
                                       tiles.keys_or_values);
            __syncthreads();
            multiply_attention_tiles(tiles.probabilities + term, tiles.keys_or_values, products);
            UNROLL
            for (int i = 0; i < SIDE * SIDE; i++) {
                outputs[i / SIDE][i % SIDE].partial += products[i / SIDE][i % SIDE];
                flush_partial_sum(outputs[i / SIDE][i % SIDE]);
            }
        }
    }

    const attention_matrix out = get_head_matrix(args.problem, SLOT_OUT, head);
    const attention_guard guard = args.settings.guard;
    UNROLL
    for (int i = 0; i < SIDE; i++) {
        const float sum = reduce_across_row(sums[i].value(), false);
        const bool is_guarded =
            guard == ATTENTION_GUARD_NAN
                ? !(sum > 0)
                : guard == ATTENTION_GUARD_FULLY_MASKED && reduce_across_row(has_key[i], true) == 0;
        const int64_t query = first_query + thread_row + i;
        UNROLL
        for (int j = 0; j < SIDE; j++) {
            const int64_t column = first_column + thread_column + j;
            if (query >= out.rows.size || column >= out.columns.size)
                continue;
            float result = is_guarded ? 0 : outputs[i][j].value() / sum;
            NO_UNROLL
            for (int64_t key = 0; is_guarded && key < keys.rows.size; key++)
                result += 0 * load_matrix_element(o, values, key, column);
            store_element(o, out.offset + query * out.rows.stride + column * out.columns.stride,
                          result);
        }
    }
}
