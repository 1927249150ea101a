/* Implements `convctl top`: shows the daemon's status, with rates computed from two samples. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "client/convctl/error.h"
#include "client/convctl/output/format.h"
#include "client/convctl/output/table.h"
#include "client/convctl/status_json.h"
#include "common/clock.h"

/* Shortens the delay before the first frame on a terminal. */
constexpr double FIRST_INTERVAL_SECONDS = 0.25;
constexpr int STREAMS_PER_LINE = 4;
constexpr int MAX_JOB_ROWS = 10;
constexpr int MAX_MODEL_ROWS = 10;
constexpr int SHORT_VERSION_LENGTH = 12;
#define CURSOR_HOME "\033[H"
#define ERASE_LINE_END "\033[K"
#define ERASE_BELOW "\033[J"

/* Two samples of one status object, `seconds` apart. `previous` is NULL if the object is new. */
struct sample_pair {
    const cJSON *previous, *current;
    double seconds;
};

/* Returns the increase of counter `key` per second; 0 if a restart has reset it. */
static double compute_rate(struct sample_pair samples, const char *key)
{
    return fmax(json_get_number(samples.current, key) - json_get_number(samples.previous, key), 0) /
           samples.seconds;
}

/* Returns the percentage of the interval that the microsecond counter `key` advanced by. */
static double compute_percentage(struct sample_pair samples, const char *key)
{
    return round(fmin(compute_rate(samples, key) / 1e4, 100));
}

/* Returns the first element of the array `list_key` in both samples. Elements correspond by index,
 * because the daemon only appends devices, streams and tenants. */
static struct sample_pair get_first_element(struct sample_pair samples, const char *list_key)
{
    const cJSON *previous = json_get_member(samples.previous, list_key),
                *current = json_get_member(samples.current, list_key);
    return (struct sample_pair){previous ? previous->child : nullptr,
                                current ? current->child : nullptr, samples.seconds};
}

static struct sample_pair get_next_element(struct sample_pair samples)
{
    return (struct sample_pair){samples.previous ? samples.previous->next : nullptr,
                                samples.current->next, samples.seconds};
}

#define FOR_EACH_ELEMENT(item, parent, list_key)                                                   \
    for (struct sample_pair item = get_first_element(parent, list_key); (item).current;            \
         (item) = get_next_element(item))

static void add_size_cell(cJSON *row, const char *column, const cJSON *source, const char *key)
{
    cJSON_AddStringToObject(row, column, format_size(json_get_number(source, key)).text);
}

static void print_rows(FILE *out, cJSON *rows)
{
    if (is_table(rows))
        fputc('\n', out);
    print_table(out, rows, "");
    cJSON_Delete(rows);
}

static void print_summary(FILE *out, struct sample_pair status)
{
    const cJSON *current = status.current;
    int64_t uptime_seconds = (int64_t)json_get_number(current, "uptime_s");
    fputs("convd ", out);
    print_escaped(out, json_get_string(current, "version"));
    fprintf(out, ", up %d:%02d:%02d, clients %.0f, holding %s\n", (int)(uptime_seconds / 3600),
            (int)(uptime_seconds / 60 % 60), (int)(uptime_seconds % 60),
            json_get_number(current, "clients"),
            format_size(json_get_number(current, "client_bytes")).text);
    fprintf(out, "jobs: %.0f unfinished; each second %.0f done, %.0f merged, %.0f failed\n",
            json_get_number(current, "jobs_unfinished"), compute_rate(status, "jobs_done"),
            compute_rate(status, "jobs_merged"), compute_rate(status, "jobs_failed"));
    if (*json_get_string(current, "problem")) {
        fputs("PROBLEM: ", out);
        print_escaped(out, json_get_string(current, "problem"));
        fputc('\n', out);
    }
}

