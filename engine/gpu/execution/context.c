#include "engine/gpu/execution/context.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/gpu/device_internal.h"
#include "engine/gpu/gpu.h"
#include "engine/gpu/memory/transfer.h"

constexpr int MAX_CONTEXTS_PER_PLAN = NORMAL_WORKER_COUNT;
constexpr int MAX_FAILURE_COUNT = 3;
/* Memory filled with this byte reads as NaN. */
constexpr int POISON_BYTE = 0xff;
/* One index fault for each member of a batch. */
constexpr int64_t INDEX_FAULT_BYTES = MAX_BATCH_SIZE * sizeof(int64_t);

enum context_phase { CONTEXT_NEW, CONTEXT_CAPTURING, CONTEXT_REPLAYING };

struct segment {
    struct graph_exec *graph_exec;
    struct plan_position end;
    double cost_ns;
};

struct execution_context {
    atomic_int references;
    struct gpu *gpu;
    const struct plan *plan;
    struct device_buffer *memory;
    void *buffers[BUFFER_COUNT];
    uint32_t *split_counters;

    enum context_phase phase;
    int failure_count;
    struct segment *segments;
    int segment_count, next_segment;

    struct transfer outputs; /* the address range that holds all outputs */
    void *operand_addresses[];
};

static void destroy_segments(struct execution_context *context)
{
    struct gpu *gpu = context->gpu;
    while (context->segment_count > 0)
        gpu->runtime->graph_exec_destroy(gpu->driver_context,
                                         context->segments[--context->segment_count].graph_exec);
}

static void release_reference(void *value)
{
    struct execution_context *context = value;
    if (atomic_fetch_sub(&context->references, 1) > 1)
        return;
    destroy_segments(context);
    device_buffer_release(context->memory);
    free(context->segments);
    free(context);
}

void context_release(struct execution_context *context)
{
    if (context)
        release_reference(context);
}

static bool is_idle(const struct cache_entry *entry, const void *)
{
    return *entry->reference_count == 1;
}

static bool has_value(const struct cache_entry *entry, const void *value)
{
    return entry->value == value;
}

/* Assigns the operands' addresses from `data` on, or only measures them if `context` is NULL.
 * Returns the size of the context's memory in bytes. */
static int64_t lay_out_operands(const struct plan *plan, struct execution_context *context,
                                char *data)
{
    int64_t bytes = SPLIT_COUNTER_BYTES + plan->workspace_bytes;
    if (context)
        context->operand_addresses[plan->operand_count] = data + bytes;
    bytes += round_up(INDEX_FAULT_BYTES, BUFFER_ALIGNMENT);
    for (int i = 0; i < plan->operand_count; i++) {
        struct span span = view_get_span(&plan->operand_views[i]);
        int64_t offset = bytes + round_up(-span.begin, BUFFER_ALIGNMENT);
        bytes = round_up(offset + span.end, BUFFER_ALIGNMENT);
        if (!context)
            continue;
        context->operand_addresses[i] = data + offset;
        if (i == plan->input_count)
            context->outputs.local = data + offset + span.begin;
        if (i >= plan->input_count)
            context->outputs.bytes = data + offset + span.end - context->outputs.local;
    }
    return bytes;
}

/* A reserved context is not evicted by itself, only with its plan. */
static struct execution_context *create_context(struct plan *plan, bool is_reserved)
{
    int64_t bytes = lay_out_operands(plan, nullptr, nullptr);
    struct execution_context *context =
        malloc(sizeof *context + ((size_t)plan->operand_count + 1) * sizeof(void *));
    struct cache_entry *entry = malloc(sizeof *entry);
    struct device_buffer *memory = nullptr;
    if (!context || !entry ||
        device_buffer_create(plan->device, bytes, nullptr, &memory, &(struct error){})) {
        free(context);
        free(entry);
        return nullptr;
    }
    char *data = memory->data;
    *context = (struct execution_context){.references = 2,
                                          .gpu = get_gpu(plan->device),
                                          .plan = plan,
                                          .memory = memory,
                                          .buffers[BUFFER_WORKSPACE] = data + SPLIT_COUNTER_BYTES,
                                          .split_counters = (uint32_t *)data};
    context->buffers[BUFFER_GRAPH_OPERANDS] = (void *)context->operand_addresses;
    lay_out_operands(plan, context, data);
    *entry = (struct cache_entry){.value = context,
                                  .reference_count = &context->references,
                                  .release = release_reference,
                                  .device = is_reserved ? nullptr : plan->device,
                                  .bytes = bytes};
    cache_insert(&plan->execution_contexts, entry, has_value, context, MAX_CONTEXTS_PER_PLAN);
    return context;
}

