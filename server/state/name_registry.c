#include "server/state/name_registry.h"

#include <stdlib.h>
#include <string.h>

#include "server/state/model_registry.h"

int names_compare(const void *a, const void *b)
{
    return strcmp(a, b);
}

struct successor_search {
    const char *text;
    const struct name_entry *successor;
};

/* Never reports a match, so that tfind descends to a leaf, past the successor. */
static int record_successor(const void *key, const void *entry)
{
    struct successor_search *search = (struct successor_search *)key;
    if (names_compare(search->text, entry) >= 0)
        return 1;
    search->successor = entry;
    return -1;
}

const struct name_entry *names_find_next(const struct tenant *tenant, const char *text)
{
    struct successor_search search = {.text = text};
    (void)tfind(&search, &tenant->names.root, record_successor);
    return search.successor;
}

struct named_value named_value_retain(struct named_value value)
{
    return (struct named_value){value.tensor ? tensor_retain(value.tensor) : nullptr,
                                value.graph ? graph_retain(value.graph) : nullptr};
}

void named_value_release(struct named_value value)
{
    tensor_release(value.tensor);
    graph_release(value.graph);
}

void names_set_value(struct name_entry *name, struct named_value value)
{
    struct named_value replaced = name->value;
    name->value = (struct named_value){value.tensor ? tensor_retain(value.tensor) : nullptr,
                                       model_retain_graph(value.graph, HOLDER_NAME)};
    if (value.graph)
        model_set_name(value.graph, name->text, replaced.graph);
    tensor_release(replaced.tensor);
    model_release_graph(replaced.graph, HOLDER_NAME);
}

void names_remove(struct tenant *tenant, struct name_entry *name)
{
    tree_map_remove(&tenant->names, name);
    names_set_value(name, (struct named_value){});
    tenant_deallocate(tenant, name, BOOKKEEPING_BYTES);
}

void names_free(struct tenant *tenant)
{
    for (struct name_entry *name; (name = tree_map_get_any(&tenant->names));)
        names_remove(tenant, name);
}

enum convd_error names_add(struct tenant *tenant, const struct name_entry *requested,
                           struct error *error)
{
    struct name_entry *name =
        tenant_allocate(tenant, "a name", sizeof *name, BOOKKEEPING_BYTES, error);
    if (!name)
        return error->code;
    *name = *requested;
    if (!tree_map_insert(&tenant->names, name)) {
        tenant_deallocate(tenant, name, BOOKKEEPING_BYTES);
        return SET_NO_MEMORY_ERROR(error);
    }
    name->value = (struct named_value){};
    names_set_value(name, requested->value);
    return CONVD_OK;
}
