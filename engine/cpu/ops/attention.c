/* Fused attention with an online softmax; engine/attention.h defines it.
 *
 * Each vector lane is one query. The GEMM microkernel computes transposed scores, K Q^T, for a
 * block of keys and a panel of queries, and then adds V^T P^T to the transposed output. So the
 * softmax needs no reduction across lanes, and a query's bits depend on no other query.
 *
 * A work unit is a range of one head's queries. A long sequence of keys is split into stages, whose
 * results are merged in double precision in the workspace. */
#include <float.h>
#include <math.h>

#include "engine/cpu/gemm/microkernel.h"
#include "engine/cpu/ops/aux_ops.h"
#include "engine/cpu/simd/load_store.h"

enum {
    /* One run of a sum, in complete tiles. */
    MAX_BLOCK_KEYS = CPU_MAX_RUN_TERMS / TILE_ROWS * TILE_ROWS,
    /* Each block rounds the running sums twice. */
    MAX_STAGE_KEYS = MAX_BLOCK_KEYS * (CPU_MAX_RUN_COUNT / 2 - 2),
    MAX_UNIT_QUERIES = 256,
    /* Keeps a packed block's rows from mapping to the same cache sets. */
    ROW_PADDING = 16,
    MAX_PACKED_ROW_LENGTH = ATTENTION_MAX_HEAD_SIZE + ROW_PADDING,
};

/* No score of operands below this magnitude overflows. */
constexpr float MAX_BOUNDED_MAGNITUDE = 1e17F;

/* A task's scratch memory. A panel is a matrix with PANEL_COLUMNS columns, one for each query. */
struct scratch {
    float maxima[MAX_UNIT_QUERIES], sums[MAX_UNIT_QUERIES];
    /* Not 0 if the mask and the band leave the query any key. */
    int32_t has_key[MAX_UNIT_QUERIES];
    /* For each column of V, the sum of 0 times its elements: the output of a guarded query. */
    float guarded_output[ATTENTION_MAX_HEAD_SIZE];
    float scores[CPU_MAX_RUN_TERMS * PANEL_COLUMNS], mask[CPU_MAX_RUN_TERMS * PANEL_COLUMNS];
    float keys[MAX_BLOCK_KEYS * MAX_PACKED_ROW_LENGTH];
    float values[MAX_BLOCK_KEYS * MAX_PACKED_ROW_LENGTH];
    float query_panels[MAX_UNIT_QUERIES * ATTENTION_MAX_HEAD_SIZE];
    float output_panels[MAX_UNIT_QUERIES * ATTENTION_MAX_HEAD_SIZE];
};
static_assert(sizeof(struct scratch) <= CPU_SCRATCH_BYTES);

struct matrix {
    enum dtype dtype;
    char *data;
    struct axis rows, columns;
};

struct partition {
    int64_t head_count, query_count, key_count, head_size, value_size;
    int64_t unit_queries, units_per_head, stage_keys, stage_count;
    double unit_ns; /* in one stage */
};

/* A work unit in one stage. */
struct unit {
    const struct attention_settings *settings;
    struct scratch *scratch;
    struct matrix operand[SLOT_COUNT];
    int64_t first_query, query_count, head_size, value_size;
    int64_t first_key, key_count; /* of the current block */
};

static struct partition partition_work(const struct plan *plan)
{
    const struct view *views = plan->problem.view;
    const int last = views[SLOT_OUT].rank - 1;
    struct partition p = {.query_count = views[SLOT_QUERY].axis[last - 1].size,
                          .key_count = views[SLOT_KEY].axis[last - 1].size,
                          .head_size = views[SLOT_KEY].axis[last].size,
                          .value_size = views[SLOT_VALUE].axis[last].size};
    p.head_count = view_count_elements(&views[SLOT_OUT]) / (p.query_count * p.value_size);

