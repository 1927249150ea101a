/* Partitions a GEMM into tasks and cache blocks, and estimates its cost. */
#include <math.h>
#include <stdlib.h>

#include "engine/cpu/gemm/gemm.h"
#include "engine/cpu/simd/prefetch.h"
#include "engine/solvers/solvers.h"

constexpr int MIN_SLICE_DEPTH = 1024;
constexpr int MAX_ROWS_IN_CACHE = 256;
/* Limits the planner's time for counting the taps that fall in the padding. */
constexpr int MAX_COUNTED_TAPS = 256;
constexpr double NS_PER_TILE = 4.0;
constexpr double NS_PER_CALL = 4.0;
constexpr double NS_PER_SEGMENT = 3.0;
constexpr double MAX_NS_PER_SEGMENT = 12.0;
constexpr double MAX_NS_PER_PACKED_ELEMENT = 3.0;
constexpr double NS_PER_ISOLATED_CACHE_LINE = 14.0;

struct gemm_request gemm_make_request(const struct plan *plan, gemm_describe_function *describe,
                                      int column_axis)
{
    struct gemm_request request = {
        .describe = describe, .problem = plan->problem, .column_axis = column_axis};
    bindings_inherit(request.bindings);
    return request;
}

const char *gemm_check_types(const struct device *device, const struct problem *problem,
                             int64_t tap_length)
{
    enum dtype a = problem->view[SLOT_A].dtype;
    if (a == DTYPE_F32 || a == DTYPE_I8)
        return nullptr;
    if (a == DTYPE_BF16 && problem->view[SLOT_B].dtype == a && cpu_get_properties(device)->has_bf16)
        return tap_length % 2 ? "bfloat16 needs an even reduction length" : nullptr;
    return "the processor has no multiply instruction for this element type";
}

bool gemm_choose_format(struct search *search, struct plan *plan, struct gemm_request *request,
                        int k_axis, int64_t group_count)
{
    struct view *a = &request->problem.view[SLOT_A];
    /* The compensation row of K_PACK_I8_QUAD covers the full reduction, which rules out split-K. */
    bool uses_quads = cpu_get_properties(plan->device)->has_vnni &&
                      problem_get_reduction_size(&request->problem) <= GEMM_MAX_SLICE_TERMS;
    request->format = a->dtype == DTYPE_F32    ? K_PACK_F32
                      : a->dtype == DTYPE_BF16 ? K_PACK_BF16_PAIR
                      : uses_quads             ? K_PACK_I8_QUAD
                                               : K_PACK_I16_PAIR;
    enum dtype dtype = get_k_pack_dtype(request->format);
    bool has_complete_k_packs =
        a->axis[k_axis].size / group_count % get_k_pack_size(request->format) == 0;
    if (dtype == DTYPE_F32 ||
        (dtype == a->dtype && has_complete_k_packs && axis_has_stride(&a->axis[k_axis], 1)))
        return true;

    /* A tap's last K-pack may extend into the following data. Those elements are multiplied by
     * zeros in B, which is safe only for integers, and need one spare K-pack at the end of the
     * buffer. */
    struct view source_view = *a;
    struct binding source = request->bindings[SLOT_A];
    *a = view_make_dense(a, dtype, k_axis);
    request->bindings[SLOT_A] = (struct binding){
        BUFFER_WORKSPACE, plan_reserve_workspace(plan, view_count_bytes(a) + K_PACK_BYTES), 0};
    return plan_add_copy(search, plan, PHASE_RUN, &source_view, source, a,
                         request->bindings[SLOT_A]);
}

/* Merges row axes into the last one while a single stride addresses both in every operand. */
static void merge_row_axes(struct gemm *gemm)
{
    const int last = ROW_AXES - 1;
    for (int i = last - 1; i >= 0; i--) {
        bool can_merge = !gemm->bounds[last - 1].limit && (!i || !gemm->bounds[i - 1].limit);
        for (int slot = 0; slot < SLOT_COUNT && gemm->row_sizes[i] > 1; slot++) {
            const int64_t *row = gemm->operand[slot].row_strides;
            can_merge &= slot == SLOT_B || row[i] == row[last] * gemm->row_sizes[last];
        }
        if (!can_merge)
            return;
        gemm->row_sizes[last] *= gemm->row_sizes[i];
        gemm->row_sizes[i] = 1;
    }
}

