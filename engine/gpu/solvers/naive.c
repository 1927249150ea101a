/* The `naive` solver, which supports every problem, with one thread for each output and sums in
 * double precision. */
#include "engine/gpu/solvers/launch.h"
#include "engine/gpu/solvers/solver_table.h"

constexpr int CYCLES_PER_TERM = 40;
constexpr int CYCLES_PER_OUTPUT = 600;

static const char *check_support(const struct device *, const struct problem *)
{
    return nullptr;
}

static bool build(struct search *, struct plan *plan)
{
    const struct problem *p = &plan->problem;
    struct launch *launch = plan->state;
    int64_t output_count = view_count_elements(&p->view[SLOT_OUT]);
    launch_prepare(launch, p, KERNEL_naive, ceil_div(output_count, BLOCK_THREADS));
    launch->arguments.naive.problem = *p;
    launch->arguments.naive.output_count = output_count;
    /* With few channels, computing each tap's address costs more than its products. */
    double tap_count = 1;
    for (int i = 1; i <= SPATIAL_RANK && problem_is_convolution(p); i++)
        tap_count *= (double)p->view[SLOT_B].axis[p->view[SLOT_B].rank - i].size;
    double term_count = (double)problem_get_reduction_size(p) * (p->op == OP_BIAS_BACKWARD ? 4 : 1);
    launch_add_stage(plan, CYCLES_PER_OUTPUT + CYCLES_PER_TERM * (term_count + 2 * tap_count));
    return true;
}

const struct solver gpu_solver_naive = {.name = "naive",
                                        .check_support = check_support,
                                        .build = build,
                                        .state_size = sizeof(struct launch),
                                        .supports_empty_operands = true};
