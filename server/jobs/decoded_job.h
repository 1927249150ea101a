/* A validated job in the engine's types, from which its device and plan are chosen. */
#ifndef SERVER_JOBS_DECODED_JOB_H
#define SERVER_JOBS_DECODED_JOB_H

#include "engine/graph/graph.h"
#include "server/state/client.h"

/* The location of an operand. Nothing here is retained. */
struct operand_source {
    const Convd__Operand *message; /* NULL for an absent operand */
    struct tensor *tensor;
    struct arena *arena;
    struct span span; /* the bytes that it accesses in its arena or in its message's data */
};

/* May be moved by assignment. */
struct decoded_job {
    struct job_spec spec;
    struct problem problem;
    struct tensor_desc result;
    struct operand_source source[SLOT_COUNT];

    /* If `graph` is set, its operands replace the fields above. The graph is not retained. */
    struct graph *graph;
    struct operand_list graph_operands;
    struct operand_source *graph_sources;
    bool needs_shape_inference; /* the graph has no plan for these input shapes */

    struct plan_options options;
    struct device *device; /* the device that the request names, or NULL */
};

/* Allocates the zeroed operand lists of a graph's job. */
enum convd_error decoded_job_allocate_operands(struct decoded_job *job, int input_count,
                                               int output_count, struct error *error);

/* Validates the operands of a graph's job, and sets the outputs' shapes if they are cached. */
enum convd_error decoded_job_check_operands(struct decoded_job *job, struct error *error);

/* Returns a copy of `job` that owns its operand lists. */
struct decoded_job decoded_job_move(struct decoded_job *job);

/* Frees the operand lists of `job`. */
void decoded_job_free(struct decoded_job *job);

static inline struct operand_list decoded_job_get_operands(const struct decoded_job *job)
{
    return job->graph ? job->graph_operands
                      : (struct operand_list){.arrays = (struct tensor_desc *)job->spec.operand,
                                              .input_count = SLOT_OUT,
                                              .output_count = 1};
}

/* Returns the source of each operand. */
static inline struct operand_source *decoded_job_get_sources(const struct decoded_job *job)
{
    return job->graph ? job->graph_sources : (struct operand_source *)job->source;
}

#endif
