#include "server/jobs/trace.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/utf8.h"
#include "server/state/model_registry.h"

/* Bounds the uncollected events, and so the size of a reply. Further events are counted as
 * dropped. */
static constexpr int64_t BUFFER_BYTES = INT64_C(2) << 20;
static constexpr int MAX_EVENT_BYTES = 4096;
static constexpr int MAX_TRACES_PER_TENANT = 4;
/* Devices are the format's processes, from 1 up, and their streams its threads. */
static constexpr int JOBS_PROCESS_ID = MAX_DEVICES + 1;
static constexpr int THREADS_PER_PROCESS = 10000;

struct trace {
    struct link link;
    struct client *client;
    bool sees_all;
    int64_t start_ns, dropped_count;
    FILE *out; /* an unterminated JSON array; NULL if memory ran out */
    char *text;
    size_t size;
};

static bool is_visible(const struct trace *trace, const struct job_label *label)
{
    return trace->sees_all || label->owner == trace->client->tenant;
}

static FILE *begin_event(struct trace *trace, char phase, int process)
{
    fprintf(trace->out, "%s{\"ph\":\"%c\",\"pid\":%d", ftell(trace->out) > 1 ? ",\n" : "", phase,
            process);
    return trace->out;
}

static bool reserve_event(struct trace *trace)
{
    bool has_capacity = trace->out && ftell(trace->out) < BUFFER_BYTES - MAX_EVENT_BYTES;
    trace->dropped_count += !has_capacity;
    return has_capacity;
}

static void write_microseconds(FILE *out, const char *key, int64_t ns)
{
    ns = max64(ns, 0);
    fprintf(out, ",\"%s\":%" PRId64 ".%03d", key, ns / 1000, (int)(ns % 1000));
}

static void write_string(FILE *out, const char *key, const char *text)
{
    fprintf(out, ",\"%s\":", key);
    utf8_write_quoted(out, text);
}

/* Writes the event's name, such as "alice conv" or "alice classifier:5f1c09e2ab77". */
static void write_event_name(FILE *out, const struct job_label *label)
{
    char name[TENANT_NAME_SIZE + sizeof((struct model){}).label];
    char *end = stpcpy(stpcpy(name, ((const struct tenant *)label->owner)->name), " ");
    bool is_model = strchr(label->name, ':');
    for (const char *letter = label->name; (*end++ = is_model ? *letter : (char)tolower(*letter));)
        letter++;
    write_string(out, "name", name);
}

static int get_thread_id(int device, int stream)
{
    return (device + 1) * THREADS_PER_PROCESS + stream;
}

static void write_track_name(struct trace *trace, int process, int thread, const char *name)
{
    if (!reserve_event(trace))
        return;
    FILE *out = begin_event(trace, 'M', process);
    fprintf(out, ",\"tid\":%d,\"name\":\"%s_name\",\"args\":{\"name\":", thread,
            thread == process ? "process" : "thread");
    utf8_write_quoted(out, name);
    fputs("}}", out);
}

static void write_track_names(struct trace *trace)
{
    const struct server *server = trace->client->server;
    write_track_name(trace, JOBS_PROCESS_ID, JOBS_PROCESS_ID, "jobs");
    for (int i = 0; i < server->device_count; i++) {
        const struct device *device = server->devices[i];
        write_track_name(trace, i + 1, i + 1, device->name);
        for (int stream = 0; stream < device->stream_count; stream++)
            write_track_name(trace, i + 1, get_thread_id(i, stream),
                             device->stream_stats[stream].name);
    }
}

static void write_span(struct trace *trace, int device, int stream, const struct trace_span *span)
{
    if (!is_visible(trace, &span->job) || span->end_ns <= trace->start_ns || !reserve_event(trace))
        return;
    int64_t start_ns = max64(span->start_ns, trace->start_ns);
    FILE *out = begin_event(trace, 'X', device + 1);
    fprintf(out, ",\"tid\":%d", get_thread_id(device, stream));
    write_event_name(out, &span->job);
    write_microseconds(out, "ts", start_ns - trace->start_ns);
    write_microseconds(out, "dur", span->end_ns - start_ns);
    fprintf(out, ",\"args\":{\"job\":%" PRId64 "}}", span->job.number);
}

static FILE *begin_job_event(struct trace *trace, char phase, const struct job_label *label,
                             int64_t ns)
{
    FILE *out = begin_event(trace, phase, JOBS_PROCESS_ID);
    fprintf(out, ",\"tid\":%d,\"cat\":\"job\",\"id2\":{\"local\":\"0x%" PRIx64 "\"}",
            JOBS_PROCESS_ID, label->number);
    write_event_name(out, label);
    write_microseconds(out, "ts", ns - trace->start_ns);
    return out;
}