    /* The time to load one element of each operand. */
    double load_ns[SLOT_COUNT];
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        const struct axis *axes = &views[slot].axis[last - 1];
        load_ns[slot] = axes[0].stride == 1 || axes[1].stride == 1 ? 0.25 : 4;
    }
    const struct attention_settings *settings = &((const struct aux_op *)plan->state)->attention;
    const struct axis *mask = &views[SLOT_MASK].axis[last - 1];
    const int softmax_multiply_adds = settings->soft_cap > 0 ? 80 : 30;
    const double score_ns = (double)(p.head_size + p.value_size + softmax_multiply_adds) /
                                cpu_get_properties(plan->device)->multiply_adds_per_ns +
                            (mask[0].stride ? load_ns[SLOT_MASK] : 0);
    const double key_ns =
        (double)p.head_size * load_ns[SLOT_KEY] + (double)p.value_size * load_ns[SLOT_VALUE];
    const double query_ns =
        (double)p.head_size * load_ns[SLOT_QUERY] + (double)p.value_size * load_ns[SLOT_OUT];

    /* The stages determine the order of the sums, so they do not depend on the batch size. */
    const double max_stage_keys = CPU_TARGET_TASK_NS / (PANEL_COLUMNS * score_ns + key_ns);
    p.stage_count = ceil_div(p.key_count, (int64_t)fmin(ceil(max_stage_keys), MAX_STAGE_KEYS));
    p.stage_keys = ceil_div(p.key_count, p.stage_count);
    p.stage_count = ceil_div(p.key_count, p.stage_keys);

    const double panel_ns = PANEL_COLUMNS * ((double)p.stage_keys * score_ns + query_ns);
    const int64_t panel_count = ceil_div(p.query_count, PANEL_COLUMNS);
    const int64_t max_unit_panels =
        (int64_t)fmin(fmax(CPU_TARGET_TASK_NS / panel_ns, 1), MAX_UNIT_QUERIES / PANEL_COLUMNS);
    const int64_t min_units_per_head =
        max64(ceil_div(panel_count, max_unit_panels),
              ceil_div(2 * (int64_t)plan->device->worker_count, p.head_count));
    p.unit_queries = ceil_div(panel_count, min_units_per_head) * PANEL_COLUMNS;
    p.units_per_head = ceil_div(p.query_count, p.unit_queries);
    p.unit_ns =
        (double)min64(p.unit_queries, round_up(p.query_count, LANES)) / PANEL_COLUMNS * panel_ns +
        (double)p.stage_keys * key_ns + 200;
    return p;
}

static struct matrix get_head_matrix(const struct bound_stage *stage, int slot, int64_t head)
{
    const struct view *view = &stage->plan->problem.view[slot];
    if (!view->dtype)
        return (struct matrix){};
    int64_t offset = 0;
    for (int i = view->rank - 3; i >= 0; i--) {
        offset += head % view->axis[i].size * view->axis[i].stride;
        head /= view->axis[i].size;
    }
    return (struct matrix){view->dtype,
                           (char *)stage->buffer[slot] + offset * dtype_get_size(view->dtype),
                           view->axis[view->rank - 2], view->axis[view->rank - 1]};
}

static struct matrix slice_rows(struct matrix matrix, int64_t first, int64_t count)
{
    matrix.data += first * matrix.rows.stride * dtype_get_size(matrix.dtype);
    matrix.rows.size = count;
    return matrix;
}

static struct matrix transpose_matrix(struct matrix matrix)
{
    return (struct matrix){matrix.dtype, matrix.data, matrix.columns, matrix.rows};
}

/* Converts `source` to float32 rows that are `row_length` apart, in complete vectors. */
static void pack_matrix(struct matrix source, float *packed, int64_t row_length)
{
    const int64_t row_count = source.rows.size, column_count = source.columns.size;
    if (source.rows.stride == 1 && source.columns.stride != 1 && source.columns.stride) {
        for (int64_t column = 0; column < column_count; column += LANES) {
            for (int64_t row = 0; row < row_count; row += LANES) {
                const int count = (int)min64(row_count - row, LANES);
                vf rows[LANES];
                lanes_load_transposed(source.dtype,
                                      source.data + (column * source.columns.stride + row) *
                                                        dtype_get_size(source.dtype),
                                      source.columns.stride,
                                      (int)min64(column_count - column, LANES), count, rows);
                for (int i = 0; i < count; i++)
                    vf_store(packed + (row + i) * row_length + column, rows[i]);
            }
        }
        return;
    }
    const bool is_float32 = source.dtype == DTYPE_F32;
    for (int64_t row = 0; row < row_count; row++, packed += row_length) {
        const int64_t offset = row * source.rows.stride;
        int64_t column = 0;
        if (is_float32 && source.columns.stride == 1)
            for (; column + LANES <= column_count; column += LANES) {
                vf elements = vf_load((const float *)source.data + offset + column);
                IN_REGISTER(elements); /* a call to memcpy is slower for short rows */
                vf_store(packed + column, elements);
            }
        for (; column < column_count; column += LANES)
            vf_store(packed + column,
                     is_float32 && !source.columns.stride
                         ? vf_splat(((const float *)source.data)[offset])
                         : lanes_load(source.dtype, source.data,
                                      offset + column * source.columns.stride,
                                      source.columns.stride, column_count - column));
    }
}

