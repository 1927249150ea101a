/* Times a tiny convolution's round trip, interleaved with a bare Unix-socket ping-pong, and a
 * minimal client from start to exit. client_costs.py starts the daemon and runs this program. */
#include <convd.h>
#include <err.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/bench/timing_samples.h"

constexpr int ROUND_COUNT = 41;
constexpr int TRIPS_PER_ROUND = 500;
constexpr int MESSAGE_BYTES = 200;

static int start_echo(void)
{
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair))
        err(1, "socketpair");
    if (fork() == 0) {
        close(pair[0]);
        char message[MESSAGE_BYTES];
        while (read(pair[1], message, sizeof message) > 0 &&
               write(pair[1], message, sizeof message) > 0)
            continue;
        _exit(0);
    }
    close(pair[1]);
    return pair[0];
}

static double time_ping_pong(int echo)
{
    char message[MESSAGE_BYTES] = {};
    int64_t start = clock_get_ns();
    for (int i = 0; i < TRIPS_PER_ROUND; i++)
        if (write(echo, message, sizeof message) < 0 || read(echo, message, sizeof message) <= 0)
            err(1, "ping-pong");
    return (double)(clock_get_ns() - start) / TRIPS_PER_ROUND / 1e3;
}

static double time_job(convd_client *client, const struct convd_job *job)
{
    int64_t start = clock_get_ns();
    for (int i = 0; i < TRIPS_PER_ROUND; i++) {
        struct convd_result result;
        if (convd_run(client, job, &result))
            errx(1, "%s", convd_message());
        convd_free(result.array.data);
    }
    return (double)(clock_get_ns() - start) / TRIPS_PER_ROUND / 1e3;
}

static void time_round_trips(void)
{
    static float x[4 * 8 * 8], w[4 * 4 * 3 * 3];
    int echo = start_echo();
    struct convd_job plain = {.a = CONVD_ARRAY(CONVD_F32, x, 1, 4, 8, 8),
                              .b = CONVD_ARRAY(CONVD_F32, w, 4, 4, 3, 3)};
    struct convd_job resident = plain;
    convd_client *client;
    if (convd_connect(nullptr, &client) || convd_upload(client, &plain.b, nullptr, 0, &resident.b))
        errx(1, "%s", convd_message());

    double bare[ROUND_COUNT], with_plain[ROUND_COUNT], with_resident[ROUND_COUNT];
    for (int i = 0; i < ROUND_COUNT; i++) {
        bare[i] = time_ping_pong(echo);
        with_plain[i] = time_job(client, &plain);
        with_resident[i] = time_job(client, &resident);
    }
    printf("bare ping-pong             %6.1f us\n", compute_median(bare, ROUND_COUNT));
    printf("tiny job from C            %6.1f us  %.2fx (target: 1.5x at most)\n",
           compute_median(with_plain, ROUND_COUNT),
           compute_median(with_plain, ROUND_COUNT) / compute_median(bare, ROUND_COUNT));
    printf("  with a resident filter   %6.1f us  %.2fx\n",
           compute_median(with_resident, ROUND_COUNT),
           compute_median(with_resident, ROUND_COUNT) / compute_median(bare, ROUND_COUNT));
    convd_close(client);
    close(echo);
    wait(nullptr);
}

static void time_whole_program(char *path)
{
    posix_spawn_file_actions_t file_actions;
    posix_spawn_file_actions_init(&file_actions);
    posix_spawn_file_actions_addopen(&file_actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    double milliseconds[ROUND_COUNT], mebibytes[ROUND_COUNT];
    for (int i = 0; i < ROUND_COUNT; i++) {
        int64_t start = clock_get_ns();
        pid_t child;
        int status;
        struct rusage usage;
        if (posix_spawn(&child, path, &file_actions, nullptr, (char *[]){path, nullptr}, environ) ||
            wait4(child, &status, 0, &usage) < 0 || status)
            errx(1, "%s failed", path);
        milliseconds[i] = (double)(clock_get_ns() - start) / MILLISECOND_NS;
        mebibytes[i] = (double)usage.ru_maxrss / 1024;
    }
    posix_spawn_file_actions_destroy(&file_actions);
    printf("a C client, start to exit  %6.1f ms  %.1f MiB (target: under 5 ms and 5 MiB)\n",
           compute_median(milliseconds, ROUND_COUNT), compute_median(mebibytes, ROUND_COUNT));
}

int main(int count, char **arguments)
{
    if (count != 2)
        errx(2, "usage: round_trip PATH_OF_FIRST_CONV");
    time_round_trips();
    time_whole_program(arguments[1]);
}
