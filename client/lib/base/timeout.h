/* Timeout and cancellation of one call, and the waits that observe them. */
#ifndef CLIENT_LIB_BASE_TIMEOUT_H
#define CLIENT_LIB_BASE_TIMEOUT_H

#include "client/lib/base/state.h"

/* Maximum interval between checks for timeout and cancellation. */
constexpr int64_t POLL_INTERVAL_NS = 100 * MILLISECOND_NS;

struct call_timeout {
    struct convd_client *client;
    uint64_t session; /* the call fails when this session ends; 0 for none */
    int64_t start_ns, deadline_ns;
    bool interruptible; /* by the client's `interrupted` callback */
};

struct call_timeout timeout_start(struct convd_client *client, int64_t timeout_ns,
                                  bool interruptible);

/* Returns CONVD_OK, or the error with which the call must end now. May run the application's
 * `interrupted` callback, so the caller must not hold the state lock. */
int timeout_check(const struct call_timeout *timeout);

/* Waits for `events` on `fd`, which may be -1. Returns CONVD_OK with `*ready` false if the
 * monotonic time `deadline_ns` comes first, and the error of timeout_check if the call must end. */
int timeout_poll(const struct call_timeout *timeout, int fd, short events, int64_t deadline_ns,
                 bool *ready);

int timeout_sleep(const struct call_timeout *timeout, int64_t duration_ns);

/* Waits until `ready(context)` is true, and evaluates it whenever the client's `changed` condition
 * is signaled. Requires the state lock. */
int timeout_wait_until(const struct call_timeout *timeout, bool (*ready)(const void *),
                       const void *context);

#endif
