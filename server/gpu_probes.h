/* Runs a GPU's probes at start-up in a child process, since one may hang or lose the GPU, and
 * caches their results for each GPU model, driver and build. */
#ifndef SERVER_GPU_PROBES_H
#define SERVER_GPU_PROBES_H

#include "engine/device.h"

/* The child process is the daemon's own program, with this first argument. */
#define PROBES_ARGUMENT "--internal-probes"

/* Disables each solver of `device` that fails its probe. `cache_directory` may be empty. */
void probes_apply(struct device *device, const char *cache_directory);

/* The child's main function: probes the solvers from index `first_index` on. */
int probes_main(const char *device_name, int first_index);

#endif
