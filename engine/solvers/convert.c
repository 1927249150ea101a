/* The solver "convert": copies operands to a dense layout and a wide type, and the output back, so
 * that a kernel for one layout and type supports all of them. */
#include "engine/device.h"
#include "engine/solvers/solvers.h"

/* The bits of a variant. */
enum { CHANNELS_FIRST = 1, KEEP_TYPES = 2, VARIANT_COUNT = 4 };

static const char *check_support(const struct device *, const struct problem *p)
{
    return p->op == OP_COPY ? "the job is itself a copy" : nullptr;
}

static int get_innermost_axis(const struct plan *plan, enum slot slot)
{
    const struct problem *p = &plan->problem;
    if (plan->variant & CHANNELS_FIRST || p->op == OP_MATMUL || p->view[slot].rank == 1)
        return -1;
    return p->view[slot].rank == FILTER_RANK ? FILTER_I : AXIS_C;
}

static enum dtype get_converted_type(const struct plan *plan, enum slot slot)
{
    enum dtype dtype = plan->problem.view[slot].dtype;
    if (plan->variant & KEEP_TYPES)
        return dtype;
    return !dtype_is_integer(dtype) ? DTYPE_F32 : slot <= SLOT_B ? DTYPE_I8 : DTYPE_I32;
}

static bool needs_copy(const struct plan *plan, enum slot slot)
{
    const struct problem *p = &plan->problem;
    const struct view *view = &p->view[slot];
    if (!problem_has_operand(p, slot) ||
        (slot == SLOT_B && plan->device->packs_filters && p->op != OP_BACKWARD_FILTER))
        return false;
    if (view->dtype != get_converted_type(plan, slot))
        return true;
    return slot == SLOT_BIAS ? !axis_has_stride(&view->axis[problem_get_channel_axis(p)], 1)
                             : !view_is_dense(view, get_innermost_axis(plan, slot));
}

static bool is_duplicate_variant(const struct plan *plan)
{
    const struct problem *p = &plan->problem;
    bool has_wide_types =
        p->view[SLOT_A].dtype == DTYPE_F32 || p->view[SLOT_OUT].dtype == DTYPE_I32;
    return (plan->variant & KEEP_TYPES && has_wide_types) ||
           (plan->variant & CHANNELS_FIRST && p->op == OP_MATMUL);
}

static bool convert_input(struct search *search, struct plan *plan, enum slot slot,
                          struct view *view, struct binding *binding)
{
    /* A broadcast batch is copied once and stays broadcast. */
    struct view from = *view;
    for (int i = 0; plan->problem.op == OP_MATMUL && i < from.rank - 2; i++)
        if (!from.axis[i].stride)
            from.axis[i].size = 1;
    struct view to =
        view_make_dense(&from, get_converted_type(plan, slot), get_innermost_axis(plan, slot));
    for (int i = 0; i < view->rank; i++)
        view->axis[i] = make_axis(view->axis[i].size, to.axis[i].stride);
    view->dtype = to.dtype;

    struct binding source = *binding;
    *binding =
        slot == SLOT_B
            ? (struct binding){BUFFER_PACKED, plan_reserve_packed(plan, view_count_bytes(&to)), 0}
            : (struct binding){BUFFER_WORKSPACE,
                               plan_reserve_workspace(plan, view_count_bytes(&to)), 0};
    return plan_add_copy(search, plan, slot == SLOT_B ? PHASE_PREPARE : PHASE_RUN, &from, source,
                         &to, *binding);
}

static bool build(struct search *search, struct plan *plan)
{
    bool converts_output = needs_copy(plan, SLOT_OUT) || needs_copy(plan, SLOT_BIAS) ||
                           needs_copy(plan, SLOT_RESIDUAL);
    if (is_duplicate_variant(plan) ||
        !(converts_output || needs_copy(plan, SLOT_A) || needs_copy(plan, SLOT_B)))
        return false;

    struct problem child = plan->problem;
    struct binding bindings[SLOT_COUNT];
    bindings_inherit(bindings);
    for (int slot = SLOT_A; slot <= SLOT_B; slot++)
        if (needs_copy(plan, slot) &&
            !convert_input(search, plan, slot, &child.view[slot], &bindings[slot]))
            return false;
    if (!converts_output)
        return plan_add_child(search, plan, &child, bindings, 1);

    /* The final copy applies the epilogue, so that the result is still rounded only once. */
    struct view *accumulators = &child.view[SLOT_OUT];
    enum dtype dtype = get_converted_type(plan, SLOT_OUT);
    if (!dtype_is_integer(dtype) &&
        (problem_has_operand(&child, SLOT_BIAS) || problem_has_operand(&child, SLOT_RESIDUAL) ||
         child.activation.kind))
        dtype = DTYPE_F32;
    *accumulators = view_make_dense(accumulators, dtype, get_innermost_axis(plan, SLOT_OUT));
    child.view[SLOT_BIAS] = child.view[SLOT_RESIDUAL] = (struct view){};
    child.activation = (struct activation){};
    bindings[SLOT_OUT] = (struct binding){
        BUFFER_WORKSPACE, plan_reserve_workspace(plan, view_count_bytes(accumulators)), 0};
    return plan_add_child(search, plan, &child, bindings, 1) &&
           plan_add_epilogue(search, plan, &plan->problem, accumulators, bindings[SLOT_OUT]);
}

const struct solver solver_convert = {.name = "convert",
                                      .check_support = check_support,
                                      .build = build,
                                      .variant_count = VARIANT_COUNT};
