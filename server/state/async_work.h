/* Runs slow work on libuv's thread pool. The server does not stop while any is pending. */
#ifndef SERVER_STATE_ASYNC_WORK_H
#define SERVER_STATE_ASYNC_WORK_H

#include "server/state/server_state.h"

struct async_work {
    uv_work_t request;
    struct server *server;
    void (*run)(struct async_work *work); /* called on a pool thread */
    /* Then called on the event loop; may free or restart `work`. */
    void (*on_completion)(struct async_work *work);
};

void async_work_start(struct async_work *work, struct server *server,
                      void (*run)(struct async_work *), void (*on_completion)(struct async_work *));

#endif
