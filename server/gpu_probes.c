/* The child writes READY_LINE, and then one line for each solver: empty if it passed, or else the
 * reason. A cache file has those lines after one that describes the device. */
#include "server/gpu_probes.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xxhash.h>

#include "engine/device_registry.h"
#include "engine/gpu/probe.h"
#include "engine/planner.h"
#include "server/util/log.h"

#define READY_LINE "ready"
static constexpr int DEFAULT_TIMEOUT_MS = 30000;
/* Opening a GPU may compile its kernels from PTX. */
static constexpr int OPEN_TIMEOUT_MS = 120000;
static constexpr int MAX_SOLVER_COUNT = 64;

struct probe_results {
    int count;
    char reasons[MAX_SOLVER_COUNT][sizeof((struct error *)nullptr)->message];
    bool is_cacheable; /* a timeout, a crash or a lack of memory may not recur */
};

/* Returns the probe's status, and leaves `error->message` empty if it passed. */
static enum convd_error probe_solver(struct device *device, int index, struct error *error)
{
    if (probe_covers_solver(device, index) && probe_run(device, index, error)) {
        error->message[strcspn(error->message, "\n")] = '\0';
        return error->code;
    }
    *error = (struct error){CONVD_OK, ""};
    return CONVD_OK;
}

int probes_main(const char *device_name, int first_index)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* Libraries may print to standard output. */
    int results = dup(STDOUT_FILENO);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    struct device *device;
    struct error error;
    if (device_open(device_name, nullptr, &device, &error))
        _exit(EXIT_FAILURE);
    dprintf(results, READY_LINE "\n");
    for (int index = first_index; planner_get_solver(device, index); index++) {
        enum convd_error status = probe_solver(device, index, &error);
        if (status == CONVD_DEVICE_LOST || status == CONVD_OUT_OF_MEMORY) {
            log_warning("%s", error.message);
            break;
        }
        dprintf(results, "%s\n", error.message);
    }
    _exit(EXIT_SUCCESS);
}

/* Reads a line without its newline. Returns false at the end of the input, or after
 * `timeout_ms`. */
static bool read_line(int descriptor, int timeout_ms, char *line, size_t size)
{
    struct pollfd input = {.fd = descriptor, .events = POLLIN};
    for (char *next = line; next < line + size; next++) {
        if (TEMP_FAILURE_RETRY(poll(&input, 1, timeout_ms)) != 1 || read(descriptor, next, 1) != 1)
            break;
        if (*next == '\n') {
            *next = '\0';
            return true;
        }
    }
    return false;
}

static void read_reasons(const struct device *device, int descriptor, int timeout_ms,
                         struct probe_results *results)
{
    while (planner_get_solver(device, results->count) &&
           read_line(descriptor, timeout_ms, results->reasons[results->count],
                     sizeof results->reasons[0]))
        results->count++;
}

/* Adds the results of one child. Returns false if it could not start or open the device. */
static bool run_child(const struct device *device, struct probe_results *results)
{
    const char *setting = getenv("CONVD_PROBE_TIMEOUT_MS");
    long requested_ms = setting ? strtol(setting, nullptr, 10) : 0;
    int timeout_ms = requested_ms > 0 ? (int)min64(requested_ms, INT_MAX) : DEFAULT_TIMEOUT_MS;
    char program[PATH_MAX], first_index[16], ready[sizeof READY_LINE];
    snprintf(first_index, sizeof first_index, "%d", results->count);
    char *arguments[] = {program, PROBES_ARGUMENT, (char *)device->name, first_index, nullptr};
    int pipe_fds[2];
    if (!realpath("/proc/self/exe", program) || pipe2(pipe_fds, O_CLOEXEC))
        return false;
    posix_spawn_file_actions_t actions;
    pid_t child;
    posix_spawn_file_actions_init(&actions);
    bool is_running = !posix_spawn_file_actions_adddup2(&actions, pipe_fds[1], STDOUT_FILENO) &&
                      !posix_spawn(&child, program, &actions, nullptr, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(pipe_fds[1]);
    bool is_ready = is_running && read_line(pipe_fds[0], OPEN_TIMEOUT_MS, ready, sizeof ready);
    if (is_ready)
        read_reasons(device, pipe_fds[0], timeout_ms, results);
    if (is_ready && planner_get_solver(device, results->count)) {
        snprintf(results->reasons[results->count++], sizeof results->reasons[0],
                 "its probe ended the process, or took more than %d ms", timeout_ms);
        results->is_cacheable = false;
    }
    close(pipe_fds[0]);
    if (is_running) {
        kill(child, SIGKILL);
        TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
    }
    return is_ready;
}

static void run_probes(struct device *device, struct probe_results *results)
{
    *results = (struct probe_results){.is_cacheable = true};
    while (planner_get_solver(device, results->count) && run_child(device, results))
        continue;
    /* A GPU in exclusive compute mode admits no second process. */
    for (struct error error; planner_get_solver(device, results->count); results->count++) {
        results->is_cacheable &= !probe_solver(device, results->count, &error);
        memcpy(results->reasons[results->count], error.message, sizeof error.message);
    }
}

static bool load_results(const struct device *device, const char *path, const char *description,
                         struct probe_results *results)
{
    char first_line[512];
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return false;
    if (read_line(descriptor, 0, first_line, sizeof first_line) && !strcmp(first_line, description))
        read_reasons(device, descriptor, 0, results);
    close(descriptor);
    return !planner_get_solver(device, results->count);
}

/* A truncated file counts as absent, so it needs no atomic replacement. */
static void save_results(const char *path, const char *description,
                         const struct probe_results *results)
{
    FILE *file = fopen(path, "we");
    if (!file)
        return;
    fprintf(file, "%s\n", description);
    for (int i = 0; i < results->count; i++)
        fprintf(file, "%s\n", results->reasons[i]);
    fclose(file);
}

void probes_apply(struct device *device, const char *cache_directory)
{
    char hardware[256], description[512], path[PATH_MAX] = "";
    struct stat program = {};
    if (!probe_describe_device(device, hardware, sizeof hardware))
        return;
    stat("/proc/self/exe", &program);
    snprintf(description, sizeof description, "%s, convd %s built at %lld", hardware, CONVD_VERSION,
             (long long)program.st_mtime);
    if (*cache_directory)
        snprintf(path, sizeof path, "%s/probes-%016llx.txt", cache_directory,
                 (unsigned long long)XXH3_64bits(hardware, strlen(hardware)));

    struct probe_results results = {};
    if (!load_results(device, path, description, &results)) {
        log_message(LOG_INFO, "probing the solvers of %s", device->name);
        run_probes(device, &results);
        if (results.is_cacheable)
            save_results(path, description, &results);
    }
    for (int i = 0; i < results.count; i++)
        if (*results.reasons[i])
            probe_disable_solver(device, i, results.reasons[i]);
}
