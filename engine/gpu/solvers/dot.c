/* The `dot` solver, which divides each long reduction among many threads. */
#include "engine/gpu/solvers/contraction.h"
#include "engine/gpu/solvers/loop_nest.h"
#include "engine/gpu/solvers/solver_table.h"
#include "engine/gpu/solvers/split_k.h"

constexpr int CYCLES_PER_TERM = 25;
constexpr int CYCLES_PER_LOOP = 20;
constexpr int REDUCTION_CYCLES = 300;
constexpr int MIN_TERMS_PER_THREAD = 4;

enum { VARIANT_UNSPLIT, VARIANT_SPLIT_K, VARIANT_COUNT };

static const char *check_support(const struct device *, const struct problem *p)
{
    return contraction_check_support(p);
}

static bool build(struct search *, struct plan *plan)
{
    const struct problem *p = &plan->problem;
    struct launch *launch = plan->state;
    struct dot_arguments *arguments = &launch->arguments.dot;
    struct contraction c;
    contraction_init(p, &c);
    *arguments = (struct dot_arguments){.outputs = c.rows, .terms = c.terms, .bounds = c.bounds};
    loop_nest_append(&arguments->outputs, c.columns);
    loop_nest_append_all(&arguments->outputs, &c.batches);

    /* Adjacent threads advance along the axis on which the larger input is contiguous. */
    enum slot larger_input =
        p->op == OP_MATMUL && c.columns.size > c.rows.iteration_count ? SLOT_B : SLOT_A;
    loop_nest_sort(&arguments->outputs, larger_input);
    bool is_output_fastest = loop_nest_get_inner_stride(&arguments->outputs, larger_input) <
                             loop_nest_get_inner_stride(&c.terms, larger_input);
    int width = 1;
    while (width < MIN_WAVE_SIZE && width < arguments->outputs.iteration_count &&
           (is_output_fastest ||
            BLOCK_THREADS / width / MIN_TERMS_PER_THREAD > c.terms.iteration_count))
        width *= 2;
    arguments->width = width;

    int64_t block_count = ceil_div(arguments->outputs.iteration_count, width),
            threads_per_reduction = BLOCK_THREADS / width;
    arguments->split_k =
        (struct split_k){.split_count = 1, .terms_per_split = c.terms.iteration_count};
    if (plan->variant == VARIANT_SPLIT_K) {
        arguments->split_k = split_k_select(plan->device, block_count, c.terms.iteration_count,
                                            threads_per_reduction * MIN_TERMS_PER_THREAD);
        if (arguments->split_k.split_count == 1)
            return false;
    }
    launch_prepare(launch, p,
                   dtype_is_integer(p->view[SLOT_A].dtype) ? KERNEL_dot_integers
                                                           : KERNEL_dot_floats,
                   block_count * arguments->split_k.split_count);
    launch_set_origin(launch, c.origin);

    struct loop *outputs[MAX_RANK];
    for (int i = 0; i < arguments->outputs.rank; i++)
        outputs[i] = &arguments->outputs.loop[i];
    double cycles_per_term = CYCLES_PER_TERM + CYCLES_PER_LOOP * c.terms.rank;
    split_k_add_stages(plan,
                       REDUCTION_CYCLES +
                           cycles_per_term * (double)ceil_div(arguments->split_k.terms_per_split,
                                                              threads_per_reduction),
                       &arguments->split_k, outputs, arguments->outputs.rank);
    return true;
}

const struct solver gpu_solver_dot = {.name = "dot",
                                      .check_support = check_support,
                                      .build = build,
                                      .state_size = sizeof(struct split_k_launches),
                                      .variant_count = VARIANT_COUNT};
