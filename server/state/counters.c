#include "server/state/counters.h"

const int64_t latency_bounds_ns[LATENCY_BOUND_COUNT] = {
    10000,    30000,     100000,    300000,     1000000,    3000000,     10000000,
    30000000, 100000000, 300000000, 1000000000, 3000000000, 10000000000, 30000000000};

void histogram_record(struct histogram *histogram, int64_t duration_ns)
{
    int bucket = 0;
    while (bucket < LATENCY_BOUND_COUNT && duration_ns > latency_bounds_ns[bucket])
        bucket++;
    histogram->counts[bucket]++;
    histogram->sum_ns += duration_ns;
}

static void add_counts(int64_t *sums, const int64_t *counts, int count)
{
    for (int i = 0; i < count; i++)
        sums[i] += counts[i];
}

static void histogram_add(struct histogram *sum, const struct histogram *histogram)
{
    add_counts(sum->counts, histogram->counts, LATENCY_BOUND_COUNT + 1);
    sum->sum_ns += histogram->sum_ns;
}

static void job_counters_add(struct job_counters *sum, const struct job_counters *counters)
{
    add_counts(sum->completed_counts, counters->completed_counts, ERROR_CODE_COUNT);
    histogram_add(&sum->duration, &counters->duration);
    histogram_add(&sum->wait, &counters->wait);
    sum->device_ns += counters->device_ns;
    sum->batch_count += counters->batch_count;
    sum->batched_job_count += counters->batched_job_count;
}

void tenant_counters_add(struct tenant_counters *sum, const struct tenant_counters *counters,
                         int device_count)
{
    add_counts(sum->error_counts, counters->error_counts, ERROR_CODE_COUNT);
    job_counters_add(&sum->by_device[NO_DEVICE], &counters->by_device[NO_DEVICE]);
    for (int i = 0; i < device_count; i++)
        job_counters_add(&sum->by_device[i], &counters->by_device[i]);
}

struct job_counters tenant_counters_sum_devices(const struct tenant_counters *counters,
                                                int device_count)
{
    struct job_counters total = counters->by_device[NO_DEVICE];
    for (int i = 0; i < device_count; i++)
        job_counters_add(&total, &counters->by_device[i]);
    return total;
}

int64_t job_counters_count_failures(const struct job_counters *counters)
{
    int64_t failure_count = 0;
    for (int code = CONVD_OK + 1; code < ERROR_CODE_COUNT; code++)
        failure_count += counters->completed_counts[code];
    return failure_count;
}
