#include "server/inference/http_exchange.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "server/inference/metadata.h"
#include "server/monitoring/health.h"

static constexpr int64_t DEFAULT_MAX_BODY_BYTES = INT64_C(256) << 20;
/* The first binary input has this alignment, so that the job can read it in place. */
static constexpr size_t BODY_ALIGNMENT = 16;

enum http_status {
    HTTP_OK = 200,
    HTTP_METHOD_NOT_ALLOWED = 405,
    HTTP_CONTENT_TOO_LARGE = 413,
    HTTP_UNSUPPORTED_MEDIA_TYPE = 415,
    HTTP_INTERNAL_SERVER_ERROR = 500,
};

static const unsigned short status_by_error[ERROR_CODE_COUNT] = {
    [CONVD_INVALID_ARGUMENT] = 400,  [CONVD_UNSUPPORTED] = 400,       [CONVD_UNAUTHENTICATED] = 401,
    [CONVD_PERMISSION_DENIED] = 403, [CONVD_NOT_FOUND] = 404,         [CONVD_QUOTA_EXCEEDED] = 429,
    [CONVD_QUEUE_FULL] = 429,        [CONVD_OUT_OF_MEMORY] = 503,     [CONVD_UNAVAILABLE] = 503,
    [CONVD_DEVICE_LOST] = 503,       [CONVD_DEADLINE_EXCEEDED] = 504,
};

/* Makes `document` the response's body, and deletes it. Returns false if memory runs out. */
static bool set_json_body(struct http_exchange *exchange, cJSON *document,
                          struct quota_account *account)
{
    char *text = cJSON_PrintUnformatted(document);
    exchange->response = text ? message_buffer_create(account, strlen(text)) : nullptr;
    if (exchange->response) {
        exchange->response->end = exchange->response->capacity;
        memcpy(exchange->response->bytes, text, exchange->response->end);
    }
    free(text);
    cJSON_Delete(document);
    return exchange->response != nullptr;
}

/* Responds with `error`, and with its usual status unless the exchange has one already. */
static void set_error_response(struct http_exchange *exchange, const struct error *error)
{
    if (!exchange->status)
        exchange->status = status_by_error[error->code] ? status_by_error[error->code]
                                                        : HTTP_INTERNAL_SERVER_ERROR;
    cJSON *document = cJSON_CreateObject();
    cJSON_AddStringToObject(document, "error", error->message);
    set_json_body(exchange, document, nullptr);
}

static void reject_request(struct http_exchange *exchange, const struct error *error)
{
    struct tenant *tenant = exchange->tenant;
    (tenant ? tenant->counters.error_counts
            : exchange->server->unauthenticated_error_counts)[error->code]++;
    if (tenant)
        tenant->was_active = true;
    free_buffer_async(exchange->inference.body);
    exchange->inference.body = nullptr;
    set_error_response(exchange, error);
}

static enum convd_error find_tenant(struct http_exchange *exchange, const struct http_head *head,
                                    struct error *error)
{
    struct server *server = exchange->server;
    if (head->authorization) {
        const char *token = http_get_bearer_token(head->authorization);
        exchange->tenant = tenant_find_by_token(server, token);
        return exchange->tenant ? CONVD_OK
                                : SET_ERROR(error, CONVD_UNAUTHENTICATED,
                                            "Authorization must be Bearer and a token from the "
                                            "daemon's configuration");
    }
    /* Any web page can make a browser send a request to a private address. */
    if (!*server->config->http_tenant || head->origin)
        return SET_ERROR(error, CONVD_UNAUTHENTICATED,
                         "the request needs the header Authorization: Bearer TOKEN, %s",
                         head->origin ? "because it has an Origin header"
                                      : "unless the daemon's configuration sets http_tenant");
    exchange->tenant = tenant_resolve_name(server, server->config->http_tenant);
    return exchange->tenant ? CONVD_OK : SET_NO_MEMORY_ERROR(error);
}

/* A connection is a remote client that ends when it closes, and so needs no lease. */
static enum convd_error bind_client(struct http_session *session, struct tenant *tenant,
                                    struct error *error)
{
    if (session->client && session->client->tenant == tenant && !session->client->has_ended)
        return CONVD_OK;
    http_session_end(session);
    if (client_create(tenant, nullptr, true, &session->client, error))
        return error->code;
    client_retain(session->client);
    return CONVD_OK;
}

