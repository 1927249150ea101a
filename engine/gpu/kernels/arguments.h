/* The kernels' argument structures, shared by the host (C) and the kernels (C++17). Each kernel
 * takes one structure. */
#ifndef ENGINE_GPU_KERNELS_ARGUMENTS_H
#define ENGINE_GPU_KERNELS_ARGUMENTS_H

#include "engine/aux_op.h"
#include "engine/axis_ops/loops.h"

#define BLOCK_THREADS 256
/* The maximum number of terms in an uncompensated float32 sum; see compensated_sum in
 * load_store.cuh. */
#define MAX_PARTIAL_SUM_TERMS 128

/* The tile sizes of the implicit GEMM kernels: rows, columns. */
#define LARGE_TILE 128, 64
#define SQUARE_TILE 64, 64
#define NARROW_TILE 64, 16

/* The first member of every kernel's arguments. Grids are one-dimensional; a large one takes
 * several launches, each of which starts at `first_block`. */
struct operands {
    void *data[SLOT_COUNT];
    enum dtype dtype[SLOT_COUNT];
    struct activation activation;
    int64_t first_block;
};

/* One axis of an iteration space. An iteration advances each operand by `stride` elements, and A's
 * spatial coordinates, which distinguish elements from padding, by `step`. */
struct loop {
    int64_t size;
    int64_t stride[SLOT_COUNT];
    int32_t step[SPATIAL_RANK];
};

/* Nested loops that one linear index enumerates, innermost first. */
struct loop_nest {
    int64_t iteration_count;
    int rank;
    struct loop loop[MAX_RANK];
};

/* Sizes and coordinates stay below this, so that a sum of three cannot overflow. */
#define MAX_COORDINATE (1 << 28)

/* A has `size` elements on each spatial axis, and all loops start at `origin`. */
struct bounds {
    int32_t origin[SPATIAL_RANK], size[SPATIAL_RANK];
};

/* A reduction in `split_count` splits, whose partial sums are stored `stride` elements apart. */
struct split_k {
    int64_t split_count, terms_per_split, stride;
};

struct naive_arguments {
    struct operands operands;
    struct problem problem;
    int64_t output_count;
};

/* The floats in one vector access. */
#define VECTOR_WIDTH 4

/* For a vector kernel the first loop counts vectors, and an operand's stride in it is 0 or 4. */
struct map_arguments {
    struct operands operands;
    struct loop_nest outputs;
    struct expression expression;
    uint32_t saved_results; /* see expression_find_saved_results */
    uint8_t element_size[SLOT_COUNT];
};

struct aux_op_arguments {
    struct operands operands;
    struct problem problem;
    struct aux_op settings;
    int64_t vector_count;      /* of a pool's or a resampling's output */
    int threads_per_reduction; /* for one window or row: a power of two */
};

/* A block of `attention` computes this many queries by this many output columns. */
#define ATTENTION_TILE 64

struct attention_arguments {
    struct operands operands;
    struct problem problem;
    struct attention_settings settings;
    int64_t query_tile_count, column_tile_count;
};

struct axis_op_arguments {
    struct operands operands;
    struct axis_loops loops;
    struct axis_pass pass;
};

/* `transpose` reads along the second loop and writes along the first. */
#define TRANSPOSE_TILE 32

struct copy_arguments {
    struct operands operands;
    struct loop_nest outputs;
    struct split_k split_k; /* the partial sums in A; `copy` only */
};

/* Either side may be pinned host memory. A thread copies VECTOR_ALIGNMENT bytes. */
struct copy_bytes_arguments {
    struct operands operands;
    int64_t bytes;
};

/* Also the maximum number of adjacent outputs in a block of `dot`. */
#define MIN_WAVE_SIZE 32

struct dot_arguments {
    struct operands operands;
    struct loop_nest outputs, terms;
    struct bounds bounds;
    struct split_k split_k;
    int width; /* outputs per block: a power of two */
};

/* A tile holds this many terms of each sum. */
#define TILE_TERMS 16

struct implicit_gemm_arguments {
    struct operands operands;
    struct loop_nest batches, rows, terms;
    struct loop columns;
    struct bounds bounds;
    struct split_k split_k;
    /* The axis along which adjacent threads advance, chosen so that their accesses coalesce. */
    bool is_a_term_fastest, is_b_term_fastest, is_out_column_fastest;
};

/* A thread computes a run of this many outputs, by sliding a window of inputs along one spatial
 * axis. */
#define DEPTHWISE_RUN_LENGTH 8
#define DEPTHWISE_LINE_THREADS 64
/* Only the vector kernels with this many taps sum each line of the filter separately. */
#define MAX_DEPTHWISE_VECTOR_TAPS 7

struct depthwise_arguments {
    struct operands operands;
    struct loop_nest outputs, terms; /* without the two loops below */
    struct loop sliding_loop, taps;
    struct bounds bounds;
    /* The sliding axis. For it, `outputs` has a loop over runs, whose `step[axis]` is 1. */
    int axis;
    /* Outputs that are `output_spacing` apart share inputs, through taps that are `tap_period`
     * apart. */
    int32_t output_spacing, tap_period;
};

#endif
