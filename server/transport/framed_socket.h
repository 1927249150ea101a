/* Sends and receives frames on a non-blocking Unix stream socket. A small request and its reply
 * cost one read, one write and no allocation. Only a frame that is read or written partially needs
 * a buffer. */
#ifndef SERVER_TRANSPORT_FRAMED_SOCKET_H
#define SERVER_TRANSPORT_FRAMED_SOCKET_H

#include <uv.h>

#include "proto/frame.h"
#include "server/transport/message_buffer.h"

struct framed_socket;

/* No callback is called from inside framed_socket_send. */
struct framed_socket_callbacks {
    /* Optional. Returning false pauses the socket until framed_socket_resume. */
    bool (*may_read)(struct framed_socket *socket);
    /* Receives a complete frame, whose message is valid during the call. */
    void (*on_frame)(struct framed_socket *socket, const struct frame *frame);
    /* Optional. Reports a frame that is discarded because of EMSGSIZE, EDQUOT or ENOMEM. */
    void (*on_frame_skipped)(struct framed_socket *socket, const struct route *route, int error);
    /* Optional. Reports that the send queue has become empty. */
    void (*on_drained)(struct framed_socket *socket);
    /* Reports a disconnection or a framing error. The owner must call framed_socket_close. */
    void (*on_error)(struct framed_socket *socket);
    /* Optional. Reports, after framed_socket_close, that the structure may be freed. */
    void (*on_closed)(struct framed_socket *socket);
};

struct framed_socket {
    /* Set by the owner. */
    const struct framed_socket_callbacks *callbacks;
    enum frame_role role;          /* FRAME_REP reads no request while a reply is unsent */
    int max_frames_per_iteration;  /* for FRAME_REP, so that no peer monopolizes the loop */
    struct quota_account *account; /* is charged for the buffers */

    int fd;          /* -1 once closed */
    int received_fd; /* received with the current frame, or -1 */
    bool handshake_done;

    uv_poll_t poll;
    int polled_events;
    bool has_backlog; /* `receive_buffer` may hold a complete frame */
    bool is_paused, has_failed;
    struct message_buffer *receive_buffer;
    struct link send_queue;
    uint64_t bytes_to_skip;
};

/* Takes ownership of the non-blocking `fd` and sends the greeting. Returns false on failure, and
 * the caller then still owns `fd`. */
[[nodiscard]] bool framed_socket_open(struct framed_socket *socket, uv_loop_t *loop, int fd);
void framed_socket_close(struct framed_socket *socket);
void framed_socket_resume(struct framed_socket *socket);

/* Sends `size` bytes of `message`, and queues a copy of what cannot be written now. A failure is
 * reported through `on_error` in a later loop iteration. */
void framed_socket_send(struct framed_socket *socket, const struct route *route,
                        const void *message, size_t size);

static inline bool framed_socket_is_drained(const struct framed_socket *socket)
{
    return list_is_empty(&socket->send_queue);
}

#endif
