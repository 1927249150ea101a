/* Compiles a lowered graph to one plan. Functions that return bool have set the lowering's error
 * when they return false. */
#ifndef ENGINE_GRAPH_COMPILE_H
#define ENGINE_GRAPH_COMPILE_H

#include "engine/graph/lowering/lowering.h"
#include "engine/job.h"

/* Approximate host memory of one layer's plans, step and struct compiled_layer. */
constexpr int HOST_BYTES_PER_LAYER = 4096;

/* Holds references to device buffers. */
struct buffer_list {
    struct device_buffer **buffers;
    int count;
};

/* The state of a graph's plan. */
struct compiled_graph {
    struct operand_list operands; /* its arrays are followed by `outputs` and its static values */
    int64_t generation;           /* the planner's, before any layer was planned */
    struct tensor_desc *outputs;  /* the shape of each graph output */
    struct plan *steps;           /* the layers, one after another */
    struct compiled_layer *layers;
    int layer_count;
    bool checks_indices;               /* a layer can report an index fault */
    int64_t temporary_bytes;           /* at the start of the workspace */
    struct buffer_list device_buffers; /* all that its fixed bindings point into */
    struct quota_account *account;
    _Atomic int64_t charged_bytes;
};

/* Identifies the contents of a constant among those of one graph. */
typedef unsigned __int128 constant_digest;

/* A buffer that the setup job writes. */
struct setup_result {
    struct device_buffer *buffer;
    bool is_shared; /* it is cached for other plans */
    /* Packed weights that `tensor` caches under the key of `plan`. If `tensor` is NULL, the
     * graph caches the buffer under `digest`. */
    struct tensor *tensor;
    const struct plan *plan;
    constant_digest digest;
};

/* One for each of the lowering's buffers. */
struct constant_state {
    constant_digest digest; /* 0 until it is needed */
    bool is_shared;         /* it derives from a tensor, so the graph caches it */
    bool is_read_by_run, is_read_by_setup, is_bound, is_computed;
};

/* One for each of the lowering's layers. */
struct planned_layer {
    struct plan *plan;
    /* The layers from `first` to `last` are fused with it; both are its own index if it is not
     * fused. */
    int first, last;
    struct plan *fused_plan; /* set in the first layer of a fused group */
};

/* The compiler's state. */
struct graph_compiler {
    struct lowering lowering;
    struct pending_graph_plan *pending;
    struct plan *plan;
    struct planned_layer *layers;
    struct constant_state *constants;
    struct layer *constant_layers; /* for the setup job */
    int constant_layer_count;
    struct binding *buffer_bindings; /* locates the start of each buffer */
};

/* The graph passes that only some devices have. */
struct graph_passes {
    /* Returns whether the convolution or matmul `layer` is faster with operands of the half type
     * `dtype`. A device without passes always is. */
    bool (*is_faster_in)(const struct device *device, const struct layer *layer, enum dtype dtype);
    /* Runs once each layer has a plan. May replace those plans and fuse consecutive layers. */
    bool (*optimize_layers)(struct graph_compiler *compiler);
    /* Sets the operands and the packed weights of layer `index` within `fused_plan`. */
    void (*bind_fused_layer)(struct plan *fused_plan, int index, const struct binding *bindings,
                             void *packed);
};

/* plan_cache.c */

/* Returns a new reference to any cached plan for the input shapes and static values in `operands`,
 * or NULL. */
struct plan *graph_find_plan_for_inputs(struct graph *graph, const struct operand_list *operands);

/* compile.c */

/* Implements pending_graph_plan. On failure, leaves `pending` zeroed. */
[[nodiscard]] enum convd_error compile_graph(const struct graph *graph, struct device *device,
                                             const struct operand_list *operands,
                                             const struct plan_options *options,
                                             struct pending_graph_plan *pending,
                                             struct error *error);

/* Returns the state of `plan` if compile_graph created it, and otherwise NULL. */
const struct compiled_graph *find_compiled_graph(const struct plan *plan);

/* Returns a new plan for an auxiliary operator, or NULL if memory ran out. */
struct plan *create_aux_op_plan(struct device *device, const struct problem *problem,
                                const struct aux_op *aux_op);

/* Adds the stages of `layer` to `steps`. `packed` is the packed buffer of a constant B, or NULL if
 * the layer has none. */
void add_layer_stages(struct plan *steps, struct plan *layer, const struct binding *bindings,
                      void *packed);

/* Makes `plan` run all of `steps`, which holds `layers`. Returns false if memory ran out. */
bool plan_add_layer_sequence(struct plan *plan, struct plan *steps,
                             const struct compiled_layer *layers, int layer_count);

/* passes/memory_plan.c */

/* Assigns a workspace offset to each intermediate buffer. */
bool plan_workspace_offsets(struct graph_compiler *compiler);

/* passes/precision.c */

/* Returns the job's `options`, with `tf32` also set if that is the precision of `layer`. */
struct plan_options get_layer_options(const struct lowering *lowering, const struct layer *layer,
                                      const struct plan_options *options);

/* Calls lower_graph, and then converts the operands of the layers that `device` runs in a half
 * type. */
bool lower_graph_for_device(struct lowering *lowering, const struct graph *graph,
                            const struct device *device, const struct operand_list *operands,
                            struct error *error);

/* passes/derived_constants.c */

/* Moves the layers that write constant buffers from the lowering to `constant_layers`. */
bool separate_constant_layers(struct graph_compiler *compiler, const struct plan_options *options);

/* Returns the digest of the constant buffer `index`. */
constant_digest get_constant_digest(struct graph_compiler *compiler, int index);
void digest_extend(constant_digest *digest, const void *data, size_t size);

/* passes/constants.c */

/* Makes the constants that layers read available on the device, and binds their buffers. Marks
 * the derived ones that the setup job must compute. */
bool upload_constants(struct graph_compiler *compiler);

/* Sets `packed` to the cached packed buffer of the layer's constant B, or to a new one that the
 * setup job fills. */
bool get_packed_weights(struct graph_compiler *compiler, const struct layer *layer,
                        struct plan *child, const struct binding *bindings, void **packed);

/* Caches the buffers that the setup job has filled. */
bool cache_setup_results(struct graph *graph, const struct pending_graph_plan *pending,
                         struct error *error);

#endif
