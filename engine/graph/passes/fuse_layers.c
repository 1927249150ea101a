#include "engine/graph/passes/fuse_layers.h"

#include <stdlib.h>
#include <string.h>

#include "engine/graph/lowering/emit.h"

/* An elementwise layer interleaves or separates this many channels as fast as a copy does. */
static constexpr int MAX_INTERLEAVED_CHANNELS = 4;

struct buffer_use {
    int reader_count, writer_count; /* of operands, in the whole graph */
    int64_t written_count;          /* of elements, in the whole graph */
    /* Among the layers before the current one; NO_LAYER if there is none. */
    int last_writer, last_user;
};

struct fusion {
    struct lowering *lowering;
    struct buffer_use *uses; /* by buffer */
};

static void count_reads(struct fusion *fusion, const struct layer *layer, int increment)
{
    for (int slot = SLOT_A; slot < SLOT_OUT; slot++)
        if (layer->operand[slot].array.dtype)
            fusion->uses[layer->operand[slot].buffer].reader_count += increment;
}

static void record_accesses(struct fusion *fusion, const struct layer *layer)
{
    const int index = (int)(layer - fusion->lowering->layers);
    for (int slot = SLOT_A; slot < SLOT_COUNT; slot++) {
        if (!layer->operand[slot].array.dtype)
            continue;
        struct buffer_use *use = &fusion->uses[layer->operand[slot].buffer];
        use->last_user = (int)max64(use->last_user, index);
        if (slot == SLOT_OUT)
            use->last_writer = (int)max64(use->last_writer, index);
    }
}

/* Returns whether no element of `buffer` is written twice, so that accesses to different elements
 * can be reordered freely. */
static bool is_written_once(const struct fusion *fusion, int buffer)
{
    return fusion->uses[buffer].written_count <= fusion->lowering->buffers[buffer].element_count;
}

/* Replaces `kept` with `fused`, which also does the work of `deleted`. */
static void replace_layers(struct fusion *fusion, struct layer *kept, struct layer *deleted,
                           const struct layer *fused)
{
    count_reads(fusion, kept, -1);
    count_reads(fusion, deleted, -1);
    count_reads(fusion, fused, 1);
    *kept = *fused;
    deleted->operand[SLOT_OUT].array.dtype = DTYPE_NONE;
    record_accesses(fusion, kept);
}

/* Returns the layer that computes the input `slot` of `consumer` for no other reader, or NULL. */
static struct layer *find_producer(const struct fusion *fusion, const struct layer *consumer,
                                   int slot)
{
    const struct value *input = &consumer->operand[slot];
    if (!input->array.dtype)
        return nullptr;
    const struct buffer_use *use = &fusion->uses[input->buffer];
    const struct buffer *buffers = fusion->lowering->buffers, *buffer = &buffers[input->buffer];
    if (buffer->storage != STORAGE_WORKSPACE || use->reader_count != 1 || use->writer_count != 1 ||
        use->last_writer == NO_LAYER ||
        buffer->is_constant != buffers[consumer->operand[SLOT_OUT].buffer].is_constant)
        return nullptr;
    struct layer *producer = &fusion->lowering->layers[use->last_writer];
    return producer->operand[SLOT_OUT].array.dtype == input->array.dtype ? producer : nullptr;
}

static bool is_copy(const struct layer *layer)
{
    return (layer->operation == OPERATION_COPY ||
            (layer_is_elementwise(layer) && !layer->aux_op.expression.instruction_count)) &&
           layer->operand[SLOT_A].array.dtype == layer->operand[SLOT_OUT].array.dtype &&
           !layer->activation.kind && !layer->operand[SLOT_BIAS].array.dtype &&
           !layer->operand[SLOT_RESIDUAL].array.dtype;
}

/* Sets the label of `fused`. A node with several layers appears once, and a copy not at all. */
static void join_labels(struct layer *fused, const struct layer *producer,
                        const struct layer *consumer)
{
    memcpy(fused->label, producer->label, sizeof fused->label);
    const char *last_name = strrchr(producer->label, '+'), *label = consumer->label;
    last_name = last_name ? last_name + 1 : producer->label;
    const size_t length = strcspn(label, "+");
    if (producer->node == consumer->node && strlen(last_name) == length &&
        strncmp(last_name, label, length) == 0)
        label += length + (label[length] == '+');
    if (*label && !is_copy(consumer))
        extend_label(fused, label);
}

