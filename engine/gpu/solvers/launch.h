/* Kernel launches as plan stages, and the cost model, for the solvers of convd's own kernels. */
#ifndef ENGINE_GPU_SOLVERS_LAUNCH_H
#define ENGINE_GPU_SOLVERS_LAUNCH_H

#include "engine/gpu/execution/worker.h"

struct launch {
    enum kernel kernel;
    int thread_count, shared_bytes;
    int64_t block_count;
    /* The locations of the kernel's operands in the plan's buffers. */
    struct binding bindings[SLOT_COUNT];
    union {
        struct operands operands;
        struct naive_arguments naive;
        struct copy_arguments copy;
        struct map_arguments map;
        struct aux_op_arguments aux_op;
        struct attention_arguments attention;
        struct axis_op_arguments axis_op;
        struct dot_arguments dot;
        struct implicit_gemm_arguments implicit_gemm;
        struct depthwise_arguments depthwise;
        struct tensor_core_arguments tensor_core;
        struct pack_filter_arguments pack_filter;
        struct pack_input_arguments pack_input;
    } arguments;
};

/* Initializes `launch` for `block_count` blocks of BLOCK_THREADS threads, with the operands and
 * epilogue of `problem`. */
void launch_prepare(struct launch *launch, const struct problem *problem, enum kernel kernel,
                    int64_t block_count);

/* Returns the kernel for `dtype` in the KERNELS_BY_TYPE group that starts at `f32_kernel`. */
static inline enum kernel select_kernel_by_dtype(enum kernel f32_kernel, enum dtype dtype)
{
    return (enum kernel)(f32_kernel + (dtype - DTYPE_F32));
}

/* Adds a stage for the launch at the start of `plan->state`, and its cost. A long launch is split
 * into tasks by block ranges; the batch is the outermost axis, so splitting changes no result. */
void launch_add_stage(struct plan *plan, double cycles_per_thread);

/* Does the same for a stage whose tasks are `run`, which calls launch_run_task, and whose memory
 * traffic takes `traffic_ns`. */
void launch_add_custom_stage(struct plan *plan, task_function *run, double cycles_per_thread,
                             double traffic_ns);
void launch_run_task(const struct launch *launch, const struct bound_stage *stage, int64_t task,
                     double stage_ns, struct worker *worker);

/* Enqueues the blocks from `first_block` up to `end_block`. Sets `worker->error` on failure. */
void launch_enqueue(struct worker *worker, const struct launch *launch, void *const *buffers,
                    int64_t first_block, int64_t end_block);

/* The two steps of launch_enqueue, for a caller that completes the arguments in between. */
void launch_bind_operands(struct launch *launch, void *const *buffers);
void launch_enqueue_grid(struct worker *worker, struct launch *launch, int64_t first_block,
                         int64_t block_count);

/* Returns the time to read or write `bytes` of device memory. */
double gpu_estimate_transfer_ns(const struct device *device, double bytes);
/* Returns the time to read or write each operand of `problem` once. */
double gpu_estimate_traffic_ns(const struct device *device, const struct problem *problem);

/* Returns the number of blocks that saturates the GPU. */
int64_t gpu_get_saturating_block_count(const struct device *device);

/* axis_ops.c: adds the stages of `op` to `plan`, whose state is a struct launch. */
void gpu_build_axis_op(struct plan *plan, const struct axis_op *op);

#endif
