/* Emulated streams, events and graphs. Commands run as late as a real GPU may run them: only when
 * the host waits, and only those that the wait depends on. A missing wait therefore always gives a
 * wrong result. The waiting thread executes the commands; one thread at a time may use a stream and
 * its events. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"
#include "engine/gpu/backends/emulator/device.h"
#include "engine/gpu/backends/emulator/thread_block.h"

/* The position in `stream` after its first `command_count` commands. */
struct stream_position {
    struct stream *stream;
    int64_t command_count;
};

struct event {
    struct stream_position position;
    bool is_timed;
    int64_t completion_ns;
};

struct command {
    struct command *next;
    enum { COMMAND_COPY, COMMAND_LAUNCH, COMMAND_RECORD, COMMAND_FILL } kind;
    union {
        struct {
            void *destination;
            const void *source;
            size_t bytes;
        } copy;
        struct grid grid;
        struct event *event;
        struct {
            void *memory;
            int byte;
            size_t bytes;
        } fill;
    };
    size_t argument_bytes;
    int64_t output_region_id; /* of a launch */
    max_align_t arguments[];
};

struct graph_exec {
    struct command *first, **end;
    bool is_invalidated;
};

struct stream {
    struct gpu_context *context;
    struct graph_exec *capture; /* receives the launches during a capture, else NULL */
    struct command *first, **end;
    int64_t enqueued_count, completed_count;
    struct fibers *fibers;
};

static int run_grid(struct gpu_context *context, struct stream *stream, const struct grid *grid)
{
    if (grid->kernel == emulated_kernels[KERNEL_copy_bytes])
        return fibers_run(stream->fibers, grid) ? 0 : EMULATOR_DIVERGED;
    wait_while_paused(context);
    while (grid->is_faulty && context->settings[SETTING_KERNEL_FAULT] == KERNEL_HANGS)
        pause();
    if (should_inject_fault(context, SETTING_LOSE_DEVICE) ||
        (grid->is_faulty && context->settings[SETTING_KERNEL_FAULT] == KERNEL_LOSES_DEVICE))
        return EMULATOR_DEVICE_LOST;
    return fibers_run(stream->fibers, grid) ? 0 : EMULATOR_DIVERGED;
}

static void execute_command(struct gpu_context *context, struct stream *stream,
                            const struct command *command)
{
    int error;
    switch (command->kind) {
    case COMMAND_COPY:
        memcpy(command->copy.destination, command->copy.source, command->copy.bytes);
        break;
    case COMMAND_LAUNCH:
        error = run_grid(context, stream, &command->grid);
        if (error)
            context->sticky_error = error;
        break;
    case COMMAND_RECORD:
        command->event->completion_ns = clock_get_ns();
        break;
    case COMMAND_FILL:
        memset(command->fill.memory, command->fill.byte, command->fill.bytes);
        break;
    }
}

static bool is_position_reached(struct stream_position position)
{
    return !position.stream || position.stream->completed_count >= position.command_count;
}

static int run_until(struct gpu_context *context, struct stream_position position)
{
    struct stream *stream = position.stream;
    for (struct command *command; !is_position_reached(position) && (command = stream->first);) {
        if (!context->sticky_error)
            execute_command(context, stream, command);
        if (!(stream->first = command->next))
            stream->end = &stream->first;
        stream->completed_count++;
        free(command);
    }
    return context->sticky_error;
}

/* Invalidates the capture in progress, as a real driver does on any command but a launch. Returns
 * false if there is none. */
static bool invalidate_capture(struct stream *stream)
{
    if (stream->capture)
        stream->capture->is_invalidated = true;
    return stream->capture;
}

static int enqueue_command(struct gpu_context *context, struct stream *stream,
                           const struct command *prototype, const void *arguments,
                           size_t argument_bytes)
{
    if (prototype->kind != COMMAND_LAUNCH && invalidate_capture(stream))
        return EMULATOR_INVALID_CAPTURE;
    int error = context->sticky_error;
    struct command *command = error ? nullptr : malloc(sizeof *command + argument_bytes);
    if (!command)
        return error ? error : EMULATOR_OUT_OF_MEMORY;
    *command = *prototype;
    command->next = nullptr;
    command->argument_bytes = argument_bytes;
    if (arguments)
        command->grid.arguments = memcpy(command->arguments, arguments, argument_bytes);
    struct command ***end = stream->capture ? &stream->capture->end : &stream->end;
    **end = command;
    *end = &command->next;
    stream->enqueued_count += !stream->capture;
    return 0;
}

