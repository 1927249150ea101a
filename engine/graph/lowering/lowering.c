#include "engine/graph/lowering/lowering.h"

#include <stdlib.h>
#include <string.h>

#include "engine/graph/lowering/emit.h"
#include "engine/graph/operators/normalization.h"
#include "engine/graph/passes/fuse_layers.h"

/* Bounds the tables and known values of one lowering. */
static constexpr int64_t MAX_ALLOCATED_BYTES = INT64_C(256) << 20;

struct lowering_allocation {
    struct lowering_allocation *next;
    alignas(max_align_t) char bytes[];
};

void abort_lowering(struct lowering *lowering)
{
    longjmp(*lowering->failure_target, 1);
}

void *lowering_allocate(struct lowering *lowering, int64_t count, size_t size)
{
    if (count > (MAX_ALLOCATED_BYTES - lowering->allocated_bytes) / (int64_t)size)
        FAIL_LOWERING(lowering,
                      "planning needs a table of %" PRId64
                      " entries, but the limit for a graph's tables is 256 MiB in total",
                      count);
    struct lowering_allocation *allocation = calloc(1, sizeof *allocation + (size_t)count * size);
    if (!allocation) {
        fail_out_of_memory(lowering->error);
        abort_lowering(lowering);
    }
    lowering->allocated_bytes += count * (int64_t)size;
    allocation->next = lowering->allocations;
    lowering->allocations = allocation;
    return allocation->bytes;
}

static struct value add_operand_buffer(struct lowering *lowering, int index)
{
    return add_buffer(lowering, (struct buffer){.storage = STORAGE_OPERAND, .operand_index = index},
                      lowering->operands->arrays[index]);
}

static struct value lower_input(struct lowering *lowering)
{
    while (lowering->graph->inputs[lowering->input_index] != lowering->node_index)
        lowering->input_index++;
    if (!graph_is_input_static(lowering->graph, lowering->input_index))
        return add_operand_buffer(lowering, lowering->input_index);
    struct tensor_desc array =
        make_dense(lowering, lowering->operands->arrays[lowering->input_index]);
    char *values = (char *)lowering->operands->static_values + lowering->static_offset;
    lowering->static_offset += get_static_input_bytes(&array);
    return add_buffer(lowering, (struct buffer){.storage = STORAGE_HOST, .host = values}, array);
}

static struct value lower_constant(struct lowering *lowering)
{
    const struct node *node = lowering->node;
    if (node->tensor)
        return add_buffer(lowering,
                          (struct buffer){.storage = STORAGE_TENSOR, .tensor = node->tensor},
                          node->tensor->array);
    struct tensor_desc array = {.dtype = node->settings.dtype, .rank = node->settings.rank};
    memcpy(array.shape, node->settings.shape, sizeof array.shape);
    return add_buffer(lowering,
                      (struct buffer){.storage = STORAGE_HOST, .host = (void *)node->data},
                      make_dense(lowering, array));
}

static struct value lower_numbers(struct lowering *lowering)
{
    return emit_numbers(lowering, lowering->node, lowering->node->settings.dtype);
}

static struct value lower_output(struct lowering *lowering)
{
    struct value x = get_input(lowering, 0);
    if (x.array.dtype != lowering->node->settings.dtype)
        FAIL_LOWERING(lowering, "the output is %s, but is declared as %s",
                      dtype_get_name(x.array.dtype),
                      dtype_get_name(lowering->node->settings.dtype));
    return x;
}

/* The operator has set its value. */
static struct value lower_extra_output(struct lowering *lowering)
{
    struct value value = lowering->values[lowering->node_index];
    if (!value.array.dtype)
        FAIL_UNSUPPORTED(lowering, "output %d of %s is not supported with these attributes",
                         lowering->node_index - lowering->node->inputs[0] + 1,
                         node_get_kind_name(&lowering->graph->nodes[lowering->node->inputs[0]]));
    return value;
}

static struct value lower_operator(struct lowering *lowering)
{
#define LOWERING_ENTRY(name, function, ...) lower_##function,
    static node_lowering *const functions[OPERATOR_COUNT] = {nullptr, OPERATORS(LOWERING_ENTRY)};
#undef LOWERING_ENTRY
    return functions[lowering->node->operator_id](lowering);
}

static node_lowering *const lowerings[NODE_KIND_COUNT] = {
    [NODE_INPUT] = lower_input,
    [NODE_CONSTANT] = lower_constant,
    [NODE_NUMBERS] = lower_numbers,
    [NODE_CONV] = lower_convolution,
    [NODE_DECONV] = lower_convolution,
    [NODE_MATMUL] = lower_matmul,
    [NODE_ADD] = lower_elementwise,
    [NODE_SUBTRACT] = lower_elementwise,
    [NODE_MULTIPLY] = lower_elementwise,
    [NODE_DIVIDE] = lower_elementwise,
    [NODE_MINIMUM] = lower_elementwise,
    [NODE_MAXIMUM] = lower_elementwise,
    [NODE_PRELU] = lower_elementwise,
    [NODE_ACTIVATION] = lower_activation,
    [NODE_HARD_SIGMOID] = lower_elementwise,
    [NODE_TANH] = lower_elementwise,
    [NODE_ERF] = lower_elementwise,
    [NODE_SQRT] = lower_elementwise,
    [NODE_EXP] = lower_elementwise,
    [NODE_MAX_POOL] = lower_pool,
    [NODE_AVERAGE_POOL] = lower_pool,
    [NODE_MEAN] = lower_mean,
    [NODE_LAYER_NORM] = lower_layer_norm,
    [NODE_SOFTMAX] = lower_softmax,
    [NODE_RESIZE] = lower_resize,
    [NODE_PAD] = lower_pad,
    [NODE_CONCAT] = lower_concat,
    [NODE_SLICE] = lower_slice,
    [NODE_SPLIT] = lower_split,
    [NODE_RESHAPE] = lower_reshape,
    [NODE_FLATTEN] = lower_flatten,
    [NODE_SQUEEZE] = lower_squeeze,
    [NODE_UNSQUEEZE] = lower_unsqueeze,
    [NODE_TRANSPOSE] = lower_transpose,
    [NODE_EXPAND] = lower_expand,
    [NODE_GATHER] = lower_gather,
    [NODE_SHAPE] = lower_shape,
    [NODE_CAST] = lower_cast,
    [NODE_FLOOR] = lower_elementwise,
    [NODE_CEIL] = lower_elementwise,
    [NODE_EQUAL] = lower_elementwise,
    [NODE_WHERE] = lower_where,
    [NODE_OPERATOR] = lower_operator,
    [NODE_EXTRA_OUTPUT] = lower_extra_output,
    [NODE_OUTPUT] = lower_output,
};

