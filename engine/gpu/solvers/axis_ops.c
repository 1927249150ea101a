/* Plans axis operators: one launch for each pass, with a thread for each item. */
#include "engine/gpu/solvers/launch.h"

constexpr int CYCLES_PER_LOOP = 40;
constexpr int CYCLES_PER_STEP = 30;

static void select_pass(struct launch *launch, int64_t index)
{
    struct axis_op_arguments *arguments = &launch->arguments.axis_op;
    arguments->pass = get_axis_pass(&arguments->loops, index);
    launch->block_count =
        ceil_div(arguments->loops.line_count * arguments->pass.item_count, BLOCK_THREADS);
}

static void run_pass(const struct bound_stage *stage, int64_t task, void *worker)
{
    struct launch launch = *(const struct launch *)stage->plan->state;
    select_pass(&launch, stage->stage);
    launch_run_task(&launch, stage, task,
                    stage->plan->cost_ns[PHASE_RUN] / (double)stage->plan->stage_count[PHASE_RUN],
                    worker);
}

void gpu_build_axis_op(struct plan *plan, const struct axis_op *op)
{
    struct launch *launch = plan->state;
    struct axis_op_arguments *arguments = &launch->arguments.axis_op;
    launch_prepare(launch, &plan->problem, (enum kernel)(KERNEL_check_indices + op->kernel), 0);
    arguments->loops = make_axis_loops(&plan->problem, op);
    const int64_t pass_count = count_axis_passes(&arguments->loops);
    /* A gather reads only as much of A as it writes. */
    const double traffic_ns =
        op->kernel == AXIS_GATHER
            ? gpu_estimate_transfer_ns(plan->device,
                                       2 * (double)view_count_bytes(&plan->problem.view[SLOT_OUT]))
            : gpu_estimate_traffic_ns(plan->device, &plan->problem) / (double)pass_count;
    for (int64_t index = 0; index < pass_count; index++) {
        select_pass(launch, index);
        launch_add_custom_stage(plan, run_pass,
                                CYCLES_PER_LOOP * (1 + arguments->loops.rank) +
                                    CYCLES_PER_STEP * (double)arguments->pass.steps_per_item,
                                traffic_ns);
    }
}
