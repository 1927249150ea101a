/* Vector kernels for the axis operators that see whole float32 images: sums over columns, and the
 * index of the maximum or minimum. engine/cpu/indexing has all other cases. */
#include "engine/cpu/indexing/axis_ops.h"
#include "engine/cpu/ops/lane_reduce.h"

/* A tile's columns are summed this many vectors at a time. */
constexpr int COLUMN_VECTORS = 4;

/* Adds the terms from `first` up to `end` of `count` columns at `x` to `totals`. */
KERNEL void add_terms(struct line x, int64_t first, int64_t end, int64_t count, const vf *centers,
                      bool is_squared, vf *totals)
{
    vf sums[COLUMN_VECTORS] = {};
    for (int64_t i = first; i < end; i++) {
        UNROLLED_FOR (int v = 0; v < COLUMN_VECTORS; v++) {
            if (v * LANES >= count)
                break;
            const vf term =
                vf_load_up_to(&ELEMENT(float, x, i) + v * LANES, count - v * LANES) - centers[v];
            sums[v] += is_squared ? term * term : term;
        }
    }
    UNROLLED_FOR (int v = 0; v < COLUMN_VECTORS; v++)
        totals[v] += sums[v];
}

static void sum_columns(const struct line_task *t, const struct line_loop *columns)
{
    constexpr int WIDTH = COLUMN_VECTORS * LANES;
    const bool is_squared = t->op.term == TERM_SQUARE;
    for (int64_t chunk = t->first; chunk < t->end; chunk++) {
        const int64_t end = min64((chunk + 1) * t->op.chunk_length, t->a.length);
        for (int64_t column = 0; column < columns->size; column += WIDTH) {
            const int64_t count = min64(columns->size - column, WIDTH);
            vf centers[COLUMN_VECTORS] = {}, totals[COLUMN_VECTORS] = {};
            for (int64_t i = 0; t->b.dtype && i < count; i++)
                centers[i / LANES][i % LANES] =
                    *(const float *)(t->b.data + (column + i) * columns->stride[SLOT_B]);
            struct line x = t->a, out = t->out;
            x.data += column * columns->stride[SLOT_A];
            for (int64_t i = chunk * t->op.chunk_length; i < end;
                 i += AUX_OP_MAX_PARTIAL_SUM_LENGTH) {
                const int64_t run_end = min64(i + AUX_OP_MAX_PARTIAL_SUM_LENGTH, end);
                if (count < WIDTH)
                    add_terms(x, i, run_end, count, centers, is_squared, totals);
                else if (is_squared)
                    add_terms(x, i, run_end, WIDTH, centers, true, totals);
                else
                    add_terms(x, i, run_end, WIDTH, centers, false, totals);
            }
            for (int64_t i = 0; i < count; i++) {
                out.data = t->out.data + (column + i) * columns->stride[SLOT_OUT];
                finish_reduction(t->op, out, chunk, make_real(totals[i / LANES][i % LANES]));
            }
        }
    }
}

/* Loads `count` elements, negated for an ascending sort. Further lanes are minus infinity. */
KERNEL vf load_scores(const float *x, int64_t count, float sign)
{
    return vf_keep_first(vf_load_up_to(x, count) * sign, count, -INFINITY);
}

KERNEL vi vf_is_nan(vf v)
{
    return v != v; // NOLINT(misc-redundant-expression)
}

