/* Builds plans that run several jobs of one plan as one larger batch, which is how a GPU batches
 * them. The operands that differ between the jobs are dense, and are stored one after another.
 *
 * Each layer is batched separately, along an axis whose items it never mixes. So no job's values
 * reach another's, whatever the graph does with its own batch axis, and padding has no effect on
 * results. */
#ifndef ENGINE_GRAPH_BATCH_PLAN_H
#define ENGINE_GRAPH_BATCH_PLAN_H

#include "engine/job.h"

/* Maximum estimated duration of a batch on any device, in nanoseconds. It bounds latency, because
 * no job finishes before the rest of its batch. */
constexpr double MAX_BATCH_DURATION_NS = 75e6;

/* Returns how many jobs like `job` may form a batch: 1 unless the shared operands are resident, and
 * the others are dense in host memory. */
int job_get_max_batch_size(const struct job *job);

/* Returns the index of the smallest batch size that holds `job_count` jobs, which is at least 2. */
int batch_size_find_index(int job_count);

/* Sets `plan->batch_plans[size_index]`, unless batching would not be faster or memory runs out.
 * Slow. Calls for one plan and size must not overlap. */
void plan_compile_batch(struct plan *plan, int size_index);

/* Fills the zeroed `job`, whose plan the caller releases, to do the work of `members`. They must be
 * batchable, and they and their array must outlive it. Returns false if no plan has been
 * compiled. */
bool jobs_form_batch(struct job *const *members, int member_count, struct job *job);

#endif