void http_session_end(struct http_session *session)
{
    if (!session->client)
        return;
    client_end(session->client);
    client_release(session->client);
    session->client = nullptr;
}

static enum convd_error find_model(struct http_exchange *exchange, struct error *error)
{
    const struct http_route *route = &exchange->route;
    const struct name_entry *name = tree_map_find(&exchange->tenant->names, route->model_name);
    struct graph *graph = name ? name->value.graph : nullptr;
    if (!graph && exchange->server->loading)
        return SET_ERROR(error, CONVD_UNAVAILABLE, "the daemon is loading its models");
    if (!graph)
        return SET_ERROR(error, CONVD_NOT_FOUND, "tenant %s has no model named \"%s\"",
                         exchange->tenant->name, route->model_name);
    /* Triton numbers versions from 1, and its clients often name that one. */
    if (*route->version && strcmp(route->version, "1") != 0 &&
        strcmp(route->version, graph->version) != 0)
        return SET_ERROR(error, CONVD_NOT_FOUND,
                         "model \"%.100s\" has no version \"%s\": expected %s or 1",
                         route->model_name, route->version, graph->version);
    exchange->graph = graph_retain(graph);
    return CONVD_OK;
}

/* Returns -1 if `text` is not a decimal number, and INT64_MAX if it overflows. */
static int64_t parse_size_header(const char *text)
{
    size_t digit_count = strspn(text, "0123456789");
    bool is_valid = digit_count > 0 && !text[digit_count + strspn(text + digit_count, " \t")];
    return is_valid ? strtoll(text, nullptr, 10) : -1;
}

static enum convd_error reject_large_body(struct http_exchange *exchange, const char *subject,
                                          struct error *error)
{
    exchange->status = HTTP_CONTENT_TOO_LARGE;
    return SET_INVALID_ERROR(error,
                             "%s exceeds the limit of %" PRId64 " bytes; `http_max_body` under "
                             "[daemon] in the daemon's configuration raises it",
                             subject, exchange->max_body_bytes);
}

static enum convd_error check_body_size(struct http_exchange *exchange,
                                        const struct http_head *head, struct error *error)
{
    if (head->transfer_encoding &&
        (head->content_length || strcasecmp(head->transfer_encoding, "chunked") != 0))
        return SET_INVALID_ERROR(error,
                                 "Transfer-Encoding must be chunked, and excludes Content-Length");
    if (head->transfer_encoding)
        return CONVD_OK;
    int64_t size = head->content_length ? parse_size_header(head->content_length) : 0;
    if (size < 0)
        return SET_INVALID_ERROR(error, "Content-Length must be a non-negative integer");
    if (size > exchange->max_body_bytes) {
        char subject[64];
        snprintf(subject, sizeof subject, "Content-Length %" PRId64, size);
        return reject_large_body(exchange, subject, error);
    }
    exchange->max_body_bytes = size;
    return CONVD_OK;
}

/* Charges and allocates `capacity` bytes for the body. realloc remaps a large one without copying
 * it. */
static enum convd_error reserve_body(struct http_exchange *exchange, size_t capacity,
                                     struct error *error)
{
    static const char purpose[] = "the request's body";
    struct tenant *tenant = exchange->tenant;
    struct message_buffer *body = exchange->inference.body;
    int64_t added_bytes = (int64_t)(capacity - body->capacity);
    if (added_bytes > CONVD__CONSTANT__MAX_MESSAGE_BYTES &&
        tenant_check_reserve(tenant, nullptr, purpose, added_bytes, error))
        return error->code;
    if (!message_charge_quota(&tenant->account, added_bytes))
        return tenant_set_memory_error(tenant, purpose, capacity, error);
    struct message_buffer *resized = realloc(body, sizeof *body + capacity);
    if (!resized) {
        quota_refund(&tenant->account, added_bytes);
        return SET_NO_MEMORY_ERROR(error);
    }
    resized->capacity = capacity;
    exchange->inference.body = resized;
    return CONVD_OK;
}