static void describe_gemm(const struct gemm_request *request, struct gemm *gemm)
{
    const struct problem *p = &request->problem;
    *gemm = (struct gemm){.format = request->format,
                          .activation = p->activation,
                          .constant_b = p->constant_b,
                          .row_mask_offset = request->row_mask_offset,
                          .row_sizes = {1, 1, 1, 1},
                          .slice_count = 1,
                          .non_padding_fraction = 1};
    gemm->b = (struct panel_source){.dtype = p->view[SLOT_B].dtype,
                                    .tap = {{.size = 1}, {.size = 1}, {.size = 1}}};
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        gemm->operand[slot] =
            (struct gemm_operand){.dtype = p->view[slot].dtype, .binding = request->bindings[slot]};
    request->describe(p, gemm);
    gemm->b.im2col_problem = request->im2col_problem;
    merge_row_axes(gemm);

    gemm->row_count = gemm->row_sizes[0];
    gemm->column_count = gemm->b.column.size;
    gemm->depth = gemm->tap_depth = ceil_div(gemm->b.inner_k.size, get_k_pack_size(gemm->format));
    for (int i = 0; i < TAP_AXES; i++) {
        gemm->row_count *= gemm->row_sizes[i + 1];
        gemm->depth *= gemm->b.tap[i].size;
    }
}

static double estimate_multiply_ns(const struct device *device, const struct gemm *gemm,
                                   int64_t row_count, int64_t column_count, int64_t depth)
{
    double peak = cpu_get_properties(device)->multiply_adds_per_ns /
                  (gemm->format == K_PACK_I16_PAIR ? 1.3 : 1);
    int64_t segment_count = ceil_div(
        depth, gemm->tap_depth * (gemm_has_contiguous_taps(gemm) ? gemm->b.tap[2].size : 1));
    double indirection_ns = (NS_PER_TILE + NS_PER_SEGMENT * (double)segment_count) *
                            (double)ceil_div(column_count, GEMM_DEEP_BLOCK_COLUMNS);
    double call_overhead_ns = NS_PER_CALL * (double)(ceil_div(depth, GEMM_MAX_SEGMENT_DEPTH) *
                                                     ceil_div(column_count, PANEL_COLUMNS));
    return estimate_microkernel_ns(peak, row_count, column_count, (double)depth) +
           (double)ceil_div(row_count, TILE_ROWS) * (indirection_ns + call_overhead_ns);
}

static double estimate_total_ns(const struct device *device, const struct gemm *gemm)
{
    return (double)gemm_get_batch_size(gemm) *
           estimate_multiply_ns(device, gemm, gemm->row_count, gemm->column_count, gemm->depth);
}

static int64_t count_min_slices(const struct gemm *gemm)
{
    if (gemm->format == K_PACK_I8_QUAD)
        return 1;
    return ceil_div(gemm->depth, GEMM_MAX_SLICE_TERMS / get_k_pack_size(gemm->format));
}

static int64_t count_slices(const struct device *device, const struct gemm *gemm)
{
    int64_t min_count = count_min_slices(gemm);
    if (gemm->format >= K_PACK_I16_PAIR)
        return min_count;
    /* Split-K is the only source of parallelism for a small output with a long reduction. */
    int64_t item_count = gemm_get_batch_size(gemm) *
                         ceil_div(gemm->row_count, 16 * (int64_t)TILE_ROWS) *
                         ceil_div(gemm->column_count, PANEL_COLUMNS);
    int64_t preferred_count =
        cpu_count_tasks(device, estimate_total_ns(device, gemm), INT64_MAX) / item_count;
    int64_t count_for_threads = gemm->depth > 8 * (int64_t)MIN_SLICE_DEPTH && !gemm->row_mask_offset
                                    ? min64(preferred_count, gemm->depth / MIN_SLICE_DEPTH)
                                    : 1;
    return max64(min_count, count_for_threads);
}

