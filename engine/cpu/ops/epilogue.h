/* The epilogue (bias, residual and activation) on vectors and on rows. Each activation is accurate
 * to a few ulp and propagates NaN. */
#ifndef ENGINE_CPU_OPS_EPILOGUE_H
#define ENGINE_CPU_OPS_EPILOGUE_H

#include "engine/cpu/simd/simd.h"
#include "engine/shape/problem.h"

#define apply_silu_in_place ISA_NAME(apply_silu_in_place)
#define vf_activate_smooth ISA_NAME(vf_activate_smooth)
#define epilogue_apply_row ISA_NAME(epilogue_apply_row)

KERNEL vf vf_abs(vf v)
{
    return (vf)((vi)v & INT32_MAX);
}

KERNEL vf vf_clamp(vf v, float low, float high)
{
    return vf_min(vf_splat(high), vf_max(vf_splat(low), v));
}

/* Evaluates a polynomial with `count` coefficients, highest power first. */
KERNEL vf vf_polynomial(vf x, const float *coefficients, int count)
{
    vf sum = vf_splat(coefficients[0]);
    UNROLLED_FOR (int i = 1; i < count; i++)
        sum = vf_fma(sum, x, vf_splat(coefficients[i]));
    return sum;
}

/* An exponential is one long dependency chain, so up to this many vectors are interleaved. */
constexpr int MAX_INTERLEAVED_VECTORS = 4;

/* Replaces each of `count` vectors x >= 0 with e^-x, computed as 2^n times a polynomial fit of e^r
 * for |r| <= ln(2) / 2. Subnormal results become 0. */
KERNEL void vf_exp_of_negative_interleaved(vf *x, int count)
{
    static const float fit[] = {
        0.00138294281F, 0.00837477749F, 0.0416683583F, 0.166664208F, 0.499999915F, 1, 1};
    const float ln2_high = 0.693359375F, ln2_low = -2.12194440e-4F, rounding_constant = 0x1.8p23F,
                max_input = 87;
    vf r[MAX_INTERLEAVED_VECTORS], power[MAX_INTERLEAVED_VECTORS];
    UNROLLED_FOR (int i = 0; i < count; i++) {
        vf exponent = -vf_min(vf_splat(max_input), x[i]);
        vf shifted = vf_fma(exponent, vf_splat(1.44269504F), vf_splat(rounding_constant)),
           n = shifted - rounding_constant;
        r[i] = vf_fma(n, vf_splat(-ln2_low), vf_fma(n, vf_splat(-ln2_high), exponent));
        power[i] = vf_select(x[i] > max_input, vf_splat(0), (vf)(((vu)shifted + 127) << 23));
        x[i] = vf_splat(fit[0]);
    }
    UNROLLED_FOR (int k = 1; k < 7; k++) {
        UNROLLED_FOR (int i = 0; i < count; i++) {
            x[i] = vf_fma(x[i], r[i], vf_splat(fit[k]));
            /* Stop the compiler from undoing the interleaving. */
            IN_REGISTER(x[i]);
        }
    }
    UNROLLED_FOR (int i = 0; i < count; i++)
        x[i] *= power[i];
}

KERNEL vf vf_exp_of_negative(vf x)
{
    vf_exp_of_negative_interleaved(&x, 1);
    return x;
}

/* Returns the sigmoid of `v`. `exponential` must be e^-|v|. */
KERNEL vf vf_sigmoid_from_exponential(vf v, vf exponential)
{
    return vf_select(v < 0, exponential, vf_splat(1)) / (1 + exponential);
}

KERNEL vf vf_sigmoid(vf v)
{
    return vf_sigmoid_from_exponential(v, vf_exp_of_negative(vf_abs(v)));
}

KERNEL void vf_silu_interleaved(vf *v, int count)
{
    vf exponential[MAX_INTERLEAVED_VECTORS];
    /* The bound replaces a NaN. A product of two NaNs would take the sign of whichever operand
     * the compiler puts first, so that a job's bits would depend on its batch. */
    UNROLLED_FOR (int i = 0; i < count; i++)
        exponential[i] = vf_select(vf_abs(v[i]) < 100, vf_abs(v[i]), vf_splat(100));
    vf_exp_of_negative_interleaved(exponential, count);
    UNROLLED_FOR (int i = 0; i < count; i++)
        v[i] *= vf_sigmoid_from_exponential(v[i], exponential[i]);
}