static int64_t get_packed_row_length(int64_t column_count)
{
    return round_up(column_count, LANES) + ROW_PADDING;
}

/* Returns whether all elements of a packed matrix are below MAX_BOUNDED_MAGNITUDE. */
static bool is_bounded(const float *packed, int64_t row_count, int64_t column_count,
                       int64_t row_length)
{
    vi is_below = ~(vi){};
    for (int64_t row = 0; row < row_count; row++)
        for (int64_t column = 0; column < column_count; column += LANES)
            is_below &= vf_abs(vf_load(packed + row * row_length + column)) < MAX_BOUNDED_MAGNITUDE;
    return !vi_any(~is_below);
}

/* Multiplies the float32 matrix `a` by the panel `b`, into the panel `c`, or adds the product. */
static void multiply_by_panel(struct matrix a, const float *b, int64_t column_count, float *c,
                              bool accumulates)
{
    struct k_segment segments[ATTENTION_MAX_HEAD_SIZE / CPU_MAX_RUN_TERMS];
    struct tile tile = {.segments = segments,
                        .count = ceil_div(a.columns.size, CPU_MAX_RUN_TERMS),
                        .a_step = a.columns.stride * K_PACK_BYTES,
                        .b = (const char *)b,
                        .b_step = (int64_t)PANEL_COLUMNS * K_PACK_BYTES,
                        .column_count = column_count,
                        .addend_step = LANES,
                        .a_advance = TILE_ROWS * a.rows.stride * K_PACK_BYTES,
                        .prefetch = (uintptr_t)b};
    tile.c_advance = tile.addend_advance = TILE_ROWS * tile.b_step;
    for (int64_t row = 0; row < a.rows.size;) {
        const int64_t height = min64(a.rows.size - row, TILE_ROWS);
        for (int64_t i = 0; i < tile.count; i++) {
            const int64_t k = i * CPU_MAX_RUN_TERMS;
            segments[i].k = k;
            segments[i].depth = min64(a.columns.size - k, CPU_MAX_RUN_TERMS);
            segments[i].starts_run = i > 0;
            for (int r = 0; r < height; r++)
                segments[i].a[r] =
                    a.data + (row + r) * a.rows.stride * K_PACK_BYTES + k * tile.a_step;
        }
        for (int r = 0; r < height; r++) {
            tile.c[r] = c + (row + r) * PANEL_COLUMNS;
            tile.addend[r] = accumulates ? tile.c[r] : nullptr;
        }
        tile.repeat_count = (a.rows.size - row) / height;
        get_microkernel(K_PACK_F32, height, column_count)(&tile);
        row += tile.repeat_count * height;
    }
}

static struct matrix view_packed_block(float *packed, int64_t key_count, int64_t column_count)
{
    return (struct matrix){DTYPE_F32, (char *)packed,
                           make_axis(key_count, get_packed_row_length(column_count)),
                           make_axis(column_count, 1)};
}

/* Returns the distance from the unit's query `query` to the first key of the block. */
static int64_t get_block_distance(const struct unit *unit, int64_t query)
{
    return unit->first_key - unit->first_query - query;
}

/* Returns the first key of the block, relative to it, whose distance from `query` is at least
 * `distance`. The result is clamped to a range that keeps it outside the block if it was. */
static int32_t find_key_at_distance(const struct unit *unit, int64_t query, int64_t distance)
{
    return (int32_t)min64(max64(distance - get_block_distance(unit, query), -PANEL_COLUMNS - 1),
                          MAX_BLOCK_KEYS);
}

