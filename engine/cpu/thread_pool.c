#include "engine/cpu/thread_pool.h"

#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "engine/cpu/device.h"
#include "engine/cpu/prefault.h"
#include "engine/graph/index_checks.h"
#include "engine/host_memory_pool.h"

/* Waking a thread takes tens of microseconds, so an idle thread spins this long before it sleeps.
 */
constexpr int64_t SPIN_NS = 150000;
constexpr int64_t SMALL_JOB_NS = 200000;
constexpr int64_t SCRATCH_BYTES = CPU_SCRATCH_BYTES + CPU_SPARE_BYTES;
enum { MAX_RANGES = 16, CACHE_LINE_BYTES = 64 };

/* Each thread starts on its own range of a stage's tasks, whose data is likely still in its cache,
 * and then steals from the other ranges. */
struct task_range {
    alignas(CACHE_LINE_BYTES) _Atomic int64_t next;
    int64_t end;
};

/* A job's progress, protected by the pool's lock. Threads that execute its tasks may read
 * `bound_stage` without the lock. */
struct active_job {
    TAILQ_ENTRY(active_job) link;
    struct job *job;
    int64_t stage_index, started_ns;
    struct bound_stage bound_stage;
    int thread_count;    /* threads executing this stage's tasks */
    bool is_drained;     /* every task of this stage has been claimed */
    bool is_prefaulting; /* the current stage precedes `stage_index`; see prefault.h */
    bool has_caller, is_complete;
    int range_count;
    struct task_range ranges[MAX_RANGES];
};

struct worker {
    struct thread_pool *pool;
    int index;
    int cpu; /* the CPU that it is pinned to, or -1 */
    pthread_t thread;
    pthread_cond_t wake_cond;
    bool is_asleep;
    bool is_suspended; /* while a calling thread replaces it, which keeps the thread limit */
    void *scratch;
};

struct thread_pool {
    pthread_mutex_t lock;
    pthread_cond_t caller_cond;
    TAILQ_HEAD(, active_job) active_jobs;
    int worker_count, started_count, caller_count;
    bool is_closing;
    /* Incremented whenever threads should select a job again. */
    _Atomic int64_t epoch;
    /* Scratch memory for one calling thread at a time, which spares its jobs page faults and the
     * memory budget. */
    void *caller_scratch;
    atomic_bool is_caller_scratch_used;
    struct worker workers[];
};

