/* Forward convolution, backward data at stride 1 and matmul on NVIDIA's tensor cores. Each tile
 * size is a solver, with and without split-K, so that tuning can choose among them. All share one
 * packed filter. */
#include "engine/gpu/solvers/tensor_core/solver.h"

#include <math.h>
#include <stdlib.h>

#include "engine/gpu/device_internal.h"

constexpr int MAX_STAGE_COUNT = 8;
constexpr int MIN_STAGE_COUNT = 2;
constexpr int RESERVED_SHARED_BYTES = 1024;
/* Longer sums are compensated, so that the error of adding up the promotions stays bounded. */
constexpr int MAX_PLAIN_K_TILES = 160;
/* Indexes in the kernel are 32-bit, with room for padding to whole tiles. */
constexpr int MAX_INDEX = 1 << 30;

/* Indexed by variant. */
static const int split_counts[] = {2, 3, 4, 6, 8, 12, 16};
constexpr int SPLIT_VARIANT_COUNT = sizeof split_counts / sizeof split_counts[0];

static const char *check_support(const struct device *, const struct problem *p)
{
    enum dtype dtype = p->view[SLOT_A].dtype;
    if (p->op != OP_FORWARD && p->op != OP_BACKWARD_DATA && p->op != OP_MATMUL)
        return "the job is not a forward convolution, backward data or a matmul";
    if (dtype_is_integer(dtype))
        return "the inputs are integers";
    for (int slot = SLOT_BIAS; slot < SLOT_COUNT; slot++)
        if (problem_has_operand(p, slot) && p->view[slot].dtype != dtype &&
            p->view[slot].dtype != DTYPE_F32)
            return "the bias, residual or output is neither float32 nor of the input's type";
    if (problem_get_reduction_size(p) >= MAX_INDEX / 8 ||
        view_count_elements(&p->view[SLOT_A]) >= MAX_INDEX * 2LL)
        return "a sum has 2^27 terms or more, or the input 2^31 elements";
    return contraction_check_support(p);
}

static enum precision select_precision(const struct plan *plan)
{
    enum dtype dtype = plan->problem.view[SLOT_A].dtype;
    if (dtype == DTYPE_F32)
        return plan->options.tf32 ? PRECISION_TF32 : PRECISION_F32;
    return dtype == DTYPE_F16 ? PRECISION_F16 : PRECISION_BF16;
}

static struct fast_divisor make_divisor(int64_t divisor)
{
    uint32_t shift = 31 + (divisor > 1 ? 64 - __builtin_clzll((uint64_t)divisor - 1) : 0);
    return (struct fast_divisor){(uint32_t)ceil_div(INT64_C(1) << shift, divisor), shift,
                                 (int32_t)divisor};
}

static int32_t pack_depth_height(const int32_t *coordinates)
{
    return (int32_t)(((uint32_t)coordinates[0] << 16) + (uint32_t)coordinates[1]);
}

static struct tensor_core_loop convert_loop(const struct loop *loop, int64_t chunk_elements)
{
    return (struct tensor_core_loop){.size = make_divisor(loop->size),
                                     .input_stride =
                                         (int32_t)(loop->stride[SLOT_A] / chunk_elements),
                                     .width_step = loop->step[2],
                                     .depth_height_step = pack_depth_height(loop->step),
                                     .bias_stride = loop->stride[SLOT_BIAS],
                                     .residual_stride = loop->stride[SLOT_RESIDUAL],
                                     .output_stride = loop->stride[SLOT_OUT]};
}

static struct tensor_core_loop_nest convert_nest(const struct loop_nest *nest,
                                                 int64_t chunk_elements)
{
    struct tensor_core_loop_nest converted = {.rank = (int)max64(nest->rank, 1),
                                              .loop[0].size = make_divisor(1)};
    for (int i = 0; i < nest->rank; i++)
        converted.loop[i] = convert_loop(&nest->loop[i], chunk_elements);
    return converted;
}

/* Returns the largest magnitude that the loops give a coordinate on spatial axis `axis`. */
static int64_t get_coordinate_bound(const struct contraction *loops, int axis)
{
    const struct loop_nest *nests[] = {&loops->rows, &loops->terms};
    int64_t bound = llabs(loops->bounds.origin[axis]);
    for (int i = 0; i < 2; i++)
        for (int j = 0; j < nests[i]->rank; j++)
            bound += (nests[i]->loop[j].size - 1) * nests[i]->loop[j].step[axis];
    return bound;
}

static bool fits_kernel_indexes(const struct plan *plan, const struct contraction *loops)
{
    return loops->rows.rank <= MAX_TENSOR_CORE_LOOPS &&
           loops->batches.rank <= MAX_TENSOR_CORE_LOOPS &&
           loops->rows.iteration_count < MAX_INDEX && loops->columns.size < MAX_INDEX &&
           plan->workspace_bytes <= (int64_t)INT32_MAX * CHUNK_BYTES &&
           get_coordinate_bound(loops, 0) < MAX_PACKED_COORDINATE &&
           get_coordinate_bound(loops, 1) < MAX_PACKED_COORDINATE;
}

