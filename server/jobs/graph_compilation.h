/* Compiles a graph for a job that found no cached plan. The search runs off the event loop, and the
 * weights are packed in an internal job of the client, so that the time counts against its tenant's
 * share. Compilations of one graph are serialized, so jobs that arrive together share one
 * packing.
 *
 * Unfinished jobs keep their plans, and so their weights, on a GPU. A compilation that runs out of
 * memory is therefore repeated as those jobs end, and fails only if it does so with none left. One
 * at a time is "starved": graphs' jobs that arrive meanwhile wait for it. */
#ifndef SERVER_JOBS_GRAPH_COMPILATION_H
#define SERVER_JOBS_GRAPH_COMPILATION_H

#include "server/jobs/decoded_job.h"
#include "server/state/async_work.h"

struct graph_compilation {
    /* The caller sets these and zeroes the other fields. It keeps the client, the job and its graph
     * alive until `on_done`. */
    struct client *client;
    struct decoded_job *job; /* gets its outputs' shapes */
    /* Called in a later loop iteration with a plan to release, or with NULL and `error` set. */
    void (*on_done)(struct graph_compilation *compilation, struct plan *plan);
    struct error error;

    struct async_work work;
    struct link in_server;
    struct plan *candidate_plans[MAX_DEVICES];
    struct pending_graph_plan pending_plan;
    int device_index;
    bool is_admitted; /* it does not wait behind a starved compilation */
    bool is_active, lacks_memory, is_last_attempt;
    int64_t holder_count; /* of GPU memory, when it last ran out */
    struct timer retry_timer;
};

void graph_compilation_start(struct graph_compilation *compilation);

#endif
