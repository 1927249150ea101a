/* The vector operations of simd.h for AVX2 with FMA and F16C. */
#include <immintrin.h>

#define LANES 8
#define VECTOR_REGISTERS 16
#define ISA_NAME(name) name##_avx2

typedef float vf __attribute__((vector_size(32)));
typedef int32_t vi __attribute__((vector_size(32)));

KERNEL vf vf_fma(vf a, vf b, vf c)
{
    return _mm256_fmadd_ps(a, b, c);
}

KERNEL vf vf_sqrt(vf value)
{
    return _mm256_sqrt_ps(value);
}

KERNEL vf vf_min(vf a, vf b)
{
    return _mm256_min_ps(a, b);
}

KERNEL vf vf_max(vf a, vf b)
{
    return _mm256_max_ps(a, b);
}

KERNEL __m256i get_lane_mask(int count)
{
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

KERNEL unsigned vf_nonzero_bits(vf value)
{
    return (unsigned)_mm256_movemask_ps((vf)(value != 0));
}

KERNEL vf vf_load_first(const float *source, int count)
{
    return _mm256_maskload_ps(source, get_lane_mask(count));
}

KERNEL void vf_store_first(float *destination, vf value, int count)
{
    _mm256_maskstore_ps(destination, get_lane_mask(count), value);
}

KERNEL vf vf_load_f16(const uint16_t *source)
{
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u *)source));
}

KERNEL void vf_store_f16(uint16_t *destination, vf value)
{
    _mm_storeu_si128((__m128i_u *)destination, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

KERNEL vf vf_load_bf16(const uint16_t *source)
{
    return (vf)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i_u *)source)),
                                 16);
}

KERNEL void vf_transpose(vf *rows)
{
    vf pairs[8], quads[8];
    UNROLLED_FOR (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    UNROLLED_FOR (int i = 0; i < 8; i += 2) {
        int source = i / 4 * 4 + i % 4 / 2;
        quads[i] = _mm256_shuffle_ps(pairs[source], pairs[source + 2], 0x44);
        quads[i + 1] = _mm256_shuffle_ps(pairs[source], pairs[source + 2], 0xee);
    }
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

#define IN_REGISTER(value) __asm__("" : "+x"(value))

KERNEL vf vf_permute(vf value, vi lanes)
{
    return _mm256_permutevar8x32_ps(value, (__m256i)lanes);
}

KERNEL vf vf_permute_two(vf low, vf high, vi lanes)
{
    return _mm256_blendv_ps(vf_permute(low, lanes), vf_permute(high, lanes), (vf)(lanes >= LANES));
}

KERNEL vf vf_widen_to_i16(const int8_t *source)
{
    return (vf)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i_u *)source));
}

KERNEL vf vf_widen_to_i32(const int8_t *source)
{
    return (vf)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i_u *)source));
}

KERNEL vf vf_dot_i16_pairs(vf a, vf b)
{
    return (vf)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}
