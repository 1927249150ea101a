/* One connection to the daemon, which carries one request at a time. connect.c opens it. */
#ifndef CLIENT_LIB_TRANSPORT_CONNECTION_H
#define CLIENT_LIB_TRANSPORT_CONNECTION_H

#include "client/lib/base/timeout.h"
#include "client/lib/transport/tls.h"
#include "common/spin_backoff.h"
#include "proto/frame.h"

/* Returned in place of an error code when the connection has failed, with errno set. */
constexpr int CONNECTION_FAILED = -1;

/* Tensor data is sent without a copy, between segments of the connection's output buffer. */
constexpr int MAX_SEND_SEGMENTS = 12;

struct byte_buffer {
    uint8_t *bytes;
    size_t used, capacity;
};

struct send_segment {
    const uint8_t *external_data; /* NULL for the next bytes of `output` */
    size_t size;
};

struct connection {
    struct connection *next_idle;
    uint32_t index;
    int fd;             /* changes only under the lock */
    struct tls *tls;    /* NULL on a plain connection */
    uint64_t session;   /* for which the connection was opened */
    bool authenticated; /* a local daemon has bound the connection to this client */

    /* The current request, kept for resending. */
    uint64_t request_id;
    struct byte_buffer output;
    struct send_segment segments[MAX_SEND_SEGMENTS];
    int segment_count;

    struct byte_buffer input;
    size_t consumed_bytes; /* size of the last reply, still at the start of `input` */
    struct spin_backoff spin;
};

/* Returns a closed connection, or NULL if out of memory. `index` is the protocol's Request.lane. */
struct connection *connection_create(uint32_t index);

/* connection_destroy, connection_close and connection_shutdown require the state lock. */
void connection_destroy(struct connection *connection);
void connection_close(struct connection *connection);
/* Shuts down the socket, so that a thread that is using it sees the connection fail. */
void connection_shutdown(const struct connection *connection);

/* Connects and exchanges greetings before the monotonic time `deadline_ns`. */
int connection_open(struct connection *connection, const struct call_timeout *timeout,
                    int64_t deadline_ns);

/* Encodes `request` as the current request. Its tensor data must stay valid until the reply. */
int connection_encode(struct connection *connection, enum frame_transport transport,
                      const Convd__Request *request);

/* Sends the current request, with a file `descriptor` or -1. Fails after `idle_timeout_ns` without
 * progress. */
int connection_send(struct connection *connection, const struct call_timeout *timeout,
                    int descriptor, int64_t idle_timeout_ns);
/* Receives the reply to the current request, and skips replies to earlier ones. Fails after
 * `idle_timeout_ns` without progress. `frame` is valid until the next call. */
int connection_receive(struct connection *connection, const struct call_timeout *timeout,
                       int64_t idle_timeout_ns, struct frame *frame);

/* Equivalents of sendmsg and recv that use TLS if the connection is encrypted. */
ssize_t connection_write(const struct connection *connection, const struct iovec *iovecs,
                         size_t count);
ssize_t connection_read(const struct connection *connection, void *bytes, size_t size);

/* Returns whether the peer has closed an idle connection. */
bool connection_is_closed_by_peer(const struct connection *connection);

#endif
