#include "engine/cpu/indexing/axis_ops.h"

constexpr int STEPS_PER_TILE = 16384;
constexpr int MAX_TILE_COLUMNS = 1024;
/* One step of a portable kernel, of one that moves vectors, and of one that misses the cache. */
constexpr double STEP_NS = 1.5;
constexpr double VECTOR_STEP_NS = 0.2;
constexpr double MAX_STEP_NS = 12;

static inline void advance_column(struct line_task *t, const struct line_loop *columns)
{
    struct line *const lines[SLOT_COUNT] = {&t->a, &t->b, &t->bias, &t->residual, &t->out};
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        if (lines[slot]->data)
            lines[slot]->data += columns->stride[slot];
}

AXIS_FUNCTION struct line_task assume_float32_sum(struct line_task t)
{
    t.a.dtype = DTYPE_F32;
    t.op.combiner = COMBINER_SUM;
    t.op.uses_integers = false;
    return t;
}

/* The compiler specializes the first call for the most common case. */
#define DEFINE_TILE_FUNCTION(kernel, function)                                                     \
    static void function##_in_tile(const struct line_task *task, const struct line_loop *columns)  \
    {                                                                                              \
        struct line_task t = *task;                                                                \
        for (int64_t i = 0; i < columns->size; i++, advance_column(&t, columns)) {                 \
            if (t.a.dtype == DTYPE_F32 && t.op.combiner == COMBINER_SUM && !t.op.uses_integers)    \
                function(assume_float32_sum(t));                                                   \
            else                                                                                   \
                function(t);                                                                       \
        }                                                                                          \
    }
AXIS_KERNEL_FUNCTIONS(DEFINE_TILE_FUNCTION)

#define LIST_TILE_FUNCTION(kernel, function) [kernel] = function##_in_tile,
static tile_function *const tile_functions[] = {AXIS_KERNEL_FUNCTIONS(LIST_TILE_FUNCTION)};

/* Returns whether a pass only copies elements, from contiguous columns that share their indices. */
static bool copies_rows(const struct axis_loops *loops, int64_t pass)
{
    const struct axis_op *op = &loops->op;
    const bool applies_updates = op->kernel == AXIS_SCATTER && pass;
    const int64_t *strides = loops->loop[0].stride,
                  bytes = dtype_get_size(loops->lines[SLOT_OUT].dtype);
    return (op->kernel == AXIS_GATHER || op->kernel == AXIS_SCATTER) &&
           (!applies_updates || op->combiner == COMBINER_REPLACE) && !strides[SLOT_B] &&
           strides[SLOT_OUT] == bytes && strides[applies_updates ? SLOT_BIAS : SLOT_A] == bytes;
}

static void copy_rows(const struct line_task *t, const struct line_loop *columns)
{
    const size_t bytes = (size_t)(columns->size * columns->stride[SLOT_OUT]);
    if (t->pass) {
        for (int64_t i = (t->pass - 1) * SCATTER_PASS_LENGTH;
             i < min64(t->pass * SCATTER_PASS_LENGTH, t->b.length); i++)
            memcpy(&ELEMENT(char, t->out, ELEMENT(int64_t, t->b, i)), &ELEMENT(char, t->bias, i),
                   bytes);
        return;
    }
    for (int64_t i = t->first; i < t->end; i++)
        memcpy(&ELEMENT(char, t->out, i),
               &ELEMENT(char, t->a, t->op.kernel == AXIS_GATHER ? ELEMENT(int64_t, t->b, i) : i),
               bytes);
}

struct tiling {
    int64_t column_count, item_count;           /* in one tile */
    int64_t column_tile_count, item_tile_count; /* along each of the two axes */
    int64_t tile_count;
};

static struct tiling choose_tiling(const struct axis_loops *loops, struct axis_pass pass)
{
    const int64_t capacity = max64(STEPS_PER_TILE / pass.steps_per_item, 1),
                  column_count = loops->loop[0].size;
    struct tiling tiling = {.column_count =
                                min64(column_count, loops->has_inner_columns
                                                        ? min64(capacity, MAX_TILE_COLUMNS)
                                                        : max64(capacity / pass.item_count, 1))};
    tiling.item_count = capacity / tiling.column_count;
    tiling.column_tile_count = ceil_div(column_count, tiling.column_count);
    tiling.item_tile_count = ceil_div(pass.item_count, tiling.item_count);
    tiling.tile_count =
        loops->line_count / column_count * tiling.column_tile_count * tiling.item_tile_count;
    return tiling;
}

void cpu_run_axis_task(const struct bound_stage *stage, int64_t task,
                       const struct axis_loops *loops, tile_function *vector_function)
{
    const struct axis_pass pass = get_axis_pass(loops, stage->stage);
    const struct tiling tiling = choose_tiling(loops, pass);
    tile_function *compute_tile = vector_function ? vector_function
                                  : copies_rows(loops, pass.index)
                                      ? copy_rows
                                      : tile_functions[loops->op.kernel];
    const int64_t end = get_task_begin(task + 1, stage->task_count, tiling.tile_count);
    for (int64_t tile = get_task_begin(task, stage->task_count, tiling.tile_count); tile < end;
         tile++) {
        const int64_t first_column = tile % tiling.column_tile_count * tiling.column_count;
        int64_t index = tile / tiling.column_tile_count, offsets[SLOT_COUNT] = {};
        const int64_t first = index % tiling.item_tile_count * tiling.item_count;
        index /= tiling.item_tile_count;
        for (int i = 0; i < loops->rank; i++) {
            const int64_t coordinate = i ? index % loops->loop[i].size : first_column;
            index /= i ? loops->loop[i].size : 1;
            for (int slot = 0; slot < SLOT_COUNT; slot++)
                offsets[slot] += coordinate * loops->loop[i].stride[slot];
        }
        struct line_loop columns = loops->loop[0];
        columns.size = min64(columns.size - first_column, tiling.column_count);
        const struct line_task first_line =
            make_line_task(loops, stage->buffer, offsets, pass.index, first,
                           min64(first + tiling.item_count, pass.item_count));
        compute_tile(&first_line, &columns);
    }
}

void cpu_add_axis_stages(struct plan *plan, const struct axis_loops *loops, task_function *run,
                         bool is_vectorized)
{
    for (int64_t index = 0; index < count_axis_passes(loops); index++) {
        const struct axis_pass pass = get_axis_pass(loops, index);
        const double step_count =
            (double)loops->line_count * (double)pass.item_count * (double)pass.steps_per_item;
        const double work_ns =
            step_count * (is_vectorized || copies_rows(loops, index) ? VECTOR_STEP_NS : STEP_NS);
        cpu_add_stage(plan, PHASE_RUN, run,
                      cpu_count_tasks_for_worst_case(plan->device, work_ns,
                                                     step_count * MAX_STEP_NS,
                                                     choose_tiling(loops, pass).tile_count),
                      work_ns);
    }
}
