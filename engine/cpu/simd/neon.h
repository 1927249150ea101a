/* The vector operations of simd.h for NEON, which every AArch64 processor has. */
#include <arm_neon.h>

#define LANES 4
#define VECTOR_REGISTERS 32
#define ISA_NAME(name) name##_neon

typedef float vf __attribute__((vector_size(16)));
typedef int32_t vi __attribute__((vector_size(16)));

KERNEL vf vf_fma(vf a, vf b, vf c)
{
    return vfmaq_f32(c, a, b);
}

KERNEL vf vf_sqrt(vf value)
{
    return vsqrtq_f32(value);
}

KERNEL vf vf_min(vf a, vf b)
{
    return vminq_f32(a, b);
}

KERNEL vf vf_max(vf a, vf b)
{
    return vmaxq_f32(a, b);
}

KERNEL unsigned vf_nonzero_bits(vf value)
{
    vi bits = (value != 0) & (vi){1, 2, 4, 8};
    return (unsigned)(bits[0] | bits[1] | bits[2] | bits[3]);
}

KERNEL vf vf_load_first(const float *source, int count)
{
    if (count >= LANES)
        return vld1q_f32(source);
    /* Uses memcpy because callers also pass 16-bit integers, which are only 2-byte aligned. */
    float lane[LANES] = {};
    if (count & 2)
        memcpy(lane, source, 2 * sizeof(float));
    if (count & 1)
        memcpy(lane + (count & 2), source + (count & 2), sizeof(float));
    return vld1q_f32(lane);
}

KERNEL void vf_store_first(float *destination, vf value, int count)
{
    if (count >= LANES) {
        vst1q_f32(destination, value);
        return;
    }
    if (count & 2)
        vst1_f32(destination, vget_low_f32(value));
    if (count & 1)
        vst1_lane_f32(destination + (count & 2),
                      count & 2 ? vget_high_f32(value) : vget_low_f32(value), 0);
}

KERNEL vf vf_load_f16(const uint16_t *source)
{
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source)));
}

KERNEL void vf_store_f16(uint16_t *destination, vf value)
{
    vst1_u16(destination, vreinterpret_u16_f16(vcvt_f16_f32(value)));
}

KERNEL vf vf_load_bf16(const uint16_t *source)
{
    return (vf)vshll_n_u16(vld1_u16(source), 16);
}

KERNEL void vf_transpose(vf *rows)
{
    const float32x4x2_t even = vzipq_f32(rows[0], rows[2]), odd = vzipq_f32(rows[1], rows[3]);
    UNROLLED_FOR (int i = 0; i < LANES; i += 2) {
        rows[i] = vzip1q_f32(even.val[i / 2], odd.val[i / 2]);
        rows[i + 1] = vzip2q_f32(even.val[i / 2], odd.val[i / 2]);
    }
}

#define IN_REGISTER(value) __asm__("" : "+w"(value))

KERNEL uint8x16_t get_byte_indices(vi lanes)
{
    return (uint8x16_t)(lanes * 0x04040404 + 0x03020100);
}

KERNEL vf vf_permute(vf value, vi lanes)
{
    return (vf)vqtbl1q_u8((uint8x16_t)value, get_byte_indices(lanes));
}

KERNEL vf vf_permute_two(vf low, vf high, vi lanes)
{
    const uint8x16x2_t both = {{(uint8x16_t)low, (uint8x16_t)high}};
    return (vf)vqtbl2q_u8(both, get_byte_indices(lanes));
}

KERNEL vf vf_widen_to_i16(const int8_t *source)
{
    return (vf)vmovl_s8(vld1_s8(source));
}

KERNEL vf vf_widen_to_i32(const int8_t *source)
{
    uint32_t bytes;
    memcpy(&bytes, source, sizeof bytes);
    return (vf)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes))));
}

KERNEL vf vf_dot_i16_pairs(vf a, vf b)
{
    int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
    return (vf)vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)),
                          vmull_high_s16(left, right));
}
