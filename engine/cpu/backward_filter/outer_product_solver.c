/* The `outer_gradient` and `winograd_gradient` solvers: they choose the transformed axes, and split
 * the work into units that fit the cache. */
#include <math.h>

#include "engine/cpu/backward_filter/outer_product.h"
#include "engine/solvers/solvers.h"

/* Each Winograd variant is one choice of transformed axes and one tile size. */
enum { TRANSFORM_WIDTH, TRANSFORM_HEIGHT, TRANSFORM_BOTH, TRANSFORM_CHOICE_COUNT };
constexpr int MIN_TILE_OUTPUTS = 3;
constexpr int WINOGRAD_VARIANTS =
    TRANSFORM_CHOICE_COUNT * (MAX_TILE_OUTPUTS - MIN_TILE_OUTPUTS + 1);

/* Bound the tiles per chunk and the chunks per partition, to limit the rounding errors that the
 * inverse transform amplifies. */
constexpr int WINOGRAD_MAX_CHUNK_TILES = 96;
constexpr int MAX_PARTITION_CHUNKS = 32;
constexpr int MAX_UNPACKED_ROWS = 64;
constexpr double MIN_TASK_NS = 5e4; /* a unit this long is a task by itself */

static bool needs_direct_pass(const struct bound_stage *stage)
{
    return !stage->plan->solver->uses_fast_algorithm ||
           gradient_guard_get_max_sum_of_squares(stage) == 0;
}

static void run_winograd_pass(const struct bound_stage *stage, int64_t task, void *scratch)
{
    gradient_accumulate_units(
        stage, &((const struct outer_product_gradient *)stage->plan->state)->winograd, task,
        scratch);
}

static void run_direct_pass(const struct bound_stage *stage, int64_t task, void *scratch)
{
    if (needs_direct_pass(stage))
        gradient_accumulate_units(
            stage, &((const struct outer_product_gradient *)stage->plan->state)->direct, task,
            scratch);
}

static void reduce_partitions(const struct bound_stage *stage, int64_t task, void *)
{
    const struct outer_product_gradient *state = stage->plan->state;
    const struct gradient_pass *pass = needs_direct_pass(stage) ? &state->direct : &state->winograd;
    if (pass->partition_count > 1)
        gradient_reduce_partitions(stage, pass, task);
}

static struct gradient_axis describe_axis(const struct problem *p, int i, int outputs)
{
    struct gradient_axis axis = {1, 1, 1, .spacing = 1, .tap_step = 1};
    if (outputs > 1) {
        const int64_t divisor = gcd64(p->stride[i], p->dilation[i]);
        axis = (struct gradient_axis){POINTS, outputs, POINTS + 1 - outputs,
                                      .spacing = p->dilation[i] / divisor,
                                      .tap_step = p->stride[i] / divisor};
    }
    const int64_t size = problem_get_y(p)->axis[AXIS_D + i].size,
                  span = axis.outputs * axis.spacing, taps = get_filter_size(p, i),
                  tap_span = axis.taps * axis.tap_step;
    axis.tile_count = size / span * axis.spacing + min64(size % span, axis.spacing);
    axis.subfilter_count = taps / tap_span * axis.tap_step + min64(taps % tap_span, axis.tap_step);
    return axis;
}

static struct gradient_pass describe_pass(const struct problem *p, int axes, int outputs)
{
    struct gradient_pass pass = {.inner_axis = axes == TRANSFORM_HEIGHT ? 1 : 2,
                                 .outer_axis = axes == TRANSFORM_HEIGHT ? 2 : 1,
                                 .position_count = 1,
                                 .subfilter_count = 1,
                                 .tile_count = problem_get_y(p)->axis[AXIS_N].size};
    for (int i = 0; i < SPATIAL_RANK; i++) {
        pass.axis[i] = describe_axis(
            p, i, i == pass.inner_axis || (i && axes == TRANSFORM_BOTH) ? outputs : 1);
        pass.position_count *= pass.axis[i].point_count;
        pass.subfilter_count *= pass.axis[i].subfilter_count;
        pass.tile_count *= pass.axis[i].tile_count;
    }
    /* With few rows, dy is reused too little to amortize packing it. */
    const struct axis *w = problem_get_w(p)->axis;
    struct view dy = *problem_get_y(p);
    struct axis pixels;
    view_drop_axis(&dy, AXIS_C);
    if (outputs == 1 && pass.subfilter_count * w[FILTER_I].size <= MAX_UNPACKED_ROWS &&
        w[FILTER_O].size % LANES == 0 && view_merge_axes(&dy, 0, dy.rank - 1, &pixels))
        pass.dy_step = pixels.stride;
    return pass;
}

