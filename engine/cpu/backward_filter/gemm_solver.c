/* The `gradient_gemm` solver: backward filter for up to four input channels, as a GEMM whose rows
 * are input channels and taps, whose columns are output channels, and whose reduction is over
 * pixels. x is first staged with its padding. */
#include "engine/cpu/gemm/gemm.h"
#include "engine/solvers/solvers.h"

constexpr int MAX_GROUP_CHANNELS = 4;

/* Merges tap axes into the contiguous run where the strides of both operands allow it, as for a
 * pointwise filter. */
static void merge_taps_into_run(struct gemm *product)
{
    struct axis *run = &product->b.inner_k, *tap = &product->b.tap[TAP_AXES - 1];
    int64_t *step = &product->operand[SLOT_A].column_stride;
    for (int i = TAP_AXES - 1; i >= 0; i--, tap--) {
        if (run->size == 1) {
            run->stride = tap->stride;
            *step = product->tap_strides[i];
        } else if (tap->size > 1 && (tap->stride != run->size * run->stride ||
                                     product->tap_strides[i] != run->size * *step)) {
            return;
        }
        run->size *= tap->size;
        *tap = make_axis(1, 0);
    }
}

static void describe_gemm(const struct problem *p, struct gemm *product)
{
    const struct axis *x = p->view[SLOT_A].axis, *y = p->view[SLOT_B].axis,
                      *w = p->view[SLOT_OUT].axis;
    struct gemm_operand *a = &product->operand[SLOT_A], *out = &product->operand[SLOT_OUT];
    product->b =
        (struct panel_source){p->view[SLOT_B].dtype,
                              make_axis(w[FILTER_G].size, w[FILTER_O].size * y[AXIS_C].stride),
                              make_axis(w[FILTER_O].size, y[AXIS_C].stride),
                              {y[AXIS_N], y[AXIS_D], y[AXIS_H]},
                              y[AXIS_W],
                              nullptr};
    a->batch_stride = w[FILTER_I].size * x[AXIS_C].stride;
    a->column_stride = x[AXIS_W].stride * p->stride[2];
    out->batch_stride = w[FILTER_G].stride;
    out->column_stride = w[FILTER_O].stride;
    for (int i = 0; i < ROW_AXES; i++) {
        product->row_sizes[i] = w[FILTER_I + i].size;
        out->row_strides[i] = w[FILTER_I + i].stride;
        a->row_strides[i] = x[AXIS_C + i].stride * (i ? p->dilation[i - 1] : 1);
    }
    product->tap_strides[0] = x[AXIS_N].stride;
    product->tap_strides[1] = x[AXIS_D].stride * p->stride[0];
    product->tap_strides[2] = x[AXIS_H].stride * p->stride[1];
    merge_taps_into_run(product);
}

/* Returns x's view with the sizes that the taps read, including padding, and stores its size in
 * `*element_count`. */
static struct view get_padded_view(const struct problem *p, double *element_count)
{
    struct view padded = p->view[SLOT_A];
    *element_count = (double)padded.axis[AXIS_N].size * (double)padded.axis[AXIS_C].size;
    for (int i = 0; i < SPATIAL_RANK; i++) {
        int64_t extent = (p->view[SLOT_B].axis[AXIS_D + i].size - 1) * p->stride[i] +
                         (p->view[SLOT_OUT].axis[FILTER_D + i].size - 1) * p->dilation[i] + 1;
        padded.axis[AXIS_D + i].size = max64(extent, p->pad[i] + 1);
        *element_count *= (double)padded.axis[AXIS_D + i].size;
    }
    return padded;
}

static const char *check_support(const struct device *, const struct problem *p)
{
    if (p->op != OP_BACKWARD_FILTER)
        return "the operation is not a backward-filter convolution";
    if (p->view[SLOT_OUT].axis[FILTER_I].size > MAX_GROUP_CHANNELS)
        return "a group has more than 4 input channels";
    if (view_is_blocked(&p->view[SLOT_B]))
        return "dy has a blocked channel layout";
    double element_count;
    get_padded_view(p, &element_count);
    return element_count > 32 * (double)view_count_elements(&p->view[SLOT_A]) + 1e6
               ? "padding makes x more than 32 times larger"
               : nullptr;
}

static bool stage_input(struct search *search, struct plan *plan, struct gemm_request *request)
{
    const struct problem *p = &plan->problem;
    double element_count;
    /* A tile's rows should share cache lines, as the taps of a plane or of small pixels do. */
    const struct axis *channels = &p->view[SLOT_A].axis[AXIS_C];
    const bool is_channels_last =
        axis_has_stride(channels, 1) && channels->size <= MAX_GROUP_CHANNELS;
    struct view sizes = get_padded_view(p, &element_count),
                planes = view_make_dense(&sizes, DTYPE_F32, is_channels_last ? AXIS_C : -1);
    struct view source = p->view[SLOT_A], destination = planes;
    int64_t padding_offset = 0;
    for (int i = 0; i < SPATIAL_RANK; i++) {
        int axis = AXIS_D + i;
        int64_t size = min64(source.axis[axis].size, planes.axis[axis].size - p->pad[i]);
        source.axis[axis] = make_axis(size, source.axis[axis].stride);
        destination.axis[axis] = make_axis(size, planes.axis[axis].stride);
        padding_offset += p->pad[i] * planes.axis[axis].stride;
    }
    bool has_padding = view_count_elements(&destination) < view_count_elements(&planes);
    if (!has_padding && source.dtype == DTYPE_F32 && !view_is_blocked(&source) &&
        (is_channels_last || source.axis[AXIS_W].stride == 1))
        return true;

    struct binding staged = {BUFFER_WORKSPACE,
                             plan_reserve_workspace(plan, view_count_bytes(&planes)), 0},
                   interior = staged;
    interior.offset += padding_offset * K_PACK_BYTES;
    request->problem.view[SLOT_A] = planes;
    request->bindings[SLOT_A] = staged;
    return (!has_padding || plan_add_zeros(search, plan, view_count_elements(&planes), staged)) &&
           plan_add_copy(search, plan, PHASE_RUN, &source, (struct binding){.buffer = SLOT_A},
                         &destination, interior);
}

static bool build(struct search *search, struct plan *plan)
{
    const struct view *dw = &plan->problem.view[SLOT_OUT];
    struct gemm_request request = gemm_make_request(plan, describe_gemm, FILTER_O);
    request.stages_output = view_is_blocked(dw) || !axis_has_stride(&dw->axis[FILTER_O], 1);
    return stage_input(search, plan, &request) && gemm_plan(search, plan, &request);
}

const struct solver ISA_NAME(solver_gradient_gemm) = {.name = "gradient_gemm",
                                                      .check_support = check_support,
                                                      .build = build,
                                                      .state_size = sizeof(struct gemm)};
