/* Tests the determinism, ordering and cancellation of jobs that share the CPU thread pool. */
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/c/assertions.h"
#include "tests/support/c/problem_generator.h"
#include "tests/support/c/test_case.h"

struct tracked_job {
    struct job job;
    struct test_case test_case;
    sem_t completed;
    int completion_index; /* among all completed jobs */
};

static atomic_int completed_count;
static sem_t gate;

static void record_completion(struct job *job)
{
    struct tracked_job *tracked = (struct tracked_job *)job;
    tracked->completion_index = completed_count++;
    sem_post(&tracked->completed);
}

/* Blocks the pool's thread until `gate` is posted, so that a test can queue jobs behind it. */
static void block_worker(struct job *job)
{
    record_completion(job);
    sem_wait(&gate);
}

static void prepare_job(struct tracked_job *tracked, const struct layer_spec *layer,
                        struct device *device, const struct plan_options *options)
{
    test_case_create(&tracked->test_case, layer, device);
    test_case_make_job(&tracked->test_case, test_case_plan(&tracked->test_case, device, options),
                       &tracked->job);
    tracked->job.on_finish = record_completion;
    sem_init(&tracked->completed, 0, 0);
}

static enum convd_error wait_for_job(struct tracked_job *tracked)
{
    sem_wait(&tracked->completed);
    return tracked->job.error.code;
}

static void destroy_job(struct tracked_job *tracked)
{
    REQUIRE(sem_trywait(&tracked->completed) != 0); /* it completed only once */
    sem_destroy(&tracked->completed);
    plan_release(tracked->job.plan);
    test_case_destroy(&tracked->test_case);
}

static const struct guarded_buffer *get_output_buffer(const struct tracked_job *tracked)
{
    return &tracked->test_case.operand[SLOT_OUT].memory;
}

static void close_idle_device(struct device *device)
{
    REQUIRE(device->backlog_ns == 0 && device->ops->get_usage(device).used_bytes == 0);
    device_close(device);
}

static void test_jobs_run_by_schedule_key_then_age(void)
{
    enum { JOB_COUNT = 6, PROMOTED = 4, CANCELLED = 5 };
    static const int64_t schedule_keys[JOB_COUNT] = {7, 3, 7, -2, 9, 0};
    static const int expected_order[JOB_COUNT - 1] = {3, 2, 4, 1, 0};
    struct device *device = open_cpu(1);
    struct layer_spec layer = layer_make_square(1, 16, 12, 3);
    struct tracked_job first, jobs[JOB_COUNT];
    prepare_job(&first, &layer, device, nullptr);
    for (int i = 0; i < JOB_COUNT; i++)
        prepare_job(&jobs[i], &layer, device, nullptr);
    first.job.on_finish = block_worker;
    job_submit(&first.job);
    REQUIRE(wait_for_job(&first) == CONVD_OK);

    for (int i = 0; i < JOB_COUNT; i++) {
        jobs[i].job.schedule_key = schedule_keys[i];
        job_submit(&jobs[i].job);
    }
    job_set_schedule_key(&jobs[PROMOTED].job, -5);
    job_cancel(&jobs[CANCELLED].job);
    sem_post(&gate);
    for (int i = 0; i < JOB_COUNT; i++)
        REQUIRE(wait_for_job(&jobs[i]) == (i == CANCELLED ? CONVD_CANCELLED : CONVD_OK));
    for (int i = 0; i < CANCELLED; i++)
        for (int other = 0; other < i; other++)
            REQUIRE((jobs[i].completion_index < jobs[other].completion_index) ==
                    (expected_order[i] < expected_order[other]));
    REQUIRE(is_poison(get_output_buffer(&jobs[CANCELLED])->data,
                      get_output_buffer(&jobs[CANCELLED])->bytes));

    for (int i = 0; i < JOB_COUNT; i++)
        destroy_job(&jobs[i]);
    destroy_job(&first);
    close_idle_device(device);
}

static void test_long_job_is_preempted_and_cancelled(int thread_count)
{
    struct device *device = open_cpu(thread_count);
    /* Tens of billions of naive multiply-adds, which would take minutes to finish. */
    struct layer_spec long_layer = layer_make_square(1, 32, 200, 31),
                      short_layer = layer_make_square(1, 16, 12, 3);
    struct tracked_job long_job, short_job;
    prepare_job(&long_job, &long_layer, device, &(struct plan_options){.forced = "naive"});
    prepare_job(&short_job, &short_layer, device, nullptr);
    long_job.job.schedule_key = 1;
    job_submit(&long_job.job);
    while (!long_job.job.used_ns)
        usleep(200);

    job_submit(&short_job.job);
    REQUIRE(wait_for_job(&short_job) == CONVD_OK);
    job_cancel(&long_job.job);
    REQUIRE(wait_for_job(&long_job) == CONVD_CANCELLED);
    /* A write from now on would crash. */
    guarded_buffer_set_writable(get_output_buffer(&long_job), false);
    test_case_run(&short_job.test_case, short_job.job.plan);
    destroy_job(&long_job);
    destroy_job(&short_job);
    close_idle_device(device);
}

