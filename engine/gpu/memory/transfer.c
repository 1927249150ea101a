#include "engine/gpu/memory/transfer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "engine/gpu/device_internal.h"
#include "engine/gpu/solvers/loop_nest.h"

static char *get_staging_half(const struct worker *worker, int half)
{
    return worker->staging + half * worker->gpu->properties.staging_bytes;
}

/* Returns whether to copy without staging. For a small copy, staging is faster than looking up and
 * pinning its range. */
static bool can_copy_directly(struct gpu *gpu, const void *host, int64_t bytes)
{
    return bytes >= gpu->properties.staging_bytes / 16 && pinned_memory_pin(gpu, host, bytes);
}

/* Enqueues a copy, whose host side must be pinned. A small copy uses a kernel, which has a lower
 * latency than the copy engine. */
static bool enqueue_copy(struct worker *worker, void *destination, const void *source,
                         int64_t bytes)
{
    struct gpu *gpu = worker->gpu;
    if (bytes > gpu->properties.max_kernel_copy_bytes)
        return worker_check_status(
            worker,
            gpu->runtime->copy(gpu->driver_context, worker->stream, destination, source, bytes),
            "copying");
    struct copy_bytes_arguments arguments = {
        .operands.data = {[SLOT_A] = (void *)source, [SLOT_OUT] = destination}, .bytes = bytes};
    const struct launch_config config = {
        .kernel = KERNEL_copy_bytes,
        .block_count = ceil_div(bytes, (int64_t)BLOCK_THREADS * VECTOR_ALIGNMENT),
        .thread_count = BLOCK_THREADS};
    return worker_check_status(worker,
                               gpu->runtime->launch(gpu->driver_context, worker->stream, &config,
                                                    &arguments, sizeof arguments),
                               "launching a kernel");
}

static bool swap_staging_halves(struct worker *worker)
{
    bool is_recorded = worker_record_event(worker, EVENT_STAGED + worker->staging_half);
    worker->staging_half = !worker->staging_half;
    worker->staged_bytes = 0;
    return is_recorded && worker_poll_event(worker, EVENT_STAGED + worker->staging_half);
}

static bool read_remote(struct worker *worker, const struct transfer *transfer, char *staged,
                        int64_t offset, int64_t bytes)
{
    struct device *device = transfer->remote_device;
    if (!device)
        memcpy(staged, transfer->remote + offset, (size_t)bytes);
    else if (!device->ops->read(device, staged, transfer->remote + offset, bytes))
        error_set(&worker->error,
                  device->ops->get_usage(device).lost ? CONVD_DEVICE_LOST : CONVD_DEVICE_FAILED,
                  "failed to copy %" PRId64 " bytes from device %s to the host", bytes,
                  device->name);
    return !worker->error.code;
}

bool transfer_upload(struct worker *worker, const struct transfer *transfer)
{
    struct gpu *gpu = worker->gpu;
    int64_t bytes = transfer->bytes, capacity = gpu->properties.staging_bytes;
    if (transfer->remote_device ? transfer->remote_device == &gpu->device
                                : can_copy_directly(gpu, transfer->remote, bytes))
        return enqueue_copy(worker, transfer->local, transfer->remote, bytes);
    for (int64_t offset = 0, chunk_bytes; offset < bytes; offset += chunk_bytes) {
        if (worker->staged_bytes == capacity && !swap_staging_halves(worker))
            return false;
        chunk_bytes = min64(bytes - offset, capacity - worker->staged_bytes);
        char *staged = get_staging_half(worker, worker->staging_half) + worker->staged_bytes;
        worker->staged_bytes += round_up(chunk_bytes, BUFFER_ALIGNMENT);
        if (!read_remote(worker, transfer, staged, offset, chunk_bytes) ||
            !enqueue_copy(worker, transfer->local + offset, staged, chunk_bytes))
            return false;
    }
    return true;
}

/* Uploads from the staging buffer are in the same stream, so they complete before this overwrites
 * it. */
static bool enqueue_staged_download(struct worker *worker, int half, const char *memory,
                                    int64_t bytes)
{
    return enqueue_copy(worker, get_staging_half(worker, half), memory, bytes) &&
           worker_record_event(worker, EVENT_STAGED + half);
}

