/* The solver "unpacked": matmul for which packing B costs more than it saves. That covers small
 * matrices, and a few rows times a large B, which is then read once and sequentially. A matmul with
 * few columns is transposed into the second case. */
#include <math.h>
#include <stdlib.h>

#include "engine/cpu/device.h"
#include "engine/cpu/gemm/gemm.h"
#include "engine/cpu/gemm/small_gemm.h"
#include "engine/cpu/ops/epilogue.h"
#include "engine/cpu/simd/load_store.h"

enum { NOT_TRANSPOSED, TRANSPOSED, VARIANT_COUNT };

/* Up to this many rows are computed together, in one pass over B. */
constexpr int MAX_SKINNY_ROWS = 16;
/* A reduction has three levels: segments, slices of this many terms, and the total. Together they
 * stay within CPU_MAX_SUM_DEPTH, whether segments are long and few or short and many. */
constexpr int64_t SLICE_TERMS = (int64_t)24 * CPU_MAX_RUN_TERMS;
constexpr int MAX_SEGMENTS = CPU_MAX_RUN_TERMS;
constexpr int MAX_DEPTH = 32768;
constexpr int MAX_COLUMNS = 4096;
/* The rows of a wide B that the hardware prefetcher can track at once. */
constexpr int MAX_STREAMS = 16;
/* The depth of a segment of B's columns that fits in L1. */
constexpr int COLUMN_SEGMENT_DEPTH = 512;
constexpr int PART_COLUMNS = 64;
constexpr int MAX_WIDENED_ELEMENTS = 1 << 17;

struct matmul {
    struct view view[SLOT_COUNT];
    enum slot source[SLOT_COUNT];
    bool is_b_row_major, streams_b, a_in_place, b_in_place, accumulates_in_output;
    enum dtype accumulator_type;
    int64_t row_count, depth, column_count, k_pack_size;
    int64_t segment_depth, tile_height; /* K-packs and rows that are processed together */
    int64_t row_parts, column_parts, unit_count;
};

/* A rectangle of one matrix of the batch, which starts at `row` and `column`. */
struct matrix_block {
    char *base[SLOT_COUNT];
    int64_t row, row_count, column, column_count;
};

static char *get_element_address(const struct matmul *m, const struct matrix_block *block,
                                 enum slot slot, int64_t row, int64_t column)
{
    const struct view *view = &m->view[slot];
    return block->base[slot] + (row * view->axis[1].stride + column * view->axis[2].stride) *
                                   dtype_get_size(view->dtype);
}

/* Copies rows of a matrix as float32 or int32, or as int16 if `in_pairs`; the row stride is the
 * same in each case. Returns the end of the copy. */
static float *widen_rows(const struct view *view, const char *source, int64_t row_count,
                         int64_t length, bool in_pairs, float *destination)
{
    for (int64_t r = 0; r < row_count; r++, destination += round_up(length, LANES)) {
        for (int64_t i = 0; i < length; i += LANES) {
            const vf value =
                lanes_load(view->dtype, source, r * view->axis[1].stride + i * view->axis[2].stride,
                           view->axis[2].stride, length - i);
            if (in_pairs)
                lanes_store_full(DTYPE_I16, destination + i / 2, value);
            else
                vf_store(destination + i, value);
        }
    }
    return destination;
}

/* Returns the floats between rows of accumulators in scratch memory: an odd number of cache lines.
 */
static int64_t get_accumulator_stride(int64_t column_count)
{
    return round_up(column_count, 2 * (int64_t)CACHE_LINE_FLOATS) + CACHE_LINE_FLOATS;
}

static struct strided_row get_operand_row(const struct matmul *m, const struct matrix_block *block,
                                          enum slot slot, int64_t r)
{
    const struct view *view = &m->view[slot];
    return view->dtype ? (struct strided_row){get_element_address(m, block, slot, block->row + r,
                                                                  block->column),
                                              view->dtype, view->axis[2].stride}
                       : (struct strided_row){};
}

