/* The emulator's implementation of the intrinsics in kernels/platform.cuh. With a wave size of 64
 * it emulates a gfx90a. */
#ifndef ENGINE_GPU_BACKENDS_EMULATOR_INTRINSICS_CUH
#define ENGINE_GPU_BACKENDS_EMULATOR_INTRINSICS_CUH

#include "engine/gpu/backends/emulator/thread_block.h"
#include "engine/scalar_convert.h"

#define DEVICE inline
#define DEVICE_OUT_OF_LINE static
#define KERNEL(...) static
#define GRID_CONSTANT
#define UNROLL
#define NO_UNROLL
#define SHARED(type, name) type &name = *(type *)emulator_get_shared_memory(sizeof(type))

#define threadIdx emulated.thread
#define blockIdx emulated.block
#define gridDim emulated.grid_size
#define warpSize emulated.wave_size
#define __syncthreads() emulator_wait_barrier(__LINE__)
#define __float_as_uint float_bits
#define __uint_as_float float_from_bits

#define MATRIX_CORES_POSSIBLE 1
#define HAS_MATRIX_CORES (warpSize == 64)
#define TENSOR_CORES_POSSIBLE 1
#define WGMMA_POSSIBLE 1
#define HAS_WGMMA emulated.grid->has_wgmma

/* A stream's kernels never overlap. */
#define launch_dependent_grids()
#define wait_previous_grid()

inline float widen(f16 value)
{
    return f16_to_float(value.bits);
}

inline f16 round_to_f16(float value)
{
    return {float_to_f16(value)};
}

template <class Value> inline uint64_t pack_shuffle_value(Value value)
{
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    return bits;
}

/* Returns the Value at position `index` in `bits`. */
template <class Value> inline Value unpack_shuffle_value(const uint64_t &bits, int index = 0)
{
    Value value;
    memcpy(&value, (const char *)&bits + index * sizeof value, sizeof value);
    return value;
}

template <class Value> inline Value shuffle_xor(Value value, int lane_mask)
{
    const shuffle_value *lane_values = emulator_shuffle({pack_shuffle_value(value), 0});
    return unpack_shuffle_value<Value>(lane_values[(threadIdx.x % warpSize) ^ lane_mask].a);
}

typedef float f32x4 __attribute__((vector_size(16)));
typedef int32_t i32x4 __attribute__((vector_size(16)));
typedef int16_t i16x4 __attribute__((vector_size(8)));

/* The 16 x 16 MFMA instructions, from AMD's description alone. With TERMS values in a register,
 * term k of A's row or B's column i is value k % TERMS of lane i + 16 (k / TERMS). Sum (i, j) is
 * value i % 4 of lane j + 16 (i / 4). */
template <class Term, int TERMS, class Register, class Sums, class MultiplyAdd>
inline Sums emulate_mfma(Register a, Register b, Sums sums, MultiplyAdd multiply_add)
{
    const shuffle_value *lanes = emulator_shuffle({pack_shuffle_value(a), pack_shuffle_value(b)});
    const int lane = threadIdx.x % MAX_WAVE_SIZE, j = lane % 16;
    for (int i = lane / 16 * 4; i < lane / 16 * 4 + 4; i++)
        for (int k = 0; k < 4 * TERMS; k++)
            sums[i % 4] = multiply_add(
                unpack_shuffle_value<Term>(lanes[i + k / TERMS * 16].a, k % TERMS),
                unpack_shuffle_value<Term>(lanes[j + k / TERMS * 16].b, k % TERMS), sums[i % 4]);
    return sums;
}

inline f32x4 mfma_f32(float a, float b, f32x4 sums)
{
    return emulate_mfma<float, 1>(a, b, sums,
                                  [](float x, float y, float sum) { return sum + x * y; });
}

inline f32x4 mfma_bf16(i16x4 a, i16x4 b, f32x4 sums)
{
    return emulate_mfma<uint16_t, 4>(a, b, sums, [](uint32_t x, uint32_t y, float sum) {
        return sum + float_from_bits(x << 16) * float_from_bits(y << 16);
    });
}

inline i32x4 mfma_i8(int32_t a, int32_t b, i32x4 sums)
{
    return emulate_mfma<int8_t, 4>(
        a, b, sums, [](int x, int y, uint32_t sum) { return (int32_t)(sum + (uint32_t)(x * y)); });
}

#include "engine/gpu/backends/emulator/tensor_core_intrinsics.cuh"

#endif
