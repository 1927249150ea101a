/* An http:// endpoint, which serves the Open Inference Protocol. libmicrohttpd runs on the event
 * loop, without a thread, so a small request is answered with no handoff. */
#ifndef SERVER_ENDPOINTS_INFERENCE_LISTENER_H
#define SERVER_ENDPOINTS_INFERENCE_LISTENER_H

#include "server/config/listen_address.h"
#include "server/inference/inference.h"

/* The storage of `listener` must outlive `server`. */
struct inference_listener {
    struct server *server;
    struct conversion_queue *queue;
    struct MHD_Daemon *daemon; /* NULL unless it is open */
    int64_t timeout_ns;
    int max_lingering_count, lingering_count;
    bool is_closing;
    struct link connections;

    /* An epoll instance for the sockets that the library does not watch: those that wait for a
     * job, and those that it has closed while the peer was still sending. */
    int watcher_fd;
    uv_poll_t library_poll, watcher_poll;
    uv_timer_t run_timer; /* for the library's next timeout */
    uv_idle_t run_idle;   /* active while the library has work that no event will announce */
};

/* Opens the zeroed `listener` on `address`. All listeners of `server` share `queue`. */
enum convd_error inference_listener_open(struct inference_listener *listener, struct server *server,
                                         struct conversion_queue *queue,
                                         const struct listen_address *address, struct error *error);

/* Closes `listener` and its connections. Does nothing unless it is open. */
void inference_listener_close(struct inference_listener *listener);

#endif