/* Returns whether a single stride addresses all of K in B, across taps. */
static bool has_uniform_k_stride(const struct panel_source *b)
{
    int64_t stride = b->inner_k.size * b->inner_k.stride;
    for (int i = TAP_AXES - 1; i >= 0; stride *= b->tap[i--].size)
        if (b->tap[i].size > 1 && (!stride || !axis_has_stride(&b->tap[i], stride)))
            return false;
    return true;
}

/* Returns how many rows of an unpacked B stay in the cache. Strides that are multiples of 1024
 * bytes map to few cache sets. */
static int64_t count_cacheable_rows(const struct panel_source *b)
{
    return b->inner_k.stride * K_PACK_BYTES % 1024 ? MAX_ROWS_IN_CACHE : 16;
}

static void choose_b_packing_mode(struct gemm *gemm)
{
    const struct panel_source *b = &gemm->b;
    bool has_one_tap = gemm->depth == gemm->tap_depth,
         rows_contiguous = axis_has_stride(&b->column, 1);
    if (!gemm->row_mask_offset &&
        (gemm->constant_b || gemm->format == K_PACK_I8_QUAD || !(has_one_tap || rows_contiguous)))
        gemm->b_packing_mode = B_PREPACKED;
    else if (!b->im2col_problem && has_uniform_k_stride(b) && rows_contiguous &&
             !b->inner_k.blocked && b->dtype == DTYPE_F32 &&
             (gemm->row_count <= 2 * (int64_t)TILE_ROWS || gemm->depth <= count_cacheable_rows(b) ||
              llabs(b->inner_k.stride) <= 2 * (int64_t)PANEL_COLUMNS))
        gemm->b_packing_mode = B_UNPACKED;
    else
        gemm->b_packing_mode = B_PACKED_BY_TASK;
}

/* Returns the fraction of all (row, tap) pairs that are not padding. */
static double compute_non_padding_fraction(const struct gemm *gemm)
{
    double fraction = 1;
    for (int i = 0; i < TAP_AXES; i++) {
        const struct tap_bounds *bounds = &gemm->bounds[i];
        int64_t row_count = gemm->row_sizes[i + 1], tap_count = gemm->b.tap[i].size,
                in_bounds_count = 0;
        if (!bounds->limit || tap_count > MAX_COUNTED_TAPS)
            continue;
        for (int64_t tap = 0; tap < tap_count; tap++) {
            int64_t shift = bounds->pad - tap * bounds->dilation;
            int64_t first = ceil_div(max64(shift, 0), bounds->step),
                    end = ceil_div(max64(bounds->limit + shift, 0), bounds->step);
            in_bounds_count += max64(min64(end, row_count) - first, 0);
        }
        fraction *= (double)in_bounds_count / (double)(row_count * tap_count);
    }
    return fraction;
}

/* Sets the depth of a block: at most `max_depth` if the error bound allows, which limits the runs
 * in a block plus the blocks in a slice. Returns false if no depth keeps the bound. */
static bool choose_block_depth(struct gemm *gemm, int64_t max_depth)
{
    int64_t slice = ceil_div(gemm->depth, gemm->slice_count), run = gemm_get_run_depth(gemm);
    int64_t extent = min64(gemm_get_max_block_extent(gemm), slice);
    for (int64_t limit = max_depth;; limit = min64(limit + run, GEMM_MAX_BLOCK_DEPTH)) {
        int64_t depth = ceil_div(extent, ceil_div(extent, limit));
        if (depth < gemm->depth && gemm->tap_depth <= depth / 2)
            depth -= depth % gemm->tap_depth;
        gemm->block_depth = depth;
        int64_t addition_count =
            ceil_div(depth, run) - 1 + ceil_div(slice, extent) * ceil_div(extent, depth) - 1;
        if (gemm->format >= K_PACK_I16_PAIR || addition_count <= CPU_MAX_RUN_COUNT)
            return true;
        if (limit == GEMM_MAX_BLOCK_DEPTH)
            return false;
    }
}

