/* The PTX of kernels/tensor_core.cuh, for sm_80 and later. The comments are the specification that
 * the emulator implements. Addresses of type uint32_t are in shared memory. */
#ifndef ENGINE_GPU_BACKENDS_CUDA_TENSOR_CORE_INTRINSICS_CUH
#define ENGINE_GPU_BACKENDS_CUDA_TENSOR_CORE_INTRINSICS_CUH

DEVICE uint32_t get_dynamic_shared_address()
{
    extern __shared__ char dynamic_shared[];
    return __cvta_generic_to_shared(dynamic_shared);
}

DEVICE void init_mbarrier(uint32_t barrier, int arrival_count)
{
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrival_count));
#if WGMMA_POSSIBLE
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

DEVICE void arrive_mbarrier(uint32_t barrier)
{
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier)
                 : "memory");
}

/* Arrives when all of this thread's earlier copy_async_16 calls have completed. */
DEVICE void arrive_mbarrier_after_copies(uint32_t barrier)
{
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

#if __CUDA_ARCH__ >= 900
#define MBARRIER_WAIT "mbarrier.try_wait"
#else
#define MBARRIER_WAIT "mbarrier.test_wait"
#endif

/* Blocks while the barrier's current phase has this parity. */
DEVICE void wait_mbarrier(uint32_t barrier, int parity)
{
    asm volatile("{ .reg .pred done; retry: " MBARRIER_WAIT ".parity.shared.b64 done, [%0], %1;"
                 "@!done bra retry; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

/* Writes 16 zero bytes, and does not read `source`, if `is_valid` is false. */
DEVICE void copy_async_16(uint32_t destination, const void *source, bool is_valid)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
                 "r"(is_valid ? 16 : 0)
                 : "memory");
}

DEVICE void wait_all_copies()
{
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* fragment[i] of lane l is word l % 4 of the 16 bytes at the address that lane 8 i + l / 4 passed.
 */
DEVICE void load_matrix_x4(uint32_t (&fragment)[4], uint32_t address)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(address)
                 : "memory");
}

/* Rounds both to nearest; `low` takes the low 16 bits. */
DEVICE uint32_t pack_bf16x2(float low, float high)
{
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

DEVICE bool is_true_in_any_lane(bool condition)
{
    return __any_sync(~0u, condition);
}

DEVICE uint32_t read_first_lane(uint32_t value)
{
    return __shfl_sync(~0u, value, 0);
}

/* Reads from L2, so that another block's stores in this launch are seen. */
DEVICE vector_of<float, 4> load_coherent(const vector_of<float, 4> *address)
{
    const float4 value = __ldcg((const float4 *)address);
    return {{value.x, value.y, value.z, value.w}};
}

#define MMA_SYNC(shape_and_types)                                                                  \
    asm volatile("mma.sync.aligned." shape_and_types                                               \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

/* d (16 x 8) += a (16 x 32 bytes) * transpose(b (8 x 32 bytes)), across a warp. For lane l, with
 * row = l / 4:
 *   a[i]   is word l % 4 + 4 (i / 2) of row + 8 (i % 2);
 *   b0, b1 are words l % 4 and l % 4 + 4 of b's row;
 *   d[i]   is column 2 (l % 4) + i % 2 of row + 8 (i / 2).
 * TF32 ignores the low 13 bits of each word. The sum is truncated, not rounded. */
template <precision TYPE>
DEVICE void issue_mma_sync(float *d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    if constexpr (TYPE == PRECISION_TF32)
        MMA_SYNC("m16n8k8.row.col.f32.tf32.tf32.f32");
    else if constexpr (TYPE == PRECISION_BF16)
        MMA_SYNC("m16n8k16.row.col.f32.bf16.bf16.f32");
    else
        MMA_SYNC("m16n8k16.row.col.f32.f16.f16.f32");
}

#if WGMMA_POSSIBLE

/* Arrives, and delays the phase's completion until bulk copies have delivered `byte_count` bytes.
 */
DEVICE void arrive_mbarrier_expecting(uint32_t barrier, int byte_count)
{
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                 "r"(byte_count)
                 : "memory");
}

DEVICE void copy_bulk(uint32_t destination, const void *source, int byte_count, uint32_t barrier)
{
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1], %2, [%3];" ::"r"(destination),
                 "l"(source), "r"(byte_count), "r"(barrier)
                 : "memory");
}

DEVICE void prefetch_l2(const void *source, int byte_count)
{
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(byte_count));
}

template <int COUNT> DEVICE void decrease_registers()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> DEVICE void increase_registers()
{
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

DEVICE void fence_wgmma()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

template <int COUNT> DEVICE void wait_wgmma(float (&accumulators)[COUNT])
{
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    UNROLL
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(accumulators[i])::"memory");
}

// clang-format off
#define OPERANDS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define OPERANDS_16(i) OPERANDS_4(i), OPERANDS_4(i + 4), OPERANDS_4(i + 8), OPERANDS_4(i + 12)
#define OPERANDS_32(i) OPERANDS_16(i), OPERANDS_16(i + 16)
#define OPERANDS_64(i) OPERANDS_32(i), OPERANDS_32(i + 32)
#define DECADE(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define REGISTERS_16 DECADE() "%10,%11,%12,%13,%14,%15"
#define REGISTERS_32 DECADE() DECADE(1) DECADE(2) "%30,%31"
#define REGISTERS_64 DECADE() DECADE(1) DECADE(2) DECADE(3) DECADE(4) DECADE(5) "%60,%61,%62,%63"
#define WGMMA(n, count, shape, inputs, flag, suffix)                                               \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
                 shape " {" REGISTERS_##count "}, " inputs ", p, 1, 1" suffix "; }"                \
                 : OPERANDS_##count(0)                                                             \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "r"((int)accumulate))

/* d (64 x n) = a (64 x 32 bytes) * transpose(b) (+ d), across a warpgroup. Warp w has rows 16 w to
 * 16 w + 15, with a and each four elements of d as in issue_mma_sync. b is n rows of 128 bytes,
 * 1024-aligned, of which b_address selects 32 bytes. The 16-byte chunk c of row r is stored at
 * chunk c ^ (r % 8). */
#define DEFINE_WGMMA(n, count, inputs, flag)                                                       \
    template <precision TYPE>                                                                      \
    DEVICE void issue_wgmma(float (&d)[count], const uint32_t (&a)[4], uint32_t b_address,         \
                            bool accumulate)                                                       \
    {                                                                                              \
        uint64_t descriptor = (b_address & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;  \
        if constexpr (TYPE == PRECISION_TF32)                                                      \
            WGMMA(n, count, "k8.f32.tf32.tf32", inputs, flag, "");                                 \
        else if constexpr (TYPE == PRECISION_BF16)                                                 \
            WGMMA(n, count, "k16.f32.bf16.bf16", inputs, flag, ", 0");                             \
        else                                                                                       \
            WGMMA(n, count, "k16.f32.f16.f16", inputs, flag, ", 0");                               \
    }
DEFINE_WGMMA(32, 16, "{%16,%17,%18,%19}, %20", "%21")
DEFINE_WGMMA(64, 32, "{%32,%33,%34,%35}, %36", "%37")
DEFINE_WGMMA(128, 64, "{%64,%65,%66,%67}, %68", "%69")
// clang-format on

#endif
#endif
