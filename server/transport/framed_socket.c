#include "server/transport/framed_socket.h"

#include <errno.h>
#include <string.h>

#include "common/fd_passing.h"
#include "server/util/async_close.h"

static constexpr int READ_BUFFER_BYTES = 65536;
/* Up to this size, copying a message after its header costs less than a vectored write. */
static constexpr int MAX_COALESCED_BYTES = 2048;

static void on_poll_event(uv_poll_t *poll, int status, int events);

static bool can_receive_frames(const struct framed_socket *socket)
{
    return socket->role == FRAME_REQ || framed_socket_is_drained(socket);
}

/* Polling for writability also schedules a callback in the next loop iteration. */
static void update_polling(struct framed_socket *socket)
{
    int events = 0;
    if (!framed_socket_is_drained(socket) || socket->has_backlog || socket->has_failed)
        events |= UV_WRITABLE;
    if (can_receive_frames(socket) && !socket->has_backlog)
        events |= UV_READABLE;
    if (socket->is_paused)
        events = 0;
    if (events != socket->polled_events)
        uv_poll_start(&socket->poll, events, on_poll_event);
    socket->polled_events = events;
}

static void mark_failed(struct framed_socket *socket)
{
    socket->has_failed = true;
    shutdown(socket->fd, SHUT_RDWR);
}

static void close_received_fd(struct framed_socket *socket)
{
    if (socket->received_fd >= 0)
        close_descriptors_async(&socket->received_fd, 1);
    socket->received_fd = -1;
}

/* Returns the number of bytes written. */
static size_t write_some(struct framed_socket *socket, struct iovec *parts, size_t count)
{
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    ssize_t sent = count == 1 ? send(socket->fd, parts->iov_base, parts->iov_len, MSG_NOSIGNAL)
                              : sendmsg(socket->fd, &message, MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN && errno != EINTR)
        mark_failed(socket);
    return sent < 0 ? 0 : (size_t)sent;
}

static void send_parts(struct framed_socket *socket, struct iovec *parts, size_t count)
{
    if (socket->fd < 0 || socket->has_failed)
        return;
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += parts[i].iov_len;
    size_t sent = framed_socket_is_drained(socket) ? write_some(socket, parts, count) : 0;
    if (sent == size)
        return;

    struct message_buffer *remainder =
        socket->has_failed ? nullptr : message_buffer_create(socket->account, size - sent);
    if (remainder) {
        for (size_t i = 0; i < count; i++) {
            size_t written_bytes = sent < parts[i].iov_len ? sent : parts[i].iov_len;
            memcpy(remainder->bytes + remainder->end, (char *)parts[i].iov_base + written_bytes,
                   parts[i].iov_len - written_bytes);
            remainder->end += parts[i].iov_len - written_bytes;
            sent -= written_bytes;
        }
        list_append(&socket->send_queue, &remainder->link);
    } else {
        mark_failed(socket);
    }
    update_polling(socket);
}

void framed_socket_send(struct framed_socket *socket, const struct route *route,
                        const void *message, size_t size)
{
    uint8_t coalesced[FRAME_MAX_HEADER_BYTES + MAX_COALESCED_BYTES];
    struct iovec parts[] = {{coalesced, frame_write_header(coalesced, FRAME_IPC, route, size)},
                            {(void *)message, size}};
    if (size <= MAX_COALESCED_BYTES) {
        memcpy(coalesced + parts[0].iov_len, message, size);
        parts[0].iov_len += size;
    }
    send_parts(socket, parts, size <= MAX_COALESCED_BYTES ? 1 : 2);
}

static void flush_send_queue(struct framed_socket *socket)
{
    while (!framed_socket_is_drained(socket)) {
        struct message_buffer *buffer =
            CONTAINER_OF(socket->send_queue.next, struct message_buffer, link);
        struct iovec part = {buffer->bytes + buffer->start, buffer->end - buffer->start};
        buffer->start += write_some(socket, &part, 1);
        if (buffer->start < buffer->end)
            return;
        list_pop_front(&socket->send_queue);
        message_buffer_free(buffer);
    }
    if (socket->callbacks->on_drained)
        socket->callbacks->on_drained(socket);
}

