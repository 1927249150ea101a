#include "client/lib/transport/connection.h"

#include <errno.h>
#include <linux/sockios.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/fd_passing.h"

constexpr size_t MIN_BUFFER_CAPACITY = 2048;
constexpr size_t MIN_ZERO_COPY_BYTES = 16384;
constexpr size_t SMALL_JOB_BYTES = 4608;
constexpr size_t SMALL_JOB_OPERANDS = 5;

static bool buffer_reserve(struct byte_buffer *buffer, size_t size)
{
    if (size <= buffer->capacity)
        return true;
    size_t capacity = size + size / 8 + MIN_BUFFER_CAPACITY;
    uint8_t *bytes = realloc(buffer->bytes, capacity);
    if (!bytes)
        return false;
    buffer->bytes = bytes;
    buffer->capacity = capacity;
    return true;
}

struct connection *connection_create(uint32_t index)
{
    struct connection *connection = calloc(1, sizeof *connection);
    if (connection) {
        connection->index = index;
        connection->fd = -1;
    }
    return connection;
}

void connection_destroy(struct connection *connection)
{
    connection_close(connection);
    free(connection->output.bytes);
    free(connection->input.bytes);
    free(connection);
}

void connection_close(struct connection *connection)
{
    if (connection->fd >= 0)
        close(connection->fd);
    connection->fd = -1;
    tls_free(connection->tls);
    connection->tls = nullptr;
    connection->authenticated = false;
    connection->input.used = connection->consumed_bytes = 0;
}

void connection_shutdown(const struct connection *connection)
{
    if (connection->fd >= 0)
        shutdown(connection->fd, SHUT_RDWR);
}

bool connection_is_closed_by_peer(const struct connection *connection)
{
    return poll(&(struct pollfd){.fd = connection->fd, .events = POLLRDHUP}, 1, 0) > 0;
}

struct encoder {
    ProtobufCBuffer base;
    struct connection *connection;
    size_t size;
    bool out_of_memory;
};

static void append_bytes(ProtobufCBuffer *base, size_t size, const uint8_t *bytes)
{
    struct encoder *encoder = (struct encoder *)base;
    struct connection *connection = encoder->connection;
    encoder->size += size;
    if (size >= MIN_ZERO_COPY_BYTES && connection->segment_count + 2 <= MAX_SEND_SEGMENTS) {
        connection->segments[connection->segment_count++] = (struct send_segment){bytes, size};
        connection->segments[connection->segment_count++] = (struct send_segment){nullptr, 0};
    } else if (!buffer_reserve(&connection->output, connection->output.used + size)) {
        encoder->out_of_memory = true;
    } else if (size) {
        memcpy(connection->output.bytes + connection->output.used, bytes, size);
        connection->output.used += size;
        connection->segments[connection->segment_count - 1].size += size;
    }
}

static bool has_only_numbers(Convd__Operand *const *operands, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (operands[i] && (operands[i]->data.len || *operands[i]->name))
            return false;
    return true;
}

/* Returns whether `request` is a job with few operands, and without strings or tensor data. Such a
 * job has at most 400 numbers of up to 11 bytes, so it is packed in one pass; computing its size
 * first would take three. */
static bool is_small_job(const Convd__Request *request)
{
    const Convd__Job *job = request->call_case == CONVD__REQUEST__CALL_RUN      ? request->run
                            : request->call_case == CONVD__REQUEST__CALL_SUBMIT ? request->submit
                                                                                : nullptr;
    if (!job || job->options || *request->token || *request->tenant ||
        job->n_inputs + job->n_outputs > SMALL_JOB_OPERANDS)
        return false;
    Convd__Operand *slots[] = {job->a, job->b, job->bias, job->residual};
    return has_only_numbers(slots, sizeof slots / sizeof *slots) &&
           has_only_numbers(job->inputs, job->n_inputs);
}

