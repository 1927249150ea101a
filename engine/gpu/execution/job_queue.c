#include "engine/gpu/execution/job_queue.h"

#include <sched.h>
#include <stdlib.h>

/* Waking a thread takes longer than a small job, so one worker spins for this long after a job. */
constexpr int IDLE_SPIN_NS = 200000;

static bool has_higher_priority(const struct job_state *a, const struct job_state *b)
{
    int64_t a_rank = a->job->schedule_key, b_rank = b->job->schedule_key;
    return a_rank != b_rank ? a_rank < b_rank : a->sequence_number < b->sequence_number;
}

/* Returns whether a worker may run `state`. A job with a lower priority than the starved job runs
 * only if it already holds its memory; otherwise a stream of small jobs could starve a large one
 * indefinitely. */
static bool is_runnable(const struct job_queue *queue, const struct job_state *state)
{
    const struct job_state *starved_job = queue->starved_job;
    if (state->job->cancelled)
        return true;
    if (state->job->over_fair_share && queue->within_share_worker_count)
        return false;
    if (state->holds_memory)
        return true;
    if (state->waits_for_memory && state->observed_release_count == queue->release_count)
        return false;
    return !starved_job || state->job->high_priority > starved_job->job->high_priority ||
           !has_higher_priority(starved_job, state);
}

static struct job_state **find_next_job(struct job_queue *queue, bool is_urgent)
{
    struct job_state **best = nullptr;
    for (struct job_state **link = &queue->first; *link; link = &(*link)->next)
        if ((*link)->job->high_priority == is_urgent && is_runnable(queue, *link) &&
            (!best || has_higher_priority(*link, *best)))
            best = link;
    return best;
}

static void wake_all_workers(struct job_queue *queue)
{
    for (int is_urgent = 0; is_urgent < 2; is_urgent++) {
        queue->has_spinning_worker[is_urgent] = false;
        pthread_cond_broadcast(&queue->job_available[is_urgent]);
    }
}

void queue_push(struct job_queue *queue, struct job_state *state)
{
    pthread_mutex_lock(&queue->lock);
    if (!state->sequence_number)
        state->sequence_number = ++queue->submitted_count;
    state->next = queue->first;
    queue->first = state;
    bool is_urgent = state->job->high_priority;
    if (!atomic_exchange(&queue->has_spinning_worker[is_urgent], false))
        pthread_cond_signal(&queue->job_available[is_urgent]);
    pthread_mutex_unlock(&queue->lock);
}

void queue_submit(struct job_queue *queue, struct job *job)
{
    struct job_state *state = job_state_create(job);
    if (state) {
        queue_push(queue, state);
    } else {
        error_set(&job->error, CONVD_OUT_OF_MEMORY, "out of memory while queueing a job");
        job_finish(job);
    }
}

/* Spins until a job arrives or IDLE_SPIN_NS has passed. Releases the lock meanwhile. */
static void spin_for_job(struct job_queue *queue, bool is_urgent)
{
    int64_t deadline_ns = clock_get_ns() + IDLE_SPIN_NS;
    queue->has_spinning_worker[is_urgent] = true;
    pthread_mutex_unlock(&queue->lock);
    while (queue->has_spinning_worker[is_urgent] && clock_get_ns() < deadline_ns)
        sched_yield();
    /* The submitter is about to unlock, and blocking on the lock would add the latency of a
     * wake-up. */
    while (pthread_mutex_trylock(&queue->lock))
        sched_yield();
    queue->has_spinning_worker[is_urgent] = false;
}

struct job_state *queue_pop(struct job_queue *queue, bool is_urgent)
{
    struct job_state **link, *state = nullptr;
    pthread_mutex_lock(&queue->lock);
    queue->idle_worker_count[is_urgent]++;
    if (!queue->has_spinning_worker[is_urgent] && !find_next_job(queue, is_urgent))
        spin_for_job(queue, is_urgent);
    while (!(link = find_next_job(queue, is_urgent)) && !queue->is_closing)
        pthread_cond_wait(&queue->job_available[is_urgent], &queue->lock);
    queue->idle_worker_count[is_urgent]--;
    if (link) {
        state = *link;
        *link = state->next;
        state->is_within_share = !state->job->over_fair_share;
        queue->within_share_worker_count += state->is_within_share;
    }
    pthread_mutex_unlock(&queue->lock);
    return state;
}

