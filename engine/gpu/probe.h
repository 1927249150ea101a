/* Probes: small jobs that compare a GPU's solvers with `naive` on that GPU, so that a kernel that
 * is untested on this hardware cannot return wrong results. `naive` is the reference, so its index
 * stands for the auxiliary operators. */
#ifndef ENGINE_GPU_PROBE_H
#define ENGINE_GPU_PROBE_H

#include "engine/device.h"

/* Writes to `text` all that the probes' results depend on, apart from the program itself. Returns
 * false if `device` needs no probes. */
bool probe_describe_device(const struct device *device, char *text, size_t size);

/* Returns whether the solver with this index in planner_get_solver has a probe. */
bool probe_covers_solver(const struct device *device, int index);

/* Runs solver `index` on every probe job that it supports. May hang, or lose the device. */
enum convd_error probe_run(struct device *device, int index, struct error *error);

/* Excludes solver `index` from planning, and logs `reason`. Must precede all planning. */
void probe_disable_solver(struct device *device, int index, const char *reason);

#endif
