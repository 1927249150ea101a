/* Runs the request path in process, and fails its first allocation, then its second, and so on
 * until a run has no failure. Each failure is tried both as transient and as persistent. Every
 * request must get a correct reply or CONVD_OUT_OF_MEMORY, and nothing may leak. */
#include <cjson/cJSON.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/fd_passing.h"
#include "proto/decode_arena.h"
#include "server/server.h"
#include "server/state/connection.h"
#include "tests/server/directories.h"
#include "tests/support/c/assertions.h"
#include "tests/support/c/failing_allocator.h"

#define TOKEN "0123456789abcdef"
/* A matrix is too large for one read, and for a product to run inline on the event loop. */
static constexpr int MATRIX_SIZE = 160;
static constexpr size_t MATRIX_BYTES = MATRIX_SIZE * MATRIX_SIZE * sizeof(float);

struct peer {
    uv_loop_t *loop;
    int socket;
    bool remote;
    uint32_t request_count;
    uint64_t arena, tensor;
    struct decode_arena scratch;
    Convd__Reply *reply;
};

static float ones[MATRIX_SIZE * MATRIX_SIZE];
static int64_t matrix_shape[] = {MATRIX_SIZE, MATRIX_SIZE};
static uint8_t frame_buffer[4 * MATRIX_BYTES];

/* Returns false if the daemon has closed the connection. */
static bool send_all(struct peer *peer, const uint8_t *bytes, size_t size, int descriptor)
{
    for (size_t sent = 0; sent < size;) {
        ssize_t byte_count =
            descriptor_send(peer->socket, bytes + sent, size - sent, sent ? -1 : descriptor);
        if (byte_count < 0 && errno != EAGAIN)
            return false;
        sent += byte_count < 0 ? 0 : byte_count;
        uv_run(peer->loop, UV_RUN_NOWAIT);
    }
    return true;
}

static bool receive_frame(struct peer *peer, struct frame *frame)
{
    size_t size = 0;
    while (frame_parse(frame_buffer, size, FRAME_IPC, frame) == FRAME_PARTIAL) {
        ssize_t byte_count = read(peer->socket, frame_buffer + size, sizeof frame_buffer - size);
        if (byte_count > 0)
            size += byte_count;
        else if (byte_count == 0 || errno != EAGAIN)
            return false;
        else
            uv_run(peer->loop, UV_RUN_ONCE);
    }
    return true;
}

static bool is_success(Convd__ErrorCode error, const char *message)
{
    if (error && (error != CONVD__ERROR_CODE__ERROR_OUT_OF_MEMORY || !allocator_has_failed()))
        fail("error %d: %s", error, message);
    return !error;
}

static bool send_request(struct peer *peer, Convd__Request__CallCase kind, void *body,
                         int descriptor)
{
    static uint8_t key[CONVD__CONSTANT__CLIENT_KEY_BYTES];
    Convd__Request request = CONVD__REQUEST__INIT;
    request.version = CONVD__CONSTANT__PROTOCOL_VERSION;
    request.token = peer->remote ? TOKEN : "";
    request.client = (ProtobufCBinaryData){sizeof key, key};
    request.id = ++peer->request_count;
    request.call_case = kind;
    request.hello = body;
    struct route route = route_make_for_request(peer->request_count);
    size_t size = frame_write_header(frame_buffer, FRAME_IPC, &route,
                                     convd__request__get_packed_size(&request));
    size += convd__request__pack(&request, frame_buffer + size);

    struct frame frame;
    if (!send_all(peer, frame_buffer, size, descriptor) || !receive_frame(peer, &frame)) {
        REQUIRE(allocator_has_failed());
        return false;
    }
    allocator_exempt_thread(true);
    decode_arena_free(&peer->scratch);
    peer->reply = decode_arena_unpack(&peer->scratch, &convd__reply__descriptor, frame.message,
                                      frame.message_size);
    allocator_exempt_thread(false);
    REQUIRE(peer->reply);
    bool succeeded = is_success(peer->reply->error, peer->reply->message);
    for (size_t i = 0; i < peer->reply->n_results; i++)
        succeeded &= is_success(peer->reply->results[i]->error, peer->reply->results[i]->message);
    return succeeded;
}