static void set_current_node(struct lowering *lowering, int node_index)
{
    lowering->node_index = node_index;
    lowering->node = &lowering->graph->nodes[node_index];
}

static void lower_nodes(struct lowering *lowering)
{
    const struct graph *graph = lowering->graph;
    lowering->values = lowering_allocate(lowering, graph->node_count, sizeof *lowering->values);
    for (int i = 0; i < graph->node_count; i++) {
        set_current_node(lowering, i);
        if (!graph->uses[i].live || !is_branch_taken(lowering, graph->uses[i].branch))
            continue;
        lowering->values[i] = lowerings[lowering->node->kind](lowering);
        match_normalization(lowering);
    }
}

bool lowering_run_step(struct lowering *lowering, void (*step)(struct lowering *))
{
    jmp_buf failure_target;
    lowering->failure_target = &failure_target;
    lowering->node = nullptr;
    if (setjmp(failure_target)) {
        if (lowering->node)
            add_node_to_error(lowering->node, lowering->node_index, lowering->error);
        lowering->failure_target = nullptr;
        return false;
    }
    step(lowering);
    lowering->failure_target = nullptr;
    return true;
}

struct tensor_desc lowering_get_output(const struct lowering *lowering, int index)
{
    int node = lowering->graph->outputs[index].node;
    struct tensor_desc array = lowering->values[node].array;
    /* A segment's output is empty if its branch is not taken. */
    if (!array.dtype)
        return (struct tensor_desc){.dtype = DTYPE_F32, .rank = 1};
    const struct graph *parent = lowering->graph->parent;
    bool is_final = !parent || parent->segments[parent->segment_count - 1] == lowering->graph;
    array.dtype = is_final && lowering->graph->uses[node].is_numbers ? DTYPE_F32 : array.dtype;
    return array;
}

static void write_outputs(struct lowering *lowering)
{
    const struct graph *graph = lowering->graph;
    const int first_output = lowering->operands->input_count;
    const bool is_concatenated = lowering->operands->output_count < graph->output_count;
    const struct tensor_desc *out = &lowering->operands->arrays[first_output];
    struct value destination = {};
    int64_t written = 0;
    for (int i = 0; i < graph->output_count; i++) {
        set_current_node(lowering, graph->outputs[i].node);
        if (!lowering->values[lowering->node_index].array.dtype)
            continue;
        if (i == 0 || !is_concatenated)
            destination = add_operand_buffer(lowering, first_output + i);
        struct value value =
            emit_cast(lowering, lowering->values[lowering->node_index], destination.array.dtype);
        if (is_concatenated) {
            int64_t step = out->shape[0] > 1 ? out->strides[0] : 0;
            destination.offset = written * step;
            destination.array = make_dense(lowering, value.array);
            for (int axis = 0; axis < destination.array.rank; axis++)
                destination.array.strides[axis] *= step;
        }
        emit_copy(lowering, value, destination);
        written += tensor_desc_count_elements(&destination.array);
    }
}

static void finish_layers(struct lowering *lowering)
{
    write_outputs(lowering);
    lowering->node = nullptr;
    delete_dead_layers(lowering);
    fuse_layers(lowering);
}

bool lower_graph(struct lowering *lowering, const struct graph *graph,
                 const struct operand_list *operands, struct error *error)
{
    *lowering = (struct lowering){.graph = graph, .operands = operands, .error = error};
    if (!lowering_run_step(lowering, lower_nodes) || complete_lowered_outputs(lowering))
        return false;
    struct concat_alias *concat_aliases = calloc((size_t)graph->node_count, sizeof *concat_aliases);
    if (!concat_aliases)
        return fail_out_of_memory(error);
    if (!choose_concat_aliases(lowering, concat_aliases)) {
        free(concat_aliases);
        return lowering_run_step(lowering, finish_layers);
    }
    lowering_free(lowering);
    *lowering = (struct lowering){
        .graph = graph, .operands = operands, .error = error, .concat_aliases = concat_aliases};
    return lowering_run_step(lowering, lower_nodes) && lowering_run_step(lowering, finish_layers);
}

void lowering_free(struct lowering *lowering)
{
    while (lowering->allocations) {
        struct lowering_allocation *allocation = lowering->allocations;
        lowering->allocations = allocation->next;
        free(allocation);
    }
    free(lowering->scratch);
    free(lowering->concat_aliases);
    free(lowering->buffers);
    free(lowering->layers);
}