static bool choose_blocks(const struct device *device, struct gemm *gemm)
{
    /* The L2 cache holds the current block and the prefetched one, in addition to A and the output.
     */
    int64_t budget_bytes = min64(cpu_get_properties(device)->l2_bytes / 4, GEMM_MAX_BLOCK_BYTES);
    int64_t max_depth = min64(
        budget_bytes / get_panel_row_bytes(min64(gemm->column_count, GEMM_DEEP_BLOCK_COLUMNS)),
        GEMM_MAX_BLOCK_DEPTH);
    double fraction = compute_non_padding_fraction(gemm);
    if (fraction < 0.93 && gemm->tap_depth >= CPU_MAX_RUN_TERMS &&
        gemm->depth > 2 * gemm->tap_depth && gemm->slice_count == 1 &&
        gemm->format != K_PACK_I8_QUAD)
        gemm->non_padding_fraction = fraction + 0.03;
    if (!choose_block_depth(gemm, max_depth)) {
        gemm->non_padding_fraction = 1;
        if (!choose_block_depth(gemm, max_depth))
            return false;
    }
    gemm->block_panels = GEMM_DEEP_BLOCK_COLUMNS / PANEL_COLUMNS;
    if (gemm->block_depth == gemm->depth)
        gemm->block_panels =
            min64(max64(budget_bytes / (get_panel_row_bytes(PANEL_COLUMNS) * gemm->depth),
                        gemm->block_panels),
                  GEMM_MAX_BLOCK_PANELS);
    return true;
}

/* Returns whether many narrow groups are interleaved in each row, so that a unit touches isolated
 * cache lines that defeat the hardware prefetcher. A parent plan may be what loops over the groups.
 */
static bool has_narrow_groups(const struct gemm *gemm)
{
    const int last = ROW_AXES - 1;
    return gemm->column_count <= CACHE_LINE_FLOATS &&
           gemm->operand[SLOT_OUT].row_strides[last] >= 8 * gemm->column_count &&
           gemm->operand[SLOT_A].row_strides[last] >= 8 * gemm->b.inner_k.size;
}

/* Returns one core's time for the largest unit of a partition into `row_parts` by `column_parts`.
 * Sets `max_ns` to its time if the operands come from main memory and each tap is a separate
 * segment, as happens next to the padding. */
static double estimate_unit_ns(const struct device *device, const struct gemm *gemm,
                               int64_t row_parts, int64_t column_parts, double *max_ns)
{
    int64_t row_count = min64(ceil_div(ceil_div(gemm->row_count, TILE_ROWS), row_parts) * TILE_ROWS,
                              gemm->row_count);
    int64_t column_count =
        min64(ceil_div(ceil_div(gemm->column_count, PANEL_COLUMNS), column_parts) * PANEL_COLUMNS,
              gemm->column_count);
    int64_t depth = ceil_div(gemm->depth, gemm->slice_count);
    double b_pack_count = (double)depth * (double)round_up(column_count, LANES);
    double a_pack_count =
        (double)row_count *
        (double)(gemm->depth > gemm->tap_depth ? min64(depth, 2 * gemm->tap_depth) : depth);
    /* Reading short parts of long rows is slow. */
    if (gemm->b_packing_mode == B_UNPACKED &&
        llabs(gemm->b.inner_k.stride) > 2 * (int64_t)PANEL_COLUMNS)
        b_pack_count *= 1.5;
    double arithmetic_ns = estimate_multiply_ns(device, gemm, row_count, column_count, depth) *
                           gemm->non_padding_fraction;
    double memory_ns =
        cpu_estimate_stream_ns(K_PACK_BYTES * (a_pack_count + b_pack_count +
                                               (double)row_count * (double)column_count)) *
        0.6;
    double packing_ns =
        gemm->b_packing_mode == B_PACKED_BY_TASK
            ? (double)(depth * round_up(column_count, LANES) * get_k_pack_size(gemm->format)) *
                  estimate_pack_ns(&gemm->b) * 0.6
            : 0;
    double scatter_ns = gemm->operand[SLOT_OUT].column_stride > 1
                            ? 0.8 * (double)row_count * (double)column_count
                            : 0;
    double stall_ns = has_narrow_groups(gemm) ? NS_PER_ISOLATED_CACHE_LINE * (double)row_count : 0;
    double activation_ns = cpu_estimate_activation_ns(device, &gemm->activation) *
                           (double)row_count * (double)column_count;
    double ns = estimate_overlapped_ns(arithmetic_ns, memory_ns) + activation_ns + packing_ns +
                scatter_ns + stall_ns + 40;
    bool merges_all_taps = gemm_has_contiguous_taps(gemm) && !gemm->bounds[0].limit &&
                           !gemm->bounds[1].limit && !gemm->bounds[2].limit;
    double segment_count =
        (double)(ceil_div(row_count, TILE_ROWS) * ceil_div(column_count, GEMM_DEEP_BLOCK_COLUMNS)) *
        (double)ceil_div(depth, gemm->tap_depth * (merges_all_taps ? gemm->b.tap[2].size : 1));
    double pack_count = a_pack_count + b_pack_count + (double)row_count * (double)column_count;
    *max_ns = fmax(fmax(ns, MAX_NS_PER_SEGMENT * segment_count),
                   cpu_estimate_cold_stream_ns(K_PACK_BYTES * pack_count));
    return ns;
}