static void write_job(struct trace *trace, const struct server_job *job, int64_t end_ns)
{
    const struct job *engine_job = &job->engine_job;
    if (!is_visible(trace, &engine_job->label) || !reserve_event(trace))
        return;
    bool is_completed = job->state == JOB_COMPLETED;
    FILE *out = begin_job_event(trace, 'b', &engine_job->label, job->arrival_ns);
    fprintf(out, ",\"args\":{\"job\":%" PRId64 ",\"priority\":%d", engine_job->label.number,
            job->priority);
    write_string(out, "outcome", is_completed ? error_get_name(job->status.code) : "unfinished");
    if (job->model) {
        write_string(out, "model", job->model->name);
        write_string(out, "version", job->model->version);
    }
    if (engine_job->plan) {
        write_string(out, "device", engine_job->plan->device->name);
        write_string(out, "plan", engine_job->plan->name);
    }
    if (is_completed && !job->status.code) {
        write_microseconds(out, "wait_us", server_job_get_wait_ns(job));
        write_microseconds(out, "copy_us", engine_job->copy_ns);
        write_microseconds(out, "kernel_us", engine_job->kernel_ns);
    }
    fputs("}}", out);
    fputc('}', begin_job_event(trace, 'e', &engine_job->label, end_ns));
}

void trace_record_job(const struct server_job *job, int64_t end_ns)
{
    LIST_EACH (link, &job->client->server->traces)
        write_job(CONTAINER_OF(link, struct trace, link), job, end_ns);
}

static void write_unfinished_jobs(struct trace *trace)
{
    int64_t now_ns = clock_get_ns();
    LIST_EACH (tenant, &trace->client->server->tenants)
        LIST_EACH (job, &CONTAINER_OF(tenant, struct tenant, link)->unfinished_jobs)
            write_job(trace, CONTAINER_OF(job, struct server_job, in_tenant), now_ns);
}

/* Adds the spans that the stream has logged to every trace, and gives the stream a new log if any
 * trace is active. Returns false if memory runs out. */
static bool drain_stream(struct server *server, int device, int stream)
{
    bool is_tracing = !list_is_empty(&server->traces);
    struct trace_span *new_log =
        is_tracing ? malloc(STREAM_TRACE_CAPACITY * sizeof *new_log) : nullptr;
    int64_t count;
    struct trace_span *log =
        stream_stats_swap_trace(&server->devices[device]->stream_stats[stream], new_log, &count);
    LIST_EACH (link, &server->traces) {
        struct trace *trace = CONTAINER_OF(link, struct trace, link);
        for (int64_t i = 0; i < min64(count, STREAM_TRACE_CAPACITY); i++)
            write_span(trace, device, stream, &log[i]);
        trace->dropped_count += max64(count - STREAM_TRACE_CAPACITY, 0);
    }
    free(log);
    return new_log || !is_tracing;
}

static bool drain_streams(struct server *server)
{
    bool ok = true;
    for (int device = 0; device < server->device_count; device++)
        for (int stream = 0; stream < server->devices[device]->stream_count; stream++)
            ok &= drain_stream(server, device, stream);
    models_free_retired(server);
    return ok;
}

static void open_array(struct trace *trace)
{
    trace->text = nullptr;
    if ((trace->out = open_memstream(&trace->text, &trace->size)))
        fputc('[', trace->out);
}

/* Terminates the array and leaves it in `trace->text`, to be freed. Returns false if memory ran
 * out. */
static bool close_array(struct trace *trace)
{
    FILE *out = trace->out;
    trace->out = nullptr;
    if (out)
        fputc(']', out);
    return out && close_memory_stream(out, &trace->text);
}

enum convd_error trace_begin(struct client *client, bool sees_all, struct error *error)
{
    struct tenant *tenant = client->tenant;
    int trace_count = 0;
    LIST_EACH (link, &client->server->traces)
        trace_count += CONTAINER_OF(link, struct trace, link)->client->tenant == tenant;
    if (trace_count >= MAX_TRACES_PER_TENANT)
        return SET_ERROR(error, CONVD_QUOTA_EXCEEDED,
                         "tenant %s is recording %d traces already, which is the limit",
                         tenant->name, trace_count);
    struct trace *trace = tenant_allocate(tenant, "a trace", sizeof *trace, BUFFER_BYTES, error);
    if (!trace)
        return error->code;
    *trace = (struct trace){.client = client, .sees_all = sees_all, .start_ns = clock_get_ns()};
    client->trace = trace;
    list_append(&client->server->traces, &trace->link);
    open_array(trace);
    write_track_names(trace);
    return CONVD_OK;
}

void trace_end(struct client *client)
{
    struct trace *trace = client->trace;
    if (!trace)
        return;
    client->trace = nullptr;
    list_remove(&trace->link);
    close_array(trace);
    free(trace->text);
    tenant_deallocate(client->tenant, trace, BUFFER_BYTES);
    if (list_is_empty(&client->server->traces))
        drain_streams(client->server);
}

char *trace_collect(struct client *client, bool is_last, int64_t *dropped_count)
{
    struct trace *trace = client->trace;
    bool drained = drain_streams(client->server);
    if (is_last)
        write_unfinished_jobs(trace);
    if (!drained || !close_array(trace)) {
        trace_end(client);
        return nullptr;
    }
    char *json = trace->text;
    *dropped_count = trace->dropped_count;
    open_array(trace);
    if (is_last)
        trace_end(client);
    return json;
}