/* The inputs of the cost model that do not depend on how a pass is partitioned. */
struct cost_model {
    const struct device *device;
    const struct outer_product_gradient *state;
    double position_count, y_position_count; /* used by the average subfilter, and by the largest */
    double x_ns, y_ns;                       /* to transform one vector of one tile */
    double x_pixels, y_pixels;               /* new pixels per tile */
    double list_ns;                          /* to list the pixels of one tile */
    double read_ns;                          /* to read one vector of an operand */
};

static struct cost_model create_cost_model(const struct plan *plan,
                                           const struct gradient_pass *pass)
{
    const struct problem *p = &plan->problem;
    const struct gradient_subfilter largest_subfilter = gradient_get_subfilter(p, pass, 0);
    struct cost_model model = {plan->device,          plan->state,   .position_count = 1,
                               .y_position_count = 1, .x_pixels = 1, .y_pixels = 1};
    for (int i = 0; i < SPATIAL_RANK; i++) {
        const struct gradient_axis *axis = &pass->axis[i];
        const int64_t taps = get_filter_size(p, i), span = axis->taps * axis->tap_step,
                      full_count = taps / span * axis->tap_step +
                                   max64(taps % span - (span - axis->tap_step), 0);
        model.position_count *=
            axis->point_count - 1 + (double)full_count / (double)axis->subfilter_count;
        model.y_position_count *= largest_subfilter.point_count[i];
        model.y_pixels *= axis->outputs;
        model.x_pixels *= axis->outputs * (double)min64(p->stride[i], axis->subfilter_count) /
                          (double)axis->subfilter_count;
    }
    const double ns_per_position = pass->position_count > POINTS ? 0.3 : 0.2;
    /* Single pixels are listed several at a time, along one row. */
    model.list_ns = pass->position_count > 1
                        ? 2 + 0.15 * pass->position_count
                        : 0.5 + 10.0 / (double)problem_get_y(p)->axis[AXIS_W].size;
    model.x_ns = 0.3 + ns_per_position * pass->position_count + 0.3 * model.position_count;
    model.y_ns = 0.3 + ns_per_position * pass->position_count + 0.3 * model.y_position_count;
    const double bytes =
        (double)view_count_bytes(problem_get_x(p)) + (double)view_count_bytes(problem_get_y(p));
    model.read_ns = cpu_estimate_stream_ns(sizeof(vf)) * (bytes < 24e6 ? 0.4 : 1.2);
    return model;
}

/* The sizes of the largest unit. */
struct unit_size {
    int64_t tile_count, pack_count, vector_count, block_count;
};

static struct unit_size get_unit_size(const struct outer_product_gradient *state,
                                      const struct gradient_pass *pass)
{
    return (struct unit_size){
        ceil_div(pass->tile_count, pass->partition_count),
        ceil_div(state->pack_count, pass->pack_range_count),
        ceil_div(state->filter_vectors, pass->vector_range_count),
        ceil_div(pass->subfilter_count * pass->block_count, pass->block_range_count)};
}

/* Returns the scratch bytes that `unit` needs with `position_count` positions. */
static double estimate_unit_bytes(const struct outer_product_gradient *state,
                                  const struct gradient_pass *pass, struct unit_size unit,
                                  double position_count)
{
    const int64_t resident_block_count =
                      unit.tile_count > pass->chunk_tiles ? unit.pack_count * unit.block_count : 1,
                  list_count =
                      2 + (unit.pack_count > 1 ? ceil_div(unit.block_count, pass->block_count) : 0),
                  buffer_count = pass->packs_per_transform *
                                 (unit.vector_count + pass->block_channels / LANES);
    const double partial_sums =
        (double)resident_block_count *
        (double)gradient_get_pitch(gradient_count_rows(state, pass, 0) * unit.vector_count);
    return position_count *
               (partial_sums * sizeof(vf) +
                (double)gradient_get_pitch(pass->chunk_tiles) *
                    ((double)buffer_count * sizeof(vf) + (double)list_count * sizeof(float *))) +
           2 * GRADIENT_LIST_PADDING * sizeof(float *);
}

