/* Uploads and packs a graph's constants. The plan points directly at them and keeps them alive.
 * Their tensors, or the graph, also cache the packed weights, so that the plans for all input
 * shapes share them. */
#include <stdlib.h>
#include <string.h>

#include "engine/graph/compile.h"
#include "engine/job.h"
#include "engine/planner.h"

/* Transfers a reference to `device_buffer` to the plan, or to the setup plan unless
 * `is_read_by_run`, and returns its data. They have capacity for one reference per buffer and per
 * layer. */
static void *hold_buffer(struct graph_compiler *compiler, struct device_buffer *device_buffer,
                         bool is_read_by_run)
{
    struct compiled_graph *state = compiler->plan->state;
    struct buffer_list *list =
        is_read_by_run ? &state->device_buffers : compiler->pending->setup->state;
    list->buffers[list->count++] = device_buffer;
    return device_buffer->data;
}

static void bind_buffer(struct graph_compiler *compiler, int index,
                        struct device_buffer *device_buffer)
{
    struct constant_state *constant = &compiler->constants[index];
    compiler->buffer_bindings[index] =
        make_fixed_binding(hold_buffer(compiler, device_buffer, constant->is_read_by_run));
    constant->is_bound = true;
}

/* Offers `result` to its cache, which takes over its charge. If the cache does not take it, it
 * stays private to the plan and charged to the graph. */
static bool cache_setup_result(struct graph *graph, const struct setup_result *result,
                               struct error *error)
{
    struct device_buffer *buffer = result->buffer;
    struct quota_account *account = buffer->account;
    quota_refund_device_memory(account, buffer->bytes);
    buffer->account = nullptr;
    if (result->tensor)
        tensor_cache_insert(result->tensor, buffer, result->plan->packing_key,
                            result->plan->packing_key_size);
    else
        buffer_cache_insert(&graph->derived_constants,
                            graph->node_count * TENSOR_CACHE_ENTRIES_PER_DEVICE, account, buffer,
                            &result->digest, sizeof result->digest);
    if (buffer->account || !account)
        return true;
    if (!quota_charge_device_memory(account, buffer->bytes))
        return !error_set(error, CONVD_QUOTA_EXCEEDED,
                          "the graph's packed weights, of %" PRId64
                          " bytes, would exceed the memory limit of %" PRId64 " bytes",
                          buffer->bytes, (int64_t)account->limit_bytes);
    buffer->account = account;
    return true;
}

/* Returns a new reference to the cached buffer that `result` describes, or NULL. */
static struct device_buffer *find_setup_result(const struct graph_compiler *compiler,
                                               const struct setup_result *result)
{
    const struct device *device = compiler->plan->device;
    return result->tensor
               ? tensor_cache_lookup(result->tensor, device, result->plan->packing_key,
                                     result->plan->packing_key_size)
               : buffer_cache_lookup((struct cache *)&compiler->lowering.graph->derived_constants,
                                     device, &result->digest, sizeof result->digest);
}

/* Sets `result->buffer` to `bytes` for the setup job to write. They are cached if `is_shared`. */
static bool create_setup_result(struct graph_compiler *compiler, struct setup_result *result,
                                int64_t bytes, bool is_shared)
{
    const struct lowering *lowering = &compiler->lowering;
    struct pending_graph_plan *pending = compiler->pending;
    if (device_buffer_create(compiler->plan->device, bytes, lowering->graph->account,
                             &result->buffer, lowering->error))
        return false;
    result->is_shared = is_shared;
    pending->setup_results[pending->setup_result_count++] = *result;
    return true;
}

/* Copies `bytes` to a new device buffer. Returns NULL on
 * error. */
static struct device_buffer *upload_bytes(struct graph_compiler *compiler, struct job_operand from,
                                          int64_t bytes)
{
    const struct lowering *lowering = &compiler->lowering;
    struct device *device = compiler->plan->device;
    const struct tensor_desc array = {
        bytes % 4 ? DTYPE_I8 : DTYPE_I32, 1, {bytes % 4 ? bytes : bytes / 4}, {1}, false};
    const struct view view = view_from_tensor_desc(&array);
    const struct problem copy = {.op = OP_COPY, .view = {[SLOT_A] = view, [SLOT_OUT] = view}};
    struct job job = {.operand[SLOT_A] = from};
    struct tensor **to = &job.operand[SLOT_OUT].tensor;
    struct device_buffer *device_buffer = nullptr;
    if (!tensor_create(device, &array, lowering->graph->account, to, lowering->error) &&
        !planner_get_plan(device, &copy, &(struct plan_options){}, &job.plan, lowering->error)) {
        if (job_run(&job))
            *lowering->error = job.error;
        else
            device_buffer = device_buffer_retain((*to)->buffer);
    }
    plan_release(job.plan);
    tensor_release(*to);
    return device_buffer;
}

static bool bind_constant_tensor(struct graph_compiler *compiler, int index)
{
    struct device *device = compiler->plan->device;
    struct tensor *tensor = compiler->lowering.buffers[index].tensor;
    struct device_buffer *source = tensor->buffer;
    bool is_accessible =
        source->device == device || (source->device->host_memory && device->host_memory);
    struct device_buffer *device_buffer = is_accessible
                                              ? device_buffer_retain(source)
                                              : tensor_cache_lookup(tensor, device, nullptr, 0);
    if (!device_buffer) {
        /* Reading a tensor from another device caches a copy on this one, if its quota allows. */
        struct device_buffer *uploaded =
            upload_bytes(compiler, (struct job_operand){.tensor = tensor}, source->bytes);
        if (!uploaded)
            return false;
        device_buffer = tensor_cache_lookup(tensor, device, nullptr, 0);
        if (device_buffer)
            device_buffer_release(uploaded);
        else
            device_buffer = uploaded;
    }
    bind_buffer(compiler, index, device_buffer);
    return true;
}

