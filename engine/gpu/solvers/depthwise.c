/* The sliding-window solvers, for convolutions with few channels per group: depthwise with any
 * filter size on one to three axes, and long filters. The variant is the axis that windows slide
 * along. */
#include <stdlib.h>

#include "engine/gpu/solvers/contraction.h"
#include "engine/gpu/solvers/loop_nest.h"
#include "engine/gpu/solvers/solver_table.h"
#include "engine/solvers/solvers.h"

constexpr int MAX_CHANNELS = 4;
/* Windows extend several strides past the last output, and their coordinates must still fit. */
constexpr int MAX_STRIDE = 1024;

constexpr int CYCLES_PER_LOAD = 6;
constexpr int CYCLES_PER_SCATTERED_LOAD = 32;
constexpr int CYCLES_PER_VECTOR_LOAD = 12;
constexpr int CYCLES_PER_SHARED_LOAD = 3;
constexpr int CYCLES_PER_OUTPUT = 25;
constexpr int CYCLES_PER_WINDOW = 30;
constexpr int STARTUP_CYCLES = 150;

static const char *check_support(const struct device *, const struct problem *p)
{
    if (p->op != OP_FORWARD && p->op != OP_BACKWARD_DATA)
        return "the job is neither forward nor backward data";
    if (problem_get_w(p)->axis[p->op == OP_FORWARD ? FILTER_I : FILTER_O].size > MAX_CHANNELS)
        return "each output sums more than 4 channels";
    for (int i = 0; i < SPATIAL_RANK; i++)
        if (p->stride[i] > MAX_STRIDE || p->dilation[i] > MAX_STRIDE)
            return "a stride or dilation is above 1024";
    return contraction_check_support(p);
}

/* Initializes the plan's launch, except for its grid size. A run has `run_length` outputs. */
static void prepare_launch(struct plan *plan, const struct problem *p, enum kernel f32_kernel,
                           int64_t run_length)
{
    struct launch *launch = plan->state;
    struct depthwise_arguments *arguments = &launch->arguments.depthwise;
    struct convolution_loops loops;
    convolution_loops_init(p, &loops);
    int axis = plan->variant;
    int64_t dilation = loops.taps[axis].size > 1 ? p->dilation[axis] : 1;
    int64_t divisor = gcd64(p->stride[axis], dilation);
    *arguments = (struct depthwise_arguments){.outputs = EMPTY_LOOP_NEST,
                                              .terms = EMPTY_LOOP_NEST,
                                              .sliding_loop = loops.pixels[axis],
                                              .taps = loops.taps[axis],
                                              .bounds = loops.bounds,
                                              .axis = axis,
                                              .output_spacing = (int32_t)(dilation / divisor),
                                              .tap_period = (int32_t)(p->stride[axis] / divisor)};

    struct loop_nest line_loops = EMPTY_LOOP_NEST;
    for (int i = 0; i < SPATIAL_RANK; i++) {
        if (i == axis)
            continue;
        loop_nest_append(&line_loops, loops.pixels[i]);
        loop_nest_append(&arguments->terms, loops.taps[i]);
    }
    loop_nest_append(&arguments->terms, loops.a_channels);
    loop_nest_sort(&arguments->terms, SLOT_A);
    loop_nest_append(&line_loops, loops.other_channels);
    loop_nest_append(&line_loops, loops.groups);
    loop_nest_append(&line_loops, loops.batch);
    loop_nest_sort(&line_loops, SLOT_OUT);

    /* The loop over runs is nested where its axis is in OUT's memory order. */
    struct loop run_loop = {
        .size = ceil_div(arguments->sliding_loop.size, run_length * arguments->output_spacing) *
                arguments->output_spacing};
    run_loop.step[axis] = 1;
    int i = 0;
    for (; i < line_loops.rank && llabs(line_loops.loop[i].stride[SLOT_OUT]) <
                                      llabs(arguments->sliding_loop.stride[SLOT_OUT]);
         i++)
        loop_nest_append(&arguments->outputs, line_loops.loop[i]);
    loop_nest_append(&arguments->outputs, run_loop);
    for (; i < line_loops.rank; i++)
        loop_nest_append(&arguments->outputs, line_loops.loop[i]);

    launch_prepare(launch, p, select_kernel_by_dtype(f32_kernel, p->view[SLOT_A].dtype), 0);
    launch_set_origin(launch, loops.origin);
}

