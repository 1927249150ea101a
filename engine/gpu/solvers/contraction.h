/* States convolution in every direction, matmul and the bias gradient as one contraction:
 * OUT[batch, row, column] is the sum over terms of A[batch, row, term] B[batch, term, column]. */
#ifndef ENGINE_GPU_SOLVERS_CONTRACTION_H
#define ENGINE_GPU_SOLVERS_CONTRACTION_H

#include "engine/gpu/solvers/launch.h"

/* A convolution's loops. Backward data has its filter flipped, which makes it a forward
 * convolution. */
struct convolution_loops {
    struct loop groups, batch, pixels[SPATIAL_RANK], taps[SPATIAL_RANK];
    struct loop a_channels, other_channels; /* within a group; only the first indexes A */
    struct bounds bounds;
    int64_t origin[SLOT_COUNT]; /* in elements */
};

struct contraction {
    struct loop_nest batches, rows, terms;
    struct loop columns;
    struct bounds bounds;
    int64_t origin[SLOT_COUNT];
};

/* Returns NULL if `p` is a contraction with A and B of one type, else the reason. */
const char *contraction_check_support(const struct problem *p);

void convolution_loops_init(const struct problem *p, struct convolution_loops *loops);
/* Fills `c` without sorting or merging its loops. A forward convolution's terms are then its taps
 * along W, H and D, followed by its channels. */
void contraction_init_unsorted(const struct problem *p, struct contraction *c);
/* Fills `c`, and sorts each loop nest for coalesced accesses. */
void contraction_init(const struct problem *p, struct contraction *c);

/* Offsets each operand's binding by `origin[slot]` elements. */
void launch_set_origin(struct launch *launch, const int64_t *origin);

#endif