void queue_record_job_stopped(struct job_queue *queue, const struct job_state *state)
{
    if (!state->is_within_share)
        return;
    pthread_mutex_lock(&queue->lock);
    if (--queue->within_share_worker_count == 0 && queue->first)
        wake_all_workers(queue);
    pthread_mutex_unlock(&queue->lock);
}

bool queue_should_preempt(struct job_queue *queue, struct job_state *state)
{
    bool is_urgent = state->job->high_priority;
    pthread_mutex_lock(&queue->lock);
    bool is_within_share = !state->job->over_fair_share;
    queue->within_share_worker_count += is_within_share - state->is_within_share;
    if (state->is_within_share && !queue->within_share_worker_count)
        wake_all_workers(queue);
    state->is_within_share = is_within_share;
    struct job_state **best =
        queue->idle_worker_count[is_urgent] ? nullptr : find_next_job(queue, is_urgent);
    bool should_preempt = (best && has_higher_priority(*best, state)) ||
                          (!is_within_share && queue->within_share_worker_count);
    pthread_mutex_unlock(&queue->lock);
    return should_preempt;
}

void queue_reorder(struct job_queue *queue)
{
    struct job_state *cancelled = nullptr;
    bool has_blocked_job = false;
    pthread_mutex_lock(&queue->lock);
    for (struct job_state **link = &queue->first, *state; (state = *link);) {
        has_blocked_job |= queue->idle_worker_count[state->job->high_priority] > 0;
        if (state->job->cancelled) {
            *link = state->next;
            state->next = cancelled;
            cancelled = state;
        } else {
            link = &state->next;
        }
    }
    if (has_blocked_job)
        wake_all_workers(queue);
    pthread_mutex_unlock(&queue->lock);
    for (struct job_state *next; cancelled; cancelled = next) {
        next = cancelled->next;
        job_state_is_stopped(cancelled);
        job_state_finish(cancelled);
    }
}

void queue_close(struct job_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->is_closing = true;
    wake_all_workers(queue);
    pthread_mutex_unlock(&queue->lock);
}

void queue_record_allocation_attempt(struct job_queue *queue, struct job_state *state)
{
    pthread_mutex_lock(&queue->lock);
    state->observed_release_count = queue->release_count;
    pthread_mutex_unlock(&queue->lock);
}

bool queue_begin_memory_wait(struct job_queue *queue, struct job_state *state)
{
    pthread_mutex_lock(&queue->lock);
    state->waits_for_memory =
        queue->memory_holder_count || state->observed_release_count != queue->release_count;
    if (state->waits_for_memory &&
        (!queue->starved_job || has_higher_priority(state, queue->starved_job)))
        queue->starved_job = state;
    pthread_mutex_unlock(&queue->lock);
    return state->waits_for_memory;
}

void queue_end_memory_wait(struct job_queue *queue, struct job_state *state)
{
    pthread_mutex_lock(&queue->lock);
    state->waits_for_memory = false;
    if (queue->starved_job == state) {
        queue->starved_job = nullptr;
        wake_all_workers(queue);
    }
    pthread_mutex_unlock(&queue->lock);
}

void queue_update_memory_holders(struct job_queue *queue, bool is_acquired)
{
    pthread_mutex_lock(&queue->lock);
    queue->memory_holder_count += is_acquired ? 1 : -1;
    queue->release_count += !is_acquired;
    for (const struct job_state *state = queue->first; state && !is_acquired; state = state->next) {
        if (state->waits_for_memory) {
            wake_all_workers(queue);
            break;
        }
    }
    pthread_mutex_unlock(&queue->lock);
}