static void multiply_row_major(const struct matmul *m, struct small_gemm *gemm, int64_t row_count,
                               int64_t depth)
{
    const int64_t tile_count = ceil_div(row_count, small_gemm_get_max_rows(gemm->b_type));
    const float *a = gemm->a;
    const char *b = gemm->b;
    float *c = gemm->c;
    const int64_t size = dtype_get_size(gemm->b_type),
                  complete_pack_count = depth >> (m->k_pack_size - 1);
    for (int64_t k = 0; k * m->k_pack_size < depth; k += gemm->depth) {
        /* An odd last term is processed separately; its row of B is read twice, once times zero. */
        gemm->depth =
            k < complete_pack_count ? min64(complete_pack_count - k, m->segment_depth) : 1;
        gemm->b_pair_offset = k < complete_pack_count ? gemm->b_stride / 2 : 0;
        gemm->b_wrap_bytes = (gemm->depth * gemm->b_stride - gemm->column_count) * size;
        gemm->is_first = k == 0;
        gemm->b = b + k * gemm->b_stride * size;
        for (int64_t tile = 0, row = 0; tile < tile_count; tile++, row += gemm->row_count) {
            gemm->row_count = ceil_div(row_count - row, tile_count - tile);
            gemm->a = a + row * gemm->a_stride + k;
            gemm->c = c + row * gemm->c_stride;
            small_gemm_multiply_row_major(gemm);
        }
    }
    gemm->b = b;
}

static void multiply_column_major(const struct matmul *m, struct small_gemm full, int64_t row_count,
                                  int64_t depth)
{
    struct small_gemm gemm = full;
    gemm.row_count = row_count;
    for (int64_t column = 0; column < full.column_count; column += LANES) {
        gemm.column_count = min64(full.column_count - column, LANES);
        gemm.c = full.c + column;
        for (int64_t k = 0; k < depth; k += m->segment_depth) {
            gemm.depth = min64(depth - k, m->segment_depth);
            gemm.is_first = k == 0;
            gemm.a = full.a + k;
            gemm.b = full.b + (column * full.b_stride + k) * dtype_get_size(full.b_type);
            small_gemm_multiply_column_major(&gemm);
        }
    }
}

/* Sums `depth` terms of each output. Leaves the pointers in `gemm` unchanged. */
static void multiply_slice(const struct matmul *m, struct small_gemm *gemm, int64_t row_count,
                           int64_t depth)
{
    const float *a = gemm->a;
    float *c = gemm->c;
    if (m->is_b_row_major)
        multiply_row_major(m, gemm, row_count, depth);
    else
        multiply_column_major(m, *gemm, row_count, depth);
    gemm->a = a;
    gemm->c = c;
}

/* Adds the floating-point results of all slices but the first to `full->c`, using
 * `slice_accumulators` as a temporary buffer. */
static void add_later_slices(const struct matmul *m, const struct small_gemm *full,
                             int64_t row_count, float *slice_accumulators)
{
    struct small_gemm gemm = *full;
    gemm.c = slice_accumulators;
    gemm.c_stride = get_accumulator_stride(full->column_count);
    for (int64_t k = SLICE_TERMS; k < m->depth; k += SLICE_TERMS) {
        gemm.a = full->a + k;
        gemm.b =
            full->b + k * (m->is_b_row_major ? full->b_stride : 1) * dtype_get_size(full->b_type);
        multiply_slice(m, &gemm, row_count, min64(m->depth - k, SLICE_TERMS));
        for (int64_t r = 0; r < row_count; r++) {
            float *totals = full->c + r * full->c_stride;
            for (int64_t i = 0, remaining_count = full->column_count; remaining_count > 0;
                 i += LANES, remaining_count -= LANES)
                vf_store_up_to(
                    totals + i,
                    vf_load_up_to(totals + i, remaining_count) +
                        vf_load_up_to(slice_accumulators + r * gemm.c_stride + i, remaining_count),
                    remaining_count);
        }
    }
}

static void multiply_row_tile(const struct plan *plan, const struct matrix_block *block,
                              struct small_gemm *gemm, float *scratch)
{
    const struct matmul *m = plan->state;
    if (m->a_in_place) {
        gemm->a = (const float *)get_element_address(m, block, SLOT_A, block->row, 0);
    } else {
        gemm->a = scratch;
        scratch = widen_rows(&m->view[SLOT_A], get_element_address(m, block, SLOT_A, block->row, 0),
                             block->row_count, m->depth, m->k_pack_size > 1, scratch);
    }
    gemm->c = m->accumulates_in_output
                  ? (float *)get_element_address(m, block, SLOT_OUT, block->row, block->column)
                  : scratch;
    const bool has_slices = m->accumulator_type == DTYPE_F32 && m->depth > SLICE_TERMS;
    multiply_slice(m, gemm, block->row_count, has_slices ? SLICE_TERMS : m->depth);
    if (has_slices)
        add_later_slices(m, gemm, block->row_count,
                         scratch + block->row_count * get_accumulator_stride(block->column_count));
    for (int64_t r = 0; r < block->row_count && !m->accumulates_in_output; r++)
        epilogue_apply_row(
            &(struct epilogue_operands){&plan->problem.activation,
                                        block->column_count,
                                        {scratch + r * gemm->c_stride, m->accumulator_type, 1},
                                        get_operand_row(m, block, SLOT_BIAS, r),
                                        get_operand_row(m, block, SLOT_RESIDUAL, r),
                                        get_operand_row(m, block, SLOT_OUT, r)});
}

