#include "client/lib/transport/rpc.h"

#include <errno.h>

#include <string.h>

#include "engine/shape/view.h"

/* A network can lose a message without closing the connection, so after an idle timeout the
 * connection is replaced and the request resent. The timeout doubles each time, for slow links and
 * long jobs. */
constexpr int64_t MIN_IDLE_TIMEOUT_NS = 2 * SECOND_NS;
constexpr int64_t MAX_IDLE_TIMEOUT_NS = 64 * SECOND_NS;
constexpr int64_t MIN_BACKOFF_NS = 2 * MILLISECOND_NS;
/* Limits the resends over a link that always connects and then fails. */
constexpr int MAX_LINK_FAILURES = 200;

int rpc_begin(struct rpc_call *call, const struct call_timeout *timeout, enum acquire_mode mode)
{
    call->client = timeout->client;
    call->timeout = *timeout;
    call->reconnects = call->retryable = true;
    call->reply = nullptr;
    state_lock();
    int code = connection_pool_acquire(timeout, mode, &call->connection);
    state_unlock();
    return code;
}

static void free_reply(struct rpc_call *call)
{
    if (call->reply)
        decode_arena_free(&call->reply_arena);
    call->reply = nullptr;
}

void rpc_end(struct rpc_call *call)
{
    free_reply(call);
    state_lock();
    connection_pool_release(call->client, call->connection);
    state_unlock();
}

static void close_connection(const struct rpc_call *call)
{
    int saved_errno = errno;
    state_lock();
    connection_close(call->connection);
    state_unlock();
    errno = saved_errno;
}

static void end_session(const struct rpc_call *call)
{
    state_lock();
    client_end_session(call->client, call->timeout.session);
    state_unlock();
}

static int set_connect_error(const struct rpc_call *call)
{
    const char *url = call->client->endpoint.url;
    if (errno == EACCES)
        return set_last_error(
            CONVD_PERMISSION_DENIED,
            "cannot connect to %s: permission denied; join the group that owns the socket", url);
    if (errno == ETIMEDOUT && call->reconnects)
        return set_last_error(CONVD_TIMEOUT,
                              "the daemon at %s did not complete the handshake within %g s", url,
                              (double)call->client->connect_timeout_ns / (double)SECOND_NS);
    if (call->client->endpoint.encrypted)
        return set_last_error(
            CONVD_UNAVAILABLE,
            "no convd daemon answers at %s (%m); check that the proxy there runs, and "
            "has a healthy daemon and room for this connection",
            url);
    return set_last_error(
        CONVD_UNAVAILABLE,
        "no convd daemon answers at %s (%m); start one with `convd --listen %s`, or "
        "point CONVD_URL at one that runs%s",
        url, url,
        errno == ECONNRESET && call->client->endpoint.remote ? "; a TLS proxy takes tls+tcp://"
                                                             : "");
}

static int send_encoded_request(struct rpc_call *call, int64_t idle_timeout_ns)
{
    int code = connection_send(call->connection, &call->timeout, call->descriptor, idle_timeout_ns);
    call->send_count += !code;
    return code;
}

/* Adds the session's identity and queued releases to `request`, and encodes it. Sets `*established`
 * to whether the daemon has replied in this session. */
static int encode_request(struct rpc_call *call, Convd__Request *request, bool *established)
{
    struct convd_client *client = call->client;
    struct connection *connection = call->connection;
    uint8_t key[sizeof client->key];
    state_lock();
    bool is_current = call->timeout.session == client->session;
    uint64_t instance = client->instance;
    memcpy(key, client->key, sizeof key);
    while (is_current && client->release_count && call->release_count < MAX_RELEASES_PER_REQUEST)
        call->releases[call->release_count++] = client->releases[--client->release_count];
    state_unlock();
    if (!is_current)
        return timeout_check(&call->timeout);

    Convd__Request message = *request;
    message.version = CONVD__CONSTANT__PROTOCOL_VERSION;
    message.release = call->releases;
    message.n_release = call->release_count;
    connection->request_id++;
    if (!connection->authenticated) {
        message.token = client->token;
        message.tenant = client->tenant;
        message.client = (ProtobufCBinaryData){sizeof key, key};
        message.instance = instance;
    }
    if (client->endpoint.remote) {
        message.lane = connection->index;
        message.id = connection->request_id;
    }
    *established = instance != 0;
    return connection_encode(connection, client->endpoint.remote ? FRAME_TCP : FRAME_IPC, &message);
}

