/* The solver "gemm": matmul with one batch axis, and NCHW convolution as the filter times the
 * image's im2col matrix. For a pointwise convolution, that matrix is the image itself. */
#include "engine/cpu/gemm/gemm.h"

static void describe_matmul(const struct problem *p, struct gemm *gemm)
{
    const struct axis *b = p->view[SLOT_B].axis;
    gemm->b.batch = b[0];
    gemm->b.inner_k = b[1];
    gemm->b.column = b[2];
    gemm->row_sizes[ROW_AXES - 1] = p->view[SLOT_OUT].axis[1].size;
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        const struct axis *axis = p->view[slot].axis;
        gemm->operand[slot].batch_stride = axis[0].stride;
        gemm->operand[slot].row_strides[ROW_AXES - 1] = axis[1].stride;
        gemm->operand[slot].column_stride = axis[2].stride;
    }
}

static bool view_as_matrices(const struct view *image, struct view *matrices)
{
    *matrices = (struct view){image->dtype, 3, {image->axis[AXIS_N], image->axis[AXIS_C]}};
    return view_merge_axes(image, AXIS_D, AXIS_W, &matrices->axis[2]);
}

static bool is_pointwise(const struct problem *p)
{
    struct view matrices;
    bool is_supported = view_as_matrices(&p->view[SLOT_A], &matrices);
    for (int i = 0; i < SPATIAL_RANK; i++) {
        int64_t size = p->view[SLOT_OUT].axis[AXIS_D + i].size;
        is_supported &= p->view[SLOT_B].axis[FILTER_D + i].size == 1 && !p->pad[i] &&
                        size == p->view[SLOT_A].axis[AXIS_D + i].size &&
                        (p->stride[i] == 1 || size == 1);
    }
    return is_supported;
}

static bool supports_im2col(const struct problem *p)
{
    const struct view *x = &p->view[SLOT_A];
    return x->dtype == DTYPE_F32 && !view_is_blocked(x) && axis_has_stride(&x->axis[AXIS_W], 1) &&
           p->stride[2] <= IM2COL_MAX_STRIDE;
}

static bool convert_to_matmul(const struct problem *p, struct problem *matmul)
{
    const struct view *x = &p->view[SLOT_A], *w = &p->view[SLOT_B];
    *matmul = (struct problem){.op = OP_MATMUL, .activation = p->activation};
    struct view *filter = &matmul->view[SLOT_A], *im2col_matrix = &matmul->view[SLOT_B];
    *filter = (struct view){w->dtype, 3, {make_axis(x->axis[AXIS_N].size, 0), w->axis[FILTER_O]}};
    bool is_supported = w->axis[FILTER_G].size == 1 && !view_is_blocked(w) &&
                        w->dtype == DTYPE_F32 &&
                        view_merge_axes(w, FILTER_I, FILTER_W, &filter->axis[2]);
    for (int slot = SLOT_BIAS; slot <= SLOT_OUT; slot++)
        if (problem_has_operand(p, slot))
            is_supported &= view_as_matrices(&p->view[slot], &matmul->view[slot]) &&
                            !view_is_blocked(&p->view[slot]);
    if (is_pointwise(p))
        return is_supported && view_as_matrices(x, im2col_matrix);
    *im2col_matrix = (struct view){DTYPE_F32,
                                   3,
                                   {x->axis[AXIS_N], make_axis(filter->axis[2].size, 0),
                                    make_axis(matmul->view[SLOT_OUT].axis[2].size, 1)}};
    return is_supported && supports_im2col(p);
}

static const char *check_support(const struct device *device, const struct problem *p)
{
    if (p->op == OP_MATMUL)
        return p->view[SLOT_OUT].rank > 3
                   ? "there is more than one batch axis"
                   : gemm_check_types(device, p, problem_get_reduction_size(p));
    struct problem matmul;
    if (p->op != OP_FORWARD || !convert_to_matmul(p, &matmul))
        return "the operation is neither a matmul nor an ungrouped float32 NCHW convolution";
    return matmul.view[SLOT_OUT].axis[2].stride == 1 ? nullptr
                                                     : "the output's pixels are not contiguous";
}

static bool build(struct search *search, struct plan *plan)
{
    struct gemm_request request = gemm_make_request(plan, describe_matmul, 2);
    if (plan->problem.op != OP_MATMUL) {
        convert_to_matmul(&plan->problem, &request.problem);
        request.im2col_problem = is_pointwise(&plan->problem) ? nullptr : &plan->problem;
        request.bindings[SLOT_A].buffer = SLOT_B;
        request.bindings[SLOT_B].buffer = SLOT_A;
    }
    return gemm_choose_format(search, plan, &request, 2, 1) && gemm_plan(search, plan, &request);
}

const struct solver ISA_NAME(solver_gemm) = {.name = "gemm",
                                             .check_support = check_support,
                                             .build = build,
                                             .state_size = sizeof(struct gemm)};
