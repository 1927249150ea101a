/* Describes a batched GEMM, OUT[row][column] = sum over k of A[row][k] * B[k][column], and plans
 * it.
 *
 * The reduction axis K consists of filter taps, and within each tap of one strided axis, so a row
 * of A is gathered through one pointer per tap. Matmul, convolution and backward filter differ only
 * in how they fill in struct gemm. Depths and k indices count K-packs; see microkernel.h. */
#ifndef ENGINE_CPU_GEMM_GEMM_H
#define ENGINE_CPU_GEMM_GEMM_H

#include "engine/cpu/device.h"
#include "engine/cpu/gemm/pack_b.h"

#define gemm_plan ISA_NAME(gemm_plan)
#define gemm_make_request ISA_NAME(gemm_make_request)
#define gemm_choose_format ISA_NAME(gemm_choose_format)
#define gemm_check_types ISA_NAME(gemm_check_types)
#define gemm_describe_convolution ISA_NAME(gemm_describe_convolution)
#define gemm_check_convolution ISA_NAME(gemm_check_convolution)
#define describe_filter_source ISA_NAME(describe_filter_source)
#define gemm_pack_b ISA_NAME(gemm_pack_b)
#define gemm_multiply ISA_NAME(gemm_multiply)
#define gemm_add_slices ISA_NAME(gemm_add_slices)

#define ROW_AXES (TAP_AXES + 1)

/* Strides count elements of the operand's own type. */
struct gemm_operand {
    enum dtype dtype; /* DTYPE_NONE if absent */
    struct binding binding;
    int64_t batch_stride, row_strides[ROW_AXES];
    int64_t column_stride; /* for A, the stride along K within a tap */
};

struct gemm {
    /* Set by the solver. */
    enum k_pack_format format;
    int64_t row_sizes[ROW_AXES]; /* a row index unravels over these axes in C order */
    struct panel_source b;       /* also gives the number of batches, columns and taps */
    struct gemm_operand operand[SLOT_COUNT]; /* B uses only its binding */
    int64_t tap_strides[TAP_AXES];           /* in A */
    /* If `limit` is not 0, an element of A is zero padding unless row * step + tap * dilation - pad
     * is in [0, limit). A must then be contiguous within a tap. The tap axes correspond to the last
     * row axes. */
    struct tap_bounds {
        int64_t step, dilation, pad, limit;
        int64_t stride; /* in A */
    } bounds[TAP_AXES];
    struct activation activation;
    bool constant_b;
    /* If not 0, the GEMM is a fallback that computes only the outputs selected by a row mask. The
     * mask has one byte per [batch][column panel][row], and starts at this workspace offset
     * minus 1. */
    int64_t row_mask_offset;

    /* Set by gemm_plan. */
    int64_t row_count, column_count, tap_depth, depth;
    int64_t slice_count, slice_bytes; /* split-K: each slice of K has its own output buffer */
    int64_t row_parts, column_parts, unit_count;
    int64_t block_depth, block_panels; /* the part of B that stays in the cache */
    bool has_outer_column_loop;
    /* If below 1, each block covers at most one tap and skips the rows for which that tap is
     * padding. */
    double non_padding_fraction;
    enum { B_PREPACKED, B_PACKED_BY_TASK, B_UNPACKED } b_packing_mode;
    int64_t packed_offset;
    int64_t pack_parts; /* ranges of a panel's rows that are packed separately */
};

static inline int64_t gemm_get_batch_size(const struct gemm *gemm)
{
    return gemm->b.batch.size;
}

static inline bool gemm_packs_each_batch(const struct gemm *gemm)
{
    return gemm->b.batch.stride || gemm->b.batch.blocked;
}

/* Returns the bytes between consecutive K-packs of A within a tap. */
static inline int64_t gemm_get_a_step(const struct gemm *gemm)
{
    return gemm->format == K_PACK_F32 ? gemm->operand[SLOT_A].column_stride * K_PACK_BYTES
                                      : K_PACK_BYTES;
}

/* Returns whether consecutive taps of the last tap axis are adjacent in A. */
static inline bool gemm_has_contiguous_taps(const struct gemm *gemm)
{
    return gemm->tap_strides[2] * dtype_get_size(gemm->operand[SLOT_A].dtype) ==
           gemm->tap_depth * gemm_get_a_step(gemm);
}

/* Returns the number of rows in a packed panel of B. K_PACK_I8_QUAD has an extra row, which
 * compensates for the 128 that is added to A's bytes. */
static inline int64_t gemm_get_panel_row_count(const struct gemm *gemm)
{
    return gemm->depth + (gemm->format == K_PACK_I8_QUAD);
}

