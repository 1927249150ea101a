#include "server/state/transient_names.h"

struct transient_name {
    uint64_t graph_address; /* the key in the tenant's `transient_names` */
    struct name_entry *name;
    int64_t handle_count;
};

static struct transient_name *find_entry(const struct tenant *tenant, const struct graph *graph)
{
    return tree_map_find(&tenant->transient_names, &(uint64_t){(uintptr_t)graph});
}

enum convd_error transient_name_add(struct tenant *tenant, struct name_entry *name,
                                    struct error *error)
{
    struct transient_name *entry = find_entry(tenant, name->value.graph);
    if (entry)
        return SET_ERROR(error, CONVD_ALREADY_EXISTS, "the graph has the transient name \"%s\"",
                         entry->name->text);
    if (!(entry = tenant_allocate(tenant, "a name", sizeof *entry, sizeof *entry, error)))
        return error->code;
    *entry = (struct transient_name){(uintptr_t)name->value.graph, name, 0};
    if (tree_map_insert(&tenant->transient_names, entry))
        return CONVD_OK;
    tenant_deallocate(tenant, entry, sizeof *entry);
    return SET_NO_MEMORY_ERROR(error);
}

void transient_name_forget(struct tenant *tenant, const struct name_entry *name)
{
    struct transient_name *entry = find_entry(tenant, name->value.graph);
    if (!entry || entry->name != name)
        return;
    tree_map_remove(&tenant->transient_names, entry);
    tenant_deallocate(tenant, entry, sizeof *entry);
}

bool transient_name_retain(struct tenant *tenant, const struct graph *graph)
{
    struct transient_name *entry = find_entry(tenant, graph);
    if (entry)
        entry->handle_count++;
    return entry != nullptr;
}

void transient_name_release(struct tenant *tenant, const struct graph *graph)
{
    struct transient_name *entry = find_entry(tenant, graph);
    if (!entry || --entry->handle_count > 0)
        return;
    struct name_entry *name = entry->name;
    transient_name_forget(tenant, name);
    names_remove(tenant, name);
}