/* Returns the cost of one tile at one position of one subfilter of a pack, in vector
 * multiply-adds. */
static double estimate_tile_cost(const struct outer_product_gradient *state,
                                 const struct gradient_pass *pass, int64_t vector_count)
{
    const int64_t narrow_range_count =
                      vector_count * pass->vector_range_count - state->filter_vectors,
                  row_count = round_up(state->channel_count, OUTER_PRODUCT_ROW_MULTIPLE);
    return (double)(pass->vector_range_count - narrow_range_count) *
               outer_product_estimate_cost(row_count, vector_count, state->groups_per_pack > 1) +
           (narrow_range_count ? (double)narrow_range_count *
                                     outer_product_estimate_cost(row_count, vector_count - 1, false)
                               : 0);
}

/* Returns the single-core time for all units, in nanoseconds. */
static double estimate_work_ns(const struct cost_model *model, const struct gradient_pass *pass)
{
    const struct outer_product_gradient *state = model->state;
    const struct cpu_properties *properties = cpu_get_properties(model->device);
    const struct unit_size unit = get_unit_size(state, pass);
    const double tile_count = (double)pass->tile_count,
                 chunk_count =
                     (double)(pass->partition_count * ceil_div(unit.tile_count, pass->chunk_tiles)),
                 subfilter_count = (double)state->pack_count * (double)pass->subfilter_count,
                 results =
                     subfilter_count * (double)state->channel_count * (double)state->filter_vectors;
    const double multiply_ns = subfilter_count * model->position_count *
                               estimate_tile_cost(state, pass, unit.vector_count) * LANES /
                               properties->multiply_adds_per_ns *
                               (1.04 * tile_count + 2 * chunk_count);

    const double x_buffer_count = subfilter_count * (double)(ceil_div(state->channel_count, LANES) *
                                                             pass->vector_range_count),
                 y_buffer_count = (double)state->pack_count *
                                  (double)(state->filter_vectors * pass->block_range_count),
                 block_count =
                     subfilter_count * (double)(pass->block_count * pass->vector_range_count),
                 list_count = (double)(pass->pack_range_count * pass->vector_range_count) *
                              (double)(pass->subfilter_count + 3 * pass->block_range_count);
    /* Reading all channels of a pixel is faster than reading one cache line of each. */
    const double y_read_ns = model->read_ns * (pass->pack_range_count > 1 ? 1.3 : 1),
                 x_read_ns =
                     y_read_ns *
                     (1 + 16.0 / (double)(pass->packs_per_transform * pass->block_channels));
    const double transform_ns =
        tile_count *
            (x_buffer_count * (model->x_ns + model->x_pixels * x_read_ns) +
             y_buffer_count * (pass->dy_step ? 0 : model->y_ns + model->y_pixels * y_read_ns) +
             list_count * model->list_ns) +
        chunk_count * (block_count * (40 + 2 * model->position_count) + 20 * list_count);

    /* Data that exceeds the L2 cache comes from the shared cache, mostly overlapped with
     * arithmetic. */
    const double spill_fraction =
        fmin(fmax(estimate_unit_bytes(state, pass, unit, model->y_position_count) /
                          (double)properties->l2_bytes -
                      0.7,
                  0),
             1);
    const double moved_vectors =
        model->position_count *
        (2 * results * chunk_count +
         tile_count * subfilter_count * (double)pass->block_count * (double)state->filter_vectors);
    return multiply_ns + transform_ns +
           (0.03 + 0.15 * spill_fraction) * cpu_estimate_stream_ns(moved_vectors * sizeof(vf)) +
           (double)pass->partition_count * results * (1 + 0.4 * model->position_count);
}