/* Prefetches A one or two row tiles ahead, and B one matrix ahead. */
static void configure_prefetch(const struct matmul *m, const struct matrix_block *block,
                               int64_t row_count, struct small_gemm *gemm)
{
    const struct view *b = &m->view[SLOT_B];
    const int64_t step_count =
        ceil_div(row_count, TILE_ROWS) * m->depth *
        ceil_div(block->column_count, (int64_t)small_gemm_get_max_vectors(TILE_ROWS) * LANES);
    const uintptr_t a = (uintptr_t)get_element_address(m, block, SLOT_A, block->row, 0),
                    a_stride =
                        m->view[SLOT_A].axis[1].stride * dtype_get_size(m->view[SLOT_A].dtype),
                    next_a = a + max64(m->tile_height, 2 * (int64_t)TILE_ROWS) * a_stride,
                    next_b = (uintptr_t)block->base[SLOT_B] +
                             b->axis[0].stride * dtype_get_size(b->dtype);
    gemm->a_prefetcher = make_prefetcher(next_a, next_a + row_count * a_stride, step_count);
    gemm->b_prefetcher = make_prefetcher(
        next_b, next_b + m->depth * b->axis[1].stride * dtype_get_size(b->dtype), step_count);
}

static void multiply_units(const struct bound_stage *stage, int64_t task, void *scratch)
{
    const struct matmul *m = stage->plan->state;
    const struct view *b = &m->view[SLOT_B];
    struct small_gemm gemm = {
        .b_type = m->b_in_place ? b->dtype : DTYPE_F32,
        .streams_b = m->streams_b,
        .a_stride = m->a_in_place ? m->view[SLOT_A].axis[1].stride : round_up(m->depth, LANES),
        .b_stride = b->axis[m->is_b_row_major ? 1 : 2].stride * m->k_pack_size};
    const int64_t end = get_task_begin(task + 1, stage->task_count, m->unit_count),
                  row_tile_count = ceil_div(m->row_count, m->tile_height),
                  panel_count = ceil_div(m->column_count, PART_COLUMNS);
    for (int64_t unit = get_task_begin(task, stage->task_count, m->unit_count); unit < end;
         unit++) {
        const int64_t row_part = unit % m->row_parts,
                      column_part = unit / m->row_parts % m->column_parts,
                      batch = unit / m->row_parts / m->column_parts,
                      end_row = min64(get_task_begin(row_part + 1, m->row_parts, row_tile_count) *
                                          m->tile_height,
                                      m->row_count);
        struct matrix_block block = {
            .row = get_task_begin(row_part, m->row_parts, row_tile_count) * m->tile_height,
            .column = get_task_begin(column_part, m->column_parts, panel_count) * PART_COLUMNS};
        block.column_count =
            min64(get_task_begin(column_part + 1, m->column_parts, panel_count) * PART_COLUMNS,
                  m->column_count) -
            block.column;
        for (int slot = 0; slot < SLOT_COUNT; slot++)
            if (m->view[slot].dtype)
                block.base[slot] =
                    (char *)stage->buffer[m->source[slot]] +
                    batch * m->view[slot].axis[0].stride * dtype_get_size(m->view[slot].dtype);
        gemm.column_count = block.column_count;
        gemm.c_stride = m->accumulates_in_output ? m->view[SLOT_OUT].axis[1].stride
                                                 : get_accumulator_stride(block.column_count);
        configure_prefetch(m, &block, end_row - block.row, &gemm);
        float *free_scratch = scratch;
        gemm.b = get_element_address(m, &block, SLOT_B, 0, block.column);
        if (!m->b_in_place) {
            free_scratch = widen_rows(b, gemm.b, m->depth, block.column_count, false, scratch);
            gemm.b = scratch;
            gemm.b_stride = round_up(block.column_count, LANES);
        }
        for (; block.row < end_row; block.row += block.row_count) {
            /* The last row tile includes the remainder, since a tile with very few rows is slow. */
            block.row_count =
                end_row - block.row < 2 * m->tile_height ? end_row - block.row : m->tile_height;
            multiply_row_tile(stage->plan, &block, &gemm, free_scratch);
        }
    }
}

