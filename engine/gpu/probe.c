#include "engine/gpu/probe.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/gpu/aux_op_probe.h"
#include "engine/gpu/device_internal.h"
#include "engine/planner.h"
#include "engine/scalar_convert.h"
#include "engine/shape/job_spec.h"

/* Relative to the largest output. TF32 without its correction terms exceeds this 30-fold. */
constexpr double F32_TOLERANCE = 1e-5;

/* Shapes are NHWC, and end at the first 0. Each job runs in every type of `probe_types`, except
 * that gradients, which have a `target`, skip int8. */
static const struct probe_job {
    enum operation operation;
    int64_t a[4], b[4], target[4];
    int64_t stride, padding, groups;
    bool is_f32_only;
} probe_jobs[] = {
    {OPERATION_CONV, {1, 9, 9, 16}, {24, 3, 3, 16}, {}, 1, 1, 1, false},
    {OPERATION_CONV, {2, 7, 7, 3}, {9, 3, 3, 3}, {}, 2, 1, 1, false},
    {OPERATION_MATMUL, {2, 20, 136}, {2, 136, 24}, {}, 0, 0, 1, false},
    {OPERATION_CONV_BACKWARD_DATA, {1, 5, 5, 16}, {16, 3, 3, 8}, {1, 5, 5, 8}, 1, 1, 1, false},
    {OPERATION_CONV_BACKWARD_FILTER, {2, 6, 6, 8}, {2, 6, 6, 8}, {8, 3, 3, 8}, 1, 1, 1, false},
    {OPERATION_CONV, {1, 1, 90, 1}, {1, 1, 20, 1}, {}, 1, 0, 1, false},
    {OPERATION_CONV, {1, 9, 9, 8}, {8, 3, 3, 1}, {}, 1, 1, 8, false},
    {OPERATION_CONV, {1, 9, 9, 8}, {8, 3, 3, 1}, {}, 2, 1, 8, true},
    {OPERATION_CONV, {1, 9, 9, 8}, {8, 5, 5, 1}, {}, 1, 2, 8, true},
    {OPERATION_CONV, {1, 9, 9, 8}, {8, 5, 5, 1}, {}, 2, 2, 8, true},
    {OPERATION_CONV, {1, 9, 9, 8}, {8, 7, 7, 1}, {}, 1, 3, 8, true},
    {OPERATION_CONV, {1, 9, 9, 8}, {8, 7, 7, 1}, {}, 2, 3, 8, true},
    {OPERATION_COPY, {2, 5, 9, 40}, {}, {}, 0, 0, 1, false},
};

/* All types but the first use small integer values, so that results are exact. */
static const struct probe_type {
    enum dtype dtype;
    bool tf32;
} probe_types[] = {{DTYPE_F32, false},
                   {DTYPE_F32, true},
                   {DTYPE_F16, false},
                   {DTYPE_BF16, false},
                   {DTYPE_I8, false}};

struct probe {
    struct problem problem;
    struct plan_options options;
    void *operands[SLOT_COUNT], *expected;
    int64_t output_count;
    double tolerance;
};

bool probe_describe_device(const struct device *device, char *text, size_t size)
{
    if (device->host_memory)
        return false;
    const struct gpu_properties *properties = &get_gpu(device)->properties;
    snprintf(text, size, "%s, driver %d, instruction set %d", device->model,
             properties->driver_version, properties->features.tensor_core_isa);
    return properties->needs_probes;
}

bool probe_covers_solver(const struct device *device, int index)
{
    const struct solver *solver = planner_get_solver(device, index);
    for (const struct solver *const *entry = device->solvers; *entry; entry++)
        if (*entry == solver)
            return true;
    return false;
}

void probe_disable_solver(struct device *device, int index, const char *reason)
{
    if (planner_get_solver(device, index) == &gpu_solver_naive) {
        device->has_failed_aux_ops = true;
        gpu_log_failed_check(get_gpu(device), device->aux_op->solver->name, reason);
        return;
    }
    device->failed_solvers |= UINT64_C(1) << index;
    gpu_log_failed_check(get_gpu(device), planner_get_solver(device, index)->name, reason);
}

static int copy_shape(int64_t *shape, const int64_t *source)
{
    int rank = 0;
    for (; rank < 4 && source[rank]; rank++)
        shape[rank] = source[rank];
    return rank;
}

static enum convd_error define_problem(const struct probe_job *job, enum dtype dtype,
                                       struct problem *problem, struct error *error)
{
    struct job_spec spec = {.operation = job->operation, .groups = job->groups};
    spec.target_rank = copy_shape(spec.target_shape, job->target);
    for (int slot = SLOT_A; slot <= (job->b[0] ? SLOT_B : SLOT_A); slot++) {
        struct tensor_desc *array = &spec.operand[slot];
        array->dtype = dtype;
        array->rank = copy_shape(array->shape, slot == SLOT_A ? job->a : job->b);
        tensor_desc_make_dense(array, "an operand", error);
    }
    if (job->operation != OPERATION_MATMUL)
        spec.layout = LAYOUT_NHWC;
    if (job->operation == OPERATION_COPY)
        spec.out_layout = LAYOUT_NCHW;
    if (job->stride) {
        spec.filter_layout = FILTER_LAYOUT_OHWI;
        spec.stride = (struct per_axis){1, {job->stride}};
        spec.pad_before = spec.pad_after = (struct per_axis){1, {job->padding}};
    }
    struct tensor_desc result;
    if (problem_from_spec(&spec, problem, &result, error) || job->operation != OPERATION_CONV)
        return error->code;
    spec.operand[SLOT_RESIDUAL] = result;
    spec.operand[SLOT_BIAS] = (struct tensor_desc){result.dtype, 1, {job->b[0]}, {1}, false};
    spec.activation.kind = ACTIVATION_RELU;
    return problem_from_spec(&spec, problem, &result, error);
}

