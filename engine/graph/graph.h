/* Defines whole networks. For each set of input shapes, a graph is compiled to one plan whose
 * children are its layers and whose workspace holds the intermediate values, so a run is an
 * ordinary job. All functions are thread-safe. */
#ifndef ENGINE_GRAPH_GRAPH_H
#define ENGINE_GRAPH_GRAPH_H

#include "engine/aux_op.h"
#include "engine/graph/node.h"

/* Maximum memory of one graph's cached plans on one device, without the weights that they share.
 * The least recently used are evicted, but never to fewer than GRAPH_MIN_CACHED_PLANS. A segment
 * after the first gets less, because its shapes depend on data and seldom repeat. */
constexpr int64_t GRAPH_PLAN_CACHE_BYTES = INT64_C(512) << 20;
constexpr int64_t LATER_SEGMENT_PLAN_CACHE_BYTES = INT64_C(16) << 20;
constexpr int GRAPH_MIN_CACHED_PLANS = 16;

constexpr int GRAPH_MAX_SEGMENTS = 32;
constexpr int GRAPH_MAX_BRANCH_DEPTH = 32;
/* Maximum total size of the static inputs of one segment. */
constexpr int64_t GRAPH_MAX_STATIC_BYTES = 65536;

/* One branch of an If. It is taken if its parent is, and the node `condition` equals `is_then`. */
struct branch {
    int parent, condition, depth;
    bool is_then;
};

/* The index of the root of the branches, which is always taken. */
constexpr int NO_BRANCH = 0;

/* Immutable after graph_create. */
struct graph {
    struct node *nodes;
    int node_count, input_count, output_count;
    int *inputs;
    struct graph_output *outputs;
    int64_t constant_bytes;
    struct quota_account *account; /* charged for the graph and its plans */
    char version[33]; /* a digest in hexadecimal, which the creator sets before sharing it */
    void *owner;      /* for the creator; the engine ignores it */

    /* If a shape depends on a value, the graph has no plans itself. A job then runs these graphs in
     * order, each planned for the values of its static inputs. They pass on `value_count` values,
     * which start with the graph's inputs. The last segment has the graph's outputs. */
    struct graph *segments[GRAPH_MAX_SEGMENTS];
    int segment_count, value_count;

    /* For a segment. */
    struct graph *parent; /* counts the segment's references */
    int *value_indices;   /* of its inputs, then of its outputs unless it is the last */

    /* Private to engine/graph. */
    struct branch *branches;
    struct node_use {
        bool live;        /* an output depends on it */
        bool is_numbers;  /* as convd.proto defines them */
        int reader_count; /* of its elements, including graph outputs */
        int branch;       /* the innermost one that contains all its readers */
        bool is_static;   /* an input whose values are needed while planning */
    } *uses;
    int64_t charged_bytes;
    atomic_int reference_count;
    struct cache plans;
    struct cache derived_constants; /* device buffers, by a constant_digest */
};

/* Validates everything that does not depend on the input shapes, and copies `nodes` and `outputs`
 * into a new graph. */
[[nodiscard]] enum convd_error graph_create(const struct node *nodes, int node_count,
                                            const struct graph_output *outputs, int output_count,
                                            struct quota_account *account, struct graph **created,
                                            struct error *error);
struct graph *graph_retain(struct graph *graph);
void graph_release(struct graph *graph); /* accepts NULL */

/* The operands of a job: its inputs, then its outputs. A graph's job has either one output for each
 * of the graph's, or a single one with one axis, which holds them all consecutively in C order. */
struct operand_list {
    struct tensor_desc *arrays;
    int input_count, output_count;
    /* For a segment: the elements of each static input in C order, padded as by
     * get_static_input_bytes. */
    void *static_values;
    int64_t static_bytes;
};

/* Returns whether the values of input `index` are needed while planning. */
static inline bool graph_is_input_static(const struct graph *graph, int index)
{
    return graph->uses[graph->inputs[index]].is_static;
}

/* Returns the size of the static input `array` within `static_values`. */
static inline int64_t get_static_input_bytes(const struct tensor_desc *array)
{
    return round_up(tensor_desc_count_elements(array) * dtype_get_size(array->dtype),
                    sizeof(int64_t));
}

static inline int operand_list_count(const struct operand_list *operands)
{
    return operands->input_count + operands->output_count;
}

/* Returns the index of the input `name`, or -1. Tries `likely_index` first. */
int graph_find_input(const struct graph *graph, const char *name, int likely_index);

/* Returns the name of output `index`, which may be empty. */
const char *graph_get_output_name(const struct graph *graph, int index);

/* Checks that `graph` can have a job with these numbers of inputs and outputs. */
[[nodiscard]] enum convd_error graph_check_operand_counts(const struct graph *graph,
                                                          int input_count, int output_count,
                                                          struct error *error);

/* Validates each of `operands`, whose counts are checked. If a plan is cached for the inputs, also
 * checks the outputs' shapes, makes each absent output a dense array, and sets `is_complete`. */
[[nodiscard]] enum convd_error graph_check_job(struct graph *graph, struct operand_list *operands,
                                               bool *is_complete, struct error *error);

/* A compiled plan that cannot run until a job of `setup` has packed its weights. */
struct pending_graph_plan {
    struct plan *plan, *setup;
    struct setup_result *setup_results;
    int setup_result_count;
};

/* Compiles `graph`, which has no segments, for `operands`, which have passed graph_check_job, into
 * the zeroed `pending`. Completes the outputs as that does. Slow. */
[[nodiscard]] enum convd_error graph_compile(struct graph *graph, struct device *device,
                                             const struct operand_list *operands,
                                             const struct plan_options *options,
                                             struct pending_graph_plan *pending,
                                             struct error *error);

/* Caches the pending plan after its setup job has succeeded. The plan can outlive the graph. */
[[nodiscard]] enum convd_error graph_cache_plan(struct graph *graph,
                                                const struct pending_graph_plan *pending,
                                                struct error *error);

/* Releases and zeroes `pending`, whether or not its plan was cached. */
void pending_graph_plan_free(struct pending_graph_plan *pending);

/* Returns a new reference to the cached plan, or NULL; never compiles. Ignores plans from before
 * the last tuning. */
struct plan *graph_cache_lookup(struct graph *graph, const struct device *device,
                                const struct operand_list *operands,
                                const struct plan_options *options);

constexpr int LAYER_LABEL_SIZE = 96;

/* One child of a graph's plan: a layer, or a group of fused layers. */
struct compiled_layer {
    int node;
    char label[LAYER_LABEL_SIZE]; /* such as "conv+add+relu" */
    int rank;
    int64_t shape[MAX_RANK];
    struct plan *plan;
    double multiply_adds, cost_ns;

    /* For the engine only. Of these fields, fused layers have only the stages. */
    int64_t first_stage, end_stage;
    struct aux_op aux_op;
    struct binding bindings[SLOT_COUNT];
    /* The extent of the whole buffer that contains each operand; empty for a constant. */
    struct span buffer_extents[SLOT_COUNT];
    void *packed; /* the packed buffer of a constant B, or NULL */
};

/* Returns the shape of each of the graph's outputs in `plan`. */
const struct tensor_desc *graph_plan_get_outputs(const struct plan *plan);

const struct compiled_layer *graph_plan_get_layers(const struct plan *plan, int *count);

/* Returns a plan that runs `plan`, for one job at a time, and records each layer's minimum time in
 * `min_times_ns`. Returns NULL if memory ran out. */
struct plan *graph_plan_create_profiled(struct plan *plan, double *min_times_ns);

#endif