static enum convd_error check_json_size(int64_t json_size, int64_t body_size, struct error *error)
{
    if (json_size >= 0 && json_size <= body_size)
        return CONVD_OK;
    return SET_INVALID_ERROR(
        error, JSON_SIZE_HEADER " must be an integer from 0 to the body's size, %" PRId64,
        body_size);
}

static enum convd_error prepare_body(struct http_exchange *exchange, const struct http_head *head,
                                     struct error *error)
{
    if (head->content_encoding && strcasecmp(head->content_encoding, "identity") != 0) {
        exchange->status = HTTP_UNSUPPORTED_MEDIA_TYPE;
        return SET_ERROR(error, CONVD_UNSUPPORTED,
                         "Content-Encoding is %.20s, but only identity is supported",
                         head->content_encoding);
    }
    exchange->has_json_size = head->json_size != nullptr;
    int64_t json_size = head->json_size ? parse_size_header(head->json_size) : 0;
    if (check_json_size(json_size, exchange->max_body_bytes, error))
        return error->code;
    exchange->inference.json_size = (size_t)json_size;
    struct message_buffer *body = message_buffer_create(&exchange->tenant->account, 0);
    if (!(exchange->inference.body = body))
        return tenant_set_memory_error(exchange->tenant, "the request's body",
                                       (uint64_t)exchange->max_body_bytes, error);
    body->start = body->end =
        -(offsetof(struct message_buffer, bytes) + (size_t)json_size) % BODY_ALIGNMENT;
    return reserve_body(
        exchange, body->start + (head->transfer_encoding ? 0 : (size_t)exchange->max_body_bytes),
        error);
}

static enum convd_error admit_request(struct http_exchange *exchange, const struct http_head *head,
                                      struct error *error)
{
    struct http_route *route = &exchange->route;
    if (http_route_parse(route, head->path, error))
        return error->code;
    if (route->is_post ? strcmp(head->method, "POST") != 0
                       : strcmp(head->method, "GET") != 0 && strcmp(head->method, "HEAD") != 0) {
        exchange->status = HTTP_METHOD_NOT_ALLOWED;
        return SET_INVALID_ERROR(error, "the method is %.20s, but this path needs %s", head->method,
                                 route->is_post ? "POST" : "GET");
    }
    if (route->kind >= ROUTE_SERVER_METADATA &&
        (find_tenant(exchange, head, error) ||
         bind_client(exchange->session, exchange->tenant, error)))
        return error->code;
    if (check_body_size(exchange, head, error) ||
        (route->kind >= ROUTE_MODEL_READY && find_model(exchange, error)))
        return error->code;
    return route->kind == ROUTE_INFER ? prepare_body(exchange, head, error) : CONVD_OK;
}

struct http_exchange *http_exchange_create(struct http_session *session,
                                           const struct http_head *head)
{
    struct http_exchange *exchange = calloc(1, sizeof *exchange);
    if (!exchange)
        return nullptr;
    struct server *server = exchange->server = session->server;
    exchange->session = session;
    exchange->has_body = head->transfer_encoding ||
                         (head->content_length && parse_size_header(head->content_length) != 0);
    exchange->max_body_bytes =
        server->config->http_max_body ? server->config->http_max_body : DEFAULT_MAX_BODY_BYTES;
    server->http_exchange_count++;
    struct error error;
    if (admit_request(exchange, head, &error))
        reject_request(exchange, &error);
    return exchange;
}

bool http_exchange_append_body(struct http_exchange *exchange, const void *bytes, size_t size)
{
    struct message_buffer *body = exchange->inference.body;
    if (!body)
        return true;
    struct error error;
    size_t end = body->end + size, max_end = body->start + (size_t)exchange->max_body_bytes;
    if ((end > max_end && reject_large_body(exchange, "the chunked body", &error)) ||
        (end > body->capacity &&
         reserve_body(exchange, 2 * end < max_end ? 2 * end : max_end, &error))) {
        reject_request(exchange, &error);
        return false;
    }
    body = exchange->inference.body;
    memcpy(body->bytes + body->end, bytes, size);
    body->end = end;
    return true;
}

