/* The median of timing samples, for the benchmarks that link only libconvd. */
#ifndef TESTS_BENCH_TIMING_SAMPLES_H
#define TESTS_BENCH_TIMING_SAMPLES_H

#include <stdlib.h>

#include "common/clock.h"

static inline int compare_samples(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Sorts `samples` in place, and returns their median. */
static inline double compute_median(double *samples, int count)
{
    qsort(samples, (size_t)count, sizeof *samples, compare_samples);
    return samples[count / 2];
}

#endif
