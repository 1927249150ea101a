/* Deletes the layers that no output depends on, such as those that a fused pattern replaces. */
#include <string.h>

#include "engine/graph/lowering/emit.h"

void delete_dead_layers(struct lowering *lowering)
{
    bool *is_read = lowering_allocate(lowering, lowering->buffer_count, sizeof *is_read);
    int first_live = lowering->layer_count;
    for (int i = lowering->layer_count - 1; i >= 0; i--) {
        const struct layer *layer = &lowering->layers[i];
        int out = layer->operand[SLOT_OUT].buffer;
        if (!is_read[out] && lowering->buffers[out].storage != STORAGE_OPERAND)
            continue;
        for (int slot = 0; slot < SLOT_OUT; slot++)
            is_read[layer->operand[slot].buffer] |= layer->operand[slot].array.dtype != DTYPE_NONE;
        if (--first_live != i)
            lowering->layers[first_live] = *layer;
    }
    lowering->layer_count -= first_live;
    if (first_live)
        memmove(lowering->layers, lowering->layers + first_live,
                (size_t)lowering->layer_count * sizeof *lowering->layers);
}
