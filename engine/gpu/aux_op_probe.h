/* Probes a GPU's auxiliary operators, which have no second implementation there, against the CPU.
 */
#ifndef ENGINE_GPU_AUX_OP_PROBE_H
#define ENGINE_GPU_AUX_OP_PROBE_H

#include "engine/device.h"

/* Runs the scalar and the vector kernel of each operator. May hang, or lose the device. */
enum convd_error probe_aux_ops(struct device *gpu, struct error *error);

/* The part of probe_aux_ops for AUX_OP_AXIS. */
enum convd_error probe_axis_ops(struct device *gpu, struct device *cpu, struct error *error);

#endif