/* Returns the time to write each partition to memory and read it back, in nanoseconds. */
static double estimate_reduction_ns(const struct outer_product_gradient *state,
                                    int64_t partition_count)
{
    return partition_count > 1 ? cpu_estimate_stream_ns((double)view_count_bytes(&state->taps)) *
                                     (double)(2 * partition_count)
                               : 0;
}

struct partitioning {
    struct gradient_pass pass;
    double work_ns, ns;
};

/* Updates `best` if `pass` is faster. Returns the time of one unit in nanoseconds, or 0 if a unit
 * does not fit the scratch memory. */
static double evaluate_pass(const struct cost_model *model, const struct gradient_pass *pass,
                            struct partitioning *best)
{
    const struct unit_size unit = get_unit_size(model->state, pass);
    if (estimate_unit_bytes(model->state, pass, unit, pass->position_count) > CPU_SCRATCH_BYTES)
        return 0;
    const int64_t thread_count = model->device->worker_count,
                  unit_count = gradient_count_units(pass);
    const double work = estimate_work_ns(model, pass), unit_ns = work / (double)unit_count;
    /* The last unit leaves the other threads idle. */
    const double ns =
        unit_ns * ((double)ceil_div(unit_count, thread_count) + 0.02) *
            cpu_get_length_penalty(unit_ns) +
        estimate_reduction_ns(model->state, pass->partition_count) / (double)thread_count;
    if (ns < best->ns)
        *best = (struct partitioning){*pass, work, ns};
    return unit_ns;
}

/* Evaluates `factor` times as many units, first with more partitions and then with more ranges. */
static void evaluate_split(const struct cost_model *model, const struct gradient_pass *pass,
                           int64_t factor, struct partitioning *best)
{
    struct gradient_pass finer = *pass;
    finer.partition_count = min64(pass->partition_count * factor, pass->tile_count);
    evaluate_pass(model, &finer, best);
    finer = *pass;
    finer.pack_range_count = min64(pass->pack_range_count * factor, model->state->pack_count);
    finer.block_range_count = min64(
        pass->block_range_count * ceil_div(pass->pack_range_count * factor, finer.pack_range_count),
        pass->subfilter_count * pass->block_count);
    evaluate_pass(model, &finer, best);
}

/* Evaluates `pass` and finer splits of it, which may be needed to limit the task time or to occupy
 * all threads. */
static void evaluate_splits(const struct cost_model *model, const struct gradient_pass *pass,
                            struct partitioning *best)
{
    const int64_t thread_count = model->device->worker_count,
                  multiple = thread_count / gcd64(thread_count, gradient_count_units(pass));
    const double unit_ns = evaluate_pass(model, pass, best);
    /* The 15% margin covers the work that splitting adds. */
    const int64_t min_factor = (int64_t)ceil(1.15 * unit_ns / PLAN_MAX_TASK_NS);
    const int64_t first = max64(round_up(min_factor, multiple), 2);
    for (int64_t factor = first; factor <= max64(2 * thread_count, min_factor > 1 ? 2 * first : 0);
         factor *= 2)
        evaluate_split(model, pass, factor, best);
}

/* Evaluates `pass`, whose block, chunk and filter range are set, with as many partial sums per unit
 * as fit in `bytes`. */
static void evaluate_cache_budget(const struct cost_model *model, struct gradient_pass pass,
                                  double bytes, struct partitioning *best)
{
    const struct outer_product_gradient *state = model->state;
    const int64_t block_count = pass.subfilter_count * pass.block_count;
    pass.partition_count = ceil_div(pass.tile_count, pass.chunk_tiles * MAX_PARTITION_CHUNKS);
    struct unit_size min_unit = {pass.tile_count, 1,
                                 ceil_div(state->filter_vectors, pass.vector_range_count), 1};
    const double min_bytes = estimate_unit_bytes(state, &pass, min_unit, pass.position_count);
    min_unit.block_count = 2;
    const double block_bytes =
        estimate_unit_bytes(state, &pass, min_unit, pass.position_count) - min_bytes;
    const int64_t max_block_count = block_bytes > 0
                                        ? 1 + (int64_t)fmax((bytes - min_bytes) / block_bytes, 0)
                                        : state->pack_count * block_count;
    pass.block_range_count = ceil_div(block_count, max_block_count);
    pass.pack_range_count = ceil_div(state->pack_count, max64(max_block_count / block_count, 1));
    evaluate_splits(model, &pass, best);
}

