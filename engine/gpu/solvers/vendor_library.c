/* Adapts a vendor library to the solver interface. The library fuses as much of the epilogue as it
 * can, and a copy kernel applies the rest. A long job is sliced along its batch axis. */
#include <math.h>

#include "engine/gpu/device_internal.h"
#include "engine/gpu/solvers/launch.h"

/* A library's summation order is unspecified, and in the worst case every addition rounds in the
 * same direction. Only sums of at most these lengths are certain to keep the error bound. Tensor
 * cores add 16 terms at a time, and truncate. */
constexpr int MAX_F32_TERMS = 160;
constexpr int MAX_HALF_TERMS = 1024;
/* With `tf32`, the summation error of a longer sum could exceed that of TF32 itself. */
constexpr int MAX_TF32_TERMS = 32768;

/* Libraries give no time estimates. These are multiples of the GPU's float32 peak without tensor
 * cores. */
constexpr double CUDA_CORE_SPEED = 0.6;
constexpr double TENSOR_CORE_SPEED = 6.0;
/* Library tiles are at least this wide. Narrower groups get one thread for each output, which pays
 * the full latency of each term. */
constexpr int MIN_TILE_CHANNELS = 16;
constexpr int CYCLES_PER_SERIAL_TERM = 200;
constexpr int STARTUP_CYCLES = 4000;

enum fusion { FUSE_ALL, FUSE_ADDITIONS, FUSE_NOTHING };

struct batch_slice {
    struct problem problem;
    struct library_plan *plan;
};

struct vendor_plan_state {
    struct batch_slice full, last;
    int64_t slice_count;
    /* The library's operands and workspace. `advance` is the offset from one slice to the next. */
    struct binding bindings[BUFFER_WORKSPACE + 1];
};

static struct vendor *get_vendor(const struct plan *plan)
{
    return ((const struct vendor_solver *)plan->solver)->vendor;
}

static const char *check_library_support(int index, const struct device *device,
                                         const struct problem *p)
{
    const char *reason = get_gpu(device)->vendors[index].library->check_support(p);
    return reason || !p->unaligned_slots ? reason : "an operand is not aligned to 16 bytes";
}

static const char *check_sum_length(const struct problem *p, const struct plan_options *options)
{
    int64_t term_count = problem_get_reduction_size(p);
    if (options->tf32)
        return term_count > MAX_TF32_TERMS ? "its sums would have more than 32,768 terms" : nullptr;
    return term_count > (p->view[SLOT_A].dtype == DTYPE_F32 ? MAX_F32_TERMS : MAX_HALF_TERMS)
               ? "without tf32, its sums would be too long to keep the error bound"
               : nullptr;
}

static const char *check_first_library_support(const struct device *device, const struct problem *p)
{
    return check_library_support(0, device, p);
}

static const char *check_second_library_support(const struct device *device,
                                                const struct problem *p)
{
    return check_library_support(1, device, p);
}

static void run_slice(const struct bound_stage *stage, int64_t task, void *context)
{
    struct worker *worker = context;
    struct gpu *gpu = worker->gpu;
    const struct vendor_plan_state *state = stage->plan->state;
    const struct vendor *vendor = get_vendor(stage->plan);
    const struct batch_slice *slice =
        state->last.plan && task == state->slice_count - 1 ? &state->last : &state->full;
    void *buffers[BUFFER_COUNT] = {};
    for (int i = 0; i <= BUFFER_WORKSPACE; i++) {
        const struct binding *binding = &state->bindings[i];
        char *base = stage->buffer[binding->buffer];
        if (base && (i == BUFFER_WORKSPACE || problem_has_operand(&slice->problem, i)))
            buffers[i] = base + binding->offset + task * binding->repeat_stride;
    }
    worker->enqueued_ns += stage->plan->cost_ns[PHASE_RUN] / (double)state->slice_count;
    struct library_session **session = &worker->sessions[vendor - gpu->vendors];
    if (!worker_check_status(worker, gpu->runtime->set_current(gpu->driver_context),
                             "calling a library"))
        return;
    if (*session || (*session = vendor->library->open(worker->stream)))
        vendor->library->run(*session, slice->plan, buffers, &worker->error);
    else
        error_set(&worker->error, CONVD_DEVICE_FAILED, "failed to create a %s handle on %s",
                  stage->plan->solver->name, gpu->device.name);
}

