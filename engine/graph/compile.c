#include "engine/graph/compile.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/plan_search.h"
#include "engine/planner.h"

static void release_buffers(struct buffer_list *list)
{
    for (int i = 0; i < list->count; i++)
        device_buffer_release(list->buffers[i]);
    free(list->buffers);
}

static void destroy_setup_plan(struct plan *plan)
{
    release_buffers(plan->state);
}

static void destroy_graph_plan(struct plan *plan)
{
    struct compiled_graph *state = plan->state;
    release_buffers(&state->device_buffers);
    for (int i = 0; i < state->layer_count; i++)
        plan_release(state->layers[i].plan);
    plan_release(state->steps);
    free(state->operands.arrays);
    free(state->layers);
    quota_refund(state->account, state->charged_bytes);
}

static const struct solver solver_graph = {
    .name = "graph", .destroy = destroy_graph_plan, .state_size = sizeof(struct compiled_graph)};
static const struct solver solver_steps = {.name = "layers"};
/* Its state has the buffers that only it reads. */
static const struct solver solver_setup = {
    .name = "packing", .destroy = destroy_setup_plan, .state_size = sizeof(struct buffer_list)};

const struct compiled_graph *find_compiled_graph(const struct plan *plan)
{
    return plan->solver == &solver_graph ? plan->state : nullptr;
}

struct plan *create_aux_op_plan(struct device *device, const struct problem *problem,
                                const struct aux_op *aux_op)
{
    struct plan *plan = plan_create(device, device->aux_op->solver, 0, problem);
    if (!plan)
        return nullptr;
    device->aux_op->build(plan, aux_op);
    if (!plan->out_of_memory)
        return plan;
    plan_release(plan);
    return nullptr;
}

static bool plan_layer(struct graph_compiler *compiler, const struct layer *layer,
                       struct plan **child)
{
    struct lowering *lowering = &compiler->lowering;
    struct device *device = compiler->plan->device;
    struct problem problem;
    if (!build_layer_problem(lowering, layer, &problem, nullptr))
        return false;
    /* Every buffer starts aligned. */
    struct binding offsets[SLOT_COUNT];
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        offsets[slot] = (struct binding){
            BUFFER_FIXED,
            layer->operand[slot].offset * dtype_get_size(layer->operand[slot].array.dtype), 0};
    bindings_mark_unaligned(compiler->plan, offsets, &problem);
    const struct plan_options options =
        get_layer_options(lowering, layer, &compiler->plan->options);
    if (problem.op != OP_AUX)
        return !planner_get_plan(device, &problem, &options, child, lowering->error);
    if (device->has_failed_aux_ops)
        return !error_set(lowering->error, CONVD_UNSUPPORTED,
                          "the kernels of %s for this operator failed their probe", device->name);
    return (*child = create_aux_op_plan(device, &problem, &layer->aux_op)) ||
           fail_out_of_memory(lowering->error);
}

static bool add_layer_to_error(const struct lowering *lowering, const struct layer *layer)
{
    return !add_node_to_error(&lowering->graph->nodes[layer->node], layer->node, lowering->error);
}

static bool plan_layers(struct graph_compiler *compiler)
{
    const struct lowering *lowering = &compiler->lowering;
    for (int i = 0; i < lowering->layer_count; i++) {
        compiler->layers[i].first = compiler->layers[i].last = i;
        if (!plan_layer(compiler, &lowering->layers[i], &compiler->layers[i].plan))
            return add_layer_to_error(lowering, &lowering->layers[i]);
    }
    return true;
}

static void bind_operands(const struct graph_compiler *compiler, const struct layer *layer,
                          struct compiled_layer *compiled)
{
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        const struct value *value = &layer->operand[slot];
        struct binding *binding = &compiled->bindings[slot];
        *binding = make_fixed_binding(nullptr);
        if (!value_has_elements(value))
            continue;
        *binding = compiler->buffer_bindings[value->buffer];
        int64_t bytes = buffer_count_bytes(&compiler->lowering.buffers[value->buffer]);
        if (binding->buffer != BUFFER_FIXED)
            compiled->buffer_extents[slot] =
                (struct span){binding->offset, binding->offset + bytes};
        binding->offset += value->offset * dtype_get_size(value->array.dtype);
    }
}

/* Adds the constant layers whose results are not cached to the setup job. */
static bool add_constant_layers(struct graph_compiler *compiler)
{
    for (int i = 0; i < compiler->constant_layer_count; i++) {
        const struct layer *layer = &compiler->constant_layers[i];
        if (!compiler->constants[layer->operand[SLOT_OUT].buffer].is_computed)
            continue;
        struct plan *child = nullptr;
        if (!plan_layer(compiler, layer, &child))
            return add_layer_to_error(&compiler->lowering, layer);
        struct compiled_layer compiled;
        bind_operands(compiler, layer, &compiled);
        plan_add_all_stages(compiler->pending->setup, child, compiled.bindings);
        plan_release(child);
    }
    return true;
}