static int64_t count_packs_per_transform(const struct outer_product_gradient *state,
                                         const struct gradient_pass *pass)
{
    const int64_t channel_count = state->groups_per_pack * state->channel_count,
                  filter_count = state->groups_per_pack * state->filter_count;
    if (channel_count != pass->block_channels || filter_count % LANES ||
        pass->vector_range_count > 1)
        return 1;
    return min64(max64(GRADIENT_TRANSFORM_CHANNELS / max64(channel_count, filter_count), 1),
                 state->pack_count);
}

/* Returns the fastest partitioning of `pass`. Its `ns` is infinite if none fits the scratch
 * memory. */
static struct partitioning partition_pass(const struct plan *plan, struct gradient_pass pass)
{
    const struct outer_product_gradient *state = plan->state;
    const struct cost_model model = create_cost_model(plan, &pass);
    const int64_t max_chunk_tiles =
        pass.position_count > 1 ? WINOGRAD_MAX_CHUNK_TILES : GRADIENT_MAX_CHUNK_TILES;
    struct partitioning best = {.ns = INFINITY};
    for (int64_t max_block_channels = 16;
         max_block_channels <= 128 && max_block_channels / 2 < max64(state->channel_count, 16);
         max_block_channels *= 2) {
        pass.block_channels = round_up(
            ceil_div(state->channel_count, ceil_div(state->channel_count, max_block_channels)),
            LANES);
        pass.block_count = ceil_div(state->channel_count, pass.block_channels);
        for (int64_t filter_count = 32;
             filter_count <= 512 && filter_count / 2 < max64(state->filter_count, 32);
             filter_count *= 2) {
            pass.vector_range_count = ceil_div(state->filter_count, filter_count);
            pass.packs_per_transform = count_packs_per_transform(state, &pass);
            for (int64_t chunk_tiles = max_chunk_tiles; chunk_tiles >= max_chunk_tiles / 8;
                 chunk_tiles = chunk_tiles * 2 / 3) {
                pass.chunk_tiles =
                    ceil_div(pass.tile_count, ceil_div(pass.tile_count, chunk_tiles));
                evaluate_cache_budget(
                    &model, pass, 0.9 * (double)cpu_get_properties(plan->device)->l2_bytes, &best);
                evaluate_cache_budget(&model, pass, 0.9 * CPU_SCRATCH_BYTES, &best);
            }
        }
    }
    const int64_t unit_count = gradient_count_units(&best.pass);
    best.pass.task_count = best.work_ns > MIN_TASK_NS * (double)unit_count
                               ? unit_count
                               : cpu_count_tasks(plan->device, best.work_ns, unit_count);
    return best;
}

static void init_packs(const struct view *w, struct outer_product_gradient *state)
{
    state->group_count = w->axis[FILTER_G].size;
    state->channel_count = w->axis[FILTER_I].size;
    state->filter_count = w->axis[FILTER_O].size;
    state->groups_per_pack = min64(
        max64(LANES / max64(state->channel_count, state->filter_count), 1), state->group_count);
    state->pack_count = ceil_div(state->group_count, state->groups_per_pack);
    state->filter_vectors = ceil_div(state->filter_count, LANES);
}

/* Returns a dense float32 view of `w` with the filters of all groups innermost. The taps are
 * outermost if `taps_first`, and otherwise the input channels. */
static struct view get_filters_last_view(const struct view *w, bool taps_first)
{
    static const int orders[][FILTER_RANK] = {
        {FILTER_O, FILTER_G, FILTER_W, FILTER_H, FILTER_D, FILTER_I},
        {FILTER_O, FILTER_G, FILTER_I, FILTER_W, FILTER_H, FILTER_D}};
    struct view view = {.dtype = DTYPE_F32, .rank = FILTER_RANK};
    int64_t stride = 1;
    for (const int *i = orders[taps_first]; i < orders[taps_first] + FILTER_RANK; i++) {
        view.axis[*i] = make_axis(w->axis[*i].size, stride);
        stride *= w->axis[*i].size;
    }
    return view;
}

