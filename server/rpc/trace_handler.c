#include "server/rpc/trace_handler.h"

#include <stdlib.h>

#include "server/jobs/trace.h"

enum convd_error handle_trace(struct request_context *context)
{
    struct client *client = context->client;
    bool is_administrator = connection_is_administrator(context->destination.connection);
    if (!client->trace && trace_begin(client, is_administrator, &context->error))
        return context->error.code;
    int64_t dropped_count;
    Convd__Reply reply = CONVD__REPLY__INIT;
    reply.trace_json = trace_collect(client, context->request->trace->last, &dropped_count);
    if (!reply.trace_json)
        return SET_NO_MEMORY_ERROR(&context->error);
    reply.trace_dropped = dropped_count;
    request_send_reply(context, &reply);
    free(reply.trace_json);
    return CONVD_OK;
}
