/* Converts a layer to a problem. */
#include <string.h>

#include "engine/graph/lowering/lowering.h"
#include "engine/shape/problem_builder.h"

static void swap_axes(struct problem *p, int i, int j)
{
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        struct axis axis = p->view[slot].axis[i];
        p->view[slot].axis[i] = p->view[slot].axis[j];
        p->view[slot].axis[j] = axis;
    }
}

static void try_merge_axes(struct problem *p, int first)
{
    struct axis merged[SLOT_COUNT];
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        if (problem_has_operand(p, slot) &&
            !view_merge_axes(&p->view[slot], first, first + 1, &merged[slot]))
            return;
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        if (!problem_has_operand(p, slot))
            continue;
        p->view[slot].axis[first] = merged[slot];
        view_drop_axis(&p->view[slot], first + 1);
    }
}

void simplify_elementwise_problem(struct problem *p)
{
    const struct view *out = &p->view[SLOT_OUT];
    for (int i = 1; i < out->rank; i++)
        for (int j = i; j > 0 && out->axis[j].stride > out->axis[j - 1].stride; j--)
            swap_axes(p, j, j - 1);
    for (int i = out->rank - 2; i >= 0; i--)
        try_merge_axes(p, i);
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        if (p->view[slot].rank == 1)
            view_insert_unit_axis(&p->view[slot], 0);
}

static void make_aux_op_problem(const struct layer *layer, struct problem *p)
{
    *p = (struct problem){.op = OP_AUX, .activation = layer->activation};
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        p->view[slot] = view_from_tensor_desc(&layer->operand[slot].array);
    memcpy(p->stride, layer->stride, sizeof p->stride);
    memcpy(p->dilation, layer->dilation, sizeof p->dilation);
    memcpy(p->pad, layer->pad, sizeof p->pad);
    enum aux_op_kind kind = layer->aux_op.kind;
    if (kind == AUX_OP_ELEMENTWISE)
        simplify_elementwise_problem(p);
    while ((kind == AUX_OP_POOL || kind == AUX_OP_RESAMPLE) &&
           p->view[SLOT_A].rank < ACTIVATION_RANK) {
        view_insert_unit_axis(&p->view[SLOT_A], AXIS_D);
        view_insert_unit_axis(&p->view[SLOT_OUT], AXIS_D);
    }
}

/* Moves the extra element of an odd "same" padding from after the input to before it. */
static void move_odd_padding_before(struct problem *p, const struct per_axis *output_padding,
                                    int spatial_rank)
{
    for (int i = SPATIAL_RANK - spatial_rank, value_index = 0; i < SPATIAL_RANK; i++) {
        int64_t total = (problem_get_y(p)->axis[AXIS_D + i].size - 1) * p->stride[i] +
                        (problem_get_w(p)->axis[FILTER_D + i].size - 1) * p->dilation[i] + 1 -
                        problem_get_x(p)->axis[AXIS_D + i].size;
        total += output_padding->count ? output_padding->value[value_index] : 0;
        value_index += output_padding->count > 1;
        p->pad[i] = (max64(total, 0) + 1) / 2;
    }
}

bool build_layer_problem(struct lowering *lowering, const struct layer *layer,
                         struct problem *problem, struct tensor_desc *result)
{
    if (layer->operation == OPERATION_COUNT) {
        make_aux_op_problem(layer, problem);
        return true;
    }
    struct job_spec spec = {
        .operation = layer->operation, .activation = layer->activation, .groups = 1};
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        spec.operand[slot] = layer->operand[slot].array;
    if (layer->operation != OPERATION_COPY)
        spec.resident_b = lowering->buffers[layer->operand[SLOT_B].buffer].is_constant;

    const struct node_settings *settings = layer->convolution;
    bool is_convolution =
        layer->operation == OPERATION_CONV || layer->operation == OPERATION_DECONV;
    if (is_convolution) {
        spec.stride = settings->stride;
        spec.dilation = settings->dilation;
        spec.pad_before = settings->pad_before;
        spec.pad_after = settings->pad_after;
        spec.output_padding = settings->output_padding;
        spec.pad_same = settings->pad_same;
        spec.groups = settings->groups ? settings->groups : 1;
    }
    struct tensor_desc unused_result;
    if (problem_from_layer_spec(&spec, problem, result ? result : &unused_result, lowering->error))
        return false;
    if (is_convolution && settings->pad_same && settings->pad_lower)
        move_odd_padding_before(problem, &settings->output_padding,
                                spec.operand[SLOT_A].rank - AXIS_D);
    return true;
}
