/* Compiles a new version of a model for the inputs that the previous one has plans for, so that
 * the requests after a rolling update find their plans and packed weights. */
#ifndef SERVER_JOBS_MODEL_WARM_UP_H
#define SERVER_JOBS_MODEL_WARM_UP_H

#include "server/jobs/graph_compilation.h"

static constexpr int MAX_WARM_UP_PLANS = 8;

struct model_warm_up {
    /* The caller sets these and zeroes the other fields. It keeps the client and the graph alive
     * until `on_done`. */
    struct client *client;
    struct graph *graph;
    void (*on_done)(struct model_warm_up *warm_up);

    struct decoded_job jobs[MAX_WARM_UP_PLANS]; /* the most recently used first */
    int job_count;
    struct graph_compilation compilation;
};

/* Starts to compile for the plans of `previous`. `on_done` may be called before this returns. A
 * plan that fails to compile is skipped, because the new version may take other inputs. */
void model_warm_up_start(struct model_warm_up *warm_up, const struct graph *previous);

#endif