static bool bind_layer(struct graph_compiler *compiler, const struct layer *layer,
                       struct plan *child, struct compiled_layer *compiled)
{
    bind_operands(compiler, layer, compiled);
    compiled->packed = nullptr;
    return !child->problem.constant_b || !child->packed_bytes ||
           get_packed_weights(compiler, layer, child, compiled->bindings, &compiled->packed);
}

static void describe_layer(const struct layer *layer, const struct plan *child,
                           struct compiled_layer *compiled)
{
    const struct tensor_desc *out = &layer->operand[SLOT_OUT].array;
    size_t label_length = strlen(compiled->label);
    snprintf(compiled->label + label_length, sizeof compiled->label - label_length,
             label_length ? ",%s" : "%s", layer->label);
    compiled->node = label_length ? compiled->node : layer->node;
    compiled->aux_op = layer->aux_op;
    compiled->rank = out->rank;
    memcpy(compiled->shape, out->shape, sizeof compiled->shape);
    if (child->problem.op < OP_COPY)
        compiled->multiply_adds += problem_count_multiply_adds(&child->problem);
}

void add_layer_stages(struct plan *steps, struct plan *layer, const struct binding *bindings,
                      void *packed)
{
    if (packed)
        plan_add_stage_range(steps, layer, layer->stage_count[PHASE_PREPARE],
                             layer->stage_count[PHASE_RUN], bindings, packed);
    else
        plan_add_all_stages(steps, layer, bindings);
}

/* Adds the layer `head`, or the fused group that it starts. */
static bool add_step(struct graph_compiler *compiler, const struct planned_layer *head)
{
    const struct lowering *lowering = &compiler->lowering;
    struct compiled_graph *state = compiler->plan->state;
    struct compiled_layer *compiled = &state->layers[state->layer_count++];
    struct plan *steps = state->steps,
                *child = compiled->plan =
                    plan_retain(head->fused_plan ? head->fused_plan : head->plan);
    for (int i = head->first; i <= head->last; i++) {
        if (!bind_layer(compiler, &lowering->layers[i], compiler->layers[i].plan, compiled))
            return add_layer_to_error(lowering, &lowering->layers[i]);
        describe_layer(&lowering->layers[i], compiler->layers[i].plan, compiled);
        if (head->fused_plan)
            steps->device->graph_passes->bind_fused_layer(head->fused_plan, i - head->first,
                                                          compiled->bindings, compiled->packed);
    }

    state->checks_indices |= compiled->aux_op.axis_op.check_id != 0;
    compiled->first_stage = steps->stage_count[PHASE_RUN];
    if (head->fused_plan)
        plan_inline_stage_range(steps, child, 0, child->stage_count[PHASE_RUN]);
    else
        add_layer_stages(steps, child, compiled->bindings, compiled->packed);
    compiled->end_stage = steps->stage_count[PHASE_RUN];
    compiled->cost_ns = plan_get_cost_ns(child);
    return true;
}

bool plan_add_layer_sequence(struct plan *plan, struct plan *steps,
                             const struct compiled_layer *layers, int layer_count)
{
    plan->uses_contexts = !plan->device->host_memory;
    plan_reserve_workspace(plan, steps->workspace_bytes);
    for (int i = 0; i < layer_count; i++)
        plan->cost_ns[PHASE_RUN] += layers[i].cost_ns;
    plan_inline_stage_range(plan, steps, 0, steps->stage_count[PHASE_RUN]);
    return !plan->out_of_memory && !steps->out_of_memory;
}

static bool add_steps(struct graph_compiler *compiler)
{
    const struct lowering *lowering = &compiler->lowering;
    const struct compiled_graph *state = compiler->plan->state;
    for (int i = 0; i < lowering->layer_count; i = compiler->layers[i].last + 1)
        if (!add_step(compiler, &compiler->layers[i]))
            return false;
    return (!compiler->pending->setup->out_of_memory &&
            plan_add_layer_sequence(compiler->plan, state->steps, state->layers,
                                    state->layer_count)) ||
           fail_out_of_memory(lowering->error);
}

/* Stores the job's operands and the graph's output shapes in `plan`. Fails if memory ran out. */
static bool copy_operands(const struct lowering *lowering, struct plan *plan)
{
    struct compiled_graph *state = plan->state;
    int count = operand_list_count(lowering->operands);
    struct view *views = plan_create_operand_views(plan, lowering->operands->input_count, count);
    state->operands = *lowering->operands;
    struct tensor_desc *arrays = state->operands.arrays =
        calloc(1, (size_t)(count + lowering->graph->output_count) * sizeof *arrays +
                      (size_t)state->operands.static_bytes);
    if (!views || !arrays)
        return false;
    for (int i = 0; i < count; i++) {
        arrays[i] = lowering->operands->arrays[i];
        views[i] = view_from_tensor_desc(&arrays[i]);
    }
    state->outputs = arrays + count;
    state->operands.static_values = state->outputs + lowering->graph->output_count;
    if (state->operands.static_bytes)
        memcpy(state->operands.static_values, lowering->operands->static_values,
               (size_t)state->operands.static_bytes);
    for (int i = 0; i < lowering->graph->output_count; i++)
        state->outputs[i] = lowering_get_output(lowering, i);
    return true;
}