#define CALL(peer, kind, body) send_request(peer, CONVD__REQUEST__CALL_##kind, body, -1)

static void require_product(ProtobufCBinaryData data)
{
    REQUIRE(data.len == MATRIX_BYTES);
    for (int i = 0; i < MATRIX_SIZE * MATRIX_SIZE; i++)
        REQUIRE(((const float *)data.data)[i] == MATRIX_SIZE);
}

static Convd__Operand make_matrix_operand(uint64_t arena, uint64_t offset)
{
    Convd__Operand operand = CONVD__OPERAND__INIT;
    operand.dtype = CONVD__DTYPE__DTYPE_F32;
    operand.n_shape = 2;
    operand.shape = matrix_shape;
    operand.arena = arena;
    operand.offset = offset;
    if (!arena)
        operand.data = (ProtobufCBinaryData){sizeof ones, (uint8_t *)ones};
    return operand;
}

static bool fill_arena(struct peer *peer)
{
    Convd__CreateArena create = CONVD__CREATE_ARENA__INIT;
    create.bytes = 2 * MATRIX_BYTES;
    create.shared = !peer->remote;
    int memfd = memfd_create("arena", MFD_ALLOW_SEALING);
    REQUIRE(ftruncate(memfd, 2 * MATRIX_BYTES) == 0 && !fcntl(memfd, F_ADD_SEALS, F_SEAL_SHRINK));
    bool created =
        send_request(peer, CONVD__REQUEST__CALL_CREATE_ARENA, &create, create.shared ? memfd : -1);
    close(memfd);
    if (!created)
        return false;
    Convd__Write chunk = CONVD__WRITE__INIT;
    chunk.arena = peer->arena = peer->reply->arena;
    chunk.data = make_matrix_operand(0, 0).data;
    return CALL(peer, WRITE, &chunk);
}

static bool write_tensor(struct peer *peer)
{
    Convd__Operand operand = make_matrix_operand(0, 0);
    operand.data.len = 0;
    if (!CALL(peer, CREATE_TENSOR, &operand))
        return false;
    Convd__Write chunk = CONVD__WRITE__INIT;
    chunk.tensor = peer->reply->tensor->tensor;
    chunk.data = make_matrix_operand(0, 0).data;
    return CALL(peer, WRITE, &chunk);
}

static bool upload_and_publish(struct peer *peer)
{
    Convd__Operand source = make_matrix_operand(0, 0);
    Convd__Job job = CONVD__JOB__INIT;
    job.operation = CONVD__OPERATION__OPERATION_COPY;
    job.a = &source;
    job.resident = true;
    if (!CALL(peer, RUN, &job))
        return false;
    Convd__Publish publish = CONVD__PUBLISH__INIT;
    publish.tensor = peer->reply->results[0]->out->tensor;
    publish.name = "w";
    Convd__Name name = CONVD__NAME__INIT;
    name.name = "w";
    if (!CALL(peer, PUBLISH, &publish) || !CALL(peer, OPEN, &name))
        return false;
    peer->tensor = peer->reply->tensor->tensor;
    return true;
}

static bool run_matmul_jobs(struct peer *peer)
{
    Convd__Operand a = make_matrix_operand(peer->arena, 0),
                   out = make_matrix_operand(peer->arena, MATRIX_BYTES);
    Convd__Operand b = CONVD__OPERAND__INIT;
    b.tensor = peer->tensor;
    Convd__Job job = CONVD__JOB__INIT;
    job.id = 1;
    job.operation = CONVD__OPERATION__OPERATION_MATMUL;
    job.a = &a;
    job.b = &b;
    job.report = true;
    Convd__Wait wait = CONVD__WAIT__INIT;
    wait.timeout_ms = -1;
    if (!CALL(peer, SUBMIT, &job) || !CALL(peer, WAIT, &wait))
        return false;
    require_product(peer->reply->results[0]->out->data);

    job.out = &out;
    Convd__Read chunk = CONVD__READ__INIT;
    chunk.arena = peer->arena;
    chunk.offset = chunk.bytes = MATRIX_BYTES;
    if (!CALL(peer, RUN, &job) || !CALL(peer, READ, &chunk))
        return false;
    require_product(peer->reply->data);

    Convd__Cancel cancel = CONVD__CANCEL__INIT;
    cancel.job = job.id;
    return CALL(peer, SUBMIT, &job) && CALL(peer, CANCEL, &cancel);
}