/* Applies the soft cap, the mask and the band to the scores of the vector of queries at `query`. */
static void adjust_scores(const struct unit *unit, int64_t query)
{
    const struct attention_settings settings = *unit->settings;
    const int64_t end = unit->key_count * PANEL_COLUMNS;
    float *scores = unit->scratch->scores + query % PANEL_COLUMNS;
    const float *mask = unit->scratch->mask + query % PANEL_COLUMNS;
    bool has_mask = unit->operand[SLOT_MASK].dtype;
    for (int64_t i = 0; settings.soft_cap > 0 && i < end; i += PANEL_COLUMNS)
        vf_store(scores + i, vf_tanh(vf_load(scores + i) / settings.soft_cap) * settings.soft_cap);
    if (settings.mask_selects) {
        for (int64_t i = 0; i < end; i += PANEL_COLUMNS)
            vf_store(scores + i, vf_select(vf_load(mask + i) != 0, vf_splat(settings.masked_score),
                                           vf_load(scores + i)));
        has_mask = false;
    }
    vi *has_key = (vi *)(unit->scratch->has_key + query);
    if (!has_mask && !settings.has_band) {
        *has_key = ~(vi){};
        return;
    }
    const vi first = vi_lane_indices() + find_key_at_distance(unit, query, settings.min_distance),
             last = vi_lane_indices() + find_key_at_distance(unit, query, settings.max_distance);
    vi is_unmasked = *has_key, key = {};
    for (int64_t i = 0; i < end; i += PANEL_COLUMNS, key += 1) {
        vf addend = has_mask ? vf_load(mask + i) : vf_splat(0);
        if (settings.has_band)
            addend += vf_select((key < first) | (key > last), vf_splat(-INFINITY), vf_splat(0));
        is_unmasked |= addend != -INFINITY;
        vf_store(scores + i, vf_load(scores + i) + addend);
    }
    *has_key = is_unmasked;
}

/* Replaces each of `count` vectors x <= 0 with e^x, computed as 2^n times a polynomial fit of 2^r
 * for |r| <= 1 / 2. It takes a third fewer instructions than vf_exp_of_negative, and its relative
 * error is below 3e-7 + 1.4e-8 |x|. From min_exponent down, n is -127 and the result 0. */
KERNEL void exponentiate_vectors(vf *x, int count)
{
    static const float fit[] = {0.0013264726F, 0.00967151272F, 0.0555073375F,
                                0.240222421F,  0.693146978F,   1};
    const float min_exponent = -88, log2_e = 1.44269504F,
                biased_rounding_constant = 0x1.8p23F + 127;
    vf r[MAX_INTERLEAVED_VECTORS], power[MAX_INTERLEAVED_VECTORS];
    UNROLLED_FOR (int i = 0; i < count; i++) {
        const vf exponent = vf_max(vf_splat(min_exponent), x[i]),
                 shifted = vf_fma(exponent, vf_splat(log2_e), vf_splat(biased_rounding_constant));
        r[i] = vf_fma(exponent, vf_splat(log2_e), biased_rounding_constant - shifted);
        power[i] = (vf)((vu)shifted << 23);
        x[i] = vf_splat(fit[0]);
    }
    UNROLLED_FOR (int k = 1; k < 6; k++) {
        UNROLLED_FOR (int i = 0; i < count; i++) {
            x[i] = vf_fma(x[i], r[i], vf_splat(fit[k]));
            IN_REGISTER(x[i]);
        }
    }
    UNROLLED_FOR (int i = 0; i < count; i++)
        x[i] *= power[i];
}

/* Replaces the scores of the vector of queries at `query` with exponentials relative to their
 * running maxima, and adds those to the running sums. Returns the factor for earlier results. */