static void free_commands(struct command *first)
{
    for (struct command *command; (command = first); free(command))
        first = command->next;
}

int stream_create(struct gpu_context *context, bool, struct stream **stream)
{
    if (!(*stream = calloc(1, sizeof **stream)))
        return EMULATOR_OUT_OF_MEMORY;
    (*stream)->context = context;
    (*stream)->end = &(*stream)->first;
    return 0;
}

void stream_destroy(struct gpu_context *, struct stream *stream)
{
    free_commands(stream->first);
    fibers_destroy(stream->fibers);
    free(stream);
}

int stream_synchronize(struct gpu_context *context, struct stream *stream)
{
    context->call_counts[CALL_BLOCKING_WAIT]++;
    return invalidate_capture(stream)
               ? EMULATOR_INVALID_CAPTURE
               : run_until(context, (struct stream_position){stream, stream->enqueued_count});
}

bool emulator_synchronize_stream(struct stream *stream)
{
    return stream_synchronize(stream->context, stream) != EMULATOR_INVALID_CAPTURE;
}

int stream_record(struct gpu_context *context, struct stream *stream, struct event *event)
{
    int error = enqueue_command(
        context, stream, &(struct command){.kind = COMMAND_RECORD, .event = event}, nullptr, 0);
    if (!error)
        event->position = (struct stream_position){stream, stream->enqueued_count};
    return error;
}

static bool can_copy(struct gpu_context *context, const void *destination, const void *source,
                     int64_t bytes)
{
    return find_region_id(context, REGION_DEVICE, destination, bytes)
               ? find_region_id(context, REGION_DEVICE, source, bytes) ||
                     find_region_id(context, REGION_PINNED, source, bytes)
               : find_region_id(context, REGION_PINNED, destination, bytes) &&
                     find_region_id(context, REGION_DEVICE, source, bytes);
}

int stream_copy(struct gpu_context *context, struct stream *stream, void *destination,
                const void *source, int64_t bytes)
{
    context->call_counts[CALL_COPY]++;
    if (!can_copy(context, destination, source, bytes))
        return EMULATOR_INVALID_ADDRESS;
    const struct command copy = {.kind = COMMAND_COPY,
                                 .copy = {destination, source, (size_t)bytes}};
    return enqueue_command(context, stream, &copy, nullptr, 0);
}

int stream_fill(struct gpu_context *context, struct stream *stream, void *memory, int byte,
                int64_t bytes)
{
    context->call_counts[CALL_FILL]++;
    if (!find_region_id(context, REGION_DEVICE, memory, bytes))
        return EMULATOR_INVALID_ADDRESS;
    const struct command fill = {.kind = COMMAND_FILL, .fill = {memory, byte, (size_t)bytes}};
    return enqueue_command(context, stream, &fill, nullptr, 0);
}

static int64_t find_output_region_id(struct gpu_context *context, const struct operands *operands)
{
    return find_region_id(context, REGION_DEVICE, operands->data[SLOT_OUT], 1);
}

