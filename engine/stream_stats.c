#include "engine/stream_stats.h"

#include <stdio.h>

/* Steps of one job with a shorter gap, as between two stages, are merged into one span. */
static constexpr int MAX_MERGED_GAP_NS = 20000;

void stream_stats_init(struct stream_stats *stats, const char *kind, int index)
{
    *stats = (struct stream_stats){.lock = PTHREAD_MUTEX_INITIALIZER};
    snprintf(stats->name, sizeof stats->name, index < 0 ? "%s" : "%s %d", kind, index);
}

static void append_span(struct stream_stats *stats, struct trace_span span)
{
    struct trace_span *trace = stats->trace;
    if (!trace)
        return;
    bool has_last = stats->span_count > 0 && stats->span_count <= STREAM_TRACE_CAPACITY;
    struct trace_span *last = has_last ? &trace[stats->span_count - 1] : nullptr;
    if (last && last->job.number == span.job.number &&
        span.start_ns - last->end_ns < MAX_MERGED_GAP_NS)
        last->end_ns = span.end_ns;
    else if (stats->span_count++ < STREAM_TRACE_CAPACITY)
        trace[stats->span_count - 1] = span;
}

void stream_stats_record_step(struct stream_stats *stats, const struct job_label *job,
                              int64_t start_ns, int64_t end_ns)
{
    atomic_store_explicit(&stats->last_progress_ns, end_ns, memory_order_relaxed);
    stats->busy_ns += end_ns - start_ns;
    if (!stats->trace || !job->number)
        return;
    pthread_mutex_lock(&stats->lock);
    append_span(stats, (struct trace_span){*job, start_ns, end_ns});
    pthread_mutex_unlock(&stats->lock);
}

struct trace_span *stream_stats_swap_trace(struct stream_stats *stats, struct trace_span *trace,
                                           int64_t *span_count)
{
    pthread_mutex_lock(&stats->lock);
    struct trace_span *previous = atomic_exchange(&stats->trace, trace);
    *span_count = stats->span_count;
    stats->span_count = 0;
    pthread_mutex_unlock(&stats->lock);
    return previous;
}