int connection_encode(struct connection *connection, enum frame_transport transport,
                      const Convd__Request *request)
{
    struct route route = route_make_for_request((uint32_t)connection->request_id);
    connection->output.used = frame_get_header_size(transport, &route);
    connection->segments[0] = (struct send_segment){nullptr, connection->output.used};
    connection->segment_count = 1;
    struct encoder encoder = {.base.append = append_bytes, .connection = connection};
    if (is_small_job(request) && buffer_reserve(&connection->output, SMALL_JOB_BYTES)) {
        encoder.size =
            convd__request__pack(request, connection->output.bytes + connection->output.used);
        connection->segments[0].size += encoder.size;
    } else {
        convd__request__pack_to_buffer(request, &encoder.base);
    }
    if (encoder.out_of_memory)
        return set_no_memory_error();
    if (encoder.size > CONVD__CONSTANT__MAX_MESSAGE_BYTES)
        return set_last_error(CONVD_INVALID_ARGUMENT,
                              "cannot send a request of %zu bytes: the limit is %d", encoder.size,
                              CONVD__CONSTANT__MAX_MESSAGE_BYTES);
    frame_write_header(connection->output.bytes, transport, &route, encoder.size);
    return CONVD_OK;
}

/* Waits for `events`. The idle timeout restarts while the socket's send queue is still draining. */
static int wait_for_socket(const struct connection *connection, const struct call_timeout *timeout,
                           short events, int64_t idle_timeout_ns)
{
    for (int unsent_bytes = 0, previous_unsent_bytes = 0;; previous_unsent_bytes = unsent_bytes) {
        bool ready;
        int64_t deadline_ns =
            idle_timeout_ns == NO_TIMEOUT ? NO_TIMEOUT : clock_get_ns() + idle_timeout_ns;
        int code = timeout_poll(timeout, connection->fd, events, deadline_ns, &ready);
        if (code || ready)
            return code;
        if (ioctl(connection->fd, SIOCOUTQ, &unsent_bytes) || unsent_bytes == previous_unsent_bytes)
            break;
    }
    errno = ETIMEDOUT;
    return CONNECTION_FAILED;
}

static void skip_sent_bytes(struct msghdr *message, size_t sent)
{
    while (message->msg_iovlen && sent >= message->msg_iov->iov_len) {
        sent -= message->msg_iov->iov_len;
        message->msg_iov++;
        message->msg_iovlen--;
    }
    if (message->msg_iovlen) {
        message->msg_iov->iov_base = (char *)message->msg_iov->iov_base + sent;
        message->msg_iov->iov_len -= sent;
    }
}

ssize_t connection_write(const struct connection *connection, const struct iovec *iovecs,
                         size_t count)
{
    if (connection->tls)
        return tls_send(connection->tls, iovecs, count);
    if (count == 1)
        return send(connection->fd, iovecs->iov_base, iovecs->iov_len, MSG_NOSIGNAL);
    struct msghdr message = {.msg_iov = (struct iovec *)iovecs, .msg_iovlen = count};
    return sendmsg(connection->fd, &message, MSG_NOSIGNAL);
}

ssize_t connection_read(const struct connection *connection, void *bytes, size_t size)
{
    return connection->tls ? tls_receive(connection->tls, bytes, size)
                           : recv(connection->fd, bytes, size, 0);
}

