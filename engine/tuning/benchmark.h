/* Times the promising plans of a candidate list. A benchmark runs nothing itself: it produces
 * ordinary jobs, one at a time, so that its owner can schedule them among other jobs. */
#ifndef ENGINE_TUNING_BENCHMARK_H
#define ENGINE_TUNING_BENCHMARK_H

#include "engine/tuning/candidates.h"
#include "engine/tuning/synthetic_operands.h"

struct plan_benchmark {
    struct candidate_list *list; /* contains at least one plan */
    const struct synthetic_operands *operands;
    int64_t budget_ns; /* approximate time to spend on each plan */

    /* Private to benchmark.c; initially zero. */
    int filled_slot_count, round, candidate_index, run_count;
    int64_t candidate_start_ns;
};

/* Sets the plan and operands of the zeroed `job` for the next run. Returns false when the benchmark
 * is complete. */
bool plan_benchmark_next_job(struct plan_benchmark *benchmark, struct job *job);

/* Records the `status` and the kernel time of the job from plan_benchmark_next_job. A plan that
 * runs out of memory is skipped, unless no other remains. A returned error ends the benchmark;
 * otherwise at least one plan has a measurement when it completes. */
enum convd_error plan_benchmark_record_result(struct plan_benchmark *benchmark,
                                              enum convd_error status, int64_t kernel_ns);

#endif