static vf exponentiate_scores(const struct unit *unit, int64_t query)
{
    constexpr int64_t COUNT = MAX_INTERLEAVED_VECTORS;
    struct scratch *scratch = unit->scratch;
    float *scores = scratch->scores + query % PANEL_COLUMNS;
    const int64_t key_count = round_up(unit->key_count, COUNT);
    for (int64_t key = unit->key_count; key < key_count; key++)
        vf_store(scores + key * PANEL_COLUMNS, vf_splat(-INFINITY));

    /* A NaN score need not reach the maximum, because it reaches the sum. */
    const vf old_maximum = vf_load(scratch->maxima + query);
    vf x[COUNT];
    UNROLLED_FOR (int i = 0; i < COUNT; i++)
        x[i] = old_maximum;
    for (int64_t key = 0; key < key_count; key += COUNT)
        UNROLLED_FOR (int i = 0; i < COUNT; i++)
            x[i] = vf_max(vf_load(scores + (key + i) * PANEL_COLUMNS), x[i]);
    const vf maximum = vf_max(vf_max(x[0], x[1]), vf_max(x[2], x[3]));

    vf sum = {};
    for (int64_t key = 0; key < key_count; key += COUNT) {
        UNROLLED_FOR (int i = 0; i < COUNT; i++)
            x[i] = vf_load(scores + (key + i) * PANEL_COLUMNS) - maximum;
        exponentiate_vectors(x, COUNT);
        UNROLLED_FOR (int i = 0; i < COUNT; i++)
            vf_store(scores + (key + i) * PANEL_COLUMNS, x[i]);
        sum += (x[0] + x[1]) + (x[2] + x[3]);
    }
    const vf factor = vf_exp_of_negative(maximum - old_maximum);
    vf_store(scratch->maxima + query, maximum);
    vf_store(scratch->sums + query, vf_load(scratch->sums + query) * factor + sum);
    return factor;
}

/* Adds the current block of keys to the results of the panel of queries at `query`. */
static void accumulate_panel(const struct unit *unit, int64_t query)
{
    struct scratch *scratch = unit->scratch;
    const int64_t query_count = min64(unit->query_count - query, PANEL_COLUMNS),
                  column_count = round_up(query_count, LANES);
    float *output = scratch->output_panels + query * unit->value_size;
    multiply_by_panel(view_packed_block(scratch->keys, unit->key_count, unit->head_size),
                      scratch->query_panels + query * unit->head_size, column_count,
                      scratch->scores, false);
    const struct matrix mask = unit->operand[SLOT_MASK];
    if (mask.dtype)
        pack_matrix(slice_rows(transpose_matrix(slice_rows(mask, query, query_count)),
                               unit->first_key, unit->key_count),
                    scratch->mask, PANEL_COLUMNS);
    for (int64_t column = 0; column < column_count; column += LANES) {
        adjust_scores(unit, query + column);
        const vf factor = exponentiate_scores(unit, query + column);
        if (!vi_any(factor != 1))
            continue;
        for (int64_t i = column; i < unit->value_size * PANEL_COLUMNS; i += PANEL_COLUMNS)
            vf_store(output + i, vf_load(output + i) * factor);
    }
    multiply_by_panel(
        transpose_matrix(view_packed_block(scratch->values, unit->key_count, unit->value_size)),
        scratch->scores, column_count, output, true);
}

static bool is_panel_outside_band(const struct unit *unit, int64_t query)
{
    const int64_t distance = get_block_distance(unit, query);
    return unit->settings->has_band &&
           (distance - (PANEL_COLUMNS - 1) > unit->settings->max_distance ||
            distance + unit->key_count - 1 < unit->settings->min_distance);
}

/* `may_skip` is set if the queries and the mask cannot make a score outside the band NaN. */
static void accumulate_block(const struct unit *unit, bool may_skip)
{
    struct scratch *scratch = unit->scratch;
    const int64_t key_length = get_packed_row_length(unit->head_size),
                  value_length = get_packed_row_length(unit->value_size);
    pack_matrix(slice_rows(unit->operand[SLOT_KEY], unit->first_key, unit->key_count),
                scratch->keys, key_length);
    pack_matrix(slice_rows(unit->operand[SLOT_VALUE], unit->first_key, unit->key_count),
                scratch->values, value_length);
    may_skip = may_skip &&
               is_bounded(scratch->keys, unit->key_count, unit->head_size, key_length) &&
               is_bounded(scratch->values, unit->key_count, unit->value_size, value_length);
    for (int64_t column = 0; unit->settings->guard && column < unit->value_size; column += LANES) {
        vu bits = (vu)vf_load(scratch->guarded_output + column);
        for (int64_t key = 0; key < unit->key_count; key++)
            bits |= (vu)(vf_load(scratch->values + key * value_length + column) * 0);
        vf_store(scratch->guarded_output + column, vf_abs((vf)bits));
    }
    for (int64_t query = 0; query < unit->query_count; query += PANEL_COLUMNS)
        if (!may_skip || !is_panel_outside_band(unit, query))
            accumulate_panel(unit, query);
}

