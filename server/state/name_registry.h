/* Named tensors and graphs, which belong to a tenant and outlive its clients. */
#ifndef SERVER_STATE_NAME_REGISTRY_H
#define SERVER_STATE_NAME_REGISTRY_H

#include "engine/graph/graph.h"
#include "proto/convd.pb-c.h"
#include "server/state/tenant.h"

/* A reference to either a tensor or a graph. */
struct named_value {
    struct tensor *tensor;
    struct graph *graph;
};

struct name_entry {
    char text[CONVD__CONSTANT__MAX_NAME_BYTES + 1];
    struct named_value value;
    bool shared;
};

struct named_value named_value_retain(struct named_value value);
void named_value_release(struct named_value value);

/* Adds a copy of `requested` to the names of `tenant`, and retains its value. Its text must be
 * new. */
enum convd_error names_add(struct tenant *tenant, const struct name_entry *requested,
                           struct error *error);
/* Retains `value` for `name`, and releases its previous value. A handle must hold a graph. */
void names_set_value(struct name_entry *name, struct named_value value);
/* Removes and frees `name`, and releases its value. */
void names_remove(struct tenant *tenant, struct name_entry *name);

int names_compare(const void *a, const void *b);
/* Returns the tenant's first name that sorts after `text`, or NULL. */
const struct name_entry *names_find_next(const struct tenant *tenant, const char *text);
void names_free(struct tenant *tenant);

#endif
