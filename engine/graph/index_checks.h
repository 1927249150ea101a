/* Turns an index out of range in a gather or scatter into its job's error.
 *
 * A graph's job has one hidden operand after its outputs: the word that engine/axis_ops/axis_op.h
 * calls an index fault. Each member of a batch has its own. A device leaves it in
 * `job->index_fault`. The label of a layer that checks indices names its node. */
#ifndef ENGINE_GRAPH_INDEX_CHECKS_H
#define ENGINE_GRAPH_INDEX_CHECKS_H

#include "engine/job.h"

/* Returns whether a job of `plan`, which may be any plan, can report an index fault. */
bool plan_checks_indices(const struct plan *plan);

/* Sets the error of `job`, unless it has one, if it has an index fault. */
void job_report_index_fault(struct job *job);

/* Sets `error` to describe an `index` that is out of range for `size`. */
void set_index_error(struct error *error, double index, int64_t size);

#endif
