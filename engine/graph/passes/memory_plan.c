/* Assigns each intermediate buffer the lowest workspace offset that is free from its first use to
 * its last, so that a run reuses memory while it is still in the cache. */
#include <stdlib.h>
#include <string.h>

#include "engine/graph/compile.h"

struct live_range {
    int64_t begin, end;
    int last_layer;
};

/* Sorted by offset. */
struct live_ranges {
    struct live_range *ranges;
    int count;
    int64_t peak_bytes;
};

static void expire_ranges(struct live_ranges *live, int layer)
{
    int retained_count = 0;
    for (int i = 0; i < live->count; i++)
        if (live->ranges[i].last_layer >= layer)
            live->ranges[retained_count++] = live->ranges[i];
    live->count = retained_count;
}

static int64_t allocate_range(struct live_ranges *live, int64_t bytes, int last_layer)
{
    int64_t begin = 0;
    int i = 0;
    for (; i < live->count && live->ranges[i].begin - begin < bytes; i++)
        begin = live->ranges[i].end;
    memmove(&live->ranges[i + 1], &live->ranges[i],
            (size_t)(live->count++ - i) * sizeof *live->ranges);
    live->ranges[i] = (struct live_range){begin, begin + bytes, last_layer};
    live->peak_bytes = max64(live->peak_bytes, begin + bytes);
    return begin;
}

bool plan_workspace_offsets(struct graph_compiler *compiler)
{
    const struct lowering *lowering = &compiler->lowering;
    struct live_ranges live = {.ranges =
                                   calloc((size_t)lowering->layer_count + 1, sizeof *live.ranges)};
    int *last_layer = calloc((size_t)lowering->buffer_count, sizeof *last_layer);
    bool ok = (live.ranges && last_layer) || fail_out_of_memory(lowering->error);
    for (int i = 0; ok && i < lowering->layer_count; i++)
        for (int slot = 0; slot < SLOT_COUNT; slot++)
            if (lowering->layers[i].operand[slot].array.dtype)
                last_layer[lowering->layers[i].operand[slot].buffer] = compiler->layers[i].last;

    for (int i = 0; ok && i < lowering->layer_count; i++) {
        int out = lowering->layers[i].operand[SLOT_OUT].buffer;
        /* Fused layers need no workspace for the values between them, and need all their other
         * operands at once. */
        if (lowering->buffers[out].storage != STORAGE_WORKSPACE || last_layer[out] == NO_LAYER ||
            i < compiler->layers[i].last)
            continue;
        expire_ranges(&live, i);
        int64_t bytes = round_up(buffer_count_bytes(&lowering->buffers[out]), BUFFER_ALIGNMENT);
        compiler->buffer_bindings[out] =
            (struct binding){BUFFER_WORKSPACE, allocate_range(&live, bytes, last_layer[out]), 0};
        last_layer[out] = NO_LAYER;
    }
    struct compiled_graph *state = compiler->plan->state;
    plan_reserve_workspace(state->steps, state->temporary_bytes = live.peak_bytes);
    free(live.ranges);
    free(last_layer);
    return ok;
}
