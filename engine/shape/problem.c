#include "engine/shape/problem.h"

static_assert(sizeof(struct problem) == sizeof(struct view) * SLOT_COUNT +
                                            sizeof(int64_t) * 3 * SPATIAL_RANK +
                                            sizeof(int32_t) * 6,
              "a problem is compared by its bytes, so it must have no padding");

bool problem_is_empty(const struct problem *p)
{
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        if (problem_has_operand(p, slot) && !view_count_elements(&p->view[slot]))
            return true;
    return false;
}

static int64_t count_spatial_elements(const struct view *view)
{
    const struct axis *last = &view->axis[view->rank - 1];
    return last[-2].size * last[-1].size * last->size;
}

int64_t problem_get_reduction_size(const struct problem *p)
{
    const struct view *a = &p->view[SLOT_A], *w = problem_get_w(p), *y = problem_get_y(p);
    switch (p->op) {
    case OP_FORWARD:
        return w->axis[FILTER_I].size * count_spatial_elements(w);
    case OP_BACKWARD_DATA:
        return w->axis[FILTER_O].size * count_spatial_elements(w);
    case OP_BACKWARD_FILTER:
        return y->axis[AXIS_N].size * count_spatial_elements(y);
    case OP_BIAS_BACKWARD:
        return a->axis[AXIS_N].size * count_spatial_elements(a);
    case OP_MATMUL:
        return a->axis[a->rank - 1].size;
    default:
        return 1;
    }
}

double problem_count_multiply_adds(const struct problem *p)
{
    if (!problem_is_convolution(p))
        return (double)view_count_elements(&p->view[SLOT_OUT]) *
               (double)problem_get_reduction_size(p);
    const struct view *y = problem_get_y(p);
    return (double)view_count_elements(problem_get_w(p)) *
           (double)(y->axis[AXIS_N].size * count_spatial_elements(y));
}
