/* Checks that ten times the input costs about ten times the time and the memory. */
#ifndef TESTS_BENCH_SCALING_H
#define TESTS_BENCH_SCALING_H

#include "tests/bench/engine_run.h"

/* Times `run`'s plan on inputs that are ten times as large, and prints how its costs grew. */
void scaling_measure(struct engine_run *run, struct device *device, double ns, double seconds);

/* Prints each solver's worst growth. Returns false if any is far more than tenfold. */
bool scaling_summarise(void);

#endif
