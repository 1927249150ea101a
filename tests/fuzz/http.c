/* Fuzzes the HTTP endpoint above libmicrohttpd: routing, headers, the body's parser, the job and
 * the response. An input is the path, the value of Inference-Header-Content-Length (or nothing)
 * and the body, separated by newlines. */
#include <cJSON.h>
#include <string.h>

#include "server/inference/http_exchange.h"
#include "server/state/model_registry.h"
#include "server/state/name_registry.h"
#include "tests/fuzz/daemon.h"
#include "tests/fuzz/fuzz.h"

static constexpr size_t CHUNK_BYTES = 100;

/* Names a model "m" followed by `dtype`, which copies its matrices `a` and `b` to its outputs. With
 * DTYPE_F32 it has only `a`, so that it accepts a raw body. */
static void publish_model(struct tenant *tenant, enum dtype dtype)
{
    const struct node nodes[] = {{.kind = NODE_INPUT,
                                  .name = "a",
                                  .settings = {.dtype = dtype, .rank = 2, .shape = {-1, 2}}},
                                 {.kind = NODE_INPUT,
                                  .name = "b",
                                  .settings = {.dtype = DTYPE_I32, .rank = 1, .shape = {-1}}}};
    const struct graph_output outputs[] = {{.node = 0, .name = "a"}, {.node = 1, .name = "b"}};
    int count = dtype == DTYPE_F32 ? 1 : 2;
    struct name_entry name = {.text = {'m', (char)('0' + dtype - DTYPE_F32)}};
    struct error error;
    CHECK(!graph_create(nodes, count, outputs, count, &tenant->account, &name.value.graph, &error));
    CHECK(!model_create(tenant, name.value.graph, &error));
    CHECK(!names_add(tenant, &name, &error));
    graph_release(name.value.graph);
}

static void ignore_response(struct http_session *)
{
}

static void check_response(const struct http_exchange *exchange)
{
    const struct message_buffer *response = exchange->response;
    CHECK(response && response->end <= response->capacity);
    size_t size = exchange->response_json_size ? exchange->response_json_size : response->end;
    cJSON *document = cJSON_ParseWithLength((const char *)response->bytes, size);
    CHECK(document && (exchange->status != 200) == cJSON_HasObjectItem(document, "error"));
    cJSON_Delete(document);
}

static void run_exchange(struct server *server, const struct http_head *head, const char *body,
                         size_t size)
{
    struct conversion_queue queue;
    list_init(&queue.waiting);
    list_init(&queue.running);
    struct http_session session = {
        .server = server, .queue = &queue, .on_response = ignore_response};
    struct http_exchange *exchange = http_exchange_create(&session, head);
    CHECK(exchange);
    for (size_t offset = 0; offset < size; offset += CHUNK_BYTES)
        http_exchange_append_body(exchange, body + offset,
                                  size - offset < CHUNK_BYTES ? size - offset : CHUNK_BYTES);
    if (!exchange->status)
        http_exchange_run(exchange);
    while (!exchange->status)
        uv_run(server->loop, UV_RUN_ONCE);
    check_response(exchange);
    http_exchange_release(exchange);
    http_session_end(&session);
    CHECK(server->http_exchange_count == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    char *text = calloc(size + 1, 1), *body = text;
    CHECK(text);
    memcpy(text, bytes, size);
    const char *path = strsep(&body, "\n"), *json_size = strsep(&body, "\n");
    size_t body_size = body ? size - (size_t)(body - text) : 0;
    char content_length[24];
    snprintf(content_length, sizeof content_length, "%zu", body_size);
    /* An odd size selects chunked encoding, and the absence of a body selects GET. */
    const struct http_head head = {.method = body ? "POST" : "GET",
                                   .path = path,
                                   .authorization = "Bearer " FUZZ_TOKEN,
                                   .content_length = size % 2 ? nullptr : content_length,
                                   .transfer_encoding = size % 2 ? "chunked" : nullptr,
                                   .json_size = json_size && *json_size ? json_size : nullptr};
    struct server *server = daemon_start(true);
    struct tenant *tenant = tenant_find_by_token(server, FUZZ_TOKEN);
    for (int dtype = DTYPE_F32; dtype < DTYPE_COUNT; dtype++)
        publish_model(tenant, (enum dtype)dtype);
    run_exchange(server, &head, body, body_size);
    /* daemon_stop then checks that nothing is still charged. */
    names_free(tenant);
    daemon_stop();
    free(text);
    return 0;
}
