/* Tests memory management, scheduling and copies in the GPU layer. A paused emulator blocks its
 * workers in their first kernel, which fixes the order of events without any timing. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "engine/gpu/backends/emulator/device.h"
#include "engine/gpu/device_internal.h"
#include "tests/engine/gpu/fixture.h"

static struct layer_spec make_small_layer(void)
{
    return make_layer(OPERATION_MATMUL, SHAPE(8, 8), SHAPE(8, 8));
}

/* Returns a layer that runs for many time slices, and needs 72 KiB for each batch item. */
static struct layer_spec make_long_layer(int64_t batch_size)
{
    struct layer_spec layer =
        make_layer(OPERATION_CONV, SHAPE(batch_size, 4, 48, 48), SHAPE(4, 4, 1, 1));
    layer.bias = true;
    return layer;
}

static int64_t count_memory_holders(struct device *device)
{
    struct job_queue *queue = &get_gpu(device)->queue;
    pthread_mutex_lock(&queue->lock);
    int64_t count = queue->memory_holder_count;
    pthread_mutex_unlock(&queue->lock);
    return count;
}

static void wait_for_memory_holders(struct device *device, int64_t count)
{
    while (count_memory_holders(device) != count)
        usleep(200);
}

static void occupy_normal_workers(struct device *device, struct job_fixture **fixtures,
                                  int64_t rank)
{
    configure_emulator(device, "paused=1");
    for (int i = 0; i < NORMAL_WORKER_COUNT; i++) {
        fixtures[i] = fixture_create(device, make_long_layer(16), "naive");
        fixture_submit(fixtures[i], rank, false);
    }
    wait_for_memory_holders(device, NORMAL_WORKER_COUNT);
}

static void verify_and_destroy_all(struct job_fixture **fixtures, int count)
{
    for (int i = 0; i < count; i++) {
        fixture_wait_and_verify(fixtures[i]);
        fixture_destroy(fixtures[i]);
    }
}

static void test_pool_is_reused_capped_and_trimmed(void)
{
    struct device *device = open_emulator("memory_mib=1");
    struct job_fixture *fixture =
        fixture_create(device, make_long_layer(2), "convert(tiled-narrow)");
    fixture_run_and_verify(fixture);
    REQUIRE(fixture->job.kernel_ns > 0 &&
            fixture->job.used_ns == fixture->job.kernel_ns + fixture->job.copy_ns);
    configure_emulator(device, "refuse_allocations=1");
    fixture_run_and_verify(fixture);
    configure_emulator(device, "refuse_allocations=0");
    REQUIRE(device->ops->get_usage(device).pooled_bytes > 0);

    REQUIRE(!device->ops->allocate(device, device->memory_bytes + 1));
    void *large_block = device->ops->allocate(device, 800 << 10);
    struct device_usage usage = device->ops->get_usage(device);
    REQUIRE(large_block && usage.used_bytes + usage.pooled_bytes <= device->memory_bytes);
    REQUIRE(!device->ops->allocate(device, 200 << 10));
    device->ops->release(device, large_block, 800 << 10);
    device->ops->trim(device);
    REQUIRE(device->ops->get_usage(device).pooled_bytes == 0);
    fixture_destroy(fixture);
    close_emulator(device);
}

static void test_jobs_wait_for_memory(void)
{
    struct device *device = open_emulator("memory_mib=1,paused=1");
    struct job_fixture *fixtures[5];
    for (int i = 0; i < COUNT_OF(fixtures); i++) {
        fixtures[i] = fixture_create(device, make_long_layer(8), "naive");
        fixture_submit(fixtures[i], 0, false);
        wait_for_memory_holders(device, 1);
    }
    job_cancel(&fixtures[4]->job);
    REQUIRE(fixture_wait(fixtures[4]) == CONVD_CANCELLED);
    fixture_destroy(fixtures[4]);
    configure_emulator(device, "paused=0");
    verify_and_destroy_all(fixtures, 4);
    close_emulator(device);
}

static bool has_starved_job(struct device *device)
{
    struct job_queue *queue = &get_gpu(device)->queue;
    pthread_mutex_lock(&queue->lock);
    bool is_starved = queue->starved_job;
    pthread_mutex_unlock(&queue->lock);
    return is_starved;
}

static void test_small_jobs_do_not_starve_large_job(void)
{
    struct device *device = open_emulator("memory_mib=1,paused=1");
    struct job_fixture *running = fixture_create(device, make_long_layer(8), "naive");
    struct job_fixture *large = fixture_create(device, make_long_layer(8), "naive");
    struct job_fixture *small = fixture_create(device, make_small_layer(), "");
    fixture_submit(running, 0, false);
    wait_for_memory_holders(device, 1);
    fixture_submit(large, 0, false);
    while (!has_starved_job(device))
        usleep(200);
    fixture_submit(small, 0, false);
    configure_emulator(device, "paused=0");
    fixture_wait_and_verify(small);
    REQUIRE(running->completion_ns &&
            small->job.submitted_ns + small->job.queue_ns >= running->completion_ns);
    verify_and_destroy_all((struct job_fixture *[]){running, large}, 2);
    fixture_destroy(small);
    close_emulator(device);
}

