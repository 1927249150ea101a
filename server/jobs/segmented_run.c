#include "server/jobs/segmented_run.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "engine/planner.h"
#include "server/jobs/dependencies.h"
#include "server/jobs/job_planning.h"
#include "server/state/async_work.h"

/* An input of the graph, or an output of a segment. */
struct run_value {
    struct tensor_desc array;
    struct job_operand operand;
    uint8_t *data; /* owned, in C order; NULL for an input that is not static */
};

struct segmented_run {
    struct async_work work;
    struct server_job *job;
    struct decoded_job decoded; /* for the whole graph, which it retains */
    struct job_operand *graph_operands, *segment_operands;
    int segment_index;
    struct error copy_error;
    int64_t started_ns, queue_ns; /* of the first segment */
    int64_t copy_ns, kernel_ns;   /* of the finished segments */
    struct run_value values[];
};

static struct graph *get_segment(const struct segmented_run *run)
{
    return run->decoded.graph->segments[run->segment_index];
}

bool has_later_segment(const struct server_job *job)
{
    const struct segmented_run *run = job->segmented_run;
    return run && run->segment_index + 1 < run->decoded.graph->segment_count;
}

/* Allocates `value` as a dense copy of the type and shape of `array`. */
static enum convd_error allocate_value(struct server_job *job, struct run_value *value,
                                       struct tensor_desc array, struct error *error)
{
    array.any_layout = false;
    if (tensor_desc_make_dense(&array, "an intermediate value", error) ||
        server_job_allocate_buffer(job, "an intermediate value", tensor_desc_get_span(&array).end,
                                   &value->data, &job->operand_bytes, error))
        return error->code;
    value->array = array;
    value->operand = (struct job_operand){.host = value->data};
    return CONVD_OK;
}

enum convd_error segmented_run_allocate_values(struct server_job *job,
                                               const struct operand_list *operands,
                                               struct error *error)
{
    struct segmented_run *run = job->segmented_run;
    for (int i = operands->input_count; i < operand_list_count(operands); i++) {
        struct run_value *value = &run->values[get_segment(run)->value_indices[i]];
        if (allocate_value(job, value, operands->arrays[i], error))
            return error->code;
        run->segment_operands[i] = value->operand;
    }
    return CONVD_OK;
}

/* Sets `bytes` to the total size of the static inputs of `graph`, and checks it. */
static enum convd_error count_static_bytes(const struct graph *graph,
                                           const struct tensor_desc *inputs, int64_t *bytes,
                                           struct error *error)
{
    *bytes = 0;
    for (int i = 0; i < graph->input_count; i++) {
        if (!graph_is_input_static(graph, i) ||
            (*bytes += get_static_input_bytes(&inputs[i])) <= GRAPH_MAX_STATIC_BYTES)
            continue;
        error_set(error, CONVD_INVALID_ARGUMENT,
                  "it is %s %s, but the values that determine shapes are limited to %" PRId64
                  " bytes in total",
                  dtype_get_name(inputs[i].dtype), tensor_desc_format_shape(&inputs[i]).text,
                  GRAPH_MAX_STATIC_BYTES);
        return add_node_to_error(&graph->nodes[graph->inputs[i]], graph->inputs[i], error);
    }
    return CONVD_OK;
}

static enum convd_error gather_static_values(const struct segmented_run *run,
                                             struct operand_list *operands, struct error *error)
{
    const struct graph *segment = get_segment(run);
    if (count_static_bytes(segment, operands->arrays, &operands->static_bytes, error))
        return error->code;
    char *next = operands->static_values = calloc(1, (size_t)operands->static_bytes + 1);
    if (!next)
        return SET_NO_MEMORY_ERROR(error);
    for (int i = 0; i < segment->input_count; i++) {
        const struct run_value *value = &run->values[segment->value_indices[i]];
        if (!graph_is_input_static(segment, i) || !value->data)
            continue;
        memcpy(next, value->data, (size_t)tensor_desc_get_span(&value->array).end);
        next += get_static_input_bytes(&value->array);
    }
    return CONVD_OK;
}