static void fill_operand(void *memory, const struct view *view, bool is_integer_valued,
                         uint32_t *seed)
{
    for (int64_t i = 0; i < view_count_elements(view); i++) {
        *seed = *seed * 1664525 + 1013904223;
        float value = (float)(*seed >> 8) * 0x1p-22f - 2;
        if (dtype_is_integer(view->dtype))
            element_store_integer(view->dtype, memory, i, (int32_t)roundf(value));
        else
            element_store_float(view->dtype, memory, i, is_integer_valued ? roundf(value) : value);
    }
}

/* Runs `probe` with the solver `name`. Returns CONVD_UNSUPPORTED if the solver does not support
 * it. */
static enum convd_error run_solver(struct device *device, struct probe *probe, const char *name,
                                   void *output, struct error *error)
{
    struct job job = {.plan = nullptr};
    snprintf(probe->options.forced, PLAN_NAME_SIZE, "%s", name);
    if (planner_get_plan(device, &probe->problem, &probe->options, &job.plan, error))
        return error->code;
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        job.operand[slot].host = slot == SLOT_OUT ? output : probe->operands[slot];
    job_run(&job);
    plan_release(job.plan);
    *error = job.error;
    return error->code;
}

static double read_output(const struct probe *probe, const void *output, int64_t index)
{
    enum dtype dtype = probe->problem.view[SLOT_OUT].dtype;
    return dtype_is_integer(dtype) ? (double)element_load_integer(dtype, output, index)
                                   : element_load_float(dtype, output, index);
}

static enum convd_error compare_outputs(const struct probe *probe, struct error *error)
{
    double max_magnitude = 0;
    for (int64_t i = 0; i < probe->output_count; i++)
        max_magnitude = fmax(max_magnitude, fabs(read_output(probe, probe->expected, i)));
    for (int64_t i = 0; i < probe->output_count; i++) {
        double expected = read_output(probe, probe->expected, i);
        double actual = read_output(probe, probe->operands[SLOT_OUT], i);
        if (!(fabs(actual - expected) <= probe->tolerance * max_magnitude))
            return error_set(error, CONVD_DEVICE_FAILED,
                             "on %s input, output %" PRId64 " is %.9g, but naive gives %.9g",
                             dtype_get_name(probe->problem.view[SLOT_A].dtype), i, actual,
                             expected);
    }
    return CONVD_OK;
}

static enum convd_error run_probe(struct device *device, const char *solver, uint32_t seed,
                                  const struct probe_job *job, const struct probe_type *type,
                                  struct error *error)
{
    bool is_integer_valued = type != probe_types;
    struct probe probe = {.options.tf32 = type->tf32,
                          .tolerance = is_integer_valued ? 0 : F32_TOLERANCE};
    error->code = CONVD_OK;
    if (define_problem(job, type->dtype, &probe.problem, error))
        return error->code;
    probe.output_count = view_count_elements(&probe.problem.view[SLOT_OUT]);
    bool ok = (probe.expected = malloc((size_t)view_count_bytes(&probe.problem.view[SLOT_OUT])));
    for (int slot = 0; ok && slot < SLOT_COUNT; slot++) {
        const struct view *view = &probe.problem.view[slot];
        if (problem_has_operand(&probe.problem, slot) &&
            (ok = (probe.operands[slot] = malloc((size_t)view_count_bytes(view)))))
            fill_operand(probe.operands[slot], view, is_integer_valued, &seed);
    }
    /* The solver runs first, and each probe has its own seed, so that pooled memory cannot already
     * hold the expected output. */
    if (!ok)
        error_set(error, CONVD_OUT_OF_MEMORY, "out of memory while probing");
    else if (!run_solver(device, &probe, solver, probe.operands[SLOT_OUT], error) &&
             !run_solver(device, &probe, "naive", probe.expected, error))
        compare_outputs(&probe, error);
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        free(probe.operands[slot]);
    free(probe.expected);
    return error->code;
}

enum convd_error probe_run(struct device *device, int index, struct error *error)
{
    if (planner_get_solver(device, index) == &gpu_solver_naive)
        return probe_aux_ops(device, error);
    const char *solver = planner_get_solver(device, index)->name;
    for (size_t i = 0; i < sizeof probe_jobs / sizeof *probe_jobs; i++) {
        size_t type_count =
            probe_jobs[i].is_f32_only ? 1 : sizeof probe_types / sizeof *probe_types;
        for (size_t j = 0; j < type_count; j++) {
            if (probe_types[j].dtype == DTYPE_I8 && probe_jobs[i].target[0])
                continue;
            enum convd_error status =
                run_probe(device, solver, (uint32_t)(index << 16 | i << 8 | j), &probe_jobs[i],
                          &probe_types[j], error);
            if (status && status != CONVD_UNSUPPORTED)
                return status;
        }
    }
    return error->code = CONVD_OK;
}