/* Returns whether `fused`, the `producer` with another output, is as fast as that. */
static bool is_output_suitable(const struct lowering *lowering, const struct layer *producer,
                               const struct layer *fused)
{
    const struct tensor_desc *before = &producer->operand[SLOT_OUT].array,
                             *after = &fused->operand[SLOT_OUT].array;
    const bool is_operand =
        lowering->buffers[fused->operand[SLOT_OUT].buffer].storage == STORAGE_OPERAND;
    const bool is_spatial =
        producer->aux_op.kind == AUX_OP_POOL || producer->aux_op.kind == AUX_OP_RESAMPLE;
    /* A client can change an operand during the run, so a kernel that might use its own output as
     * an index or a size must not write there. */
    if (is_operand && producer->operation == OPERATION_COUNT && dtype_is_integer(after->dtype))
        return false;
    if (producer->operation == OPERATION_COPY)
        return true;
    bool has_same_strides = true, is_forward = true;
    for (int i = 0; i < after->rank; i++) {
        has_same_strides &= after->shape[i] == 1 || after->strides[i] == before->strides[i];
        is_forward &= after->strides[i] >= 0;
    }
    return has_same_strides ||
           ((layer_is_contraction(producer) || is_spatial) && !is_operand && is_forward &&
            find_innermost_axis(before) == find_innermost_axis(after));
}

static bool fuse_bias(struct layer *layer, struct value addend)
{
    const struct tensor_desc *array = &addend.array;
    const bool is_matmul = layer->operation == OPERATION_MATMUL;
    const int channel_axis = is_matmul ? array->rank - 1 : AXIS_C;
    if (layer->operand[SLOT_BIAS].array.dtype ||
        (is_matmul && layer->operand[SLOT_B].array.rank < 2))
        return false;
    for (int i = 0; i < array->rank; i++)
        if (array->shape[i] > 1 && array->strides[i] != (i == channel_axis))
            return false;
    addend.array = (struct tensor_desc){array->dtype, 1, {array->shape[channel_axis]}, {1}, false};
    layer->operand[SLOT_BIAS] = addend;
    return true;
}

static bool fuse_residual(struct layer *layer, struct value addend)
{
    /* A residual in another layout would move a convolution's whole epilogue into a separate
     * copy. */
    if (layer->operand[SLOT_RESIDUAL].array.dtype ||
        find_innermost_axis(&addend.array) != find_innermost_axis(&layer->operand[SLOT_OUT].array))
        return false;
    layer->operand[SLOT_RESIDUAL] = addend;
    return true;
}

/* Adds the function of the elementwise `consumer` to the epilogue of `fused`, a copy of the
 * `producer` of its input `slot`. */
static bool extend_epilogue(const struct fusion *fusion, struct layer *fused,
                            const struct layer *producer, const struct layer *consumer, int slot)
{
    const struct instruction *instruction = consumer->aux_op.expression.instructions;
    if (!layer_is_contraction(producer) || producer->activation.kind ||
        consumer->aux_op.expression.instruction_count != 1)
        return false;
    if (instruction->function == AUX_OP_ACTIVATION) {
        fused->activation = (struct activation){instruction->activation, instruction->parameter[0],
                                                instruction->parameter[1]};
        return true;
    }
    const struct value *other = &consumer->operand[slot == SLOT_A ? SLOT_B : SLOT_A];
    struct value addend;
    return instruction->function == AUX_OP_ADD && other->array.dtype &&
           fusion->uses[other->buffer].last_writer < producer - fusion->lowering->layers &&
           translate_view(&consumer->operand[slot], other, &producer->operand[SLOT_OUT], &addend) &&
           (fuse_bias(fused, addend) || fuse_residual(fused, addend));
}

static bool is_valid_layer(struct lowering *lowering, const struct layer *layer)
{
    struct error *error = lowering->error, ignored_error;
    struct problem problem;
    lowering->error = &ignored_error;
    const bool is_valid = build_layer_problem(lowering, layer, &problem, nullptr);
    lowering->error = error;
    return is_valid;
}

