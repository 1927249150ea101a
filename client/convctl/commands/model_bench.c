/* Implements `convctl bench MODEL --clients N`. Each client is a thread that runs the model again
 * as soon as it has the previous result. */
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "client/convctl/commands/models.h"
#include "client/convctl/error.h"
#include "client/convctl/output/format.h"
#include "client/convctl/output/table.h"
#include "client/convctl/status_json.h"
#include "common/clock.h"

constexpr double DEFAULT_DURATION_SECONDS = 3;
/* This fraction of the duration runs first and is not measured, so that batch plans compile. */
constexpr double WARM_UP_FRACTION = 0.2;
constexpr int MAX_REPORTED_BATCH_SIZE = 64;
constexpr int64_t POLL_INTERVAL_NS = 10 * MILLISECOND_NS;

enum phase { PHASE_WARM_UP, PHASE_MEASURE, PHASE_STOP };

struct bench_client {
    struct invocation invocation; /* has its connection */
    struct model_run run;
    _Atomic enum phase *phase;
    pthread_t thread;
    int64_t *latencies_ns;
    size_t run_count, capacity;
    char error_message[512];
};

struct benchmark {
    struct bench_client *clients;
    int client_count;
    _Atomic enum phase phase;
    double seconds;
    /* The number of runs, by the size of their batch. */
    double runs_by_batch_size[MAX_REPORTED_BATCH_SIZE + 1];
};

static bool record_latency(struct bench_client *client, int64_t latency_ns)
{
    if (client->run_count == client->capacity) {
        client->capacity = 2 * client->capacity + 1024;
        int64_t *grown = reallocarray(client->latencies_ns, client->capacity, sizeof *grown);
        if (!grown)
            return false;
        client->latencies_ns = grown;
    }
    client->latencies_ns[client->run_count++] = latency_ns;
    return true;
}

/* Records each run that ends after the warm-up, so even the slowest model gets one. */
static void *run_client(void *context)
{
    struct bench_client *client = context;
    while (*client->phase != PHASE_STOP) {
        int64_t start_ns = clock_get_ns();
        int code = model_run_discard_outputs(&client->run);
        if (code || (*client->phase != PHASE_WARM_UP &&
                     !record_latency(client, clock_get_ns() - start_ns))) {
            snprintf(client->error_message, sizeof client->error_message, "%s",
                     code ? convd_message() : "out of memory");
            *client->phase = PHASE_STOP;
        }
    }
    return nullptr;
}

/* Adds `sign` times the daemon's counts of the model's runs, by batch size. */
static bool add_batch_counts(struct benchmark *benchmark, struct invocation *invocation, int sign)
{
    const char *version = convd_model_get_version(benchmark->clients[0].run.operands.job.model);
    cJSON *status = fetch_status(invocation);
    const cJSON *model, *batch;
    cJSON_ArrayForEach(model, json_get_member(status, "models"))
    {
        if (strcmp(json_get_string(model, "version"), version) != 0)
            continue;
        benchmark->runs_by_batch_size[1] += sign * json_get_number(model, "runs_done");
        cJSON_ArrayForEach(batch, json_get_member(model, "batches"))
        {
            int size = (int)fmin(fmax(json_get_number(batch, "size"), 1), MAX_REPORTED_BATCH_SIZE);
            double run_count = sign * size * json_get_number(batch, "count");
            benchmark->runs_by_batch_size[size] += run_count;
            benchmark->runs_by_batch_size[1] -= run_count;
        }
    }
    cJSON_Delete(status);
    return status != nullptr;
}

/* Sleeps for `seconds` and then enters `next_phase`, unless a client fails meanwhile. */
static void run_phase(struct benchmark *benchmark, double seconds, enum phase next_phase)
{
    int64_t end_ns = clock_get_ns() + clock_from_seconds(seconds);
    for (int64_t remaining_ns;
         benchmark->phase != PHASE_STOP && (remaining_ns = end_ns - clock_get_ns()) > 0;) {
        struct timespec delay =
            clock_to_timespec(remaining_ns < POLL_INTERVAL_NS ? remaining_ns : POLL_INTERVAL_NS);
        nanosleep(&delay, nullptr);
    }
    atomic_compare_exchange_strong(&benchmark->phase, &(enum phase){next_phase - 1}, next_phase);
}

static bool measure_clients(struct benchmark *benchmark, struct invocation *invocation)
{
    double seconds = invocation->settings.duration > 0 ? invocation->settings.duration
                                                       : DEFAULT_DURATION_SECONDS;
    int started_count = 0;
    while (started_count < benchmark->client_count &&
           !pthread_create(&benchmark->clients[started_count].thread, nullptr, run_client,
                           &benchmark->clients[started_count]))
        started_count++;
    bool ok = started_count == benchmark->client_count ||
              set_error("cannot start %d threads", benchmark->client_count);
    if (ok)
        run_phase(benchmark, WARM_UP_FRACTION * seconds, PHASE_MEASURE);
    int64_t start_ns = clock_get_ns();
    ok = ok && add_batch_counts(benchmark, invocation, -1);
    if (ok)
        run_phase(benchmark, seconds, PHASE_STOP);
    benchmark->phase = PHASE_STOP;
    for (int i = 0; i < started_count; i++) {
        pthread_join(benchmark->clients[i].thread, nullptr);
        if (*benchmark->clients[i].error_message)
            ok = set_error("%s", benchmark->clients[i].error_message);
    }
    benchmark->seconds = (double)(clock_get_ns() - start_ns) / SECOND_NS;
    return ok && add_batch_counts(benchmark, invocation, 1);
}