/* Applies SiLU in place to `count` vectors, which need not be aligned. */
void apply_silu_in_place(float *vectors, int64_t count);

/* Applies GELU to `count` vectors. The normal distribution's tail beyond a is e^(-a^2 / 2) times a
 * polynomial fit in 1 / (1 + a / 3). */
KERNEL void vf_gelu_interleaved(vf *v, int count)
{
    static const float fit[] = {-0.0228443301F, 0.129794401F,   -0.271297472F,
                                0.218537374F,   -0.0527943309F, 0.11955747F,
                                0.112534883F,   0.13355589F,    0.132956129F};
    vf t[MAX_INTERLEAVED_VECTORS], exponential[MAX_INTERLEAVED_VECTORS],
        sum[MAX_INTERLEAVED_VECTORS];
    UNROLLED_FOR (int i = 0; i < count; i++) {
        t[i] = 3 / (3 + vf_abs(v[i]));
        exponential[i] = v[i] * v[i] * 0.5F;
        sum[i] = vf_splat(fit[0]);
    }
    vf_exp_of_negative_interleaved(exponential, count);
    UNROLLED_FOR (int k = 1; k < 9; k++) {
        UNROLLED_FOR (int i = 0; i < count; i++) {
            sum[i] = vf_fma(sum[i], t[i], vf_splat(fit[k]));
            IN_REGISTER(sum[i]);
        }
    }
    UNROLLED_FOR (int i = 0; i < count; i++) {
        const vf tail = t[i] * sum[i] * exponential[i];
        v[i] *= vf_select(v[i] < 0, tail, 1 - tail);
    }
}

KERNEL vf vf_gelu(vf v)
{
    vf_gelu_interleaved(&v, 1);
    return v;
}

/* Applies GELU, SiLU or sigmoid, which are too long to inline. */
vf vf_activate_smooth(enum activation_kind kind, vf v);

KERNEL vf vf_activate(const struct activation *activation, vf v)
{
    switch (activation->kind) {
    case ACTIVATION_NONE:
        return v;
    case ACTIVATION_RELU:
        return vf_max(vf_splat(0), v);
    case ACTIVATION_CLAMP:
        return vf_clamp(v, activation->alpha, activation->beta);
    case ACTIVATION_LEAKY_RELU:
        return vf_select(v < 0, v * activation->alpha, v);
    case ACTIVATION_HARD_SWISH:
        return v * (vf_clamp(v + 3, 0, 6) * (1.0F / 6));
    default:
        return vf_activate_smooth(activation->kind, v);
    }
}

KERNEL int32_t saturate_to_int32(float value)
{
    return value >= 0x1p31F ? INT32_MAX : value <= -0x1p31F ? INT32_MIN : (int32_t)value;
}

/* Applies an integer activation to `v`, after wrapping it to `dtype` unless the activation is
 * ACTIVATION_NONE. */
KERNEL vi vi_activate(const struct activation *activation, enum dtype dtype, vi v)
{
    if (activation->kind == ACTIVATION_NONE)
        return v;
    bool clamp = activation->kind == ACTIVATION_CLAMP;
    vi low = (vi){0} + (clamp ? saturate_to_int32(activation->alpha) : 0);
    vi high = (vi){0} + (clamp ? saturate_to_int32(activation->beta) : INT32_MAX);
    if (dtype == DTYPE_I16)
        v = (vi)((vu)v << 16) >> 16;
    return (vi)vf_select(v < low, (vf)low, vf_select(v > high, (vf)high, (vf)v));
}

/* The operands of the epilogue for one row of `length` elements. Each pointer is to the row's first
 * element. */
struct epilogue_operands {
    const struct activation *activation;
    int64_t length;
    struct strided_row {
        void *data; /* nullptr if absent */
        enum dtype dtype;
        int64_t stride;
    } accumulators, bias, residual, out;
};

/* Computes out = activation(accumulators + bias + residual). The accumulators may alias `out`, or
 * be absent, which means zeros. */
void epilogue_apply_row(const struct epilogue_operands *row);

#endif