/* Computes the unit's unnormalized results for the keys from `first_key` up to `end_key`. */
static void accumulate_keys(struct unit *unit, int64_t first_key, int64_t end_key)
{
    struct scratch *scratch = unit->scratch;
    const int64_t padded_count = round_up(unit->query_count, PANEL_COLUMNS);
    const float scale = unit->settings->scale;
    bool may_skip = unit->settings->has_band && !unit->operand[SLOT_MASK].dtype;
    for (int64_t query = 0; query < unit->query_count; query += PANEL_COLUMNS) {
        const int64_t count = min64(unit->query_count - query, PANEL_COLUMNS);
        float *panel = scratch->query_panels + query * unit->head_size;
        pack_matrix(transpose_matrix(slice_rows(unit->operand[SLOT_QUERY], query, count)), panel,
                    PANEL_COLUMNS);
        for (int64_t row = 0; row < unit->head_size * PANEL_COLUMNS; row += PANEL_COLUMNS)
            for (int64_t i = row; i < row + count; i += LANES)
                vf_store(panel + i, vf_load(panel + i) * scale);
        may_skip = may_skip && is_bounded(panel, unit->head_size, count, PANEL_COLUMNS);
    }
    /* A finite maximum gives a score of -infinity the exponential 0. */
    for (int64_t query = 0; query < padded_count; query++) {
        scratch->maxima[query] = -FLT_MAX;
        scratch->sums[query] = 0;
        scratch->has_key[query] = 0;
    }
    memset(scratch->output_panels, 0, (size_t)(padded_count * unit->value_size) * sizeof(float));
    memset(scratch->guarded_output, 0, (size_t)round_up(unit->value_size, LANES) * sizeof(float));

    const int64_t block_count = ceil_div(end_key - first_key, MAX_BLOCK_KEYS),
                  block_keys = round_up(ceil_div(end_key - first_key, block_count), TILE_ROWS);
    for (unit->first_key = first_key; unit->first_key < end_key; unit->first_key += block_keys) {
        unit->key_count = min64(end_key - unit->first_key, block_keys);
        accumulate_block(unit, may_skip);
    }
}

/* In the workspace, a unit has its guarded output and then one record for each query. A record has
 * these fields, followed by the unnormalized output. */
enum { RECORD_MAXIMUM, RECORD_SUM, RECORD_HAS_KEY, RECORD_OUTPUT };

static int64_t count_unit_totals(const struct partition *p)
{
    return p->value_size + min64(p->unit_queries, p->query_count) * (RECORD_OUTPUT + p->value_size);
}

/* Adds this stage's results to `totals`, and replaces them with the totals so far. */
static void merge_stage(const struct unit *unit, double *totals, bool is_first_stage)
{
    struct scratch *scratch = unit->scratch;
    const int64_t record_length = RECORD_OUTPUT + unit->value_size;
    if (is_first_stage)
        memset(totals, 0,
               (size_t)(unit->value_size + unit->query_count * record_length) * sizeof *totals);
    for (int64_t i = 0; i < unit->value_size; i++)
        scratch->guarded_output[i] = (float)(totals[i] += scratch->guarded_output[i]);
    for (int64_t query = 0; query < unit->query_count; query++) {
        double *record = totals + unit->value_size + query * record_length;
        const double old_maximum = is_first_stage ? -FLT_MAX : record[RECORD_MAXIMUM],
                     maximum = fmax(old_maximum, scratch->maxima[query]),
                     old_factor = exp(old_maximum - maximum),
                     factor = exp(scratch->maxima[query] - maximum);
        record[RECORD_MAXIMUM] = maximum;
        record[RECORD_SUM] = record[RECORD_SUM] * old_factor + scratch->sums[query] * factor;
        record[RECORD_HAS_KEY] += scratch->has_key[query] != 0;
        scratch->sums[query] = (float)record[RECORD_SUM];
        scratch->has_key[query] = record[RECORD_HAS_KEY] != 0;
        const int64_t column = query % PANEL_COLUMNS;
        float *output = scratch->output_panels + (query - column) * unit->value_size + column;
        double *total = record + RECORD_OUTPUT;
        for (int64_t i = 0; i < unit->value_size; i++) {
            total[i] = total[i] * old_factor + output[i * PANEL_COLUMNS] * factor;
            output[i * PANEL_COLUMNS] = (float)total[i];
        }
    }
}