static double estimate_cycles_per_thread(const struct depthwise_arguments *arguments,
                                         double cycles_per_input, double cycles_per_output)
{
    int64_t phase_count = min64(arguments->tap_period, arguments->taps.size);
    double window_count =
        (double)(phase_count *
                 ceil_div(ceil_div(arguments->taps.size, phase_count), DEPTHWISE_RUN_LENGTH));
    double cycles_per_line =
        window_count * (CYCLES_PER_WINDOW + (DEPTHWISE_RUN_LENGTH - 1) * cycles_per_input) +
        (double)arguments->taps.size * (DEPTHWISE_RUN_LENGTH + 2 * cycles_per_input);
    return STARTUP_CYCLES + DEPTHWISE_RUN_LENGTH * cycles_per_output +
           (double)arguments->terms.iteration_count * cycles_per_line;
}

static bool build_generic(struct search *, struct plan *plan)
{
    struct launch *launch = plan->state;
    const struct depthwise_arguments *arguments = &launch->arguments.depthwise;
    prepare_launch(plan, &plan->problem, KERNEL_depthwise_f32, DEPTHWISE_RUN_LENGTH);
    launch->block_count = ceil_div(arguments->outputs.iteration_count, BLOCK_THREADS);
    bool is_scattered = loop_nest_get_inner_stride(&arguments->outputs, SLOT_OUT) >
                        llabs(arguments->sliding_loop.stride[SLOT_OUT]);
    double cycles_per_load = is_scattered ? CYCLES_PER_SCATTERED_LOAD : CYCLES_PER_LOAD;
    launch_add_stage(plan, estimate_cycles_per_thread(arguments, cycles_per_load,
                                                      CYCLES_PER_OUTPUT + cycles_per_load));
    return true;
}

static bool build_line(struct search *, struct plan *plan)
{
    struct launch *launch = plan->state;
    const struct depthwise_arguments *arguments = &launch->arguments.depthwise;
    prepare_launch(plan, &plan->problem, KERNEL_depthwise_line_f32,
                   (int64_t)DEPTHWISE_LINE_THREADS * DEPTHWISE_RUN_LENGTH);
    if (arguments->output_spacing > 1 ||
        llabs(plan->problem.view[SLOT_A].axis[AXIS_D + plan->variant].stride) != 1)
        return false;
    launch->thread_count = DEPTHWISE_LINE_THREADS;
    launch->block_count = arguments->outputs.iteration_count;
    double tile_load_count = (double)(arguments->terms.iteration_count *
                                      min64(arguments->tap_period, arguments->taps.size));
    launch_add_stage(
        plan, estimate_cycles_per_thread(arguments, CYCLES_PER_SHARED_LOAD, CYCLES_PER_OUTPUT) +
                  tile_load_count * DEPTHWISE_RUN_LENGTH * 2 * CYCLES_PER_LOAD);
    return true;
}

static const char *check_vector_support(const struct device *device, const struct problem *p)
{
    const char *reason = check_support(device, p);
    if (reason)
        return reason;
    const struct axis *filter = problem_get_w(p)->axis;
    if (filter[FILTER_O].size > 1 || filter[FILTER_I].size > 1 ||
        filter[FILTER_G].size % VECTOR_WIDTH)
        return "the groups have several channels, or their count is not a multiple of 4";
    if (p->view[SLOT_A].dtype != DTYPE_F32 || p->view[SLOT_A].axis[AXIS_C].stride != 1)
        return "the input is not float32 with contiguous channels";
    return nullptr;
}

/* Returns the kernel's TAP_COUNT that wastes the least work, or 0 if the sums would be too long to
 * keep the error bound without compensation. */
static int select_vector_tap_count(int64_t tap_count, int64_t line_count)
{
    int best_tap_count =
        tap_count + line_count <= MAX_PARTIAL_SUM_TERMS ? MAX_DEPTHWISE_VECTOR_TAPS : 0;
    for (int taps = best_tap_count - 2;
         taps >= 3 && tap_count * line_count <= MAX_PARTIAL_SUM_TERMS; taps -= 2)
        if (ceil_div(tap_count, taps) * (DEPTHWISE_RUN_LENGTH + 2 * taps) <
            ceil_div(tap_count, best_tap_count) * (DEPTHWISE_RUN_LENGTH + 2 * best_tap_count))
            best_tap_count = taps;
    return best_tap_count;
}

