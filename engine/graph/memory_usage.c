#include "engine/graph/memory_usage.h"

#include <search.h>

#include "engine/graph/compile.h"

struct usage_sum {
    struct graph_memory_usage usage;
    void *counted_buffers; /* a search tree, because plans and tensors share buffers */
};

static int compare_addresses(const void *a, const void *b)
{
    return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

static void add_buffer(struct usage_sum *sum, const struct device_buffer *buffer)
{
    if (tfind(buffer, &sum->counted_buffers, compare_addresses) ||
        !tsearch(buffer, &sum->counted_buffers, compare_addresses))
        return;
    sum->usage.charged_bytes += buffer->bytes;
    sum->usage.gpu_bytes += buffer->device->host_memory ? 0 : buffer->bytes;
}

static void add_cached_buffer(const struct cache_entry *entry, void *sum)
{
    add_buffer(sum, entry->value);
}

static void add_plan(const struct cache_entry *entry, void *context)
{
    struct usage_sum *sum = context;
    const struct compiled_graph *state = ((const struct plan *)entry->value)->state;
    sum->usage.charged_bytes += state->charged_bytes;
    for (int i = 0; i < state->device_buffers.count; i++)
        add_buffer(sum, state->device_buffers.buffers[i]);
}

static void add_caches(struct usage_sum *sum, const struct graph *graph)
{
    sum->usage.charged_bytes += graph->charged_bytes;
    cache_visit(&graph->plans, add_plan, sum);
    cache_visit(&graph->derived_constants, add_cached_buffer, sum);
}

static void ignore_key(void *)
{
}

struct graph_memory_usage graph_get_memory_usage(const struct graph *graph)
{
    struct usage_sum sum = {};
    for (int i = 0; i < graph->node_count; i++) {
        const struct tensor *tensor = graph->nodes[i].tensor;
        if (!tensor)
            continue;
        add_buffer(&sum, tensor->buffer);
        cache_visit(&tensor->cached_buffers, add_cached_buffer, &sum);
    }
    add_caches(&sum, graph);
    for (int i = 0; i < graph->segment_count; i++)
        add_caches(&sum, graph->segments[i]);
    tdestroy(sum.counted_buffers, ignore_key);
    return sum.usage;
}