static bool measure_plans(struct peer *peer)
{
    Convd__Operand operand = make_matrix_operand(peer->arena, 0);
    Convd__Job job = CONVD__JOB__INIT;
    job.operation = CONVD__OPERATION__OPERATION_MATMUL;
    job.a = job.b = &operand;
    Convd__Measure measure = CONVD__MEASURE__INIT;
    measure.job = &job;
    measure.resident_b = true;
    measure.budget_ms = 1;
    return peer->remote ? CALL(peer, BENCH, &measure) : CALL(peer, TUNE, &measure);
}

static bool run_session(struct peer *peer)
{
    uint8_t greeting[FRAME_GREETING_BYTES];
    Convd__Hello hello = CONVD__HELLO__INIT;
    Convd__Status status = CONVD__STATUS__INIT;
    /* The second upload is compared with the first. */
    return read(peer->socket, greeting, sizeof greeting) == sizeof greeting &&
           send_all(peer, frame_get_greeting(FRAME_REQ), sizeof greeting, -1) &&
           CALL(peer, HELLO, &hello) && fill_arena(peer) && write_tensor(peer) &&
           upload_and_publish(peer) && upload_and_publish(peer) && run_matmul_jobs(peer) &&
           measure_plans(peer) && CALL(peer, STATUS, &status);
}

/* Returns true if an allocation failed. */
static bool run_with_failure(struct config *config, bool remote, int first_failure,
                             bool is_persistent)
{
    set_failure_context("%s, allocation %d fails %s", remote ? "remote" : "local", first_failure,
                        is_persistent ? "persistently" : "once");
    int64_t live_before = allocator_get_live_count();
    struct server *server;
    struct error error;
    int sockets[2];
    strcpy(config->cache_dir, "/dev/shm/convd-cache-XXXXXX");
    REQUIRE(mkdtemp(config->cache_dir));
    REQUIRE(server_create(uv_default_loop(), config, &server, &error) == CONVD_OK);
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets) == 0);

    struct peer peer = {.loop = server->loop, .socket = sockets[0], .remote = remote};
    allocator_fail_at(first_failure, is_persistent);
    connection_open(server, sockets[1], remote ? NO_USER : geteuid());
    bool completed = run_session(&peer);
    close(sockets[0]);
    server_destroy(server);
    bool failed = allocator_has_failed();
    allocator_fail_at(0, false);
    decode_arena_free(&peer.scratch);
    remove_directory(config->cache_dir);

    REQUIRE(completed || failed);
    /* Another thread may still be closing the connection. */
    for (int attempt = 0; attempt < 10000 && allocator_get_live_count() != live_before; attempt++)
        uv_sleep(1);
    REQUIRE(allocator_get_live_count() == live_before);
    return failed;
}

int main(void)
{
    for (int i = 0; i < MATRIX_SIZE * MATRIX_SIZE; i++)
        ones[i] = 1;
    cJSON_InitHooks(&(cJSON_Hooks){malloc, free});
    static struct tenant_config tenant = {.name = "test", .user = NO_USER, .token = TOKEN};
    static struct config config = {
        .devices = {1, {"cpu"}}, .threads = 2, .tenants = &tenant, .tenant_count = 1};

    for (int mode = 0; mode < 4; mode++) {
        int allocation = 1;
        while (run_with_failure(&config, mode & 1, allocation, mode & 2))
            allocation++;
        REQUIRE(allocation > 100);
        printf("failed %d allocations, one in each run\n", allocation - 1);
    }
    return EXIT_SUCCESS;
}