int stream_launch(struct gpu_context *context, struct stream *stream,
                  const struct launch_config *config, void *arguments, size_t argument_bytes)
{
    int thread_count = config->thread_count;
    if (should_inject_fault(context, SETTING_FAIL_LAUNCH) || config->block_count < 1 ||
        config->block_count * thread_count > UINT32_MAX || thread_count > MAX_BLOCK_THREADS ||
        thread_count % MAX_WAVE_SIZE)
        return EMULATOR_INVALID_LAUNCH;
    /* A's origin may be in the padding, outside any region, so it is not checked. */
    const struct operands *operands = arguments;
    bool is_copy = config->kernel == KERNEL_copy_bytes;
    context->call_counts[is_copy ? CALL_COPY : CALL_LAUNCH]++;
    for (int slot = SLOT_B; slot < SLOT_COUNT && !is_copy; slot++)
        if (operands->data[slot] &&
            !find_region_id(context, REGION_DEVICE, operands->data[slot], 0))
            return EMULATOR_INVALID_ADDRESS;
    if (is_copy && !can_copy(context, operands->data[SLOT_OUT], operands->data[SLOT_A],
                             ((const struct copy_bytes_arguments *)arguments)->bytes))
        return EMULATOR_INVALID_ADDRESS;
    if (!stream->fibers && !(stream->fibers = fibers_create()))
        return EMULATOR_OUT_OF_MEMORY;
    struct grid grid = {.kernel = emulated_kernels[config->kernel],
                        .block_count = config->block_count,
                        .shared_bytes = config->shared_bytes,
                        .is_faulty = context->is_faulty[config->kernel],
                        .has_wgmma = context->settings[SETTING_TENSOR_CORES] == TENSOR_CORE_WGMMA,
                        .thread_count = thread_count,
                        .wave_size = (int)context->settings[SETTING_WAVE],
                        .skipped_barrier = (int)context->settings[SETTING_SKIP_BARRIER]};
    struct command launch = {.kind = COMMAND_LAUNCH,
                             .grid = grid,
                             .output_region_id = find_output_region_id(context, operands)};
    return enqueue_command(context, stream, &launch, arguments, argument_bytes);
}

int capture_begin(struct gpu_context *, struct stream *stream)
{
    if (invalidate_capture(stream))
        return EMULATOR_INVALID_CAPTURE;
    if (!(stream->capture = calloc(1, sizeof *stream->capture)))
        return EMULATOR_OUT_OF_MEMORY;
    stream->capture->end = &stream->capture->first;
    return 0;
}

int capture_end(struct gpu_context *context, struct stream *stream, struct graph_exec **graph_exec)
{
    struct graph_exec *captured = stream->capture;
    stream->capture = nullptr;
    if (captured->is_invalidated || should_inject_fault(context, SETTING_FAIL_CAPTURE)) {
        graph_exec_destroy(context, captured);
        return EMULATOR_INVALID_CAPTURE;
    }
    *graph_exec = captured;
    return 0;
}

/* Loses the device if a captured launch writes to a region that has been freed since, even if its
 * address was reused, or if the host runs out of memory partway through the graph. */
int stream_launch_graph(struct gpu_context *context, struct stream *stream,
                        struct graph_exec *graph_exec)
{
    if (should_inject_fault(context, SETTING_FAIL_REPLAY))
        return EMULATOR_INVALID_LAUNCH;
    context->call_counts[CALL_GRAPH_LAUNCH]++;
    if (!stream->fibers && !(stream->fibers = fibers_create()))
        return EMULATOR_OUT_OF_MEMORY;
    for (const struct command *launch = graph_exec->first;
         launch && !context->sticky_error &&
         (launch->next || !context->settings[SETTING_CORRUPT_REPLAY]);
         launch = launch->next)
        if (find_output_region_id(context, launch->grid.arguments) != launch->output_region_id ||
            enqueue_command(context, stream, launch, launch->arguments, launch->argument_bytes))
            context->sticky_error = EMULATOR_DEVICE_LOST;
    return context->sticky_error;
}

void graph_exec_destroy(struct gpu_context *, struct graph_exec *graph_exec)
{
    free_commands(graph_exec->first);
    free(graph_exec);
}

int event_create(struct gpu_context *, bool is_timed, struct event **event)
{
    if (!(*event = calloc(1, sizeof **event)))
        return EMULATOR_OUT_OF_MEMORY;
    (*event)->is_timed = is_timed;
    return 0;
}

void event_destroy(struct gpu_context *, struct event *event)
{
    free(event);
}

int event_query(struct gpu_context *context, struct event *event, bool *is_complete)
{
    *is_complete = true;
    return run_until(context, event->position);
}

int event_get_elapsed_ns(struct gpu_context *context, struct event *start, struct event *end,
                         int64_t *elapsed_ns)
{
    *elapsed_ns = end->completion_ns - start->completion_ns;
    return start->is_timed && end->is_timed ? context->sticky_error : EMULATOR_INVALID_LAUNCH;
}