/* Chooses the numbers of row and column parts. Returns one core's time for all units, and sets
 * `max_work_ns` to that time in the worst case. */
static double partition_work(const struct device *device, struct gemm *gemm, double *max_work_ns)
{
    int64_t outer_count = gemm_get_batch_size(gemm) * gemm->slice_count;
    int64_t tile_count = ceil_div(gemm->row_count, TILE_ROWS),
            panel_count = ceil_div(gemm->column_count, PANEL_COLUMNS);
    double max_unit_ns, undivided_ns = estimate_unit_ns(device, gemm, 1, 1, &max_unit_ns);
    int64_t max_task_count = cpu_count_tasks_for_worst_case(
        device, (double)outer_count * undivided_ns, (double)outer_count * max_unit_ns, INT64_MAX);
    int64_t min_row_parts = ceil_div(tile_count, GEMM_MAX_TASK_ROWS / TILE_ROWS);
    double best_ns = INFINITY, best_work_ns = 0;
    /* Fewer tasks are tried too, since each task reads its part of both operands again. */
    for (int64_t task_count = max_task_count;
         task_count >= max64(max_task_count <= 4 * (int64_t)device->worker_count
                                 ? min64(max_task_count / 2, device->worker_count)
                                 : max_task_count / 2,
                             1);
         task_count /= 2) {
        int64_t parts = ceil_div(task_count, outer_count),
                max_column_parts = min64(parts, panel_count);
        for (int64_t column_parts = 1;;
             column_parts =
                 min64(column_parts < 8 ? column_parts + 1 : column_parts * 2, max_column_parts)) {
            int64_t row_parts =
                        max64(min64(ceil_div(parts, column_parts), tile_count), min_row_parts),
                    unit_count = outer_count * row_parts * column_parts;
            double unit_ns = estimate_unit_ns(device, gemm, row_parts, column_parts, &max_unit_ns),
                   total_ns = unit_ns * (double)ceil_div(unit_count, device->worker_count) *
                              cpu_get_length_penalty(max_unit_ns);
            if (total_ns < best_ns * (task_count < max_task_count / 2 ? 0.96 : 0.99)) {
                best_ns = total_ns;
                best_work_ns = unit_ns * (double)unit_count;
                *max_work_ns = max_unit_ns * (double)unit_count;
                gemm->row_parts = row_parts;
                gemm->column_parts = column_parts;
                gemm->unit_count = unit_count;
            }
            if (column_parts == max_column_parts)
                break;
        }
    }
    gemm->has_outer_column_loop =
        gemm->column_count * gemm->depth > gemm->row_count * gemm->tap_depth;
    return best_work_ns;
}

