#include "client/lib/models/model.h"

#include <stdlib.h>
#include <string.h>

constexpr int64_t REOPEN_INTERVAL_NS = 20 * MILLISECOND_NS;

int model_allocate(struct convd_client *client, const char *tenant, const char *name,
                   struct convd_model **created)
{
    if (!client)
        return set_last_error(CONVD_INVALID_ARGUMENT, "the client is NULL");
    struct convd_model *model = *created = calloc(1, sizeof *model);
    if (!model)
        return set_no_memory_error();
    model->client = client;
    model->reference_count = 1;
    state_lock();
    client->reference_count++;
    LIST_INSERT_HEAD(&client->models, model, link);
    state_unlock();
    if ((tenant && !(model->tenant = strdup(tenant))) || (name && !(model->name = strdup(name))))
        return set_no_memory_error();
    return CONVD_OK;
}

void convd_model_free(convd_model *model)
{
    if (!model)
        return;
    state_lock();
    bool is_last = --model->reference_count == 0;
    if (is_last) {
        LIST_REMOVE(model, link);
        graph_holder_release(&model->holder);
        client_queue_release(model->client, model->handle.session, model->handle.id);
    }
    state_unlock();
    if (!is_last)
        return;
    convd_model_free(model->newest);
    rpc_send_best_effort(model->client, model->handle.session, nullptr);
    state_lock();
    client_unreference(model->client);
    state_unlock();
    for (int i = 0; model->shape_cache && i < SHAPE_CACHE_SIZE; i++)
        free(model->shape_cache[i]);
    free((void *)model->shape_cache);
    free(model->tenant);
    free(model->name);
    free(model);
}

const char *convd_model_get_version(const convd_model *model)
{
    return model->follows ? nullptr : model->version;
}

int model_store_handle(const struct rpc_call *call, struct convd_model *model)
{
    const Convd__Reply *reply = call->reply;
    uint64_t session = call->timeout.session;
    uint64_t graph = reply->graph ? reply->graph->graph : 0;
    state_lock();
    if (graph && !model->handle.session) {
        COPY_TEXT(model->version, reply->graph->version);
        model->has_dynamic_shapes = reply->graph->dynamic_shapes;
    }
    bool is_same_version = graph && strcmp(model->version, reply->graph->version) == 0;
    if (is_same_version && model->handle.session < session) {
        model->handle = (struct convd_handle){session, graph};
        graph_holder_release(&model->holder);
    } else {
        client_queue_release(call->client, session, reply->tensor ? reply->tensor->tensor : graph);
    }
    state_unlock();
    if (!graph && reply->tensor && model->name)
        return set_last_error(CONVD_INVALID_ARGUMENT, "\"%s\" names a tensor, not a model",
                              model->name);
    if (!graph || (!is_same_version && !model->name))
        return rpc_set_reply_error(call, "graph");
    if (!is_same_version)
        return set_last_error(
            CONVD_NOT_FOUND,
            "version %.12s of model \"%s\" is gone, and the name now has version "
            "%.12s; open it again, or open it with follow to always run the newest",
            model->version, model->name, reply->graph->version);
    return CONVD_OK;
}

/* Opens the graph that the model's holder has, or else the model's name. */
static int attempt_open(struct rpc_call *call, void *context)
{
    struct convd_model *model = context;
    struct graph_holder holder;
    ProtobufCBinaryData keys[] = {{sizeof holder.parent_key, holder.parent_key},
                                  {sizeof holder.connection_key, holder.connection_key}};
    Convd__Name name = CONVD__NAME__INIT;
    name.name = model->name ? model->name : "";
    name.tenant = model->tenant ? model->tenant : "";
    state_lock();
    if (model->holder) {
        holder = *model->holder;
        name.holders = keys;
        name.n_holders = holder.fd < 0 ? 1 : 2;
        name.graph = model->handle.id;
    }
    state_unlock();
    if (!model->name && !name.graph)
        return CONVD_NOT_FOUND;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = CONVD__REQUEST__CALL_OPEN;
    request.open = &name;
    int code = rpc_exchange(call, &request, -1);
    return code ? code : model_store_handle(call, model);
}