/* Returns the extent of K whose multiples no block crosses. */
static inline int64_t gemm_get_max_block_extent(const struct gemm *gemm)
{
    return gemm->non_padding_fraction < 1 ? gemm->tap_depth : gemm->depth;
}

static inline int64_t gemm_get_block_end(const struct gemm *gemm, int64_t k_begin)
{
    return min64(k_begin + gemm->block_depth,
                 round_up(k_begin + 1, gemm_get_max_block_extent(gemm)));
}

enum { GEMM_MAX_SEGMENT_DEPTH = 256 };

/* Returns the depth of one accumulation run; see CPU_MAX_RUN_TERMS. Integer sums are exact, so they
 * are limited only by the size of the zero buffer that replaces padding. */
static inline int64_t gemm_get_run_depth(const struct gemm *gemm)
{
    return gemm->format >= K_PACK_I16_PAIR ? GEMM_MAX_SEGMENT_DEPTH
                                           : CPU_MAX_RUN_TERMS / get_k_pack_size(gemm->format);
}

/* Returns the index in the row mask of row 0 of the panel that contains `column`. */
static inline int64_t gemm_get_row_mask_index(const struct gemm *gemm, int64_t batch,
                                              int64_t column)
{
    return (batch * ceil_div(gemm->column_count, PANEL_COLUMNS) + column / PANEL_COLUMNS) *
           gemm->row_count;
}

static inline int64_t gemm_get_packed_matrix_bytes(const struct gemm *gemm)
{
    return gemm_get_panel_row_count(gemm) * get_panel_row_bytes(gemm->column_count);
}

/* Returns the time of arithmetic and memory traffic that mostly overlap. */
static inline double estimate_overlapped_ns(double arithmetic_ns, double memory_ns)
{
    return arithmetic_ns > memory_ns ? arithmetic_ns + 0.2 * memory_ns
                                     : memory_ns + 0.2 * arithmetic_ns;
}

/* Fills in the solver's fields of `gemm`. In `problem`, A and OUT may have been replaced by dense
 * copies. */
typedef void gemm_describe_function(const struct problem *problem, struct gemm *gemm);

struct gemm_request {
    gemm_describe_function *describe;
    struct problem problem;
    struct binding bindings[SLOT_COUNT];
    enum k_pack_format format;
    /* The axis of OUT that holds the columns. With `stages_output` or split-K, results accumulate
     * in a dense buffer that has this axis innermost. */
    int column_axis;
    bool stages_output;
    const struct problem *im2col_problem; /* for B's panel_source */
    int64_t row_mask_offset;
};

/* Adds the GEMM's stages to `plan`, whose state must start with a struct gemm. Returns false if no
 * plan can be built. */
bool gemm_plan(struct search *search, struct plan *plan, struct gemm_request *request);

/* Returns a request for the problem of `plan`, with K_PACK_F32. */
struct gemm_request gemm_make_request(const struct plan *plan, gemm_describe_function *describe,
                                      int column_axis);

/* Chooses the K-pack format for A's type. Adds a copy of A unless each of the `group_count` groups
 * along `k_axis` is stored as complete K-packs. Returns false if the copy cannot be planned. */
bool gemm_choose_format(struct search *search, struct plan *plan, struct gemm_request *request,
                        int k_axis, int64_t group_count);

/* Returns why gemm_choose_format does not support the types of `problem`, or NULL if it does.
 * `tap_length` is the number of elements along K in one tap. */
const char *gemm_check_types(const struct device *device, const struct problem *problem,
                             int64_t tap_length);

/* Describes a forward convolution with contiguous channels. Defined in indirect_solver.c. */
void gemm_describe_convolution(const struct problem *problem, struct gemm *gemm);

/* Returns why gemm_describe_convolution does not support `problem`, or NULL if it does. */
const char *gemm_check_convolution(const struct problem *problem);
struct panel_source describe_filter_source(const struct view *w);

/* The stages, defined in driver.c. */
task_function gemm_pack_b, gemm_multiply, gemm_add_slices;

/* Limits that determine the layout of a task's scratch memory. */
enum {
    GEMM_MAX_BLOCK_DEPTH = IM2COL_MAX_ROWS,
    GEMM_MAX_BLOCK_BYTES = 1 << 20,
    /* The width of a block that covers only part of K: each pass over A computes this many columns.
     */
    GEMM_DEEP_BLOCK_COLUMNS = 64,
    GEMM_MAX_TASK_ROWS = (2 << 20) / (GEMM_DEEP_BLOCK_COLUMNS * K_PACK_BYTES),
    GEMM_MAX_BLOCK_PANELS = 64,
    /* A longer reduction is split into slices, whose results are added in double precision. */
    GEMM_MAX_SLICE_TERMS = 32768,
};

#endif
