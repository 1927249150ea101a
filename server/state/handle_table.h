/* The IDs by which a client refers to its arenas, tensors and graphs. */
#ifndef SERVER_STATE_HANDLE_TABLE_H
#define SERVER_STATE_HANDLE_TABLE_H

#include "engine/graph/graph.h"
#include "server/state/client.h"

/* Holds a reference to an arena, a tensor or a graph. */
struct handle {
    uint64_t id;
    struct arena *arena;
    struct tensor *tensor;
    struct graph *graph;
    bool holds_transient_name;    /* of `graph` */
    struct tensor_upload *upload; /* while the client is still writing `tensor` */
};

/* Adds an empty handle, for the caller to fill or release. */
enum convd_error handle_add(struct client *client, struct handle **added, struct error *error);
/* Adds an empty handle with an `id` that the client does not use. */
enum convd_error handle_add_with_id(struct client *client, uint64_t id, struct handle **added,
                                    struct error *error);

/* Adds a handle to a new, uninitialized resident tensor on `device`. Every resident tensor starts
 * here, whether a job or `write` requests fill it. */
enum convd_error handle_add_tensor(struct client *client, struct device *device,
                                   const struct tensor_desc *array, struct handle **added,
                                   struct error *error);

/* These look up `id` without retaining the object. `name` identifies the operand in the error
 * message. */
enum convd_error handle_find_arena(const struct client *client, uint64_t id, const char *name,
                                   struct arena **arena, struct error *error);
enum convd_error handle_find_tensor(const struct client *client, uint64_t id, const char *name,
                                    struct tensor **tensor, struct error *error);
enum convd_error handle_find_graph(const struct client *client, uint64_t id, const char *name,
                                   struct graph **graph, struct error *error);

/* Makes handle `id` refer to `tensor` or `graph`, and retains that. Ignores an unknown `id`. */
void handle_replace(struct client *client, uint64_t id, struct tensor *tensor, struct graph *graph);
/* Frees handle `id` and releases its object. Ignores an unknown `id`. */
void handle_release(struct client *client, uint64_t id);

void handles_release_all(struct client *client);

#endif