static bool build(struct search *search, struct plan *plan)
{
    const struct problem *p = &plan->problem;
    const struct view *w = problem_get_w(p);
    struct outer_product_gradient *state = plan->state;
    init_packs(w, state);
    state->taps = get_filters_last_view(w, w->axis[FILTER_I].stride < w->axis[FILTER_W].stride);
    const bool in_place = !memcmp(&state->taps, w, sizeof *w),
               winograd = plan->solver->uses_fast_algorithm;
    state->result =
        in_place
            ? (struct binding){.buffer = SLOT_OUT}
            : (struct binding){BUFFER_WORKSPACE,
                               plan_reserve_workspace(plan, view_count_bytes(&state->taps)), 0};
    if (winograd) {
        state->winograd = describe_pass(p, plan->variant % TRANSFORM_CHOICE_COUNT,
                                        MIN_TILE_OUTPUTS + plan->variant / TRANSFORM_CHOICE_COUNT);
        for (int i = 1; i < SPATIAL_RANK; i++)
            if (state->winograd.axis[i].point_count > 1 &&
                state->winograd.axis[i].subfilter_count == get_filter_size(p, i))
                return false;
        const struct partitioning partitioning = partition_pass(plan, state->winograd);
        if (isinf(partitioning.ns))
            return false;
        state->winograd = partitioning.pass;
        if (!gradient_guard_add_stages(plan))
            return false;
        cpu_add_stage(plan, PHASE_RUN, run_winograd_pass, state->winograd.task_count,
                      partitioning.work_ns);
    }
    const struct partitioning partitioning =
        partition_pass(plan, describe_pass(p, TRANSFORM_WIDTH, 1));
    if (isinf(partitioning.ns))
        return false;
    state->direct = partitioning.pass;
    if (winograd && gradient_guard_accepts_normal_data(&state->guard))
        cpu_add_fallback_stage(plan, run_direct_pass, state->direct.task_count,
                               partitioning.work_ns);
    else
        cpu_add_stage(plan, PHASE_RUN, run_direct_pass, state->direct.task_count,
                      partitioning.work_ns);

    const int64_t partition_count =
                      max64(state->winograd.partition_count, state->direct.partition_count),
                  vector_count = ceil_div(view_count_elements(w), LANES);
    if ((double)partition_count * (double)vector_count > (double)MAX_ELEMENTS)
        return false;
    if (partition_count > 1) {
        const double work = estimate_reduction_ns(state, winograd ? state->winograd.partition_count
                                                                  : state->direct.partition_count);
        state->partitions_offset =
            plan_reserve_workspace(plan, partition_count * vector_count * (int64_t)sizeof(vf));
        cpu_add_stage(plan, PHASE_RUN, reduce_partitions,
                      cpu_count_tasks(plan->device, estimate_reduction_ns(state, partition_count),
                                      vector_count),
                      work);
    }
    return in_place || plan_add_epilogue(search, plan, p, &state->taps, state->result);
}

static const char *check_support(const struct device *, const struct problem *p)
{
    if (p->op != OP_BACKWARD_FILTER)
        return "the operation is not a backward-filter convolution";
    for (int slot = SLOT_A; slot <= SLOT_B; slot++) {
        const struct axis *channels = &p->view[slot].axis[AXIS_C];
        if (p->view[slot].dtype != DTYPE_F32 || !axis_has_stride(channels, 1))
            return "x or dy is not float32 with contiguous channels";
        if (channels->size > GRADIENT_MAX_CHANNELS)
            return "x or dy has more than 65536 channels";
    }
    return nullptr;
}

const struct solver ISA_NAME(solver_outer_gradient) = {
    .name = "outer_gradient",
    .check_support = check_support,
    .build = build,
    .state_size = sizeof(struct outer_product_gradient)};

const struct solver ISA_NAME(solver_winograd_gradient) = {
    .name = "winograd_gradient",
    .check_support = check_support,
    .build = build,
    .state_size = sizeof(struct outer_product_gradient),
    .variant_count = WINOGRAD_VARIANTS,
    .uses_fast_algorithm = true};
