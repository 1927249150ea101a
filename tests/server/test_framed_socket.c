/* Connects a FRAME_REQ socket to a FRAME_REP socket, as the relay is connected to the daemon, and
 * checks that they do not deadlock when the kernel's buffers are full in both directions. */
#include <sys/socket.h>

#include "server/transport/framed_socket.h"
#include "tests/support/c/assertions.h"

enum { BURST_COUNT = 8, SMALL_FRAMES_PER_BURST = 200, MAX_FRAMES_PER_ITERATION = 16 };
enum { MAX_LOOP_ITERATIONS = 100000 };

static uint8_t large_message[1 << 20];
static int reply_count;

static void send_echo(struct framed_socket *framed_socket, const struct frame *frame)
{
    framed_socket_send(framed_socket, &frame->route, frame->message, frame->message_size);
}

static void count_reply(struct framed_socket *, const struct frame *frame)
{
    struct route expected = route_make_for_request((uint32_t)reply_count++);
    REQUIRE(route_equal(&frame->route, &expected));
}

static void fail_on_error(struct framed_socket *framed_socket)
{
    fail("the socket with role %#x failed", framed_socket->role);
}

int main(void)
{
    static const struct framed_socket_callbacks relay_callbacks = {.on_frame = count_reply,
                                                                   .on_error = fail_on_error};
    static const struct framed_socket_callbacks daemon_callbacks = {.on_frame = send_echo,
                                                                    .on_error = fail_on_error};
    static struct framed_socket relay = {.callbacks = &relay_callbacks,
                                         .role = FRAME_REQ,
                                         .max_frames_per_iteration = MAX_FRAMES_PER_ITERATION};
    static struct framed_socket daemon = {.callbacks = &daemon_callbacks,
                                          .role = FRAME_REP,
                                          .max_frames_per_iteration = MAX_FRAMES_PER_ITERATION};
    uv_loop_t *loop = uv_default_loop();
    int sockets[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets) == 0);
    REQUIRE(framed_socket_open(&relay, loop, sockets[0]) &&
            framed_socket_open(&daemon, loop, sockets[1]));

    int request_count = 0;
    for (int burst = 0; burst < BURST_COUNT; burst++) {
        for (int i = 0; i <= SMALL_FRAMES_PER_BURST; i++) {
            struct route route = route_make_for_request((uint32_t)request_count++);
            framed_socket_send(&relay, &route, large_message,
                               i < SMALL_FRAMES_PER_BURST ? 8 : sizeof large_message);
        }
    }
    for (int i = 0; i < MAX_LOOP_ITERATIONS && reply_count < request_count; i++)
        uv_run(loop, UV_RUN_NOWAIT);
    if (reply_count < request_count)
        fail("deadlock after %d of %d replies", reply_count, request_count);
}