static void skip_frame(struct framed_socket *socket, const struct frame *frame, uint64_t bytes,
                       int error)
{
    socket->bytes_to_skip = bytes;
    if (socket->callbacks->on_frame_skipped)
        socket->callbacks->on_frame_skipped(socket, &frame->route, error);
}

/* Handles the greeting or frame at the start of `bytes`. Returns the number of bytes consumed,
 * which is 0 if more data is needed. */
static size_t consume_next(struct framed_socket *socket, const uint8_t *bytes, size_t size,
                           struct frame *frame)
{
    frame->size = 0;
    if (socket->bytes_to_skip > 0) {
        size_t skipped_bytes = size < socket->bytes_to_skip ? size : socket->bytes_to_skip;
        socket->bytes_to_skip -= skipped_bytes;
        return skipped_bytes;
    }
    if (!socket->handshake_done) {
        if (size < FRAME_GREETING_BYTES)
            return 0;
        const uint8_t *expected =
            frame_get_greeting(socket->role == FRAME_REP ? FRAME_REQ : FRAME_REP);
        socket->handshake_done = memcmp(bytes, expected, FRAME_GREETING_BYTES) == 0;
        if (!socket->handshake_done)
            mark_failed(socket);
        return FRAME_GREETING_BYTES;
    }
    switch (frame_parse(bytes, size, FRAME_IPC, frame)) {
    case FRAME_COMPLETE:
        socket->callbacks->on_frame(socket, frame);
        return frame->size;
    case FRAME_TOO_LARGE:
        skip_frame(socket, frame, frame->message_size, EMSGSIZE);
        return frame_get_header_size(FRAME_IPC, &frame->route);
    case FRAME_MALFORMED:
        mark_failed(socket);
        return size;
    case FRAME_PARTIAL:
        break;
    }
    return 0;
}

/* Buffers `size` unconsumed bytes for a later iteration, with capacity for the rest of
 * `partial`. */
static void buffer_remainder(struct framed_socket *socket, const uint8_t *bytes, size_t size,
                             const struct frame *partial)
{
    struct message_buffer *old_buffer = socket->receive_buffer;
    size_t capacity = socket->has_backlog ? size
                      : partial->size     ? partial->size
                                          : FRAME_MAX_HEADER_BYTES;
    if (old_buffer && size > 0 &&
        (size_t)(old_buffer->bytes + old_buffer->capacity - bytes) >= capacity) {
        old_buffer->start = bytes - old_buffer->bytes;
        return;
    }
    socket->receive_buffer = size > 0 ? message_buffer_create(socket->account, capacity) : nullptr;
    if (socket->receive_buffer) {
        memcpy(socket->receive_buffer->bytes, bytes, size);
        socket->receive_buffer->end = size;
    } else if (size > 0 && !socket->has_backlog && partial->size > 0) {
        skip_frame(socket, partial, partial->size - size, errno);
    } else if (size > 0) {
        mark_failed(socket);
    }
    message_buffer_free(old_buffer);
}

/* Returns true if the remaining frames must wait for a later iteration. They are resumed when the
 * socket is writable, which requires the peer to read. A FRAME_REP peer does not read while its
 * replies are unsent, so a FRAME_REQ socket with a backlog would deadlock against it. */
static bool must_defer_frames(const struct framed_socket *socket, int handled_frame_count)
{
    return socket->role == FRAME_REP && (handled_frame_count == socket->max_frames_per_iteration ||
                                         !framed_socket_is_drained(socket));
}

