/* Names that last only while a client of their tenant has a handle to their graph. */
#ifndef SERVER_STATE_TRANSIENT_NAMES_H
#define SERVER_STATE_TRANSIENT_NAMES_H

#include "server/state/name_registry.h"

/* Makes `name` transient, with no handle counted yet. Fails if its graph has such a name. */
enum convd_error transient_name_add(struct tenant *tenant, struct name_entry *name,
                                    struct error *error);
/* Makes `name` permanent, if it is transient. Call it before the name's value changes. */
void transient_name_forget(struct tenant *tenant, const struct name_entry *name);

/* Counts a handle to `graph`, which may be NULL. Returns false unless it has a transient name. */
bool transient_name_retain(struct tenant *tenant, const struct graph *graph);
/* Undoes transient_name_retain, and removes the name with the last handle. */
void transient_name_release(struct tenant *tenant, const struct graph *graph);

#endif
