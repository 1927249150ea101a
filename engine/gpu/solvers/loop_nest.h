/* Builds the loop nests that kernels iterate over. */
#ifndef ENGINE_GPU_SOLVERS_LOOP_NEST_H
#define ENGINE_GPU_SOLVERS_LOOP_NEST_H

#include "engine/gpu/kernels/arguments.h"

#define EMPTY_LOOP_NEST ((struct loop_nest){.iteration_count = 1})

/* Appends `loop` as the outermost loop, unless its size is 1. */
void loop_nest_append(struct loop_nest *nest, struct loop loop);
void loop_nest_append_all(struct loop_nest *nest, const struct loop_nest *source);

/* Sorts the loops by their strides in `slot`, smallest innermost, and merges contiguous ones. */
void loop_nest_sort(struct loop_nest *nest, enum slot slot);

/* Returns the magnitude of the innermost loop's stride in `slot`, or INT64_MAX if it is 0 or there
 * is no loop. */
int64_t loop_nest_get_inner_stride(const struct loop_nest *nest, enum slot slot);

/* Makes the first loop count vectors of VECTOR_WIDTH floats, if every operand of `p` is float32,
 * and is either broadcast along that loop or contiguous and aligned. Returns whether it did. */
bool loop_nest_vectorize(struct loop_nest *nest, const struct problem *p);

/* Fills `nest` to iterate in OUT's memory order over SLOT_COUNT `views` of OUT's shape, some of
 * which may be absent. Returns false if a blocked axis ends within a block. */
bool loop_nest_from_views(struct loop_nest *nest, const struct view *views);

#endif