enum convd_error gpu_reserve_context(struct plan *plan, struct error *error)
{
    struct execution_context *context = create_context(plan, true);
    if (!context)
        return error_set(error, CONVD_OUT_OF_MEMORY,
                         "%s is out of memory for a graph's operands and its workspace of %" PRId64
                         " bytes",
                         plan->device->name, plan->workspace_bytes);
    release_reference(context);
    return CONVD_OK;
}

struct execution_context *context_acquire(struct plan *plan)
{
    struct execution_context *context = cache_find(&plan->execution_contexts, is_idle, nullptr);
    if (!context && !(context = create_context(plan, false)))
        return nullptr;
    /* A run that was cancelled may have captured some segments. */
    if (context->phase != CONTEXT_REPLAYING)
        destroy_segments(context);
    context->next_segment = 0;
    return context;
}

char *context_get_operand(const struct execution_context *context, int index)
{
    return context->operand_addresses[index];
}

static bool fill_memory(struct worker *worker, void *memory, int byte, int64_t bytes)
{
    struct gpu *gpu = worker->gpu;
    return !bytes ||
           worker_check_status(
               worker, gpu->runtime->fill(gpu->driver_context, worker->stream, memory, byte, bytes),
               "filling memory");
}

bool context_clear_index_faults(struct worker *worker, const struct execution_context *context)
{
    return fill_memory(worker, context_get_operand(context, context->plan->operand_count), 0,
                       INDEX_FAULT_BYTES);
}

bool context_download_index_faults(struct worker *worker, const struct execution_context *context,
                                   struct job *job)
{
    int64_t faults[MAX_BATCH_SIZE];
    if (!transfer_download_bytes(worker, faults,
                                 context_get_operand(context, context->plan->operand_count),
                                 sizeof faults))
        return false;
    job->index_fault = job->batch.member_count ? 0 : faults[0];
    for (int i = 0; i < job->batch.member_count; i++)
        job->batch.members[i]->index_fault = faults[i];
    return true;
}

static bool poison_output(struct worker *worker, const struct execution_context *context)
{
    struct transfer output = context->outputs;
    return fill_memory(worker, output.local, POISON_BYTE, output.bytes);
}

/* Clears `worker->error` and resets `context` to CONTEXT_NEW. Returns false if the device is
 * lost. */
static bool recover_from_failure(struct worker *worker, struct execution_context *context)
{
    if (worker->error.code == CONVD_DEVICE_LOST)
        return false;
    if (++context->failure_count == MAX_FAILURE_COUNT)
        fprintf(stderr,
                "convd: graph replay failed repeatedly, so kernels are launched one by one: %s\n",
                worker->error.message);
    worker->error.code = CONVD_OK;
    context->phase = CONTEXT_NEW;
    return true;
}