static void add_packing(struct plan *plan, struct gemm *gemm)
{
    int64_t matrix_count = gemm_packs_each_batch(gemm) ? gemm_get_batch_size(gemm) : 1;
    int64_t bytes = matrix_count * gemm_get_packed_matrix_bytes(gemm);
    double work_ns = (double)bytes / (double)dtype_get_size(get_k_pack_dtype(gemm->format)) *
                     estimate_pack_ns(&gemm->b);
    gemm->packed_offset = plan_reserve_packed(plan, bytes);
    plan_extend_packing_key(plan, gemm->format);
    int64_t item_count = matrix_count * ceil_div(gemm->column_count, PANEL_COLUMNS);
    double max_work_ns = MAX_NS_PER_PACKED_ELEMENT *
                         (double)(bytes / dtype_get_size(get_k_pack_dtype(gemm->format)));
    /* A whole panel is packed much faster than parts of it. */
    bool is_long = gemm->depth * get_k_pack_size(gemm->format) > GEMM_MAX_SLICE_TERMS;
    gemm->pack_parts =
        gemm->format == K_PACK_I8_QUAD
            ? 1
            : cpu_count_target_tasks((is_long ? max_work_ns : work_ns) / (double)item_count);
    item_count *= gemm->pack_parts;
    cpu_add_stage(plan, PHASE_PREPARE, gemm_pack_b,
                  cpu_count_tasks_for_worst_case(plan->device, work_ns, max_work_ns, item_count),
                  work_ns);
}

static bool add_stages(struct plan *plan, struct gemm *gemm)
{
    choose_b_packing_mode(gemm);
    if (!choose_blocks(plan->device, gemm))
        return false;
    double max_work_ns = 0, work_ns = partition_work(plan->device, gemm, &max_work_ns);
    if (gemm->b_packing_mode == B_PREPACKED)
        add_packing(plan, gemm);
    int64_t task_count =
        gemm->unit_count > gemm_get_batch_size(gemm)
            ? gemm->unit_count
            : cpu_count_tasks_for_worst_case(plan->device, work_ns, max_work_ns, gemm->unit_count);
    if (gemm->row_mask_offset)
        cpu_add_fallback_stage(plan, gemm_multiply, task_count, work_ns);
    else
        cpu_add_stage(plan, PHASE_RUN, gemm_multiply, task_count, work_ns);
    if (gemm->slice_count == 1)
        return true;
    work_ns = cpu_estimate_stream_ns((double)(gemm->slice_count * gemm->slice_bytes));
    cpu_add_stage(plan, PHASE_RUN, gemm_add_slices,
                  cpu_count_tasks(plan->device, work_ns, gemm->slice_bytes / BUFFER_ALIGNMENT),
                  work_ns);
    return true;
}

bool gemm_plan(struct search *search, struct plan *plan, struct gemm_request *request)
{
    struct gemm *gemm = plan->state;
    describe_gemm(request, gemm);
    int64_t slice_count = count_slices(plan->device, gemm);
    if (slice_count == 1 && !request->stages_output)
        return add_stages(plan, gemm);

    struct problem *p = &request->problem;
    const struct problem original = *p;
    struct view *accumulators = &p->view[SLOT_OUT];
    *accumulators =
        view_make_dense(accumulators, dtype_is_integer(accumulators->dtype) ? DTYPE_I32 : DTYPE_F32,
                        request->column_axis);
    p->view[SLOT_BIAS] = p->view[SLOT_RESIDUAL] = (struct view){};
    p->activation = (struct activation){};
    int64_t slice_bytes = round_up(view_count_bytes(accumulators), BUFFER_ALIGNMENT);
    request->bindings[SLOT_OUT] = (struct binding){
        BUFFER_WORKSPACE, plan_reserve_workspace(plan, slice_count * slice_bytes), 0};
    describe_gemm(request, gemm);
    gemm->slice_count = slice_count;
    gemm->slice_bytes = slice_bytes;
    return !gemm->row_mask_offset && add_stages(plan, gemm) &&
           plan_add_epilogue(search, plan, &original, accumulators, request->bindings[SLOT_OUT]);
}
