/* Runs one slice of a job on a worker's stream: the uploads before the first, about SLICE_NS of
 * kernels, and the downloads after the last. */
#ifndef ENGINE_GPU_EXECUTION_SLICE_H
#define ENGINE_GPU_EXECUTION_SLICE_H

#include "engine/gpu/execution/job_state.h"

/* Runs the next slice of `state`, which must hold its memory. Returns when the slice has completed,
 * or with the job's error set. */
void slice_run(struct worker *worker, struct job_state *state);

#endif