void rpc_send(struct rpc_call *call, Convd__Request *request, int descriptor)
{
    struct connection *connection = call->connection;
    bool remote = call->client->endpoint.remote, established = false;
    free_reply(call);
    call->descriptor = descriptor;
    call->send_count = 0;
    call->release_count = 0;
    /* Detect a closed connection before sending: afterwards it is unknown whether the request
     * arrived. */
    if (remote && connection->fd >= 0 && connection_is_closed_by_peer(connection))
        close_connection(call);

    int code = encode_request(call, request, &established);
    if (!code && connection->fd < 0) {
        bool may_reconnect = remote && established;
        int64_t timeout_ns = may_reconnect ? MIN_IDLE_TIMEOUT_NS : call->client->connect_timeout_ns;
        code = connection_open(connection, &call->timeout, clock_get_ns() + timeout_ns);
        if (code == CONNECTION_FAILED && !may_reconnect)
            code = set_connect_error(call);
    }
    call->send_status =
        code ? code : send_encoded_request(call, remote ? MIN_IDLE_TIMEOUT_NS : NO_TIMEOUT);
}

static int reconnect(struct rpc_call *call)
{
    int64_t deadline_ns = clock_get_ns() + call->client->reconnect_timeout_ns;
    for (int64_t backoff_ns = MIN_BACKOFF_NS; call->reconnects;
         backoff_ns = min64(backoff_ns * 2, POLL_INTERVAL_NS)) {
        int code = timeout_sleep(&call->timeout, backoff_ns);
        if (!code)
            code = connection_open(call->connection, &call->timeout,
                                   min64(deadline_ns, clock_get_ns() + MIN_IDLE_TIMEOUT_NS));
        if (code != CONNECTION_FAILED)
            return code;
        if (clock_get_ns() >= deadline_ns)
            break;
    }
    return set_last_error(
        CONVD_UNAVAILABLE,
        "lost the link to the daemon at %s (%m); check that it is running, and retry",
        call->client->endpoint.url);
}

static int receive_remote_reply(struct rpc_call *call, struct frame *frame)
{
    int code = call->send_status, failure_count = 0;
    for (int64_t idle_timeout_ns = MIN_IDLE_TIMEOUT_NS;;) {
        if (!code)
            code = connection_receive(call->connection, &call->timeout, idle_timeout_ns, frame);
        if (!code)
            return code;
        /* Close after a timeout too: the daemon would drop a reply that follows an unread one. */
        close_connection(call);
        if (code != CONNECTION_FAILED)
            return code;
        if (errno == ETIMEDOUT)
            idle_timeout_ns = min64(idle_timeout_ns * 2, MAX_IDLE_TIMEOUT_NS);
        else if (++failure_count == MAX_LINK_FAILURES)
            return set_last_error(
                CONVD_UNAVAILABLE,
                "the link to the daemon at %s failed %d times during one request (%m)",
                call->client->endpoint.url, MAX_LINK_FAILURES);
        if (!(code = reconnect(call)))
            code = send_encoded_request(call, idle_timeout_ns);
    }
}

/* A local connection fails only when the daemon exits or drops the client. */
static int receive_local_reply(struct rpc_call *call, struct frame *frame)
{
    int code = call->send_status
                   ? call->send_status
                   : connection_receive(call->connection, &call->timeout, NO_TIMEOUT, frame);
    if (code != CONNECTION_FAILED)
        return code;
    if (call->connection->authenticated)
        end_session(call);
    close_connection(call);
    if (call->client->closed)
        return set_last_error(CONVD_UNAVAILABLE, "this client is closed");
    return set_last_error(
        call->send_count ? CONVD_UNAVAILABLE : CONVD_CLIENT_LOST,
        "the daemon at %s closed the connection; see its log, and retry when it is running",
        call->client->endpoint.url);
}

int rpc_set_reply_error(const struct rpc_call *call, const char *field)
{
    return set_last_error(CONVD_PROTOCOL,
                          "invalid reply from the daemon at %s: %s is missing or malformed",
                          call->client->endpoint.url, field);
}

static int decode_reply(struct rpc_call *call, const struct frame *frame)
{
    call->reply = decode_arena_unpack(&call->reply_arena, &convd__reply__descriptor, frame->message,
                                      frame->message_size);
    if (call->reply)
        return CONVD_OK;
    bool out_of_memory = call->reply_arena.out_of_memory;
    decode_arena_free(&call->reply_arena);
    return out_of_memory ? set_no_memory_error() : rpc_set_reply_error(call, "the Reply message");
}

