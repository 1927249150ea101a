/* Runs several CPU jobs of one plan as a batch, so that they load its weights once.
 *
 * Each job runs the same tasks that it would run unbatched, on its own memory; only their order is
 * interleaved. A matmul of a few rows additionally stacks the rows of all jobs. Rows are
 * independent, and each is summed in the same order as without batching. In both cases a job's
 * result is bit-identical to its unbatched result. */
#ifndef ENGINE_CPU_GRAPH_BATCH_INTERLEAVE_H
#define ENGINE_CPU_GRAPH_BATCH_INTERLEAVE_H

#include "engine/graph/batch_plan.h"

constexpr int MAX_INTERLEAVED_JOBS = 12;

/* Returns the best batch size for jobs like `job`, or 1 if batching would not be faster. */
int get_interleave_capacity(const struct job *job);

/* Sets the plan of the zero-initialized `interleaved_job` to one that does the work of all `count`
 * jobs; the caller releases it. The jobs must be batchable, and must outlive the plan. Returns
 * false if there is no such plan, or memory ran out. */
bool interleave_jobs(struct job *const *jobs, int count, struct job *interleaved_job);

#endif
