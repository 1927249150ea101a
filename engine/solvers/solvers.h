/* Declares the solvers that all devices share, which reduce a problem to simpler ones, and the
 * auxiliary steps that any solver can add. Those functions return false if the step has no plan. */
#ifndef ENGINE_SOLVERS_SOLVERS_H
#define ENGINE_SOLVERS_SOLVERS_H

#include "engine/plan.h"

extern const struct solver solver_convert, solver_repeat, solver_phases;

/* Adds a step that copies the view `from` at `source` to the view `to` at `target`. */
bool plan_add_copy(struct search *search, struct plan *plan, enum phase phase,
                   const struct view *from, struct binding source, const struct view *to,
                   struct binding target);

/* Adds a step that applies the bias, residual and activation of `p` to the `accumulators` at
 * `source`, and writes the plan's output through the view in `p`. */
bool plan_add_epilogue(struct search *search, struct plan *plan, const struct problem *p,
                       const struct view *accumulators, struct binding source);

/* Adds a step that writes `count` float32 zeros at `target`. */
bool plan_add_zeros(struct search *search, struct plan *plan, int64_t count, struct binding target);

#endif