/* Tries to make the producer of the input `slot` do the work of `consumer`. */
static bool fuse_into_producer(struct fusion *fusion, struct layer *consumer, int slot)
{
    struct layer *producer = find_producer(fusion, consumer, slot);
    if (!producer || layer_is_elementwise(producer))
        return false;
    const struct value *input = &consumer->operand[slot], *out = &consumer->operand[SLOT_OUT];
    struct layer fused = *producer;
    const bool is_fused =
        tensor_desc_count_elements(&input->array) ==
            tensor_desc_count_elements(&producer->operand[SLOT_OUT].array) &&
        (is_written_once(fusion, out->buffer) ||
         fusion->uses[out->buffer].last_user < producer - fusion->lowering->layers) &&
        translate_view(input, out, &producer->operand[SLOT_OUT], &fused.operand[SLOT_OUT]) &&
        is_output_suitable(fusion->lowering, producer, &fused) &&
        (is_copy(consumer) || extend_epilogue(fusion, &fused, producer, consumer, slot)) &&
        is_valid_layer(fusion->lowering, &fused);
    if (is_fused) {
        join_labels(&fused, producer, consumer);
        replace_layers(fusion, producer, consumer, &fused);
    }
    return is_fused;
}

/* Returns how many operands the elementwise `layer` accesses one element at a time. */
static int count_strided_operands(const struct layer *layer)
{
    const int axis = find_innermost_axis(&layer->operand[SLOT_OUT].array);
    if (axis < 0 || layer->operand[SLOT_OUT].array.shape[axis] <= MAX_INTERLEAVED_CHANNELS)
        return 0;
    int count = 0;
    for (int slot = SLOT_A; slot < SLOT_OUT && layer->operand[slot].array.dtype; slot++)
        count += llabs(layer->operand[slot].array.strides[axis]) > MAX_INTERLEAVED_CHANNELS;
    return count;
}

/* Tries to make `consumer` compute its input `slot` itself. */
static bool inline_producer(struct fusion *fusion, struct layer *consumer, int slot)
{
    struct layer *producer = find_producer(fusion, consumer, slot), merged;
    /* A broadcast would repeat the producer's work. */
    if (!producer || !layer_is_elementwise(producer) ||
        tensor_desc_count_elements(&consumer->operand[slot].array) >
            tensor_desc_count_elements(&producer->operand[SLOT_OUT].array))
        return false;
    for (int i = SLOT_A; i < SLOT_OUT && producer->operand[i].array.dtype; i++) {
        const int buffer = producer->operand[i].buffer;
        if (!is_written_once(fusion, buffer) &&
            fusion->uses[buffer].last_writer > producer - fusion->lowering->layers)
            return false;
    }
    /* The copy kernels transpose faster than the elementwise ones. */
    if (!merge_expressions(producer, consumer, slot, &merged) ||
        count_strided_operands(&merged) >
            count_strided_operands(producer) +
                (consumer->operation == OPERATION_COPY ? 0 : count_strided_operands(consumer)))
        return false;
    join_labels(&merged, producer, consumer);
    replace_layers(fusion, consumer, producer, &merged);
    return true;
}

static void fuse_with_producers(struct fusion *fusion, struct layer *layer)
{
    if (layer_is_elementwise(layer) || is_copy(layer)) {
        if (fuse_into_producer(fusion, layer, SLOT_A) || fuse_into_producer(fusion, layer, SLOT_B))
            return;
        /* Inlining renumbers the slots, and may leave another input with a single reader. */
        for (int slot = SLOT_A; slot < SLOT_OUT;)
            slot = inline_producer(fusion, layer, slot) ? SLOT_A : slot + 1;
    }
    record_accesses(fusion, layer);
}

void fuse_layers(struct lowering *lowering)
{
    struct fusion fusion = {
        lowering, lowering_allocate(lowering, lowering->buffer_count, sizeof *fusion.uses)};
    struct layer *layers = lowering->layers;
    for (int i = 0; i < lowering->buffer_count; i++)
        fusion.uses[i].last_writer = fusion.uses[i].last_user = NO_LAYER;
    for (int i = 0; i < lowering->layer_count; i++) {
        const struct value *out = &layers[i].operand[SLOT_OUT];
        count_reads(&fusion, &layers[i], 1);
        fusion.uses[out->buffer].writer_count++;
        fusion.uses[out->buffer].written_count += tensor_desc_count_elements(&out->array);
    }
    for (int i = 0; i < lowering->layer_count; i++)
        fuse_with_producers(&fusion, &layers[i]);

    int kept_count = 0;
    for (int i = 0; i < lowering->layer_count; i++)
        if (layers[i].operand[SLOT_OUT].array.dtype)
            layers[kept_count++] = layers[i];
    lowering->layer_count = kept_count;
}
