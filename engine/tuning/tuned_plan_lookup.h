/* Connects the tuning store to the devices' planners. */
#ifndef ENGINE_TUNING_TUNED_PLAN_LOOKUP_H
#define ENGINE_TUNING_TUNED_PLAN_LOOKUP_H

#include "engine/tuning/store.h"

/* Makes the planner of `device` look up tuned plans in `store`, which must outlive its searches.
 * Clears the planner's cache. */
void attach_tuning_store(struct tuning_store *store, struct device *device);

/* Stores `plan` as the tuned plan for its problem, and waits for the disk. It applies to every
 * epilogue and every device of that model, after attach_tuning_store is called again for the
 * device. */
enum convd_error store_tuned_plan(struct tuning_store *store, const struct plan *plan,
                                  int64_t time_ns, struct error *error);

#endif
