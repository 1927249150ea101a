/* A client's reference to a graph in the daemon. model.c opens a model, pins it to a version and
 * reopens that version in a new session; model_job.c binds jobs to it. */
#ifndef CLIENT_LIB_MODELS_MODEL_H
#define CLIENT_LIB_MODELS_MODEL_H

#include "client/include/convd_graph.h"
#include "client/lib/jobs/job.h"
#include "client/lib/models/graph_holder.h"

/* The shape cache is direct-mapped. Its size is prime, so that consecutive sizes of one axis do not
 * collide. */
constexpr int SHAPE_CACHE_SIZE = 1021;

/* The shapes of a graph's outputs for one set of input shapes. `key` is in the same allocation. */
struct shape_cache_entry {
    struct convd_handle graph;
    size_t key_bytes;
    char *key; /* each input's name, type, rank and sizes */
    int output_count;
    struct tensor_desc outputs[];
};

struct convd_model {
    struct convd_client *client;
    char *tenant, *name;     /* NULL if there is none */
    char version[33];        /* fixed once the model is open */
    bool has_dynamic_shapes; /* also fixed then */
    bool follows;            /* it holds no graph itself, and each job runs `newest` */

    /* The fields below require the state lock. */
    LIST_ENTRY(convd_model) link;
    int reference_count;
    struct convd_model *newest;  /* the pinned model that the name had at the last lookup */
    struct graph_holder *holder; /* of `handle.id` in a forked child, until it has its own */
    struct convd_handle handle;
    struct shape_cache_entry **shape_cache; /* allocated by the first job */
};

/* Allocates a model without a graph. Free `*created` with convd_model_free, even on failure. */
int model_allocate(struct convd_client *client, const char *tenant, const char *name,
                   struct convd_model **created);
/* Stores the graph handle of the call's last reply in `model`, unless it has one in that session.
 * Fails if `model` has held another version. */
int model_store_handle(const struct rpc_call *call, struct convd_model *model);
/* Gets the model's `handle` in the call's session, and reopens the model if necessary. */
int model_get_handle(struct rpc_call *call, struct convd_model *model, struct convd_handle *handle);

/* If `*job` has a model that follows its name, points `*job` at `copy`, which gets a pinned model.
 * Either way the caller then frees `copy->model`, also after a failure. */
int model_pin_job(const struct convd_job **job, struct convd_job *copy);

/* Implements checked_job.bind_model. Gets the outputs' shapes from the cache or from the daemon,
 * unless they are dynamic. */
int model_bind_job(struct rpc_call *call, struct checked_job *checked);

#endif
