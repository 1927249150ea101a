/* A model of the instructions in cuda/tensor_core_intrinsics.cuh, as the comments there specify
 * them. Copies complete at once; since waves run as far ahead as barriers allow, a missing wait
 * still gives a wrong result. */
#ifndef ENGINE_GPU_BACKENDS_EMULATOR_TENSOR_CORE_INTRINSICS_CUH
#define ENGINE_GPU_BACKENDS_EMULATOR_TENSOR_CORE_INTRINSICS_CUH

/* The shared address of a block's memory: as on a GPU, it is not aligned to a stage. */
#define SHARED_BASE_ADDRESS 16

#define __threadfence()
#define __syncwarp() emulator_shuffle({})

inline uint32_t get_dynamic_shared_address()
{
    return SHARED_BASE_ADDRESS;
}

inline char *get_shared_pointer(uint32_t address)
{
    return (char *)emulator_get_shared_memory(emulated.grid->shared_bytes) +
           (address - SHARED_BASE_ADDRESS);
}

struct mbarrier {
    uint8_t arrival_count, pending_count, parity;
    int32_t pending_bytes;
};

inline void update_mbarrier(uint32_t address, int arrival_count, int byte_count)
{
    mbarrier &barrier = *(mbarrier *)get_shared_pointer(address);
    barrier.pending_count -= arrival_count;
    barrier.pending_bytes += byte_count;
    if (!barrier.pending_count && !barrier.pending_bytes) {
        barrier.pending_count = barrier.arrival_count;
        barrier.parity ^= 1;
        emulator_notify();
    }
}

inline void init_mbarrier(uint32_t barrier, int arrival_count)
{
    *(mbarrier *)get_shared_pointer(barrier) = {(uint8_t)arrival_count, (uint8_t)arrival_count};
}

inline void arrive_mbarrier(uint32_t barrier)
{
    update_mbarrier(barrier, 1, 0);
}

inline void arrive_mbarrier_after_copies(uint32_t barrier)
{
    update_mbarrier(barrier, 1, 0);
}

inline void arrive_mbarrier_expecting(uint32_t barrier, int byte_count)
{
    update_mbarrier(barrier, 1, byte_count);
}

inline void wait_mbarrier(uint32_t barrier, int parity)
{
    while (((mbarrier *)get_shared_pointer(barrier))->parity == parity)
        emulator_yield();
}

typedef vector_of<uint32_t, 4> emulated_chunk;

/* UBSan checks both addresses' alignment. */
inline void copy_async_16(uint32_t destination, const void *source, bool is_valid)
{
    *(emulated_chunk *)get_shared_pointer(destination) =
        is_valid ? *(const emulated_chunk *)source : emulated_chunk{};
}

inline void copy_bulk(uint32_t destination, const void *source, int byte_count, uint32_t barrier)
{
    memcpy(get_shared_pointer(destination), source, byte_count);
    update_mbarrier(barrier, 0, -byte_count);
}

#define wait_all_copies()
#define prefetch_l2(source, byte_count) ((void)(source))
#define fence_wgmma()
#define wait_wgmma(accumulators)

template <int COUNT> inline void decrease_registers()
{
}

template <int COUNT> inline void increase_registers()
{
}

inline void load_matrix_x4(uint32_t (&fragment)[4], uint32_t address)
{
    const shuffle_value *lanes = emulator_shuffle({address});
    const int lane = threadIdx.x % 32;
    for (int i = 0; i < 4; i++)
        fragment[i] = ((emulated_chunk *)get_shared_pointer((uint32_t)lanes[8 * i + lane / 4].a))
                          ->element[lane % 4];
}

inline uint32_t pack_bf16x2(float low, float high)
{
    return float_to_bf16(low) | (uint32_t)float_to_bf16(high) << 16;
}

inline bool is_true_in_any_lane(bool condition)
{
    const shuffle_value *lanes = emulator_shuffle({condition});
    for (int lane = 0; lane < 32; lane++)
        condition |= lanes[lane].a != 0;
    return condition;
}