static bool is_read(const struct constant_state *constant)
{
    return constant->is_read_by_run || constant->is_read_by_setup;
}

static bool is_host_constant(const struct graph_compiler *compiler, int index)
{
    return is_read(&compiler->constants[index]) &&
           compiler->lowering.buffers[index].storage == STORAGE_HOST;
}

/* Uploads all constants in host memory that layers read, in one copy. */
static bool upload_host_constants(struct graph_compiler *compiler)
{
    const struct lowering *lowering = &compiler->lowering;
    struct binding *bindings = compiler->buffer_bindings;
    int64_t bytes = 0;
    for (int i = 0; i < lowering->buffer_count; i++) {
        if (!is_host_constant(compiler, i))
            continue;
        bindings[i].offset = bytes;
        bytes += round_up(buffer_count_bytes(&lowering->buffers[i]), BUFFER_ALIGNMENT);
    }
    if (!bytes)
        return true;
    char *staging = calloc((size_t)bytes, 1);
    if (!staging)
        return fail_out_of_memory(lowering->error);
    for (int i = 0; i < lowering->buffer_count; i++)
        if (is_host_constant(compiler, i))
            memcpy(staging + bindings[i].offset, lowering->buffers[i].host,
                   (size_t)buffer_count_bytes(&lowering->buffers[i]));
    struct device_buffer *device_buffer =
        upload_bytes(compiler, (struct job_operand){.host = staging}, bytes);
    free(staging);
    if (!device_buffer)
        return false;
    const char *data = hold_buffer(compiler, device_buffer, true);
    for (int i = 0; i < lowering->buffer_count; i++)
        if (is_host_constant(compiler, i))
            bindings[i] = make_fixed_binding(data + bindings[i].offset);
    return true;
}

/* Binds the output of the constant `layer` if it is read. Unless it is cached, the layer's inputs
 * are then read too. */
static bool bind_derived_constant(struct graph_compiler *compiler, const struct layer *layer)
{
    const int out = layer->operand[SLOT_OUT].buffer;
    struct constant_state *constant = &compiler->constants[out];
    if (is_read(constant) && !constant->is_bound) {
        struct setup_result result = {.digest = constant->digest};
        result.buffer = find_setup_result(compiler, &result);
        constant->is_computed = !result.buffer;
        if (!result.buffer &&
            !create_setup_result(compiler, &result,
                                 buffer_count_bytes(&compiler->lowering.buffers[out]),
                                 constant->is_shared && constant->is_read_by_run))
            return false;
        bind_buffer(compiler, out, result.buffer);
    }
    for (int slot = 0; constant->is_computed && slot < SLOT_OUT; slot++)
        compiler->constants[layer->operand[slot].buffer].is_read_by_setup |=
            value_has_elements(&layer->operand[slot]);
    return true;
}

bool upload_constants(struct graph_compiler *compiler)
{
    const struct lowering *lowering = &compiler->lowering;
    for (int i = 0; i < lowering->layer_count; i++) {
        for (int slot = 0; slot < SLOT_OUT; slot++) {
            const struct value *operand = &lowering->layers[i].operand[slot];
            compiler->constants[operand->buffer].is_read_by_run |= value_has_elements(operand);
        }
    }
    bool ok = true;
    for (int i = compiler->constant_layer_count - 1; ok && i >= 0; i--)
        ok = bind_derived_constant(compiler, &compiler->constant_layers[i]);
    for (int i = 0; ok && i < lowering->buffer_count; i++)
        if (is_read(&compiler->constants[i]) && lowering->buffers[i].storage == STORAGE_TENSOR)
            ok = bind_constant_tensor(compiler, i);
    return ok && upload_host_constants(compiler);
}

bool get_packed_weights(struct graph_compiler *compiler, const struct layer *layer,
                        struct plan *child, const struct binding *bindings, void **packed)
{
    const struct value *b = &layer->operand[SLOT_B];
    /* A packing key does not include B's offset within its tensor. */
    struct setup_result result = {
        .tensor = b->offset ? nullptr : compiler->lowering.buffers[b->buffer].tensor,
        .plan = child};
    if (!result.tensor) {
        result.digest = get_constant_digest(compiler, b->buffer);
        digest_extend(&result.digest, &b->offset, sizeof b->offset);
        digest_extend(&result.digest, child->packing_key, child->packing_key_size);
    }
    result.buffer = find_setup_result(compiler, &result);
    if (!result.buffer) {
        if (!create_setup_result(compiler, &result, child->packed_bytes,
                                 result.tensor || compiler->constants[b->buffer].is_shared))
            return false;
        struct binding only_b[SLOT_COUNT];
        for (int slot = 0; slot < SLOT_COUNT; slot++)
            only_b[slot] = slot == SLOT_B ? bindings[slot] : make_fixed_binding(nullptr);
        struct plan *setup = compiler->pending->setup;
        plan_add_stage_range(setup, child, 0, child->stage_count[PHASE_PREPARE], only_b,
                             result.buffer->data);
        setup->cost_ns[PHASE_RUN] += child->cost_ns[PHASE_PREPARE];
    }
    *packed = hold_buffer(compiler, result.buffer, true);
    return true;
}

bool cache_setup_results(struct graph *graph, const struct pending_graph_plan *pending,
                         struct error *error)
{
    for (int i = 0; i < pending->setup_result_count; i++)
        if (pending->setup_results[i].is_shared &&
            !cache_setup_result(graph, &pending->setup_results[i], error))
            return false;
    return true;
}
