#include "engine/cpu/ops/epilogue.h"

#include "engine/cpu/simd/load_store.h"

vf vf_activate_smooth(enum activation_kind kind, vf v)
{
    if (kind == ACTIVATION_GELU)
        return vf_gelu(v);
    return kind == ACTIVATION_SILU ? v * vf_sigmoid(v) : vf_sigmoid(v);
}

KERNEL void apply_silu_interleaved(float *data, int count)
{
    vf v[MAX_INTERLEAVED_VECTORS];
    UNROLLED_FOR (int i = 0; i < count; i++)
        v[i] = vf_load(data + (int64_t)i * LANES);
    vf_silu_interleaved(v, count);
    UNROLLED_FOR (int i = 0; i < count; i++)
        vf_store(data + (int64_t)i * LANES, v[i]);
}

void apply_silu_in_place(float *vectors, int64_t count)
{
    for (; count >= MAX_INTERLEAVED_VECTORS;
         count -= MAX_INTERLEAVED_VECTORS, vectors += (int64_t)MAX_INTERLEAVED_VECTORS * LANES)
        apply_silu_interleaved(vectors, MAX_INTERLEAVED_VECTORS);
    if (count == 3)
        apply_silu_interleaved(vectors, 3);
    else if (count == 2)
        apply_silu_interleaved(vectors, 2);
    else if (count == 1)
        apply_silu_interleaved(vectors, 1);
}

KERNEL vf load_row(const struct strided_row *row, bool is_float32, int64_t index, int64_t length)
{
    if (!row->stride)
        return dtype_is_integer(row->dtype)
                   ? (vf)((vi){0} + element_load_integer(row->dtype, row->data, 0))
                   : vf_splat(element_load_float(row->dtype, row->data, 0));
    if (is_float32)
        return vf_load_up_to((const float *)row->data + index, length - index);
    return lanes_load(row->dtype, row->data, index * row->stride, row->stride, length - index);
}

KERNEL vf add_row(vf v, const struct strided_row *row, bool is_float32, int64_t index,
                  int64_t length)
{
    if (!row->data)
        return v;
    vf addend = load_row(row, is_float32, index, length);
    return !is_float32 && dtype_is_integer(row->dtype) ? (vf)((vu)v + (vu)addend) : v + addend;
}

KERNEL void apply_general(struct epilogue_operands row, bool is_float32)
{
    const struct activation activation = *row.activation;
    for (int64_t i = 0; i < row.length; i += LANES) {
        vf v = row.accumulators.data ? load_row(&row.accumulators, is_float32, i, row.length)
                                     : vf_splat(0);
        v = add_row(v, &row.bias, is_float32, i, row.length);
        v = add_row(v, &row.residual, is_float32, i, row.length);
        v = !is_float32 && dtype_is_integer(row.out.dtype)
                ? (vf)vi_activate(&activation, row.out.dtype, (vi)v)
                : vf_activate(&activation, v);
        if (is_float32)
            vf_store_up_to((float *)row.out.data + i, v, row.length - i);
        else
            lanes_store(row.out.dtype, row.out.data, i * row.out.stride, row.out.stride,
                        row.length - i, v);
    }
}

KERNEL vf activate_inline(enum activation_kind kind, vf v)
{
    return kind == ACTIVATION_GELU   ? vf_gelu(v)
           : kind == ACTIVATION_SILU ? v * vf_sigmoid(v)
                                     : vf_activate(&(struct activation){.kind = kind}, v);
}

/* Applies the epilogue to contiguous float32 rows without a bias, the most common case. The loop
 * has no branch on `kind` and no call, so that the activations of consecutive vectors overlap. */
KERNEL void apply_contiguous(const struct epilogue_operands *row, enum activation_kind kind)
{
    const float *accumulators = row->accumulators.data, *residual = row->residual.data;
    float *out = row->out.data;
    int64_t i = 0, length = row->length;
    if (kind == ACTIVATION_SILU && accumulators == out && !residual) {
        apply_silu_in_place(out, length / LANES);
        i = length / LANES * LANES;
    }
    constexpr int64_t GROUP_LENGTH = (int64_t)MAX_INTERLEAVED_VECTORS * LANES;
    for (; kind == ACTIVATION_GELU && !residual && i + GROUP_LENGTH <= length; i += GROUP_LENGTH) {
        vf v[MAX_INTERLEAVED_VECTORS];
        UNROLLED_FOR (int64_t j = 0; j < MAX_INTERLEAVED_VECTORS; j++)
            v[j] = vf_load(accumulators + i + j * LANES);
        vf_gelu_interleaved(v, MAX_INTERLEAVED_VECTORS);
        UNROLLED_FOR (int64_t j = 0; j < MAX_INTERLEAVED_VECTORS; j++)
            vf_store(out + i + j * LANES, v[j]);
    }
    for (; i < length; i += LANES) {
        vf v = vf_load_up_to(accumulators + i, length - i);
        if (residual)
            v += vf_load_up_to(residual + i, length - i);
        vf_store_up_to(out + i, activate_inline(kind, v), length - i);
    }
}

KERNEL void convert_row(const struct epilogue_operands *row, enum dtype dtype)
{
    const float *accumulators = row->accumulators.data;
    void *out = row->out.data;
    for (int64_t i = 0, length = row->length; i < length; i += LANES)
        lanes_store(dtype, out, i, 1, length - i, vf_load_up_to(accumulators + i, length - i));
}

KERNEL bool is_contiguous(const struct strided_row *row)
{
    return row->data && row->dtype == DTYPE_F32 && row->stride == 1;
}

KERNEL bool is_unstrided_float32(const struct strided_row *row)
{
    return !row->data || (row->dtype == DTYPE_F32 && (row->stride == 0 || row->stride == 1));
}

void epilogue_apply_row(const struct epilogue_operands *row)
{
    enum activation_kind kind = row->activation->kind;
    bool is_common = is_contiguous(&row->accumulators) && is_contiguous(&row->out) &&
                     !row->bias.data && (!row->residual.data || is_contiguous(&row->residual));
    bool only_converts = is_contiguous(&row->accumulators) && row->out.stride == 1 &&
                         !row->bias.data && !row->residual.data && !kind;
    if (is_common && kind == ACTIVATION_NONE)
        apply_contiguous(row, ACTIVATION_NONE);
    else if (is_common && kind == ACTIVATION_RELU)
        apply_contiguous(row, ACTIVATION_RELU);
    else if (is_common && kind == ACTIVATION_SILU)
        apply_contiguous(row, ACTIVATION_SILU);
    else if (is_common && kind == ACTIVATION_HARD_SWISH)
        apply_contiguous(row, ACTIVATION_HARD_SWISH);
    else if (is_common && kind == ACTIVATION_GELU)
        apply_contiguous(row, ACTIVATION_GELU);
    else if (only_converts && row->out.dtype == DTYPE_BF16)
        convert_row(row, DTYPE_BF16);
    else if (only_converts && row->out.dtype == DTYPE_F16)
        convert_row(row, DTYPE_F16);
    else if (is_unstrided_float32(&row->accumulators) && is_unstrided_float32(&row->bias) &&
             is_unstrided_float32(&row->residual) && is_unstrided_float32(&row->out))
        apply_general(*row, true);
    else
        apply_general(*row, false);
}