static void print_devices(FILE *out, struct sample_pair status)
{
    cJSON *rows = cJSON_CreateArray();
    FOR_EACH_ELEMENT (device, status, "devices") {
        double busy_percent = 0;
        FOR_EACH_ELEMENT (stream, device, "streams")
            busy_percent += compute_percentage(stream, "busy_us");
        cJSON *row = cJSON_CreateObject();
        cJSON_AddItemToArray(rows, row);
        json_copy_member(row, "DEVICE", device.current, "name");
        json_copy_member(row, "HEALTH", device.current, "health");
        cJSON_AddNumberToObject(
            row, "BUSY%",
            fmin(round(busy_percent / json_get_number(device.current, "lanes")), 100));
        json_copy_member(row, "RUNNING", device.current, "running");
        json_copy_member(row, "QUEUED", device.current, "queued");
        add_size_cell(row, "USED", device.current, "used_bytes");
        add_size_cell(row, "POOLED", device.current, "pooled_bytes");
        add_size_cell(row, "LIMIT", device.current, "memory_bytes");
    }
    print_rows(out, rows);
}

/* Inserts `row` in descending order of `column`, and truncates `rows` to `max_row_count`. */
static void insert_sorted(cJSON *rows, cJSON *row, const char *column, int max_row_count)
{
    int index = 0;
    for (const cJSON *other = rows ? rows->child : nullptr;
         other && json_get_number(other, column) >= json_get_number(row, column);
         other = other->next)
        index++;
    if (!rows || !row || !cJSON_InsertItemInArray(rows, index, row))
        cJSON_Delete(row);
    cJSON_DeleteItemFromArray(rows, max_row_count);
}

static void print_tenants(FILE *out, struct sample_pair status)
{
    cJSON *rows = cJSON_CreateArray();
    FOR_EACH_ELEMENT (tenant, status, "tenants") {
        if (json_get_number(tenant.current, "connections") == 0 &&
            json_get_number(tenant.current, "memory") == 0 &&
            compute_rate(tenant, "jobs_done") == 0)
            continue;
        const cJSON *limits = json_get_member(tenant.current, "limits");
        cJSON *row = cJSON_CreateObject();
        json_copy_member(row, "TENANT", tenant.current, "name");
        cJSON_AddNumberToObject(row, "DEVICE%", round(compute_rate(tenant, "device_us") / 1e4));
        cJSON_AddNumberToObject(row, "JOBS/S", round(compute_rate(tenant, "jobs_done")));
        json_copy_member(row, "UNFINISHED", tenant.current, "jobs");
        json_copy_member(row, "CONNECTIONS", tenant.current, "connections");
        add_size_cell(row, "MEMORY", tenant.current, "memory");
        add_size_cell(row, "LIMIT", limits, "memory");
        json_copy_member(row, "WEIGHT", limits, "weight");
        insert_sorted(rows, row, "DEVICE%", INT16_MAX);
    }
    print_rows(out, rows);
}

/* Adds a cell "NAME:VERSION" for a model or a job, which is empty for an operator's job. */
static void add_model_cell(cJSON *row, const cJSON *source, const char *name_key)
{
    char text[CONVD_NAME_SIZE + SHORT_VERSION_LENGTH + 2];
    const char *version = json_get_string(source, "version");
    snprintf(text, sizeof text, "%s%s%.*s", json_get_string(source, name_key), *version ? ":" : "",
             SHORT_VERSION_LENGTH, version);
    cJSON_AddStringToObject(row, "MODEL", text);
}

static void print_busiest_models(FILE *out, struct sample_pair status)
{
    cJSON *rows = cJSON_CreateArray();
    FOR_EACH_ELEMENT (model, status, "models") {
        /* Models come and go, so they do not correspond by index. */
        struct sample_pair samples = get_first_element(status, "models");
        samples.current = model.current;
        while (samples.previous &&
               json_get_number(samples.previous, "id") != json_get_number(model.current, "id"))
            samples.previous = samples.previous->next;
        cJSON *row = cJSON_CreateObject();
        add_model_cell(row, model.current, "name");
        json_copy_member(row, "TENANT", model.current, "tenant");
        cJSON_AddNumberToObject(row, "DEVICE%", round(compute_rate(samples, "device_us") / 1e4));
        cJSON_AddNumberToObject(row, "RUNS/S", round(compute_rate(samples, "runs_done")));
        cJSON_AddNumberToObject(row, "FAILED/S", round(compute_rate(samples, "runs_failed")));
        json_copy_member(row, "HOLDERS", model.current, "holders");
        add_size_cell(row, "MEMORY", model.current, "memory");
        add_size_cell(row, "ON_GPU", model.current, "gpu_memory");
        insert_sorted(rows, row, "DEVICE%", MAX_MODEL_ROWS);
    }
    print_rows(out, rows);
}

