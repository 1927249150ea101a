/* Opens a connection: the socket, the TLS handshake and the nanomsg greeting. */
#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "client/lib/transport/connection.h"

static int open_socket(struct connection *connection, int family)
{
    /* Hold the lock, so that a concurrent fork's child sees the descriptor and closes it. */
    state_lock();
    connection_close(connection);
    connection->fd = socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    state_unlock();
    if (connection->fd >= 0)
        return CONVD_OK;
    return errno == EMFILE || errno == ENFILE
               ? set_last_error(CONVD_OUT_OF_MEMORY, "cannot create a socket: %m")
               : CONNECTION_FAILED;
}

static int fail_with_errno(int error_number)
{
    errno = error_number;
    return CONNECTION_FAILED;
}

static int connect_unix(struct connection *connection, const struct call_timeout *timeout,
                        int64_t deadline_ns)
{
    const struct sockaddr_un *address = &timeout->client->endpoint.unix_address;
    int code = open_socket(connection, AF_UNIX);
    while (!code &&
           connect(connection->fd, (const struct sockaddr *)address, sizeof *address) < 0) {
        /* poll cannot wait for a full listen backlog, so retry. */
        if (errno != EAGAIN)
            return CONNECTION_FAILED;
        code = clock_get_ns() < deadline_ns ? timeout_sleep(timeout, 5 * MILLISECOND_NS)
                                            : fail_with_errno(ETIMEDOUT);
    }
    return code;
}

static int connect_to_address(struct connection *connection, const struct call_timeout *timeout,
                              const struct addrinfo *address, int64_t deadline_ns)
{
    int code = open_socket(connection, address->ai_family);
    if (code)
        return code;
    setsockopt(connection->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (connect(connection->fd, address->ai_addr, address->ai_addrlen) < 0 && errno != EINPROGRESS)
        return CONNECTION_FAILED;
    bool ready;
    code = timeout_poll(timeout, connection->fd, POLLOUT, deadline_ns, &ready);
    int error_number = ETIMEDOUT;
    if (ready)
        getsockopt(connection->fd, SOL_SOCKET, SO_ERROR, &error_number,
                   &(socklen_t){sizeof error_number});
    return code || !error_number ? code : fail_with_errno(error_number);
}

static int connect_tcp(struct connection *connection, const struct call_timeout *timeout,
                       int64_t deadline_ns)
{
    const struct endpoint *endpoint = &timeout->client->endpoint;
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *addresses;
    int lookup_error = getaddrinfo(endpoint->host, endpoint->port, &hints, &addresses);
    if (lookup_error)
        return set_last_error(CONVD_UNAVAILABLE, "cannot look up the host of %s: %s", endpoint->url,
                              gai_strerror(lookup_error));
    int code = CONNECTION_FAILED;
    for (const struct addrinfo *address = addresses; address && code == CONNECTION_FAILED;
         address = address->ai_next) {
        /* An address that drops packets must leave time for the next one. */
        int64_t now = clock_get_ns();
        code = connect_to_address(connection, timeout, address,
                                  address->ai_next ? (now + deadline_ns) / 2 : deadline_ns);
    }
    int error_number = errno;
    freeaddrinfo(addresses);
    errno = error_number;
    return code;
}

/* Waits for input after a call that failed with EAGAIN. Any other errno fails the connection. */
static int wait_for_input(const struct connection *connection, const struct call_timeout *timeout,
                          int64_t deadline_ns)
{
    if (errno != EAGAIN)
        return CONNECTION_FAILED;
    bool ready;
    int code = timeout_poll(timeout, connection->fd, POLLIN, deadline_ns, &ready);
    return code || ready ? code : fail_with_errno(ETIMEDOUT);
}

static int start_tls(struct connection *connection, const struct call_timeout *timeout,
                     int64_t deadline_ns)
{
    const struct convd_client *client = timeout->client;
    int code = tls_create(client->tls_context, &client->endpoint, connection->fd, &connection->tls);
    while (!code && (code = tls_handshake(connection->tls, &client->endpoint)) < 0)
        code = wait_for_input(connection, timeout, deadline_ns);
    return code;
}

static int exchange_greetings(const struct connection *connection,
                              const struct call_timeout *timeout, int64_t deadline_ns)
{
    struct iovec request_greeting = {(void *)frame_get_greeting(FRAME_REQ), FRAME_GREETING_BYTES};
    if (connection_write(connection, &request_greeting, 1) < 0)
        return CONNECTION_FAILED;
    uint8_t greeting[FRAME_GREETING_BYTES];
    for (size_t size = 0; size < sizeof greeting;) {
        ssize_t received = connection_read(connection, greeting + size, sizeof greeting - size);
        int code = received > 0    ? CONVD_OK
                   : received == 0 ? fail_with_errno(ECONNRESET)
                                   : wait_for_input(connection, timeout, deadline_ns);
        if (code)
            return code;
        size += received > 0 ? (size_t)received : 0;
    }
    if (memcmp(greeting, frame_get_greeting(FRAME_REP), sizeof greeting) != 0)
        return set_last_error(CONVD_PROTOCOL,
                              "invalid greeting: the peer at %s is not a convd daemon",
                              timeout->client->endpoint.url);
    return CONVD_OK;
}

int connection_open(struct connection *connection, const struct call_timeout *timeout,
                    int64_t deadline_ns)
{
    int code = timeout->client->endpoint.remote ? connect_tcp(connection, timeout, deadline_ns)
                                                : connect_unix(connection, timeout, deadline_ns);
    if (!code && timeout->client->endpoint.encrypted)
        code = start_tls(connection, timeout, deadline_ns);
    if (!code)
        code = exchange_greetings(connection, timeout, deadline_ns);
    int error_number = errno;
    state_lock();
    connection->session = timeout->session;
    if (code)
        connection_close(connection);
    state_unlock();
    errno = error_number;
    return code;
}
