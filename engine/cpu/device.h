/* The CPU device, and the limits, task partitioning and cost estimates that its solvers share. */
#ifndef ENGINE_CPU_DEVICE_H
#define ENGINE_CPU_DEVICE_H

#include "engine/device.h"

/* The size of the per-thread scratch memory that each task gets, which is page-aligned. */
constexpr int64_t CPU_SCRATCH_BYTES = INT64_C(4) << 20;
/* The size of the spare memory after the scratch memory, for a task that runs other plans and
 * passes the scratch memory to them. */
constexpr int64_t CPU_SPARE_BYTES = INT64_C(2) << 20;

/* An addition may round by 2^-24 of the sum so far, and equal terms all round in one direction. An
 * output keeps its error bound, 1e-5 of the sum of its terms' magnitudes, if no term passes through
 * more than 167 additions. Three are reserved for the bias, the residual and a compensated sum. */
constexpr int CPU_MAX_SUM_DEPTH = 164;
/* To stay within CPU_MAX_SUM_DEPTH, kernels sum in two levels: runs of at most CPU_MAX_RUN_TERMS
 * terms, and then at most CPU_MAX_RUN_COUNT runs. */
constexpr int CPU_MAX_RUN_TERMS = 128;
constexpr int CPU_MAX_RUN_COUNT = CPU_MAX_SUM_DEPTH - CPU_MAX_RUN_TERMS;

/* The usual length of a long job's tasks, which leaves a margin below PLAN_MAX_TASK_NS. */
constexpr double CPU_TARGET_TASK_NS = PLAN_MAX_TASK_NS / 2;

struct cpu_properties {
    int64_t l2_bytes;            /* for one core */
    double multiply_adds_per_ns; /* one core's f32 peak on the chosen instruction set */
    bool has_vnni, has_bf16;     /* AVX-512 extensions, false on a lower set */
};

enum convd_error cpu_open(const struct device_options *options, struct device **device,
                          struct error *error);

const struct cpu_properties *cpu_get_properties(const struct device *device);

/* Adds a stage and its cost. `work_ns` is the time that one core would take over all its tasks. */
void cpu_add_stage(struct plan *plan, enum phase phase, task_function *run, int64_t task_count,
                   double work_ns);

/* Adds a stage to the run phase whose tasks usually return at once, so that only starting them adds
 * to the cost. `max_work_ns` is one core's time if none does. */
void cpu_add_fallback_stage(struct plan *plan, task_function *run, int64_t task_count,
                            double max_work_ns);

/* Returns a task count as cpu_count_tasks does, for work that takes up to `max_work_ns` on
 * unfavorable strides or data. */
int64_t cpu_count_tasks_for_worst_case(const struct device *device, double work_ns,
                                       double max_work_ns, int64_t item_count);

/* Returns the number of tasks of CPU_TARGET_TASK_NS that `work_ns` takes, at least 1. */
int64_t cpu_count_target_tasks(double work_ns);

/* Returns one core's time to apply the activation of `plan` to all its outputs. */
double cpu_estimate_epilogue_ns(const struct plan *plan);

/* Returns one core's time to apply `activation` to one element. A clamp takes none. */
double cpu_estimate_activation_ns(const struct device *device, const struct activation *activation);

/* Returns the number of tasks, at most `item_count`, for work that takes one core `work_ns`: enough
 * to keep every thread busy and each task short, and 1 if a second thread would not pay off. */
int64_t cpu_count_tasks(const struct device *device, double work_ns, int64_t item_count);

/* Returns a factor for the time of a division of work into tasks of `task_ns`, so that a solver
 * that compares divisions prefers any that the search accepts. */
static inline double cpu_get_length_penalty(double task_ns)
{
    return task_ns > PLAN_MAX_TASK_NS ? 1e3 * task_ns / PLAN_MAX_TASK_NS : 1;
}

/* Returns one core's time to stream `bytes` of operands through its cache. */
static inline double cpu_estimate_stream_ns(double bytes)
{
    return bytes / 32;
}

/* Returns one core's time to read `bytes` from main memory in short ranges. Cost estimates assume
 * warm caches, so this only limits the size of tasks. */
static inline double cpu_estimate_cold_stream_ns(double bytes)
{
    return bytes / 4;
}

/* Returns the first of `item_count` items that `task` processes. Its range ends at the first item
 * of task + 1. */
static inline int64_t get_task_begin(int64_t task, int64_t task_count, int64_t item_count)
{
    return task * (item_count / task_count) + min64(task, item_count % task_count);
}

#endif
