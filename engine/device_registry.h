/* Opens and closes devices by name. This is the only part of the engine that knows every kind of
 * device. */
#ifndef ENGINE_DEVICE_REGISTRY_H
#define ENGINE_DEVICE_REGISTRY_H

#include "engine/device.h"

/* Opens the device `name`: "cpu", "cuda:N", "hip:N" or "emulator". Only "cpu" reads `options`. */
enum convd_error device_open(const char *name, const struct device_options *options,
                             struct device **device, struct error *error);

/* Opens up to `capacity` GPUs and returns their count. If one fails, logs why and returns -1. */
int device_open_gpus(struct device **devices, int capacity);

/* Frees `device`. Its jobs must have finished, and its tensors and plans must be released. */
void device_close(struct device *device);

#endif
