#include "tests/fuzz/daemon.h"

#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "server/server.h"
#include "server/state/connection.h"
#include "tests/fuzz/fuzz.h"

static constexpr int64_t JOB_TIMEOUT_NS = 3 * MILLISECOND_NS;

static struct tenant_config tenant_config = {.name = "fuzz", .user = NO_USER, .token = FUZZ_TOKEN};
static struct config config = {
    .devices = {1, {"cpu"}},
    .threads = 1,
    .defaults = {.memory = 16 << 20, .jobs = 8, .connections = 4, .arenas = 4},
    .tenants = &tenant_config,
    .tenant_count = 1,
};

static uv_loop_t loop;
static struct server *server;
static int peer;
static uint8_t receive_buffer[FRAME_MAX_HEADER_BYTES + CONVD__CONSTANT__MAX_MESSAGE_BYTES];
static size_t received_bytes;

struct server *daemon_start(bool remote)
{
    struct error error;
    int sockets[2];
    CHECK(uv_loop_init(&loop) == 0 && server_create(&loop, &config, &server, &error) == CONVD_OK);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets) == 0);
    CHECK(connection_open(server, sockets[0], remote ? NO_USER : geteuid()));
    peer = sockets[1];
    uv_run(&loop, UV_RUN_NOWAIT);
    CHECK(recv(peer, receive_buffer, sizeof receive_buffer, 0) == FRAME_GREETING_BYTES);
    CHECK(memcmp(receive_buffer, frame_get_greeting(FRAME_REP), FRAME_GREETING_BYTES) == 0);
    received_bytes = 0;
    return server;
}

static void check_replies(void)
{
    ssize_t size =
        recv(peer, receive_buffer + received_bytes, sizeof receive_buffer - received_bytes, 0);
    received_bytes += size > 0 ? size : 0;
    struct frame frame;
    enum frame_status status;
    while ((status = frame_parse(receive_buffer, received_bytes, FRAME_IPC, &frame)) ==
           FRAME_COMPLETE) {
        Convd__Reply *reply = convd__reply__unpack(nullptr, frame.message_size, frame.message);
        CHECK(reply && (reply->error == CONVD__ERROR_CODE__ERROR_OK || reply->message[0]));
        convd__reply__free_unpacked(reply, nullptr);
        received_bytes -= frame.size;
        memmove(receive_buffer, receive_buffer + frame.size, received_bytes);
    }
    CHECK(status == FRAME_PARTIAL);
}

/* Makes handles start at 2, because no fuzzer would find the usual random start. */
static void make_handles_guessable(void)
{
    LIST_EACH (tenant_link, &server->tenants) {
        LIST_EACH (link, &CONTAINER_OF(tenant_link, struct tenant, link)->clients) {
            struct client *client = CONTAINER_OF(link, struct client, link);
            client->last_handle += client->last_handle == 0;
        }
    }
}

static bool has_events(int timeout_ms)
{
    return poll(&(struct pollfd){.fd = uv_backend_fd(&loop), .events = POLLIN}, 1, timeout_ms) > 0;
}

void daemon_send(const void *bytes, size_t size)
{
    send(peer, bytes, size, MSG_NOSIGNAL);
    int64_t deadline_ns = clock_get_ns() + JOB_TIMEOUT_NS;
    bool is_busy;
    do {
        uv_run(&loop, UV_RUN_NOWAIT);
        check_replies();
        make_handles_guessable();
        is_busy = server->unfinished_job_count > 0 || server->pending_work_count > 0;
    } while ((has_events(is_busy ? 1 : 0) || is_busy) && clock_get_ns() < deadline_ns);
}

void daemon_stop(void)
{
    LIST_EACH (link, &server->connections)
        connection_close(CONTAINER_OF(link, struct connection, link));
    close(peer);
    LIST_EACH (tenant_link, &server->tenants)
        LIST_EACH (link, &CONTAINER_OF(tenant_link, struct tenant, link)->clients)
            client_end(CONTAINER_OF(link, struct client, link));
    while (server->unfinished_job_count > 0 || server->pending_work_count > 0)
        uv_run(&loop, UV_RUN_ONCE);
    uv_run(&loop, UV_RUN_NOWAIT);

    LIST_EACH (link, &server->tenants) {
        const struct tenant *tenant = CONTAINER_OF(link, struct tenant, link);
        CHECK(tenant->job_count == 0 && tenant->connection_count == 0 && tenant->arena_count == 0 &&
              tenant->deferred_reply_count == 0);
        CHECK(tenant->names.root || tenant->account.used_bytes == 0);
    }
    server_destroy(server);
    CHECK(uv_loop_close(&loop) == 0);
}
