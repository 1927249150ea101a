#include "server/endpoints/inference_listener.h"

#include <errno.h>
#include <fcntl.h>
#include <microhttpd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "server/endpoints/http_server.h"
#include "server/inference/http_exchange.h"

static constexpr int DEFAULT_TIMEOUT_SECONDS = 60;
static constexpr int DEFAULT_MAX_CONNECTIONS = 1024;
/* The limit for a peer that is not authenticated to send a head, or to finish a rejected body. */
static constexpr int64_t SHORT_TIMEOUT_NS = 10 * SECOND_NS;
/* A body may take the timeout, and this much longer for each byte: a rate of 100 kB/s. */
static constexpr int64_t TIMEOUT_PER_BYTE_NS = 10000;
static constexpr int64_t MAX_TIMED_BYTES = INT64_C(1) << 40;
/* Holds a request's head, and bounds the bytes that one connection reads in a loop iteration. */
static constexpr size_t CONNECTION_BUFFER_BYTES = 128 << 10;
static constexpr int MAX_WATCHER_EVENTS = 64;

struct http_connection {
    struct link link;
    struct inference_listener *listener;
    struct MHD_Connection *handle; /* NULL while it lingers */
    int fd;
    struct timer deadline;
    struct http_session session;
    struct http_exchange *exchange;
    bool is_suspended, has_unread_body;
};

static void run_library(struct inference_listener *listener);

static void on_run_timer(uv_timer_t *timer)
{
    run_library(CONTAINER_OF(timer, struct inference_listener, run_timer));
}

static void on_library_event(uv_poll_t *poll, int, int)
{
    run_library(CONTAINER_OF(poll, struct inference_listener, library_poll));
}

static void on_run_idle(uv_idle_t *idle)
{
    run_library(CONTAINER_OF(idle, struct inference_listener, run_idle));
}

static void schedule_run(struct inference_listener *listener)
{
    uv_idle_start(&listener->run_idle, on_run_idle);
}

static void run_library(struct inference_listener *listener)
{
    uv_idle_stop(&listener->run_idle);
    MHD_run(listener->daemon);
    MHD_UNSIGNED_LONG_LONG timeout_ms;
    if (MHD_get_timeout(listener->daemon, &timeout_ms) != MHD_YES)
        uv_timer_stop(&listener->run_timer);
    else if (timeout_ms == 0)
        schedule_run(listener);
    else
        uv_timer_start(&listener->run_timer, on_run_timer, timeout_ms, 0);
}

/* The library's timeout detects only silence, so this one bounds a slow peer. */
static void set_deadline(struct http_connection *connection, int64_t timeout_ns, int64_t bytes)
{
    timer_schedule(&connection->listener->server->timers, &connection->deadline,
                   clock_get_ns() + timeout_ns +
                       min64(bytes, MAX_TIMED_BYTES) * TIMEOUT_PER_BYTE_NS);
}

static int64_t get_short_timeout_ns(const struct inference_listener *listener)
{
    return min64(listener->timeout_ns, SHORT_TIMEOUT_NS);
}

static bool watch_socket(struct http_connection *connection, uint32_t events)
{
    return epoll_ctl(connection->listener->watcher_fd, events ? EPOLL_CTL_ADD : EPOLL_CTL_DEL,
                     connection->fd, &(struct epoll_event){events, {.ptr = connection}}) == 0;
}

static void free_connection(struct http_connection *connection)
{
    timer_cancel(&connection->deadline);
    list_remove(&connection->link);
    free(connection);
}

static void stop_lingering(struct http_connection *connection)
{
    watch_socket(connection, 0);
    close(connection->fd);
    connection->listener->lingering_count--;
    free_connection(connection);
}

/* Closing a socket with unread data resets the connection, and a client that is still sending its
 * body would then never read the error. So the rest is discarded, on a duplicate descriptor. */
static void start_lingering(struct http_connection *connection)
{
    struct inference_listener *listener = connection->listener;
    connection->handle = nullptr;
    if (listener->is_closing || listener->lingering_count == listener->max_lingering_count ||
        (connection->fd = fcntl(connection->fd, F_DUPFD_CLOEXEC, 0)) < 0) {
        free_connection(connection);
        return;
    }
    listener->lingering_count++;
    set_deadline(connection, get_short_timeout_ns(listener), 0);
    if (!watch_socket(connection, EPOLLIN))
        stop_lingering(connection);
}

static void discard_input(struct http_connection *connection)
{
    /* With MSG_TRUNC, TCP drops the bytes without writing to the buffer. */
    static char unused_buffer[CONNECTION_BUFFER_BYTES];
    ssize_t size = recv(connection->fd, unused_buffer, sizeof unused_buffer, MSG_TRUNC);
    if (size == 0 || (size < 0 && errno != EAGAIN && errno != EINTR))
        stop_lingering(connection);
}

static void on_deadline(struct timer *timer)
{
    struct http_connection *connection = CONTAINER_OF(timer, struct http_connection, deadline);
    if (connection->handle)
        shutdown(connection->fd, SHUT_RDWR);
    else
        stop_lingering(connection);
}