/* Fills `decoded` and the engine job's operands for the current segment. */
static enum convd_error decode_segment(struct segmented_run *run, struct decoded_job *decoded,
                                       struct error *error)
{
    struct server_job *job = run->job;
    const struct graph *segment = decoded->graph;
    bool is_last = !has_later_segment(job);
    int input_count = segment->input_count,
        output_count = is_last ? server_job_get_output_count(job) : segment->output_count;
    free(run->segment_operands);
    job->engine_job.graph_operands = run->segment_operands =
        calloc((size_t)input_count + (size_t)output_count, sizeof *run->segment_operands);
    if (!run->segment_operands)
        return SET_NO_MEMORY_ERROR(error);
    if (decoded_job_allocate_operands(decoded, input_count, output_count, error))
        return error->code;
    struct tensor_desc *arrays = decoded->graph_operands.arrays;
    for (int i = 0; i < input_count; i++) {
        const struct run_value *value = &run->values[segment->value_indices[i]];
        arrays[i] = value->array;
        run->segment_operands[i] = value->operand;
        decoded->graph_sources[i].tensor = value->operand.tensor;
    }
    for (int i = 0; is_last && i < output_count; i++) {
        arrays[input_count + i] = run->decoded.graph_operands.arrays[job->input_count + i];
        run->segment_operands[input_count + i] = run->graph_operands[job->input_count + i];
    }
    if (gather_static_values(run, &decoded->graph_operands, error) ||
        decoded_job_check_operands(decoded, error))
        return error->code;
    return decoded->needs_shape_inference ? CONVD_OK : allocate_job_outputs(job, decoded, error);
}

static void start_segment(struct segmented_run *run)
{
    struct server_job *job = run->job;
    struct decoded_job decoded = {
        .graph = get_segment(run), .options = run->decoded.options, .device = run->decoded.device};
    if (job->status.code || decode_segment(run, &decoded, &job->status))
        server_job_advance(job);
    else
        plan_job(job, &decoded);
    decoded_job_free(&decoded);
}

static bool is_on_gpu(const struct job_operand *operand)
{
    return operand->tensor && !operand->tensor->buffer->device->host_memory;
}

static enum convd_error download_tensor(struct tensor *tensor, const struct run_value *value,
                                        struct error *error)
{
    struct job_spec spec = {.operation = OPERATION_COPY,
                            .groups = 1,
                            .operand = {[SLOT_A] = tensor->array, [SLOT_OUT] = value->array}};
    struct job copy = {.operand = {[SLOT_A].tensor = tensor, [SLOT_OUT].host = value->data}};
    struct problem problem;
    if (problem_from_spec(&spec, &problem, &(struct tensor_desc){}, error) ||
        planner_get_plan(tensor->buffer->device, &problem, &(struct plan_options){}, &copy.plan,
                         error))
        return error->code;
    if (job_run(&copy))
        *error = copy.error;
    plan_release(copy.plan);
    return copy.error.code;
}

static void copy_to_dense(uint8_t *destination, const uint8_t *source,
                          const struct tensor_desc *array)
{
    int64_t size = dtype_get_size(array->dtype), count = tensor_desc_count_elements(array);
    for (int64_t i = 0; i < count; i++) {
        int64_t offset = 0, rest = i;
        for (int axis = array->rank - 1; axis >= 0; rest /= array->shape[axis--])
            offset += rest % array->shape[axis] * array->strides[axis];
        memcpy(destination + i * size, source + offset * size, (size_t)size);
    }
}

/* Reads each static input once, because a client can change its shared memory at any time. */
static void copy_static_inputs(struct async_work *work)
{
    struct segmented_run *run = CONTAINER_OF(work, struct segmented_run, work);
    for (int i = 0; i < run->decoded.graph->input_count; i++) {
        const struct job_operand *source = &run->graph_operands[i];
        const struct run_value *value = &run->values[i];
        struct error error;
        if (!value->data)
            continue;
        if (!is_on_gpu(source))
            copy_to_dense(value->data, source->tensor ? source->tensor->buffer->data : source->host,
                          &run->decoded.graph_operands.arrays[i]);
        else if (download_tensor(source->tensor, value, &error))
            run->copy_error = error;
    }
}