static int compare_latencies(const void *left, const void *right)
{
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

/* Returns the results for `sorted_ns`, the latencies of all `run_count` runs. */
static cJSON *create_report(const struct benchmark *benchmark, const int64_t *sorted_ns,
                            size_t run_count)
{
    static const struct {
        const char *name;
        double fraction;
    } percentiles[] = {{"p50", 0.5}, {"p90", 0.9}, {"p99", 0.99}, {"max", 1}};
    cJSON *report = cJSON_CreateObject();
    cJSON_AddNumberToObject(report, "clients", benchmark->client_count);
    cJSON_AddNumberToObject(report, "runs", (double)run_count);
    cJSON_AddNumberToObject(report, "seconds", benchmark->seconds);
    cJSON_AddNumberToObject(report, "runs_per_second", (double)run_count / benchmark->seconds);
    cJSON *latencies = cJSON_AddObjectToObject(report, "latency_ns");
    for (int i = 0; i < COUNT_OF(percentiles); i++)
        cJSON_AddNumberToObject(
            latencies, percentiles[i].name,
            (double)sorted_ns[(size_t)ceil(percentiles[i].fraction * (double)run_count) - 1]);
    cJSON *batches = cJSON_AddObjectToObject(report, "runs_by_batch_size");
    for (int size = 1; size <= MAX_REPORTED_BATCH_SIZE; size++) {
        char key[16];
        snprintf(key, sizeof key, "%d", size);
        if (benchmark->runs_by_batch_size[size] > 0)
            cJSON_AddNumberToObject(batches, key, benchmark->runs_by_batch_size[size]);
    }
    return report;
}

static void print_report(const cJSON *report)
{
    printf("throughput   %.1f runs/s (%.0f runs in %.2f s, %.0f clients)\nlatency    ",
           json_get_number(report, "runs_per_second"), json_get_number(report, "runs"),
           json_get_number(report, "seconds"), json_get_number(report, "clients"));
    const cJSON *item, *batches = json_get_member(report, "runs_by_batch_size");
    cJSON_ArrayForEach(item, json_get_member(report, "latency_ns"))
        printf("  %s %s", item->string, format_duration(item->valuedouble).text);
    double run_count = 0;
    cJSON_ArrayForEach(item, batches) run_count += item->valuedouble;
    fputs(run_count > 0 ? "\nbatch sizes" : "", stdout);
    cJSON_ArrayForEach(item, batches)
        printf("  %s: %.1f%%", item->string, 100 * item->valuedouble / run_count);
    putchar('\n');
}

static bool report_results(const struct benchmark *benchmark, bool is_json)
{
    size_t run_count = 0;
    for (int i = 0; i < benchmark->client_count; i++)
        run_count += benchmark->clients[i].run_count;
    if (run_count == 0)
        return set_error("no run ended in the measured time; raise --duration");
    int64_t *latencies_ns = calloc(run_count, sizeof *latencies_ns), *next = latencies_ns;
    if (!latencies_ns)
        return set_error("out of memory");
    for (int i = 0; i < benchmark->client_count; i++)
        for (size_t run = 0; run < benchmark->clients[i].run_count; run++)
            *next++ = benchmark->clients[i].latencies_ns[run];
    qsort(latencies_ns, run_count, sizeof *latencies_ns, compare_latencies);
    cJSON *report = create_report(benchmark, latencies_ns, run_count);
    bool ok = !is_json || print_json(report);
    if (!is_json)
        print_report(report);
    cJSON_Delete(report);
    free(latencies_ns);
    return ok;
}

/* A model from a file has no name for another client to open, and standard input can be read only
 * once. So with a model or inputs from files, the threads share the first one's client. */
static bool open_client(struct benchmark *benchmark, struct invocation *invocation, int index)
{
    struct bench_client *client = &benchmark->clients[index];
    client->phase = &benchmark->phase;
    if (index > 0 &&
        (is_model_file(invocation->positional_arguments[0]) || invocation->positional_count > 1)) {
        client->run = benchmark->clients[0].run;
        return true;
    }
    client->invocation = *invocation;
    client->invocation.client = nullptr;
    return model_run_open(&client->invocation, nullptr, &client->run) &&
           check_status(model_run_discard_outputs(&client->run));
}

bool command_bench_model(struct invocation *invocation)
{
    const struct settings *settings = &invocation->settings;
    if (!settings->client_count && settings->duration == 0)
        return command_explain_model(invocation);
    struct benchmark benchmark = {.client_count =
                                      settings->client_count ? (int)settings->client_count : 1};
    if (!(benchmark.clients = calloc((size_t)benchmark.client_count, sizeof *benchmark.clients)))
        return set_error("out of memory");
    bool ok = true;
    for (int i = 0; ok && i < benchmark.client_count; i++)
        ok = open_client(&benchmark, invocation, i);
    ok =
        ok && measure_clients(&benchmark, invocation) && report_results(&benchmark, settings->json);
    for (int i = 0; i < benchmark.client_count; i++) {
        struct bench_client *client = &benchmark.clients[i];
        if (client->invocation.command)
            model_run_close(&client->run);
        convd_close(client->invocation.client);
        free(client->latencies_ns);
    }
    free(benchmark.clients);
    return ok;
}
