/* Selects the plan for a problem from tuning results or the cost model, and caches a bounded number
 * of plans. Each device has one planner. All functions are thread-safe. */
#ifndef ENGINE_PLANNER_H
#define ENGINE_PLANNER_H

#include "engine/plan.h"

/* Sets `plan` to the cached, tuned or cheapest plan for `problem`. The caller releases it. */
enum convd_error planner_get_plan(struct device *device, const struct problem *problem,
                                  const struct plan_options *options, struct plan **plan,
                                  struct error *error);

/* Returns a new reference to the cached plan, or NULL. Never searches, which can be slow on a
 * GPU. */
struct plan *planner_cache_lookup(struct device *device, const struct problem *problem,
                                  const struct plan_options *options);

/* Receives either a `plan`, which it may retain, or the `reason` why `solver` has none. */
typedef void plan_visitor(void *context, const char *solver, struct plan *plan, const char *reason);

/* Calls `visit` for every distinct plan that `options` allows, and for every solver that has
 * none. */
enum convd_error planner_enumerate_plans(struct device *device, const struct problem *problem,
                                         const struct plan_options *options, plan_visitor *visit,
                                         void *context, struct error *error);

/* Writes the name of tuned plan number `index` to `name`, which holds PLAN_NAME_SIZE bytes, or
 * returns false if there is none. Called before each unforced search, with `index` from 0 until a
 * plan applies. */
typedef bool tuned_plan_lookup(void *context, const struct device *device,
                               const struct problem *problem, int index, char *name);

/* Sets the source of tuned plans, and clears the plan cache. */
void planner_set_tuned_plan_lookup(struct device *device, tuned_plan_lookup *lookup, void *context);

/* Returns the first tuned plan that applies and that `options` allows, or NULL; the caller releases
 * it. Sets `skip_reason` to why the first tuned plan does not apply, or to CONVD_OK. */
struct plan *planner_find_tuned(struct device *device, const struct problem *problem,
                                const struct plan_options *options, struct error *skip_reason);

/* Removes the cached plans for `problem`, so that a new tuning result takes effect. */
void planner_cache_invalidate(struct device *device, const struct problem *problem);

/* Returns a counter that increases whenever a cached plan may have become stale. */
int64_t planner_get_generation(const struct device *device);

/* Disables the solvers in the comma-separated list `names`, and enables all others. Ignores names
 * that `device` lacks. */
void planner_set_disabled_solvers(struct device *device, const char *names);

/* Returns solver number `index`, counting the shared solvers and then the device's, or NULL after
 * the last. */
const struct solver *planner_get_solver(const struct device *device, int index);

/* Returns a new planner for device_open, or NULL if memory ran out. */
struct planner *planner_create(void);
void planner_destroy(struct planner *planner);

#endif
