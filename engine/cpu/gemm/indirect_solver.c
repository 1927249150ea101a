/* The solver "indirect": forward convolution as a GEMM of pixels by output channels. Each pixel's
 * inputs are read in place, through one pointer per tap, so there is no im2col copy. */
#include "engine/cpu/gemm/gemm.h"

struct panel_source describe_filter_source(const struct view *w)
{
    const struct axis *axis = w->axis;
    return (struct panel_source){w->dtype,       axis[FILTER_G],
                                 axis[FILTER_O], {axis[FILTER_D], axis[FILTER_H], axis[FILTER_W]},
                                 axis[FILTER_I], nullptr};
}

static bool reads_padding(const struct problem *p, int i)
{
    int64_t last_input = (p->view[SLOT_OUT].axis[AXIS_D + i].size - 1) * p->stride[i] +
                         (p->view[SLOT_B].axis[FILTER_D + i].size - 1) * p->dilation[i];
    return p->pad[i] || last_input >= p->view[SLOT_A].axis[AXIS_D + i].size;
}

void gemm_describe_convolution(const struct problem *p, struct gemm *gemm)
{
    static const int row_axes[ROW_AXES] = {AXIS_N, AXIS_D, AXIS_H, AXIS_W};
    gemm->b = describe_filter_source(&p->view[SLOT_B]);
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        const struct axis *axis = p->view[slot].axis;
        struct gemm_operand *operand = &gemm->operand[slot];
        operand->column_stride = axis[AXIS_C].stride;
        operand->batch_stride =
            axis[AXIS_C].size / gemm_get_batch_size(gemm) * operand->column_stride;
        for (int i = 0; i < ROW_AXES; i++)
            operand->row_strides[i] =
                axis[row_axes[i]].stride * (slot == SLOT_A && i ? p->stride[i - 1] : 1);
    }
    for (int i = 0; i < ROW_AXES; i++)
        gemm->row_sizes[i] = p->view[SLOT_OUT].axis[row_axes[i]].size;
    gemm->operand[SLOT_A].column_stride = 1;
    for (int i = 0; i < TAP_AXES; i++) {
        const struct axis *x = &p->view[SLOT_A].axis[AXIS_D + i];
        gemm->tap_strides[i] = x->stride * p->dilation[i];
        if (reads_padding(p, i))
            gemm->bounds[i] =
                (struct tap_bounds){p->stride[i], p->dilation[i], p->pad[i], x->size, x->stride};
    }
}

const char *gemm_check_convolution(const struct problem *p)
{
    if (p->op != OP_FORWARD)
        return "the operation is not a forward convolution";
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        if (slot != SLOT_B && !axis_has_stride(&p->view[slot].axis[AXIS_C], 1))
            return "the channels are not contiguous";
    return nullptr;
}

static const char *check_support(const struct device *device, const struct problem *p)
{
    const char *reason = gemm_check_convolution(p);
    return reason ? reason : gemm_check_types(device, p, p->view[SLOT_B].axis[FILTER_I].size);
}

static bool build(struct search *search, struct plan *plan)
{
    struct gemm_request request = gemm_make_request(plan, gemm_describe_convolution, AXIS_C);
    return gemm_choose_format(search, plan, &request, AXIS_C,
                              plan->problem.view[SLOT_B].axis[FILTER_G].size) &&
           gemm_plan(search, plan, &request);
}

const struct solver ISA_NAME(solver_indirect) = {.name = "indirect",
                                                 .check_support = check_support,
                                                 .build = build,
                                                 .state_size = sizeof(struct gemm)};