static void describe_matmul(const struct problem *p, bool transposed, struct matmul *m)
{
    for (enum slot slot = 0; slot < SLOT_COUNT; slot++) {
        m->source[slot] = transposed && slot <= SLOT_B ? SLOT_A + SLOT_B - slot : slot;
        const struct view *view = &p->view[m->source[slot]];
        m->view[slot] = *view;
        m->view[slot].axis[1] = view->axis[transposed ? 2 : 1];
        m->view[slot].axis[2] = view->axis[transposed ? 1 : 2];
    }
    const struct view *a = &m->view[SLOT_A], *b = &m->view[SLOT_B], *out = &m->view[SLOT_OUT];
    m->row_count = out->axis[1].size;
    m->depth = a->axis[2].size;
    m->column_count = out->axis[2].size;
    m->is_b_row_major = axis_has_stride(&b->axis[2], 1) &&
                        (m->column_count > 1 || !axis_has_stride(&b->axis[1], 1));
    m->a_in_place = a->dtype == DTYPE_F32 && axis_has_stride(&a->axis[2], 1);
    m->accumulator_type = b->dtype == DTYPE_I8 ? DTYPE_I32 : DTYPE_F32;
    m->k_pack_size = b->dtype == DTYPE_I8 && m->is_b_row_major ? 2 : 1;
    m->accumulates_in_output = out->dtype == m->accumulator_type &&
                               axis_has_stride(&out->axis[2], 1) &&
                               !problem_has_operand(p, SLOT_BIAS) &&
                               !problem_has_operand(p, SLOT_RESIDUAL) && !p->activation.kind;
}

/* Returns one core's time for one matrix of the batch. */
static double estimate_matrix_ns(const struct device *device, const struct matmul *m)
{
    const struct cpu_properties *properties = cpu_get_properties(device);
    const struct view *a = &m->view[SLOT_A], *b = &m->view[SLOT_B];
    const double slot_ns = LANES / properties->multiply_adds_per_ns,
                 row_count = (double)m->row_count,
                 vector_count = (double)ceil_div(m->column_count, LANES),
                 segment_count = (double)ceil_div(m->depth, m->segment_depth * m->k_pack_size),
                 b_bytes =
                     (double)m->depth * (double)m->column_count * (double)dtype_get_size(b->dtype);
    double issue_slot_count =
        row_count * vector_count * (2 * (double)round_up(m->depth, LANES) + 100 * segment_count);
    if (m->is_b_row_major) {
        const enum dtype b_type = m->b_in_place ? b->dtype : DTYPE_F32;
        const double tile_count = (double)ceil_div(m->row_count, small_gemm_get_max_rows(b_type)),
                     panel_count = ceil(vector_count / small_gemm_get_max_vectors(ceil_div(
                                                           m->row_count, (int64_t)tile_count)));
        const double slots_per_vector = b_type == DTYPE_I8
                                            ? 0.75 * row_count + 2.5 * tile_count
                                            : row_count * (b_type == DTYPE_F32 ? 1 : 1.3);
        const double slots_per_k = fmax(
            slots_per_vector * vector_count,
            tile_count * (m->segment_depth > 2 * MAX_STREAMS ? 9 * panel_count : 2 * vector_count));
        issue_slot_count =
            slots_per_k * (double)m->depth +
            segment_count * (row_count * vector_count + 20 * tile_count * panel_count);
    }
    /* Each row tile reads B again, which is slow if B is not cached or its rows are far apart. */
    const double pass_count = (double)ceil_div(m->row_count, m->tile_height);
    const bool is_b_cached = b_bytes < 0.3 * (double)properties->l2_bytes;
    const double memory_ns =
        cpu_estimate_stream_ns(b_bytes) * (is_b_cached ? 0.5
                                           : m->streams_b
                                               ? (m->segment_depth > MAX_STREAMS ? 0.68 : 0.61)
                                               : 0.55 * pass_count) +
        cpu_estimate_stream_ns(4 * row_count * (double)(m->depth + m->column_count)) * 0.5;
    const double widen_a_ns =
        m->a_in_place ? 0 : row_count * (double)m->depth * (a->axis[2].stride == 1 ? 0.05 : 0.7);
    const double widen_b_ns = m->b_in_place ? 0 : 0.05 * (double)m->depth * (double)m->column_count;
    const double epilogue_ns =
        m->accumulates_in_output
            ? 0
            : row_count * (10 + (double)m->column_count *
                                    (axis_has_stride(&m->view[SLOT_OUT].axis[2], 1) ? 0.06 : 0.8));
    return estimate_overlapped_ns(
               issue_slot_count * slot_ns * (is_b_cached || pass_count == 1 ? 1 : 1.1), memory_ns) +
           widen_a_ns + widen_b_ns + epilogue_ns + 25;
}