static double estimate_ns(const struct plan *plan, const struct plan_options *options)
{
    const struct problem *p = &plan->problem;
    const struct gpu_properties *properties = &get_gpu(plan->device)->properties;
    double speed = CUDA_CORE_SPEED, utilization = 1;
    if (p->view[SLOT_A].dtype != DTYPE_F32)
        speed = TENSOR_CORE_SPEED;
    else if (options->tf32)
        speed = TENSOR_CORE_SPEED / 2;
    if (problem_is_convolution(p)) {
        const struct axis *filter = problem_get_w(p)->axis;
        utilization = fmin(
            (double)max64(filter[FILTER_O].size, filter[FILTER_I].size) / MIN_TILE_CHANNELS, 1);
        speed = utilization < 1 ? CUDA_CORE_SPEED : speed;
    }
    double cycles = problem_count_multiply_adds(p) /
                    (speed * utilization * (double)properties->threads_per_cycle);
    if (utilization < 1 && p->op != OP_BACKWARD_FILTER)
        cycles = fmax(cycles, (double)problem_get_reduction_size(p) * CYCLES_PER_SERIAL_TERM);
    return fmax((cycles + STARTUP_CYCLES) * properties->cycle_ns,
                gpu_estimate_traffic_ns(plan->device, p));
}

static bool is_sliced(const struct problem *p, enum slot slot)
{
    return problem_has_operand(p, slot) && (slot != SLOT_B || p->op == OP_MATMUL);
}

/* Returns the number of batch items in a slice, for a job of `ns` in total. Every slice starts at
 * an aligned address. */
static int64_t select_slice_size(const struct problem *p, double ns)
{
    int64_t item_count = p->view[SLOT_OUT].axis[0].size, multiple = 1;
    if (p->op == OP_BACKWARD_FILTER || ns < 2 * SLICE_NS)
        return item_count;
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        int64_t stride_bytes = p->view[slot].axis[0].stride * dtype_get_size(p->view[slot].dtype);
        while (is_sliced(p, slot) && stride_bytes * multiple % VECTOR_ALIGNMENT)
            multiple *= 2;
    }
    return min64(round_up((int64_t)ceil((double)item_count * SLICE_NS / ns), multiple), item_count);
}

static bool plan_slice(struct plan *plan, const struct plan_options *options,
                       const struct problem *full_problem, int64_t item_count,
                       struct batch_slice *slice, int64_t *workspace_bytes)
{
    struct gpu *gpu = get_gpu(plan->device);
    struct vendor *vendor = get_vendor(plan);
    slice->problem = *full_problem;
    for (int slot = 0; slot < SLOT_COUNT && full_problem->op != OP_BACKWARD_FILTER; slot++)
        if (is_sliced(full_problem, slot))
            slice->problem.view[slot].axis[0] =
                make_axis(item_count, full_problem->view[slot].axis[0].stride);
    int64_t bytes = 0;
    pthread_mutex_lock(&vendor->planning_lock);
    if (!vendor->library->check_support(&slice->problem) &&
        !gpu->runtime->set_current(gpu->driver_context))
        slice->plan = vendor->library->plan(
            vendor->planning_session, &slice->problem, options,
            (int)((const struct vendor_solver *)plan->solver - vendor->solvers), &bytes);
    pthread_mutex_unlock(&vendor->planning_lock);
    *workspace_bytes = max64(*workspace_bytes, bytes);
    return slice->plan;
}

static void destroy_plan(struct plan *plan)
{
    struct vendor_plan_state *state = plan->state;
    if (state->full.plan)
        get_vendor(plan)->library->destroy(state->full.plan);
    if (state->last.plan)
        get_vendor(plan)->library->destroy(state->last.plan);
    state->full.plan = state->last.plan = nullptr;
}

/* Returns the part of `p` that the library computes. So that the result is rounded once, the
 * library writes float32, unless only a clamp remains, which commutes with rounding. */
static struct problem get_fused_problem(const struct problem *p, enum fusion fusion)
{
    struct problem fused = *p;
    if (fusion == FUSE_ALL)
        return fused;
    fused.activation = (struct activation){};
    if (p->activation.kind > ACTIVATION_CLAMP || fusion == FUSE_NOTHING)
        fused.view[SLOT_OUT].dtype = DTYPE_F32;
    if (fusion == FUSE_NOTHING)
        fused.view[SLOT_BIAS] = fused.view[SLOT_RESIDUAL] = (struct view){};
    return fused;
}

