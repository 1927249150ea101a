/* Moves the layers whose inputs are all constant out of a graph's runs. The setup job computes
 * them once. Those that derive from weights are cached with the graph, under a digest of how they
 * were computed, so that the plans for all input shapes share them. */
#include <stdlib.h>

#include "engine/graph/compile.h"

void digest_extend(constant_digest *digest, const void *data, size_t size)
{
    /* FNV-1a. Only a graph's own constants are compared, so a collision harms no one else. */
    const constant_digest prime = (constant_digest)1 << 88 | 0x13b;
    for (size_t i = 0; i < size; i++)
        *digest = (*digest ^ ((const unsigned char *)data)[i]) * prime;
}

#define EXTEND(digest, object) digest_extend(digest, &(object), sizeof(object))

static constexpr constant_digest INITIAL_DIGEST =
    (constant_digest)0x6c62272e07bb0142 << 64 | 0x62b821756295c58d;

constant_digest get_constant_digest(struct graph_compiler *compiler, int index)
{
    const struct buffer *buffer = &compiler->lowering.buffers[index];
    struct constant_state *constant = &compiler->constants[index];
    if (constant->digest)
        return constant->digest;
    constant->digest = INITIAL_DIGEST;
    EXTEND(&constant->digest, buffer->storage);
    constant->is_shared = buffer->storage == STORAGE_TENSOR;
    if (constant->is_shared)
        digest_extend(&constant->digest, (const void *)&buffer->tensor, sizeof(void *));
    if (buffer->storage == STORAGE_HOST)
        digest_extend(&constant->digest, buffer->host, (size_t)buffer_count_bytes(buffer));
    return constant->digest;
}

/* Extends the digest of the buffer that `layer` writes. */
static bool digest_layer(struct graph_compiler *compiler, const struct layer *layer,
                         const struct plan_options *job_options)
{
    struct problem problem;
    if (!build_layer_problem(&compiler->lowering, layer, &problem, nullptr))
        return false;
    const int out = layer->operand[SLOT_OUT].buffer;
    constant_digest digest = get_constant_digest(compiler, out);
    EXTEND(&digest, compiler->lowering.buffers[out].element_count);
    EXTEND(&digest, problem);
    EXTEND(&digest, layer->aux_op);
    /* These options determine the accuracy of a convolution or matmul. */
    if (layer_is_contraction(layer)) {
        const struct plan_options options =
            get_layer_options(&compiler->lowering, layer, job_options);
        const bool flags[] = {options.direct, options.tf32, options.nondeterministic};
        EXTEND(&digest, flags);
    }
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        const struct value *operand = &layer->operand[slot];
        if (!value_has_elements(operand))
            continue;
        constant_digest input = get_constant_digest(compiler, operand->buffer);
        EXTEND(&digest, input);
        EXTEND(&digest, operand->offset);
        compiler->constants[out].is_shared |= compiler->constants[operand->buffer].is_shared;
    }
    compiler->constants[out].digest = digest;
    return true;
}

bool separate_constant_layers(struct graph_compiler *compiler, const struct plan_options *options)
{
    struct lowering *lowering = &compiler->lowering;
    int count = 0;
    for (int i = 0; i < lowering->layer_count; i++)
        count += lowering->buffers[lowering->layers[i].operand[SLOT_OUT].buffer].is_constant;
    compiler->constants = calloc((size_t)lowering->buffer_count, sizeof *compiler->constants);
    compiler->constant_layers = calloc((size_t)count + 1, sizeof *compiler->constant_layers);
    if (!compiler->constants || !compiler->constant_layers)
        return fail_out_of_memory(lowering->error);
    for (int i = 0; count && i < lowering->layer_count; i++) {
        const struct layer *layer = &lowering->layers[i];
        if (!lowering->buffers[layer->operand[SLOT_OUT].buffer].is_constant) {
            lowering->layers[i - compiler->constant_layer_count] = *layer;
            continue;
        }
        if (!digest_layer(compiler, layer, options))
            return false;
        compiler->constant_layers[compiler->constant_layer_count++] = *layer;
    }
    lowering->layer_count -= count;
    return true;
}