int connection_send(struct connection *connection, const struct call_timeout *timeout,
                    int descriptor, int64_t idle_timeout_ns)
{
    struct iovec iovecs[MAX_SEND_SEGMENTS];
    struct msghdr message = {.msg_iov = iovecs, .msg_iovlen = (size_t)connection->segment_count};
    uint8_t *next_output = connection->output.bytes;
    for (int i = 0; i < connection->segment_count; i++) {
        const struct send_segment *segment = &connection->segments[i];
        iovecs[i] = (struct iovec){
            segment->external_data ? (void *)segment->external_data : next_output, segment->size};
        next_output += segment->external_data ? 0 : segment->size;
    }
    bool has_sent = false;
    while (message.msg_iovlen || (connection->tls && tls_has_unsent(connection->tls))) {
        ssize_t sent = descriptor >= 0 && !has_sent
                           ? descriptor_send(connection->fd, connection->output.bytes,
                                             connection->segments[0].size, descriptor)
                           : connection_write(connection, message.msg_iov, message.msg_iovlen);
        if (sent >= 0) {
            has_sent = true;
            skip_sent_bytes(&message, (size_t)sent);
            continue;
        }
        int code = errno == EAGAIN ? wait_for_socket(connection, timeout, POLLOUT, idle_timeout_ns)
                                   : CONNECTION_FAILED;
        /* The connection is unusable after a partial frame. */
        if (code > 0 && has_sent)
            connection_shutdown(connection);
        if (code)
            return code;
    }
    return CONVD_OK;
}

static bool spin_for_reply(struct connection *connection)
{
    struct byte_buffer *input = &connection->input;
    if (!spin_should_poll(&connection->spin))
        return false;
    int64_t deadline_ns = clock_get_ns() + SPIN_NS;
    for (int attempt = 0; attempt == 0 || clock_get_ns() < deadline_ns; attempt++) {
        ssize_t received = recv(connection->fd, input->bytes, input->capacity, 0);
        if (received > 0) {
            input->used = (size_t)received;
            spin_record_success(&connection->spin, attempt);
            return true;
        }
    }
    spin_record_failure(&connection->spin);
    return false;
}

/* Reads more input. Polls before the first read, because a blocking read also wakes when the daemon
 * consumes the request. Reads first in the middle of a reply, whose data has probably arrived, and
 * with TLS, which may buffer bytes that poll does not report. */
static int receive_more(struct connection *connection, const struct call_timeout *timeout,
                        int64_t idle_timeout_ns)
{
    struct byte_buffer *input = &connection->input;
    if (connection->authenticated && !input->used && spin_for_reply(connection))
        return CONVD_OK;
    for (bool should_poll = !input->used && !connection->tls;; should_poll = true) {
        int code =
            should_poll ? wait_for_socket(connection, timeout, POLLIN, idle_timeout_ns) : CONVD_OK;
        if (code)
            return code;
        ssize_t received =
            connection_read(connection, input->bytes + input->used, input->capacity - input->used);
        if (received > 0) {
            input->used += (size_t)received;
            return CONVD_OK;
        }
        if (received == 0)
            errno = ECONNRESET;
        if (errno != EAGAIN)
            return CONNECTION_FAILED;
    }
}

int connection_receive(struct connection *connection, const struct call_timeout *timeout,
                       int64_t idle_timeout_ns, struct frame *frame)
{
    const struct endpoint *endpoint = &timeout->client->endpoint;
    struct route route = route_make_for_request((uint32_t)connection->request_id);
    struct byte_buffer *input = &connection->input;
    for (;;) {
        if (connection->consumed_bytes) {
            input->used -= connection->consumed_bytes;
            memmove(input->bytes, input->bytes + connection->consumed_bytes, input->used);
            connection->consumed_bytes = 0;
        }
        enum frame_status status =
            frame_parse(input->bytes, input->used, endpoint->remote ? FRAME_TCP : FRAME_IPC, frame);
        if (status == FRAME_COMPLETE) {
            connection->consumed_bytes = frame->size;
            if (route_equal(&frame->route, &route))
                return CONVD_OK;
            continue;
        }
        if (status != FRAME_PARTIAL) {
            errno = EBADMSG;
            return CONNECTION_FAILED;
        }
        if (!buffer_reserve(input, frame->size ? frame->size : FRAME_MAX_HEADER_BYTES))
            return set_no_memory_error();
        int code = receive_more(connection, timeout, idle_timeout_ns);
        if (code)
            return code;
    }
}
