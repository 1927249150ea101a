/* Lowers convolution, deconvolution, matmul and pooling. */
#include "engine/graph/lowering/emit.h"
#include "engine/graph/operators/attention.h"
#include "engine/shape/problem_builder.h"

struct value add_contraction(struct lowering *lowering, struct layer *layer,
                             value_allocator *allocate)
{
    struct problem problem;
    struct tensor_desc shape;
    if (!build_layer_problem(lowering, layer, &problem, &shape))
        abort_lowering(lowering);
    layer->operand[SLOT_OUT] = allocate(lowering, layer->operation == OPERATION_MATMUL
                                                      ? shape
                                                      : make_channels_last(lowering, shape));
    return add_layer(lowering, layer);
}

struct value emit_matmul(struct lowering *lowering, struct value a, struct value b)
{
    struct layer layer = {.operation = OPERATION_MATMUL, .operand = {a, b}};
    return add_contraction(lowering, &layer, add_temporary);
}

struct value lower_matmul(struct lowering *lowering)
{
    struct value product;
    if (lower_integer_contraction(lowering, &product))
        return product;
    struct value attention;
    if (lower_attention_pattern(lowering, &attention))
        return attention;
    struct layer layer = {.operation = OPERATION_MATMUL,
                          .operand = {get_float_input(lowering, 0), get_float_input(lowering, 1)}};
    return add_contraction(lowering, &layer, add_node_output);
}

struct value lower_convolution(struct lowering *lowering)
{
    struct value result;
    if (lowering->node->kind == NODE_CONV && lower_integer_contraction(lowering, &result))
        return result;
    struct layer layer = {.operation =
                              lowering->node->kind == NODE_CONV ? OPERATION_CONV : OPERATION_DECONV,
                          .convolution = &lowering->node->settings};
    for (int slot = SLOT_A; slot <= SLOT_BIAS; slot++)
        layer.operand[slot] = get_float_input(lowering, slot);
    return add_contraction(lowering, &layer, add_node_output);
}

/* Replaces the input's `size` on canonical spatial axis `i` with the output's. */
static void compute_pool_output_size(struct lowering *lowering, struct layer *layer, int i,
                                     int64_t *size)
{
    const struct node_settings *settings = &lowering->node->settings;
    int64_t input = *size, stride = layer->stride[i];
    int64_t extent = (layer->aux_op.window[i] - 1) * layer->dilation[i] + 1;
    if (settings->pad_same) {
        int64_t total_padding = max64((ceil_div(input, stride) - 1) * stride + extent - input, 0);
        layer->pad[i] = (total_padding + settings->pad_lower) / 2;
        layer->aux_op.pad_after[i] = total_padding - layer->pad[i];
    }
    int64_t max_window_start = input + layer->pad[i] + layer->aux_op.pad_after[i] - extent;
    if (settings->ceil_mode && !settings->pad_same)
        max_window_start += stride - 1;
    if (max_window_start < 0 || !input)
        FAIL_LOWERING(lowering,
                      "the window spans %" PRId64 " elements, but x has only %" PRId64
                      ", and %" PRId64 " of padding, on that axis",
                      extent, input, layer->pad[i] + layer->aux_op.pad_after[i]);
    *size = max_window_start / stride + 1;
    /* `ceil_mode` adds no window that starts after the input. */
    *size -= settings->ceil_mode && (*size - 1) * stride >= input + layer->pad[i];
}

struct value lower_pool(struct lowering *lowering)
{
    const struct node_settings *settings = &lowering->node->settings;
    struct layer layer =
        make_aux_op_layer(AUX_OP_POOL, lowering->node->kind == NODE_MAX_POOL ? AUX_OP_MAXIMUM
                                       : settings->count_padding ? AUX_OP_MEAN_WITH_PADDING
                                                                 : AUX_OP_MEAN);
    struct value x = get_input(lowering, 0);
    if (dtype_get_size(x.array.dtype) > 1 || lowering->node->kind != NODE_MAX_POOL)
        x = get_float_input(lowering, 0);
    layer.operand[SLOT_A] = ensure_channels_last(lowering, convert_to_float32(lowering, x));
    struct tensor_desc shape = layer.operand[SLOT_A].array;
    int spatial_rank = shape.rank - AXIS_D;
    if (!expand_per_axis("window", &settings->window, spatial_rank, 1, layer.aux_op.window,
                         lowering->error) ||
        !expand_per_axis("stride", &settings->stride, spatial_rank, 1, layer.stride,
                         lowering->error) ||
        !expand_per_axis("dilation", &settings->dilation, spatial_rank, 1, layer.dilation,
                         lowering->error) ||
        !expand_per_axis("padding", &settings->pad_before, spatial_rank, 0, layer.pad,
                         lowering->error) ||
        !expand_per_axis("padding", &settings->pad_after, spatial_rank, 0, layer.aux_op.pad_after,
                         lowering->error))
        abort_lowering(lowering);
    for (int i = 0; i < spatial_rank; i++)
        compute_pool_output_size(lowering, &layer, SPATIAL_RANK - spatial_rank + i,
                                 &shape.shape[AXIS_D + i]);
    layer.operand[SLOT_OUT] = add_node_output(lowering, make_channels_last(lowering, shape));
    return emit_cast(lowering, add_layer(lowering, &layer), x.array.dtype);
}
