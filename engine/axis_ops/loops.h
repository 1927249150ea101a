/* Divides the work of an axis operator, for any device. It runs in sequential *passes*. A pass has
 * the same number of *items* in each line, and all items are independent. */
#ifndef ENGINE_AXIS_OPS_LOOPS_H
#define ENGINE_AXIS_OPS_LOOPS_H

#include "engine/axis_ops/axis_op.h"
#include "engine/shape/problem.h"

/* Strides are in bytes. */
struct line {
    char *data;
    int64_t length, stride;
    enum dtype dtype; /* DTYPE_NONE if the operand is absent */
};

struct line_loop {
    int64_t size, stride[SLOT_COUNT];
};

struct axis_loops {
    struct axis_op op;
    struct line lines[SLOT_COUNT]; /* without `data` */
    /* One or more loops over the lines, innermost first. The first one's lines are *columns*. */
    struct line_loop loop[MAX_RANK];
    int rank;
    int64_t line_count;
    bool has_inner_columns; /* adjacent columns are closer in memory than a line's elements */
};

struct axis_pass {
    int64_t index, item_count;
    int64_t steps_per_item; /* a step takes about as long as one load and one store */
};

#ifndef __cplusplus
struct axis_loops make_axis_loops(const struct problem *problem, const struct axis_op *op);
int64_t count_axis_passes(const struct axis_loops *loops);
struct axis_pass get_axis_pass(const struct axis_loops *loops, int64_t index);
#endif

#endif
