/* Implements `convctl trace`: polls the daemon for trace events and writes them to one JSON file.
 */
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "client/convctl/error.h"
#include "client/convctl/output/atomic_file.h"
#include "client/convctl/status_json.h"
#include "common/clock.h"

constexpr double DEFAULT_DURATION_SECONDS = 5;
/* The daemon's buffers hold several times the events that the shortest jobs produce in this
 * interval. */
constexpr int64_t POLL_INTERVAL_NS = 10 * MILLISECOND_NS;

struct trace_result {
    bool is_complete; /* every poll succeeded */
    int64_t dropped_count;
};

struct recording {
    convd_client *client;
    int64_t end_ns;
    char *first_chunk;
    sigset_t stop_signals;
    struct trace_result *result;
};

/* Writes `separator` and the elements of the JSON array `chunk`, without its brackets. */
static void write_chunk(FILE *file, const char *separator, const char *chunk)
{
    size_t length = strlen(chunk);
    if (length > 2)
        fprintf(file, "%s%.*s", separator, (int)length - 2, chunk + 1);
}

/* Polls until the end time or a signal. The file is valid JSON even if a poll fails. */
static bool record_trace(FILE *file, const void *source)
{
    const struct recording *recording = source;
    struct trace_result *result = recording->result;
    fputs("{\"displayTimeUnit\":\"ns\",\"traceEvents\":[", file);
    write_chunk(file, "\n", recording->first_chunk);
    for (bool is_last = false; !is_last && result->is_complete && !ferror(file);) {
        struct timespec timeout = clock_to_timespec(POLL_INTERVAL_NS);
        is_last = sigtimedwait(&recording->stop_signals, nullptr, &timeout) > 0 ||
                  clock_get_ns() >= recording->end_ns;
        char *chunk;
        result->is_complete =
            check_status(convd_trace(recording->client, is_last, &chunk, &result->dropped_count));
        if (result->is_complete)
            write_chunk(file, ",\n", chunk);
        free(chunk);
    }
    fputs("\n]}\n", file);
    return fflush(file) == 0 && !ferror(file);
}

bool command_trace(struct invocation *invocation)
{
    const struct settings *settings = &invocation->settings;
    double seconds = settings->duration > 0 ? settings->duration : DEFAULT_DURATION_SECONDS;
    struct trace_result result = {.is_complete = true};
    struct recording recording = {.result = &result};
    if (!output_check_writable(settings->output) || !connect_with_timeout(invocation) ||
        !check_status(
            convd_trace(invocation->client, false, &recording.first_chunk, &result.dropped_count)))
        return false;
    recording.client = invocation->client;
    recording.end_ns = clock_get_ns() + clock_from_seconds(seconds);

    sigemptyset(&recording.stop_signals);
    sigaddset(&recording.stop_signals, SIGINT);
    sigaddset(&recording.stop_signals, SIGTERM);
    sigaddset(&recording.stop_signals, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &recording.stop_signals, nullptr);
    fprintf(stderr, "Recording for %g s; Ctrl-C stops early.\n", seconds);
    bool written =
        output_write(settings->output, (struct output_content){record_trace, &recording});
    free(recording.first_chunk);
    if (written && result.dropped_count > 0)
        fprintf(stderr,
                "convctl: %" PRId64
                " events were dropped: they arrived faster than they were written\n",
                result.dropped_count);
    return written && (result.is_complete || prefix_error("the trace ends early"));
}
