/* Plans the kernels of a graph's operators other than convolution and matmul. */
#include "engine/gpu/solvers/launch.h"
#include "engine/gpu/solvers/solver_table.h"

constexpr int CYCLES_PER_PIXEL = 250;
constexpr int CYCLES_PER_TERM = 30;
/* A row's block is at least one wave of the widest GPU. */
constexpr int MIN_ROW_THREADS = 64;
constexpr int MIN_VECTORS_PER_THREAD = 4;
/* A block's loads from one pixel then cover a whole memory sector. */
constexpr int MAX_THREADS_PER_WINDOW = BLOCK_THREADS / 2;

static enum kernel select_width(enum kernel scalar_kernel, bool is_vectorized)
{
    return (enum kernel)(scalar_kernel + is_vectorized);
}

/* Returns whether the vector kernel applies. Axis 1, the channels or a row, is contiguous in A and
 * OUT. */
static bool can_vectorize(const struct problem *p, const struct aux_op *settings)
{
    bool is_possible = p->view[SLOT_A].axis[1].size % VECTOR_WIDTH == 0;
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        bool is_scalar = settings->kind == AUX_OP_ROW_REDUCTION
                             ? slot == SLOT_OUT && ROW_HAS_ONE_OUTPUT(settings->function)
                             : slot == SLOT_B;
        if (is_scalar)
            continue;
        is_possible &= problem_is_aligned(p, slot);
        for (int i = 0; (slot == SLOT_A || slot == SLOT_OUT) && i < p->view[slot].rank; i++)
            is_possible &= i == 1 || p->view[slot].axis[i].stride % VECTOR_WIDTH == 0;
    }
    return is_possible;
}

/* Doubles `iteration_count` while each thread keeps enough of the `term_count` terms, and
 * `group_count` groups of that many threads leave the GPU idle. */
static int select_threads_per_reduction(const struct plan *plan, int thread_count,
                                        int max_thread_count, int64_t group_count,
                                        int64_t term_count)
{
    int64_t resident_thread_count =
        2 * gpu_get_saturating_block_count(plan->device) * BLOCK_THREADS;
    while (thread_count < max_thread_count &&
           term_count >= 2 * thread_count * MIN_VECTORS_PER_THREAD &&
           group_count * thread_count < resident_thread_count)
        thread_count *= 2;
    return thread_count;
}

static void build_attention(struct plan *plan, const struct attention_settings *settings)
{
    const struct problem *p = &plan->problem;
    const int rank = p->view[SLOT_OUT].rank;
    const struct axis *out = &p->view[SLOT_OUT].axis[rank - 2],
                      *keys = &p->view[SLOT_KEY].axis[rank - 2];
    const int64_t query_tile_count = ceil_div(out[0].size, ATTENTION_TILE),
                  column_tile_count = ceil_div(out[1].size, ATTENTION_TILE),
                  head_count = view_count_elements(&p->view[SLOT_OUT]) / out[0].size / out[1].size;
    struct launch *launch = plan->state;
    launch_prepare(launch, p, KERNEL_attention, head_count * query_tile_count * column_tile_count);
    launch->arguments.attention = (struct attention_arguments){
        launch->arguments.operands, *p, *settings, query_tile_count, column_tile_count};
    const double scores_per_thread =
        (double)round_up(keys[0].size, ATTENTION_TILE) * ATTENTION_TILE / BLOCK_THREADS;
    launch_add_stage(plan, scores_per_thread * 2 *
                               (double)(keys[1].size + ATTENTION_TILE + CYCLES_PER_TERM));
}

static void build_plan(struct plan *plan, const struct aux_op *settings)
{
    if (settings->kind == AUX_OP_AXIS) {
        gpu_build_axis_op(plan, &settings->axis_op);
        return;
    }
    if (settings->kind == AUX_OP_ATTENTION) {
        build_attention(plan, &settings->attention);
        return;
    }
    if (settings->kind == AUX_OP_ELEMENTWISE) {
        gpu_build_elementwise(plan, &settings->expression);
        return;
    }
    const struct problem *p = &plan->problem;
    const struct axis *x = p->view[SLOT_A].axis;
    struct launch *launch = plan->state;
    bool is_vectorized = can_vectorize(p, settings);
    int64_t width = is_vectorized ? VECTOR_WIDTH : 1, term_count = 1 << SPATIAL_RANK;
    int64_t vector_count = view_count_elements(&p->view[SLOT_OUT]) / width;
    int threads_per_reduction = 1;
    if (settings->kind == AUX_OP_ROW_REDUCTION) {
        term_count = x[1].size / width;
        threads_per_reduction = select_threads_per_reduction(plan, MIN_ROW_THREADS, BLOCK_THREADS,
                                                             x[0].size, term_count);
        launch_prepare(launch, p, select_width(KERNEL_rows_scalar, is_vectorized), x[0].size);
        launch->thread_count = threads_per_reduction;
        term_count *= 3;
    } else {
        bool is_pool = settings->kind == AUX_OP_POOL;
        if (is_pool) {
            term_count = 1;
            for (int i = 0; i < SPATIAL_RANK; i++)
                term_count *= min64(settings->window[i], x[AXIS_D + i].size);
            threads_per_reduction = select_threads_per_reduction(plan, 1, MAX_THREADS_PER_WINDOW,
                                                                 vector_count, term_count);
        }
        launch_prepare(
            launch, p,
            select_width(is_pool ? KERNEL_pool_scalar : KERNEL_resample_scalar, is_vectorized),
            ceil_div(vector_count, BLOCK_THREADS / threads_per_reduction));
    }
    struct aux_op_arguments *arguments = &launch->arguments.aux_op;
    arguments->problem = *p;
    arguments->settings = *settings;
    arguments->vector_count = vector_count;
    arguments->threads_per_reduction = threads_per_reduction;
    launch_add_stage(plan,
                     CYCLES_PER_PIXEL +
                         CYCLES_PER_TERM * (double)ceil_div(term_count, threads_per_reduction));
}

static void wait_for_stream(void *worker)
{
    worker_synchronize(worker);
}

static const struct solver solver = {.name = "glue", .state_size = sizeof(struct launch)};

const struct aux_op_backend gpu_aux_ops = {
    .solver = &solver, .build = build_plan, .wait = wait_for_stream};
