/* Opens GPU devices and loads their plug-ins. The devices are returned without a planner. */
#ifndef ENGINE_GPU_GPU_H
#define ENGINE_GPU_GPU_H

#include "engine/device.h"

/* Opens the device `name`: "cuda:N", "hip:N", "emulator:N" or "emulator", which opens another
 * emulator on each call. */
enum convd_error gpu_open(const char *name, struct device **device, struct error *error);

/* Opens every GPU whose driver and plug-in are installed, up to `capacity`, and stops at the first
 * failure. The caller closes the `*count` opened devices in either case. */
enum convd_error gpu_open_all(struct device **devices, int capacity, int *count,
                              struct error *error);

/* Applies `settings`, in the syntax of CONVD_EMULATOR, to `device`, which must be an emulator. */
enum convd_error gpu_configure(struct device *device, const char *settings, struct error *error);

/* Allocates the operands and the workspace of one run of `plan`, which has `uses_contexts`, for as
 * long as the plan exists. Its jobs then never fail for lack of device memory. */
[[nodiscard]] enum convd_error gpu_reserve_context(struct plan *plan, struct error *error);

/* Returns the table that plug-in `name` exports as `symbol`, or NULL with `error` set. */
const void *gpu_load_plugin(const char *name, const char *symbol, struct error *error);

struct gpu_runtime;

/* Opens GPU number `index` of `runtime` as a device called `name`, and starts its workers. */
enum convd_error gpu_create(const char *name, const struct gpu_runtime *runtime, int index,
                            struct device **device, struct error *error);

#endif