static bool can_vectorize_epilogue(const struct problem *p, const struct contraction *loops)
{
    const struct loop_nest *nests[] = {&loops->rows, &loops->batches};
    bool is_possible = loops->columns.size % 4 == 0;
    for (int slot = SLOT_BIAS; slot < SLOT_COUNT; slot++) {
        if (!problem_has_operand(p, slot))
            continue;
        is_possible &= problem_is_aligned(p, slot) && loops->columns.stride[slot] == 1;
        for (int i = 0; i < 2; i++)
            for (int j = 0; j < nests[i]->rank; j++)
                is_possible &= nests[i]->loop[j].stride[slot] % 4 == 0;
    }
    return is_possible;
}

static void run_product(const struct bound_stage *stage, int64_t task, void *context)
{
    const struct tensor_core_launches *state = stage->plan->state;
    struct worker *worker = context;
    struct launch launch = state->product;
    struct tensor_core_arguments *arguments = &launch.arguments.tensor_core;
    launch_bind_operands(&launch, stage->buffer);
    if (arguments->split_count.divisor > 1) {
        arguments->partial_sums =
            (float *)((char *)stage->buffer[BUFFER_WORKSPACE] + state->partial_sums_offset);
        arguments->split_counters = worker->split_counters;
    }
    /* Each task takes whole rounds of the grid. */
    int64_t round_count = ceil_div(state->work_count, state->max_block_count);
    int64_t first = round_count * task / stage->task_count * state->max_block_count;
    arguments->work_end = (int32_t)min64(
        round_count * (task + 1) / stage->task_count * state->max_block_count, state->work_count);
    launch_enqueue_grid(worker, &launch, first,
                        min64(arguments->work_end - first, state->max_block_count));
    worker->enqueued_ns += stage->plan->cost_ns[PHASE_RUN] / (double)stage->task_count;
}

/* Sets the stage count, the shared memory, and how many blocks share a multiprocessor. */
static void configure_pipeline(const struct gpu_properties *properties, enum precision precision,
                               struct tensor_core_schedule *schedule, struct launch *launch)
{
    int stage_bytes =
        (schedule->tile_rows + get_plane_count(precision) * schedule->tile_columns) * K_TILE_BYTES +
        STAGE_BARRIER_BYTES;
    int stage_count = 0;
    for (int block_count = schedule->tile_rows == WARPGROUP_ROWS ? 2 : 1;
         block_count > 0 && stage_count < MIN_STAGE_COUNT; block_count--) {
        int bytes = (properties->shared_bytes + RESERVED_SHARED_BYTES) / block_count;
        stage_count = (bytes - RESERVED_SHARED_BYTES - STAGE_ALIGNMENT) / stage_bytes;
        schedule->blocks_per_multiprocessor = block_count;
    }
    launch->arguments.tensor_core.stage_count = (int32_t)min64(stage_count, MAX_STAGE_COUNT);
    launch->shared_bytes =
        launch->arguments.tensor_core.stage_count * stage_bytes + STAGE_ALIGNMENT;
    launch->thread_count = WARPGROUP_THREADS * (schedule->tile_rows / WARPGROUP_ROWS + 1);
}

static void set_arguments(struct plan *plan, const struct tensor_core_product *product,
                          const struct tensor_core_schedule *schedule, enum kernel f32_kernel)
{
    const struct problem *p = &plan->problem;
    const struct contraction *loops = &product->loops;
    struct tensor_core_launches *state = plan->state;
    struct launch *launch = &state->product;
    int64_t element_bytes = dtype_get_size(p->view[SLOT_A].dtype);
    int64_t chunk_elements = CHUNK_BYTES / element_bytes;
    launch->arguments.tensor_core = (struct tensor_core_arguments){
        .batches = convert_nest(&loops->batches, chunk_elements),
        .rows = convert_nest(&loops->rows, chunk_elements),
        .taps = convert_nest(&loops->terms, chunk_elements),
        .columns = convert_loop(&loops->columns, chunk_elements),
        .channel_chunk_count = make_divisor(product->channel_chunk_count),
        .split_count = make_divisor(schedule->split_count),
        .column_tile_count = make_divisor(ceil_div(loops->columns.size, schedule->tile_columns)),
        .row_tile_count = make_divisor(ceil_div(loops->rows.iteration_count, schedule->tile_rows)),
        .chunk_origin = (int32_t)(loops->origin[SLOT_A] / chunk_elements),
        .width_origin = loops->bounds.origin[2],
        .depth_height_origin = pack_depth_height(loops->bounds.origin),
        .input_width = (uint32_t)loops->bounds.size[2],
        .input_height = (uint32_t)min64(loops->bounds.size[1], MAX_PACKED_COORDINATE),
        .input_depth = (uint32_t)min64(loops->bounds.size[0], MAX_PACKED_COORDINATE),
        .row_count = (int32_t)loops->rows.iteration_count,
        .padded_column_count = state->pack_filter.arguments.pack_filter.padded_column_count,
        .k_chunk_count = (int32_t)(loops->terms.iteration_count * product->channel_chunk_count),
        .k_tile_count = (int32_t)product->k_tile_count,
        .k_tiles_per_split = (int32_t)schedule->k_tiles_per_split,
        .is_vectorized = can_vectorize_epilogue(p, loops),
        .is_compensated = product->precision != PRECISION_TF32 &&
                          schedule->k_tiles_per_split > MAX_PLAIN_K_TILES};
    launch_prepare(launch, p, (enum kernel)(f32_kernel + product->precision), 0);
    launch->bindings[SLOT_A] = product->input;
    launch->bindings[SLOT_B] = state->pack_filter.bindings[SLOT_OUT];
}

