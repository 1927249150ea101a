#include "server/transport/relay.h"

#include <errno.h>
#include <malloc.h>
#include <nanomsg/nn.h>
#include <nanomsg/reqrep.h>
#include <nanomsg/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "proto/convd.pb-c.h"
#include "server/transport/framed_socket.h"
#include "server/util/log.h"

static constexpr int MAX_FRAMES_PER_ITERATION = 16;
static constexpr int RESERVED_DESCRIPTOR_COUNT = 32;
/* Time for libnanomsg's thread to write the last replies. */
static constexpr int LINGER_MS = 50;

struct relay {
    int tcp_socket;
    uv_poll_t request_poll;
    struct framed_socket daemon;
    uv_timer_t check_timer;
    size_t memory_bytes;
    bool heartbeat_pending;
};

/* A raw socket's route, as nanomsg's SP_HDR carries it. */
struct route_control {
    struct nn_cmsghdr header;
    size_t size;
    uint8_t bytes[ROUTE_MAX_BYTES + ROUTE_WORD_BYTES];
};

static bool find_route(struct nn_msghdr *message, struct route *route)
{
    for (struct nn_cmsghdr *header = NN_CMSG_FIRSTHDR(message); header;
         header = NN_CMSG_NXTHDR(message, header)) {
        const struct route_control *control = (const struct route_control *)header;
        if (header->cmsg_level != PROTO_SP || header->cmsg_type != SP_HDR ||
            control->size > ROUTE_MAX_BYTES)
            continue;
        route->size = control->size;
        memcpy(route->bytes, control->bytes, control->size);
        return true;
    }
    return false;
}

/* Forwards requests, and stops reading from the network while the daemon's socket is full. */
static void on_requests(uv_poll_t *poll, int, int)
{
    struct relay *relay = CONTAINER_OF(poll, struct relay, request_poll);
    for (int i = 0; i < MAX_FRAMES_PER_ITERATION && framed_socket_is_drained(&relay->daemon); i++) {
        void *body;
        void *control;
        struct nn_iovec part = {&body, NN_MSG};
        struct nn_msghdr message = {&part, 1, &control, NN_MSG};
        int size = nn_recvmsg(relay->tcp_socket, &message, NN_DONTWAIT);
        if (size < 0)
            return;
        struct route route;
        if (find_route(&message, &route))
            framed_socket_send(&relay->daemon, &route, body, size);
        nn_freemsg(body);
        nn_freemsg(control);
    }
    if (!framed_socket_is_drained(&relay->daemon))
        uv_poll_stop(poll);
}

static void on_drained(struct framed_socket *framed_socket)
{
    uv_poll_start(&CONTAINER_OF(framed_socket, struct relay, daemon)->request_poll, UV_READABLE,
                  on_requests);
}

/* Drops a reply that cannot be sent: the client resends its request, and the daemon has cached the
 * reply. */
static void on_reply(struct framed_socket *framed_socket, const struct frame *frame)
{
    struct relay *relay = CONTAINER_OF(framed_socket, struct relay, daemon);
    if (is_relay_heartbeat(frame)) {
        relay->heartbeat_pending = false;
        return;
    }
    struct route_control control = {
        .header = {NN_CMSG_LEN(sizeof control.size + frame->route.size), PROTO_SP, SP_HDR},
        .size = frame->route.size};
    memcpy(control.bytes, frame->route.bytes, frame->route.size);
    struct nn_iovec part = {(void *)frame->message, frame->message_size};
    struct nn_msghdr message = {&part, 1, &control,
                                NN_CMSG_SPACE(sizeof control.size + frame->route.size)};
    nn_sendmsg(relay->tcp_socket, &message, NN_DONTWAIT);
}

/* The relay exits without closing nanomsg's socket, whose teardown can hang or abort. */
static void on_daemon_disconnected(struct framed_socket *)
{
    uv_sleep(LINGER_MS);
    _exit(EXIT_SUCCESS);
}

static void send_heartbeat(struct relay *relay)
{
    if (relay->heartbeat_pending)
        return;
    struct route route = route_make_for_request(0);
    framed_socket_send(&relay->daemon, &route, "", 0);
    relay->heartbeat_pending = true;
}

