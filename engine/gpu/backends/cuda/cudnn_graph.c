#include "engine/gpu/backends/cuda/cudnn_graph.h"

cudnnBackendDescriptor_t builder_create_descriptor(struct descriptor_builder *b,
                                                   cudnnBackendDescriptorType_t type)
{
    if (!b->status && b->count == MAX_DESCRIPTORS)
        b->status = CUDNN_STATUS_INTERNAL_ERROR;
    if (!b->status)
        b->status = cudnnBackendCreateDescriptor(type, &b->descriptors[b->count]);
    return b->status ? nullptr : b->descriptors[b->count++];
}

void builder_set(struct descriptor_builder *b, cudnnBackendDescriptor_t descriptor,
                 cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t count,
                 const void *values)
{
    if (!b->status)
        b->status = cudnnBackendSetAttribute(descriptor, name, type, count, values);
}

void builder_link(struct descriptor_builder *b, cudnnBackendDescriptor_t descriptor,
                  cudnnBackendAttributeName_t name, cudnnBackendDescriptor_t target)
{
    builder_set(b, descriptor, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &target);
}

int64_t builder_get(struct descriptor_builder *b, cudnnBackendDescriptor_t descriptor,
                    cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                    int64_t capacity, void *values)
{
    int64_t count = 0;
    if (!b->status)
        b->status = cudnnBackendGetAttribute(descriptor, name, type, capacity, &count, values);
    return b->status ? 0 : count;
}

cudnnBackendDescriptor_t builder_finalize(struct descriptor_builder *b,
                                          cudnnBackendDescriptor_t descriptor)
{
    if (!b->status)
        b->status = cudnnBackendFinalize(descriptor);
    return descriptor;
}

void builder_truncate(struct descriptor_builder *b, int retained_count)
{
    while (b->count > retained_count)
        cudnnBackendDestroyDescriptor(b->descriptors[--b->count]);
    b->status = CUDNN_STATUS_SUCCESS;
}

/* Returns the trailing padding on spatial axis `i`. cuDNN derives y's size from both paddings. Of
 * the values that yield that size, this is the nearest to the leading padding, because many engines
 * support only symmetric padding. */
static int64_t get_padding_after(const struct problem *p, int i)
{
    int64_t min_padding = (problem_get_y(p)->axis[AXIS_D + i].size - 1) * p->stride[i] +
                          (problem_get_w(p)->axis[FILTER_D + i].size - 1) * p->dilation[i] + 1 -
                          problem_get_x(p)->axis[AXIS_D + i].size - p->pad[i];
    return min64(max64(p->pad[i], min_padding), min_padding + p->stride[i] - 1);
}

static bool is_dense(const struct problem *p, bool channels_last)
{
    return view_is_dense(problem_get_x(p), channels_last ? AXIS_C : -1) &&
           view_is_dense(problem_get_y(p), channels_last ? AXIS_C : -1) &&
           view_is_dense(problem_get_w(p), channels_last ? FILTER_I : -1);
}

const char *cudnn_graph_check_support(const struct problem *p)
{
    if (!problem_is_convolution(p))
        return "the job is not a convolution";
    enum dtype input_dtype = p->view[SLOT_A].dtype, out = p->view[SLOT_OUT].dtype;
    if (dtype_is_integer(input_dtype) || p->view[SLOT_B].dtype != input_dtype ||
        (out != input_dtype && out != DTYPE_F32))
        return "the inputs are not of one floating-point type, or the output is neither that type "
               "nor float32";
    if (!is_dense(p, true) && !is_dense(p, false))
        return "the operands are not all dense in one layout";
    for (int i = 0; i < SPATIAL_RANK; i++) {
        if (p->pad[i] < 0 || get_padding_after(p, i) < 0)
            return "the padding is negative";
        if (max64(max64(p->stride[i], p->dilation[i]), max64(p->pad[i], get_padding_after(p, i))) >
            INT16_MAX)
            return "a stride, dilation or padding exceeds 32767";
    }
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        if (view_count_elements(&p->view[slot]) > INT32_MAX)
            return "an operand has 2^31 elements or more";
    return nullptr;
}

struct graph_builder {
    struct descriptor_builder *b;
    const struct problem *p;
    int first_axis; /* 1 if the depth axis is omitted */
    bool channels_last;
    cudnnBackendDescriptor_t operations[4];
    int operation_count;
};

