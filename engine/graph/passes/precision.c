/* Applies the attribute "precision": float32 convolutions and matmuls get operands of a half type,
 * where the device is faster so. Sums stay float32, and so does every value that anything but such
 * a layer reads. */
#include <string.h>

#include "engine/graph/compile.h"
#include "engine/graph/lowering/emit.h"

struct buffer_use {
    bool needs_float32;
    enum dtype half_dtype; /* that its readers take */
    /* The last conversion of a view of it, which is valid until it is written again. */
    struct value source, converted;
};

/* Returns the attribute "precision" of a float32 convolution or matmul, and otherwise "". */
static const char *get_layer_precision(const struct lowering *lowering, const struct layer *layer)
{
    const struct attribute *attribute =
        node_find_attribute(&lowering->graph->nodes[layer->node], "precision");
    return attribute && layer_is_contraction(layer) &&
                   layer->operand[SLOT_A].array.dtype == DTYPE_F32
               ? attribute->text
               : "";
}

struct plan_options get_layer_options(const struct lowering *lowering, const struct layer *layer,
                                      const struct plan_options *options)
{
    struct plan_options layer_options = *options;
    layer_options.tf32 |= strcmp(get_layer_precision(lowering, layer), "tf32") == 0;
    return layer_options;
}

/* Returns the half type in which `layer` takes its operands on the device, or DTYPE_NONE. */
static enum dtype select_half_type(const struct lowering *lowering, const struct layer *layer)
{
    const char *precision = get_layer_precision(lowering, layer);
    const enum dtype dtype = !strcmp(precision, "f16")    ? DTYPE_F16
                             : !strcmp(precision, "bf16") ? DTYPE_BF16
                                                          : DTYPE_NONE;
    const struct graph_passes *passes = lowering->device->graph_passes;
    return dtype && (!passes || passes->is_faster_in(lowering->device, layer, dtype)) ? dtype
                                                                                      : DTYPE_NONE;
}

/* Returns whether `layer` can write its output as `dtype` at no cost. */
static bool can_write_as(const struct lowering *lowering, const struct layer *layer,
                         enum dtype dtype)
{
    return layer_is_elementwise(layer)
               ? layer->aux_op.expression.instruction_count < MAX_INSTRUCTIONS
               : select_half_type(lowering, layer) == dtype &&
                     !layer->operand[SLOT_RESIDUAL].array.dtype;
}

/* Sets `needs_float32` for the buffers that cannot be stored in their `half_dtype`. */
static void find_buffer_uses(const struct lowering *lowering, struct buffer_use *uses)
{
    for (int i = lowering->layer_count - 1; i >= 0; i--) {
        const struct layer *layer = &lowering->layers[i];
        const enum dtype dtype = select_half_type(lowering, layer);
        for (int slot = SLOT_A; slot < SLOT_OUT; slot++) {
            struct buffer_use *use = &uses[layer->operand[slot].buffer];
            if (!layer->operand[slot].array.dtype)
                continue;
            use->needs_float32 |=
                !dtype || slot > SLOT_B || (use->half_dtype && use->half_dtype != dtype) ||
                lowering->buffers[layer->operand[slot].buffer].storage != STORAGE_WORKSPACE;
            use->half_dtype = dtype;
        }
        struct buffer_use *use = &uses[layer->operand[SLOT_OUT].buffer];
        use->needs_float32 |= !use->half_dtype || !can_write_as(lowering, layer, use->half_dtype);
    }
}

static struct value convert_operand(struct lowering *lowering, struct buffer_use *uses,
                                    struct value value, enum dtype dtype)
{
    struct buffer_use *use = &uses[value.buffer];
    if (!use->needs_float32) {
        value.array.dtype = lowering->buffers[value.buffer].dtype = dtype;
        return value;
    }
    if (use->converted.array.dtype != dtype || use->source.offset != value.offset ||
        !tensor_desc_equal(&use->source.array, &value.array)) {
        use->source = value;
        use->converted = emit_cast(lowering, value, dtype);
    }
    return use->converted;
}

static void convert_output(struct lowering *lowering, struct buffer_use *uses, struct layer *layer)
{
    struct value *out = &layer->operand[SLOT_OUT], *bias = &layer->operand[SLOT_BIAS];
    const enum dtype dtype = uses[out->buffer].half_dtype;
    out->array.dtype = lowering->buffers[out->buffer].dtype = dtype;
    if (layer_is_elementwise(layer)) {
        struct expression *expression = &layer->aux_op.expression;
        const int count = expression->instruction_count++;
        expression->instructions[count] =
            (struct instruction){.function = AUX_OP_CAST,
                                 .dtype = DTYPE_F32,
                                 .result_dtype = (uint8_t)dtype,
                                 .operand_count = 1,
                                 .operand = {(uint8_t)(count ? FIRST_RESULT + count - 1 : SLOT_A)}};
    } else if (bias->array.dtype) {
        *bias = convert_operand(lowering, uses, *bias, dtype);
    }
}

static void apply_precision(struct lowering *lowering)
{
    bool has_precision = false;
    for (int i = 0; i < lowering->layer_count; i++)
        has_precision |= select_half_type(lowering, &lowering->layers[i]) != DTYPE_NONE;
    if (!has_precision)
        return;
    struct buffer_use *uses = lowering_allocate(lowering, lowering->buffer_count, sizeof *uses);
    find_buffer_uses(lowering, uses);

    /* The layers are added again, with conversions between them. */
    const int count = lowering->layer_count;
    struct layer *layers = lowering_allocate(lowering, count, sizeof *layers);
    memcpy(layers, lowering->layers, (size_t)count * sizeof *layers);
    lowering->layer_count = 0;
    for (struct layer *layer = layers; layer < layers + count; layer++) {
        lowering->node_index = layer->node;
        lowering->node = &lowering->graph->nodes[layer->node];
        const enum dtype dtype = select_half_type(lowering, layer);
        for (int slot = SLOT_A; dtype && slot <= SLOT_B; slot++)
            layer->operand[slot] = convert_operand(lowering, uses, layer->operand[slot], dtype);
        struct buffer_use *use = &uses[layer->operand[SLOT_OUT].buffer];
        if (!use->needs_float32)
            convert_output(lowering, uses, layer);
        use->converted = (struct value){};
        append_layer(lowering, layer);
    }
}

bool lower_graph_for_device(struct lowering *lowering, const struct graph *graph,
                            const struct device *device, const struct operand_list *operands,
                            struct error *error)
{
    if (!lower_graph(lowering, graph, operands, error))
        return false;
    lowering->device = device;
    return lowering_run_step(lowering, apply_precision);
}
