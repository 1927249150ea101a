#include "client/lib/jobs/pending_writes.h"

void pending_writes_add(struct convd_client *client, struct interval *node, struct extent extent,
                        bool is_copied)
{
    *node = (struct interval){
        .begin = (intptr_t)extent.begin, .end = (intptr_t)extent.end, .sequence = is_copied};
    interval_tree_insert(&client->pending_writes, node);
    client->pending_write_count++;
}

void pending_writes_remove(struct convd_client *client, struct interval *node)
{
    if (!node->tree)
        return;
    interval_remove(node);
    client->pending_write_count--;
}

struct hazard {
    const struct convd_client *client;
    struct extent extent;
    bool is_copied;
};

static bool is_hazard_resolved(const void *context)
{
    const struct hazard *hazard = context;
    struct interval_query query = {(intptr_t)hazard->extent.begin, (intptr_t)hazard->extent.end,
                                   .min_sequence = !hazard->is_copied, .max_sequence = 1};
    return !interval_tree_find_last(&hazard->client->pending_writes, query);
}

int pending_writes_wait(struct rpc_call *call, struct extent extent, bool is_copied)
{
    if (!call->client->pending_write_count)
        return CONVD_OK;
    struct hazard hazard = {call->client, extent, is_copied};
    state_lock();
    int code = timeout_wait_until(&call->timeout, is_hazard_resolved, &hazard);
    state_unlock();
    return code;
}
