#include "engine/device_registry.h"

#include <stdio.h>
#include <string.h>

#include "engine/cpu/device.h"
#include "engine/gpu/gpu.h"
#include "engine/planner.h"

/* Adds a planner to each device unless `status` is a failure. On failure, closes all devices. */
static enum convd_error finish_opening(enum convd_error status, struct device **devices, int count,
                                       struct error *error)
{
    for (int i = 0; !status && i < count; i++)
        if (!(devices[i]->planner = planner_create()))
            status = error_set(error, CONVD_OUT_OF_MEMORY,
                               "out of memory while creating the planner of device %s",
                               devices[i]->name);
    for (int i = 0; status && i < count; i++) {
        device_close(devices[i]);
        devices[i] = nullptr;
    }
    return status;
}

enum convd_error device_open(const char *name, const struct device_options *options,
                             struct device **device, struct error *error)
{
    enum convd_error status =
        strcmp(name, "cpu") == 0 ? cpu_open(options, device, error) : gpu_open(name, device, error);
    return finish_opening(status, device, status ? 0 : 1, error);
}

int device_open_gpus(struct device **devices, int capacity)
{
    int count;
    struct error error;
    enum convd_error status = gpu_open_all(devices, capacity, &count, &error);
    if (!finish_opening(status, devices, count, &error))
        return count;
    fprintf(stderr, "convd: %s\n", error.message);
    return -1;
}

void device_close(struct device *device)
{
    planner_destroy(device->planner);
    device->ops->close(device);
}
