#include "client/lib/background_thread.h"

#include "client/lib/jobs/future.h"
#include "client/lib/memory/allocator.h"
#include "client/lib/transport/rpc.h"
#include "engine/shape/view.h"

/* Shorter than the idle timeout after which a remote request is resent. */
constexpr int64_t MAX_WAIT_NS = SECOND_NS;
constexpr int64_t IDLE_MEMORY_LIFETIME_NS = 2 * SECOND_NS;
constexpr int RENEWALS_PER_LEASE = 4;

/* Times out after `timeout_ns`, so that the next attempt uses a new connection. */
static void renew_lease(struct convd_client *client, uint64_t session, int64_t timeout_ns)
{
    struct call_timeout timeout = timeout_start(client, timeout_ns, false);
    timeout.session = session;
    struct rpc_call call;
    if (!rpc_begin(&call, &timeout, ACQUIRE_RESERVED)) {
        rpc_send_hello(&call);
        rpc_end(&call);
    }
}

void *background_thread_run(void *argument)
{
    struct convd_client *client = argument;
    int64_t last_renewal_ns = clock_get_ns(), last_work_ns = last_renewal_ns;
    state_lock();
    for (;;) {
        futures_fail_stale(client);
        int64_t now_ns = clock_get_ns();
        uint64_t session = client->session;
        bool has_lease = client->instance && client->lease_ns && !client->closed;
        int64_t period_ns = has_lease ? client->lease_ns / RENEWALS_PER_LEASE : MAX_WAIT_NS;
        bool trimmed = allocator_trim(client, now_ns - IDLE_MEMORY_LIFETIME_NS, LARGE_ARENA_BYTES);

        if (futures_are_running(client) && !client->closed) {
            state_unlock();
            futures_collect(client, session, min64(period_ns, MAX_WAIT_NS));
            last_renewal_ns = now_ns;
            last_work_ns = clock_get_ns();
            state_lock();
        } else if (has_lease && now_ns >= last_renewal_ns + period_ns) {
            state_unlock();
            renew_lease(client, session, max64(period_ns, MAX_WAIT_NS));
            last_renewal_ns = now_ns;
            state_lock();
        } else if (trimmed || (client->release_count && !client->unresponsive && !client->closed)) {
            state_unlock();
            rpc_send_best_effort(client, session, nullptr);
            state_lock();
            state_wait(&client->background_thread_cond,
                       futures_are_running(client) ? 0 : now_ns + MILLISECOND_NS);
        } else if (has_lease || !TAILQ_EMPTY(&client->futures) || allocator_is_trimmable(client) ||
                   (now_ns < last_work_ns + MAX_WAIT_NS && !client->closed)) {
            state_wait(
                &client->background_thread_cond,
                min64(has_lease ? last_renewal_ns + period_ns : NO_TIMEOUT, now_ns + MAX_WAIT_NS));
        } else {
            break;
        }
    }
    client->background_thread_running = false;
    pthread_cond_broadcast(&client->changed);
    client_unreference(client);
    state_unlock();
    return nullptr;
}
