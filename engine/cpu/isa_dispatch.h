/* Selects, at run time, one of the instruction sets that this build has kernels for. */
#ifndef ENGINE_CPU_ISA_DISPATCH_H
#define ENGINE_CPU_ISA_DISPATCH_H

#include "engine/cpu/device.h"

struct isa {
    const char *name;
    const struct solver *const *solvers;
    const struct aux_op_backend *aux_op;
    struct cpu_properties properties;
};

/* Sets `isa` to the best instruction set that the processor supports, up to the one named
 * `max_name`. A NULL or empty name means no limit. */
enum convd_error isa_select(const char *max_name, struct isa *isa, struct error *error);

#endif