static bool add_unfused_epilogue(struct search *search, struct plan *plan,
                                 const struct problem *fused)
{
    const struct vendor_plan_state *state = plan->state;
    struct problem epilogue = {.op = OP_COPY, .activation = plan->problem.activation};
    epilogue.view[SLOT_A] = fused->view[SLOT_OUT];
    for (int slot = SLOT_BIAS; slot <= SLOT_OUT; slot++)
        if (slot == SLOT_OUT || !problem_has_operand(fused, slot))
            epilogue.view[slot] = plan->problem.view[slot];
    struct binding bindings[SLOT_COUNT];
    bindings_inherit(bindings);
    bindings[SLOT_A] = state->bindings[SLOT_OUT];
    bindings[SLOT_A].repeat_stride = 0;
    return plan_add_auxiliary_step(search, plan, PHASE_RUN, &epilogue, bindings);
}

static bool plan_slices(struct plan *plan, const struct plan_options *options,
                        const struct problem *fused, double ns)
{
    struct vendor_plan_state *state = plan->state;
    int64_t item_count = fused->view[SLOT_OUT].axis[0].size,
            slice_size = select_slice_size(fused, ns), bytes = 0;
    if (!plan_slice(plan, options, fused, slice_size, &state->full, &bytes) ||
        (item_count % slice_size &&
         !plan_slice(plan, options, fused, item_count % slice_size, &state->last, &bytes))) {
        destroy_plan(plan);
        return false;
    }
    state->slice_count = ceil_div(item_count, slice_size);
    bindings_inherit(state->bindings);
    state->bindings[BUFFER_WORKSPACE] =
        (struct binding){BUFFER_WORKSPACE, plan_reserve_workspace(plan, bytes), 0};
    /* If the sums have OUT's type, the rest of the epilogue runs in place. */
    const struct view *out = &fused->view[SLOT_OUT];
    if (out->dtype != plan->problem.view[SLOT_OUT].dtype)
        state->bindings[SLOT_OUT] = (struct binding){
            BUFFER_WORKSPACE, plan_reserve_workspace(plan, view_get_span(out).end), 0};
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        if (is_sliced(fused, slot))
            state->bindings[slot].repeat_stride = slice_size * fused->view[slot].axis[0].stride *
                                                  dtype_get_size(fused->view[slot].dtype);

    /* A large workspace implies that the library converts layouts in it. */
    double conversion_ns = gpu_estimate_transfer_ns(plan->device, 2 * (double)bytes);
    plan_add_stage(plan, PHASE_RUN, run_slice, state->slice_count);
    plan->cost_ns[PHASE_RUN] =
        ns + (double)state->slice_count * (plan->device->stage_ns + conversion_ns);
    return true;
}

static bool build(struct search *search, struct plan *plan)
{
    const struct problem *p = &plan->problem;
    const struct plan_options *options = search_get_options(search);
    double ns = estimate_ns(plan, options);
    if (ns + plan->device->stage_ns >= search_get_best_cost_ns(search))
        return false;
    bool has_addends = problem_has_operand(p, SLOT_BIAS) || problem_has_operand(p, SLOT_RESIDUAL);
    const bool is_applicable[] = {[FUSE_ALL] = true,
                                  [FUSE_ADDITIONS] = p->activation.kind != ACTIVATION_NONE,
                                  [FUSE_NOTHING] = has_addends};
    for (enum fusion fusion = FUSE_ALL; fusion <= FUSE_NOTHING; fusion++) {
        struct problem fused = get_fused_problem(p, fusion);
        if (is_applicable[fusion] && plan_slices(plan, options, &fused, ns))
            return fusion == FUSE_ALL || add_unfused_epilogue(search, plan, &fused);
    }
    return false;
}

bool vendor_open(struct gpu *gpu, int index, const struct gpu_library *library)
{
    static_assert(GPU_MAX_LIBRARIES == 2, "each library index has its own check_support function");
    struct vendor *vendor = &gpu->vendors[index];
    *vendor = (struct vendor){.library = library, .planning_lock = PTHREAD_MUTEX_INITIALIZER};
    for (int engine = 0; engine < GPU_MAX_ENGINES; engine++)
        vendor->solvers[engine] = (struct vendor_solver){
            {.name = library->solver_names[engine],
             .check_support = index ? check_second_library_support : check_first_library_support,
             .check_options = check_sum_length,
             .build = build,
             .destroy = destroy_plan,
             .state_size = sizeof(struct vendor_plan_state),
             .needs_forcing = engine > 0},
            vendor};
    if (!gpu->runtime->set_current(gpu->driver_context))
        vendor->planning_session = library->open(nullptr);
    return vendor->planning_session;
}

void vendor_close(struct vendor *vendor)
{
    if (vendor->planning_session)
        vendor->library->close(vendor->planning_session);
}
