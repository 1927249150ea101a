#include "server/endpoints/http_server.h"

#include <errno.h>
#include <microhttpd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/utf8.h"
#include "server/inference/http_exchange.h"
#include "server/monitoring/prometheus.h"
#include "server/state/connection.h"
#include "server/util/log.h"

static constexpr unsigned MAX_CONNECTION_COUNT = 256U;
static constexpr unsigned IDLE_TIMEOUT_SECONDS = 10U;
static constexpr int64_t QUERY_TIMEOUT_NS = 5 * SECOND_NS;
#define TEXT_TYPE "text/plain; charset=utf-8"

enum page { PAGE_METRICS, PAGE_READY, PAGE_ALIVE, PAGE_COUNT };
static const char *const paths[PAGE_COUNT] = {"/metrics", "/healthz", "/livez"};

struct http_query {
    enum page page;
    const char *authorization; /* the header, or NULL */
    struct error status;
};

struct http_server {
    struct server *server;
    const struct relay_supervisor *supervisor;
    struct MHD_Daemon *daemon;

    /* The HTTP thread passes one query at a time to the event loop, and waits for its result. */
    uv_async_t query_signal;
    pthread_mutex_t lock;
    uv_cond_t query_done;
    struct http_query *query;
    bool is_closing;
    struct metrics_snapshot snapshot;
};

static enum convd_error check_ready(const struct http_server *http_server, struct error *error)
{
    const struct relay_supervisor *supervisor = http_server->supervisor;
    if (health_check_service(http_server->server, error) ||
        http_check_accepting(http_server->server, error))
        return error->code;
    if (supervisor->address_count > 0 &&
        !(supervisor->connection && supervisor->connection->framed_socket.handshake_done))
        return SET_ERROR(error, CONVD_UNAVAILABLE, "the relay is not listening");
    return CONVD_OK;
}

static void run_query(struct http_server *http_server, struct http_query *query)
{
    struct server *server = http_server->server;
    if (query->page == PAGE_READY)
        check_ready(http_server, &query->status);
    else if (query->page == PAGE_ALIVE)
        health_check(server, &query->status);
    else if (query->authorization && !token_matches(server->config->metrics_token,
                                                    http_get_bearer_token(query->authorization)))
        error_set(&query->status, CONVD_UNAUTHENTICATED,
                  "the bearer token is not the configuration's metrics_token");
    else
        metrics_snapshot_capture(&http_server->snapshot, server, query->authorization != nullptr);
}

static void on_query(uv_async_t *query_signal)
{
    struct http_server *http_server = CONTAINER_OF(query_signal, struct http_server, query_signal);
    pthread_mutex_lock(&http_server->lock);
    if (http_server->query)
        run_query(http_server, http_server->query);
    http_server->query = nullptr;
    uv_cond_signal(&http_server->query_done);
    pthread_mutex_unlock(&http_server->lock);
}

static void query_event_loop(struct http_server *http_server, struct http_query *query)
{
    pthread_mutex_lock(&http_server->lock);
    http_server->query = query;
    uv_async_send(&http_server->query_signal);
    for (bool timed_out = false; http_server->query && !http_server->is_closing && !timed_out;)
        timed_out =
            uv_cond_timedwait(&http_server->query_done, &http_server->lock, QUERY_TIMEOUT_NS);
    if (http_server->query)
        error_set(&query->status, CONVD_UNAVAILABLE, "the daemon's event loop does not respond");
    http_server->query = nullptr;
    pthread_mutex_unlock(&http_server->lock);
}

bool http_send_response(struct MHD_Connection *connection, unsigned status, const char *type,
                        const char *allowed_methods, struct MHD_Response *response)
{
    if (!response)
        return false;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, type);
    if (status == MHD_HTTP_UNAUTHORIZED)
        MHD_add_response_header(response, MHD_HTTP_HEADER_WWW_AUTHENTICATE, "Bearer");
    if (status == MHD_HTTP_METHOD_NOT_ALLOWED)
        MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, allowed_methods);
    bool is_queued = MHD_queue_response(connection, status, response) == MHD_YES;
    MHD_destroy_response(response);
    return is_queued;
}

/* Returns MHD_NO, which closes the connection, if memory has run out. */
static enum MHD_Result send_response(struct MHD_Connection *connection, unsigned status,
                                     const char *type, struct MHD_Response *response)
{
    return http_send_response(connection, status, type, "GET, HEAD", response) ? MHD_YES : MHD_NO;
}

static enum MHD_Result send_text_line(struct MHD_Connection *connection, unsigned status,
                                      const char *text)
{
    char line[sizeof(struct error)];
    size_t size = (size_t)snprintf(line, sizeof line, "%s\n", text);
    return send_response(connection, status, TEXT_TYPE,
                         MHD_create_response_from_buffer(size, line, MHD_RESPMEM_MUST_COPY));
}