static void record_status(struct rpc_call *call, int code)
{
    struct convd_client *client = call->client;
    state_lock();
    client->unresponsive = !call->reply;
    if (code == CONVD_CLIENT_LOST)
        client_end_session(client, call->timeout.session);
    /* Requeue the releases of an unanswered request. Releasing a handle twice is harmless. */
    for (size_t i = 0; !call->reply && i < call->release_count; i++)
        client_queue_release(client, call->timeout.session, call->releases[i]);
    /* The daemon may have rejected a new connection. */
    if (code && !client->endpoint.remote && !call->connection->authenticated && call->reply)
        connection_close(call->connection);
    state_unlock();
}

int rpc_receive(struct rpc_call *call)
{
    bool remote = call->client->endpoint.remote;
    struct frame frame = {};
    int code = remote ? receive_remote_reply(call, &frame) : receive_local_reply(call, &frame);
    if (!code && !(code = decode_reply(call, &frame)) && call->reply->error)
        code = set_last_error(call->reply->error > 0 ? (int)call->reply->error : CONVD_PROTOCOL,
                              "%s", call->reply->message);
    if (call->send_count > (call->reply ? 1 : 0))
        call->retryable = false;
    if (!code && !remote)
        call->connection->authenticated = true;
    if (code || call->client->unresponsive)
        record_status(call, code);
    return code;
}

int rpc_exchange(struct rpc_call *call, Convd__Request *request, int descriptor)
{
    rpc_send(call, request, descriptor);
    return rpc_receive(call);
}

int rpc_send_hello(struct rpc_call *call)
{
    struct convd_client *client = call->client;
    Convd__Hello hello = CONVD__HELLO__INIT;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = CONVD__REQUEST__CALL_HELLO;
    request.hello = &hello;
    int code = rpc_exchange(call, &request, -1);
    if (code)
        return code;
    if (!call->reply->welcome || !call->reply->instance)
        return rpc_set_reply_error(call, "welcome or instance");

    state_lock();
    if (call->timeout.session == client->session && !client->instance) {
        client->instance = call->reply->instance;
        client->lease_ns = call->reply->welcome->lease_ms * MILLISECOND_NS;
        if (client->lease_ns && (code = client_wake_background_thread(client)))
            client_end_session(client, call->timeout.session);
    }
    state_unlock();
    call->retryable = true;
    return code;
}

static int establish_session(struct rpc_call *call)
{
    if (call->client->instance)
        return CONVD_OK;
    struct call_timeout original = call->timeout;
    call->timeout.deadline_ns =
        min64(original.deadline_ns, clock_get_ns() + call->client->connect_timeout_ns);
    int code = rpc_send_hello(call);
    call->timeout = original;
    return code;
}

static bool release_idle_memory(struct convd_client *client)
{
    state_lock();
    bool released = client->callbacks->release_idle_memory(client);
    state_unlock();
    return released;
}

int rpc_perform(struct convd_client *client, int (*attempt)(struct rpc_call *, void *),
                void *context)
{
    if (!client)
        return set_last_error(CONVD_INVALID_ARGUMENT, "the client is NULL");
    struct call_timeout timeout = timeout_start(client, client->timeout_ns, true);
    for (bool reconnected = false, trimmed = false;;) {
        timeout.session = client->session;
        if (client->closed)
            return set_last_error(CONVD_UNAVAILABLE, "this client is closed");
        struct rpc_call call;
        int code = rpc_begin(&call, &timeout, ACQUIRE_BLOCKING);
        if (!code) {
            if (!(code = establish_session(&call)))
                code = attempt(&call, context);
            rpc_end(&call);
        }
        if (code == CONVD_CLIENT_LOST && call.retryable && !reconnected)
            reconnected = true;
        else if (code == CONVD_QUOTA_EXCEEDED && !trimmed && release_idle_memory(client))
            trimmed = true;
        else
            return code;
    }
}

bool rpc_send_best_effort(struct convd_client *client, uint64_t session, Convd__Request *request)
{
    if (session != client->session || !client->instance || (!request && client->unresponsive))
        return false;
    struct saved_error saved;
    save_last_error(&saved);
    Convd__Request empty_request = CONVD__REQUEST__INIT;
    struct call_timeout timeout = timeout_start(client, CLEANUP_TIMEOUT_NS, false);
    timeout.session = session;
    struct rpc_call call;
    int code = rpc_begin(&call, &timeout, ACQUIRE_RESERVED);
    if (!code) {
        call.reconnects = false;
        code = rpc_exchange(&call, request ? request : &empty_request, -1);
        rpc_end(&call);
    }
    set_last_error(CONVD_OK, "%s", saved.message);
    return code == CONVD_OK;
}