static void consume_frames(struct framed_socket *socket, const uint8_t *bytes, size_t size)
{
    struct frame frame = {.size = 0};
    int frame_count = 0;
    socket->has_backlog = false;
    while (size > 0 && !socket->has_failed) {
        socket->has_backlog = must_defer_frames(socket, frame_count);
        size_t consumed_bytes = socket->has_backlog ? 0 : consume_next(socket, bytes, size, &frame);
        if (consumed_bytes == 0)
            break;
        frame_count += frame.size > 0;
        bytes += consumed_bytes;
        size -= consumed_bytes;
    }
    if (size == 0)
        close_received_fd(socket);
    if (!socket->has_failed && (size > 0 || socket->receive_buffer))
        buffer_remainder(socket, bytes, size, &frame);
}

/* Returns the number of bytes read. */
static size_t read_some(struct framed_socket *socket, uint8_t *bytes, size_t size)
{
    struct descriptors received_fds;
    ssize_t received = descriptor_receive(socket->fd, bytes, size, &received_fds);
    if (received_fds.count > 0) {
        close_received_fd(socket);
        socket->received_fd = received_fds.fds[0];
        close_descriptors_async(received_fds.fds + 1, received_fds.count - 1);
    }
    if (received == 0 || (received < 0 && errno != EAGAIN))
        mark_failed(socket);
    return received < 0 ? 0 : (size_t)received;
}

static void receive_frames(struct framed_socket *socket)
{
    struct message_buffer *receive_buffer = socket->receive_buffer;
    if (!receive_buffer) {
        uint8_t bytes[READ_BUFFER_BYTES];
        consume_frames(socket, bytes, read_some(socket, bytes, sizeof bytes));
        return;
    }
    if (!socket->has_backlog)
        receive_buffer->end += read_some(socket, receive_buffer->bytes + receive_buffer->end,
                                         receive_buffer->capacity - receive_buffer->end);
    consume_frames(socket, receive_buffer->bytes + receive_buffer->start,
                   receive_buffer->end - receive_buffer->start);
}

static void on_poll_event(uv_poll_t *poll, int status, int events)
{
    struct framed_socket *socket = CONTAINER_OF(poll, struct framed_socket, poll);
    if (status < 0)
        socket->has_failed = true;
    if (!socket->has_failed && !framed_socket_is_drained(socket))
        flush_send_queue(socket);
    if (!socket->has_failed && can_receive_frames(socket) &&
        (socket->has_backlog || events & UV_READABLE)) {
        socket->is_paused = socket->callbacks->may_read && !socket->callbacks->may_read(socket);
        if (!socket->is_paused)
            receive_frames(socket);
    }

    if (socket->has_failed)
        socket->callbacks->on_error(socket);
    else
        update_polling(socket);
}

void framed_socket_resume(struct framed_socket *socket)
{
    socket->is_paused = false;
    on_poll_event(&socket->poll, 0, UV_READABLE);
}

bool framed_socket_open(struct framed_socket *socket, uv_loop_t *loop, int fd)
{
    if (uv_poll_init(loop, &socket->poll, fd) != 0)
        return false;
    socket->fd = fd;
    socket->received_fd = -1;
    list_init(&socket->send_queue);
    struct iovec greeting = {(void *)frame_get_greeting(socket->role), FRAME_GREETING_BYTES};
    send_parts(socket, &greeting, 1);
    update_polling(socket);
    return true;
}

static void on_handle_closed(uv_handle_t *handle)
{
    struct framed_socket *socket = CONTAINER_OF(handle, struct framed_socket, poll);
    if (socket->callbacks->on_closed)
        socket->callbacks->on_closed(socket);
}

void framed_socket_close(struct framed_socket *socket)
{
    uv_close((uv_handle_t *)&socket->poll, on_handle_closed);
    close_socket_async(socket->fd);
    socket->fd = -1;
    close_received_fd(socket);
    message_buffer_free(socket->receive_buffer);
    for (struct link *link; (link = list_pop_front(&socket->send_queue));)
        message_buffer_free(CONTAINER_OF(link, struct message_buffer, link));
}