/* Checks that cancelling a first run at any time leaves no partly packed weights in the tensor's
 * cache. */
static void test_cancellation_caches_no_partial_packing(void)
{
    struct device *device = open_cpu(2);
    struct layer_spec layer = layer_make_square(1, 96, 4, 3);
    layer.resident = true;
    struct tracked_job tracked;
    prepare_job(&tracked, &layer, device, nullptr);
    struct plan *plan = tracked.job.plan;
    REQUIRE(plan->packed_bytes > 0);
    const struct guarded_buffer *out = get_output_buffer(&tracked);
    test_case_run(&tracked.test_case, plan);
    void *expected = memcpy(allocate_zeroed(out->bytes, 1), out->data, out->bytes);

    for (int delay_us = 0; delay_us < 200; delay_us += 10) {
        test_case_upload(&tracked.test_case, device);
        /* Prevents reuse of a buffer that still holds the previous run's packed weights. */
        device->ops->trim(device);
        test_case_make_job(&tracked.test_case, plan, &tracked.job);
        tracked.job.on_finish = record_completion;
        job_submit(&tracked.job);
        for (int64_t end_ns = clock_get_ns() + delay_us * 1000; clock_get_ns() < end_ns;)
            continue;
        job_cancel(&tracked.job);
        enum convd_error status = wait_for_job(&tracked);
        REQUIRE(status == CONVD_OK || status == CONVD_CANCELLED);
        test_case_run(&tracked.test_case, plan);
        REQUIRE(memcmp(expected, out->data, out->bytes) == 0);
    }
    free(expected);
    destroy_job(&tracked);
    close_idle_device(device);
}

static void test_results_are_bitwise_equal_under_load(int thread_count)
{
    enum { JOB_COUNT = 24, ROUND_COUNT = 3 };
    static struct tracked_job jobs[JOB_COUNT];
    struct device *device = open_cpu(thread_count);
    struct random random = {thread_count};
    void *expected[JOB_COUNT];
    for (int i = 0; i < JOB_COUNT; i++) {
        struct layer_spec layer = generate_indexed_layer(thread_count, i, 2e7);
        prepare_job(&jobs[i], &layer, device, nullptr);
        test_case_run(&jobs[i].test_case, jobs[i].job.plan);
        const struct guarded_buffer *out = get_output_buffer(&jobs[i]);
        expected[i] = memcpy(allocate_zeroed(out->bytes, 1), out->data, out->bytes);
        test_case_upload(&jobs[i].test_case, device);
    }
    for (int round = 0; round < ROUND_COUNT; round++) {
        for (int i = 0; i < JOB_COUNT; i++) {
            REQUIRE(operand_poison(&jobs[i].test_case.operand[SLOT_OUT]));
            test_case_make_job(&jobs[i].test_case, jobs[i].job.plan, &jobs[i].job);
            jobs[i].job.on_finish = record_completion;
            jobs[i].job.schedule_key = random_between(&random, 0, 3);
        }
        for (int i = 0; i < JOB_COUNT; i++) {
            if (random_one_in(&random, 4)) {
                job_run(&jobs[i].job);
                record_completion(&jobs[i].job);
            } else {
                job_submit(&jobs[i].job);
                job_set_schedule_key(&jobs[i].job, random_between(&random, -3, 3));
            }
        }
        for (int i = 0; i < JOB_COUNT; i++) {
            generate_indexed_layer(thread_count, i, 2e7);
            REQUIRE(wait_for_job(&jobs[i]) == CONVD_OK);
            REQUIRE(memcmp(expected[i], get_output_buffer(&jobs[i])->data,
                           get_output_buffer(&jobs[i])->bytes) == 0);
        }
    }
    for (int i = 0; i < JOB_COUNT; i++) {
        free(expected[i]);
        destroy_job(&jobs[i]);
    }
    close_idle_device(device);
}

int main(void)
{
    sem_init(&gate, 0, 0);
    test_jobs_run_by_schedule_key_then_age();
    test_long_job_is_preempted_and_cancelled(1);
    test_long_job_is_preempted_and_cancelled(3);
    test_cancellation_caches_no_partial_packing();
    test_results_are_bitwise_equal_under_load(1);
    test_results_are_bitwise_equal_under_load(2);
    test_results_are_bitwise_equal_under_load(5);
    return 0;
}