static bool build(struct search *, struct plan *plan)
{
    struct matmul *m = plan->state;
    describe_matmul(&plan->problem, plan->variant == TRANSPOSED, m);
    const struct view *b = &m->view[SLOT_B];
    const bool is_skinny = m->row_count <= MAX_SKINNY_ROWS;
    m->b_in_place = is_skinny || b->dtype == DTYPE_F32;
    if ((!m->is_b_row_major && !(is_skinny && axis_has_stride(&b->axis[1], 1))) ||
        (!m->b_in_place && (b->dtype == DTYPE_I8 ||
                            m->depth * round_up(m->column_count, LANES) > MAX_WIDENED_ELEMENTS)))
        return false;

    m->tile_height = is_skinny ? m->row_count : TILE_ROWS;
    m->streams_b =
        is_skinny && m->is_b_row_major && llabs(b->axis[1].stride) * dtype_get_size(b->dtype) > 512;
    /* Like those of B, the output's rows may be a power of two apart and share their cache sets. */
    m->accumulates_in_output &= !m->streams_b || m->row_count == 1;
    const int64_t pack_count = ceil_div(m->depth, m->k_pack_size),
                  max_segment_depth =
                      !m->is_b_row_major ? COLUMN_SEGMENT_DEPTH
                      : !m->streams_b    ? CPU_MAX_RUN_TERMS
                      : m->k_pack_size > 1
                          ? MAX_STREAMS / m->k_pack_size
                          : max64(MAX_STREAMS,
                                  ceil_div(min64(pack_count, SLICE_TERMS), MAX_SEGMENTS));
    m->segment_depth = m->is_b_row_major && pack_count <= SLICE_TERMS
                           ? ceil_div(pack_count, ceil_div(pack_count, max_segment_depth))
                           : max_segment_depth;

    const int64_t batch_size = b->axis[0].size,
                  panel_count = ceil_div(m->column_count, PART_COLUMNS);
    const double work_ns =
        (double)batch_size * estimate_matrix_ns(plan->device, m) + cpu_estimate_epilogue_ns(plan);
    /* Each row tile reads all of B, from main memory if B is large. */
    const double b_bytes = (double)(m->depth * m->column_count * dtype_get_size(b->dtype)),
                 pass_count = b_bytes > (double)cpu_get_properties(plan->device)->l2_bytes
                                  ? (double)ceil_div(m->row_count, m->tile_height)
                                  : 1,
                 max_work_ns = fmax(work_ns, cpu_estimate_cold_stream_ns((double)batch_size *
                                                                         pass_count * b_bytes) /
                                                 (m->streams_b ? 4 : 1));
    int64_t part_count = ceil_div(
        cpu_count_tasks_for_worst_case(plan->device, work_ns, max_work_ns, INT64_MAX), batch_size);
    /* Parts of B's rows should stay long. */
    if (m->streams_b)
        part_count =
            min64(part_count, max64(ceil_div(plan->device->worker_count, batch_size),
                                    cpu_count_target_tasks(max_work_ns / (double)batch_size)));
    m->row_parts = min64(part_count, ceil_div(m->row_count, m->tile_height));
    m->column_parts = max64(min64(ceil_div(part_count, m->row_parts), panel_count),
                            ceil_div(m->column_count, MAX_COLUMNS));
    m->unit_count = batch_size * m->row_parts * m->column_parts;
    cpu_add_stage(plan, PHASE_RUN, multiply_units,
                  cpu_count_tasks_for_worst_case(plan->device, work_ns, max_work_ns, m->unit_count),
                  work_ns);
    return true;
}

static const char *check_support(const struct device *, const struct problem *p)
{
    if (p->op != OP_MATMUL)
        return "the operation is not a matmul";
    const enum dtype a = p->view[SLOT_A].dtype;
    if (dtype_is_integer(a) && (a != DTYPE_I8 || p->view[SLOT_B].dtype != a))
        return "integer operands must both be int8";
    if (p->view[SLOT_OUT].rank > 3)
        return "there is more than one batch axis";
    return problem_get_reduction_size(p) > MAX_DEPTH ? "the reduction has more than 32768 terms"
                                                     : nullptr;
}

const struct solver ISA_NAME(solver_unpacked) = {.name = "unpacked",
                                                 .check_support = check_support,
                                                 .build = build,
                                                 .state_size = sizeof(struct matmul),
                                                 .variant_count = VARIANT_COUNT};