static bool init_compiler(struct graph_compiler *compiler, struct device *device,
                          const struct plan_options *options)
{
    const struct lowering *lowering = &compiler->lowering;
    struct pending_graph_plan *pending = compiler->pending;
    struct problem graph_problem = {.op = OP_GRAPH};
    pending->setup = plan_create(device, &solver_setup, 0, &(struct problem){.op = OP_COPY});
    pending->plan = compiler->plan = plan_create(device, &solver_graph, 0, &graph_problem);
    if (!pending->setup || !pending->plan || !copy_operands(lowering, pending->plan))
        return fail_out_of_memory(lowering->error);

    struct compiled_graph *state = compiler->plan->state;
    compiler->plan->options = *options;
    state->generation = planner_get_generation(device);
    int64_t bytes = (int64_t)sizeof *state + state->operands.static_bytes +
                    lowering->layer_count * (int64_t)HOST_BYTES_PER_LAYER +
                    (operand_list_count(lowering->operands) + lowering->graph->output_count) *
                        (int64_t)(sizeof(struct tensor_desc) + sizeof(struct view));
    if (!quota_charge(lowering->graph->account, bytes))
        return !error_set(lowering->error, CONVD_QUOTA_EXCEEDED,
                          "the graph's plan, of %" PRId64 " bytes, would exceed the memory limit",
                          bytes);
    state->account = lowering->graph->account;
    state->charged_bytes = bytes;

    size_t layers = (size_t)lowering->layer_count + 1, buffers = (size_t)lowering->buffer_count;
    state->steps = plan_create(device, &solver_steps, 0, &graph_problem);
    state->layers = calloc(layers, sizeof *state->layers);
    struct buffer_list *setup_buffers = pending->setup->state;
    state->device_buffers.buffers = calloc(layers + buffers, sizeof(struct device_buffer *));
    setup_buffers->buffers = calloc(buffers + 1, sizeof(struct device_buffer *));
    pending->setup_results =
        calloc(layers + (size_t)compiler->constant_layer_count, sizeof *pending->setup_results);
    compiler->layers = calloc(layers, sizeof *compiler->layers);
    compiler->buffer_bindings = calloc(buffers, sizeof *compiler->buffer_bindings);
    if (!state->steps || !state->layers || !state->device_buffers.buffers ||
        !setup_buffers->buffers || !pending->setup_results || !compiler->layers ||
        !compiler->buffer_bindings)
        return fail_out_of_memory(lowering->error);
    for (int i = 0; i < lowering->buffer_count; i++)
        compiler->buffer_bindings[i].buffer =
            BUFFER_FIRST_GRAPH_OPERAND + lowering->buffers[i].operand_index;
    return true;
}

enum convd_error compile_graph(const struct graph *graph, struct device *device,
                               const struct operand_list *operands,
                               const struct plan_options *options,
                               struct pending_graph_plan *pending, struct error *error)
{
    struct graph_compiler compiler = {.pending = pending};
    bool ok = lower_graph_for_device(&compiler.lowering, graph, device, operands, error) &&
              separate_constant_layers(&compiler, options) &&
              init_compiler(&compiler, device, options) && plan_layers(&compiler) &&
              (!device->graph_passes || device->graph_passes->optimize_layers(&compiler)) &&
              plan_workspace_offsets(&compiler) && upload_constants(&compiler) &&
              add_constant_layers(&compiler) && add_steps(&compiler);
    for (int i = 0; compiler.layers && i < compiler.lowering.layer_count; i++) {
        plan_release(compiler.layers[i].plan);
        plan_release(compiler.layers[i].fused_plan);
    }
    free(compiler.layers);
    free(compiler.constants);
    free(compiler.constant_layers);
    free(compiler.buffer_bindings);
    lowering_free(&compiler.lowering);
    if (!ok)
        pending_graph_plan_free(pending);
    return ok ? CONVD_OK : error->code;
}

const struct tensor_desc *graph_plan_get_outputs(const struct plan *plan)
{
    return ((const struct compiled_graph *)plan->state)->outputs;
}

const struct compiled_layer *graph_plan_get_layers(const struct plan *plan, int *count)
{
    const struct compiled_graph *state = plan->state;
    *count = state->layer_count;
    return state->layers;
}
