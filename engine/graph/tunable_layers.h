/* Finds the layers of a graph that have several plans to choose from. */
#ifndef ENGINE_GRAPH_TUNABLE_LAYERS_H
#define ENGINE_GRAPH_TUNABLE_LAYERS_H

#include "engine/graph/graph.h"
#include "engine/shape/job_spec.h"

struct tunable_layer {
    int node; /* NO_NODE if there is no such layer */
    char label[LAYER_LABEL_SIZE];
    struct problem problem;
    struct job_spec spec; /* has only the operands and `resident_b` */
};

/* Sets `found` to the `index`th distinct convolution or matmul of `graph` on `device`, for
 * `operands`, which have passed graph_check_job. Takes time in proportion to the graph's nodes
 * times `index`. */
[[nodiscard]] enum convd_error graph_find_tunable_layer(const struct graph *graph,
                                                        const struct device *device,
                                                        const struct operand_list *operands,
                                                        int64_t index, struct tunable_layer *found,
                                                        struct error *error);

#endif
