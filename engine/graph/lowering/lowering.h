/* Lowers a graph's nodes, for specific input shapes, to layers that read and write buffers. emit.h
 * has the functions that lower one node. "The current node" is `lowering->node`. */
#ifndef ENGINE_GRAPH_LOWERING_LOWERING_H
#define ENGINE_GRAPH_LOWERING_LOWERING_H

#include <inttypes.h>
#include <setjmp.h>

#include "engine/aux_op.h"
#include "engine/graph/graph.h"

constexpr int NO_LAYER = -1;

enum storage_kind {
    STORAGE_WORKSPACE,
    STORAGE_OPERAND, /* an operand of the job */
    STORAGE_TENSOR,
    STORAGE_HOST, /* known while planning; the plan copies it if a layer reads it */
};

struct buffer {
    enum storage_kind storage;
    enum dtype dtype;
    int64_t element_count;
    int operand_index;
    struct tensor *tensor;
    void *host;
    /* Its contents are the same in every run. The layers that write it run once, before the
     * first. */
    bool is_constant;
    int last_writer; /* while lowering: the last layer so far that writes it, or NO_LAYER */
};

static inline int64_t buffer_count_bytes(const struct buffer *buffer)
{
    return buffer->element_count * dtype_get_size(buffer->dtype);
}

/* A view of a buffer. */
struct value {
    struct tensor_desc array; /* DTYPE_NONE if absent */
    int buffer;
    int64_t offset;    /* in elements */
    int producer_node; /* the node that got this very view from add_node_output, or NO_NODE */
};

static inline bool value_has_elements(const struct value *value)
{
    return value->array.dtype && tensor_desc_count_elements(&value->array);
}

/* Writes all of its output, except that a scatter also keeps what earlier layers wrote there. */
struct layer {
    int node;
    /* OPERATION_COUNT for an auxiliary operator. A convolution's geometry is in `convolution`. */
    enum operation operation;
    const struct node_settings *convolution;
    struct aux_op aux_op;
    int64_t stride[SPATIAL_RANK], dilation[SPATIAL_RANK], pad[SPATIAL_RANK]; /* for a pool */
    struct value operand[SLOT_COUNT];
    struct activation activation;
    char label[LAYER_LABEL_SIZE];
};

static inline bool layer_is_elementwise(const struct layer *layer)
{
    return layer->operation == OPERATION_COUNT && layer->aux_op.kind == AUX_OP_ELEMENTWISE;
}

/* Returns whether `layer` is a convolution, a deconvolution or a matmul. */
static inline bool layer_is_contraction(const struct layer *layer)
{
    return layer->operation != OPERATION_COUNT && layer->operation != OPERATION_COPY;
}

/* Lets a node write its output directly into its slice of a concatenation. */
struct concat_alias {
    int concat; /* the concatenation's node, or 0 if there is none */
    int axis;
    int64_t first;              /* the slice's start on `axis` */
    struct tensor_desc array;   /* the node's output, as inferred by the first pass */
    struct value concat_output; /* for a concatenation: its output, once allocated */
};

struct lowering {
    const struct graph *graph;
    const struct operand_list *operands;
    struct error *error;
    const struct device *device; /* NULL until all nodes are lowered */
    struct value *values;        /* by node */
    /* By node. NULL unless this is a second pass, after one that inferred the shapes. */
    struct concat_alias *concat_aliases;
    struct buffer *buffers;
    struct layer *layers;
    int buffer_count, layer_count;
    int input_index;       /* of the next input node */
    int64_t static_offset; /* of the next static input in the operands' `static_values` */
    int node_index;        /* of the current node */
    const struct node *node;

    struct lowering_allocation *allocations;
    int64_t allocated_bytes;
    void *scratch; /* for constant folding */
    jmp_buf *failure_target;
};

static inline bool fail_out_of_memory(struct error *error)
{
    error_set(error, CONVD_OUT_OF_MEMORY, "out of memory while planning");
    return false;
}

/* lowering.c */

/* Infers the value of every live node, completes the outputs in `operands`, and creates the layers
 * that compute them. Sets `error` if it returns false. The caller calls lowering_free even then. */
bool lower_graph(struct lowering *lowering, const struct graph *graph,
                 const struct operand_list *operands, struct error *error);

/* Calls `step`, which may use the functions of emit.h, and returns false if it aborted. */
bool lowering_run_step(struct lowering *lowering, void (*step)(struct lowering *));
void lowering_free(struct lowering *lowering);

/* Returns the type and shape of the graph's output `index`. */
struct tensor_desc lowering_get_output(const struct lowering *lowering, int index);

/* job_validation.c */

/* Checks the job's outputs against the lowered values, and makes each absent one a dense array. */
enum convd_error complete_lowered_outputs(const struct lowering *lowering);

/* operators/control_flow.c */

/* Returns whether branch `index` is taken. Its conditions have been lowered. */
bool is_branch_taken(struct lowering *lowering, int index);

/* concat_pad.c */

/* Fills the zeroed `concat_aliases`, one for each node, after the first pass. Returns whether any
 * node is aliased. */
bool choose_concat_aliases(const struct lowering *lowering, struct concat_alias *concat_aliases);

/* constant_folding.c */

/* Computes `layer` at once and returns true, if it is small and its inputs are known. */
bool fold_layer(struct lowering *lowering, const struct layer *layer);

/* Returns the device that folds constants: the CPU, without threads or a planner. engine/cpu
 * defines it. */
struct device *get_folding_device(void);

/* The scratch memory that the folding device's tasks need. */
constexpr int64_t FOLDING_SCRATCH_BYTES = INT64_C(4) << 20;

/* passes/dead_layers.c */

/* Deletes the layers that no output depends on. */
void delete_dead_layers(struct lowering *lowering);

/* layer_problem.c */

/* Validates `layer` and converts it to `problem`. For a convolution or matmul without an output,
 * sets `result`, unless NULL, to the output's shape. Sets the lowering's error if it returns
 * false. */
bool build_layer_problem(struct lowering *lowering, const struct layer *layer,
                         struct problem *problem, struct tensor_desc *result);

/* Sorts the axes of the elementwise problem `p` by the output's strides, and merges them into as
 * few and as long rows as possible. */
void simplify_elementwise_problem(struct problem *p);

#endif
