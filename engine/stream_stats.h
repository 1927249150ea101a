/* Tracks the activity of one of a device's streams, for monitoring and tracing. A stream works in
 * steps: a task on the CPU, a time slice on a GPU. The stream writes its statistics, and any thread
 * may read them. */
#ifndef ENGINE_STREAM_STATS_H
#define ENGINE_STREAM_STATS_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>

constexpr int STREAM_TRACE_CAPACITY = 8192;

/* Identifies a job to its submitter. The engine only copies it. */
struct job_label {
    int64_t number; /* 0 if the job is not traced */
    const char *name;
    const void *owner;
};

/* A run of closely consecutive steps of one job. */
struct trace_span {
    struct job_label job;
    int64_t start_ns, end_ns;
};

struct stream_stats {
    atomic_int active_thread_count;   /* may exceed 1, because caller threads share one entry */
    _Atomic int64_t last_progress_ns; /* last start or end of a step */
    _Atomic int64_t expected_step_ns; /* estimated duration of a step */
    _Atomic int64_t busy_ns;

    pthread_mutex_t lock; /* guards the trace */
    struct trace_span *_Atomic trace;
    int64_t span_count; /* may exceed STREAM_TRACE_CAPACITY */

    char name[64]; /* long enough to prevent false sharing with the next entry */
};

/* Initializes `stats` with the name "KIND INDEX", or "KIND" if `index` is negative. */
void stream_stats_init(struct stream_stats *stats, const char *kind, int index);

static inline void stream_stats_set_expected_step(struct stream_stats *stats, double step_ns)
{
    atomic_store_explicit(&stats->expected_step_ns,
                          step_ns < 1e15 ? (int64_t)step_ns : INT64_C(1) << 50,
                          memory_order_relaxed);
}

static inline void stream_stats_record_progress(struct stream_stats *stats, int64_t now_ns)
{
    atomic_store_explicit(&stats->last_progress_ns, now_ns, memory_order_relaxed);
}

/* Marks the stream as active until stream_stats_end_work. Steps occur only while it is. */
static inline void stream_stats_begin_work(struct stream_stats *stats, int64_t now_ns)
{
    stream_stats_record_progress(stats, now_ns);
    stats->active_thread_count++;
}

static inline void stream_stats_end_work(struct stream_stats *stats)
{
    stats->active_thread_count--;
}

/* Adds a finished step of `job` to the busy time and, if tracing is on, to the trace. */
void stream_stats_record_step(struct stream_stats *stats, const struct job_label *job,
                              int64_t start_ns, int64_t end_ns);

/* Records into `trace`, which holds STREAM_TRACE_CAPACITY spans, from now on; NULL stops tracing.
 * Returns the previous trace, and sets `span_count` to its number of spans, including those that
 * did not fit. */
struct trace_span *stream_stats_swap_trace(struct stream_stats *stats, struct trace_span *trace,
                                           int64_t *span_count);

#endif
