/* The solver "repeat": runs a child plan once for each group or each item of a batch. */
#include "engine/solvers/solvers.h"

enum { OVER_GROUPS, OVER_BATCH, VARIANT_COUNT };

static int64_t count_iterations(const struct problem *p, int variant)
{
    if (variant == OVER_GROUPS)
        return problem_is_convolution(p) ? problem_get_w(p)->axis[FILTER_G].size : 1;
    bool has_independent_items =
        p->op == OP_FORWARD || p->op == OP_BACKWARD_DATA || p->op == OP_MATMUL;
    return has_independent_items ? p->view[SLOT_OUT].axis[0].size : 1;
}

static const char *check_support(const struct device *, const struct problem *p)
{
    return count_iterations(p, OVER_GROUPS) > 1 || count_iterations(p, OVER_BATCH) > 1
               ? nullptr
               : "the job has only one group and one batch item";
}

/* Narrows axis `index` of `view` to the first of `count` equal parts, and sets the distance between
 * parts in `binding`. Returns false if they are not evenly spaced. */
static bool split_axis(struct view *view, int index, int64_t count, struct binding *binding)
{
    struct axis *axis = &view->axis[index];
    int64_t size = axis->size / count;
    if (axis->blocked && size % AXIS_BLOCK_SIZE)
        return false;
    binding->repeat_stride = axis_get_offset(axis, size) * dtype_get_size(view->dtype);
    axis->size = size;
    if (size <= AXIS_BLOCK_SIZE)
        *axis = make_axis(size, axis_get_offset(axis, 1));
    return true;
}

static bool build(struct search *search, struct plan *plan)
{
    struct problem child = plan->problem;
    int64_t count = count_iterations(&child, plan->variant);
    if (count <= 1)
        return false;
    struct binding bindings[SLOT_COUNT];
    bindings_inherit(bindings);
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        struct view *view = &child.view[slot];
        bool is_filter = child.op != OP_MATMUL && view->rank == FILTER_RANK;
        if (!problem_has_operand(&child, slot) || (is_filter && plan->variant == OVER_BATCH))
            continue;
        int axis = plan->variant == OVER_BATCH ? 0 : is_filter ? FILTER_G : AXIS_C;
        if (!split_axis(view, axis, count, &bindings[slot]))
            return false;
        if (child.op == OP_MATMUL && view->rank > 3)
            view_drop_axis(view, 0);
    }
    return plan_add_child(search, plan, &child, bindings, count);
}

const struct solver solver_repeat = {.name = "repeat",
                                     .check_support = check_support,
                                     .build = build,
                                     .variant_count = VARIANT_COUNT,
                                     .is_recursive = true};
