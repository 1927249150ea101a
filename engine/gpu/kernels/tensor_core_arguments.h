/* Arguments and tile geometry of the tensor-core kernels, shared by the host and the kernels. */
#ifndef ENGINE_GPU_KERNELS_TENSOR_CORE_ARGUMENTS_H
#define ENGINE_GPU_KERNELS_TENSOR_CORE_ARGUMENTS_H

#include "engine/gpu/kernels/arguments.h"

/* The instructions that a kernel image multiplies with. */
enum tensor_core_isa { TENSOR_CORE_NONE, TENSOR_CORE_MMA_SYNC, TENSOR_CORE_WGMMA };

struct kernel_features {
    enum tensor_core_isa tensor_core_isa;
    bool has_dependent_launch; /* each kernel itself waits for the stream's previous one */
};

/* PRECISION_F32 splits each operand into a TF32 part and a bfloat16 correction. */
enum precision { PRECISION_F32, PRECISION_TF32, PRECISION_F16, PRECISION_BF16, PRECISION_COUNT };

enum {
    WARPGROUP_THREADS = 128,
    WARPGROUP_ROWS = 64,
    /* A pipeline stage holds this many bytes of each row of the input and of each filter plane. */
    K_TILE_BYTES = 128,
    /* The unit of copies into shared memory, and of all input strides. */
    CHUNK_BYTES = 16,
    CHUNKS_PER_K_TILE = K_TILE_BYTES / CHUNK_BYTES,
    /* The packed filter's columns are padded to the narrowest tile. */
    MIN_TILE_COLUMNS = 32,
    MAX_TILE_COLUMNS = 128,
    /* Stages start on this boundary, and each has two 8-byte barriers after the last stage. */
    STAGE_ALIGNMENT = 1024,
    STAGE_BARRIER_BYTES = 16,
    /* Split-K takes one counter for each consumer warp of each output tile. */
    SPLIT_COUNTER_COUNT = 2048,
    SPLIT_COUNTER_BYTES = 4 * SPLIT_COUNTER_COUNT,
    /* Depth and height coordinates share one 32-bit word. */
    MAX_PACKED_COORDINATE = 1 << 15,
};

/* n / divisor = n * multiplier >> shift, for 0 <= n < 2^31. */
struct fast_divisor {
    uint32_t multiplier, shift;
    int32_t divisor;
};

/* One axis of rows, filter taps or batches. `input_stride` counts chunks, the other strides count
 * elements, and `depth_height_step` is 65536 * depth + height. */
struct tensor_core_loop {
    struct fast_divisor size;
    int32_t input_stride, width_step, depth_height_step;
    int64_t bias_stride, residual_stride, output_stride;
};

enum { MAX_TENSOR_CORE_LOOPS = 4 };

/* Nested loops that one linear index enumerates, innermost first. `rank` is at least 1. */
struct tensor_core_loop_nest {
    int rank;
    struct tensor_core_loop loop[MAX_TENSOR_CORE_LOOPS];
};

/* A work item is one split of one output tile. Blocks take the items from `operands.first_block` up
 * to `work_end` in turn. B is the packed filter: [batch][k tile][plane][padded column][128 bytes].
 */
struct tensor_core_arguments {
    struct operands operands;
    float *partial_sums;      /* `split_count` tiles for each output tile */
    uint32_t *split_counters; /* zero before and after a launch */
    struct tensor_core_loop_nest batches, rows, taps;
    struct tensor_core_loop columns;
    struct fast_divisor channel_chunk_count, split_count, column_tile_count, row_tile_count;
    int32_t chunk_origin, width_origin, depth_height_origin;
    uint32_t input_width, input_height, input_depth;
    int32_t row_count, padded_column_count, k_chunk_count, k_tile_count, k_tiles_per_split;
    int32_t work_end, stage_count;
    bool is_vectorized;  /* bias, residual and output allow accesses of four adjacent columns */
    bool is_compensated; /* the sums are long enough to need Kahan summation */
};

/* Both packing kernels read `channels` at each index of their other loops, and pad it with zeros to
 * `channel_chunk_count` chunks. */
struct pack_filter_arguments {
    struct operands operands;
    struct loop_nest batches, taps;
    struct loop channels, columns;
    int32_t channel_chunk_count, k_tile_count, padded_column_count;
    enum precision precision;
    bool is_column_fastest; /* among a block's threads */
};

/* A thread writes this many chunks, a whole memory sector. */
enum { PACK_INPUT_CHUNKS = 2 };

struct pack_input_arguments {
    struct operands operands;
    /* Output strides count chunks, and the first coordinate is a thread's first chunk. */
    struct loop_nest threads;
    struct loop channels;
    int32_t channel_chunk_count;
};

#endif
