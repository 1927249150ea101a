#include "engine/cpu/graph/passes.h"

#include "engine/cpu/device.h"

static bool optimize_layers(struct graph_compiler *assembly)
{
    return select_sparse_plans(assembly) && fuse_layers_depth_first(assembly);
}

/* Only the GEMM kernels have bfloat16 instructions, and Winograd in float32 gains more. */
static bool is_faster_in(const struct device *device, const struct layer *layer, enum dtype dtype)
{
    const struct tensor_desc *filter = &layer->operand[SLOT_B].array;
    return dtype == DTYPE_BF16 && cpu_get_properties(device)->has_bf16 &&
           (layer->operation == OPERATION_MATMUL ||
            tensor_desc_count_elements(filter) == filter->shape[0] * filter->shape[1]);
}

const struct graph_passes cpu_graph_passes = {.is_faster_in = is_faster_in,
                                              .optimize_layers = optimize_layers,
                                              .bind_fused_layer = bind_fused_layer};