static void pause_cpu(void)
{
#ifdef __x86_64__
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Spins before it blocks, since the lock is held for far less time than a sleep takes. */
static void lock_pool(struct thread_pool *pool)
{
    for (int attempt = 0; attempt < 256; attempt++) {
        if (!pthread_mutex_trylock(&pool->lock))
            return;
        pause_cpu();
    }
    pthread_mutex_lock(&pool->lock);
}

/* Releases the lock and spins until the epoch changes, for at most SPIN_NS. Returns with the lock
 * held, and returns whether the epoch changed. */
static bool spin_for_change(struct thread_pool *pool)
{
    int64_t epoch = pool->epoch, deadline_ns = clock_get_ns() + SPIN_NS;
    pthread_mutex_unlock(&pool->lock);
    for (int iteration = 1; pool->epoch == epoch; iteration++) {
        pause_cpu();
        if (iteration % 64)
            continue;
        if (clock_get_ns() > deadline_ns)
            break;
        sched_yield();
    }
    lock_pool(pool);
    return pool->epoch != epoch;
}

/* Returns the worker that the calling thread should replace, preferably the one pinned to its core,
 * or NULL if all are suspended. */
static struct worker *find_worker_to_suspend(struct thread_pool *pool)
{
    struct worker *suspended = nullptr;
    for (int i = 0, cpu = sched_getcpu();
         i < pool->worker_count && !(suspended && suspended->cpu == cpu); i++)
        if (!pool->workers[i].is_suspended)
            suspended = &pool->workers[i];
    return suspended;
}

/* Increments the epoch, and wakes as many workers as the active jobs can use, and all calling
 * threads. The lock must be held. */
static void notify_threads(struct thread_pool *pool)
{
    int64_t needed_count = 0;
    const struct active_job *active;
    TAILQ_FOREACH (active, &pool->active_jobs, link) {
        needed_count += active->is_drained ? active->thread_count - active->has_caller
                                           : active->bound_stage.task_count - active->has_caller;
        if (needed_count >= pool->worker_count + pool->caller_count)
            break;
    }
    pool->epoch++;
    for (int i = 0; i < pool->worker_count; i++)
        needed_count -= !pool->workers[i].is_asleep && !pool->workers[i].is_suspended;
    for (int i = 0; i < pool->worker_count && needed_count > 0; i++) {
        struct worker *worker = &pool->workers[i];
        if (worker->is_asleep && !worker->is_suspended) {
            worker->is_asleep = false;
            pthread_cond_signal(&worker->wake_cond);
            needed_count--;
        }
    }
    if (pool->caller_count)
        pthread_cond_broadcast(&pool->caller_cond);
}

static int64_t count_stages(const struct job *job)
{
    return job->plan->stage_count[PHASE_PREPARE] + job->plan->stage_count[PHASE_RUN];
}

static void start_stage(struct thread_pool *pool, struct active_job *active)
{
    if (!active->is_prefaulting)
        plan_bind_stage(active->job->plan, active->stage_index, active->job->buffer,
                        &active->bound_stage);
    active->is_drained = false;
    active->range_count =
        (int)min64(min64(pool->worker_count, MAX_RANGES), active->bound_stage.task_count);
    for (int i = 0; i < active->range_count; i++) {
        atomic_store_explicit(
            &active->ranges[i].next,
            get_task_begin(i, active->range_count, active->bound_stage.task_count),
            memory_order_relaxed);
        active->ranges[i].end =
            get_task_begin(i + 1, active->range_count, active->bound_stage.task_count);
    }
}

/* Claims and runs tasks of the current stage. Enters `meter`, which the caller must leave.
 * Returns false if it stopped early because the epoch changed. */
static bool run_tasks(struct thread_pool *pool, struct active_job *active, int worker_index,
                      void *scratch, int64_t epoch, struct stream_stats *meter)
{
    int64_t start_ns = clock_get_ns();
    stream_stats_set_expected_step(meter, plan_get_cost_ns(active->job->plan) * pool->worker_count /
                                              (double)active->bound_stage.task_count);
    stream_stats_begin_work(meter, start_ns);
    for (int i = 0; i < active->range_count; i++) {
        struct task_range *range = &active->ranges[(worker_index + i) % active->range_count];
        while (range->next < range->end) {
            if (pool->epoch != epoch)
                return false;
            int64_t task = range->next++;
            if (task >= range->end)
                break;
            active->bound_stage.run(&active->bound_stage, task, scratch);
            int64_t now_ns = clock_get_ns();
            active->job->used_ns += now_ns - start_ns;
            stream_stats_record_step(meter, &active->job->label, start_ns, now_ns);
            start_ns = now_ns;
        }
    }
    return true;
}

static void finish_job(struct active_job *active)
{
    struct job *job = active->job;
    job->queue_ns = active->started_ns - job->submitted_ns - job->copy_ns;
    job->kernel_ns = clock_get_ns() - active->started_ns;
    if (active->stage_index < count_stages(job))
        error_set(&job->error, CONVD_CANCELLED, "the job was cancelled");
    job_report_index_fault(job);
    job_finish(job);
}

/* Runs tasks of the current stage. The lock must be held, and is released meanwhile. The last
 * thread to leave a stage advances the job. Returns true if this call finished the job. */
static bool work_on_stage(struct thread_pool *pool, struct active_job *active, int worker_index,
                          void *scratch, bool is_caller)
{
    if (!active->started_ns)
        active->started_ns = clock_get_ns();
    int64_t epoch = pool->epoch;
    if (!active->job->cancelled) {
        active->thread_count++;
        pthread_mutex_unlock(&pool->lock);
        struct stream_stats *meter =
            &active->job->plan->device->stream_stats[is_caller ? pool->worker_count : worker_index];
        bool is_drained = run_tasks(pool, active, worker_index, scratch, epoch, meter);
        stream_stats_end_work(meter);
        lock_pool(pool);
        active->thread_count--;
        active->is_drained |= is_drained;
    }
    bool cancelled = active->job->cancelled;
    if (active->thread_count || !(active->is_drained || cancelled))
        return false;

    active->stage_index += active->is_drained && !active->is_prefaulting;
    active->is_prefaulting = false;
    active->is_complete = cancelled || active->stage_index == count_stages(active->job);
    if (active->is_complete)
        TAILQ_REMOVE(&pool->active_jobs, active, link);
    else
        start_stage(pool, active);
    notify_threads(pool);
    if (!active->is_complete || active->has_caller)
        return false;
    pthread_mutex_unlock(&pool->lock);
    finish_job(active);
    free(active);
    lock_pool(pool);
    return true;
}

static bool needs_thread(const struct active_job *active)
{
    return active->job->cancelled ? !active->thread_count : !active->is_drained;
}

static bool is_small_job(const struct active_job *active)
{
    return active->job->plan->cost_ns[PHASE_RUN] < SMALL_JOB_NS;
}

/* Returns the job that a free thread should work on, or NULL. Small jobs run concurrently on one
 * thread each, because sharing one among threads costs more than it saves. */
static struct active_job *select_job(struct thread_pool *pool)
{
    struct active_job *active, *best = nullptr, *best_idle = nullptr;
    TAILQ_FOREACH (active, &pool->active_jobs, link) {
        if (!needs_thread(active))
            continue;
        if (active->job->cancelled)
            return active;
        if (!best || active->job->schedule_key < best->job->schedule_key)
            best = active;
        if (!active->thread_count && is_small_job(active) &&
            (!best_idle || active->job->schedule_key < best_idle->job->schedule_key))
            best_idle = active;
    }
    return best_idle && is_small_job(best) ? best_idle : best;
}

/* Returns whether a job with a lower scheduling key than `selected` is about to start its next
 * stage. If threads took other work between its stages, that job would get only half of the time
 * that its key entitles it to. */
static bool has_imminent_preferred_job(struct thread_pool *pool, const struct active_job *selected)
{
    const struct active_job *active;
    TAILQ_FOREACH (active, &pool->active_jobs, link)
        if (active->is_drained && active->job->schedule_key < selected->job->schedule_key &&
            active->bound_stage.task_count > 1 &&
            active->stage_index + 1 < count_stages(active->job) &&
            !(is_small_job(active) && is_small_job(selected)))
            return true;
    return false;
}

static void *run_worker(void *argument)
{
    struct worker *worker = argument;
    struct thread_pool *pool = worker->pool;
    lock_pool(pool);
    bool has_finished_job = false, may_spin = true;
    while (!pool->is_closing) {
        struct active_job *active = worker->is_suspended ? nullptr : select_job(pool);
        if (active && may_spin && has_imminent_preferred_job(pool, active)) {
            may_spin = spin_for_change(pool);
            continue;
        }
        may_spin = true;
        if (active) {
            has_finished_job = work_on_stage(pool, active, worker->index, worker->scratch, false);
            continue;
        }
        /* After finishing a job, sleep at once to free the core for the thread that waits for it.
         */
        if (!worker->is_suspended && !has_finished_job && spin_for_change(pool))
            continue;
        for (worker->is_asleep = true; worker->is_asleep && !pool->is_closing;)
            pthread_cond_wait(&worker->wake_cond, &pool->lock);
    }
    pthread_mutex_unlock(&pool->lock);
    return nullptr;
}

/* Initializes `active` for `job` and appends it to the active jobs. Returns with the lock held. */
static void enqueue_job(struct thread_pool *pool, struct active_job *active, struct job *job,
                        bool has_caller)
{
    active->job = job;
    active->stage_index = job->first_stage;
    active->started_ns = 0;
    active->thread_count = 0;
    active->has_caller = has_caller;
    active->is_complete = false;
    active->is_prefaulting = prefault_bind_stage(job, &active->bound_stage);
    start_stage(pool, active);
    lock_pool(pool);
    TAILQ_INSERT_TAIL(&pool->active_jobs, active, link);
}

static void fail_out_of_memory(struct job *job)
{
    error_set(&job->error, CONVD_OUT_OF_MEMORY,
              "cannot start the job: out of memory for its state or scratch memory");
    job_finish(job);
}

void thread_pool_submit(struct thread_pool *pool, struct job *job)
{
    struct active_job *active = aligned_alloc(CACHE_LINE_BYTES, sizeof *active);
    if (!active) {
        fail_out_of_memory(job);
        return;
    }
    enqueue_job(pool, active, job, false);
    notify_threads(pool);
    pthread_mutex_unlock(&pool->lock);
}

void thread_pool_run(struct thread_pool *pool, struct job *job)
{
    struct device *device = job->plan->device;
    void *scratch = atomic_exchange(&pool->is_caller_scratch_used, true)
                        ? device->ops->allocate(device, SCRATCH_BYTES)
                        : pool->caller_scratch;
    if (!scratch) {
        fail_out_of_memory(job);
        return;
    }
    struct active_job active;
    enqueue_job(pool, &active, job, true);
    struct worker *suspended = find_worker_to_suspend(pool);
    if (suspended)
        suspended->is_suspended = true;
    pool->caller_count++;
    notify_threads(pool);
    while (!active.is_complete) {
        if (needs_thread(&active))
            work_on_stage(pool, &active, suspended ? suspended->index : 0, scratch, true);
        else if (!spin_for_change(pool))
            pthread_cond_wait(&pool->caller_cond, &pool->lock);
    }
    pool->caller_count--;
    if (suspended)
        suspended->is_suspended = false;
    if (!TAILQ_EMPTY(&pool->active_jobs))
        notify_threads(pool);
    pthread_mutex_unlock(&pool->lock);
    if (scratch == pool->caller_scratch)
        pool->is_caller_scratch_used = false;
    else
        device->ops->release(device, scratch, SCRATCH_BYTES);
    finish_job(&active);
}

void thread_pool_reschedule(struct thread_pool *pool)
{
    pool->epoch++;
}

static bool start_worker(struct thread_pool *pool, struct worker *worker)
{
    *worker = (struct worker){.pool = pool,
                              .index = pool->started_count,
                              .cpu = -1,
                              .wake_cond = PTHREAD_COND_INITIALIZER,
                              .scratch = memory_allocate_unpooled(SCRATCH_BYTES)};
    if (worker->scratch && !pthread_create(&worker->thread, nullptr, run_worker, worker))
        return true;
    free(worker->scratch);
    return false;
}

/* Pins each worker to a core if there are as many workers as allowed cores. Otherwise the kernel
 * often wakes a worker on the waking thread's core and leaves both there. */
static void pin_workers_if_one_per_core(struct thread_pool *pool)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) || CPU_COUNT(&allowed) != pool->worker_count)
        return;
    struct worker *worker = pool->workers;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed))
            continue;
        cpu_set_t single_cpu;
        CPU_ZERO(&single_cpu);
        CPU_SET(cpu, &single_cpu);
        if (!pthread_setaffinity_np(worker->thread, sizeof single_cpu, &single_cpu))
            worker->cpu = cpu;
        worker++;
    }
}

