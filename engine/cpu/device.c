#include "engine/cpu/device.h"

#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine/cpu/graph/passes.h"
#include "engine/cpu/host_info.h"
#include "engine/cpu/isa_dispatch.h"
#include "engine/cpu/thread_pool.h"
#include "engine/host_memory_pool.h"

constexpr int MAX_THREADS = 1024;
/* A shorter task does not amortize its dispatch. */
constexpr double MIN_TASK_NS = 6000.0;
/* The minimum work for which another thread pays off. */
constexpr double MIN_THREAD_WORK_NS = 3500.0;
/* The overhead of a stage with more than one task. */
constexpr double PARALLEL_STAGE_NS = 1500.0;
/* The time of a task that finds nothing to do. */
constexpr double EMPTY_TASK_NS = 100.0;

struct cpu {
    struct device device;
    struct cpu_properties properties;
    struct device single_thread_view;
    struct thread_pool *pool;
    struct stream_stats meters[]; /* one per worker, and a last one for calling threads */
};

static struct cpu *get_cpu(struct device *device)
{
    return (struct cpu *)device;
}

const struct cpu_properties *cpu_get_properties(const struct device *device)
{
    /* The device and its single-threaded view both point to that view. */
    return &((const struct cpu *)((const char *)device->single_thread_device -
                                  offsetof(struct cpu, single_thread_view)))
                ->properties;
}

int64_t cpu_count_tasks(const struct device *device, double work_ns, int64_t item_count)
{
    return cpu_count_tasks_for_worst_case(device, work_ns, work_ns, item_count);
}

int64_t cpu_count_tasks_for_worst_case(const struct device *device, double work_ns,
                                       double max_work_ns, int64_t item_count)
{
    double thread_count = device->worker_count;
    double count_for_threads = fmin(work_ns / MIN_THREAD_WORK_NS, thread_count);
    double count_for_balance = thread_count > 1 ? fmin(work_ns / MIN_TASK_NS, thread_count * 4) : 1;
    int64_t count = (int64_t)fmax(fmax(count_for_threads, count_for_balance), 1);
    if (count > device->worker_count)
        count -= count % device->worker_count;
    int64_t target_count = cpu_count_target_tasks(fmax(work_ns, max_work_ns));
    if (target_count > count)
        count = round_up(target_count, device->worker_count);
    if (count <= item_count)
        return count;
    int64_t balanced_count = item_count - item_count % device->worker_count;
    return balanced_count >= target_count ? balanced_count : item_count;
}

int64_t cpu_count_target_tasks(double work_ns)
{
    return (int64_t)fmax(ceil(fmin(work_ns / CPU_TARGET_TASK_NS, 0x1p60)), 1);
}

double cpu_estimate_activation_ns(const struct device *device, const struct activation *activation)
{
    /* In multiply-adds at the peak rate. */
    static const double costs[ACTIVATION_COUNT] = {[ACTIVATION_LEAKY_RELU] = 4,
                                                   [ACTIVATION_HARD_SWISH] = 6,
                                                   [ACTIVATION_SIGMOID] = 30,
                                                   [ACTIVATION_SILU] = 30,
                                                   [ACTIVATION_GELU] = 50};
    return costs[activation->kind] / cpu_get_properties(device)->multiply_adds_per_ns;
}

double cpu_estimate_epilogue_ns(const struct plan *plan)
{
    return (double)view_count_elements(&plan->problem.view[SLOT_OUT]) *
           cpu_estimate_activation_ns(plan->device, &plan->problem.activation);
}

void cpu_add_stage(struct plan *plan, enum phase phase, task_function *run, int64_t task_count,
                   double work_ns)
{
    if (!task_count)
        return;
    const struct device *device = plan->device;
    plan_add_stage(plan, phase, run, task_count);
    plan->cost_ns[phase] +=
        device->stage_ns + (task_count > 1 ? PARALLEL_STAGE_NS : 0) +
        work_ns / (double)task_count * (double)ceil_div(task_count, device->worker_count);
    plan->max_task_ns = fmax(plan->max_task_ns, work_ns / (double)task_count);
}

void cpu_add_fallback_stage(struct plan *plan, task_function *run, int64_t task_count,
                            double max_work_ns)
{
    cpu_add_stage(plan, PHASE_RUN, run, task_count, EMPTY_TASK_NS * (double)task_count);
    plan->max_task_ns = fmax(plan->max_task_ns, max_work_ns / (double)task_count);
    plan->fallback_ns += max_work_ns;
}

static void *cpu_allocate(struct device *device, int64_t bytes)
{
    return bytes > device->memory_bytes ? nullptr : memory_allocate(bytes);
}

static void cpu_release(struct device *, void *memory, int64_t bytes)
{
    memory_release(memory, bytes);
}

static void cpu_trim(struct device *)
{
    memory_trim();
}

static struct device_usage cpu_get_usage(struct device *)
{
    return memory_get_usage();
}

/* Sets `operand->copy` to a host copy of a tensor that is on a GPU. The tensor caches the copy.
 * Returns false, with the job's error set, on failure. */