static void start_first_segment(struct async_work *work)
{
    struct segmented_run *run = CONTAINER_OF(work, struct segmented_run, work);
    if (run->copy_error.code)
        run->job->status = run->copy_error;
    start_segment(run);
}

void segmented_run_unblock(struct server_job *job)
{
    job->state = JOB_PLANNING;
    async_work_start(&job->segmented_run->work, job->client->server, copy_static_inputs,
                     start_first_segment);
}

static enum convd_error create_run(struct server_job *job, struct decoded_job *decoded,
                                   struct error *error)
{
    struct graph *graph = decoded->graph;
    int64_t static_bytes, bytes = (int64_t)(sizeof(struct segmented_run) +
                                            (size_t)graph->value_count * sizeof(struct run_value));
    uint8_t *memory = nullptr;
    if (count_static_bytes(graph, decoded->graph_operands.arrays, &static_bytes, error) ||
        server_job_allocate_buffer(job, "a job", bytes, &memory, &job->operand_bytes, error))
        return error->code;
    struct segmented_run *run = job->segmented_run = memset(memory, 0, (size_t)bytes);
    run->job = job;
    run->decoded = decoded_job_move(decoded);
    run->graph_operands = job->engine_job.graph_operands;
    graph_retain(graph);
    for (int i = 0; i < graph->input_count; i++) {
        struct run_value *value = &run->values[i];
        value->array = run->decoded.graph_operands.arrays[i];
        value->operand = run->graph_operands[i];
        if (graph_is_input_static(graph, i) && allocate_value(job, value, value->array, error))
            return error->code;
    }
    return CONVD_OK;
}

void segmented_run_start(struct server_job *job, struct decoded_job *decoded)
{
    if (create_run(job, decoded, &job->status)) {
        server_job_advance(job);
        return;
    }
    struct segmented_run *run = job->segmented_run;
    server_job_accept(job);
    bool needs_download = false;
    for (int i = 0; i < job->input_count; i++)
        needs_download |= run->values[i].data && is_on_gpu(&run->graph_operands[i]);
    if (dependencies_is_blocked(job)) {
        job->state = JOB_BLOCKED;
    } else if (needs_download) {
        segmented_run_unblock(job);
    } else {
        copy_static_inputs(&run->work);
        start_segment(run);
    }
}

static void free_run(struct segmented_run *run)
{
    run->job->engine_job.graph_operands = run->graph_operands;
    run->job->segmented_run = nullptr;
    for (int i = 0; i < run->decoded.graph->value_count; i++)
        free(run->values[i].data);
    graph_release(run->decoded.graph);
    decoded_job_free(&run->decoded);
    free(run->segment_operands);
    free(run);
}

bool segmented_run_continue(struct server_job *job)
{
    struct segmented_run *run = job->segmented_run;
    struct job *engine_job = &job->engine_job;
    if (run->segment_index == 0) {
        run->started_ns = job->started_ns;
        run->queue_ns = engine_job->queue_ns;
    }
    run->copy_ns += engine_job->copy_ns;
    run->kernel_ns += engine_job->kernel_ns;
    if (job->status.code || !has_later_segment(job)) {
        job->started_ns = run->started_ns;
        engine_job->queue_ns = run->queue_ns;
        engine_job->copy_ns = run->copy_ns;
        engine_job->kernel_ns = run->kernel_ns;
        free_run(run);
        return false;
    }
    plan_release(engine_job->plan);
    *engine_job = (struct job){.on_finish = engine_job->on_finish, .label = engine_job->label};
    job->state = JOB_PLANNING;
    job->started_ns = job->charged_ns = 0;
    run->segment_index++;
    start_segment(run);
    return true;
}