/* Finds the maximum of each contiguous chunk, and then its first lane. */
static void find_best_in_rows(const struct line_task *task, const struct line_loop *columns)
{
    const struct line_task t = *task;
    const float sign = t.op.is_ascending ? -1 : 1;
    for (int64_t column = 0; column < columns->size; column++) {
        const float *x = (const float *)(t.a.data + column * columns->stride[SLOT_A]);
        for (int64_t chunk = t.first; chunk < t.end; chunk++) {
            const int64_t first = chunk * t.op.chunk_length,
                          end = min64(first + t.op.chunk_length, t.a.length);
            vf best = vf_splat(-INFINITY);
            for (int64_t i = first; i < end; i += LANES)
                best = vf_max_propagate_nan(best, load_scores(x + i, end - i, sign));
            best = vf_reduce_lanes(best, true);
            /* The search runs backwards over all vectors, so that no branch depends on the data. */
            int64_t index = first;
            for (int64_t i = first + (end - first - 1) / LANES * LANES; i >= first; i -= LANES) {
                const vf scores = load_scores(x + i, end - i, sign);
                const unsigned lanes = vf_nonzero_bits((vf)((scores == best) | vf_is_nan(scores)));
                const int64_t found = i + __builtin_ctz(lanes | 1U << LANES);
                index += (found - index) & -(int64_t)(lanes != 0);
            }
            *(int64_t *)(&ELEMENT(char, t.out, chunk) + column * columns->stride[SLOT_OUT]) = index;
        }
    }
}

static void find_best_in_columns(const struct line_task *task, const struct line_loop *columns)
{
    const struct line_task t = *task;
    const float sign = t.op.is_ascending ? -1 : 1;
    for (int64_t chunk = t.first; chunk < t.end; chunk++) {
        const int64_t first = chunk * t.op.chunk_length,
                      length = min64(t.op.chunk_length, t.a.length - first);
        for (int64_t column = 0; column < columns->size; column += LANES) {
            const int64_t count = min64(columns->size - column, LANES);
            vf best = vf_splat(-INFINITY), best_index = {};
            for (int i = 0; i < length; i++) {
                const vf scores =
                    load_scores(&ELEMENT(float, t.a, first + i) + column, count, sign);
                const vi is_better = ~((scores <= best) | vf_is_nan(best));
                best = vf_select(is_better, scores, best);
                best_index = vf_select(is_better, vf_splat((float)i), best_index);
            }
            for (int64_t i = 0; i < count; i++)
                *(int64_t *)(&ELEMENT(char, t.out, chunk) +
                             (column + i) * columns->stride[SLOT_OUT]) =
                    first + (int64_t)best_index[i];
        }
    }
}

/* Returns the vector kernel for `loops`, or NULL. */
static tile_function *select_tile_function(const struct axis_loops *loops)
{
    const struct axis_op *op = &loops->op;
    const enum dtype b_dtype = loops->lines[SLOT_B].dtype;
    const bool has_contiguous_columns = loops->loop[0].stride[SLOT_A] == sizeof(float);
    if (loops->lines[SLOT_A].dtype != DTYPE_F32)
        return nullptr;
    /* A norm takes its squares in float64, where they cannot overflow. */
    if (op->kernel == AXIS_REDUCE && op->combiner == COMBINER_SUM && has_contiguous_columns &&
        (op->term == TERM_IDENTITY ? !b_dtype : op->term == TERM_SQUARE && b_dtype == DTYPE_F32))
        return sum_columns;
    if (op->kernel != AXIS_SELECT || op->size != 1 || b_dtype || op->prefers_last ||
        (op->is_ascending && !op->puts_nan_first))
        return nullptr;
    return loops->lines[SLOT_A].stride == sizeof(float) ? find_best_in_rows
           : has_contiguous_columns                     ? find_best_in_columns
                                                        : nullptr;
}

static struct axis_loops get_loops(const struct plan *plan)
{
    return make_axis_loops(&plan->problem, &((const struct aux_op *)plan->state)->axis_op);
}

static void run_task(const struct bound_stage *stage, int64_t task, void *)
{
    const struct axis_loops loops = get_loops(stage->plan);
    cpu_run_axis_task(stage, task, &loops, select_tile_function(&loops));
}

void aux_op_add_axis_op(struct plan *plan)
{
    const struct axis_loops loops = get_loops(plan);
    cpu_add_axis_stages(plan, &loops, run_task, select_tile_function(&loops) != nullptr);
}