/* Captures the slice at `position`, without enqueueing it. */
static bool capture_segment(struct worker *worker, struct execution_context *context,
                            struct plan_position position)
{
    struct gpu *gpu = worker->gpu;
    struct segment *segments =
        reallocarray(context->segments, (size_t)context->segment_count + 1, sizeof *segments);
    if (!segments)
        return !error_set(&worker->error, CONVD_OUT_OF_MEMORY,
                          "out of memory while capturing a graph");
    context->segments = segments;
    if (!worker_check_status(worker,
                             gpu->runtime->capture_begin(gpu->driver_context, worker->stream),
                             "capturing a graph"))
        return false;
    worker_enqueue_tasks(worker, context->plan, context->buffers, &position);
    struct graph_exec *graph_exec;
    if (worker_check_status(
            worker, gpu->runtime->capture_end(gpu->driver_context, worker->stream, &graph_exec),
            "capturing a graph"))
        segments[context->segment_count++] =
            (struct segment){graph_exec, position, worker->enqueued_ns};
    return !worker->error.code;
}

static bool launch_segment(struct worker *worker, const struct segment *segment)
{
    struct gpu *gpu = worker->gpu;
    worker->enqueued_ns = segment->cost_ns;
    return worker_check_status(
        worker,
        gpu->runtime->graph_launch(gpu->driver_context, worker->stream, segment->graph_exec),
        "launching a graph");
}

bool context_enqueue_segment(struct worker *worker, struct execution_context *context,
                             struct plan_position *position)
{
    int index = context->next_segment++;
    worker->split_counters = context->split_counters;
    if (context->phase == CONTEXT_REPLAYING && worker->gpu->is_replay_enabled) {
        if (launch_segment(worker, &context->segments[index])) {
            *position = context->segments[index].end;
            return true;
        }
        if (!recover_from_failure(worker, context))
            return false;
    }
    if (index == 0 && (!fill_memory(worker, context->split_counters, 0, SPLIT_COUNTER_BYTES) ||
                       !poison_output(worker, context)))
        return false;
    /* Launching first also opens the libraries' sessions, which a capture cannot do. */
    struct plan_position start = *position;
    if (!worker_enqueue_tasks(worker, context->plan, context->buffers, position))
        return false;
    return context->phase != CONTEXT_CAPTURING || capture_segment(worker, context, start) ||
           recover_from_failure(worker, context);
}

/* Replays every segment, and compares the output with that of the direct launches. Leaves the phase
 * as it is if `job` is cancelled meanwhile. */
static bool verify_replay(struct worker *worker, struct execution_context *context,
                          const struct job *job)
{
    struct gpu *gpu = worker->gpu;
    struct transfer output = context->outputs;
    char *expected = malloc(2 * (size_t)output.bytes + 1), *actual = expected + output.bytes;
    if (!expected)
        return !error_set(&worker->error, CONVD_OUT_OF_MEMORY,
                          "out of memory while checking a graph");
    bool ok = transfer_download_bytes(worker, expected, output.local, output.bytes) &&
              poison_output(worker, context);
    for (int i = 0; ok && i < context->segment_count && !job->cancelled; i++) {
        ok = launch_segment(worker, &context->segments[i]) && worker_poll_stream(worker);
        stream_stats_record_progress(&gpu->meters[worker - gpu->workers], clock_get_ns());
    }
    ok = ok && transfer_download_bytes(worker, actual, output.local, output.bytes);
    if (ok && !job->cancelled) {
        if (context->plan->options.nondeterministic ||
            memcmp(expected, actual, (size_t)output.bytes) == 0)
            context->phase = CONTEXT_REPLAYING;
        else if (atomic_exchange(&gpu->is_replay_enabled, false))
            gpu_log_failed_check(gpu, "replay",
                                 "a replayed graph's output differs from a plain launch's");
    }
    free(expected);
    return ok;
}

bool context_complete_run(struct worker *worker, struct execution_context *context,
                          const struct job *job)
{
    if (!worker->gpu->is_replay_enabled)
        context->phase = CONTEXT_NEW;
    else if (context->phase == CONTEXT_NEW && context->failure_count < MAX_FAILURE_COUNT)
        context->phase = CONTEXT_CAPTURING;
    else if (context->phase == CONTEXT_CAPTURING && !verify_replay(worker, context, job)) {
        worker_synchronize(worker);
        return recover_from_failure(worker, context);
    }
    return true;
}