static void check_resources(uv_timer_t *timer)
{
    struct relay *relay = CONTAINER_OF(timer, struct relay, check_timer);
    send_heartbeat(relay);
    size_t resident_bytes = 0;
    malloc_trim(0);
    if (uv_resident_set_memory(&resident_bytes) == UV_EMFILE)
        log_warning("the relay has too many connections; `relay_connections` raises the limit");
    else if (resident_bytes > relay->memory_bytes / 4 * 3)
        log_warning("the relay has grown to %zu bytes; `relay_memory` raises the limit",
                    resident_bytes);
    else
        return;
    _exit(EXIT_FAILURE);
}

static void lower_limit(int resource, rlim_t value)
{
    struct rlimit limit;
    if (getrlimit(resource, &limit) != 0)
        return;
    limit.rlim_cur = limit.rlim_max = value < limit.rlim_max ? value : limit.rlim_max;
    setrlimit(resource, &limit);
}

static void restrict_process([[maybe_unused]] size_t memory_bytes, size_t max_connection_count)
{
    prctl(PR_SET_NAME, "convd-relay");
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    /* These signals are sent to the whole process group, and the daemon handles them. */
    signal(SIGINT, SIG_IGN);
    signal(SIGHUP, SIG_IGN);
    lower_limit(RLIMIT_CORE, 0);
    lower_limit(RLIMIT_NOFILE, max_connection_count + RESERVED_DESCRIPTOR_COUNT);
#ifndef CONVD_SANITIZED /* sanitizers reserve terabytes */
    lower_limit(RLIMIT_DATA, memory_bytes);
#endif
}

static bool set_option(int tcp_socket, int level, int option, int value)
{
    return nn_setsockopt(tcp_socket, level, option, &value, sizeof value) == 0;
}

/* Retries because the relay of a daemon that was just killed holds the port for LINGER_MS. */
static bool bind_with_retry(int tcp_socket, const char *url)
{
    for (int attempt = 0; nn_bind(tcp_socket, url) < 0; attempt++) {
        if (errno != EADDRINUSE || attempt == 20)
            return false;
        uv_sleep(LINGER_MS);
    }
    return true;
}

static bool listen_on(int tcp_socket, const char *url)
{
    return set_option(tcp_socket, NN_SOL_SOCKET, NN_RCVMAXSIZE,
                      CONVD__CONSTANT__MAX_MESSAGE_BYTES + ROUTE_MAX_BYTES) &&
           set_option(tcp_socket, NN_SOL_SOCKET, NN_SNDBUF, RELAY_SOCKET_BUFFER_BYTES) &&
           set_option(tcp_socket, NN_SOL_SOCKET, NN_RCVBUF, RELAY_SOCKET_BUFFER_BYTES) &&
           set_option(tcp_socket, NN_SOL_SOCKET, NN_IPV4ONLY, !strchr(url, '[')) &&
           set_option(tcp_socket, NN_TCP, NN_TCP_NODELAY, true) && bind_with_retry(tcp_socket, url);
}

int relay_main(int count, char **arguments)
{
    static const struct framed_socket_callbacks callbacks = {
        .on_frame = on_reply, .on_drained = on_drained, .on_error = on_daemon_disconnected};
    if (count < 3)
        return EXIT_FAILURE;
    struct relay relay = {.daemon = {.callbacks = &callbacks, .role = FRAME_REQ},
                          .memory_bytes = strtoull(arguments[0], nullptr, 10)};
    restrict_process(relay.memory_bytes, strtoull(arguments[1], nullptr, 10));

    relay.tcp_socket = nn_socket(AF_SP_RAW, NN_REP);
    for (int i = 2; i < count; i++) {
        if (!listen_on(relay.tcp_socket, arguments[i])) {
            log_warning("cannot listen on %s: %s", arguments[i], nn_strerror(errno));
            return EXIT_FAILURE;
        }
    }
    int receive_fd;
    size_t size = sizeof receive_fd;
    uv_loop_t *loop = uv_default_loop();
    if (!loop ||
        nn_getsockopt(relay.tcp_socket, NN_SOL_SOCKET, NN_RCVFD, &receive_fd, &size) != 0 ||
        uv_poll_init(loop, &relay.request_poll, receive_fd) != 0 ||
        !framed_socket_open(&relay.daemon, loop, RELAY_DESCRIPTOR)) {
        log_warning("the relay cannot start: failed to set up its event loop");
        return EXIT_FAILURE;
    }
    on_drained(&relay.daemon);
    uv_timer_init(loop, &relay.check_timer);
    uv_timer_start(&relay.check_timer, check_resources, RELAY_HEARTBEAT_INTERVAL_MS,
                   RELAY_HEARTBEAT_INTERVAL_MS);
    return uv_run(loop, UV_RUN_DEFAULT);
}