static void test_job_larger_than_memory_is_partitioned(void)
{
    struct layer_spec forward = make_long_layer(19), backward_filter = make_long_layer(19);
    forward.residual = forward.resident = true;
    backward_filter.operation = OPERATION_CONV_BACKWARD_FILTER;
    backward_filter.bias = false;
    struct layer_spec batch = make_layer(OPERATION_MATMUL, SHAPE(5, 9000, 3), SHAPE(5, 3, 3));
    batch.resident = true;
    const struct layer_spec layers[] = {forward, batch,
                                        make_layer(OPERATION_MATMUL, SHAPE(45001, 3), SHAPE(3, 3))};
    struct device *device = open_emulator("memory_mib=1");
    for (int i = 0; i < COUNT_OF(layers); i++) {
        struct job_fixture *fixture = fixture_create(device, layers[i], "naive");
        fixture_run_and_verify(fixture);
        fixture_destroy(fixture);
    }
    struct job_fixture *fixture = fixture_create(device, backward_filter, "");
    REQUIRE(fixture_run(fixture) == CONVD_OUT_OF_MEMORY);
    fixture_destroy(fixture);
    close_emulator(device);
}

static void test_higher_priority_job_preempts_between_slices(void)
{
    struct device *device = open_emulator("");
    struct job_fixture *fixtures[NORMAL_WORKER_COUNT];
    occupy_normal_workers(device, fixtures, 5);
    struct job_fixture *low_priority = fixture_create(device, make_small_layer(), "");
    struct job_fixture *high_priority = fixture_create(device, make_small_layer(), "");
    fixture_submit(low_priority, 9, false);
    fixture_submit(high_priority, 9, false);
    job_set_schedule_key(&high_priority->job, 1);
    for (int i = 0; i < NORMAL_WORKER_COUNT; i++)
        fixtures[i]->completes_after = high_priority;
    configure_emulator(device, "paused=0");
    fixture_wait_and_verify(high_priority);
    fixture_wait_and_verify(low_priority);

    int64_t first_completion_ns = INT64_MAX;
    for (int i = 0; i < NORMAL_WORKER_COUNT; i++) {
        fixture_wait_and_verify(fixtures[i]);
        first_completion_ns = min64(first_completion_ns, fixtures[i]->completion_ns);
        fixture_destroy(fixtures[i]);
    }
    REQUIRE(low_priority->job.submitted_ns + low_priority->job.queue_ns >= first_completion_ns);
    fixture_destroy(low_priority);
    fixture_destroy(high_priority);
    close_emulator(device);
}

static void test_urgent_job_uses_reserved_workers(void)
{
    struct device *device = open_emulator("");
    struct job_fixture *fixtures[NORMAL_WORKER_COUNT + 1];
    occupy_normal_workers(device, fixtures, 0);
    fixtures[NORMAL_WORKER_COUNT] = fixture_create(device, make_small_layer(), "");
    fixture_submit(fixtures[NORMAL_WORKER_COUNT], 9, true);
    wait_for_memory_holders(device, NORMAL_WORKER_COUNT + 1);
    configure_emulator(device, "paused=0");
    verify_and_destroy_all(fixtures, COUNT_OF(fixtures));
    close_emulator(device);
}

static void test_cancelled_jobs_do_not_write_output(void)
{
    struct device *device = open_emulator("");
    struct job_fixture *fixtures[NORMAL_WORKER_COUNT];
    occupy_normal_workers(device, fixtures, 0);
    struct job_fixture *queued = fixture_create(device, make_small_layer(), "");
    fixture_submit(queued, 0, false);
    job_cancel(&queued->job);
    REQUIRE(fixture_is_completed(queued) && fixture_wait(queued) == CONVD_CANCELLED);
    fixture_destroy(queued);

    job_cancel(&fixtures[0]->job);
    configure_emulator(device, "paused=0");
    REQUIRE(fixture_wait(fixtures[0]) == CONVD_CANCELLED);
    const struct guarded_buffer *out = &fixtures[0]->test_case.operand[SLOT_OUT].memory;
    REQUIRE(is_poison(out->data, out->bytes));
    fixture_destroy(fixtures[0]);
    verify_and_destroy_all(fixtures + 1, NORMAL_WORKER_COUNT - 1);
    close_emulator(device);
}

static int64_t count_calls(struct device *device, enum call_kind kind)
{
    return get_gpu(device)->driver_context->call_counts[kind];
}

