#include "client/lib/base/timeout.h"

#include <poll.h>

#include "engine/shape/view.h"

struct call_timeout timeout_start(struct convd_client *client, int64_t timeout_ns,
                                  bool interruptible)
{
    int64_t now = clock_get_ns();
    return (struct call_timeout){client, 0, now, now + timeout_ns, interruptible};
}

int timeout_check(const struct call_timeout *timeout)
{
    const struct convd_client *client = timeout->client;
    if (timeout->session && timeout->session != client->session)
        return client->closed
                   ? set_last_error(CONVD_UNAVAILABLE, "this client is closed")
                   : set_last_error(
                         CONVD_CLIENT_LOST,
                         "the daemon at %s has restarted or exited, or this client's lease expired",
                         client->endpoint.url);
    if (timeout->interruptible && client->interrupted && client->interrupted())
        return set_last_error(CONVD_CANCELLED, "the call was interrupted");
    if (clock_get_ns() >= timeout->deadline_ns)
        return set_last_error(
            CONVD_TIMEOUT, "the daemon at %s did not answer within %g s", client->endpoint.url,
            (double)(timeout->deadline_ns - timeout->start_ns) / (double)SECOND_NS);
    return CONVD_OK;
}

int timeout_poll(const struct call_timeout *timeout, int fd, short events, int64_t deadline_ns,
                 bool *ready)
{
    for (;;) {
        int64_t remaining_ns = min64(deadline_ns, timeout->deadline_ns) - clock_get_ns();
        struct timespec interval =
            clock_to_timespec(max64(min64(remaining_ns, POLL_INTERVAL_NS), 0));
        *ready = ppoll(&(struct pollfd){.fd = fd, .events = events}, 1, &interval, nullptr) > 0;
        if (*ready)
            return CONVD_OK;
        int code = timeout_check(timeout);
        if (code || clock_get_ns() >= deadline_ns)
            return code;
    }
}

int timeout_sleep(const struct call_timeout *timeout, int64_t duration_ns)
{
    bool ready;
    return timeout_poll(timeout, -1, 0, clock_get_ns() + duration_ns, &ready);
}

int timeout_wait_until(const struct call_timeout *timeout, bool (*ready)(const void *),
                       const void *context)
{
    int64_t next_check_ns = clock_get_ns() + POLL_INTERVAL_NS;
    while (!ready(context)) {
        int64_t deadline_ns = min64(next_check_ns, timeout->deadline_ns);
        if (clock_get_ns() < deadline_ns) {
            state_wait(&timeout->client->changed, deadline_ns);
            continue;
        }
        state_unlock();
        int code = timeout_check(timeout);
        state_lock();
        if (code)
            return code;
        next_check_ns = clock_get_ns() + POLL_INTERVAL_NS;
    }
    return CONVD_OK;
}
