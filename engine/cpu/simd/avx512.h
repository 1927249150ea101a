/* The vector operations of simd.h for AVX-512 F, BW, DQ and VL. */
#include <immintrin.h>

#define LANES 16
#define VECTOR_REGISTERS 32
#define ISA_NAME(name) name##_avx512

typedef float vf __attribute__((vector_size(64)));
typedef int32_t vi __attribute__((vector_size(64)));

KERNEL vf vf_fma(vf a, vf b, vf c)
{
    return _mm512_fmadd_ps(a, b, c);
}

KERNEL vf vf_sqrt(vf value)
{
    return _mm512_sqrt_ps(value);
}

KERNEL vf vf_min(vf a, vf b)
{
    return _mm512_min_ps(a, b);
}

KERNEL vf vf_max(vf a, vf b)
{
    return _mm512_max_ps(a, b);
}

KERNEL __mmask16 get_lane_mask(int count)
{
    return (__mmask16)((1U << count) - 1);
}

KERNEL unsigned vf_nonzero_bits(vf value)
{
    return _mm512_cmp_ps_mask(value, _mm512_setzero_ps(), _CMP_NEQ_UQ);
}

KERNEL vf vf_load_first(const float *source, int count)
{
    return _mm512_maskz_loadu_ps(get_lane_mask(count), source);
}

KERNEL void vf_store_first(float *destination, vf value, int count)
{
    _mm512_mask_storeu_ps(destination, get_lane_mask(count), value);
}

/* Enables masked access to partial vectors of narrow elements, which other sets copy through
 * memory. */
#define HAS_BYTE_MASKS

KERNEL vf vf_load_bytes(const void *source, int64_t count)
{
    return (vf)_mm512_maskz_loadu_epi8((UINT64_C(1) << count) - 1, source);
}

KERNEL void vf_store_bytes(void *destination, vf value, int64_t count)
{
    _mm512_mask_storeu_epi8(destination, (UINT64_C(1) << count) - 1, (__m512i)value);
}

KERNEL vf vf_load_f16(const uint16_t *source)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i_u *)source));
}

KERNEL void vf_store_f16(uint16_t *destination, vf value)
{
    _mm256_storeu_si256((__m256i_u *)destination,
                        _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

KERNEL vf vf_load_bf16(const uint16_t *source)
{
    return (vf)_mm512_slli_epi32(
        _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i_u *)source)), 16);
}

KERNEL void vf_transpose(vf *rows)
{
    vf shuffled[16];
    UNROLLED_FOR (int i = 0; i < 16; i += 2) {
        shuffled[i] = _mm512_unpacklo_ps(rows[i], rows[i + 1]);
        shuffled[i + 1] = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
    }
    UNROLLED_FOR (int i = 0; i < 16; i += 2) {
        int index = i / 4 * 4 + i % 4 / 2;
        rows[i] = _mm512_shuffle_ps(shuffled[index], shuffled[index + 2], 0x44);
        rows[i + 1] = _mm512_shuffle_ps(shuffled[index], shuffled[index + 2], 0xee);
    }
    UNROLLED_FOR (int i = 0; i < 8; i++) {
        int index = i / 4 * 8 + i % 4;
        shuffled[index] = _mm512_shuffle_f32x4(rows[index], rows[index + 4], 0x88);
        shuffled[index + 4] = _mm512_shuffle_f32x4(rows[index], rows[index + 4], 0xdd);
    }
    UNROLLED_FOR (int i = 0; i < 8; i++) {
        rows[i] = _mm512_shuffle_f32x4(shuffled[i], shuffled[i + 8], 0x88);
        rows[i + 8] = _mm512_shuffle_f32x4(shuffled[i], shuffled[i + 8], 0xdd);
    }
}

#define IN_REGISTER(value) __asm__("" : "+v"(value))

KERNEL vf vf_permute(vf value, vi lanes)
{
    return _mm512_permutexvar_ps((__m512i)lanes, value);
}

KERNEL vf vf_permute_two(vf low, vf high, vi lanes)
{
    return _mm512_permutex2var_ps(low, (__m512i)lanes, high);
}

KERNEL vf vf_widen_to_i16(const int8_t *source)
{
    return (vf)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i_u *)source));
}

KERNEL vf vf_widen_to_i32(const int8_t *source)
{
    return (vf)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i_u *)source));
}

KERNEL vf vf_dot_i16_pairs(vf a, vf b)
{
    return (vf)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

/* Enables the BF16 and VNNI dot products, for use only if cpu_get_properties reports them. They are
 * inline assembly, so that the compiler never emits these extensions elsewhere. */
#define HAS_DOT_EXTENSIONS

KERNEL vf vf_dot_bf16_pairs(vf a, vf b, vf sum)
{
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

KERNEL vf vf_dot_u8_i8_quads(vf a, vf b, vf sum)
{
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
