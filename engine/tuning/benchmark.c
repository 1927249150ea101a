#include "engine/tuning/benchmark.h"

/* Plans are timed in interleaved rounds, so that a burst of other work cannot distort all runs of
 * one plan. */
static constexpr int ROUND_COUNT = 3;
/* The first run of a round has cold caches, and may pack the filter. */
static constexpr int MIN_RUNS_PER_ROUND = 2;
static constexpr int MAX_TIMED_PLANS = 24;
/* A plan is skipped if its estimate exceeds the lowest estimate by this factor. */
static constexpr int MAX_ESTIMATE_RATIO = 8;
/* A plan gets no further round if its time exceeds the best time by this factor. */
static constexpr int MAX_MEASUREMENT_RATIO = 2;

static bool is_promising(const struct candidate_list *list, int index)
{
    return index == list->chosen_index ||
           (index < MAX_TIMED_PLANS &&
            plan_get_cost_ns(list->candidates[index].plan) <=
                MAX_ESTIMATE_RATIO * plan_get_cost_ns(list->candidates[0].plan));
}

static bool should_time_candidate(const struct plan_benchmark *benchmark)
{
    const struct candidate_list *list = benchmark->list;
    if (benchmark->round == 0)
        return is_promising(list, benchmark->candidate_index);
    int64_t measured_ns = list->candidates[benchmark->candidate_index].measured_ns;
    return measured_ns > 0 && (list->plan_count > 1 || measured_ns < benchmark->budget_ns) &&
           measured_ns <= MAX_MEASUREMENT_RATIO *
                              list->candidates[candidate_list_find_fastest(list)].measured_ns;
}

static void advance_candidate(struct plan_benchmark *benchmark)
{
    benchmark->run_count = 0;
    benchmark->candidate_index = (benchmark->candidate_index + 1) % benchmark->list->plan_count;
    benchmark->round += benchmark->candidate_index == 0;
}

static void skip_slow_candidates(struct plan_benchmark *benchmark)
{
    while (benchmark->round < ROUND_COUNT && benchmark->run_count == 0 &&
           !should_time_candidate(benchmark))
        advance_candidate(benchmark);
}

bool plan_benchmark_next_job(struct plan_benchmark *benchmark, struct job *job)
{
    const struct synthetic_operand *operands = benchmark->operands->slot;
    while (benchmark->filled_slot_count < SLOT_COUNT &&
           !operands[benchmark->filled_slot_count].fill)
        benchmark->filled_slot_count++;
    if (benchmark->filled_slot_count < SLOT_COUNT) {
        const struct synthetic_operand *operand = &operands[benchmark->filled_slot_count];
        job->plan = operand->fill;
        job->operand[SLOT_A].host = operand->pattern;
        job->operand[SLOT_OUT] = operand->memory;
        return true;
    }

    skip_slow_candidates(benchmark);
    if (benchmark->round == ROUND_COUNT)
        return false;
    if (benchmark->run_count == 0)
        benchmark->candidate_start_ns = clock_get_ns();
    job->plan = benchmark->list->candidates[benchmark->candidate_index].plan;
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        job->operand[slot] = operands[slot].operand;
    return true;
}

enum convd_error plan_benchmark_record_result(struct plan_benchmark *benchmark,
                                              enum convd_error status, int64_t kernel_ns)
{
    if (benchmark->filled_slot_count < SLOT_COUNT) {
        benchmark->filled_slot_count++;
        return status;
    }
    if (status == CONVD_OUT_OF_MEMORY || status == CONVD_QUOTA_EXCEEDED) {
        advance_candidate(benchmark);
        skip_slow_candidates(benchmark);
        return benchmark->round == ROUND_COUNT && candidate_list_find_fastest(benchmark->list) < 0
                   ? status
                   : CONVD_OK;
    }
    if (status != CONVD_OK)
        return status;

    int64_t *best_ns = &benchmark->list->candidates[benchmark->candidate_index].measured_ns;
    *best_ns = max64(1, *best_ns ? min64(*best_ns, kernel_ns) : kernel_ns);
    benchmark->run_count++;
    if (benchmark->run_count >= MIN_RUNS_PER_ROUND &&
        clock_get_ns() - benchmark->candidate_start_ns >= benchmark->budget_ns / ROUND_COUNT)
        advance_candidate(benchmark);
    return CONVD_OK;
}
