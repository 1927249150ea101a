/* Implements convd_model_tune. */
#include <stdlib.h>
#include <string.h>

#include "client/lib/jobs/introspection.h"
#include "client/lib/models/model.h"

struct tune_request {
    const struct convd_job *job;
    const struct convd_operands *operands;
    int index;
    struct convd_layer *layer;
    struct convd_plans *plans;
    Convd__Operand inputs[CONVD_MAX_PORTS], *input_list[CONVD_MAX_PORTS];
};

static int encode_inputs(struct tune_request *request)
{
    for (int i = 0; i < request->operands->input_count; i++) {
        const struct convd_input *source = &request->operands->inputs[i];
        Convd__Operand *input = request->input_list[i] = &request->inputs[i];
        if (source->array.rank < 0 || source->array.rank > CONVD_MAX_RANK)
            return SET_INVALID_ARGUMENT("input %d has rank %d, expected 0 to %d", i,
                                        source->array.rank, CONVD_MAX_RANK);
        convd__operand__init(input);
        input->name = (char *)(source->name ? source->name : "");
        input->dtype = (Convd__Dtype)source->array.dtype;
        input->n_shape = (size_t)source->array.rank;
        input->shape = (int64_t *)source->array.shape;
    }
    return CONVD_OK;
}

static void decode_tuned_layer(const Convd__Layer *message, struct convd_layer *layer)
{
    COPY_TEXT(layer->name, message->name);
    COPY_TEXT(layer->operation, message->operation);
    for (size_t i = 0; i < message->n_shape && i < CONVD_MAX_RANK; i++)
        layer->shape.value[layer->shape.count++] = message->shape[i];
}

static int attempt_tune(struct rpc_call *call, void *context)
{
    struct tune_request *tune = context;
    struct convd_handle handle;
    int code = model_get_handle(call, tune->job->model, &handle);
    if (code)
        return code;
    Convd__PlanOptions options = CONVD__PLAN_OPTIONS__INIT;
    options.device = (char *)(tune->job->device ? tune->job->device : "");
    options.direct = tune->job->direct;
    options.tf32 = tune->job->tf32;
    Convd__Job job = CONVD__JOB__INIT;
    job.operation = CONVD__OPERATION__OPERATION_GRAPH;
    job.graph = handle.id;
    job.options = &options;
    job.n_inputs = (size_t)tune->operands->input_count;
    job.inputs = tune->input_list;
    if (tune->job->deadline > 0)
        job.deadline_us = (uint64_t)max64(clock_from_seconds(tune->job->deadline) / 1000, 1);
    Convd__Measure measure = CONVD__MEASURE__INIT;
    measure.job = &job;
    measure.layer = (uint32_t)tune->index;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = CONVD__REQUEST__CALL_TUNE;
    request.tune = &measure;
    if ((code = rpc_exchange(call, &request, -1)) || !call->reply->layer)
        return code;
    decode_tuned_layer(call->reply->layer, tune->layer);
    return decode_plans(call->reply, tune->plans);
}

int convd_model_tune(const struct convd_job *job, const struct convd_operands *operands, int index,
                     struct convd_layer *layer, struct convd_plans *plans)
{
    *layer = (struct convd_layer){};
    *plans = (struct convd_plans){};
    if (!job->model || index < 0 || operands->input_count < 0 ||
        operands->input_count > CONVD_MAX_PORTS)
        return SET_INVALID_ARGUMENT(
            "convd_model_tune needs a model, an index from 0 and at most %d "
            "inputs, but the index is %d and input_count is %d",
            CONVD_MAX_PORTS, index, operands->input_count);
    struct tune_request *request = malloc(sizeof *request);
    if (!request)
        return set_no_memory_error();
    *request = (struct tune_request){
        .job = job, .operands = operands, .index = index, .layer = layer, .plans = plans};
    struct convd_job pinned_job;
    int code = model_pin_job(&request->job, &pinned_job);
    if (!code && !(code = encode_inputs(request)))
        code = rpc_perform(job->model->client, attempt_tune, request);
    convd_model_free(pinned_job.model);
    free(request);
    return code;
}
