/* Caches a graph's plans. */
#include <stdlib.h>
#include <string.h>

#include "engine/graph/compile.h"
#include "engine/planner.h"

struct cached_plan {
    struct cache_entry entry;
    uint64_t input_hash;
};

struct plan_key {
    const struct operand_list *operands;
    uint64_t input_hash;
    const struct device *device;
    const struct plan_options *options;
};

static struct plan_key make_plan_key(const struct operand_list *operands,
                                     const struct device *device,
                                     const struct plan_options *options)
{
    constexpr uint64_t MULTIPLIER = UINT64_C(0x9e3779b97f4a7c15);
    uint64_t hash = 0;
    for (int i = 0; i < operands->input_count; i++)
        for (int axis = 0; axis < operands->arrays[i].rank; axis++)
            hash = (hash + (uint64_t)operands->arrays[i].shape[axis]) * MULTIPLIER;
    for (int64_t i = 0; i < operands->static_bytes / (int64_t)sizeof hash; i++)
        hash = (hash + ((const uint64_t *)operands->static_values)[i]) * MULTIPLIER;
    return (struct plan_key){operands, hash, device, options};
}

static const struct compiled_graph *get_cached_state(const struct cache_entry *entry)
{
    return ((const struct plan *)entry->value)->state;
}

/* Compares all that determines the outputs' shapes. */
static bool has_inputs(const struct cache_entry *entry, const void *plan_key)
{
    const struct plan_key *key = plan_key;
    if (((const struct cached_plan *)entry)->input_hash != key->input_hash)
        return false;
    const struct operand_list *cached = &get_cached_state(entry)->operands,
                              *operands = key->operands;
    for (int i = 0; i < operands->input_count; i++)
        if (cached->arrays[i].dtype != operands->arrays[i].dtype ||
            !tensor_desc_shapes_equal(&cached->arrays[i], &operands->arrays[i]))
            return false;
    return !operands->static_bytes || memcmp(cached->static_values, operands->static_values,
                                             (size_t)operands->static_bytes) == 0;
}

struct plan *graph_find_plan_for_inputs(struct graph *graph, const struct operand_list *operands)
{
    const struct plan_key key = make_plan_key(operands, nullptr, nullptr);
    return cache_find(&graph->plans, has_inputs, &key);
}

static bool has_plan_key(const struct cache_entry *entry, const void *plan_key)
{
    const struct plan_key *key = plan_key;
    if (!has_inputs(entry, key) || entry->device != key->device)
        return false;
    const struct compiled_graph *state = get_cached_state(entry);
    bool equal = plan_options_equal(&((const struct plan *)entry->value)->options, key->options) &&
                 state->operands.output_count == key->operands->output_count;
    for (int i = 0; equal && i < operand_list_count(key->operands); i++)
        equal = tensor_desc_equal(&state->operands.arrays[i], &key->operands->arrays[i]);
    return equal;
}

static bool is_current_plan(const struct cache_entry *entry, const void *plan_key)
{
    return has_plan_key(entry, plan_key) &&
           get_cached_state(entry)->generation == planner_get_generation(entry->device);
}

struct plan *graph_cache_lookup(struct graph *graph, const struct device *device,
                                const struct operand_list *operands,
                                const struct plan_options *options)
{
    const struct plan_key key = make_plan_key(operands, device, options);
    return cache_find(&graph->plans, is_current_plan, &key);
}

enum convd_error graph_compile(struct graph *graph, struct device *device,
                               const struct operand_list *operands,
                               const struct plan_options *options,
                               struct pending_graph_plan *pending, struct error *error)
{
    if (options->forced[0])
        return SET_INVALID_ERROR(error,
                                 "the plan \"%.100s\" is forced, but a graph has a plan for each "
                                 "layer, so none can be forced",
                                 options->forced);
    return compile_graph(graph, device, operands, options, pending, error);
}

static void release_cached_plan(void *plan)
{
    plan_release(plan);
}

/* Returns the memory that only the plan with `state` holds. */
static int64_t count_private_bytes(const struct compiled_graph *state)
{
    int64_t bytes = state->charged_bytes;
    for (int i = 0; i < state->device_buffers.count; i++)
        if (state->device_buffers.buffers[i]->reference_count == 1)
            bytes += state->device_buffers.buffers[i]->bytes;
    return bytes;
}

enum convd_error graph_cache_plan(struct graph *graph, const struct pending_graph_plan *pending,
                                  struct error *error)
{
    if (!cache_setup_results(graph, pending, error))
        return error->code;
    struct cached_plan *cached = malloc(sizeof *cached);
    if (!cached)
        return error_set(error, CONVD_OUT_OF_MEMORY, "out of memory while caching a graph's plan");
    struct plan *plan = pending->plan;
    const struct compiled_graph *state = plan->state;
    int64_t capacity = graph->parent && graph->parent->segments[0] != graph
                           ? LATER_SEGMENT_PLAN_CACHE_BYTES
                           : GRAPH_PLAN_CACHE_BYTES;
    const struct plan_key key = make_plan_key(&state->operands, plan->device, &plan->options);
    cached->input_hash = key.input_hash;
    cached->entry = (struct cache_entry){
        .extra_weight = min64(count_private_bytes(state), capacity / GRAPH_MIN_CACHED_PLANS) - 1,
        .value = plan_retain(plan),
        .reference_count = &plan->reference_count,
        .release = release_cached_plan,
        .account = graph->account,
        .device = plan->device,
        .uses_host_memory = true};
    cache_insert(&graph->plans, &cached->entry, has_plan_key, &key, capacity);
    return CONVD_OK;
}

void pending_graph_plan_free(struct pending_graph_plan *pending)
{
    plan_release(pending->setup);
    plan_release(pending->plan);
    free(pending->setup_results);
    *pending = (struct pending_graph_plan){.plan = nullptr};
}
