/* A stage that precedes a job with large buffers and faults in their huge pages, one in each task.
 *
 * The first write to a huge page clears 2 MiB. A solver's task that writes a little to each of
 * hundreds of planes would otherwise take hundreds of times its estimate on fresh memory. */
#ifndef ENGINE_CPU_PREFAULT_H
#define ENGINE_CPU_PREFAULT_H

#include "engine/job.h"

/* Sets `stage` to the prefault stage of `job`, whose buffers must be bound. Returns false if the
 * job needs none. */
bool prefault_bind_stage(const struct job *job, struct bound_stage *stage);

#endif
