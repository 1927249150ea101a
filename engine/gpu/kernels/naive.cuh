/* Computes any problem from its definition, with one thread for each output. */
#include "engine/gpu/kernels/load_store.cuh"

DEVICE int64_t get_axis_offset(const view &v, int axis, int64_t index)
{
    const struct axis &a = v.axis[axis];
    return a.blocked ? index / AXIS_BLOCK_SIZE * a.stride + index % AXIS_BLOCK_SIZE * a.inner_stride
                     : index * a.stride;
}

/* Returns the offset in `v` of OUT's element `index`, over the axes whose bits are set in
 * `axis_mask`. */
DEVICE int64_t get_element_offset(const view &v, const view &out, int64_t index,
                                  unsigned axis_mask = ~0u)
{
    int64_t offset = 0;
    for (int axis = out.rank - 1; axis >= 0; axis--) {
        int64_t digit = divmod_in_place(index, out.axis[axis].size);
        if (axis_mask >> axis & 1)
            offset += get_axis_offset(v, axis, digit);
    }
    return offset;
}

/* Returns the coordinate in A that contributes to coordinate `out` of OUT through coordinate `b` of
 * B, on spatial axis `axis`, or -1 if there is none. */
DEVICE int64_t get_input_coordinate(const problem &p, int axis, int64_t out, int64_t b)
{
    int64_t stride = p.stride[axis], dilation = p.dilation[axis], coordinate;
    if (p.op == OP_BACKWARD_DATA) {
        int64_t position = out + p.pad[axis] - b * dilation;
        coordinate = position < 0 || divmod_in_place(position, stride) ? -1 : position;
    } else {
        coordinate =
            (p.op == OP_FORWARD ? out * stride + b * dilation : b * stride + out * dilation) -
            p.pad[axis];
    }
    return coordinate >= 0 && coordinate < p.view[SLOT_A].axis[AXIS_D + axis].size ? coordinate
                                                                                   : -1;
}

template <class Value, class Sum>
DEVICE Sum naive_convolution(const operands &o, const problem &p, int64_t index)
{
    const view &a = p.view[SLOT_A], &b = p.view[SLOT_B], &out = p.view[SLOT_OUT];
    const int a_d = AXIS_D, b_d = b.rank - SPATIAL_RANK, out_d = out.rank - SPATIAL_RANK;
    const int64_t out_w = divmod_in_place(index, out.axis[out_d + 2].size);
    const int64_t out_h = divmod_in_place(index, out.axis[out_d + 1].size);
    const int64_t out_z = divmod_in_place(index, out.axis[out_d].size);

    /* Besides B's spatial axes, the sum runs over one axis of A and one of B. */
    int a_axis, b_axis;
    int64_t a_first = 0, a_base, b_base;
    if (p.op == OP_BACKWARD_FILTER) {
        int64_t input_count = out.axis[FILTER_I].size, output_count = out.axis[FILTER_O].size;
        int64_t input = divmod_in_place(index, input_count);
        a_axis = b_axis = AXIS_N;
        a_base = get_axis_offset(a, AXIS_C, index / output_count * input_count + input);
        b_base = get_axis_offset(b, AXIS_C, index);
    } else {
        int output_axis = p.op == OP_FORWARD ? FILTER_O : FILTER_I;
        int64_t group = divmod_in_place(index, out.axis[AXIS_C].size);
        int64_t channel = divmod_in_place(group, b.axis[output_axis].size);
        a_axis = AXIS_C;
        b_axis = p.op == OP_FORWARD ? FILTER_I : FILTER_O;
        a_first = group * b.axis[b_axis].size;
        a_base = get_axis_offset(a, AXIS_N, index);
        b_base = get_axis_offset(b, FILTER_G, group) + get_axis_offset(b, output_axis, channel);
    }

    Sum sum = 0;
    const int64_t length = b.axis[b_axis].size;
    for (int64_t z = 0; length > 0 && z < b.axis[b_d].size; z++) {
        int64_t a_z = get_input_coordinate(p, 0, out_z, z);
        for (int64_t h = 0; a_z >= 0 && h < b.axis[b_d + 1].size; h++) {
            int64_t a_h = get_input_coordinate(p, 1, out_h, h);
            for (int64_t w = 0; a_h >= 0 && w < b.axis[b_d + 2].size; w++) {
                int64_t a_w = get_input_coordinate(p, 2, out_w, w);
                if (a_w < 0)
                    continue;
                int64_t a_offset = a_base + get_axis_offset(a, a_d, a_z) +
                                   get_axis_offset(a, a_d + 1, a_h) +
                                   get_axis_offset(a, a_d + 2, a_w);
                int64_t b_offset = b_base + get_axis_offset(b, b_d, z) +
                                   get_axis_offset(b, b_d + 1, h) + get_axis_offset(b, b_d + 2, w);
                for (int64_t i = 0; i < length; i++)
                    sum += (Sum)load_element<Value>(
                               o, SLOT_A, a_offset + get_axis_offset(a, a_axis, a_first + i)) *
                           load_element<Value>(o, SLOT_B, b_offset + get_axis_offset(b, b_axis, i));
            }
        }
    }
    return sum;
}