static void write_output(const struct unit *unit)
{
    const struct scratch *scratch = unit->scratch;
    const struct matrix out = unit->operand[SLOT_OUT];
    const enum attention_guard guard = unit->settings->guard;
    for (int64_t query = 0; query < unit->query_count; query += LANES) {
        const int64_t column = query % PANEL_COLUMNS;
        const float *output = scratch->output_panels + (query - column) * unit->value_size + column;
        const vf sum = vf_load(scratch->sums + query), reciprocal = 1 / sum;
        const vi is_guarded = guard == ATTENTION_GUARD_NAN ? ~(sum > 0)
                              : guard ? *(const vi *)(scratch->has_key + query) == 0
                                      : (vi){};
        for (int64_t first = 0; first < unit->value_size; first += LANES) {
            vf rows[LANES];
            UNROLLED_FOR (int i = 0; i < LANES; i++) {
                const int64_t row = min64(first + i, unit->value_size - 1);
                rows[i] = vf_select(is_guarded, vf_splat(scratch->guarded_output[row]),
                                    vf_load(output + row * PANEL_COLUMNS) * reciprocal);
            }
            vf_transpose(rows);
            for (int i = 0; i < min64(unit->query_count - query, LANES); i++)
                lanes_store(out.dtype, out.data,
                            (query + i) * out.rows.stride + first * out.columns.stride,
                            out.columns.stride, unit->value_size - first, rows[i]);
        }
    }
}

static void run_units(const struct bound_stage *stage, int64_t task, void *scratch)
{
    const struct partition p = partition_work(stage->plan);
    const int64_t unit_count = p.head_count * p.units_per_head,
                  end = get_task_begin(task + 1, stage->task_count, unit_count),
                  first_key = stage->stage * p.stage_keys;
    for (int64_t index = get_task_begin(task, stage->task_count, unit_count); index < end;
         index++) {
        struct unit unit = {.settings = &((const struct aux_op *)stage->plan->state)->attention,
                            .scratch = scratch,
                            .first_query = index % p.units_per_head * p.unit_queries,
                            .head_size = p.head_size,
                            .value_size = p.value_size};
        unit.query_count = min64(p.query_count - unit.first_query, p.unit_queries);
        for (int slot = 0; slot < SLOT_COUNT; slot++) {
            struct matrix matrix = get_head_matrix(stage, slot, index / p.units_per_head);
            if (matrix.dtype && slot != SLOT_KEY && slot != SLOT_VALUE)
                matrix = slice_rows(matrix, unit.first_query, unit.query_count);
            unit.operand[slot] = matrix;
        }
        accumulate_keys(&unit, first_key, min64(first_key + p.stage_keys, p.key_count));
        if (p.stage_count > 1)
            merge_stage(&unit,
                        (double *)stage->buffer[BUFFER_WORKSPACE] + index * count_unit_totals(&p),
                        stage->stage == 0);
        if (stage->stage == p.stage_count - 1)
            write_output(&unit);
    }
}

void aux_op_add_attention(struct plan *plan)
{
    const struct partition p = partition_work(plan);
    const int64_t unit_count = p.head_count * p.units_per_head;
    const double work_ns = p.unit_ns * (double)unit_count;
    if (p.stage_count > 1)
        plan_reserve_workspace(plan, unit_count * count_unit_totals(&p) * (int64_t)sizeof(double));
    for (int64_t stage = 0; stage < p.stage_count; stage++)
        cpu_add_stage(plan, PHASE_RUN, run_units,
                      cpu_count_tasks(plan->device, work_ns, unit_count), work_ns);
}
