#include "engine/gpu/execution/worker.h"

#include <sched.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>

#include "engine/gpu/device_internal.h"
#include "engine/gpu/execution/slice.h"

/* Waking from a sleep takes as long as a small job, so a worker first spins. It spins through a
 * whole slice only if no other worker has a job, since the GPU is then idle until it notices. */
constexpr int SHARED_SPIN_NS = 100000;
constexpr double EXCLUSIVE_SPIN_NS = 2 * SLICE_NS;
constexpr int POLL_INTERVAL_NS = 30000;
constexpr int TIMER_SLACK_NS = 5000;

bool worker_check_status(struct worker *worker, int code, const char *operation_name)
{
    return gpu_check_status(worker->gpu, code, operation_name, &worker->error);
}

bool worker_record_event(struct worker *worker, int event)
{
    struct gpu *gpu = worker->gpu;
    return worker_check_status(
        worker,
        gpu->runtime->event_record(gpu->driver_context, worker->stream, worker->events[event]),
        "recording an event");
}

bool worker_poll_event(struct worker *worker, int event)
{
    struct gpu *gpu = worker->gpu;
    int64_t start_ns = clock_get_ns();
    bool is_complete = false;
    int code;
    while (!(code = gpu->runtime->event_query(gpu->driver_context, worker->events[event],
                                              &is_complete)) &&
           !is_complete) {
        double spin_ns = gpu->busy_worker_count > 1 ? SHARED_SPIN_NS : EXCLUSIVE_SPIN_NS;
        if ((double)(clock_get_ns() - start_ns) < spin_ns)
            sched_yield();
        else
            nanosleep(&(struct timespec){.tv_nsec = POLL_INTERVAL_NS}, nullptr);
    }
    return worker_check_status(worker, code, "running a job");
}

bool worker_poll_stream(struct worker *worker)
{
    return worker_record_event(worker, EVENT_COMPLETED) &&
           worker_poll_event(worker, EVENT_COMPLETED);
}

void worker_begin(struct worker *worker)
{
    worker->error.code = CONVD_OK;
    worker->staged_bytes = 0;
    worker->split_counters = worker->default_split_counters;
}

void worker_synchronize(struct worker *worker)
{
    struct gpu *gpu = worker->gpu;
    worker_check_status(worker,
                        gpu->runtime->stream_synchronize(gpu->driver_context, worker->stream),
                        "running a job");
}

bool worker_enqueue_tasks(struct worker *worker, const struct plan *plan, void *const *buffers,
                          struct plan_position *position)
{
    worker->enqueued_ns = 0;
    while (plan_has_tasks_at(plan, *position) && worker->enqueued_ns < SLICE_NS &&
           !worker->error.code) {
        struct bound_stage stage;
        plan_bind_stage(plan, position->stage, buffers, &stage);
        stage.run(&stage, position->task, worker);
        if (++position->task == stage.task_count)
            *position = (struct plan_position){.stage = position->stage + 1};
    }
    return !worker->error.code;
}

/* Runs slices of `state` until it finishes, is preempted or must wait for memory. Returns whether
 * it has finished. */
static bool advance_job(struct worker *worker, struct job_state *state)
{
    struct job *job = state->job;
    if (job_state_is_stopped(state))
        return true;
    if (!state->holds_memory) {
        enum admission admission = job_state_admit(state);
        if (admission != ADMISSION_GRANTED)
            return admission == ADMISSION_REJECTED;
        if (!state->first_item)
            job->queue_ns = clock_get_ns() - job->submitted_ns;
    }
    do {
        slice_run(worker, state);
        if (!job->error.code && !plan_has_tasks_at(state->work->plan, state->position))
            return !job_state_advance_partition(state);
        if (job_state_is_stopped(state))
            return true;
    } while (!queue_should_preempt(&worker->gpu->queue, state));
    return false;
}

static void *run_worker(void *argument)
{
    struct worker *worker = argument;
    struct gpu *gpu = worker->gpu;
    prctl(PR_SET_TIMERSLACK, TIMER_SLACK_NS);
    for (struct job_state *state; (state = queue_pop(&gpu->queue, worker->is_urgent));) {
        gpu->busy_worker_count++;
        bool is_finished = advance_job(worker, state);
        gpu->busy_worker_count--;
        queue_record_job_stopped(&gpu->queue, state);
        if (is_finished)
            job_state_finish(state);
        else
            queue_push(&gpu->queue, state);
    }
    return nullptr;
}

bool worker_open(struct worker *worker, struct gpu *gpu, bool is_urgent, struct error *error)
{
    const struct gpu_runtime *runtime = gpu->runtime;
    *worker = (struct worker){.gpu = gpu, .is_urgent = is_urgent};
    int code = runtime->allocate_pinned(gpu->driver_context, 2 * gpu->properties.staging_bytes,
                                        (void **)&worker->staging);
    if (!code)
        code = runtime->stream_create(gpu->driver_context, is_urgent, &worker->stream);
    for (int i = 0; i < WORKER_EVENT_COUNT && !code; i++)
        code = runtime->event_create(gpu->driver_context, i <= EVENT_KERNELS_ENDED,
                                     &worker->events[i]);
    if (!code)
        code = runtime->allocate(gpu->driver_context, SPLIT_COUNTER_BYTES,
                                 (void **)&worker->default_split_counters);
    if (!code)
        code = runtime->fill(gpu->driver_context, worker->stream, worker->default_split_counters, 0,
                             SPLIT_COUNTER_BYTES);
    if (!code)
        code = runtime->stream_synchronize(gpu->driver_context, worker->stream);
    return gpu_check_status(gpu, code, "creating its streams", error);
}

bool worker_start(struct worker *worker, struct error *error)
{
    int status = pthread_create(&worker->thread, nullptr, run_worker, worker);
    worker->has_thread = !status;
    if (status)
        return !error_set(error, CONVD_OUT_OF_MEMORY, "failed to create a worker thread for %s: %s",
                          worker->gpu->device.name, strerror(status));
    pthread_setname_np(worker->thread, "convd-gpu");
    return true;
}

void worker_close(struct worker *worker)
{
    struct gpu *gpu = worker->gpu;
    if (!gpu)
        return;
    if (worker->has_thread)
        pthread_join(worker->thread, nullptr);
    gpu->runtime->set_current(gpu->driver_context);
    for (int i = 0; i < GPU_MAX_LIBRARIES; i++)
        if (worker->sessions[i])
            gpu->vendors[i].library->close(worker->sessions[i]);
    for (int i = 0; i < WORKER_EVENT_COUNT && worker->events[i]; i++)
        gpu->runtime->event_destroy(gpu->driver_context, worker->events[i]);
    if (worker->stream)
        gpu->runtime->stream_destroy(gpu->driver_context, worker->stream);
    if (worker->default_split_counters)
        gpu->runtime->free(gpu->driver_context, worker->default_split_counters);
    if (worker->staging)
        gpu->runtime->free_pinned(gpu->driver_context, worker->staging);
}
