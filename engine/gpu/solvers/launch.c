#include "engine/gpu/solvers/launch.h"

#include <math.h>

#include "engine/gpu/device_internal.h"

/* HIP limits a launch to fewer than 2^32 threads. */
constexpr int64_t MAX_BLOCKS_PER_LAUNCH = INT64_C(1) << 23;
/* A thread that is alone on a core still stalls for this long on each dependent instruction. */
constexpr int INSTRUCTION_LATENCY_CYCLES = 4;

#define ARGUMENTS_SIZE(name, arguments, ...) sizeof(struct arguments),
static const size_t argument_sizes[KERNEL_COUNT] = {KERNELS(ARGUMENTS_SIZE)};

void launch_prepare(struct launch *launch, const struct problem *problem, enum kernel kernel,
                    int64_t block_count)
{
    launch->kernel = kernel;
    launch->thread_count = BLOCK_THREADS;
    launch->block_count = block_count;
    bindings_inherit(launch->bindings);
    launch->arguments.operands = (struct operands){.activation = problem->activation};
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        launch->arguments.operands.dtype[slot] = problem->view[slot].dtype;
}

void launch_bind_operands(struct launch *launch, void *const *buffers)
{
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        char *buffer = buffers[launch->bindings[slot].buffer];
        launch->arguments.operands.data[slot] =
            buffer ? buffer + launch->bindings[slot].offset : nullptr;
    }
}

void launch_enqueue_grid(struct worker *worker, struct launch *launch, int64_t first_block,
                         int64_t block_count)
{
    struct gpu *gpu = worker->gpu;
    const struct launch_config config = {launch->kernel, block_count, launch->thread_count,
                                         launch->shared_bytes};
    launch->arguments.operands.first_block = first_block;
    worker_check_status(worker,
                        gpu->runtime->launch(gpu->driver_context, worker->stream, &config,
                                             &launch->arguments, argument_sizes[launch->kernel]),
                        "launching a kernel");
}

void launch_enqueue(struct worker *worker, const struct launch *launch, void *const *buffers,
                    int64_t first_block, int64_t end_block)
{
    struct launch bound = *launch;
    launch_bind_operands(&bound, buffers);
    for (int64_t block = first_block; block < end_block && !worker->error.code;
         block += MAX_BLOCKS_PER_LAUNCH)
        launch_enqueue_grid(worker, &bound, block, min64(end_block - block, MAX_BLOCKS_PER_LAUNCH));
}

void launch_run_task(const struct launch *launch, const struct bound_stage *stage, int64_t task,
                     double stage_ns, struct worker *worker)
{
    int64_t blocks_per_task = ceil_div(launch->block_count, stage->task_count);
    launch_enqueue(worker, launch, stage->buffer, task * blocks_per_task,
                   min64((task + 1) * blocks_per_task, launch->block_count));
    worker->enqueued_ns += stage_ns / (double)stage->task_count;
}

static void run_launch(const struct bound_stage *stage, int64_t task, void *worker)
{
    launch_run_task(stage->plan->state, stage, task, stage->plan->cost_ns[PHASE_RUN], worker);
}

double gpu_estimate_transfer_ns(const struct device *device, double bytes)
{
    return bytes / get_gpu(device)->properties.bytes_per_ns;
}

double gpu_estimate_traffic_ns(const struct device *device, const struct problem *problem)
{
    double bytes = 0;
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        struct span span = view_get_span(&problem->view[slot]);
        if (problem_has_operand(problem, slot))
            bytes += (double)min64(view_count_bytes(&problem->view[slot]), span.end - span.begin);
    }
    return gpu_estimate_transfer_ns(device, bytes);
}

int64_t gpu_get_saturating_block_count(const struct device *device)
{
    return ceil_div(get_gpu(device)->properties.threads_per_cycle * INSTRUCTION_LATENCY_CYCLES,
                    BLOCK_THREADS);
}

void launch_add_stage(struct plan *plan, double cycles_per_thread)
{
    launch_add_custom_stage(plan, run_launch, cycles_per_thread,
                            gpu_estimate_traffic_ns(plan->device, &plan->problem));
}

void launch_add_custom_stage(struct plan *plan, task_function *run, double cycles_per_thread,
                             double traffic_ns)
{
    const struct launch *launch = plan->state;
    const struct gpu_properties *properties = &get_gpu(plan->device)->properties;
    if (!launch->block_count)
        return;
    double threads_per_core =
        (double)launch->block_count * launch->thread_count / (double)properties->threads_per_cycle;
    double ns = fmax(cycles_per_thread * fmax(threads_per_core, INSTRUCTION_LATENCY_CYCLES) *
                         properties->cycle_ns,
                     traffic_ns);
    /* Each task ends with some cores idle, so it must saturate the GPU several times over. */
    int64_t max_task_count =
        ceil_div(launch->block_count, 4 * gpu_get_saturating_block_count(plan->device));
    int64_t task_count = (int64_t)fmin(floor(ns / SLICE_NS) + 1, (double)max_task_count);
    plan_add_stage(plan, PHASE_RUN, run, task_count);
    plan->cost_ns[PHASE_RUN] += ns + (double)task_count * properties->launch_ns;
}