int convd_model_open(convd_client *client, const char *tenant, const char *name,
                     convd_model **opened)
{
    struct convd_model *model = nullptr;
    int code = model_allocate(client, tenant, name ? name : "", &model);
    if (code || (code = rpc_perform(client, attempt_open, model)))
        convd_model_free(model);
    *opened = code ? nullptr : model;
    return code;
}

static bool get_session_handle(const struct rpc_call *call, const struct convd_model *model,
                               struct convd_handle *handle)
{
    state_lock();
    *handle = model->handle;
    state_unlock();
    return handle->session == call->timeout.session;
}

/* Opens `model` in the call's session. A daemon accepts requests before it has loaded its model
 * list, so this retries a missing name, unless another thread opens the model meanwhile. */
static int reopen_model(struct rpc_call *call, struct convd_model *model)
{
    int64_t deadline_ns = clock_get_ns() + call->client->reconnect_timeout_ns;
    for (;;) {
        int code = attempt_open(call, model);
        if (get_session_handle(call, model, &(struct convd_handle){}))
            return CONVD_OK;
        if (code != CONVD_NOT_FOUND || !model->name || call->reply->graph ||
            clock_get_ns() >= deadline_ns ||
            (code = timeout_sleep(&call->timeout, REOPEN_INTERVAL_NS)))
            return code;
    }
}

int model_get_handle(struct rpc_call *call, struct convd_model *model, struct convd_handle *handle)
{
    if (model->client != call->client)
        return set_last_error(CONVD_NOT_FOUND, "the model is another client's; create it with a "
                                               "name, and open that name in this client");
    if (get_session_handle(call, model, handle))
        return CONVD_OK;
    int code = reopen_model(call, model);
    if (get_session_handle(call, model, handle))
        return CONVD_OK;
    if (code && (code != CONVD_NOT_FOUND || model->name))
        return code;
    return set_last_error(
        CONVD_CLIENT_LOST,
        "version %.12s of the model is gone, because the daemon restarted or the "
        "client that held it ended; load it again, or give it a name so that it can be reopened",
        model->version);
}

int convd_model_follow(convd_client *client, const char *tenant, const char *name,
                       convd_model **opened)
{
    struct convd_model *model = nullptr;
    int code = model_allocate(client, tenant, name ? name : "", &model);
    if (!code) {
        model->follows = true;
        code = convd_model_open(client, tenant, name, &model->newest);
    }
    if (code)
        convd_model_free(model);
    *opened = code ? nullptr : model;
    return code;
}

struct lookup {
    struct convd_model *model;
    uint64_t last_session; /* in which the name was found */
};

static int attempt_lookup(struct rpc_call *call, void *context)
{
    const struct lookup *lookup = context;
    return lookup->last_session == call->timeout.session ? attempt_open(call, lookup->model)
                                                         : reopen_model(call, lookup->model);
}

/* Looks up the name of a model that follows it, and updates `model->newest`. */
static int update_newest(struct convd_model *model)
{
    state_lock();
    struct lookup lookup = {.last_session = model->newest->handle.session};
    state_unlock();
    int code = model_allocate(model->client, model->tenant, model->name, &lookup.model);
    struct convd_model *unused = lookup.model;
    if (!code && !(code = rpc_perform(model->client, attempt_lookup, &lookup))) {
        state_lock();
        if (model->newest->handle.session == unused->handle.session &&
            strcmp(model->newest->version, unused->version) == 0) {
            /* The next request releases the duplicate, which saves a round trip. */
            client_queue_release(model->client, unused->handle.session, unused->handle.id);
            unused->handle = (struct convd_handle){};
        } else {
            unused = model->newest;
            model->newest = lookup.model;
        }
        state_unlock();
    }
    convd_model_free(unused);
    return code;
}

int convd_model_pin(convd_model *model, convd_model **pinned)
{
    *pinned = nullptr;
    int code = model->follows ? update_newest(model) : CONVD_OK;
    if (code)
        return code;
    state_lock();
    *pinned = model->follows ? model->newest : model;
    (*pinned)->reference_count++;
    state_unlock();
    return CONVD_OK;
}

int model_pin_job(const struct convd_job **job, struct convd_job *copy)
{
    struct convd_model *model = (*job)->model;
    copy->model = nullptr;
    if (!model || !model->follows)
        return CONVD_OK;
    *copy = **job;
    *job = copy;
    return convd_model_pin(model, &copy->model);
}