/* Applies the variant's split count. Returns false if a split would be empty, or there would be too
 * many work items or counters. */
static bool split_sums(struct plan *plan, struct tensor_core_schedule *schedule)
{
    struct tensor_core_launches *state = plan->state;
    int64_t k_tile_count = schedule->k_tiles_per_split;
    int64_t consumer_warp_count = schedule->tile_rows / 16;
    schedule->split_count = split_counts[plan->variant];
    schedule->k_tiles_per_split = ceil_div(k_tile_count, schedule->split_count);
    int64_t work_count = schedule->tile_count * schedule->split_count;
    state->partial_sums_offset = plan_reserve_workspace(
        plan, work_count * schedule->tile_rows * schedule->tile_columns * (int64_t)sizeof(float));
    return ceil_div(k_tile_count, schedule->k_tiles_per_split) == schedule->split_count &&
           work_count <= 4 * get_gpu(plan->device)->properties.multiprocessor_count &&
           schedule->tile_count * consumer_warp_count <= SPLIT_COUNTER_COUNT;
}

static bool build(struct search *, struct plan *plan)
{
    const struct tensor_core_solver *solver = (const struct tensor_core_solver *)plan->solver;
    const struct gpu_properties *properties = &get_gpu(plan->device)->properties;
    struct tensor_core_launches *state = plan->state;
    struct tensor_core_product product = {.precision = select_precision(plan)};
    tensor_core_add_packing(plan, &product);
    const struct contraction *loops = &product.loops;
    struct tensor_core_schedule schedule = {
        .tile_rows = solver->tile_rows,
        .tile_columns = solver->tile_columns,
        .tile_count = loops->batches.iteration_count *
                      ceil_div(loops->rows.iteration_count, solver->tile_rows) *
                      ceil_div(loops->columns.size, solver->tile_columns),
        .split_count = 1,
        .k_tiles_per_split = product.k_tile_count};
    if (!fits_kernel_indexes(plan, loops) || schedule.tile_count >= MAX_INDEX ||
        (solver->splits_k && !split_sums(plan, &schedule)))
        return false;

    set_arguments(plan, &product, &schedule, solver->f32_kernel);
    configure_pipeline(properties, product.precision, &schedule, &state->product);
    state->work_count = schedule.tile_count * schedule.split_count;
    state->max_block_count = properties->multiprocessor_count * schedule.blocks_per_multiprocessor;
    double ns = tensor_core_estimate_ns(plan, &product, &schedule);
    /* The splits of a tile synchronize on a counter, which only one launch may use. */
    int64_t task_count =
        solver->splits_k
            ? 1
            : (int64_t)fmin(floor(ns / SLICE_NS) + 1,
                            (double)ceil_div(state->work_count, state->max_block_count));
    plan_add_stage(plan, PHASE_RUN, run_product, task_count);
    plan->cost_ns[PHASE_RUN] += ns + (double)task_count * properties->launch_ns;
    return true;
}

bool tensor_core_solver_is_available(const struct gpu_properties *properties,
                                     const struct tensor_core_solver *solver)
{
    enum tensor_core_isa isa = properties->features.tensor_core_isa;
    return isa == TENSOR_CORE_WGMMA ||
           (isa == TENSOR_CORE_MMA_SYNC && solver->tile_columns < MAX_TILE_COLUMNS);
}

static const char packed_layout[] = "tensor-core tiles";

#define TENSOR_CORE_SOLVER(rows, columns, suffix, is_split)                                        \
    {.solver = {.name = "tensor-" #rows "x" #columns suffix,                                       \
                .check_support = check_support,                                                    \
                .build = build,                                                                    \
                .state_size = sizeof(struct tensor_core_launches),                                 \
                .packed_layout = packed_layout,                                                    \
                .variant_count = (is_split) ? SPLIT_VARIANT_COUNT : 1},                            \
     .f32_kernel = KERNEL_tensor_##rows##x##columns##_f32,                                         \
     .tile_rows = (rows),                                                                          \
     .tile_columns = (columns),                                                                    \
     .splits_k = (is_split)}
#define TENSOR_CORE_SOLVERS(rows, columns)                                                         \
    TENSOR_CORE_SOLVER(rows, columns, "", false), TENSOR_CORE_SOLVER(rows, columns, "-split", true)

const struct tensor_core_solver tensor_core_solvers[TENSOR_CORE_SOLVER_COUNT] = {
    TENSOR_CORE_SOLVERS(128, 128), TENSOR_CORE_SOLVERS(128, 64), TENSOR_CORE_SOLVERS(64, 64),
    TENSOR_CORE_SOLVERS(64, 32)};
