#include "client/lib/models/transient_name.h"

#include <stdlib.h>

#include "client/lib/models/model.h"

int model_open_transient(convd_client *client, const char *name, convd_model **model)
{
    int code = convd_model_open(client, nullptr, name, model);
    if (!code) {
        char *stored_name = (*model)->name;
        (*model)->name = nullptr;
        free(stored_name);
    }
    return code;
}

struct publication {
    struct convd_model *model;
    const char *name;
};

static int attempt_publish(struct rpc_call *call, void *context)
{
    const struct publication *publication = context;
    struct convd_handle handle;
    int code = model_get_handle(call, publication->model, &handle);
    if (code)
        return code;
    Convd__Publish publish = CONVD__PUBLISH__INIT;
    publish.tensor = handle.id;
    publish.name = (char *)publication->name;
    publish.transient = true;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = CONVD__REQUEST__CALL_PUBLISH;
    request.publish = &publish;
    return rpc_exchange(call, &request, -1);
}

int model_publish_transient(convd_model *model, const char *name)
{
    return rpc_perform(model->client, attempt_publish, &(struct publication){model, name});
}
