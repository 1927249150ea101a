/* Describes the auxiliary operators of kind AUX_OP_AXIS: gathers, scatters, reductions, scans and
 * sorts. Each works along the last axis of its operands, whose elements form a *line*. All operands
 * have the same sizes on the other axes, and any strides and types. Indices are int64.
 *
 * The work for one output or one chunk is bounded, so the lowering reduces, scans or sorts a long
 * line with several layers. */
#ifndef ENGINE_AXIS_OPS_AXIS_OP_H
#define ENGINE_AXIS_OPS_AXIS_OP_H

#include <stdint.h>

enum axis_kernel {
    /* OUT[i] = B[i] * size + A[i], where a negative A[i] counts from `size` and B is optional. An
     * A[i] out of range counts as 0, and is stored in RESIDUAL as an index fault. The other kernels
     * trust their indices, which must come from this kernel or from the lowering. */
    AXIS_CHECK_INDICES,
    /* OUT[i] = A[B[i]]. */
    AXIS_GATHER,
    /* OUT = A, and then OUT[B[i]] = combiner(OUT[B[i]], BIAS[i]) in the order of i. */
    AXIS_SCATTER,
    /* OUT[c] = finish(combiner(term(A[i] - B[0]), for i in chunk c) / size). B is optional. */
    AXIS_REDUCE,
    /* OUT[i] combines the elements of A in i's chunk up to i, and B[c - 1] in a chunk c > 0. */
    AXIS_SCAN,
    /* The candidates are the indices in B, or all those of A. For each chunk of them, OUT has the
     * first `size`, at most MAX_SELECTED_COUNT, in a stable sort by their elements of A. */
    AXIS_SELECT,
    /* The same for any `size`, where both halves of each chunk of B are sorted. */
    AXIS_MERGE,
    /* OUT[i] = index / B[0] % B[1], for the first index at which the ascending A exceeds i, or 0 if
     * there is none. */
    AXIS_SEARCH,
    /* Non-maximum suppression. A has four floats for each box, B the boxes' indices by descending
     * score, BIAS whether each of those is a candidate, and RESIDUAL[0] the IoU threshold. OUT, of
     * int32, has whether each is selected, and then their count, which is at most `size`. */
    AXIS_SUPPRESS,
};

/* Minimum and maximum propagate NaN. */
enum combiner {
    COMBINER_SUM,
    COMBINER_PRODUCT,
    COMBINER_MINIMUM,
    COMBINER_MAXIMUM,
    COMBINER_LOG_SUM_EXP,
    COMBINER_REPLACE,
};

enum reduction_term { TERM_IDENTITY, TERM_ABSOLUTE, TERM_SQUARE };
enum reduction_finish { FINISH_NONE, FINISH_SQRT, FINISH_LOG };

enum {
    MAX_CHUNK_LENGTH = 256, /* of a reduction, a scan or a selection */
    MAX_SELECTED_COUNT = 32,
    SCATTER_PASS_LENGTH = 4096, /* updates of one line */
    SUPPRESSION_BLOCK_LENGTH = 64,
};

struct axis_op {
    enum axis_kernel kernel;
    enum combiner combiner;
    enum reduction_term term;
    enum reduction_finish finish;
    int64_t chunk_length, size;
    int check_id;       /* identifies a layer that can report index faults; otherwise 0 */
    bool uses_integers; /* combines in int64, which wraps, and otherwise in float64 */
    bool is_exclusive;  /* a scan's OUT[i] omits A[i] */
    /* NaN is the largest value in a sort, unless `puts_nan_first`. */
    bool is_ascending, puts_nan_first, prefers_last;
    bool has_box_centers; /* boxes are centers and sizes, and otherwise corners */
};

/* An index fault is one word, so that concurrent stores cannot mix. Its low bits are the layer's
 * `check_id`, and the others the saturated index. 0 is no fault. */
#define INDEX_FAULT_ID_COUNT (INT64_C(1) << 19)
#define INDEX_FAULT_MAX_INDEX ((INT64_C(1) << 43) - 1)

#endif