static void free_exchange(struct http_exchange *exchange)
{
    free_buffer_async(exchange->inference.body);
    free_buffer_async(exchange->response);
    graph_release(exchange->graph);
    exchange->server->http_exchange_count--;
    if (exchange->route.kind == ROUTE_INFER)
        server_record_activity(exchange->server);
    free(exchange);
}

static void on_inference_completed(struct inference *inference)
{
    struct http_exchange *exchange = CONTAINER_OF(inference, struct http_exchange, inference);
    client_release(inference->client);
    exchange->is_running = false;
    if (inference->error.code) {
        free_buffer_async(inference->response);
        set_error_response(exchange, &inference->error);
    } else {
        exchange->status = HTTP_OK;
        exchange->response = inference->response;
        exchange->response_json_size = inference->response_json_size;
    }
    if (!exchange->session)
        free_exchange(exchange);
    else if (exchange->is_asynchronous)
        exchange->session->on_response(exchange->session);
}

static enum convd_error start_inference(struct http_exchange *exchange, struct error *error)
{
    struct inference *inference = &exchange->inference;
    size_t body_size = inference->body->end - inference->body->start;
    if (!exchange->has_json_size)
        inference->json_size = body_size;
    if (check_json_size((int64_t)inference->json_size, (int64_t)body_size, error))
        return error->code;
    inference->queue = exchange->session->queue;
    inference->client = client_retain(exchange->session->client);
    inference->model_name = exchange->route.model_name;
    inference->request.graph = exchange->graph;
    inference->request.account = &exchange->tenant->account;
    inference->on_completion = on_inference_completed;
    exchange->is_running = true;
    inference_start(inference);
    exchange->is_asynchronous = exchange->is_running;
    return CONVD_OK;
}

static cJSON *create_document(const struct http_exchange *exchange)
{
    const struct http_route *route = &exchange->route;
    switch (route->kind) {
    case ROUTE_SERVER_METADATA:
        return metadata_describe_server();
    case ROUTE_REPOSITORY_INDEX:
        return metadata_list_models(exchange->tenant);
    case ROUTE_MODEL_CONFIG:
        return metadata_describe_config(route->model_name, exchange->graph);
    case ROUTE_MODEL_METADATA:
        return metadata_describe_model(route->model_name, exchange->graph);
    default:
        return cJSON_Parse(route->kind == ROUTE_LIVE ? "{\"live\":true}" : "{\"ready\":true}");
    }
}

static enum convd_error check_health(const struct http_exchange *exchange, struct error *error)
{
    const struct server *server = exchange->server;
    enum route_kind kind = exchange->route.kind;
    if (kind == ROUTE_READY)
        return health_check(server, error) ? error->code : http_check_accepting(server, error);
    return kind == ROUTE_LIVE || kind == ROUTE_MODEL_READY ? health_check(server, error) : CONVD_OK;
}

void http_exchange_run(struct http_exchange *exchange)
{
    struct error error;
    if (exchange->route.kind == ROUTE_INFER) {
        if (start_inference(exchange, &error))
            reject_request(exchange, &error);
    } else if (check_health(exchange, &error)) {
        error.code = CONVD_UNAVAILABLE;
        set_error_response(exchange, &error);
    } else if (set_json_body(exchange, create_document(exchange),
                             exchange->tenant ? &exchange->tenant->account : nullptr)) {
        exchange->status = HTTP_OK;
    } else {
        (void)SET_NO_MEMORY_ERROR(&error);
        reject_request(exchange, &error);
    }
}

void http_exchange_release(struct http_exchange *exchange)
{
    if (exchange && exchange->is_running)
        exchange->session = nullptr;
    else if (exchange)
        free_exchange(exchange);
}

const char *http_get_bearer_token(const char *authorization)
{
    static const char scheme[] = "Bearer ";
    return strncasecmp(authorization, scheme, strlen(scheme)) == 0 ? authorization + strlen(scheme)
                                                                   : "";
}

enum convd_error http_check_accepting(const struct server *server, struct error *error)
{
    if (server->stopping)
        return SET_ERROR(error, CONVD_UNAVAILABLE, "the daemon is stopping");
    /* Remote requests for a missing name are not deferred, so they must not be routed here yet. */
    if (server->loading)
        return SET_ERROR(error, CONVD_UNAVAILABLE, "the daemon is loading its models");
    return CONVD_OK;
}
