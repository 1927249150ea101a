/* Cumulative counters of a tenant's requests and jobs. Only the event loop thread updates them, so
 * they are not atomic. */
#ifndef SERVER_STATE_COUNTERS_H
#define SERVER_STATE_COUNTERS_H

#include "common/error.h"
#include "server/state/scheduler_state.h"

static constexpr int LATENCY_BOUND_COUNT = 14;
/* The device index of jobs that failed before a device was chosen. */
static constexpr int NO_DEVICE = MAX_DEVICES;

extern const int64_t latency_bounds_ns[LATENCY_BOUND_COUNT];

struct histogram {
    int64_t counts[LATENCY_BOUND_COUNT + 1]; /* bucket i is (bound i - 1, bound i] */
    int64_t sum_ns;
};

/* The counters of one tenant on one device. */
struct job_counters {
    int64_t completed_counts[ERROR_CODE_COUNT]; /* by status code */
    struct histogram duration, wait;            /* of successful jobs */
    int64_t device_ns;
    int64_t batch_count, batched_job_count;
};

struct tenant_counters {
    int64_t error_counts[ERROR_CODE_COUNT]; /* of requests that did not become jobs */
    struct job_counters by_device[MAX_DEVICES + 1];
};

void histogram_record(struct histogram *histogram, int64_t duration_ns);

void tenant_counters_add(struct tenant_counters *sum, const struct tenant_counters *counters,
                         int device_count);
/* Returns the sum over all devices, including NO_DEVICE. */
struct job_counters tenant_counters_sum_devices(const struct tenant_counters *counters,
                                                int device_count);

int64_t job_counters_count_failures(const struct job_counters *counters);

#endif