inline uint32_t read_first_lane(uint32_t value)
{
    return (uint32_t)emulator_shuffle({value})->a;
}

inline vector_of<float, 4> load_coherent(const vector_of<float, 4> *address)
{
    return *address;
}

inline uint32_t atomicInc(uint32_t *counter, uint32_t limit)
{
    const uint32_t old = *counter;
    *counter = old >= limit ? 0 : old + 1;
    return old;
}

/* The terms that one instruction reads from one row. */
template <precision TYPE> struct emulated_row {
    static constexpr int WORD_COUNT = 8, PER_WORD = TYPE == PRECISION_TF32 ? 1 : 2;
    float terms[PER_WORD * WORD_COUNT];

    template <class GetWord> explicit emulated_row(GetWord get_word)
    {
        for (int i = 0; i < PER_WORD * WORD_COUNT; i++) {
            const uint32_t word = get_word(i / PER_WORD), half = word >> i % 2 * 16 & 0xffff;
            terms[i] = TYPE == PRECISION_TF32   ? float_from_bits(word & 0xffffe000)
                       : TYPE == PRECISION_BF16 ? float_from_bits(half << 16)
                                                : f16_to_float((uint16_t)half);
        }
    }

    /* Sums in double precision, and truncates toward zero. */
    float multiply_add(const emulated_row &other, double sum) const
    {
        for (int i = 0; i < PER_WORD * WORD_COUNT; i++)
            sum += (double)terms[i] * other.terms[i];
        const float rounded = (float)sum;
        return float_from_bits(float_bits(rounded) -
                               (fabs(rounded) > fabs(sum) && fabsf(rounded) < INFINITY));
    }
};

/* get_b_word(lanes, column, index) returns one of the 8 words of a row of b. */
template <precision TYPE, class GetWord>
inline void emulate_mma(float *d, int column_count, const uint32_t (&a)[4], uint64_t b_words,
                        GetWord get_b_word)
{
    const shuffle_value *lanes =
        emulator_shuffle({a[0] | (uint64_t)a[2] << 32, a[1] | (uint64_t)a[3] << 32, b_words});
    const int lane = threadIdx.x % 32;
    const shuffle_value *row_lanes = lanes + lane / 4 * 4;
    const emulated_row<TYPE> upper(
        [&](int i) { return unpack_shuffle_value<uint32_t>(row_lanes[i % 4].a, i / 4); });
    const emulated_row<TYPE> lower(
        [&](int i) { return unpack_shuffle_value<uint32_t>(row_lanes[i % 4].b, i / 4); });
    for (int j = 0; j < column_count / 4; j++) {
        const int column = j / 2 * 8 + lane % 4 * 2 + j % 2;
        const emulated_row<TYPE> b([&](int i) { return get_b_word(lanes, column, i); });
        float *sums = d + j / 2 * 4 + j % 2;
        sums[0] = upper.multiply_add(b, sums[0]);
        sums[2] = lower.multiply_add(b, sums[2]);
    }
}

template <precision TYPE>
inline void issue_mma_sync(float *d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    emulate_mma<TYPE>(d, 8, a, b0 | (uint64_t)b1 << 32,
                      [](const shuffle_value *lanes, int column, int i) {
                          return unpack_shuffle_value<uint32_t>(lanes[column * 4 + i % 4].c, i / 4);
                      });
}

template <precision TYPE, int COUNT>
inline void issue_wgmma(float (&d)[COUNT], const uint32_t (&a)[4], uint32_t b_address,
                        bool accumulate)
{
    if (!accumulate)
        memset(d, 0, sizeof d);
    const emulated_chunk *b = (emulated_chunk *)get_shared_pointer(b_address / 1024 * 1024);
    const int first_chunk = b_address % 1024 / 16;
    emulate_mma<TYPE>(d, 2 * COUNT, a, 0, [&](const shuffle_value *, int column, int i) {
        return b[column * 8 + ((first_chunk + i / 4) ^ column % 8)].element[i % 4];
    });
}

#endif
