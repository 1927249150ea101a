#include "server/rpc/job_handlers.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "server/jobs/job_planning.h"
#include "server/jobs/submission.h"
#include "server/rpc/job_decode.h"
#include "server/rpc/job_results.h"
#include "server/state/arena.h"
#include "server/state/handle_table.h"

static constexpr int INLINE_ALIGNMENT = 16;

static enum convd_error check_scheduling(const struct client *client, const Convd__Job *message,
                                         bool is_blocking, struct error *error)
{
    if (!is_blocking && (message->id == 0 || client_is_transient(client)))
        return SET_INVALID_ERROR(error, "submit needs a job id and, on the network, a client key");
    if (message->id && tree_map_find(&client->jobs, &message->id))
        return SET_ERROR(error, CONVD_ALREADY_EXISTS, "job %" PRIu64 " has not been collected",
                         message->id);
    if (message->priority < -CONVD__CONSTANT__MAX_PRIORITY ||
        message->priority > CONVD__CONSTANT__MAX_PRIORITY)
        return SET_INVALID_ERROR(error, "priority is %d, but must be from -%d to %d",
                                 message->priority, CONVD__CONSTANT__MAX_PRIORITY,
                                 CONVD__CONSTANT__MAX_PRIORITY);
    return CONVD_OK;
}

static enum convd_error check_output(const Convd__Job *message, const struct decoded_job *decoded,
                                     struct error *error)
{
    const struct operand_list operands = decoded_job_get_operands(decoded);
    for (int i = operands.input_count; message->resident && i < operand_list_count(&operands); i++)
        if (decoded_job_get_sources(decoded)[i].message)
            return SET_INVALID_ERROR(error, "a job cannot have both out and a resident result");
    if (message->out_layout == CONVD__LAYOUT__LAYOUT_ANY && !message->resident)
        return SET_INVALID_ERROR(error, "only a resident result can have the layout \"any\"");
    return CONVD_OK;
}

static int64_t get_inline_bytes(const struct operand_source *source)
{
    if (!source->message || source->tensor || source->arena)
        return 0;
    return round_up(source->span.end - source->span.begin, INLINE_ALIGNMENT);
}

static enum convd_error retain_operands(struct server_job *job,
                                        const struct operand_source *sources, struct error *error)
{
    int64_t bytes = 0;
    for (int i = 0; i < job->operand_count; i++)
        bytes += get_inline_bytes(&sources[i]);
    if (server_job_allocate_buffer(job, "the job's operands", bytes, &job->inline_operands,
                                   &job->operand_bytes, error))
        return error->code;

    uint8_t *next = job->inline_operands;
    for (int i = 0; i < job->operand_count; i++) {
        const struct operand_source *source = &sources[i];
        struct job_operand *operand = &job_get_operands(&job->engine_job)[i];
        if (source->tensor) {
            operand->tensor = job->operand_refs[i].tensor = tensor_retain(source->tensor);
        } else if (source->arena) {
            job->operand_refs[i] =
                (struct operand_ref){.arena = arena_retain(source->arena), .span = source->span};
            operand->host = source->arena->data + source->message->offset;
        } else if (next && get_inline_bytes(source) > 0) {
            struct span span = source->span;
            memcpy(next, source->message->data.data + span.begin, span.end - span.begin);
            operand->host = next + (source->message->offset - span.begin);
            next += get_inline_bytes(source);
        }
    }
    return CONVD_OK;
}

static enum convd_error init_job_from_request(struct server_job *job, const Convd__Job *message,
                                              struct decoded_job *decoded, struct error *error)
{
    const ProtobufCEnumValue *operation =
        protobuf_c_enum_descriptor_get_value(&convd__operation__descriptor, message->operation);
    job->engine_job.label.name = operation->name + strlen("OPERATION_");
    job->resident = message->resident;
    job->lists_outputs = message->n_outputs > 0;
    job->needs_report = message->report;
    job->priority = message->priority;
    job->deadline_ns = compute_deadline(message, job->arrival_ns);
    job->has_reply_limit = true;
    for (int i = 0; i < server_job_get_output_count(job); i++)
        job->outputs[i].is_supplied =
            decoded_job_get_sources(decoded)[job->input_count + i].message;

    if ((!decoded->needs_shape_inference && allocate_job_outputs(job, decoded, error)) ||
        retain_operands(job, decoded_job_get_sources(decoded), error))
        return error->code;
    job->id = message->id;
    return !job->id || tree_map_insert(&job->client->jobs, job) ? CONVD_OK
                                                                : SET_NO_MEMORY_ERROR(error);
}

static void on_abandoned(struct deferred_reply *deferred_reply)
{
    struct server_job *job = CONTAINER_OF(deferred_reply, struct server_job, deferred_reply);
    job->discard = true;
    server_job_abort(job, CONVD_CANCELLED, "the request for the job was abandoned");
}

static enum convd_error admit_decoded_job(struct request_context *context,
                                          const Convd__Job *message, struct decoded_job *decoded,
                                          bool is_blocking)
{
    struct error *error = &context->error;
    const struct operand_list operands = decoded_job_get_operands(decoded);
    struct server_job *job;
    if (decode_memory(context->client, decoded, error) || check_output(message, decoded, error) ||
        server_job_create(context->client, operands.input_count, operand_list_count(&operands),
                          decoded->graph != nullptr, &job, error))
        return error->code;
    if (init_job_from_request(job, message, decoded, error)) {
        server_job_free(job);
        return error->code;
    }
    job->is_blocking = is_blocking;
    job->on_accepted = is_blocking ? nullptr : results_acknowledge;
    job->on_completion = results_deliver;
    request_defer_reply(context, &job->deferred_reply, on_abandoned);
    server_job_admit(job);
    plan_job(job, decoded);
    return CONVD_OK;
}

static enum convd_error admit_job(struct request_context *context, const Convd__Job *message,
                                  bool is_blocking)
{
    struct client *client = context->client;
    struct error *error = &context->error;
    struct decoded_job decoded;
    if (check_job_limit(client, error) || check_scheduling(client, message, is_blocking, error) ||
        decode_job(client, message, false, &decoded, error))
        return error->code;
    enum convd_error code = admit_decoded_job(context, message, &decoded, is_blocking);
    decoded_job_free(&decoded);
    return code;
}

enum convd_error handle_run(struct request_context *context)
{
    return admit_job(context, context->request->run, true);
}

enum convd_error handle_submit(struct request_context *context)
{
    return admit_job(context, context->request->submit, false);
}