static void test_arenas_are_pinned_once_or_staged(void)
{
    for (int is_refused = 0; is_refused <= 1; is_refused++) {
        struct device *devices[2];
        struct job_fixture *fixture = nullptr;
        for (int i = 0; i < 2; i++) {
            devices[i] = open_emulator(is_refused ? "refuse_pinning=1" : "");
            fixture = fixture ? fixture : fixture_create(devices[i], make_long_layer(3), "naive");
            for (int slot = SLOT_A; slot <= SLOT_OUT; slot += SLOT_OUT) {
                const struct guarded_buffer *arena = &fixture->test_case.operand[slot].memory;
                devices[i]->ops->register_host(devices[i], arena->data, arena->bytes);
            }
        }
        for (int i = 0; i < 2; i++) {
            plan_release(fixture->plan);
            fixture->plan = test_case_plan(&fixture->test_case, devices[i],
                                           &(struct plan_options){.forced = "naive"});
            fixture_run_and_verify(fixture);
            /* Each of the four operands takes one copy, unless it is staged in chunks. */
            REQUIRE((count_calls(devices[i], CALL_COPY) > 4) == is_refused);
            REQUIRE(count_calls(devices[i], CALL_PIN) == (i == 0 ? 2 : 0));
        }
        for (int i = 0; i < 2; i++) {
            for (int slot = SLOT_A; slot <= SLOT_OUT; slot += SLOT_OUT)
                devices[i]->ops->unregister_host(devices[i],
                                                 fixture->test_case.operand[slot].memory.data);
            fixture_run_and_verify(fixture);
        }
        fixture_destroy(fixture);
        close_emulator(devices[0]);
        close_emulator(devices[1]);
    }
}

static void test_tensors_are_copied_to_other_devices_once(void)
{
    struct device *devices[3] = {open_emulator("wave=32"), open_emulator("wave=64")};
    struct error error;
    REQUIRE_OK(device_open("cpu", &(struct device_options){.threads = 1}, &devices[2], &error),
               error);
    REQUIRE(strcmp(devices[0]->name, devices[1]->name) != 0);
    struct layer_spec layer = make_layer(OPERATION_MATMUL, SHAPE(2, 200), SHAPE(200, 130));
    layer.resident = true;
    for (int owner = 0; owner < 3; owner++) {
        struct job_fixture *fixture = fixture_create(devices[owner], layer, "");
        for (int step = 1; step < 3; step++) {
            struct device *other = devices[(owner + step) % 3];
            plan_release(fixture->plan);
            fixture->plan = test_case_plan(&fixture->test_case, other, nullptr);
            fixture_run_and_verify(fixture);
            struct device_buffer *first =
                tensor_cache_lookup(fixture->test_case.resident, other, nullptr, 0);
            fixture_run_and_verify(fixture);
            struct device_buffer *second =
                tensor_cache_lookup(fixture->test_case.resident, other, nullptr, 0);
            REQUIRE(first && first == second && first->device == other);
            device_buffer_release(first);
            device_buffer_release(second);
        }
        fixture_destroy(fixture);
    }
    close_emulator(devices[0]);
    close_emulator(devices[1]);
    device_close(devices[2]);
}

/* Jobs that fit only one or two at a time, with ranks that change and some that are cancelled. */
static void test_every_job_completes_under_memory_pressure(void)
{
    struct device *device = open_emulator("memory_mib=1");
    struct random random = {1};
    struct job_fixture *fixtures[16];
    for (int i = 0; i < COUNT_OF(fixtures); i++)
        fixtures[i] = fixture_create(
            device, make_long_layer(RANDOM_CHOICE(&random, 1, 1, 2, 5, 14)), "naive");
    for (int round = 0; round < 4; round++) {
        for (int i = 0; i < COUNT_OF(fixtures); i++)
            fixture_submit(fixtures[i], random_between(&random, 0, 9), random_one_in(&random, 4));
        for (int i = 0; i < COUNT_OF(fixtures); i++) {
            usleep(500);
            if (i % 4 == round)
                job_cancel(&fixtures[i]->job);
            else
                job_set_schedule_key(&fixtures[i]->job, random_between(&random, 0, 9));
        }
        for (int i = 0; i < COUNT_OF(fixtures); i++) {
            if (i % 4 != round)
                fixture_wait_and_verify(fixtures[i]);
            else
                REQUIRE(fixture_wait(fixtures[i]) == CONVD_CANCELLED ||
                        !fixture_find_mismatch(fixtures[i]));
        }
    }
    for (int i = 0; i < COUNT_OF(fixtures); i++)
        fixture_destroy(fixtures[i]);
    close_emulator(device);
}

int main(void)
{
    RUN_TEST(test_pool_is_reused_capped_and_trimmed);
    RUN_TEST(test_jobs_wait_for_memory);
    RUN_TEST(test_small_jobs_do_not_starve_large_job);
    RUN_TEST(test_job_larger_than_memory_is_partitioned);
    RUN_TEST(test_higher_priority_job_preempts_between_slices);
    RUN_TEST(test_urgent_job_uses_reserved_workers);
    RUN_TEST(test_cancelled_jobs_do_not_write_output);
    RUN_TEST(test_arenas_are_pinned_once_or_staged);
    RUN_TEST(test_tensors_are_copied_to_other_devices_once);
    RUN_TEST(test_every_job_completes_under_memory_pressure);
    return 0;
}