static bool fetch_tensor(struct device *device, struct job *job, struct job_operand *operand)
{
    struct tensor *tensor = operand->tensor;
    const struct device_buffer *source = tensor->buffer;
    if ((operand->copy = tensor_cache_lookup(tensor, device, nullptr, 0)))
        return true;
    int64_t start_ns = clock_get_ns();
    if (device_buffer_create(device, source->bytes, nullptr, &operand->copy, &job->error))
        return false;
    if (!source->device->ops->read(source->device, operand->copy->data, source->data,
                                   source->bytes)) {
        error_set(&job->error, CONVD_DEVICE_FAILED,
                  "failed to copy %" PRId64 " bytes from device %s to the host", source->bytes,
                  source->device->name);
        return false;
    }
    tensor_cache_insert(tensor, operand->copy, nullptr, 0);
    job->copy_ns += clock_get_ns() - start_ns;
    return true;
}

static bool bind_operands(struct device *device, struct job *job)
{
    void **addresses = job_acquire_operand_addresses(job);
    for (int i = 0; addresses && i < job->plan->operand_count; i++) {
        struct job_operand *operand = &job_get_operands(job)[i];
        if (!operand->tensor)
            addresses[i] = operand->host;
        else if (operand->tensor->buffer->device->host_memory)
            addresses[i] = operand->tensor->buffer->data;
        else if (fetch_tensor(device, job, operand))
            addresses[i] = operand->copy->data;
        else
            return false;
    }
    return addresses != nullptr;
}

/* Binds the operands and buffers of `job`. Returns false if it finished the job instead, because of
 * an error or because the output is empty. */
static bool start_job(struct device *device, struct job *job)
{
    if (job->plan->stage_count[PHASE_RUN] && bind_operands(device, job) && job_acquire_buffers(job))
        return true;
    job_finish(job);
    return false;
}

static void cpu_submit(struct device *device, struct job *job)
{
    if (start_job(device, job))
        thread_pool_submit(get_cpu(device)->pool, job);
}

static void cpu_run(struct device *device, struct job *job)
{
    if (start_job(device, job))
        thread_pool_run(get_cpu(device)->pool, job);
}

static void cpu_reorder(struct device *device)
{
    thread_pool_reschedule(get_cpu(device)->pool);
}

static void cpu_close(struct device *device)
{
    thread_pool_destroy(get_cpu(device)->pool);
    cpu_trim(device);
    free(device);
}

static const struct device_ops cpu_ops = {.allocate = cpu_allocate,
                                          .release = cpu_release,
                                          .trim = cpu_trim,
                                          .get_usage = cpu_get_usage,
                                          .submit = cpu_submit,
                                          .run = cpu_run,
                                          .reorder = cpu_reorder,
                                          .close = cpu_close};

static struct cpu folding_cpu;

static void init_folding_cpu(void)
{
    static_assert(FOLDING_SCRATCH_BYTES == CPU_SCRATCH_BYTES);
    struct isa isa = {};
    isa_select(nullptr, &isa, &(struct error){});
    folding_cpu.properties = isa.properties;
    folding_cpu.single_thread_view =
        (struct device){.name = "cpu",
                        .worker_count = 1,
                        .host_memory = true,
                        .aux_op = isa.aux_op,
                        .single_thread_device = &folding_cpu.single_thread_view};
}

struct device *get_folding_device(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, init_folding_cpu);
    return &folding_cpu.single_thread_view;
}

enum convd_error cpu_open(const struct device_options *options, struct device **device,
                          struct error *error)
{
    struct isa isa;
    if (isa_select(options->isa, &isa, error))
        return error->code;
    if (options->threads < 0 || options->threads > MAX_THREADS)
        return error_set(error, CONVD_INVALID_ARGUMENT,
                         "the thread count is %d, but must be from 1 to %d", options->threads,
                         MAX_THREADS);
    int thread_count = options->threads ? options->threads : host_get_thread_count();
    struct cpu *cpu = malloc(sizeof *cpu + (thread_count + 1) * sizeof *cpu->meters);
    struct thread_pool *pool = cpu ? thread_pool_create(thread_count) : nullptr;
    if (!pool) {
        free(cpu);
        return error_set(error, CONVD_OUT_OF_MEMORY, "cannot start %d threads", thread_count);
    }
    *cpu = (struct cpu){
        .device = {.ops = &cpu_ops,
                   .name = "cpu",
                   .worker_count = thread_count,
                   .memory_bytes = host_get_memory_bytes(),
                   .host_memory = true,
                   .packs_filters = true,
                   .stage_ns = 200,
                   .solvers = isa.solvers,
                   .aux_op = isa.aux_op,
                   .graph_passes = &cpu_graph_passes,
                   .stream_stats = cpu->meters,
                   .stream_count = thread_count + 1},
        .properties = isa.properties,
        .pool = pool,
    };
    for (int i = 0; i < thread_count; i++)
        stream_stats_init(&cpu->meters[i], "thread", i);
    stream_stats_init(&cpu->meters[thread_count], "in place", -1);
    char name[80];
    host_get_cpu_name(name, sizeof name);
    snprintf(cpu->device.model, sizeof cpu->device.model, "%s, %s, %d threads", name, isa.name,
             thread_count);
    cpu->device.single_thread_device = &cpu->single_thread_view;
    cpu->single_thread_view = cpu->device;
    cpu->single_thread_view.worker_count = 1;
    *device = &cpu->device;
    return CONVD_OK;
}