template <class Value, class Sum>
DEVICE Sum naive_matmul(const operands &o, const problem &p, int64_t index)
{
    const view &a = p.view[SLOT_A], &b = p.view[SLOT_B], &out = p.view[SLOT_OUT];
    const int last = out.rank - 1;
    const int64_t a_offset = get_element_offset(a, out, index, ~(1u << last));
    const int64_t b_offset = get_element_offset(b, out, index, ~(1u << (last - 1)));
    Sum sum = 0;
    for (int64_t k = 0; k < a.axis[last].size; k++)
        sum += (Sum)load_element<Value>(o, SLOT_A, a_offset + get_axis_offset(a, last, k)) *
               load_element<Value>(o, SLOT_B, b_offset + get_axis_offset(b, last - 1, k));
    return sum;
}

template <class Value, class Sum>
DEVICE Sum naive_bias_backward(const operands &o, const view &y, int64_t channel)
{
    const int64_t term_count =
        y.axis[AXIS_N].size * y.axis[AXIS_D].size * y.axis[AXIS_H].size * y.axis[AXIS_W].size;
    Sum sum = 0;
    for (int64_t term = 0; term < term_count; term++) {
        int64_t remaining = term, offset = 0;
        for (int axis = AXIS_W; axis >= 0; axis--)
            offset += get_axis_offset(
                y, axis, axis == AXIS_C ? channel : divmod_in_place(remaining, y.axis[axis].size));
        sum += load_element<Value>(o, SLOT_A, offset);
    }
    return sum;
}

template <class Value, class Sum>
DEVICE void naive_output(const operands &o, const problem &p, int64_t index)
{
    const view &out = p.view[SLOT_OUT];
    Value sum;
    if (p.op == OP_COPY)
        sum = load_element<Value>(o, SLOT_A, get_element_offset(p.view[SLOT_A], out, index));
    else if (p.op == OP_MATMUL)
        sum = (Value)naive_matmul<Value, Sum>(o, p, index);
    else if (p.op == OP_BIAS_BACKWARD)
        sum = (Value)naive_bias_backward<Value, Sum>(o, p.view[SLOT_A], index);
    else
        sum = (Value)naive_convolution<Value, Sum>(o, p, index);
    loop_position position = {};
    UNROLL
    for (int slot = SLOT_BIAS; slot < SLOT_COUNT; slot++)
        position.offset[slot] = get_element_offset(p.view[slot], out, index);
    store_with_epilogue(o, position, sum);
}

DEVICE void naive(const naive_arguments &args)
{
    int64_t index = get_block_index(args.operands) * BLOCK_THREADS + threadIdx.x;
    if (index >= args.output_count)
        return;
    if (args.operands.dtype[SLOT_OUT] >= DTYPE_I8)
        naive_output<uint32_t, uint32_t>(args.operands, args.problem, index);
    else
        naive_output<float, double>(args.operands, args.problem, index);
}
