#include "tests/engine/gpu/fixture.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "engine/gpu/gpu.h"

constexpr double REFERENCE_BUDGET = 2e6;

struct device *open_emulator(const char *settings)
{
    struct device *device;
    struct error error;
    REQUIRE(!setenv("CONVD_EMULATOR", settings, 1));
    REQUIRE_OK(device_open("emulator", nullptr, &device, &error), error);
    return device;
}

void configure_emulator(struct device *device, const char *settings)
{
    struct error error;
    REQUIRE_OK(gpu_configure(device, settings, &error), error);
}

void close_emulator(struct device *device)
{
    REQUIRE(device->ops->get_usage(device).used_bytes == 0 && device->backlog_ns == 0);
    device_close(device);
}

struct layer_spec make_layer(enum operation operation, struct shape x, struct shape w)
{
    struct layer_spec layer = layer_make_default(operation);
    layer.x = x;
    layer.w = w;
    if (layer_is_convolution(&layer))
        layer.groups = x.size[1] / w.size[1];
    return layer;
}

struct job_fixture *fixture_create(struct device *device, struct layer_spec layer,
                                   const char *forced_plan)
{
    struct job_fixture *fixture = allocate_zeroed(1, sizeof *fixture);
    struct plan_options options = {};
    snprintf(options.forced, sizeof options.forced, "%s", forced_plan);
    test_case_define(&fixture->test_case, &layer, nullptr);
    test_case_fill(&fixture->test_case, nullptr);
    test_case_upload(&fixture->test_case, device);
    fixture->plan = test_case_plan(&fixture->test_case, device, &options);
    fixture->reference = reference_create(&layer, fixture->test_case.operand, REFERENCE_BUDGET);
    sem_init(&fixture->completed, 0, 0);
    return fixture;
}

void fixture_destroy(struct job_fixture *fixture)
{
    reference_destroy(&fixture->reference);
    plan_release(fixture->plan);
    test_case_destroy(&fixture->test_case);
    free(fixture);
}

static void signal_completion(struct job *job)
{
    struct job_fixture *fixture = (struct job_fixture *)job;
    while (fixture->completes_after && !fixture->completes_after->completion_ns)
        usleep(200);
    fixture->completion_ns = clock_get_ns();
    sem_post(&fixture->completed);
}

void fixture_submit(struct job_fixture *fixture, int64_t rank, bool is_urgent)
{
    REQUIRE(operand_poison(&fixture->test_case.operand[SLOT_OUT]));
    test_case_make_job(&fixture->test_case, fixture->plan, &fixture->job);
    fixture->job.on_finish = signal_completion;
    fixture->job.schedule_key = rank;
    fixture->job.high_priority = is_urgent;
    fixture->job.is_timed = true;
    job_submit(&fixture->job);
}

enum convd_error fixture_wait(struct job_fixture *fixture)
{
    while (sem_wait(&fixture->completed))
        continue;
    return fixture->job.error.code;
}

enum convd_error fixture_run(struct job_fixture *fixture)
{
    fixture_submit(fixture, 0, false);
    return fixture_wait(fixture);
}

bool fixture_is_completed(struct job_fixture *fixture)
{
    int value;
    return !sem_getvalue(&fixture->completed, &value) && value > 0;
}

const char *fixture_find_mismatch(const struct job_fixture *fixture)
{
    return reference_find_mismatch(&fixture->reference, &fixture->test_case.operand[SLOT_OUT], 1);
}

void fixture_wait_and_verify(struct job_fixture *fixture)
{
    REQUIRE_OK(fixture_wait(fixture), fixture->job.error);
    if (fixture_find_mismatch(fixture))
        fail("%s: %s", fixture->plan->name, fixture_find_mismatch(fixture));
}

void fixture_run_and_verify(struct job_fixture *fixture)
{
    fixture_submit(fixture, 0, false);
    fixture_wait_and_verify(fixture);
}