static enum MHD_Result send_metrics(struct MHD_Connection *connection,
                                    const struct metrics_snapshot *snapshot)
{
    char *text = nullptr;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    if (!out)
        return MHD_NO;
    prometheus_write_metrics(out, snapshot);
    struct MHD_Response *response =
        close_memory_stream(out, &text)
            ? MHD_create_response_from_buffer(size, text, MHD_RESPMEM_MUST_FREE)
            : nullptr;
    if (!response)
        free(text);
    return send_response(connection, MHD_HTTP_OK, METRICS_CONTENT_TYPE, response);
}

/* Responds in the first call, before any body is read, so the library then closes the
 * connection. */
static enum MHD_Result on_request(void *context, struct MHD_Connection *connection,
                                  const char *path, const char *method, const char *, const char *,
                                  size_t *, void **)
{
    struct http_server *http_server = context;
    struct http_query query = {.authorization = MHD_lookup_connection_value(
                                   connection, MHD_HEADER_KIND, MHD_HTTP_HEADER_AUTHORIZATION)};
    while (query.page < PAGE_COUNT && strcmp(path, paths[query.page]) != 0)
        query.page++;
    if (query.page == PAGE_COUNT)
        return send_text_line(connection, MHD_HTTP_NOT_FOUND,
                              "unknown path: expected /metrics, /healthz or /livez");
    if (strcmp(method, MHD_HTTP_METHOD_GET) != 0 && strcmp(method, MHD_HTTP_METHOD_HEAD) != 0)
        return send_text_line(connection, MHD_HTTP_METHOD_NOT_ALLOWED,
                              "unsupported method: expected GET or HEAD");

    query_event_loop(http_server, &query);
    if (query.status.code)
        return send_text_line(connection,
                              query.status.code == CONVD_UNAUTHENTICATED
                                  ? MHD_HTTP_UNAUTHORIZED
                                  : MHD_HTTP_SERVICE_UNAVAILABLE,
                              query.status.message);
    return query.page == PAGE_METRICS ? send_metrics(connection, &http_server->snapshot)
                                      : send_text_line(connection, MHD_HTTP_OK, "ok");
}

int http_open_socket(const struct listen_address *address)
{
    int enabled = 1;
    int fd = socket(address->socket.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 ||
        (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &enabled, sizeof enabled) == 0 &&
         bind(fd, &address->socket.any, sizeof address->socket) == 0 && listen(fd, SOMAXCONN) == 0))
        return fd;
    close(fd);
    return -1;
}

static struct http_server *http_server_create(struct server *server,
                                              const struct relay_supervisor *supervisor)
{
    struct http_server *http_server = calloc(1, sizeof *http_server);
    if (!http_server || uv_cond_init(&http_server->query_done) ||
        uv_async_init(server->loop, &http_server->query_signal, on_query)) {
        free(http_server);
        return nullptr;
    }
    http_server->server = server;
    http_server->supervisor = supervisor;
    pthread_mutex_init(&http_server->lock, nullptr);
    return http_server;
}

enum convd_error http_server_open(struct http_server **opened, struct server *server,
                                  const struct relay_supervisor *supervisor, struct error *error)
{
    const char *host_and_port = server->config->metrics;
    struct listen_address address;
    if (!listen_address_parse_network(&address, host_and_port))
        return CONVD_OK;
    struct http_server *http_server = *opened = http_server_create(server, supervisor);
    if (!http_server)
        return SET_NO_MEMORY_ERROR(error);
    int listener = http_open_socket(&address);
    if (listener < 0)
        return SET_ERROR(error, CONVD_UNAVAILABLE, "cannot serve metrics on %s: %s", host_and_port,
                         strerror(errno));
    http_server->daemon = MHD_start_daemon(
        MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, nullptr, nullptr, on_request, http_server,
        MHD_OPTION_LISTEN_SOCKET, listener, MHD_OPTION_CONNECTION_LIMIT, MAX_CONNECTION_COUNT,
        MHD_OPTION_CONNECTION_TIMEOUT, IDLE_TIMEOUT_SECONDS, MHD_OPTION_END);
    if (!http_server->daemon)
        return SET_ERROR(error, CONVD_UNAVAILABLE, "cannot start the thread that serves metrics");
    log_message(LOG_INFO, "serving metrics on http://%s/metrics", host_and_port);
    return CONVD_OK;
}

static void on_closed(uv_handle_t *query_signal)
{
    struct http_server *http_server = CONTAINER_OF(query_signal, struct http_server, query_signal);
    uv_cond_destroy(&http_server->query_done);
    free(http_server);
}

void http_server_close(struct http_server *http_server)
{
    if (!http_server)
        return;
    pthread_mutex_lock(&http_server->lock);
    http_server->is_closing = true;
    uv_cond_signal(&http_server->query_done);
    pthread_mutex_unlock(&http_server->lock);
    if (http_server->daemon)
        MHD_stop_daemon(http_server->daemon);
    uv_close((uv_handle_t *)&http_server->query_signal, on_closed);
}