struct thread_pool *thread_pool_create(int worker_count)
{
    struct thread_pool *pool = malloc(sizeof *pool + (size_t)worker_count * sizeof *pool->workers);
    if (!pool)
        return nullptr;
    *pool = (struct thread_pool){.lock = PTHREAD_MUTEX_INITIALIZER,
                                 .caller_cond = PTHREAD_COND_INITIALIZER,
                                 .worker_count = worker_count,
                                 .caller_scratch = memory_allocate_unpooled(SCRATCH_BYTES)};
    TAILQ_INIT(&pool->active_jobs);

    /* Workers block all signals, which belong to the event loop's thread. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    while (pool->started_count < worker_count &&
           start_worker(pool, &pool->workers[pool->started_count]))
        pool->started_count++;
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
    if (pool->started_count == worker_count && pool->caller_scratch) {
        pin_workers_if_one_per_core(pool);
        return pool;
    }
    thread_pool_destroy(pool);
    return nullptr;
}

void thread_pool_destroy(struct thread_pool *pool)
{
    lock_pool(pool);
    pool->is_closing = true;
    pool->epoch++;
    for (int i = 0; i < pool->started_count; i++)
        pthread_cond_signal(&pool->workers[i].wake_cond);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < pool->started_count; i++) {
        pthread_join(pool->workers[i].thread, nullptr);
        free(pool->workers[i].scratch);
    }
    free(pool->caller_scratch);
    free(pool);
}