static bool has_vector_steps(const struct depthwise_arguments *arguments, const struct problem *p)
{
    bool is_aligned = problem_is_aligned(p, SLOT_A);
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        is_aligned &= arguments->sliding_loop.stride[slot] % VECTOR_WIDTH == 0;
    for (int i = AXIS_D; i < ACTIVATION_RANK; i++)
        is_aligned &= p->view[SLOT_A].axis[i].stride % VECTOR_WIDTH == 0;
    int64_t extent = arguments->taps.size + 4 * DEPTHWISE_RUN_LENGTH;
    return is_aligned && extent * llabs(arguments->taps.stride[SLOT_A]) < INT32_MAX &&
           extent * llabs(arguments->taps.stride[SLOT_B]) < INT32_MAX;
}

static bool build_vector(struct search *search, struct plan *plan)
{
    struct problem p = plan->problem;
    struct launch *launch = plan->state;
    struct depthwise_arguments *arguments = &launch->arguments.depthwise;
    int64_t stride = p.stride[plan->variant];
    int64_t tap_count = p.view[SLOT_B].axis[FILTER_D + plan->variant].size;
    int taps = select_vector_tap_count(tap_count, problem_get_reduction_size(&p) / tap_count);
    if (stride > 2 || p.dilation[plan->variant] > 1 || !taps)
        return false;

    /* The filter is copied so that its channels are contiguous too. */
    p.view[SLOT_B] = view_make_dense(&p.view[SLOT_B], DTYPE_F32, FILTER_G);
    p.unaligned_slots &= ~(1U << SLOT_B);
    prepare_launch(plan, &p,
                   (enum kernel)(KERNEL_depthwise_vector_3_stride_1 + (taps - 3) + (stride - 1)),
                   DEPTHWISE_RUN_LENGTH / stride);
    if (!has_vector_steps(arguments, &p) || !loop_nest_vectorize(&arguments->outputs, &p))
        return false;
    struct binding packed = {BUFFER_PACKED,
                             plan_reserve_packed(plan, view_count_bytes(&p.view[SLOT_B])), 0};
    launch->bindings[SLOT_B].buffer = BUFFER_PACKED;
    launch->block_count = ceil_div(arguments->outputs.iteration_count, BLOCK_THREADS);
    double run_length = DEPTHWISE_RUN_LENGTH / (double)stride;
    double cycles_per_window = (DEPTHWISE_RUN_LENGTH + 2 * taps) * CYCLES_PER_VECTOR_LOAD +
                               run_length * taps * VECTOR_WIDTH / 2;
    launch_add_stage(
        plan, STARTUP_CYCLES + run_length * CYCLES_PER_OUTPUT * 2 +
                  (double)arguments->terms.iteration_count *
                      (CYCLES_PER_WINDOW + (double)ceil_div(tap_count, taps) * cycles_per_window));
    return plan_add_copy(search, plan, PHASE_PREPARE, &plan->problem.view[SLOT_B],
                         (struct binding){.buffer = SLOT_B}, &p.view[SLOT_B], packed);
}

const struct solver gpu_solver_depthwise_vector = {.name = "depthwise-vector",
                                                   .check_support = check_vector_support,
                                                   .build = build_vector,
                                                   .state_size = sizeof(struct launch),
                                                   .packed_layout = "channels last",
                                                   .variant_count = SPATIAL_RANK};

const struct solver gpu_solver_depthwise = {.name = "depthwise",
                                            .check_support = check_support,
                                            .build = build_generic,
                                            .state_size = sizeof(struct launch),
                                            .variant_count = SPATIAL_RANK};

const struct solver gpu_solver_depthwise_line = {.name = "depthwise-line",
                                                 .check_support = check_support,
                                                 .build = build_line,
                                                 .state_size = sizeof(struct launch),
                                                 .variant_count = SPATIAL_RANK};
