/* Requests and replies. A call holds one connection in one session, and resends a request after a
 * network failure without running it twice. */
#ifndef CLIENT_LIB_TRANSPORT_RPC_H
#define CLIENT_LIB_TRANSPORT_RPC_H

#include "client/lib/transport/connection_pool.h"
#include "proto/decode_arena.h"

constexpr int MAX_RELEASES_PER_REQUEST = 64;
/* Timeout of cleanup requests, which must not block on a stalled daemon. */
constexpr int64_t CLEANUP_TIMEOUT_NS = 500 * MILLISECOND_NS;

struct rpc_call {
    struct convd_client *client;
    struct call_timeout timeout;
    struct connection *connection;
    bool reconnects; /* reconnects after a network failure */
    bool retryable;  /* no job of this call can have run, so a retry is safe */

    /* The current request. */
    int descriptor;
    int send_status;
    int send_count;
    uint64_t releases[MAX_RELEASES_PER_REQUEST];
    size_t release_count;

    /* The last reply, or NULL if the daemon sent none. */
    Convd__Reply *reply;
    struct decode_arena reply_arena;
};

/* Calls `attempt(call, context)` in the current session, which it starts if necessary, and returns
 * its error code. Retries once if the session was lost before any job ran, and once if a quota was
 * exceeded and there was idle memory to release. */
int rpc_perform(struct convd_client *client, int (*attempt)(struct rpc_call *, void *),
                void *context);

/* Acquires a connection for the session `timeout->session`. Call rpc_end if this succeeds. */
int rpc_begin(struct rpc_call *call, const struct call_timeout *timeout, enum acquire_mode mode);
void rpc_end(struct rpc_call *call);

/* Sends `request`, with a file `descriptor` or -1, and returns the error code of the reply. */
int rpc_exchange(struct rpc_call *call, Convd__Request *request, int descriptor);

/* rpc_send and rpc_receive split rpc_exchange, to pipeline requests over several connections. */
void rpc_send(struct rpc_call *call, Convd__Request *request, int descriptor);
int rpc_receive(struct rpc_call *call);

/* Starts the session, or renews its lease. */
int rpc_send_hello(struct rpc_call *call);

/* Sends `request` once, if `session` is still current, and waits up to CLEANUP_TIMEOUT_NS. If
 * `request` is NULL, only releases the queued handles. Preserves the thread's error message.
 * Returns whether the request succeeded. */
bool rpc_send_best_effort(struct convd_client *client, uint64_t session, Convd__Request *request);

/* Sets and returns CONVD_PROTOCOL for a reply whose `field` is missing or malformed. */
int rpc_set_reply_error(const struct rpc_call *call, const char *field);

#endif
