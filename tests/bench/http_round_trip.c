/* Times a trivial model's HTTP round trip, interleaved with the same request to a bare
 * libmicrohttpd server in another process. client_costs.py starts the daemon and runs this. */
#include <arpa/inet.h>
#include <err.h>
#include <microhttpd.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "tests/bench/timing_samples.h"

constexpr int ROUND_COUNT = 41;
constexpr int TRIPS_PER_ROUND = 100;
constexpr int MESSAGE_CAPACITY = 2048;
constexpr double MAX_RATIO = 3;

struct request {
    char bytes[MESSAGE_CAPACITY];
    size_t size;
};

/* Discards the request's body, and sends the prepared response `context`. */
static enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *,
                                  const char *, const char *, const char *, size_t *size,
                                  void **request_context)
{
    if (*request_context && *size == 0)
        return MHD_queue_response(connection, MHD_HTTP_OK, context);
    *request_context = connection;
    *size = 0;
    return MHD_YES;
}

/* Returns the server's port. The server exits when this process does. */
static uint16_t start_bare_server(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), lifetime[2];
    if (listener < 0 || bind(listener, (struct sockaddr *)&address, size) || listen(listener, 1) ||
        getsockname(listener, (struct sockaddr *)&address, &size) || pipe(lifetime))
        err(1, "cannot listen");
    if (fork() == 0) {
        static char body[] = "{}";
        close(lifetime[1]);
        if (!MHD_start_daemon(
                MHD_USE_EPOLL_INTERNAL_THREAD, 0, nullptr, nullptr, on_request,
                MHD_create_response_from_buffer(strlen(body), body, MHD_RESPMEM_PERSISTENT),
                MHD_OPTION_LISTEN_SOCKET, listener, MHD_OPTION_END))
            errx(1, "cannot start libmicrohttpd");
        _exit(read(lifetime[0], body, 1) != 0);
    }
    close(listener);
    return ntohs(address.sin_port);
}

static int connect_to_port(uint16_t port)
{
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (fd < 0 || setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) ||
        connect(fd, (struct sockaddr *)&address, sizeof address))
        err(1, "cannot connect to port %d", port);
    return fd;
}

static void exchange_messages(int fd, const struct request *request)
{
    static const char status_line[] = "HTTP/1.1 200", length_header[] = "\r\nContent-Length:";
    char response[MESSAGE_CAPACITY];
    if (write(fd, request->bytes, request->size) != (ssize_t)request->size)
        err(1, "write");
    for (size_t size = 0, expected_size = sizeof response; size < expected_size;) {
        ssize_t count = read(fd, response + size, sizeof response - 1 - size);
        if (count <= 0)
            errx(1, "the response ended after %zu bytes", size);
        size += (size_t)count;
        response[size] = '\0';
        const char *end = strstr(response, "\r\n\r\n"), *length = strstr(response, length_header);
        if (end && length)
            expected_size =
                (size_t)(end + 4 - response) + strtoul(length + strlen(length_header), nullptr, 10);
    }
    if (strncmp(response, status_line, strlen(status_line)) != 0)
        errx(1, "the request failed: %s", response);
}

static double time_round_trip(int fd, const struct request *request)
{
    int64_t start_ns = clock_get_ns();
    for (int i = 0; i < TRIPS_PER_ROUND; i++)
        exchange_messages(fd, request);
    return (double)(clock_get_ns() - start_ns) / TRIPS_PER_ROUND / 1e3;
}

/* Appends `binary_size` bytes of zeros to `json`. */
static struct request make_request(const char *token, const char *json, size_t binary_size)
{
    struct request request = {};
    request.size =
        binary_size +
        (size_t)snprintf(request.bytes, sizeof request.bytes / 2,
                         "POST /v2/models/affine/infer HTTP/1.1\r\nHost: "
                         "localhost\r\nAuthorization: Bearer %.128s\r\n"
                         "Inference-Header-Content-Length: %zu\r\nContent-Length: %zu\r\n\r\n%s",
                         token, strlen(json), strlen(json) + binary_size, json);
    return request;
}

int main(int count, char **arguments)
{
    const char *token = getenv("CONVD_TOKEN");
    if (count != 2 || !token)
        errx(2, "usage: CONVD_TOKEN=TOKEN http_round_trip PORT");
#define INPUT "{\"inputs\":[{\"name\":\"x\",\"datatype\":\"FP32\",\"shape\":[1,3],"
    const struct request json = make_request(token, INPUT "\"data\":[0.1,0.2,0.3]}]}", 0),
                         binary =
                             make_request(token,
                                          INPUT "\"parameters\":{\"binary_data_size\":12}}],"
                                                "\"parameters\":{\"binary_data_output\":true}}",
                                          12);
    int bare_fd = connect_to_port(start_bare_server()),
        convd_fd = connect_to_port((uint16_t)strtoul(arguments[1], nullptr, 10));
    double bare_times[ROUND_COUNT], json_times[ROUND_COUNT], binary_times[ROUND_COUNT];
    for (int i = 0; i < ROUND_COUNT; i++) {
        bare_times[i] = time_round_trip(bare_fd, &json);
        json_times[i] = time_round_trip(convd_fd, &json);
        binary_times[i] = time_round_trip(convd_fd, &binary);
    }
    double bare_us = compute_median(bare_times, ROUND_COUNT),
           json_us = compute_median(json_times, ROUND_COUNT),
           binary_us = compute_median(binary_times, ROUND_COUNT);
    printf("bare HTTP exchange         %6.1f us\n", bare_us);
    printf("trivial model, JSON        %6.1f us  %.2fx (target: %gx at most)\n", json_us,
           json_us / bare_us, MAX_RATIO);
    printf("trivial model, binary      %6.1f us  %.2fx\n", binary_us, binary_us / bare_us);
    return json_us > MAX_RATIO * bare_us || binary_us > MAX_RATIO * bare_us;
}
