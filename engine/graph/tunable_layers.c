#include "engine/graph/tunable_layers.h"

#include <stdlib.h>
#include <string.h>

#include "engine/graph/compile.h"

static bool is_tunable(const struct lowering *lowering, const struct layer *layer)
{
    return (layer->operation == OPERATION_CONV || layer->operation == OPERATION_DECONV ||
            layer->operation == OPERATION_MATMUL) &&
           !lowering->buffers[layer->operand[SLOT_OUT].buffer].is_constant;
}

/* `problems` has room for one problem for each layer. */
static bool find_layer(struct lowering *lowering, int64_t index, struct problem *problems,
                       struct tunable_layer *found)
{
    for (int i = 0, distinct_count = 0; i < lowering->layer_count; i++) {
        const struct layer *layer = &lowering->layers[i];
        struct problem *problem = &problems[distinct_count], *first_equal = problems;
        if (!is_tunable(lowering, layer))
            continue;
        if (!build_layer_problem(lowering, layer, problem, nullptr))
            return false;
        while (memcmp(first_equal, problem, sizeof *problem) != 0)
            first_equal++;
        if (first_equal < problem || problem_is_empty(problem) || distinct_count++ < index)
            continue;
        *found = (struct tunable_layer){
            .node = layer->node, .problem = *problem, .spec.resident_b = problem->constant_b};
        memcpy(found->label, layer->label, sizeof found->label);
        for (int slot = 0; slot < SLOT_COUNT; slot++)
            found->spec.operand[slot] = layer->operand[slot].array;
        break;
    }
    return true;
}

enum convd_error graph_find_tunable_layer(const struct graph *graph, const struct device *device,
                                          const struct operand_list *operands, int64_t index,
                                          struct tunable_layer *found, struct error *error)
{
    struct lowering lowering = {};
    struct problem *problems = nullptr;
    found->node = NO_NODE;
    bool ok = lower_graph_for_device(&lowering, graph, device, operands, error) &&
              ((problems = calloc((size_t)lowering.layer_count + 1, sizeof *problems)) ||
               fail_out_of_memory(error)) &&
              find_layer(&lowering, index, problems, found);
    free(problems);
    lowering_free(&lowering);
    return ok ? CONVD_OK : error->code;
}