static void print_streams(FILE *out, struct sample_pair status)
{
    FOR_EACH_ELEMENT (device, status, "devices") {
        fputs("\nSTREAMS OF ", out);
        print_escaped(out, json_get_string(device.current, "name"));
        int count = 0;
        FOR_EACH_ELEMENT (stream, device, "streams") {
            fputs(count++ % STREAMS_PER_LINE ? "  " : "\n", out);
            print_cell(out, stream.current, "name", 13);
            fprintf(out, "%4.0f%%", compute_percentage(stream, "busy_us"));
        }
        fputc('\n', out);
    }
}

static void print_oldest_jobs(FILE *out, const cJSON *status)
{
    cJSON *rows = cJSON_CreateArray();
    for (const cJSON *job = json_get_member(status, "jobs")->child; job; job = job->next) {
        cJSON *row = cJSON_CreateObject();
        json_copy_member(row, "AGE_MS", job, "age_ms");
        json_copy_member(row, "TENANT", job, "tenant");
        json_copy_member(row, "STATE", job, "state");
        json_copy_member(row, "DEVICE", job, "device");
        json_copy_member(row, "PLAN", job, "plan");
        add_model_cell(row, job, "model");
        insert_sorted(rows, row, "AGE_MS", MAX_JOB_ROWS);
    }
    print_rows(out, rows);
}

/* Overwrites the previous frame. Changes no terminal mode, so a signal needs no cleanup. */
static void draw_frame(const char *frame)
{
    struct winsize size = {};
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    int line_count = size.ws_row ? size.ws_row : 24, column_count = size.ws_col ? size.ws_col : 80;
    fputs(CURSOR_HOME, stdout);
    for (const char *end; --line_count > 0 && (end = strchr(frame, '\n')); frame = end + 1)
        printf("%.*s" ERASE_LINE_END "\n",
               end - frame < column_count ? (int)(end - frame) : column_count - 1, frame);
    fputs(ERASE_BELOW, stdout);
}

static bool print_frame(struct sample_pair status, bool is_terminal)
{
    char *frame = nullptr;
    size_t size;
    FILE *out = open_memstream(&frame, &size);
    if (!out)
        return set_error("out of memory");
    print_summary(out, status);
    print_devices(out, status);
    print_tenants(out, status);
    print_busiest_models(out, status);
    print_streams(out, status);
    print_oldest_jobs(out, status.current);
    bool is_complete = fclose(out) == 0 && frame;
    if (is_complete && is_terminal)
        draw_frame(frame);
    else if (is_complete)
        puts(frame);
    free(frame);
    return is_complete || set_error("out of memory");
}

bool command_top(struct invocation *invocation)
{
    const struct settings *settings = &invocation->settings;
    const char *terminal = getenv("TERM");
    bool is_terminal = isatty(STDOUT_FILENO) && terminal && strcmp(terminal, "dumb") != 0;
    int64_t frame_count = settings->frame_count ? settings->frame_count
                          : is_terminal         ? INT64_MAX
                                                : 1;
    double interval = settings->interval > 0 ? settings->interval : 1;

    cJSON *previous = fetch_status(invocation);
    int64_t previous_ns = clock_get_ns();
    bool ok = previous != nullptr;
    /* main reports write errors. */
    for (int64_t frame = 0; ok && frame < frame_count && fflush(stdout) == 0; frame++) {
        double seconds =
            frame == 0 && is_terminal ? fmin(interval, FIRST_INTERVAL_SECONDS) : interval;
        struct timespec delay = clock_to_timespec(clock_from_seconds(seconds));
        nanosleep(&delay, nullptr);
        cJSON *status = fetch_status(invocation);
        int64_t now_ns = clock_get_ns();
        ok = status && print_frame((struct sample_pair){previous, status,
                                                        (double)(now_ns - previous_ns) / SECOND_NS},
                                   is_terminal);
        cJSON_Delete(previous);
        previous = status;
        previous_ns = now_ns;
    }
    cJSON_Delete(previous);
    return ok;
}
