/* Execution contexts. A context has fixed input, output and workspace buffers for one graph's plan,
 * so that the plan's kernels can be captured once and then launched as one CUDA graph for each
 * slice. One job at a time uses a context. Idle ones are cache entries of their plan.
 *
 * A context's first run launches the kernels one by one. The second also captures them, and then
 * checks that a replay gives the same bits. Later runs replay. If capturing or replaying fails, the
 * kernels are launched one by one and no job fails. */
#ifndef ENGINE_GPU_EXECUTION_CONTEXT_H
#define ENGINE_GPU_EXECUTION_CONTEXT_H

#include "engine/gpu/execution/worker.h"
#include "engine/job.h"

struct execution_context;

/* Returns an idle or a new context, or NULL if memory ran out. The caller keeps `plan` alive until
 * context_release. */
struct execution_context *context_acquire(struct plan *plan);
void context_release(struct execution_context *context); /* accepts NULL */

/* Returns the address of the first element of an operand. */
char *context_get_operand(const struct execution_context *context, int index);

/* For a graph that checks indices: the first precedes a run's kernels, and the second follows them
 * and sets the index fault of `job` or of its members. Both return false with `worker->error` set
 * on failure. */
bool context_clear_index_faults(struct worker *worker, const struct execution_context *context);
bool context_download_index_faults(struct worker *worker, const struct execution_context *context,
                                   struct job *job);

/* Enqueues the slice at `*position`, and advances it. Returns false with `worker->error` set on
 * failure. */
bool context_enqueue_segment(struct worker *worker, struct execution_context *context,
                             struct plan_position *position);

/* Advances the phase of `context` after `job` has received its output. May overwrite the context's
 * output buffer. Returns false if the device is lost. */
bool context_complete_run(struct worker *worker, struct execution_context *context,
                          const struct job *job);

#endif
