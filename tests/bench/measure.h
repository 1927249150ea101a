/* Measures call times and the machine's peak throughput. */
#ifndef TESTS_BENCH_MEASURE_H
#define TESTS_BENCH_MEASURE_H

#include "tests/support/c/layer_spec.h"

/* The time for which a backend measures each candidate before it selects one. */
constexpr double SELECTION_SECONDS = 0.006;
/* A result is checked on a sample of its elements that takes this many multiply-adds. */
constexpr double CHECK_MULTIPLY_ADDS = 2e6;

/* The default total operand size of the copies that cold-cache runs cycle through. */
constexpr int DEFAULT_COLD_MIB = 96;

/* Returns the median time of `run(context)` in nanoseconds, over about `seconds` of calls after a
 * warm-up. */
double measure_median_ns(void (*run)(void *), void *context, double seconds);

/* Returns the number of copies of `layer`'s operands that fill `mib` MiB, at least 1. Cycling
 * through them evicts each from the caches before its next use, without leaving the threads idle.
 */
int compute_copy_count(const struct layer_spec *layer, int mib);

/* Returns the f32 multiply-adds per nanosecond that `thread_count` cores reach together, with the
 * instruction set that a CPU device's `model` names. */
double measure_peak_multiply_adds_per_ns(const char *model, int thread_count);

#endif