static cudnnBackendDescriptor_t add_tensor(struct graph_builder *g, const struct view *view,
                                           int64_t id)
{
    const struct axis *axes = view->axis;
    bool is_filter = view->rank == FILTER_RANK,
         is_virtual = id > cudnn_graph_get_tensor_id(SLOT_OUT);
    int rank = ACTIVATION_RANK - g->first_axis;
    int64_t sizes[ACTIVATION_RANK] = {axes[0].size * (is_filter ? axes[FILTER_O].size : 1),
                                      axes[is_filter ? FILTER_I : AXIS_C].size};
    for (int i = 2; i < rank; i++)
        sizes[i] = axes[view->rank - rank + i].size;
    /* Engines infer the layout from the strides of all axes, including those of size 1. */
    int64_t strides[ACTIVATION_RANK], stride = g->channels_last ? sizes[1] : 1;
    for (int i = rank - 1; i >= 0; i--) {
        bool innermost = i == 1 && g->channels_last;
        strides[i] = innermost ? 1 : stride;
        stride *= innermost ? 1 : sizes[i];
    }
    cudnnDataType_t type = is_virtual || view->dtype == DTYPE_F32 ? CUDNN_DATA_FLOAT
                           : view->dtype == DTYPE_F16             ? CUDNN_DATA_HALF
                                                                  : CUDNN_DATA_BFLOAT16;
    const int64_t alignment = VECTOR_ALIGNMENT;
    struct descriptor_builder *b = g->b;
    cudnnBackendDescriptor_t tensor = builder_create_descriptor(b, CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    builder_set(b, tensor, CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &type);
    builder_set(b, tensor, CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, rank, sizes);
    builder_set(b, tensor, CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, rank, strides);
    builder_set(b, tensor, CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, 1, &id);
    builder_set(b, tensor, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, 1, &alignment);
    builder_set(b, tensor, CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, 1, &is_virtual);
    return builder_finalize(b, tensor);
}

static cudnnBackendDescriptor_t add_operand(struct graph_builder *g, enum slot slot)
{
    return add_tensor(g, &g->p->view[slot], cudnn_graph_get_tensor_id(slot));
}

/* Adds the next operation's output: OUT for the last one, else a virtual float32 tensor. */
static cudnnBackendDescriptor_t add_result(struct graph_builder *g)
{
    const struct problem *p = g->p;
    int operation_count = 1 + problem_has_operand(p, SLOT_RESIDUAL) +
                          problem_has_operand(p, SLOT_BIAS) +
                          (p->activation.kind != ACTIVATION_NONE);
    return add_tensor(g, &p->view[SLOT_OUT],
                      cudnn_graph_get_tensor_id(SLOT_OUT) + operation_count - 1 -
                          g->operation_count);
}

static cudnnBackendDescriptor_t add_convolution_descriptor(struct graph_builder *g)
{
    const struct problem *p = g->p;
    const cudnnDataType_t compute_type = CUDNN_DATA_FLOAT;
    const cudnnConvolutionMode_t mode = CUDNN_CROSS_CORRELATION;
    const int64_t after[] = {get_padding_after(p, 0), get_padding_after(p, 1),
                             get_padding_after(p, 2)};
    const int first = g->first_axis;
    const int64_t axes = SPATIAL_RANK - first;
    struct descriptor_builder *b = g->b;
    cudnnBackendDescriptor_t d = builder_create_descriptor(b, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
    builder_set(b, d, CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &compute_type);
    builder_set(b, d, CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, 1, &mode);
    builder_set(b, d, CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, 1, &axes);
    builder_set(b, d, CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, axes,
                p->dilation + first);
    builder_set(b, d, CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, axes,
                p->stride + first);
    builder_set(b, d, CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, axes, p->pad + first);
    builder_set(b, d, CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, axes, after + first);
    return builder_finalize(b, d);
}

static cudnnBackendDescriptor_t add_convolution(struct graph_builder *g)
{
#define DIRECTION(type, name, a, b, out)                                                           \
    {                                                                                              \
        CUDNN_BACKEND_OPERATION_CONVOLUTION_##type##_DESCRIPTOR, name##a, name##b, name##out,      \
            name##CONV_DESC, name##ALPHA, name##BETA                                               \
    }
    static const struct {
        cudnnBackendDescriptorType_t type;
        cudnnBackendAttributeName_t a, b, out, geometry, alpha, beta;
    } directions[] = {
        [OP_FORWARD] = DIRECTION(FORWARD, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_, X, W, Y),
        [OP_BACKWARD_DATA] =
            DIRECTION(BACKWARD_DATA, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_, DY, W, DX),
        [OP_BACKWARD_FILTER] =
            DIRECTION(BACKWARD_FILTER, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_, X, DY, DW)};
    const enum op op = g->p->op;
    const float alpha = 1, beta = 0;
    struct descriptor_builder *b = g->b;
    cudnnBackendDescriptor_t result = add_result(g),
                             d = builder_create_descriptor(b, directions[op].type);
    builder_link(b, d, directions[op].a, add_operand(g, SLOT_A));
    builder_link(b, d, directions[op].b, add_operand(g, SLOT_B));
    builder_link(b, d, directions[op].out, result);
    builder_link(b, d, directions[op].geometry, add_convolution_descriptor(g));
    builder_set(b, d, directions[op].alpha, CUDNN_TYPE_FLOAT, 1, &alpha);
    builder_set(b, d, directions[op].beta, CUDNN_TYPE_FLOAT, 1, &beta);
    g->operations[g->operation_count++] = builder_finalize(b, d);
    return result;
}

static cudnnBackendDescriptor_t add_pointwise(struct graph_builder *g, cudnnPointwiseMode_t mode,
                                              cudnnBackendDescriptor_t input,
                                              cudnnBackendDescriptor_t addend)
{
    const cudnnDataType_t precision = CUDNN_DATA_FLOAT;
    struct descriptor_builder *b = g->b;
    cudnnBackendDescriptor_t function =
        builder_create_descriptor(b, CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    builder_set(b, function, CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, 1, &mode);
    builder_set(b, function, CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, 1, &precision);
    cudnnBackendDescriptor_t result = add_result(g);
    cudnnBackendDescriptor_t d =
        builder_create_descriptor(b, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    builder_link(b, d, CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, builder_finalize(b, function));
    builder_link(b, d, CUDNN_ATTR_OPERATION_POINTWISE_XDESC, input);
    if (addend)
        builder_link(b, d, CUDNN_ATTR_OPERATION_POINTWISE_BDESC, addend);
    builder_link(b, d, CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result);
    g->operations[g->operation_count++] = builder_finalize(b, d);
    return result;
}

static bool has_unit_depth(const struct problem *p)
{
    return problem_get_x(p)->axis[AXIS_D].size == 1 && problem_get_y(p)->axis[AXIS_D].size == 1 &&
           problem_get_w(p)->axis[FILTER_D].size == 1 && !p->pad[0];
}

cudnnBackendDescriptor_t cudnn_graph_create(struct descriptor_builder *b, const struct problem *p)
{
    struct graph_builder g = {
        .b = b, .p = p, .first_axis = has_unit_depth(p), .channels_last = is_dense(p, true)};
    struct view bias = p->view[SLOT_BIAS];
    for (int i = 0; i < bias.rank; i++)
        if (i != AXIS_C)
            bias.axis[i].size = 1;
    if (p->activation.kind > ACTIVATION_RELU || !view_is_dense(&bias, -1) ||
        (problem_has_operand(p, SLOT_RESIDUAL) &&
         !view_is_dense(&p->view[SLOT_RESIDUAL], g.channels_last ? AXIS_C : -1)))
        b->status = CUDNN_STATUS_NOT_SUPPORTED;

    /* The precompiled fusion engines match only this order of operations. */
    cudnnBackendDescriptor_t value = add_convolution(&g);
    if (problem_has_operand(p, SLOT_RESIDUAL))
        value = add_pointwise(&g, CUDNN_POINTWISE_ADD, value, add_operand(&g, SLOT_RESIDUAL));
    if (problem_has_operand(p, SLOT_BIAS))
        value = add_pointwise(&g, CUDNN_POINTWISE_ADD, value,
                              add_tensor(&g, &bias, cudnn_graph_get_tensor_id(SLOT_BIAS)));
    if (p->activation.kind)
        add_pointwise(&g, CUDNN_POINTWISE_RELU_FWD, value, nullptr);

    cudnnBackendDescriptor_t graph =
        builder_create_descriptor(b, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    builder_set(b, graph, CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR,
                g.operation_count, g.operations);
    return graph;
}
