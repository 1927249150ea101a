/* Fixtures for the GPU tests: emulated devices, and jobs that are checked against the reference. */
#ifndef TESTS_ENGINE_GPU_FIXTURE_H
#define TESTS_ENGINE_GPU_FIXTURE_H

#include <semaphore.h>

#include "tests/support/c/assertions.h"
#include "tests/support/c/reference.h"
#include "tests/support/c/test_case.h"

#define SHAPE(...) ((struct shape){COUNT_OF(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})

#define RUN_TEST(test) (set_failure_context("in %s\n", #test), test())

/* Opens an emulator with `settings`, in the syntax of CONVD_EMULATOR. */
struct device *open_emulator(const char *settings);
void configure_emulator(struct device *device, const char *settings);
/* Closes `device`. Fails the test if any of its memory is still allocated. */
void close_emulator(struct device *device);

struct layer_spec make_layer(enum operation operation, struct shape x, struct shape w);

/* A test case with filled operands, and its plan, reference and job. */
struct job_fixture {
    struct job job;
    struct test_case test_case;
    struct plan *plan;
    struct reference reference;
    sem_t completed;
    _Atomic int64_t completion_ns;
    /* If set, this job's completion callback blocks its worker until that job has completed. */
    const struct job_fixture *completes_after;
};

/* Plans `layer` on `device`, and uploads B if it is resident. `forced_plan` may be empty. */
struct job_fixture *fixture_create(struct device *device, struct layer_spec layer,
                                   const char *forced_plan);
void fixture_destroy(struct job_fixture *fixture);

/* Poisons the output and submits the job. */
void fixture_submit(struct job_fixture *fixture, int64_t rank, bool is_urgent);
enum convd_error fixture_wait(struct job_fixture *fixture);
enum convd_error fixture_run(struct job_fixture *fixture);
bool fixture_is_completed(struct job_fixture *fixture);

/* Returns nullptr if the output matches the reference, else a description of the mismatch. */
const char *fixture_find_mismatch(const struct job_fixture *fixture);
/* Waits for the job, and fails the test unless it succeeds and matches the reference. */
void fixture_wait_and_verify(struct job_fixture *fixture);
/* Submits the job, and calls fixture_wait_and_verify. */
void fixture_run_and_verify(struct job_fixture *fixture);

#endif
