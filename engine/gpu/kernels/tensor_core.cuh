/* Implicit GEMM on NVIDIA's tensor cores, for convolution and matmul, with the epilogue fused.
 *
 * One producer warpgroup fills a ring of shared-memory stages with the input's windows and the
 * packed filter. Each consumer warpgroup multiplies 64 rows: with wgmma on Hopper, and with
 * mma.sync on other GPUs from sm_80 on. Blocks are persistent. */
#include "engine/gpu/kernels/tensor_core_epilogue.cuh"
#include "engine/gpu/kernels/tensor_core_split.cuh"

template <precision PRECISION> struct element_of {
    typedef float type;
};
template <> struct element_of<PRECISION_F16> {
    typedef f16 type;
};
template <> struct element_of<PRECISION_BF16> {
    typedef bf16 type;
};

template <precision PRECISION, int TILE_ROWS, int TILE_COLUMNS> struct tensor_core_gemm {
    typedef tensor_core_epilogue<typename element_of<PRECISION>::type, TILE_COLUMNS> epilogue;
    typedef tensor_core_arguments arguments;

    static constexpr bool IS_SPLIT = PRECISION == PRECISION_F32;
    static constexpr int CONSUMER_COUNT = TILE_ROWS / WARPGROUP_ROWS,
                         PLANE_COUNT = IS_SPLIT ? 2 : 1;
    static constexpr int THREADS = WARPGROUP_THREADS * (CONSUMER_COUNT + 1);
    static constexpr int BLOCKS_PER_SM = CONSUMER_COUNT == 1 ? 2 : 1;
    static constexpr int INPUT_BYTES = TILE_ROWS * K_TILE_BYTES;
    static constexpr int PLANE_BYTES = TILE_COLUMNS * K_TILE_BYTES;
    static constexpr int STAGE_BYTES = INPUT_BYTES + PLANE_COUNT * PLANE_BYTES;
    static constexpr int SUM_COUNT = epilogue::SUM_COUNT;
    /* One instruction multiplies two chunks of each row. */
    static constexpr int STEP_COUNT = CHUNKS_PER_K_TILE / 2;
    /* Tensor cores truncate each addition, so sums move to ordinary registers this often. */
    static constexpr int K_TILES_PER_PROMOTION = IS_SPLIT ? 2 : 4;

    struct pipeline {
        uint32_t base;
        int stage_count, stage, parity;

        DEVICE uint32_t get_tile() const
        {
            return base + stage * STAGE_BYTES;
        }

        DEVICE uint32_t get_full_barrier() const
        {
            return base + stage_count * STAGE_BYTES + stage * STAGE_BARRIER_BYTES;
        }

        DEVICE uint32_t get_empty_barrier() const
        {
            return get_full_barrier() + STAGE_BARRIER_BYTES / 2;
        }

        DEVICE void advance_stage()
        {
            if (++stage == stage_count) {
                stage = 0;
                parity ^= 1;
            }
        }
    };

    struct work_item {
        int tile, split, batch, first_row, first_column, k_begin, k_end;
    };

    static DEVICE int get_first_work_index(const arguments &args)
    {
        return (int)get_block_index(args.operands);
    }

    static DEVICE work_item get_work_item(const arguments &args, int index)
    {
        work_item work;
        work.tile = divide(index, args.split_count, work.split);
        work.batch = divide(divide(work.tile, args.column_tile_count, work.first_column),
                            args.row_tile_count, work.first_row);
        work.first_row *= TILE_ROWS;
        work.first_column *= TILE_COLUMNS;
        work.k_begin = work.split * args.k_tiles_per_split;
        work.k_end = get_minimum(work.k_begin + args.k_tiles_per_split, args.k_tile_count);
        return work;
    }

    static DEVICE const char *get_filter_plane(const arguments &args, const work_item &work,
                                               int plane_index)
    {
        const int64_t plane = (int64_t)work.batch * args.k_tile_count * PLANE_COUNT + plane_index;
        return (const char *)args.operands.data[SLOT_B] +
               (plane * args.padded_column_count + work.first_column) * K_TILE_BYTES;
    }

    /* Arithmetic wraps: only the sums of rows and taps that are inside the input are used. */
    struct input_position {
        uint32_t chunk, width, depth_height;
    };

    static DEVICE input_position add_index(input_position position,
                                           const tensor_core_loop_nest &nest, int index)
    {
        visit_digits(nest, index, [&](const tensor_core_loop &loop, uint32_t digit) {
            position.chunk += digit * loop.input_stride;
            position.width += digit * loop.width_step;
            position.depth_height += digit * loop.depth_height_step;
        });
        return position;
    }

    static DEVICE void copy_filter(const arguments &args, const work_item &work,
                                   const pipeline &ring, int k, int thread)
    {
        UNROLL
        for (int plane = 0; plane < PLANE_COUNT; plane++) {
            const uint32_t destination = ring.get_tile() + INPUT_BYTES + plane * PLANE_BYTES;
            const char *source = get_filter_plane(args, work, k * PLANE_COUNT + plane);
#if WGMMA_POSSIBLE
            if (HAS_WGMMA && thread == 0) {
                if (plane == 0)
                    arrive_mbarrier_expecting(ring.get_full_barrier(), PLANE_COUNT * PLANE_BYTES);
                copy_bulk(destination, source, PLANE_BYTES, ring.get_full_barrier());
            }
#endif
            UNROLL
            for (int i = 0; !HAS_WGMMA && i < PLANE_BYTES / CHUNK_BYTES / WARPGROUP_THREADS; i++) {
                const int offset = (i * WARPGROUP_THREADS + thread) * CHUNK_BYTES;
                copy_async_16(destination + offset, source + offset, true);
            }
        }
    }

    /* A prefetch changes no result, so it may overlap the previous layer. */
    static DEVICE void prefetch_filter(const arguments &args, const work_item &work, int thread)
    {
#if WGMMA_POSSIBLE
        const int plane_index = work.k_begin * PLANE_COUNT + thread;
        if (work.first_row == 0 && plane_index < work.k_end * PLANE_COUNT)
            prefetch_l2(get_filter_plane(args, work, plane_index), PLANE_BYTES);
#endif
    }

    /* A thread copies one chunk of every 16th row. */
    static DEVICE void produce(const arguments &args, pipeline ring, int thread)
    {
        constexpr int ROW_STEP = WARPGROUP_THREADS / CHUNKS_PER_K_TILE,
                      ROW_COUNT = TILE_ROWS / ROW_STEP;
        constexpr uint32_t OUTSIDE = 1u << 31;
        const int chunk = thread % CHUNKS_PER_K_TILE, tile_row = thread / CHUNKS_PER_K_TILE;
        const uint32_t tile_offset = tile_row * K_TILE_BYTES + (chunk ^ tile_row % 8) * CHUNK_BYTES;
        const char *input = (const char *)args.operands.data[SLOT_A];
        for (int index = get_first_work_index(args); index < args.work_end; index += gridDim.x) {
            const work_item work = get_work_item(args, index);
            const input_position origin =
                add_index({(uint32_t)args.chunk_origin, (uint32_t)args.width_origin,
                           (uint32_t)args.depth_height_origin},
                          args.batches, work.batch);
            input_position rows[ROW_COUNT];
            UNROLL
            for (int i = 0; i < ROW_COUNT; i++) {
                const int row = work.first_row + tile_row + ROW_STEP * i;
                rows[i] = add_index(origin, args.rows, row);
                if (row >= args.row_count)
                    rows[i].width = OUTSIDE;
            }
            if (index == get_first_work_index(args)) {
                prefetch_filter(args, work, thread);
                wait_previous_grid();
            }
            for (int k = work.k_begin; k < work.k_end; k++, ring.advance_stage()) {
                const int k_chunk = k * CHUNKS_PER_K_TILE + chunk;
                int channel_chunk;
                const int tap_index = divide(k_chunk, args.channel_chunk_count, channel_chunk);
                const input_position tap =
                    add_index({(uint32_t)channel_chunk, 0, 0}, args.taps, tap_index);
                const uint32_t width = k_chunk < args.k_chunk_count ? args.input_width : 0;
                wait_mbarrier(ring.get_empty_barrier(), ring.parity ^ 1);
                copy_filter(args, work, ring, k, thread);
                UNROLL
                for (int i = 0; i < ROW_COUNT; i++) {
                    const uint32_t depth_height = rows[i].depth_height + tap.depth_height;
                    copy_async_16(ring.get_tile() + tile_offset + i * ROW_STEP * K_TILE_BYTES,
                                  input +
                                      (int64_t)(int32_t)(rows[i].chunk + tap.chunk) * CHUNK_BYTES,
                                  (rows[i].width + tap.width < width) &
                                      ((depth_height & 0xffff) < args.input_height) &
                                      (depth_height < args.input_depth << 16));
                }
                arrive_mbarrier_after_copies(ring.get_full_barrier());
            }
        }
        wait_all_copies();
    }

    typedef uint32_t fragments[STEP_COUNT][4];

    /* Replaces each word by its TF32 part. A correction word pairs with the filter's (low, whole).
     */
    static DEVICE void split_input(fragments &words, fragments &corrections)
    {
        const auto split_all = [&](auto split) {
            UNROLL
            for (int i = 0; i < 4 * STEP_COUNT; i++) {
                const split_value x = split(__uint_as_float(words[i / 4][i % 4]));
                words[i / 4][i % 4] = x.high;
                corrections[i / 4][i % 4] = pack_bf16x2(x.whole, x.low);
            }
        };
        float magnitudes[STEP_COUNT];
        UNROLL
        for (int step = 0; step < STEP_COUNT; step++) {
            const auto magnitude = [&](int i) { return fabsf(__uint_as_float(words[step][i])); };
            magnitudes[step] = (magnitude(0) + magnitude(1)) + (magnitude(2) + magnitude(3));
        }
        const float sum = (magnitudes[0] + magnitudes[1]) + (magnitudes[2] + magnitudes[3]);
        if (is_true_in_any_lane(!(sum < MIN_EXTREME_MAGNITUDE)))
            split_all([](float x) { return split_any(x); });
        else
            split_all([](float x) { return split_in_range(x); });
    }

    /* Adds the product of `input` and the plane at `filter` to `sums`; overwrites them unless
     * `accumulate`. */
    template <precision TYPE>
    static DEVICE void multiply_plane(float (&sums)[SUM_COUNT], const fragments &input,
                                      uint32_t filter, bool accumulate)
    {
#if WGMMA_POSSIBLE
        if (HAS_WGMMA) {
            fence_wgmma();
            UNROLL
            for (int step = 0; step < STEP_COUNT; step++)
                issue_wgmma<TYPE>(sums, input[step], filter + 2 * CHUNK_BYTES * step,
                                  accumulate || step > 0);
            return;
        }
#endif
        const int lane = threadIdx.x % 32;
        UNROLL
        for (int i = 0; i < SUM_COUNT; i++)
            sums[i] = accumulate ? sums[i] : 0;
        UNROLL
        for (int step = 0; step < STEP_COUNT; step += 2) {
            UNROLL
            for (int block = 0; block < TILE_COLUMNS / 8; block++) {
                uint32_t b[4];
                load_matrix_x4(b, filter + (8 * block + lane % 8) * K_TILE_BYTES +
                                      ((2 * step + lane / 8) ^ lane % 8) * CHUNK_BYTES);
                issue_mma_sync<TYPE>(sums + 4 * block, input[step], b[0], b[1]);
                issue_mma_sync<TYPE>(sums + 4 * block, input[step + 1], b[2], b[3]);
            }
        }
    }

    static DEVICE void multiply_stage(pipeline &ring, float (&sums)[SUM_COUNT], bool accumulate)
    {
        const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane % 16;
        const uint32_t filter = ring.get_tile() + INPUT_BYTES;
        fragments input, corrections;
        wait_mbarrier(ring.get_full_barrier(), ring.parity);
        UNROLL
        for (int step = 0; step < STEP_COUNT; step++)
            load_matrix_x4(input[step], ring.get_tile() + row * K_TILE_BYTES +
                                            ((2 * step + lane / 16) ^ lane % 8) * CHUNK_BYTES);
        if constexpr (sizeof(typename element_of<PRECISION>::type) == sizeof(float))
            split_input(input, corrections);
        if constexpr (IS_SPLIT)
            multiply_plane<PRECISION_BF16>(sums, corrections, filter + PLANE_BYTES, accumulate);
        multiply_plane<(IS_SPLIT ? PRECISION_TF32 : PRECISION)>(sums, input, filter,
                                                                IS_SPLIT || accumulate);
#if WGMMA_POSSIBLE
        wait_wgmma(sums);
#endif
        if (lane == 0)
            arrive_mbarrier(ring.get_empty_barrier());
        ring.advance_stage();
    }

    /* Returns true in the last warp to finish, which has then added all splits in a fixed order. */
    static DEVICE bool reduce_splits(const arguments &args, const work_item &work,
                                     float (&total)[SUM_COUNT])
    {
        typedef vector_of<float, 4> quad;
        constexpr int QUAD_COUNT = SUM_COUNT / 4, STRIDE = WARPGROUP_THREADS * CONSUMER_COUNT;
        /* As many loads are in flight as registers allow. */
        constexpr int SPLITS_PER_STEP = MAX_TILE_COLUMNS / TILE_COLUMNS;
        const int split_count = args.split_count.divisor;
        quad *partial_sums =
            (quad *)args.partial_sums + work.tile * split_count * QUAD_COUNT * STRIDE;
        partial_sums += threadIdx.x;
        UNROLL
        for (int i = 0; i < QUAD_COUNT; i++)
            partial_sums[(work.split * QUAD_COUNT + i) * STRIDE] = {
                {total[4 * i], total[4 * i + 1], total[4 * i + 2], total[4 * i + 3]}};
        __threadfence();
        __syncwarp();
        uint32_t arrival_count = 0;
        if (threadIdx.x % 32 == 0)
            arrival_count = atomicInc(args.split_counters + (work.tile * STRIDE + threadIdx.x) / 32,
                                      split_count - 1);
        if ((int)read_first_lane(arrival_count) != split_count - 1)
            return false;
        __threadfence();
        UNROLL
        for (int i = 0; i < SUM_COUNT; i++)
            total[i] = 0;
        NO_UNROLL
        for (int split = 0; split < split_count; split += SPLITS_PER_STEP) {
            quad loaded[SPLITS_PER_STEP * QUAD_COUNT];
            UNROLL
            for (int i = 0; i < SPLITS_PER_STEP * QUAD_COUNT; i++)
                loaded[i] = split + i / QUAD_COUNT < split_count
                                ? load_coherent(partial_sums + (split * QUAD_COUNT + i) * STRIDE)
                                : quad{};
            UNROLL
            for (int i = 0; i < SPLITS_PER_STEP * SUM_COUNT; i++)
                total[i % SUM_COUNT] += loaded[i / 4].element[i % 4];
        }
        return true;
    }

    /* Adds the item's products to `total`. */
    static DEVICE void multiply_item(const arguments &args, const work_item &work, pipeline &ring,
                                     float (&total)[SUM_COUNT])
    {
        float sums[SUM_COUNT] = {};
        bool accumulate = false;
        NO_UNROLL
        for (int k = work.k_begin; k < work.k_end;) {
            const int k_end = get_minimum(k + K_TILES_PER_PROMOTION, work.k_end);
            NO_UNROLL
            for (; k < k_end; k++, accumulate = true)
                multiply_stage(ring, sums, accumulate);
            accumulate = args.is_compensated;
            if (args.is_compensated) {
                UNROLL
                for (int i = 0; i < SUM_COUNT; i++) {
                    compensated_sum<float> sum = {total[i], sums[i]};
                    flush_partial_sum(sum);
                    total[i] = sum.total;
                    sums[i] = sum.partial;
                }
            } else {
                UNROLL
                for (int i = 0; i < SUM_COUNT; i++)
                    total[i] += sums[i];
            }
        }
    }

    static DEVICE void consume(const arguments &args, pipeline ring)
    {
        const int lane = threadIdx.x % 32;
        wait_previous_grid();
        for (int index = get_first_work_index(args); index < args.work_end; index += gridDim.x) {
            const work_item work = get_work_item(args, index);
            const epilogue outputs = {args, work.batch,
                                      work.first_row + (int)threadIdx.x / 32 * 16 + lane / 4,
                                      work.first_column + lane % 4 * 4};
            /* The residual is loaded first, so that its latency overlaps the products. */
            float total[SUM_COUNT] = {};
            if (args.operands.dtype[SLOT_RESIDUAL] != DTYPE_NONE && work.split == 0)
                outputs.load_residual(total);
            multiply_item(args, work, ring, total);
            if (args.split_count.divisor == 1 || reduce_splits(args, work, total))
                outputs.store_output(total);
        }
    }

    static DEVICE void run(const arguments &args)
    {
        /* Without register reallocation the widest tile would spill, so it is never launched. */
        if constexpr (WGMMA_POSSIBLE || TILE_COLUMNS < MAX_TILE_COLUMNS) {
            const uint32_t base = (get_dynamic_shared_address() + STAGE_ALIGNMENT - 1) &
                                  ~(uint32_t)(STAGE_ALIGNMENT - 1);
            launch_dependent_grids();
            if ((int)threadIdx.x < args.stage_count) {
                const pipeline stage = {base, args.stage_count, (int)threadIdx.x, 0};
                init_mbarrier(stage.get_full_barrier(), WARPGROUP_THREADS + (HAS_WGMMA ? 1 : 0));
                init_mbarrier(stage.get_empty_barrier(), WARPGROUP_THREADS / 32 * CONSUMER_COUNT);
            }
            __syncthreads();
            const pipeline ring = {base, args.stage_count, 0, 0};
            if (read_first_lane(threadIdx.x / WARPGROUP_THREADS) == CONSUMER_COUNT) {
#if WGMMA_POSSIBLE
                if constexpr (CONSUMER_COUNT == 2)
                    decrease_registers<56>();
#endif
                produce(args, ring, threadIdx.x % WARPGROUP_THREADS);
            } else {
#if WGMMA_POSSIBLE
                if constexpr (CONSUMER_COUNT == 2)
                    increase_registers<224>();
#endif
                consume(args, ring);
            }
        }
    }
};