bool transfer_download_bytes(struct worker *worker, void *host, const void *memory, int64_t bytes)
{
    if (!bytes || can_copy_directly(worker->gpu, host, bytes))
        return (!bytes || enqueue_copy(worker, host, memory, bytes)) && worker_poll_stream(worker);
    int64_t capacity = worker->gpu->properties.staging_bytes;
    int half = 0;
    for (int64_t next_offset = 0; next_offset - capacity < bytes;
         next_offset += capacity, half = !half) {
        if (next_offset < bytes &&
            !enqueue_staged_download(worker, half, (const char *)memory + next_offset,
                                     min64(capacity, bytes - next_offset)))
            return false;
        if (!next_offset)
            continue;
        if (!worker_poll_event(worker, EVENT_STAGED + !half))
            return false;
        memcpy((char *)host + next_offset - capacity, get_staging_half(worker, !half),
               (size_t)min64(capacity, bytes - next_offset + capacity));
    }
    return true;
}

/* The GPU's bytes from `begin` to `end` are in the staging buffer. None is read past `limit`. */
struct staged_window {
    const char *begin, *end, *limit;
};

static bool download_run(struct worker *worker, struct staged_window *window, char *host,
                         const char *memory, int64_t bytes)
{
    while (bytes > 0) {
        if (memory < window->begin || memory >= window->end) {
            window->begin = memory;
            window->end =
                memory + min64(worker->gpu->properties.staging_bytes, window->limit - memory);
            if (!enqueue_staged_download(worker, 0, memory, window->end - memory) ||
                !worker_poll_event(worker, EVENT_STAGED))
                return false;
        }
        int64_t chunk_bytes = min64(bytes, window->end - memory);
        memcpy(host, worker->staging + (memory - window->begin), (size_t)chunk_bytes);
        host += chunk_bytes;
        memory += chunk_bytes;
        bytes -= chunk_bytes;
    }
    return true;
}

static bool download_strided(struct worker *worker, const struct transfer *transfer,
                             const struct view *view)
{
    /* Both sides have the same layout, so contiguous runs can be copied in address order. */
    struct view views[SLOT_COUNT] = {[SLOT_OUT] = *view};
    for (int i = 0; i < view->rank; i++) {
        views[SLOT_OUT].axis[i].stride = llabs(view->axis[i].stride);
        views[SLOT_OUT].axis[i].inner_stride = llabs(view->axis[i].inner_stride);
    }
    struct loop_nest nest;
    loop_nest_from_views(&nest, views);
    int first_outer_loop = nest.loop[0].stride[SLOT_OUT] == 1;
    int64_t element_bytes = dtype_get_size(view->dtype),
            run_length = first_outer_loop ? nest.loop[0].size : 1;
    struct staged_window window = {transfer->local, transfer->local,
                                   transfer->local + transfer->bytes};
    for (int64_t run = 0; run < nest.iteration_count / run_length; run++) {
        int64_t offset = 0, remaining = run;
        for (int i = first_outer_loop; i < nest.rank; remaining /= nest.loop[i++].size)
            offset += remaining % nest.loop[i].size * nest.loop[i].stride[SLOT_OUT] * element_bytes;
        if (!download_run(worker, &window, transfer->remote + offset, transfer->local + offset,
                          run_length * element_bytes))
            return false;
    }
    return true;
}

bool transfer_download(struct worker *worker, const struct transfer *transfers, int count,
                       const struct view *view)
{
    if (count == 1 && !transfers->remote_device)
        return view_count_bytes(view) == transfers->bytes
                   ? transfer_download_bytes(worker, transfers->remote, transfers->local,
                                             transfers->bytes)
                   : download_strided(worker, transfers, view);
    /* Small outputs of a batch's members come through the staging buffer in one copy. */
    struct staged_window window = {transfers->local, transfers->local,
                                   transfers->local + count * transfers->bytes};
    bool is_idle = false;
    for (const struct transfer *t = transfers; t < transfers + count; t++) {
        bool is_staged = !t->remote_device && !can_copy_directly(worker->gpu, t->remote, t->bytes);
        is_idle = is_staged && (is_idle || t == transfers);
        if (!(is_staged ? download_run(worker, &window, t->remote, t->local, t->bytes)
                        : enqueue_copy(worker, t->remote, t->local, t->bytes)))
            return false;
    }
    return is_idle || worker_poll_stream(worker);
}