static void release_exchange(struct http_connection *connection)
{
    http_exchange_release(connection->exchange);
    connection->exchange = nullptr;
}

static void resume_connection(struct http_connection *connection)
{
    watch_socket(connection, 0);
    connection->is_suspended = false;
    MHD_resume_connection(connection->handle);
    schedule_run(connection->listener);
}

static void on_response(struct http_session *session)
{
    resume_connection(CONTAINER_OF(session, struct http_connection, session));
}

/* Cancels the job of the suspended `connection`, which on_request then closes. */
static void abort_connection(struct http_connection *connection)
{
    release_exchange(connection);
    http_session_end(&connection->session);
    resume_connection(connection);
}

static void on_watcher_event(uv_poll_t *poll, int, int)
{
    struct inference_listener *listener =
        CONTAINER_OF(poll, struct inference_listener, watcher_poll);
    struct epoll_event events[MAX_WATCHER_EVENTS];
    int count = epoll_wait(listener->watcher_fd, events, MAX_WATCHER_EVENTS, 0);
    for (int i = 0; i < count; i++) {
        struct http_connection *connection = events[i].data.ptr;
        if (!connection->handle)
            discard_input(connection);
        else if (connection->is_suspended)
            abort_connection(connection);
    }
}

static struct http_connection *create_connection(struct inference_listener *listener,
                                                 struct MHD_Connection *handle)
{
    struct http_connection *connection = malloc(sizeof *connection);
    if (!connection)
        return nullptr;
    *connection = (struct http_connection){
        .listener = listener,
        .handle = handle,
        .fd = MHD_get_connection_info(handle, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd,
        .session = {
            .server = listener->server, .queue = listener->queue, .on_response = on_response}};
    list_append(&listener->connections, &connection->link);
    timer_init(&connection->deadline, on_deadline);
    set_deadline(connection, get_short_timeout_ns(listener), 0);
    return connection;
}

static void on_connection_event(void *context, struct MHD_Connection *handle, void **socket_context,
                                enum MHD_ConnectionNotificationCode code)
{
    if (code == MHD_CONNECTION_NOTIFY_STARTED) {
        *socket_context = create_connection(context, handle);
        return;
    }
    /* At its connection limit, the library accepts again only in a later run. */
    schedule_run(context);
    struct http_connection *connection = *socket_context;
    if (!connection)
        return;
    release_exchange(connection);
    http_session_end(&connection->session);
    if (connection->has_unread_body)
        start_lingering(connection);
    else
        free_connection(connection);
}

static void on_request_completed(void *, struct MHD_Connection *, void **request_context,
                                 enum MHD_RequestTerminationCode)
{
    struct http_connection *connection = *request_context;
    if (!connection)
        return;
    release_exchange(connection);
    const struct inference_listener *listener = connection->listener;
    set_deadline(connection,
                 connection->session.client ? listener->timeout_ns : get_short_timeout_ns(listener),
                 0);
}

/* The exchange keeps the body alive until on_request_completed. */
static enum MHD_Result send_exchange_response(struct http_connection *connection)
{
    const struct http_exchange *exchange = connection->exchange;
    size_t size = exchange->response ? exchange->response->end : 0;
    struct MHD_Response *response = MHD_create_response_from_buffer(
        size, size ? exchange->response->bytes : nullptr, MHD_RESPMEM_PERSISTENT);
    char json_size[24];
    snprintf(json_size, sizeof json_size, "%zu", exchange->response_json_size);
    if (response && exchange->response_json_size &&
        MHD_add_response_header(response, JSON_SIZE_HEADER, json_size) != MHD_YES) {
        MHD_destroy_response(response);
        return MHD_NO;
    }
    set_deadline(connection, connection->listener->timeout_ns, (int64_t)size);
    return http_send_response(connection->handle, exchange->status,
                              exchange->response_json_size ? "application/octet-stream"
                                                           : "application/json",
                              exchange->route.is_post ? "POST" : "GET, HEAD", response)
               ? MHD_YES
               : MHD_NO;
}

static enum MHD_Result start_exchange(struct http_connection *connection, const char *method,
                                      const char *path)
{
#define GET_HEADER(name) MHD_lookup_connection_value(connection->handle, MHD_HEADER_KIND, name)
    struct http_head head = {.method = method,
                             .path = path,
                             .authorization = GET_HEADER(MHD_HTTP_HEADER_AUTHORIZATION),
                             .origin = GET_HEADER(MHD_HTTP_HEADER_ORIGIN),
                             .content_length = GET_HEADER(MHD_HTTP_HEADER_CONTENT_LENGTH),
                             .content_encoding = GET_HEADER(MHD_HTTP_HEADER_CONTENT_ENCODING),
                             .transfer_encoding = GET_HEADER(MHD_HTTP_HEADER_TRANSFER_ENCODING),
                             .json_size = GET_HEADER(JSON_SIZE_HEADER)};
    const struct http_exchange *exchange = connection->exchange =
        http_exchange_create(&connection->session, &head);
    if (!exchange)
        return MHD_NO;
    /* The library closes the connection after a response that precedes the request's end. */
    connection->has_unread_body = exchange->status && exchange->has_body;
    if (connection->has_unread_body)
        return send_exchange_response(connection);
    if (exchange->inference.body)
        set_deadline(connection, connection->listener->timeout_ns, exchange->max_body_bytes);
    return MHD_YES;
}

/* Called with the head, with each part of the body, at its end, and after a resumption. */
static enum MHD_Result on_request(void *, struct MHD_Connection *handle, const char *path,
                                  const char *method, const char *, const char *data, size_t *size,
                                  void **request_context)
{
    struct http_connection *connection =
        MHD_get_connection_info(handle, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (!connection || connection->listener->is_closing)
        return MHD_NO;
    if (!*request_context) {
        *request_context = connection;
        return start_exchange(connection, method, path);
    }
    struct http_exchange *exchange = connection->exchange;
    if (!exchange)
        return MHD_NO;
    if (*size > 0) {
        /* The library cannot respond in the middle of a body, so a rejected one must end soon. */
        if (!http_exchange_append_body(exchange, data, *size))
            set_deadline(connection, get_short_timeout_ns(connection->listener), 0);
        *size = 0;
        return MHD_YES;
    }
    if (!exchange->status)
        http_exchange_run(exchange);
    if (exchange->status)
        return send_exchange_response(connection);
    if (!watch_socket(connection, EPOLLRDHUP))
        return MHD_NO;
    timer_cancel(&connection->deadline);
    connection->is_suspended = true;
    MHD_suspend_connection(handle);
    return MHD_YES;
}

enum convd_error inference_listener_open(struct inference_listener *listener, struct server *server,
                                         struct conversion_queue *queue,
                                         const struct listen_address *address, struct error *error)
{
    const struct config *config = server->config;
    unsigned timeout_seconds = config->http_timeout_seconds ? (unsigned)config->http_timeout_seconds
                                                            : DEFAULT_TIMEOUT_SECONDS;
    int max_connection_count =
        config->http_connections ? (int)config->http_connections : DEFAULT_MAX_CONNECTIONS;
    int fd = http_open_socket(address);
    if (fd < 0)
        return SET_ERROR(error, CONVD_UNAVAILABLE, "cannot listen on %s: %s", address->text,
                         strerror(errno));
    *listener = (struct inference_listener){.server = server,
                                            .queue = queue,
                                            .timeout_ns = timeout_seconds * SECOND_NS,
                                            .max_lingering_count = max_connection_count,
                                            .watcher_fd = epoll_create1(EPOLL_CLOEXEC)};
    list_init(&listener->connections);
    struct MHD_Daemon *daemon = MHD_start_daemon(
        MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME, 0, nullptr, nullptr, on_request, nullptr,
        MHD_OPTION_LISTEN_SOCKET, fd, MHD_OPTION_CONNECTION_LIMIT, (unsigned)max_connection_count,
        MHD_OPTION_CONNECTION_TIMEOUT, timeout_seconds, MHD_OPTION_CONNECTION_MEMORY_LIMIT,
        CONNECTION_BUFFER_BYTES, MHD_OPTION_NOTIFY_CONNECTION, on_connection_event, listener,
        MHD_OPTION_NOTIFY_COMPLETED, on_request_completed, nullptr, MHD_OPTION_END);
    /* The daemon exits after a failure, which closes the descriptors. */
    if (!daemon || uv_poll_init(server->loop, &listener->watcher_poll, listener->watcher_fd) ||
        uv_poll_init(server->loop, &listener->library_poll,
                     MHD_get_daemon_info(daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd))
        return SET_ERROR(error, CONVD_UNAVAILABLE, "cannot start the HTTP server on %s",
                         address->text);
    listener->daemon = daemon;
    uv_timer_init(server->loop, &listener->run_timer);
    uv_idle_init(server->loop, &listener->run_idle);
    uv_poll_start(&listener->watcher_poll, UV_READABLE, on_watcher_event);
    uv_poll_start(&listener->library_poll, UV_READABLE, on_library_event);
    schedule_run(listener);
    return CONVD_OK;
}

void inference_listener_close(struct inference_listener *listener)
{
    if (!listener->daemon)
        return;
    listener->is_closing = true;
    LIST_EACH (link, &listener->connections) {
        struct http_connection *connection = CONTAINER_OF(link, struct http_connection, link);
        if (!connection->handle)
            stop_lingering(connection);
        else if (connection->is_suspended)
            abort_connection(connection);
    }
    uv_close((uv_handle_t *)&listener->library_poll, nullptr);
    uv_close((uv_handle_t *)&listener->watcher_poll, nullptr);
    /* The library stops only after a run has processed the resumptions. */
    MHD_run(listener->daemon);
    MHD_stop_daemon(listener->daemon);
    listener->daemon = nullptr;
    uv_close((uv_handle_t *)&listener->run_timer, nullptr);
    uv_close((uv_handle_t *)&listener->run_idle, nullptr);
    close(listener->watcher_fd);
}
