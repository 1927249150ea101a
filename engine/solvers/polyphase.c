/* The solver "phases": computes backward data, and so deconvolution, as forward convolutions of
 * stride 1.
 *
 * Outputs whose positions are equal modulo the stride form a phase and use the same taps. Each
 * phase is a convolution with those taps, flipped, that writes every stride-th output. */
#include "engine/device.h"
#include "engine/solvers/solvers.h"

static constexpr int MAX_PHASES = 256;
enum { FILTER_UNCHANGED, FILTER_TRANSPOSED, VARIANT_COUNT };

static int64_t count_phases(const struct problem *p, int i)
{
    return min64(p->stride[i], p->view[SLOT_OUT].axis[AXIS_D + i].size);
}

static const char *check_support(const struct device *, const struct problem *p)
{
    if (p->op != OP_BACKWARD_DATA)
        return "the job is neither backward data nor a deconvolution";
    return count_phases(p, 0) * count_phases(p, 1) * count_phases(p, 2) > MAX_PHASES
               ? "the product of the strides exceeds 256"
               : nullptr;
}

/* Restricts `p` and `bindings` to the outputs and taps of `phase` on spatial axis `i`. */
static void select_phase(struct problem *p, struct binding *bindings, int i, int64_t phase)
{
    int64_t stride = p->stride[i], dilation = p->dilation[i], padded_phase = phase + p->pad[i];
    int64_t tap_step = stride / gcd64(stride, dilation);
    struct view *w = &p->view[SLOT_B];
    struct axis *taps = &w->axis[FILTER_D + i];
    int64_t last = taps->size - 1, min_last = max64(taps->size - tap_step, 0);
    while (last >= min_last && (padded_phase - last * dilation) % stride)
        last--;
    if (last >= min_last) {
        bindings[SLOT_B].offset += last * taps->stride * dtype_get_size(w->dtype);
        *taps = make_axis(last / tap_step + 1, -tap_step * taps->stride);
    } else {
        *taps = make_axis(0, 0);
    }
    p->stride[i] = 1;
    p->dilation[i] = taps->size > 1 ? dilation * tap_step / stride : 1;
    p->pad[i] = (last * dilation - padded_phase) / stride;

    for (int slot = SLOT_BIAS; slot <= SLOT_OUT; slot++) {
        struct axis *axis = &p->view[slot].axis[AXIS_D + i];
        if (!problem_has_operand(p, slot))
            continue;
        bindings[slot].offset += phase * axis->stride * dtype_get_size(p->view[slot].dtype);
        *axis = make_axis(ceil_div(axis->size - phase, stride), axis->stride * stride);
    }
}

/* Adds a step that copies `filter` to channels-last order, and updates `binding`. For a filter that
 * is packed in every job, this is cheaper than each phase gathering a few taps from every cache
 * line. Returns false if it would not help. */
static bool transpose_filter(struct search *search, struct plan *plan, struct view *filter,
                             struct binding *binding)
{
    const struct problem *p = &plan->problem;
    if (p->constant_b || !plan->device->packs_filters || view_is_dense(filter, FILTER_I))
        return false;
    struct binding source = *binding;
    *filter = view_make_dense(filter, filter->dtype, FILTER_I);
    *binding =
        (struct binding){BUFFER_PACKED, plan_reserve_packed(plan, view_count_bytes(filter)), 0};
    return plan_add_copy(search, plan, PHASE_PREPARE, &p->view[SLOT_B], source, filter, *binding);
}

static bool build(struct search *search, struct plan *plan)
{
    struct problem full_problem = plan->problem;
    const struct problem *p = &full_problem;
    struct binding filter = {.buffer = SLOT_B};
    if (plan->variant == FILTER_TRANSPOSED &&
        !transpose_filter(search, plan, &full_problem.view[SLOT_B], &filter))
        return false;
    bool has_child = false;
    for (int64_t index = 0; index < count_phases(p, 0) * count_phases(p, 1) * count_phases(p, 2);
         index++) {
        struct problem forward = *p;
        problem_convert_to_forward(&forward);
        struct binding bindings[SLOT_COUNT];
        bindings_inherit(bindings);
        bindings[SLOT_B] = filter;
        int64_t remainder = index;
        for (int i = SPATIAL_RANK - 1; i >= 0; remainder /= count_phases(p, i--))
            select_phase(&forward, bindings, i, remainder % count_phases(p, i));

        bool has_taps = problem_get_reduction_size(&forward) > 0;
        has_child |= has_taps;
        if (!(has_taps ? plan_add_child(search, plan, &forward, bindings, 1)
                       : plan_add_auxiliary_step(search, plan, PHASE_RUN, &forward, bindings)))
            return false;
    }
    return has_child;
}

const struct solver solver_phases = {.name = "phases",
                                     .check_support = check_support,
                                     .build = build,
                                     .variant_count = VARIANT_COUNT,
                                     .has_only_device_children = true};
