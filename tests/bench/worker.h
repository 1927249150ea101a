/* A backend's side of the protocol with compare.py. Each request and each reply is one line:
 *
 *   (at the start)  the backend's name and version
 *   prepare JSON    "ready METHOD", "unsupported REASON" or "wrong REASON"
 *   time SECONDS    the median nanoseconds of a call */
#ifndef TESTS_BENCH_WORKER_H
#define TESTS_BENCH_WORKER_H

#include "tests/support/c/layer_spec.h"

/* Peer libraries accumulate in plain f32, so their error bounds are this many times convd's. */
constexpr int PEER_TOLERANCE_SCALE = 10;

struct worker {
    /* Frees the previous layer, prepares `layer`, and prints the reply. */
    void (*prepare)(const struct layer_spec *layer, int cold_mib);
    double (*time_ns)(double seconds);
};

void worker_serve(const struct worker *worker);

#endif
